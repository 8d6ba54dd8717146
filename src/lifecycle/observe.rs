//! Reads a collection's boxes from the server.

use std::collections::{BTreeMap, BTreeSet};

use chrono::DateTime;
use futures::{StreamExt, TryStreamExt, stream};

use super::grace;
use crate::calendar::{Calendar, Slot};
use crate::couch::{Couch, Database, DatabaseInfo, Error};
use crate::marker::SEAL_KEY;
use crate::plan::BoxState;

/// Writing a marker changes nothing that a listing shows, so markers must be read again in turn.
/// This many a pass covers any ordinary collection whole, and bounds the cost of an hourly one.
const IDLE_BOXES_PER_PASS: usize = 32;
const BOXES_AT_ONCE: usize = 4;

/// Remembers the boxes between passes. Whatever acts on a box reads its marker again first.
#[derive(Debug, Default)]
pub struct Observer {
    /// Sorted by period.
    pub boxes: Vec<BoxState>,
    seen: BTreeMap<String, Seen>,
    passes: u64,
}

#[derive(Debug)]
struct Seen {
    info: DatabaseInfo,
    in_pass: u64,
}

impl Observer {
    /// `names` is every database on the server.
    pub async fn observe(
        &mut self,
        couch: &Couch,
        calendar: &Calendar,
        names: &BTreeSet<String>,
        current: Slot,
    ) -> Result<(), Error> {
        let slots: BTreeMap<_, _> = names
            .iter()
            .filter_map(|name| Some((calendar.parse(name)?, name.as_str())))
            .collect();
        let infos = couch
            .database_infos(&slots.values().copied().collect::<Vec<_>>())
            .await;
        // One damaged database can fail the whole batch, and must not hide the others.
        let is_damage =
            |error: &Error| matches!(error, Error::BadReply { .. }) || error.status() == Some(500);
        let infos = match infos {
            Err(error) if !is_damage(&error) => return Err(error),
            infos => infos.unwrap_or_default(),
        };

        let mut stalest: Vec<_> = self
            .seen
            .iter()
            .map(|(name, seen)| (seen.in_pass, name))
            .collect();
        stalest.sort();
        let in_turn: BTreeSet<_> = stalest
            .into_iter()
            .take(IDLE_BOXES_PER_PASS)
            .map(|(_, name)| name)
            .collect();
        let mut boxes = Vec::new();
        let mut reads = Vec::new();
        for (&slot, &name) in &slots {
            let (info, known) = (infos.get(name), self.state(slot));
            let unchanged = known.filter(|_| {
                self.info(name).zip(info).is_some_and(|(before, now)| {
                    (&before.update_seq, before.instance_start_time)
                        == (&now.update_seq, now.instance_start_time)
                })
            });
            match unchanged {
                Some(state)
                    if slot < current - 1 && is_idle(state) && !in_turn.contains(&state.name) =>
                {
                    boxes.push(state.clone());
                }
                _ => {
                    let has_seal_key = unchanged.map(|state| state.has_seal_key);
                    reads.push((
                        couch.database(name),
                        slot,
                        info.cloned(),
                        has_seal_key,
                        known.cloned(),
                    ));
                }
            }
        }
        let read = stream::iter(reads).map(|(db, slot, info, has_seal_key, known)| async move {
            let was_marked = known.as_ref().is_some_and(|known| known.marker.is_some());
            let found = match read_box(&db, slot, info, has_seal_key).await {
                // A database that was deleted since it was listed has no marker either.
                Ok(Some((state, _))) if was_marked && state.marker.is_none() => {
                    read_box(&db, slot, None, None).await
                }
                found => found,
            };
            match found {
                // Trouble with an old box must not hold up rotation.
                Err(error) if slot < current && !matches!(error, Error::Unauthorized(_)) => {
                    // The request id would make the message differ on every pass.
                    let why = error
                        .refusal()
                        .map_or(error.to_string(), |refusal| refusal.reason.clone());
                    Ok(Some((
                        BoxState {
                            unreadable: Some(why),
                            ..known.unwrap_or_else(|| BoxState::new(db.name().into(), slot))
                        },
                        None,
                    )))
                }
                found => found.map(|found| found.map(|(state, info)| (state, Some(info)))),
            }
        });
        let read: Vec<_> = read.buffer_unordered(BOXES_AT_ONCE).try_collect().await?;

        self.passes += 1;
        self.seen.retain(|name, _| names.contains(name));
        for (state, info) in read.into_iter().flatten() {
            match info {
                Some(info) => drop(self.seen.insert(
                    state.name.clone(),
                    Seen {
                        info,
                        in_pass: self.passes,
                    },
                )),
                None => self.forget(&state.name),
            }
            boxes.push(state);
        }
        boxes.sort_by_key(|state| state.slot);
        self.boxes = boxes;
        Ok(())
    }

    /// Makes the next pass read the box, after something else has worked on it.
    pub fn forget(&mut self, name: &str) {
        self.seen.remove(name);
    }

    pub fn info(&self, name: &str) -> Option<&DatabaseInfo> {
        self.seen.get(name).map(|seen| &seen.info)
    }

    pub fn state(&self, slot: Slot) -> Option<&BoxState> {
        self.boxes
            .binary_search_by_key(&slot, |state| state.slot)
            .ok()
            .map(|at| &self.boxes[at])
    }

    /// Records what an action made of a box.
    pub(super) fn update(&mut self, state: BoxState, info: Option<DatabaseInfo>) {
        if let Some(info) = info {
            self.seen.insert(
                state.name.clone(),
                Seen {
                    info,
                    in_pass: self.passes,
                },
            );
        }
        match self
            .boxes
            .binary_search_by_key(&state.slot, |state| state.slot)
        {
            Ok(at) => self.boxes[at] = state,
            Err(at) => self.boxes.insert(at, state),
        }
    }
}

fn is_idle(state: &BoxState) -> bool {
    state
        .marker
        .as_ref()
        .is_none_or(|marker| marker.pin.is_none() && !marker.retirement.sealed)
}

/// `None` if the database does not exist. What the caller already knows is not asked again.
pub async fn read_box(
    db: &Database,
    slot: Slot,
    info: Option<DatabaseInfo>,
    has_seal_key: Option<bool>,
) -> Result<Option<(BoxState, DatabaseInfo)>, Error> {
    let info = match info {
        Some(info) => Some(info),
        None => db.info().await?,
    };
    let Some(info) = info else { return Ok(None) };
    let mut state = BoxState {
        marker: db.marker().await?,
        documents: info.documents(),
        purges: info.purges,
        created: info
            .instance_start_time
            .and_then(|seconds| DateTime::from_timestamp(seconds, 0)),
        ..BoxState::new(db.name().to_owned(), slot)
    };
    let details = async {
        state.has_seal_key = match has_seal_key {
            Some(known) => known,
            None => db.security().await?.0.contains_key(SEAL_KEY),
        };
        // Once a box is sealed, the recheck before its deletion is what looks for writes.
        let waiting = state
            .marker
            .as_ref()
            .map(|marker| &marker.retirement)
            .filter(|progress| !progress.sealed);
        if let Some(quiet) = waiting.and_then(|progress| progress.quiet.as_ref()) {
            state.written = grace::was_written(db, quiet, &info).await?;
        }
        Ok::<_, Error>(())
    };
    match details.await {
        Err(error) if error.is_not_found() && db.info().await?.is_none() => Ok(None),
        outcome => outcome.map(|()| Some((state, info))),
    }
}
