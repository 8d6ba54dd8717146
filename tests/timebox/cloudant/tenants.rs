//! Each access rule, against the manifests that would get round it.

use serde_json::{Value, json};

use super::{Gate, OLD, TODAY, iam, on_cloudant, profile::Profile, ready_reason};
use crate::rig::*;
use crate::support::*;

const INVOICES: &str = "invoices_2025_01";

/// A second namespace, beside the rig's own, which holds the account and its Secrets.
struct Tenant {
    namespace: Namespace,
    account: Value,
}

impl Tenant {
    async fn beside(rig: &mut Rig) -> Self {
        let namespace = Namespace::create().await;
        rig.settings.namespaces.push(namespace.name.clone());
        Self {
            namespace,
            account: json!({"name": "main", "namespace": rig.namespace.name}),
        }
    }

    async fn grant(&self, rig: &Rig, prefixes: &[&str]) {
        rig.account(json!({"tenants": [{"namespace": self.namespace.name, "prefixes": prefixes}]}))
            .await;
    }

    async fn apply(&self, kind: &str, name: &str, spec: Value) -> Result<Value, String> {
        let object = json!({"apiVersion": "timebox.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.namespace.apply_object(&object).await
    }

    async fn collection(&self, name: &str, mut spec: Value) -> Result<Value, String> {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("accountRef").or_insert(self.account.clone());
        fields.insert("adoptExisting".into(), true.into());
        self.apply(COLLECTION, name, spec).await
    }

    async fn ready_reason(&self, kind: &str, name: &str, reason: &str) -> Value {
        json!(
            ready_reason(&self.namespace, kind, name, reason)
                .await
                .to_string()
        )
    }
}

fn assert_untouched(rig: &Rig, text: &str) {
    let mut paths = rig.proxy.log().into_iter().map(|call| call.path);
    assert_eq!(paths.find(|path| path.contains(text)), None);
}

#[tokio::test]
async fn another_namespaces_account_serves_only_while_it_grants_the_prefix() {
    let mut rig = Rig::at(TODAY).await;
    let tenant = Tenant::beside(&mut rig).await;
    let original = rig.seed(INVOICES).await;
    let retention = json!({"keep": 1, "gracePeriod": "0s"});
    tenant.namespace.bucket_secret("s3", &rig.bucket).await;
    tenant
        .collection(
            "invoices",
            json!({"retention": retention, "archive": rig.archive()}),
        )
        .await
        .unwrap();
    rig.account(json!({"tenants": [{"namespace": "another", "prefixes": ["invoices"]}]}))
        .await;
    rig.start();
    assert_mentions(
        &tenant
            .ready_reason(COLLECTION, "invoices", "NotGranted")
            .await,
        "spec.tenants",
    );
    assert_untouched(&rig, "invoices");

    let gate = Gate::default();
    let held = gate.clone();
    rig.store.hook(move |call| {
        let gate = held.clone();
        async move {
            if call.path.contains("/data/") {
                gate.pass().await;
            }
            call.forward().await
        }
    });
    tenant.grant(&rig, &["invoices"]).await;
    gate.reached().await;
    rig.account(json!({})).await;
    tenant
        .ready_reason(COLLECTION, "invoices", "NotGranted")
        .await;
    gate.open();
    rig.jump_to("2025-07-15");
    tenant
        .apply(
            "TimeBoxRestore",
            "back",
            json!({"collectionRef": {"name": "invoices"}, "database": "invoices_2024_01"}),
        )
        .await
        .unwrap();
    tenant
        .ready_reason("TimeBoxRestore", "back", "NotGranted")
        .await;
    rig.collection("orders", json!({})).await;
    rig.passes("orders", 3).await;
    rig.databases(&[
        INVOICES,
        "invoices_2025_06",
        "invoices_2025_07",
        "orders_2025_07",
        "orders_2025_08",
    ])
    .await;
    rig.dump(INVOICES).await.assert_same(&original);
}

#[tokio::test]
async fn a_secret_or_config_map_is_only_found_in_the_namespace_that_names_it() {
    let mut rig = Rig::at(TODAY).await;
    let tenant = Tenant::beside(&mut rig).await;
    tenant.grant(&rig, &["invoices", "refunds"]).await;
    rig.namespace
        .apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: views}, data: {app.json: '{}'}}")
        .await
        .unwrap();
    rig.start();

