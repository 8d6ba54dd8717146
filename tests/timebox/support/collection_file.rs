//! A collection described in a file, for the commands that take `-f`.

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{CouchServer, Program, timebox};

pub struct CollectionFile(NamedTempFile);

impl CollectionFile {
    /// The monthly collection `orders`, with `spec` laid over it, in an account with that budget.
    pub fn orders(spec: Value, budget: u32) -> Self {
        let resource = |kind, name, spec| json!({"apiVersion": "timebox.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let mut collection = json!({"accountRef": {"name": "main"}, "period": "Month"});
        for (name, value) in spec.as_object().expect("an object") {
            collection[name] = value.clone();
        }
        let account = json!({
            "url": "https://couchdb.invalid",
            "auth": {"basic": {"secretRef": {"name": "couchdb"}}},
            "budget": {"maxDatabases": budget},
        });
        let account = resource("CouchAccount", "main", account);
        let collection = resource("TimeBoxedCollection", "orders", collection);
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{account}\n---\n{collection}\n")).unwrap();
        Self(file)
    }

    /// `timebox COMMAND -f FILE`, on `couch`.
    pub fn command(&self, command: &str, couch: &CouchServer) -> Program {
        timebox([command, "-f"]).arg(self.0.path()).couch(couch)
    }
}
