//! A CouchDB, or a cluster of three, that one test has to itself.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{harness, until};

/// A leased server holds these and nothing else. They count against a database budget.
const SYSTEM_DATABASES: [&str; 2] = ["_replicator", "_users"];

type Config = BTreeMap<String, BTreeMap<String, String>>;

/// Escapes a database name, document id or attachment name for use as one path segment.
pub fn encode(segment: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    utf8_percent_encode(segment, RESERVED).to_string()
}

/// Paths are given as they go on the wire, with or without the leading slash.
#[derive(Clone)]
pub struct CouchServer {
    /// The harness's name for it, such as `couch-1`.
    pub id: String,
    /// Without credentials or a trailing slash.
    pub url: String,
    pub user: String,
    pub password: String,
    http: reqwest::Client,
    lease: Arc<File>,
}

impl CouchServer {
    /// A server with default settings and only `_replicator` and `_users`, until the last clone is
    /// dropped. The pool grows when all are taken, so leasing several cannot deadlock.
    pub async fn lease() -> Self {
        let (id, lease) = harness::lease("couch");
        let server = Self::attach(&id, Arc::new(lease)).await;
        server.reset_config().await;
        server.reset_databases().await;
        server
    }

    async fn attach(id: &str, lease: Arc<File>) -> Self {
        // An empty root store spares each test the loading of the system's certificates.
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        Self {
            id: id.to_owned(),
            url: harness::start(id).await,
            user: harness::variable("COUCH_USER"),
            password: harness::variable("COUCH_PASSWORD"),
            http: http.build().unwrap(),
            lease,
        }
    }

    async fn reset_config(&self) {
        let current = self.get("_node/_local/_config").await;
        let file = harness::state(&format!("{}/first-config.json", self.id));
        if !file.exists() {
            fs::write(&file, current.to_string()).unwrap();
        }
        let first: Config = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let current: Config = serde_json::from_value(current).unwrap();
        let lookup =
            |config: &Config, section: &str, key: &str| config.get(section)?.get(key).cloned();
        for (section, key) in [&first, &current]
            .into_iter()
            .flatten()
            .flat_map(|(section, keys)| keys.keys().map(move |key| (section, key)))
        {
            match lookup(&first, section, key) {
                wanted if wanted == lookup(&current, section, key) => {}
                Some(value) => self.set_config(section, key, &value).await,
                None => drop(self.delete(&config_path(section, key)).await),
            }
        }
    }

    async fn reset_databases(&self) {
        let names = self.databases().await;
        join_all(names.iter().map(|name| self.delete_database(name))).await;
        for name in SYSTEM_DATABASES {
            let (status, rows) = self.send("GET", &format!("{name}/_all_docs"), None).await;
            let used = rows["rows"].as_array().is_some_and(|rows| {
                rows.iter()
                    .any(|row| !row["id"].as_str().unwrap().starts_with("_design/"))
            });
            if used {
                self.delete_database(name).await;
            }
            if used || status == 404 {
                self.create_database(name).await;
            }
        }
    }

    pub fn url_with_credentials(&self) -> String {
        self.with_credentials(&self.url)
    }

    /// Adds this server's credentials to another URL, such as a proxy's.
    pub fn with_credentials(&self, url: &str) -> String {
        url.replacen("://", &format!("://{}:{}@", self.user, self.password), 1)
    }

