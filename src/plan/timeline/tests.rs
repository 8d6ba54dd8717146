use chrono::TimeDelta;
use chrono_tz::Tz;
use rand::prelude::*;
use rand::rngs::StdRng;

use super::*;
use crate::calendar::{Calendar, Period};
use crate::marker::Owner;
use crate::plan::{ApplyTo, DesignSource, Now, Retention, RetireAction, Verification, expiry};

fn time(text: &str) -> DateTime<Utc> {
    text.parse().unwrap()
}

fn start() -> DateTime<Utc> {
    time("2027-01-15T12:00:00Z")
}

fn policy(prefix: &str, period: Period, keep: u32) -> Policy {
    let calendar = Calendar::new(prefix, period, Tz::UTC, None).unwrap();
    Policy {
        owner: Owner {
            instance: "timebox".into(),
            namespace: "shop".into(),
            name: prefix.into(),
        },
        created: start(),
        create_ahead: calendar.default_create_ahead(),
        calendar,
        adopt_existing: true,
        adopt_from: Vec::new(),
        partitioned: None,
        shards: None,
        security: None,
        design_source: DesignSource::CopyForward,
        apply_to: ApplyTo::Current,
        retention: Some(Retention {
            keep,
            min_keep: keep,
            action: RetireAction::ArchiveAndDelete,
            verify: Verification::Compare,
            grace_period: TimeDelta::hours(24),
            holds: BTreeSet::new(),
            paused: false,
        }),
        suspend: false,
    }
}

struct World {
    policies: Vec<Policy>,
    names: BTreeSet<String>,
    budget: u32,
}

impl World {
    /// The timeline, and the forecast.
    fn run(&self, until: DateTime<Utc>) -> (Vec<Entry>, Option<DateTime<Utc>>) {
        let circumstances = Circumstances::at(Now::agreed(start()));
        let boxes_of = |policy: &Policy| -> Vec<_> {
            let state = |name: &String| {
                let state = BoxState::new(name.clone(), policy.calendar.parse(name)?);
                Some(BoxState {
                    documents: 1,
                    ..state
                })
            };
            self.names.iter().filter_map(state).collect()
        };
        let boxes: Vec<_> = self.policies.iter().map(boxes_of).collect();
        let members = self.policies.iter().zip(&boxes);
        let members = Vec::from_iter(members.map(|(policy, boxes)| Member {
            policy,
            boxes,
            circumstances: &circumstances,
        }));
        let timeline = Timeline::new(&members, self.names.clone(), self.budget, start(), until);
        let forecast = full_at(&members, self.names.len(), self.budget, start());
        (timeline.collect(), forecast)
    }

    fn story(&self, until: &str) -> Vec<String> {
        let tell = |it: &Entry| {
            let day = it.at.format("%m-%d");
            format!("{day} {:?} {} {}", it.change, it.database, it.databases)
        };
        self.run(time(until)).0.iter().map(tell).collect()
    }
}

#[test]
fn a_box_is_made_ahead_and_deleted_a_grace_period_after_it_expires() {
    let world = World {
        policies: vec![policy("a", Period::Month, 1)],
        names: ["_users".into(), "a_2026_12".into()].into(),
        budget: 5,
    };
    let expected = [
        "01-15 Adopt a_2026_12 2",
        "01-15 Create a_2027_01 3",
        "01-15 Create a_2027_02 4",
        "02-01 Create a_2027_03 5",
        "02-01 Expire a_2026_12 5",
        "02-02 Archive a_2026_12 5",
        "02-02 Delete a_2026_12 4",
    ];
    assert_eq!(world.story("2027-02-28T00:00:00Z"), expected);
    assert_eq!(world.run(start()).1, None);
    let tight = World { budget: 4, ..world };
    assert_eq!(tight.run(start()).1, Some(time("2027-02-01T00:00:00Z")));
}

#[test]
fn a_full_budget_retires_the_oldest_spare_box_and_no_other() {
    let mut policies = vec![policy("a", Period::Month, 12), policy("b", Period::Year, 1)];
    policies[0].retention.as_mut().unwrap().min_keep = 1;
    let names = ["2026_09", "2026_10", "2026_11", "2027_01", "2027_02"];
    let world = World {
        policies,
        names: names.map(|name| format!("a_{name}")).into(),
        budget: 6,
    };
    let expected = [
        "01-15 Create b_2027 6",
        "01-15 Wait b_2028 6",
        "01-15 ExpireEarly a_2026_09 6",
        "01-16 Archive a_2026_09 6",
        "01-16 Delete a_2026_09 5",
        "01-16 Create b_2028 6",
    ];
    assert_eq!(world.story("2027-01-31T00:00:00Z")[names.len()..], expected);
}

fn random_policy(index: usize, periods: &[Period], rng: &mut StdRng) -> Policy {
    let (prefix, period) = (format!("c{index}"), *periods.choose(rng).unwrap());
    let mut policy = policy(&prefix, period, rng.random_range(0..14));
    if period != Period::Hour {
        let zones = [Tz::UTC, Tz::America__Santiago, Tz::Asia__Kathmandu];
        let zone = *zones.choose(rng).unwrap();
        policy.calendar = Calendar::new(&prefix, period, zone, None).unwrap();
    }
    policy.create_ahead = rng.random_range(0..5);
    policy.adopt_existing = rng.random_bool(0.8);
    policy.suspend = rng.random_bool(0.05);
    let retention = policy.retention.as_mut().unwrap();
    retention.min_keep = rng.random_range(0..=retention.keep * 2).min(retention.keep);
    retention.grace_period = TimeDelta::hours(*[0, 1, 24, 24, 170].choose(rng).unwrap());
    retention.paused = rng.random_bool(0.03);
    retention.action = match rng.random_range(0..30) {
        0 => RetireAction::ArchiveOnly,
        1..6 => RetireAction::DeleteWithoutArchive,
        _ => RetireAction::ArchiveAndDelete,
    };
    let current = policy.calendar.slot_at(start());
    let held = (0..rng.random_range(0..3)).map(|_| current + rng.random_range(-9..9));
    retention.holds = held.map(|slot| policy.calendar.name(slot)).collect();
    policy
}

