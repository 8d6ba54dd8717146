//! Everything in a database, read one document at a time with `open_revs=all`. The archiver reads
//! in bulk from other endpoints, so one mistake cannot hide in both.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use indexmap::IndexMap;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use sha2::{Digest, Sha256};

use super::{CouchServer, encode};

#[derive(Clone, Debug, PartialEq)]
pub struct Dump {
    /// By id and revision, with design documents, conflicts and tombstones.
    pub leaves: BTreeMap<(String, String), Leaf>,
    /// `_local` documents by id, without `_rev`.
    pub locals: BTreeMap<String, Value>,
    pub security: Value,
    pub partitioned: bool,
    pub shards: u64,
    pub revs_limit: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Leaf {
    pub deleted: bool,
    /// The application's fields as the server prints them, so key order and `1.0` count.
    pub body: String,
    /// Revision hashes, newest first.
    pub ancestry: Vec<String>,
    pub attachments: BTreeMap<String, Attachment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub content_type: String,
    /// Of the bytes that a client downloads.
    pub length: usize,
    pub sha256: String,
}

impl Dump {
    /// Leaves out Timebox's marker, seal and other records, whose ids all contain `timebox`.
    pub fn without_timebox_records(mut self) -> Self {
        self.leaves.retain(|(id, _), _| !id.contains("timebox"));
        self.locals.retain(|id, _| !id.contains("timebox"));
        if let Some(security) = self.security.as_object_mut() {
            security.retain(|key, _| !key.contains("timebox"));
        }
        self
    }

    /// Like `assert_eq!`, but shows only the first difference.
    #[track_caller]
    pub fn assert_same(&self, other: &Self) {
        for key in self.leaves.keys().chain(other.leaves.keys()) {
            assert_eq!(self.leaves.get(key), other.leaves.get(key), "leaf {key:?}");
        }
        assert_eq!(self.locals, other.locals, "_local documents");
        assert_eq!(self.security, other.security, "_security");
        let settings = |dump: &Self| (dump.partitioned, dump.shards, dump.revs_limit);
        assert_eq!(
            settings(self),
            settings(other),
            "partitioned, q and _revs_limit"
        );
    }
}

impl CouchServer {
    /// Costs a request for each document, so keep it to a few thousand.
    pub async fn dump(&self, database: &str) -> Dump {
        let path = encode(database);
        let reader = Reader {
            client: Client::builder(TokioExecutor::new()).build_http(),
            database_url: format!("{}/{path}", self.url),
            credentials: BASE64_STANDARD.encode(format!("{}:{}", self.user, self.password)),
        };
        let changes = self.get(&format!("{path}/_changes")).await;
        let ids = changes["results"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| text(&row["id"]))
            .collect_vec();
        let leaves = stream::iter(ids)
            .map(|id| reader.leaves(id))
            .buffer_unordered(4)
            .concat()
            .await;

        let mut locals = BTreeMap::new();
        let listing = self
            .get(&format!("{path}/_local_docs?include_docs=true"))
            .await;
        for row in listing["rows"].as_array().unwrap() {
            let mut document = row["doc"].clone();
            document.as_object_mut().unwrap().shift_remove("_rev");
            locals.insert(text(&row["id"]), document);
        }
        // CouchDB writes these itself whenever it gets round to building a view.
        locals.retain(|id, _| !id.starts_with("_local/purge-mrview-"));
        let info = self.get(&path).await;
        Dump {
            leaves: leaves.into_iter().collect(),
            locals,
            security: self.get(&format!("{path}/_security")).await,
            partitioned: info["props"]["partitioned"] == true,
            shards: info["cluster"]["q"].as_u64().unwrap(),
            revs_limit: self
                .get(&format!("{path}/_revs_limit"))
                .await
                .as_u64()
                .unwrap(),
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

/// Uses hyper, since reqwest would resolve the ids `.` and `..` as path segments.
struct Reader {
    client: Client<HttpConnector, Empty<Bytes>>,
    database_url: String,
    credentials: String,
}

#[derive(Deserialize)]
struct OpenRevision {
    ok: IndexMap<String, Box<RawValue>>,
}

impl Reader {
    async fn get(&self, path: &str) -> Bytes {
        let request = http::Request::get(format!("{}/{path}", self.database_url))
            .header("authorization", format!("Basic {}", self.credentials))
            .header("accept", "application/json");
        let response = self
            .client
            .request(request.body(Empty::new()).unwrap())
            .await
            .unwrap();
        let status = response.status();
        let body = response.collect().await.unwrap().to_bytes();
        assert_eq!(status, 200, "GET {path}: {body:?}");
        body
    }

    async fn leaves(&self, id: String) -> Vec<((String, String), Leaf)> {
        let path = match id.strip_prefix("_design/") {
            Some(name) => format!("_design/{}", encode(name)),
            None => encode(&id),
        };
        let answer = self.get(&format!("{path}?open_revs=all&revs=true")).await;
        let revisions: Vec<OpenRevision> = serde_json::from_slice(&answer).unwrap();
        let mut leaves = Vec::new();
        for OpenRevision { ok: mut fields } in revisions {
            let [_, revision, history, deleted, stubs] =
                ["_id", "_rev", "_revisions", "_deleted", "_attachments"].map(|name| {
                    let raw = fields.shift_remove(name);
                    raw.map_or(Value::Null, |raw| serde_json::from_str(raw.get()).unwrap())
                });
            let revision = text(&revision);
            let mut attachments = BTreeMap::new();
            for (name, stub) in stubs.as_object().cloned().unwrap_or_default() {
                let bytes = self
                    .get(&format!("{path}/{}?rev={revision}", encode(&name)))
                    .await;
                let attachment = Attachment {
                    content_type: text(&stub["content_type"]),
                    length: bytes.len(),
                    sha256: hex::encode(Sha256::digest(&bytes)),
                };
                attachments.insert(name, attachment);
            }
            let leaf = Leaf {
                deleted: deleted == true,
                body: serde_json::to_string(&fields).unwrap(),
                ancestry: serde_json::from_value(history["ids"].clone()).unwrap(),
                attachments,
            };
            leaves.push(((id.clone(), revision), leaf));
        }
        leaves
    }
}
