//! The operator's lifecycle without Kubernetes, so that hundreds of cases fit on one server.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use chrono::TimeDelta;
use futures::future::join_all;
use parking_lot::Mutex;
use regex::Regex;
use timebox::calendar::{Calendar, Period};
use timebox::clock::Clock;
use timebox::couch::{self, Couch};
use timebox::lifecycle::{
    Authority, Error, Events, Findings, Mandate, Observer, Retirement, Rotation, Server,
};
use timebox::marker::Owner;
use timebox::plan::{self, Circumstances, DesignSource, Now, Policy, Retention, RetireAction};
use timebox::progress::Progress;
use timebox::store::{S3Credentials, S3Settings, Store};

use crate::rig::time;
use crate::support::*;

const CASES_AT_ONCE: usize = 6;

/// Timebox's clients, with a proxy before each server. It runs one case at a time.
pub struct Driver {
    pub couch: CouchServer,
    pub bucket: Bucket,
    pub client: Couch,
    pub store: Store,
    pub clock: Clock,
    proxies: [Proxy; 2],
}

/// A request, named so that it is the same in every case, whichever of its neighbours comes first.
#[derive(Clone, PartialEq, Eq)]
pub struct Step {
    pub is_store: bool,
    /// Such as `GET /PREFIX_2025_01/_security`.
    pub request: String,
    /// How many such requests came before it.
    pub repeat: usize,
}

impl Step {
    pub fn is(&self, method: &str, end: &str) -> bool {
        self.request.starts_with(method) && self.request.ends_with(end)
    }

    pub fn is_write(&self) -> bool {
        self.is("PUT", "") || self.is("DELETE", "") || self.is("POST", "/_bulk_docs")
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.request, self.repeat + 1)
    }
}

pub type Steps = Arc<Mutex<Vec<Step>>>;

impl Driver {
    pub async fn start() -> Self {
        let (couch, bucket) = tokio::join!(CouchServer::lease(), Bucket::create());
        Self::on(&couch, &bucket, Duration::from_secs(60)).await
    }

    pub async fn on(couch: &CouchServer, bucket: &Bucket, timeout: Duration) -> Self {
        let proxies = [
            Proxy::start(&couch.url).await,
            Proxy::start(&bucket.endpoint).await,
        ];
        let clock = Clock::default();
        clock.set(time("2025-06-15"));
        let server_clock = clock.clone();
        proxies[0].set_date(move || server_clock.now());
        let (url, credentials) =
            couch::parse_url(&couch.with_credentials(&proxies[0].url)).unwrap();
        let client = Couch::connect(couch::Settings {
            timeout,
            ..couch::Settings::new(url, credentials)
        });
        let store = Store::s3(S3Settings {
            endpoint: Some(proxies[1].url.clone()),
            credentials: Some(S3Credentials {
                access_key_id: bucket.access_key.clone(),
                secret_access_key: bucket.secret_key.clone().into(),
                session_token: None,
            }),
            timeout,
            ..S3Settings::new(&bucket.name, "archives")
        });
        Self {
            couch: couch.clone(),
            bucket: bucket.clone(),
            client: client.await.unwrap(),
            store: store.await.unwrap(),
            clock,
            proxies,
        }
    }

    /// Runs `run` on each of `items`, several side by side on this driver's servers.
    pub async fn each<T: fmt::Debug>(&self, items: Vec<T>, run: impl AsyncFn(Case<'_>, &T)) {
        let next = AtomicUsize::new(0);
        let work = async |_| {
            let driver = Self::on(&self.couch, &self.bucket, Duration::from_secs(60)).await;
            while let Some(item) = items.get(next.fetch_add(1, Relaxed)) {
                let case = driver.case();
                println!("{}: {item:?}", case.prefix);
                run(case, item).await;
            }
        };
        join_all((0..CASES_AT_ONCE).map(work)).await;
    }

    /// A monthly collection with a prefix of its own, which keeps one month.
    pub fn case(&self) -> Case<'_> {
        static CASES: AtomicUsize = AtomicUsize::new(0);
        let prefix = format!("case{:04}", CASES.fetch_add(1, Relaxed));
        let policy = Policy {
            owner: Owner {
                instance: "timebox".into(),
                namespace: "shop".into(),
                name: "orders".into(),
            },
            created: self.clock.now(),
            calendar: Calendar::new(&prefix, Period::Month, chrono_tz::UTC, None).unwrap(),
            create_ahead: 0,
            adopt_existing: true,
            adopt_from: Vec::new(),
            partitioned: None,
            shards: None,
            security: None,
            design_source: DesignSource::CopyForward,
            apply_to: Default::default(),
            retention: Some(Retention {
                keep: 1,
                min_keep: 1,
                action: RetireAction::ArchiveAndDelete,
                verify: Default::default(),
                grace_period: TimeDelta::zero(),
                holds: Default::default(),
                paused: false,
            }),
            suspend: false,
        };
        Case {
            driver: self,
            expired: format!("{prefix}_2025_01"),
            current: format!("{prefix}_2025_06"),
            prefix,
            policy,
        }
    }
}

