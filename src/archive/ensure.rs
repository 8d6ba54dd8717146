//! Makes sure that a store holds a verified archive of a database as it is now.

use std::collections::BTreeMap;

use chrono::{DateTime, SubsecRound, Utc};

use super::catalog::{self, Entry};
use super::manifest::{self, FORMAT, MANIFEST_LIMIT, Period, RECEIPT_ENDING, Receipt, Totals};
use super::pack::{Folder, Packed, listed_but_missing, pack};
use super::supersede::superseded;
use super::verify::{compare_bodies, verify};
use super::{Archive, Error, Manifest, Snapshot, sha256};
use crate::couch::Database;
use crate::progress::Progress;
use crate::store::{Listed, Store, Tier};

/// Objects are never replaced, so a damaged one costs a new copy. Past this many unfinished
/// copies of one snapshot, another would only fill the store.
const MOST_FAILED_COPIES: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The start and end of the period that the database is for.
    pub period: Option<(DateTime<Utc>, DateTime<Utc>)>,
    /// Whether every body is also compared with a second read of the database.
    pub compare: bool,
    pub now: DateTime<Utc>,
}

/// Proof that this process read an archive back and found it to hold all of a snapshot.
#[derive(Clone, Debug)]
pub struct Verified {
    snapshot: Snapshot,
    archive: Archive,
    /// The data folder as it was before it was read back.
    objects: BTreeMap<String, Listed>,
    is_reused: bool,
}

impl Verified {
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn manifest(&self) -> &Manifest {
        self.archive.manifest()
    }

    /// Whether the archive was already in the store.
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// Whether the manifest and every object are still the ones that were verified.
    pub async fn objects_exist(&self, store: &Store) -> Result<bool, Error> {
        let manifest = self.manifest();
        let now = store.list(&manifest.data_folder()).await?;
        let is_unchanged = |name| {
            now.get(name)
                .is_some_and(|listed| self.objects.get(name) == Some(listed))
        };
        let are_unchanged = manifest.objects().all(|object| is_unchanged(&object.name));
        Ok(are_unchanged && is_committed(store, manifest).await?)
    }

    /// Records, beside the manifest, that the database has been deleted.
    pub async fn store_receipt(
        &self,
        store: &Store,
        deleted_at: DateTime<Utc>,
    ) -> Result<(), Error> {
        let Manifest {
            id,
            database,
            server,
            owner,
            ..
        } = self.manifest();
        let receipt = Receipt {
            format: FORMAT,
            archive: id.clone(),
            database: database.clone(),
            server: server.clone(),
            owner: owner.clone(),
            deleted_at: deleted_at.trunc_subsecs(0),
        };
        put_json(
            store,
            &manifest::catalog_key(database, id, RECEIPT_ENDING),
            &receipt,
        )
        .await
    }
}

/// Archives `db` unless `store` already holds an archive of it, and verifies the archive either
/// way. It changes nothing in the database, and can be dropped at any point and called again.
pub async fn ensure(
    db: &Database,
    store: &Store,
    options: Options,
    progress: &Progress,
) -> Result<Verified, Error> {
    let db = &db.background();
    // First, so that a store that cannot be used costs the database nothing.
    let entries = catalog::list(store, Some(db.name())).await?;
    let snapshot = &Snapshot::take_showing(db, progress).await?;
    let job = Job {
        db,
        store,
        snapshot,
        entries: &entries,
        options,
        progress,
    };
    match Box::pin(job.run()).await {
        // A write can show itself as a missing revision or a different body.
        Err(error @ (Error::Couch(_) | Error::Mismatch(_))) => match snapshot.confirm(db).await {
            Err(changed) if changed.is_source_changed() => Err(changed),
            _ => Err(error),
        },
        outcome => outcome,
    }
}

struct Job<'a> {
    db: &'a Database,
    store: &'a Store,
    snapshot: &'a Snapshot,
    entries: &'a [Entry],
    options: Options,
    progress: &'a Progress,
}

