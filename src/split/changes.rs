//! Which of the source's documents there are to look at.

use itertools::Itertools;

use super::sorted::{Sorted, merge};
use super::{Error, Split};
use crate::archive::{self, Entry, Listing};
use crate::couch::DatabaseInfo;
use crate::progress::Progress;

/// The documents that one round looks at.
pub struct Changes {
    pub listing: Listing,
    /// Unchanged ones that an earlier run had a problem with.
    pub open: Vec<Entry>,
}

impl Changes {
    pub fn entries(&self) -> Sorted<Entry> {
        let open: Sorted<Entry> = Box::new(self.open.clone().into_iter().map(Ok));
        let is_repeat = |a: &Result<Entry, _>, b: &Result<Entry, _>| matches!((a, b), (Ok(a), Ok(b)) if a.id == b.id);
        Box::new(merge([data(&self.listing), open]).dedup_by(is_repeat))
    }

    pub fn count(&self) -> Result<u64, archive::Error> {
        self.entries().fold_ok(0, |count, _| count + 1)
    }
}

/// Design docs go into every box, by another way.
pub fn data(listing: &Listing) -> Sorted<Entry> {
    Box::new(
        listing
            .entries()
            .filter_ok(|entry| !entry.id.starts_with("_design/")),
    )
}

impl Split<'_> {
    pub(super) async fn list(
        &self,
        source: &DatabaseInfo,
        since: Option<&str>,
        progress: &Progress,
    ) -> Result<Changes, Error> {
        let expected = source.documents();
        progress.start("listing", since.is_none().then_some(expected));
        let listing = Listing::take(&self.source, since, expected, progress).await?;
        let now = self.source.info().await?;
        let now = now.ok_or_else(|| Error::no_database(&self.source))?;
        let change = if now.instance_start_time != source.instance_start_time {
            "it was deleted and created again"
        } else if listing.is_whole && listing.counts.all_documents() < expected.min(now.documents())
        {
            "its changes feed shows fewer documents than it counts"
        } else {
            let open = Vec::new();
            return Ok(Changes { listing, open });
        };
        let (database, change) = (self.source.name().to_owned(), change.to_owned());
        Err(archive::Error::SourceChanged { database, change }.into())
    }
}
