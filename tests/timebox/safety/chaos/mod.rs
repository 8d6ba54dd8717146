//! `make chaos`: the real binary retires hourly boxes while everything else goes wrong.
//!
//! The seed fixes the order of mishaps. Where in a retirement each one lands is up to the scheduler.

mod ledger;
mod mishaps;
mod writers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use chrono::{DurationRound, TimeDelta, Utc};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio_util::task::TaskTracker;

use super::kept::Kept;
use crate::rig::Rig;
use crate::support::*;
use ledger::{Ledger, RETIREMENTS, Rules};
use mishaps::Operators;

/// Each has an account of its own, since an account retires one box at a time.
const PREFIXES: [&str; 4] = ["north", "east", "south", "west"];
const USUAL_KEEP: i64 = 1;
const HOURS_PER_ROUND: i64 = 3;
const MISHAPS_PER_ROUND: usize = 3;
/// Its name is nearly a box's, and it is as old as can be.
const BYSTANDER: &str = "north_2001_01_01_00_bak";

struct World {
    rig: Rig,
    ledger: Mutex<Ledger>,
    /// Decides what the proxies do, apart from the seeded order of mishaps.
    dice: Mutex<StdRng>,
    writers: TaskTracker,
    /// No write is in flight while the application deletes a database, so each has a known fate.
    recreating: tokio::sync::RwLock<()>,
    server_clock_error: Mutex<TimeDelta>,
    is_flaky: AtomicBool,
    last_sealed: Mutex<Option<String>>,
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`make chaos` runs it, on servers of its own"]
async fn no_acknowledged_write_is_lost() {
    let number = |name| setting(name).map(|text| text.parse::<u64>().expect("a whole number"));
    let seed = number("CHAOS_SEED").unwrap_or_else(|| rand::random::<u32>().into());
    let wanted = number("CHAOS_RETIREMENTS");
    let duration = match setting("CHAOS_FOR") {
        Some(text) => humantime::parse_duration(&text).expect("a duration such as 10m"),
        None if wanted.is_some() => Duration::MAX,
        None => Duration::from_secs(60),
    };
    println!("seed {seed}");
    let mut rng = StdRng::seed_from_u64(seed);
    let world = World::create(rng.random()).await;
    let bystander = world.rig.seed(BYSTANDER).await;
    let mut operators = Operators::new(&world);

    let started = Instant::now();
    for round in 1.. {
        world.pass_hours(&operators, &mut rng).await;
        operators.keep_one_running();
        for _ in 0..MISHAPS_PER_ROUND {
            tokio::time::sleep(Duration::from_millis(rng.random_range(0..1500))).await;
            let target = world.last_sealed.lock().clone();
            let target = target.unwrap_or_else(|| ledger::name(PREFIXES[0], world.rig.clock.now()));
            mishaps::befall(&world, &mut operators, &target, &mut rng).await;
        }
        world.catch_up(&mut operators, 2 * PREFIXES.len()).await;
        let ledger = world.ledger.lock();
        let (retired, elapsed) = (ledger.figure(RETIREMENTS), started.elapsed());
        println!("round {round}: {retired} retirements in {elapsed:.0?}");
        assert_eq!(ledger.violations, [""; 0], "seed {seed}");
        if elapsed >= duration || wanted.is_some_and(|wanted| retired >= wanted) {
            break;
        }
    }
    world.catch_up(&mut operators, 0).await;
    drop(operators);
    world.writers.close();
    world.writers.wait().await;
    world.audit().await;

    assert_eq!(world.rig.couch.dump(BYSTANDER).await, bystander);
    let ledger = world.ledger.lock();
    for (what, count) in &ledger.figures {
        println!("{count:>8}  {what}");
    }
    println!("seed {seed}, {:.0?}", started.elapsed());
    assert_eq!(ledger.violations, [""; 0], "seed {seed}");
    assert!(ledger.figure("writes found: bulk") > 0);
}

impl World {
    async fn create(seed: u64) -> Arc<Self> {
        // Early in an hour, so that only the rounds end one.
        let hour = Utc::now().duration_trunc(TimeDelta::hours(1)).unwrap();
        let world = Arc::new(Self {
            rig: Rig::at(&hour.to_rfc3339()).await,
            ledger: Mutex::default(),
            dice: Mutex::new(StdRng::seed_from_u64(seed)),
            writers: TaskTracker::new(),
            recreating: tokio::sync::RwLock::default(),
            server_clock_error: Mutex::default(),
            is_flaky: AtomicBool::default(),
            last_sealed: Mutex::default(),
        });
        let rig = &world.rig;
        let [for_date, for_couch, for_store] = [(); 3].map(|()| world.clone());
        rig.proxy
            .set_date(move || for_date.rig.clock.now() + *for_date.server_clock_error.lock());
        rig.proxy.hook(move |call| for_couch.clone().to_couch(call));
        rig.store.hook(move |call| for_store.clone().to_store(call));

        // MinIO keeps the real time and refuses signatures from another, so this bucket needs none.
        let policy = json!({"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:ListBucket", "s3:GetObject", "s3:PutObject"],
            "Resource": [format!("arn:aws:s3:::{}", rig.bucket.name), format!("arn:aws:s3:::{}/*", rig.bucket.name)],
        }]});
        let request = rig.bucket.client.put_bucket_policy();
        let request = request.bucket(&rig.bucket.name).policy(policy.to_string());
        request.send().await.unwrap();

        rig.couch.create_database(writers::SOURCE).await;
        let documents =
            Vec::from_iter((0..writers::SOURCE_DOCUMENTS).map(writers::source_document));
        let path = format!("{}/_bulk_docs", writers::SOURCE);
        rig.couch.post(&path, &json!({ "docs": documents })).await;
        let mut account = rig.namespace.get("CouchAccount", "main").await.unwrap();
        rig.namespace.delete("CouchAccount", "main").await;
        account.as_object_mut().unwrap().remove("status");
        for prefix in PREFIXES {
            account["metadata"] = json!({ "name": prefix });
            rig.namespace.apply_object(&account).await.unwrap();
            world.edit(prefix, Self::usual_rules()).await;
        }
        world
    }

    fn usual_rules() -> Rules {
        Rules {
            keep: USUAL_KEEP,
            ..Rules::default()
        }
    }

    async fn edit(&self, prefix: &str, rules: Rules) {
        let spec = json!({
            "accountRef": {"name": prefix},
            "period": "Hour",
            "createAhead": 1,
            "adoptExisting": true,
            "database": {"shards": 1},
            "retention": {"keep": rules.keep, "holds": rules.holds, "paused": rules.paused, "gracePeriod": "1s"},
            "archive": self.rig.archive(),
        });
        self.ledger.lock().edit_sent(prefix, rules);
        self.rig.collection(prefix, spec).await;
        self.ledger.lock().edit_acknowledged(prefix);
    }

    /// Creates a box unless it exists, as an application might, and writes to it.
    async fn fill(&self, database: &str, seed: u64) {
        let path = format!("{database}?q={}", 1 + seed % 2);
        writers::answer(self.rig.couch.request("PUT", &path)).await;
        writers::burst(self, database, seed).await;
    }

    async fn pass_hours(&self, operators: &Operators, rng: &mut StdRng) {
        let hour = self.rig.clock.now().duration_trunc(TimeDelta::hours(1));
        let hour = |ahead| hour.unwrap() + TimeDelta::hours(ahead);
        let boxes = itertools::iproduct!(PREFIXES, 0..HOURS_PER_ROUND).map(|(prefix, ahead)| {
            let (name, seed) = (ledger::name(prefix, hour(ahead)), rng.random());
            async move { self.fill(&name, seed).await }
        });
        futures::future::join_all(boxes).await;
        self.rig
            .clock
            .set(hour(HOURS_PER_ROUND) + TimeDelta::minutes(1));
        operators.set_clock(self, TimeDelta::zero());
        self.rig.proxy.take_log();
        self.rig.store.take_log();
    }

    /// Waits until at most `backlog` expired boxes are left.
    async fn catch_up(&self, operators: &mut Operators, backlog: usize) {
        let probe = async || {
            operators.keep_one_running();
            let expired_by = self.rig.clock.now() - TimeDelta::hours(USUAL_KEEP);
            let mut left = self.rig.couch.databases().await;
            left.retain(|name| is_box(name) && ledger::end(name) <= expired_by);
            if left.len() <= backlog {
                Ok(())
            } else {
                Err(left)
            }
        };
        eventually_within(Duration::from_secs(300), "expired boxes to go", probe).await;
    }

    async fn audit(&self) {
        let Rig { couch, bucket, .. } = &self.rig;
        let (live, all) = (couch.databases().await, self.ledger.lock().databases());
        for database in all {
            let mut kept = Kept::read(bucket, &database).await;
            if live.contains(&database) {
                kept.add_live(couch, &database).await;
            }
            self.ledger.lock().audit(&database, &kept);
        }
    }

    async fn to_couch(self: Arc<Self>, call: Call) -> Reply {
        let database = call.path.split('/').nth(1).unwrap_or_default().to_owned();
        if call.method == "DELETE" {
            let now = self.rig.clock.now();
            let window_start = self.ledger.lock().delete_sent(&database, now);
            // In a task, so that it is noted even if the operator is killed meanwhile.
            let delete = self.writers.clone().spawn(async move {
                let reply = call.forward().await;
                if reply.status == 200 {
                    self.ledger.lock().deleted(&database, window_start);
                }
                reply
            });
            return delete.await.unwrap();
        }
        if is_box(&database) {
            if call.is("GET", "/_changes") {
                self.ledger.lock().feed_read(&database);
            }
            let is_sealing = call.is("PUT", "/0-timebox-seal");
            if is_sealing {
                *self.last_sealed.lock() = Some(database.clone());
            }
            // Writers aim at the moment of sealing above all.
            let chance = if call.is("PUT", "/_security") {
                0.4
            } else {
                0.004
            };
            if self.dice.lock().random_bool(chance) {
                let (world, seed) = (self.clone(), self.dice.lock().random());
                let burst = async move { writers::burst(&world, &database, seed).await };
                self.writers.spawn(burst);
            }
        }
        self.across_the_network(call).await
    }

    async fn to_store(self: Arc<Self>, mut call: Call) -> Reply {
        call.headers.remove("authorization");
        if let Some((_, key)) = call.path.split_once("/catalog/")
            && call.method == "GET"
        {
            let database = key.split('/').next().unwrap();
            self.ledger.lock().manifest_read(database);
        }
        self.across_the_network(call).await
    }

    async fn across_the_network(&self, call: Call) -> Reply {
        let roll = self.dice.lock().random_range(0..12);
        match roll {
            _ if !self.is_flaky.load(Relaxed) => call.forward().await,
            0 => Reply::new(503, ""),
            1 => Reply::new(429, ""),
            2 => call.forward().await.cut_after(10),
            3 => {
                call.forward().await;
                Reply::hang_up()
            }
            _ => call.forward().await,
        }
    }
}

fn is_box(name: &str) -> bool {
    name != BYSTANDER && PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
