//! Three real nodes, of which one is away, behind or empty.

use serde_json::json;

use super::driver::Driver;
use super::pause::Pause;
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
    let path = format!("{BOX}/_local/settings");
    couch.put(&path, &json!({"theme": "dark"})).await;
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
    let cluster = CouchCluster::lease().await;
    for node in &cluster.nodes {
        // Internal replication would mend the copy within seconds.
        node.set_config("mem3", "sync_delay", "3600000").await;
        node.set_config("mem3", "sync_frequency", "3600000").await;
    }
    let behind = &cluster.nodes[0];
    let mut rig = Rig::on(behind.clone(), "2025-06-15").await;
    behind.put(&format!("{BOX}?q=1"), &json!({})).await;
    let batch = |document| json!({"new_edits": false, "docs": [document]});
    let bulk = format!("{BOX}/_bulk_docs?w=3");
    behind
        .post(&bulk, &batch(json!({"_id": "a", "_rev": "1-a"})))
        .await;

    // The update reaches two copies while the box is being archived from the third.
    let pause = Pause::before(&rig.store, |call| call.is("PUT", ".json"));
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    let update = batch(json!({"_id": "a", "_revisions": {"start": 2, "ids": ["b", "a"]}}));
    let write_two_copies = async {
        let map = behind.get(&format!("_node/_local/_dbs/{BOX}")).await;
        let suffix: Vec<u8> = serde_json::from_value(map["shard_suffix"].clone()).unwrap();
        let suffix = String::from_utf8(suffix).unwrap();
        let copy = encode(&format!("shards/00000000-ffffffff/{BOX}{suffix}"));
        for node in &cluster.nodes[1..] {
            let path = format!("_node/_local/{copy}/_security");
            let sealed = node.get(&path).await;
            node.put(&path, &json!({})).await;
            let refused = node
                .post(&format!("_node/_local/{copy}/_bulk_docs"), &update)
                .await;
            assert_eq!(refused, json!([]));
            node.put(&path, &sealed).await;
        }
    };
    pause.run(write_two_copies).await;
    assert_waits(&rig, "in its documents").await;

    for node in &cluster.nodes {
        node.set_config("mem3", "sync_frequency", "500").await;
        node.set_config("mem3", "sync_delay", "500").await;
    }
    rig.event("Deleted", BOX).await;
    let leaves = rig.archived(BOX).await.leaves;
    assert_eq!(
        Vec::from_iter(leaves.into_keys()),
        [("a".into(), "2-b".into())]
    );
}

#[tokio::test]
async fn where_the_nodes_are_hidden_one_document_fewer_than_was_seen_holds_up_the_delete() {
    let driver = Driver::start().await;
    let mut case = driver.case();
    case.seed("q=1").await;
    case.intercept(|step, call| async move {
        match step.is("GET", "/_membership") {
            true => Reply::couch_error(403, "forbidden", "not for this role"),
            false => call.forward().await,
        }
    });
    case.pass().await.unwrap();
    // As if a fresher copy had answered during the grace period.
    let path = format!("{}/_local/timebox", case.expired);
    let mut marker = driver.couch.get(&path).await;
    let seen = &mut marker["retirement"]["highest"]["documents"];
    *seen = (seen.as_u64().unwrap() + 1).into();
    driver.couch.put(&path, &marker).await;
    // The second round finds the seal's tombstone, and a count that has outlived a pause.
    for _ in 0..2 {
        assert_eq!(case.retire().await.unwrap_err().reason(), "CopiesDisagree");
        for paused in [true, false] {
            case.policy.retention.as_mut().unwrap().paused = paused;
            case.pass().await.unwrap();
        }
    }
    let late = json!({"_id": "caught-up"});
    driver.couch.post(&case.expired, &late).await;
    case.finish_retiring().await;
    assert!(case.assert_archived().await.holds(&late));
}

#[tokio::test]
async fn a_stray_refusal_does_not_switch_off_the_comparison_of_copies() {
    let driver = Driver::start().await;
    let mut case = driver.case();
    case.seed("q=1").await;
    case.pass().await.unwrap();
    // The first look comes before the seal, and the second in the recheck.
    let looks = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    case.intercept(move |step, call| {
        let is_look = step.is("GET", "/_membership");
        let look = is_look.then(|| looks.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        async move {
            match look {
                Some(1) => Reply::couch_error(403, "forbidden", "only this once"),
                Some(2) => Reply::new(403, "a gateway's page"),
                _ => call.forward().await,
            }
        }
    });
    for reason in ["CopiesDisagree", "PermissionDenied"] {
        assert_eq!(case.retire().await.unwrap_err().reason(), reason);
        assert!(driver.couch.has_database(&case.expired).await);
    }
    case.finish_retiring().await;
}