/// Nothing is remembered between its calls, so each is a fresh start.
pub struct Case<'a> {
    pub driver: &'a Driver,
    pub prefix: String,
    pub expired: String,
    pub current: String,
    pub policy: Policy,
}

impl Authority for Case<'_> {
    async fn mandate(&self) -> Result<Mandate, Error> {
        Ok(Mandate {
            policy: self.policy.clone(),
            restores: Default::default(),
        })
    }

    fn leads(&self) -> bool {
        true
    }
}

impl Case<'_> {
    /// Gives every later request to `hook`, and lists them.
    pub fn intercept<F>(&self, hook: impl Fn(Step, Call) -> F + Send + Sync + 'static) -> Steps
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        static ARCHIVE_ID: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9a-f]{16}").unwrap());
        let (steps, hook) = (Steps::default(), Arc::new(hook));
        for (proxy, is_store) in self.driver.proxies.iter().zip([false, true]) {
            proxy.take_log();
            let (steps, hook, prefix) = (steps.clone(), hook.clone(), self.prefix.clone());
            proxy.hook(move |call| {
                let listed = call.parameter("prefix").map(|it| format!("?prefix={it}"));
                let request = format!(
                    "{} {}{}",
                    call.method,
                    call.path,
                    listed.unwrap_or_default()
                );
                let request = ARCHIVE_ID
                    .replace(&request, "ID")
                    .replace(&prefix, "PREFIX");
                let mut steps = steps.lock();
                let step = Step {
                    is_store,
                    repeat: steps.iter().filter(|step| step.request == request).count(),
                    request,
                };
                steps.push(step.clone());
                hook(step, call)
            });
        }
        steps
    }

    pub fn record(&self) -> Steps {
        self.intercept(|_, call| call.forward())
    }

    /// Retires the box, and runs `meanwhile` just before the first request that `is_point` picks.
    pub async fn retire_around(
        &self,
        is_point: impl Fn(&Step) -> bool + Send + Sync + 'static,
        meanwhile: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let pause = Arc::new(Pause::default());
        let in_hook = pause.clone();
        self.intercept(move |step, call| in_hook.clone().forward(is_point(&step), call));
        let retire = async {
            let outcome = self.retire().await;
            assert!(
                pause.was_reached(),
                "{} ended early: {outcome:?}",
                self.prefix
            );
            outcome
        };
        tokio::join!(retire, pause.run(meanwhile)).0
    }

    /// Creates, adopts and provisions boxes, and starts their grace periods.
    pub async fn pass(&self) -> Result<(), Error> {
        let (couch, policy) = (&self.driver.client, &self.policy);
        let (mut observer, now) = (Observer::default(), self.driver.clock.now());
        let (names, current) = (couch.database_names().await?, policy.calendar.slot_at(now));
        observer
            .observe(couch, &policy.calendar, &names, current)
            .await?;
        let circumstances = Circumstances::at(Now {
            server: couch.time().await?,
            operator: now,
        });
        let rotation = Rotation {
            couch,
            server: &Server::default(),
            policy,
            wants: &Vec::from_iter(plan::wants(policy, u32::MAX, now)),
            design_files: None,
            clock: &self.driver.clock,
            events: &Events::new(drop),
        };
        let mut findings = Findings::default();
        rotation
            .provide(&mut observer, &circumstances, &mut findings)
            .await;
        rotation
            .tend(&mut observer, &circumstances, &mut findings)
            .await;
        findings.errors.into_values().next().map_or(Ok(()), Err)
    }

    /// One try, from the first check to the receipt.
    pub async fn retire(&self) -> Result<(), Error> {
        self.retire_late(Duration::ZERO).await
    }

    /// With `delay` between the recheck and the delete.
    pub async fn retire_late(&self, delay: Duration) -> Result<(), Error> {
        let retirement = Retirement {
            db: &self.driver.client.database(&self.expired),
            slot: self.policy.calendar.parse(&self.expired).unwrap(),
            may_be_early: false,
            store: Some(&self.driver.store),
            authority: self,
            clock: &self.driver.clock,
            events: &Events::new(drop),
            progress: &Progress::default(),
        };
        let cleared = Box::pin(retirement.prepare()).await?.unwrap();
        tokio::time::sleep(delay).await;
        cleared.delete().await
    }

    /// Tries until the box is gone, as the operator would.
    pub async fn finish_retiring(&self) {
        let mut failures = Vec::new();
        while self.is_live().await {
            assert!(failures.len() < 4, "{} stays: {failures:#?}", self.expired);
            if let Err(error) = self.retire().await {
                failures.push((error, self.pass().await));
            }
        }
    }

    /// By the list, since the database itself can answer 200 or 500 just after its deletion.
    pub async fn is_live(&self) -> bool {
        self.driver.couch.has_database(&self.expired).await
    }
}
