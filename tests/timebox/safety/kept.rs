//! What a bucket keeps of a database, read without any of Timebox's code.

use serde_json::{Value, json};

use crate::support::{Bucket, CouchServer};

/// The contents of the committed archives that no other supersedes.
#[derive(Debug, Default)]
pub struct Kept {
    pub manifests: Vec<Value>,
    /// Leaf revisions and `_local` documents.
    documents: Vec<Value>,
}

impl Kept {
    pub async fn read(bucket: &Bucket, database: &str) -> Self {
        let mut manifests = Vec::<Value>::new();
        for key in bucket.list(&format!("archives/catalog/{database}/")).await {
            if !key.ends_with(".receipt.json") {
                manifests.push(serde_json::from_slice(&bucket.get(&key).await).unwrap());
            }
        }
        let superseded: Vec<_> = manifests
            .iter()
            .flat_map(|manifest| items(&manifest["supersedes"]))
            .cloned()
            .collect();
        manifests.retain(|manifest| !superseded.contains(&manifest["id"]));

        let mut documents = Vec::new();
        for manifest in &manifests {
            // The first part is the header.
            for part in items(&manifest["parts"])
                .skip(1)
                .chain(items(&manifest["locals"]))
            {
                let [id, name] = [&manifest["id"], &part["name"]].map(|it| it.as_str().unwrap());
                let key = format!("archives/data/{database}/{id}/{name}");
                let lines = zstd::decode_all(&bucket.get(&key).await[..]).unwrap();
                for line in serde_json::Deserializer::from_slice(&lines).into_iter::<Vec<Value>>() {
                    documents.extend(line.unwrap());
                }
            }
        }
        Self {
            manifests,
            documents,
        }
    }

    /// Adds the leaves that the database itself holds.
    pub async fn add_live(&mut self, couch: &CouchServer, database: &str) {
        let changes = couch.get(&format!("{database}/_changes")).await;
        let ids = Vec::from_iter(items(&changes["results"]).map(|row| json!({"id": row["id"]})));
        let path = format!("{database}/_bulk_get?revs=true&attachments=true");
        let answer = couch.post(&path, &json!({ "docs": ids })).await;
        let leaves = items(&answer["results"]).flat_map(|result| items(&result["docs"]));
        self.documents.extend(leaves.map(|leaf| leaf["ok"].clone()));
    }

    pub fn len(&self) -> usize {
        self.documents.len()
    }

    /// The newest archive's, which is the one that a restore writes.
    pub fn security(&self) -> Value {
        let newest = self
            .manifests
            .iter()
            .max_by_key(|it| it["createdAt"].as_str());
        newest.map_or(Value::Null, |it| it["properties"]["security"].clone())
    }

    /// Whether a stored document has all of `wanted`'s fields, or descends from its revision.
    pub fn holds(&self, wanted: &Value) -> bool {
        let hash = wanted["_rev"].as_str().and_then(|rev| rev.split_once('-'));
        let descends = |stored: &Value| {
            let mut ancestors = items(&stored["_revisions"]["ids"]).skip(1);
            hash.is_some_and(|(_, hash)| ancestors.any(|ancestor| ancestor == hash))
        };
        let mut stored = self.documents.iter();
        stored.any(|stored| {
            stored["_id"] == wanted["_id"] && (includes(stored, wanted) || descends(stored))
        })
    }
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn includes(whole: &Value, part: &Value) -> bool {
    match part.as_object() {
        Some(fields) => fields.iter().all(|(key, part)| includes(&whole[key], part)),
        None => whole == part,
    }
}
