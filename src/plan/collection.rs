//! What to do next for one collection.

use super::{
    ApplyTo, BoxState, Circumstances, DesignSource, Now, Offer, Policy, Standing, expiry, standing,
};
use crate::calendar::Slot;
use crate::marker::{HighestCount, Marker, Owner, Pin};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub current: Slot,
    /// One for each box that was observed, in the same order.
    pub standings: Vec<Standing>,
    /// In the order to carry them out. Creating and adopting change what the rest should be, so
    /// plan again after those.
    pub actions: Vec<Action>,
    /// Nothing is done while the operator's clock is in a period that has already ended.
    pub clock_is_behind: bool,
    owner: Owner,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Action {
    pub name: String,
    pub slot: Slot,
    pub step: Step,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Create and mark the box, if the budget allows. Its layout defaults to that of `like`.
    Create { like: Option<String> },
    /// Mark the box as ours. One that is `established` keeps its design docs and `_security`.
    Adopt { established: bool },
    /// Bring its design docs and `_security` up to date.
    Provision(Provision),
    /// Remove the pin of a TimeBoxRestore that has ended.
    Release,
    /// Unseal it and forget its retirement.
    Reprieve,
    /// Unseal it, and start its grace period from now.
    StartGrace { early: bool },
    /// Record that it holds more documents than was known.
    NoteCount,
    /// Seal, archive, verify, recheck and delete it, as far as the retention's action goes.
    Retire { early: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provision {
    /// The box to copy forward from, if anything is still to be copied.
    pub source: Option<String>,
    /// Whether the ConfigMap or template database applies to this box.
    pub declared: bool,
    pub timing: Timing,
}

/// A box's period, seen from now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Past,
    Current,
    Upcoming,
}

/// `boxes` must be sorted by period.
pub fn plan(policy: &Policy, boxes: &[BoxState], circumstances: &Circumstances) -> Plan {
    let current = policy.calendar.slot_at(circumstances.now.operator);
    let mut standings: Vec<_> = boxes
        .iter()
        .map(|state| standing(policy, state, circumstances))
        .collect();
    let source = source_before(current + 1, boxes, &standings);
    let seed = source_before(current, boxes, &standings);
    let current_box = boxes
        .binary_search_by_key(&current, |state| state.slot)
        .ok();
    let current_is_ours = current_box.is_some_and(|at| standings[at] == Standing::Current);
    let needs_seed =
        current_box.is_none_or(|at| current_is_ours && follows_predecessor(&boxes[at]));
    if let Some(at) = seed.filter(|&at| needs_seed && standings[at].is_retiring()) {
        standings[at] = Standing::StillTheSource;
    }
    let clock_is_behind = is_behind(policy, boxes, circumstances.now);
    let owner = policy.owner.clone();
    if policy.suspend || clock_is_behind {
        return Plan {
            current,
            standings,
            actions: Vec::new(),
            clock_is_behind,
            owner,
        };
    }

    let name_of = |at: Option<usize>| at.map(|at| boxes[at].name.clone());
    let mut actions = Vec::new();
    for slot in (0..=i64::from(policy.create_ahead)).map(|ahead| current + ahead) {
        if boxes
            .binary_search_by_key(&slot, |state| state.slot)
            .is_err()
        {
            let step = Step::Create {
                like: name_of(source),
            };
            actions.push(Action {
                name: policy.calendar.name(slot),
                slot,
                step,
            });
        }
    }
    let mut act = |state: &BoxState, step| {
        actions.push(Action {
            name: state.name.clone(),
            slot: state.slot,
            step,
        });
    };
    // Newest first: after a crash, an older box must not outrank the one that is in use.
    for (at, state) in boxes.iter().enumerate().rev() {
        if standings[at] == Standing::Adoptable {
            let in_use = state.slot < current || source == Some(at);
            act(
                state,
                Step::Adopt {
                    established: in_use && state.documents > 0,
                },
            );
        }
    }
    // The current box first, since the upcoming ones copy from it.
    let (past, present): (Vec<_>, Vec<_>) = boxes
        .iter()
        .zip(&standings)
        .partition(|(state, _)| state.slot < current);
    for (state, standing) in present.into_iter().chain(past) {
        let Some(marker) = state.marker.as_ref().filter(|_| standing.is_owned()) else {
            continue;
        };
        if matches!(marker.pin, Some(Pin::Resource { .. }))
            && !circumstances.restores.contains(&state.name)
        {
            act(state, Step::Release);
        }
        let step = retirement_step(state, marker, standing);
        // Until the budget's choice is known, a marker's word keeps a box waiting but does not retire it.
        let is_choice_known = circumstances.early.is_some() || state.is_sealed_early();
        if let Some(step) =
            step.filter(|step| is_choice_known || *step != Step::Retire { early: true })
        {
            act(state, step);
        }
        let source = match standing {
            Standing::Upcoming if current_is_ours => current_box,
            Standing::Upcoming => source,
            Standing::Current if follows_predecessor(state) => seed,
            _ => None,
        };
        if let Some(provision) = provision(policy, marker, standing, name_of(source)) {
            act(state, Step::Provision(provision));
        }
    }
    Plan {
        current,
        standings,
        actions,
        clock_is_behind,
        owner,
    }
}

impl Plan {
    /// The boxes that applications may use, oldest first.
    pub fn ready<'a>(&'a self, boxes: &'a [BoxState]) -> impl Iterator<Item = &'a BoxState> {
        // By the marker and not the standing, so that one failed read does not withdraw a box.
        boxes.iter().filter(|state| match &state.marker {
            Some(marker)
                if marker.owner.as_ref() == Some(&self.owner) && !marker.is_restoring() =>
            {
                marker.provisioning.complete || state.slot < self.current
            }
            _ => false,
        })
    }

    /// What this collection can do about a full budget.
    pub fn offer(
        &self,
        policy: &Policy,
        boxes: &[BoxState],
        circumstances: &Circumstances,
    ) -> Offer {
        let mut offer = Offer::default();
        let retention = policy.retention.as_ref();
        let Some(retention) =
            retention.filter(|r| r.action.deletes() && !r.paused && !policy.suspend)
        else {
            return offer;
        };
        let now = circumstances.now.earliest();
        for (state, standing) in boxes.iter().zip(&self.standings) {
            let is_settled =
                state.is_sealed_early() || now >= expiry(policy, state.slot, retention.keep);
            let may_go = standing.is_retiring() || matches!(standing, Standing::Retained { .. });
            if standing.is_retiring() && is_settled {
                offer.retiring.push(state.name.clone());
            } else if may_go && now >= expiry(policy, state.slot, retention.min_keep) {
                offer
                    .spare
                    .push((policy.calendar.end(state.slot), state.name.clone()));
            }
        }
        offer
    }
}

/// The newest fully provisioned box before `limit`. At first there is none, and the newest box
/// that somebody else made stands in, one with documents before an empty one.
fn source_before(limit: Slot, boxes: &[BoxState], standings: &[Standing]) -> Option<usize> {
    let rank = |at: usize| {
        let state = &boxes[at];
        let marker = state.marker.as_ref();
        match marker.filter(|_| standings[at].is_owned()) {
            _ if marker.is_some_and(Marker::is_restoring) => None,
            // An error is not an absence: copying fails until the box can be read.
            _ if state.unreadable.is_some() => Some(2),
            Some(marker) => marker.provisioning.complete.then_some(2),
            None => Some(u8::from(state.documents > 0)),
        }
    };
    let earlier = (0..boxes.len()).take_while(|&at| boxes[at].slot < limit);
    earlier
        .filter_map(|at| Some((rank(at)?, at)))
        .max()
        .map(|(_, at)| at)
}

/// A box that became current gets one last copy, in case the operator was down before rotation.
fn follows_predecessor(state: &BoxState) -> bool {
    let provisioning = state.marker.as_ref().map(|marker| &marker.provisioning);
    provisioning.is_none_or(|provisioning| !provisioning.complete || provisioning.upcoming)
}

/// Whether the operator's clock has gone back past a rotation, by two witnesses: a later box has
/// been current, and the server's clock has reached it. Rotating by that clock would copy an old
/// box's `_security` over the live one's, and recreate boxes that were deleted.
fn is_behind(policy: &Policy, boxes: &[BoxState], now: Now) -> bool {
    let [ours, theirs] = [now.operator, now.server].map(|time| policy.calendar.slot_at(time));
    let mut later = boxes
        .iter()
        .filter(|state| ours < state.slot && state.slot <= theirs);
    later.any(|state| !follows_predecessor(state))
}

fn retirement_step(state: &BoxState, marker: &Marker, standing: &Standing) -> Option<Step> {
    let progress = &marker.retirement;
    let seen = HighestCount {
        documents: state.documents,
        purges: state.purges,
    };
    match standing {
        Standing::Expired { early } => Some(Step::StartGrace { early: *early }),
        Standing::InGrace { .. } => {
            (Some(seen.highest(progress.highest)) != progress.highest).then_some(Step::NoteCount)
        }
        Standing::Due { early, .. } => Some(Step::Retire { early: *early }),
        Standing::Archived | Standing::Restoring => None,
        _ => (state.has_seal_key || progress.has_begun()).then_some(Step::Reprieve),
    }
}

fn provision(
    policy: &Policy,
    marker: &Marker,
    standing: &Standing,
    source: Option<String>,
) -> Option<Provision> {
    let (timing, applies) = match standing {
        Standing::Upcoming => (Timing::Upcoming, true),
        Standing::Current => (
            Timing::Current,
            policy.apply_to != ApplyTo::Upcoming || !marker.provisioning.complete,
        ),
        Standing::Due { .. } | Standing::Restoring => return None,
        _ => (
            Timing::Past,
            policy.apply_to == ApplyTo::All && !marker.is_restoring(),
        ),
    };
    let declared = applies && policy.design_source != DesignSource::CopyForward;
    (declared || timing != Timing::Past).then_some(Provision {
        source,
        declared,
        timing,
    })
}
