//! An admin gets past the seal and changes the box, before each request of its retirement in turn.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use timebox::plan::RetireAction;

use super::driver::{Case, Driver, Step};
use super::stages::{Stage, security};
use crate::rig::time;
use crate::support::Pause;

/// Before these last requests to CouchDB, every kind of write is tried. Earlier, they take turns.
const LAST_STEPS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Write {
    Document,
    Tombstone,
    Attachment,
    Security,
    Local,
    Purge,
    Recreation,
}

use Write::*;

const WRITES: [Write; 7] = [
    Document, Tombstone, Attachment, Security, Local, Purge, Recreation,
];

fn new_security() -> Value {
    json!({"members": {"roles": ["billing", "audit"]}})
}

impl Write {
    /// How many requests, the DELETE included, follow the last one that would show this write.
    /// `docs/safety.md` states these.
    fn window(self) -> usize {
        match self {
            Document | Tombstone | Attachment | Recreation => 1,
            Purge => 2,
            Security => 5,
            Local => 6,
        }
    }

    fn document(self) -> Value {
        match self {
            Tombstone => json!({"_id": "p:spare", "_rev": "1-a", "_deleted": true}),
            Attachment => {
                json!({"_id": "p:spare", "_rev": "1-a", "_attachments": {"late": {"data": "AwQF"}}})
            }
            Local => json!({"_id": "_local/late", "late": true}),
            _ => json!({"_id": "p:late", "late": true}),
        }
    }

    /// Puts the seal back afterwards, so that only the write itself can give it away.
    async fn make(self, case: &Case<'_>) {
        let (couch, name) = (&case.driver.couch, &case.expired);
        let path = format!("{name}/_security");
        let mut found = couch.get(&path).await;
        couch.put(&path, &security()).await;
        match self {
            Security => found["members"] = new_security()["members"].take(),
            Purge => drop(
                couch
                    .post(&format!("{name}/_purge"), &json!({"p:spare": ["1-a"]}))
                    .await,
            ),
            Recreation => {
                couch.delete_database(name).await;
                couch.create(&format!("{name}?q=1")).await;
                couch.post(name, &self.document()).await;
                return;
            }
            _ => drop(couch.post(name, &self.document()).await),
        }
        couch.put(&path, &found).await;
    }

    async fn assert_archived(self, case: &Case<'_>) {
        let (kept, mut document) = (case.kept().await, self.document());
        document.as_object_mut().unwrap().remove("_rev");
        let is_kept = match self {
            Security => kept.security() == new_security(),
            Purge => kept.len() > 0 && !kept.holds(&json!({"_id": "p:spare"})),
            _ => kept.holds(&document),
        };
        assert!(is_kept, "{} was deleted without its {self:?}", case.expired);
    }
}

/// The requests to CouchDB, up to the DELETE. A write before one to the store is a write before
/// the next of these.
pub async fn couch_steps(mut case: Case<'_>) -> Vec<Step> {
    let steps = Stage::Retirement.sample(&mut case).await;
    let delete = steps.iter().position(|step| step.is("DELETE", "")).unwrap();
    assert!(steps[delete - 1].is("GET", "/_changes"), "{steps:#?}");
    steps.into_iter().filter(|step| !step.is_store).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_at_any_point_of_a_retirement_is_archived_or_stops_the_delete() {
    let driver = Driver::start().await;
    let steps = couch_steps(driver.case()).await;
    let mut cases = Vec::new();
    for (left, step) in steps.iter().rev().enumerate() {
        for (kind, write) in WRITES.into_iter().enumerate() {
            // `_security` has no compare-and-swap, so the seal's own write of it is a window too.
            let is_overwritten = write == Security && step.is("PUT", "/_security");
            let has_its_turn = left % WRITES.len() == kind;
            let is_chosen = has_its_turn || left < LAST_STEPS || super::sweeps_all();
            if left >= write.window() && !is_overwritten && is_chosen {
                cases.push((step.clone(), write, has_its_turn));
            }
        }
    }
    println!("{} requests, {} cases", steps.len(), cases.len());
    let run = async |case: Case<'_>, (point, write, goes_on): &(Step, Write, bool)| {
        Stage::Retirement.set_up(&case).await;
        let point = point.clone();
        let _ = case
            .retire_around(move |step| *step == point, write.make(&case))
            .await;
        if *write == Recreation && case.is_live().await {
            // A database that is not ours must not be left sealed.
            case.driver.couch.post(&case.expired, &json!({})).await;
        }
        if *goes_on {
            case.finish_retiring().await;
        }
        if !case.is_live().await {
            write.assert_archived(&case).await;
        }
        case.clear().await;
    };
    driver.each(cases, run).await;
}

