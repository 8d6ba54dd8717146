//! Everything that a user may copy from `examples/` or the docs is run here.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};

use super::*;

/// Each YAML file of `examples/` and each `yaml` block of the docs, with where it is from.
fn published_yaml() -> Vec<(String, String)> {
    let block = regex::Regex::new(r"(?ms)^ *```ya?ml\n(.*?)^ *```").unwrap();
    let entries = ["examples", "docs", "README.md"]
        .into_iter()
        .flat_map(|root| walkdir::WalkDir::new(repository(root)));
    let mut found = Vec::new();
    for entry in entries.flatten() {
        let path = entry.path().display().to_string();
        if path.ends_with(".yaml") {
            found.push((path.clone(), read(&path)));
        } else if path.ends_with(".md") {
            found.extend(
                block
                    .captures_iter(&read(&path))
                    .map(|block| (path.clone(), block[1].to_owned())),
            );
        }
    }
    found
}

#[tokio::test]
async fn every_manifest_in_the_examples_and_the_docs_applies() {
    let namespace = Namespace::create().await;
    let mut applied = 0;
    for (path, yaml) in published_yaml()
        .iter()
        .filter(|(_, yaml)| yaml.contains("apiVersion:"))
    {
        for object in objects(yaml) {
            let kind = object["kind"].as_str().unwrap_or_default();
            let version = object["apiVersion"].as_str().unwrap_or_default();
            if version.contains("timebox")
                || ["v1", "apps/v1"].contains(&version) && kind != "Namespace"
            {
                let refusal = namespace.dry_run(&object).await.err();
                assert_eq!(refusal, None, "{path}");
                applied += 1;
            }
        }
    }
    assert!(applied >= 15, "only {applied} manifests were found");
    let application = namespace
        .kubectl(["apply", "--dry-run=server", "-k"])
        .arg(repository("examples/application"));
    application.run().await.success();
}

#[tokio::test]
async fn the_gitops_examples_give_the_chart_valid_values() {
    for (file, pointer) in [
        (
            "examples/argocd/applications.yaml",
            "/spec/source/helm/valuesObject",
        ),
        ("examples/flux/operator.yaml", "/spec/values"),
    ] {
        let values = objects(&read(file))
            .iter()
            .find_map(|object| object.pointer(pointer).cloned());
        let rendered =
            helm("template charts/timebox --values -").stdin(values.unwrap().to_string());
        assert!(
            rendered
                .run()
                .await
                .success()
                .stdout
                .contains("registry.example.com/timebox")
        );
    }
}

fn start_operator(namespace: &Namespace) -> Running {
    let run = timebox(["run", "--resync=1s", "--namespace", &namespace.name]);
    run.kube(namespace).spawn()
}

fn lua_literal(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(", "));
    match value {
        Value::Null => "nil".to_owned(),
        Value::Array(items) => table(items.iter().map(lua_literal).collect()),
        Value::Object(fields) => table(
            fields
                .iter()
                .map(|(key, value)| format!("[{key:?}] = {}", lua_literal(value)))
                .collect(),
        ),
        Value::String(text) => format!("{text:?}"),
        scalar => scalar.to_string(),
    }
}

/// The status and message that Argo CD would show. Its scripts see `obj` and little else.
async fn argo_health(object: &Value) -> String {
    let key = format!(
        "resource.customizations.health.timebox.dev_{}",
        object["kind"].as_str().unwrap()
    );
    let patch = objects(&read("examples/argocd/health.yaml")).remove(0);
    let program = format!(
        "local health = assert(load([==[{}]==], 'health', 't', {{ipairs = ipairs, obj = {}}}))()
         io.write(health.status, ': ', health.message)",
        patch["data"][key].as_str().unwrap(),
        lua_literal(object)
    );
    Program::new("lua")
        .arg("-")
        .stdin(program)
        .run()
        .await
        .success()
        .stdout
}

