//! `timebox doctor`: each finding, beside a database that does not deserve it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

async fn fill(couch: &CouchServer, name: &str, docs: &[Value]) {
    couch.create(&format!("{name}?q=1")).await;
    couch.write_leaves(name, docs.to_vec()).await;
}

fn doc(id: &str, rev: &str, mut body: Value) -> Value {
    (body["_id"], body["_rev"]) = (id.into(), rev.into());
    body
}

fn reducing(reduce: &str) -> Value {
    let view = json!({"map": "function (d) { emit(d._id, 1) }", "reduce": reduce});
    doc(
        "_design/d",
        "1-a",
        json!({"autoupdate": false, "views": {"v": view}}),
    )
}

async fn report(doctor: Program) -> Value {
    doctor.args(["-o", "json"]).run().await.success().json()
}

/// Each finding as its check and its database.
fn found(report: &Value) -> BTreeSet<String> {
    let name = |finding: &Value| {
        assert_ne!(finding["remedy"], "");
        let text = |field: &str| finding[field].as_str().unwrap_or("server").to_owned();
        format!("{} {}", text("check"), text("database"))
    };
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(name)
        .collect()
}

#[track_caller]
fn assert_found(report: &Value, expected: &[&str]) {
    assert_eq!(
        found(report),
        expected.iter().map(|&line| line.into()).collect()
    );
}

#[tokio::test]
async fn each_fault_is_found_in_the_database_that_has_it_and_nothing_is_written() {
    let couch = CouchServer::lease().await;
    let text = |bytes| json!({"text": "x".repeat(bytes)});
    let log = |items| json!({"order": {"events": vec![json!({"e": 1}); items]}});
    let file = json!({"_attachments": {"a.png": {"content_type": "image/png", "data": "AAAA"}}});
    let healthy = [
        doc("nearly-large", "1-a", text(9000)),
        doc("edited", "5-a", log(30)),
        doc("vector", "1-a", json!({"embedding": vec![0; 1536]})),
        doc("resolved", "2-a", json!({})),
        doc("resolved", "2-b", json!({"_deleted": true})),
        reducing("_sum"),
    ];
    let databases: [(&str, &[Value]); 9] = [
        ("healthy", &healthy),
        ("large", &[doc("a", "1-a", text(20_000))]),
        ("huge", &[doc("a", "1-a", text(900_000))]),
        ("files", &[doc("a", "1-a", file)]),
        (
            "contested",
            &[doc("a", "1-a", json!({})), doc("a", "1-b", json!({}))],
        ),
        ("counter", &[doc("a", "400-a", json!({}))]),
        ("log", &[doc("a", "30-a", log(30))]),
        (
            "scripted",
            &[reducing("function (keys, values) { return sum(values) }")],
        ),
        ("open", &[]),
    ];
    futures::future::join_all(databases.map(|(name, docs)| fill(&couch, name, docs))).await;
    couch.put("open/_security", &json!({})).await;
    couch.put("parted?partitioned=true", &json!({})).await;
    couch
        .write_leaves("parted", vec![reducing("function (k, v) { return v[0] }")])
        .await;

    let proxy = Proxy::start(&couch.url).await;
    let doctor = || timebox(["doctor", "--url", &couch.with_credentials(&proxy.url)]);
    let report = report(doctor()).await;
    assert_found(
        &report,
        &[
            "large-documents large",
            "large-documents huge",
            "near-size-limit huge",
            "attachments files",
            "conflicts contested",
            "frequent-updates counter",
            "growing-arrays log",
            "custom-reduce scripted",
            "custom-reduce parted",
            "public-security open",
        ],
    );
    assert_eq!(
        (&report["sampled"], &report["unchecked"]),
        (&json!([]), &json!([]))
    );
    let text = doctor().arg("--strict").run().await.failure().stdout;
    for evidence in [
        "looks like _sum",
        "partitioned views forbid",
        "30 items in \"order.events\"",
        "Remedy: ",
    ] {
        assert!(text.contains(evidence), "no {evidence:?} in {text}");
    }
    doctor()
        .args(["--strict", "--db", "healthy"])
        .run()
        .await
        .success();
    for call in proxy.log() {
        let is_lookup = call.path.ends_with("/_all_docs") || call.path == "/_dbs_info";
        assert!(
            call.method == "GET" || (call.method == "POST" && is_lookup),
            "{call:?}"
        );
    }
}

