//! The lifecycle on each of Cloudant's plans.

use std::time::Duration;

use chrono::TimeDelta;
use serde_json::{Value, json};

use super::profile::{Cloudant, Profile};
use super::{OLD, iam, on_cloudant, ready_reason};
use crate::rig::*;
use crate::support::*;

async fn assert_limits(rig: &Rig, max_databases: u32, [reads, writes, queries]: [u32; 3]) {
    let status = ready_reason(&rig.namespace, "CouchAccount", "main", "Connected").await;
    let limits = json!({"concurrency": 4, "readsPerSecond": reads, "writesPerSecond": writes, "queriesPerSecond": queries});
    assert_eq!(
        (&status["maxDatabases"], &status["limits"]),
        (&json!(max_databases), &limits)
    );
}

/// Adopts, copies forward, seals, archives, deletes and restores, with nothing refused.
async fn run_the_lifecycle(rig: &Rig, cloudant: &Cloudant) {
    let design = json!({
        "views": {"by": {"map": "function (doc) { emit(doc.status); }"}},
        "validate_doc_update": "function () {}",
        // An index would leave a `_local` document of its own in the dump.
        "autoupdate": false,
    });
    let security = json!({"cloudant": {"app": ["_reader", "_writer"]}});
    rig.couch.seed(OLD, Dataset::new(Shape::Churn, 12)).await;
    rig.couch.put(&format!("{OLD}/_design/app"), &design).await;
    rig.couch.put(&format!("{OLD}/_security"), &security).await;
    let original = rig.dump(OLD).await;

    rig.retiring("orders", json!({"keep": 1})).await;
    rig.phase("orders", OLD, "Archived").await;
    rig.databases(&["orders_2025_06", "orders_2025_07"]).await;
    assert_eq!(rig.couch.get("orders_2025_07/_security").await, security);
    assert_eq!(
        rig.couch.get("orders_2025_07/_design/app").await["views"],
        design["views"]
    );
    rig.event("Sealed", OLD).await;
    let manifest = rig.bucket.get(&rig.catalog(OLD).await[0]).await;
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    assert_eq!(
        manifest["omissions"].as_array().map(Vec::len),
        Some(2),
        "{manifest}"
    );
    assert_mentions(
        &rig.event("ArchiveIncomplete", OLD).await["message"],
        "_local",
    );

    rig.restore("back", json!({"database": OLD})).await;
    ready_reason(&rig.namespace, "TimeBoxRestore", "back", "Restored").await;
    rig.dump(OLD).await.assert_same(&original);
    cloudant.assert_nothing_refused();
}

#[tokio::test]
async fn the_lifecycle_completes_on_standard_with_an_api_key_and_the_largest_documents() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    rig.couch.create_database(OLD).await;
    // Together they are more than one request may carry.
    for number in 0..3 {
        let document = json!({"text": "large ".repeat(160_000)});
        rig.couch
            .put(&format!("{OLD}/large{number}"), &document)
            .await;
    }
    let scan = rig.couch.request("PUT", &format!("{OLD}/scan/page"));
    let scan = scan
        .header("content-type", "image/png")
        .body(vec![7; 9_000_000]);
    scan.send().await.unwrap().error_for_status().unwrap();
    rig.start();
    assert_limits(&rig, 200, [1000, 500, 50]).await;
    run_the_lifecycle(&rig, &cloudant).await;
    assert_eq!(cloudant.iam.tokens_issued(), 1);
}

#[tokio::test]
async fn the_lifecycle_completes_on_lite_with_legacy_credentials() {
    let (mut rig, cloudant) = on_cloudant(Profile::lite()).await;
    rig.account(json!({})).await;
    rig.settings.resync = Duration::from_secs(45);
    rig.start();
    assert_limits(&rig, 20, [4, 2, 1]).await;
    // Close to the whole capacity, so that a request that Timebox fails to count gets a 429.
    let throttle = json!({"readsPerSecond": 19, "writesPerSecond": 9, "queriesPerSecond": 4});
    rig.account(json!({"throttle": throttle})).await;
    assert_limits(&rig, 20, [19, 9, 4]).await;
    run_the_lifecycle(&rig, &cloudant).await;
}

#[tokio::test]
async fn the_lifecycle_completes_on_gen2_with_a_trusted_profile() {
    let (mut rig, cloudant) = on_cloudant(Profile::gen2(20)).await;
    let token_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token_file, format!("{}\n", iam::POD_TOKEN)).unwrap();
    rig.settings.token_file = Some(token_file.path().into());
    rig.settings.identity_namespaces = vec![rig.namespace.name.clone()];
    let auth = cloudant.iam.trusted_profile_auth();
    rig.account(json!({"auth": auth})).await;
    rig.start();
    // It tells neither its cap nor its capacity.
    assert_limits(&rig, 200, [20, 10, 1]).await;

    // The kubelet replaces the pod's token.
    std::fs::write(&token_file, "a-newer-pod-token").unwrap();
    cloudant.iam.state.lock().pod_token = "a-newer-pod-token".into();
    cloudant.iam.expire_tokens();
    let throttle = json!({"readsPerSecond": 1000, "writesPerSecond": 500, "queriesPerSecond": 50});
    rig.account(json!({"auth": auth, "throttle": throttle}))
        .await;
    assert_limits(&rig, 200, [1000, 500, 50]).await;
    run_the_lifecycle(&rig, &cloudant).await;
}

