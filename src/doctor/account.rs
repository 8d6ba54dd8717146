//! The checks on a server as a whole. Pure.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::{Check, Finding};

const MANY_DATABASES: usize = 500;
const NEAR_BUDGET_PERCENT: usize = 80;
const MANY_REPLICATIONS: u64 = 50;
/// So many names of one pattern were made by a program, one for each of something.
const MANY_OF_A_PATTERN: usize = 10;

/// A year, and perhaps smaller units down to the hour, as a word of its own.
static DATE: LazyLock<Regex> = LazyLock::new(|| {
    let date = "(?:19|20)[0-9]{2}(?:[-_/]?[qw][0-9]{1,2}|(?:[-_/]?[0-9]{2}){0,3})";
    Regex::new(&format!(
        "^(.*?(?:[-_/+$()]|^[a-z]+)){date}([-_/+$()][a-z_-]*)?$"
    ))
    .expect("valid")
});
static PERSON: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("^(.*?(?:user|userdb|tenant|customer|account|device)[-_/+$]).+").expect("valid")
});
/// Words with digits in them, and the separators between such words.
static IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("^([a-z_/+$-]*?[a-z][-_/+$]|[a-z]+?)[a-f-]*[0-9][0-9a-f-]*([-_/+$][a-z_-]*)?$")
        .expect("valid")
});

/// For a name with a date in it, the pattern that it shares with its fellow boxes.
pub fn family(name: &str) -> Option<String> {
    pattern(&DATE, name)
}

fn pattern(shape: &Regex, name: &str) -> Option<String> {
    let parts = shape.captures(name)?;
    let after = parts.get(2).map_or("", |after| after.as_str());
    Some(format!("{}*{after}", &parts[1]))
}

pub fn count(databases: usize, budget: u32) -> Vec<Finding> {
    let evidence = format!("{databases} databases, and the budget is {budget}");
    let near = (databases * 100 >= budget as usize * NEAR_BUDGET_PERCENT)
        .then(|| Check::DatabaseBudget.found(None, evidence));
    let many = (databases > MANY_DATABASES)
        .then(|| Check::ManyDatabases.found(None, format!("{databases} databases")));
    near.into_iter().chain(many).collect()
}

pub fn per_user(names: &BTreeSet<String>) -> Vec<Finding> {
    let unboxed = names.iter().filter(|name| family(name).is_none());
    let by_pattern = unboxed.filter_map(|name| {
        let shared = pattern(&PERSON, name).or_else(|| pattern(&IDENTIFIER, name))?;
        Some((shared, name))
    });
    let groups = by_pattern.into_group_map().into_iter().sorted();
    groups
        .filter(|(_, names)| names.len() >= MANY_OF_A_PATTERN)
        .map(|(shared, names)| {
            let (count, example) = (names.len(), names[0]);
            let evidence = format!("{count} databases are named {shared}, such as {example}");
            Check::DatabasePerUser.found(None, evidence)
        })
        .collect()
}

pub fn replications(jobs: u64) -> Option<Finding> {
    let evidence = format!("{jobs} jobs are scheduled; {MANY_REPLICATIONS} is a lot");
    (jobs > MANY_REPLICATIONS).then(|| Check::ManyReplications.found(None, evidence))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_dates_fall_into_families() {
        for (name, shared) in [
            ("orders_2026_01", Some("orders_*")),
            ("orders2026", Some("orders*")),
            ("eu-1/logs-20260131", Some("eu-1/logs-*")),
            ("logs_2026_w05_raw", Some("logs_*_raw")),
            ("logs_2026_01_31_23", Some("logs_*")),
            ("orders", None),
            ("user_120261", None),
            ("userdb-2026af01", None),
        ] {
            assert_eq!(family(name).as_deref(), shared, "{name}");
        }
    }

    #[test]
    fn only_names_made_for_each_user_are_reported() {
        let found = |name: fn(u32) -> String| per_user(&(1..=12).map(name).collect()).len();
        assert_eq!(found(|n| format!("userdb-{:x}", n * 7919)), 1);
        assert_eq!(found(|n| format!("app_user_{}", "x".repeat(n as usize))), 1);
        assert_eq!(found(|n| format!("shop{n}")), 1);
        assert_eq!(found(|n| format!("notes-{n:08x}-ab12-4c5d")), 1);
        assert_eq!(found(|n| format!("user_events_2026_{n:02}")), 0);
        assert_eq!(found(|n| format!("prod_{}", "x".repeat(n as usize))), 0);
    }

    #[test]
    fn the_count_is_reported_from_four_fifths_of_the_budget_and_above_500() {
        let checks = |n, budget| count(n, budget).iter().map(|f| f.check).collect_vec();
        assert_eq!(checks(159, 200), []);
        assert_eq!(checks(160, 200), [Check::DatabaseBudget]);
        assert_eq!(checks(500, 5000), []);
        assert_eq!(checks(501, 5000), [Check::ManyDatabases]);
    }
}
