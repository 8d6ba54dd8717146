//! Which box a document belongs in, and which boxes it must leave. Pure.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::sorted::OfDocument;
use crate::archive::{Entry, rank, split_rev};
use crate::calendar::{Slot, Window};

/// Starts the hash of a tombstone that only says that its document has moved to another box.
const MOVED: &str = "0000000071eeb0c5";

/// What one box holds of a document.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub slot: Slot,
    pub entry: Entry,
}

impl OfDocument for Held {
    fn id(&self) -> &str {
        &self.entry.id
    }
}

impl Held {
    pub fn has_leaves_of(&self, source: &Entry) -> bool {
        source.revs.iter().all(|rev| self.entry.revs.contains(rev))
    }

    fn has_moved_on(&self) -> bool {
        let is_moved = |rev: &String| split_rev(rev).1.starts_with(MOVED);
        self.entry.deleted && self.entry.revs.iter().any(is_moved)
    }
}

/// What the source says of one of a document's leaves.
#[derive(Clone, Debug)]
pub struct Leaf {
    pub rev: String,
    pub deleted: bool,
    /// The period of its time, or why it has none.
    pub slot: Result<Slot, String>,
    /// Those of its ancestors that matter: its parent, and any that a box holds.
    pub ancestors: Vec<String>,
}

/// What has to be written for one document.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub entry: Entry,
    /// Whether the source has no document between the previous route's and this one.
    pub is_adjacent: bool,
    pub to: Option<Slot>,
    /// The boxes where it is wrongly alive, each with the revisions to close there.
    pub leaves: Vec<(Slot, Vec<String>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    In(Slot),
    /// It is alive, and has no time.
    Untimed(String),
    /// It was deleted before it reached a box, and nothing is left of its time.
    Forgotten,
}

/// The box that has the document as the source does, if no other has it alive.
///
/// The leaves decide the winner and so the time, and only the box for that time is given them.
pub fn settled(source: &Entry, held: &[Held]) -> Option<Slot> {
    held.iter()
        .filter(|home| home.has_leaves_of(source))
        .find(|home| {
            held.iter()
                .all(|other| other.slot == home.slot || other.entry.deleted)
        })
        .map(|home| home.slot)
}

pub fn place(source: &Entry, leaves: &[Leaf], held: &[Held]) -> Place {
    if source.deleted {
        // A tombstone follows its document, whatever time it may carry itself.
        let homes = held.iter().filter(|held| !held.has_moved_on());
        let home = homes
            .min_by_key(|held| held.entry.deleted)
            .map(|held| held.slot);
        let timed = || leaves.iter().find_map(|leaf| leaf.slot.clone().ok());
        return home.or_else(timed).map_or(Place::Forgotten, Place::In);
    }
    let winner = leaves
        .iter()
        .max_by_key(|leaf| rank(&leaf.rev, leaf.deleted));
    match winner.map(|winner| winner.slot.clone()) {
        Some(Ok(slot)) => Place::In(slot),
        Some(Err(why)) => Place::Untimed(why),
        None => Place::Forgotten,
    }
}

/// `None` if there is nothing to write.
pub fn route(
    source: Entry,
    leaves: &[Leaf],
    held: &[Held],
    place: &Place,
    window: Window,
) -> Option<Route> {
    let home = match place {
        Place::In(slot) => Some(*slot),
        _ => None,
    };
    let to = home.filter(|&slot| window.contains(slot));
    // Only what came from the source may be closed. Anything else is the application's.
    let copied: BTreeSet<&String> = leaves
        .iter()
        .flat_map(|leaf| {
            leaf.ancestors
                .iter()
                .chain((!leaf.deleted).then_some(&leaf.rev))
        })
        .collect();
    let leaves: Vec<_> = held
        .iter()
        .filter(|held| Some(held.slot) != home && !held.entry.deleted)
        .filter(|held| to.is_some() || window.contains(held.slot))
        .map(|held| {
            let stale = held.entry.revs.iter().filter(|rev| copied.contains(rev));
            (held.slot, stale.cloned().collect::<Vec<_>>())
        })
        .filter(|(_, stale)| to.is_some() || !stale.is_empty())
        .collect();
    (to.is_some() || !leaves.is_empty()).then_some(Route {
        entry: source,
        is_adjacent: false,
        to,
        leaves,
    })
}

/// The revision that closes `rev` in a box that its document has left.
///
/// It branches off the source's history, so it cannot delete the document anywhere else, and
/// later revisions can still come back to the box.
pub fn closing_rev(rev: &str) -> String {
    let hash = hex::encode(&Sha256::digest(rev)[..8]);
    format!("{}-{MOVED}{hash}", split_rev(rev).0 + 1)
}

pub fn closing_tombstone(id: &str, rev: &str) -> String {
    let closing = closing_rev(rev);
    let (start, hash) = split_rev(&closing);
    let history = json!({ "start": start, "ids": [hash, split_rev(rev).1] });
    json!({ "_id": id, "_rev": closing, "_deleted": true, "_revisions": history }).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(revs: &[&str], deleted: bool) -> Entry {
        let revs = revs.iter().map(|&rev| rev.into()).collect();
        Entry {
            id: "a".into(),
            revs,
            deleted,
        }
    }

    fn held(slot: i64, revs: &[&str], deleted: bool) -> Held {
        Held {
            slot: Slot(slot),
            entry: entry(revs, deleted),
        }
    }

    fn leaf(rev: &str, deleted: bool, slot: i64, ancestors: &[&str]) -> Leaf {
        Leaf {
            rev: rev.into(),
            deleted,
            slot: Ok(Slot(slot)),
            ancestors: entry(ancestors, false).revs,
        }
    }

    #[test]
    fn the_winning_revision_decides_the_box_of_a_conflict() {
        let leaves = [
            leaf("9-z", false, 1, &[]),
            leaf("10-a", false, 2, &[]),
            leaf("11-a", true, 3, &[]),
        ];
        let source = entry(&["10-a", "11-a", "9-z"], false);
        assert_eq!(place(&source, &leaves, &[]), Place::In(Slot(2)));
    }

    #[test]
    fn a_tombstone_follows_its_document_and_not_its_own_time_or_an_old_box() {
        let boxes = [
            held(1, &[&closing_rev("1-a")], true),
            held(2, &["2-b"], false),
        ];
        let leaves = [leaf("3-c", true, 3, &["2-b"])];
        assert_eq!(
            place(&entry(&["3-c"], true), &leaves, &boxes),
            Place::In(Slot(2))
        );
    }

    #[test]
    fn a_move_closes_only_what_the_source_wrote_and_only_where_the_window_reaches() {
        let (source, leaves) = (entry(&["2-b"], false), [leaf("2-b", false, 2, &["1-a"])]);
        let boxes = [held(1, &["1-a", "1-theirs"], false)];
        let within = |slot| {
            let end = Some(Slot(slot));
            let window = Window {
                first: end,
                last: end,
                is_widened: false,
            };
            let route = route(source.clone(), &leaves, &boxes, &Place::In(Slot(2)), window);
            route.map(|route| (route.to, route.leaves))
        };
        let closed = vec![(Slot(1), vec!["1-a".to_owned()])];
        assert_eq!(within(1), Some((None, closed.clone())));
        assert_eq!(within(2), Some((Some(Slot(2)), closed)));
        assert_eq!(within(3), None);
    }
}
