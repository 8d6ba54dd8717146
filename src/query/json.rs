//! JSON as CouchDB holds it: integers of any size, and objects that keep their order.

use std::cmp::Ordering;
use std::fmt;

use dashu_int::IBig;
use indexmap::IndexMap;
use itertools::Itertools;
use serde::de::Error as _;
use serde_json::value::RawValue;

/// Each level is scanned once more by the level above it, so depth has to be bounded.
const DEEPEST: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    Number(Number),
    String(String),
    Array(Vec<Json>),
    Object(Vec<(String, Json)>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Number {
    Integer(IBig),
    /// Always finite.
    Float(f64),
}

impl Json {
    pub fn read(raw: &RawValue) -> serde_json::Result<Self> {
        Self::read_within(raw, DEEPEST)
    }

    fn read_within(raw: &RawValue, depth: usize) -> serde_json::Result<Self> {
        let inner = |raw| match depth {
            0 => Err(serde_json::Error::custom(format!(
                "a key or a total is nested more than {DEEPEST} levels deep"
            ))),
            _ => Self::read_within(raw, depth - 1),
        };
        let text = raw.get();
        Ok(match text.as_bytes()[0] {
            b'n' => Self::Null,
            b't' => Self::Bool(true),
            b'f' => Self::Bool(false),
            b'"' => Self::String(serde_json::from_str(text)?),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                Self::Array(items.into_iter().map(inner).try_collect()?)
            }
            b'{' => {
                let fields: IndexMap<String, &RawValue> = serde_json::from_str(text)?;
                let read = |(name, raw)| inner(raw).map(|value| (name, value));
                Self::Object(fields.into_iter().map(read).try_collect()?)
            }
            _ => Self::Number(match text.parse() {
                Ok(integer) => Number::Integer(integer),
                Err(_) => Number::Float(serde_json::from_str(text)?),
            }),
        })
    }

    pub fn to_raw(&self) -> Box<RawValue> {
        RawValue::from_string(self.to_string()).expect("it displays as JSON")
    }

    pub fn field(&self, wanted: &str) -> Option<&Self> {
        let Self::Object(fields) = self else {
            return None;
        };
        let found = fields.iter().find(|(name, _)| name == wanted);
        found.map(|(_, value)| value)
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::Value::from(text);
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Number(Number::Integer(value)) => write!(f, "{value}"),
            Self::Number(Number::Float(value)) => write!(f, "{}", serde_json::Value::from(*value)),
            Self::String(text) => write!(f, "{}", quoted(text)),
            Self::Array(items) => write!(f, "[{}]", items.iter().format(",")),
            Self::Object(fields) => {
                let fields = fields.iter().format_with(",", |(name, value), write| {
                    write(&format_args!("{}:{value}", quoted(name)))
                });
                write!(f, "{{{fields}}}")
            }
        }
    }
}

impl Number {
    /// Integers add exactly. `None` if a float overflows.
    pub fn plus(&self, other: &Self) -> Option<Self> {
        if let (Self::Integer(left), Self::Integer(right)) = (self, other) {
            return Some(Self::Integer(left + right));
        }
        let sum = self.approximately() + other.approximately();
        sum.is_finite().then_some(Self::Float(sum))
    }

    /// By value, so that 1 equals 1.0.
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => left.cmp(right),
            (Self::Float(_), Self::Integer(_)) => other.compare(self).reverse(),
            (_, Self::Float(right)) => match (self.approximately().partial_cmp(right), self) {
                // Rounding made them equal, so the float is whole and prints exactly.
                (Some(Ordering::Equal), Self::Integer(left)) => format!("{right:.0}")
                    .parse()
                    .map_or(Ordering::Equal, |right: IBig| left.cmp(&right)),
                (order, _) => order.unwrap_or(Ordering::Equal),
            },
        }
    }

    fn approximately(&self) -> f64 {
        match self {
            Self::Integer(value) => value.to_f64().value(),
            Self::Float(value) => *value,
        }
    }
}

#[cfg(test)]
pub(super) fn json(text: &str) -> Json {
    Json::read(serde_json::from_str(text).unwrap()).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_the_order_of_fields_survive() {
        let text = r#"{"z":[123456789012345678901234567890123456789012345,-1.0,0.1],"a\"":null}"#;
        assert_eq!(json(text).to_string(), text);
    }

    #[test]
    fn endless_nesting_is_refused() {
        let text = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        let error = Json::read(serde_json::from_str(&text).unwrap()).unwrap_err();
        assert!(error.to_string().contains("100 levels"), "{error}");
    }
}