#[tokio::test]
async fn argo_cd_reads_the_health_of_real_statuses() {
    let (namespace, couch, bucket) =
        tokio::join!(Namespace::create(), CouchServer::lease(), Bucket::create());
    let becomes = async |kind, name, start: &str| {
        let health = async || argo_health(&namespace.get(kind, name).await.unwrap()).await;
        until(&format!("{kind} to be {start}"), health, |health| {
            health.starts_with(start)
        })
        .await
    };
    let old = "orders_2025_03";
    couch.seed(old, Dataset::new(Shape::Orders, 5)).await;
    namespace
        .apply(&read("examples/restore.yaml"))
        .await
        .unwrap();
    becomes(
        "TimeBoxRestore",
        "audit",
        "Progressing: Waiting for the Timebox operator",
    )
    .await;

    let _operator = start_operator(&namespace);
    apply_quickstart(&namespace, &couch, &bucket).await;
    becomes("CouchAccount", "main", "Healthy").await;
    becomes(COLLECTION, "orders", "Healthy").await;
    becomes("TimeBoxRestore", "audit", "Healthy").await;

    // One left in Git after its time must not turn the application red.
    namespace
        .patch("TimeBoxRestore", "audit", &json!({"spec": {"ttl": "1s"}}))
        .await
        .unwrap();
    namespace
        .wait_for("TimeBoxRestore", "audit", |restore| {
            restore["status"]["phase"] == "Ended"
        })
        .await;
    becomes("TimeBoxRestore", "audit", "Healthy").await;

    namespace.secret("couchdb", &[("user", "admin")]).await;
    for (kind, name) in [("CouchAccount", "main"), (COLLECTION, "orders")] {
        let health = becomes(kind, name, "Degraded").await;
        assert!(health.contains("couchdb"), "{health}");
    }
    namespace
        .patch(COLLECTION, "orders", &json!({"spec": {"suspend": true}}))
        .await
        .unwrap();
    becomes(COLLECTION, "orders", "Suspended").await;
}

#[tokio::test]
async fn the_example_application_rotates_on_time_though_its_config_map_lags() {
    let (namespace, couch, bucket) =
        tokio::join!(Namespace::create(), CouchServer::lease(), Bucket::create());
    let _operator = start_operator(&namespace);
    apply_quickstart(&namespace, &couch, &bucket).await;
    let has_next = |map: &Value| {
        map["data"]["next"]
            .as_str()
            .is_some_and(|next| !next.is_empty())
    };
    let published = namespace
        .wait_for("ConfigMap", "orders-timebox", has_next)
        .await;
    let key = |name: &str| published["data"][name].as_str().unwrap();

    // The volume as a kubelet lays it out, beside a `date` that tells the time we choose.
    let volume = tempfile::tempdir().unwrap();
    let path = |name: &str| volume.path().join(name);
    fs::create_dir(path("..version")).unwrap();
    symlink("..version", path("..data")).unwrap();
    for name in published["data"].as_object().unwrap().keys() {
        fs::write(path("..version").join(name), key(name)).unwrap();
    }
    fs::write(
        path("date"),
        "#!/bin/sh\nexec /bin/date -d \"$NOW\" \"$@\"\n",
    )
    .unwrap();
    fs::set_permissions(path("date"), fs::Permissions::from_mode(0o755)).unwrap();

    let rotation = chrono::DateTime::parse_from_rfc3339(key("rotatesAt")).unwrap();
    for (seconds, expected) in [(-1, [1, 0]), (0, [1, 1])] {
        let application = Program::new("sh")
            .arg(repository("examples/application/write-order.sh"))
            .env(
                "PATH",
                format!("{}:{}", volume.path().display(), harness::variable("PATH")),
            )
            .env("NOW", format!("@{}", rotation.timestamp() + seconds))
            .env("BOXES", volume.path())
            .envs([
                ("COUCH_SERVER", &couch.url),
                ("COUCH_USER", &couch.user),
                ("COUCH_PASSWORD", &couch.password),
            ]);
        application.run().await.success();
        for (name, count) in ["current", "next"].into_iter().zip(expected) {
            assert_eq!(couch.get(key(name)).await["doc_count"], count, "{name}");
        }
    }
}

#[tokio::test]
async fn the_binary_works_as_a_kubectl_plugin() {
    let (namespace, couch, bucket) =
        tokio::join!(Namespace::create(), CouchServer::lease(), Bucket::create());
    let _operator = start_operator(&namespace);
    apply_quickstart(&namespace, &couch, &bucket).await;
    let plugins = tempfile::tempdir().unwrap();
    symlink(
        env!("CARGO_BIN_EXE_timebox"),
        plugins.path().join("kubectl-timebox"),
    )
    .unwrap();
    let path = format!("{}:{}", plugins.path().display(), harness::variable("PATH"));

    let status = namespace
        .kubectl(["timebox", "status"])
        .env("PATH", path)
        .run()
        .await
        .success();
    assert!(
        status.stdout.contains(&couch.databases().await[0]),
        "{status:?}"
    );
}
