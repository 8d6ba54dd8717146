//! Gives a box its marker, its design docs and its `_security`, in that order.

use super::design::{DesignSet, Note, Sync, digest};
use super::owned::OwnedBox;
use super::{Error, seal};
use crate::couch::{Database, DatabaseInfo, Security};
use crate::marker::Marker;
use crate::plan::{BoxState, DesignSource, Policy, Provision, Timing};

/// What a box passes on to the next.
#[derive(Debug)]
pub struct Inheritance {
    pub from: String,
    pub design_docs: DesignSet,
    pub security: Security,
}

impl Inheritance {
    pub async fn read(db: &Database, partitioned: bool) -> Result<Self, Error> {
        let (design_docs, security) =
            tokio::try_join!(DesignSet::from_database(db, partitioned), db.security())?;
        Ok(Self {
            from: db.name().to_owned(),
            design_docs,
            security: security.without_seal(),
        })
    }
}

/// Writes our marker, with `change` made to it, into a box whose state has just been read.
pub(super) async fn claim(
    db: &Database,
    state: &BoxState,
    policy: &Policy,
    change: impl FnOnce(&mut Marker),
) -> Result<Marker, Error> {
    let mut marker = state.marker.clone().unwrap_or_else(|| Marker::fresh(None));
    marker.owner = Some(policy.owner.clone());
    change(&mut marker);
    // The grace period that another owner began does not count.
    marker.retirement = marker.retirement.called_off();
    if state.documents > 0 {
        seal::unseal(db).await?;
    }
    if !marker.provisioning.complete {
        let security = db.security().await?;
        if state.documents == 0 || security.is_default() {
            marker.provisioning.security = Some(digest(&security));
        }
    }
    // Looked at again as late as can be, in case a restore or another operator has claimed it.
    if db.marker().await? != state.marker {
        return Err(Error::changed(db, "somebody else marked it"));
    }
    db.set_marker(&marker).await?;
    Ok(marker)
}

/// `declared` holds the design docs of the ConfigMap or template database, where they apply, and
/// `inherited` what the source box has.
pub(super) async fn provision(
    owned: &mut OwnedBox,
    info: &DatabaseInfo,
    policy: &Policy,
    step: &Provision,
    declared: Option<&Result<DesignSet, String>>,
    inherited: Option<&Inheritance>,
) -> Result<Vec<Note>, Error> {
    let is_complete = owned.marker.provisioning.complete;
    let copied = inherited.map(|inherited| &inherited.design_docs);
    let (main, mut notes) = match declared {
        Some(Ok(declared)) => (Some(declared), Vec::new()),
        // Publishing a box without its validators and views would be worse than waiting.
        Some(Err(why)) if !is_complete && copied.is_none() => {
            return Err(Error::NoDesignSource(why.clone()));
        }
        Some(Err(why)) => (
            copied.filter(|_| !is_complete),
            vec![Note::SourceMissing(why.clone())],
        ),
        None => (
            copied.filter(|_| policy.design_source == DesignSource::CopyForward),
            Vec::new(),
        ),
    };
    let mut written = owned.marker.provisioning.design_docs.clone();
    if let Some(main) = main {
        let mut sync = Sync::start(owned, info).await?;
        // The last copy into a box that is in use must not undo a deletion made there.
        let is_last_copy = is_complete && declared.is_none() && step.timing == Timing::Current;
        let removed = if is_last_copy {
            sync.removed()
        } else {
            Default::default()
        };
        sync.apply(main, |id| !removed.contains(id)).await?;
        // A bad edit in Git leaves a new box with the last good version, not with none.
        let lacking = sync.lacking();
        if let Some(copied) =
            copied.filter(|_| declared.is_some_and(Result::is_ok) && !lacking.is_empty())
        {
            sync.apply(copied, |id| lacking.contains(id)).await?;
        }
        let found;
        (written, found) = sync.finish().await?;
        notes.extend(found);
    }

    let mut security = owned.marker.provisioning.security.clone();
    if step.timing != Timing::Past {
        security = secure(owned, policy, step.timing, inherited, &mut notes)
            .await?
            .or(security);
    }
    let is_building = notes
        .iter()
        .any(|note| matches!(note, Note::Building { .. }));
    let finished = owned.update(|marker| {
        let progress = &mut marker.provisioning;
        progress.complete = true;
        progress.upcoming = step.timing == Timing::Upcoming || (progress.upcoming && is_building);
        progress.design_docs = written.clone();
        progress.security = security.clone();
    });
    finished.await?;
    Ok(notes)
}

/// Returns the digest of the box's `_security`, if that is now what Timebox wants it to be.
pub(super) async fn secure(
    owned: &mut OwnedBox,
    policy: &Policy,
    timing: Timing,
    inherited: Option<&Inheritance>,
    notes: &mut Vec<Note>,
) -> Result<Option<String>, Error> {
    let declared = policy
        .security
        .as_ref()
        .and_then(|value| value.as_object())
        .cloned()
        .map(Security);
    let Some(wanted) = declared
        .as_ref()
        .or(inherited.map(|inherited| &inherited.security))
    else {
        return Ok(None);
    };
    let actual = owned.db.security().await?;
    if actual == *wanted {
        return Ok(Some(digest(&actual)));
    }
    if let (None, Some(inherited)) = (&declared, inherited) {
        // Somebody set the access to a box that is in use, and an older box's must not replace it.
        if timing == Timing::Current && owned.marker.provisioning.security != Some(digest(&actual))
        {
            return Ok(None);
        }
        if !wanted.is_private(owned.db.couch().is_cloudant()) {
            notes.push(Note::PublicSecurity {
                from: inherited.from.clone(),
            });
            return Ok(None);
        }
    }
    owned.confirm().await?;
    owned.db.set_security(wanted).await?;
    Ok(Some(digest(wanted)))
}
