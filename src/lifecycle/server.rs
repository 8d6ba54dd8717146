//! What all the collections on one server share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Error;
use crate::couch::{CreateOptions, Database};
use crate::plan::{Want, grant};

#[derive(Debug, Default)]
pub struct Server {
    creating: Mutex<()>,
    boxes: parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl Server {
    /// Creates `db` if the budget has a slot for it once everything more urgent in `wants` has
    /// one. Says whether it was missing.
    pub async fn create(
        &self,
        db: &Database,
        options: CreateOptions,
        wants: &[Want],
    ) -> Result<bool, Error> {
        // The count must not change between reading it and acting on it.
        let _creating = self.creating.lock().await;
        let existing = db.couch().database_names().await?;
        let name = db.name().to_owned();
        if existing.contains(&name) {
            return Ok(false);
        }
        if !grant(wants, &existing).contains(db.name()) {
            let budget = wants
                .iter()
                .filter(|want| want.name == name)
                .map(|want| want.budget)
                .max();
            return Err(Error::BudgetFull {
                name,
                count: existing.len(),
                budget: budget.unwrap_or_default(),
            });
        }
        match db.create(options).await {
            Err(refusal) if db.couch().is_cloudant() && refusal.status() == Some(403) => {
                Err(Error::CapReached { name, refusal })
            }
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// The marker has no compare-and-swap, so only one task at a time may change a box.
    pub async fn lock_box(&self, name: &str) -> OwnedMutexGuard<()> {
        self.box_lock(name).lock_owned().await
    }

    pub fn try_lock_box(&self, name: &str) -> Option<OwnedMutexGuard<()>> {
        self.box_lock(name).try_lock_owned().ok()
    }

    fn box_lock(&self, name: &str) -> Arc<Mutex<()>> {
        let mut locks = self.boxes.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(name).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(name.to_owned(), Arc::downgrade(&lock));
        lock
    }
}
