//! Leader election by Lease.
//!
//! No process compares its clock with another's. A leader stops `RENEW_DEADLINE` after it sent its
//! last renewal, and a candidate waits the longer `LEASE_DURATION` after it saw that renewal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Settings;
use super::problem::{Problem, kubernetes};

const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Short enough for a second try within the deadline.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Leadership {
    leases: Api<Lease>,
    name: String,
    identity: String,
    until: Mutex<Option<Instant>>,
    reaches_lease: AtomicBool,
}

impl Leadership {
    pub fn holds(&self) -> bool {
        self.until
            .lock()
            .is_some_and(|until| Instant::now() < until)
    }

    /// Asks the API server as well.
    pub async fn confirm(&self) -> Result<bool, Problem> {
        Ok(self
            .read()
            .await?
            .is_some_and(|lease| self.is_holder(&lease))
            && self.holds())
    }

    pub fn resign(&self) {
        *self.until.lock() = None;
    }

    /// Whether a standby could take over.
    pub fn reaches_lease(&self) -> bool {
        self.reaches_lease.load(Relaxed)
    }

    async fn read(&self) -> Result<Option<Lease>, Problem> {
        kubernetes("read the Lease", self.leases.get_opt(&self.name)).await
    }

    fn is_holder(&self, lease: &Lease) -> bool {
        holder(lease) == Some(&self.identity)
    }
}

pub struct Elector {
    leadership: Arc<Leadership>,
    /// The Lease as last written. `None` when a failed write has left its version in doubt.
    written: Option<Lease>,
}

impl Elector {
    pub fn new(client: &kube::Client, settings: &Settings) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "timebox".into());
        let leadership = Leadership {
            leases: Api::namespaced(client.clone(), &settings.lease_namespace),
            name: format!("timebox-{}", settings.instance),
            identity: format!("{host}_{}", uuid::Uuid::new_v4()),
            until: Mutex::default(),
            reaches_lease: AtomicBool::default(),
        };
        Self {
            leadership: Arc::new(leadership),
            written: None,
        }
    }

    pub fn leadership(&self) -> Arc<Leadership> {
        self.leadership.clone()
    }

    pub async fn acquire(&mut self) {
        let mut last_seen = None;
        let mut last_problem = None;
        loop {
            let outcome = self.try_acquire(&mut last_seen).await;
            self.leadership
                .reaches_lease
                .store(outcome.is_ok(), Relaxed);
            match &outcome {
                Ok(true) => return tracing::info!(lease = self.leadership.name, "leading"),
                Err(problem) if last_problem.as_ref() != Some(problem) => {
                    tracing::warn!("{problem}")
                }
                _ => {}
            }
            last_problem = outcome.err();
            sleep(POLL_INTERVAL).await;
        }
    }

    /// `last_seen` is the version of another's Lease, and when it first showed.
    async fn try_acquire(
        &mut self,
        last_seen: &mut Option<(Option<String>, Instant)>,
    ) -> Result<bool, Problem> {
        let lease = self.leadership.read().await?;
        let is_free = match &lease {
            Some(lease) if holder(lease).is_none() || self.leadership.is_holder(lease) => true,
            Some(lease)
                if last_seen
                    .as_ref()
                    .is_none_or(|(version, _)| *version != lease.metadata.resource_version) =>
            {
                if last_seen.is_none() {
                    tracing::info!(leader = holder(lease), "standing by");
                }
                *last_seen = Some((lease.metadata.resource_version.clone(), Instant::now()));
                false
            }
            // Deleting a Lease does not stop its holder any sooner.
            _ => last_seen
                .as_ref()
                .is_none_or(|(_, since)| since.elapsed() >= LEASE_DURATION),
        };
        if is_free {
            let mut lease = lease.unwrap_or_else(|| Lease {
                metadata: ObjectMeta {
                    name: Some(self.leadership.name.clone()),
                    ..ObjectMeta::default()
                },
                spec: None,
            });
            lease.spec = Some(LeaseSpec {
                holder_identity: Some(self.leadership.identity.clone()),
                lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
                acquire_time: Some(MicroTime(Timestamp::now())),
                lease_transitions: Some(
                    lease
                        .spec
                        .and_then(|spec| spec.lease_transitions)
                        .map_or(0, |n| n.saturating_add(1)),
                ),
                ..LeaseSpec::default()
            });
            self.write(lease).await?;
        }
        Ok(is_free && self.leadership.holds())
    }

    /// Renews the Lease, and returns why it could not.
    pub async fn keep(&mut self) -> String {
        let mut why = "the process was not scheduled in time to renew it".to_owned();
        loop {
            let Some(deadline) = *self.leadership.until.lock() else {
                return why;
            };
            let attempt = async {
                sleep(if self.written.is_some() {
                    RENEW_INTERVAL
                } else {
                    POLL_INTERVAL / 4
                })
                .await;
                timeout(ATTEMPT_TIMEOUT, self.renew()).await
            };
            match timeout_at(deadline, attempt).await {
                // After a pause of the whole process, both can be ready at once.
                _ if Instant::now() >= deadline => return why,
                Err(_) => return why,
                Ok(Ok(Ok(true))) => {}
                Ok(Ok(Ok(false))) => return "it has another holder, or was deleted".into(),
                Ok(Ok(Err(problem))) => why = problem.message,
                Ok(Err(_)) => why = "Kubernetes did not answer in time".into(),
            }
        }
    }

    async fn renew(&mut self) -> Result<bool, Problem> {
        match self.own_lease().await? {
            Some(lease) => self.write(lease).await.map(|()| true),
            None => Ok(false),
        }
    }

    /// Lets a standby take over at once. Call it only after all work has stopped.
    pub async fn release(&mut self) {
        // A renewal may have been cut off after it took effect.
        self.written = None;
        let released = timeout(ATTEMPT_TIMEOUT, async {
            let Some(mut lease) = self.own_lease().await? else {
                return Ok(());
            };
            lease.spec.get_or_insert_default().holder_identity = None;
            let Leadership { leases, name, .. } = &*self.leadership;
            kubernetes(
                "release the Lease",
                leases.replace(name, &PostParams::default(), &lease),
            )
            .await
            .map(drop)
        });
        if let Ok(Err(problem)) = released.await {
            tracing::warn!("{problem}");
        }
    }

    async fn own_lease(&mut self) -> Result<Option<Lease>, Problem> {
        match self.written.take() {
            Some(lease) => Ok(Some(lease)),
            None => Ok(self
                .leadership
                .read()
                .await?
                .filter(|lease| self.leadership.is_holder(lease))),
        }
    }

    /// Conditional on the version that `lease` was read at, so only one of two candidates wins.
    async fn write(&mut self, mut lease: Lease) -> Result<(), Problem> {
        let sent = Instant::now();
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        let (Leadership { leases, name, .. }, params) = (&*self.leadership, PostParams::default());
        self.written = Some(match lease.metadata.resource_version {
            Some(_) => {
                kubernetes("update the Lease", leases.replace(name, &params, &lease)).await?
            }
            None => kubernetes("create the Lease", leases.create(&params, &lease)).await?,
        });
        *self.leadership.until.lock() = Some(sent + RENEW_DEADLINE);
        Ok(())
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}