#[tokio::test]
async fn where_security_drops_the_key_the_seal_goes_by_name_and_can_be_lifted() {
    let profile = Profile {
        drops_unknown_security_keys: true,
        ..Profile::standard(50)
    };
    let (mut rig, cloudant) = on_cloudant(profile).await;
    rig.seed(OLD).await;
    rig.retiring("orders", json!({"keep": 1, "gracePeriod": "1h"}))
        .await;
    rig.start();
    assert_mentions(
        &rig.phase("orders", OLD, "Expired").await,
        "unless it is written to",
    );
    rig.advance(TimeDelta::hours(2));
    rig.event("Sealed", OLD).await;
    assert!(!rig.accepts_writes(OLD).await);

    let mut seal = rig
        .couch
        .get(&format!("{OLD}/_design/0-timebox-seal"))
        .await;
    seal.as_object_mut().unwrap().remove("_rev");
    rig.couch.create_database("replica").await;
    rig.couch.post("replica", &seal).await;
    assert!(rig.accepts_writes("replica").await);

    rig.edit("orders", json!({"retention": {"holds": [OLD]}}))
        .await;
    until(
        "unsealing",
        async || rig.accepts_writes(OLD).await,
        |&it| it,
    )
    .await;
    cloudant.assert_nothing_refused();
}

#[tokio::test]
async fn a_cap_that_is_read_is_never_hit_and_one_that_is_not_is_a_full_budget() {
    let database_cap = SYSTEM_DATABASES as usize + 1;
    let (mut rig, cloudant) = on_cloudant(Profile {
        database_cap,
        ..Profile::standard(50)
    })
    .await;
    let account =
        json!({"auth": cloudant.iam.api_key_auth(), "throttle": {"queriesPerSecond": 50}});
    rig.account(account).await;
    rig.collection("orders", json!({})).await;
    rig.start();
    let full = rig.reason("orders", "WithinBudget", "BudgetFull").await;
    assert_mentions(&full["message"], "the budget is 3");
    cloudant.assert_nothing_refused();

    cloudant.profile.lock().is_gen2 = true;
    let object = rig.namespace.wait_for(COLLECTION, "orders", |object| {
        condition(object, "WithinBudget")["message"]
            .to_string()
            .contains("answered 403")
    });
    let object = object.await;
    assert_eq!(condition(&object, "WithinBudget")["reason"], "BudgetFull");
    assert_eq!(condition(&object, "Ready")["status"], "True");
    ready_reason(&rig.namespace, "CouchAccount", "main", "Connected").await;

    cloudant.profile.lock().database_cap += 1;
    rig.published("orders", "next", "orders_2025_07").await;
    assert_eq!(cloudant.iam.tokens_issued(), 1);
}

#[tokio::test]
async fn a_changed_index_is_built_ahead_with_what_the_role_allows() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    let publish = async |rig: &Rig, key: u32| {
        let view = json!({"views": {"by": {"map": format!("function () {{ emit({key}); }}")}}});
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "views"}, "data": {"app.json": view.to_string()}});
        rig.namespace.apply_object(&map).await.unwrap();
        for name in ["global", "partitioned"] {
            let path = format!("{name}_2025_06/_design/app");
            let views =
                async || rig.couch.try_get(&path).await.unwrap_or_default()["views"].clone();
            until("the design doc", views, |views| *views == view["views"]).await;
            assert!(rig.accepts_writes(&format!("{name}_2025_06")).await);
        }
    };
    for name in ["global", "partitioned"] {
        let database = json!({"partitioned": name == "partitioned"});
        rig.collection(
            name,
            json!({"database": database, "designDocs": {"configMapRef": {"name": "views"}}}),
        )
        .await;
    }
    rig.start();
    publish(&rig, 1).await;
    // A pass that counted the boxes while they were empty would see no need to build ahead.
    for name in ["global", "partitioned"] {
        rig.passes(name, 2).await;
    }
    publish(&rig, 2).await;
    assert!(rig.proxy.count("GET", "/_view/") > rig.proxy.count("GET", "/_partition/"));
    assert!(rig.proxy.count("GET", "/_partition/") > 0);
    cloudant.assert_nothing_refused();
}

#[tokio::test]
async fn split_query_and_doctor_need_no_more_than_the_role_allows() {
    let couch = CouchServer::lease().await;
    let proxy = Proxy::start(&couch.url).await;
    let cloudant = Cloudant::before(&couch, &proxy, Profile::gen2(50)).await;
    couch.seed("orders", Dataset::new(Shape::Orders, 30)).await;
    let file = CollectionFile::orders(json!({}), 200);
    let run = async |program: Program| {
        let throttle = "--reads-per-second 1000 --writes-per-second 500 --queries-per-second 50";
        let program = program
            .args(["--url", &proxy.url, "-o", "json"])
            .args(throttle.split(' '));
        program
            .envs(cloudant.iam.env())
            .run()
            .await
            .success()
            .stdout
    };
    run(file
        .command("split", &couch)
        .args(["--db", "orders", "--time-field", "placed_at"]))
    .await;
    assert_eq!(couch.get("orders_2026_01").await["doc_count"], 30);
    let found = run(file.command("query", &couch).args([
        "--find",
        r#"{"type": "order"}"#,
        "--limit",
        "100",
    ]))
    .await;
    assert_eq!(found.matches("placed_at").count(), 30);
    run(timebox(["doctor"])).await;
    cloudant.assert_nothing_refused();
}
