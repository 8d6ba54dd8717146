//! Asking one box for the rows of a view.

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::collate::{Order, Position};
use super::feed::{Entry, Page, Pager, Row, Scope};
use super::json::Json;
use super::{Error, reduce};

/// The smallest page in a search for a key to stop at, however few groups are wanted.
const GROUPS_READ_ON: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct ViewQuery {
    /// Without `_design/`.
    pub design: String,
    pub name: String,
    pub start_key: Option<Box<RawValue>>,
    pub end_key: Option<Box<RawValue>>,
    pub exclude_end: bool,
    pub output: Output,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Output {
    /// A total if the view has a reduce function, and else its rows.
    #[default]
    Natural,
    Rows,
    RowsWithDocuments,
    /// A total for each key.
    Groups,
    /// A total for each run of array keys that start with the same so many items.
    GroupLevel(u32),
}

impl ViewQuery {
    pub(super) fn design_id(&self) -> String {
        format!("_design/{}", self.design)
    }
}

impl std::fmt::Display for ViewQuery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.design, self.name)
    }
}

#[derive(Serialize)]
struct Parameters<'a> {
    limit: usize,
    descending: bool,
    reduce: bool,
    include_docs: bool,
    inclusive_end: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    group: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    group_level: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    start_key: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    start_key_doc_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    end_key: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Reply {
    rows: Vec<ReplyRow>,
    /// A query that fails after its first row still answers 200.
    error: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct ReplyRow {
    id: Option<String>,
    key: Box<RawValue>,
    #[serde(default, deserialize_with = "even_null")]
    value: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "even_null")]
    doc: Option<Box<RawValue>>,
    error: Option<Box<RawValue>>,
    reason: Option<Box<RawValue>>,
}

fn even_null<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// Each page starts from a row of the one before. `skip` would lose a row whenever that one had
/// been deleted in between.
pub struct ViewPager {
    pub scope: Scope,
    pub query: ViewQuery,
    pub order: Order,
    pub reduces: bool,
    /// Whether its totals will be added to those of other boxes.
    pub is_combined: bool,
    /// The first row that has not been given out, or the last group that has.
    pub resume: Option<Position>,
}

impl Pager for ViewPager {
    async fn fetch(&mut self, rows: usize, wanted: usize) -> Result<Page, Error> {
        if self.reduces {
            self.fetch_groups(rows).await
        } else {
            self.fetch_rows(rows, wanted).await
        }
    }
}

impl ViewPager {
    async fn fetch_rows(&mut self, mut rows: usize, wanted: usize) -> Result<Page, Error> {
        loop {
            let mut page = self.request(rows).await?;
            if page.is_last || page.entries.len() >= wanted {
                return Ok(page);
            }
            // A document can emit one key many times, and a page can only start at the first.
            let last = page.entries[page.entries.len() - 1].0.clone();
            let differs = |(position, _): &Entry| self.order.positions(position, &last).is_ne();
            if let Some(before_last) = page.entries.iter().rposition(differs) {
                page.entries.truncate(before_last + 1);
                self.resume = Some(last);
                return Ok(page);
            }
            rows *= 2;
        }
    }

    /// Equal keys must meet in the merge, though versions of ICU disagree on some characters. So
    /// groups are put in Timebox's order, and a page ends only at a key that all versions agree on.
    async fn fetch_groups(&mut self, mut rows: usize) -> Result<Page, Error> {
        let (order, start) = (self.order, self.resume.clone());
        let mut page = self.next_groups(rows).await?;
        let is_disputed = |last: &Position| order.collation.is_disputed(&last.key);
        while self.is_combined && !page.is_last && self.resume.as_ref().is_some_and(is_disputed) {
            rows = rows.max(GROUPS_READ_ON);
            let more = self.next_groups(rows).await;
            let more = more.inspect_err(|_| self.resume = start.clone())?;
            page.entries.extend(more.entries);
            (page.bytes, page.is_last) = (page.bytes + more.bytes, more.is_last);
        }
        if self.is_combined {
            page.entries.sort_by(|a, b| order.positions(&a.0, &b.0));
            let end = self.resume.iter().filter(|_| !page.is_last);
            let keys = start
                .iter()
                .chain(page.entries.iter().map(|entry| &entry.0));
            let unsorted = keys
                .clone()
                .tuple_windows()
                .find(|(a, b)| order.positions(a, b).is_ge());
            let overshoot = keys
                .last()
                .into_iter()
                .zip(end)
                .find(|(a, b)| order.positions(a, b).is_gt());
            if let Some((left, right)) = unsorted.or(overshoot) {
                return Err(Error::Collation {
                    database: self.scope.database.name().to_owned(),
                    keys: [left.key.to_string(), right.key.to_string()],
                });
            }
        }
        Ok(page)
    }