pub fn without_archive(mut case: Case<'_>) -> Case<'_> {
    case.policy.retention.as_mut().unwrap().action = RetireAction::DeleteWithoutArchive;
    case
}

#[tokio::test(flavor = "multi_thread")]
async fn without_an_archive_a_write_at_any_point_stops_the_delete() {
    let driver = Driver::start().await;
    let mut steps = couch_steps(without_archive(driver.case())).await;
    steps.pop();
    let run = async |case: Case<'_>, point: &Step| {
        let (case, point) = (without_archive(case), point.clone());
        Stage::Retirement.set_up(&case).await;
        let outcome = case
            .retire_around(move |step| *step == point, Document.make(&case))
            .await;
        assert!(outcome.is_err() && case.is_live().await, "{}", case.expired);
        case.clear().await;
    };
    driver.each(steps, run).await;
}

#[tokio::test]
async fn a_last_answer_that_was_long_on_its_way_is_not_trusted() {
    let driver = Driver::start().await;
    let last_feed = couch_steps(driver.case()).await.into_iter().nth_back(1);
    let (case, pause) = (driver.case(), Arc::new(Pause::default()));
    Stage::Retirement.set_up(&case).await;
    let in_hook = pause.clone();
    case.intercept(move |step, call| {
        let pause = (Some(step) == last_feed).then(|| in_hook.clone());
        async move {
            let mut reply = call.forward().await;
            if let Some(pause) = pause {
                reply.bytes().await;
                pause.wait().await;
            }
            reply
        }
    });
    let delay = async {
        Document.make(&case).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
    };
    let (outcome, ()) = tokio::join!(case.retire(), pause.run(delay));
    assert!(outcome.is_err_and(|error| error.to_string().contains("p:late")));
    case.finish_retiring().await;
    Document.assert_archived(&case).await;
}

#[tokio::test]
async fn a_delete_that_has_been_held_up_since_the_recheck_is_not_sent() {
    let driver = Driver::start().await;
    let case = driver.case();
    Stage::Retirement.set_up(&case).await;
    let outcome = case.retire_late(Duration::from_millis(5100)).await;
    assert!(outcome.unwrap_err().to_string().contains("was not sent"));
    assert!(case.is_live().await);
}

#[tokio::test]
async fn a_slow_pass_does_not_backdate_the_grace_period() {
    let driver = Driver::start().await;
    let case = driver.case();
    case.seed("q=1").await;
    let (clock, later) = (driver.clock.clone(), time("2025-06-16"));
    case.intercept(move |step, call| {
        if step.is("PUT", "_2025_06") {
            clock.set(later);
        }
        call.forward()
    });
    case.pass().await.unwrap();
    let marker = driver.client.database(&case.expired).marker().await;
    let quiet = marker.unwrap().unwrap().retirement.quiet.unwrap();
    assert!(quiet.since.min(quiet.since_by_server) >= later, "{quiet:?}");
}

#[tokio::test]
async fn slow_local_documents_do_not_stand_between_the_seal_check_and_the_delete() {
    let driver = Driver::start().await;
    let steps = couch_steps(driver.case()).await;
    let last_page = steps
        .into_iter()
        .rfind(|step| step.is("GET", "/_local_docs"))
        .unwrap();
    let case = driver.case();
    Stage::Retirement.set_up(&case).await;
    let steps = case.intercept(move |step, call| {
        let is_slow = step.request == last_page.request
            && step.repeat >= last_page.repeat
            && step.repeat % 2 == last_page.repeat % 2;
        async move {
            tokio::time::sleep(Duration::from_secs(if is_slow { 5 } else { 0 })).await;
            call.forward().await
        }
    });
    case.retire().await.unwrap();
    let last = |end| steps.lock().iter().rposition(|step| step.is("GET", end));
    assert!(last("/_local_docs") < last("/0-timebox-seal"));
}

#[tokio::test]
async fn an_object_that_vanishes_after_verification_is_written_again_before_the_delete() {
    let driver = Driver::start().await;
    let case = driver.case();
    Stage::Retirement.set_up(&case).await;
    let remove = async {
        let parts = driver.bucket.list("archives/data/").await;
        driver.bucket.delete(parts.last().unwrap()).await;
    };
    let outcome = case
        .retire_around(|step| step.is("PUT", ".json"), remove)
        .await;
    assert!(outcome.is_err() && case.is_live().await);
    case.finish_retiring().await;
    case.assert_archived().await;
}
