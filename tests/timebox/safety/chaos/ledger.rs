//! What CouchDB acknowledged and what the operator deleted, and the judgement of both.

use std::collections::BTreeMap;
use std::time::Instant;

use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use serde_json::Value;

use crate::safety::kept::Kept;

/// The part of a collection's spec that protects boxes.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub keep: i64,
    pub holds: Vec<String>,
    pub paused: bool,
}

/// Rules may be in force from when their edit is sent until the next is acknowledged.
struct Reign {
    rules: Rules,
    until: Option<Instant>,
}

pub struct Write {
    pub writer: &'static str,
    /// Its id, its revision if the answer gave one, and its contents.
    pub document: Value,
    pub sent: Instant,
    pub acknowledged: Instant,
}

#[derive(Default)]
struct History {
    writes: Vec<Write>,
    /// When the operator last read the manifest, which it does just before it reads the spec.
    last_look: Option<Instant>,
    /// When it last asked for the changes feed.
    last_feed: Option<Instant>,
    /// From the last feed request to the DELETE's answer: CouchDB has no conditional DELETE.
    windows: Vec<(Instant, Instant)>,
}

#[derive(Default)]
pub struct Ledger {
    boxes: BTreeMap<String, History>,
    reigns: BTreeMap<String, Vec<Reign>>,
    pub figures: BTreeMap<String, u64>,
    pub violations: Vec<String>,
}

pub const RETIREMENTS: &str = "retirements";

pub fn name(prefix: &str, time: DateTime<Utc>) -> String {
    format!("{prefix}_{}", time.format("%Y_%m_%d_%H"))
}

/// When a box's hour ends.
pub fn end(database: &str) -> DateTime<Utc> {
    let (_, hour) = database.split_once('_').unwrap();
    let start = NaiveDateTime::parse_from_str(&format!("{hour} 0"), "%Y_%m_%d_%H %M");
    start.unwrap().and_utc() + TimeDelta::hours(1)
}

impl Ledger {
    pub fn count(&mut self, what: impl Into<String>) {
        *self.figures.entry(what.into()).or_default() += 1;
    }

    pub fn figure(&self, what: &str) -> u64 {
        self.figures.get(what).copied().unwrap_or_default()
    }

    fn of(&mut self, database: &str) -> &mut History {
        self.boxes.entry(database.to_owned()).or_default()
    }

    pub fn acknowledged(&mut self, database: &str, write: Write) {
        self.of(database).writes.push(write);
    }

    pub fn edit_sent(&mut self, prefix: &str, rules: Rules) {
        let reigns = self.reigns.entry(prefix.to_owned()).or_default();
        reigns.push(Reign { rules, until: None });
    }

    pub fn edit_acknowledged(&mut self, prefix: &str) {
        if let [.., before, _] = &mut self.reigns.get_mut(prefix).unwrap()[..] {
            before.until = Some(Instant::now());
        }
    }

    pub fn manifest_read(&mut self, database: &str) {
        self.of(database).last_look = Some(Instant::now());
    }

    pub fn feed_read(&mut self, database: &str) {
        self.of(database).last_feed = Some(Instant::now());
    }

    /// Judges a DELETE that is on its way at the true time `now`, and gives its window's start.
    pub fn delete_sent(&mut self, database: &str, now: DateTime<Utc>) -> Instant {
        let History {
            last_look,
            last_feed,
            ..
        } = *self.of(database);
        let permits = |Reign { rules, until }: &Reign| {
            last_look.is_some_and(|look| until.is_none_or(|until| until >= look))
                && !rules.paused
                && !rules.holds.iter().any(|held| held == database)
                && now >= end(database) + TimeDelta::hours(rules.keep)
        };
        let prefix = database.split('_').next().unwrap();
        let mut reigns = self.reigns.get(prefix).into_iter().flatten();
        if !reigns.any(permits) {
            let violation = format!("{database} was deleted at {now}, which no spec allowed");
            self.violations.push(violation);
        }
        last_feed.unwrap_or_else(Instant::now)
    }

    pub fn deleted(&mut self, database: &str, window_start: Instant) {
        self.count(RETIREMENTS);
        let window = (window_start, Instant::now());
        self.of(database).windows.push(window);
    }

    /// The application has deleted the database itself, with whatever was written to it.
    pub fn forfeit(&mut self, database: &str) {
        let history = self.of(database);
        let retired = history.windows.last().map(|(_, end)| *end);
        let was_retired = |write: &Write| retired.is_some_and(|end| write.sent < end);
        history.writes.retain(was_retired);
    }

    pub fn databases(&self) -> Vec<String> {
        self.boxes.keys().cloned().collect()
    }

    /// Looks for each write to a database that is gone.
    pub fn audit(&mut self, database: &str, kept: &Kept) {
        let history = self.boxes.remove(database).unwrap_or_default();
        for write in &history.writes {
            let overlaps = |(start, end): &(Instant, Instant)| {
                write.acknowledged >= *start && write.sent <= *end
            };
            let fate = if kept.holds(&write.document) {
                "found"
            } else if write.writer == "batch=ok" {
                "dropped, having never been committed"
            } else if history.windows.iter().any(overlaps) {
                "lost between the last check and the DELETE"
            } else {
                let violation = format!("{database} lost {}", write.document);
                self.violations.push(violation);
                "LOST"
            };
            self.count(format!("writes {fate}: {}", write.writer));
        }
    }
}
