//! Which of a window's periods have a box that can answer for them.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use futures::future::{LocalBoxFuture, Shared, try_join_all};
use itertools::Itertools;

use super::Error;
use super::gap::{Cause, Gap};
use crate::archive::catalog;
use crate::calendar::{Slot, Window};
use crate::couch::{self, Couch, DatabaseInfo};
use crate::marker::Marker;
use crate::plan::Policy;
use crate::store::Store;

/// A collection, as a command sees it at one moment.
pub struct Collection<'a> {
    pub couch: Couch,
    pub policy: &'a Policy,
    /// Where it archives to, or why that cannot be reached. It is only opened when it matters.
    pub archive: Option<Shared<LocalBoxFuture<'a, Result<Store, String>>>>,
    pub now: DateTime<Utc>,
}

pub struct Coverage {
    /// Oldest first.
    pub boxes: Vec<String>,
    pub gaps: Vec<Gap>,
}

impl Collection<'_> {
    /// The periods that have an archive.
    pub async fn archived(&self) -> Result<BTreeSet<Slot>, String> {
        let Some(store) = self.archive.clone() else {
            return Ok(BTreeSet::new());
        };
        let names = catalog::databases(&store.await?).await;
        Ok(self.slots(names.map_err(|error| error.to_string())?))
    }

    /// The periods that have a database.
    pub async fn live(&self) -> Result<BTreeSet<Slot>, couch::Error> {
        Ok(self.slots(self.couch.database_names().await?))
    }

    fn slots(&self, names: impl IntoIterator<Item = String>) -> BTreeSet<Slot> {
        let parse = |name: String| self.policy.calendar.parse(&name);
        names.into_iter().filter_map(parse).collect()
    }

    pub(super) async fn cover(&self, window: Window) -> Result<Coverage, Error> {
        let calendar = &self.policy.calendar;
        let live = self.live().await?;
        let asked = live.iter().filter(|slot| window.contains(**slot));
        let asked: Vec<_> = asked.map(|&slot| (slot, calendar.name(slot))).collect();
        let names: Vec<_> = asked.iter().map(|(_, name)| name.as_str()).collect();
        let marker = async |name: &&str| self.couch.database(name).marker().await;
        let (infos, markers) = tokio::try_join!(
            self.couch.database_infos(&names),
            try_join_all(names.iter().map(marker))
        )?;

        let mut survey = Survey {
            policy: self.policy,
            current: calendar.slot_at(self.now),
            live: &live,
            archived: Ok(BTreeSet::new()),
            empty_before: BTreeMap::new(),
        };
        let (mut boxes, mut gaps) = (Vec::new(), Vec::new());
        for ((slot, name), marker) in asked.iter().zip(&markers) {
            let split = marker.as_ref().and_then(|marker| marker.split.as_ref());
            let empty = split.map_or(0, |split| split.empty_before);
            survey.empty_before.insert(*slot, empty);
            match self
                .flaw(*slot, name, infos.get(name), marker.as_ref())
                .await
            {
                Some(cause) => gaps.push(Gap::of(name, cause)),
                None => boxes.push(name.clone()),
            }
        }
        // The box after the window may know that the window's last periods were empty.
        if let Some(last) = window.last.filter(|last| !live.contains(last))
            && let Some(&next) = live.range(last..).next()
        {
            let marker = self.couch.database(&calendar.name(next)).marker().await?;
            let split = marker.and_then(|marker| marker.split);
            let empty = split.map_or(0, |split| split.empty_before);
            survey.empty_before.insert(next, empty);
        }
        if survey.has_absent(window) {
            survey.archived = self.archived().await;
        }
        gaps.extend(survey.gaps(window));
        Ok(Coverage { boxes, gaps })
    }

    /// Why a box that exists may not hold all of its period.
    async fn flaw(
        &self,
        slot: Slot,
        name: &str,
        info: Option<&DatabaseInfo>,
        marker: Option<&Marker>,
    ) -> Option<Cause> {
        let Some(info) = info else {
            return Some(Cause::Absent);
        };
        if marker.is_some_and(Marker::is_restoring) {
            return Some(Cause::Restoring);
        }
        let split = marker.and_then(|marker| marker.split.as_ref());
        if let Some(split) = split.filter(|split| !split.complete) {
            let source = split.source.clone();
            return Some(Cause::Splitting { source });
        }
        // Only a database made after its period can have had a predecessor that retired. A
        // restore has brought the archives back, and a split refuses an archived period.
        let end = self.policy.calendar.end(slot).timestamp();
        let is_late = info.instance_start_time.is_some_and(|made| made >= end);
        let is_filled = split.is_some() || marker.is_some_and(|marker| marker.restore.is_some());
        if !is_late || is_filled {
            return None;
        }
        let entries = match self.archive.clone()?.await {
            Ok(store) => catalog::list(&store, Some(name))
                .await
                .map_err(|e| e.to_string()),
            Err(cause) => Err(cause),
        };
        let is_earlier = |entry: &catalog::Entry| {
            let made = entry
                .manifest()
                .and_then(|it| it.incarnation.instance_start_time);
            made != info.instance_start_time
        };
        match entries {
            Ok(entries) => entries.iter().any(is_earlier).then_some(Cause::Recreated),
            Err(cause) => Some(Cause::ArchiveUnreadable(cause)),
        }
    }
}

