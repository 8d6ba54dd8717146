//! The wait between a box expiring and being sealed.

use serde::Deserialize;

use super::owned::OwnedBox;
use super::{Error, EventKind, Events, seal};
use crate::clock::Clock;
use crate::couch::{self, Class, Database, DatabaseInfo, sequence_number};
use crate::marker::{HighestCount, Quiet, Retirement, is_own_record};

const ROWS_PER_PAGE: usize = 500;

pub(super) async fn start(
    owned: &mut OwnedBox,
    clock: &Clock,
    early: bool,
    events: &Events,
) -> Result<(), Error> {
    unseal(owned, "its grace period starts again", events).await?;
    let info = owned
        .db
        .info()
        .await?
        .ok_or_else(|| Error::changed(&owned.db, "it is gone"))?;
    // The clocks are read after the sequence, or a write in between would get less than its wait.
    let quiet = Quiet {
        since_by_server: owned.db.couch().time().await?,
        since: clock.now(),
        seq: info.update_seq.clone(),
    };
    let started = owned.update(|marker| {
        let highest = Some(count(&info).highest(marker.retirement.highest));
        marker.retirement = Retirement {
            quiet: Some(quiet.clone()),
            early,
            highest,
            ..marker.retirement.called_off()
        };
    });
    started.await
}

pub(super) async fn reprieve(owned: &mut OwnedBox, events: &Events) -> Result<(), Error> {
    unseal(owned, "it is no longer to be retired", events).await?;
    owned
        .update(|marker| marker.retirement = marker.retirement.called_off())
        .await
}

async fn unseal(owned: &mut OwnedBox, why: &str, events: &Events) -> Result<(), Error> {
    owned.confirm().await?;
    if seal::unseal(&owned.db).await? {
        events.emit(
            EventKind::Unsealed,
            owned.db.name(),
            format_args!("accepts writes again: {why}"),
        );
    }
    Ok(())
}

pub(super) fn count(info: &DatabaseInfo) -> HighestCount {
    HighestCount {
        documents: info.documents(),
        purges: info.purges,
    }
}

/// Whether a document was written since the grace period began.
pub(super) async fn was_written(
    db: &Database,
    quiet: &Quiet,
    info: &DatabaseInfo,
) -> Result<bool, couch::Error> {
    // A feed can rewind and repeat old rows, but only a write moves the sequence's number.
    let has_moved = sequence_number(&info.update_seq) != sequence_number(&quiet.seq);
    Ok(has_moved && feed_shows_write(db, quiet).await?)
}

pub(super) async fn feed_shows_write(db: &Database, quiet: &Quiet) -> Result<bool, couch::Error> {
    #[derive(Deserialize)]
    struct Page {
        results: Vec<Row>,
        last_seq: String,
    }
    #[derive(Deserialize)]
    struct Row {
        id: String,
        #[serde(default)]
        deleted: bool,
    }

    let mut since = quiet.seq.clone();
    loop {
        let request = db
            .get(&["_changes"])
            .query("since", &since)
            .query("limit", ROWS_PER_PAGE);
        let page: Page = match request.cost(Class::Query, 1).json().await {
            // The marker's sequence is damaged, so the wait starts again.
            Err(error) if error.status() == Some(400) => return Ok(true),
            page => page?,
        };
        if page
            .results
            .iter()
            .any(|row| !is_own_record(&row.id, row.deleted))
        {
            return Ok(true);
        }
        if page.results.len() < ROWS_PER_PAGE || page.last_seq == since {
            return Ok(false);
        }
        since = page.last_seq;
    }
}
