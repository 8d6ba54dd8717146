//! The records that Timebox keeps inside a box.
//!
//! State lives with the data, so a rebuilt cluster carries on from the same YAML. Any member of
//! the database can overwrite the marker, so it records progress and never stands in for a check.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

pub const MARKER_ID: &str = "_local/timebox";
pub const PIN_ID: &str = "_local/timebox-pin";
/// Sorts before an application's validators, so that its refusal is the one a writer sees.
pub const SEAL_ID: &str = "_design/0-timebox-seal";
/// The `_security` key that switches the seal on.
pub const SEAL_KEY: &str = "timebox_sealed";
/// Starts the id of a write that tests the seal.
pub const PROBE_PREFIX: &str = "timebox-seal-probe-";
/// Starts the id of a design doc whose indexes are being built before a swap. It sorts late,
/// because Mango breaks a tie between two indexes by name.
pub const STAGING_PREFIX: &str = "_design/zz-timebox-staging-";

/// Whether a leaf revision is Timebox's own, and so never copied, archived, restored, compared
/// or counted as a write.
///
/// A probe is only ever a tombstone. A live document with such an id is somebody's data.
pub fn is_own_record(id: &str, deleted: bool) -> bool {
    id == MARKER_ID
        || id == PIN_ID
        || id == SEAL_ID
        || id.starts_with(STAGING_PREFIX)
        || (deleted && id.starts_with(PROBE_PREFIX))
}

/// The collection that a box belongs to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner {
    /// The operator's `--instance` name.
    pub instance: String,
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.instance, self.namespace, self.name)
    }
}

/// The contents of `_local/timebox`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    /// `None` in a database restored from an archive or a file that names no owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// Random, so that two databases of one name can be told apart.
    pub id: String,
    /// Keeps a restored box from retiring.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin: Option<Pin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<RestoreRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<SplitRecord>,
    #[serde(default, deserialize_with = "or_default")]
    pub provisioning: Provisioning,
    #[serde(default, deserialize_with = "or_default")]
    pub retirement: Retirement,
}

impl Marker {
    pub fn fresh(owner: Option<Owner>) -> Self {
        Self {
            owner,
            id: uuid::Uuid::new_v4().simple().to_string(),
            pin: None,
            restore: None,
            split: None,
            provisioning: Provisioning::default(),
            retirement: Retirement::default(),
        }
    }

    /// Whether a restore has started here and not finished.
    pub fn is_restoring(&self) -> bool {
        self.restore
            .as_ref()
            .is_some_and(|restore| !restore.complete)
    }
}

/// Who asked for a box to be kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "by", rename_all = "camelCase")]
pub enum Pin {
    /// Lasts until `timebox release`.
    Cli,
    /// Lasts while a TimeBoxRestore asks for the box.
    Resource { name: String },
}

/// The contents of `_local/timebox-pin`, which only a command pins. The marker has no
/// compare-and-swap, so the operator can replace one that a command has just written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PinRecord {
    /// Whether a person has pinned the box and not released it.
    pub pinned: bool,
    /// What an unfinished restore is from, as in [`RestoreRecord::archives`].
    pub restoring: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RestoreRecord {
    /// The ids of the archives that the box is restored from.
    pub archives: Vec<String>,
    /// How many of their parts, taken in order, are already written.
    pub parts_done: u64,
    /// Whether their `_local` documents are written and compared. Those have no history, so
    /// writing them again would replace what an application has written since.
    pub locals_done: bool,
    /// Whether `_security` is written. It has no history either.
    pub security_done: bool,
    /// Whether the box was compared with those archives and found to hold all of them.
    pub complete: bool,
}

impl RestoreRecord {
    pub fn starting(archives: Vec<String>) -> Self {
        Self {
            archives,
            ..Self::default()
        }
    }
}

/// What `timebox split` has put into a box.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SplitRecord {
    /// The database that is being split.
    pub source: String,
    /// Where its documents' times were read from.
    pub rule: String,
    /// Whether the last run that wrote here found the box to hold all that it should.
    pub complete: bool,
    /// How many periods just before this one had no documents, and so got no box.
    pub empty_before: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<SplitCheckpoint>,
}

