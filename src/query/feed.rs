//! The rows of one box, fetched a page ahead of their reader.

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Error;
use super::collate::Position;
use crate::couch::{self, Class, Database, Request};

/// The pages of all the boxes together aim at this size.
const ALL_PAGES_BYTES: usize = 16 << 20;
const SMALLEST_PAGE_BYTES: usize = 16 << 10;
const LARGEST_PAGE_BYTES: usize = 4 << 20;
/// What a row is taken to weigh before any has been seen.
const GUESSED_ROW_BYTES: usize = 1000;
/// What even the shortest row takes in memory.
const LEAST_ROW_BYTES: usize = 250;
/// A page must reach past the row that the page before it ended on.
const FEWEST_ROWS: usize = 2;
/// Two documents of the largest size that CouchDB allows, with every character escaped.
const LARGEST_REPLY: usize = 96 << 20;
/// Cloudant's limit for a query of one partition.
const MOST_PARTITION_ROWS: usize = 2000;
/// Cloudant charges a query of one partition as a read for this many rows.
const ROWS_PER_READ: usize = 100;

/// A row of a view, or a document that a selector matches.
#[derive(Debug, Serialize)]
pub struct Row {
    /// `None` in a total, which has no one box.
    #[serde(skip)]
    pub database: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doc: Option<Box<RawValue>>,
}

pub type Entry = (Position, Row);

/// Pages through one box.
pub trait Pager: Send + 'static {
    /// Asks for `rows` rows. `wanted` is how many more the reader can use.
    fn fetch(
        &mut self,
        rows: usize,
        wanted: usize,
    ) -> impl Future<Output = Result<Page, Error>> + Send;
}

pub struct Page {
    pub entries: Vec<Entry>,
    pub bytes: usize,
    pub is_last: bool,
}

/// A box, or one partition of it.
#[derive(Clone)]
pub struct Scope {
    pub database: Database,
    pub partition: Option<String>,
}

impl Scope {
    /// A query that returns up to `rows` rows, `documents` of them with a document.
    pub fn post(&self, path: &[&str], rows: usize, documents: usize) -> Request {
        let request = match &self.partition {
            Some(partition) => self
                .database
                .post(&[&["_partition", partition], path].concat())
                .cost(Class::Read, rows.div_ceil(ROWS_PER_READ) + documents),
            None => self.database.post(path).cost(Class::Query, 1),
        };
        // Unbuffered, the server writes each row to the socket by itself.
        request.query("buffer_response", true).limit(LARGEST_REPLY)
    }

    fn most_rows(&self, with_documents: bool) -> usize {
        let couch = self.database.couch();
        match self.partition {
            Some(_) if with_documents => couch.batch_size(Class::Read, MOST_PARTITION_ROWS),
            Some(_) => MOST_PARTITION_ROWS,
            None => usize::MAX,
        }
    }
}

/// How much each box is asked for.
#[derive(Clone, Copy)]
pub struct Appetite {
    pub boxes: usize,
    pub with_documents: bool,
    pub wanted: usize,
    pub page_size: usize,
}

pub struct Feed {
    pub database: Arc<str>,
    page: std::vec::IntoIter<Entry>,
    pages: mpsc::Receiver<Result<Page, Error>>,
    is_done: bool,
    _task: AbortOnDropHandle<()>,
}

impl Feed {
    pub fn start(scope: &Scope, mut pager: impl Pager, appetite: Appetite) -> Self {
        let page_bytes = ALL_PAGES_BYTES / appetite.boxes.max(1);
        let page_bytes = page_bytes.clamp(SMALLEST_PAGE_BYTES, LARGEST_PAGE_BYTES);
        let most_rows = scope
            .most_rows(appetite.with_documents)
            .min(appetite.page_size);
        let mut row_bytes = GUESSED_ROW_BYTES;
        let mut wanted = appetite.wanted;
        let (sender, pages) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            while let Ok(place) = sender.reserve().await {
                let page = loop {
                    let rows = (page_bytes / row_bytes).min(most_rows).min(wanted);
                    match pager.fetch(rows.max(FEWEST_ROWS), wanted).await {
                        Err(Error::Couch(couch::Error::ReplyTooLarge { limit, .. }))
                            if rows > FEWEST_ROWS =>
                        {
                            row_bytes = (row_bytes * 2).max(limit / rows);
                        }
                        outcome => break outcome,
                    }
                };
                let page = page.map(|mut page| {
                    row_bytes = (page.bytes / page.entries.len().max(1)).max(LEAST_ROW_BYTES);
                    wanted = wanted.saturating_sub(page.entries.len());
                    page.is_last |= wanted == 0;
                    page
                });
                let has_more = page.as_ref().is_ok_and(|page| !page.is_last);
                place.send(page);
                if !has_more {
                    return;
                }
            }
        });
        Self {
            database: scope.database.name().into(),
            page: Vec::new().into_iter(),
            pages,
            is_done: false,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Entry>, Error> {
        loop {
            if let Some((position, mut row)) = self.page.next() {
                row.database = Some(self.database.clone());
                return Ok(Some((position, row)));
            }
            if self.is_done {
                return Ok(None);
            }
            let page = self.pages.recv().await;
            let page = page.expect("a feed ends with its last page or an error")?;
            self.is_done = page.is_last;
            self.page = page.entries.into_iter();
        }
    }
}
