//! What applications are told.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use crate::calendar::{Calendar, Slot};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publication {
    /// `None` while that box is not ready, as for `next` and `previous`.
    pub current: Option<String>,
    pub next: Option<String>,
    pub previous: Option<String>,
    pub rotates_at: DateTime<Utc>,
    /// Oldest first.
    pub databases: Vec<String>,
}

impl Publication {
    /// It needs no new look at the server, so it can move exactly at the boundary.
    pub fn at(now: DateTime<Utc>, calendar: &Calendar, ready: &BTreeMap<Slot, String>) -> Self {
        let current = calendar.slot_at(now);
        Self {
            current: ready.get(&current).cloned(),
            next: ready.get(&(current + 1)).cloned(),
            previous: ready.get(&(current - 1)).cloned(),
            rotates_at: calendar.end(current),
            databases: ready.values().cloned().collect(),
        }
    }
}