/// How far the boxes of one window are known to match the source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SplitCheckpoint {
    /// A digest of the source's incarnation, the window and its boxes' ids.
    pub scope: String,
    /// The source's update sequence.
    pub seq: String,
    /// The ids of the documents that did not match, in order.
    pub open: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Provisioning {
    /// Whether the box has its design docs and `_security`, and so may be published.
    pub complete: bool,
    /// Whether the box was still upcoming when it was last brought up to date.
    pub upcoming: bool,
    /// By id, the digests of what Timebox wrote or was about to. Any other version is somebody else's.
    pub design_docs: BTreeMap<String, BTreeSet<String>>,
    /// The digest of a `_security` that may be replaced: the default, or one that Timebox wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Retirement {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quiet: Option<Quiet>,
    /// Set before the seal is written, so that a crash cannot leave a seal that nobody knows of.
    pub sealed: bool,
    /// Whether a full budget made the box expire before `keep`.
    pub early: bool,
    /// Whether it was still inside `keep` when it was sealed. Only then does it stay retired
    /// whatever `keep` becomes.
    pub sealed_early: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub highest: Option<HighestCount>,
    /// `highest` as it was before the box's first seal, until that seal has been added to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before_seal: Option<HighestCount>,
    /// Where `ArchiveOnly` last archived the box.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archived_to: Option<String>,
}

impl Retirement {
    /// What is left when a box is no longer to be retired. Its counts are as true as they were.
    pub fn called_off(&self) -> Self {
        Self {
            highest: self.highest,
            before_seal: self.before_seal,
            ..Self::default()
        }
    }

    /// Counts what sealing wrote, each of which would otherwise make up for a document that a stale
    /// copy lacks. The seal itself counts even if the try that wrote it did not come this far.
    pub fn count_seal(&mut self, new_documents: u64) {
        let raise = |count: HighestCount, by| HighestCount {
            documents: count.documents + by,
            ..count
        };
        self.highest = self.highest.map(|count| raise(count, new_documents));
        if let Some(before) = self.before_seal.take() {
            self.highest = self
                .highest
                .map(|count| count.highest(Some(raise(before, 1))));
        }
    }

    /// Whether this retirement may end inside `keep`.
    pub fn is_early(&self) -> bool {
        match self.sealed {
            true => self.sealed_early,
            false => self.early,
        }
    }

    pub fn has_begun(&self) -> bool {
        *self != self.called_off()
    }
}

/// The start of a grace period. Both clocks must see it pass, so a jump of one cannot cut it short.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Quiet {
    pub since: DateTime<Utc>,
    pub since_by_server: DateTime<Utc>,
    /// The database's update sequence at that moment.
    pub seq: String,
}

/// The most documents, live and deleted, seen since the last purge. Only a stale copy shows fewer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HighestCount {
    pub documents: u64,
    pub purges: u64,
}

impl HighestCount {
    /// The record after seeing `self`.
    pub fn highest(self, recorded: Option<Self>) -> Self {
        match recorded {
            Some(recorded) if self.purges <= recorded.purges => Self {
                documents: self.documents.max(recorded.documents),
                ..recorded
            },
            _ => self,
        }
    }
}

/// Unreadable progress starts again from the beginning, and does not cost the box its owner.
fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::de::DeserializeOwned + Default,
{
    let value = serde_json::Value::deserialize(deserializer)?;
    Ok(serde_json::from_value(value).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unreadable_progress_keeps_the_owner_and_starts_again() {
        let marker: Marker = serde_json::from_str(
            r#"{"owner":{"instance":"i","namespace":"n","name":"c"},"id":"1",
                "retirement":{"quiet":"yesterday","sealed":true},"provisioning":7}"#,
        )
        .unwrap();
        assert_eq!(marker.owner.unwrap().to_string(), "i/n/c");
        assert_eq!(marker.retirement, Retirement::default());
        assert_eq!(marker.provisioning, Provisioning::default());
    }

    #[test]
    fn a_live_document_with_a_probe_id_is_data() {
        let id = format!("{PROBE_PREFIX}1");
        assert!(is_own_record(&id, true));
        assert!(!is_own_record(&id, false));
    }
}
