use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::calendar::{Calendar, Period};
use crate::marker::{Marker, Owner, Pin, Quiet};

fn time(day: &str) -> DateTime<Utc> {
    format!("{day}T00:00:00Z").parse().unwrap()
}

fn owner(name: &str) -> Owner {
    Owner {
        instance: "timebox".into(),
        namespace: "shop".into(),
        name: name.into(),
    }
}

fn policy(keep: u32, min_keep: u32) -> Policy {
    Policy {
        owner: owner("orders"),
        created: time("2020-01-01"),
        calendar: Calendar::new("orders", Period::Month, chrono_tz::UTC, None).unwrap(),
        create_ahead: 1,
        adopt_existing: false,
        adopt_from: Vec::new(),
        partitioned: None,
        shards: None,
        security: None,
        design_source: DesignSource::CopyForward,
        apply_to: ApplyTo::Current,
        retention: Some(Retention {
            keep,
            min_keep,
            action: RetireAction::ArchiveAndDelete,
            verify: Verification::Compare,
            grace_period: TimeDelta::days(1),
            holds: BTreeSet::new(),
            paused: false,
        }),
        suspend: false,
    }
}

fn owned(policy: &Policy, name: &str, edit: impl FnOnce(&mut Marker)) -> BoxState {
    let mut marker = Marker::fresh(Some(policy.owner.clone()));
    marker.provisioning.complete = true;
    edit(&mut marker);
    let slot = policy.calendar.parse(name).unwrap();
    BoxState {
        marker: Some(marker),
        documents: 1,
        ..BoxState::new(name.into(), slot)
    }
}

fn quiet(since: DateTime<Utc>) -> Option<Quiet> {
    Some(Quiet {
        since,
        since_by_server: since,
        seq: "1-a".into(),
    })
}

#[test]
fn a_box_expires_when_keep_finished_periods_have_followed_it() {
    let policy = policy(2, 2);
    let january = owned(&policy, "orders_2025_01", |_| ());
    let at = |time| standing(&policy, &january, &Circumstances::at(Now::agreed(time)));
    let expires = time("2025-04-01");
    assert_eq!(
        at(expires - TimeDelta::seconds(1)),
        Standing::Retained {
            until: Some(expires)
        }
    );
    assert_eq!(at(expires), Standing::Expired { early: false });
}

#[test]
fn a_jump_of_one_clock_does_not_end_a_grace_period() {
    let (policy, since) = (policy(1, 1), time("2025-06-01"));
    let waiting = owned(&policy, "orders_2025_01", |marker| {
        marker.retirement.quiet = quiet(since)
    });
    let at = |operator, server| {
        standing(
            &policy,
            &waiting,
            &Circumstances::at(Now { operator, server }),
        )
    };
    let (until, later) = (time("2025-06-02"), time("2026-01-01"));
    assert_eq!(at(later, since), Standing::InGrace { until });
    assert_eq!(at(since, later), Standing::InGrace { until });
    assert_eq!(
        at(until, until),
        Standing::Due {
            sealed: false,
            early: false
        }
    );
}

#[test]
fn a_grace_period_from_before_the_expiry_or_from_the_future_starts_again() {
    let policy = policy(1, 1);
    for since in ["2025-02-15", "2030-01-01"] {
        let state = owned(&policy, "orders_2025_01", |marker| {
            marker.retirement.quiet = quiet(time(since))
        });
        let circumstances = Circumstances::at(Now::agreed(time("2025-06-01")));
        assert_eq!(
            standing(&policy, &state, &circumstances),
            Standing::Expired { early: false }
        );
    }
}

#[test]
fn a_box_retired_early_stays_retired_once_it_is_sealed() {
    let policy = policy(12, 1);
    let circumstances = Circumstances {
        early: Some(BTreeSet::new()),
        ..Circumstances::at(Now::agreed(time("2025-06-15")))
    };
    let phase = |sealed, has_seal_key| {
        let mut state = owned(&policy, "orders_2025_01", |marker| {
            (marker.retirement.early, marker.retirement.sealed) = (true, sealed);
            marker.retirement.sealed_early = sealed;
            marker.retirement.quiet = quiet(time("2025-06-01"));
        });
        state.has_seal_key = has_seal_key;
        standing(&policy, &state, &circumstances).phase()
    };
    assert_eq!(phase(false, false), Phase::Retained);
    assert_eq!(
        phase(true, false),
        Phase::Retained,
        "a marker can be forged"
    );
    assert_eq!(phase(true, true), Phase::Archiving);
}

#[test]
fn the_only_source_of_design_docs_is_kept_until_the_current_box_has_them() {
    let policy = policy(1, 1);
    let circumstances = Circumstances::at(Now::agreed(time("2025-06-15")));
    let mut boxes = vec![
        owned(&policy, "orders_2024_12", |_| ()),
        owned(&policy, "orders_2025_01", |_| ()),
    ];
    let expired = Standing::Expired { early: false };
    assert_eq!(
        plan(&policy, &boxes, &circumstances).standings,
        [expired.clone(), Standing::StillTheSource]
    );
    boxes.push(owned(&policy, "orders_2025_06", |_| ()));
    assert_eq!(plan(&policy, &boxes, &circumstances).standings[1], expired);
}

