use chrono::TimeDelta;
use chrono_tz::TZ_VARIANTS;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn time(text: &str) -> DateTime<Utc> {
    text.parse().unwrap()
}

fn calendar(period: Period, zone: Tz) -> Calendar {
    Calendar::new("orders", period, zone, None).unwrap()
}

fn named(prefix: &str, period: Period, format: &str) -> Calendar {
    Calendar::new(prefix, period, Tz::UTC, Some(format)).unwrap()
}

fn name_at(period: Period, zone: Tz, text: &str) -> String {
    let calendar = calendar(period, zone);
    calendar.name(calendar.slot_at(time(text)))
}

/// Any period and zone, with its fields in any order and any text between them.
fn calendars() -> impl Strategy<Value = Calendar> {
    let parts = select(&Period::ALL[..]).prop_flat_map(|period| {
        let fields = Just(Vec::from_iter(period.format_fields())).prop_shuffle();
        let texts = prop::collection::vec("[_1w]?", 4);
        (Just(period), select(&TZ_VARIANTS[..]), fields, texts)
    });
    parts.prop_map(|(period, zone, fields, texts)| {
        let zone = if period == Period::Hour {
            Tz::UTC
        } else {
            zone
        };
        let rest = fields.iter().zip(texts).map(|(field, text)| text + field);
        let format = format!("{{prefix}}_{}", String::from_iter(rest));
        Calendar::new("a", period, zone, Some(&format)).unwrap()
    })
}

fn instants() -> impl Strategy<Value = DateTime<Utc>> {
    (0..4_200_000_000_i64).prop_map(|seconds| DateTime::from_timestamp(seconds, 0).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn periods_tile_time(calendar in calendars(), now in instants()) {
        let slot = calendar.slot_at(now);
        let (start, end) = (calendar.start(slot), calendar.end(slot));
        prop_assert!(start <= now && now < end);
        prop_assert_eq!(calendar.slot_at(start), slot);
        prop_assert_eq!(calendar.slot_at(end - TimeDelta::nanoseconds(1)), slot);
        prop_assert!(calendar.slot_at(end) > slot);
    }

    #[test]
    fn names_round_trip(calendar in calendars(), now in instants()) {
        let slot = calendar.slot_at(now);
        let name = calendar.name(slot);
        prop_assert!(is_database_name(&name));
        prop_assert_eq!(calendar.parse(&name), Some(slot));
    }

    #[test]
    fn a_period_has_only_one_name(
        calendar in calendars(), now in instants(), at: prop::sample::Index, with in "[0-9#_é]?",
    ) {
        let mut name = calendar.name(calendar.slot_at(now));
        let at = at.index(name.len());
        name.replace_range(at..=at, &with);
        prop_assert!(calendar.parse(&name).is_none_or(|slot| calendar.name(slot) == name));
    }

    #[test]
    fn calendars_that_share_a_name_overlap(a in calendars(), b in calendars(), now in instants()) {
        let is_shared = b.parse(&a.name(a.slot_at(now))).is_some();
        prop_assert!(a.overlaps(&a) && a.overlaps(&b) == b.overlaps(&a));
        prop_assert!(!is_shared || a.overlaps(&b));
    }
}

#[test]
fn days_tile_time_in_zones_that_skip_or_repeat_midnight() {
    let years = [
        (Tz::America__Santiago, 2027),
        (Tz::America__Havana, 2027),
        (Tz::America__St_Johns, 2010),
        (Tz::Pacific__Apia, 2011),
    ];
    for (zone, year) in years {
        let calendar = calendar(Period::Day, zone);
        let first = time(&format!("{year}-01-01T00:00:00Z"));
        for now in (0..366 * 48).map(|step| first + TimeDelta::minutes(30 * step)) {
            let slot = calendar.slot_at(now);
            let period = calendar.start(slot)..calendar.end(slot);
            assert!(period.contains(&now), "{zone} at {now}");
        }
    }
    let santiago = calendar(Period::Day, Tz::America__Santiago);
    let short_day = santiago.parse("orders_2027_09_05").unwrap();
    assert_eq!(santiago.start(short_day), time("2027-09-05T04:00:00Z"));
    assert_eq!(santiago.end(short_day), time("2027-09-06T03:00:00Z"));
}

#[test]
fn the_calendars_own_zone_decides_which_month_it_is() {
    let name = name_at(Period::Month, Tz::America__Chicago, "2026-06-01T02:00:00Z");
    assert_eq!(name, "orders_2026_05");
}

#[test]
fn a_weekly_name_holds_the_iso_weeks_year() {
    let names = ["2025-12-29T00:00:00Z", "2027-01-01T00:00:00Z"];
    let names = names.map(|text| name_at(Period::Week, Tz::UTC, text));
    assert_eq!(names, ["orders_2026_w01", "orders_2026_w53"]);
    assert_eq!(
        calendar(Period::Week, Tz::UTC).parse("orders_2027_w53"),
        None
    );
}

#[test]
fn each_period_has_a_default_name() {
    let names = Period::ALL.map(|period| name_at(period, Tz::UTC, "2028-02-29T07:59:59Z"));
    let endings = ["_02_29_07", "_02_29", "_w09", "_02", "_q1", ""];
    assert_eq!(names, endings.map(|end| format!("orders_2028{end}")));
}

#[test]
fn only_whole_names_of_real_periods_belong_to_a_calendar() {
    let months = calendar(Period::Month, Tz::UTC);
    for name in [
        "orders_2025_13",
        "orders_2025_00",
        "orders_2025_1",
        "orders_0001_01",
        "orders_2020_01_bak",
        "orders_eu_2020_01",
    ] {
        assert_eq!(months.parse(name), None, "{name}");
    }
    assert_eq!(
        calendar(Period::Day, Tz::UTC).parse("orders_2027_02_29"),
        None
    );
}

#[test]
fn calendars_overlap_only_if_a_real_name_fits_both() {
    let months = calendar(Period::Month, Tz::UTC);
    let cases = [
        (named("orders", Period::Week, "{prefix}_{YYYY}_{WW}"), true),
        (named("orders", Period::Year, "{prefix}_{YYYY}_12"), true),
        (named("orders", Period::Year, "{prefix}_{YYYY}_13"), false),
        (
            named("orders", Period::Quarter, "{prefix}_{YYYY}_2{Q}"),
            false,
        ),
        (calendar(Period::Day, Tz::UTC), false),
        (
            named("ordery", Period::Month, "{prefix}_{YYYY}_{MM}"),
            false,
        ),
    ];
    for (other, expected) in cases {
        assert_eq!(months.overlaps(&other), expected, "{other:?}");
    }
    let longer_prefix = named("orders_eu", Period::Year, "{prefix}_{YYYY}");
    assert!(named("orders", Period::Year, "{prefix}_eu_{YYYY}").overlaps(&longer_prefix));
}

#[test]
fn far_off_periods_and_instants_do_not_panic() {
    for period in Period::ALL {
        let calendar = calendar(period, Tz::UTC);
        for slot in [Slot(i64::MIN) - 1, Slot(i64::MAX) + 1] {
            assert!(calendar.start(slot) <= calendar.end(slot));
            assert_eq!(calendar.parse(&calendar.name(slot)), None);
        }
        let [first, last] = [DateTime::<Utc>::MIN_UTC, DateTime::<Utc>::MAX_UTC];
        assert!(calendar.slot_at(first) < calendar.slot_at(last));
    }
}
