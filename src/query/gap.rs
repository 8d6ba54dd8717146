//! The reasons why an answer would be only part of the truth.

use std::fmt;

use serde::Serialize;

use super::definition::Part;

/// Consecutive boxes that cannot give their share of the answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub first: String,
    pub last: String,
    #[serde(rename = "reason", serialize_with = "as_text")]
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    Archived,
    /// It exists, but was created again after an earlier database of its name had been archived.
    Recreated,
    /// Older and newer boxes exist.
    Absent,
    /// It is absent, and old enough for retention to have deleted it.
    Expired,
    ArchiveUnreadable(String),
    Restoring,
    Splitting {
        source: String,
    },
    NoView(String),
    OtherView {
        view: String,
        part: Part,
        than: String,
    },
    NoIndex,
}

impl Gap {
    pub fn boxes(&self) -> String {
        match self.first == self.last {
            true => self.first.clone(),
            false => format!("{} to {}", self.first, self.last),
        }
    }

    pub(super) fn of(name: &str, cause: Cause) -> Self {
        Self {
            first: name.to_owned(),
            last: name.to_owned(),
            cause,
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.boxes(), self.cause)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RESTORE: &str = "restore it with a TimeBoxRestore or `timebox restore`";
        const NARROW: &str = "leave it out with --since or --until";
        match self {
            Self::Archived => write!(f, "archived; {RESTORE}, or {NARROW}"),
            Self::Recreated => write!(
                f,
                "created again after it was archived, so it lacks the archived documents; {NARROW}, \
                 or wait until it has retired and {RESTORE}"
            ),
            Self::Absent => write!(
                f,
                "absent between boxes that exist, with no archive; if it was deleted, {RESTORE}, \
                 and if its period had no documents, create it empty"
            ),
            Self::Expired => write!(
                f,
                "absent and past retention, with no archive, so it may have been deleted; {NARROW}"
            ),
            Self::ArchiveUnreadable(cause) => write!(
                f,
                "may be archived, but the archive cannot be read ({cause}); make it readable, or \
                 {NARROW}"
            ),
            Self::Restoring => write!(
                f,
                "only partly restored; wait for the restore to finish, or run it again"
            ),
            Self::Splitting { source } => write!(
                f,
                "only partly filled from {source}; wait for `timebox split` to finish, or run it again"
            ),
            Self::NoView(view) => write!(
                f,
                "has no view {view}; copy the design doc there, or set designDocs.applyTo: All"
            ),
            Self::OtherView { view, part, than } => {
                let (part, or) = match part {
                    Part::Map => ("map function", "--allow-mixed-views or --by-box"),
                    Part::Reduce => ("reduce function", "--no-reduce or --by-box"),
                    Part::Collation => ("collation", "--by-box"),
                };
                write!(
                    f,
                    "its view {view} has another {part} than that of {than}; make them equal \
                     with designDocs.applyTo: All, or give {or}"
                )
            }
            Self::NoIndex => write!(
                f,
                "has no Mango index that fits --sort and --use-index; create one there, or set \
                 designDocs.applyTo: All"
            ),
        }
    }
}

fn as_text<S: serde::Serializer>(cause: &Cause, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(cause)
}
