//! The operator meets damaged objects, misleading replies and archives that are not its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use super::driver::Driver;
use super::kept::Kept;
use crate::rig::*;
use crate::support::*;

const BOX: &str = "orders_2025_01";

async fn with_expired_box() -> (Rig, Dump) {
    let rig = Rig::at("2025-06-15").await;
    let original = rig.seed(BOX).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    (rig, original)
}

async fn assert_retires_at_the_first_try(mut rig: Rig, original: &Dump) {
    rig.start();
    rig.event("Deleted", BOX).await;
    rig.archived(BOX).await.assert_same(original);
    assert_eq!(rig.store.count("PUT", "/part-000001"), 1);
}

#[tokio::test]
async fn a_part_that_is_cut_in_a_line_or_at_its_end_fails_verification() {
    let mut rig = Rig::at("2025-06-15").await;
    for name in [BOX, "orders_2025_02"] {
        rig.couch.create_database(name).await;
        let two_lines = Dataset::new(Shape::Readings, 510).leaves().collect();
        rig.couch.write_leaves(name, two_lines).await;
    }
    let bucket = rig.bucket.clone();
    rig.store.hook(move |call| {
        let (bucket, path) = (bucket.clone(), call.path.clone());
        let is_part = call.is("PUT", "/part-000001.jsonl.zst");
        async move {
            let reply = call.forward().await;
            if is_part {
                let key = &path[path.find("archives/").unwrap()..];
                let lines = zstd::decode_all(&bucket.get(key).await[..]).unwrap();
                let first_line = lines.iter().position(|&byte| byte == b'\n').unwrap() + 1;
                let cut = &lines[..first_line + if path.contains(BOX) { 20 } else { 0 }];
                bucket.put(key, zstd::encode_all(cut, 1).unwrap()).await;
            }
            reply
        }
    });
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    let has_failed = |collection: &Value| {
        [BOX, "orders_2025_02"].iter().all(|name| {
            let message = box_status(collection, name)["message"].to_string();
            message.contains("blocked")
        }) || rig.proxy.count("DELETE", "") > 0
    };
    rig.namespace
        .wait_for(COLLECTION, "orders", has_failed)
        .await;
    assert_eq!(rig.proxy.count("DELETE", ""), 0);
    rig.reason("orders", "RetentionHealthy", "VerificationFailed")
        .await;
    assert_eq!(rig.bucket.list("archives/catalog/").await, [""; 0]);
}

#[tokio::test]
async fn a_body_that_was_garbled_when_it_was_read_is_never_committed() {
    let (mut rig, _) = with_expired_box().await;
    rig.couch.post(BOX, &json!({"total": "one hundred"})).await;
    let original = rig.dump(BOX).await;
    let garbled = Arc::new(AtomicUsize::new(0));
    let in_hook = garbled.clone();
    rig.proxy.hook(move |call| {
        let garbled = in_hook.clone();
        async move {
            let garble = |body: bytes::Bytes| {
                let text = String::from_utf8_lossy(&body);
                match text.contains("one hundred") && garbled.fetch_add(1, Relaxed) == 0 {
                    true => text.replace("one hundred", "two hundred").into(),
                    false => body,
                }
            };
            call.forward().await.map_body(garble).await
        }
    });
    rig.start();
    rig.event("Deleted", BOX).await;
    assert!(garbled.load(Relaxed) > 0);
    rig.archived(BOX).await.assert_same(&original);
}

#[tokio::test]
async fn a_feed_that_ends_before_its_last_seq_is_asked_for_again() {
    let (rig, original) = with_expired_box().await;
    let pages = AtomicUsize::new(0);
    rig.proxy.hook(move |call| {
        let is_cut = call.is("GET", "/_changes") && pages.fetch_add(1, Relaxed).is_multiple_of(2);
        async move {
            let end_early = |page: &mut Value| {
                let mut rows = page["results"].take();
                rows.as_array_mut().unwrap().truncate(5);
                *page = json!({ "results": rows });
            };
            match is_cut {
                true => call.forward().await.map_json(end_early).await,
                false => call.forward().await,
            }
        }
    });
    assert_retires_at_the_first_try(rig, &original).await;
}

