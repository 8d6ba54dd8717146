//! Keeps `docs/resources.md` and `crds/` equal to the types. `UPDATE_DOCS=1` rewrites the page.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::Value;

use super::schema::Kind;

/// Whatever is above this line in the page is written by hand.
const MARK: &str = "<!-- `make generate` writes the rest of this page from src/api. -->\n";

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Every field under `schema` with its path and whether it is required, required ones first.
fn fields<'a>(schema: &'a Value, path: &str) -> Vec<(String, &'a Value, bool)> {
    if let Some(items) = schema.get("items") {
        return fields(items, &format!("{path}[]"));
    }
    let required = schema["required"].as_array();
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties
        .map(|(name, field)| {
            let is_required = required.is_some_and(|all| all.iter().any(|it| it == name));
            (format!("{path}.{name}"), field, is_required)
        })
        .sorted_by_key(|(_, _, is_required)| !is_required)
        .flat_map(|row| {
            let inner = fields(row.1, &row.0);
            std::iter::once(row).chain(inner)
        })
        .collect()
}

fn kind_of(schema: &Value) -> String {
    let limit = |key: &str| schema[key].as_i64();
    if let Some(values) = schema["enum"].as_array() {
        let values = values.iter().filter_map(Value::as_str);
        return values.map(|value| format!("`{value}`")).join(", ");
    }
    match (schema["type"].as_str().unwrap(), limit("maximum")) {
        ("integer", Some(most)) => format!("{} to {most}", limit("minimum").unwrap()),
        ("string", _) if schema["format"] == "date-time" => "time".into(),
        ("string", _) => limit("maxLength").map_or("string".into(), |n| format!("string ({n})")),
        ("array", _) => limit("maxItems").map_or("list".into(), |n| format!("list ({n})")),
        (kind, _) => kind.into(),
    }
}

fn section(kind: Kind) -> String {
    let schema = kind.schema();
    let about = schema["description"].as_str().unwrap();
    let mut text = format!("\n## {}\n\n{about}\n", kind.name());
    for part in ["spec", "status"] {
        text += &format!("\n| `{part}` field | Type | Meaning |\n|---|---|---|\n");
        for (path, field, is_required) in fields(&schema["properties"][part], "") {
            // Conditions are Kubernetes' own, and a bucket's fields are listed once.
            if path.starts_with(".conditions[]") || path.starts_with(".from.s3.") {
                continue;
            }
            let mut meaning = field["description"].as_str().unwrap().to_owned();
            if path == ".from.s3" {
                meaning += " It has the fields of a collection's `archive.s3`.";
            }
            let required = if is_required { ", required" } else { "" };
            let (path, kind) = (&path[1..], kind_of(field));
            text += &format!("| `{path}` | {kind}{required} | {meaning} |\n");
        }
    }
    text
}

#[test]
fn the_reference_page_matches_the_types() {
    let file = repository("docs/resources.md");
    let page = std::fs::read_to_string(&file).unwrap();
    let (introduction, _) = page.split_once(MARK).unwrap();
    let expected = format!("{introduction}{MARK}{}", Kind::ALL.map(section).concat());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(file, expected).unwrap();
    }
    assert!(page == expected, "run `make generate`");
}

#[test]
fn the_crd_files_match_the_types() {
    for kind in Kind::ALL {
        let file = repository(&format!("crds/{}.yaml", kind.crd_name()));
        let yaml = std::fs::read_to_string(file).unwrap();
        assert!(yaml == kind.crd_yaml(), "run `make generate`");
    }
}

#[test]
fn every_field_has_a_description_and_none_in_a_spec_has_a_default() {
    for kind in Kind::ALL {
        for (path, field, _) in fields(&kind.schema(), "") {
            let is_described = field["description"].is_string();
            assert!(is_described || path.starts_with(".metadata"), "{path}");
            assert!(
                field.get("default").is_none() || path == ".status",
                "{path}"
            );
        }
    }
}
