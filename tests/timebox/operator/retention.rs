use chrono::TimeDelta;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

/// May and June are kept under `keep: 1`, and these have expired.
async fn with_expired(names: &[&str]) -> (Rig, Vec<Dump>) {
    let rig = Rig::at("2025-06-15").await;
    let mut originals = Vec::new();
    for name in names {
        originals.push(rig.seed(name).await);
    }
    (rig, originals)
}

#[tokio::test]
async fn boxes_retire_oldest_first_and_a_held_one_waits_for_its_hold_to_go() {
    let (mut rig, _) = with_expired(&[
        "orders_2025_01",
        "orders_2025_02",
        "orders_2025_03",
        "orders_2025_04",
    ])
    .await;
    rig.retiring(
        "orders",
        json!({"keep": 1, "holds": ["orders_2025_02", "orders_2024_02"]}),
    )
    .await;
    rig.start();
    rig.databases(&["orders_2025_02", "orders_2025_06", "orders_2025_07"])
        .await;
    let deleted: Vec<_> = rig
        .proxy
        .log()
        .into_iter()
        .filter(|call| call.method == "DELETE")
        .map(|call| call.path)
        .collect();
    assert_eq!(
        deleted,
        ["/orders_2025_01", "/orders_2025_03", "/orders_2025_04"]
    );
    rig.phase("orders", "orders_2025_02", "Held").await;
    assert!(rig.accepts_writes("orders_2025_02").await);
    let healthy = rig
        .reason("orders", "RetentionHealthy", "HoldMatchesNothing")
        .await;
    assert_mentions(&healthy["message"], "orders_2024_02");

    rig.edit("orders", json!({"retention": {"holds": []}}))
        .await;
    rig.phase("orders", "orders_2025_02", "Archived").await;
    rig.reason("orders", "RetentionHealthy", "Healthy").await;
}

#[tokio::test]
async fn paused_retention_shows_what_would_retire_and_keeps_rotating() {
    let (mut rig, _) = with_expired(&["orders_2025_01"]).await;
    rig.retiring("orders", json!({"keep": 1, "paused": true}))
        .await;
    rig.start();
    assert_mentions(
        &rig.phase("orders", "orders_2025_01", "Expired").await,
        "would be archived and deleted",
    );
    rig.jump_to("2025-07-15");
    rig.published("orders", "next", "orders_2025_08").await;
    rig.passes("orders", 1).await;
    assert!(rig.accepts_writes("orders_2025_01").await);
    assert!(rig.catalog("orders_2025_01").await.is_empty());

    rig.edit("orders", json!({"retention": {"paused": false}}))
        .await;
    rig.phase("orders", "orders_2025_01", "Archived").await;
}

#[tokio::test]
async fn a_suspended_collection_changes_nothing_at_all() {
    let (mut rig, _) = with_expired(&["orders_2025_05"]).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.reason("orders", "RetentionHealthy", "Healthy").await;
    rig.edit("orders", json!({"suspend": true})).await;
    rig.reason("orders", "Ready", "Suspended").await;
    let published = rig.namespace.get("ConfigMap", "orders-timebox").await;
    rig.proxy.take_log();
    rig.store.take_log();

    rig.jump_to("2025-07-15");
    rig.restore("back", json!({"database": "orders_2025_05"}))
        .await;
    rig.passes("orders", 2).await;
    assert!(
        rig.proxy
            .log()
            .iter()
            .all(|call| call.method == "GET" || call.path == "/_dbs_info")
    );
    assert_eq!(rig.store.log().len(), 0);
    assert_eq!(
        rig.namespace.get("ConfigMap", "orders-timebox").await,
        published
    );

    rig.namespace.delete("TimeBoxRestore", "back").await;
    rig.edit("orders", json!({"suspend": false})).await;
    rig.databases(&["orders_2025_06", "orders_2025_07", "orders_2025_08"])
        .await;
}

#[tokio::test]
async fn archive_only_never_seals_and_archives_again_after_a_write() {
    let (mut rig, _) = with_expired(&["orders_2025_01"]).await;
    rig.retiring("orders", json!({"keep": 1, "action": "ArchiveOnly"}))
        .await;
    rig.start();
    assert_mentions(
        &rig.phase("orders", "orders_2025_01", "Archived").await,
        "and kept",
    );
    rig.passes("orders", 2).await;
    assert_eq!(rig.catalog("orders_2025_01").await.len(), 1);

    assert!(rig.accepts_writes("orders_2025_01").await);
    until(
        "a second archive",
        async || rig.catalog("orders_2025_01").await,
        |keys| keys.len() == 2,
    )
    .await;
    rig.archived("orders_2025_01")
        .await
        .assert_same(&rig.dump("orders_2025_01").await);
    assert_eq!(
        rig.proxy.count("PUT", "0-timebox-seal") + rig.proxy.count("DELETE", ""),
        0
    );

    // Asking for deletion starts a grace period of its own.
    rig.phase("orders", "orders_2025_01", "Archived").await;
    rig.advance(TimeDelta::days(2));
    rig.edit(
        "orders",
        json!({"retention": {"action": "ArchiveAndDelete", "gracePeriod": "1d"}}),
    )
    .await;
    assert_mentions(
        &rig.phase("orders", "orders_2025_01", "Expired").await,
        "after 2025-06-18",
    );
}

