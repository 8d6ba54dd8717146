//! What will happen on one server, found by running the planner and the allocator through time.
//!
//! Nobody writes to an expired box here, no database comes from elsewhere, restores do not end,
//! and every step takes no time.

mod course;
mod forecast;

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::{BoxState, Circumstances, Need, Policy, Want, early_expiries, grant};
use course::Course;
pub use forecast::{FORECAST_HORIZON, full_at};

/// A collection as it is at the start.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub policy: &'a Policy,
    /// Sorted by period.
    pub boxes: &'a [BoxState],
    pub circumstances: &'a Circumstances,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub at: DateTime<Utc>,
    /// The index of the collection among the members.
    pub member: usize,
    pub database: String,
    pub change: Change,
    /// How many databases the server holds afterwards.
    pub databases: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Change {
    Create,
    Adopt,
    /// Its grace period begins.
    Expire,
    /// Its grace period begins before `keep`, to free a slot.
    ExpireEarly,
    /// It would retire, but retention is paused.
    Paused,
    /// It no longer has to retire.
    Reprieve,
    Archive,
    Delete,
    /// It is due to be created, and the budget has no slot for it.
    Wait,
    /// Its period has begun, and it does not exist.
    Missing,
}

/// Yields what happens, in order of time.
pub struct Timeline<'a> {
    courses: Vec<Course<'a>>,
    server: Server,
    budget: u32,
    until: DateTime<Utc>,
    next: Option<DateTime<Utc>>,
    ready: std::vec::IntoIter<Entry>,
}

/// What the collections share.
struct Server {
    names: BTreeSet<String>,
    entries: Vec<Entry>,
}

impl<'a> Timeline<'a> {
    /// `names` is every database on the server. No two members may share a name.
    pub fn new(
        members: &[Member<'a>],
        names: BTreeSet<String>,
        budget: u32,
        from: DateTime<Utc>,
        until: DateTime<Utc>,
    ) -> Self {
        let mut server = Server {
            names,
            entries: Vec::new(),
        };
        let courses = members.iter().enumerate();
        let courses = courses.map(|(index, member)| Course::new(index, member, from, &mut server));
        Self {
            courses: courses.collect(),
            server,
            budget,
            until,
            next: Some(from),
            ready: Default::default(),
        }
    }

    fn step(&mut self, now: DateTime<Utc>) {
        for course in &mut self.courses {
            course.advance(now);
        }
        // As in the operator, a slot is asked for before the deletions of the same instant.
        loop {
            let waiting = self.create();
            let early = self.early_expiries(&waiting);
            let before = self.server.names.len();
            for course in &mut self.courses {
                course.tend(&early, &mut self.server);
            }
            if waiting.is_empty() || self.server.names.len() == before {
                return;
            }
        }
    }

    /// Creates what the budget allows, most urgent first, and gives back the rest.
    fn create(&mut self) -> Vec<Want> {
        let mut asked = Vec::new();
        for (index, course) in self.courses.iter().enumerate() {
            asked.extend(
                course
                    .wants(self.budget)
                    .map(|(slot, want)| (want, index, slot)),
            );
        }
        asked.sort();
        let (wants, places): (Vec<_>, Vec<_>) = asked
            .into_iter()
            .map(|(want, index, slot)| (want, (index, slot)))
            .unzip();
        let granted = grant(&wants, &self.server.names);
        let mut waiting = Vec::new();
        for (want, (index, slot)) in wants.iter().zip(places) {
            let course = &mut self.courses[index];
            if granted.contains(want.name.as_str()) {
                course.create(slot, &want.name, &mut self.server);
            } else {
                course.wait(slot, want, &mut self.server);
                waiting.push(want.clone());
            }
        }
        waiting
    }

    fn early_expiries(&self, waiting: &[Want]) -> BTreeSet<String> {
        let names = &self.server.names;
        let is_urgent = waiting.iter().any(|want| want.need <= Need::Next);
        if !is_urgent || !self.courses.iter().any(Course::may_retire_early) {
            return BTreeSet::new();
        }
        let most = (names.len() + waiting.len()).saturating_sub(self.budget as usize);
        let offers: Vec<_> = self.courses.iter().map(|it| it.offer(most)).collect();
        early_expiries(waiting, names, &offers)
    }
}

impl Iterator for Timeline<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        loop {
            if let Some(entry) = self.ready.next() {
                return Some(entry);
            }
            self.step(self.next.filter(|now| *now <= self.until)?);
            self.next = self.courses.iter().map(Course::next_change).min();
            self.ready = std::mem::take(&mut self.server.entries).into_iter();
        }
    }
}

#[cfg(test)]
mod tests;
