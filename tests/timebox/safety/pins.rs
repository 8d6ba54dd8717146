//! A command pins a box while the operator is writing its marker.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use timebox::lifecycle::restore::{pin_existing, release};
use timebox::marker::{Pin, SEAL_ID};

use super::driver::{Case, Driver, Step};
use super::races::{couch_steps, without_archive};
use super::stages::Stage;
use crate::support::{Pause, Reply};

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_at_any_point_up_to_the_last_read_of_the_marker_keeps_the_box_until_its_release() {
    let driver = Driver::start().await;
    let mut steps = couch_steps(without_archive(driver.case())).await;
    let is_read = |step: &Step| step.is("GET", "/_local/timebox");
    steps.truncate(steps.iter().rposition(is_read).unwrap() + 1);
    // These are sent beside a read of the marker, so holding one does not hold that back.
    steps.retain(|step| !step.is("GET", "/_security"));
    // Just before one of these, the pin lands in a marker that is about to be replaced.
    assert!(steps.iter().any(|step| step.is("PUT", "/_local/timebox")));
    let run = async |case: Case<'_>, point: &Step| {
        let (case, point) = (without_archive(case), point.clone());
        Stage::Retirement.set_up(&case).await;
        let person = Driver::on(&driver.couch, &driver.bucket, Duration::from_secs(60)).await;
        let db = person.client.database(&case.expired);
        let pin = async {
            let pinned = pin_existing(&db, &case.policy.owner, Pin::Cli).await;
            assert!(pinned.unwrap());
        };
        let outcome = case.retire_around(move |step| *step == point, pin).await;
        assert!(outcome.is_err() && case.is_live().await, "{}", case.expired);

        driver.couch.post(&case.expired, &json!({})).await;
        case.pass().await.unwrap();
        assert_eq!(db.marker().await.unwrap().unwrap().pin, Some(Pin::Cli));
        assert_eq!(release(&db).await.unwrap(), (Some(Pin::Cli), false));
        case.finish_retiring().await;
        case.clear().await;
    };
    driver.each(steps, run).await;
}

#[tokio::test]
async fn a_pin_that_the_marker_loses_stops_the_seal_and_its_release_starts_a_new_grace_period() {
    let driver = Driver::start().await;
    let case = driver.case();
    let db = driver.client.database(&case.expired);
    let lose_a_pin = async || {
        assert!(
            pin_existing(&db, &case.policy.owner, Pin::Cli)
                .await
                .unwrap()
        );
        case.make_due().await;
    };
    Stage::Retirement.set_up(&case).await;
    lose_a_pin().await;
    let steps = case.record();
    case.retire().await.unwrap_err();
    assert!(!steps.lock().iter().any(|step| step.is("PUT", "/_security")));

    lose_a_pin().await;
    assert_eq!(release(&db).await.unwrap(), (Some(Pin::Cli), false));
    assert_eq!(db.marker().await.unwrap().unwrap().retirement.quiet, None);
}

#[tokio::test]
async fn a_restore_whose_marker_is_replaced_by_an_adoption_is_finished_by_the_next_run() {
    let driver = Driver::start().await;
    let restore = Stage::restore_of(driver.case()).await;
    let (case, pause) = (driver.case(), Arc::new(Pause::default()));
    let in_hook = pause.clone();
    case.intercept(move |step, call| {
        in_hook
            .clone()
            .forward(step.is("POST", "/_bulk_docs"), call)
    });
    let (outcome, ()) = tokio::join!(restore.attempt(&case), pause.run(case.make_due()));
    assert!(outcome.unwrap_err().to_string().contains("start again"));
    let db = driver.client.database(&case.expired);
    let is_whole = pin_existing(&db, &case.policy.owner, Pin::Cli).await;
    assert!(!is_whole.unwrap());
    restore.attempt(&case).await.unwrap();
    case.assert_seeded().await;

    // Once it is finished, the same loss lets nothing be written over the box.
    case.make_due().await;
    let refusal = restore.attempt(&case).await.unwrap_err().to_string();
    assert!(refusal.contains("is not empty"), "{refusal}");
}

#[tokio::test]
async fn a_seal_without_a_key_that_lands_after_a_pin_is_lifted_though_its_writer_has_died() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=1").await;
    case.make_due().await;
    let db = driver.client.database(&case.expired);
    let mut marker = db.marker().await.unwrap().unwrap();
    marker.retirement.sealed = true;

    // The retirement notes its seal when the command has already read the marker.
    let pause = Arc::new(Pause::default());
    let in_hook = pause.clone();
    case.intercept(move |step, call| in_hook.clone().forward(step.is("PUT", "-pin"), call));
    let (pinned, noted) = tokio::join!(
        pin_existing(&db, &case.policy.owner, Pin::Cli),
        pause.run(db.set_marker(&marker))
    );
    assert!(pinned.unwrap() && noted.is_ok());
    let validator = "function () { throw({forbidden: 'sealed'}); }";
    let seal = json!({"_id": SEAL_ID, "validate_doc_update": validator});
    driver.couch.post(&case.expired, &seal).await;
    case.pass().await.unwrap();
    let path = format!("{}/{SEAL_ID}", case.expired);
    assert_eq!(driver.couch.try_get(&path).await, None);
}

#[tokio::test]
async fn a_restore_that_failed_before_its_marker_is_not_resumed_over_later_data() {
    let driver = Driver::start().await;
    let restore = Stage::restore_of(driver.case()).await;
    let case = driver.case();
    driver.couch.create_database(&case.expired).await;
    case.make_due().await;
    case.intercept(|step, call| async move {
        match step.is("PUT", "/_local/timebox") && step.repeat == 0 {
            true => Reply::couch_error(403, "forbidden", "only this once"),
            false => call.forward().await,
        }
    });
    restore.attempt(&case).await.unwrap_err();
    driver.couch.post(&case.expired, &json!({})).await;
    let refusal = restore.attempt(&case).await.unwrap_err().to_string();
    assert!(refusal.contains("is not empty"), "{refusal}");
}
