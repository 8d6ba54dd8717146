//! One collection's way through a timeline.
//!
//! A box's standing says when it next changes. The planner is shown only the boxes whose time has
//! come, so a step costs the same however many boxes are kept.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, TimeDelta, Utc};

use super::{Change, Entry, Member, Server};
use crate::calendar::Slot;
use crate::marker::{Marker, Quiet, Retirement};
use crate::plan::{
    BoxState, Circumstances, Need, Now, Offer, Policy, Standing, Step, Timing, Want, plan, standing,
};

pub(super) struct Course<'a> {
    index: usize,
    policy: &'a Policy,
    /// The policy with nothing ahead, for plans that are not shown the upcoming boxes.
    near_policy: Policy,
    circumstances: Circumstances,
    fresh_marker: Marker,
    current: Slot,
    rotates_at: DateTime<Utc>,
    boxes: BTreeMap<Slot, BoxState>,
    alarms: BTreeSet<(DateTime<Utc>, Slot)>,
    /// The boxes that are due and do not exist, each with what was last said of it.
    missing: BTreeMap<Slot, Option<Change>>,
    /// The first period that is not yet due.
    horizon: Slot,
}

impl<'a> Course<'a> {
    pub fn new(index: usize, member: &Member<'a>, now: DateTime<Utc>, server: &mut Server) -> Self {
        let policy = member.policy;
        let current = policy.calendar.slot_at(now);
        let mut course = Self {
            index,
            policy,
            near_policy: Policy {
                create_ahead: 0,
                ..policy.clone()
            },
            circumstances: Circumstances {
                now: Now::agreed(now),
                early: Some(BTreeSet::new()),
                // `ArchiveOnly` must be able to note where it archived a box.
                archive: Some(member.circumstances.archive.clone().unwrap_or_default()),
                ..member.circumstances.clone()
            },
            fresh_marker: Marker::fresh(Some(policy.owner.clone())),
            current,
            rotates_at: now,
            boxes: member
                .boxes
                .iter()
                .map(|it| (it.slot, it.clone()))
                .collect(),
            alarms: member.boxes.iter().map(|it| (now, it.slot)).collect(),
            missing: BTreeMap::new(),
            horizon: current,
        };
        // Only now can a box be somebody else's, and the budget must know whose each one is.
        let actions = plan(policy, member.boxes, &course.circumstances).actions;
        for action in actions.into_iter().rev() {
            if matches!(action.step, Step::Adopt { .. }) {
                course.apply(action.slot, action.step, server);
            }
        }
        course
    }

    fn now(&self) -> DateTime<Utc> {
        self.circumstances.now.operator
    }

    pub fn next_change(&self) -> DateTime<Utc> {
        let alarm = self.alarms.first().map(|(at, _)| *at);
        alarm.map_or(self.rotates_at, |at| at.min(self.rotates_at))
    }

    pub fn advance(&mut self, now: DateTime<Utc>) {
        self.circumstances.now = Now::agreed(now);
        if now < self.rotates_at {
            return;
        }
        self.current = self.policy.calendar.slot_at(now);
        self.rotates_at = self.policy.calendar.end(self.current);
        self.alarms.insert((now, self.current));
        self.missing = self.missing.split_off(&self.current);
        self.horizon = self.horizon.max(self.current);
        while self.horizon <= self.current + self.policy.create_ahead.into() {
            if !self.policy.suspend && !self.boxes.contains_key(&self.horizon) {
                self.missing.insert(self.horizon, None);
            }
            self.horizon = self.horizon + 1;
        }
    }

    pub fn wants(&self, budget: u32) -> impl Iterator<Item = (Slot, Want)> {
        self.missing.keys().map(move |&slot| {
            let ahead = (slot.0 - self.current.0) as u32;
            (slot, Want::new(self.policy, budget, self.current, ahead))
        })
    }

    pub fn create(&mut self, slot: Slot, name: &str, server: &mut Server) {
        let state = BoxState {
            marker: Some(self.fresh_marker.clone()),
            ..BoxState::new(name.into(), slot)
        };
        self.missing.remove(&slot);
        self.boxes.insert(slot, state);
        self.alarms.insert((self.now(), slot));
        server.names.insert(name.into());
        self.note(name.into(), Change::Create, server);
    }

    pub fn wait(&mut self, slot: Slot, want: &Want, server: &mut Server) {
        let change = match want.need {
            Need::Current => Change::Missing,
            _ => Change::Wait,
        };
        if self.missing.insert(slot, Some(change)) != Some(Some(change)) {
            self.note(want.name.clone(), change, server);
        }
    }

    pub fn may_retire_early(&self) -> bool {
        (self.policy.retention.iter()).any(|retention| retention.min_keep < retention.keep)
    }

    /// Its offer, with no more than the oldest `most` of the boxes that it could spare.
    pub fn offer(&self, most: usize) -> Offer {
        let mut retained = 0;
        let oldest = self.boxes.range(..self.current).take_while(|(_, state)| {
            let standing = standing(self.policy, state, &self.circumstances);
            retained += usize::from(matches!(standing, Standing::Retained { .. }));
            retained <= most
        });
        let boxes = self.view(&oldest.map(|(slot, _)| *slot).collect());
        let plan = plan(&self.near_policy, &boxes, &self.circumstances);
        plan.offer(self.policy, &boxes, &self.circumstances)
    }

