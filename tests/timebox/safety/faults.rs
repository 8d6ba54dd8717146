//! Every request of a provision, a retirement and a restore goes wrong in turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use serde_json::Value;
use tokio::sync::Notify;

use super::driver::{Case, Driver, Step};
use super::stages::Stage;
use crate::support::*;

/// What ends a try at one request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// With a status that is never retried, so it stands for any failure that outlasts the retries.
    FailBefore,
    FailAfter,
    CrashBefore,
    CrashAfter,
    /// The reply is well formed, and lacks its last row.
    DropRow,
}

impl Fault {
    /// A read has no effect to come before or after.
    fn applies_to(self, step: &Step) -> bool {
        let listings = ["_all_dbs", "_dbs_info", "_changes", "_docs", "_bulk_get"];
        match self {
            Self::FailBefore => true,
            // At a read, it leaves the servers just as a crash before the next write does.
            Self::CrashBefore => step.is_write() || super::sweeps_all(),
            Self::FailAfter | Self::CrashAfter => step.is_write(),

            Self::DropRow => {
                step.request.contains("?prefix=") || listings.iter().any(|end| step.is("", end))
            }
        }
    }

    async fn strike(self, step: Step, call: Call, crash: &Notify) -> Reply {
        match self {
            Self::DropRow => return drop_row(&step, call.forward().await).await,
            Self::FailAfter | Self::CrashAfter => drop(call.forward().await.bytes().await),
            Self::FailBefore | Self::CrashBefore => {}
        }
        match self {
            Self::CrashBefore | Self::CrashAfter => {
                crash.notify_one();
                Reply::stall().await
            }
            _ if step.is_store => Reply::s3_error(403, "AccessDenied", "injected"),
            _ => Reply::couch_error(501, "injected", "injected"),
        }
    }
}

async fn drop_row(step: &Step, reply: Reply) -> Reply {
    if step.is_store {
        let without_last = |body: bytes::Bytes| {
            let mut xml = String::from_utf8(body.into()).unwrap();
            if let Some((start, end)) = xml.rfind("<Contents>").zip(xml.rfind("</Contents>")) {
                xml.replace_range(start..end + "</Contents>".len(), "");
            }
            xml
        };
        return reply.map_body(without_last).await;
    }
    let without_last = |body: &mut Value| {
        let list = ["/rows", "/results", ""]
            .into_iter()
            .find(|at| body.pointer(at).is_some());
        let rows = body
            .pointer_mut(list.unwrap())
            .and_then(Value::as_array_mut);
        rows.and_then(Vec::pop);
    };
    reply.map_json(without_last).await
}

