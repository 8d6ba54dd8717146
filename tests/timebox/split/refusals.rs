use serde_json::json;

use super::{FEBRUARY, JANUARY, Source, assert_says};
use crate::support::*;

impl Source {
    async fn refuses(&self, split: Program, parts: &[&str]) {
        self.proxy.take_log();
        assert_says(&split.run().await.failure().stderr, parts);
        assert_eq!(self.writes(), [""; 0]);
    }
}

#[tokio::test]
async fn nothing_is_written_unless_every_box_fits_the_budget_and_may_be_taken() {
    let mut source = Source::new().await;
    let couch = source.couch.clone();
    // Three databases exist, and two slots are kept for the current and the next box.
    source.file = CollectionFile::orders(json!({}), 6);
    for args in ["", "--dry-run"] {
        source
            .refuses(
                source.split(args),
                &["needs 2 new boxes", "room for 1", "--since"],
            )
            .await;
    }
    source.file = CollectionFile::orders(json!({"database": {"partitioned": true}}), 7);
    source
        .refuses(source.split(""), &["database.partitioned: false"])
        .await;

    source.file = CollectionFile::orders(json!({}), 7);
    couch.create_database(FEBRUARY).await;
    couch.put(&format!("{FEBRUARY}/theirs"), &json!({})).await;
    source
        .refuses(
            source.split(""),
            &["orders_2026_02 exists", "adoptExisting"],
        )
        .await;
    let owner = json!({"instance": "timebox", "namespace": "other", "name": "orders"});
    couch
        .put(
            &format!("{FEBRUARY}/_local/timebox"),
            &json!({"id": "1", "owner": owner}),
        )
        .await;
    source
        .refuses(
            source.split(""),
            &["belongs to timebox/other/orders", "adoptFrom"],
        )
        .await;

    source.file = CollectionFile::orders(json!({"adoptFrom": ["other/orders"]}), 7);
    source.report("").await;
    assert_eq!(source.ids(FEBRUARY).await, ["b", "theirs"]);
    source
        .refuses(
            source.split("--time-field other"),
            &["with --time-field at"],
        )
        .await;
}

#[tokio::test]
async fn a_public_source_does_not_make_its_boxes_public() {
    let source = Source::new().await;
    source.couch.put("big/_security", &json!({})).await;
    assert_says(
        &source.report("").await["notes"].to_string(),
        &["names no members"],
    );
    let security = source.couch.get(&format!("{JANUARY}/_security")).await;
    assert_eq!(security["members"]["roles"], json!(["_admin"]));
}

#[tokio::test]
async fn a_box_past_retention_is_pinned_and_an_archived_one_is_not_made_again() {
    let mut source = Source::new().await;
    let bucket = Bucket::create().await;
    let s3 = json!({"bucket": bucket.name, "prefix": "p", "endpoint": bucket.endpoint, "region": "us-east-1"});
    let retention = json!({"keep": 1, "holds": [FEBRUARY]});
    source.file =
        CollectionFile::orders(json!({"retention": retention, "archive": {"s3": s3}}), 500);
    source.write("now", json!({"at": chrono::Utc::now()})).await;
    let output = source.split("").bucket(&bucket).run().await.success();
    assert_says(&output.stdout, &["new, pinned", "timebox release"]);
    let mut pins = Vec::new();
    for name in &source.couch.databases().await[1..] {
        pins.push(source.marker(name).await["pin"].is_object());
    }
    assert_eq!(pins, [true, false, false]);

    let archive = timebox(["archive", "--db", JANUARY, "--to", &bucket.location("p")]);
    archive
        .couch(&source.couch)
        .bucket(&bucket)
        .run()
        .await
        .success();
    source.couch.delete_database(JANUARY).await;
    source
        .refuses(
            source.split("").bucket(&bucket),
            &["orders_2026_01 is archived"],
        )
        .await;
    source
        .split("--since 2026-02")
        .bucket(&bucket)
        .run()
        .await
        .success();
}

#[tokio::test]
async fn a_seal_stops_the_split_whether_it_comes_before_or_during_a_run() {
    let source = Source::new().await;
    source
        .write(
            "_design/app",
            json!({"validate_doc_update": "function () {}"}),
        )
        .await;
    source.report("").await;
    source.write("late", json!({"at": "2026-01-31"})).await;

    let (url, credentials) =
        timebox::couch::parse_url(&source.couch.url_with_credentials()).unwrap();
    let client =
        timebox::couch::Couch::connect(timebox::couch::Settings::new(url, credentials)).await;
    let january = client.unwrap().database(JANUARY);
    let sealing = january.clone();
    source.proxy.hook(move |call| {
        let january = sealing.clone();
        async move {
            if call.is("POST", "/_bulk_docs") {
                timebox::lifecycle::seal::seal(&january, false)
                    .await
                    .unwrap();
            }
            call.forward().await
        }
    });
    let output = source.split("").run().await.failure();
    assert_says(&output.stderr, &["orders_2026_01 refused", "sealed"]);

    source
        .refuses(source.split(""), &["orders_2026_01 is sealed", "holds"])
        .await;
    assert_eq!(source.ids(JANUARY).await, ["a"]);
    assert!(timebox::lifecycle::seal::is_sealed(&january).await.unwrap());
}
