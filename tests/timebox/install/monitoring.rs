//! The alerts and the dashboard, against Prometheus's own tools and the real operator's metrics.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::{Value, json};

use super::*;

async fn rendered(kind: &str) -> Value {
    let flags = "--set monitoring.alerts.enabled=true,monitoring.serviceMonitor.enabled=true \
                 --set monitoring.alerts.runbookUrl=https://wiki.example.com/timebox \
                 --set monitoring.dashboard.enabled=true,crds.install=false";
    let all = objects(&render(flags).await);
    all.into_iter()
        .find(|object| object["kind"] == kind)
        .unwrap()
}

async fn promtool(args: &str, rules: &Value) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("alerts.yaml"), rules.to_string()).unwrap();
    fs::write(
        directory.path().join("cases.yaml"),
        include_str!("alerts.test.yaml"),
    )
    .unwrap();
    let promtool = Program::new("promtool")
        .args(args.split(' '))
        .current_dir(directory.path());
    promtool.run().await.success();
}

#[tokio::test]
async fn every_alert_fires_when_it_should_and_has_a_runbook_entry() {
    let rules = rendered("PrometheusRule").await["spec"].take();
    promtool("test rules cases.yaml", &rules).await;

    let monitor = rendered("ServiceMonitor").await;
    let job = &monitor["spec"]["endpoints"][0]["relabelings"][0]["replacement"];
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        assert!(
            rule["expr"]
                .as_str()
                .unwrap()
                .contains(&format!("job={job}")),
            "{name}"
        );
        assert!(
            include_str!("alerts.test.yaml").contains(name),
            "{name} has no test"
        );
        assert!(
            read("docs/runbook.md").contains(&format!("\n## {name}\n")),
            "{name} has no entry"
        );
        let link = format!("https://wiki.example.com/timebox#{}", name.to_lowercase());
        assert_eq!(rule["annotations"]["runbook_url"], link);
    }
}

#[tokio::test]
async fn every_dashboard_query_is_valid_promql() {
    let map = rendered("ConfigMap").await;
    let dashboard: Value =
        serde_json::from_str(map["data"]["timebox.json"].as_str().unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let rules: Vec<_> = panels
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .map(|target| {
            target["expr"]
                .as_str()
                .unwrap()
                .replace("$__rate_interval", "5m")
        })
        .enumerate()
        .map(|(index, query)| json!({"record": format!("query{index}"), "expr": query}))
        .collect();
    assert!(rules.len() >= panels.len());
    promtool(
        "check rules alerts.yaml",
        &json!({"groups": [{"name": "dashboard", "rules": rules}]}),
    )
    .await;
}

#[tokio::test]
async fn the_operator_exports_every_series_that_the_alerts_the_dashboard_and_the_docs_name() {
    let (namespace, couch, mut bucket) =
        tokio::join!(Namespace::create(), CouchServer::lease(), Bucket::create());
    couch
        .seed("orders_2025_03", Dataset::new(Shape::Orders, 20))
        .await;
    // The first part reads back damaged, and later ones never do, so a job stays running.
    let store = Proxy::start(&bucket.endpoint).await;
    let damaged = Arc::new(AtomicBool::new(false));
    let was_damaged = damaged.clone();
    store.hook(move |call| {
        let is_part = call.is("GET", ".zst");
        let stalls = is_part && was_damaged.load(SeqCst);
        async move {
            match (is_part, stalls) {
                (false, _) => call.forward().await,
                (true, false) => {
                    call.forward()
                        .await
                        .map_body(|bytes| vec![0; bytes.len()])
                        .await
                }
                (true, true) => Reply::stall().await,
            }
        }
    });
    bucket.endpoint = store.url.clone();

    let port = ClosedPort::reserve();
    let run = timebox(["run", "--resync=300ms", "--namespace", &namespace.name]);
    let _operator = run
        .arg(format!("--listen={}", port.address))
        .kube(&namespace)
        .spawn();
    apply_quickstart(&namespace, &couch, &bucket).await;
    let tight = json!({"spec": {"budget": {"maxDatabases": 6}}});
    namespace
        .patch("CouchAccount", "main", &tight)
        .await
        .unwrap();
    let exports = async |series: &str| {
        let pattern = regex::Regex::new(&format!("(?m)^{series}")).unwrap();
        let scrape = async || fetch(&format!("{}/metrics", port.url())).await.unwrap();
        until(series, scrape, |text| pattern.is_match(text)).await;
    };

    exports(r#"timebox_failures_total\{.*name="orders".*reason="VerificationFailed""#).await;
    damaged.store(true, SeqCst);
    let has_next = |collection: &Value| collection["status"]["next"].is_string();
    let collection = namespace.wait_for(COLLECTION, "orders", has_next).await;
    couch
        .delete_database(collection["status"]["current"].as_str().unwrap())
        .await;
    exports(r#"timebox_events_total\{.*name="orders".*reason="Vanished""#).await;
    for condition in ["Ready", "UpcomingReady", "RetentionHealthy"] {
        exports(&format!(
            r#"timebox_condition\{{namespace=.*,name="orders",kind=.*,type="{condition}""#
        ))
        .await;
    }
    let files = [
        "charts/timebox/files/alerts.yaml",
        "charts/timebox/files/dashboard.json",
        "docs/monitoring.md",
    ];
    let text = files.map(read).concat();
    let names = regex::Regex::new(r"timebox_\w+").unwrap();
    for name in itertools::Itertools::unique(names.find_iter(&text).map(|found| found.as_str())) {
        exports(&format!("{name}[{{ ]")).await;
    }
}
