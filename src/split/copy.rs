//! Writes what a survey asks for.

use std::collections::BTreeMap;

use bytes::Bytes;
use itertools::Itertools;

use super::Split;
use super::route::{Route, closing_tombstone};
use crate::archive::{self, Cursor, Edits, Error, Reading, Spool, Writer};
use crate::calendar::Slot;
use crate::progress::Progress;

/// Documents wait by box, so that each box gets batches however the ids interleave.
const WAITING_BYTES: usize = 12 << 20;
const BATCH_BYTES: usize = 900_000;
const BATCH_DOCUMENTS: usize = 1000;
/// What a waiting document takes besides its text.
const OVERHEAD: usize = 64;

struct Sorter<'a, 'b> {
    split: &'a Split<'b>,
    writer: Writer,
    waiting: BTreeMap<Slot, (Vec<Bytes>, usize)>,
    bytes: usize,
}

impl Split<'_> {
    pub(super) async fn copy(
        &self,
        routes: &Spool<Route>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let mut sorter = Sorter {
            split: self,
            // It is turned to a box before it is given anything.
            writer: Writer::new(&self.database(Slot(0)), Edits::Existing, progress),
            waiting: BTreeMap::new(),
            bytes: 0,
        };
        let wanted = routes.read().filter_ok(|route| route.to.is_some());
        let wanted = wanted.map_ok(|route| (route.entry, route.is_adjacent));
        let reading = Reading {
            attachments: true,
            skips_missing: true,
        };
        let mut revisions = Cursor::new(archive::read_some(&self.source, wanted, reading));
        for route in routes.read() {
            let Route {
                entry,
                to: Some(slot),
                ..
            } = route?
            else {
                continue;
            };
            while let Some(revision) = revisions.next_of(&entry.id).await? {
                if revision.has_stubs {
                    sorter.writer.turn_to(&self.database(slot)).await?;
                    match sorter.writer.transfer(&self.source, &revision).await {
                        // It was replaced meanwhile. The comparison notices if it was not.
                        Err(Error::Couch(error)) if error.is_not_found() => {}
                        outcome => outcome?,
                    }
                } else {
                    // A slice would keep the whole page that it was read in.
                    sorter
                        .add(slot, Bytes::copy_from_slice(&revision.json))
                        .await?;
                }
            }
        }
        // A document leaves its old box only once it is in the new one.
        sorter.flush().await?;
        for route in routes.read() {
            let Route { entry, leaves, .. } = route?;
            for (slot, revs) in leaves {
                for rev in revs {
                    sorter
                        .add(slot, closing_tombstone(&entry.id, &rev).into())
                        .await?;
                }
            }
        }
        sorter.flush().await
    }
}

impl Sorter<'_, '_> {
    async fn add(&mut self, slot: Slot, document: Bytes) -> Result<(), Error> {
        let (documents, bytes) = self.waiting.entry(slot).or_default();
        *bytes += document.len() + OVERHEAD;
        self.bytes += document.len() + OVERHEAD;
        documents.push(document);
        if *bytes >= BATCH_BYTES || documents.len() >= BATCH_DOCUMENTS {
            self.send(slot).await?;
        }
        while self.bytes > WAITING_BYTES
            && let Some((&fullest, _)) = self.waiting.iter().max_by_key(|(_, (_, bytes))| bytes)
        {
            self.send(fullest).await?;
        }
        Ok(())
    }

    async fn send(&mut self, slot: Slot) -> Result<(), Error> {
        let (documents, bytes) = self.waiting.remove(&slot).unwrap_or_default();
        self.bytes -= bytes;
        self.writer.turn_to(&self.split.database(slot)).await?;
        for document in documents {
            self.writer.push(document).await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Error> {
        while let Some(&slot) = self.waiting.keys().next() {
            self.send(slot).await?;
        }
        self.writer.flush().await
    }
}
