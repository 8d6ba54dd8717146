//! Shares a server's free database slots among its collections.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};

use super::Policy;
use crate::calendar::Slot;

/// Why a database is wanted, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Current,
    Next,
    Restore,
    /// This many periods after the current one. Collections take turns, one period at a time.
    Ahead(u32),
}

/// A database that should exist. Sorts by urgency.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Want {
    pub need: Need,
    /// When it is first needed.
    pub due: DateTime<Utc>,
    pub name: String,
    /// The budget of the account that wants it.
    pub budget: u32,
}

impl Want {
    /// The box that lies `ahead` periods after the `current` one.
    pub fn new(policy: &Policy, budget: u32, current: Slot, ahead: u32) -> Self {
        let slot = current + i64::from(ahead);
        Self {
            need: match ahead {
                0 => Need::Current,
                1 => Need::Next,
                _ => Need::Ahead(ahead),
            },
            due: policy.calendar.start(slot),
            name: policy.calendar.name(slot),
            budget,
        }
    }
}

/// What a collection can do about a full budget.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// Its boxes that will be deleted anyway.
    pub retiring: Vec<String>,
    /// Its boxes between `minKeep` and `keep`, with the ends of their periods.
    pub spare: Vec<(DateTime<Utc>, String)>,
}

/// The boxes that should exist at `now`, whether or not they do.
pub fn wants(policy: &Policy, budget: u32, now: DateTime<Utc>) -> impl Iterator<Item = Want> {
    let current = policy.calendar.slot_at(now);
    (0..=policy.create_ahead)
        .filter(|_| !policy.suspend)
        .map(move |ahead| Want::new(policy, budget, current, ahead))
}

/// The databases that may be created, in any order, given all that exist on the server.
pub fn grant<'a>(wants: &'a [Want], existing: &BTreeSet<String>) -> BTreeSet<&'a str> {
    let mut missing: Vec<_> = wants
        .iter()
        .filter(|want| !existing.contains(&want.name))
        .collect();
    missing.sort();
    let mut granted = BTreeSet::new();
    for want in missing {
        if existing.len() + granted.len() < want.budget as usize {
            granted.insert(want.name.as_str());
        }
    }
    granted
}

/// The boxes of one account to retire early, so that its current and next boxes fit: the oldest,
/// and as few as will do.
pub fn early_expiries<'a>(
    wants: &[Want],
    existing: &BTreeSet<String>,
    offers: impl IntoIterator<Item = &'a Offer>,
) -> BTreeSet<String> {
    let is_urgent = |want: &&Want| want.need <= Need::Next && !existing.contains(&want.name);
    let urgent: Vec<_> = wants.iter().filter(is_urgent).collect();
    let Some(budget) = urgent.iter().map(|want| want.budget as usize).min() else {
        return BTreeSet::new();
    };
    let names: BTreeSet<_> = urgent.iter().map(|want| &want.name).collect();
    let (mut retiring, mut spare) = (0, Vec::new());
    for offer in offers {
        // An offer can be older than the listing, and so name a box that is gone.
        retiring += offer
            .retiring
            .iter()
            .filter(|name| existing.contains(*name))
            .count();
        spare.extend(
            offer
                .spare
                .iter()
                .filter(|(_, name)| existing.contains(name)),
        );
    }
    // Far over the budget, as after a mistyped one, they would all go and free no slot.
    if existing.len() >= budget + retiring + spare.len() {
        return BTreeSet::new();
    }
    spare.sort();
    let shortfall = (existing.len() + names.len()).saturating_sub(budget + retiring);
    spare
        .into_iter()
        .take(shortfall)
        .map(|(_, name)| name.clone())
        .collect()
}
