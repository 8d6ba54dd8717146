//! Where a box is in its life.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    Hash,
)]
pub enum Phase {
    /// Its period has not begun.
    Upcoming,
    /// Its period is running.
    Current,
    /// Its period is over, and it is kept.
    Retained,
    /// It is listed in `holds`.
    Held,
    /// It is past `keep`, and not sealed yet.
    Expired,
    /// From the seal on.
    Archiving,
    /// It is archived under `ArchiveOnly`, and kept.
    Archived,
    /// A restore is filling it.
    Restoring,
    /// A restore keeps it from retiring.
    Restored,
    /// It has one of the collection's names, and does not belong to it.
    #[default]
    Unmanaged,
}

impl Phase {
    pub const ALL: [Self; 10] = [
        Self::Upcoming,
        Self::Current,
        Self::Retained,
        Self::Held,
        Self::Expired,
        Self::Archiving,
        Self::Archived,
        Self::Restoring,
        Self::Restored,
        Self::Unmanaged,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Upcoming => "Upcoming",
            Self::Current => "Current",
            Self::Retained => "Retained",
            Self::Held => "Held",
            Self::Expired => "Expired",
            Self::Archiving => "Archiving",
            Self::Archived => "Archived",
            Self::Restoring => "Restoring",
            Self::Restored => "Restored",
            Self::Unmanaged => "Unmanaged",
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
