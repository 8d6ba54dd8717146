//! What happened to a box, for whoever is listening.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub kind: EventKind,
    pub database: String,
    pub note: String,
}

/// The variants' names are the reasons of Kubernetes Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Created,
    Adopted,
    Expired,
    Sealed,
    SealUnproven,
    Unsealed,
    Archived,
    ArchiveIncomplete,
    Deleted,
    ReceiptNotStored,
    Restored,
    RestoreIncomplete,
    Released,
    Vanished,
}

impl EventKind {
    pub fn is_warning(self) -> bool {
        matches!(
            self,
            Self::SealUnproven
                | Self::ArchiveIncomplete
                | Self::RestoreIncomplete
                | Self::ReceiptNotStored
                | Self::Vanished
        )
    }
}

#[derive(Clone)]
pub struct Events(Arc<dyn Fn(Event) + Send + Sync>);

impl Events {
    pub fn new(listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Arc::new(listener))
    }

    /// `what` continues a sentence that starts with the database's name.
    pub fn emit(&self, kind: EventKind, database: &str, what: impl std::fmt::Display) {
        (self.0)(Event {
            kind,
            database: database.to_owned(),
            note: format!("{database} {what}"),
        });
    }
}
