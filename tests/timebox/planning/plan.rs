use serde_json::json;

use super::*;
use crate::rig::Rig;

const KEEP_TWO: &str = "retention: {keep: 2}, archive: {s3: {bucket: b}}";

fn plan(yaml: &str) -> Program {
    command("plan", yaml).args(["--at", "2027-01-15"])
}

#[tokio::test]
async fn a_plan_dates_each_step_and_counts_it_against_the_budget() {
    let yaml = manifests("budget: {maxDatabases: 5}", KEEP_TWO);
    let output = plan(&yaml).args(["--until", "2027-04-30"]).run().await;
    let expected = "\
Account default/main, starting from a server with 0 databases

TIME                   ACTION    DATABASE         COUNT
2027-01-15T00:00:00Z   create    orders_2027_01   1/5
2027-01-15T00:00:00Z   create    orders_2027_02   2/5
2027-02-01T00:00:00Z   create    orders_2027_03   3/5
2027-03-01T00:00:00Z   create    orders_2027_04   4/5
2027-04-01T00:00:00Z   create    orders_2027_05   5/5
2027-04-01T00:00:00Z   expire    orders_2027_01   5/5
2027-04-02T00:00:00Z   archive   orders_2027_01   5/5
2027-04-02T00:00:00Z   delete    orders_2027_01   4/5

The budget holds until 2027-04-30: at most 5 of 5 databases.
";
    assert_eq!(output.success().stdout, expected);
}

#[tokio::test]
async fn a_plan_fails_when_the_budget_is_exceeded_and_says_what_it_takes() {
    let yaml = manifests("budget: {maxDatabases: 4}", KEEP_TWO);
    let output = plan(&yaml).run().await.failure();
    assert_says(
        &output.stderr,
        "at 2027-04-01T00:00:00Z, orders_2027_05 finds no slot",
    );
    assert_says(&output.stderr, "budget.maxDatabases of 5");
    plan(&yaml).arg("--allow-waits").run().await.success();
    let crowded = plan(&yaml).args(["--allow-waits", "--other-databases", "2"]);
    assert_says(
        &crowded.run().await.failure().stderr,
        "does not exist when it is needed",
    );
}

#[tokio::test]
async fn a_plan_refuses_what_the_operator_would_refuse() {
    let rival = manifests("", "")
        + &another(
            "weekly",
            "prefix: orders, period: Week, nameFormat: '{prefix}_{YYYY}_{WW}'",
        );
    let tenant = manifests("", "").replace("{name: main}\n", "{name: main, namespace: platform}\n");
    let tenant = tenant.replace("{name: main},", "{name: main, namespace: platform},");
    for (yaml, advice) in [
        (&*rival, "claim the same database names"),
        (&tenant, "does not grant prefix orders to namespace default"),
        (
            &manifests("", "period: Weekly"),
            "stdin:6: TimeBoxedCollection orders: spec.period",
        ),
        ("", "hold no TimeBoxedCollection"),
    ] {
        assert_says(&plan(yaml).run().await.failure().stderr, advice);
    }
}

#[tokio::test]
async fn a_plan_from_a_live_server_starts_from_its_boxes_and_changes_nothing() {
    let couch = CouchServer::lease().await;
    couch
        .seed("orders_2026_03", Dataset::new(Shape::Churn, 100))
        .await;
    let proxy = Proxy::start(&couch.url).await;
    let run = async |collection: &str| {
        let yaml = manifests(
            "throttle: {readsPerSecond: 10, queriesPerSecond: 1}",
            collection,
        );
        let url = couch.with_credentials(&proxy.url);
        let plan = plan(&yaml).args(["--until", "2d", "-o", "json", "--url", &url]);
        plan.run().await.success().json()["accounts"][0].take()
    };

    let report = run(KEEP_TWO).await;
    assert_eq!(column(&report["events"], "action"), ["Create", "Create"]);
    assert_says(&report["warnings"].to_string(), "adoptExisting");

    let report = run(&format!("adoptExisting: true, {KEEP_TWO}")).await;
    let expected = ["Adopt", "Create", "Create", "Expire", "Archive", "Delete"];
    assert_eq!(column(&report["events"], "action"), expected);
    assert_eq!(report["peak"], 5);
    let estimate = &report["estimates"][0];
    assert_eq!(estimate["documents"], 100);
    assert_eq!(estimate["secondsIfNeverUpdated"], 3);
    assert_eq!(estimate["secondsIfAllUpdated"], 20);

    let mut requests = proxy.log().into_iter();
    assert!(requests.all(|it| it.method == "GET" || it.path.ends_with("_dbs_info")));
}

#[tokio::test]
async fn an_accounts_status_forecasts_when_its_budget_is_full() {
    let mut rig = Rig::at("2027-01-15").await;
    rig.account(json!({"budget": {"maxDatabases": 7}})).await;
    rig.collection("orders", json!({})).await;
    rig.start();
    let forecast = async |expected: Value| {
        let is_shown = |account: &Value| {
            account["status"]["databases"] == 4 && account["status"]["fullAt"] == expected
        };
        rig.namespace
            .wait_for("CouchAccount", "main", is_shown)
            .await
    };
    forecast(json!("2027-05-01T00:00:00Z")).await;
    rig.retiring("orders", json!({"keep": 2, "gracePeriod": "24h"}))
        .await;
    forecast(Value::Null).await;
    rig.retiring("orders", json!({"keep": 2, "gracePeriod": "45d"}))
        .await;
    forecast(json!("2027-05-01T00:00:00Z")).await;
}