    /// An admin's request, for raw bodies and special headers.
    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let url = format!("{}/{}", self.url, path.trim_start_matches('/'));
        self.http
            .request(method.parse::<Method>().unwrap(), url)
            .basic_auth(&self.user, Some(&self.password))
    }

    /// The status and JSON of any answer.
    pub async fn send(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        self.send_text(method, path, body.map(Value::to_string).unwrap_or_default())
            .await
    }

    /// Like `send`, for JSON whose exact text matters.
    pub async fn send_text(
        &self,
        method: &str,
        path: &str,
        body: impl Into<String>,
    ) -> (u16, Value) {
        let request = self.request(method, path).body(body.into());
        let request = request
            .header("content-type", "application/json")
            .header("accept", "application/json");
        let response = request
            .send()
            .await
            .unwrap_or_else(|error| panic!("{method} {path}: {error:?}"));
        let status = response.status().as_u16();
        (status, response.json().await.unwrap_or(Value::Null))
    }

    async fn expect_success(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (status, answer) = self.send(method, path, body).await;
        assert!(status < 300, "{method} {path}: {status} {answer}");
        answer
    }

    pub async fn get(&self, path: &str) -> Value {
        self.expect_success("GET", path, None).await
    }

    /// `None` for a 404.
    pub async fn try_get(&self, path: &str) -> Option<Value> {
        match self.send("GET", path, None).await {
            (200, answer) => Some(answer),
            (404, _) => None,
            (status, answer) => panic!("GET {path}: {status} {answer}"),
        }
    }

    pub async fn put(&self, path: &str, body: &Value) -> Value {
        self.expect_success("PUT", path, Some(body)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Value {
        self.expect_success("POST", path, Some(body)).await
    }

    pub async fn delete(&self, path: &str) -> Value {
        self.expect_success("DELETE", path, None).await
    }

    /// Writes a document over whichever revision is there.
    pub async fn upsert(&self, path: &str, body: &Value) -> Value {
        let mut body = body.clone();
        if let Some(old) = self.try_get(path).await {
            body["_rev"] = old["_rev"].clone();
        }
        self.put(path, &body).await
    }

    pub async fn create_database(&self, name: &str) {
        self.create(&encode(name)).await;
    }

    /// A database, with the options in `path`. A busy server can still say "file_exists" for a
    /// moment after a deletion.
    pub async fn create(&self, path: &str) {
        let create = async || self.send("PUT", path, None).await;
        let (status, reply) = until(&format!("{path} to be free"), create, |it| it.0 != 412).await;
        assert!(matches!(status, 201 | 202), "PUT {path}: {status} {reply}");
    }

    /// A busy server can still answer 200 or 500 for it a moment later, so this waits.
    pub async fn delete_database(&self, name: &str) {
        let path = encode(name);
        self.delete(&path).await;
        let is_unknown = async || self.send("GET", &path, None).await.0 == 404;
        // An operator may have made it again already.
        let is_settled = async || is_unknown().await || self.has_database(name).await;
        until(&format!("{name} to be gone"), is_settled, |&is| is).await;
    }

    pub async fn has_database(&self, name: &str) -> bool {
        self.all_databases().await.iter().any(|found| found == name)
    }

    /// Every database, as a budget counts them.
    pub async fn all_databases(&self) -> Vec<String> {
        serde_json::from_value(self.get("_all_dbs").await).unwrap()
    }

    /// Every database but `_replicator` and `_users`.
    pub async fn databases(&self) -> Vec<String> {
        let mut names = self.all_databases().await;
        names.retain(|name| !SYSTEM_DATABASES.contains(&name.as_str()));
        names
    }

    /// Lasts until the server is next leased.
    pub async fn set_config(&self, section: &str, key: &str, value: &str) {
        self.put(&config_path(section, key), &json!(value)).await;
    }

    /// Kills the server. It keeps its data and its port.
    pub async fn stop(&self) {
        harness::control("stop", &[&self.id]).await;
    }

    pub async fn start(&self) {
        harness::control("start", &[&self.id]).await;
    }

    pub async fn restart(&self) {
        harness::control("restart", &[&self.id]).await;
    }

    /// Kills the server and empties its disk.
    pub async fn wipe(&self) {
        harness::control("wipe", &[&self.id]).await;
    }

    /// Where its shard files are. Copy them while it is stopped, to bring it back stale later.
    pub fn data_directory(&self) -> PathBuf {
        harness::state(&format!("{}/data", self.id))
    }
}

fn config_path(section: &str, key: &str) -> String {
    format!("_node/_local/_config/{}/{}", encode(section), encode(key))
}

/// Three connected nodes that each hold a copy of every shard. Tests take turns with it.
pub struct CouchCluster {
    /// Named `node-1@127.0.0.1` and so on. Each can be stopped, wiped and started.
    pub nodes: [CouchServer; 3],
}

impl CouchCluster {
    pub async fn lease() -> Self {
        let lease = Arc::new(harness::lock("cluster").await);
        let attach = |id| CouchServer::attach(id, lease.clone());
        let nodes = tokio::join!(attach("node-1"), attach("node-2"), attach("node-3")).into();
        let cluster = Self { nodes };
        cluster.connected().await;
        let limit = config_path("mem3", "sync_concurrency");
        let was_halted = cluster.nodes[0].try_get(&limit).await == Some("0".into());
        for node in &cluster.nodes {
            node.reset_config().await;
        }
        if was_halted {
            cluster.restart().await;
        }
        cluster.nodes[0].reset_databases().await;
        cluster
    }

    /// Without it, copies that differ stay so. A longer `sync_delay` would not do, since a node
    /// that has just joined replicates regardless.
    pub async fn set_internal_replication(&self, runs: bool) {
        for node in &self.nodes {
            let jobs = if runs { "10" } else { "0" };
            node.set_config("mem3", "sync_concurrency", jobs).await;
        }
        // The setting is read only at the start.
        self.restart().await;
    }

    async fn restart(&self) {
        join_all(self.nodes.iter().map(CouchServer::restart)).await;
        self.connected().await;
    }

    /// Waits until every node sees the other two and they agree on which databases exist.
    pub async fn connected(&self) {
        let view =
            async |node: &CouchServer| (node.get("_membership").await, node.all_databases().await);
        until(
            "the cluster to connect",
            async || join_all(self.nodes.iter().map(view)).await,
            |views| {
                views[0].0["all_nodes"].as_array().unwrap().len() == 3
                    && views.iter().all(|view| *view == views[0])
            },
        )
        .await;
    }
}
