//! What each box means by a view's name. Rows of different views must not be merged unnoticed.

use serde_json::Value;

use super::collate::Collation;
use super::view::{Output, ViewQuery};
use crate::couch::{self, Class, Database};

#[derive(Clone, Debug, PartialEq)]
pub struct Definition {
    /// Everything that decides which rows there are.
    map: [Value; 4],
    pub reduce: Option<String>,
    pub collation: Collation,
}

impl Definition {
    /// `None` if the box has no such view.
    pub async fn read(database: Database, query: &ViewQuery) -> Result<Option<Self>, couch::Error> {
        let request = database.get(&[&query.design_id()]).cost(Class::Read, 1);
        let design: Value = request.optional().await?.unwrap_or_default();
        let view = &design["views"][&query.name];
        let map = match &view["map"] {
            Value::Null => return Ok(None),
            Value::String(source) => source.trim().into(),
            other => other.clone(),
        };
        let uses_library = map.as_str().is_some_and(|map| map.contains("require"));
        let library = design["views"].get("lib").filter(|_| uses_library);
        let wants_rows = matches!(query.output, Output::Rows | Output::RowsWithDocuments);
        let reduce = view["reduce"].as_str().filter(|_| !wants_rows);
        Ok(Some(Self {
            map: [
                map,
                library.cloned().unwrap_or_default(),
                design["language"].as_str().unwrap_or("javascript").into(),
                (design["options"]["include_design"] == true).into(),
            ],
            reduce: reduce.map(|source| source.trim().to_owned()),
            collation: match view["options"]["collation"].as_str() {
                Some("raw") => Collation::Raw,
                _ => Collation::Unicode,
            },
        }))
    }

    /// The part that keeps the rows of the two from being merged.
    pub fn difference(&self, other: &Self, any_map: bool) -> Option<Part> {
        if self.collation != other.collation {
            Some(Part::Collation)
        } else if self.reduce != other.reduce {
            Some(Part::Reduce)
        } else {
            (self.map != other.map && !any_map).then_some(Part::Map)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Map,
    Reduce,
    Collation,
}
