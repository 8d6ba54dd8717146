//! The resources as last seen. Good enough to plan by, and never to delete by.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use kube::api::{Api, ApiResource, DynamicObject};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::problem::Problem;
use crate::api::{CouchAccount, TimeBoxRestore, TimeBoxedCollection};
use crate::plan::Policy;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn of(object: &impl Resource) -> Self {
        Self {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
        }
    }

    pub fn sibling(&self, name: &str) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: name.to_owned(),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// One of the three kinds, in the form that its worker needs.
pub trait Kind: Sized + Send + Sync + 'static {
    type Object: Resource<DynamicType = ()> + DeserializeOwned;

    fn new(object: Self::Object, instance: &str) -> Result<Self, Problem>;

    fn resource() -> ApiResource {
        ApiResource::erase::<Self::Object>(&())
    }

    /// Untyped, so that one malformed object cannot fail a whole list or watch.
    fn api(client: &kube::Client, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(client.clone(), namespace, &Self::resource())
    }

    fn parse(object: &DynamicObject, instance: &str) -> Result<Self, Problem> {
        let bare = serde_json::json!({ "metadata": object.metadata, "spec": object.data["spec"] });
        let object = serde_path_to_error::deserialize(bare)
            .map_err(|error| Problem::new("InvalidSpec", error))?;
        Self::new(object, instance)
    }
}

pub struct Account(pub CouchAccount);

impl Kind for Account {
    type Object = CouchAccount;

    fn new(object: CouchAccount, _: &str) -> Result<Self, Problem> {
        Ok(Self(object))
    }
}

pub struct Collection {
    pub key: Key,
    pub object: TimeBoxedCollection,
    pub policy: Policy,
    pub account: Key,
}

impl Kind for Collection {
    type Object = TimeBoxedCollection;

    fn new(object: TimeBoxedCollection, instance: &str) -> Result<Self, Problem> {
        let (namespace, name) = object.account_key();
        Ok(Self {
            key: Key::of(&object),
            policy: object.policy(instance)?,
            account: Key { namespace, name },
            object,
        })
    }
}

pub struct Restore {
    pub object: TimeBoxRestore,
    pub collection: Key,
    pub ends_at: Option<DateTime<Utc>>,
}

impl Kind for Restore {
    type Object = TimeBoxRestore;

    fn new(object: TimeBoxRestore, _: &str) -> Result<Self, Problem> {
        let collection = Key::of(&object).sibling(&object.spec.collection_ref.name);
        Ok(Self {
            ends_at: object.ends_at()?,
            collection,
            object,
        })
    }
}

/// How a worker is told that something it depends on has changed.
#[derive(Default)]
pub struct Signals {
    pub wake: Notify,
    /// For a collection: the version of the ConfigMap that it publishes.
    pub published: watch::Sender<Option<String>>,
}

pub struct Entry<K> {
    pub key: Key,
    /// As it was when its spec or annotations last changed.
    pub raw: DynamicObject,
    pub spec: Result<Arc<K>, Problem>,
    pub signals: Arc<Signals>,
}

impl<K: Kind> Entry<K> {
    pub fn new(raw: DynamicObject, instance: &str, signals: Arc<Signals>) -> Self {
        Self {
            key: Key::of(&raw),
            spec: K::parse(&raw, instance).map(Arc::new),
            raw,
            signals,
        }
    }

    pub fn wake(&self) {
        self.signals.wake.notify_one();
    }

    pub fn generation(&self) -> i64 {
        self.raw.metadata.generation.unwrap_or_default()
    }
}

impl Entry<Restore> {
    /// The database that it keeps for `collection`. One that cannot be understood still keeps it.
    pub fn keeps(&self, collection: &Key, now: DateTime<Utc>) -> Option<&str> {
        let spec: &Value = &self.raw.data["spec"];
        let has_ended = self
            .spec
            .as_ref()
            .is_ok_and(|restore| restore.ends_at.is_some_and(|end| end <= now));
        let is_for_it = self.key.namespace == collection.namespace
            && spec["collectionRef"]["name"] == *collection.name;
        spec["database"]
            .as_str()
            .filter(|_| is_for_it && !has_ended)
    }
}

pub type Entries<K> = BTreeMap<Key, Arc<Entry<K>>>;

#[derive(Default)]
pub struct World {
    pub accounts: Entries<Account>,
    pub collections: Entries<Collection>,
    pub restores: Entries<Restore>,
}

impl World {
    /// The collection's account, if it exists and admits the collection.
    pub fn account_of(&self, collection: &Collection) -> Result<Arc<Account>, Problem> {
        let account = find(&self.accounts, &collection.account, "AccountNotFound")?;
        account.0.admit(&collection.policy)?;
        Ok(account)
    }

    pub fn restored_databases(&self, collection: &Key, now: DateTime<Utc>) -> BTreeSet<String> {
        self.restores
            .values()
            .filter_map(|restore| restore.keeps(collection, now))
            .map(String::from)
            .collect()
    }

    pub fn wake_collections(&self, concerns: impl Fn(&Key, &Collection) -> bool) {
        wake(&self.collections, concerns);
    }

    /// Wakes the collections that use an account, and their restores.
    pub fn wake_users_of(&self, account: &Key) {
        self.wake_collections(|_, collection| collection.account == *account);
        wake(&self.restores, |_, restore| {
            let collection = self.collections.get(&restore.collection);
            collection.is_some_and(|entry| {
                entry
                    .spec
                    .as_ref()
                    .is_ok_and(|collection| collection.account == *account)
            })
        });
    }
}

pub fn wake<K: Kind>(entries: &Entries<K>, concerns: impl Fn(&Key, &K) -> bool) {
    for (key, entry) in entries {
        if entry.spec.as_ref().is_ok_and(|spec| concerns(key, spec)) {
            entry.wake();
        }
    }
}

/// A resource that another refers to.
pub fn find<K: Kind>(
    entries: &Entries<K>,
    key: &Key,
    reason: &'static str,
) -> Result<Arc<K>, Problem> {
    let kind = K::Object::kind(&());
    let missing = || {
        Problem::new(
            reason,
            format!(
                "{kind} {key} does not exist, or is in a namespace that the operator does not watch"
            ),
        )
    };
    let entry = entries.get(key).ok_or_else(missing)?;
    entry
        .spec
        .clone()
        .map_err(|problem| problem.about(format_args!("{kind} {key}")))
}
