//! Three real nodes, of which one is away, behind or empty.

use std::time::Duration;

use serde_json::{Value, json};
use timebox::lifecycle::restore::{pin_existing, release};
use timebox::marker::{PROBE_PREFIX, Pin};

use super::driver::{Driver, Step};
use super::stages::due_box;
use crate::rig::*;
use crate::support::*;

const BOX: &str = "orders_2025_01";

async fn assert_waits(rig: &Rig, why: &str) {
    let message = async || {
        let waiting = rig
            .reason("orders", "RetentionHealthy", "CopiesDisagree")
            .await;
        waiting["message"].to_string()
    };
    until("status to say why", message, |text| text.contains(why)).await;
    assert_eq!(rig.proxy.count("DELETE", ""), 0);
}

async fn assert_retires_whole(rig: &Rig, whole: &Dump) {
    // An edit earns a try at once.
    rig.edit("orders", json!({"retention": {"keep": 2}})).await;
    rig.event("Deleted", BOX).await;
    let [archived, whole] = [rig.archived(BOX).await, whole.clone()].map(|mut dump| {
        dump.locals
            .retain(|id, _| !id.starts_with("_local/shard-sync-"));
        dump
    });
    archived.assert_same(&whole);
}

async fn write_local(couch: &CouchServer) {
    let path = format!("{BOX}/_local/settings?w=3");
    couch.put(&path, &json!({"theme": "dark"})).await;
}

/// Its name under `_node/_local`, for a database with `q=1`.
async fn only_shard(couch: &CouchServer, database: &str) -> String {
    let map = couch.get(&format!("_node/_local/_dbs/{database}")).await;
    let suffix: Vec<u8> = serde_json::from_value(map["shard_suffix"].clone()).unwrap();
    let suffix = String::from_utf8(suffix).unwrap();
    encode(&format!("shards/00000000-ffffffff/{database}{suffix}"))
}

/// Writes past the seal to the other two copies, and keeps the first from catching up.
async fn write_past_the_first_copy(cluster: &CouchCluster, database: &str, document: &Value) {
    cluster.set_internal_replication(false).await;
    let copy = only_shard(&cluster.nodes[0], database).await;
    let batch = json!({"new_edits": false, "docs": [document]});
    for node in &cluster.nodes[1..] {
        let path = format!("_node/_local/{copy}/_security");
        let sealed = node.get(&path).await;
        node.put(&path, &json!({})).await;
        let refused = node
            .post(&format!("_node/_local/{copy}/_bulk_docs"), &batch)
            .await;
        assert_eq!(refused, json!([]));
        node.put(&path, &sealed).await;
    }
}

/// The cluster, and a driver that talks to its first node.
async fn lease() -> (CouchCluster, Driver) {
    let (cluster, bucket) = tokio::join!(CouchCluster::lease(), Bucket::create());
    let driver = Driver::on(&cluster.nodes[0], &bucket, Duration::from_secs(120)).await;
    (cluster, driver)
}

/// The archive's objects are listed a third time after the recheck's slow steps.
fn follows_the_slow_checks(step: &Step) -> bool {
    step.request.contains("?prefix=archives/data") && step.repeat == 2
}

#[tokio::test]
async fn deletion_waits_for_a_stopped_node_and_then_for_what_it_missed() {
    let cluster = CouchCluster::lease().await;
    let [first, _, away] = &cluster.nodes;
    let mut rig = Rig::on(first.clone(), "2025-06-15").await;
    rig.seed(BOX).await;
    away.stop().await;
    let missed = Dataset::new(Shape::Churn, 30).leaves().collect();
    first.write_leaves(BOX, missed).await;
    write_local(first).await;
    let security = json!({"members": {"roles": ["billing"]}});
    first
        .send("PUT", &format!("{BOX}/_security"), Some(&security))
        .await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    assert_waits(&rig, "node-3@127.0.0.1 is not connected").await;
    assert!(rig.accepts_writes(BOX).await);
    let whole = rig.dump(BOX).await;
    assert_eq!(whole.security, security);

    // Its own copy is the first to answer the node that was away.
    away.start().await;
    rig.proxy.set_upstream(&away.url);
    assert_waits(&rig, "_local documents").await;
    write_local(first).await;
    assert_retires_whole(&rig, &whole).await;
}

