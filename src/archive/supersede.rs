//! Decides which earlier archives a new one replaces.
//!
//! A restore leaves a superseded archive out, so a wrong claim hides data. A marker can be forged
//! or stale, and two incarnations can share their creation second, so lineage alone is not enough:
//! the new archive must also be seen to hold what the old one does.

use super::catalog::Entry;
use super::compare::{self, Rule, Side};
use super::{Archive, Error, Snapshot};
use crate::progress::Progress;
use crate::store;

/// `stem` starts the id of every archive of this very snapshot.
pub(super) async fn superseded(
    new: &Archive,
    snapshot: &Snapshot,
    stem: &str,
    entries: &[Entry],
) -> Result<Vec<String>, Error> {
    let mut ids = Vec::new();
    for entry in entries.iter().filter(|entry| entry.superseded_by.is_none()) {
        let is_replaced = match &entry.archive {
            Ok(old) => replaces(new, old, snapshot).await?,
            Err(error) => error.is_damage() && entry.id.starts_with(stem),
        };
        ids.extend(is_replaced.then(|| entry.id.clone()));
    }
    Ok(ids)
}

async fn replaces(new: &Archive, old: &Archive, snapshot: &Snapshot) -> Result<bool, Error> {
    let (is, was) = (new.manifest(), old.manifest());
    let restore = snapshot
        .state
        .marker
        .as_ref()
        .and_then(|marker| marker.restore.as_ref());
    let was_restored =
        restore.is_some_and(|restore| restore.complete && restore.archives.contains(&was.id));
    let is_same_server = is.server.key() == was.server.key();
    let started = is.incarnation.instance_start_time;
    let is_identified = started.is_some() || is.incarnation.marker_id.is_some();
    let is_same_incarnation = is_same_server && is_identified && is.incarnation == was.incarnation;
    // Adoption gives a database its marker without creating it again.
    let is_as_old =
        is_same_server && started.is_some() && started == was.incarnation.instance_start_time;
    if !was_restored && !is_same_incarnation && !is_as_old {
        return Ok(false);
    }
    // A purge is meant to last, so a merge must not bring its documents back.
    let was_purged = match was_restored {
        true => is.purges > 0,
        false => is_same_incarnation && is.purges > was.purges,
    };
    if was_purged {
        return Ok(true);
    }
    // The server has since refused to list the `_local` documents that the old one holds.
    if is.local_digest.is_none() && was.totals.local_documents > 0 {
        return Ok(false);
    }
    if is_same_incarnation && is.leaf_digest == was.leaf_digest {
        return Ok(true);
    }
    let (earlier, later) = (
        Side::archive(old.revisions()),
        Side::archive(new.revisions()),
    );
    match compare::difference(earlier, later, Rule::Covers, &Progress::default()).await {
        Ok(None) => Ok(true),
        Ok(Some(difference)) => {
            tracing::info!(
                "the archive {} of {} stays in force, since the new one {difference}",
                was.id,
                was.database
            );
            Ok(false)
        }
        // Left in force, it would stop every restore. Only a purge lowers the count.
        Err(error) if error.is_damage() || matches!(error, Error::Store(store::Error::Cold(_))) => {
            let count = |archive: &Archive| {
                archive.manifest().totals.documents + archive.manifest().totals.deleted_documents
            };
            Ok((was_restored || is_same_incarnation) && count(new) >= count(old))
        }
        Err(error) => Err(error),
    }
}
