//! Finds the faults that CouchDB accepts in a design doc and only trips over later.

use serde_json::{Value, json};

use super::{DesignDoc, delete, rejection};
use crate::couch::{Class, Database, Error};
use crate::marker::STAGING_PREFIX;

/// Why `doc` would fail every write to `db`, or every query of its views.
pub(super) async fn hidden_fault(db: &Database, doc: &DesignDoc) -> Result<Option<String>, Error> {
    let language = doc.language();
    let is_standard = matches!(language, "javascript" | "query");
    let source = match doc.get("validate_doc_update") {
        Some(Value::String(_)) if language == "query" => {
            return Ok(Some(
                "a validator needs a design doc of its own, in JavaScript".into(),
            ));
        }
        Some(Value::String(source)) => source.as_str(),
        _ if is_standard => return Ok(None),
        _ => "(",
    };
    // CouchDB compiles a view when it is written, map function first, but never a validator. So
    // offer the validator as a map function beside a reduce that cannot compile: the refusal
    // names whichever failed first, and nothing is written.
    let id = format!("{STAGING_PREFIX}check");
    let trial = json!({
        "language": language,
        "options": { "partitioned": false },
        "autoupdate": false,
        "views": { "validate_doc_update": { "map": source, "reduce": "(" } },
    });
    match db
        .put(&[&id])
        .cost(Class::Write, 1)
        .json_body(&trial)
        .json::<Value>()
        .await
    {
        Err(error) => match rejection(&error).ok_or(error)? {
            _ if doc.get("validate_doc_update").is_none() => Ok(None),
            why if why.starts_with("Compilation of the reduce function") => Ok(None),
            why => {
                let detail = why
                    .split_once("view failed: ")
                    .map_or(why.as_str(), |(_, detail)| detail);
                Ok(Some(format!(
                    "its validate_doc_update does not compile: {detail}"
                )))
            }
        },
        Ok(written) => {
            delete(db, &id, written["rev"].as_str().unwrap_or_default()).await?;
            Ok(
                (!is_standard)
                    .then(|| format!("the server does not run the language {language:?}")),
            )
        }
    }
}
