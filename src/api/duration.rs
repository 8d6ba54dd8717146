use std::sync::LazyLock;

use chrono::TimeDelta;
use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result, rules};

/// The digits are bounded, so that any duration can be added to a date.
pub(super) const PATTERN: &str = "^([0-9]{1,9}s|[0-9]{1,6}([.][0-9])?[mhdw]){1,5}$";
pub(super) const ADVICE: &str =
    "must be a duration in s, m, h, d or w, such as 90m, 36h, 7d or 1h30m";

/// A duration as it was written, so that a bad one is an error of its field and not of the object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = rules::duration)]
pub struct DurationText(pub String);

impl DurationText {
    pub(super) fn parse(&self, field: &'static str) -> Result<TimeDelta> {
        static SHAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(PATTERN).expect("a pattern"));
        humantime::parse_duration(&self.0)
            .ok()
            .filter(|_| SHAPE.is_match(&self.0))
            .and_then(|duration| TimeDelta::from_std(duration).ok())
            .ok_or_else(|| Error::invalid(field, format!("{:?} {ADVICE}", self.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> Option<i64> {
        let duration = DurationText(text.into()).parse("ttl").ok()?;
        Some(duration.num_seconds())
    }

    #[test]
    fn durations_take_the_spellings_that_people_use() {
        let spellings = ["0s", "90m", "1h30m", "1.5h", "36h", "7d", "2w", "24h0m0s"];
        let expected = [0, 5400, 5400, 5400, 129_600, 604_800, 1_209_600, 86_400];
        assert_eq!(spellings.map(seconds), expected.map(Some));
    }

    #[test]
    fn a_duration_with_no_unit_or_an_unclear_one_is_refused() {
        for text in ["", "24", "-1h", "1M", "1y", "1 day", "9999999w"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }

    #[test]
    fn the_longest_duration_can_be_added_to_a_date() {
        let longest = TimeDelta::seconds(seconds(&"999999.9w".repeat(5)).unwrap());
        assert!(chrono::Utc::now().checked_add_signed(longest).is_some());
    }
}