fn random_world(seed: u64, periods: &[Period]) -> World {
    let rng = &mut StdRng::seed_from_u64(seed);
    let policies = (0..rng.random_range(1..6)).map(|index| random_policy(index, periods, rng));
    let policies: Vec<_> = policies.collect();
    let mut names = BTreeSet::from(["_users".to_owned()]);
    for calendar in policies.iter().map(|policy| &policy.calendar) {
        let past = (1..rng.random_range(1..9)).map(|back| calendar.slot_at(start()) - back);
        names.extend(past.map(|slot| calendar.name(slot)));
    }
    World {
        budget: policies.len() as u32 * rng.random_range(6..18),
        policies,
        names,
    }
}

/// Replays a timeline, and holds each step to the rules by arithmetic of its own.
fn audit(world: &World, entries: &[Entry]) {
    let mut names = world.names.clone();
    let mut expired = std::collections::BTreeMap::new();
    for entry in entries {
        let (policy, name) = (&world.policies[entry.member], &entry.database);
        let retention = policy.retention.as_ref().unwrap();
        let slot = policy.calendar.parse(name).unwrap();
        let ahead = slot.0 - policy.calendar.slot_at(entry.at).0;
        let lacks = |ahead: i64| {
            let mut working = world.policies.iter().filter(|it| !it.suspend);
            working.any(|it| {
                let name = it.calendar.name(it.calendar.slot_at(entry.at) + ahead);
                ahead <= it.create_ahead.into() && !names.contains(&name)
            })
        };
        assert!(
            !policy.suspend || entry.change == Change::Paused,
            "{entry:?}"
        );
        match entry.change {
            Change::Create => {
                assert!(names.len() < world.budget as usize, "{entry:?}");
                assert!(
                    (0..=policy.create_ahead.into()).contains(&ahead),
                    "{entry:?}"
                );
                assert!(!(0..ahead.min(2)).any(lacks), "{entry:?} starves another");
                assert!(names.insert(name.clone()), "{entry:?}");
            }
            Change::Wait | Change::Missing => assert!(names.len() >= world.budget as usize),
            Change::Expire | Change::ExpireEarly => drop(expired.insert(name, entry.at)),
            Change::Reprieve => drop(expired.remove(name)),
            Change::Delete => {
                assert!(
                    -ahead > retention.min_keep.into(),
                    "{entry:?} is in minKeep"
                );
                let is_early = -ahead <= retention.keep.into();
                assert!(!is_early || lacks(0) || lacks(1), "{entry:?} is not needed");
                assert!(
                    entry.at - expired[name] >= retention.grace_period,
                    "{entry:?}"
                );
                assert!(!retention.holds.contains(name) && !retention.paused);
                assert!(policy.adopt_existing || !world.names.contains(name));
                assert!(names.remove(name), "{entry:?}");
            }
            Change::Adopt | Change::Paused | Change::Archive => {}
        }
        assert_eq!(entry.databases, names.len());
    }
}

/// Returns every kind of change that happened.
fn simulate(seeds: std::ops::Range<u64>, periods: &[Period], span: TimeDelta) -> Vec<Change> {
    let mut seen = Vec::new();
    for seed in seeds {
        println!("seed {seed}");
        let (world, until) = (random_world(seed, periods), start() + span);
        let (entries, forecast) = world.run(until);
        audit(&world, &entries);
        let waits = |it: &&Entry| matches!(it.change, Change::Wait | Change::Missing);
        let first_wait = entries.iter().find(waits).map(|entry| entry.at);
        let forecast = forecast.filter(|at| *at <= until).map(|at| at.max(start()));
        assert_eq!(forecast, first_wait);
        for entry in entries {
            if !seen.contains(&entry.change) {
                seen.push(entry.change);
            }
        }
    }
    seen
}

#[test]
fn ten_years_of_random_collections_keep_to_the_budget_its_order_and_min_keep() {
    let seen = simulate(0..12, &Period::ALL[2..], FORECAST_HORIZON);
    for change in [Change::Delete, Change::ExpireEarly, Change::Missing] {
        assert!(seen.contains(&change), "{change:?} never came up");
    }
    simulate(24..25, &Period::ALL[1..], FORECAST_HORIZON);
}

#[test]
fn random_hourly_and_daily_collections_keep_to_the_same_rules() {
    let seen = simulate(0..12, &Period::ALL[..3], TimeDelta::days(20));
    assert!(seen.contains(&Change::ExpireEarly));
}

#[test]
fn with_room_to_spare_every_box_is_deleted_on_time() {
    let world = World {
        policies: vec![policy("a", Period::Hour, 72)],
        names: BTreeSet::new(),
        budget: 500,
    };
    let (entries, forecast) = world.run(start() + TimeDelta::days(10));
    let policy = &world.policies[0];
    let deletions = entries.iter().filter(|it| it.change == Change::Delete);
    let on_time = deletions.inspect(|it| {
        let slot = policy.calendar.parse(&it.database).unwrap();
        assert_eq!(it.at, expiry(policy, slot, 72) + TimeDelta::hours(24));
    });
    assert_eq!((on_time.count(), forecast), (240 - 72 - 24, None));
}
