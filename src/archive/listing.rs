//! The leaf revisions of a database, from its changes feed, sorted in a temporary file.

use std::io;

use ext_sort::{ExternalSorter, ExternalSorterBuilder, LimitedBufferBuilder};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::revision::order;
use super::{Error, Spool, Spooler, Task};
use crate::couch::{self, Class, Database};
use crate::marker::is_own_record;
use crate::progress::Progress;

/// With more ids than this, CouchDB reads the whole feed to find them.
pub const IDS_PER_LOOKUP: usize = 100;
pub(super) const ROWS_PER_PAGE: usize = 10_000;
/// About 10 MB of entries are sorted in memory at a time.
const ROWS_PER_RUN: u64 = 50_000;
/// Each sorted run is an open file, and a process is commonly allowed 1,024.
const MOST_RUNS: u64 = 400;
/// A feed may rewind, but one that has repeated the database this often is not going to end.
const MOST_PASSES: u64 = 20;

/// One document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    /// Its leaves, sorted.
    pub revs: Vec<String>,
    /// Whether every leaf is a tombstone.
    pub deleted: bool,
}

/// Cheap to clone. Timebox's own records are counted and otherwise left out.
#[derive(Clone, Debug)]
pub struct Listing {
    rows: Spool<(String, Vec<String>, bool)>,
    /// Where a later listing can carry on.
    pub last_seq: String,
    /// Whether it covers the whole database, and not only what changed since a sequence.
    pub is_whole: bool,
    pub counts: Counts,
    /// Of all ids and revisions; see `docs/archive-format.md`.
    pub digest: String,
    /// A document that the feed showed with two different sets of leaves. The later set is kept.
    pub unsettled: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub live: u64,
    pub deleted: u64,
    pub revisions: u64,
    pub own_records: u64,
}

impl Counts {
    /// Comparable with the database's own count.
    pub fn all_documents(&self) -> u64 {
        self.live + self.deleted + self.own_records
    }
}

#[derive(Default)]
pub(super) struct LeafDigest(Sha256);

impl LeafDigest {
    pub fn add(&mut self, id: &str, rev: &str) {
        for text in [id, rev] {
            self.0.update((text.len() as u64).to_be_bytes());
            self.0.update(text);
        }
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finalize())
    }
}

/// A page that lacks `last_seq` does not parse, so the end of a stream never passes for the end
/// of the feed.
#[derive(Deserialize)]
struct Page {
    results: Vec<Row>,
    last_seq: String,
    pending: Option<u64>,
}

#[derive(Deserialize)]
struct Row {
    id: String,
    changes: Vec<Change>,
    #[serde(default)]
    deleted: bool,
}

#[derive(Deserialize)]
struct Change {
    rev: String,
}

impl From<Row> for Entry {
    fn from(
        Row {
            id,
            changes,
            deleted,
        }: Row,
    ) -> Self {
        let mut revs: Vec<String> = changes.into_iter().map(|change| change.rev).collect();
        revs.sort_unstable();
        revs.dedup();
        revs.shrink_to_fit();
        Self { id, revs, deleted }
    }
}

/// Those of up to [`IDS_PER_LOOKUP`] documents that the database has, by id.
pub async fn entries_of(db: &Database, ids: &[String]) -> Result<Vec<Entry>, Error> {
    let request = (db.post(&["_changes"]))
        .query("style", "all_docs")
        .query("filter", "_doc_ids")
        .query("seq_interval", IDS_PER_LOOKUP + 1)
        .json_body(&serde_json::json!({ "doc_ids": ids }));
    let page: Page = request.cost(Class::Query, 1).json().await?;
    let by_id = page
        .results
        .into_iter()
        .map(|row| (row.id.clone(), row.into()));
    Ok(std::collections::BTreeMap::from_iter(by_id)
        .into_values()
        .collect())
}

impl Listing {
    /// Lists every document, or those that changed `since` a sequence. `documents` is about how
    /// many the database holds.
    pub async fn take(
        db: &Database,
        since: Option<&str>,
        documents: u64,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let (pages, received) = mpsc::channel(1);
        let sorting = Task::compute(move || sort(received, documents));
        let mut last_seq = since.unwrap_or("0").to_owned();
        let (mut limit, mut rows) = (ROWS_PER_PAGE, 0);
        loop {
            let page = match page(db, &last_seq, limit).await {
                Err(couch::Error::ReplyTooLarge { .. }) if limit > 1 => {
                    limit = limit.div_ceil(8);
                    continue;
                }
                page => page?,
            };
            let count = page.results.len();
            let is_last = count == 0 || page.pending == Some(0);
            rows += count as u64 + 1;
            last_seq = page.last_seq;
            progress.advance(count as u64);
            // A sorter that has stopped says why below.
            if pages.send(Some(page.results)).await.is_err() || is_last {
                break;
            }
            if rows > MOST_PASSES * (documents + limit as u64) {
                return Err(Error::Mismatch(format!(
                    "the changes feed of {} has not ended after {rows} rows, for {documents} documents",
                    db.name()
                )));
            }
        }
        let _ = pages.send(None).await;
        let sorted = sorting.finish().await?;
        Ok(Self {
            last_seq,
            is_whole: since.is_none(),
            ..sorted
        })
    }