#[tokio::test]
async fn nothing_is_lost_through_a_node_that_returns_empty() {
    let cluster = CouchCluster::lease().await;
    let [first, _, emptied] = &cluster.nodes;
    let mut rig = Rig::on(first.clone(), "2025-06-15").await;
    rig.seed(BOX).await;
    write_local(first).await;
    let whole = rig.dump(BOX).await;
    rig.retiring("orders", json!({"keep": 1, "paused": true}))
        .await;
    rig.start();
    rig.phase("orders", BOX, "Expired").await;

    emptied.wipe().await;
    rig.edit("orders", json!({"retention": {"paused": false}}))
        .await;
    emptied.start().await;
    cluster.connected().await;
    rig.proxy.set_upstream(&emptied.url);
    assert_waits(&rig, "_local documents").await;
    write_local(first).await;
    assert_retires_whole(&rig, &whole).await;
}

#[tokio::test]
async fn a_copy_that_lacks_one_update_holds_up_the_delete_though_the_counts_agree() {
    let (cluster, driver) = lease().await;
    let case = due_box(&driver).await;
    let update =
        json!({"_id": "p:plain", "_rev": "2-b", "_revisions": {"start": 2, "ids": ["b", "a"]}});
    let write_two_copies = write_past_the_first_copy(&cluster, &case.expired, &update);
    let outcome = case
        .retire_around(|step| step.is("PUT", ".json"), write_two_copies)
        .await;
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("in its documents"), "{error}");
    assert!(case.is_live().await);

    cluster.set_internal_replication(true).await;
    case.finish_retiring().await;
    assert!(case.assert_archived().await.holds(&update));
}

#[tokio::test]
async fn a_probe_that_only_some_copies_accept_is_waited_for_and_costs_no_grace_period() {
    let (cluster, driver) = lease().await;
    let case = due_box(&driver).await;
    let probe = json!({"_id": format!("{PROBE_PREFIX}x"), "_rev": "1-a", "_deleted": true});
    let write_two_copies = write_past_the_first_copy(&cluster, &case.expired, &probe);
    let outcome = case
        .retire_around(|step| step.is("POST", "/_bulk_docs"), write_two_copies)
        .await;
    assert_eq!(outcome.unwrap_err().reason(), "CopiesDisagree");
    assert_eq!(driver.bucket.list("archives/data/").await, [""; 0]);
    let marker = format!("{}/_local/timebox", case.expired);
    assert!(driver.couch.get(&marker).await["retirement"]["quiet"].is_object());
}

#[tokio::test]
async fn a_local_document_that_one_copy_misses_during_the_recheck_holds_up_the_delete() {
    let (cluster, driver) = lease().await;
    let [first, others @ ..] = &cluster.nodes;
    let case = due_box(&driver).await;
    let write_two_copies = async {
        let copy = only_shard(first, &case.expired).await;
        for node in others {
            let path = format!("_node/_local/{copy}/_local/cursor");
            node.put(&path, &json!({"at": 1})).await;
        }
    };
    let outcome = case
        .retire_around(follows_the_slow_checks, write_two_copies)
        .await;
    assert_eq!(outcome.unwrap_err().reason(), "CopiesDisagree");
    assert!(case.is_live().await);
}

#[tokio::test]
async fn a_document_that_only_other_copies_take_during_the_recheck_stops_the_delete() {
    let (cluster, driver) = lease().await;
    let case = due_box(&driver).await;
    let late = json!({"_id": "late", "_rev": "1-a"});
    let write_two_copies = write_past_the_first_copy(&cluster, &case.expired, &late);
    let outcome = case
        .retire_around(follows_the_slow_checks, write_two_copies)
        .await;
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("written to its copy on"), "{error}");
    assert!(case.is_live().await);
}

#[tokio::test]
async fn a_pin_outlasts_the_return_of_a_node_that_missed_it_and_needs_a_majority() {
    let (cluster, driver) = lease().await;
    let [_, second, away] = &cluster.nodes;
    let case = due_box(&driver).await;
    let db = driver.client.database(&case.expired);
    let pin = || pin_existing(&db, &case.policy.owner, Pin::Cli);
    away.stop().await;
    assert!(pin().await.unwrap());
    away.start().await;
    cluster.connected().await;

    // Which copy answers first varies.
    for node in cluster.nodes.iter().cycle().take(60) {
        let marker = node.get(&format!("{}/_local/timebox", case.expired)).await;
        assert_eq!(marker["pin"]["by"], "cli", "through {}", node.url);
    }

    release(&db).await.unwrap();
    tokio::join!(second.stop(), away.stop());
    let outcomes = [pin().await, pin().await];
    tokio::join!(second.start(), away.start());
    for outcome in outcomes {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("too few copies"), "{error}");
    }
}
