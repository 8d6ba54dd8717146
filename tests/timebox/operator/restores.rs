use chrono::{Datelike, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

const OLD: &str = "orders_2020_01";
const RESTORE: &str = "TimeBoxRestore";

/// On the real date, since a `ttl` counts from the API server's own timestamp.
async fn with_a_deleted_box() -> (Rig, Dump) {
    let mut rig = Rig::at(&Utc::now().to_rfc3339()).await;
    rig.seed(OLD).await;
    rig.couch
        .put(
            &format!("{OLD}/_security"),
            &json!({"members": {"roles": ["billing"]}}),
        )
        .await;
    let original = rig.dump(OLD).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.phase("orders", OLD, "Archived").await;
    (rig, original)
}

async fn phase(rig: &Rig, phase: &str) -> Value {
    rig.namespace
        .wait_for(RESTORE, "back", |restore| {
            restore["status"]["phase"] == phase
        })
        .await
}

async fn failure(rig: &Rig, reason: &str) -> Value {
    let restore = rig.namespace.wait_for(RESTORE, "back", |restore| {
        condition(restore, "Ready")["reason"] == reason
    });
    condition(&restore.await, "Ready")["message"].clone()
}

#[tokio::test]
async fn a_restore_shows_progress_pins_its_box_and_lets_it_go_when_removed() {
    let (rig, original) = with_a_deleted_box().await;
    let (release, held) = tokio::sync::watch::channel(false);
    rig.proxy.hook(move |call| {
        let mut held = held.clone();
        async move {
            if call.is("POST", "/_bulk_docs") {
                let _ = held.wait_for(|&released| released).await;
            }
            call.forward().await
        }
    });
    rig.restore("back", json!({"database": OLD})).await;
    let restoring = phase(&rig, "Restoring").await;
    assert_eq!(condition(&restoring, "Reconciling")["status"], "True");
    assert_eq!(restoring["status"]["revisionsTotal"], original.leaves.len());
    rig.phase("orders", OLD, "Restoring").await;
    release.send_replace(true);

    let restored = phase(&rig, "Restored").await;
    assert_eq!(condition(&restored, "Ready")["status"], "True");
    assert!(condition(&restored, "Reconciling").is_null());
    rig.dump(OLD).await.assert_same(&original);
    rig.event("Restored", OLD).await;
    assert_mentions(
        &rig.phase("orders", OLD, "Restored").await,
        "TimeBoxRestore back",
    );
    rig.passes("orders", 3).await;
    assert!(rig.accepts_writes(OLD).await);
    let edited = rig.dump(OLD).await;

    rig.namespace.delete(RESTORE, "back").await;
    rig.phase("orders", OLD, "Archived").await;
    rig.archived(OLD).await.assert_same(&edited);
}

#[tokio::test]
async fn a_restore_left_in_git_after_its_ttl_does_not_run_again() {
    let (mut rig, _) = with_a_deleted_box().await;
    rig.restore("back", json!({"database": OLD, "ttl": "7d"}))
        .await;
    let ends_at = phase(&rig, "Restored").await["status"]["endsAt"].take();
    assert_eq!(
        (time(ends_at.as_str().unwrap()) - Utc::now() + TimeDelta::hours(1)).num_days(),
        7
    );
    rig.phase("orders", OLD, "Restored").await;

    rig.advance(TimeDelta::days(8));
    assert_eq!(
        condition(&phase(&rig, "Ended").await, "Ready")["status"],
        "True"
    );
    rig.phase("orders", OLD, "Archived").await;
    rig.crash().await;
    rig.start();
    rig.passes("orders", 2).await;
    assert!(!rig.couch.has_database(OLD).await);
}

#[tokio::test]
async fn a_month_restored_from_the_command_line_stays_until_it_is_released() {
    let (rig, original) = with_a_deleted_box().await;
    let restore = timebox([
        "restore",
        "--from",
        &rig.bucket.location("archives"),
        "--db",
        OLD,
    ]);
    restore
        .couch(&rig.couch)
        .bucket(&rig.bucket)
        .run()
        .await
        .success();
    assert_mentions(
        &rig.phase("orders", OLD, "Restored").await,
        "timebox release",
    );
    rig.passes("orders", 3).await;
    rig.dump(OLD).await.assert_same(&original);

    timebox(["release", "--db", OLD])
        .couch(&rig.couch)
        .run()
        .await
        .success();
    rig.phase("orders", OLD, "Archived").await;
}

/// Unpaused, the operator could seal the new database before its first write.
async fn recreate_while_paused(rig: &Rig) {
    rig.edit("orders", json!({"retention": {"paused": true}}))
        .await;
    rig.reason("orders", "RetentionHealthy", "Paused").await;
    rig.couch.create_database(OLD).await;
    let late = json!({"arrived": "after the deletion"});
    rig.couch.put(&format!("{OLD}/late"), &late).await;
}

#[tokio::test]
async fn a_month_that_an_application_recreated_comes_back_merged() {
    let (rig, original) = with_a_deleted_box().await;
    recreate_while_paused(&rig).await;
    rig.edit("orders", json!({"retention": {"paused": false}}))
        .await;
    until(
        "two archives and their receipts",
        async || rig.catalog(OLD).await,
        |keys| keys.len() == 4,
    )
    .await;

    rig.restore("back", json!({"database": OLD})).await;
    phase(&rig, "Restored").await;
    let mut merged = rig.dump(OLD).await.leaves;
    assert_eq!(merged.extract_if(.., |(id, _), _| id == "late").count(), 1);
    assert_eq!(merged, original.leaves);
    assert_eq!(rig.dump(OLD).await.security, original.security);
}

#[tokio::test]
async fn a_box_that_still_exists_is_only_unsealed_and_pinned() {
    let mut rig = Rig::at("2025-06-15").await;
    let original = rig.seed(OLD).await;
    rig.retiring("orders", json!({"keep": 1, "gracePeriod": "1h"}))
        .await;
    rig.start();
    rig.phase("orders", OLD, "Expired").await;
    rig.advance(TimeDelta::hours(2));
    rig.phase("orders", OLD, "Archiving").await;
    rig.store.go_down().await;

    rig.restore("back", json!({"database": OLD})).await;
    phase(&rig, "Restored").await;
    rig.dump(OLD).await.assert_same(&original);
    assert!(rig.accepts_writes(OLD).await);
}

#[tokio::test]
async fn a_restore_that_cannot_go_ahead_says_why_and_changes_nothing() {
    let (rig, _) = with_a_deleted_box().await;
    let attempt = async |database: &str, reason| {
        rig.restore("back", json!({"database": database})).await;
        let message = failure(&rig, reason).await;
        rig.namespace.delete(RESTORE, "back").await;
        message
    };
    assert_mentions(
        &attempt("invoices_2020_01", "InvalidSpec").await,
        &format!("orders_{}", Utc::now().year()),
    );
    assert_mentions(
        &attempt("orders_2019_01", "ArchiveNotFound").await,
        "orders_2019_01",
    );
    assert!(!rig.couch.has_database("orders_2019_01").await);

    rig.account(json!({"budget": {"maxDatabases": SYSTEM_DATABASES + 2}}))
        .await;
    assert_mentions(&attempt(OLD, "BudgetFull").await, "the budget is 4");
    assert!(!rig.couch.has_database(OLD).await);

    rig.edit("orders", json!({"adoptExisting": false})).await;
    rig.ready("orders").await;
    rig.couch.create_database(OLD).await;
    assert!(rig.accepts_writes(OLD).await);
    let theirs = rig.couch.dump(OLD).await;
    attempt(OLD, "TargetNotEmpty").await;
    rig.couch.dump(OLD).await.assert_same(&theirs);
}

#[tokio::test]
async fn a_recreated_month_that_still_exists_is_not_passed_off_as_the_archived_one() {
    let (rig, _) = with_a_deleted_box().await;
    recreate_while_paused(&rig).await;
    rig.phase("orders", OLD, "Expired").await;

    rig.restore("back", json!({"database": OLD})).await;
    let restore = phase(&rig, "Restored").await;
    assert_mentions(
        &condition(&restore, "Ready")["message"],
        "was not written into this one",
    );
    assert_eq!(rig.event("RestoreIncomplete", OLD).await["type"], "Warning");
}

#[tokio::test]
async fn a_restore_that_was_abandoned_and_archived_half_done_can_still_be_finished() {
    let (rig, original) = with_a_deleted_box().await;
    let refuse = |method: &'static str, path: &'static str| {
        rig.proxy.hook(move |call| async move {
            match call.is(method, path) {
                true => Reply::couch_error(403, "forbidden", "not now"),
                false => call.forward().await,
            }
        });
    };
    refuse("PUT", "/_security");
    rig.restore("back", json!({"database": OLD})).await;
    failure(&rig, "PermissionDenied").await;
    rig.namespace.delete(RESTORE, "back").await;
    rig.phase("orders", OLD, "Archiving").await;
    refuse("DELETE", OLD);
    until(
        "a second manifest",
        async || rig.catalog(OLD).await,
        |keys| keys.len() == 3,
    )
    .await;

    rig.restore("back", json!({"database": OLD})).await;
    phase(&rig, "Restored").await;
    rig.dump(OLD).await.assert_same(&original);
}
