//! Makes a box's design docs match a set, without touching anybody else's.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{Stored, stored};
use super::{DesignDoc, DesignSet, Note, check, delete, rejection, staging, write};
use crate::couch::{self, Database, DatabaseInfo};
use crate::lifecycle::Error;
use crate::lifecycle::owned::OwnedBox;
use crate::marker::STAGING_PREFIX;

/// By id, the digests of the versions that are Timebox's to replace.
pub(in crate::lifecycle) type Written = BTreeMap<String, BTreeSet<String>>;

pub(in crate::lifecycle) struct Sync<'a> {
    owned: &'a mut OwnedBox,
    partitioned: bool,
    has_data: bool,
    present: BTreeMap<String, Stored>,
    written: Written,
    building: BTreeSet<String>,
    notes: Vec<Note>,
}

impl<'a> Sync<'a> {
    pub async fn start(owned: &'a mut OwnedBox, info: &DatabaseInfo) -> Result<Self, Error> {
        let present = stored(&owned.db).await?;
        Ok(Self {
            partitioned: info.partitioned,
            has_data: info.doc_count > present.len() as u64,
            written: owned.marker.provisioning.design_docs.clone(),
            owned,
            present,
            building: BTreeSet::new(),
            notes: Vec::new(),
        })
    }

    /// Applies the design docs and tombstones of `set` whose ids are `wanted`.
    pub async fn apply(
        &mut self,
        set: &DesignSet,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<(), Error> {
        for (id, why) in &set.broken {
            self.notes.push(Note::Invalid {
                id: id.clone(),
                why: why.clone(),
            });
        }
        let mut changes = Vec::new();
        for (id, doc) in set.docs_for(self.partitioned).filter(|(id, _)| wanted(id)) {
            let digest = doc.digest();
            match self.present.get(id) {
                Some(stored) if stored.doc.digest() == digest => {
                    drop(self.written.insert(id.clone(), [digest].into()))
                }
                Some(_) if !self.is_ours(id) => self.notes.push(Note::Foreign { id: id.clone() }),
                _ => changes.push((id, doc)),
            }
        }
        if !changes.is_empty() {
            // Recorded first, or a crash after a write would make it look like somebody else's.
            for (id, doc) in &changes {
                let old = self.present.get(*id).map(|stored| stored.doc.digest());
                self.written.insert(
                    (*id).clone(),
                    old.into_iter().chain([doc.digest()]).collect(),
                );
            }
            self.owned
                .update(|marker| marker.provisioning.design_docs = self.written.clone())
                .await?;
        }
        for (id, doc) in changes {
            let note = match self.change(id, doc).await {
                Ok(note) => note,
                Err(error) => Some(Note::Invalid {
                    id: id.clone(),
                    why: rejection(&error).ok_or(error)?,
                }),
            };
            self.notes.extend(note);
        }
        let unlisted = |id: &&String| wanted(id) && !set.docs.contains_key(*id) && self.is_ours(id);
        for id in self
            .present
            .keys()
            .filter(unlisted)
            .cloned()
            .collect::<Vec<_>>()
        {
            if set.has_tombstone(&id).await? {
                self.owned.confirm().await?;
                delete(&self.owned.db, &id, &self.present[&id].rev).await?;
                self.present.remove(&id);
                self.written.remove(&id);
            }
        }
        Ok(())
    }

    /// The ids that were invalid, and of which the box has no version at all.
    pub fn lacking(&self) -> BTreeSet<String> {
        let invalid = self.notes.iter().filter_map(|note| match note {
            Note::Invalid { id, .. } => Some(id.clone()),
            _ => None,
        });
        invalid
            .filter(|id| !self.present.contains_key(id))
            .collect()
    }

    /// The ids that Timebox wrote and somebody has since deleted.
    pub fn removed(&self) -> BTreeSet<String> {
        self.written
            .keys()
            .filter(|id| !self.present.contains_key(*id))
            .cloned()
            .collect()
    }

    pub async fn finish(self) -> Result<(Written, Vec<Note>), Error> {
        for (id, stored) in &self.present {
            if id.starts_with(STAGING_PREFIX) && !self.building.contains(id) {
                delete(&self.owned.db, id, &stored.rev).await?;
            }
        }
        Ok((self.written, self.notes))
    }

    fn is_ours(&self, id: &str) -> bool {
        let stored = self.present.get(id).zip(self.written.get(id));
        stored.is_some_and(|(stored, digests)| digests.contains(&stored.doc.digest()))
    }

    async fn change(&mut self, id: &str, doc: DesignDoc) -> Result<Option<Note>, couch::Error> {
        let db = self.owned.db.clone();
        if let Some(why) = check::hidden_fault(&db, &doc).await? {
            return Ok(Some(Note::Invalid {
                id: id.to_owned(),
                why,
            }));
        }
        let old = self.present.get(id);
        let old_indexes = old
            .and_then(|old| old.doc.indexes())
            .map(|indexes| indexes.digest());
        // A box that is about to be published is better off with a slow index than with none.
        let can_wait = self.has_data && (old.is_some() || self.owned.marker.provisioning.complete);
        let staged = doc
            .indexes()
            .filter(|indexes| can_wait && Some(indexes.digest()) != old_indexes);
        if let Some(indexes) = &staged {
            let staging_id = staging::id_for(id);
            self.store(&db, &staging_id, indexes.clone()).await?;
            if !staging::is_built(&db, &staging_id, indexes, self.partitioned).await? {
                self.building.insert(staging_id);
                return Ok(Some(Note::Building { id: id.to_owned() }));
            }
        }
        let digest = doc.digest();
        self.store(&db, id, doc).await?;
        self.written.insert(id.to_owned(), [digest].into());
        if let Some(indexes) = &staged {
            staging::hand_over(&db, id, indexes, self.partitioned).await?;
        }
        Ok(None)
    }

    async fn store(&mut self, db: &Database, id: &str, doc: DesignDoc) -> Result<(), couch::Error> {
        let old = self.present.get(id);
        if old.is_none_or(|old| old.doc.digest() != doc.digest()) {
            let rev = write(db, id, &doc, old.map(|old| old.rev.as_str())).await?;
            self.present.insert(id.to_owned(), Stored { rev, doc });
        }
        Ok(())
    }
}
