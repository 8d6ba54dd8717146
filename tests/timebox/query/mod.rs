//! `timebox query`, checked against one real database that holds all the documents.

mod merging;
mod partial;

use serde_json::{Value, json};

use crate::support::*;

struct Boxes {
    couch: CouchServer,
    file: CollectionFile,
}

impl Boxes {
    async fn new() -> Self {
        Self {
            couch: CouchServer::lease().await,
            file: CollectionFile::orders(json!({}), 500),
        }
    }

    /// `name` may end with the query that creates the database.
    async fn fill(&self, name: &str, design: &[Value], docs: &[Value]) {
        self.couch.create(name).await;
        let name = name.split('?').next().unwrap();
        let all = json!({"docs": ([design, docs].concat())});
        let rows = self.couch.post(&format!("{name}/_bulk_docs"), &all).await;
        assert!(!rows.to_string().contains("\"error\""), "{rows}");
    }

    /// `args` are separated by spaces.
    fn query(&self, args: &str) -> Program {
        let program = self.file.command("query", &self.couch);
        program.args(args.split_whitespace())
    }

    async fn json(&self, args: &str) -> Value {
        let query = self.query(args).args(["-o", "json"]);
        query.run().await.success().json()
    }

    #[track_caller]
    fn assert_says(output: &Output, parts: &[&str]) {
        for part in parts {
            assert!(output.stderr.contains(part), "no {part:?} in {output:?}");
        }
    }

    async fn refuses(&self, args: &str, parts: &[&str]) {
        let output = self.query(args).run().await.failure();
        assert_eq!(output.stdout, "");
        Self::assert_says(&output, parts);
    }
}

fn design(views: Value) -> Value {
    json!({"_id": "_design/d", "views": views})
}

fn totals() -> Value {
    design(json!({"total": {"map": "function (d) { emit(d._id, d.n) }", "reduce": "_sum"}}))
}