#[tokio::test]
async fn one_error_among_the_rows_of_a_bulk_read_is_never_skipped() {
    let (rig, original) = with_expired_box().await;
    let reads = Arc::new(AtomicUsize::new(0));
    let in_hook = reads.clone();
    rig.proxy.hook(move |call| {
        let is_spoilt = call.is("POST", "/_bulk_get") && in_hook.fetch_add(1, Relaxed) % 3 < 2;
        async move {
            let spoil = |reply: &mut Value| {
                let row = &mut reply["results"][0]["docs"][0];
                let (id, rev) = (&row["ok"]["_id"], &row["ok"]["_rev"]);
                *row = json!({"error": {"id": id, "rev": rev, "error": "internal_fabric_error", "reason": "timeout"}});
            };
            match is_spoilt {
                true => call.forward().await.map_json(spoil).await,
                false => call.forward().await,
            }
        }
    });
    assert_retires_at_the_first_try(rig, &original).await;
    assert!(reads.load(Relaxed) > 2);
}

#[tokio::test]
async fn a_feed_that_keeps_repeating_a_page_gives_one_archive() {
    let (rig, original) = with_expired_box().await;
    let first_page = rig
        .couch
        .get(&format!("{BOX}/_changes?style=all_docs&limit=8"))
        .await;
    rig.proxy.hook(move |mut call| {
        let is_feed = call.is("GET", &format!("{BOX}/_changes"));
        let rewinds = is_feed && call.parameter("since").is_some_and(|since| since != "0");
        call.query = call.query.replace("limit=10000", "limit=8");
        let (mut repeated, number) = (
            first_page["results"].as_array().unwrap().clone(),
            call.number,
        );
        async move {
            let rewind = |page: &mut Value| {
                for row in &mut repeated {
                    row["seq"] = format!("{number}-rewound").into();
                }
                page["results"]
                    .as_array_mut()
                    .unwrap()
                    .splice(..0, repeated);
            };
            match rewinds {
                true => call.forward().await.map_json(rewind).await,
                false => call.forward().await,
            }
        }
    });
    assert_retires_at_the_first_try(rig, &original).await;
}

#[tokio::test]
async fn a_document_added_after_the_seal_was_removed_is_archived_before_the_delete() {
    let (mut rig, _) = with_expired_box().await;
    let pause = Pause::before(&rig.store, |call| call.is("PUT", ".json"));
    rig.start();
    let intrude = async {
        let seal = format!("{BOX}/_design/0-timebox-seal");
        rig.couch.upsert(&seal, &json!({"_deleted": true})).await;
        assert!(rig.accepts_writes(BOX).await);
        rig.dump(BOX).await
    };
    let whole = pause.run(intrude).await;
    rig.event("Deleted", BOX).await;
    rig.archived(BOX).await.assert_same(&whole);
    assert_mentions(&rig.event("Unsealed", BOX).await["message"], "was written");
}

#[tokio::test]
async fn another_servers_archive_of_the_same_name_permits_no_delete_and_is_left_alone() {
    let ((mut rig, _), other) = tokio::join!(with_expired_box(), CouchServer::lease());
    // The very same documents, so that only the server tells the two apart.
    let elsewhere = Rig::on(other.clone(), "2025-06-15").await;
    elsewhere.seed(BOX).await;
    let driver = Driver::on(&other, &rig.bucket, rig.settings.request_timeout).await;
    let options = timebox::archive::Options {
        period: None,
        compare: true,
        now: rig.clock.now(),
    };
    let (db, progress) = (driver.client.database(BOX), Default::default());
    timebox::archive::ensure(&db, &driver.store, options, &progress)
        .await
        .unwrap();
    let mut foreign = Vec::new();
    for key in rig.bucket.list("archives/").await {
        foreign.push((rig.bucket.get(&key).await, key));
    }

    rig.start();
    rig.event("Deleted", BOX).await;
    let kept = Kept::read(&rig.bucket, BOX).await;
    let servers = Vec::from_iter(kept.manifests.iter().map(|it| &it["server"]["uuid"]));
    assert_eq!(servers.len(), 2);
    assert!(servers.contains(&&rig.couch.get("").await["uuid"]));
    for (bytes, key) in foreign {
        assert_eq!(rig.bucket.get(&key).await, bytes, "{key}");
    }
}

