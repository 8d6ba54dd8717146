//! Forecasts when a server's budget will be full, from what its collections last saw.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::connections::Connection;
use super::context::Context;
use super::world::{Collection, Key};
use crate::marker::Marker;
use crate::plan::timeline::{self, Member};
use crate::plan::{BoxState, Circumstances, Now, Policy};

#[derive(Default)]
pub struct Sightings(Mutex<BTreeMap<Key, Sighting>>);

struct Sighting {
    policy: Policy,
    boxes: Vec<BoxState>,
}

impl Sightings {
    /// Says whether the policy is new, so that the forecast is out of date.
    pub fn post(&self, collection: &Collection, boxes: &[BoxState]) -> bool {
        let sighting = Sighting {
            policy: collection.policy.clone(),
            boxes: boxes.to_vec(),
        };
        let before = self.0.lock().insert(collection.key.clone(), sighting);
        before.is_none_or(|before| before.policy != collection.policy)
    }

    /// The collection's boxes among `names`. One that it has yet to see is taken to be its own.
    fn boxes(&self, collection: &Collection, names: &BTreeSet<String>) -> Vec<BoxState> {
        let (policy, sightings) = (&collection.policy, self.0.lock());
        let seen = sightings
            .get(&collection.key)
            .map_or(&[][..], |it| &it.boxes);
        let state = |name: &String| {
            let slot = policy.calendar.parse(name)?;
            Some(match seen.binary_search_by_key(&slot, |state| state.slot) {
                Ok(at) => seen[at].clone(),
                Err(_) => BoxState {
                    marker: Some(Marker::fresh(Some(policy.owner.clone()))),
                    ..BoxState::new(name.clone(), slot)
                },
            })
        };
        let mut boxes: Vec<_> = names.iter().filter_map(state).collect();
        boxes.sort_by_key(|state| state.slot);
        boxes
    }
}

pub async fn full_at(
    context: &Arc<Context>,
    connection: &Connection,
    names: Arc<BTreeSet<String>>,
    budget: u32,
) -> Option<DateTime<Utc>> {
    let (context, peers) = (context.clone(), context.peers(connection));
    let forecast = tokio::task::spawn_blocking(move || {
        let now = context.now();
        let existing: BTreeSet<_> = context.world.read().collections.keys().cloned().collect();
        (context.sightings.0.lock()).retain(|key, _| existing.contains(key));
        let collections = peers.iter().map(|peer| &peer.collection);
        let states = Vec::from_iter(collections.map(|collection| {
            let circumstances = Circumstances {
                restores: context
                    .world
                    .read()
                    .restored_databases(&collection.key, now),
                ..Circumstances::at(Now::agreed(now))
            };
            let boxes = context.sightings.boxes(collection, &names);
            (&collection.policy, boxes, circumstances)
        }));
        let members = states.iter().map(|(policy, boxes, circumstances)| Member {
            policy,
            boxes,
            circumstances,
        });
        timeline::full_at(&Vec::from_iter(members), names.len(), budget, now)
    });
    forecast.await.ok().flatten()
}
