//! Name formats. Every field has a fixed width, so a name has at most one reading.

use std::ops::{Range, RangeInclusive};

use chrono::{Datelike, NaiveDate, NaiveDateTime, Timelike, Weekday};
use itertools::Itertools;

use super::{Error, Period};

/// What may follow the prefix.
pub const SEPARATORS: [char; 3] = ['_', '-', '/'];
/// Together these keep a name under CouchDB's limit of 238 characters.
pub const LONGEST_PREFIX: usize = 128;
pub const LONGEST_FORMAT: usize = 100;

/// Stands for a digit of a field. No database name holds it.
const DIGIT: u8 = b'#';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Field {
    Year,
    Quarter,
    Month,
    Week,
    Day,
    Hour,
}

impl Field {
    fn all_of(period: Period) -> &'static [Self] {
        match period {
            Period::Hour => &[Self::Year, Self::Month, Self::Day, Self::Hour],
            Period::Day => &[Self::Year, Self::Month, Self::Day],
            Period::Week => &[Self::Year, Self::Week],
            Period::Month => &[Self::Year, Self::Month],
            Period::Quarter => &[Self::Year, Self::Quarter],
            Period::Year => &[Self::Year],
        }
    }

    fn token(self) -> &'static str {
        match self {
            Self::Year => "{YYYY}",
            Self::Quarter => "{Q}",
            Self::Month => "{MM}",
            Self::Week => "{WW}",
            Self::Day => "{DD}",
            Self::Hour => "{HH}",
        }
    }

    fn width(self) -> usize {
        self.token().len() - "{}".len()
    }

    fn values(self) -> RangeInclusive<u32> {
        match self {
            // A smaller number, as in `users_0042`, is a serial number and not a year.
            Self::Year => 1900..=9999,
            Self::Quarter => 1..=4,
            Self::Month => 1..=12,
            Self::Week => 1..=53,
            Self::Day => 1..=31,
            Self::Hour => 0..=23,
        }
    }
}

impl Period {
    /// The fields that a name format must hold, once each.
    pub fn format_fields(self) -> impl Iterator<Item = &'static str> {
        Field::all_of(self).iter().map(|field| field.token())
    }
}

/// Whether CouchDB allows `c` in a database's name.
fn is_name_character(c: char) -> bool {
    matches!(c, 'a'..='z' | '0'..='9' | '_' | '$' | '(' | ')' | '+' | '-' | '/')
}

/// Whether CouchDB allows `name` for a database that is not one of its own.
pub fn is_database_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_lowercase()) && name.chars().all(is_name_character)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Format {
    period: Period,
    /// A name with [`DIGIT`] wherever a field goes.
    shape: String,
    fields: Vec<(Field, Range<usize>)>,
}

impl Format {
    pub fn new(prefix: &str, period: Period, text: &str) -> Result<Self, Error> {
        if !is_database_name(prefix) || prefix.len() > LONGEST_PREFIX {
            return Err(Error::Prefix(prefix.into()));
        }
        let refuse = |problem: String| Error::Format {
            format: text.into(),
            problem,
            example: period.default_format(),
        };
        if text.len() > LONGEST_FORMAT {
            return Err(refuse(format!("have at most {LONGEST_FORMAT} characters")));
        }
        let mut rest = text
            .strip_prefix("{prefix}")
            .filter(|rest| rest.starts_with(SEPARATORS))
            .ok_or_else(|| refuse("start with {prefix} and then _, - or /".into()))?;
        let wrong_fields = || {
            let fields = period.format_fields().join(" ");
            refuse(format!(
                "hold each of {fields} once, and no other field, when the period is {period}"
            ))
        };
        let mut missing = Field::all_of(period).to_vec();
        let (mut shape, mut fields) = (prefix.to_owned(), Vec::new());
        while let Some(c) = rest.chars().next() {
            if c == '{' {
                let found = missing.iter().position(|f| rest.starts_with(f.token()));
                let field = missing.remove(found.ok_or_else(wrong_fields)?);
                fields.push((field, shape.len()..shape.len() + field.width()));
                shape.extend(std::iter::repeat_n(char::from(DIGIT), field.width()));
                rest = &rest[field.token().len()..];
            } else if is_name_character(c) {
                shape.push(c);
                rest = &rest[1..];
            } else {
                let allowed = "use only a-z, 0-9 and _$()+-/ between its fields";
                return Err(refuse(format!("{allowed}, not {c:?}")));
            }
        }
        if !missing.is_empty() {
            return Err(wrong_fields());
        }
        Ok(Self {
            period,
            shape,
            fields,
        })
    }

