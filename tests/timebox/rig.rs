//! The operator in this process, on a clock that the test moves, with proxies before its servers.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};
use timebox::clock::Clock;
use timebox::operator::{self, Settings};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

pub const COLLECTION: &str = "TimeBoxedCollection";
/// `_users` and `_replicator` count against every budget.
pub const SYSTEM_DATABASES: u32 = 2;

pub struct Rig {
    pub couch: CouchServer,
    /// The operator reaches CouchDB through it, and its `Date` header follows `clock`.
    pub proxy: Proxy,
    pub bucket: Bucket,
    /// The operator reaches MinIO through it.
    pub store: Proxy,
    pub namespace: Namespace,
    pub clock: Clock,
    /// Takes effect at the next `start`.
    pub settings: Settings,
    operator: Option<AbortOnDropHandle<Result<(), operator::Error>>>,
}

pub fn time(text: &str) -> DateTime<Utc> {
    let text = if text.contains('T') {
        text.to_owned()
    } else {
        format!("{text}T12:00:00Z")
    };
    text.parse().unwrap()
}

/// A box's entry in a collection's status, or null.
pub fn box_status<'a>(collection: &'a Value, name: &str) -> &'a Value {
    let mut boxes = collection["status"]["boxes"]
        .as_array()
        .into_iter()
        .flatten();
    boxes
        .find(|entry| entry["name"] == name)
        .unwrap_or(&Value::Null)
}

#[track_caller]
pub fn assert_mentions(text: &Value, wanted: &str) {
    assert!(
        text.as_str().is_some_and(|text| text.contains(wanted)),
        "{text} lacks {wanted:?}"
    );
}

impl Rig {
    /// Everything but a running operator: the Secrets `couchdb` and `s3`, and the account `main`.
    /// `now` is a date, which means noon, or an RFC 3339 time.
    pub async fn at(now: &str) -> Self {
        Self::on(CouchServer::lease().await, now).await
    }

    pub async fn on(couch: CouchServer, now: &str) -> Self {
        if let Ok(filter) = tracing_subscriber::EnvFilter::try_from_default_env() {
            let _ = tracing_subscriber::fmt()
                .with_env_filter(filter)
                .with_test_writer()
                .try_init();
        }
        let (bucket, namespace) = tokio::join!(Bucket::create(), Namespace::create());
        let (proxy, store) = tokio::join!(Proxy::start(&couch.url), Proxy::start(&bucket.endpoint));
        let clock = Clock::default();
        clock.set(time(now));
        let server_clock = clock.clone();
        proxy.set_date(move || server_clock.now());
        let settings = Settings {
            instance: "timebox".into(),
            namespaces: vec![namespace.name.clone()],
            lease_namespace: namespace.name.clone(),
            identity_namespaces: Vec::new(),
            token_file: None,
            listen: None,
            resync: Duration::from_millis(500),
            request_timeout: Duration::from_secs(60),
            clock: clock.clone(),
        };
        namespace.couch_secret("couchdb", &couch).await;
        namespace.bucket_secret("s3", &bucket).await;
        let rig = Self {
            couch,
            proxy,
            bucket,
            store,
            namespace,
            clock,
            settings,
            operator: None,
        };
        rig.account(json!({})).await;
        rig
    }

    pub fn start(&mut self) {
        let run = operator::run(
            self.namespace.client.clone(),
            self.settings.clone(),
            std::future::pending(),
        );
        self.operator = Some(AbortOnDropHandle::new(tokio::spawn(run)));
    }

    /// Stops the operator wherever it is, and clears its Lease so that the next need not wait.
    pub async fn crash(&mut self) {
        let operator = self.operator.take().expect("a running operator");
        operator.abort();
        assert!(
            operator.await.is_err_and(|error| error.is_cancelled()),
            "the operator had ended"
        );
        let lease = format!("timebox-{}", self.settings.instance);
        if self.namespace.get("Lease", &lease).await.is_some() {
            self.namespace.delete("Lease", &lease).await;
        }
    }

    /// Whether the operator has stopped by itself.
    pub fn has_ended(&self) -> bool {
        self.operator.as_ref().is_some_and(|run| run.is_finished())
    }

    pub fn jump_to(&self, now: &str) {
        self.clock.set(time(now));
    }

    pub fn advance(&self, by: TimeDelta) {
        self.clock.set(self.clock.now() + by);
    }

    /// Applies the account `main`, with `spec` laid over a working one.
    pub async fn account(&self, spec: Value) {
        let working =
            json!({"url": self.proxy.url, "auth": {"basic": {"secretRef": {"name": "couchdb"}}}});
        self.apply("CouchAccount", "main", working, spec).await;
    }

    /// Applies a monthly collection of the account `main`, with `spec` laid over it.
    pub async fn collection(&self, name: &str, spec: Value) {
        self.apply(
            COLLECTION,
            name,
            json!({"accountRef": {"name": "main"}, "period": "Month"}),
            spec,
        )
        .await;
    }

    /// Applies a collection that adopts what exists and archives to the bucket. The grace period
    /// is zero unless `retention` gives one.
    pub async fn retiring(&self, name: &str, mut retention: Value) {
        retention
            .as_object_mut()
            .unwrap()
            .entry("gracePeriod")
            .or_insert("0s".into());
        self.collection(
            name,
            json!({"adoptExisting": true, "retention": retention, "archive": self.archive()}),
        )
        .await;
    }

