//! Applications that write late, and note what CouchDB acknowledged.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::World;
use super::ledger::Write;

/// The database that the replicator copies from.
pub const SOURCE: &str = "source";
pub const SOURCE_DOCUMENTS: u32 = 50;

pub fn source_document(number: u32) -> Value {
    json!({"_id": format!("replicated-{number}"), "number": number})
}

/// A few writes of every kind at once, each after a short pause of its own.
pub async fn burst(world: &World, database: &str, seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let writes = (0..3).map(|_| {
        let (kind, number) = (rng.random_range(0..10), rng.random::<u32>());
        let pause = Duration::from_millis(rng.random_range(0..150));
        async move {
            tokio::time::sleep(pause).await;
            let _no_recreation = world.recreating.read().await;
            let writer = Writer { world, database };
            let document = json!({"_id": format!("{seed:x}-{number:x}"), "number": number});
            match kind {
                0..3 => writer.single(document).await,
                3..5 => writer.bulk(document).await,
                5..8 => writer.attachment(document, pause * 4).await,
                8 => writer.replicator(number % SOURCE_DOCUMENTS).await,
                _ => writer.batch(document).await,
            }
        }
    });
    futures::future::join_all(writes.collect::<Vec<_>>()).await;
}

struct Writer<'a> {
    world: &'a World,
    database: &'a str,
}

impl Writer<'_> {
    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let path = format!("{}{path}", self.database);
        self.world.rig.couch.request(method, &path)
    }

    /// Notes the document, with the revision that `row` gives it, if the row says that it is in.
    fn note(
        &self,
        writer: &'static str,
        sent: Instant,
        mut document: Value,
        row: &Value,
    ) -> Option<Value> {
        if row["ok"] != true {
            self.world
                .ledger
                .lock()
                .count("writes refused or unanswered");
            return None;
        }
        if let Some(rev) = row.get("rev") {
            document["_rev"] = rev.clone();
        }
        let write = Write {
            writer,
            document: document.clone(),
            sent,
            acknowledged: Instant::now(),
        };
        self.world.ledger.lock().acknowledged(self.database, write);
        Some(document)
    }

    /// Creates a document, and then updates or deletes it.
    async fn single(&self, document: Value) {
        let post = async |document: Value| {
            let sent = Instant::now();
            let row = answer(self.request("POST", "").json(&document)).await;
            self.note("single", sent, document, &row)
        };
        if let Some(mut document) = post(document).await {
            let is_even = document["number"].as_u64().unwrap() % 2 == 0;
            document[if is_even { "_deleted" } else { "updated" }] = true.into();
            post(document).await;
        }
    }

    async fn bulk(&self, model: Value) {
        let id = model["_id"].as_str().unwrap();
        let documents: Vec<_> = (0..5)
            .map(|number| json!({"_id": format!("{id}-{number}"), "number": number}))
            .collect();
        let (request, sent) = (self.request("POST", "/_bulk_docs"), Instant::now());
        let rows = answer(request.json(&json!({ "docs": documents }))).await;
        for (at, document) in documents.into_iter().enumerate() {
            self.note("bulk", sent, document, &rows[at]);
        }
    }

    /// CouchDB validates an upload before its bytes arrive, so a slow one commits behind the seal.
    async fn attachment(&self, model: Value, pause: Duration) {
        let id = model["_id"].as_str().unwrap();
        let half = bytes::Bytes::from(id.to_owned());
        let halves = stream::iter([Duration::ZERO, pause]).then(move |pause| {
            let half = half.clone();
            async move {
                tokio::time::sleep(pause).await;
                Ok::<_, std::io::Error>(half)
            }
        });
        let request = (self.request("PUT", &format!("/{id}/scan")))
            .header("content-type", "application/octet-stream")
            .header("content-length", id.len() * 2)
            .body(reqwest::Body::wrap_stream(halves));
        let data = BASE64_STANDARD.encode(id.repeat(2));
        let document = json!({"_id": id, "_attachments": {"scan": {"data": data}}});
        let sent = Instant::now();
        self.note("attachment", sent, document, &answer(request).await);
    }

    async fn replicator(&self, number: u32) {
        let (couch, document) = (&self.world.rig.couch, source_document(number));
        let url = |database| format!("{}/{database}", couch.url_with_credentials());
        let job = json!({
            "source": url(SOURCE),
            "target": url(self.database),
            "doc_ids": [document["_id"]],
            "retries_per_request": 1,
            "worker_processes": 1,
        });
        let sent = Instant::now();
        let report = answer(couch.request("POST", "_replicate").json(&job)).await;
        // It says `ok` even if the seal refused the document.
        let row = json!({"ok": report["history"][0]["docs_written"] == 1});
        self.note("replicator", sent, document, &row);
    }

    async fn batch(&self, document: Value) {
        let sent = Instant::now();
        let row = answer(self.request("POST", "?batch=ok").json(&document)).await;
        self.note("batch=ok", sent, document, &row);
    }
}

/// Null if there is none, as while the server restarts.
pub async fn answer(request: RequestBuilder) -> Value {
    match request.timeout(Duration::from_secs(10)).send().await {
        Ok(response) => response.json().await.unwrap_or_default(),
        Err(_) => Value::Null,
    }
}
