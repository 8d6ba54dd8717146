//! The resources on the real API server.

mod references;
mod validation;

use serde_json::{Value, json};

const ACCOUNT: &str = "CouchAccount";
const COLLECTION: &str = "TimeBoxedCollection";
const RESTORE: &str = "TimeBoxRestore";

/// The least that `kind` needs, with the fields of the YAML `changes` laid over its spec.
fn object(kind: &str, changes: &str) -> Value {
    let mut spec = match kind {
        ACCOUNT => {
            json!({"url": "http://couchdb", "auth": {"basic": {"secretRef": {"name": "s"}}}})
        }
        COLLECTION => json!({"accountRef": {"name": "main"}}),
        _ => json!({"collectionRef": {"name": "orders"}, "database": "orders_2025_03"}),
    };
    let changes: Value = serde_saphyr::from_str(&format!("{{{changes}}}")).unwrap();
    let fields = spec.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    let metadata = json!({"name": "orders"});
    json!({"apiVersion": "timebox.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
}
