//! Numbering periods, on a wall clock that knows no time zone.

use std::fmt;
use std::ops::{Add, Sub};

use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Dates stop here in both directions, well inside what `chrono` can add an offset to.
const FARTHEST_YEAR: i64 = 100_000;

/// A week is an ISO week, from Monday.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Period {
    Hour,
    Day,
    Week,
    #[default]
    Month,
    Quarter,
    Year,
}

/// One period. Consecutive periods have consecutive numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot(pub i64);

impl Add<i64> for Slot {
    type Output = Self;

    fn add(self, periods: i64) -> Self {
        Self(self.0.saturating_add(periods))
    }
}

impl Sub<i64> for Slot {
    type Output = Self;

    fn sub(self, periods: i64) -> Self {
        Self(self.0.saturating_sub(periods))
    }
}

impl Period {
    pub const ALL: [Self; 6] = [
        Self::Hour,
        Self::Day,
        Self::Week,
        Self::Month,
        Self::Quarter,
        Self::Year,
    ];

    pub fn default_format(self) -> &'static str {
        match self {
            Self::Hour => "{prefix}_{YYYY}_{MM}_{DD}_{HH}",
            Self::Day => "{prefix}_{YYYY}_{MM}_{DD}",
            Self::Week => "{prefix}_{YYYY}_w{WW}",
            Self::Month => "{prefix}_{YYYY}_{MM}",
            Self::Quarter => "{prefix}_{YYYY}_q{Q}",
            Self::Year => "{prefix}_{YYYY}",
        }
    }

    pub(super) fn slot_of(self, time: NaiveDateTime) -> Slot {
        // Day 0 is 1 January of the year 1, a Monday.
        let day = i64::from(time.num_days_from_ce()) - 1;
        let month = i64::from(time.year()) * 12 + i64::from(time.month0());
        Slot(match self {
            Self::Hour => day * 24 + i64::from(time.hour()),
            Self::Day => day,
            Self::Week => day.div_euclid(7),
            Self::Month => month,
            Self::Quarter => month.div_euclid(3),
            Self::Year => month.div_euclid(12),
        })
    }

    pub(super) fn start_of(self, Slot(number): Slot) -> NaiveDateTime {
        let after_hours = |each: i64| {
            let farthest = FARTHEST_YEAR * 365 * 24;
            let hours = number.saturating_mul(each).clamp(-farthest, farthest);
            first_of(1, 1) + TimeDelta::hours(hours)
        };
        let after_months = |each: i64| {
            let farthest = FARTHEST_YEAR * 12;
            let months = number.saturating_mul(each).clamp(-farthest, farthest) as i32;
            first_of(months.div_euclid(12), months.rem_euclid(12) as u32 + 1)
        };
        match self {
            Self::Hour => after_hours(1),
            Self::Day => after_hours(24),
            Self::Week => after_hours(7 * 24),
            Self::Month => after_months(1),
            Self::Quarter => after_months(3),
            Self::Year => after_months(12),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

fn first_of(year: i32, month: u32) -> NaiveDateTime {
    NaiveDate::from_ymd_opt(year, month, 1)
        .expect("a month within the farthest years")
        .and_time(NaiveTime::MIN)
}
