//! Decides whether a database may be restored into, and keeps its marker while it is.

use std::collections::BTreeMap;

use super::super::seal::unseal;
use super::{Done, Error};
use crate::archive::{self, Listing, locals};
use crate::couch::{CreateOptions, Database, DatabaseInfo};
use crate::marker::{Marker, Owner, Pin, PinRecord, RestoreRecord};
use crate::progress::Progress;

/// A database with more documents than this holds some that are not Timebox's own.
const MOST_OWN_RECORDS: u64 = 1000;

/// A request to restore into a database.
pub(super) struct Claim {
    /// Archive ids, or a file's fingerprint. Only a run with the same ones may carry on.
    pub sources: Vec<String>,
    /// For each archive of a box, the id in that box's marker.
    pub marker_ids: BTreeMap<String, String>,
    /// `None` creates it with the server's defaults, and takes it with any.
    pub create: Option<CreateOptions>,
    /// Whether the database has the name that it was archived under.
    pub is_own_name: bool,
    pub owner: Option<Owner>,
    pub pin: Pin,
}

/// A database whose marker says that this restore is under way.
pub(super) struct Target {
    pub db: Database,
    /// How far earlier runs had come.
    pub earlier: RestoreRecord,
    marker_id: String,
}

impl Claim {
    /// The database to fill, or why there is nothing to write.
    pub async fn make(self, db: &Database) -> Result<Result<Target, Done>, Error> {
        let refuse = |problem: String| {
            Err(Error::TargetNotEmpty {
                database: db.name().to_owned(),
                problem,
            })
        };
        if db.info().await?.is_none() {
            db.create(self.create.unwrap_or_default()).await?;
        }
        let marker = read_marker(db).await?;
        let present_owner = marker.as_ref().and_then(|marker| marker.owner.clone());
        let is_owned = self.owner.is_some() && present_owner == self.owner;
        let record = marker.as_ref().and_then(|marker| self.carry_on(marker));
        // A collection may have adopted a box that was restored without an owner.
        if let Some(other) =
            present_owner.filter(|_| !is_owned && (self.owner.is_some() || record.is_none()))
        {
            return refuse(format!("belongs to the collection {other}"));
        }
        if let (Some(record), Some(marker)) = (record, &marker) {
            let resumed = Marker {
                restore: Some(record.clone()),
                ..marker.clone()
            };
            if !record.complete {
                db.set_marker(&resumed).await?;
            }
            keep(db, &marker.id, self.owner, self.pin).await?;
            return Ok(match record.complete {
                true => Err(Done::AlreadyRestored),
                false => Ok(Target {
                    db: db.background(),
                    earlier: record,
                    marker_id: marker.id.clone(),
                }),
            });
        }

        let info = existing(db).await?;
        if has_held_documents(db, &info).await? {
            return match marker {
                Some(marker) if marker.is_restoring() => {
                    refuse("holds an unfinished restore from another source".into())
                }
                Some(marker) if is_owned && self.is_own_name => {
                    keep(db, &marker.id, None, self.pin).await?;
                    Ok(Err(Done::StillExisted))
                }
                _ if info.documents() == 0 => {
                    refuse("is not empty: it holds _local documents".into())
                }
                _ => refuse(format!(
                    "is not empty: it holds {} documents and {} deleted ones",
                    info.doc_count, info.doc_del_count
                )),
            };
        }
        if self
            .create
            .is_some_and(|wanted| wanted.partitioned != info.partitioned)
        {
            let (is, was) = if info.partitioned {
                ("is", "was not")
            } else {
                ("is not", "was")
            };
            return refuse(format!("{is} partitioned, and the archived database {was}"));
        }
        let start = RestoreRecord::starting(self.sources.clone());
        let fresh = Marker {
            pin: Some(self.pin),
            restore: Some(start.clone()),
            ..Marker::fresh(self.owner)
        };
        // Unsealed first: a later run finds the new marker, which knows of no seal.
        unseal(db).await?;
        db.set_marker(&fresh).await?;
        // After the marker, or a box that is still in use could pass for half restored.
        if fresh.pin == Some(Pin::Cli) {
            let begin =
                |record: &mut PinRecord| (record.pinned, record.restoring) = (true, self.sources);
            db.update_pin_record(begin).await?;
        }
        Ok(Ok(Target {
            db: db.background(),
            earlier: start,
            marker_id: fresh.id,
        }))
    }

    /// The record to go on from, if the marker's restore is this one or a part of it.
    fn carry_on(&self, marker: &Marker) -> Option<RestoreRecord> {
        let record = marker.restore.clone()?;
        if record.archives == self.sources {
            return Some(record);
        }
        let only_adds = record.archives.iter().all(|id| self.sources.contains(id));
        // `_local` documents are not written twice, so after them an added source must bring none
        // that the box lacks. That holds for an archive of the half-restored box itself.
        let is_in_the_box = |id: &String| {
            record.archives.contains(id) || self.marker_ids.get(id) == Some(&marker.id)
        };
        let is_in_time = !record.locals_done || self.sources.iter().all(is_in_the_box);
        (!record.complete && only_adds && is_in_time).then(|| RestoreRecord {
            archives: self.sources.clone(),
            parts_done: 0,
            ..record
        })
    }
}

impl Target {
    pub async fn record(&self, parts_done: u64) -> Result<(), Error> {
        self.update(|_, record| record.parts_done = parts_done)
            .await
    }

