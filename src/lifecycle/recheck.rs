//! The last checks, and the only place that deletes a database.

use std::time::{Duration, Instant};

use super::copies::{self, Copies, Look};
use super::retire::{Authority, Due, Retirement};
use super::{Error, EventKind, Events, grace, seal};
use crate::archive::{Snapshot, Verified};
use crate::clock::Clock;
use crate::couch::Database;
use crate::marker::MARKER_ID;
use crate::store::Store;

/// An answer that was long on its way may be out of date, so slower checks are made again.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// Thousands of `_local` documents make every look slow, and must not leave the rest out of date.
const LAST_LOOKS: [Look; 3] = [Look::Whole, Look::Whole, Look::WithoutLocals];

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
    lapses_at: Instant,
    clock: &'a Clock,
    events: &'a Events,
}

impl<'a, A: Authority> Retirement<'a, A> {
    /// Slow checks come first, so that the quick ones are as fresh as can be at the delete.
    pub(super) async fn recheck(
        &self,
        before: &mut Due,
        evidence: Evidence<'a>,
        copies: Copies,
    ) -> Result<Cleared<'a>, Error> {
        let db = self.db;
        let copies = copies::compare(db).await?.told_like(&copies)?;
        let latest = match Snapshot::take(db).await {
            Err(error) if error.is_source_changed() => return Err(Error::changed(db, error)),
            latest => latest?,
        };
        before.note_count_of(&latest).await?;
        let kept = match &evidence {
            Evidence::Archive(verified, _) => verified.snapshot(),
            Evidence::Unchanged(snapshot) => snapshot,
        };
        if let Some(difference) = kept.difference(&latest) {
            return Err(Error::changed(db, difference));
        }
        match &evidence {
            Evidence::Archive(verified, store) => {
                if !verified.objects_exist(store).await? {
                    return Err(Error::changed(db, "an object of its archive is gone"));
                }
            }
            // The snapshot may hold a write that the copy which answered before the seal lacked.
            Evidence::Unchanged(_) => self.require_quiet(before).await?,
        }

        for look in LAST_LOOKS {
            let began = Instant::now();
            self.last_look(look, before, &latest, &copies).await?;
            if began.elapsed() < FRESH_FOR {
                break;
            }
        }
        if !self.authority.leads() {
            return Err(Error::Withdrawn("this process no longer leads".into()));
        }
        Ok(Cleared {
            db,
            evidence,
            lapses_at: Instant::now() + FRESH_FOR,
            clock: self.clock,
            events: self.events,
        })
    }

    /// The quick checks. The database's contents come last, since a missed write cannot be undone.
    async fn last_look(
        &self,
        look: Look,
        before: &Due,
        latest: &Snapshot,
        copies: &Copies,
    ) -> Result<(), Error> {
        let db = self.db;
        let mut now = self.still_due().await?;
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
        now.owned.note_count(grace::count(&now.info)).await?;
        // After the last write of the marker. A later pin shows in the marker, which is read below.
        now.owned.honour_pin().await?;
        // The node that answers below may have been away, and have missed a write.
        copies.confirm(db, look).await?;
        if !seal::is_sealed(db).await? {
            return Err(Error::changed(db, "its seal was removed"));
        }
        let change = match look {
            Look::Whole => latest.change_since(db).await?,
            Look::WithoutLocals => latest.quick_change_since(db).await?,
        };
        if let Some(change) = change {
            return Err(Error::changed(db, change));
        }
        let listed = latest.documents();
        let highest = now
            .owned
            .marker
            .retirement
            .highest
            .map_or(0, |count| count.documents);
        if *copies == Copies::NotTold && listed < highest {
            return Err(Error::CopiesDisagree(format!(
                "the server lists {listed} documents, but it has shown {highest}; if you are sure that none is missing, remove retirement.highest from {MARKER_ID}"
            )));
        }
        Ok(())
    }
}

impl Cleared<'_> {
    /// Should not be cancelled, or the box may go without a receipt or an Event.
    pub async fn delete(self) -> Result<(), Error> {
        #[expect(
            clippy::disallowed_methods,
            reason = "holding `self` proves that the recheck passed"
        )]
        let outcome = self.db.delete_for_good(self.lapses_at).await;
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
