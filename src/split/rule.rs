//! Where a document keeps its time. Pure.

use std::fmt;

use itertools::Itertools;
use regex::Regex;

use crate::calendar::{Calendar, Slot, Window, read_epoch};
use crate::query::FieldPath;

const LONGEST_VALUE_SHOWN: usize = 60;

#[derive(Clone, Debug)]
pub enum Rule {
    Field(FieldPath),
    /// The time is its groups joined by hyphens, or the whole match if it has none. A group
    /// named `hex` is a number in hexadecimal.
    Id(Regex),
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(path) => write!(f, "--time-field {path}"),
            Self::Id(pattern) => write!(f, "--id-pattern {pattern}"),
        }
    }
}

impl Rule {
    /// The period of a revision with this JSON, or why it has none.
    pub fn slot(&self, calendar: &Calendar, id: &str, json: &str) -> Result<Slot, String> {
        let (text, is_number) = match self {
            Self::Field(path) => {
                let raw = path.find(json).ok_or_else(|| format!("it has no {path}"))?;
                let text = serde_json::from_str(raw.get());
                text.map_or_else(|_| (raw.get().to_owned(), true), |text| (text, false))
            }
            Self::Id(pattern) => in_id(pattern, id).ok_or("its id does not match")?,
        };
        let slot = match is_number {
            true => read_epoch(&text).map(|time| calendar.slot_at(time)),
            false => slot_of_text(calendar, &text),
        };
        // A year past 9999, or before 0, has no name.
        slot.filter(|&slot| calendar.parse(&calendar.name(slot)) == Some(slot))
            .ok_or_else(|| {
                let shown: String = text.chars().take(LONGEST_VALUE_SHOWN).collect();
                format!("{shown:?} is not a usable time")
            })
    }
}

fn in_id(pattern: &Regex, id: &str) -> Option<(String, bool)> {
    let found = pattern.captures(id)?;
    if let Some(hex) = found.name("hex") {
        let number = u64::from_str_radix(hex.as_str(), 16).ok()?;
        return Some((number.to_string(), true));
    }
    let groups = found.iter().skip(usize::from(found.len() > 1)).flatten();
    Some((groups.map(|group| group.as_str()).join("-"), false))
}

fn slot_of_text(calendar: &Calendar, text: &str) -> Option<Slot> {
    let exact = calendar.read_time(text).map(|time| calendar.slot_at(time));
    // A date such as 2026-01 will do if all of it lies in one period.
    exact.or_else(|| {
        let span = Window::read(calendar, Some(text), Some(text)).ok()?;
        span.first.filter(|_| span.first == span.last)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calendar::Period;

    fn month(rule: &Rule, id: &str, json: &str) -> Result<String, String> {
        let calendar =
            Calendar::new("a", Period::Month, chrono_tz::America::Chicago, None).unwrap();
        rule.slot(&calendar, id, json)
            .map(|slot| calendar.name(slot))
    }

    #[test]
    fn a_field_is_read_in_the_collections_zone() {
        let rule = Rule::Field("at.utc".parse().unwrap());
        let of = |value: &str| month(&rule, "", &format!(r#"{{"at":{{"utc":{value}}}}}"#));
        assert_eq!(of(r#""2026-06-01T02:00:00Z""#).unwrap(), "a_2026_05");
        assert_eq!(of(r#""2026-06-01T02:00:00""#).unwrap(), "a_2026_06");
        assert_eq!(of(r#""2026-06""#).unwrap(), "a_2026_06");
        assert_eq!(of("1780279200000").unwrap(), "a_2026_05");
        for unusable in [
            "null",
            "0",
            "20260601",
            "[2026,6]",
            r#""2026""#,
            r#""-000001-01-01""#,
        ] {
            assert!(
                of(unusable).unwrap_err().contains("not a usable time"),
                "{unusable}"
            );
        }
        assert_eq!(month(&rule, "", "{}").unwrap_err(), "it has no at.utc");
    }

    #[test]
    fn an_id_gives_its_time_through_the_patterns_groups() {
        for (pattern, id) in [
            (r":(.+Z)", "meter7:2026-06-15T02:00:00Z:1"),
            (r"\d{10}", "reading-1781488800"),
            (r"^(\d{4})/(\d\d)", "2026/06/invoice"),
            (r"^(?<hex>.{12})", "019ec9020900b7c1"),
        ] {
            let rule = Rule::Id(pattern.parse().unwrap());
            assert_eq!(month(&rule, id, "{}").unwrap(), "a_2026_06", "{pattern}");
            assert!(month(&rule, "settings", "{}").is_err());
        }
    }
}
