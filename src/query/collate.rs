//! The orders in which CouchDB keeps the keys of an index.

use std::cmp::Ordering;
use std::sync::LazyLock;

use icu_collator::CollatorBorrowed;

use super::json::Json;

/// CouchDB opens ICU's root locale and sets no options.
static ICU: LazyLock<CollatorBorrowed> = LazyLock::new(|| {
    CollatorBorrowed::try_new(Default::default(), Default::default())
        .expect("the root locale is built in")
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collation {
    Unicode,
    /// Erlang's order of terms: `_all_docs`, and views with `"options": {"collation": "raw"}`.
    Raw,
}

impl Collation {
    pub fn compare(self, left: &Json, right: &Json) -> Ordering {
        match (left, right) {
            (Json::Number(left), Json::Number(right)) => left.compare(right),
            (Json::String(left), Json::String(right)) => self.compare_text(left, right),
            (Json::Array(left), Json::Array(right)) => {
                in_turn(left, right, |left, right| self.compare(left, right))
            }
            // Fields count in the order in which they were written.
            (Json::Object(left), Json::Object(right)) => in_turn(left, right, |left, right| {
                self.compare_text(&left.0, &right.0)
                    .then_with(|| self.compare(&left.1, &right.1))
            }),
            _ => self.rank(left).cmp(&self.rank(right)),
        }
    }

    /// Whether versions of ICU may place the key differently: they order Chinese characters by
    /// radical or by code point, and each adds symbols. Kana and Hangul stay where they are.
    pub fn is_disputed(self, key: &Json) -> bool {
        let in_text = |text: &str| {
            let is_disputed =
                |c| matches!(c, '\u{2e80}'..='\u{303f}' | '\u{3100}'..='\u{abff}' | '\u{d7b0}'..);
            self == Self::Unicode && text.contains(is_disputed)
        };
        match key {
            Json::String(text) => in_text(text),
            Json::Array(items) => items.iter().any(|item| self.is_disputed(item)),
            Json::Object(fields) => fields
                .iter()
                .any(|(name, value)| in_text(name) || self.is_disputed(value)),
            _ => false,
        }
    }

    fn compare_text(self, left: &str, right: &str) -> Ordering {
        match self {
            Self::Unicode if left != right => ICU.compare(left, right),
            _ => left.cmp(right),
        }
    }

    fn rank(self, value: &Json) -> u8 {
        let (unicode, raw) = match value {
            Json::Null => (0, 2),
            Json::Bool(false) => (1, 1),
            Json::Bool(true) => (2, 3),
            Json::Number(_) => (3, 0),
            Json::String(_) => (4, 6),
            Json::Array(_) => (5, 5),
            Json::Object(_) => (6, 4),
        };
        match self {
            Self::Unicode => unicode,
            Self::Raw => raw,
        }
    }
}

fn in_turn<T>(left: &[T], right: &[T], compare: impl Fn(&T, &T) -> Ordering) -> Ordering {
    std::iter::zip(left, right)
        .map(|(left, right)| compare(left, right))
        .find(|order| order.is_ne())
        .unwrap_or(left.len().cmp(&right.len()))
}

/// The order of a query's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub collation: Collation,
    pub descending: bool,
}

/// Where a row stands in its index.
#[derive(Clone, Debug)]
pub struct Position {
    pub key: Json,
    /// The document's id, which breaks ties by its bytes. A reduced row has none.
    pub id: Option<String>,
}

impl Order {
    pub fn keys(self, left: &Json, right: &Json) -> Ordering {
        self.directed(self.collation.compare(left, right))
    }

    pub fn positions(self, left: &Position, right: &Position) -> Ordering {
        self.keys(&left.key, &right.key)
            .then_with(|| self.directed(left.id.cmp(&right.id)))
    }

    fn directed(self, order: Ordering) -> Ordering {
        if self.descending {
            order.reverse()
        } else {
            order
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::json::json;
    use super::*;

    fn assert_ascending(collation: Collation, keys: &str) {
        let Json::Array(keys) = json(keys) else {
            panic!("not an array");
        };
        for (i, left) in keys.iter().enumerate() {
            for (j, right) in keys.iter().enumerate() {
                assert_eq!(collation.compare(left, right), i.cmp(&j), "{left} {right}");
            }
        }
    }

    #[test]
    fn types_sort_as_couchdb_sorts_them() {
        assert_ascending(
            Collation::Unicode,
            r#"[null,false,true,-1,0.5,9007199254740992.0,9007199254740993,1e30,
                "","_","1","a","A","á","aa","b",[],[null],["a",1],["A"],{},{"a":2},{"B":1,"a":1}]"#,
        );
        assert_ascending(
            Collation::Raw,
            r#"[-1,0.5,false,null,true,{},{"B":1},{"a":1},[],[1],[null],"","B","a","á"]"#,
        );
    }

    #[test]
    fn keys_that_differ_only_in_spelling_are_equal() {
        for (left, right) in [("1", "1.0"), ("0", "-0.0"), (r#""\u00e9""#, r#""e\u0301""#)] {
            assert!(
                Collation::Unicode
                    .compare(&json(left), &json(right))
                    .is_eq()
            );
        }
    }
}
