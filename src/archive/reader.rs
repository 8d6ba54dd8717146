//! Reads the revisions of a listing from their database, asking the server for as little as it can.
//!
//! A range of `_all_docs` is the cheapest way to a body, and one query on Cloudant. `_bulk_get`
//! fetches only what a range cannot give: ancestry, conflicts, tombstones and attachments.

use std::collections::VecDeque;

use futures::StreamExt;
use itertools::Itertools;

use super::fetch::{Leaf, bulk_get, range};
use super::revision::order;
use super::{Batches, Entry, Error, Listing, Revision, Task};
use crate::couch::{self, Class, Database};

pub(super) const LEAVES_PER_JOB: usize = 2000;
const LEAVES_PER_BULK_GET: usize = 500;
/// Until a reply has shown the size of a document.
const GUESSED_LEAF_BYTES: usize = 4 << 10;
/// What a job aims for. The server buffers a whole reply, and so does this side.
pub(super) const JOB_BYTES: usize = 3 << 19;
/// A job that turns out larger is split.
pub(super) const JOB_LIMIT: usize = 6 << 20;
/// A job of one revision cannot be split. CouchDB's default limit on a document is 8 MB.
const REVISION_LIMIT: usize = 96 << 20;
/// Jobs are started ahead of the reader while they are expected to total less than this.
const BYTES_AHEAD: usize = 12 << 20;
/// The attachments of a revision stay stubs when together they are larger than this. In base64
/// it fits the lowest limit that Cloudant has had on a request, 10 MB.
const INLINE_LIMIT: u64 = 6 << 20;

/// Every revision of `listing`, in archive order, with its ancestry and attachments.
///
/// A revision whose attachments are very large comes with stubs; see [`super::Download`].
pub fn read(db: &Database, listing: &Listing) -> Batches {
    read_after(db, listing, 0)
}

pub(super) fn read_after(db: &Database, listing: &Listing, skipped: u64) -> Batches {
    let is_whole = listing.is_whole;
    let entries = listing.entries().map_ok(move |entry| (entry, is_whole));
    let mut to_skip = skipped;
    let leaves = leaves(entries).skip_while(move |leaf| {
        leaf.is_ok() && to_skip.checked_sub(1).map(|left| to_skip = left).is_some()
    });
    let exactly = Reading {
        attachments: true,
        skips_missing: false,
    };
    start(db, leaves, exactly, GUESSED_LEAF_BYTES)
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Without this, all attachments stay stubs.
    pub attachments: bool,
    /// Whether a revision that has been compacted away or purged is left out, and no error.
    pub skips_missing: bool,
}

/// Like [`read`], for some documents in archive order. The flag beside each says whether it
/// directly follows the one before in the database, so that a range would waste nothing.
pub fn read_some(
    db: &Database,
    entries: impl Iterator<Item = Result<(Entry, bool), Error>> + Send + 'static,
    reading: Reading,
) -> Batches {
    start(db, leaves(entries), reading, GUESSED_LEAF_BYTES)
}

/// Those of `revisions`, which are in archive order, that `db` holds.
pub(super) fn read_again(db: &Database, revisions: &[Revision]) -> Batches {
    let entry = |revision: &Revision| Entry {
        id: revision.id.clone(),
        revs: vec![revision.rev.clone()],
        deleted: revision.deleted,
    };
    let entries = revisions.iter().map(|it| Ok((entry(it), true)));
    let leaves = leaves(entries).collect_vec().into_iter();
    let reading = Reading {
        attachments: true,
        skips_missing: true,
    };
    let bytes_per_leaf = total_bytes(revisions) / revisions.len().max(1);
    start(db, leaves, reading, bytes_per_leaf.max(1))
}

fn leaves(
    entries: impl Iterator<Item = Result<(Entry, bool), Error>>,
) -> impl Iterator<Item = Result<Leaf, Error>> {
    let leaves = entries.map_ok(|(Entry { id, revs, deleted }, is_adjacent)| {
        let is_alone = is_adjacent && revs.len() == 1 && !deleted && !order(&id).0;
        std::iter::repeat_n(id, revs.len())
            .zip(revs)
            .map(move |(id, rev)| Leaf {
                is_in_range: is_alone && rev.starts_with("1-"),
                id,
                rev,
            })
    });
    leaves.flatten_ok()
}

fn start(
    db: &Database,
    leaves: impl Iterator<Item = Result<Leaf, Error>> + Send + 'static,
    reading: Reading,
    bytes_per_leaf: usize,
) -> Batches {
    let reader = Reader {
        db: db.background(),
        reading,
        leaves: Box::new(leaves.fuse()),
        queue: VecDeque::new(),
        bytes_per_leaf,
    };
    let next = async |mut reader: Reader| Ok(reader.next().await?.map(|batch| (batch, reader)));
    futures::stream::try_unfold(reader, next).boxed()
}

