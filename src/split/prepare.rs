//! Makes boxes ready to be filled, and afterwards ready to be used.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::de::IgnoredAny;

use super::boxes::{Boxes, record};
use super::{Error, Split};
use crate::archive::is_definite_refusal;
use crate::calendar::Slot;
use crate::couch::{CreateOptions, DatabaseInfo};
use crate::lifecycle::design::digest;
use crate::lifecycle::{self, Inheritance, SeededBox, Server, read_box};
use crate::marker::{Marker, Pin, SplitCheckpoint};

const DEFAULT_REVS_LIMIT: u64 = 1000;
/// The operator may adopt and provision a box in the moment that it appears.
const CLAIM_ATTEMPTS: usize = 3;

/// The boxes that this run, or one that did not finish, has written to.
#[derive(Default)]
pub struct Touched {
    pub now: BTreeSet<Slot>,
    pub before: BTreeSet<Slot>,
}

impl Split<'_> {
    /// Creates and marks the boxes of `slots`, and records that they are incomplete.
    pub(super) async fn open(
        &self,
        slots: &[Slot],
        boxes: &Boxes,
        source: &DatabaseInfo,
    ) -> Result<Vec<String>, Error> {
        let options = CreateOptions {
            partitioned: source.partitioned,
            // A box does not need as many as the whole source has.
            shards: self.collection.policy.shards,
        };
        let (server, wants) = (Server::default(), self.wants(slots));
        let inheritance = Inheritance::read(&self.source, source.partitioned).await?;
        let revs_limit = match self
            .source
            .get(&["_revs_limit"])
            .probe()
            .json::<u64>()
            .await
        {
            Err(error) if is_definite_refusal(&self.source, &error) => DEFAULT_REVS_LIMIT,
            limit => limit?,
        };
        let mut notes = Vec::new();
        for &slot in slots {
            let (database, known) = (self.database(slot), boxes.0.get(&slot));
            if known.is_none() {
                server.create(&database, options, &wants).await?;
            }
            let mut seeded = self
                .claim(slot, source, |marker| self.mark(marker, slot))
                .await?;
            if revs_limit > DEFAULT_REVS_LIMIT
                && known.is_none_or(|(state, _)| record(state).is_none())
            {
                let request = database.put(&["_revs_limit"]).json_body(&revs_limit);
                request.json::<IgnoredAny>().await?;
            }
            // The operator publishes these at once. The others fill faster without validators.
            if slot >= self.current() {
                notes.extend(self.provision(&mut seeded, &inheritance).await?);
            }
        }
        Ok(notes)
    }

    /// Provisions the boxes, and records that all but the `flawed` ones are complete. `reached` is
    /// the source's sequence, and the documents that had a problem at it.
    pub(super) async fn close(
        &self,
        source: &DatabaseInfo,
        touched: &Touched,
        flawed: &BTreeSet<String>,
        reached: Option<(String, Vec<String>)>,
    ) -> Result<Vec<String>, Error> {
        let boxes = self.observe().await?;
        if let Some(&gone) = touched.now.iter().find(|slot| !boxes.0.contains_key(slot)) {
            return Err(Error::no_database(&self.database(gone)));
        }
        let inheritance = Inheritance::read(&self.source, source.partitioned).await?;
        let scope = self.scope(&boxes, source);
        let mut checkpoint = reached.map(|(seq, open)| SplitCheckpoint { scope, seq, open });
        let mut notes = Vec::new();
        for (&slot, (state, info)) in boxes.0.iter().rev() {
            let (is_inside, is_written) = (self.window.contains(slot), touched.now.contains(&slot));
            let is_filled =
                is_written || record(state).is_some_and(|it| it.source == self.source.name());
            // The application goes on in the current box, whether or not the source has reached it.
            let is_wanted = is_inside && (is_filled || slot == self.current());
            let is_free = self
                .obstacle(state, info.partitioned == source.partitioned)
                .is_none();
            if !(is_written || (is_wanted && is_free)) {
                continue;
            }
            // The marker has no compare-and-swap, so the operator may have undone the mark.
            let mark = |marker: &mut Marker| {
                if is_written {
                    self.mark(marker, slot);
                }
            };
            let mut seeded = self.claim(slot, source, mark).await?;
            if is_inside {
                notes.extend(self.provision(&mut seeded, &inheritance).await?);
            }
            let after_previous = boxes.0.range(..slot).next_back().map(|(slot, _)| *slot + 1);
            let first_empty = after_previous.max(self.window.first).filter(|_| is_inside);
            let empty = first_empty.map_or(0, |first| (slot.0 - first.0).try_into().unwrap_or(0));
            let checkpoint = checkpoint.take_if(|_| is_inside && is_filled);
            // Outside the window, a box is only as complete as it was before a document left it.
            let is_complete =
                !flawed.contains(&state.name) && (is_inside || !touched.before.contains(&slot));
            let close = seeded.update(|marker| {
                if let Some(record) = marker.split.as_mut().filter(|_| is_filled) {
                    record.complete = is_complete;
                    record.empty_before = record.empty_before.max(empty);
                    record.checkpoint = checkpoint.clone().or(record.checkpoint.take());
                }
            });
            close.await?;
        }
        Ok(notes)
    }

    /// Judges the box as it is now, since a survey takes a while, and then changes its marker.
    async fn claim(
        &self,
        slot: Slot,
        source: &DatabaseInfo,
        change: impl Fn(&mut Marker),
    ) -> Result<SeededBox, Error> {
        let (database, mut attempts) = (self.database(slot), 1);
        loop {
            let found = read_box(&database, slot, None, None).await?;
            let (state, info) = found.ok_or_else(|| Error::no_database(&database))?;
            if let Some(why) = self.obstacle(&state, info.partitioned == source.partitioned) {
                return Err(Error::Obstacle(format!("{} {why}", state.name)));
            }
            match SeededBox::claim(database.clone(), &state, self.collection.policy, &change).await
            {
                Err(lifecycle::Error::Changed { .. }) if attempts < CLAIM_ATTEMPTS => attempts += 1,
                outcome => return Ok(outcome?),
            }
        }
    }

    fn mark(&self, marker: &mut Marker, slot: Slot) {
        let record = marker.split.get_or_insert_default();
        record.source = self.source.name().to_owned();
        record.rule = self.rule.to_string();
        record.complete = false;
        if self.needs_pin(slot) {
            marker.pin = Some(Pin::Cli);
        }
    }

    async fn provision(
        &self,
        seeded: &mut SeededBox,
        from: &Inheritance,
    ) -> Result<Vec<String>, Error> {
        let notes = seeded.provision(self.collection.policy, from).await?;
        let name = seeded.database().name();
        Ok(notes.iter().map(|note| format!("{name}: {note}")).collect())
    }

    /// Where the last run of the same window ended, unless a box is unfinished, or it or the source
    /// has been replaced.
    pub(super) fn checkpoint(
        &self,
        boxes: &Boxes,
        source: &DatabaseInfo,
    ) -> Option<SplitCheckpoint> {
        let scope = self.scope(boxes, source);
        let inside = boxes
            .filled()
            .filter(|(state, _)| self.window.contains(state.slot));
        let records = inside.map(|(_, record)| record).collect_vec();
        let mut stored = records
            .iter()
            .rev()
            .filter_map(|record| record.checkpoint.clone());
        let found = stored.find(|checkpoint| checkpoint.scope == scope);
        found.filter(|_| records.iter().all(|record| record.complete))
    }

    fn scope(&self, boxes: &Boxes, source: &DatabaseInfo) -> String {
        let inside = boxes
            .filled()
            .filter(|(state, _)| self.window.contains(state.slot));
        let ids = inside.map(|(state, _)| state.marker.as_ref().map(|marker| &marker.id));
        let (name, window) = (self.source.name(), (self.window.first, self.window.last));
        digest(&(name, source.instance_start_time, window, ids.collect_vec()))
    }
}
