//! Combining what the built-in reduce functions give for each box.

use std::collections::BTreeMap;

use itertools::{EitherOrBoth, Itertools};

use super::json::{Json, Number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reducer {
    /// `_sum`, and `_count`, whose counts add up the same way.
    Sum,
    Stats,
}

impl Reducer {
    /// `None` for a function whose results cannot be combined from outside the server.
    pub fn named(source: &str) -> Option<Self> {
        match source.trim_end() {
            "_sum" | "_count" => Some(Self::Sum),
            "_stats" => Some(Self::Stats),
            _ => None,
        }
    }

    /// `None` if the two have shapes that CouchDB would not combine either.
    pub fn combine(self, left: &Json, right: &Json) -> Option<Json> {
        match self {
            Self::Sum => sum(left, right),
            Self::Stats => stats(left, right),
        }
    }
}

fn sum(left: &Json, right: &Json) -> Option<Json> {
    match (left, right) {
        (Json::Number(left), Json::Number(right)) => left.plus(right).map(Json::Number),
        (Json::Object(left), Json::Object(right)) => {
            let mut fields: BTreeMap<_, _> = left.iter().cloned().collect();
            for (name, value) in right {
                let total = fields.get(name).map(|total| sum(total, value));
                fields.insert(name.clone(), total.unwrap_or(Some(value.clone()))?);
            }
            Some(Json::Object(fields.into_iter().collect()))
        }
        (object @ Json::Object(_), Json::Number(zero))
        | (Json::Number(zero), object @ Json::Object(_)) => {
            (*zero == Number::Integer(0.into())).then(|| object.clone())
        }
        _ => {
            let pairs = as_list(left)?.iter().zip_longest(as_list(right)?);
            let totals = pairs.map(|pair| match pair {
                EitherOrBoth::Both(left, right) => sum(left, right),
                EitherOrBoth::Left(only) | EitherOrBoth::Right(only) => Some(only.clone()),
            });
            totals.collect::<Option<_>>().map(Json::Array)
        }
    }
}

/// Beside an array, a number counts as an array of one.
fn as_list(value: &Json) -> Option<&[Json]> {
    match value {
        Json::Array(items) => Some(items),
        Json::Number(_) => Some(std::slice::from_ref(value)),
        _ => None,
    }
}

fn stats(left: &Json, right: &Json) -> Option<Json> {
    if let (Json::Array(left), Json::Array(right)) = (left, right) {
        let each = std::iter::zip(left, right).map(|(left, right)| stats(left, right));
        let each = each.collect::<Option<_>>();
        return each.filter(|_| left.len() == right.len()).map(Json::Array);
    }
    let combine = |name: &str| {
        let (Json::Number(left), Json::Number(right)) = (left.field(name)?, right.field(name)?)
        else {
            return None;
        };
        let value = match name {
            "min" => std::cmp::min_by(left, right, |a, b| a.compare(b)).clone(),
            "max" => std::cmp::max_by(left, right, |a, b| a.compare(b)).clone(),
            _ => left.plus(right)?,
        };
        Some((name.to_owned(), Json::Number(value)))
    };
    let fields = ["sum", "count", "min", "max", "sumsqr"].map(combine);
    fields.into_iter().collect::<Option<_>>().map(Json::Object)
}

/// CouchDB reports a failed reduce under status 200, as the row's value.
pub fn failure(value: &Json) -> Option<String> {
    let is_failure = matches!(value.field("error"), Some(Json::String(kind)) if kind == "builtin_reduce_error")
        || value.field("reduce_overflow_error").is_some();
    is_failure.then(|| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::super::json::json;
    use super::*;

    fn combined(reducer: Reducer, left: &str, right: &str) -> Option<String> {
        let total = reducer.combine(&json(left), &json(right));
        assert_eq!(total, reducer.combine(&json(right), &json(left)));
        total.map(|total| total.to_string())
    }

    #[test]
    fn sums_are_exact_and_follow_couchdbs_shapes() {
        for (left, right, total) in [
            ("9007199254740993", "2", "9007199254740995"),
            ("18446744073709551615", "1", "18446744073709551616"),
            ("0.5", "0.5", "1.0"),
            ("1", "[2,3]", "[3,3]"),
            ("[1]", "[1,2.5]", "[2,2.5]"),
            ("0", r#"{"a":1}"#, r#"{"a":1}"#),
            (
                r#"{"b":{"x":1},"a":1}"#,
                r#"{"c":[1],"b":{"x":2}}"#,
                r#"{"a":1,"b":{"x":3},"c":[1]}"#,
            ),
        ] {
            assert_eq!(combined(Reducer::Sum, left, right).unwrap(), total);
        }
    }

    #[test]
    fn shapes_that_do_not_add_up_give_no_total() {
        for (left, right) in [("1", r#"{"a":1}"#), ("[1]", "{}"), ("1e308", "1e308")] {
            assert_eq!(combined(Reducer::Sum, left, right), None);
        }
        let one = r#"{"sum":1,"count":1,"min":1,"max":1,"sumsqr":1}"#;
        let (single, double) = (format!("[{one}]"), format!("[{one},{one}]"));
        assert_eq!(combined(Reducer::Stats, &single, &double), None);
        assert_eq!(combined(Reducer::Stats, &single, one), None);
    }
}
