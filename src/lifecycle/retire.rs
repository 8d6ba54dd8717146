//! Takes an expired, quiet box through sealing, archiving and verifying, up to the last recheck.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::copies::{self, Copies};
use super::observe::read_box;
use super::owned::OwnedBox;
use super::recheck::{Cleared, Evidence};
use super::seal::{self, Seal};
use super::{Error, EventKind, Events, grace};
use crate::archive::{self, Snapshot, Verified};
use crate::calendar::Slot;
use crate::clock::Clock;
use crate::couch::{Database, DatabaseInfo};
use crate::marker::{HighestCount, Marker};
use crate::plan::{
    Circumstances, Now, Policy, Retention, Standing, Verification, describe, standing,
};
use crate::progress::Progress;
use crate::store::Store;

/// Writes that passed validation before the seal can commit after it, slow uploads above all.
const LONGEST_SETTLING: Duration = Duration::from_secs(120);

/// Says whether a box may still be retired. Its answers must not come from a cache.
pub trait Authority: Sync {
    /// The collection as it stands now. [`Error::Withdrawn`] if it is gone, is suspended, has
    /// moved to another server or store, or is no longer this process's to run.
    fn mandate(&self) -> impl Future<Output = Result<Mandate, Error>> + Send;

    /// Whether this process leads at this instant.
    fn leads(&self) -> bool;
}

pub struct Mandate {
    pub policy: Policy,
    /// The databases that a TimeBoxRestore asks for.
    pub restores: BTreeSet<String>,
}

pub struct Retirement<'a, A> {
    pub db: &'a Database,
    pub slot: Slot,
    /// Whether the budget wants the box gone inside `keep`. Its marker may hold an older choice.
    pub may_be_early: bool,
    /// Where archives go. Needed by the actions that archive.
    pub store: Option<&'a Store>,
    pub authority: &'a A,
    pub clock: &'a Clock,
    pub events: &'a Events,
    pub progress: &'a Progress,
}

/// A box that was found expired and quiet a moment ago.
pub(super) struct Due {
    pub owned: OwnedBox,
    pub info: DatabaseInfo,
    pub policy: Policy,
    pub retention: Retention,
    /// Whether it is inside `keep`, and due only for the budget's sake.
    pub is_early: bool,
}

impl Due {
    pub async fn note_count_of(&mut self, snapshot: &Snapshot) -> Result<(), Error> {
        let seen = HighestCount {
            documents: snapshot.documents(),
            purges: snapshot.purges(),
        };
        self.owned.note_count(seen).await
    }
}

