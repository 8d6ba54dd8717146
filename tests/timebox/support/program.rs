//! Runs the real binary, or another program, with none of the developer's environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{Bucket, CouchServer, Namespace, eventually};

pub fn timebox(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Program {
    Program::new(env!("CARGO_BIN_EXE_timebox")).args(args)
}

#[derive(Clone)]
#[must_use]
pub struct Program {
    path: OsString,
    args: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
    stdin: Vec<u8>,
    directory: Option<PathBuf>,
    limit: Duration,
}

impl Program {
    /// The harness puts kubectl, helm, couchbackup, couchrestore, zstd, lua and promtool on PATH.
    pub fn new(path: impl AsRef<OsStr>) -> Self {
        Self {
            path: path.as_ref().into(),
            args: Vec::new(),
            env: BTreeMap::new(),
            stdin: Vec::new(),
            directory: None,
            limit: Duration::from_secs(300),
        }
        .env("PATH", std::env::var_os("PATH").unwrap_or_default())
        .env("AWS_EC2_METADATA_DISABLED", "true")
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    pub fn envs(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        pairs
            .into_iter()
            .fold(self, |program, (name, value)| program.env(name, value))
    }

    /// Sets `COUCH_URL`, with credentials.
    pub fn couch(self, couch: &CouchServer) -> Self {
        self.env("COUCH_URL", couch.url_with_credentials())
    }

    /// Sets the `AWS_*` variables.
    pub fn bucket(self, bucket: &Bucket) -> Self {
        self.envs(bucket.env())
    }

    /// Sets `KUBECONFIG`.
    pub fn kube(self, namespace: &Namespace) -> Self {
        self.env("KUBECONFIG", &namespace.kubeconfig)
    }

    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            stdin: bytes.into(),
            ..self
        }
    }

    pub fn current_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: Some(directory.into()),
            ..self
        }
    }

    /// How long `run` and `wait` allow, five minutes unless set.
    pub fn time_limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// The bare command, for a test that wires up its own pipes.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command
            .args(&self.args)
            .env_clear()
            .envs(&self.env)
            .kill_on_drop(true);
        if let Some(directory) = &self.directory {
            command.current_dir(directory);
        }
        command
    }

    pub async fn run(self) -> Output {
        self.spawn().wait().await
    }

    /// Starts it, with an empty `HOME`. It is killed when the result is dropped.
    pub fn spawn(self) -> Running {
        let home = TempDir::new().unwrap();
        let log = |name| fs::File::create(home.path().join(name)).unwrap();
        let mut command = self.command();
        if !self.env.contains_key(OsStr::new("HOME")) {
            command.env("HOME", home.path());
        }
        command
            .stdin(Stdio::piped())
            .stdout(log("stdout"))
            .stderr(log("stderr"));
        let mut child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{:?}: {error}", self.path));
        let mut pipe = child.stdin.take().unwrap();
        tokio::spawn(async move { tokio::io::copy(&mut self.stdin.as_slice(), &mut pipe).await });
        Running {
            pid: child.id().unwrap(),
            child,
            home,
            started: Instant::now(),
            limit: self.limit,
        }
    }
}

/// If the test fails while this is alive, the end of its stderr is printed.
pub struct Running {
    pub pid: u32,
    child: Child,
    home: TempDir,
    started: Instant,
    limit: Duration,
}

impl Running {
    fn read(&self, stream: &str) -> Vec<u8> {
        fs::read(self.home.path().join(stream)).unwrap()
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.read("stdout")).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.read("stderr")).into_owned()
    }

    /// Waits for a line on stderr that contains `text`, and returns it.
    pub async fn wait_for_log(&self, text: &str) -> String {
        eventually(&format!("a log line with {text:?}"), async || {
            self.stderr()
                .lines()
                .find(|line| line.contains(text))
                .map(str::to_owned)
                .ok_or("none")
        })
        .await
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// The kernel's high-water mark of its resident memory in bytes, while it runs.
    pub fn peak_memory(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(
            kibibytes
                .trim_end_matches("kB")
                .trim()
                .parse::<u64>()
                .ok()?
                * 1024,
        )
    }

    /// Sends `TERM`, `INT`, `STOP`, `CONT` or the like, unless it has ended.
    pub fn signal(&self, name: &str) {
        if let Some(pid) = self.child.id() {
            let mut shell = std::process::Command::new("sh");
            shell
                .args(["-c", r#"kill -s "$0" "$1""#, name, &pid.to_string()])
                .status()
                .unwrap();
        }
    }

    /// Asks it to stop, as Kubernetes does.
    pub async fn terminate(self) -> Output {
        self.signal("TERM");
        self.wait().await
    }

    pub async fn kill(self) -> Output {
        self.signal("KILL");
        self.wait().await
    }

    pub async fn wait(mut self) -> Output {
        let deadline = Instant::now() + self.limit;
        let mut peak_memory = 0;
        let status = loop {
            peak_memory = self.peak_memory().unwrap_or(0).max(peak_memory);
            match tokio::time::timeout(Duration::from_millis(5), self.child.wait()).await {
                Ok(status) => break status.unwrap(),
                Err(_) => assert!(
                    Instant::now() < deadline,
                    "still running after {:?}",
                    self.limit
                ),
            }
        };
        Output {
            code: status.code(),
            elapsed: self.started.elapsed(),
            stdout: self.stdout(),
            stderr: self.stderr(),
            peak_memory,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.stderr();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(60)..];
            eprintln!(
                "--- stderr of process {} ---\n{}",
                self.pid,
                tail.join("\n")
            );
        }
    }
}

pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// In bytes, last read at most 5 ms before it ended.
    pub peak_memory: u64,
    pub elapsed: Duration,
}

impl Output {
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.code == Some(0), "expected success, got {self:?}");
        self
    }

    /// Asserts that it exited with an error, and not by a panic.
    #[track_caller]
    pub fn failure(self) -> Self {
        assert!(
            !matches!(self.code, None | Some(0 | 101)),
            "expected an error, got {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            code,
            stdout,
            stderr,
            ..
        } = self;
        write!(
            f,
            "exit {code:?}\n--- stdout ---\n{stdout:.4000}\n--- stderr ---\n{stderr:.8000}"
        )
    }
}
