//! Asking one box for the documents that a Mango selector matches.

use indexmap::IndexMap;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Error;
use super::collate::Position;
use super::feed::{Entry, Page, Pager, Row, Scope};
use super::field::{FieldPath, project};
use super::json::Json;

/// The limit of a search index, which is lower than a view's.
const MOST_SEARCH_ROWS: usize = 200;

#[derive(Clone, Debug)]
pub struct FindQuery {
    pub selector: Box<RawValue>,
    pub sort: Vec<FieldPath>,
    /// Empty for whole documents.
    pub fields: Vec<FieldPath>,
    /// A design doc without `_design/`, and perhaps the name of an index in it.
    pub use_index: Vec<String>,
}

#[derive(Serialize)]
struct Parameters<'a> {
    selector: &'a RawValue,
    sort: Vec<Value>,
    limit: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    fields: Vec<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    use_index: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    bookmark: Option<&'a str>,
}

impl FindQuery {
    fn parameters(&self, descending: bool, limit: usize) -> Parameters<'_> {
        let direction = if descending { "desc" } else { "asc" };
        let by = |field: &FieldPath| json!({ field.to_string(): direction });
        Parameters {
            selector: &self.selector,
            sort: self.sort.iter().map(by).collect(),
            limit,
            fields: Vec::new(),
            use_index: &self.use_index,
            bookmark: None,
        }
    }
}

/// The index that a box answers from, which decides the order of its documents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Index {
    AllDocs,
    Json(Vec<FieldPath>),
    /// Lucene's order is its own.
    Search,
}

impl Index {
    /// `None` if the box has no index that can answer.
    pub async fn choose(
        scope: &Scope,
        query: &FindQuery,
        descending: bool,
    ) -> Result<Option<Self>, Error> {
        #[derive(Deserialize)]
        struct Plan {
            index: Chosen,
        }
        #[derive(Deserialize)]
        struct Chosen {
            ddoc: Option<String>,
            name: String,
            r#type: String,
            def: Value,
        }

        let request = scope.post(&["_explain"], 1, 0);
        let request = request.json_body(&query.parameters(descending, 1));
        let index = match request.json::<Plan>().await {
            Err(error)
                if error
                    .refusal()
                    .is_some_and(|r| r.error == "no_usable_index") =>
            {
                return Ok(None);
            }
            plan => plan?.index,
        };
        // The server falls back to another index, which differs from a partial one in its rows.
        let design = index.ddoc.as_deref().unwrap_or_default();
        let used = [design.trim_start_matches("_design/"), &index.name];
        if query.use_index.iter().zip(used).any(|(a, b)| a != b) {
            return Ok(None);
        }
        let fields = Vec::<IndexMap<String, String>>::deserialize(&index.def["fields"]);
        let fields = fields.unwrap_or_default().into_iter().flatten();
        let fields = fields.map(|(name, _)| name.parse()).try_collect();
        Ok(Some(match (index.r#type.as_str(), fields) {
            ("special", _) => Self::AllDocs,
            ("json", Ok(fields)) => Self::Json(fields),
            _ => Self::Search,
        }))
    }
}

/// What the documents of all the boxes are merged by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MergeKey {
    pub fields: Vec<FieldPath>,
    pub by_id: bool,
}

impl MergeKey {
    /// Every document is equal, so one box follows another.
    pub const NONE: Self = Self {
        fields: Vec::new(),
        by_id: false,
    };

    /// `None` if the boxes' indexes share no order that satisfies `sort`.
    pub fn shared_by(indexes: &[Index], sort: &[FieldPath]) -> Option<Self> {
        let key = |fields: &[FieldPath], by_id| Self {
            fields: fields.to_vec(),
            by_id,
        };
        let is_json = |index: &Index| matches!(index, Index::Json(_));
        match indexes.iter().all_equal_value() {
            Ok(Index::AllDocs) => Some(key(&[], true)),
            Ok(Index::Json(fields)) => Some(key(fields, true)),
            _ if sort.is_empty() || indexes.len() < 2 => Some(Self::NONE),
            _ => indexes.iter().all(is_json).then(|| key(sort, false)),
        }
    }
}

pub struct FindPager {
    pub scope: Scope,
    pub query: FindQuery,
    pub descending: bool,
    pub index: Index,
    pub key: MergeKey,
    pub bookmark: Option<String>,
}

#[derive(Deserialize)]
struct Reply {
    docs: Vec<Box<RawValue>>,
    bookmark: String,
}

impl Pager for FindPager {
    async fn fetch(&mut self, mut rows: usize, _: usize) -> Result<Page, Error> {
        if self.index == Index::Search {
            rows = rows.min(MOST_SEARCH_ROWS);
        }
        let mut parameters = self.query.parameters(self.descending, rows);
        parameters.bookmark = self.bookmark.as_deref();
        if !self.query.fields.is_empty() {
            let needed = self.query.fields.iter().chain(&self.key.fields);
            let needed = needed.map(ToString::to_string).chain(["_id".to_owned()]);
            parameters.fields = needed.unique().collect();
        }
        let request = self.scope.post(&["_find"], rows, rows);
        let reply = request
            .json_body(&parameters)
            .parse(|body| serde_json::from_slice::<Reply>(&body).map(|reply| (reply, body.len())));
        let (reply, bytes) = reply.await?;
        self.bookmark = Some(reply.bookmark);
        let is_last = reply.docs.len() < rows;
        let entries = reply.docs.into_iter().map(|doc| self.entry(doc));
        Ok(Page {
            entries: entries
                .try_collect()
                .map_err(|error: serde_json::Error| Error::Row {
                    database: self.scope.database.name().to_owned(),
                    cause: error.to_string(),
                })?,
            bytes,
            is_last,
        })
    }
}

impl FindPager {
    fn entry(&self, doc: Box<RawValue>) -> serde_json::Result<Entry> {
        #[derive(Deserialize)]
        struct Identified {
            #[serde(rename = "_id")]
            id: String,
        }

        let Identified { id } = serde_json::from_str(doc.get())?;
        let value = |field: &FieldPath| field.find(doc.get()).map_or(Ok(Json::Null), Json::read);
        let position = Position {
            key: Json::Array(self.key.fields.iter().map(value).try_collect()?),
            id: self.key.by_id.then_some(id),
        };
        let row = Row {
            database: None,
            id: None,
            key: None,
            value: None,
            doc: Some(match self.query.fields.as_slice() {
                [] => doc,
                fields => project(&doc, fields)?,
            }),
        };
        Ok((position, row))
    }
}