    let home = &rig.namespace.name;
    let account =
        |secret: Value| json!({"url": rig.proxy.url, "auth": {"basic": {"secretRef": secret}}});
    for secret in [
        json!({"name": "couchdb", "namespace": home}),
        json!({"name": format!("{home}/couchdb")}),
        json!({"name": format!("../../{home}/secrets/couchdb")}),
    ] {
        let refusal = tenant
            .apply("CouchAccount", "own", account(secret))
            .await
            .unwrap_err();
        assert!(refusal.contains("secretRef"), "{refusal}");
    }
    tenant
        .apply("CouchAccount", "own", account(json!({"name": "couchdb"})))
        .await
        .unwrap();
    tenant
        .ready_reason("CouchAccount", "own", "SecretNotFound")
        .await;

    tenant
        .collection(
            "invoices",
            json!({"retention": {"keep": 1}, "archive": rig.archive()}),
        )
        .await
        .unwrap();
    let is_refused =
        |object: &Value| condition(object, "RetentionHealthy")["reason"] == "SecretNotFound";
    tenant
        .namespace
        .wait_for(COLLECTION, "invoices", is_refused)
        .await;
    assert_eq!(rig.store.log().len(), 0);
    tenant
        .collection(
            "refunds",
            json!({"designDocs": {"configMapRef": {"name": "views"}}}),
        )
        .await
        .unwrap();
    tenant
        .ready_reason(COLLECTION, "refunds", "DesignSourceMissing")
        .await;
}

#[tokio::test]
async fn no_prefix_name_format_or_template_reaches_other_databases() {
    let mut rig = Rig::at(TODAY).await;
    let tenant = Tenant::beside(&mut rig).await;
    tenant.grant(&rig, &["invoices"]).await;
    let theirs = ["invoices2_2025_01", "invoices_eu_2025_01", OLD];
    for name in theirs {
        rig.couch.create_database(name).await;
    }
    rig.start();
    let format = |format| json!({"prefix": "invoices", "nameFormat": format});
    let template = |name| json!({"prefix": "invoices", "designDocs": {"templateDatabase": name}});
    for spec in [
        format("orders_{YYYY}_{MM}"),
        format("{prefix}2_{YYYY}_{MM}"),
        format("{prefix}_/../orders_{YYYY}_{MM}"),
        template("_users"),
        template("invoices_x/../orders_2025_01"),
    ] {
        assert!(
            tenant.collection("refused", spec.clone()).await.is_err(),
            "{spec}"
        );
    }
    let accepted = [
        json!({"prefix": "orders"}),
        json!({"prefix": "invoices_eu"}),
        format("{prefix}_eu_{YYYY}_{MM}"),
        template(theirs[0]),
        template(theirs[1]),
        template(theirs[2]),
    ];
    for (number, mut spec) in accepted.into_iter().enumerate() {
        spec["retention"] =
            json!({"keep": 1, "gracePeriod": "0s", "action": "DeleteWithoutArchive"});
        let name = format!("try-{number}");
        tenant.collection(&name, spec).await.unwrap();
        tenant.ready_reason(COLLECTION, &name, "NotGranted").await;
    }
    assert_untouched(&rig, "_2025");
    assert_eq!(rig.couch.databases().await, theirs);
}

#[tokio::test]
async fn a_restore_reaches_neither_another_prefix_nor_another_namespaces_collection() {
    let mut rig = Rig::at(TODAY).await;
    let tenant = Tenant::beside(&mut rig).await;
    tenant.grant(&rig, &["invoices"]).await;
    rig.seed(OLD).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    tenant.collection("invoices", json!({})).await.unwrap();
    // Even with the keys to the bucket.
    tenant.namespace.bucket_secret("s3", &rig.bucket).await;
    rig.start();
    rig.phase("orders", OLD, "Archived").await;

    let restore = async |name, collection: Value, database| {
        let spec =
            json!({"collectionRef": collection, "database": database, "from": rig.archive()});
        tenant.apply("TimeBoxRestore", name, spec).await
    };
    assert!(
        restore(
            "theirs",
            json!({"name": "orders", "namespace": rig.namespace.name}),
            OLD
        )
        .await
        .is_err()
    );
    for (name, collection, database, reason) in [
        ("by-collection", "orders", OLD, "CollectionNotFound"),
        ("by-database", "invoices", OLD, "InvalidSpec"),
        (
            "by-longer-prefix",
            "invoices",
            "invoices_eu_2025_01",
            "InvalidSpec",
        ),
    ] {
        restore(name, json!({"name": collection}), database)
            .await
            .unwrap();
        tenant.ready_reason("TimeBoxRestore", name, reason).await;
    }
    assert!(!rig.couch.has_database(OLD).await);
}

