//! The two requests that give a revision's body.

use std::collections::HashSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use super::reader::JOB_LIMIT;
use super::{Reading, Revision};
use crate::couch::{self, Class, Database};

/// A document costs about two thirds as much in a range as in `_bulk_get`, so a range pays only
/// when it settles at least this share of its documents.
const RANGE_PERCENT: usize = 70;
/// Room in a range for ids that were not listed, such as Timebox's own.
const RANGE_SLACK: usize = 16;

#[derive(Clone, Serialize)]
pub(super) struct Leaf {
    pub id: String,
    pub rev: String,
    /// Whether `_all_docs` shows all there is to it, attachments aside.
    #[serde(skip)]
    pub is_in_range: bool,
}

/// Those of `leaves` that one page of `_all_docs` settles, in order. What it fails to show, such
/// as a null document, is left for `_bulk_get` to read or to fail on.
pub(super) async fn range(db: &Database, leaves: &[Leaf]) -> Result<Vec<Revision>, couch::Error> {
    #[derive(Deserialize)]
    struct Page<'a> {
        #[serde(borrow)]
        rows: Vec<Row<'a>>,
    }
    #[derive(Deserialize)]
    struct Row<'a> {
        #[serde(borrow)]
        doc: Option<&'a RawValue>,
    }

    let wanted: Vec<&Leaf> = leaves.iter().filter(|leaf| leaf.is_in_range).collect();
    let is_metered = db.couch().limits().rates.reads.is_some();
    let pays = is_metered || wanted.len() * 100 >= leaves.len() * RANGE_PERCENT;
    let ([first, .., last], true) = (&wanted[..], pays) else {
        return Ok(Vec::new());
    };
    let query = json!({
        "start_key": first.id,
        "end_key": last.id,
        "limit": leaves.len() + RANGE_SLACK,
        "include_docs": true,
        "att_encoding_info": true,
    });
    let request = db
        .post(&["_all_docs"])
        .query("buffer_response", true)
        .json_body(&query);
    let parse = |body: Bytes| {
        let text = str::from_utf8(&body).map_err(|error| error.to_string())?;
        let page: Page = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut found = Vec::with_capacity(wanted.len());
        let mut wanted = wanted.iter().peekable();
        for document in page.rows.iter().filter_map(|row| row.doc) {
            let revision = Revision::parse(&body, document)?;
            while wanted.next_if(|leaf| leaf.id < revision.id).is_some() {}
            if wanted
                .next_if(|leaf| leaf.id == revision.id && leaf.rev == revision.rev)
                .is_some()
            {
                found.push(revision);
            }
        }
        Ok::<_, String>(found)
    };
    request
        .cost(Class::Query, 1)
        .limit(JOB_LIMIT)
        .parse(parse)
        .await
}

/// All of `leaves`, in order, or an error: CouchDB reports a failed read as a row under status 200.
pub(super) async fn bulk_get(
    db: &Database,
    leaves: &[Leaf],
    option: &str,
    limit: usize,
    reading: Reading,
) -> Result<Vec<Revision>, couch::Error> {
    #[derive(Serialize)]
    struct Query<'a> {
        docs: &'a [Leaf],
    }
    #[derive(Deserialize)]
    struct Reply<'a> {
        #[serde(borrow)]
        results: Vec<Document<'a>>,
    }
    #[derive(Deserialize)]
    struct Document<'a> {
        #[serde(borrow)]
        docs: Vec<Row<'a>>,
    }
    #[derive(Deserialize)]
    struct Row<'a> {
        #[serde(borrow)]
        ok: Option<&'a RawValue>,
        #[serde(default)]
        error: serde_json::Value,
    }

    let parse = |body: Bytes| {
        let text = str::from_utf8(&body).map_err(|error| error.to_string())?;
        let reply: Reply = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut found = Vec::with_capacity(leaves.len());
        let mut gone = HashSet::new();
        for row in reply.results.iter().flat_map(|document| &document.docs) {
            if reading.skips_missing && row.error["error"] == "not_found" {
                gone.insert((row.error["id"].as_str(), row.error["rev"].as_str()));
                continue;
            }
            let document = row.ok.ok_or_else(|| {
                format!(
                    "a document could not be read: {:.300}",
                    row.error.to_string()
                )
            })?;
            let revision = Revision::parse(&body, document)?;
            revision.ancestry()?;
            found.push(revision.without_empty_history());
        }
        found.sort_by(|a, b| a.key().cmp(&b.key()));
        let is_there = |place: usize, leaf: &Leaf| {
            found
                .get(place)
                .is_some_and(|it| it.id == leaf.id && it.rev == leaf.rev)
        };
        match leaves
            .iter()
            .filter(|leaf| !gone.contains(&(Some(&leaf.id), Some(&leaf.rev))))
            .enumerate()
            .find(|(place, leaf)| !is_there(*place, leaf))
        {
            Some((_, leaf)) => Err(format!(
                "revision {} of {:?} is missing from it",
                leaf.rev, leaf.id
            )),
            None if found.len() + gone.len() > leaves.len() => {
                Err("it holds revisions that were not asked for".to_owned())
            }
            None => Ok(found),
        }
    };
    (db.post(&["_bulk_get"]))
        .query("revs", true)
        .query(option, true)
        .query("buffer_response", true)
        .json_body(&Query { docs: leaves })
        .cost(Class::Read, leaves.len())
        .limit(limit)
        .parse(parse)
        .await
}
