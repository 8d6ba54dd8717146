//! Each mistake gives a condition that names it, loses nothing, and clears once it is mended.

use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[tokio::test]
async fn a_wrong_password_is_named_and_not_tried_again_until_the_secret_changes() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.namespace
        .secret(
            "couchdb",
            &[("username", &rig.couch.user), ("password", "wrong")],
        )
        .await;
    for name in ["orders", "invoices"] {
        rig.collection(name, json!({})).await;
    }
    rig.start();
    let ready = rig.reason("orders", "Ready", "AuthenticationFailed").await;
    assert_mentions(&ready["message"], "Name or password is incorrect");
    rig.namespace
        .wait_for_condition("CouchAccount", "main", ("Stalled", "True"))
        .await;
    // Every edit makes the account's worker try to sign in.
    for budget in 10..20 {
        rig.account(json!({"budget": {"maxDatabases": budget}}))
            .await;
        rig.namespace
            .wait_for_condition("CouchAccount", "main", ("Ready", "False"))
            .await;
    }
    assert_eq!(rig.proxy.log().len(), 1);

    // As `echo password > file` leaves it.
    let password = format!("{}\n", rig.couch.password);
    rig.namespace
        .secret(
            "couchdb",
            &[("username", &rig.couch.user), ("password", &password)],
        )
        .await;
    let object = rig.ready("orders").await;
    assert!(condition(&object, "Stalled").is_null() && condition(&object, "Reconciling").is_null());
}

#[tokio::test]
async fn a_password_that_turns_wrong_makes_the_collection_not_ready_and_leaves_its_spec_alone() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.collection("orders", json!({})).await;
    let applied = rig.namespace.get(COLLECTION, "orders").await.unwrap();
    rig.start();
    rig.ready("orders").await;
    rig.proxy.hook(|_| async {
        Reply::couch_error(401, "unauthorized", "Name or password is incorrect.")
    });
    assert_eq!(
        rig.reason("orders", "Ready", "AuthenticationFailed").await["status"],
        "False"
    );
    let object = rig.namespace.get(COLLECTION, "orders").await.unwrap();
    assert_eq!(
        (&object["spec"], &object["metadata"]["generation"]),
        (&applied["spec"], &json!(1))
    );
    rig.published("orders", "current", "orders_2025_01").await;
}

#[tokio::test]
async fn an_unreachable_server_is_named_and_recovers_by_itself() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.proxy.go_down().await;
    rig.collection("orders", json!({})).await;
    rig.start();
    let ready = rig.reason("orders", "Ready", "ServerUnreachable").await;
    assert_mentions(&ready["message"], &rig.proxy.url);
    assert_mentions(&ready["message"], "refused");
    rig.reason("orders", "Reconciling", "ServerUnreachable")
        .await;
    rig.proxy.come_back();
    rig.ready("orders").await;
}

#[tokio::test]
async fn resources_may_be_applied_in_any_order() {
    let mut rig = Rig::at("2025-01-15").await;
    // Too long for a retry to explain any recovery.
    rig.settings.resync = std::time::Duration::from_secs(3600);
    rig.namespace.delete("CouchAccount", "main").await;
    rig.namespace.delete("Secret", "couchdb").await;
    rig.start();
    rig.restore("back", json!({"database": "orders_2025_01"}))
        .await;
    let is_waiting = |restore: &serde_json::Value| {
        condition(restore, "Reconciling")["reason"] == "CollectionNotFound"
    };
    rig.namespace
        .wait_for("TimeBoxRestore", "back", is_waiting)
        .await;
    rig.namespace.delete("TimeBoxRestore", "back").await;

    rig.collection(
        "orders",
        json!({"designDocs": {"configMapRef": {"name": "views"}}}),
    )
    .await;
    rig.reason("orders", "Ready", "AccountNotFound").await;
    rig.account(json!({})).await;
    assert_mentions(
        &rig.reason("orders", "Ready", "SecretNotFound").await["message"],
        "Secret couchdb",
    );
    rig.namespace
        .secret("couchdb", &[("adminUsername", "a"), ("adminPassword", "b")])
        .await;
    let ready = rig.reason("orders", "Ready", "SecretKeyNotFound").await;
    assert_mentions(&ready["message"], "adminPassword, adminUsername");
    rig.namespace.couch_secret("couchdb", &rig.couch).await;
    assert_mentions(
        &rig.reason("orders", "Ready", "DesignSourceMissing").await["message"],
        "ConfigMap views",
    );
    rig.namespace
        .apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: views}, data: {app.json: '{}'}}")
        .await
        .unwrap();
    rig.ready("orders").await;
    assert!(
        rig.couch
            .try_get("orders_2025_01/_design/app")
            .await
            .is_some()
    );
}

