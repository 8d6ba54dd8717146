//! Finds one document, reading only the parts whose range can hold its id.

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::manifest::Part;
use super::revision::{order, rank};
use super::{Archive, Error, Revision};

const PARTS_AT_ONCE: usize = 4;

/// A document in one archive.
#[derive(Clone, Debug)]
pub struct Found {
    pub archive: Archive,
    /// Its leaves. The first is the one that CouchDB would show.
    pub revisions: Vec<Revision>,
}

/// The revision that CouchDB would show once the archives of `merged` had all been restored.
pub fn winner<'a>(merged: &[&'a Found]) -> Option<(&'a Archive, &'a Revision)> {
    let revisions = merged.iter().flat_map(|found| {
        found
            .revisions
            .iter()
            .map(|revision| (&found.archive, revision))
    });
    let histories = revisions
        .clone()
        .filter_map(|(_, revision)| revision.ancestry().ok())
        .collect_vec();
    let is_leaf =
        |rev: &str| merged.len() == 1 || !histories.iter().any(|later| later.descends_from(rev));
    revisions
        .filter(|(_, revision)| is_leaf(&revision.rev))
        .max_by_key(|(_, revision)| rank(&revision.rev, revision.deleted))
}

pub async fn lookup(archives: &[Archive], id: &str) -> Result<Vec<Found>, Error> {
    let searches = archives
        .iter()
        .map(|archive| search(archive, id))
        .collect_vec();
    let mut found: Vec<Found> = stream::iter(searches)
        .buffered(PARTS_AT_ONCE)
        .try_collect()
        .await?;
    found.retain(|found| !found.revisions.is_empty());
    Ok(found)
}

async fn search(archive: &Archive, id: &str) -> Result<Found, Error> {
    let manifest = archive.manifest();
    let parts = if id.starts_with("_local/") {
        &manifest.locals
    } else {
        manifest.revision_parts()
    };
    let can_hold = |part: &&Part| {
        (order(&part.span.first_id)..=order(&part.span.last_id)).contains(&order(id))
    };
    let mut revisions = Vec::new();
    for part in parts.iter().filter(can_hold) {
        for line in archive.content(part).await?.lines() {
            let line = line?;
            let is_past = line.last().is_some_and(|last| order(&last.id) > order(id));
            revisions.extend(line.into_iter().filter(|revision| revision.id == id));
            if is_past {
                break;
            }
        }
    }
    for revision in &mut revisions {
        // A slice would keep its whole part in memory.
        revision.json = revision.json.to_vec().into();
    }
    revisions.sort_by(|a, b| rank(&b.rev, b.deleted).cmp(&rank(&a.rev, a.deleted)));
    Ok(Found {
        archive: archive.clone(),
        revisions,
    })
}