    /// A collection's `archive`. Its objects are under `archives/`.
    pub fn archive(&self) -> Value {
        json!({"s3": {
            "bucket": self.bucket.name,
            "prefix": "archives",
            "endpoint": self.store.url,
            "secretRef": {"name": "s3"},
        }})
    }

    pub async fn restore(&self, name: &str, spec: Value) {
        self.apply(
            "TimeBoxRestore",
            name,
            json!({"collectionRef": {"name": "orders"}}),
            spec,
        )
        .await;
    }

    async fn apply(&self, kind: &str, name: &str, mut base: Value, spec: Value) {
        base.as_object_mut()
            .unwrap()
            .extend(spec.as_object().unwrap().clone());
        let object = json!({"apiVersion": "timebox.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": base});
        self.namespace.apply_object(&object).await.unwrap();
    }

    /// Merges `spec` into a collection's.
    pub async fn edit(&self, name: &str, spec: Value) {
        self.namespace
            .patch(COLLECTION, name, &json!({ "spec": spec }))
            .await
            .unwrap();
    }

    /// A database that Timebox did not make, with a few updated, deleted and conflicted orders.
    pub async fn seed(&self, database: &str) -> Dump {
        self.couch.create_database(database).await;
        let seed = database.bytes().map(u64::from).sum();
        let leaves = Dataset::new(Shape::Churn, 20).seed(seed).leaves().collect();
        self.couch.write_leaves(database, leaves).await;
        self.dump(database).await
    }

    pub async fn dump(&self, database: &str) -> Dump {
        self.couch.dump(database).await.without_timebox_records()
    }

    /// What the bucket holds of a database, as `timebox restore` brings it back.
    pub async fn archived(&self, database: &str) -> Dump {
        let from = self.bucket.location("archives");
        let restore = timebox([
            "restore",
            "--from",
            &from,
            "--db",
            database,
            "--as",
            "from_archive",
        ]);
        restore
            .couch(&self.couch)
            .bucket(&self.bucket)
            .run()
            .await
            .success();
        let dump = self.dump("from_archive").await;
        self.couch.delete_database("from_archive").await;
        dump
    }

    /// The keys of a database's manifests and receipts.
    pub async fn catalog(&self, database: &str) -> Vec<String> {
        self.bucket
            .list(&format!("archives/catalog/{database}/"))
            .await
    }

    pub async fn ready(&self, name: &str) -> Value {
        self.namespace
            .wait_for_condition(COLLECTION, name, ("Ready", "True"))
            .await
    }

    /// Waits for a collection's condition to have this reason under the latest spec, and returns it.
    pub async fn reason(&self, name: &str, kind: &str, reason: &str) -> Value {
        let object = self.namespace.wait_for(COLLECTION, name, |object| {
            object["status"]["observedGeneration"] == object["metadata"]["generation"]
                && condition(object, kind)["reason"] == reason
        });
        condition(&object.await, kind).clone()
    }

    /// Waits for a box to be in this phase under the latest spec, and returns its message.
    pub async fn phase(&self, name: &str, database: &str, phase: &str) -> Value {
        let object = self.namespace.wait_for(COLLECTION, name, |object| {
            object["status"]["observedGeneration"] == object["metadata"]["generation"]
                && box_status(object, database)["phase"] == phase
        });
        box_status(&object.await, database)["message"].clone()
    }

    /// Waits until the server holds exactly these, besides its own two.
    pub async fn databases(&self, names: &[&str]) {
        until(
            "the databases",
            async || self.couch.databases().await,
            |seen| seen == names,
        )
        .await;
    }

    /// Waits until the ConfigMap has `value` under `key`, and returns all its data.
    pub async fn published(&self, name: &str, key: &str, value: &str) -> Value {
        let map = format!("{name}-timebox");
        self.namespace
            .wait_for("ConfigMap", &map, |map| map["data"][key] == value)
            .await["data"]
            .take()
    }

    /// Waits for an Event with this reason about a database, and returns it.
    pub async fn event(&self, reason: &str, database: &str) -> Value {
        eventually(&format!("a {reason} Event for {database}"), async || {
            let events = self.namespace.events().await;
            let found = events
                .iter()
                .find(|event| event["reason"] == reason && event["related"]["name"] == database);
            found.cloned().ok_or_else(|| {
                events
                    .iter()
                    .map(|event| event["message"].clone())
                    .collect::<Vec<_>>()
            })
        })
        .await
    }

    /// Lets the operator look at a collection afresh, whole, several times. It is how a test shows
    /// that something does not happen.
    pub async fn passes(&self, name: &str, count: usize) {
        let passes = || self.proxy.count("POST", "/_dbs_info");
        // One more, since a pass is only known to have ended when the next begins.
        for _ in 0..=count {
            let before = passes();
            let nudge = json!({"metadata": {"annotations": {"timebox.dev/reconcile": harness::unique_name()}}});
            self.namespace
                .patch(COLLECTION, name, &nudge)
                .await
                .unwrap();
            until("a pass", async || passes(), |&now| now > before).await;
        }
    }

    /// Whether the database takes a write. The document stays.
    pub async fn accepts_writes(&self, database: &str) -> bool {
        let document = json!({"_id": format!("p:{}", harness::unique_name())});
        self.couch.send("POST", database, Some(&document)).await.0 == 201
    }
}
