//! Periods, their names and their time zones. Pure: time is passed in.

mod format;
mod moment;
mod period;
mod window;

use chrono::{DateTime, NaiveDateTime, TimeZone, Utc};
use chrono_tz::{GapInfo, Tz};

use format::Format;
pub use format::{LONGEST_FORMAT, LONGEST_PREFIX, SEPARATORS, is_database_name};
pub use moment::read_epoch;
pub use period::{Period, Slot};
pub use window::{Window, WindowError};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "prefix {0:?} must start with a lowercase letter and have at most {LONGEST_PREFIX} of \
         a-z, 0-9 and _$()+-/, such as orders"
    )]
    Prefix(String),
    #[error("nameFormat {format:?} must {problem}, such as {example:?}")]
    Format {
        format: String,
        problem: String,
        example: &'static str,
    },
    #[error("period Hour needs timeZone UTC, not {0}: a local hour can repeat or be skipped")]
    LocalHours(Tz),
}

/// Maps instants to periods, and periods to database names and back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Calendar {
    prefix: String,
    period: Period,
    zone: Tz,
    format: Format,
}

impl Calendar {
    pub fn new(
        prefix: &str,
        period: Period,
        zone: Tz,
        format: Option<&str>,
    ) -> Result<Self, Error> {
        if period == Period::Hour && !matches!(zone, Tz::UTC | Tz::Etc__UTC) {
            return Err(Error::LocalHours(zone));
        }
        Ok(Self {
            prefix: prefix.into(),
            period,
            zone,
            format: Format::new(prefix, period, format.unwrap_or(period.default_format()))?,
        })
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The text that all its names start with, such as `orders_`.
    pub fn stem(&self) -> &str {
        self.format.stem()
    }

    pub fn slot_at(&self, time: DateTime<Utc>) -> Slot {
        let time = time.clamp(self.start(Slot(i64::MIN)), self.start(Slot(i64::MAX)));
        let local = time.with_timezone(&self.zone).naive_local();
        let slot = self.period.slot_of(local);
        // Clocks that go back across midnight show yesterday again, but today has begun.
        if self.end(slot) <= time {
            slot + 1
        } else {
            slot
        }
    }

    /// The first instant at which the local clock has reached the period.
    pub fn start(&self, slot: Slot) -> DateTime<Utc> {
        self.instant(self.period.start_of(slot))
    }

    /// The first instant at which the local clock has reached `local`.
    fn instant(&self, local: NaiveDateTime) -> DateTime<Utc> {
        let shown = self.zone.from_local_datetime(&local).earliest();
        shown
            .or_else(|| GapInfo::new(&local, &self.zone)?.end)
            .map_or(local.and_utc(), |start| start.to_utc())
    }

    /// The first instant after the period.
    pub fn end(&self, slot: Slot) -> DateTime<Utc> {
        self.start(slot + 1)
    }

    pub fn name(&self, slot: Slot) -> String {
        self.format.name(self.period.start_of(slot))
    }

    /// The period that `name`, as a whole, stands for.
    pub fn parse(&self, name: &str) -> Option<Slot> {
        let start = self.format.parse(name.as_bytes())?;
        Some(self.period.slot_of(start))
    }

    /// Enough periods to cover 48 hours, so that a weekend's outage stops no writer.
    pub fn default_create_ahead(&self) -> u32 {
        match self.period {
            Period::Hour => 48,
            Period::Day => 2,
            Period::Week | Period::Month | Period::Quarter | Period::Year => 1,
        }
    }

    /// Whether `name` starts with the prefix and the format's separator.
    pub fn owns_prefix_of(&self, name: &str) -> bool {
        name.starts_with(&self.stem()[..=self.prefix.len()])
    }

    /// Whether one of its names could start with `prefix` and a separator.
    pub fn reaches(&self, prefix: &str) -> bool {
        SEPARATORS.iter().any(|separator| {
            let start = format!("{prefix}{separator}");
            self.format.may_start_with(start.as_bytes())
        })
    }

    /// Whether some name belongs to both calendars.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.format.overlaps(&other.format)
    }
}

#[cfg(test)]
mod tests;