    pub async fn record_locals(&self) -> Result<(), Error> {
        self.update(|_, record| record.locals_done = true).await
    }

    pub async fn record_security(&self) -> Result<(), Error> {
        self.update(|_, record| record.security_done = true).await
    }

    pub async fn complete(&self) -> Result<(), Error> {
        // Left there, it would let a box that loses its marker be restored over.
        (self.db.update_pin_record(|record| record.restoring.clear())).await?;
        self.update(|marker, record| (record.complete, marker.provisioning.complete) = (true, true))
            .await
    }

    async fn update(
        &self,
        edit: impl FnOnce(&mut Marker, &mut RestoreRecord),
    ) -> Result<(), Error> {
        let mut marker = current_marker(&self.db, &self.marker_id).await?;
        let mut record = marker.restore.take().ok_or_else(|| replaced(&self.db))?;
        edit(&mut marker, &mut record);
        marker.restore = Some(record);
        Ok(self.db.set_marker(&marker).await?)
    }
}

/// Unseals and pins a box of `owner` that still exists, and says whether `db` is one. A box that
/// has never held a document, or is half restored, is not: it is a target to fill.
pub async fn pin_existing(db: &Database, owner: &Owner, pin: Pin) -> Result<bool, Error> {
    let marker = read_marker(db).await?;
    let Some(marker) =
        marker.filter(|marker| marker.owner.as_ref() == Some(owner) && !marker.is_restoring())
    else {
        return Ok(false);
    };
    let exists = marker.restore.is_some() || has_held_documents(db, &existing(db).await?).await?;
    if exists {
        keep(db, &marker.id, None, pin).await?;
    }
    Ok(exists)
}

/// Removes a box's pin, so that it retires as usual, and its seal, which no operator removes once
/// the box's marker or collection is gone. Gives the pin that it had, and whether it was sealed.
pub async fn release(db: &Database) -> Result<(Option<Pin>, bool), Error> {
    existing(db).await?;
    let was_sealed = unseal(db).await?;
    let recorded = db.pin_record().await?.pinned.then_some(Pin::Cli);
    let mut marker = db.marker().await?;
    let marked = marker.as_mut().and_then(|marker| marker.pin.take());
    let pin = recorded.or(marked);
    if let (Some(_), Some(mut marker)) = (&pin, marker) {
        // A grace period may have run behind a pin that the marker had lost.
        marker.retirement = marker.retirement.called_off();
        db.set_marker(&marker).await?;
    }
    (db.update_pin_record(|record| *record = PinRecord::default())).await?;
    Ok((pin, was_sealed))
}

/// The pin goes before the seal is lifted, since it is what stops a retirement that is under way.
async fn keep(db: &Database, marker_id: &str, owner: Option<Owner>, pin: Pin) -> Result<(), Error> {
    if pin == Pin::Cli {
        db.update_pin_record(|record| record.pinned = true).await?;
    }
    // Read again, so that a retirement which has not seen that record shows its seal here.
    let marker = &current_marker(db, marker_id).await?;
    let mut pinned = marker.clone();
    pinned.owner = pinned.owner.or(owner);
    // The end of a TimeBoxRestore must not release a box that a person is holding.
    if marker.pin != Some(Pin::Cli) {
        pinned.pin = Some(pin.clone());
    }
    // That retirement may yet write its seal, so the operator is left to strike the record of it.
    pinned.retirement = marker.retirement.called_off();
    pinned.retirement.sealed = marker.retirement.sealed;
    // A person's pin is only in the box, and an earlier try may have left it on too few copies.
    if pinned != *marker || pin == Pin::Cli {
        db.set_marker(&pinned).await?;
    }
    unseal(db).await?;
    Ok(())
}

/// The marker, with the record of an unfinished restore even if an operator that was adopting the
/// empty database has replaced the marker that held it.
async fn read_marker(db: &Database) -> Result<Option<Marker>, Error> {
    let mut marker = db.marker().await?;
    if let Some(Marker {
        restore: restore @ None,
        ..
    }) = &mut marker
    {
        let sources = db.pin_record().await?.restoring;
        *restore = (!sources.is_empty()).then(|| RestoreRecord::starting(sources));
    }
    Ok(marker)
}

async fn current_marker(db: &Database, id: &str) -> Result<Marker, Error> {
    let marker = db.marker().await?.filter(|marker| marker.id == id);
    marker.ok_or_else(|| replaced(db))
}

fn replaced(db: &Database) -> Error {
    Error::TargetReplaced(db.name().to_owned())
}

async fn existing(db: &Database) -> Result<DatabaseInfo, Error> {
    let info = db.info().await?;
    Ok(info.ok_or_else(|| archive::Error::NoDatabase(db.name().to_owned()))?)
}

/// A tombstone counts: it would hide or conflict with the restored document. So does a `_local`
/// document, which would be replaced.
async fn has_held_documents(db: &Database, info: &DatabaseInfo) -> Result<bool, Error> {
    let has_revisions = match info.documents() {
        0 => false,
        count @ ..=MOST_OWN_RECORDS => {
            let counts = Listing::take(db, None, count, &Progress::default())
                .await?
                .counts;
            counts.own_records < count || counts.revisions > 0
        }
        _ => true,
    };
    Ok(has_revisions || locals::has_any(db).await?)
}
