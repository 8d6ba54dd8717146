//! The chart on a real API server. No kubelet runs, so a local process stands in for the pod.

use std::fs;

use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn the_generated_manifests_are_current() {
    let stale = "is stale; run `make generate`";
    let plain = render("--set crds.install=false").await;
    assert!(
        read("charts/plain/operator.yaml") == plain,
        "charts/plain {stale}"
    );
    let contents = |folder| {
        let files = fs::read_dir(repository(folder))
            .unwrap()
            .map(|file| file.unwrap());
        let files = files.map(|file| (file.file_name(), fs::read(file.path()).unwrap()));
        files.collect::<std::collections::BTreeMap<_, _>>()
    };
    assert!(
        contents("crds") == contents("charts/timebox/files/crds"),
        "the chart's CRDs {stale}"
    );
    let chart = &objects(&read("charts/timebox/Chart.yaml"))[0];
    assert_eq!(chart["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(chart["appVersion"], env!("CARGO_PKG_VERSION"));
}

#[tokio::test]
async fn mistyped_values_are_refused_by_name() {
    for (setting, name) in [
        ("replicaCount=2", "replicaCount"),
        ("namespaces=shop", "namespaces"),
        ("instance=", "instance"),
        ("resync=45", "resync"),
        ("scratch.persistentVolumeClaim.claimName=big", "scratch"),
    ] {
        let output = helm(&format!("template charts/timebox --set {setting}"))
            .run()
            .await
            .failure();
        assert!(output.stderr.contains(name), "{setting}: {output:?}");
    }
}

/// Fails unless the namespace, which must enforce the restricted standard, admits the pod.
async fn assert_pod_is_restricted(home: &Namespace, deployment: &Value) {
    let create = |spec: &Value| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "timebox"}, "spec": spec});
        let namespace = deployment["metadata"]["namespace"].as_str().unwrap();
        home.kubectl(["create", "--dry-run=server", "-n", namespace, "-f", "-"])
            .stdin(pod.to_string())
            .run()
    };
    let mut spec = deployment["spec"]["template"]["spec"].clone();
    create(&spec).await.success();
    spec["securityContext"] = json!({});
    assert!(create(&spec).await.failure().stderr.contains("restricted"));
}

