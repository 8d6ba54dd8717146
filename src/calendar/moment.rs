//! Reading the times that documents and people write.

use std::sync::LazyLock;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Utc};
use jiff::fmt::temporal::Pieces;
use regex::Regex;

use super::Calendar;

/// From 1973 to 2286. A smaller number is more likely a placeholder or a date such as 20260131,
/// and a thousand times the range does not overlap it, which tells milliseconds from seconds.
const EPOCH_SECONDS: std::ops::Range<f64> = 1e8..1e10;

/// The ISO 8601 dates that name no month: `2026-W05-3` and `2026-028`, with or without hyphens.
static UNUSUAL_DATE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([0-9]{4})-?(?:W([0-9]{2})-?([1-7])|([0-9]{3}))([Tt ].*)?$").expect("valid")
});
static END_OF_DAY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([0-9-]+[Tt ])24((?::?00){0,2}(?:[.,]0+)?(?:[Zz+-].*)?)$").expect("valid")
});

impl Calendar {
    /// Reads an RFC 3339 or ISO 8601 date or time, or seconds or milliseconds since 1970.
    /// A time without an offset is in the calendar's zone.
    pub fn read_time(&self, text: &str) -> Option<DateTime<Utc>> {
        let text = text.trim();
        self.read_iso(text)
            .or_else(|| read_epoch(text))
            .or_else(|| self.read_iso(&with_month_and_day(text)?))
            .or_else(|| {
                let morning = END_OF_DAY.replace(text, "${1}00${2}");
                self.read_shifted(&morning, TimeDelta::days(1))
            })
    }

    fn read_iso(&self, text: &str) -> Option<DateTime<Utc>> {
        self.read_shifted(text, TimeDelta::zero())
    }

    fn read_shifted(&self, text: &str, shift: TimeDelta) -> Option<DateTime<Utc>> {
        let pieces = Pieces::parse(text).ok()?;
        let (date, time) = (pieces.date(), pieces.time().unwrap_or_default());
        let date = NaiveDate::from_ymd_opt(date.year().into(), date.month() as _, date.day() as _)?;
        let time =
            NaiveTime::from_hms_opt(time.hour() as _, time.minute() as _, time.second() as _)?;
        let local = NaiveDateTime::new(date, time) + shift;
        match (pieces.to_numeric_offset(), pieces.time_zone_annotation()) {
            (Some(offset), _) => {
                Some(local.and_utc() - TimeDelta::seconds(offset.seconds().into()))
            }
            (None, None) => Some(self.instant(local)),
            (None, Some(_)) => None,
        }
    }
}

/// Reads a number as seconds or milliseconds since 1970.
pub fn read_epoch(number: &str) -> Option<DateTime<Utc>> {
    let number: f64 = number.parse().ok()?;
    let seconds = [number, number / 1000.0]
        .into_iter()
        .find(|seconds| EPOCH_SECONDS.contains(seconds))?;
    DateTime::from_timestamp(seconds as i64, 0)
}

fn with_month_and_day(text: &str) -> Option<String> {
    let parts = UNUSUAL_DATE.captures(text)?;
    let part = |index| parts.get(index).map_or("", |part| part.as_str());
    let date = match part(4) {
        "" => NaiveDate::parse_from_str(&[part(1), part(2), part(3)].join(" "), "%G %V %u"),
        day => NaiveDate::parse_from_str(&[part(1), day].join(" "), "%Y %j"),
    };
    Some(format!("{}{}", date.ok()?, part(5)))
}

#[cfg(test)]
mod tests {
    use super::super::Period;
    use super::*;

    fn chicago() -> Calendar {
        Calendar::new("a", Period::Day, chrono_tz::America::Chicago, None).unwrap()
    }

    #[test]
    fn every_usual_way_to_write_a_time_is_read() {
        for (utc, texts) in [
            (
                "2026-01-28T06:00:00Z",
                &[
                    "2026-01-28T06:00:00Z",
                    "2026-01-28t06:00:00.123456789z",
                    "2026-01-28T11:30:00+05:30",
                    "2026-01-28T07:00:00,5+0100",
                    "2026-01-28 07:00+01",
                    "2026-01-28T07:00:00+01:00[Europe/Paris]",
                    "20260128T060000Z",
                    "2026-01-28T00:00",
                    "2026-01-27T24:00:00",
                    " 2026-01-28\n",
                    "20260128",
                    "2026-W05-3",
                    "2026W053T06:00Z",
                    "2026-028",
                    "1769580000",
                    "1769580000.25",
                    "1769580000999",
                    "1.76958e12",
                ][..],
            ),
            ("2016-12-31T23:59:59Z", &["2016-12-31T23:59:60Z"]),
            // The clocks skip this hour, and repeat the next one.
            ("2026-03-08T08:00:00Z", &["2026-03-08T02:30:00"]),
            ("2026-11-01T06:30:00Z", &["2026-11-01T01:30:00"]),
        ] {
            for text in texts {
                assert_eq!(chicago().read_time(text), utc.parse().ok(), "{text}");
            }
        }
    }

    #[test]
    fn what_is_not_surely_a_time_is_not_guessed_at() {
        for text in [
            "",
            "0",
            "-1",
            "2026",
            "NaN",
            "inf",
            "01/02/2026",
            "2026-02-30",
            "2026-01-28T24:30",
            "2026-01-28T06:00:00 CST",
            "2026-01-28T06:00[Asia/Tokyo]",
            "20260128060000",
            "1769580000000000",
        ] {
            assert_eq!(chicago().read_time(text), None, "{text}");
        }
    }
}
