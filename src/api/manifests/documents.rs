//! Finds the objects in a stream of YAML documents.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::api::schema::{GROUP, Kind};

/// The objects of each document that may matter, with the line that it starts on.
///
/// Documents are cut at `---` as kubectl cuts them, and read one by one. Whatever is wrong with
/// other programs' objects is then none of Timebox's business.
pub fn read(text: &str) -> impl Iterator<Item = (usize, Result<Vec<Value>, String>)> {
    // Files that were joined with `cat` keep their BOMs.
    static SEPARATOR: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?mR)^\x{FEFF}?---(?:[ \t]|$)|^\x{FEFF}|^%YAML.*").expect("a pattern")
    });
    let mut next_line = 1;
    SEPARATOR.split(text).filter_map(move |document| {
        let line = next_line;
        next_line += document.matches('\n').count();
        let blank = &document[..document.len() - document.trim_start().len()];
        let start = line + blank.matches('\n').count();
        let may_be_ours =
            document.contains(GROUP) || Kind::ALL.iter().any(|kind| document.contains(kind.name()));
        if may_be_ours {
            Some((start, objects(document, line)))
        } else if document.contains("ConfigMap") {
            Some((start, Ok(objects(document, line).ok()?)))
        } else {
            None
        }
    })
}

/// Whether `object` is meant as one of Timebox's, even if its kind or its version is misspelt.
pub fn is_ours(object: &Value) -> bool {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    version.split('/').next() == Some(GROUP) || Kind::ALL.iter().any(|k| object["kind"] == k.name())
}

fn objects(document: &str, line: usize) -> Result<Vec<Value>, String> {
    let mut objects = Vec::new();
    let value = parse(document, line, DuplicateKeyPolicy::LastWins)?;
    flatten(value, &mut objects);
    if objects.iter().any(is_ours) {
        parse(document, line, DuplicateKeyPolicy::Error)?;
    }
    Ok(objects)
}

fn parse(document: &str, line: usize, duplicates: DuplicateKeyPolicy) -> Result<Value, String> {
    let mut options = serde_saphyr::Options::default();
    options.duplicate_keys = duplicates;
    // The lines around a mistake may hold a password.
    options.with_snippet = false;
    serde_saphyr::from_str_with_options(document, options).map_err(|error| {
        let formatter = &serde_saphyr::UserMessageFormatter;
        let problem = serde_saphyr::MessageFormatter::format_message(formatter, &error);
        let place = error.location().map_or(String::new(), |at| {
            format!(" on line {}", line as u64 + at.line().saturating_sub(1))
        });
        let advice = match document.contains("{{") {
            true => "; if this is a Helm template, pipe `helm template` into -f -",
            false => "",
        };
        format!("invalid YAML{place}: {problem}{advice}")
    })
}

/// Takes the objects out of lists, such as `kubectl get -o yaml` prints.
fn flatten(mut value: Value, objects: &mut Vec<Value>) {
    let kind = value["kind"].as_str().unwrap_or_default();
    if kind.ends_with("List") && value["items"].is_array() {
        value = value["items"].take();
    }
    match value {
        Value::Array(items) => items.into_iter().for_each(|item| flatten(item, objects)),
        Value::Object(_) => objects.push(value),
        _ => {}
    }
}