    /// Carries out the planner's steps for the boxes whose time has come.
    pub fn tend(&mut self, early: &BTreeSet<String>, server: &mut Server) {
        let awake = self.wake(early);
        if awake.is_empty() {
            return;
        }
        loop {
            let boxes = self.view(&awake);
            let plan = plan(&self.near_policy, &boxes, &self.circumstances);
            let mut has_changed = false;
            for action in plan.actions {
                has_changed |= self.apply(action.slot, action.step, server);
            }
            if has_changed {
                continue;
            }
            for (state, standing) in boxes.into_iter().zip(plan.standings) {
                if standing == Standing::Paused && awake.contains(&state.slot) {
                    self.note(state.name, Change::Paused, server);
                }
                self.set_alarm(state.slot, &standing);
            }
            return;
        }
    }

    fn wake(&mut self, early: &BTreeSet<String>) -> BTreeSet<Slot> {
        let mut awake = BTreeSet::new();
        while self.alarms.first().is_some_and(|(at, _)| *at <= self.now()) {
            awake.extend(self.alarms.pop_first().map(|(_, slot)| slot));
        }
        let calendar = &self.policy.calendar;
        let ours = early.iter().filter(|name| calendar.parse(name).is_some());
        let ours: BTreeSet<_> = ours.cloned().collect();
        let before = self.circumstances.early.take().unwrap_or_default();
        let changed = before.symmetric_difference(&ours);
        awake.extend(changed.filter_map(|name| calendar.parse(name)));
        self.circumstances.early = Some(ours);
        awake
    }

    /// Those of `slots` that exist, with the current box and its source, which decide for others.
    fn view(&self, slots: &BTreeSet<Slot>) -> Vec<BoxState> {
        let is_source = |state: &BoxState| {
            let is_complete = |marker: &Marker| {
                marker.provisioning.complete && marker.owner == self.fresh_marker.owner
            };
            state.unreadable.is_some() || state.marker.iter().any(is_complete)
        };
        let mut past = self.boxes.range(..self.current);
        let source = past.rfind(|(_, state)| is_source(state));
        let mut slots = slots.clone();
        slots.extend(source.map(|(slot, _)| *slot));
        slots.insert(self.current);
        let boxes = slots.iter().filter_map(|slot| self.boxes.get(slot));
        boxes.cloned().collect()
    }

    fn set_alarm(&mut self, slot: Slot, standing: &Standing) {
        let at = match *standing {
            Standing::Current => self.rotates_at,
            Standing::Retained { until: Some(until) } | Standing::InGrace { until } => until,
            // Rotation wakes an upcoming box, and nothing that happens here moves the others.
            _ => return,
        };
        // A grace period that began by two clocks can outlast its end by the operator's.
        let later = self.now() + TimeDelta::minutes(1);
        let at = if at > self.now() { at } else { later };
        self.alarms.insert((at, slot));
    }

    /// Does to a box's state what `lifecycle` does to the box, and says whether that changed it.
    fn apply(&mut self, slot: Slot, step: Step, server: &mut Server) -> bool {
        let now = self.now();
        let Some(state) = self.boxes.get_mut(&slot) else {
            return false;
        };
        let marker = (state.marker).get_or_insert_with(|| self.fresh_marker.clone());
        let change = match step {
            Step::Create { .. } | Step::NoteCount => return false,
            Step::Release => return marker.pin.take().is_some(),
            Step::Provision(provision) => {
                let progress = &mut marker.provisioning;
                let before = (progress.complete, progress.upcoming);
                progress.complete = true;
                progress.upcoming = provision.timing == Timing::Upcoming;
                return before != (progress.complete, progress.upcoming);
            }
            Step::Retire { .. } => return self.retire(slot, server),
            Step::Adopt { established } => {
                marker.owner = Some(self.policy.owner.clone());
                marker.provisioning.complete |= established;
                Change::Adopt
            }
            Step::Reprieve => Change::Reprieve,
            Step::StartGrace { early: false } => Change::Expire,
            Step::StartGrace { early: true } => Change::ExpireEarly,
        };
        marker.retirement = Retirement {
            quiet: matches!(change, Change::Expire | Change::ExpireEarly).then(|| Quiet {
                since: now,
                since_by_server: now,
                seq: String::new(),
            }),
            early: change == Change::ExpireEarly,
            ..Retirement::default()
        };
        (state.has_seal_key, state.written) = (false, false);
        let name = state.name.clone();
        self.note(name, change, server);
        true
    }

    fn retire(&mut self, slot: Slot, server: &mut Server) -> bool {
        let Some((retention, mut state)) =
            (self.policy.retention.as_ref()).zip(self.boxes.remove(&slot))
        else {
            return false;
        };
        if retention.action.archives() {
            self.note(state.name.clone(), Change::Archive, server);
        }
        if retention.action.deletes() {
            server.names.remove(&state.name);
            self.note(state.name, Change::Delete, server);
        } else {
            if let Some(marker) = &mut state.marker {
                marker.retirement.archived_to = self.circumstances.archive.clone();
            }
            self.boxes.insert(slot, state);
        }
        true
    }

    fn note(&self, database: String, change: Change, server: &mut Server) {
        server.entries.push(Entry {
            at: self.now(),
            member: self.index,
            database,
            change,
            databases: server.names.len(),
        });
    }
}
