//! What a box does with writes while its archive is being stored.

use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::driver::{Case, Driver, Step};
use super::stages::security;
use crate::support::*;

fn is_archiving(step: &Step) -> bool {
    step.is("PUT", ".jsonl.zst")
}

/// Enough ids and partitions to reach every shard.
async fn assert_sealed(case: &Case<'_>) {
    let documents = Vec::from_iter((0..40).map(|number| json!({"_id": format!("{number}:late")})));
    let (path, batch) = (
        format!("{}/_bulk_docs", case.expired),
        json!({ "docs": documents }),
    );
    let rows = case.driver.couch.post(&path, &batch).await;
    for row in rows.as_array().unwrap() {
        crate::rig::assert_mentions(&row["reason"], "Timebox has sealed it");
    }
}

#[tokio::test]
async fn the_seal_answers_before_the_applications_validator_and_leaves_no_trace() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=4").await;
    let validator = "function (doc) { if (!doc.total) throw({forbidden: 'no total'}); }";
    let design = json!({"_id": "_design/1-rules", "validate_doc_update": validator});
    driver.couch.post(&case.expired, &design).await;
    let before = driver.couch.dump(&case.expired).await;
    case.make_due().await;
    case.retire_around(is_archiving, assert_sealed(&case))
        .await
        .unwrap();
    let kept = case.assert_archived().await;
    assert!(kept.holds(&design));
    assert_eq!(kept.len(), before.leaves.len() + before.locals.len());
}

#[tokio::test]
async fn the_seal_holds_on_every_shard_of_a_partitioned_box() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=4&partitioned=true").await;
    case.make_due().await;
    let is_proven = async {
        assert_sealed(&case).await;
        let db = driver.client.database(&case.expired);
        let seal = timebox::lifecycle::seal::seal(&db, true).await.unwrap();
        assert!(seal.is_proven && seal.new_documents == 0, "{seal:?}");
    };
    case.retire_around(is_archiving, is_proven).await.unwrap();
    case.assert_archived().await;
}

#[tokio::test]
async fn a_stale_or_rewritten_security_does_not_make_the_seal_go_by_name() {
    let driver = Driver::start().await;
    for is_rewritten in [false, true] {
        let case = driver.case();
        case.seed("q=1").await;
        let path = format!("{}/_security", case.expired);
        let shared = (driver.couch.clone(), path.clone());
        case.intercept(move |step, call| {
            let (couch, path) = shared.clone();
            async move {
                if !step.is("GET", "/_security") || step.repeat != 1 {
                    return call.forward().await;
                } else if is_rewritten {
                    couch.put(&path, &security()).await;
                }
                Reply::new(200, security().to_string())
            }
        });
        let db = driver.client.database(&case.expired);
        timebox::lifecycle::seal::seal(&db, false).await.unwrap();
        assert_sealed(&case).await;
        // As on a replica, which has the design doc and not the key.
        driver.couch.put(&path, &security()).await;
        driver.couch.post(&case.expired, &json!({})).await;
    }
}

#[tokio::test]
async fn a_replica_of_the_same_name_stays_writable_though_it_receives_the_seal() {
    let (driver, other) = tokio::join!(Driver::start(), CouchServer::lease());
    let case = driver.case();
    case.seed("q=2").await;
    case.make_due().await;
    let replicate = async {
        let url =
            |server: &CouchServer| format!("{}/{}", server.url_with_credentials(), case.expired);
        let job =
            json!({"source": url(&driver.couch), "target": url(&other), "create_target": true});
        driver.couch.post("_replicate", &job).await;
        other
            .get(&format!("{}/_design/0-timebox-seal", case.expired))
            .await;
        other.post(&case.expired, &json!({})).await;
        assert_sealed(&case).await;
    };
    // The replicator's checkpoint is no reason to start again.
    case.retire_around(is_archiving, replicate).await.unwrap();
    case.assert_archived().await;
    other.post(&case.expired, &json!({})).await;
}

#[tokio::test]
async fn a_server_that_drops_the_seals_key_is_sealed_by_the_databases_name() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=2").await;
    case.intercept(|step, mut call| async move {
        if step.is("PUT", "/_security") {
            call.set_body(super::stages::security().to_string());
        }
        call.forward().await
    });
    let db = driver.client.database(&case.expired);
    timebox::lifecycle::seal::seal(&db, false).await.unwrap();
    assert_sealed(&case).await;
    timebox::lifecycle::seal::unseal(&db).await.unwrap();
    driver.couch.post(&case.expired, &json!({})).await;
}

#[tokio::test]
async fn a_box_that_is_pinned_while_it_is_being_sealed_accepts_writes_again() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=1").await;
    case.make_due().await;
    let pin = async {
        let path = format!("{}/_local/timebox", case.expired);
        let mut marker = driver.couch.get(&path).await;
        (marker["pin"], marker["retirement"]) = (json!({"by": "cli"}), json!({}));
        driver.couch.put(&path, &marker).await;
    };
    let outcome = case
        .retire_around(|step| step.is("PUT", "/_security"), pin)
        .await;
    assert_eq!(outcome.unwrap_err().reason(), "BoxChanged");
    driver
        .couch
        .post(&case.expired, &json!({"_id": "p:late"}))
        .await;
}

#[tokio::test]
async fn an_upload_that_commits_behind_the_seal_is_archived() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=1").await;
    case.make_due().await;
    let (finish, rest) = oneshot::channel::<&str>();
    let body = futures::StreamExt::chain(
        futures::stream::iter([Ok("ab")]),
        futures::stream::once(rest),
    );
    let request = (driver
        .couch
        .request("PUT", &format!("{}/p:slow/scan", case.expired)))
    .header("content-type", "application/octet-stream")
    .header("content-length", 4)
    .body(reqwest::Body::wrap_stream(body));
    let upload = tokio::spawn(async { request.send().await?.json::<Value>().await });
    let commit = async {
        assert_sealed(&case).await;
        finish.send("cd").unwrap();
        assert_eq!(upload.await.unwrap().unwrap()["ok"], true);
    };
    let _ = case
        .retire_around(|step| step.is("PUT", ".json"), commit)
        .await;
    case.finish_retiring().await;
    let uploaded = json!({"_id": "p:slow", "_attachments": {"scan": {"data": "YWJjZA=="}}});
    assert!(case.assert_archived().await.holds(&uploaded));
}
