//! What the boxes hold of the source's documents.

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::changes::data;
use super::route::Held;
use super::sorted::{Lookup, Sorted, merge};
use crate::archive::{Error, IDS_PER_LOOKUP, Listing, Spool, Spooler, entries_of};
use crate::calendar::Slot;
use crate::couch::Database;
use crate::progress::Progress;

/// Each listing is an open file with a buffer, so this many at a time are merged into one.
const LISTINGS_OPEN: usize = 32;
/// Each listing that is being taken sorts in memory of its own.
const LISTINGS_AT_ONCE: usize = 2;
/// A request takes about as long as this many rows of a listing.
const ROWS_PER_REQUEST: u64 = 1000;

/// Finds `count` sorted `ids` in `boxes`: by asking for them if they are few, else by listing.
pub async fn holdings(
    boxes: &[(Slot, Database)],
    ids: impl Iterator<Item = Result<String, Error>>,
    count: u64,
    progress: &Progress,
) -> Result<Lookup<Held>, Error> {
    let Some((_, first)) = boxes.first() else {
        return Ok(Lookup::new(merge([])));
    };
    let names = boxes
        .iter()
        .map(|(_, database)| database.name())
        .collect_vec();
    let infos = first.couch().database_infos(&names).await?;
    let mut sizes = Vec::new();
    for name in names {
        let info = infos.get(name).ok_or(Error::NoDatabase(name.into()))?;
        sizes.push(info.documents());
    }
    let (documents, each) = (sizes.iter().sum::<u64>(), boxes.len() as u64);
    let requests = count.div_ceil(IDS_PER_LOOKUP as u64) * each;
    let spools = if requests <= each + documents / ROWS_PER_REQUEST {
        progress.start("comparing", Some(count));
        vec![ask(boxes, ids, progress).await?]
    } else {
        progress.start("comparing", Some(documents));
        let mut spools = Vec::new();
        for (boxes, sizes) in boxes.chunks(LISTINGS_OPEN).zip(sizes.chunks(LISTINGS_OPEN)) {
            spools.push(list(boxes, sizes, progress).await?);
        }
        spools
    };
    let read = |spool: Spool<Held>| Box::new(spool.read()) as Sorted<Held>;
    Ok(Lookup::new(merge(spools.into_iter().map(read))))
}

async fn ask(
    boxes: &[(Slot, Database)],
    mut ids: impl Iterator<Item = Result<String, Error>>,
    progress: &Progress,
) -> Result<Spool<Held>, Error> {
    let mut spool = Spooler::new()?;
    loop {
        let ids: Vec<String> = ids.by_ref().take(IDS_PER_LOOKUP).try_collect()?;
        if ids.is_empty() {
            return spool.finish();
        }
        let ask = async |(slot, database): &(Slot, Database)| {
            let entries = entries_of(database, &ids).await?.into_iter();
            Ok::<_, Error>(
                entries
                    .map(|entry| Held { slot: *slot, entry })
                    .collect_vec(),
            )
        };
        let mut found = futures::future::try_join_all(boxes.iter().map(ask))
            .await?
            .concat();
        found.sort_by(|a, b| a.entry.id.cmp(&b.entry.id));
        found.iter().try_for_each(|held| spool.push(held))?;
        progress.advance(ids.len() as u64);
    }
}

async fn list(
    boxes: &[(Slot, Database)],
    sizes: &[u64],
    progress: &Progress,
) -> Result<Spool<Held>, Error> {
    let list = async |(&(slot, ref database), &size): (&(Slot, Database), &u64)| {
        let listing = Listing::take(database, None, size, progress).await?;
        let held = data(&listing).map_ok(move |entry| Held { slot, entry });
        Ok::<_, Error>(Box::new(held) as Sorted<Held>)
    };
    let listings = stream::iter(boxes.iter().zip(sizes)).map(list);
    let listings: Vec<_> = listings.buffered(LISTINGS_AT_ONCE).try_collect().await?;
    Spool::of(merge(listings))
}
