//! Values that several commands' flags take.

use std::time::Duration;

pub const DEFAULT_INSTANCE: &str = "timebox";
pub const DEFAULT_TIMEOUT: &str = "60s";

pub fn dns_label(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid = (1..=63).contains(&text.len())
        && text.chars().all(is_allowed)
        && text.trim_matches('-') == text;
    is_valid
        .then(|| text.to_owned())
        .ok_or("use up to 63 lower-case letters, digits and inner hyphens")
}

pub fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let duration = humantime::parse_duration(text)
        .ok()
        .filter(|duration| allowed.contains(duration));
    duration.ok_or("give a duration from 100ms to 1h, such as 45s")
}
