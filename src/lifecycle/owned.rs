//! A box that carries our marker.

use super::Error;
use crate::couch::Database;
use crate::marker::{HighestCount, Marker};

#[derive(Clone, Debug)]
pub(super) struct OwnedBox {
    pub db: Database,
    /// As last read or written.
    pub marker: Marker,
}

impl OwnedBox {
    /// Fails if the database is no longer the one that was observed, or was pinned since.
    pub async fn confirm(&mut self) -> Result<(), Error> {
        let is_same = |stored: &Marker| {
            (&stored.id, &stored.owner, &stored.pin)
                == (&self.marker.id, &self.marker.owner, &self.marker.pin)
        };
        let stored = self.db.marker().await?.filter(is_same);
        self.marker = stored.ok_or_else(|| Error::changed(&self.db, "its marker was replaced"))?;
        Ok(())
    }

    /// Records a count of documents, if it is the highest so far.
    pub async fn note_count(&mut self, seen: HighestCount) -> Result<(), Error> {
        self.update(|marker| {
            marker.retirement.highest = Some(seen.highest(marker.retirement.highest))
        })
        .await
    }

    /// Applies `change` to the stored marker. Sends nothing if it would change nothing.
    pub async fn update(&mut self, change: impl Fn(&mut Marker)) -> Result<(), Error> {
        let changed = |marker: &Marker| {
            let mut marker = marker.clone();
            change(&mut marker);
            marker
        };
        if changed(&self.marker) != self.marker {
            self.confirm().await?;
            let marker = changed(&self.marker);
            self.db.set_marker(&marker).await?;
            self.marker = marker;
        }
        Ok(())
    }
}
