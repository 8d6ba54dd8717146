//! Turns Kubernetes' watches into one stream of changes.

use std::collections::BTreeSet;

use futures::stream::{BoxStream, SelectAll};
use futures::{StreamExt, future, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{Api, DynamicObject};
use kube::core::{NamespaceResourceScope, PartialObjectMeta};
use kube::runtime::watcher::{self, Event};
use kube::runtime::{WatchStreamExt, watcher as watch};
use kube::{Client, Resource, ResourceExt};

use super::world::{Account, Collection, Key, Kind, Restore};

pub enum Change {
    Account(Update),
    Collection(Update),
    Restore(Update),
    Secret(Key),
    /// With its version, or `None` if it was deleted.
    ConfigMap(Key, Option<String>),
}

pub enum Update {
    Applied(Box<DynamicObject>),
    Deleted(Key),
    /// A watch has listed everything in its scope, for the first time or again.
    Listed {
        is_first: bool,
    },
}

/// The changes, and how many watches must list their objects before the picture is whole.
pub fn changes(
    client: &Client,
    namespaces: &[String],
) -> (SelectAll<BoxStream<'static, Change>>, usize) {
    let mut scopes: BTreeSet<_> = namespaces
        .iter()
        .map(|namespace| Some(namespace.as_str()))
        .collect();
    if scopes.is_empty() {
        scopes.insert(None);
    }
    let streams = scopes.iter().flat_map(|&scope| {
        [
            updates::<Account>(client, scope)
                .map(Change::Account)
                .boxed(),
            updates::<Collection>(client, scope)
                .map(Change::Collection)
                .boxed(),
            updates::<Restore>(client, scope)
                .map(Change::Restore)
                .boxed(),
            touches::<Secret>(client, scope)
                .map(|(key, _)| Change::Secret(key))
                .boxed(),
            touches::<ConfigMap>(client, scope)
                .map(|(key, version)| Change::ConfigMap(key, version))
                .boxed(),
        ]
    });
    (stream::select_all(streams), scopes.len() * 3)
}

fn updates<K: Kind>(client: &Client, scope: Option<&str>) -> BoxStream<'static, Update> {
    let api = match scope {
        Some(namespace) => K::api(client, namespace),
        None => Api::all_with(client.clone(), &K::resource()),
    };
    let (mut known, mut listed, mut is_first) = (BTreeSet::new(), BTreeSet::new(), true);
    let translate = move |event| match event {
        Event::Init => {
            listed.clear();
            Vec::new()
        }
        Event::Apply(mut object) | Event::InitApply(mut object) => {
            DynamicObject::managed_fields_mut(&mut object).clear();
            known.insert(Key::of(&object));
            listed.insert(Key::of(&object));
            vec![Update::Applied(Box::new(object))]
        }
        Event::Delete(object) => {
            known.remove(&Key::of(&object));
            listed.remove(&Key::of(&object));
            vec![Update::Deleted(Key::of(&object))]
        }
        // What was deleted while the watch was down shows only by its absence.
        Event::InitDone => {
            let gone = known
                .extract_if(.., |key| !listed.contains(key))
                .map(Update::Deleted);
            gone.chain([Update::Listed {
                is_first: std::mem::take(&mut is_first),
            }])
            .collect()
        }
    };
    events(api, K::resource().plural)
        .map(translate)
        .flat_map(stream::iter)
        .boxed()
}

/// Only metadata is watched, and none of it is kept.
fn touches<K>(client: &Client, scope: Option<&str>) -> BoxStream<'static, (Key, Option<String>)>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + std::fmt::Debug
        + Send
        + 'static,
{
    let api: Api<PartialObjectMeta<K>> = match scope {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let translate = |event: Event<PartialObjectMeta<K>>| match event {
        Event::Apply(object) | Event::InitApply(object) => {
            Some((Key::of(&object), object.resource_version()))
        }
        Event::Delete(object) => Some((Key::of(&object), None)),
        Event::Init | Event::InitDone => None,
    };
    events(api, K::plural(&()).into_owned())
        .map(translate)
        .filter_map(future::ready)
        .boxed()
}

fn events<K>(api: Api<K>, plural: String) -> BoxStream<'static, Event<K>>
where
    K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let report = move |error: &watcher::Error| {
        tracing::warn!(
            "cannot watch {plural}, and will try again; check that the CRDs and the RBAC rules are installed: {error}"
        );
    };
    let events = watch(api, watcher::Config::default()).default_backoff();
    events
        .filter_map(move |event| future::ready(event.inspect_err(&report).ok()))
        .boxed()
}
