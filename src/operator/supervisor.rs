//! Keeps one worker running for each resource, and wakes those that a change concerns.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use kube::ResourceExt;
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use super::context::Context;
use super::watch::{self, Change, Update};
use super::world::{Entries, Entry, Key, Kind, World, wake};
use super::{account, collection, restore};

pub struct Supervisor {
    context: Arc<Context>,
    tasks: JoinSet<()>,
    /// By the resource's uid, so that one that is deleted and made again gets a new worker.
    workers: BTreeMap<String, AbortHandle>,
}

/// An entry before and after an update that matters.
type Edit<K> = [Option<Arc<Entry<K>>>; 2];

impl Supervisor {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            tasks: JoinSet::new(),
            workers: BTreeMap::new(),
        }
    }

    /// Returns only if a worker panics, since the others may then be working on broken state.
    pub async fn run(&mut self) -> String {
        let context = self.context.clone();
        let (mut changes, mut unlisted) =
            watch::changes(&context.client, &context.settings.namespaces);
        self.tasks.spawn(context.clone().check_crds());
        loop {
            tokio::select! {
                Some(change) = changes.next() => {
                    let was_whole = unlisted == 0;
                    let has_edits = self.apply(change, &mut unlisted);
                    // Until every restore and rival is known, a worker could act on half a picture.
                    if unlisted == 0 && (has_edits || !was_whole) {
                        context.set_synced();
                        self.staff();
                    }
                }
                Some(ended) = self.tasks.join_next() => match ended {
                    Err(error) if error.is_panic() => return error.to_string(),
                    _ => {}
                },
            }
        }
    }

    pub async fn stop(&mut self) {
        self.tasks.shutdown().await;
    }

    /// Says whether a resource may have come or gone.
    fn apply(&self, change: Change, unlisted: &mut usize) -> bool {
        let instance = &self.context.settings.instance;
        let world = &mut *self.context.world.write();
        match change {
            Change::Account(update) => {
                let edit = record(&mut world.accounts, update, instance, unlisted);
                // The account's own worker wakes its users once it has connected with a new spec.
                if let [Some(deleted), None] = &edit {
                    world.wake_users_of(&deleted.key);
                }
                edit.iter().any(Option::is_some)
            }
            Change::Collection(update) => {
                let edit = record(&mut world.collections, update, instance, unlisted);
                for entry in edit.iter().flatten() {
                    wake(&world.restores, |_, restore| {
                        restore.collection == entry.key
                    });
                    let Ok(edited) = &entry.spec else { continue };
                    world.wake_collections(|key, other| {
                        *key != entry.key && other.policy.calendar.overlaps(&edited.policy.calendar)
                    });
                    self.context.connections.recount(&edited.account);
                }
                edit.iter().any(Option::is_some)
            }
            Change::Restore(update) => {
                let edit = record(&mut world.restores, update, instance, unlisted);
                for restore in edit.iter().flatten().flat_map(|entry| &entry.spec) {
                    world.wake_collections(|key, _| *key == restore.collection);
                }
                edit.iter().any(Option::is_some)
            }
            Change::Secret(secret) => {
                wake_readers_of(world, &secret);
                false
            }
            Change::ConfigMap(map, version) => {
                world.wake_collections(|key, collection| {
                    key.namespace == map.namespace
                        && collection.object.config_map_name() == Some(&map.name)
                });
                let publisher = map.name.strip_suffix(collection::CONFIG_MAP_SUFFIX);
                if let Some(entry) =
                    publisher.and_then(|name| world.collections.get(&map.sibling(name)))
                {
                    entry.signals.published.send_replace(version);
                }
                false
            }
        }
    }

    fn staff(&mut self) {
        let context = self.context.clone();
        let world = context.world.read();
        let mut leaving = std::mem::take(&mut self.workers);
        self.hire(&world.accounts, &mut leaving, account::work);
        self.hire(&world.collections, &mut leaving, collection::work);
        self.hire(&world.restores, &mut leaving, restore::work);
        leaving.values().for_each(AbortHandle::abort);
    }

    fn hire<K: Kind, F: Future<Output = ()> + Send + 'static>(
        &mut self,
        entries: &Entries<K>,
        running: &mut BTreeMap<String, AbortHandle>,
        work: impl Fn(Arc<Context>, Arc<Entry<K>>) -> F,
    ) {
        for entry in entries.values() {
            let uid = entry.raw.uid().unwrap_or_default();
            let worker = running.remove(&uid).unwrap_or_else(|| {
                let span =
                    tracing::info_span!("resource", kind = K::resource().kind, name = %entry.key);
                self.tasks
                    .spawn(work(self.context.clone(), entry.clone()).instrument(span))
            });
            self.workers.insert(uid, worker);
        }
    }
}

/// A change of status alone is no edit, or each report would start another pass.
fn record<K: Kind>(
    entries: &mut Entries<K>,
    update: Update,
    instance: &str,
    unlisted: &mut usize,
) -> Edit<K> {
    let object = match update {
        Update::Listed { is_first } => {
            *unlisted -= usize::from(is_first);
            return [None, None];
        }
        Update::Deleted(key) => return [entries.remove(&key), None],
        // Somebody else's finalizer can keep a deleted resource around.
        Update::Applied(object) if object.metadata.deletion_timestamp.is_some() => {
            return [entries.remove(&Key::of(&*object)), None];
        }
        Update::Applied(object) => *object,
    };
    let key = Key::of(&object);
    let signals = match entries
        .get(&key)
        .filter(|known| known.raw.metadata.uid == object.metadata.uid)
    {
        Some(known)
            if known.raw.metadata.generation == object.metadata.generation
                && known.raw.annotations() == object.annotations() =>
        {
            return [None, None];
        }
        Some(known) => {
            known.wake();
            known.signals.clone()
        }
        None => Arc::default(),
    };
    let entry = Arc::new(Entry::new(object, instance, signals));
    [entries.insert(key, entry.clone()), Some(entry)]
}

fn wake_readers_of(world: &World, secret: &Key) {
    let reads = |key: &Key, names: Vec<&str>| {
        key.namespace == secret.namespace && names.contains(&secret.name.as_str())
    };
    wake(&world.accounts, |key, account| {
        reads(key, account.0.secret_names())
    });
    wake(&world.collections, |key, collection| {
        reads(key, collection.object.secret_names())
    });
    wake(&world.restores, |key, restore| {
        let collection = world
            .collections
            .get(&restore.collection)
            .and_then(|entry| entry.spec.as_ref().ok());
        reads(key, restore.object.secret_names())
            || collection.is_some_and(|collection| reads(key, collection.object.secret_names()))
    });
}
