//! The bridge to `tests/harness/harness`, which owns the server processes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A variable that the harness exports.
pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set: use `make test`, or `tests/harness/harness run -- cargo test`")
    })
}

/// A path in the running harness's private folder.
pub fn state(path: &str) -> PathBuf {
    Path::new(&variable("TIMEBOX_HARNESS")).join(path)
}

pub fn read_state(path: &str) -> String {
    let text = fs::read_to_string(state(path)).unwrap_or_else(|error| panic!("{path}: {error}"));
    text.trim().to_owned()
}

/// `harness VERB SERVER...`.
pub fn command(verb: &str, servers: &[&str]) -> std::process::Command {
    let mut command = std::process::Command::new(repository("tests/harness/harness"));
    command.env("TIMEBOX_HARNESS", variable("TIMEBOX_HARNESS"));
    command.arg(verb).args(servers);
    command
}

pub async fn control(verb: &str, servers: &[&str]) {
    let mut command = tokio::process::Command::from(command(verb, servers));
    let output = command.output().await.expect("the harness runs");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{verb} {servers:?}: {errors}");
}

/// Starts a server unless it runs, and returns its URL.
pub async fn start(server: &str) -> String {
    control("start", &[server]).await;
    read_state(&format!("{server}/url"))
}

/// Takes a lock that all tests of this harness respect, in any process, until the file is dropped.
pub fn try_lock(name: &str) -> Option<File> {
    let file = File::create(state(&format!("{name}.lock"))).expect("the harness is up");
    file.try_lock().is_ok().then_some(file)
}

/// The first of `KIND-1`, `KIND-2`... that no other test holds.
pub fn lease(kind: &str) -> (String, File) {
    (1..=32)
        .map(|number| format!("{kind}-{number}"))
        .find_map(|id| try_lock(&id).map(|lease| (id, lease)))
        .expect("fewer than 32 servers are leased at once")
}

pub async fn lock(name: &str) -> File {
    loop {
        match try_lock(name) {
            Some(file) => return file,
            None => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    }
}

/// A name that no other test uses, valid for a bucket or a namespace.
pub fn unique_name() -> String {
    format!("test-{:012x}", rand::random::<u64>() >> 16)
}
