//! Reading a bounded sample of a database's documents.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::documents::Sample;
use crate::couch::{Class, Database, DatabaseInfo, Error};

const PAGE_BYTES: u64 = 4 << 20;
/// A sample of very large documents stops here.
const SAMPLE_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
struct Listing {
    #[serde(alias = "results")]
    rows: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    #[serde(default)]
    deleted: bool,
}

#[derive(Deserialize)]
struct Page {
    rows: Vec<Row>,
}

/// Only the key is there if the document has been purged since it was listed.
#[derive(Deserialize)]
struct Row {
    key: String,
    value: Option<Revision>,
    doc: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Revision {
    rev: String,
}

/// Reads up to `size` documents, and says whether that was all of them.
pub async fn sample(
    database: &Database,
    info: &DatabaseInfo,
    size: usize,
) -> Result<(Sample, bool), Error> {
    let is_small = info.doc_count <= size as u64;
    // The server can only reach the middle of a database by reading up to it, so both ends of
    // both of its orders stand for it.
    let ends: &[_] = match is_small {
        true => &[("_all_docs", false)],
        false => &[
            ("_all_docs", false),
            ("_all_docs", true),
            ("_changes", false),
            ("_changes", true),
        ],
    };
    let mut ids = BTreeSet::new();
    for (order, descending) in ends {
        let request = database.get(&[order]).cost(Class::Query, 1);
        let request = request
            .query("descending", descending)
            .query("buffer_response", true);
        let listing: Listing = request
            .query("limit", size.div_ceil(ends.len()))
            .json()
            .await?;
        let data = listing.rows.into_iter().filter(|row| !row.deleted);
        ids.extend(
            data.map(|row| row.id)
                .filter(|id| !id.starts_with("_design/")),
        );
    }

    let ids = Vec::from_iter(ids);
    let usual_bytes = (info.data_bytes / info.doc_count.max(1)).max(1);
    let mut page_size = (PAGE_BYTES / usual_bytes).max(1) as usize;
    let (mut sample, mut left, mut bytes) = (Sample::default(), ids.as_slice(), 0);
    while !left.is_empty() && bytes < SAMPLE_BYTES {
        let (keys, rest) = left.split_at(page_size.min(left.len()));
        let request = database.post(&["_all_docs"]).cost(Class::Query, 1);
        let body = json!({ "keys": keys, "include_docs": true, "conflicts": true });
        match request
            .query("buffer_response", true)
            .json_body(&body)
            .json::<Page>()
            .await
        {
            Err(Error::ReplyTooLarge { .. }) if keys.len() > 1 => page_size = keys.len() / 2,
            page => {
                for row in page?.rows {
                    if let (Some(Revision { rev }), Some(doc)) = (row.value, row.doc) {
                        bytes += doc.get().len();
                        sample.add(&row.key, &rev, &doc);
                    }
                }
                left = rest;
            }
        }
    }
    Ok((sample, is_small && left.is_empty()))
}
