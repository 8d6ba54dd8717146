//! The checks on design docs and `_security`. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::{Check, Finding};
use crate::couch::Security;
use crate::lifecycle::design::DesignDoc;

const NAMES_SHOWN: usize = 3;

/// What a function's source says if a built-in one would do its work. The first match counts.
static BUILT_IN: LazyLock<[(Regex, &str); 3]> = LazyLock::new(|| {
    [
        (
            r"Math\.(min|max)|sumsqr|\b(avg|average|mean)\b|/\s*\w+\.length",
            "_stats",
        ),
        (
            r"(return|[?:])\s*\(?\w+\.length\s*\)?\s*([;}:]|$)",
            "_count",
        ),
        (r"\bsum\s*\(|\+=\s*\w+\[|\.reduce\s*\([^+]*\+", "_sum"),
    ]
    .map(|(pattern, name)| (Regex::new(pattern).expect("valid"), name))
});

pub fn custom_reduces(
    database: &str,
    id: &str,
    design: &DesignDoc,
    partitioned: bool,
) -> Vec<Finding> {
    let partitioned = design.is_partitioned(partitioned);
    design
        .names("views")
        .filter_map(|name| Some((name, design.get("views")?[name]["reduce"].as_str()?.trim())))
        .filter(|(_, source)| !source.starts_with('_'))
        .map(|(name, source)| {
            let mut evidence = format!("{:?} has its own", format!("{id}/_view/{name}"));
            if let Some(built_in) = built_in(source) {
                evidence += &format!(", which looks like {built_in}");
            }
            if partitioned {
                evidence += "; partitioned views forbid that on Cloudant";
            }
            Check::CustomReduce.found(Some(database), evidence)
        })
        .collect()
}

fn built_in(source: &str) -> Option<&'static str> {
    let found = BUILT_IN
        .iter()
        .find(|(pattern, _)| pattern.is_match(source));
    found.map(|(_, name)| *name)
}

/// `boxes` holds the digest of each design doc of each box, oldest box first.
pub fn drift(boxes: &[(&str, &BTreeMap<String, String>)]) -> Vec<Finding> {
    let Some((newest, in_newest)) = boxes.last() else {
        return Vec::new();
    };
    let ids: BTreeSet<_> = boxes
        .iter()
        .flat_map(|(_, designs)| designs.keys())
        .collect();
    let describe = |id: &String| {
        let unlike = boxes
            .iter()
            .filter(|(_, designs)| designs.get(id) != in_newest.get(id));
        let (other, absent): (Vec<_>, Vec<_>) =
            unlike.partition(|(_, designs)| designs.contains_key(id));
        let different = if in_newest.contains_key(id) {
            "differs in"
        } else {
            "is only in"
        };
        let parts = [(different, other), ("is missing from", absent)];
        let parts = parts.iter().filter(|(_, boxes)| !boxes.is_empty());
        let parts = parts.map(|(verb, boxes)| {
            let shown = boxes
                .iter()
                .take(NAMES_SHOWN)
                .map(|(name, _)| name)
                .join(", ");
            match boxes.len().saturating_sub(NAMES_SHOWN) {
                0 => format!("{verb} {shown}"),
                more => format!("{verb} {shown} and {more} more"),
            }
        });
        let parts = parts.collect_vec();
        let evidence = format!("{id:?} {}", parts.join(" and "));
        (!parts.is_empty()).then(|| Check::DesignDocDrift.found(Some(newest), evidence))
    };
    ids.into_iter().filter_map(describe).collect()
}

pub fn public(database: &str, security: &Security, is_cloudant: bool) -> Option<Finding> {
    if security.is_private(is_cloudant) {
        return None;
    }
    let anonymous = security
        .0
        .get("cloudant")
        .and_then(|users| users.get("nobody"));
    let evidence = match anonymous.filter(|_| is_cloudant) {
        Some(roles) => format!("_security gives anonymous users the roles {roles}"),
        None => {
            "_security names no members, so whoever reaches the server can read and write".into()
        }
    };
    Some(Check::PublicSecurity.found(Some(database), evidence))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_built_in_reduce_is_named_only_where_it_fits() {
        for (body, name) in [
            ("return sum(values);", Some("_sum")),
            (
                "var t = 0; for (var i = 0; i < v.length; i++) t += v[i]; return t",
                Some("_sum"),
            ),
            (
                "return v.reduce(function (a, b) { return a + b }, 0)",
                Some("_sum"),
            ),
            (
                "if (again) return sum(values); return values.length;",
                Some("_count"),
            ),
            ("return again ? sum(values) : values.length", Some("_count")),
            ("return Math.max.apply(null, values)", Some("_stats")),
            ("return sum(values) / values.length", Some("_stats")),
            ("return values[0]", None),
        ] {
            let source = format!("function (keys, values, again) {{ {body} }}");
            assert_eq!(built_in(&source), name, "{body}");
        }
    }

    #[test]
    fn on_cloudant_only_nobody_or_couchdb_auth_makes_a_database_public() {
        let is_public =
            |security| public("a", &serde_json::from_value(security).unwrap(), true).is_some();
        assert!(!is_public(json!({})));
        assert!(!is_public(
            json!({"cloudant": {"nobody": [], "key": ["_reader"]}})
        ));
        assert!(is_public(json!({"cloudant": {"nobody": ["_reader"]}})));
        assert!(is_public(json!({"couchdb_auth_only": true})));
    }
}
