//! Archives and restores, through the command line and the library.

mod couchbackup;
mod damage;
mod faults;
mod generations;
mod restore;
mod round_trip;
mod stores;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::{BoxFuture, FutureExt};
use serde_json::{Value, json};
use tempfile::TempDir;
use timebox::archive::{self, Options, Verified};
use timebox::couch::{self, Couch, Database, Settings};
use timebox::progress::Progress;
use timebox::store::Store;

use crate::support::*;

const DB: &str = "orders";

/// A server, a proxy in front of it that every command goes through, and a directory of archives.
struct Site {
    couch: CouchServer,
    proxy: Proxy,
    directory: TempDir,
}

impl Site {
    async fn new() -> Self {
        let couch = CouchServer::lease().await;
        let proxy = Proxy::start(&couch.url).await;
        Self {
            couch,
            proxy,
            directory: TempDir::new().unwrap(),
        }
    }

    async fn with(shape: Shape, count: usize) -> Self {
        let site = Self::new().await;
        site.couch.seed(DB, Dataset::new(shape, count)).await;
        site
    }

    /// Three parts of documents, in few enough of them to dump quickly.
    async fn with_three_parts() -> Self {
        let site = Self::new().await;
        site.couch.create_database(DB).await;
        let document =
            |n| json!({"_id": format!("d{n:02}"), "_rev": "1-a", "text": "x".repeat(450_000)});
        site.couch
            .write_leaves(DB, (0..40).map(document).collect())
            .await;
        site
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }

    /// A command with its location, and `--db` unless it is empty.
    fn command(&self, name: &str, db: &str) -> Program {
        timebox([name, if name == "archive" { "--to" } else { "--from" }])
            .arg(self.path())
            .args(["--db", db].iter().filter(|_| !db.is_empty()))
            .env("COUCH_URL", self.couch.with_credentials(&self.proxy.url))
    }

    /// Gives the archive's id.
    async fn archive(&self) -> String {
        let output = self.command("archive", DB).args(["-o", "json"]).run().await;
        output.success().json()["id"].as_str().unwrap().to_owned()
    }

    fn restore_as(&self, name: &str) -> Program {
        self.command("restore", DB).args(["--as", name])
    }

    async fn ls(&self) -> Vec<Value> {
        let output = self.command("ls", "").args(["-o", "json"]).run().await;
        serde_json::from_value(output.success().json()).unwrap()
    }

    async fn dump(&self, db: &str) -> Dump {
        self.couch.dump(db).await.without_timebox_records()
    }

    async fn assert_restores(&self) {
        self.restore_as("copy").run().await.success();
        self.dump(DB).await.assert_same(&self.dump("copy").await);
    }

    fn manifest_path(&self, id: &str) -> PathBuf {
        self.path().join(format!("catalog/{DB}/{id}.json"))
    }

    fn part_path(&self, id: &str, number: usize) -> PathBuf {
        self.path()
            .join(format!("data/{DB}/{id}/part-{number:06}.jsonl.zst"))
    }

    fn edit_manifest(&self, id: &str, edit: impl FnOnce(&mut Value)) {
        let path = self.manifest_path(id);
        let mut manifest = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut manifest);
        fs::write(path, manifest.to_string()).unwrap();
    }

    fn store(&self) -> Store {
        Store::directory(self.path())
    }

    async fn database(&self) -> Database {
        let (url, credentials) =
            couch::parse_url(&self.couch.with_credentials(&self.proxy.url)).unwrap();
        Couch::connect(Settings::new(url, credentials))
            .await
            .unwrap()
            .database(DB)
    }

    async fn ensure_in(&self, store: &Store) -> Result<Verified, archive::Error> {
        let options = Options {
            period: None,
            compare: true,
            now: chrono::Utc::now(),
        };
        archive::ensure(&self.database().await, store, options, &Progress::default()).await
    }

    async fn ensure(&self) -> Result<Verified, archive::Error> {
        self.ensure_in(&self.store()).await
    }

    /// Gives the database a marker, as a collection would.
    async fn own(&self, collection: &str, marker_id: &str) {
        let owner = json!({"instance": "timebox", "namespace": "shop", "name": collection});
        let marker = json!({"owner": owner, "id": marker_id});
        self.couch
            .put(&format!("{DB}/_local/timebox"), &marker)
            .await;
    }
}

async fn attach(
    couch: &CouchServer,
    path: &str,
    headers: &[(&str, &str)],
    body: impl Into<reqwest::Body>,
) {
    let request = headers
        .iter()
        .fold(couch.request("PUT", path), |request, (name, value)| {
            request.header(*name, *value)
        });
    let response = request.body(body).send().await.unwrap();
    assert_eq!(response.status(), 201, "PUT {path}");
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    use sha2::{Digest, Sha256};
    let mut bytes = Vec::with_capacity(length + 32);
    while bytes.len() < length {
        bytes.extend_from_slice(&Sha256::digest(bytes.len().to_be_bytes()));
    }
    bytes.truncate(length);
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in: {text}");
}

/// A hook that changes the reply to the first call that `matches`.
fn once<F: Future<Output = Reply> + Send + 'static>(
    matches: fn(&Call) -> bool,
    change: impl Fn(Reply) -> F + Copy + Send + Sync + 'static,
) -> impl Fn(Call) -> BoxFuture<'static, Reply> + Send + Sync {
    let is_spent = AtomicBool::new(false);
    move |call| match matches(&call) && !is_spent.swap(true, Ordering::Relaxed) {
        true => call.forward().then(change).boxed(),
        false => call.forward().boxed(),
    }
}
