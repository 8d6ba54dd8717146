//! The commands `plan`, `provision` and `status`, and the account's forecast.

mod plan;
mod provision;
mod status;

use serde_json::Value;

use crate::support::*;

/// An account, and a monthly collection `orders` with more of its spec, as flow-style YAML.
fn manifests(account: &str, collection: &str) -> String {
    format!(
        "apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata: {{name: main}}
spec: {{url: 'http://couchdb', auth: {{basic: {{secretRef: {{name: s}}}}}}, {account}}}
{}",
        another("orders", collection)
    )
}

fn another(name: &str, spec: &str) -> String {
    format!(
        "---
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata: {{name: {name}}}
spec: {{accountRef: {{name: main}}, {spec}}}
"
    )
}

fn command(name: &str, yaml: &str) -> Program {
    timebox([name, "-f", "-"]).stdin(yaml)
}

/// The values of one key in a list of objects.
fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    let rows = rows.as_array().unwrap().iter();
    rows.map(|row| row[key].as_str().unwrap()).collect()
}

#[track_caller]
fn assert_says(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{text}\nlacks {wanted:?}");
}