#[tokio::test]
async fn the_operators_own_identity_serves_only_the_listed_namespaces() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    let tenant = Tenant::beside(&mut rig).await;
    let token_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token_file, iam::POD_TOKEN).unwrap();
    // The binary, so that the AWS credentials around it are the test's own.
    let namespaces = rig.settings.namespaces.join(",");
    let run = timebox([
        "run",
        "--namespace",
        &namespaces,
        "--identity-namespaces",
        &rig.namespace.name,
    ]);
    let auth = cloudant.iam.trusted_profile_auth();
    rig.namespace.delete("CouchAccount", "main").await;
    let _operator = run
        .arg("--token-file")
        .arg(token_file.path())
        .bucket(&rig.bucket)
        .kube(&rig.namespace)
        .spawn();
    tenant
        .apply(
            "CouchAccount",
            "own",
            json!({"url": rig.proxy.url, "auth": auth}),
        )
        .await
        .unwrap();
    assert_mentions(
        &tenant
            .ready_reason("CouchAccount", "own", "IdentityRefused")
            .await,
        "--identity-namespaces",
    );
    assert_eq!(cloudant.iam.state.lock().requests, 0);

    // A grant lends the account, and nothing else of the operator's.
    rig.account(json!({"auth": auth, "tenants": [{"namespace": tenant.namespace.name, "prefixes": ["invoices"]}]})).await;
    let mut archive = rig.archive();
    archive["s3"].as_object_mut().unwrap().remove("secretRef");
    let spec = json!({"retention": {"keep": 1}, "archive": archive});
    tenant.collection("invoices", spec.clone()).await.unwrap();
    let is_refused =
        |object: &Value| condition(object, "RetentionHealthy")["reason"] == "IdentityRefused";
    tenant
        .namespace
        .wait_for(COLLECTION, "invoices", is_refused)
        .await;
    let restore =
        json!({"collectionRef": {"name": "invoices"}, "database": INVOICES, "from": archive});
    tenant
        .apply("TimeBoxRestore", "back", restore)
        .await
        .unwrap();
    tenant
        .ready_reason("TimeBoxRestore", "back", "IdentityRefused")
        .await;
    assert_eq!(rig.store.log().len(), 0);

    rig.collection("orders", spec).await;
    rig.reason("orders", "RetentionHealthy", "Healthy").await;
    assert!(rig.store.count("PUT", "/probe/") > 0);
}

#[tokio::test]
async fn another_server_with_the_same_uuid_claims_no_names() {
    let mut rig = Rig::at(TODAY).await;
    let tenant = Tenant::beside(&mut rig).await;
    let other = CouchServer::lease().await;
    for server in [&rig.couch, &other] {
        server
            .set_config("couchdb", "uuid", "copied-from-an-example")
            .await;
    }
    tenant.namespace.couch_secret("couchdb", &other).await;
    let account = json!({"url": other.url, "auth": {"basic": {"secretRef": {"name": "couchdb"}}}});
    tenant.apply("CouchAccount", "own", account).await.unwrap();
    tenant
        .collection("orders", json!({"accountRef": {"name": "own"}}))
        .await
        .unwrap();
    rig.start();
    tenant
        .namespace
        .wait_for_condition(COLLECTION, "orders", ("Ready", "True"))
        .await;
    // The older collection would win a conflict.
    rig.collection("orders", json!({})).await;
    rig.databases(&["orders_2025_06", "orders_2025_07"]).await;
}