impl Job<'_> {
    async fn run(&self) -> Result<Verified, Error> {
        let wanted = self.manifest(String::new(), Packed::default());
        let mut damage = None;
        for entry in self
            .entries
            .iter()
            .rev()
            .filter(|entry| entry.superseded_by.is_none())
        {
            match &entry.archive {
                Ok(archive) if holds_the_same(archive.manifest(), &wanted) => {
                    match self.check(archive, true).await {
                        Err(error) if error.is_damage() => damage = Some(error),
                        outcome => return outcome,
                    }
                }
                Ok(_) => {}
                Err(error) => damage = Some(error.clone()).filter(Error::is_damage).or(damage),
            }
        }

        // The same leaves give the same id, which is how a later run finds its finished parts.
        let identity = (
            wanted.server.key(),
            &wanted.database,
            &wanted.incarnation,
            wanted.purges,
            &wanted.leaf_digest,
        );
        let stem = &sha256(serde_json::json!(identity).to_string().as_bytes())[..16];
        let mut failed = 0;
        for id in (1..).map(|copy: u64| format!("{stem}-{copy}")) {
            if self.entries.iter().any(|entry| entry.id == id) {
                continue;
            }
            let folder = Folder {
                store: self.store.clone(),
                path: manifest::data_folder(self.db.name(), &id),
            };
            let existing = self.store.list(&folder.path).await?;
            if let Some(error) = damage.take() {
                // Damage is the archive's only if the store reads well and the source stood still.
                self.store.probe().await?;
                self.snapshot.confirm(self.db).await?;
                tracing::warn!("{error}; writing another copy");
            }
            match self.write(id, stem, &folder, &existing).await {
                Err(error) if error.is_damage() && !existing.is_empty() => damage = Some(error),
                outcome => return outcome,
            }
            failed += 1;
            if failed == MOST_FAILED_COPIES {
                break;
            }
        }
        Err(Error::Mismatch(format!(
            "{MOST_FAILED_COPIES} copies have failed verification, the last because {}; mend the cause, then remove those of {}-* that have no manifest",
            damage.map(|error| error.to_string()).unwrap_or_default(),
            self.store
                .locate(&manifest::data_folder(self.db.name(), stem)),
        )))
    }

    async fn write(
        &self,
        id: String,
        stem: &str,
        folder: &Folder,
        existing: &BTreeMap<String, Listed>,
    ) -> Result<Verified, Error> {
        let packed = pack(self.db, self.snapshot, folder, existing, self.progress).await?;
        let mut manifest = self.manifest(id, packed);
        let verified = self
            .check(&Archive::new(self.store, manifest.clone()), false)
            .await?;
        manifest.supersedes =
            superseded(&verified.archive, self.snapshot, stem, self.entries).await?;
        put_json(self.store, &manifest.key(), &manifest).await?;
        if !is_committed(self.store, &manifest).await? {
            // Not damage: another process may have committed the same parts, which the next call reuses.
            return Err(Error::Store(crate::store::Error::Failed {
                request: format!("reading back {}", self.store.locate(&manifest.key())),
                cause: "it is not the manifest that was written".into(),
            }));
        }
        Ok(Verified {
            archive: Archive::new(self.store, manifest),
            ..verified
        })
    }

    /// The only place where a [`Verified`] is made.
    async fn check(&self, archive: &Archive, is_reused: bool) -> Result<Verified, Error> {
        let archive = archive.current_objects_only();
        let objects = self.store.list(&archive.manifest().data_folder()).await?;
        if let Some(absent) = archive
            .manifest()
            .objects()
            .find(|object| !objects.contains_key(&object.name))
        {
            return Err(archive.damaged(&absent.name, super::stored::MISSING));
        }
        match verify(&archive, self.progress).await {
            Err(Error::Damaged { object, problem }) if problem == super::stored::MISSING => {
                return Err(listed_but_missing(&object));
            }
            outcome => outcome?,
        }
        if self.options.compare {
            compare_bodies(&archive, self.db, self.snapshot, self.progress).await?;
        }
        self.snapshot.confirm(self.db).await?;
        Ok(Verified {
            snapshot: self.snapshot.clone(),
            archive,
            objects,
            is_reused,
        })
    }

    fn manifest(&self, id: String, packed: Packed) -> Manifest {
        let Snapshot { state, listing } = self.snapshot;
        let Packed {
            parts,
            locals,
            blobs,
            attachments,
        } = packed;
        let blob_bytes: u64 = blobs.values().map(|blob| blob.size).sum();
        let bytes = |size: fn(&manifest::Part) -> u64| {
            parts.iter().chain(&locals).map(size).sum::<u64>() + blob_bytes
        };
        Manifest {
            format: FORMAT,
            id,
            database: self.db.name().to_owned(),
            created_at: self.options.now.trunc_subsecs(3),
            created_by: concat!("timebox ", env!("CARGO_PKG_VERSION")).to_owned(),
            server: self.db.couch().identity(),
            owner: state
                .marker
                .as_ref()
                .and_then(|marker| marker.owner.clone()),
            incarnation: state.incarnation(),
            period: self
                .options
                .period
                .map(|(start, end)| Period { start, end }),
            properties: state.properties.clone(),
            purges: state.info.purges,
            totals: Totals {
                documents: listing.counts.live,
                deleted_documents: listing.counts.deleted,
                revisions: listing.counts.revisions,
                attachments,
                local_documents: locals.iter().map(|part| part.span.revisions).sum(),
                raw_bytes: bytes(|part| part.raw_size),
                stored_bytes: bytes(|part| part.object.size),
            },
            omissions: state.omissions(),
            supersedes: Vec::new(),
            leaf_digest: listing.digest.clone(),
            local_digest: state.local_digest.clone(),
            parts,
            locals,
            blobs: blobs.into_values().collect(),
        }
    }
}

/// Whether `stored` claims to be an archive of the same database in the same state.
fn holds_the_same(stored: &Manifest, wanted: &Manifest) -> bool {
    stored.server.key() == wanted.server.key()
        && stored.incarnation == wanted.incarnation
        && stored.owner == wanted.owner
        && stored.purges == wanted.purges
        && stored.properties == wanted.properties
        && stored.leaf_digest == wanted.leaf_digest
        && stored.local_digest == wanted.local_digest
}

async fn is_committed(store: &Store, manifest: &Manifest) -> Result<bool, Error> {
    let stored = store.get(&manifest.key(), MANIFEST_LIMIT).await?;
    let parse = |stored: crate::store::Object| {
        Manifest::parse(&stored.bytes, "", &manifest.database, &manifest.id).ok()
    };
    Ok(stored.and_then(parse).as_ref() == Some(manifest))
}

async fn put_json(store: &Store, key: &str, value: &impl serde::Serialize) -> Result<(), Error> {
    let mut json = serde_json::to_vec_pretty(value).expect("plain data has a JSON form");
    json.push(b'\n');
    store.put(key, json.into(), Tier::Catalog).await?;
    Ok(())
}