#[tokio::test]
async fn a_missing_bucket_is_reported_at_once_and_blocks_only_retirement() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.bucket = Bucket::missing().await;
    let original = rig.seed("orders_2024_12").await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    let healthy = rig
        .reason("orders", "RetentionHealthy", "BucketNotFound")
        .await;
    assert_mentions(&healthy["message"], &rig.bucket.name);
    rig.ready("orders").await;

    rig.jump_to("2025-02-15");
    rig.published("orders", "next", "orders_2025_03").await;
    let message = async || rig.phase("orders", "orders_2024_12", "Expired").await;
    until("status to say why it stays", message, |text| {
        text.to_string().contains("blocked")
    })
    .await;
    rig.passes("orders", 2).await;
    assert_eq!(
        rig.couch.dump("orders_2024_12").await.leaves,
        original.leaves,
        "not even sealed"
    );

    rig.bucket.make().await;
    rig.phase("orders", "orders_2024_12", "Archived").await;
    rig.reason("orders", "RetentionHealthy", "Healthy").await;
    rig.archived("orders_2024_12").await.assert_same(&original);
}

#[tokio::test]
async fn a_failing_listing_is_never_read_as_an_empty_server() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.seed("orders_2024_12").await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.published("orders", "next", "orders_2025_02").await;
    rig.proxy.hook(|call| async move {
        match call.is("GET", "/_all_dbs") {
            true => {
                Reply::couch_error(500, "timeout", "try later").header("x-couch-request-id", "f00d")
            }
            false => call.forward().await,
        }
    });
    let ready = rig.reason("orders", "Ready", "ServerError").await;
    assert_mentions(
        &ready["message"],
        "GET /_all_dbs answered 500 timeout: try later (request id f00d)",
    );
    rig.proxy.take_log();
    rig.jump_to("2025-02-15");
    until(
        "retries",
        async || rig.proxy.count("GET", "/_all_dbs"),
        |&count| count > 8,
    )
    .await;
    assert!(rig.proxy.log().iter().all(|call| call.method == "GET"));
    assert!(
        rig.namespace
            .events()
            .await
            .iter()
            .all(|event| event["reason"] != "Vanished")
    );

    rig.proxy.pass_through();
    rig.databases(&["orders_2025_01", "orders_2025_02", "orders_2025_03"])
        .await;
}

#[tokio::test]
async fn one_invalid_resource_or_damaged_box_does_not_stop_the_others() {
    let mut rig = Rig::at("2025-01-15").await;
    // CEL cannot see inside an object that keeps unknown fields, so only the operator refuses this.
    rig.collection(
        "broken",
        json!({"database": {"security": {"members": {"names": ["app"]}, "timebox_sealed": true}}}),
    )
    .await;
    for name in ["orders_2024_09", "orders_2024_10", "orders_2024_12"] {
        rig.seed(name).await;
    }
    rig.proxy.hook(|call| async move {
        match call.path.starts_with("/orders_2024_09") || call.is("POST", "/_dbs_info") {
            true => Reply::couch_error(500, "badmatch", "file_corruption"),
            false => call.forward().await,
        }
    });
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    assert_mentions(
        &rig.reason("broken", "Stalled", "InvalidSpec").await["message"],
        "timebox_sealed",
    );
    rig.databases(&[
        "orders_2024_09",
        "orders_2024_12",
        "orders_2025_01",
        "orders_2025_02",
    ])
    .await;
    assert_mentions(
        &rig.reason("orders", "RetentionHealthy", "BoxUnreadable")
            .await["message"],
        "orders_2024_09",
    );
}

#[tokio::test]
async fn removing_the_secret_and_then_everything_else_hangs_nothing_and_deletes_nothing() {
    let mut rig = Rig::at("2025-01-15").await;
    let original = rig.seed("orders_2024_12").await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.ready("orders").await;
    rig.namespace.delete("Secret", "couchdb").await;
    rig.reason("orders", "Ready", "SecretNotFound").await;
    // With no finalizer, each is gone at once, so nothing can keep a namespace from terminating.
    for (kind, name) in [("CouchAccount", "main"), (COLLECTION, "orders")] {
        rig.namespace.delete(kind, name).await;
        assert_eq!(rig.namespace.get(kind, name).await, None);
    }
    rig.databases(&["orders_2024_12", "orders_2025_01", "orders_2025_02"])
        .await;
    rig.dump("orders_2024_12").await.assert_same(&original);
    let map = rig
        .namespace
        .get("ConfigMap", "orders-timebox")
        .await
        .unwrap();
    assert!(
        map["metadata"]["ownerReferences"].is_null(),
        "it outlives the collection"
    );
}

#[tokio::test]
async fn an_old_box_that_stops_answering_stays_published_and_does_not_hold_up_rotation() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.seed("orders_2024_12").await;
    rig.retiring("orders", json!({"keep": 12})).await;
    rig.start();
    rig.published("orders", "previous", "orders_2024_12").await;
    rig.proxy.hook(|call| async move {
        match call.path.starts_with("/orders_2024_12") {
            true => Reply::couch_error(403, "forbidden", "not this one"),
            false => call.forward().await,
        }
    });
    rig.reason("orders", "RetentionHealthy", "BoxUnreadable")
        .await;
    rig.jump_to("2025-02-15");
    assert_mentions(
        &rig.published("orders", "next", "orders_2025_03").await["databases"],
        "orders_2024_12",
    );
}