#[tokio::test]
async fn delete_without_archive_needs_no_store_and_still_seals_first() {
    let (mut rig, _) = with_expired(&["orders_2025_01"]).await;
    let retention = json!({"keep": 1, "gracePeriod": "0s", "action": "DeleteWithoutArchive"});
    rig.collection(
        "orders",
        json!({"adoptExisting": true, "retention": retention}),
    )
    .await;
    rig.start();
    assert_mentions(
        &rig.event("Deleted", "orders_2025_01").await["message"],
        "without an archive",
    );
    rig.event("Sealed", "orders_2025_01").await;
    rig.databases(&["orders_2025_06", "orders_2025_07"]).await;
    assert_eq!(rig.store.log().len(), 0);
}

#[tokio::test]
async fn a_sealed_box_that_stops_being_expired_is_unsealed_with_its_security_intact() {
    let (mut rig, _) = with_expired(&["orders_2025_01"]).await;
    let security = json!({"members": {"roles": ["billing"]}, "custom": {"tier": 2}});
    rig.couch.put("orders_2025_01/_security", &security).await;
    rig.retiring("orders", json!({"keep": 1, "gracePeriod": "1h"}))
        .await;
    rig.start();
    for (reprieve, phase) in [
        (json!({"keep": 12}), "Retained"),
        (json!({"holds": ["orders_2025_01"]}), "Held"),
        (json!({"paused": true}), "Expired"),
    ] {
        rig.edit(
            "orders",
            json!({"retention": {"keep": 1, "holds": [], "paused": false}}),
        )
        .await;
        assert_mentions(
            &rig.phase("orders", "orders_2025_01", "Expired").await,
            "unless it is written to",
        );
        rig.proxy.take_log();
        rig.advance(TimeDelta::hours(2));
        // The phase begins just before the seal, and the archive's first read comes after it.
        rig.phase("orders", "orders_2025_01", "Archiving").await;
        let reads = async || rig.proxy.count("GET", "/_local_docs");
        until("the archive to begin", reads, |&count| count > 0).await;
        assert!(!rig.accepts_writes("orders_2025_01").await);

        rig.edit("orders", json!({"retention": reprieve})).await;
        rig.phase("orders", "orders_2025_01", phase).await;
        until(
            "unsealing",
            async || rig.couch.get("orders_2025_01/_security").await,
            |seen| *seen == security,
        )
        .await;
        assert!(rig.accepts_writes("orders_2025_01").await);
    }
}

#[tokio::test]
async fn nothing_expires_while_the_servers_clock_disagrees() {
    let (mut rig, _) = with_expired(&["orders_2025_05"]).await;
    rig.proxy.set_date(|| time("2025-06-15"));
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.ready("orders").await;
    rig.jump_to("2035-06-15");
    rig.published("orders", "current", "orders_2035_06").await;
    rig.passes("orders", 2).await;
    for name in ["orders_2025_05", "orders_2025_06", "orders_2025_07"] {
        rig.phase("orders", name, "Retained").await;
    }
}

#[tokio::test]
async fn a_box_left_sealed_without_its_marker_says_so_and_release_unseals_it() {
    let (mut rig, _) = with_expired(&["orders_2025_01"]).await;
    rig.retiring("orders", json!({"keep": 1, "gracePeriod": "1h"}))
        .await;
    rig.start();
    rig.phase("orders", "orders_2025_01", "Expired").await;
    rig.advance(TimeDelta::hours(2));
    rig.event("Sealed", "orders_2025_01").await;
    rig.crash().await;
    rig.couch.delete("orders_2025_01/_local/timebox").await;
    rig.edit("orders", json!({"adoptExisting": false})).await;
    rig.start();
    assert_mentions(
        &rig.phase("orders", "orders_2025_01", "Unmanaged").await,
        "timebox release",
    );

    assert!(!rig.accepts_writes("orders_2025_01").await);
    timebox(["release", "--db", "orders_2025_01"])
        .couch(&rig.couch)
        .run()
        .await
        .success();
    assert!(rig.accepts_writes("orders_2025_01").await);
}
