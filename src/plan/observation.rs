//! What is known of a collection at one moment.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};

use crate::calendar::Slot;
use crate::marker::Marker;

/// The time by both clocks. Either may be wrong, so nothing expires until both say so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    pub operator: DateTime<Utc>,
    pub server: DateTime<Utc>,
}

impl Now {
    pub fn agreed(time: DateTime<Utc>) -> Self {
        Self {
            operator: time,
            server: time,
        }
    }

    pub fn earliest(self) -> DateTime<Utc> {
        self.operator.min(self.server)
    }
}

/// A database whose name belongs to the collection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BoxState {
    pub name: String,
    pub slot: Slot,
    pub marker: Option<Marker>,
    /// Live and deleted documents.
    pub documents: u64,
    pub purges: u64,
    pub created: Option<DateTime<Utc>>,
    /// Whether `_security` holds the seal's key, whatever the marker says.
    pub has_seal_key: bool,
    /// Whether a document was written since the marker's grace period began.
    pub written: bool,
    /// Why the box could not be read. The rest is then as last seen, if it ever was.
    pub unreadable: Option<String>,
}

impl BoxState {
    /// Whether a full budget has retired it for good. Any member could write the marker's word for
    /// that, but only an admin the seal's key.
    pub fn is_sealed_early(&self) -> bool {
        let progress = self.marker.as_ref().map(|marker| &marker.retirement);
        self.has_seal_key && progress.is_some_and(|progress| progress.sealed_early)
    }

    /// A database that has just been created.
    pub fn new(name: String, slot: Slot) -> Self {
        Self {
            name,
            slot,
            marker: None,
            documents: 0,
            purges: 0,
            created: None,
            has_seal_key: false,
            written: false,
            unreadable: None,
        }
    }
}

/// Everything besides the policy and the box itself that decides a box's fate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Circumstances {
    pub now: Now,
    /// The databases that a TimeBoxRestore asks for.
    pub restores: BTreeSet<String>,
    /// The boxes that a full budget retires early. `None` keeps what their markers say.
    pub early: Option<BTreeSet<String>>,
    /// Where archives go.
    pub archive: Option<String>,
}

impl Circumstances {
    pub fn at(now: Now) -> Self {
        Self {
            now,
            restores: BTreeSet::new(),
            early: None,
            archive: None,
        }
    }
}
