use std::time::Duration;

use chrono::TimeDelta;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

async fn set_budget(rig: &Rig, boxes: u32) {
    rig.account(json!({"budget": {"maxDatabases": SYSTEM_DATABASES + boxes}}))
        .await;
}

#[tokio::test]
async fn free_slots_go_to_current_boxes_then_next_ones_then_further_ahead() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.couch.create_database("stranger").await;
    set_budget(&rig, 4).await;
    for name in ["a", "b", "c"] {
        rig.collection(name, json!({"createAhead": 3})).await;
    }
    rig.start();
    for name in ["a", "b", "c"] {
        rig.ready(name).await;
        assert_mentions(
            &rig.reason(name, "WithinBudget", "BudgetFull").await["message"],
            "the budget is 6",
        );
        rig.reason(name, "UpcomingReady", "BudgetFull").await;
    }
    rig.databases(&["a_2025_01", "b_2025_01", "c_2025_01", "stranger"])
        .await;

    set_budget(&rig, 8).await;
    let expected = [
        "a_2025_01",
        "a_2025_02",
        "a_2025_03",
        "b_2025_01",
        "b_2025_02",
        "c_2025_01",
        "c_2025_02",
        "stranger",
    ];
    rig.databases(&expected).await;
    let is_full = |account: &serde_json::Value| {
        account["status"]["databases"] == 10 && account["status"]["maxDatabases"] == 10
    };
    rig.namespace
        .wait_for("CouchAccount", "main", is_full)
        .await;

    rig.couch.delete_database("stranger").await;
    until(
        "the freed slot",
        async || rig.couch.has_database("b_2025_03").await,
        |&exists| exists,
    )
    .await;
    rig.passes("c", 1).await;
    assert_eq!(rig.couch.databases().await.len(), 8);
}

#[tokio::test]
async fn a_full_budget_retires_the_oldest_spare_boxes_of_any_collection_and_no_more() {
    let mut rig = Rig::at("2025-06-15").await;
    for name in [
        "logs_2025_02",
        "logs_2025_04",
        "logs_2025_06",
        "orders_2025_01",
        "orders_2025_03",
        "orders_2025_05",
        "orders_2025_06",
    ] {
        rig.seed(name).await;
    }
    set_budget(&rig, 7).await;
    rig.retiring("logs", json!({"keep": 12, "minKeep": 1}))
        .await;
    rig.retiring(
        "orders",
        json!({"keep": 12, "minKeep": 1, "holds": ["orders_2025_01"]}),
    )
    .await;
    rig.start();
    let expected = [
        "logs_2025_04",
        "logs_2025_06",
        "logs_2025_07",
        "orders_2025_01",
        "orders_2025_05",
        "orders_2025_06",
        "orders_2025_07",
    ];
    rig.databases(&expected).await;
    for name in ["logs", "orders"] {
        rig.reason(name, "WithinBudget", "WithinBudget").await;
        rig.passes(name, 1).await;
    }
    assert_eq!(rig.couch.databases().await, expected);
    assert_eq!(rig.catalog("logs_2025_02").await.len(), 2);
}

#[tokio::test]
async fn a_box_inside_min_keep_never_goes_and_one_chosen_early_is_spared_if_room_appears() {
    let mut rig = Rig::at("2025-06-15").await;
    for name in ["orders_2025_04", "orders_2025_05", "orders_2025_06"] {
        rig.seed(name).await;
    }
    set_budget(&rig, 3).await;
    rig.retiring(
        "orders",
        json!({"keep": 12, "minKeep": 2, "gracePeriod": "1d"}),
    )
    .await;
    rig.start();
    rig.reason("orders", "WithinBudget", "BudgetFull").await;
    rig.advance(TimeDelta::days(2));
    rig.passes("orders", 1).await;
    rig.phase("orders", "orders_2025_04", "Retained").await;

    rig.edit("orders", json!({"retention": {"minKeep": 1}}))
        .await;
    assert_mentions(
        &rig.phase("orders", "orders_2025_04", "Expired").await,
        "early",
    );
    set_budget(&rig, 4).await;
    rig.phase("orders", "orders_2025_04", "Retained").await;
    rig.databases(&[
        "orders_2025_04",
        "orders_2025_05",
        "orders_2025_06",
        "orders_2025_07",
    ])
    .await;
}

#[tokio::test]
async fn a_retirement_that_the_budget_asked_for_does_not_outlast_that_reason() {
    let mut rig = Rig::at("2025-06-15").await;
    for name in ["orders_2025_04", "orders_2025_06"] {
        rig.seed(name).await;
    }
    set_budget(&rig, 2).await;
    rig.retiring("orders", json!({"keep": 12, "minKeep": 1}))
        .await;
    // The early retirement is held for good, so only one that replaces it can delete.
    let early = Pause::before(&rig.proxy, |call| call.is("GET", "/_membership"));
    rig.settings.request_timeout = Duration::from_secs(3600);
    rig.start();
    let expire = async {
        rig.edit("orders", json!({"retention": {"keep": 1}})).await;
        rig.event("Deleted", "orders_2025_04").await;
    };
    early.run(expire).await;
}
