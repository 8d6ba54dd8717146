//! Where design docs come from: a database, or the keys of a ConfigMap.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::DesignDoc;
use crate::couch::{Class, Database, Error};
use crate::marker::is_own_record;

/// A design doc with its attachments, or all of a database's without them.
const LARGEST_REPLY: usize = 64 << 20;

/// The design docs that a box should have.
#[derive(Clone, Debug, Default)]
pub struct DesignSet {
    pub docs: BTreeMap<String, DesignDoc>,
    /// By id, why a file is not a design doc.
    pub broken: BTreeMap<String, String>,
    deleted: BTreeSet<String>,
    /// The database that they were read from, and whether it is partitioned.
    origin: Option<(Database, bool)>,
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub rev: String,
    pub doc: DesignDoc,
}

impl DesignSet {
    /// One design doc for each `NAME.json`. One that holds `"_deleted": true` is a tombstone.
    pub fn from_files(files: &BTreeMap<String, String>) -> Self {
        let mut set = Self::default();
        for (key, text) in files {
            let id = format!("_design/{}", key.strip_suffix(".json").unwrap_or(key));
            match parse_file(key, &id, text) {
                Ok(fields) if fields.get("_deleted") == Some(&Value::Bool(true)) => {
                    set.deleted.insert(id);
                }
                Ok(fields) => drop(set.docs.insert(id, DesignDoc::new(fields))),
                Err(why) => drop(set.broken.insert(id, format!("the key {key} {why}"))),
            }
        }
        set
    }

    pub async fn from_database(db: &Database, partitioned: bool) -> Result<Self, Error> {
        let docs = stored(db)
            .await?
            .into_iter()
            .filter(|(id, _)| !is_own_record(id, false));
        let docs = docs.map(|(id, stored)| (id, stored.doc)).collect();
        Ok(Self {
            docs,
            origin: Some((db.clone(), partitioned)),
            ..Self::default()
        })
    }

    /// The design docs as they must be written to mean the same in a database that is, or is not,
    /// partitioned.
    pub fn docs_for(&self, partitioned: bool) -> impl Iterator<Item = (&String, DesignDoc)> {
        let keep_global = partitioned && matches!(self.origin, Some((_, false)));
        self.docs.iter().map(move |(id, doc)| {
            (
                id,
                if keep_global {
                    doc.clone().kept_global()
                } else {
                    doc.clone()
                },
            )
        })
    }

    /// Absence is not deletion: an empty or half-made source must not strip the next box.
    pub(super) async fn has_tombstone(&self, id: &str) -> Result<bool, Error> {
        let Some((db, _)) = &self.origin else {
            return Ok(self.deleted.contains(id));
        };
        match db
            .get(&[id])
            .cost(Class::Read, 1)
            .json::<IgnoredAny>()
            .await
        {
            Err(error) if error.is_not_found() => Ok(error
                .refusal()
                .is_some_and(|refusal| refusal.reason == "deleted")),
            found => found.map(|_| false),
        }
    }
}

fn parse_file(key: &str, id: &str, text: &str) -> Result<Map<String, Value>, String> {
    if !key.ends_with(".json") || id == "_design/" {
        return Err("must be named NAME.json".into());
    }
    if is_own_record(id, false) {
        return Err("has a name that Timebox keeps for itself; rename it".into());
    }
    let fields: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("is not a JSON object: {error}"))?;
    match fields.get("_id") {
        Some(named) if named != id => Err(format!(
            "holds the _id {named}; rename the key or remove the _id"
        )),
        _ => Ok(fields),
    }
}

/// The winning revision of each live design doc, Timebox's own included, with its attachments.
pub async fn stored(db: &Database) -> Result<BTreeMap<String, Stored>, Error> {
    let mut all = BTreeMap::new();
    for (id, mut doc) in listed(db).await? {
        if doc.contains_key("_attachments") {
            let request = db
                .get(&[&id])
                .query("attachments", true)
                .limit(LARGEST_REPLY);
            doc = request.cost(Class::Read, 1).json().await?;
        }
        let rev = doc
            .get("_rev")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned();
        all.insert(
            id,
            Stored {
                rev,
                doc: DesignDoc::new(doc),
            },
        );
    }
    Ok(all)
}

/// The same as the server has them, with stubs for attachments.
pub(super) async fn listed(db: &Database) -> Result<Vec<(String, Map<String, Value>)>, Error> {
    #[derive(Deserialize)]
    struct Row {
        id: String,
        doc: Map<String, Value>,
    }

    let request = db
        .get(&["_design_docs"])
        .query("include_docs", true)
        .limit(LARGEST_REPLY);
    let whole = |body: bytes::Bytes| {
        let listing: Listing<Row> =
            serde_json::from_slice(&body).map_err(|error| error.to_string())?;
        // A box would be published without the missing doc. What Cloudant counts here is not known.
        let is_short = listing.total_rows > Some(listing.rows.len()) && !db.couch().is_cloudant();
        match is_short {
            true => Err("it lists fewer design docs than it counts".to_owned()),
            false => Ok(listing),
        }
    };
    let listing = request.cost(Class::Query, 1).parse(whole).await?;
    Ok(listing
        .rows
        .into_iter()
        .map(|row| (row.id, row.doc))
        .collect())
}

/// Changes whenever a design doc does, and is cheaper to get than the docs.
pub async fn revisions_digest(db: &Database) -> Result<String, Error> {
    let listing: Listing<Value> = db
        .get(&["_design_docs"])
        .cost(Class::Query, 1)
        .json()
        .await?;
    Ok(super::digest(&listing.rows))
}

#[derive(Deserialize)]
struct Listing<Row> {
    rows: Vec<Row>,
    total_rows: Option<usize>,
}
