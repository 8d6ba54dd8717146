//! Which archives a store holds, and which of them make up a database.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::manifest::{
    MANIFEST_ENDING, MANIFEST_LIMIT, RECEIPT_ENDING, Receipt, catalog_key, folder_name,
};
use super::pack::listed_but_missing;
use super::{Archive, Error, Manifest};
use crate::store::{self, Store};

const READS_AT_ONCE: usize = 16;
const RECEIPT_LIMIT: u64 = 64 << 10;

#[derive(Clone, Debug)]
pub struct Entry {
    pub database: String,
    pub id: String,
    /// An error if the manifest is damaged, or from a later release.
    pub archive: Result<Archive, Error>,
    pub superseded_by: Option<String>,
    /// When Timebox deleted the database, by the receipt.
    pub deleted_at: Option<DateTime<Utc>>,
}

impl Entry {
    pub fn manifest(&self) -> Option<&Manifest> {
        self.archive.as_ref().ok().map(Archive::manifest)
    }
}

/// Narrows the choice among the archives of one name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// A server's URL or uuid.
    pub server: Option<String>,
    /// `instance/namespace/name`, or `namespace/name`.
    pub owner: Option<String>,
    /// One archive's id, even if it is superseded.
    pub archive: Option<String>,
}

impl Selector {
    fn admits(&self, entry: &Entry) -> bool {
        let is_named = self.archive.as_ref().is_none_or(|id| *id == entry.id);
        // Nothing is known of an unreadable manifest, so it cannot be ruled out.
        is_named
            && entry
                .manifest()
                .is_none_or(|Manifest { server, owner, .. }| {
                    let is_server = |wanted: &String| {
                        [server.key(), &server.url].contains(&wanted.trim_end_matches('/'))
                    };
                    let is_owner = |wanted: &String| {
                        owner.as_ref().is_some_and(|owner| {
                            *wanted == owner.to_string()
                                || *wanted == format!("{}/{}", owner.namespace, owner.name)
                        })
                    };
                    self.server.as_ref().is_none_or(is_server)
                        && self.owner.as_ref().is_none_or(is_owner)
                })
    }
}

/// The names that have an archive. It reads no manifest.
pub async fn databases(store: &Store) -> Result<BTreeSet<String>, Error> {
    let keys = store.list("catalog").await?.into_keys();
    let name = |key: String| Some(manifest_of(&key)?.0.replace('.', "/"));
    Ok(keys.filter_map(name).collect())
}

/// The folder and the archive's id, if `key` is a manifest's within the catalog.
fn manifest_of(key: &str) -> Option<(&str, &str)> {
    let parts = key.strip_suffix(MANIFEST_ENDING)?.split_once('/');
    parts.filter(|(_, id)| !id.contains(['.', '/']))
}

/// The archives of one database or of all, by name and then oldest first.
pub async fn list(store: &Store, database: Option<&str>) -> Result<Vec<Entry>, Error> {
    let keys: BTreeSet<String> = match database.map(folder_name) {
        Some(folder) => {
            let listed = store.list(&format!("catalog/{folder}")).await?;
            listed
                .into_keys()
                .map(|name| format!("{folder}/{name}"))
                .collect()
        }
        None => return list_where(store, |_| true).await,
    };
    read_entries(store, keys).await
}

/// As [`list`], for the databases whose names are `wanted`. No other manifest is read.
pub async fn list_where(store: &Store, wanted: impl Fn(&str) -> bool) -> Result<Vec<Entry>, Error> {
    let keys = store.list("catalog").await?.into_keys().filter(|key| {
        let folder = key.split('/').next().unwrap_or_default();
        wanted(&folder.replace('.', "/"))
    });
    read_entries(store, keys.collect()).await
}

async fn read_entries(store: &Store, keys: BTreeSet<String>) -> Result<Vec<Entry>, Error> {
    let found = keys.iter().filter_map(|key| {
        let (folder, id) = manifest_of(key)?;
        let has_receipt = keys.contains(&format!("{folder}/{id}{RECEIPT_ENDING}"));
        let read = read_entry(
            store.clone(),
            folder.replace('.', "/"),
            id.to_owned(),
            has_receipt,
        );
        Some(read)
    });
    let reads = stream::iter(found.collect_vec())
        .buffered(READS_AT_ONCE)
        .boxed();
    let mut entries: Vec<Entry> = reads.try_collect().await?;
    entries.sort_by_cached_key(|entry| {
        (
            entry.database.clone(),
            entry.manifest().map(|it| it.created_at),
        )
    });
    mark_superseded(&mut entries);
    Ok(entries)
}

