//! The requests that an archive and a restore cannot do without, sent by a client that does
//! nothing else. What they take is the server's share.

use std::time::Instant;

use futures::{StreamExt, stream};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::measure::{Table, median};
use crate::support::*;

const AT_ONCE: usize = 4;
const ROWS_PER_RANGE: usize = 2000;
const DOCUMENTS_PER_WRITE: usize = 500;
const STEPS: [&str; 4] = [
    "Archive: list the leaves from `_changes`",
    "Archive: read `_all_docs` ranges",
    "Restore: write sorted `_bulk_docs`",
    "Restore: read the ranges back",
];

/// The seconds that each step takes. `source` must hold `dataset`, one leaf a document.
pub async fn measure(couch: &CouchServer, dataset: Dataset) -> [f64; 4] {
    let id = |leaf: &Value| leaf["_id"].as_str().unwrap().to_owned();
    let leaves = dataset.leaves().sorted_by_cached_key(id).collect_vec();
    let range = |chunk: &[Value]| {
        let (first, last) = (id(&chunk[0]), id(&chunk[chunk.len() - 1]));
        json!({"start_key": first, "end_key": last, "include_docs": true}).to_string()
    };
    let ranges = leaves.chunks(ROWS_PER_RANGE).map(range).collect_vec();
    let write = |chunk| json!({"new_edits": false, "docs": chunk}).to_string();
    let writes = leaves.chunks(DOCUMENTS_PER_WRITE).map(write).collect_vec();
    let feed = format!(
        "source/_changes?style=all_docs&buffer_response=true&seq_interval={}",
        dataset.count + 1
    );

    couch.create_database("copy").await;
    let seconds = [
        post_all(couch, &feed, &["{}".into()]).await,
        post_all(couch, "source/_all_docs?buffer_response=true", &ranges).await,
        post_all(couch, "copy/_bulk_docs", &writes).await,
        post_all(couch, "copy/_all_docs?buffer_response=true", &ranges).await,
    ];
    couch.delete_database("copy").await;
    seconds
}

async fn post_all(couch: &CouchServer, path: &str, bodies: &[String]) -> f64 {
    let post = async |body: &String| {
        let request = couch
            .request("POST", path)
            .header("content-type", "application/json");
        let reply = request.body(body.clone()).send().await.unwrap();
        reply.error_for_status().unwrap().bytes().await.unwrap();
    };
    let started = Instant::now();
    stream::iter(bodies)
        .for_each_concurrent(AT_ONCE, post)
        .await;
    started.elapsed().as_secs_f64()
}

pub fn print(rounds: &[[f64; 4]]) {
    let mut table = Table::new("Bare requests | Time");
    for (at, step) in STEPS.iter().enumerate().filter(|_| !rounds.is_empty()) {
        let seconds = median(rounds.iter().map(|round| round[at]));
        table.row(format_args!("{step} | {seconds:.1} s"));
    }
}
