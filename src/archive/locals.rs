//! `_local` documents, which no feed shows.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::revision::Cursor;
use super::snapshot::unless_refused;
use super::{Batches, Error, Revision, is_definite_refusal, sha256};
use crate::couch::{self, Class, Database};
use crate::marker::is_own_record;

const ROWS_PER_PAGE: usize = 500;
const PAGE_LIMIT: usize = 8 << 20;
const SINGLE_LIMIT: usize = 64 << 20;
/// What the server keeps for its own indexes and shard copies.
const BOOKKEEPING: [&str; 5] = [
    "_local/purge-mrview-",
    "_local/purge-dreyfus-",
    "_local/purge-nouveau-",
    "_local/purge-mem3-",
    "_local/shard-sync-",
];

/// Whether it records how far a replication has come. Restored, it could make a replicator skip
/// documents that the database does not hold.
pub fn is_checkpoint(document: &Revision) -> bool {
    let body = document.body().unwrap_or_default();
    let has = |wanted: &str, start: &str| {
        body.iter()
            .any(|(name, value)| name == wanted && value.starts_with(start))
    };
    has("session_id", "\"")
        && has("history", "[")
        && (has("source_last_seq", "") || has("last_seq", ""))
}

/// The document as it is written again. Its `_rev` only counts writes, and cannot be kept.
pub fn without_rev(document: &Revision) -> Result<Vec<u8>, String> {
    let mut json = format!(
        r#"{{"_id":{}"#,
        serde_json::Value::from(document.id.as_str())
    );
    for (name, value) in document.body()? {
        json += &format!(",{}:{value}", serde_json::Value::from(name));
    }
    json.push('}');
    Ok(json.into())
}

/// Pages through the application's `_local` documents and the checkpoints, by id.
pub struct Reader {
    db: Database,
    after: Option<String>,
    limit: usize,
}

impl Reader {
    pub fn new(db: &Database) -> Self {
        Self {
            db: db.clone(),
            after: None,
            limit: ROWS_PER_PAGE,
        }
    }

    /// Only an empty page ends it, since some servers hide rows after applying the limit.
    pub async fn next(&mut self) -> Result<Option<Vec<Revision>>, couch::Error> {
        let mut page = loop {
            match self.page().await {
                Err(couch::Error::ReplyTooLarge { .. }) if self.limit > 1 => {
                    self.limit = self.limit.div_ceil(8)
                }
                page => break page?,
            }
        };
        let Some(last) = page.last() else {
            return Ok(None);
        };
        self.after = Some(last.id.clone());
        let is_bookkeeping = |id: &str| BOOKKEEPING.iter().any(|prefix| id.starts_with(prefix));
        page.retain(|document| {
            !is_bookkeeping(&document.id) && !is_own_record(&document.id, false)
        });
        page.dedup_by(|a, b| a.id == b.id);
        Ok(Some(page))
    }

    async fn page(&self) -> Result<Vec<Revision>, couch::Error> {
        #[derive(Deserialize)]
        struct Page<'a> {
            #[serde(borrow)]
            rows: Vec<Row<'a>>,
        }
        #[derive(Deserialize)]
        struct Row<'a> {
            #[serde(borrow)]
            doc: &'a RawValue,
        }

        let mut request = (self.db.get(&["_local_docs"]).probe())
            .query("include_docs", true)
            .query("limit", self.limit)
            .limit(if self.limit > 1 {
                PAGE_LIMIT
            } else {
                SINGLE_LIMIT
            })
            .cost(Class::Query, 1);
        if let Some(after) = &self.after {
            // One id can appear once for each shard, so `skip` would repeat rows.
            request = request.query_json("start_key", &format!("{after}\0"));
        }
        let parse = |body: bytes::Bytes| {
            let page: Page = serde_json::from_slice(&body).map_err(|error| error.to_string())?;
            let documents = page.rows.iter().map(|row| Revision::parse(&body, row.doc));
            let documents = documents.collect::<Result<Vec<_>, _>>()?;
            match documents.last() {
                Some(last) if Some(&last.id) <= self.after.as_ref() => {
                    Err("it ignores start_key".to_owned())
                }
                _ => Ok(documents),
            }
        };
        request.parse(parse).await
    }
}

/// The first of `expected`, checkpoints aside, that `db` does not hold with the same body. A
/// server that refuses to list `_local` documents shows none to be missing.
pub async fn first_missing(expected: Batches, db: &Database) -> Result<Option<String>, Error> {
    let (mut expected, mut pages) = (Cursor::new(expected), Reader::new(db));
    let mut page = Vec::<Revision>::new().into_iter();
    while let Some(wanted) = expected.next().await? {
        if is_checkpoint(&wanted) {
            continue;
        }
        let found = loop {
            if let Some(found) = page.find(|found| found.id >= wanted.id) {
                break found;
            }
            match pages.next().await {
                Ok(Some(next)) => page = next.into_iter(),
                Ok(None) => return Ok(Some(wanted.id)),
                Err(error) if is_definite_refusal(db, &error) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        };
        if without_rev(&found) != without_rev(&wanted) {
            return Ok(Some(wanted.id));
        }
    }
    Ok(None)
}

/// Of what a restore would write of the document.
pub fn digest(document: &Revision) -> Result<String, Error> {
    Ok(sha256(&without_rev(document).map_err(Error::Mismatch)?))
}

/// The [`digest`] of each `_local` document that `db` shows, by id. Cloudant may show none.
pub async fn digests(db: &Database) -> Result<BTreeMap<String, String>, Error> {
    let (mut digests, mut pages) = (BTreeMap::new(), Reader::new(db));
    loop {
        let Some(Some(page)) = unless_refused(db, pages.next().await.map_err(Error::from))? else {
            return Ok(digests);
        };
        for document in page {
            digests.insert(document.id.clone(), digest(&document)?);
        }
    }
}

/// Whether `db` shows any `_local` document but checkpoints.
pub async fn has_any(db: &Database) -> Result<bool, Error> {
    match LocalDigest::of(db).await {
        Err(Error::Couch(error)) if is_definite_refusal(db, &error) => Ok(false),
        digest => Ok(digest? != LocalDigest::default().finish()),
    }
}

/// Of the documents that a restore brings back: all but checkpoints.
#[derive(Default)]
pub(crate) struct LocalDigest(Sha256);

impl LocalDigest {
    pub fn add(&mut self, document: &Revision) -> Result<(), Error> {
        if !is_checkpoint(document) {
            self.0
                .update(without_rev(document).map_err(Error::Mismatch)?);
        }
        Ok(())
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finalize())
    }

    pub async fn of(db: &Database) -> Result<String, Error> {
        let (mut digest, mut pages) = (Self::default(), Reader::new(db));
        while let Some(page) = pages.next().await? {
            page.iter().try_for_each(|document| digest.add(document))?;
        }
        Ok(digest.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::super::revision::tests::revision;
    use super::*;

    #[test]
    fn only_a_replicators_record_is_a_checkpoint() {
        let is = |body: &str| is_checkpoint(&revision(&format!(r#"{{"_id":"_local/a",{body}}}"#)));
        assert!(is(
            r#""session_id":"s","source_last_seq":"9-x","history":[]"#
        ));
        assert!(is(
            r#""session_id":"s","last_seq":9,"history":[],"replicator":"pouchdb""#
        ));
        assert!(!is(r#""session_id":"s","history":["page 1"]"#));
        assert!(!is(r#""last_seq":"9-x""#));
    }
}
