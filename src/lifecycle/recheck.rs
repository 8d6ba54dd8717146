//! The last checks, and the only place that deletes a database.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};

use super::copies::{self, Copies};
use super::retire::{Authority, Due, Retirement};
use super::{Error, EventKind, Events, grace, seal};
use crate::archive::{Snapshot, Verified};
use crate::clock::Clock;
use crate::couch::Database;
use crate::store::Store;

/// What the box must still be equal to.
pub(super) enum Evidence<'a> {
    Archive(Box<Verified>, &'a Store),
    /// Under `DeleteWithoutArchive`: the box as it was when it was last known to be quiet.
    Unchanged(Box<Snapshot>),
}

/// Leave to delete one database, once, at once. Only the recheck makes one.
#[must_use]
pub struct Cleared<'a> {
    db: &'a Database,
    evidence: Evidence<'a>,
    clock: &'a Clock,
    events: &'a Events,
}

impl<'a, A: Authority> Retirement<'a, A> {
    /// Slow checks come first, so that the quick ones are as fresh as can be at the delete.
    pub(super) async fn recheck(
        &self,
        before: &Due,
        evidence: Evidence<'a>,
    ) -> Result<Cleared<'a>, Error> {
        let (db, bulk) = (self.db, self.db.background());
        // Internal replication takes a moment to bring the seal itself to every copy.
        let copies = (|| copies::compare(&bulk))
            .retry(ConstantBuilder::new().with_delay(Duration::from_secs(1)))
            .when(|error| matches!(error, Error::CopiesDisagree(_)))
            .await?;

        let latest = match Snapshot::take(&bulk).await {
            Err(error) if error.is_source_changed() => return Err(Error::changed(db, error)),
            latest => latest?,
        };
        let kept = match &evidence {
            Evidence::Archive(verified, _) => verified.snapshot(),
            Evidence::Unchanged(snapshot) => snapshot,
        };
        if let Some(difference) = kept.difference(&latest) {
            return Err(Error::changed(db, difference));
        }
        if let Evidence::Archive(verified, store) = &evidence
            && !verified.objects_exist(store).await?
        {
            return Err(Error::changed(db, "an object of its archive is gone"));
        }

        let now = self.still_due().await?;
        if now.retention.action != before.retention.action
            || now.retention.verify != before.retention.verify
        {
            return Err(Error::Withdrawn(
                "the retention's action or verification changed".into(),
            ));
        }
        if now.owned.marker.id != before.owned.marker.id
            || now.info.instance_start_time != before.info.instance_start_time
        {
            return Err(Error::changed(db, "it was recreated"));
        }
        let highest = grace::count(&now.info)
            .highest(now.owned.marker.retirement.highest)
            .documents;
        if copies == Copies::Agree {
            copies::check_nodes(db.couch()).await?;
        }
        if !seal::is_sealed(db).await? {
            return Err(Error::changed(db, "its seal was removed"));
        }
        if let Some(change) = latest.change_since(db).await? {
            return Err(Error::changed(db, change));
        }
        if copies == Copies::NotTold && latest.documents() < highest {
            let listed = latest.documents();
            return Err(Error::CopiesDisagree(format!(
                "the server lists {listed} documents, but it has shown {highest}"
            )));
        }
        if !self.authority.leads() {
            return Err(Error::Withdrawn("this process no longer leads".into()));
        }
        Ok(Cleared {
            db,
            evidence,
            clock: self.clock,
            events: self.events,
        })
    }
}

impl Cleared<'_> {
    /// Should not be cancelled, or the box may go without a receipt or an Event.
    pub async fn delete(self) -> Result<(), Error> {
        #[expect(
            clippy::disallowed_methods,
            reason = "holding `self` proves that the recheck passed"
        )]
        let outcome = self.db.delete_for_good().await;
        // The reply may be lost though the delete took effect. It is never sent again from here.
        if let Err(error) = outcome
            && !matches!(self.db.info().await, Ok(None))
        {
            return Err(error.into());
        }
        let name = self.db.name();
        let Evidence::Archive(verified, store) = &self.evidence else {
            self.events
                .emit(EventKind::Deleted, name, "was deleted without an archive");
            return Ok(());
        };
        let receipt = verified.store_receipt(store, self.clock.now()).await;
        let id = &verified.manifest().id;
        self.events.emit(
            EventKind::Deleted,
            name,
            format_args!("was deleted; its archive is {id} in {store}"),
        );
        if let Err(error) = receipt {
            self.events.emit(
                EventKind::ReceiptNotStored,
                name,
                format_args!("has a whole archive, but no receipt of its deletion: {error}"),
            );
        }
        Ok(())
    }
}