enum Job {
    Bodies(Vec<Leaf>),
    /// Revisions in order, among which those at `wanted` are to be read again with attachments.
    Attachments {
        revisions: Vec<Revision>,
        wanted: Vec<usize>,
    },
}

enum Outcome {
    Done(Vec<Revision>),
    /// Jobs that take its place, each with the bytes that it is expected to bring.
    Replaced(Vec<(Job, usize)>),
}

/// An outcome, and what it showed about the size of a document.
type Finished = Result<(Outcome, Option<usize>), Error>;

struct Slot {
    job: Option<Job>,
    task: Option<Task<Finished>>,
    bytes: usize,
}

impl From<(Job, usize)> for Slot {
    fn from((job, bytes): (Job, usize)) -> Self {
        Self {
            job: Some(job),
            task: None,
            bytes,
        }
    }
}

struct Reader {
    db: Database,
    reading: Reading,
    leaves: Box<dyn Iterator<Item = Result<Leaf, Error>> + Send>,
    queue: VecDeque<Slot>,
    bytes_per_leaf: usize,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Vec<Revision>>, Error> {
        loop {
            self.start_jobs()?;
            let Some(task) = self.queue.pop_front().and_then(|slot| slot.task) else {
                return Ok(None);
            };
            let (outcome, measured) = task.finish().await?;
            self.bytes_per_leaf = measured.unwrap_or(self.bytes_per_leaf).max(1);
            match outcome {
                Outcome::Done(revisions) => return Ok(Some(revisions)),
                Outcome::Replaced(jobs) => jobs
                    .into_iter()
                    .rev()
                    .for_each(|job| self.queue.push_front(job.into())),
            }
        }
    }

    fn start_jobs(&mut self) -> Result<(), Error> {
        // One more than the throttle admits, so that the server never waits for this side.
        let window = self.db.couch().limits().concurrency as usize + 1;
        while self.queue.len() < window {
            let count = (JOB_BYTES / self.bytes_per_leaf).clamp(1, LEAVES_PER_JOB);
            let leaves: Vec<Leaf> = self.leaves.by_ref().take(count).try_collect()?;
            if leaves.is_empty() {
                break;
            }
            let bytes = leaves.len() * self.bytes_per_leaf;
            self.queue.push_back((Job::Bodies(leaves), bytes).into());
        }
        let mut ahead = 0;
        for (place, slot) in self.queue.iter_mut().take(window).enumerate() {
            ahead += slot.bytes;
            if place > 0 && ahead > BYTES_AHEAD {
                break;
            }
            if let Some(job) = slot.job.take() {
                slot.task = Some(Task::spawn(job.run(self.db.clone(), self.reading)));
            }
        }
        Ok(())
    }
}

impl Job {
    async fn run(self, db: Database, reading: Reading) -> Finished {
        match self {
            Self::Bodies(leaves) => match bodies(&db, &leaves, reading).await {
                Err(couch::Error::ReplyTooLarge { .. }) if leaves.len() > 1 => {
                    let smaller = leaves.chunks(leaves.len().div_ceil(4));
                    let jobs = smaller.map(|leaves| (Self::Bodies(leaves.to_vec()), JOB_LIMIT));
                    Ok((
                        Outcome::Replaced(jobs.collect()),
                        Some(2 * JOB_LIMIT / leaves.len()),
                    ))
                }
                revisions => {
                    let revisions = revisions?;
                    let measured = total_bytes(&revisions).checked_div(revisions.len());
                    match reading.attachments {
                        true => Ok((plan_attachments(&db, revisions)?, measured)),
                        false => Ok((Outcome::Done(revisions), measured)),
                    }
                }
            },
            Self::Attachments { revisions, wanted } => {
                Ok((attachments(&db, revisions, wanted, reading).await?, None))
            }
        }
    }
}

fn total_bytes(revisions: &[Revision]) -> usize {
    revisions.iter().map(|revision| revision.json.len()).sum()
}

