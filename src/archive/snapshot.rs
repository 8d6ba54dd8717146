//! What a database held at one moment, so that any later change can be noticed.

use super::locals::LocalDigest;
use super::manifest::{Incarnation, Omission, Properties};
use super::{Error, Listing};
use crate::couch::{self, Database, DatabaseInfo};
use crate::marker::Marker;
use crate::progress::Progress;

/// Small, and cheap to clone: the leaves are in a temporary file.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(super) state: State,
    pub(super) listing: Listing,
}

/// Everything that can change without a row in the changes feed.
#[derive(Clone, Debug)]
pub(super) struct State {
    pub info: DatabaseInfo,
    pub marker: Option<Marker>,
    pub properties: Properties,
    /// `None` if the server refuses to list `_local` documents.
    pub local_digest: Option<String>,
}

impl Snapshot {
    /// Lists the whole database.
    pub async fn take(db: &Database) -> Result<Self, Error> {
        Self::take_showing(db, &Progress::default()).await
    }

    pub(super) async fn take_showing(db: &Database, progress: &Progress) -> Result<Self, Error> {
        let db = &db.background();
        let changed = |change| Error::SourceChanged {
            database: db.name().to_owned(),
            change,
        };
        let state = State::read(db).await.map_err(|error| vanished(db, error))?;
        let expected = state.info.documents();
        progress.start("listing", Some(expected));
        let listing = Listing::take(db, None, expected, progress).await;
        let listing = listing.map_err(|error| vanished(db, error))?;
        if let Some(id) = &listing.unsettled {
            return Err(changed(format!("the document {id:?} was written")));
        }
        let listed = listing.counts.all_documents();
        if listed < expected {
            return Err(state.difference(&State::read(db).await?).map_or_else(
                || Error::Mismatch(format!(
                    "the changes feed of {} shows {listed} documents, but the database counts {expected}; a copy of a shard may be behind",
                    db.name()
                )),
                changed,
            ));
        }
        Ok(Self { state, listing })
    }

    /// Live and deleted documents, Timebox's own included, as [`DatabaseInfo::documents`] counts.
    pub fn documents(&self) -> u64 {
        self.listing.counts.all_documents()
    }

    /// How many purges there had been.
    pub fn purges(&self) -> u64 {
        self.state.info.purges
    }

    /// What `later` has that an archive of this snapshot would lack.
    pub fn difference(&self, later: &Self) -> Option<String> {
        self.state.difference(&later.state).or_else(|| {
            (self.listing.digest != later.listing.digest).then(|| {
                match later.listing.first_not_in(&self.listing) {
                    Ok(Some(id)) => format!("the document {id:?} was written"),
                    _ => "its revisions are not the same".to_owned(),
                }
            })
        })
    }

    /// Like [`Self::difference`] with the database as it is now, in a handful of requests. The
    /// changes feed is read last, since a write is the likeliest change.
    pub async fn change_since(&self, db: &Database) -> Result<Option<String>, Error> {
        self.look(db, State::read(db)).await
    }

    /// Like [`Self::change_since`], without `_local` documents, which can take many requests.
    pub async fn quick_change_since(&self, db: &Database) -> Result<Option<String>, Error> {
        let (revs_limit, locals) = (self.state.properties.revs_limit, &self.state.local_digest);
        self.look(db, State::read_rest(db, revs_limit, locals.clone()))
            .await
    }

    async fn look(
        &self,
        db: &Database,
        now: impl Future<Output = Result<State, Error>>,
    ) -> Result<Option<String>, Error> {
        let outcome = async { self.change_to(db, now.await?).await }.await;
        match outcome.map_err(|error| vanished(db, error)) {
            Err(Error::NoDatabase(_)) => Ok(Some("it no longer exists".into())),
            outcome => outcome,
        }
    }

    async fn change_to(&self, db: &Database, now: State) -> Result<Option<String>, Error> {
        if let Some(difference) = self.state.difference(&now) {
            return Ok(Some(difference));
        }
        let (had, has) = (self.documents(), now.info.documents());
        let since = Some(self.listing.last_seq.as_str());
        let recent = Listing::take(db, since, has, &Progress::default()).await?;
        if let Some(id) = recent.first_not_in(&self.listing)?.or(recent.unsettled) {
            return Ok(Some(format!("the document {id:?} was written")));
        }
        let is_explained = (had..=had + recent.counts.own_records).contains(&has);
        Ok((!is_explained).then(|| format!("it counts {has} documents, where {had} were listed")))
    }