    async fn next_groups(&mut self, rows: usize) -> Result<Page, Error> {
        let order = self.order;
        let mut page = self.request(rows).await?;
        let Some(last) = page.entries.last().map(|(position, _)| position.clone()) else {
            return Ok(page);
        };
        // Downwards, a group's shortened key can lie past the end key, a range that CouchDB refuses.
        if let (Json::Array(group), Some(Ok(Json::Array(end)))) =
            (&last.key, self.query.end_key.as_deref().map(Json::read))
        {
            let is_start_of_end =
                std::iter::zip(group, &end).all(|(a, b)| order.keys(a, b).is_eq());
            page.is_last |= order.descending && group.len() < end.len() && is_start_of_end;
        }
        if let Some(given) = self.resume.replace(last) {
            page.entries
                .retain(|(position, _)| order.positions(position, &given).is_ne());
        }
        Ok(page)
    }

    async fn request(&self, rows: usize) -> Result<Page, Error> {
        let query = &self.query;
        let from = self.resume.as_ref();
        let from_key = from.map(|from| from.key.to_raw());
        let parameters = Parameters {
            limit: rows,
            descending: self.order.descending,
            reduce: self.reduces,
            include_docs: query.output == Output::RowsWithDocuments,
            inclusive_end: !query.exclude_end,
            group: query.output == Output::Groups,
            group_level: match query.output {
                Output::GroupLevel(level) => Some(level),
                _ => None,
            },
            start_key: from_key.as_deref().or(query.start_key.as_deref()),
            start_key_doc_id: from.and_then(|from| from.id.as_deref()),
            end_key: query.end_key.as_deref(),
        };
        let path = ["_design", &query.design, "_view", &query.name];
        let documents = if parameters.include_docs { rows } else { 0 };
        let request = self.scope.post(&path, rows, documents);
        let reply = request.json_body(&parameters).parse(|body| {
            match serde_json::from_slice::<Reply>(&body) {
                Ok(Reply { rows, error: None }) => Ok((rows, body.len())),
                Ok(Reply {
                    error: Some(error), ..
                }) => Err(format!("it ends with the error {error}")),
                Err(error) => Err(error.to_string()),
            }
        });
        let (found, bytes) = reply.await?;
        let is_last = found.len() < rows;
        let entries = found.into_iter().map(|row| self.entry(row));
        let entries = entries.collect::<Result<_, _>>();
        Ok(Page {
            entries: entries.map_err(|cause| Error::Row {
                database: self.scope.database.name().to_owned(),
                cause,
            })?,
            bytes,
            is_last,
        })
    }

    fn entry(&self, row: ReplyRow) -> Result<Entry, String> {
        let read = |raw| Json::read(raw).map_err(|error| error.to_string());
        let (Some(value), None) = (row.value, &row.error) else {
            let parts = [row.error, row.reason].into_iter().flatten();
            return Err(itertools::join(parts, ": "));
        };
        if self.reduces
            && let Some(failure) = reduce::failure(&read(&value)?)
        {
            return Err(failure);
        }
        let position = Position {
            key: read(&row.key)?,
            id: row.id.clone(),
        };
        let row = Row {
            database: None,
            id: row.id,
            key: Some(row.key),
            value: Some(value),
            doc: row.doc,
        };
        Ok((position, row))
    }
}
