//! A box that carries our marker.

use super::Error;
use crate::couch::Database;
use crate::marker::{HighestCount, Marker, Pin};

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

    /// Fails if a person has pinned the box, and puts the pin back in a marker that has lost it.
    /// A retirement asks after it has written the marker.
    pub async fn honour_pin(&mut self) -> Result<(), Error> {
        if !self.db.pin_record().await?.pinned {
            return Ok(());
        }
        self.update(|marker| marker.pin = Some(Pin::Cli)).await?;
        Err(Error::changed(&self.db, "it was pinned"))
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
