//! The manifest: an archive exists once this is written. `docs/archive-format.md` explains it.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Error;
use crate::couch::{Security, ServerIdentity};
use crate::marker::Owner;

pub const FORMAT: u64 = 1;
/// Room for about 200,000 objects, or 1.5 TB.
pub(super) const MANIFEST_LIMIT: u64 = 64 << 20;
/// Stored or decompressed. Only a part that holds one huge revision is much over 8 MiB.
pub(super) const OBJECT_LIMIT: u64 = 320 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format: u64,
    pub id: String,
    pub database: String,
    pub created_at: DateTime<Utc>,
    pub created_by: String,
    pub server: ServerIdentity,
    pub owner: Option<Owner>,
    pub incarnation: Incarnation,
    pub period: Option<Period>,
    pub properties: Properties,
    pub purges: u64,
    pub totals: Totals,
    /// What the server refused to show.
    pub omissions: Vec<Omission>,
    /// The archives that a restore leaves out because this one holds what they hold.
    pub supersedes: Vec<String>,
    pub leaf_digest: String,
    pub local_digest: Option<String>,
    /// The header, then documents, then design docs.
    pub parts: Vec<Part>,
    /// `_local` documents.
    pub locals: Vec<Part>,
    /// The chunks of large attachments.
    pub blobs: Vec<Object>,
}

/// Tells apart the databases that have had one name on one server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Incarnation {
    pub instance_start_time: Option<i64>,
    pub marker_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub start: DateTime<Utc>,
    pub end: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Properties {
    pub partitioned: bool,
    pub shards: Option<u32>,
    pub revs_limit: Option<u64>,
    pub security: Security,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    /// Live documents, design docs included.
    pub documents: u64,
    pub deleted_documents: u64,
    pub revisions: u64,
    pub attachments: u64,
    pub local_documents: u64,
    /// Of all objects, before and after compression.
    pub raw_bytes: u64,
    pub stored_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Omission {
    LocalDocuments,
    RevsLimit,
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LocalDocuments => "_local documents",
            Self::RevsLimit => "_revs_limit",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// Within the archive's data folder.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Part {
    #[serde(flatten)]
    pub object: Object,
    pub raw_size: u64,
    #[serde(flatten)]
    pub span: Span,
}

/// Which revisions a part holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    pub revisions: u64,
    pub first_id: String,
    pub last_id: String,
}

impl Span {
    pub(super) fn add(&mut self, id: &str) {
        if self.revisions == 0 {
            id.clone_into(&mut self.first_id);
        }
        id.clone_into(&mut self.last_id);
        self.revisions += 1;
    }

    /// A part holds either design docs or none.
    pub fn is_design(&self) -> bool {
        super::revision::order(&self.first_id).0
    }
}

/// Says that the database was deleted once this archive had been verified.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    pub format: u64,
    pub archive: String,
    pub database: String,
    pub server: ServerIdentity,
    pub owner: Option<Owner>,
    pub deleted_at: DateTime<Utc>,
}

/// A database's name as one segment of a path. No name holds a dot, and none grows longer.
pub(super) fn folder_name(database: &str) -> String {
    database.replace('/', ".")
}

pub(super) fn data_folder(database: &str, id: &str) -> String {
    format!("data/{}/{id}", folder_name(database))
}

pub(super) fn catalog_key(database: &str, id: &str, ending: &str) -> String {
    format!("catalog/{}/{id}{ending}", folder_name(database))
}

pub(super) const MANIFEST_ENDING: &str = ".json";
pub(super) const RECEIPT_ENDING: &str = ".receipt.json";

pub(super) fn part_name(number: usize) -> String {
    format!("part-{number:06}.jsonl.zst")
}

pub(super) fn blob_name(sha256: &str) -> String {
    format!("blob-{sha256}")
}

impl Manifest {
    /// `object` is where it was read, and `database` and `id` are what that place implies.
    pub(super) fn parse(
        bytes: &[u8],
        object: &str,
        database: &str,
        id: &str,
    ) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }

        let damaged = |problem: String| Error::Damaged {
            object: object.to_owned(),
            problem,
        };
        let malformed = |error| damaged(format!("is not a valid manifest: {error}"));
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let Version { format } = serde_json::from_slice(bytes).map_err(malformed)?;
        if format > FORMAT {
            return Err(Error::NewerFormat {
                object: object.to_owned(),
                format,
            });
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(malformed)?;
        if manifest.database != database || manifest.id != id {
            let (id, database) = (manifest.id, manifest.database);
            return Err(damaged(format!(
                "is the manifest of another archive, {id:?} of {database:?}"
            )));
        }
        manifest.check().map_err(damaged)?;
        Ok(manifest)
    }

    fn check(&self) -> Result<(), String> {
        for Object { name, .. } in self.objects() {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
            if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(is_plain) {
                return Err(format!(
                    "names the object {name:?}, which is outside its archive"
                ));
            }
        }
        let raw_sizes = self
            .parts
            .iter()
            .chain(&self.locals)
            .map(|part| part.raw_size);
        if raw_sizes
            .chain(self.objects().map(|object| object.size))
            .any(|size| size > OBJECT_LIMIT)
        {
            return Err(format!(
                "lists an object larger than the limit of {}",
                bytesize::ByteSize(OBJECT_LIMIT)
            ));
        }
        let is_numbered = (self.parts.iter().enumerate())
            .all(|(number, part)| part.object.name == part_name(number));
        let held = |parts: &[Part]| {
            parts
                .iter()
                .fold(0, |sum, part| part.span.revisions.saturating_add(sum))
        };
        let Totals {
            revisions,
            local_documents,
            ..
        } = self.totals;
        if self.parts.is_empty()
            || !is_numbered
            || held(&self.parts) != revisions
            || held(&self.locals) != local_documents
        {
            return Err("lists parts that do not add up to its totals".into());
        }
        Ok(())
    }

    /// Everything in its data folder.
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        let parts = self.parts.iter().chain(&self.locals);
        parts.map(|part| &part.object).chain(&self.blobs)
    }

    /// The parts after the header.
    pub fn revision_parts(&self) -> &[Part] {
        self.parts.get(1..).unwrap_or_default()
    }

    pub(super) fn data_folder(&self) -> String {
        data_folder(&self.database, &self.id)
    }

    pub(super) fn key(&self) -> String {
        catalog_key(&self.database, &self.id, MANIFEST_ENDING)
    }
}
