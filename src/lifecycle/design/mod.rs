//! Carries design docs into boxes.

mod check;
mod doc;
mod exemption;
mod source;
mod staging;
mod sync;

pub use doc::{DesignDoc, digest};
pub use exemption::{end_exemption, exempt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
pub use source::{DesignSet, Stored, revisions_digest, stored};
pub(super) use sync::Sync;

use crate::couch::{Class, Database, Error};

/// Something about a box that people should know, and that does not hold up rotation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Note {
    #[error("{0}; design docs are copied forward meanwhile")]
    SourceMissing(String),
    #[error("{id} is invalid and was not written: {why}")]
    Invalid { id: String, why: String },
    #[error(
        "{id} differs from its source and was written by somebody else, so it is left alone; delete it, or make the source match it once"
    )]
    Foreign { id: String },
    #[error(
        "the _security of {from} names no members, which would make the next box public, so it is not copied; add members or set `database.security`"
    )]
    PublicSecurity { from: String },
    #[error("the new indexes of {id} are being built, and it is swapped in when they are ready")]
    Building { id: String },
}

impl Note {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::SourceMissing(_) => "DesignSourceMissing",
            Self::Invalid { .. } => "InvalidDesignDoc",
            Self::Foreign { .. } => "ForeignDesignDoc",
            Self::PublicSecurity { .. } => "PublicSecurity",
            Self::Building { .. } => "BuildingIndexes",
        }
    }
}

/// The server's reason, if it refused a design doc for what is in it.
fn rejection(error: &Error) -> Option<String> {
    // A field of the wrong type can crash the request's process instead of failing validation.
    const CRASHES: [&str; 6] = [
        "compilation_error",
        "unknown_query_language",
        "badarg",
        "badmatch",
        "function_clause",
        "case_clause",
    ];
    let refusal = error.refusal()?;
    match refusal.status.as_u16() {
        400 | 412 | 413 => Some(refusal.reason.clone()),
        500 if CRASHES.contains(&refusal.error.as_str()) => {
            Some(format!("{}: {}", refusal.error, refusal.reason))
        }
        _ => None,
    }
}

/// Returns the new revision.
async fn write(
    db: &Database,
    id: &str,
    doc: &DesignDoc,
    over: Option<&str>,
) -> Result<String, Error> {
    #[derive(Deserialize)]
    struct Written {
        rev: String,
    }

    let request = db
        .put(&[id])
        .cost(Class::Write, 1)
        .json_body(&doc.body(over));
    Ok(request.json::<Written>().await?.rev)
}

async fn delete(db: &Database, id: &str, rev: &str) -> Result<(), Error> {
    let request = db
        .put(&[id])
        .cost(Class::Write, 1)
        .json_body(&json!({ "_rev": rev, "_deleted": true }));
    request.json::<IgnoredAny>().await.map(drop)
}
