//! The operator: whole retirements, and 200 collections starting, resting and rotating.

use std::time::{Duration, Instant};

use chrono::{Datelike, Months, TimeDelta, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};

use crate::measure::{Table, mebibytes, settle};
use crate::rig::{COLLECTION, Rig};
use crate::support::*;

const COLLECTIONS: usize = 200;
/// One whole cycle of glances and a full pass, at the default resync.
const REST: Duration = Duration::from_secs(360);
/// Linux counts a process's time in hundredths of a second.
const TICKS_PER_SECOND: f64 = 100.0;

pub async fn run(wanted: &impl Fn(&str) -> bool) {
    let mut table = Table::new("Operator | Result");
    for (name, count) in [("retire/small", 1000), ("retire/200k", 200_000)] {
        for verify in ["Compare", "ReadBack"].into_iter().filter(|_| wanted(name)) {
            retire(&mut table, count, verify).await;
        }
    }
    if wanted("fleet/start") || wanted("fleet/rest") || wanted("fleet/rotate") {
        fleet(&mut table, wanted).await;
    }
}

/// On the real clock, and with no proxy before the servers.
async fn direct_rig() -> Rig {
    let rig = Rig::at(&Utc::now().to_rfc3339()).await;
    rig.account(json!({"url": rig.couch.url, "budget": {"maxDatabases": 1000}}))
        .await;
    rig
}

async fn apply_retiring(rig: &Rig, verify: &str) {
    let mut archive = rig.archive();
    (archive["verify"], archive["s3"]["endpoint"]) = (json!(verify), json!(rig.bucket.endpoint));
    let retention = json!({"keep": 1, "gracePeriod": "0s"});
    rig.collection(
        "orders",
        json!({"adoptExisting": true, "retention": retention, "archive": archive}),
    )
    .await;
}

async fn operator(rig: &Rig) -> Running {
    let run = timebox([
        "run",
        "--namespace",
        &rig.namespace.name,
        "--listen",
        "127.0.0.1:0",
        "--log-format",
        "json",
    ]);
    let operator = run.kube(&rig.namespace).spawn();
    operator.wait_for_log("leading").await;
    operator
}

async fn retire(table: &mut Table, count: usize, verify: &str) {
    let rig = direct_rig().await;
    rig.couch
        .seed("orders_2020_01", Dataset::new(Shape::Orders, count))
        .await;
    settle(&rig.couch).await;
    let operator = operator(&rig).await;
    let started = Instant::now();
    apply_retiring(&rig, verify).await;
    operator.wait_for_log(r#""reason":"Deleted""#).await;
    let retired = started.elapsed().as_secs_f64();
    let started = Instant::now();
    rig.restore("back", json!({"database": "orders_2020_01"}))
        .await;
    operator.wait_for_log(r#""reason":"Restored""#).await;
    let (restored, memory) = (
        started.elapsed().as_secs_f64(),
        mebibytes(operator.peak_memory().unwrap()),
    );
    table.row(format_args!("{count} orders, `verify: {verify}` | retired in {retired:.1} s, restored in {restored:.1} s, {memory:.0} MiB"));
}

fn design_docs() -> [(String, Value); 3] {
    ["status", "customer", "placed_at"].map(|field| {
        (
            field.to_owned(),
            json!({"views": {"by": {"map": format!("function (doc) {{ emit(doc.{field}); }}")}}}),
        )
    })
}

async fn fleet(table: &mut Table, wanted: &impl Fn(&str) -> bool) {
    let mut rig = direct_rig().await;
    let bare = bare_requests(&rig.couch).await;
    let files: Value = design_docs()
        .into_iter()
        .map(|(name, doc)| (format!("{name}.json"), doc.to_string()))
        .collect();
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "views"}, "data": files});
    rig.namespace.apply_object(&map).await.unwrap();
    for at in 0..COLLECTIONS {
        rig.collection(
            &format!("c{at}"),
            json!({"createAhead": 1, "designDocs": {"configMapRef": {"name": "views"}}}),
        )
        .await;
    }
    let started = Instant::now();
    let operator = operator(&rig).await;
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "timebox.dev",
        "v1alpha1",
        COLLECTION,
    ));
    let collections =
        Api::<DynamicObject>::default_namespaced_with(rig.namespace.client.clone(), &kind);
    let is_ready = |object: &DynamicObject| {
        ["Ready", "UpcomingReady"]
            .iter()
            .all(|kind| condition(&object.data, kind)["status"] == "True")
    };
    all_become(collections, is_ready).await;
    let seconds = started.elapsed().as_secs_f64();
    table.row(format_args!("{COLLECTIONS} new collections, all Ready | {seconds:.1} s; the bare requests take {bare:.1} s"));

    // Copying forward is the default, and costs more at rest, since only CouchDB knows of a change.
    for at in 0..COLLECTIONS {
        rig.edit(&format!("c{at}"), json!({"designDocs": null}))
            .await;
    }
    for at in 0..COLLECTIONS {
        rig.ready(&format!("c{at}")).await;
    }
    if wanted("fleet/rest") {
        rest(table, &operator).await;
    }
    operator.terminate().await;
    if wanted("fleet/rotate") {
        rotate(table, &mut rig).await;
    }
}

