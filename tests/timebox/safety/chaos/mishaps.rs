//! The operator's processes, and everything that befalls them.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::ledger::Rules;
use super::{USUAL_KEEP, World, writers};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Kill,
    /// The successor waits for the Lease to lapse, as it does in production.
    KillAndWait,
    TwoOperators,
    Hold,
    KeepMore,
    KeepLess,
    Pause,
    OperatorClockJump,
    ServerClockJump,
    LostMarker,
    Recreation,
    CouchRestart,
    StoreRestart,
    FlakyNetwork,
}

use Mishap::*;

/// The slow ones are rare.
const WEIGHTS: [(Mishap, u32); 14] = [
    (Kill, 16),
    (KillAndWait, 1),
    (TwoOperators, 8),
    (Hold, 12),
    (KeepMore, 6),
    (KeepLess, 6),
    (Pause, 6),
    (OperatorClockJump, 5),
    (ServerClockJump, 5),
    (LostMarker, 12),
    (Recreation, 12),
    (CouchRestart, 2),
    (StoreRestart, 2),
    (FlakyNetwork, 7),
];

/// Real `timebox run` processes, whose wall clock libfaketime reads from a file.
pub struct Operators {
    program: Program,
    offset_file: PathBuf,
    running: Vec<Running>,
}

impl Operators {
    pub fn new(world: &World) -> Self {
        let library = harness::repository(".tools/faketime/lib/faketime/libfaketimeMT.so.1");
        assert!(library.exists(), "run this with `make chaos`");
        let (namespace, offset_file) = (&world.rig.namespace, harness::state("clock-offset"));
        // A copy, so that a build during a long run does not change what is being tested.
        let binary = harness::state("timebox");
        std::fs::copy(env!("CARGO_BIN_EXE_timebox"), &binary).unwrap();
        let program = Program::new(binary)
            .args(["run", "--resync", "2s", "--namespace", &namespace.name])
            .kube(namespace)
            .env("LD_PRELOAD", library)
            .env("FAKETIME_TIMESTAMP_FILE", &offset_file)
            .env("FAKETIME_CACHE_DURATION", "1")
            .env("DONT_FAKE_MONOTONIC", "1");
        let operators = Self {
            program,
            offset_file,
            running: Vec::new(),
        };
        operators.set_clock(world, TimeDelta::zero());
        operators
    }

    pub fn set_clock(&self, world: &World, error: TimeDelta) {
        let offset = world.rig.clock.now() + error - Utc::now();
        let draft = self.offset_file.with_extension("new");
        std::fs::write(&draft, format!("{:+}\n", offset.num_seconds())).unwrap();
        std::fs::rename(draft, &self.offset_file).unwrap();
    }

    /// Starts one if none runs, as Kubernetes would. Only a lost Lease may end one.
    pub fn keep_one_running(&mut self) {
        self.running.retain_mut(|operator| {
            operator.is_running() || {
                let log = operator.stderr();
                assert!(
                    log.contains("lost the Lease"),
                    "an operator ended by itself"
                );
                false
            }
        });
        if self.running.is_empty() {
            self.start();
        }
    }

    fn start(&mut self) {
        self.running.push(self.program.clone().spawn());
    }

    async fn kill(&mut self) {
        for operator in self.running.drain(..) {
            operator.kill().await;
        }
    }
}

async fn delete_lease(world: &World) {
    let namespace = &world.rig.namespace;
    if namespace.get("Lease", "timebox-timebox").await.is_some() {
        namespace.delete("Lease", "timebox-timebox").await;
    }
}

/// Lets one mishap happen and pass. `target` is a box that is retiring now.
pub async fn befall(world: &World, operators: &mut Operators, target: &str, rng: &mut StdRng) {
    let (mishap, _) = *WEIGHTS.choose_weighted(rng, |(_, weight)| *weight).unwrap();
    let lasting = tokio::time::sleep(Duration::from_millis(rng.random_range(300..2000)));
    let hours = TimeDelta::hours(rng.random_range(2..30));
    let error = if rng.random_bool(0.7) { hours } else { -hours };
    world.ledger.lock().count(format!("mishaps: {mishap:?}"));
    let couch = &world.rig.couch;
    match mishap {
        Kill => {
            operators.kill().await;
            delete_lease(world).await;
        }
        KillAndWait => operators.kill().await,
        // Without its Lease, the leader works on beside the new one until its next renewal.
        TwoOperators => {
            delete_lease(world).await;
            operators.start();
        }
        Hold | KeepMore | KeepLess | Pause => {
            let rules = Rules {
                keep: match mishap {
                    KeepMore => 100,
                    KeepLess => 0,
                    _ => USUAL_KEEP,
                },
                holds: Vec::from_iter(matches!(mishap, Hold).then(|| target.to_owned())),
                paused: matches!(mishap, Pause),
            };
            let prefix = target.split('_').next().unwrap();
            world.edit(prefix, rules).await;
            lasting.await;
            world.edit(prefix, World::usual_rules()).await;
        }
        OperatorClockJump => {
            operators.set_clock(world, error);
            lasting.await;
            operators.set_clock(world, TimeDelta::zero());
            // Only one clock may be wrong at a time, and libfaketime caches the offset.
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        ServerClockJump => {
            *world.server_clock_error.lock() = error;
            lasting.await;
            *world.server_clock_error.lock() = TimeDelta::zero();
        }
        LostMarker => {
            let marker = format!("{target}/_local/timebox");
            writers::answer(couch.request("DELETE", &marker)).await;
        }
        Recreation => {
            let no_writers = world.recreating.write().await;
            if writers::answer(couch.request("DELETE", target)).await["ok"] == true {
                world.ledger.lock().forfeit(target);
            }
            drop(no_writers);
            world.fill(target, rng.random()).await;
        }
        CouchRestart => couch.restart().await,
        StoreRestart => harness::control("restart", &["minio"]).await,
        FlakyNetwork => {
            world.is_flaky.store(true, Relaxed);
            lasting.await;
            world.is_flaky.store(false, Relaxed);
        }
    }
    operators.keep_one_running();
}
