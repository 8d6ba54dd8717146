//! Brings a database back from its archives, or from a couchbackup file. Nothing here deletes one.
//!
//! The order is marker, `_revs_limit`, documents, design docs, `_local` documents, `_security`.
//! A validator written earlier would judge the documents, and `_security` written earlier would
//! let the application see half a box. Every revision is read back and compared with the archive.

mod file;
mod local_documents;
mod target;

use std::collections::VecDeque;

use futures::TryStreamExt;
use serde::Serialize;
use serde::de::IgnoredAny;

pub use crate::archive::Selector;
use crate::archive::compare::{self, Rule, Side};
use crate::archive::{self, Archive, Edits, Listing, Manifest, ReadBack, Writer, catalog};
use crate::couch::{self, CreateOptions, Database};
use crate::marker::{Owner, Pin};
use crate::progress::Progress;
use crate::store::Store;
pub use file::from_file;
use target::{Claim, Target};
pub use target::{pin_existing, release};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Archive(#[from] archive::Error),
    #[error(transparent)]
    Couch(#[from] couch::Error),
    #[error("{database} {problem}; restore under another name, or delete it first if you are sure")]
    TargetNotEmpty { database: String, problem: String },
    #[error("{0} was deleted or taken over while it was being restored; start again")]
    TargetReplaced(String),
}

impl Error {
    /// A short, stable name for conditions and metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Archive(error) => error.reason(),
            Self::Couch(error) => error.reason(),
            Self::TargetNotEmpty { .. } => "TargetNotEmpty",
            Self::TargetReplaced(_) => "TargetReplaced",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub result: Done,
    /// The ids of the archives that it holds. Empty for a box that still existed, and for a file.
    pub archives: Vec<String>,
    pub revisions: u64,
    /// What could not be brought back as it was.
    pub warnings: Vec<String>,
}

impl Outcome {
    pub fn still_existed() -> Self {
        Self {
            result: Done::StillExisted,
            archives: Vec::new(),
            revisions: 0,
            warnings: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Done {
    Restored,
    /// An earlier run had finished.
    AlreadyRestored,
    /// The box had not been deleted, so it was only unsealed and pinned.
    StillExisted,
}

/// The archives that make up one database.
#[derive(Clone, Debug)]
pub struct Restoration {
    /// Oldest first, and never empty.
    archives: Vec<Archive>,
}

impl Restoration {
    pub async fn find(store: &Store, database: &str, selector: Selector) -> Result<Self, Error> {
        Ok(Self {
            archives: catalog::select(store, database, &selector).await?,
        })
    }

    pub fn manifests(&self) -> impl DoubleEndedIterator<Item = &Manifest> {
        self.archives.iter().map(Archive::manifest)
    }

    /// Its settings are the ones restored.
    fn newest(&self) -> &Archive {
        &self.archives[self.archives.len() - 1]
    }

    pub fn create_options(&self, db: &Database) -> CreateOptions {
        let properties = &self.newest().manifest().properties;
        CreateOptions {
            partitioned: properties.partitioned,
            shards: db.couch().shards_like(properties.shards),
        }
    }

    /// Creates `db` if it is absent, and carries on where an earlier run stopped. Without an
    /// `owner`, the box keeps the one that it was archived with.
    pub async fn run(
        &self,
        db: &Database,
        owner: Option<Owner>,
        pin: Pin,
        progress: &Progress,
    ) -> Result<Outcome, Error> {
        let owner = owner.or_else(|| {
            self.manifests()
                .rev()
                .find_map(|manifest| manifest.owner.clone())
        });
        let mut outcome = Outcome {
            result: Done::Restored,
            archives: self
                .manifests()
                .map(|manifest| manifest.id.clone())
                .collect(),
            revisions: self
                .manifests()
                .map(|manifest| manifest.totals.revisions)
                .sum(),
            warnings: Vec::new(),
        };
        let claim = Claim {
            sources: outcome.archives.clone(),
            marker_ids: (self.manifests())
                .filter_map(|it| Some((it.id.clone(), it.incarnation.marker_id.clone()?)))
                .collect(),
            create: Some(self.create_options(db)),
            is_own_name: db.name() == self.newest().manifest().database,
            owner,
            pin,
        };
        match claim.make(db).await? {
            Ok(target) => {
                outcome.warnings = Box::pin(self.fill(&target, outcome.revisions, progress)).await?
            }
            Err(Done::StillExisted) => return self.still_existed(db).await,
            Err(result) => outcome.result = result,
        }
        Ok(outcome)
    }

    /// What there is to say of a box that was only pinned.
    pub async fn still_existed(&self, db: &Database) -> Result<Outcome, Error> {
        let marker = db.marker().await?;
        let restored = marker.as_ref().and_then(|marker| marker.restore.as_ref());
        let is_foreign = |manifest: &&Manifest| {
            manifest.incarnation.marker_id.as_ref() != marker.as_ref().map(|marker| &marker.id)
                && !restored.is_some_and(|restore| restore.archives.contains(&manifest.id))
        };
        let warn = |Manifest { id, database, .. }: &Manifest| {
            format!(
                "the archive {id} may be of an earlier {database}, and was not written into this one; restore it under another name"
            )
        };
        let warnings = self.manifests().filter(is_foreign).map(warn).collect();
        Ok(Outcome {
            warnings,
            ..Outcome::still_existed()
        })
    }

    async fn fill(
        &self,
        target: &Target,
        revisions: u64,
        progress: &Progress,
    ) -> Result<Vec<String>, Error> {
        let db = &target.db;
        let omissions = self.manifests().flat_map(|manifest| &manifest.omissions);
        let mut warnings: Vec<String> = omissions
            .map(|what| format!("the archive lacks {what}, which its server refused to show"))
            .collect();
        warnings.dedup();
        warnings.extend(self.write_revs_limit(db).await?);
        progress.start("restoring", Some(revisions));
        let was_read_back = self.write_revisions(target, progress).await?;
        warnings.extend(local_documents::restore(&self.archives, target).await?);
        if !target.earlier.security_done {
            warnings.extend(self.write_security(db).await?);
            target.record_security().await?;
        }
        let is_proven = was_read_back && self.counts_enough(db).await?;
        if !is_proven && let Some(difference) = self.difference(db, revisions, progress).await? {
            // The record of progress was wrong, so the next run must not trust it.
            target.record(0).await?;
            return Err(archive::Error::Mismatch(difference).into());
        }
        target.complete().await?;
        Ok(warnings)
    }

    /// Before any document, because a write cuts its history to the limit.
    async fn write_revs_limit(&self, db: &Database) -> Result<Option<String>, Error> {
        let Some(limit) = self
            .manifests()
            .filter_map(|manifest| manifest.properties.revs_limit)
            .max()
        else {
            return Ok(None);
        };
        let write = async {
            if db.get(&["_revs_limit"]).probe().json::<u64>().await? != limit {
                db.put(&["_revs_limit"])
                    .probe()
                    .json_body(&limit)
                    .json::<IgnoredAny>()
                    .await?;
            }
            Ok::<_, couch::Error>(())
        };
        match write.await {
            Err(error) if archive::is_definite_refusal(db, &error) => {
                Ok(Some(format!("_revs_limit was not set to {limit}: {error}")))
            }
            outcome => Ok(outcome.map(|()| None)?),
        }
    }

    /// Says whether this run wrote all of one archive, and read each revision back unchanged.
    async fn write_revisions(&self, target: &Target, progress: &Progress) -> Result<bool, Error> {
        let mut was_read_back = target.earlier.parts_done == 0 && self.archives.len() == 1;
        let mut writer = Writer::new(&target.db, Edits::Existing, progress);
        let mut parts_read = 0;
        // Each part's number, and how many documents the writer had taken at its end.
        let mut unconfirmed = VecDeque::new();
        for (archive, parts) in Archive::in_writing_order(&self.archives) {
            let skipped = target
                .earlier
                .parts_done
                .saturating_sub(parts_read)
                .min(parts.len() as u64);
            let (done, to_do) = parts.split_at(skipped as usize);
            progress.advance(done.iter().map(|part| part.span.revisions).sum());
            parts_read += skipped;
            let mut contents = archive.contents(to_do);
            let mut read_back = was_read_back.then(|| ReadBack::new(&target.db));
            while let Some(content) = contents.try_next().await? {
                for line in content.lines() {
                    for revision in line? {
                        match revision.has_stubs {
                            true => {
                                writer
                                    .stream(&revision, |_, stub| archive.chunks(stub))
                                    .await?
                            }
                            false => writer.push(revision.json.clone()).await?,
                        }
                        if let Some(read_back) = &mut read_back {
                            read_back.expect(revision, writer.pushed());
                            read_back.follow(writer.written()).await?;
                        }
                    }
                    while let Some((parts_done, _)) =
                        unconfirmed.pop_front_if(|(_, end)| *end <= writer.written())
                    {
                        target.record(parts_done).await?;
                    }
                }
                parts_read += 1;
                unconfirmed.push_back((parts_read, writer.pushed()));
            }
            // No design doc may overtake a document.
            writer.flush().await?;
            if let Some((parts_done, _)) = std::mem::take(&mut unconfirmed).pop_back() {
                target.record(parts_done).await?;
            }
            if let Some(read_back) = read_back {
                was_read_back = read_back.finish().await?;
            }
        }
        Ok(was_read_back)
    }

    /// A document can be purged, or its node replaced, after it has been read back.
    async fn counts_enough(&self, db: &Database) -> Result<bool, Error> {
        let count = db.info().await?.map_or(0, |info| info.documents());
        let totals = self.newest().manifest().totals;
        Ok(count >= totals.documents + totals.deleted_documents)
    }

    async fn write_security(&self, db: &Database) -> Result<Option<String>, Error> {
        // A month that an application recreated, or a restore that was abandoned, has the default,
        // which would lock the application out of the merged box.
        let mut archived = self
            .manifests()
            .rev()
            .map(|manifest| &manifest.properties.security);
        let chosen = archived.find(|security| !security.is_default());
        let mut security = chosen
            .unwrap_or(&self.newest().manifest().properties.security)
            .clone()
            .without_seal();
        let present = db.security().await?;
        let mut warning = None;
        // Private on Cloudant, such an object would make the database public on CouchDB.
        if !security.names_members() && present.names_members() {
            security
                .0
                .insert("members".into(), present.0["members"].clone());
            warning = Some("the archived _security names no members, which would make the database public, so it keeps the server's default members".to_owned());
        }
        if security != present {
            db.set_security(&security).await?;
        }
        Ok(warning)
    }

    /// The database may hold more than any one archive: another's documents, or a new write.
    async fn difference(
        &self,
        db: &Database,
        revisions: u64,
        progress: &Progress,
    ) -> Result<Option<String>, Error> {
        let explain = |archive: &Archive, difference| {
            format!(
                "{} differs from the archive {} after the restore: it {difference}",
                db.name(),
                archive.manifest().id
            )
        };
        progress.start("comparing", Some(revisions));
        let listing = Listing::take(db, None, revisions, &Progress::default()).await?;
        for archive in &self.archives {
            let (stored, live) = (
                Side::archive(archive.revisions()),
                Side::database(db, &listing),
            );
            if let Some(difference) =
                compare::difference(stored, live, Rule::Covers, progress).await?
            {
                return Ok(Some(explain(archive, difference)));
            }
        }
        Ok(None)
    }
}