async fn sweep(driver: &Driver, stage: Stage) {
    use Fault::*;
    let steps = stage.steps(driver.case()).await;
    let faults = [FailBefore, FailAfter, CrashBefore, CrashAfter, DropRow];
    let mut cases = Vec::from_iter(itertools::iproduct!(steps.clone(), faults));
    cases.retain(|(step, fault)| fault.applies_to(step));
    println!("{} requests, {} cases", steps.len(), cases.len());
    let run = async |case: Case<'_>, (point, fault): &(Step, Fault)| {
        stage.set_up(&case).await;
        let crash = Arc::new(Notify::new());
        let (in_hook, target, fault) = (crash.clone(), point.clone(), *fault);
        let steps = case.intercept(move |step, call| {
            let (crash, is_target) = (in_hook.clone(), step == target);
            async move {
                match is_target {
                    true => fault.strike(step, call, &crash).await,
                    false => call.forward().await,
                }
            }
        });
        tokio::select! {
            _ = stage.attempt(&case) => {}
            () = crash.notified() => {}
        }
        let steps = steps.lock().clone();
        assert!(steps.contains(point), "{point:?} is not in {steps:#?}");
        stage.finish(&case, &steps).await;
    };
    driver.each(cases, run).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_provision_survives_a_failure_or_a_crash_at_every_request() {
    sweep(&Driver::start().await, Stage::Provision).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retirement_survives_a_failure_or_a_crash_at_every_request() {
    sweep(&Driver::start().await, Stage::Retirement).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_survives_a_failure_or_a_crash_at_every_request() {
    let driver = Driver::start().await;
    sweep(&driver, Stage::restore_of(driver.case()).await).await;
}

/// What the clients try again by themselves.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Hiccup {
    Before(u16),
    After(u16),
    HangUpAfter,
    Cut,
    Stall,
    StallInBody,
}

impl Hiccup {
    async fn strike(self, call: Call) -> Reply {
        let mut reply = match self {
            Self::Before(status) => return Reply::new(status, ""),
            Self::Stall => Reply::stall().await,
            _ => call.forward().await,
        };
        let half = reply.bytes().await.len() / 2;
        match self {
            Self::After(status) => Reply::new(status, ""),
            Self::Cut => reply.cut_after(half),
            Self::StallInBody => reply.stall_after(half),
            _ => Reply::hang_up(),
        }
    }
}

async fn all_stages(driver: &Driver) -> [Stage; 3] {
    let restore = Stage::restore_of(driver.case()).await;
    [Stage::Provision, Stage::Retirement, restore]
}

#[tokio::test(flavor = "multi_thread")]
async fn every_request_may_fail_once_in_each_way_that_is_retried() {
    use Hiccup::*;
    let shared = Driver::start().await;
    let hiccups = [
        Before(503),
        Before(429),
        After(500),
        HangUpAfter,
        Cut,
        Stall,
        StallInBody,
    ];
    let run = async |(stage, hiccup): (Stage, Hiccup)| {
        // Each stall lasts a whole timeout, so only some requests get one.
        let (timeout, one_in) = match hiccup {
            Stall | StallInBody => (2, 10),
            _ => (60, 1),
        };
        let driver = Driver::on(&shared.couch, &shared.bucket, Duration::from_secs(timeout)).await;
        let case = driver.case();
        println!("{}: {stage:?}, {hiccup:?}", case.prefix);
        stage.set_up(&case).await;
        let steps = case.intercept(move |step, call| async move {
            match step.repeat % 2 == 0 && call.number % one_in == 0 {
                true => hiccup.strike(call).await,
                false => call.forward().await,
            }
        });
        let mut outcome = stage.attempt(&case).await;
        // A repeated write of a design doc meets its own first try, which the next pass accepts.
        if matches!(&outcome, Err(error) if error.to_string().contains("answered 409")) {
            outcome = stage.attempt(&case).await;
        }
        let steps = steps.lock().clone();
        // Only the DELETE is never sent again, and only timeouts depend on the machine's load.
        let has_reached_delete = steps.iter().any(|step| step.is("DELETE", ""));
        assert!(
            outcome.is_ok() || has_reached_delete || one_in > 1,
            "{}: {outcome:?}",
            case.prefix
        );
        let patient = Driver::on(&shared.couch, &shared.bucket, Duration::from_secs(60)).await;
        let case = Case {
            driver: &patient,
            ..case
        };
        stage.finish(&case, &steps).await;
    };
    join_all(itertools::iproduct!(all_stages(&shared).await, hiccups).map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_that_outlasts_the_retries_loses_nothing() {
    let shared = Driver::start().await;
    let mut cases = Vec::new();
    for stage in all_stages(&shared).await {
        let steps = stage.steps(shared.case()).await;
        cases.extend(
            steps
                .into_iter()
                .rev()
                .step_by(9)
                .map(|step| (stage.clone(), step)),
        );
    }
    let run = async |(number, (stage, point)): (usize, (Stage, Step))| {
        let driver = Driver::on(&shared.couch, &shared.bucket, Duration::from_secs(60)).await;
        let case = driver.case();
        let hiccup = [
            Hiccup::Before(500),
            Hiccup::HangUpAfter,
            Hiccup::Before(429),
        ][number % 3];
        println!("{}: {stage:?}, {hiccup:?} from {point:?}", case.prefix);
        stage.set_up(&case).await;
        let (is_down, target) = (AtomicBool::new(false), point.clone());
        let steps = case.intercept(move |step, call| {
            let is_down = is_down.fetch_or(step == target, Relaxed) || step == target;
            async move {
                match is_down {
                    true => hiccup.strike(call).await,
                    false => call.forward().await,
                }
            }
        });
        let _ = stage.attempt(&case).await;
        let steps = steps.lock().clone();
        assert!(steps.contains(&point), "{point:?} is not in {steps:#?}");
        stage.finish(&case, &steps).await;
    };
    join_all(cases.into_iter().enumerate().map(run)).await;
}