    /// In archive order. It can be read any number of times, at once too.
    pub fn entries(&self) -> impl Iterator<Item = Result<Entry, Error>> + Send + use<> {
        let entry = |(id, revs, deleted)| Entry { id, revs, deleted };
        self.rows.read().map(move |row| row.map(entry))
    }

    /// Each id and revision, in archive order.
    pub(super) fn leaves(
        &self,
    ) -> impl Iterator<Item = Result<(String, String), Error>> + Send + use<> {
        use itertools::Itertools;
        let leaves = |Entry { id, revs, .. }| std::iter::repeat_n(id, revs.len()).zip(revs);
        self.entries().map_ok(leaves).flatten_ok()
    }

    /// The first document here whose leaves are not the same in `known`.
    pub fn first_not_in(&self, known: &Self) -> Result<Option<String>, Error> {
        let mut known = known.entries();
        for entry in self.entries() {
            let entry = entry?;
            let is_reached = |other: &Result<Entry, _>| {
                !other
                    .as_ref()
                    .is_ok_and(|other| order(&other.id) < order(&entry.id))
            };
            if known.find(is_reached).transpose()?.as_ref() != Some(&entry) {
                return Ok(Some(entry.id));
            }
        }
        Ok(None)
    }
}

async fn page(db: &Database, since: &str, limit: usize) -> Result<Page, couch::Error> {
    let request = (db.get(&["_changes"]))
        .query("style", "all_docs")
        .query("since", since)
        .query("limit", limit)
        // Encoding a sequence for each row, and sending each in a chunk, is most of the cost.
        .query("seq_interval", limit + 1)
        .query("buffer_response", true)
        .cost(Class::Query, 1);
    request
        .parse(|body| {
            let page: Page = serde_json::from_slice(&body).map_err(|error| error.to_string())?;
            match page.results.iter().find(|row| row.changes.is_empty()) {
                Some(row) => Err(format!("it names no revision of {:?}", row.id)),
                None => Ok(page),
            }
        })
        .await
}

/// `None` ends the input. A channel that closes without it means that the caller has gone.
fn sort(mut pages: mpsc::Receiver<Option<Vec<Row>>>, documents: u64) -> Result<Listing, Error> {
    let mut rows = Vec::new().into_iter();
    let input = std::iter::from_fn(|| {
        while rows.len() == 0 {
            match pages.blocking_recv() {
                Some(page) => rows = page?.into_iter(),
                None => return Some(Err(io::Error::other("cancelled"))),
            }
        }
        rows.next().map(|row| Ok(Entry::from(row)))
    });
    let run = ROWS_PER_RUN.max(documents / MOST_RUNS) as usize;
    let sorter: ExternalSorter<Entry, io::Error> = ExternalSorterBuilder::new()
        .with_threads_number(1)
        .with_buffer(LimitedBufferBuilder::new(run, false))
        .build()
        .map_err(Error::scratch)?;
    // The sort is stable, so a document's latest row comes last.
    let sorted = sorter.sort_by(input, |a, b| order(&a.id).cmp(&order(&b.id)));
    let mut sorted = sorted.map_err(Error::scratch)?.peekable();

    let mut kept = Spooler::new()?;
    let (mut counts, mut digest, mut unsettled) = (Counts::default(), LeafDigest::default(), None);
    while let Some(entry) = sorted.next() {
        let entry = entry.map_err(Error::scratch)?;
        let is_own = is_own_record(&entry.id, entry.deleted);
        match sorted.peek() {
            Some(Ok(later)) if later.id == entry.id => {
                if *later != entry && !is_own {
                    unsettled = Some(entry.id);
                }
            }
            _ if is_own => counts.own_records += 1,
            _ => {
                counts.live += u64::from(!entry.deleted);
                counts.deleted += u64::from(entry.deleted);
                counts.revisions += entry.revs.len() as u64;
                entry.revs.iter().for_each(|rev| digest.add(&entry.id, rev));
                kept.push(&(entry.id, entry.revs, entry.deleted))?;
            }
        }
    }
    Ok(Listing {
        rows: kept.finish()?,
        last_seq: String::new(),
        is_whole: false,
        counts,
        digest: digest.finish(),
        unsettled,
    })
}
