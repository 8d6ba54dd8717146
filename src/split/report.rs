//! What a split did, and what it could not do.

use std::collections::BTreeMap;
use std::fmt;

use serde::ser::{Error as _, SerializeSeq};
use serde::{Deserialize, Serialize, Serializer};

use super::sorted::{Lookup, OfDocument, Sorted, merge};
use crate::archive::{Entry, Error, Spool, Spooler};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Whether the boxes held all of the window's documents when the run ended.
    pub complete: bool,
    /// Whether only the documents that changed since the last run were looked at.
    pub changes_only: bool,
    pub rounds: usize,
    /// By name. Later rounds add only to what was copied and moved.
    pub boxes: BTreeMap<String, Tally>,
    pub outside_window: u64,
    /// Tombstones that have neither a time nor a document in any box, and so are not copied.
    pub tombstones_without_box: u64,
    /// Documents that were edited in their box after they had been copied.
    pub newer_in_boxes: u64,
    /// Documents that were written to the source after it was last compared.
    pub behind: u64,
    /// Why the split cannot go on.
    pub obstacles: Vec<String>,
    pub notes: Vec<String>,
    pub untimed_count: u64,
    pub difference_count: u64,
    pub problems: Problems,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    /// The live documents that belong in the box, of those looked at.
    pub documents: u64,
    pub tombstones: u64,
    /// How many of both were, or in a dry run would be, written.
    pub copied: u64,
    pub moved_out: u64,
    pub is_new: bool,
    /// Whether it is kept although it is past retention.
    pub is_pinned: bool,
}

impl Tally {
    pub(super) fn count(&mut self, deleted: bool) {
        self.documents += u64::from(!deleted);
        self.tombstones += u64::from(deleted);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub id: String,
    pub fault: Fault,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Untimed(String),
    #[error("one of its revisions could not be read from the source; run again")]
    Unreadable,
    #[error("{0} lacks one of its revisions; run again")]
    Missing(String),
    #[error(
        "it is also alive in {0}, at a revision that the source does not know; merge that one and delete it there"
    )]
    Duplicate(String),
    #[error(
        "one of its conflicting revisions was closed in {0} when it moved away, and cannot come back; edit or delete that revision in the source"
    )]
    Closed(String),
}

impl Problem {
    pub(super) fn new(id: &str, fault: Fault) -> Self {
        let id = id.to_owned();
        Self { id, fault }
    }

    /// The box that is not what it should be.
    pub fn database(&self) -> Option<&str> {
        match &self.fault {
            Fault::Missing(name) | Fault::Duplicate(name) | Fault::Closed(name) => Some(name),
            Fault::Untimed(_) | Fault::Unreadable => None,
        }
    }

    pub fn is_untimed(&self) -> bool {
        matches!(self.fault, Fault::Untimed(_))
    }
}

impl OfDocument for Problem {
    fn id(&self) -> &str {
        &self.id
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.id, self.fault)
    }
}

/// On disk, since a mistyped field gives every document one.
#[derive(Default)]
pub struct Problems(Vec<Spool<Problem>>);

impl Problems {
    /// By id.
    pub fn read(&self) -> impl Iterator<Item = Result<Problem, Error>> + use<> {
        let read = |spool: &Spool<Problem>| Box::new(spool.read()) as Sorted<Problem>;
        merge(self.0.iter().map(read))
    }

    pub(super) fn add(&mut self, problems: Spool<Problem>) {
        self.0.push(problems);
    }

    /// Drops those of the documents that are about to be looked at again.
    pub(super) fn forget(&mut self, entries: Sorted<Entry>) -> Result<(), Error> {
        let (mut again, mut kept) = (Lookup::new(entries), Spooler::new()?);
        let mut last = (None, false);
        for problem in self.read() {
            let problem = problem?;
            if last.0.as_ref() != Some(&problem.id) {
                last = (
                    Some(problem.id.clone()),
                    again.take(&problem.id)?.is_empty(),
                );
            }
            if last.1 {
                kept.push(&problem)?;
            }
        }
        self.0 = vec![kept.finish()?];
        Ok(())
    }
}

impl Serialize for Problems {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        for problem in self.read() {
            let problem = problem.map_err(S::Error::custom)?;
            let kind = if problem.is_untimed() {
                "untimed"
            } else {
                "difference"
            };
            let reason = problem.fault.to_string();
            list.serialize_element(
                &serde_json::json!({ "id": problem.id, "kind": kind, "reason": reason }),
            )?;
        }
        list.end()
    }
}
