//! A design doc as content, apart from where it is stored.

use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

/// The fields that decide what a design doc indexes.
const INDEX_FIELDS: [&str; 5] = ["language", "options", "views", "indexes", "nouveau"];

/// Keeps its keys in order, because the order of a Mango index's fields defines the index.
#[derive(Clone, Debug)]
pub struct DesignDoc(Map<String, Value>);

impl DesignDoc {
    /// Drops what belongs to one stored copy: its id, its history, a passing exemption from its
    /// validator, and how its attachments are kept.
    pub fn new(mut fields: Map<String, Value>) -> Self {
        super::exemption::reinstate(&mut fields);
        let attachments = fields.shift_remove("_attachments");
        fields.retain(|key, _| !key.starts_with('_'));
        if let Some(Value::Object(mut attachments)) = attachments.filter(|all| *all != json!({})) {
            attachments.sort_keys();
            for attachment in attachments.values_mut() {
                let content_type = attachment["content_type"]
                    .as_str()
                    .unwrap_or("application/octet-stream");
                *attachment = json!({ "content_type": content_type, "data": attachment["data"] });
            }
            fields.insert("_attachments".into(), attachments.into());
        }
        Self(fields)
    }

    pub fn digest(&self) -> String {
        digest(&self.0)
    }

    pub fn get(&self, field: &str) -> Option<&Value> {
        self.0.get(field)
    }

    pub fn language(&self) -> &str {
        self.get("language")
            .and_then(Value::as_str)
            .unwrap_or("javascript")
    }

    /// Whether its views are partitioned, in a database that is or is not.
    pub fn is_partitioned(&self, in_partitioned: bool) -> bool {
        self.get("options")
            .and_then(|options| options["partitioned"].as_bool())
            .unwrap_or(in_partitioned)
    }

    /// For a move into a partitioned database, where views are partitioned unless told otherwise.
    pub fn kept_global(mut self) -> Self {
        if let Value::Object(options) = self.0.entry("options").or_insert_with(|| json!({})) {
            options.entry("partitioned").or_insert(false.into());
        }
        // Attachments stay last, as they are in a copy that is read back.
        Self::new(self.0)
    }

    /// A design doc that builds the same index files and does nothing else.
    pub fn indexes(&self) -> Option<Self> {
        let has_any = INDEX_FIELDS[2..]
            .iter()
            .any(|field| self.names(field).next().is_some());
        let fields = INDEX_FIELDS
            .iter()
            .filter_map(|&field| Some((field.to_owned(), self.get(field)?.clone())));
        has_any.then(|| Self(fields.collect()))
    }

    /// The names of its `views`, `indexes` or `nouveau` indexes.
    pub fn names(&self, field: &str) -> impl Iterator<Item = &str> {
        let names = self
            .get(field)
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(Map::keys);
        // `views.lib` holds CommonJS modules.
        names
            .map(String::as_str)
            .filter(move |name| (field, *name) != ("views", "lib"))
    }

    /// The body that writes it over revision `rev`.
    pub fn body(&self, rev: Option<&str>) -> Map<String, Value> {
        let mut body = self.0.clone();
        body.extend(rev.map(|rev| ("_rev".to_owned(), rev.into())));
        body
    }
}

/// Short, since it only tells versions apart. It depends on the order of keys.
pub fn digest(value: &impl Serialize) -> String {
    let text = serde_json::to_vec(value).expect("a JSON value can be written");
    hex::encode(&Sha256::digest(text)[..12])
}
