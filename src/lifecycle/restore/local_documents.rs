//! Writes the archives' `_local` documents. They have no history, so one that an application has
//! written meanwhile is left as it is.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};

use super::Error;
use super::target::Target;
use crate::archive::{self, Archive, Edits, Writer, locals};
use crate::couch::Database;
use crate::progress::Progress;

/// Gives a warning if a document is not as archived. `archives` are oldest first.
pub(super) async fn restore(
    archives: &[Archive],
    target: &Target,
) -> Result<Option<String>, Error> {
    let (db, Some(newest)) = (&target.db, archives.last()) else {
        return Ok(None);
    };
    let changed = if target.earlier.locals_done {
        locals::first_missing(newest.local_documents(), db).await?
    } else {
        let left = write(archives, db).await?;
        let first = left.first().cloned();
        // Compared now, since the application may change them once `_security` lets it in.
        let written = newest.local_documents().map_ok(move |mut line| {
            line.retain(|document| !left.contains(&document.id));
            line
        });
        if let Some(id) = locals::first_missing(written.boxed(), db).await? {
            let problem = format!("{} lacks {id:?} after the restore", db.name());
            return Err(archive::Error::Mismatch(problem).into());
        }
        target.record_locals().await?;
        first
    };
    Ok(changed.map(|id| {
        format!(
            "{id:?} is not as it was archived, and was left so, since an application may have written it during the restore"
        )
    }))
}

/// Gives the ids under which `db` already held something that is in no archive.
async fn write(archives: &[Archive], db: &Database) -> Result<BTreeSet<String>, Error> {
    let (mut held, mut left) = (locals::digests(db).await?, BTreeSet::new());
    let mut writer = Writer::new(db, Edits::New, &Progress::default());
    for archive in archives {
        let mut lines = archive.local_documents();
        while let Some(line) = lines.try_next().await? {
            for document in line.iter().filter(|it| !locals::is_checkpoint(it)) {
                match held.get(&document.id) {
                    None => {
                        let json = locals::without_rev(document).map_err(archive::Error::Mismatch);
                        writer.push(json?.into()).await?;
                    }
                    // An earlier run wrote it.
                    Some(digest) if *digest == locals::digest(document)? => {
                        held.remove(&document.id);
                        left.remove(&document.id);
                    }
                    Some(_) => drop(left.insert(document.id.clone())),
                }
            }
        }
        // A later archive's document replaces an earlier one's.
        writer.flush().await?;
    }
    Ok(left)
}
