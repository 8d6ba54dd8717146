//! What users install and copy: the chart, the plain manifests, the examples and the alerts.

mod chart;
mod examples;
mod monitoring;

use std::fs;

use serde_json::Value;

use crate::support::harness::repository;
use crate::support::*;

const COLLECTION: &str = "TimeBoxedCollection";
const READY: (&str, &str) = ("Ready", "True");

fn read(path: &str) -> String {
    fs::read_to_string(repository(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error}"))
}

fn helm(args: &str) -> Program {
    Program::new("helm")
        .args(args.split_whitespace())
        .current_dir(repository(""))
}

async fn render(flags: &str) -> String {
    let template = helm(&format!(
        "template timebox charts/timebox --namespace timebox-system {flags}"
    ));
    template.run().await.success().stdout
}

async fn fetch(url: &str) -> reqwest::Result<String> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()?;
    client
        .get(url)
        .send()
        .await?
        .error_for_status()?
        .text()
        .await
}

/// Applies `examples/quickstart` to these servers. Each object comes before what it refers to,
/// since GitOps tools promise no order.
async fn apply_quickstart(namespace: &Namespace, couch: &CouchServer, bucket: &Bucket) {
    let collection = read("examples/quickstart/collection.yaml")
        .replace("http://minio:9000", &bucket.endpoint)
        .replace("bucket: archive", &format!("bucket: {}", bucket.name))
        .replace("period: Month", "period: Month\n  adoptExisting: true")
        .replace("gracePeriod: 24h", "gracePeriod: 1s");
    namespace.apply(&collection).await.unwrap();
    namespace
        .wait_for_condition(COLLECTION, "orders", ("Ready", "False"))
        .await;
    let account =
        read("examples/quickstart/account.yaml").replace("http://couchdb:5984", &couch.url);
    namespace.apply(&account).await.unwrap();
    namespace.bucket_secret("archive", bucket).await;
    namespace.couch_secret("couchdb", couch).await;
    namespace
        .wait_for_condition(COLLECTION, "orders", READY)
        .await;
}