#[test]
fn a_half_made_box_is_seeded_and_is_never_a_source() {
    let policy = policy(12, 12);
    let theirs = BoxState {
        marker: None,
        ..owned(&policy, "orders_2025_05", |_| ())
    };
    let half_made = owned(&policy, "orders_2025_06", |marker| {
        marker.provisioning.complete = false
    });
    let plan = plan(
        &policy,
        &[theirs, half_made],
        &Circumstances::at(Now::agreed(time("2025-06-15"))),
    );
    let source = Some("orders_2025_05".to_owned());
    let seeding = Provision {
        source: source.clone(),
        declared: false,
        timing: Timing::Current,
    };
    let steps: Vec<_> = plan.actions.into_iter().map(|action| action.step).collect();
    assert_eq!(
        steps,
        [Step::Create { like: source }, Step::Provision(seeding)]
    );
}

#[test]
fn no_box_retires_early_unless_that_frees_a_slot() {
    let due = time("2025-01-01");
    let existing = ["a", "b", "c", "d"].map(String::from).into();
    let offer = Offer {
        retiring: Vec::new(),
        spare: vec![(due, "a".into()), (due, "b".into())],
    };
    let chosen = |budget| {
        let next = Want {
            need: Need::Next,
            due,
            name: "next".into(),
            budget,
        };
        early_expiries(&[next], &existing, [&offer]).len()
    };
    assert_eq!([5, 4, 3, 2].map(chosen), [0, 1, 2, 0]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 4000, ..Config::default() })]

    /// Any member of a database can write its marker, so no marker may get round the rules.
    #[test]
    fn only_an_owned_expired_quiet_and_unprotected_box_is_ever_retired(
        (min_keep, spare, age, lag) in (0..4u32, 0..3u32, -2..10i64, 0..3i64),
        [foreign, held, paused, suspend, pinned, wanted, written] in prop::array::uniform7(prop::bool::weighted(0.15)),
        [early, sealed, has_seal_key, chosen, is_known] in any::<[bool; 5]>(),
        quiet_hours in prop::option::weighted(0.9, -48..96i64),
    ) {
        let mut policy = Policy { suspend, ..policy(min_keep + spare, min_keep) };
        let operator = time("2025-06-15");
        let now = Now { operator, server: operator - TimeDelta::days(31 * (lag / 2)) };
        let slot = policy.calendar.slot_at(operator) - age;
        let name = policy.calendar.name(slot);
        let only_if = |is_so: bool| is_so.then(|| name.clone()).into_iter().collect::<BTreeSet<_>>();
        let retention = policy.retention.as_mut().unwrap();
        (retention.holds, retention.paused) = (only_if(held), paused);
        let mut state = owned(&policy, &name, |marker| {
            marker.owner = Some(owner(if foreign { "other" } else { "orders" }));
            marker.pin = pinned.then_some(Pin::Cli);
            (marker.retirement.early, marker.retirement.sealed) = (early, sealed);
            marker.retirement.sealed_early = early && sealed;
            marker.retirement.quiet = quiet_hours.and_then(|hours| quiet(now.server - TimeDelta::hours(hours)));
        });
        (state.written, state.has_seal_key) = (written, has_seal_key);
        let mut boxes = vec![state];
        boxes.extend((age > 0).then(|| owned(&policy, "orders_2025_06", |_| ())));
        let circumstances = Circumstances { restores: only_if(wanted), early: is_known.then(|| only_if(chosen)), ..Circumstances::at(now) };

        let actions = plan(&policy, &boxes, &circumstances).actions;
        let steps: Vec<_> = actions.iter().filter(|action| action.slot == slot).map(|action| &action.step).collect();
        prop_assert!(steps.is_empty() || !(foreign || suspend));
        if steps.iter().any(|step| matches!(step, Step::Retire { .. })) {
            let age = policy.calendar.slot_at(now.server).0 - slot.0;
            prop_assert!(!(held || paused || pinned || wanted || written));
            prop_assert!(quiet_hours >= Some(24));
            prop_assert!(age > i64::from(min_keep));
            prop_assert!(age > i64::from(min_keep + spare) || (is_known && chosen) || (early && has_seal_key));
        }
    }

    #[test]
    fn grants_fill_the_budget_in_order_of_need_and_never_pass_it(
        needs in prop::collection::vec((0..5u32, any::<bool>()), 0..12),
        (strangers, budget) in (0..6usize, 0..14u32),
    ) {
        let need = |rank| [Need::Current, Need::Next, Need::Restore].get(rank as usize).copied().unwrap_or(Need::Ahead(rank));
        let wants: Vec<_> = needs.iter().enumerate().map(|(at, &(rank, _))| {
            Want { need: need(rank), due: time("2025-01-01"), name: format!("box{at}"), budget }
        }).collect();
        let mut existing: BTreeSet<_> = (0..strangers).map(|at| format!("stranger{at}")).collect();
        existing.extend(wants.iter().zip(&needs).filter(|(_, (_, exists))| *exists).map(|(want, _)| want.name.clone()));

        let granted = grant(&wants, &existing);
        let missing = wants.iter().filter(|want| !existing.contains(&want.name));
        let (given, refused): (Vec<_>, Vec<_>) = missing.partition(|want| granted.contains(want.name.as_str()));
        let room = (budget as usize).saturating_sub(existing.len());
        prop_assert_eq!(granted.len(), room.min(given.len() + refused.len()));
        prop_assert!(given.iter().all(|given| refused.iter().all(|refused| given.need <= refused.need)));
    }
}