    /// The text before the first field.
    pub fn stem(&self) -> &str {
        &self.shape[..self.fields[0].1.start]
    }

    pub fn name(&self, start: NaiveDateTime) -> String {
        let mut name = self.shape.clone();
        // From the right, as a year beyond 9999 takes more room than its place has.
        for (field, place) in self.fields.iter().rev() {
            let value = match field {
                Field::Year if self.period == Period::Week => start.iso_week().year().into(),
                Field::Year => i64::from(start.year()),
                Field::Quarter => start.quarter().into(),
                Field::Month => start.month().into(),
                Field::Week => start.iso_week().week().into(),
                Field::Day => start.day().into(),
                Field::Hour => start.hour().into(),
            };
            name.replace_range(place.clone(), &format!("{value:00$}", place.len()));
        }
        name
    }

    /// When the period that `name` stands for starts.
    pub fn parse(&self, name: &[u8]) -> Option<NaiveDateTime> {
        if name.len() != self.shape.len() || !self.may_start_with(name) {
            return None;
        }
        let (mut year, mut month, mut week, mut day, mut hour) = (0, 1, None, 1, 0);
        for (field, place) in &self.fields {
            let value = number(&name[place.clone()], 0);
            match field {
                _ if !field.values().contains(&value) => return None,
                Field::Year => year = value as i32,
                Field::Quarter => month = value * 3 - 2,
                Field::Month => month = value,
                Field::Week => week = Some(value),
                Field::Day => day = value,
                Field::Hour => hour = value,
            }
        }
        let date = match week {
            Some(week) => NaiveDate::from_isoywd_opt(year, week, Weekday::Mon),
            None => NaiveDate::from_ymd_opt(year, month, day),
        };
        date?.and_hms_opt(hour, 0, 0)
    }

    /// Whether `text` has the shape of a name's beginning.
    pub fn may_start_with(&self, text: &[u8]) -> bool {
        text.len() <= self.shape.len() && self.shape.bytes().zip(text).all(|(s, &t)| fits(s, t))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        if self.shape.len() != other.shape.len() {
            return false;
        }
        let merged = self.shape.bytes().zip(other.shape.bytes());
        let merged = merged.map(|(ours, theirs)| match (ours, theirs) {
            _ if ours == theirs || fits(ours, theirs) => Some(theirs),
            _ => fits(theirs, ours).then_some(ours),
        });
        merged
            .collect::<Option<Vec<u8>>>()
            .is_some_and(|mut name| completes_under([self, other], &mut name))
    }

    /// Whether each field could still get a value, once the open digits of `name` are chosen.
    fn has_room_in(&self, name: &[u8]) -> bool {
        self.fields.iter().all(|(field, place)| {
            let (digits, values) = (&name[place.clone()], field.values());
            number(digits, 0) <= *values.end() && number(digits, 9) >= *values.start()
        })
    }
}

/// Searches the open digits of `name` for a name that both formats accept.
fn completes_under(formats: [&Format; 2], name: &mut [u8]) -> bool {
    if !formats.iter().all(|format| format.has_room_in(name)) {
        return false;
    }
    let Some(open) = name.iter().position(|&byte| byte == DIGIT) else {
        return formats.iter().all(|format| format.parse(name).is_some());
    };
    let found = (b'0'..=b'9').any(|digit| {
        name[open] = digit;
        completes_under(formats, name)
    });
    name[open] = DIGIT;
    found
}

fn fits(shape: u8, byte: u8) -> bool {
    match shape {
        DIGIT => byte.is_ascii_digit(),
        literal => literal == byte,
    }
}

/// The value of `digits`, with `open` for each one that is not chosen yet.
fn number(digits: &[u8], open: u8) -> u32 {
    let value = |digit: u8| if digit == DIGIT { open } else { digit - b'0' };
    digits
        .iter()
        .fold(0, |sum, &digit| sum * 10 + u32::from(value(digit)))
}