#[tokio::test]
async fn kubectl_and_kustomize_install_the_same_objects_without_helm() {
    let server = ApiServer::lease().await;
    let admin = server.namespace().await;
    let kubectl = async |args: &str| {
        let program = admin.kubectl(args.split(' ')).current_dir(repository(""));
        program.run().await.success()
    };
    let plain = kubectl("apply --server-side -f crds -f charts/plain -o name").await;
    let kustomized = kubectl("apply --server-side -k . -o name").await;
    let sorted = |output: &Output| {
        itertools::sorted(output.stdout.lines())
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert_eq!(sorted(&plain), sorted(&kustomized));
    let deployment = kubectl("get deployment timebox -n timebox-system -o json")
        .await
        .json();
    assert_pod_is_restricted(&admin, &deployment).await;
}

/// Runs the Deployment's process: its arguments, its environment and its ServiceAccount's token.
async fn start_pod(home: &Namespace, deployment: &Value) -> Running {
    let spec = &deployment["spec"]["template"]["spec"];
    let account = spec["serviceAccountName"].as_str().unwrap();
    let token = home
        .kubectl(["create", "token", account])
        .run()
        .await
        .success()
        .stdout;
    let mut config = objects(&fs::read_to_string(&home.kubeconfig).unwrap()).remove(0);
    config["users"][0]["user"] = json!({"token": token.trim()});
    let kubeconfig = home.kubeconfig.with_extension("pod");
    fs::write(&kubeconfig, config.to_string()).unwrap();

    let container = &spec["containers"][0];
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let port = ClosedPort::reserve();
    let listen = format!("0.0.0.0:{}", container["ports"][0]["containerPort"]);
    let args = container["args"].as_array().unwrap().iter();
    let env = container["env"].as_array().unwrap().iter();
    let process = timebox(args.map(|arg| text(arg).replace(&listen, &port.address.to_string())))
        .envs(env.map(|variable| (text(&variable["name"]), text(&variable["value"]))))
        .env("KUBECONFIG", kubeconfig)
        .spawn();
    for probe in ["livenessProbe", "readinessProbe"] {
        let url = port.url() + &text(&container[probe]["httpGet"]["path"]);
        eventually(probe, async || fetch(&url).await).await;
    }
    process
}

/// Installs a chart whose CRD differs, then upgrades to this one. Returns the Deployment.
async fn install_and_upgrade(home: &Namespace, flags: &str) -> Value {
    let label = "pod-security.kubernetes.io/enforce=restricted";
    home.kubectl(["label", "namespace", &home.name, label])
        .run()
        .await
        .success();

    let older = tempfile::tempdir().unwrap();
    Program::new("cp")
        .arg("-R")
        .arg(repository("charts/timebox/."))
        .arg(older.path())
        .run()
        .await
        .success();
    let crd = older
        .path()
        .join("files/crds/timeboxedcollections.timebox.dev.yaml");
    fs::write(
        &crd,
        fs::read_to_string(&crd)
            .unwrap()
            .replace("- tbc", "- older"),
    )
    .unwrap();
    let crds_are_current = async || {
        let diff = home.kubectl(["diff", "--server-side", "--force-conflicts", "-f"]);
        diff.arg(repository("crds")).run().await.code == Some(0)
    };
    helm(&format!("install timebox {flags}"))
        .arg(older.path())
        .kube(home)
        .run()
        .await
        .success();
    assert!(!crds_are_current().await);
    helm(&format!("upgrade timebox charts/timebox {flags}"))
        .kube(home)
        .run()
        .await
        .success();
    assert!(crds_are_current().await);

    let deployment = home.get("Deployment", "timebox").await.unwrap();
    assert_pod_is_restricted(home, &deployment).await;
    deployment
}

/// The API server's own count of requests that write anything but a Lease.
async fn writes(admin: &Namespace) -> Vec<String> {
    let metrics = admin
        .kubectl(["get", "--raw", "/metrics"])
        .run()
        .await
        .success()
        .stdout;
    let counter = r#"^apiserver_request_total.*resource="(timebox\w+|couchaccounts|configmaps|events|secrets)".*verb="(APPLY|PATCH|POST|PUT|DELETE)""#;
    let counter = regex::Regex::new(counter).unwrap();
    let lines: Vec<_> = metrics
        .lines()
        .filter(|line| counter.is_match(line))
        .map(str::to_owned)
        .collect();
    assert!(!lines.is_empty());
    lines
}

/// Creates, retires and restores boxes in `shop`, then uninstalls.
async fn run_the_whole_lifecycle(home: &Namespace, shop: &Namespace, deployment: &Value) {
    let (couch, bucket) = tokio::join!(CouchServer::lease(), Bucket::create());
    let old = "orders_2025_03";
    couch.seed(old, Dataset::new(Shape::Churn, 50)).await;
    let original = couch.dump(old).await;
    let proxy = Proxy::start(&couch.url).await;
    let mut watched = couch.clone();
    watched.url = proxy.url.clone();

    let pod = start_pod(home, deployment).await;
    apply_quickstart(shop, &watched, &bucket).await;
    let reported = async |reasons: &[&str]| {
        let all = |events: &Vec<Value>| {
            reasons
                .iter()
                .all(|reason| events.iter().any(|event| event["reason"] == *reason))
        };
        until(
            &format!("the events {reasons:?}"),
            async || shop.events().await,
            all,
        )
        .await;
    };
    reported(&["Created", "Sealed", "Archived", "Deleted"]).await;
    assert!(!couch.has_database(old).await);

    shop.apply(&read("examples/restore.yaml")).await.unwrap();
    shop.wait_for_condition("TimeBoxRestore", "audit", READY)
        .await;
    reported(&["Restored"]).await;
    couch
        .dump(old)
        .await
        .without_timebox_records()
        .assert_same(&original);

    eventually(
        "a few reconciles that write nothing to Kubernetes",
        async || {
            let before = writes(home).await;
            proxy.take_log();
            until(
                "reconciles",
                async || proxy.count("GET", "/_all_dbs"),
                |count| *count >= 4,
            )
            .await;
            let after = writes(home).await;
            if before == after {
                Ok(())
            } else {
                Err((before, after))
            }
        },
    )
    .await;

    let log = pod.terminate().await.success().stderr;
    assert!(
        !log.to_lowercase().contains("forbidden"),
        "the chart's RBAC falls short:\n{log}"
    );
    for line in log.lines() {
        assert!(
            serde_json::from_str::<Value>(line).is_ok(),
            "not JSON: {line}"
        );
    }

    let databases = couch.databases().await;
    assert_eq!(databases.len(), 3, "{databases:?}");
    helm("uninstall timebox").kube(home).run().await.success();
    assert!(home.get("Deployment", "timebox").await.is_none());
    assert!(shop.get(COLLECTION, "orders").await.is_some());
    assert!(shop.get("ConfigMap", "orders-timebox").await.is_some());
}

#[tokio::test]
async fn the_chart_serves_every_namespace_with_only_its_own_account() {
    let server = ApiServer::lease().await;
    let (home, shop) = (server.namespace().await, server.namespace().await);
    let flags = "--set resync=1s,replicas=2,identity.ibmTrustedProfile=true,monitoring.dashboard.enabled=true";
    let deployment = install_and_upgrade(&home, flags).await;
    home.kubectl(["get", "poddisruptionbudget", "timebox"])
        .run()
        .await
        .success();
    run_the_whole_lifecycle(&home, &shop, &deployment).await;
}

#[tokio::test]
async fn the_chart_serves_chosen_namespaces_with_roles_only() {
    let server = ApiServer::lease().await;
    let (home, shop, idle) = (
        server.namespace().await,
        server.namespace().await,
        server.namespace().await,
    );
    let flags = format!(
        "--set resync=1s,namespaces={{{shop},{}}},identity.namespaces={{{shop}}}",
        idle.name,
        shop = shop.name
    );
    let deployment = install_and_upgrade(&home, &flags).await;
    let wide = home
        .kubectl(["get", "clusterroles,clusterrolebindings", "-o", "name"])
        .run()
        .await
        .success();
    assert!(!wide.stdout.contains("timebox"), "{wide:?}");
    run_the_whole_lifecycle(&home, &shop, &deployment).await;
}