#[tokio::test]
async fn a_large_database_is_sampled_and_is_fine_if_it_is_a_box_with_enough_shards() {
    let couch = CouchServer::lease().await;
    couch.put("events?q=1", &json!({})).await;
    couch.put("events_2026_01?q=8", &json!({})).await;
    couch.put("small?q=1", &json!({})).await;
    for (name, count) in [("events", 1000), ("events_2026_01", 1000), ("small", 10)] {
        couch.seed(name, Dataset::new(Shape::Orders, count)).await;
    }
    let doctor = || timebox(["doctor", "--sample", "100"]).couch(&couch);
    assert_found(&report(doctor()).await, &[]);

    let limits = ["--large-database-docs", "500", "--large-shard", "300KB"];
    let report = report(doctor().args(limits)).await;
    assert_found(
        &report,
        &["unboxed-database events", "oversized-shards events"],
    );
    assert!(
        report["findings"][0]["evidence"]
            .to_string()
            .contains("placed_at")
    );
    let sampled = &report["sampled"][0];
    assert_eq!(
        (&sampled["database"], &sampled["documents"]),
        (&json!("events"), &json!(1000))
    );
    assert!(
        (50..=100).contains(&sampled["read"].as_u64().unwrap()),
        "{sampled}"
    );
}

#[tokio::test]
async fn a_collection_is_checked_for_drift_and_against_its_budget() {
    let couch = CouchServer::lease().await;
    for name in ["orders_2026_01", "orders_2026_02", "other"] {
        fill(&couch, name, &[reducing("_sum")]).await;
    }
    couch.put("other/_security", &json!({})).await;
    couch
        .put("orders_2026_01/_design/0-timebox-seal", &json!({}))
        .await;
    let doctor = |budget| {
        let (file, couch) = (CollectionFile::orders(json!({}), budget), &couch);
        async move { report(file.command("doctor", couch)).await }
    };
    assert_found(&doctor(100).await, &[]);

    fill(&couch, "orders_2026_03", &[reducing("_count")]).await;
    assert_found(
        &doctor(7).await,
        &["database-budget server", "design-doc-drift orders_2026_03"],
    );
    let account = report(timebox(["doctor"]).couch(&couch)).await;
    assert_found(
        &account,
        &["public-security other", "design-doc-drift orders_2026_03"],
    );
}

#[tokio::test]
async fn a_server_with_a_database_and_a_replication_for_each_user_is_reported() {
    let couch = CouchServer::lease().await;
    let doctor = || timebox(["doctor", "--examine", "3"]).couch(&couch);
    let create = async |name: String| couch.put(&format!("{name}?q=1"), &json!({})).await;
    futures::future::join_all((1..=12).map(|n| create(format!("user_log_2026_{n:02}")))).await;
    let healthy = report(doctor()).await;
    assert_found(&healthy, &[]);
    assert_eq!(
        (&healthy["examined"], &healthy["databases"]),
        (&json!(3), &json!(12))
    );

    futures::future::join_all((1..=12).map(|n| create(format!("userdb-6a{n:x}")))).await;
    // The jobs are counted without running.
    couch.set_config("replicator", "max_jobs", "1").await;
    let url = |name: String| format!("{}/{name}", couch.url_with_credentials());
    let job = |n| json!({"source": url(format!("absent{n}")), "target": url("absent".into()), "continuous": true});
    couch
        .post(
            "_replicator/_bulk_docs",
            &json!({"docs": (0..51).map(job).collect::<Vec<_>>()}),
        )
        .await;
    let jobs = async || couch.get("_scheduler/jobs?limit=1").await["total_rows"].clone();
    until("the jobs are scheduled", jobs, |jobs| *jobs == 51).await;
    assert_found(
        &report(doctor()).await,
        &["database-per-user server", "many-replications server"],
    );
}

#[tokio::test]
async fn a_check_that_cannot_be_made_never_passes_for_a_clean_result() {
    let couch = CouchServer::lease().await;
    fill(&couch, "orders", &[]).await;
    let proxy = Proxy::start(&couch.url).await;
    proxy.hook(|call| async move {
        if call.is("GET", "/_security") {
            return Reply::couch_error(403, "forbidden", "needs Manager");
        }
        let is_listing = call.is("GET", "/_all_dbs");
        let reply = call.forward().await;
        // Creating five hundred would take longer than all the other tests here.
        let more = (0..500).map(|n| json!(format!("logs_{}_{:02}", 1950 + n / 12, n % 12 + 1)));
        match is_listing {
            true => {
                reply
                    .map_json(|names| names.as_array_mut().unwrap().extend(more))
                    .await
            }
            false => reply,
        }
    });
    let doctor = || timebox(["doctor", "--url", &couch.with_credentials(&proxy.url)]);
    let report = report(doctor()).await;
    assert_found(
        &report,
        &["database-budget server", "many-databases server"],
    );
    assert_eq!(report["unchecked"][0]["what"], "the _security of orders");
    let strict = doctor()
        .args(["--strict", "--db", "orders"])
        .run()
        .await
        .failure();
    assert!(strict.stdout.contains("Not checked"), "{strict:?}");
}
