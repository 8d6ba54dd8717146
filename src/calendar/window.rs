//! A run of periods, as `--since` and `--until` name it.

use std::ops::Range;

use chrono::{DateTime, TimeDelta, Utc};

use super::{Calendar, Period, Slot};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WindowError {
    #[error(
        "{0:?} is not a time; write it like 2026, 2026-Q1, 2026-01, 2026-W05, 2026-01-31 or \
         2026-01-31T12:00:00Z, or give the name of a box"
    )]
    Unreadable(String),
    #[error("--since {since} is later than --until {until}; swap them")]
    Backwards { since: String, until: String },
}

/// Both ends belong to it. `None` is no end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub first: Option<Slot>,
    pub last: Option<Slot>,
    /// Whether an end was named inside a period, all of which is then included.
    pub is_widened: bool,
}

impl Window {
    /// From the start of `since` to the end of `until`, in whole periods.
    pub fn read(
        calendar: &Calendar,
        since: Option<&str>,
        until: Option<&str>,
    ) -> Result<Self, WindowError> {
        let read = |text: &str| span(calendar, text).ok_or(WindowError::Unreadable(text.into()));
        let start = since.map(read).transpose()?.map(|span| span.start);
        let end = until.map(read).transpose()?.map(|span| span.end);
        if start.zip(end).is_some_and(|(start, end)| start >= end) {
            return Err(WindowError::Backwards {
                since: since.unwrap_or_default().into(),
                until: until.unwrap_or_default().into(),
            });
        }
        let is_inside = |time| calendar.start(calendar.slot_at(time)) != time;
        Ok(Self {
            first: start.map(|start| calendar.slot_at(start)),
            last: end.map(|end| calendar.slot_at(end - TimeDelta::seconds(1))),
            is_widened: start.into_iter().chain(end).any(is_inside),
        })
    }

    pub fn contains(&self, slot: Slot) -> bool {
        self.first.is_none_or(|first| first <= slot) && self.last.is_none_or(|last| slot <= last)
    }
}

/// All the time that `text` stands for.
fn span(calendar: &Calendar, text: &str) -> Option<Range<DateTime<Utc>>> {
    let named = |calendar: &Calendar, name: &str| {
        let slot = calendar.parse(name)?;
        Some(calendar.start(slot)..calendar.end(slot))
    };
    let text = text.trim();
    // A default name is a date with underscores, so the names' parser reads these dates too.
    let as_name = format!("t_{}", text.to_ascii_lowercase().replace('-', "_"));
    let as_period = |period| {
        named(
            &Calendar::new("t", period, calendar.zone, None).ok()?,
            &as_name,
        )
    };
    named(calendar, text)
        .or_else(|| Period::ALL.into_iter().find_map(as_period))
        .or_else(|| {
            let time = calendar.read_time(text)?;
            Some(time..time + TimeDelta::seconds(1))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn months() -> Calendar {
        Calendar::new("orders", Period::Month, chrono_tz::Asia::Tokyo, None).unwrap()
    }

    #[test]
    fn a_window_runs_from_the_start_of_since_to_the_end_of_until() {
        for (since, until, first, last, is_widened) in [
            ("2026", "2026", "2026_01", "2026_12", false),
            ("2026-Q2", "2026-Q3", "2026_04", "2026_09", false),
            ("2026-01", "orders_2026_02", "2026_01", "2026_02", false),
            ("2026-01-01", "2026-01-31", "2026_01", "2026_01", false),
            ("2026-W05", "2026-W05", "2026_01", "2026_02", true),
            (
                "2026-01-31T15:00:00Z",
                "2026-03",
                "2026_02",
                "2026_03",
                false,
            ),
        ] {
            let slot = |name| months().parse(&format!("orders_{name}"));
            let expected = Window {
                first: slot(first),
                last: slot(last),
                is_widened,
            };
            let window = Window::read(&months(), Some(since), Some(until));
            assert_eq!(window, Ok(expected), "{since} {until}");
        }
    }

    #[test]
    fn a_mistyped_or_backwards_window_is_refused() {
        let read = |since, until| Window::read(&months(), Some(since), Some(until)).unwrap_err();
        assert!(matches!(
            read("2026-13", "2027"),
            WindowError::Unreadable(_)
        ));
        assert!(matches!(
            read("2026-02", "2026-01"),
            WindowError::Backwards { .. }
        ));
    }
}