/// Creating the same databases and design docs with nothing else, four requests at a time.
async fn bare_requests(couch: &CouchServer) -> f64 {
    let names: Vec<_> = (0..2 * COLLECTIONS)
        .map(|at| format!("bare_{at}"))
        .collect();
    let started = Instant::now();
    let create = async |name: &String| {
        couch.create_database(name).await;
        for (id, doc) in design_docs() {
            couch.put(&format!("{name}/_design/{id}"), &doc).await;
        }
    };
    stream::iter(&names).for_each_concurrent(4, create).await;
    let seconds = started.elapsed().as_secs_f64();
    stream::iter(&names)
        .for_each_concurrent(4, |name| couch.delete_database(name))
        .await;
    seconds
}

/// Waits, by a watch, until as many objects as there are collections satisfy `is_done`.
async fn all_become<K>(api: Api<K>, is_done: impl Fn(&K) -> bool)
where
    K: kube::Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let mut objects = watcher(api, Default::default()).applied_objects().boxed();
    let mut done = std::collections::BTreeSet::new();
    while done.len() < COLLECTIONS {
        let object = objects.try_next().await.unwrap().unwrap();
        done.extend(object.meta().name.clone().filter(|_| is_done(&object)));
    }
}

async fn rest(table: &mut Table, operator: &Running) {
    let proc = |file| std::fs::read_to_string(format!("/proc/{}/{file}", operator.pid)).unwrap();
    let ticks = || {
        proc("stat")
            .split(' ')
            .skip(13)
            .take(2)
            .map(|field| field.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    let served: Value = serde_json::from_str(&operator.wait_for_log("serving").await).unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let requests = async || {
        let url = format!("http://{}/metrics", served["address"].as_str().unwrap());
        let text = client.get(url).send().await.unwrap().text().await.unwrap();
        let line = text
            .lines()
            .find(|line| line.starts_with("timebox_account_requests_total"))
            .unwrap();
        line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
    };
    let (requests_before, ticks_before) = (requests().await, ticks());
    tokio::time::sleep(REST).await;
    let core = (ticks() - ticks_before) / TICKS_PER_SECOND / REST.as_secs_f64() * 100.0;
    let rate =
        (requests().await - requests_before) / COLLECTIONS as f64 / (REST.as_secs_f64() / 60.0);
    let status = proc("status");
    let resident = status.lines().find_map(|line| {
        line.strip_prefix("VmRSS:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
    });
    let memory = mebibytes(resident.unwrap() * 1024);
    table.row(format_args!(
        "Those at rest | {memory:.0} MiB, {core:.2}% of a core, {rate:.1} requests a minute each"
    ));
}

/// The operator runs in this process, since only then can its clock be moved to the month's end.
async fn rotate(table: &mut Table, rig: &mut Rig) {
    let midnight = (Utc::now() + Months::new(1))
        .with_day(1)
        .unwrap()
        .date_naive()
        .and_time(Default::default())
        .and_utc();
    rig.couch
        .seed("orders_2020_01", Dataset::new(Shape::Orders, 300_000))
        .await;
    rig.settings.resync = Duration::from_secs(45);
    rig.start();
    apply_retiring(rig, "Compare").await;
    rig.event("Sealed", "orders_2020_01").await;
    rig.clock.set(midnight - TimeDelta::seconds(8));

    let suffix = midnight.format("_%Y_%m").to_string();
    let has_moved = |map: &ConfigMap| {
        map.data
            .as_ref()
            .and_then(|data| data.get("current"))
            .is_some_and(|name| name.starts_with('c') && name.ends_with(&suffix))
    };
    all_become(
        Api::default_namespaced(rig.namespace.client.clone()),
        has_moved,
    )
    .await;
    let late = (rig.clock.now() - midnight).as_seconds_f64();
    assert!(
        rig.catalog("orders_2020_01").await.is_empty(),
        "the archive was still running"
    );
    table.row(format_args!(
        "Those rotating at once, beside an archive | the last ConfigMap moved after {late:.2} s"
    ));
}
