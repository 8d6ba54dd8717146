//! Works out what has to be written, before anything is.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::report::{Fault, Problem, Tally};
use super::route::{self, Held, Leaf, Place, Route};
use super::sorted::{Lookup, Sorted};
use super::{Error, Rule, Split};
use crate::archive::{self, Cursor, Entry, Reading, Revision, Spool, Spooler, split_rev};
use crate::calendar::Slot;
use crate::progress::Progress;

/// Documents are placed in groups, so that one request finds the times of a group's tombstones.
const GROUP: usize = 2000;
/// No server takes this many databases well, so the rule must be reading something else.
const MOST_BOXES: usize = 10_000;
/// The source is in use, and a revision that is replaced meanwhile comes up in the next round.
const BODIES: Reading = Reading {
    attachments: false,
    skips_missing: true,
};

pub struct Survey {
    pub routes: Spool<Route>,
    pub problems: Spool<Problem>,
    pub boxes: BTreeMap<Slot, Tally>,
    pub outside_window: u64,
    pub forgotten: u64,
}

/// A document that no box has as the source does.
#[derive(Serialize, Deserialize)]
struct Unsettled {
    entry: Entry,
    /// Its place among the documents that are surveyed.
    number: u64,
    held: Vec<Held>,
}

impl Split<'_> {
    /// `is_whole` says that `entries` are all the source's documents.
    pub(super) async fn survey(
        &self,
        entries: Sorted<Entry>,
        is_whole: bool,
        mut holdings: Lookup<Held>,
        progress: &Progress,
    ) -> Result<Survey, Error> {
        let mut boxes = BTreeMap::<Slot, Tally>::new();
        let (mut outside_window, mut forgotten) = (0, 0);
        let mut count = |slot, entry: &Entry, boxes: &mut BTreeMap<Slot, Tally>| match self
            .window
            .contains(slot)
        {
            true => boxes.entry(slot).or_default().count(entry.deleted),
            false => outside_window += 1,
        };
        let mut unsettled = Spooler::new()?;
        for (entry, number) in entries.zip(1..) {
            let entry = entry?;
            let held = holdings.take(&entry.id)?;
            match route::settled(&entry, &held) {
                Some(slot) => count(slot, &entry, &mut boxes),
                None => unsettled.push(&Unsettled {
                    entry,
                    number,
                    held,
                })?,
            }
        }
        let unsettled = unsettled.finish()?;

        progress.start("planning", Some(unsettled.count()));
        let mut follows = adjacency(is_whole);
        let wanted = unsettled
            .read()
            .map_ok(move |it| (it.entry, follows(it.number)));
        let mut revisions = Cursor::new(archive::read_some(&self.source, wanted, BODIES));
        let (mut routes, mut problems) = (Spooler::new()?, Spooler::new()?);
        let (mut documents, mut follows) = (unsettled.read(), adjacency(is_whole));
        loop {
            let mut group = Vec::new();
            for document in documents.by_ref().take(GROUP) {
                let document = document?;
                group.push((self.leaves(&document, &mut revisions).await?, document));
            }
            if group.is_empty() {
                break;
            }
            progress.advance(group.len() as u64);
            self.date_tombstones(&mut group).await?;
            for (
                leaves,
                Unsettled {
                    entry,
                    number,
                    held,
                },
            ) in group
            {
                if leaves.len() < entry.revs.len() {
                    problems.push(&Problem::new(&entry.id, Fault::Unreadable))?;
                    continue;
                }
                let place = route::place(&entry, &leaves, &held);
                match &place {
                    Place::In(slot) => count(*slot, &entry, &mut boxes),
                    Place::Forgotten => forgotten += 1,
                    Place::Untimed(why) => {
                        problems.push(&Problem::new(&entry.id, Fault::Untimed(why.clone())))?
                    }
                }
                let Some(mut route) = route::route(entry, &leaves, &held, &place, self.window)
                else {
                    continue;
                };
                if let Some(slot) = route.to {
                    route.is_adjacent = follows(number);
                    boxes.entry(slot).or_default().copied += 1;
                }
                for (slot, _) in &route.leaves {
                    boxes.entry(*slot).or_default().moved_out += 1;
                }
                routes.push(&route)?;
            }
            if boxes.len() > MOST_BOXES {
                return Err(Error::TooManyBoxes(MOST_BOXES));
            }
        }
        Ok(Survey {
            routes: routes.finish()?,
            problems: problems.finish()?,
            boxes,
            outside_window,
            forgotten,
        })
    }

    /// Those of the document's leaves that the source still has.
    async fn leaves(
        &self,
        document: &Unsettled,
        revisions: &mut Cursor,
    ) -> Result<Vec<Leaf>, Error> {
        let Unsettled { entry, held, .. } = document;
        // The id says it all, so the bodies are never asked for.
        if let Rule::Id(_) = self.rule {
            let slot = self.rule.slot(self.calendar(), &entry.id, "");
            let leaf = |rev: &String| Leaf {
                rev: rev.clone(),
                deleted: entry.deleted,
                slot: slot.clone(),
                ancestors: Vec::new(),
            };
            return Ok(entry.revs.iter().map(leaf).collect());
        }
        let mut leaves = Vec::new();
        while let Some(revision) = revisions.next_of(&entry.id).await? {
            let mut ancestors = Vec::new();
            if entry.deleted || !held.is_empty() {
                let history = revision.ancestry().map_err(archive::Error::Mismatch)?;
                let revs = (0..=history.start).rev().zip(&history.ids).skip(1);
                let revs = revs.map(|(generation, hash)| format!("{generation}-{hash}"));
                let is_held = |rev: &String| held.iter().any(|held| held.entry.revs.contains(rev));
                let matters =
                    |(age, rev): (usize, String)| (age == 0 || is_held(&rev)).then_some(rev);
                ancestors.extend(revs.enumerate().filter_map(matters));
            }
            leaves.push(Leaf {
                slot: self.slot_of(&revision),
                rev: revision.rev,
                deleted: revision.deleted,
                ancestors,
            });
        }
        Ok(leaves)
    }

    /// A tombstone that has no box to follow takes its parent's time, until compaction drops that.
    async fn date_tombstones(&self, group: &mut [(Vec<Leaf>, Unsettled)]) -> Result<(), Error> {
        let mut parents = Vec::new();
        for (leaves, Unsettled { entry, held, .. }) in &*group {
            let last = leaves.iter().max_by_key(|leaf| split_rev(&leaf.rev));
            if let Some(parent) = last.and_then(|leaf| leaf.ancestors.first())
                && route::place(entry, leaves, held) == Place::Forgotten
            {
                let revs = vec![parent.clone()];
                parents.push(Ok((
                    Entry {
                        revs,
                        ..entry.clone()
                    },
                    false,
                )));
            }
        }
        let mut found = archive::read_some(&self.source, parents.into_iter(), BODIES);
        while let Some(parents) = found.try_next().await? {
            for parent in parents {
                if let Ok(at) = group.binary_search_by(|(_, it)| it.entry.id.cmp(&parent.id)) {
                    group[at].0[0].slot = self.slot_of(&parent);
                }
            }
        }
        Ok(())
    }

    fn slot_of(&self, revision: &Revision) -> Result<Slot, String> {
        let json = String::from_utf8_lossy(&revision.json);
        self.rule.slot(self.calendar(), &revision.id, &json)
    }
}

/// Says of each number whether its document directly follows the last one's in the source.
fn adjacency(is_whole: bool) -> impl FnMut(u64) -> bool + Send {
    let mut last = 0;
    move |number| std::mem::replace(&mut last, number) + 1 == number && is_whole
}
