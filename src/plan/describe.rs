//! Says what happens to a box next, when, and what blocks it.

use chrono::{DateTime, SecondsFormat, Utc};

use super::{BoxState, Policy, RetireAction, Standing};
use crate::marker::Pin;

/// A time as status, ConfigMaps and messages write it.
pub fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

pub fn describe(policy: &Policy, state: &BoxState, standing: &Standing) -> String {
    let action = policy.retention.as_ref().map(|retention| retention.action);
    let fate = match action {
        Some(RetireAction::ArchiveOnly) => "archived",
        Some(RetireAction::DeleteWithoutArchive) => "deleted without an archive",
        _ => "archived and deleted",
    };
    let marker = state.marker.as_ref();
    let why = match marker.is_some_and(|marker| marker.retirement.is_early()) {
        true => "Expired early to free a slot in the budget",
        false => "Expired",
    };
    match standing {
        Standing::Unreadable => {
            format!(
                "Left alone, since it cannot be read: {}",
                state.unreadable.as_deref().unwrap_or_default()
            )
        }
        Standing::Unmanaged { .. } if marker.is_some_and(|marker| marker.is_restoring()) => {
            "Left alone while somebody else restores it".into()
        }
        Standing::Unmanaged { owner: None } if state.has_seal_key => format!(
            "Sealed, but its marker is lost; set `adoptExisting: true` to manage it, or run `timebox release --db {}` to unseal it",
            state.name
        ),
        Standing::Unmanaged { owner: None } => {
            "Not created by Timebox, so left alone; to manage it, set `adoptExisting: true`".into()
        }
        Standing::Unmanaged { owner: Some(owner) } => {
            let entry = match owner.instance == policy.owner.instance {
                true => format!("{}/{}", owner.namespace, owner.name),
                false => owner.to_string(),
            };
            format!(
                "Belongs to {entry}, so left alone; if that collection is gone, add `adoptFrom: [{entry}]`"
            )
        }
        Standing::Adoptable => "Will be adopted".into(),
        Standing::Upcoming => format!(
            "Becomes current at {}",
            timestamp(policy.calendar.start(state.slot))
        ),
        Standing::Current => format!(
            "Current until {}",
            timestamp(policy.calendar.end(state.slot))
        ),
        Standing::Restoring => "Being restored from its archive".into(),
        Standing::Restored => match marker.and_then(|marker| marker.pin.as_ref()) {
            Some(Pin::Cli) => format!("Kept until `timebox release --db {}`", state.name),
            Some(Pin::Resource { name }) => {
                format!("Kept until TimeBoxRestore {name} ends or is removed")
            }
            None => "Kept for a TimeBoxRestore".into(),
        },
        Standing::Held => "Kept until it is removed from `retention.holds`".into(),
        Standing::Retained { until: None } => "Kept for good, since there is no `retention`".into(),
        Standing::Retained { until: Some(until) } => format!("Expires at {}", timestamp(*until)),
        Standing::StillTheSource => {
            "Expired, but kept until the current box has its design docs".into()
        }
        Standing::Paused => format!("Expired; would be {fate}, but `retention.paused` is true"),
        Standing::Expired { .. } => format!("Expired; will be {fate} after the grace period"),
        Standing::InGrace { until } => {
            format!(
                "{why}; will be {fate} after {}, unless it is written to",
                timestamp(*until)
            )
        }
        Standing::Due { sealed: false, .. } => {
            format!("{why} and quiet; will be {fate} in its turn")
        }
        Standing::Due { sealed: true, .. } => format!("Sealed; being {fate}"),
        Standing::Archived => {
            "Archived and kept; will be archived again if it is written to".into()
        }
    }
}

/// The holds that protect nothing, and so are probably mistyped.
pub fn idle_holds<'a>(policy: &'a Policy, boxes: &[BoxState], now: DateTime<Utc>) -> Vec<&'a str> {
    let current = policy.calendar.slot_at(now);
    let protects = |name: &str| {
        policy
            .calendar
            .parse(name)
            .is_some_and(|slot| slot >= current || boxes.iter().any(|state| state.slot == slot))
    };
    let holds = policy
        .retention
        .iter()
        .flat_map(|retention| &retention.holds);
    holds
        .map(String::as_str)
        .filter(|name| !protects(name))
        .collect()
}
