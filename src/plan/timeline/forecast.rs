//! When a budget will be full.
//!
//! Until then no collection affects another, so counting arrivals and departures is enough. That
//! is far cheaper than a timeline, and a test holds the two to the same answer.

use chrono::{DateTime, TimeDelta, Utc};
use itertools::Itertools;

use super::Member;
use crate::calendar::Slot;
use crate::marker::Pin;
use crate::plan::{BoxState, Retention, Standing, expiry, standing};

pub const FORECAST_HORIZON: TimeDelta = TimeDelta::days(3653);

/// At one instant, a slot is asked for before another is freed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Move {
    Arrival,
    Departure,
}

/// When a box that is due will first find no slot, if that is within ten years. It is in the past
/// if one waits already. `databases` counts all that are on the server.
pub fn full_at(
    members: &[Member],
    databases: usize,
    budget: u32,
    now: DateTime<Utc>,
) -> Option<DateTime<Utc>> {
    let working = members.iter().filter(|member| !member.policy.suspend);
    let growth: i64 = working.clone().map(|it| it.most_growth(now)).sum();
    let mut room = i64::from(budget) - databases as i64;
    if growth <= room {
        return None;
    }
    let moves = working.map(|member| member.moves(now)).kmerge();
    for (at, kind) in moves.take_while(|(at, _)| *at <= now + FORECAST_HORIZON) {
        match kind {
            Move::Arrival if room <= 0 => return Some(at),
            Move::Arrival => room -= 1,
            Move::Departure => room += 1,
        }
    }
    None
}

impl Member<'_> {
    fn deleting(&self) -> Option<&Retention> {
        let retention = self.policy.retention.as_ref();
        retention.filter(|retention| retention.action.deletes() && !retention.paused)
    }

    /// At least as many as the boxes yet to be made that exist at any one time.
    fn most_growth(&self, now: DateTime<Utc>) -> i64 {
        let calendar = &self.policy.calendar;
        let periods_in = |time| calendar.slot_at(now + time).0 - calendar.slot_at(now).0 + 1;
        let past = match self.deleting() {
            // Periods differ in length, so a grace period may span one more at another time.
            Some(it) => {
                i64::from(it.keep) + periods_in(it.grace_period) + 2 + it.holds.len() as i64
            }
            None => periods_in(FORECAST_HORIZON),
        };
        past + 1 + i64::from(self.policy.create_ahead)
    }

    /// In order of time, and without end.
    fn moves(&self, now: DateTime<Utc>) -> impl Iterator<Item = (DateTime<Utc>, Move)> {
        let calendar = &self.policy.calendar;
        let exists = |slot: &Slot| self.boxes.binary_search_by_key(slot, |it| it.slot).is_ok();
        let new = (calendar.slot_at(now).0..).map(Slot);
        let new = new.filter(move |slot| !exists(slot));
        let ahead = i64::from(self.policy.create_ahead);
        let arrivals = (new.clone()).map(move |slot| (calendar.start(slot - ahead), Move::Arrival));
        let departures = self.deleting().into_iter().flat_map(move |retention| {
            let old = self.boxes.iter();
            let old = old.filter_map(|state| self.departure_of(state, retention, now));
            let new = new.clone();
            old.sorted()
                .merge(new.filter_map(move |slot| self.departure_at(slot, retention, now)))
        });
        arrivals.merge(departures.map(|at| (at, Move::Departure)))
    }

    fn departure_of(
        &self,
        state: &BoxState,
        retention: &Retention,
        now: DateTime<Utc>,
    ) -> Option<DateTime<Utc>> {
        let is_pinned = self.circumstances.restores.contains(&state.name)
            || state.marker.iter().any(|it| it.pin == Some(Pin::Cli));
        match standing(self.policy, state, self.circumstances) {
            _ if is_pinned => None,
            Standing::Unreadable | Standing::Unmanaged { .. } => None,
            Standing::Due { .. } => Some(now),
            Standing::InGrace { until } => Some(until.max(now)),
            _ => self.departure_at(state.slot, retention, now),
        }
    }

    fn departure_at(
        &self,
        slot: Slot,
        retention: &Retention,
        now: DateTime<Utc>,
    ) -> Option<DateTime<Utc>> {
        let holds = &retention.holds;
        let is_held = !holds.is_empty() && holds.contains(&self.policy.calendar.name(slot));
        let expires = expiry(self.policy, slot, retention.keep).max(now);
        (!is_held).then(|| expires + retention.grace_period)
    }
}
