//! Marks and provisions a box from a database that is being split into the collection.

use super::design::{Note, Sync, stored};
use super::owned::OwnedBox;
use super::provision::{claim, secure};
use super::{Error, Inheritance};
use crate::couch::Database;
use crate::marker::{Marker, Pin};
use crate::plan::{BoxState, DesignSource, Policy, Timing};

/// A box of the collection that is filled from outside it.
#[derive(Clone, Debug)]
pub struct SeededBox(OwnedBox);

impl SeededBox {
    /// Makes the box the collection's, which the caller has found that it may. `change` is part
    /// of the same write, so that the operator never sees the box without it.
    pub async fn claim(
        db: Database,
        state: &BoxState,
        policy: &Policy,
        change: impl Fn(&mut Marker),
    ) -> Result<Self, Error> {
        let marker = match &state.marker {
            Some(marker) if marker.owner.as_ref() == Some(&policy.owner) => marker.clone(),
            _ => claim(&db, state, policy, &change).await?,
        };
        let mut owned = OwnedBox { db, marker };
        owned.update(change).await?;
        if owned.marker.pin == Some(Pin::Cli) {
            owned
                .db
                .update_pin_record(|record| record.pinned = true)
                .await?;
        }
        Ok(Self(owned))
    }

    pub fn database(&self) -> &Database {
        &self.0.db
    }

    pub async fn update(&mut self, change: impl Fn(&mut Marker)) -> Result<(), Error> {
        self.0.update(change).await
    }

    /// Copies the design docs and `_security`, but over nothing that somebody else wrote.
    pub async fn provision(
        &mut self,
        policy: &Policy,
        from: &Inheritance,
    ) -> Result<Vec<Note>, Error> {
        let owned = &mut self.0;
        owned.confirm().await?;
        let info = owned.db.info().await?;
        let info = info.ok_or_else(|| Error::changed(&owned.db, "it is gone"))?;
        // The operator would put a declared version back, and the two would take turns.
        let taken = match policy.design_source {
            DesignSource::CopyForward => Default::default(),
            _ => stored(&owned.db).await?,
        };
        let mut sync = Sync::start(owned, &info).await?;
        sync.apply(&from.design_docs, |id| !taken.contains_key(id))
            .await?;
        let (written, mut notes) = sync.finish().await?;
        let security = secure(owned, policy, Timing::Current, Some(from), &mut notes).await?;
        let finished = owned.update(|marker| {
            let progress = &mut marker.provisioning;
            progress.complete = true;
            progress.design_docs = written.clone();
            progress.security = security.clone().or(progress.security.take());
        });
        finished.await?;
        Ok(notes)
    }
}