#[tokio::test]
async fn an_operator_that_dies_after_the_second_of_three_parts_carries_on_from_there() {
    let mut rig = Rig::at("2025-06-15").await;
    rig.couch.create_database(BOX).await;
    let documents =
        (0..18).map(|number| json!({"_id": format!("{number:02}"), "text": "x".repeat(1 << 20)}));
    let documents = Vec::from_iter(documents);
    for document in &documents {
        rig.couch.post(BOX, document).await;
    }
    rig.store.hook(|call| async move {
        match call.is("PUT", "/part-000003.jsonl.zst") {
            true => Reply::stall().await,
            false => call.forward().await,
        }
    });
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    let parts = async || rig.bucket.list("archives/data/").await;
    until("two parts", parts, |keys| keys.len() == 2).await;
    rig.crash().await;
    assert_eq!(rig.catalog(BOX).await, [""; 0]);
    let info = rig.couch.get(BOX).await;
    // One more is the seal.
    assert_eq!(info["doc_count"], documents.len() + 1);

    rig.store.pass_through();
    rig.store.take_log();
    rig.start();
    rig.event("Deleted", BOX).await;
    let uploads = [1, 2, 3].map(|part| rig.store.count("PUT", &format!("/part-00000{part}")));
    assert_eq!(uploads, [0, 0, 1]);
    let kept = Kept::read(&rig.bucket, BOX).await;
    assert!(documents.iter().all(|document| kept.holds(document)));
}

#[tokio::test]
async fn nothing_is_deleted_under_a_crd_that_would_drop_a_hold() {
    let (api, mut rig) = tokio::join!(ApiServer::lease(), Rig::at("2025-06-15"));
    rig.namespace = api.namespace().await;
    rig.settings.namespaces = vec![rig.namespace.name.clone()];
    rig.settings.lease_namespace = rig.namespace.name.clone();
    let kubectl = async |args: &[&str]| rig.namespace.kubectl(args).run().await.success();
    let crds = harness::repository("crds");
    kubectl(&["apply", "--server-side", "-f", crds.to_str().unwrap()]).await;
    let retention = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/retention";
    let remove = |part| json!({"op": "remove", "path": format!("{retention}/{part}")});
    let patch = json!(
        [
            "properties/holds",
            "x-kubernetes-validations",
            "x-kubernetes-preserve-unknown-fields"
        ]
        .map(remove)
    );
    let crd = "crd/timeboxedcollections.timebox.dev";
    kubectl(&["patch", crd, "--type=json", "-p", &patch.to_string()]).await;
    kubectl(&["wait", "--for=condition=Established", "crd", "--all"]).await;
    rig.namespace.couch_secret("couchdb", &rig.couch).await;
    rig.namespace.bucket_secret("s3", &rig.bucket).await;
    rig.account(json!({})).await;
    rig.seed(BOX).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.edit("orders", json!({"retention": {"holds": [BOX]}}))
        .await;
    let stored = rig.namespace.get(COLLECTION, "orders").await.unwrap();
    assert_eq!(stored["spec"]["retention"]["holds"], Value::Null);

    rig.start();
    let outdated = rig
        .reason("orders", "RetentionHealthy", "CrdOutdated")
        .await;
    assert_mentions(&outdated["message"], "spec.retention.holds");
    rig.ready("orders").await;
    rig.passes("orders", 2).await;
    assert!(rig.accepts_writes(BOX).await);
    assert_eq!(rig.proxy.count("DELETE", ""), 0);
}
