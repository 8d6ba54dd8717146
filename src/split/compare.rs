//! Checks that the boxes hold what was written to them.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::de::IgnoredAny;

use super::Split;
use super::holdings::holdings;
use super::report::{Fault, Problem};
use super::route::{Held, Route, closing_rev};
use crate::archive::{Entry, Error, Spool, Spooler};
use crate::calendar::Slot;
use crate::couch::{Class, Database};
use crate::progress::Progress;

pub struct Comparison {
    pub problems: Spool<Problem>,
    /// Documents that have newer revisions in their box than in the source.
    pub ahead: u64,
}

impl Split<'_> {
    pub(super) async fn compare(
        &self,
        routes: &Spool<Route>,
        boxes: &[(Slot, Database)],
        progress: &Progress,
    ) -> Result<Comparison, Error> {
        let ids = routes.read().map_ok(|route| route.entry.id);
        let mut holdings = holdings(boxes, ids, routes.count(), progress).await?;
        let (mut problems, mut ahead) = (Spooler::new()?, 0);
        for route in routes.read() {
            let Route {
                entry, to, leaves, ..
            } = route?;
            let held = holdings.take(&entry.id)?;
            let in_box = |slot| held.iter().find(|held| held.slot == slot);
            let mut note = |slot, fault: fn(String) -> Fault| {
                problems.push(&Problem::new(&entry.id, fault(self.calendar().name(slot))))
            };
            if let Some(slot) = to {
                match in_box(slot) {
                    Some(held) if held.has_leaves_of(&entry) => {}
                    Some(held) if is_closed(held, &entry) => note(slot, Fault::Closed)?,
                    Some(_) if has_history(&self.database(slot), &entry).await? => ahead += 1,
                    _ => note(slot, Fault::Missing)?,
                }
            }
            for (slot, _) in leaves {
                if in_box(slot).is_some_and(|held| !held.entry.deleted) {
                    note(slot, Fault::Duplicate)?;
                }
            }
        }
        let problems = problems.finish()?;
        Ok(Comparison { problems, ahead })
    }
}

fn is_closed(held: &Held, source: &Entry) -> bool {
    let mut closings = source.revs.iter().map(|rev| closing_rev(rev));
    closings.any(|closing| held.entry.revs.contains(&closing))
}

/// Whether each of the source's leaves is in the box, if only as an ancestor of a later edit.
async fn has_history(database: &Database, source: &Entry) -> Result<bool, Error> {
    let request = database.post(&["_revs_diff"]).cost(Class::Read, 1);
    let asked = BTreeMap::from([(&source.id, &source.revs)]);
    let missing: BTreeMap<String, IgnoredAny> = request.json_body(&asked).json().await?;
    Ok(missing.is_empty())
}
