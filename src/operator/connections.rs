//! Each account's client, and what its collections share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::problem::Problem;
use super::turnstile::Turnstile;
use super::world::{Account, Key};
use crate::couch::Couch;
use crate::lifecycle::Server;
use crate::plan::Offer;

/// Lasts while an account's settings do, a change of credentials aside.
pub struct Connection {
    pub couch: Couch,
    /// Shared with every other account that has the same URL.
    pub server: Arc<Server>,
    pub turnstile: Arc<Turnstile>,
    pub board: Mutex<Board>,
}

/// What an account's workers tell each other.
#[derive(Default)]
pub struct Board {
    /// The server's databases at the account's last look.
    pub names: Arc<BTreeSet<String>>,
    pub offers: BTreeMap<Key, Offer>,
    /// The boxes last chosen to retire early. `None` while an offer was missing.
    pub early: Option<BTreeSet<String>>,
    /// The collections that wait for a free slot.
    pub waiting: BTreeSet<Key>,
}

#[derive(Default)]
pub struct Connections {
    accounts: Mutex<BTreeMap<Key, Attempt>>,
    servers: Mutex<BTreeMap<String, Weak<Server>>>,
}

/// An account worker's latest try.
#[derive(Clone)]
pub struct Attempt {
    pub account: Arc<Account>,
    /// Kept through an outage, so that the account's collections keep their place in the budget.
    pub connection: Option<Arc<Connection>>,
    pub problem: Option<Problem>,
    /// Asks the worker to count the databases again.
    pub recount: Arc<Notify>,
}

impl Connections {
    /// `couch` must have discovered its server.
    pub fn connect(&self, couch: Couch) -> Arc<Connection> {
        let mut servers = self.servers.lock();
        servers.retain(|_, server| server.strong_count() > 0);
        // Not by uuid: anyone can read it, and installs copy it from each other's values.
        let known = servers.entry(couch.identity().url).or_default();
        let server = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&server);
        Arc::new(Connection {
            couch,
            server,
            turnstile: Arc::default(),
            board: Mutex::default(),
        })
    }

    /// Says whether the account's users would see a difference.
    pub fn record(&self, key: &Key, attempt: Attempt) -> bool {
        let seen_as = |attempt: &Attempt| {
            let reason = attempt.problem.as_ref().map(|problem| {
                (
                    problem.reason,
                    (!problem.is_outage()).then(|| problem.message.clone()),
                )
            });
            (
                Arc::as_ptr(&attempt.account),
                attempt.connection.as_ref().map(Arc::as_ptr),
                reason,
            )
        };
        let before = self.accounts.lock().insert(key.clone(), attempt.clone());
        before.as_ref().map(seen_as) != Some(seen_as(&attempt))
    }

    /// Called by a worker that ends, whose successor may already have begun.
    pub fn forget(&self, key: &Key, recount: &Arc<Notify>) {
        self.accounts
            .lock()
            .retain(|other, attempt| other != key || !Arc::ptr_eq(&attempt.recount, recount));
    }

    pub fn outcome(
        &self,
        key: &Key,
        account: &Arc<Account>,
    ) -> Option<Result<Arc<Connection>, Problem>> {
        let attempt = self
            .accounts
            .lock()
            .get(key)
            .filter(|attempt| Arc::ptr_eq(&attempt.account, account))?
            .clone();
        attempt.problem.map(Err).or(attempt.connection.map(Ok))
    }

    /// The budget of each account that has signed in to the same server. One that only names the
    /// server's URL must not be able to claim names or slots on it.
    pub fn budgets_beside(&self, connection: &Connection) -> BTreeMap<Key, u32> {
        let budget = |attempt: &Attempt| {
            let other = attempt
                .connection
                .as_ref()
                .filter(|other| Arc::ptr_eq(&other.server, &connection.server))?;
            Some(attempt.account.0.max_databases(&other.couch))
        };
        self.accounts
            .lock()
            .iter()
            .filter_map(|(key, attempt)| Some((key.clone(), budget(attempt)?)))
            .collect()
    }

    pub fn recount(&self, account: &Key) {
        if let Some(attempt) = self.accounts.lock().get(account) {
            attempt.recount.notify_one();
        }
    }
}
