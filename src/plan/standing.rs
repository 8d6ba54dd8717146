//! Where one box stands in its life.

use chrono::{DateTime, Utc};

use super::{BoxState, Circumstances, Now, Phase, Policy, Retention};
use crate::calendar::Slot;
use crate::marker::{Marker, Owner, Pin, Quiet};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Unreadable,
    /// Somebody else's, or nobody's. Counted and reported, never changed.
    Unmanaged {
        owner: Option<Owner>,
    },
    Adoptable,
    Upcoming,
    Current,
    Restoring,
    Restored,
    Held,
    /// `until` is `None` when the collection has no retention.
    Retained {
        until: Option<DateTime<Utc>>,
    },
    /// Expired, but the current box has yet to get its design docs from it.
    StillTheSource,
    /// Expired, with retention paused.
    Paused,
    /// Expired, and its grace period must start, or start again.
    Expired {
        early: bool,
    },
    /// Expired, and waiting until it has been quiet for long enough.
    InGrace {
        until: DateTime<Utc>,
    },
    /// Expired and quiet.
    Due {
        sealed: bool,
        /// Whether it is inside `keep`, and due only for the budget's sake.
        early: bool,
    },
    /// Archived under `ArchiveOnly`, and not written since.
    Archived,
}

impl Standing {
    pub fn phase(&self) -> Phase {
        match self {
            Self::Unreadable | Self::Unmanaged { .. } | Self::Adoptable => Phase::Unmanaged,
            Self::Upcoming => Phase::Upcoming,
            Self::Current => Phase::Current,
            Self::Restoring => Phase::Restoring,
            Self::Restored => Phase::Restored,
            Self::Held => Phase::Held,
            Self::Retained { .. } => Phase::Retained,
            Self::Due { sealed: true, .. } => Phase::Archiving,
            Self::Archived => Phase::Archived,
            Self::StillTheSource
            | Self::Paused
            | Self::Expired { .. }
            | Self::InGrace { .. }
            | Self::Due { sealed: false, .. } => Phase::Expired,
        }
    }

    pub fn is_owned(&self) -> bool {
        self.phase() != Phase::Unmanaged
    }

    /// Whether retirement has begun, or begins now.
    pub fn is_retiring(&self) -> bool {
        matches!(
            self,
            Self::Expired { .. } | Self::InGrace { .. } | Self::Due { .. } | Self::Archived
        )
    }
}

/// The one definition of "expired", used both to plan and in the last check before a delete.
pub fn standing(policy: &Policy, state: &BoxState, circumstances: &Circumstances) -> Standing {
    if state.unreadable.is_some() {
        return Standing::Unreadable;
    }
    let current = policy.calendar.slot_at(circumstances.now.operator);
    let is_ours = |marker: &&Marker| marker.owner.as_ref() == Some(&policy.owner);
    let Some(marker) = state.marker.as_ref().filter(is_ours) else {
        return unowned(policy, state, current, circumstances);
    };
    let is_pinned = marker.pin == Some(Pin::Cli) || circumstances.restores.contains(&state.name);
    if is_pinned && marker.is_restoring() {
        return Standing::Restoring;
    }
    match &policy.retention {
        _ if state.slot > current => Standing::Upcoming,
        _ if state.slot == current => Standing::Current,
        _ if is_pinned => Standing::Restored,
        None => Standing::Retained { until: None },
        Some(retention) if retention.holds.contains(&state.name) => Standing::Held,
        Some(retention) => past(policy, retention, state, marker, circumstances),
    }
}

/// When a box is older than the `keep` finished periods that follow the current one.
pub fn expiry(policy: &Policy, slot: Slot, keep: u32) -> DateTime<Utc> {
    policy.calendar.end(slot + i64::from(keep))
}

fn unowned(
    policy: &Policy,
    state: &BoxState,
    current: Slot,
    circumstances: &Circumstances,
) -> Standing {
    let owner = state
        .marker
        .as_ref()
        .and_then(|marker| marker.owner.clone());
    // A restore writes the marker too, and the marker has no compare-and-swap.
    let is_being_restored = match &state.marker {
        Some(marker) => marker.is_restoring() && marker.pin == Some(Pin::Cli),
        None => {
            state.slot < current
                && state.documents == 0
                && circumstances.restores.contains(&state.name)
        }
    };
    let was_made_for_us =
        state.documents == 0 || state.created.is_some_and(|at| at > policy.created);
    let may_adopt = match &owner {
        Some(owner) => policy.adopt_from.contains(owner),
        None => policy.adopt_existing || (state.slot >= current && was_made_for_us),
    };
    if may_adopt && !is_being_restored {
        Standing::Adoptable
    } else {
        Standing::Unmanaged { owner }
    }
}

fn past(
    policy: &Policy,
    retention: &Retention,
    state: &BoxState,
    marker: &Marker,
    circumstances: &Circumstances,
) -> Standing {
    let (now, progress) = (circumstances.now, &marker.retirement);
    let expires = expiry(policy, state.slot, retention.keep);
    let may_expire = expiry(policy, state.slot, retention.min_keep);
    let is_chosen = match &circumstances.early {
        Some(chosen) => chosen.contains(&state.name) || state.is_sealed_early(),
        None => progress.is_early(),
    };
    let early = now.earliest() < expires;
    if early && !(is_chosen && retention.action.deletes() && now.earliest() >= may_expire) {
        return Standing::Retained {
            until: Some(expires),
        };
    }
    if retention.paused {
        return Standing::Paused;
    }
    // Progress made under other rules must not shorten the grace period under these.
    let fits_the_rules = match retention.action.deletes() {
        true => progress.archived_to.is_none() && (progress.is_early() || !early),
        false => !progress.sealed,
    };
    let expired_at = if progress.early { may_expire } else { expires };
    let still_runs =
        |quiet: &&Quiet| fits_the_rules && !state.written && began_between(quiet, expired_at, now);
    let Some(quiet) = progress.quiet.as_ref().filter(still_runs) else {
        return Standing::Expired { early };
    };
    let quiet_for = (now.operator - quiet.since).min(now.server - quiet.since_by_server);
    if quiet_for < retention.grace_period {
        Standing::InGrace {
            until: quiet.since + retention.grace_period,
        }
    } else if progress.archived_to.is_some() && progress.archived_to == circumstances.archive {
        Standing::Archived
    } else {
        Standing::Due {
            sealed: progress.sealed,
            early,
        }
    }
}

/// A start in the future means that a clock jumped. The nodes of a cluster differ a little, though.
fn began_between(quiet: &Quiet, expired_at: DateTime<Utc>, now: Now) -> bool {
    let skew = chrono::TimeDelta::minutes(1);
    (expired_at..=now.operator + skew).contains(&quiet.since)
        && (expired_at..=now.server + skew).contains(&quiet.since_by_server)
}
