//! What a collection asks for, validated and free of Kubernetes types.

use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::calendar::Calendar;
use crate::marker::Owner;

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub owner: Owner,
    /// When the collection was created. A database created later was made for it.
    pub created: DateTime<Utc>,
    pub calendar: Calendar,
    /// How many boxes exist beyond the current one.
    pub create_ahead: u32,
    pub adopt_existing: bool,
    pub adopt_from: Vec<Owner>,
    /// `None` follows the source box, as do `shards` and `security`.
    pub partitioned: Option<bool>,
    pub shards: Option<u32>,
    pub security: Option<Value>,
    pub design_source: DesignSource,
    pub apply_to: ApplyTo,
    /// `None` means that nothing is ever sealed or deleted.
    pub retention: Option<Retention>,
    pub suspend: bool,
}

/// Where a collection's design docs come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DesignSource {
    CopyForward,
    /// The name of a ConfigMap beside the collection.
    ConfigMap(String),
    /// The name of a database on the same server.
    Template(String),
}

/// Which boxes follow a ConfigMap or a template database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ApplyTo {
    Upcoming,
    /// The current box and the upcoming ones.
    #[default]
    Current,
    /// Every box that is not sealed.
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Retention {
    /// Finished periods kept besides the current one.
    pub keep: u32,
    /// At most `keep`. A full budget may retire the boxes between the two.
    pub min_keep: u32,
    pub action: RetireAction,
    pub verify: Verification,
    pub grace_period: TimeDelta,
    pub holds: BTreeSet<String>,
    pub paused: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RetireAction {
    #[default]
    ArchiveAndDelete,
    ArchiveOnly,
    DeleteWithoutArchive,
}

impl RetireAction {
    pub fn archives(self) -> bool {
        self != Self::DeleteWithoutArchive
    }

    pub fn deletes(self) -> bool {
        self != Self::ArchiveOnly
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Verification {
    /// Read the archive back, and compare every body with a second read of the database.
    #[default]
    Compare,
    /// Read the archive back, and compare its revisions with the database's.
    ReadBack,
}
