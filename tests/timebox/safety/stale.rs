//! Copies that cannot be compared, as on Cloudant, or that answer with what they held a moment ago.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use chrono::TimeDelta;
use parking_lot::Mutex;
use serde_json::json;

use super::driver::{Case, Driver};
use super::races::without_archive;
use super::stages::{Stage, due_box};
use crate::support::*;

/// As if a fresher copy had answered during the grace period.
async fn count_one_more(case: &Case<'_>) {
    let path = format!("{}/_local/timebox", case.expired);
    let mut marker = case.driver.couch.get(&path).await;
    let seen = &mut marker["retirement"]["highest"]["documents"];
    *seen = (seen.as_u64().unwrap() + 1).into();
    case.driver.couch.put(&path, &marker).await;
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
    count_one_more(&case).await;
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
async fn where_the_nodes_are_hidden_a_missing_document_shows_after_an_adoption_and_a_broken_seal() {
    let driver = Driver::start().await;
    let mut case = due_box(&driver).await;
    count_one_more(&case).await;
    case.policy.adopt_from = vec![case.policy.owner.clone()];
    case.policy.owner.name = "successor".into();
    case.pass().await.unwrap();
    case.intercept(|step, call| async move {
        let is_first_probe = step.is("POST", "/_bulk_docs") && step.repeat == 0;
        match is_first_probe || step.is("GET", "/_membership") {
            true => Reply::couch_error(403, "forbidden", "not for this role"),
            false => call.forward().await,
        }
    });
    for reason in ["PermissionDenied", "CopiesDisagree"] {
        assert_eq!(case.retire().await.unwrap_err().reason(), reason);
    }
}

#[tokio::test]
async fn without_an_archive_a_write_stops_the_seal_though_a_copys_sequence_is_as_it_was() {
    let driver = Driver::start().await;
    let case = without_archive(due_box(&driver).await);
    let mut info = driver.couch.get(&case.expired).await;
    info["cluster"]["n"] = 3.into();
    driver.couch.post(&case.expired, &json!({})).await;
    let steps = case.intercept(move |step, call| {
        let info = info.to_string();
        async move {
            match step.is("GET", "_2025_01") {
                true => Reply::new(200, info),
                false => call.forward().await,
            }
        }
    });
    let error = case.retire().await.unwrap_err().to_string();
    assert!(error.contains("a document was written"), "{error}");
    assert!(!steps.lock().iter().any(|step| step.is("PUT", "/_security")));
}

#[tokio::test]
async fn where_the_nodes_are_hidden_a_probe_that_got_in_has_time_to_spread_before_the_archive() {
    const GRACE_PERIOD: Duration = Duration::from_secs(2);
    let driver = Driver::start().await;
    let mut case = driver.case();
    case.seed("q=1").await;
    case.make_due().await;
    case.policy.retention.as_mut().unwrap().grace_period =
        TimeDelta::from_std(GRACE_PERIOD).unwrap();
    let (couch, security) = (driver.couch.clone(), format!("{}/_security", case.expired));
    let times = Arc::new(Mutex::new(Vec::new()));
    let noted = times.clone();
    case.intercept(move |step, call| {
        let is_first_probe = step.is("POST", "/_bulk_docs") && step.repeat == 0;
        if is_first_probe || step.is("PUT", ".zst") {
            noted.lock().push(Instant::now());
        }
        let (couch, security) = (couch.clone(), security.clone());
        async move {
            if step.is("GET", "/_membership") {
                return Reply::couch_error(403, "forbidden", "not for this role");
            } else if !is_first_probe {
                return call.forward().await;
            }
            let sealed = couch.get(&security).await;
            couch.put(&security, &json!({})).await;
            let reply = call.forward().await;
            couch.put(&security, &sealed).await;
            reply
        }
    });
    case.retire().await.unwrap();
    let times = times.lock();
    assert!(times[1] - times[0] >= GRACE_PERIOD);
}

#[tokio::test]
async fn a_stray_refusal_does_not_switch_off_the_comparison_of_copies() {
    let driver = Driver::start().await;
    let case = due_box(&driver).await;
    // The first look comes before the seal, and the second in the recheck.
    let looks = AtomicUsize::new(0);
    case.intercept(move |step, call| {
        let is_look = step.is("GET", "/_membership");
        let look = is_look.then(|| looks.fetch_add(1, Relaxed));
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

#[tokio::test]
async fn without_an_archive_a_write_that_the_answering_copy_lacks_at_first_stops_the_delete() {
    let driver = Driver::start().await;
    let case = without_archive(driver.case());
    Stage::Retirement.set_up(&case).await;
    let stale = driver.couch.get(&case.expired).await.to_string();
    driver.couch.post(&case.expired, &json!({})).await;
    let has_caught_up = AtomicBool::new(false);
    case.intercept(move |step, call| {
        let is_behind = !has_caught_up.fetch_or(step.is("PUT", "/_security"), Relaxed);
        let stale = (is_behind && step.is("GET", "_2025_01")).then(|| stale.clone());
        async move {
            match stale {
                Some(info) => Reply::new(200, info),
                None => call.forward().await,
            }
        }
    });
    let error = case.retire().await.unwrap_err().to_string();
    assert!(error.contains("a document was written"), "{error}");
    assert!(case.is_live().await);
}
