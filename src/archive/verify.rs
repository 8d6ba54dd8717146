//! Proves that an archive is whole, by reading all of it back.

use futures::TryStreamExt;

use super::compare::{self, Rule, Side};
use super::listing::LeafDigest;
use super::locals::LocalDigest;
use super::manifest::{Span, Totals};
use super::revision::order;
use super::{Archive, Error, Revision, Snapshot};
use crate::couch::Database;
use crate::progress::Progress;

/// Checks every object's SHA-256, parses every revision, and recounts what the manifest states.
///
/// The manifest's digests and document counts come from the database's listing, not from the
/// parts, so a match proves that the parts hold exactly the leaves that were listed.
pub async fn verify(archive: &Archive, progress: &Progress) -> Result<(), Error> {
    let manifest = archive.manifest();
    progress.start("verifying", Some(manifest.totals.revisions));
    archive.content(&manifest.parts[0]).await?;

    let mut tally = Tally::default();
    let mut contents = archive.contents(manifest.revision_parts());
    for part in manifest.revision_parts() {
        let damaged = |problem| archive.damaged(&part.object.name, problem);
        let mut span = Span::default();
        for line in contents
            .try_next()
            .await?
            .into_iter()
            .flat_map(|content| content.lines())
        {
            let line = line?;
            progress.advance(line.len() as u64);
            for revision in line {
                span.add(&revision.id);
                tally
                    .add(revision, archive)
                    .map_err(|cause| damaged(format!("is incomplete: {cause}")))?;
            }
            tokio::task::yield_now().await;
        }
        if span != part.span {
            return Err(damaged(
                "does not hold the documents that the manifest says".into(),
            ));
        }
    }
    for blob in &manifest.blobs {
        archive.object(blob).await?;
    }
    let (mut local_digest, mut locals) = (LocalDigest::default(), archive.local_documents());
    while let Some(line) = locals.try_next().await? {
        tally.totals.local_documents += line.len() as u64;
        line.iter()
            .try_for_each(|document| local_digest.add(document))?;
    }

    let (stated, local_digest) = (manifest.totals, local_digest.finish());
    let counted = Totals {
        raw_bytes: stated.raw_bytes,
        stored_bytes: stated.stored_bytes,
        ..tally.totals
    };
    let problem = if counted != stated || tally.leaves.finish() != manifest.leaf_digest {
        "revisions"
    } else if manifest
        .local_digest
        .as_ref()
        .is_some_and(|stated| *stated != local_digest)
    {
        "_local documents"
    } else {
        return Ok(());
    };
    Err(Error::Mismatch(format!(
        "{} does not hold the {problem} that the database listed",
        archive.store.locate(&manifest.data_folder())
    )))
}

/// Checks that the database holds just what the archive does: every body and attachment, its
/// `_local` documents, `_security` and settings.
pub async fn verify_live(
    archive: &Archive,
    db: &Database,
    progress: &Progress,
) -> Result<(), Error> {
    let snapshot = Snapshot::take_showing(db, progress).await?;
    compare_bodies(archive, db, &snapshot, progress).await?;
    let (stored, live) = (&archive.manifest().properties, &snapshot.state.properties);
    let locals = archive
        .manifest()
        .local_digest
        .as_ref()
        .zip(snapshot.state.local_digest.as_ref());
    let differences = [
        (stored.security != live.security, "_security"),
        (stored.partitioned != live.partitioned, "partitioning"),
        (
            stored
                .revs_limit
                .zip(live.revs_limit)
                .is_some_and(|(a, b)| a != b),
            "_revs_limit",
        ),
        (locals.is_some_and(|(a, b)| a != b), "_local documents"),
    ];
    match differences.into_iter().find(|(differs, _)| *differs) {
        Some((_, what)) => Err(mismatch(archive, db, &format!("has different {what}"))),
        None => Ok(()),
    }
}

/// A checksum over what was read cannot show a bad read. A second read can.
pub(super) async fn compare_bodies(
    archive: &Archive,
    db: &Database,
    snapshot: &Snapshot,
    progress: &Progress,
) -> Result<(), Error> {
    progress.start("comparing", Some(archive.manifest().totals.revisions));
    let (stored, live) = (
        Side::archive(archive.revisions()),
        Side::database(db, &snapshot.listing),
    );
    match compare::difference(stored, live, Rule::Same, progress).await? {
        Some(difference) => Err(mismatch(archive, db, &difference)),
        None => Ok(()),
    }
}

fn mismatch(archive: &Archive, db: &Database, difference: &str) -> Error {
    let (database, id) = (db.name(), &archive.manifest().id);
    Error::Mismatch(format!(
        "{database} differs from the archive {id}: it {difference}"
    ))
}

#[derive(Default)]
struct Tally {
    totals: Totals,
    leaves: LeafDigest,
    /// The last id and revision, and whether that document has shown a live leaf.
    last: Option<(String, String, bool)>,
}

impl Tally {
    fn add(&mut self, revision: Revision, archive: &Archive) -> Result<(), String> {
        if !revision.rev.starts_with("1-") {
            revision.ancestry()?;
        }
        for (name, attachment) in revision.attachments()? {
            let is_stored = |chunk: &super::attachment::Chunk| {
                archive
                    .blob(&chunk.sha256)
                    .is_some_and(|blob| blob.size == chunk.size)
            };
            let is_in_chunks = attachment.sha256.is_some()
                && attachment.chunks.iter().all(is_stored)
                && attachment.length
                    == Some(attachment.chunks.iter().map(|chunk| chunk.size).sum());
            if !is_in_chunks && attachment.decode().is_none() {
                return Err(format!(
                    "{revision} lacks the bytes of its attachment {name:?}"
                ));
            }
            self.totals.attachments += 1;
        }
        self.leaves.add(&revision.id, &revision.rev);
        self.totals.revisions += 1;
        // A document counts as deleted until one of its leaves is live.
        let was_live = match &self.last {
            Some((id, rev, _)) if (order(id), rev.as_str()) >= revision.key() => {
                return Err(format!("{revision} is out of order"));
            }
            Some((id, _, is_live)) if *id == revision.id => *is_live,
            _ => {
                self.totals.deleted_documents += 1;
                false
            }
        };
        if !was_live && !revision.deleted {
            self.totals.deleted_documents -= 1;
            self.totals.documents += 1;
        }
        self.last = Some((revision.id, revision.rev, was_live || !revision.deleted));
        Ok(())
    }
}