/// The revisions of `leaves`, with stubs for their attachments.
async fn bodies(
    db: &Database,
    leaves: &[Leaf],
    reading: Reading,
) -> Result<Vec<Revision>, couch::Error> {
    let limit = if leaves.len() > 1 {
        JOB_LIMIT
    } else {
        REVISION_LIMIT
    };
    let mut found = range(db, leaves).await?;
    let mut missing = Vec::new();
    let mut have = found.iter().peekable();
    for leaf in leaves {
        if have
            .next_if(|revision| revision.id == leaf.id && revision.rev == leaf.rev)
            .is_none()
        {
            missing.push(leaf.clone());
        }
    }
    for leaves in missing.chunks(db.couch().batch_size(Class::Read, LEAVES_PER_BULK_GET)) {
        let room = limit.saturating_sub(total_bytes(&found));
        found.extend(bulk_get(db, leaves, "att_encoding_info", room, reading).await?);
    }
    found.sort_by(|a, b| a.key().cmp(&b.key()));
    Ok(found)
}

/// Groups the revisions that have attachments to inline, by the sizes that their stubs state.
fn plan_attachments(db: &Database, revisions: Vec<Revision>) -> Result<Outcome, Error> {
    if !revisions.iter().any(|revision| revision.has_stubs) {
        return Ok(Outcome::Done(revisions));
    }
    let most_wanted = db.couch().batch_size(Class::Read, LEAVES_PER_BULK_GET);
    let mut groups: Vec<(Vec<Revision>, Vec<usize>, usize)> = Vec::new();
    for revision in revisions {
        let stubs = revision.attachments().map_err(Error::Mismatch)?;
        let length: u64 = stubs.values().filter_map(|stub| stub.length).sum();
        let is_wanted = revision.has_stubs && (length <= INLINE_LIMIT || !can_stream(&revision));
        let bytes = if is_wanted {
            length as usize / 3 * 4 + revision.json.len()
        } else {
            0
        };
        if groups.last().is_none_or(|(_, wanted, total)| {
            is_wanted
                && !wanted.is_empty()
                && (total + bytes > JOB_BYTES || wanted.len() >= most_wanted)
        }) {
            groups.push(Default::default());
        }
        if let Some((members, wanted, total)) = groups.last_mut() {
            wanted.extend(is_wanted.then_some(members.len()));
            members.push(revision);
            *total += bytes;
        }
    }
    let job = |(revisions, wanted, bytes)| (Job::Attachments { revisions, wanted }, bytes);
    Ok(Outcome::Replaced(groups.into_iter().map(job).collect()))
}

/// Streaming names the document and the attachment in a URL, which resolves dots.
fn can_stream(revision: &Revision) -> bool {
    let stubs = revision.attachments().unwrap_or_default();
    stubs
        .keys()
        .chain([&revision.id])
        .all(|name| !matches!(name.as_str(), "" | "." | ".."))
}

async fn attachments(
    db: &Database,
    mut revisions: Vec<Revision>,
    wanted: Vec<usize>,
    reading: Reading,
) -> Result<Outcome, Error> {
    let limit = match wanted[..] {
        [] => return Ok(Outcome::Done(revisions)),
        [only] if can_stream(&revisions[only]) => {
            2 * INLINE_LIMIT as usize + revisions[only].json.len()
        }
        [_] => REVISION_LIMIT,
        _ => JOB_LIMIT,
    };
    let leaf = |&place: &usize| {
        let Revision { id, rev, .. } = revisions[place].clone();
        Leaf {
            id,
            rev,
            is_in_range: false,
        }
    };
    let leaves: Vec<Leaf> = wanted.iter().map(leaf).collect();
    match bulk_get(db, &leaves, "attachments", limit, reading).await {
        // An attachment that was uploaded compressed states its compressed length.
        Err(couch::Error::ReplyTooLarge { .. }) if wanted.len() > 1 => {
            let (early, late) = wanted.split_at(wanted.len() / 2);
            let rest = revisions.split_off(late[0]);
            let halves = [
                (revisions, early.to_vec()),
                (rest, late.iter().map(|place| place - late[0]).collect()),
            ];
            let job = |(revisions, wanted)| (Job::Attachments { revisions, wanted }, BYTES_AHEAD);
            return Ok(Outcome::Replaced(halves.map(job).into()));
        }
        Err(couch::Error::ReplyTooLarge { .. }) if limit != REVISION_LIMIT => {}
        whole => {
            let (mut whole, mut gone) = (whole?.into_iter().peekable(), Vec::new());
            for place in wanted {
                let Some(revision) = whole.next_if(|it| it.key() == revisions[place].key()) else {
                    gone.push(place);
                    continue;
                };
                if revision.has_stubs {
                    return Err(Error::Mismatch(format!(
                        "the server left out an attachment of {revision}"
                    )));
                }
                revisions[place] = revision
                    .edit_attachments(|_, _| {})
                    .map_err(Error::Mismatch)?;
            }
            for place in gone.into_iter().rev() {
                revisions.remove(place);
            }
        }
    }
    Ok(Outcome::Done(revisions))
}
