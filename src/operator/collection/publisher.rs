//! The ConfigMap in which applications find their box. It has no owner, so it outlives the collection.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{Api, ObjectMeta, Patch, PatchParams};
use tokio::sync::{Mutex, Notify};

use crate::calendar::{Calendar, Slot};
use crate::operator::context::Context;
use crate::operator::problem::{Problem, kubernetes};
use crate::operator::status::FIELD_MANAGER;
use crate::operator::world::{Collection, Entry, Signals};
use crate::plan::{BoxState, Publication, timestamp};

pub const CONFIG_MAP_SUFFIX: &str = "-timebox";

pub(super) struct Publisher {
    context: Arc<Context>,
    maps: Api<ConfigMap>,
    collection: String,
    signals: Arc<Signals>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// `None` while the ConfigMap is to be left as it is.
    ready: Option<(Calendar, BTreeMap<Slot, String>)>,
    /// The latest time published since the last pass. A clock that goes back before the next one
    /// notices must not send applications to an old box.
    latest: DateTime<Utc>,
    /// `None` until it is read, and again after somebody else changes it.
    stored: Option<ConfigMap>,
}

impl Publisher {
    pub fn new(context: &Arc<Context>, entry: &Entry<Collection>) -> Self {
        Self {
            context: context.clone(),
            maps: Api::namespaced(context.client.clone(), &entry.key.namespace),
            collection: entry.key.name.clone(),
            signals: entry.signals.clone(),
            state: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub async fn publish(
        &self,
        calendar: &Calendar,
        planned_at: DateTime<Utc>,
        ready: impl Iterator<Item = &BoxState>,
    ) -> Result<(), Problem> {
        let ready = ready
            .map(|state| (state.slot, state.name.clone()))
            .collect();
        let mut state = self.state.lock().await;
        state.ready = Some((calendar.clone(), ready));
        state.latest = planned_at;
        self.changed.notify_one();
        self.write(&mut state).await
    }

    pub async fn stop(&self) {
        self.state.lock().await.ready = None;
    }

    /// The databases that the ConfigMap lists, as far as that can be found out.
    pub async fn published(&self) -> Vec<String> {
        let mut state = self.state.lock().await;
        let listed = self
            .stored(&mut state)
            .await
            .ok()
            .and_then(|map| map.data.as_ref()?.get("databases"));
        listed
            .into_iter()
            .flat_map(|names| names.lines())
            .map(String::from)
            .collect()
    }

    /// Moves the ConfigMap at each boundary, and puts it right when somebody edits or deletes it.
    pub async fn follow(&self) {
        let mut versions = self.signals.published.subscribe();
        let mut failures = 0;
        loop {
            let mut state = self.state.lock().await;
            if versions.has_changed().unwrap_or_default() {
                let version = versions.borrow_and_update().clone();
                state
                    .stored
                    .take_if(|stored| stored.resource_version() != version);
            }
            // Taken before the write, so that a boundary during it is not missed.
            let now = self.context.now();
            let boundary = state
                .ready
                .as_ref()
                .map(|(calendar, _)| calendar.end(calendar.slot_at(now)));
            let written = self
                .write(&mut state)
                .await
                .inspect_err(|problem| tracing::warn!("{problem}"));
            drop(state);
            failures = written.map_or(failures + 1, |()| 0);
            let retry =
                (failures > 0).then(|| tokio::time::sleep(self.context.backoff(failures - 1, 1)));
            tokio::select! {
                () = self.changed.notified() => {}
                Ok(()) = versions.changed() => versions.mark_changed(),
                Some(()) = OptionFuture::from(boundary.map(|at| self.context.settings.clock.sleep_until(at))) => {}
                Some(()) = OptionFuture::from(retry) => {}
            }
        }
    }

    async fn write(&self, state: &mut State) -> Result<(), Problem> {
        let Some((calendar, ready)) = &state.ready else {
            return Ok(());
        };
        state.latest = state.latest.max(self.context.now());
        let data = data(Publication::at(state.latest, calendar, ready));
        let stored = self.stored(state).await?.data.as_ref();
        if stored.is_some_and(|stored| {
            data.iter()
                .all(|(key, value)| stored.get(key) == Some(value))
        }) {
            return Ok(());
        }
        let labels = [
            ("app.kubernetes.io/managed-by", "timebox"),
            ("timebox.dev/collection", &self.collection),
        ];
        let labels = labels
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect();
        let metadata = ObjectMeta {
            name: Some(self.name()),
            labels: Some(labels),
            ..ObjectMeta::default()
        };
        let map = Patch::Apply(ConfigMap {
            metadata,
            data: Some(data),
            ..ConfigMap::default()
        });
        let (name, params) = (self.name(), PatchParams::apply(FIELD_MANAGER).force());
        state.stored = None;
        let mut written =
            kubernetes("write the ConfigMap", self.maps.patch(&name, &params, &map)).await?;
        written.metadata.managed_fields = None;
        state.stored = Some(written);
        Ok(())
    }

    async fn stored<'a>(&self, state: &'a mut State) -> Result<&'a ConfigMap, Problem> {
        let stored = match state.stored.take() {
            Some(stored) => stored,
            None => kubernetes("read the ConfigMap", self.maps.get_opt(&self.name()))
                .await?
                .unwrap_or_default(),
        };
        Ok(state.stored.insert(stored))
    }

    fn name(&self) -> String {
        format!("{}{CONFIG_MAP_SUFFIX}", self.collection)
    }
}

fn data(publication: Publication) -> BTreeMap<String, String> {
    let Publication {
        current,
        next,
        previous,
        rotates_at,
        databases,
    } = publication;
    let entries = [
        ("current", current.unwrap_or_default()),
        ("next", next.unwrap_or_default()),
        ("previous", previous.unwrap_or_default()),
        ("rotatesAt", timestamp(rotates_at)),
        (
            "databases",
            databases.iter().map(|name| format!("{name}\n")).collect(),
        ),
    ];
    entries
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}