impl<'a, A: Authority> Retirement<'a, A> {
    /// Everything before the delete. It may be dropped at any point and run again.
    /// `None` when the retention's action keeps the box.
    pub async fn prepare(&self) -> Result<Option<Cleared<'a>>, Error> {
        let mut due = self.still_due().await?;
        let outcome = match due.retention.action.deletes() {
            true => self.clear_for_deletion(&mut due).await.map(Some),
            false => self.archive_only(&mut due).await.map(|()| None),
        };
        if let Err(Error::Changed { what, .. }) = &outcome {
            self.start_over(due.owned, what).await?;
        }
        outcome
    }

    /// Steps 1 and 2, by the live resources, both clocks and the stored marker.
    pub(super) async fn still_due(&self) -> Result<Due, Error> {
        let Mandate { policy, restores } = self.authority.mandate().await?;
        let found = read_box(self.db, self.slot, None, Some(false)).await?;
        let (state, info) = found.ok_or_else(|| Error::Withdrawn("the database is gone".into()))?;
        let now = Now {
            server: self.db.couch().time().await?,
            operator: self.clock.now(),
        };
        let archive = self.store.map(Store::to_string);
        let standing = standing(
            &policy,
            &state,
            &Circumstances {
                now,
                restores,
                early: None,
                archive,
            },
        );
        match (&standing, &state.marker, &policy.retention) {
            (Standing::Due { early: true, .. }, ..) if !self.may_be_early => {
                Err(Error::Withdrawn("it is inside keep again".into()))
            }
            (Standing::Due { early, .. }, Some(marker), Some(retention)) if !policy.suspend => {
                let owned = OwnedBox {
                    db: self.db.clone(),
                    marker: marker.clone(),
                };
                Ok(Due {
                    owned,
                    info,
                    retention: retention.clone(),
                    is_early: *early,
                    policy,
                })
            }
            (Standing::Unmanaged { .. } | Standing::Adoptable, ..) => {
                Err(Error::changed(self.db, "its marker was replaced"))
            }
            _ => Err(Error::Withdrawn(describe(&policy, &state, &standing))),
        }
    }

    async fn archive_only(&self, due: &mut Due) -> Result<(), Error> {
        let store = self.working_store().await?;
        self.archive(due, store).await?;
        due.owned
            .update(|marker| marker.retirement.archived_to = Some(store.to_string()))
            .await
    }

    async fn clear_for_deletion(&self, due: &mut Due) -> Result<Cleared<'a>, Error> {
        // A box stays writable for as long as it is plain that it could not be deleted. Sealing
        // also writes back the `_security` that it read, which must not be a stale copy's.
        let copies = copies::compare(self.db).await?;
        let (evidence, settled_at) = if due.retention.action.archives() {
            let store = self.working_store().await?;
            let (seal, settled_at) = self.seal(due).await?;
            // Copies take the seal at different moments, so one may accept a probe that the others
            // refuse. Until it has spread, their differing counts would pass for a write.
            if copies.are_several() {
                copies::compare(self.db).await?;
            } else if copies == Copies::NotTold && seal.let_probe_in {
                self.wait_until(settled_at).await;
            }
            let verified = self.archive(due, store).await?;
            due.note_count_of(verified.snapshot()).await?;
            (Evidence::Archive(Box::new(verified), store), settled_at)
        } else {
            // Nothing would keep a write that slips in around the seal, so any write must show.
            let snapshot = Snapshot::take(&self.db.background()).await?;
            self.require_quiet(due).await?;
            let (_, settled_at) = self.seal(due).await?;
            (Evidence::Unchanged(Box::new(snapshot)), settled_at)
        };
        self.wait_until(settled_at).await;
        self.progress.start("rechecking", None);
        self.recheck(due, evidence, copies).await
    }

    async fn wait_until(&self, settled_at: Instant) {
        self.progress.start("waiting", None);
        tokio::time::sleep_until(settled_at).await;
    }

    async fn working_store(&self) -> Result<&'a Store, Error> {
        let store = self
            .store
            .ok_or_else(|| Error::Withdrawn("the collection names no archive".into()))?;
        store.probe().await?;
        Ok(store)
    }

    /// Also gives when the box will have settled, counted from now: an earlier process's word that
    /// the seal held does not count.
    async fn seal(&self, due: &mut Due) -> Result<(Seal, Instant), Error> {
        self.progress.start("sealing", None);
        due.owned.confirm().await?;
        let was_sealed = due.owned.marker.retirement.sealed && seal::is_sealed(self.db).await?;
        if !was_sealed {
            self.require_quiet(due).await?;
        }
        let seen = grace::count(&due.info);
        let is_first = !was_sealed && seal::was_never_sealed(self.db).await?;
        let marked = due.owned.update(|Marker { retirement, .. }| {
            retirement.sealed = true;
            retirement.sealed_early = due.is_early;
            retirement.highest = Some(seen.highest(retirement.highest));
            if is_first {
                retirement.before_seal = retirement.highest;
            }
        });
        marked.await?;
        due.owned.honour_pin().await?;
        let seal = seal::seal(self.db, due.info.partitioned).await?;
        let count = |marker: &mut Marker| marker.retirement.count_seal(seal.new_documents);
        due.owned.update(count).await?;
        due.owned.honour_pin().await?;
        match seal.is_proven {
            true if was_sealed => {}
            true => self.events.emit(EventKind::Sealed, self.db.name(), "is sealed, and refuses writes"),
            false => self.events.emit(
                EventKind::SealUnproven,
                self.db.name(),
                "is sealed, but not every shard was seen to refuse a write; any write still stops its deletion",
            ),
        }
        let grace_period = due.retention.grace_period.to_std().unwrap_or_default();
        Ok((seal, Instant::now() + grace_period.min(LONGEST_SETTLING)))
    }

    pub(super) async fn require_quiet(&self, due: &Due) -> Result<(), Error> {
        let was_written = match (&due.owned.marker.retirement.quiet, self.db.info().await?) {
            (Some(quiet), Some(info))
                if info.copies == Some(1) || due.retention.action.archives() =>
            {
                grace::was_written(self.db, quiet, &info).await?
            }
            // Each copy numbers its own writes, so another's number can match by chance. With no
            // archive to catch that write, it is better to be misled by a feed that rewinds.
            (Some(quiet), Some(_)) => grace::feed_shows_write(self.db, quiet).await?,
            _ => true,
        };
        match was_written {
            true => Err(Error::changed(self.db, "a document was written")),
            false => Ok(()),
        }
    }

    async fn archive(&self, due: &Due, store: &Store) -> Result<Verified, Error> {
        let calendar = &due.policy.calendar;
        let options = archive::Options {
            period: Some((calendar.start(self.slot), calendar.end(self.slot))),
            compare: due.retention.verify == Verification::Compare,
            now: self.clock.now(),
        };
        let verified = match archive::ensure(self.db, store, options, self.progress).await {
            Err(error) if error.is_source_changed() => return Err(Error::changed(self.db, error)),
            verified => verified?,
        };
        let (name, manifest) = (self.db.name(), verified.manifest());
        self.events.emit(
            EventKind::Archived,
            name,
            format_args!("is archived and verified in {store} as {}", manifest.id),
        );
        if !manifest.omissions.is_empty() {
            let omitted = itertools::join(&manifest.omissions, ", ");
            self.events.emit(
                EventKind::ArchiveIncomplete,
                name,
                format_args!("was archived without what the server refuses to show: {omitted}"),
            );
        }
        Ok(verified)
    }

    /// Back to step 1. The seal is ours to remove even if the marker was lost, unless the box now
    /// has another owner, who may have sealed it.
    async fn start_over(&self, mut owned: OwnedBox, why: &str) -> Result<(), Error> {
        let marker = self.db.marker().await?;
        let owner = marker.as_ref().and_then(|marker| marker.owner.as_ref());
        if owner.is_some_and(|owner| Some(owner) != owned.marker.owner.as_ref())
            || self.db.info().await?.is_none()
        {
            return Ok(());
        }
        // The grace period ends before the seal does, so that a crash in between cannot skip it.
        if marker.is_some_and(|marker| marker.id == owned.marker.id) {
            match owned.update(|marker| marker.retirement.quiet = None).await {
                // It was pinned, which ends the grace period too.
                Err(Error::Changed { .. }) => {}
                outcome => outcome?,
            }
        }
        if seal::unseal(self.db).await? {
            self.events.emit(
                EventKind::Unsealed,
                self.db.name(),
                format_args!("accepts writes again, and was not deleted: {why}"),
            );
        }
        Ok(())
    }
}
