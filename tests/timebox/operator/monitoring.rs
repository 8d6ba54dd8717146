use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

#[tokio::test]
async fn a_steady_collection_causes_no_writes_to_kubernetes_or_couchdb() {
    let mut rig = Rig::at("2025-06-15").await;
    rig.settings.resync = std::time::Duration::from_millis(100);
    rig.seed("orders_2025_05").await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    rig.reason("orders", "RetentionHealthy", "Healthy").await;
    rig.event("Created", "orders_2025_07").await;
    rig.namespace
        .wait_for("CouchAccount", "main", |account| {
            account["status"]["databases"] == 3 + SYSTEM_DATABASES
        })
        .await;
    let stored = async || {
        let mut objects = Vec::new();
        for kind in ["CouchAccount", COLLECTION, "ConfigMap", "Event"] {
            objects.extend(rig.namespace.list(kind).await);
        }
        objects
    };
    let before = stored().await;
    rig.proxy.take_log();

    // Traffic moves the figures, and must not move the status.
    let looks = async || {
        assert!(rig.accepts_writes("orders_2025_06").await);
        (
            rig.proxy.count("GET", "orders_2025_06/_design_docs"),
            rig.proxy.count("POST", "/_dbs_info"),
        )
    };
    until("many looks", looks, |&(glances, passes)| {
        glances >= 40 && passes >= 3
    })
    .await;
    assert_eq!(stored().await, before);
    assert_eq!(rig.proxy.count("PUT", ""), 0);
}

#[tokio::test]
async fn a_hundred_passes_leave_a_minimal_spec_as_it_is_in_git() {
    let mut rig = Rig::at("2025-06-15").await;
    let spec = json!({"accountRef": {"name": "main"}, "period": "Month"});
    rig.collection("orders", spec.clone()).await;
    rig.start();
    let status = rig.ready("orders").await["status"].take();
    rig.passes("orders", 100).await;
    let object = rig.namespace.get(COLLECTION, "orders").await.unwrap();
    assert_eq!((&object["spec"], &object["status"]), (&spec, &status));
    assert_eq!(object["metadata"]["generation"], 1);
}

#[tokio::test]
async fn the_binary_serves_probes_and_metrics_and_logs_json() {
    let rig = Rig::at(&chrono::Utc::now().to_rfc3339()).await;
    rig.seed("orders_2020_01").await;
    rig.seed("orders_2020_02").await;
    let documents = rig.couch.get("orders_2020_02").await["doc_count"].take();
    rig.account(json!({"budget": {"maxDatabases": 10}, "throttle": {"readsPerSecond": 1000}}))
        .await;
    rig.retiring("orders", json!({"keep": 1, "holds": ["orders_2020_02"]}))
        .await;
    rig.collection(
        "broken",
        json!({"database": {"security": {"members": {"names": ["app"]}, "timebox_sealed": true}}}),
    )
    .await;
    // The archive waits here, so that its progress can be seen.
    let (release, held) = tokio::sync::watch::channel(false);
    rig.store.hook(move |call| {
        let mut held = held.clone();
        async move {
            if call.method == "PUT" && call.path.contains("/data/") {
                let _ = held.wait_for(|&released| released).await;
            }
            call.forward().await
        }
    });
    let namespace = &rig.namespace.name;
    let run = timebox([
        "run",
        "--namespace",
        namespace,
        "--listen",
        "127.0.0.1:0",
        "--log-format",
        "json",
    ]);
    let operator = run.kube(&rig.namespace).spawn();
    operator.wait_for_log("serving").await;
    let first: Value = serde_json::from_str(operator.stderr().lines().next().unwrap()).unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async |path: &str| {
        client
            .get(format!(
                "http://{}{path}",
                first["address"].as_str().unwrap()
            ))
            .send()
            .await
            .unwrap()
    };
    let shows = async |lines: &[String]| {
        let scrape = async || get("/metrics").await.text().await.unwrap();
        until("the metrics", scrape, |text| {
            lines.iter().all(|line| text.contains(line))
        })
        .await;
    };
    let orders = format!(r#"{{namespace="{namespace}",collection="orders""#);
    let account = format!(r#"{{namespace="{namespace}",account="main"}}"#);
    shows(&[format!(
        r#"timebox_job_revisions_expected{orders},database="orders_2020_01",stage="archiving"}}"#
    )])
    .await;
    release.send_replace(true);
    shows(&[
        "timebox_leader 1".to_owned(),
        format!(r#"timebox_boxes{orders},phase="Held"}} 1"#),
        format!(r#"timebox_documents{orders},phase="Held"}} {documents}"#),
        format!(r#"timebox_bytes{orders},phase="Held"}} "#),
        format!("timebox_rotation_seconds{orders}}} "),
        format!("timebox_account_headroom{account} 5"),
        format!("timebox_account_throttled_seconds_total{account} "),
        r#"name="orders",reason="Deleted"} 1"#.to_owned(),
        format!(r#"timebox_failures_total{{kind="TimeBoxedCollection",namespace="{namespace}",name="broken",reason="InvalidSpec"}}"#),
    ])
    .await;
    assert_eq!(
        (
            get("/healthz").await.status().as_u16(),
            get("/readyz").await.status().as_u16()
        ),
        (200, 200)
    );

    rig.namespace.delete(COLLECTION, "orders").await;
    until(
        "its gauges to go",
        async || get("/metrics").await.text().await.unwrap(),
        |text| !text.contains("timebox_boxes"),
    )
    .await;
    let logs = operator.terminate().await.success().stderr;
    let logs: Vec<Value> = logs
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        logs.iter()
            .any(|line| line["reason"] == "Deleted" && line["database"] == "orders_2020_01")
    );
}
