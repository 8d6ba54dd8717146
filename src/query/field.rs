//! Paths to the fields of a document, written as in Mango: `customer.name`, `lines.0`, `a\.b`.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use itertools::Itertools;
use serde::Serialize;
use serde_json::value::RawValue;

const LONGEST_PATH: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPath(Vec<String>);

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut names = Vec::<String>::new();
        for part in text.split('.') {
            match names.last_mut().filter(|name| name.ends_with('\\')) {
                Some(name) => name.replace_range(name.len() - 1.., &format!(".{part}")),
                None => names.push(part.to_owned()),
            }
        }
        if names.iter().any(String::is_empty) || names.len() > LONGEST_PATH {
            return Err(format!(
                "{text:?} is not a field; write up to {LONGEST_PATH} names with dots between \
                 them, such as order.created, and \\. for a dot in a name"
            ));
        }
        Ok(Self(names))
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().map(|name| name.replace('.', "\\."));
        write!(f, "{}", names.format("."))
    }
}

impl FieldPath {
    /// The field's value in the JSON text `document`.
    pub fn find<'a>(&self, document: &'a str) -> Option<&'a RawValue> {
        let (first, rest) = self.0.split_first()?;
        let step = |text: &'a str, name: &String| {
            if text.starts_with('[') {
                let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
                return items.get(name.parse::<usize>().ok()?).copied();
            }
            let fields: IndexMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            fields.get(name).copied()
        };
        rest.iter().try_fold(step(document, first)?, |value, name| {
            step(value.get(), name)
        })
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Kept<'a> {
    Whole(&'a RawValue),
    Fields(IndexMap<&'a str, Kept<'a>>),
}

impl<'a> Kept<'a> {
    fn keep(&mut self, names: &'a [String], value: &'a RawValue) {
        match (names.split_first(), self) {
            (None, kept) => *kept = Self::Whole(value),
            (Some((name, rest)), Self::Fields(fields)) => fields
                .entry(name)
                .or_insert(Self::Fields(IndexMap::new()))
                .keep(rest, value),
            (Some(_), Self::Whole(_)) => {}
        }
    }
}

/// The document with only `fields`, whose values keep their bytes.
pub fn project(document: &RawValue, fields: &[FieldPath]) -> serde_json::Result<Box<RawValue>> {
    let mut kept = Kept::Fields(IndexMap::new());
    for path in fields {
        if let Some(value) = path.find(document.get()) {
            kept.keep(&path.0, value);
        }
    }
    serde_json::value::to_raw_value(&kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCUMENT: &str = r#"{"a":{"b":1e30,"c":[7,{"d":8}]},"a.b":2,"é":3}"#;

    #[test]
    fn a_path_reaches_into_objects_and_arrays() {
        for (text, value) in [
            ("a.b", Some("1e30")),
            ("a\\.b", Some("2")),
            ("a.c.1.d", Some("8")),
            ("é", Some("3")),
            ("a.b.c", None),
        ] {
            let path: FieldPath = text.parse().unwrap();
            assert_eq!(path.find(DOCUMENT).map(RawValue::get), value);
            assert_eq!(path.to_string(), text);
        }
        assert!("a..b".parse::<FieldPath>().is_err());
    }

    #[test]
    fn a_projection_keeps_only_what_is_named() {
        let fields = ["é", "a.b", "absent"].map(|text| text.parse().unwrap());
        let kept = project(serde_json::from_str(DOCUMENT).unwrap(), &fields).unwrap();
        assert_eq!(kept.get(), r#"{"é":3,"a":{"b":1e30}}"#);
    }
}