/// What is known of the periods that have no box.
struct Survey<'a> {
    policy: &'a Policy,
    current: Slot,
    live: &'a BTreeSet<Slot>,
    archived: Result<BTreeSet<Slot>, String>,
    /// How many periods before a box a split found empty.
    empty_before: BTreeMap<Slot, u32>,
}

impl Survey<'_> {
    fn has_absent(&self, window: Window) -> bool {
        let last = window
            .last
            .map_or(self.current, |last| last.min(self.current));
        window.first.is_none_or(|first| {
            first <= last && (self.live.range(first..=last).count() as i64) <= last.0 - first.0
        })
    }

    fn gaps(&self, window: Window) -> Vec<Gap> {
        let archived = self.archived.clone().unwrap_or_default();
        let known: BTreeSet<Slot> = self.live.union(&archived).copied().collect();
        let (oldest, newest) = (known.first().copied(), known.last().copied());
        let retention = self.policy.retention.as_ref();
        let deleting = retention.filter(|retention| retention.action.deletes());
        // Without --since, the archive says where the collection starts, if it can.
        let start_is_known = self.archived.is_ok() && deleting.is_none_or(|r| r.action.archives());
        let start = oldest.unwrap_or(self.current) - i64::from(!start_is_known);
        let first = window.first.unwrap_or(start);
        let last = window
            .last
            .map_or(self.current, |last| last.min(self.current));

        let mut runs = Vec::new();
        let inside = known.iter().filter(|slot| (first..=last).contains(slot));
        let fences = [first - 1]
            .into_iter()
            .chain(inside.copied())
            .chain([last + 1]);
        for (before, after) in fences.tuple_windows() {
            let next = known.range(after..).next();
            let excused =
                next.and_then(|next| Some(*next - i64::from(*self.empty_before.get(next)?)));
            let (from, to) = (before + 1, after.min(excused.unwrap_or(after)) - 1);
            let is_hole = oldest.is_some_and(|s| s < from) && newest.is_some_and(|s| s > to);
            match (&self.archived, deleting) {
                (Err(cause), _) => {
                    let cause = Cause::ArchiveUnreadable(cause.clone());
                    runs.push((from, to.min(self.current - 1), cause));
                }
                _ if is_hole => runs.push((from, to, Cause::Absent)),
                (_, Some(retention)) if window.first.is_some() || !start_is_known => {
                    let expired = self.current - i64::from(retention.min_keep) - 1;
                    runs.push((from, to.min(expired), Cause::Expired));
                }
                _ => {}
            }
            if after <= last && !self.live.contains(&after) {
                runs.push((after, after, Cause::Archived));
            }
        }
        runs.retain(|(from, to, _)| from <= to);
        runs.dedup_by(|next, run| {
            let follows = run.1 + 1 == next.0 && run.2 == next.2;
            if follows {
                run.1 = next.1;
            }
            follows
        });
        let name = |slot| self.policy.calendar.name(slot);
        runs.into_iter()
            .map(|(from, to, cause)| Gap {
                first: name(from),
                last: name(to),
                cause,
            })
            .collect()
    }
}
