//! `timebox split`, from the database `big` into the monthly collection `orders`.

mod copying;
mod operator;
mod refusals;

use serde_json::{Value, json};

use crate::support::*;

const JANUARY: &str = "orders_2026_01";
const FEBRUARY: &str = "orders_2026_02";

struct Source {
    couch: CouchServer,
    file: CollectionFile,
    proxy: Proxy,
}

impl Source {
    /// With `a` in January and `b` in February.
    async fn new() -> Self {
        let source = Self::created("big").await;
        source.write("a", json!({"at": "2026-01-10"})).await;
        source.write("b", json!({"at": "2026-02-10"})).await;
        source
    }

    async fn created(path: &str) -> Self {
        let couch = CouchServer::lease().await;
        couch.create(path).await;
        Self {
            file: CollectionFile::orders(json!({}), 500),
            proxy: Proxy::start(&couch.url).await,
            couch,
        }
    }

    async fn write(&self, id: &str, body: Value) {
        self.couch.upsert(&format!("big/{id}"), &body).await;
    }

    /// `args` are separated by spaces. The time is in `at` unless they say otherwise.
    fn split(&self, args: &str) -> Program {
        let has_rule = args.contains("--time-field") || args.contains("--id-pattern");
        let rule = if has_rule { "" } else { "--time-field at" };
        let args = format!("--db big {rule} {args}");
        let program = self.file.command("split", &self.couch);
        let url = self.couch.with_credentials(&self.proxy.url);
        program.args(args.split_whitespace()).env("COUCH_URL", url)
    }

    async fn report(&self, args: &str) -> Value {
        let split = self.split(args).args(["-o", "json"]);
        split.run().await.success().json()
    }

    /// The ids of a box's live documents.
    async fn ids(&self, database: &str) -> Vec<String> {
        let rows = self.couch.get(&format!("{database}/_all_docs")).await;
        let ids = rows["rows"].as_array().unwrap().iter();
        let ids = ids.map(|row| row["id"].as_str().unwrap().to_owned());
        ids.filter(|id| !id.starts_with("_design/")).collect()
    }

    async fn marker(&self, database: &str) -> Value {
        self.couch.get(&format!("{database}/_local/timebox")).await
    }

    fn writes(&self) -> Vec<String> {
        let is_write = |call: &Logged| call.method == "PUT" || call.path.ends_with("/_bulk_docs");
        let log = self.proxy.take_log().into_iter();
        log.filter(is_write).map(|call| call.path).collect()
    }
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}
