//! Asking one box for the rows of a view.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::collate::{Order, Position};
use super::feed::{Entry, Page, Pager, Row, Scope};
use super::json::Json;
use super::{Error, reduce};

/// Groups fetched past a limit, in case the server's ICU orders some of them differently.
const SPARE_GROUPS: usize = 100;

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
    pub resume: Option<Resume>,
}

pub struct Resume {
    /// In the server's order: the first row not given out, or the last group that was.
    from: Position,
    /// In Timebox's order, the last group given out.
    farthest: Option<Position>,
}

impl Pager for ViewPager {
    async fn fetch(&mut self, rows: usize, wanted: usize) -> Result<Page, Error> {
        if self.reduces {
            self.fetch_groups(rows, wanted).await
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
                self.resume = Some(Resume {
                    from: last,
                    farthest: None,
                });
                return Ok(page);
            }
            rows *= 2;
        }
    }

    async fn fetch_groups(&mut self, rows: usize, wanted: usize) -> Result<Page, Error> {
        let order = self.order;
        let spare = if rows >= wanted { SPARE_GROUPS } else { 0 };
        let mut page = self.request(rows + spare).await?;
        let Some(last) = page.entries.last().map(|(position, _)| position.clone()) else {
            return Ok(page);
        };
        // A group's shortened key can lie past the end key, and CouchDB refuses such a range.
        let end = self.query.end_key.as_deref().map(Json::read);
        page.is_last |=
            end.is_some_and(|end| end.is_ok_and(|end| order.keys(&last.key, &end).is_gt()));

        let before = self.resume.take();
        if let Some(before) = &before {
            let is_new = |(position, _): &Entry| order.positions(position, &before.from).is_ne();
            page.entries.retain(is_new);
        }
        let mut farthest = before.and_then(|before| before.farthest);
        if self.is_combined {
            // ICU versions disagree on a few characters, and equal keys must meet in the merge.
            page.entries.sort_by(|a, b| order.positions(&a.0, &b.0));
            let all = farthest
                .iter()
                .chain(page.entries.iter().map(|entry| &entry.0));
            let mut pairs = all.clone().zip(all.clone().skip(1));
            if let Some((left, right)) = pairs.find(|(a, b)| order.positions(a, b).is_ge()) {
                return Err(Error::Collation {
                    database: self.scope.database.name().to_owned(),
                    keys: [left.key.to_string(), right.key.to_string()],
                });
            }
            farthest = all.last().cloned();
        }
        self.resume = Some(Resume {
            from: last,
            farthest,
        });
        Ok(page)
    }

    async fn request(&self, rows: usize) -> Result<Page, Error> {
        let query = &self.query;
        let from = self.resume.as_ref().map(|resume| &resume.from);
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
