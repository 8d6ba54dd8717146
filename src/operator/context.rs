//! What all workers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::{Mutex, RwLock};

use super::Settings;
use super::connections::{Connection, Connections};
use super::events::Recorder;
use super::forecast::Sightings;
use super::leader::Leadership;
use super::metrics::Metrics;
use super::problem::Problem;
use super::world::{Collection, World};
use crate::api::resolve::{IdentityNamespaces, Resolver};
use crate::api::schema;
use crate::plan::{Need, Want, wants};

/// Whatever is only glanced at on each resync is examined in full once in this many.
pub const RESYNCS_PER_FULL_CHECK: u32 = 8;

pub struct Context {
    pub client: kube::Client,
    pub settings: Settings,
    pub resolver: Resolver,
    pub leadership: Arc<Leadership>,
    pub world: RwLock<World>,
    pub connections: Connections,
    pub sightings: Sightings,
    pub recorder: Recorder,
    pub metrics: Metrics,
    /// Read-locked during each delete, so that a shutdown can let it finish.
    pub deleting: tokio::sync::RwLock<()>,
    outdated_crds: Mutex<Option<Problem>>,
    is_synced: AtomicBool,
}

/// A collection that works on a server.
pub struct Peer {
    pub collection: Arc<Collection>,
    pub budget: u32,
}

impl Context {
    pub fn new(client: kube::Client, settings: Settings, leadership: Arc<Leadership>) -> Self {
        let identity = IdentityNamespaces::Only(settings.identity_namespaces.clone());
        let mut resolver = Resolver::new(client.clone(), identity);
        resolver.timeout = settings.request_timeout;
        if let Some(file) = &settings.token_file {
            resolver.token_files = vec![file.clone()];
        }
        Self {
            resolver,
            recorder: Recorder::new(client.clone()),
            client,
            settings,
            leadership,
            world: RwLock::default(),
            connections: Connections::default(),
            sightings: Sightings::default(),
            metrics: Metrics::default(),
            deleting: tokio::sync::RwLock::default(),
            outdated_crds: Mutex::default(),
            is_synced: AtomicBool::default(),
        }
    }

    pub fn now(&self) -> DateTime<Utc> {
        self.settings.clock.now()
    }

    pub fn set_synced(&self) {
        self.is_synced.store(true, Relaxed);
    }

    /// A standby is ready too, or a rolling update would never finish.
    pub fn is_ready(&self) -> bool {
        match self.leadership.holds() {
            true => self.is_synced.load(Relaxed),
            false => self.leadership.reaches_lease(),
        }
    }

    /// The time to the next routine look, spread so that many workers do not look at once.
    pub fn resync(&self) -> Duration {
        self.settings.resync.mul_f32(rand::random_range(0.8..1.0))
    }

    /// The pause after this many failures in a row. It grows to `most_resyncs` resync intervals.
    pub fn backoff(&self, failures: u32, most_resyncs: u32) -> Duration {
        let resync = self.settings.resync;
        (resync / 64 * (1 << failures.min(16))).min(resync * most_resyncs)
    }

    /// The collection's connection. `None` until its account's worker has tried the latest spec.
    pub fn connection(&self, collection: &Collection) -> Result<Option<Arc<Connection>>, Problem> {
        let account = self.world.read().account_of(collection)?;
        let outcome = self.connections.outcome(&collection.account, &account);
        outcome
            .transpose()
            .map_err(|problem| problem.about(format_args!("CouchAccount {}", collection.account)))
    }

    /// Every collection on the same server, through whichever account.
    pub fn peers(&self, connection: &Connection) -> Vec<Peer> {
        let budgets = self.connections.budgets_beside(connection);
        let world = self.world.read();
        let collections = world
            .collections
            .values()
            .filter_map(|entry| entry.spec.clone().ok());
        let admitted = collections.filter(|collection| world.account_of(collection).is_ok());
        admitted
            .filter_map(|collection| {
                Some(Peer {
                    budget: *budgets.get(&collection.account)?,
                    collection,
                })
            })
            .collect()
    }

    /// Every database that `peers` and their restores want.
    pub fn wants<'a>(&self, peers: impl IntoIterator<Item = &'a Peer>) -> Vec<Want> {
        let (now, world) = (self.now(), self.world.read());
        let mut all = Vec::new();
        for Peer { collection, budget } in peers {
            let policy = &collection.policy;
            all.extend(wants(policy, *budget, now));
            let restores = world
                .restored_databases(&collection.key, now)
                .into_iter()
                .filter(|_| !policy.suspend);
            all.extend(restores.filter_map(|name| {
                let due = policy.calendar.start(policy.calendar.parse(&name)?);
                Some(Want {
                    need: Need::Restore,
                    due,
                    name,
                    budget: *budget,
                })
            }));
        }
        all
    }

    /// As last checked. Deleting asks again.
    pub fn outdated_crds(&self) -> Option<Problem> {
        self.outdated_crds.lock().clone()
    }

    /// An old CRD drops the fields that it does not know, and one of them could be a hold.
    pub async fn read_outdated_crds(&self) -> Result<Option<Problem>, Problem> {
        let missing = schema::missing_fields(&self.client).await?;
        let problem = (!missing.is_empty()).then(|| {
            let message = format!(
                "the installed CRDs lack {}, so nothing is retired; apply the output of `timebox crds`, then your resources again",
                missing.join(", ")
            );
            Problem::new("CrdOutdated", message)
        });
        if std::mem::replace(&mut *self.outdated_crds.lock(), problem.clone()) != problem {
            self.world.read().wake_collections(|_, _| true);
        }
        Ok(problem)
    }

    pub async fn check_crds(self: Arc<Self>) {
        loop {
            let resyncs = match self.read_outdated_crds().await {
                Ok(None) => RESYNCS_PER_FULL_CHECK,
                Ok(Some(problem)) | Err(problem) => {
                    tracing::warn!("{problem}");
                    1
                }
            };
            tokio::time::sleep(self.settings.resync * resyncs).await;
        }
    }
}
