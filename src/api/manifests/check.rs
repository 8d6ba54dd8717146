//! The API server's checks of a new object, from the same schemas and CEL rules.

use std::sync::LazyLock;

use itertools::Itertools;
use kube::core::cel::{CompiledSchema, Validator, compile_schema};
use regex::Regex;
use serde_json::Value;

use crate::api::schema::{API_VERSION, Kind};

/// Leaves in `object` what the API server would store, or says why it would refuse it.
pub fn admit(object: &mut Value) -> Result<Kind, Vec<String>> {
    static SCHEMAS: LazyLock<[(Value, CompiledSchema); 3]> = LazyLock::new(|| {
        Kind::ALL.map(|kind| {
            let mut schema = kind.schema();
            let rules = compile_schema(&schema);
            for field in ["apiVersion", "kind"] {
                schema["properties"][field] = serde_json::json!({"type": "string"});
            }
            let metadata = &mut schema["properties"]["metadata"];
            metadata["type"] = "object".into();
            metadata["x-kubernetes-preserve-unknown-fields"] = true.into();
            (schema, rules)
        })
    });

    let kind = identify(object).map_err(|problem| vec![problem])?;
    if let Some(fields) = object.as_object_mut() {
        fields.shift_remove("status");
    }
    let (schema, rules) = &SCHEMAS[kind as usize];
    let mut problems = Vec::new();
    check(schema, object, "", &mut problems);
    if problems.is_empty() {
        let broken = Validator::new().validate_compiled(rules, object, None);
        problems.extend(broken.err().into_iter().flatten().map(|it| it.to_string()));
    }
    match problems.is_empty() {
        true => Ok(kind),
        false => Err(problems),
    }
}

fn identify(object: &Value) -> Result<Kind, String> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let label = "[a-z0-9]([a-z0-9-]*[a-z0-9])?";
        Regex::new(&format!(r"^{label}(\.{label})*$")).expect("a pattern")
    });
    let Some(kind) = Kind::ALL.into_iter().find(|k| object["kind"] == k.name()) else {
        let kinds = Kind::ALL.map(Kind::name).join(", ");
        return Err(format!("kind: must be one of {kinds}"));
    };
    if object["apiVersion"] != API_VERSION {
        return Err(format!("apiVersion: must be {API_VERSION}"));
    }
    match object["metadata"]["name"].as_str() {
        Some(name) if name.len() <= 253 && NAME.is_match(name) => Ok(kind),
        _ => Err("metadata.name: must be a Kubernetes name, of a-z, 0-9, - and .".into()),
    }
}

/// Covers the keywords that the CRDs use. No problem repeats a value, which could be a password.
fn check(schema: &Value, value: &mut Value, path: &str, problems: &mut Vec<String>) {
    let mut refuse = |problem: String| problems.push(format!("{path}: {problem}"));
    let wanted = schema["type"].as_str().unwrap_or_default();
    // JSON has one kind of number, so the API server takes 12.0 for 12.
    if let Some(number) = value
        .as_f64()
        .filter(|it| value.is_f64() && it.fract() == 0.0)
    {
        *value = (number as i64).into();
    }
    let (size, least, most, unit) = match (wanted, &*value) {
        ("integer", Value::Number(number)) if !number.is_f64() => {
            let size = number.as_i64().unwrap_or(i64::MAX);
            (size, "minimum", "maximum", "")
        }
        ("string", Value::String(text)) => {
            let size = text.chars().count() as i64;
            (size, "minLength", "maxLength", " characters")
        }
        ("array", Value::Array(items)) => (items.len() as i64, "minItems", "maxItems", " items"),
        ("boolean", Value::Bool(_)) => return,
        ("object", Value::Object(_)) => return check_fields(schema, value, path, problems),
        _ => return refuse(format!("must be of type {wanted}")),
    };
    let verb = if unit.is_empty() { "be" } else { "have" };
    if let Some(least) = schema[least].as_i64().filter(|&least| size < least) {
        return refuse(format!("must {verb} at least {least}{unit}"));
    }
    if let Some(most) = schema[most].as_i64().filter(|&most| size > most) {
        return refuse(format!("must {verb} at most {most}{unit}"));
    }
    if let Some(allowed) = schema["enum"].as_array().filter(|it| !it.contains(value)) {
        return refuse(format!("must be one of {}", allowed.iter().join(", ")));
    }
    for (index, item) in value.as_array_mut().into_iter().flatten().enumerate() {
        check(
            &schema["items"],
            item,
            &format!("{path}[{index}]"),
            problems,
        );
    }
}

fn check_fields(schema: &Value, value: &mut Value, path: &str, problems: &mut Vec<String>) {
    let path_of = |name: &str| match path {
        "" => name.to_owned(),
        _ => format!("{path}.{name}"),
    };
    let Some(fields) = value.as_object_mut() else {
        return;
    };
    let known = &schema["properties"];
    let schema_of = |name: &str| known.get(name).or(schema.get("additionalProperties"));
    fields.retain(|name, field| !field.is_null() || schema_of(name).is_none());
    let required = schema["required"].as_array().into_iter().flatten();
    for name in required.filter_map(Value::as_str) {
        if !fields.contains_key(name) {
            problems.push(format!("{}: is required", path_of(name)));
        }
    }
    for (name, field) in fields {
        match schema_of(name) {
            Some(schema) => check(schema, field, &path_of(name), problems),
            None if schema["x-kubernetes-preserve-unknown-fields"] == true => {}
            None => problems.push(format!(
                "{}: unknown field; check spelling and indentation against {}",
                path_of(name),
                known.as_object().iter().flat_map(|it| it.keys()).join(", ")
            )),
        }
    }
}