async fn read_entry(
    store: Store,
    database: String,
    id: String,
    has_receipt: bool,
) -> Result<Entry, Error> {
    let key = catalog_key(&database, &id, MANIFEST_ENDING);
    let object = store.locate(&key);
    let manifest = match store.get(&key, MANIFEST_LIMIT).await {
        Err(store::Error::TooLarge { .. }) => Err(Error::Damaged {
            object,
            problem: "is too large to be a manifest".into(),
        }),
        found => {
            let found = found?.ok_or_else(|| listed_but_missing(&object))?;
            Manifest::parse(&found.bytes, &object, &database, &id)
        }
    };
    let mut deleted_at = None;
    if has_receipt {
        // A receipt only informs, so a bad one must not stand between anyone and their data.
        let stored = store
            .get(&catalog_key(&database, &id, RECEIPT_ENDING), RECEIPT_LIMIT)
            .await;
        let receipt = stored
            .ok()
            .flatten()
            .and_then(|stored| serde_json::from_slice::<Receipt>(&stored.bytes).ok());
        deleted_at = receipt.map(|receipt| receipt.deleted_at);
    }
    let archive = manifest.map(|manifest| Archive::new(&store, manifest));
    Ok(Entry {
        database,
        id,
        archive,
        superseded_by: None,
        deleted_at,
    })
}

fn mark_superseded(entries: &mut [Entry]) {
    let mut successors = BTreeMap::new();
    for manifest in entries.iter().filter_map(Entry::manifest) {
        for id in manifest.supersedes.iter().filter(|id| **id != manifest.id) {
            successors.insert((manifest.database.clone(), id.clone()), manifest.id.clone());
        }
    }
    for entry in entries {
        entry.superseded_by = successors.remove(&(entry.database.clone(), entry.id.clone()));
    }
}

/// Those of `entries` that `selector` admits and that no other admitted one supersedes. An
/// unreadable manifest among them is an error, since going on without it would hide data.
pub fn current(mut entries: Vec<Entry>, selector: &Selector) -> Result<Vec<Archive>, Error> {
    entries.retain(|entry| selector.admits(entry));
    mark_superseded(&mut entries);
    entries.retain(|entry| entry.superseded_by.is_none());
    entries.into_iter().map(|entry| entry.archive).collect()
}

/// Like [`current`] for one database, and an error if there are none.
pub async fn find(
    store: &Store,
    database: &str,
    selector: &Selector,
) -> Result<Vec<Archive>, Error> {
    let entries = list(store, Some(database)).await?;
    let known = entries
        .iter()
        .map(|entry| entry.manifest().map_or(entry.id.clone(), describe))
        .join("; ");
    let archives = current(entries, selector)?;
    if archives.is_empty() {
        return Err(Error::NotFound(match known.as_str() {
            "" => {
                format!("{store} holds no archive of {database}; `timebox ls` shows what it holds")
            }
            _ => format!("no archive of {database} in {store} fits the choice; there are: {known}"),
        }));
    }
    Ok(archives)
}

/// The archives that together make up a database, oldest first.
pub async fn select(
    store: &Store,
    database: &str,
    selector: &Selector,
) -> Result<Vec<Archive>, Error> {
    let archives = find(store, database, selector).await?;
    let manifests = || archives.iter().map(Archive::manifest);
    let mixed = if !manifests()
        .map(|manifest| manifest.server.key())
        .all_equal()
    {
        "come from different servers; choose by server"
    } else if !manifests()
        .filter_map(|manifest| manifest.owner.as_ref())
        .all_equal()
    {
        "have different owners; choose by owner"
    } else if !manifests()
        .map(|manifest| manifest.properties.partitioned)
        .all_equal()
    {
        "are partitioned and not; choose one at a time"
    } else {
        return Ok(archives);
    };
    Err(Error::Ambiguous(format!(
        "the archives of {database} {mixed}, or by id, among: {}",
        manifests().map(describe).join("; ")
    )))
}

fn describe(
    Manifest {
        id, server, owner, ..
    }: &Manifest,
) -> String {
    let uuid = server.uuid.as_ref().map(|uuid| format!(" ({uuid})"));
    let owner = owner.as_ref().map(|owner| format!(", owned by {owner}"));
    format!(
        "{id} from {}{}{}",
        server.url,
        uuid.unwrap_or_default(),
        owner.unwrap_or_default()
    )
}
