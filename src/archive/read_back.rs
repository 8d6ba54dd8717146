//! Reads revisions back from the database that took them, while later ones are being written.
//!
//! A write waits on the disk and a read on the processor, so side by side they take less time than
//! in turn. And since the revisions are at hand, the database need not be listed.

use std::collections::VecDeque;

use futures::{StreamExt, stream};

use super::compare::{self, Rule, Side};
use super::reader::{JOB_BYTES, LEAVES_PER_JOB};
use super::{Error, Revision, Task};
use crate::couch::Database;
use crate::progress::Progress;

const BYTES_IN_FLIGHT: usize = 4 * JOB_BYTES;

/// Gives no verdict of its own on a revision that it misses: a descendant may have replaced it.
pub struct ReadBack {
    db: Database,
    /// Each with the number of documents that must be written before it is there.
    unwritten: VecDeque<(u64, Revision)>,
    group: Vec<Revision>,
    group_bytes: usize,
    in_flight: VecDeque<(Task<Result<bool, Error>>, usize)>,
    has_found_all: bool,
}

impl ReadBack {
    pub fn new(db: &Database) -> Self {
        Self {
            db: db.clone(),
            unwritten: VecDeque::new(),
            group: Vec::new(),
            group_bytes: 0,
            in_flight: VecDeque::new(),
            has_found_all: true,
        }
    }

    /// Takes revisions in archive order. `pushed` is [`super::Writer::pushed`] after this one.
    pub fn expect(&mut self, revision: Revision, pushed: u64) {
        self.unwritten.push_back((pushed, revision));
    }

    /// Starts on what is there now. `written` is [`super::Writer::written`].
    pub async fn follow(&mut self, written: u64) -> Result<(), Error> {
        while let Some((_, revision)) = self.unwritten.pop_front_if(|(at, _)| *at <= written) {
            // Attachments that are streamed take more memory than their stubs show.
            let bytes = match revision.has_stubs {
                true => BYTES_IN_FLIGHT,
                false => revision.json.len(),
            };
            if self.group.len() >= LEAVES_PER_JOB || self.group_bytes + bytes > JOB_BYTES {
                self.start_group().await?;
            }
            self.group_bytes += bytes;
            self.group.push(revision);
        }
        Ok(())
    }

    /// Once the writer has been flushed: whether the database gave back each revision as it is.
    pub async fn finish(mut self) -> Result<bool, Error> {
        self.follow(u64::MAX).await?;
        self.start_group().await?;
        self.make_room(BYTES_IN_FLIGHT).await?;
        Ok(self.has_found_all)
    }

    async fn start_group(&mut self) -> Result<(), Error> {
        let (group, bytes) = (
            std::mem::take(&mut self.group),
            std::mem::take(&mut self.group_bytes),
        );
        self.make_room(bytes).await?;
        if self.has_found_all && !group.is_empty() {
            let found = Side::revisions_in(&self.db, &group);
            let expected = Side::archive(stream::iter([Ok(group)]).boxed());
            let check = Task::spawn(async {
                let unseen = Progress::default();
                let difference = compare::difference(expected, found, Rule::Covers, &unseen);
                Ok(difference.await?.is_none())
            });
            self.in_flight.push_back((check, bytes));
        }
        Ok(())
    }

    async fn make_room(&mut self, bytes: usize) -> Result<(), Error> {
        while bytes + self.in_flight.iter().map(|check| check.1).sum::<usize>() > BYTES_IN_FLIGHT
            && let Some((check, _)) = self.in_flight.pop_front()
        {
            self.has_found_all &= check.finish().await?;
        }
        Ok(())
    }
}