    /// Fails with [`Error::SourceChanged`] if the database has changed.
    pub(super) async fn confirm(&self, db: &Database) -> Result<(), Error> {
        match self.change_since(db).await? {
            Some(change) => Err(Error::SourceChanged {
                database: db.name().to_owned(),
                change,
            }),
            None => Ok(()),
        }
    }
}

impl State {
    async fn read(db: &Database) -> Result<Self, Error> {
        let revs_limit = async { Ok(db.get(&["_revs_limit"]).probe().json().await?) };
        let revs_limit = unless_refused(db, revs_limit.await)?;
        let local_digest = unless_refused(db, LocalDigest::of(db).await)?;
        Self::read_rest(db, revs_limit, local_digest).await
    }

    async fn read_rest(
        db: &Database,
        revs_limit: Option<u64>,
        local_digest: Option<String>,
    ) -> Result<Self, Error> {
        let (marker, security) = tokio::try_join!(db.marker(), db.security())?;
        // Last, so that nothing above can have come from a database that had vanished.
        let info = db.info().await?;
        let info = info.ok_or_else(|| Error::NoDatabase(db.name().to_owned()))?;
        let properties = Properties {
            partitioned: info.partitioned,
            shards: info.shards,
            revs_limit,
            security: security.without_seal(),
        };
        Ok(Self {
            info,
            marker,
            properties,
            local_digest,
        })
    }

    pub fn incarnation(&self) -> Incarnation {
        Incarnation {
            instance_start_time: self.info.instance_start_time,
            marker_id: self.marker.as_ref().map(|marker| marker.id.clone()),
        }
    }

    pub fn omissions(&self) -> Vec<Omission> {
        let refused = [
            (self.local_digest.is_none(), Omission::LocalDocuments),
            (self.properties.revs_limit.is_none(), Omission::RevsLimit),
        ];
        refused
            .into_iter()
            .filter_map(|(is, omission)| is.then_some(omission))
            .collect()
    }

    fn difference(&self, later: &Self) -> Option<String> {
        let (was, is) = (&self.properties, &later.properties);
        let pin = |state: &Self| state.marker.as_ref().and_then(|marker| marker.pin.clone());
        let changes = [
            (
                self.incarnation() != later.incarnation(),
                "it was deleted and created again, or its marker was replaced",
            ),
            (
                self.info.purges != later.info.purges,
                "documents were purged",
            ),
            (pin(self) != pin(later), "it was pinned or released"),
            (was.security != is.security, "its _security was changed"),
            (
                was.revs_limit != is.revs_limit,
                "its _revs_limit was changed",
            ),
            (
                self.local_digest != later.local_digest,
                "its _local documents were changed",
            ),
        ];
        changes
            .into_iter()
            .find_map(|(has, change)| has.then(|| change.to_owned()))
    }
}

/// Whether the server has decided that this client may not use an endpoint, as Cloudant does for
/// those that no IAM role lists.
pub fn is_definite_refusal(db: &Database, error: &couch::Error) -> bool {
    let Some(refusal) = error.refusal() else {
        return false;
    };
    match refusal.status.as_u16() {
        // A gateway's refusal has no `error` field, and says nothing about the role.
        401 | 403 => !refusal.error.is_empty(),
        404 | 405 => db.couch().is_cloudant() && !refusal.error.is_empty(),
        _ => false,
    }
}

/// CouchDB shows these to whoever may read the database, so there a refusal is a fault.
pub(super) fn unless_refused<T>(
    db: &Database,
    outcome: Result<T, Error>,
) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Couch(error)) if db.couch().is_cloudant() && is_definite_refusal(db, &error) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn vanished(db: &Database, error: Error) -> Error {
    match error {
        Error::Couch(error) if error.is_not_found() => Error::NoDatabase(db.name().to_owned()),
        error => error,
    }
}
