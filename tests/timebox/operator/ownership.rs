use chrono::TimeDelta;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[tokio::test]
async fn names_that_only_resemble_a_box_are_counted_and_never_touched() {
    let mut rig = Rig::at("2025-06-15").await;
    let strangers = ["orders_2020_01_bak", "orders_2025_13", "orders_eu_2020_01"];
    for name in strangers.iter().chain(&["orders_2020_01"]) {
        rig.seed(name).await;
    }
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.databases(&[
        "orders_2020_01_bak",
        "orders_2025_06",
        "orders_2025_07",
        "orders_2025_13",
        "orders_eu_2020_01",
    ])
    .await;
    let is_counted =
        |account: &serde_json::Value| account["status"]["databases"] == 5 + SYSTEM_DATABASES;
    rig.namespace
        .wait_for("CouchAccount", "main", is_counted)
        .await;
    for name in strangers {
        assert!(rig.proxy.log().iter().all(|call| !call.path.contains(name)));
    }
}

#[tokio::test]
async fn an_old_unowned_box_is_kept_until_it_is_adopted_and_then_until_it_is_quiet() {
    let mut rig = Rig::at("2025-06-15").await;
    rig.seed("orders_2020_01").await;
    let untouched = rig.couch.dump("orders_2020_01").await;
    rig.collection(
        "orders",
        json!({"retention": {"keep": 1}, "archive": rig.archive()}),
    )
    .await;
    rig.start();
    assert_mentions(
        &rig.phase("orders", "orders_2020_01", "Unmanaged").await,
        "adoptExisting: true",
    );
    rig.advance(TimeDelta::days(3));
    rig.passes("orders", 2).await;
    rig.couch
        .dump("orders_2020_01")
        .await
        .assert_same(&untouched);

    rig.edit("orders", json!({"adoptExisting": true})).await;
    assert_mentions(
        &rig.phase("orders", "orders_2020_01", "Expired").await,
        "after 2025-06-19T12:",
    );
    rig.advance(TimeDelta::hours(23));
    assert!(rig.accepts_writes("orders_2020_01").await);
    let has_restarted = |object: &serde_json::Value| {
        box_status(object, "orders_2020_01")["message"]
            .to_string()
            .contains("after 2025-06-20T11:")
    };
    rig.namespace
        .wait_for(COLLECTION, "orders", has_restarted)
        .await;
    rig.advance(TimeDelta::hours(2));
    rig.passes("orders", 2).await;
    assert_eq!(rig.proxy.count("PUT", "0-timebox-seal"), 0);

    rig.advance(TimeDelta::hours(23));
    rig.event("Sealed", "orders_2020_01").await;
    rig.phase("orders", "orders_2020_01", "Archiving").await;
    assert!(!rig.accepts_writes("orders_2020_01").await);
}

#[tokio::test]
async fn a_current_box_with_data_from_before_the_collection_needs_adopt_existing() {
    let mut rig = Rig::at("2025-06-15").await;
    rig.seed("orders_2025_05").await;
    rig.couch
        .put("orders_2025_05/_design/retired", &json!({}))
        .await;
    rig.seed("orders_2025_06").await;
    rig.couch
        .put(
            "orders_2025_06/_security",
            &json!({"members": {"names": ["app"]}}),
        )
        .await;
    let original = rig.dump("orders_2025_06").await;
    rig.couch.create_database("orders_2025_07").await;
    rig.collection("orders", json!({})).await;
    rig.start();
    assert_mentions(
        &rig.reason("orders", "Stalled", "BoxUnmanaged").await["message"],
        "adoptExisting",
    );
    assert_eq!(
        rig.published("orders", "next", "orders_2025_07").await["current"],
        ""
    );

    rig.edit("orders", json!({"adoptExisting": true})).await;
    rig.published("orders", "current", "orders_2025_06").await;
    rig.passes("orders", 1).await;
    rig.dump("orders_2025_06").await.assert_same(&original);
    assert_eq!(
        rig.couch.get("orders_2025_07/_security").await,
        original.security
    );
}

#[tokio::test]
async fn a_rebuilt_cluster_carries_on_and_a_renamed_collection_needs_adopt_from() {
    let mut rig = Rig::at("2025-06-15").await;
    rig.collection("old", json!({"prefix": "orders"})).await;
    rig.start();
    rig.ready("old").await;
    assert!(rig.accepts_writes("orders_2025_06").await);
    rig.namespace.delete(COLLECTION, "old").await;
    rig.collection("old", json!({"prefix": "orders"})).await;
    rig.ready("old").await;

    rig.namespace.delete(COLLECTION, "old").await;
    rig.collection("orders", json!({"adoptExisting": true}))
        .await;
    let entry = format!("{}/old", rig.namespace.name);
    assert_mentions(
        &rig.reason("orders", "Ready", "BoxUnmanaged").await["message"],
        &format!("`adoptFrom: [{entry}]`"),
    );
    rig.edit("orders", json!({"adoptFrom": [entry]})).await;
    rig.ready("orders").await;
    assert_eq!(
        rig.couch.get("orders_2025_06/_local/timebox").await["owner"]["name"],
        "orders"
    );
}

#[tokio::test]
async fn two_collections_that_claim_the_same_names_are_both_told_and_neither_is_harmed() {
    let mut rig = Rig::at("2025-06-15").await;
    let original = rig.seed("orders_2025_01").await;
    rig.collection("orders", json!({"adoptExisting": true}))
        .await;
    rig.start();
    rig.ready("orders").await;

    let greedy = json!({
        "prefix": "orders",
        "createAhead": 3,
        "adoptExisting": true,
        "adoptFrom": [format!("{}/orders", rig.namespace.name)],
        "retention": {"keep": 1, "gracePeriod": "0s", "action": "DeleteWithoutArchive"},
    });
    rig.collection("another", greedy).await;
    assert_mentions(
        &rig.reason("another", "Stalled", "NameConflict").await["message"],
        "/orders",
    );
    assert_mentions(
        &rig.reason("orders", "NameConflict", "NameConflict").await["message"],
        "/another",
    );
    rig.jump_to("2025-07-15");
    rig.published("orders", "next", "orders_2025_08").await;
    rig.passes("another", 2).await;
    rig.databases(&[
        "orders_2025_01",
        "orders_2025_06",
        "orders_2025_07",
        "orders_2025_08",
    ])
    .await;
    rig.dump("orders_2025_01").await.assert_same(&original);
    assert_eq!(
        rig.namespace.get("ConfigMap", "another-timebox").await,
        None
    );

    rig.namespace.delete(COLLECTION, "another").await;
    rig.namespace
        .wait_for(COLLECTION, "orders", |object| {
            condition(object, "NameConflict").is_null()
        })
        .await;
}
