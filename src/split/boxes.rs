//! The collection's boxes, and whether a split may fill them.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};

use super::{Error, Split};
use crate::calendar::Slot;
use crate::couch::{Database, DatabaseInfo};
use crate::lifecycle::read_box;
use crate::marker::SplitRecord;
use crate::plan::{
    BoxState, Circumstances, Need, Now, Standing, Want, expiry, grant, standing, wants,
};

const BOXES_AT_ONCE: usize = 8;

/// The collection's boxes, as they were when they were read.
pub struct Boxes(pub BTreeMap<Slot, (BoxState, DatabaseInfo)>);

pub fn record(state: &BoxState) -> Option<&SplitRecord> {
    state.marker.as_ref()?.split.as_ref()
}

impl Boxes {
    /// Those that a split has written to.
    pub fn filled(&self) -> impl DoubleEndedIterator<Item = (&BoxState, &SplitRecord)> {
        let states = self.0.values().map(|(state, _)| state);
        states.filter_map(|state| Some((state, record(state)?)))
    }
}

impl Split<'_> {
    pub(super) async fn observe(&self) -> Result<Boxes, Error> {
        let read = async |slot| read_box(&self.database(slot), slot, None, None).await;
        let found = stream::iter(self.collection.live().await?).map(read);
        let found: Vec<_> = found.buffered(BOXES_AT_ONCE).try_collect().await?;
        let by_slot = found
            .into_iter()
            .flatten()
            .map(|found| (found.0.slot, found));
        Ok(Boxes(by_slot.collect()))
    }

    /// What keeps the split from writing to the boxes of `slots`.
    pub(super) async fn obstacles(
        &self,
        slots: &[Slot],
        boxes: &Boxes,
        source: &DatabaseInfo,
    ) -> Result<Vec<String>, Error> {
        let (existing, new): (Vec<Slot>, Vec<Slot>) =
            slots.iter().partition(|slot| boxes.0.contains_key(slot));
        let mut obstacles = Vec::new();
        for (state, info) in existing.iter().map(|slot| &boxes.0[slot]) {
            let obstacle = self.obstacle(state, info.partitioned == source.partitioned);
            obstacles.extend(obstacle.map(|why| format!("{} {why}", state.name)));
        }
        if new.iter().any(|&slot| slot < self.current()) {
            match self.collection.archived().await {
                Ok(archived) => obstacles.extend(new.iter().filter(|slot| archived.contains(slot)).map(|&slot| {
                    let name = self.calendar().name(slot);
                    format!("{name} is archived; restore it first, or leave it out with --since")
                })),
                Err(cause) => obstacles.push(format!(
                    "the collection's archive cannot be read, so it is unknown whether these periods have retired already: {cause}"
                )),
            }
        }
        let names = self.collection.couch.database_names().await?;
        let wants = self.wants(&new);
        let granted = grant(&wants, &names);
        let fitting = new
            .iter()
            .filter(|&&slot| granted.contains(self.calendar().name(slot).as_str()))
            .count();
        if fitting < new.len() {
            obstacles.push(format!(
                "it needs {} new boxes, and the budget of {} databases has room for {fitting} beside the {} that exist and the collection's current and next boxes; raise budget.maxDatabases, or move fewer periods at a time with --since and --until",
                new.len(),
                self.budget,
                names.len(),
            ));
        }
        Ok(obstacles)
    }

    pub(super) fn obstacle(&self, state: &BoxState, has_same_layout: bool) -> Option<String> {
        let marker = state.marker.as_ref();
        let circumstances = Circumstances::at(Now::agreed(self.collection.now));
        let other_split =
            record(state).filter(|it| it.source != self.source.name() && !it.complete);
        Some(match standing(self.collection.policy, state, &circumstances) {
            Standing::Unmanaged { owner: Some(owner) } => format!(
                "belongs to {owner}, not to {}; check --instance and -n, or add it to adoptFrom",
                self.collection.policy.owner
            ),
            // One that has never held a document is what an interrupted run leaves.
            Standing::Unmanaged { owner: None } if state.documents > 0 => {
                "exists and belongs to no collection; set adoptExisting to take it over".into()
            }
            _ if state.has_seal_key || marker.is_some_and(|it| it.retirement.sealed) => {
                "is sealed, because it is retiring; add it to retention.holds, or leave it out with --since".into()
            }
            _ if marker.is_some_and(|it| it.is_restoring()) => "is being restored; let that finish".into(),
            _ if !has_same_layout => {
                "and the source are not both partitioned, so ids and views would change their meaning; remove the box if it is empty".into()
            }
            _ => format!("is partly filled from {}; finish that split first", other_split?.source),
        })
    }

    /// The collection's current and next boxes come before any that a split asks for.
    pub(super) fn wants(&self, slots: &[Slot]) -> Vec<Want> {
        let want = |&slot: &Slot| Want {
            need: Need::Restore,
            due: self.calendar().start(slot),
            name: self.calendar().name(slot),
            budget: self.budget,
        };
        let own = wants(self.collection.policy, self.budget, self.collection.now);
        own.chain(slots.iter().map(want)).collect()
    }

    /// Whether the operator could start retiring the box as soon as it saw it.
    pub(super) fn needs_pin(&self, slot: Slot) -> bool {
        let policy = self.collection.policy;
        policy.retention.as_ref().is_some_and(|retention| {
            retention.action.deletes()
                && !retention.paused
                && !retention.holds.contains(&self.calendar().name(slot))
                && expiry(policy, slot, retention.min_keep) <= self.collection.now
        })
    }

    pub(super) fn databases(&self, slots: impl IntoIterator<Item = Slot>) -> Vec<(Slot, Database)> {
        slots
            .into_iter()
            .map(|slot| (slot, self.database(slot)))
            .collect()
    }
}
