use serde_json::{Value, json};

use super::{Boxes, design, totals};
use crate::support::*;

/// January holds 1, February 2 and March 4.
async fn quarter() -> Boxes {
    let boxes = Boxes::new().await;
    for (month, n) in [(1, 1), (2, 2), (3, 4)] {
        let name = format!("orders_2026_{month:02}");
        boxes.fill(&name, &[totals()], &[json!({"n": n})]).await;
    }
    boxes
}

async fn total(boxes: &Boxes, args: &str) -> Value {
    boxes.json(&format!("--view d/total {args}")).await["rows"][0]["value"].clone()
}

#[tokio::test]
async fn an_archived_box_is_named_and_a_partial_answer_says_so() {
    let mut boxes = quarter().await;
    let bucket = Bucket::create().await;
    let s3 = json!({"bucket": bucket.name, "prefix": "p", "endpoint": bucket.endpoint, "region": "us-east-1"});
    boxes.file = CollectionFile::orders(
        json!({"retention": {"keep": 1000}, "archive": {"s3": s3}}),
        500,
    );
    let archive = timebox([
        "archive",
        "--db",
        "orders_2026_01",
        "--to",
        &bucket.location("p"),
    ]);
    archive
        .couch(&boxes.couch)
        .bucket(&bucket)
        .run()
        .await
        .success();
    let query = async |args: &str| {
        boxes
            .query("--view d/total")
            .args(args.split_whitespace())
            .bucket(&bucket)
            .run()
            .await
    };
    assert_eq!(
        query("-o json").await.success().json()["rows"][0]["value"],
        7
    );

    let created = boxes.couch.get("orders_2026_01").await["instance_start_time"].clone();
    boxes.couch.delete_database("orders_2026_01").await;
    for range in ["", "--since 2025 --until 2026"] {
        let output = query(range).await.failure();
        assert_eq!(output.stdout, "");
        Boxes::assert_says(
            &output,
            &[
                "orders_2026_01: archived",
                "timebox restore",
                "--allow-partial",
            ],
        );
    }
    let answer = query("--allow-partial -o json").await.success().json();
    assert_eq!(answer["rows"][0]["value"], 6);
    assert_eq!(answer["partial"], true);
    assert_eq!(answer["missing"][0]["first"], "orders_2026_01");
    let table = query("--allow-partial").await.success().stdout;
    assert!(
        table.ends_with("PARTIAL, without orders_2026_01\n"),
        "{table}"
    );
    let whole = query("--since 2026-02 -o json").await.success().json();
    assert_eq!(whole, json!({"rows": [{"key": null, "value": 6}]}));

    // A late writer makes the box again, in another second than the first time.
    let create_again = async || {
        boxes.couch.send("DELETE", "orders_2026_01", None).await;
        boxes
            .fill("orders_2026_01", &[totals()], &[json!({"n": 8})])
            .await;
        boxes.couch.get("orders_2026_01").await["instance_start_time"].clone()
    };
    until("a new incarnation", create_again, |again| *again != created).await;
    Boxes::assert_says(
        &query("").await.failure(),
        &["orders_2026_01: created again"],
    );

    let denied = boxes
        .query("--view d/total --since 2025-12")
        .bucket(&bucket);
    let denied = denied
        .env("AWS_SECRET_ACCESS_KEY", "wrong")
        .run()
        .await
        .failure();
    Boxes::assert_says(&denied, &["orders_2025_12: may be archived"]);
}

#[tokio::test]
async fn a_box_that_is_absent_or_half_filled_is_not_taken_for_an_empty_one() {
    let mut boxes = quarter().await;
    assert_eq!(total(&boxes, "--since 2020 --until 2099").await, 7);
    boxes
        .refuses("--view d/total --until 2025", &["no box orders_"])
        .await;

    for (progress, cause) in [("restore", "partly restored"), ("split", "partly filled")] {
        let marker = json!({"id": "1", progress: {"complete": false}});
        boxes
            .couch
            .upsert("orders_2026_02/_local/timebox", &marker)
            .await;
        boxes
            .refuses("--view d/total", &["orders_2026_02: only", cause])
            .await;
    }
    boxes.couch.delete_database("orders_2026_02").await;
    boxes
        .refuses("--find {}", &["orders_2026_02: absent between"])
        .await;
    assert_eq!(total(&boxes, "--allow-partial").await, 5);

    let retention = json!({"keep": 1, "action": "DeleteWithoutArchive"});
    boxes.file = CollectionFile::orders(json!({"retention": retention}), 500);
    let range = "--view d/total --since 2025-11 --until 2026-01";
    boxes
        .refuses(
            range,
            &["orders_2025_11 to orders_2025_12: absent and past retention"],
        )
        .await;
}

#[tokio::test]
async fn a_view_that_is_missing_or_different_only_matters_in_a_box_with_documents() {
    let boxes = quarter().await;
    let doubled =
        design(json!({"total": {"map": "function (d) { emit(0, 2 * d.n) }", "reduce": "_sum"}}));
    boxes.fill("orders_2026_04", &[], &[]).await;
    boxes
        .fill("orders_2026_05", std::slice::from_ref(&doubled), &[])
        .await;
    assert_eq!(total(&boxes, "").await, 7);
    let empty = boxes.json("--view d/total --since 2026-04").await;
    assert_eq!(empty, json!({"rows": []}));
    boxes
        .refuses(
            "--view d/typo",
            &["no box in that range has the view d/typo"],
        )
        .await;

    boxes
        .couch
        .upsert("orders_2026_01/_design/d", &doubled)
        .await;
    boxes
        .refuses(
            "--view d/total",
            &["orders_2026_01: its view d/total has another map"],
        )
        .await;
    assert_eq!(total(&boxes, "--allow-partial").await, 6);
    assert_eq!(total(&boxes, "--allow-mixed-views").await, 8);

    boxes
        .couch
        .upsert("orders_2026_01/_design/d", &design(json!({})))
        .await;
    boxes
        .refuses(
            "--view d/total --by-box",
            &["orders_2026_01: has no view d/total", "applyTo"],
        )
        .await;
}
