//! Lets one user past a box's validators, while they go on checking everybody else.
//!
//! A validator judges a new write. It would refuse history that it has never seen, such as a
//! document that is already at its third revision. The seal is never touched.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::source::listed;
use crate::couch::{Class, Database, Error};
use crate::marker::is_own_record;

const VALIDATOR: &str = "validate_doc_update";
/// Holds the validator meanwhile, as a CommonJS module, so that a crash cannot lose it.
const KEPT: &str = "timebox_validator";
const EXPORT: &str = "module.exports = ";

/// Exempts the user that `db` is reached as. Says whether there was a validator to exempt it from.
pub async fn exempt(db: &Database) -> Result<bool, Error> {
    #[derive(Deserialize)]
    struct Session {
        #[serde(rename = "userCtx")]
        user: Value,
    }

    let mut has_validator = false;
    for (id, mut doc) in listed(db).await? {
        reinstate(&mut doc);
        let is_javascript = doc.get("language").is_none_or(|name| name == "javascript");
        let source = doc.get(VALIDATOR).and_then(Value::as_str);
        let Some(source) = source.filter(|_| is_javascript && !is_own_record(&id, false)) else {
            continue;
        };
        doc.insert(KEPT.into(), format!("{EXPORT}{source}").into());
        let session: Session = db.couch().get(&["_session"]).json().await?;
        // Without a name, every anonymous writer would be exempt as well.
        let name = &session.user["name"];
        if name.is_string() {
            doc[VALIDATOR] = Value::String(format!(
                "function (doc, old, user) {{ if (user.name !== {name}) require('{KEPT}').apply(this, arguments); }}"
            ));
            put(db, &id, &doc).await?;
            has_validator = true;
        }
    }
    Ok(has_validator)
}

/// Ends an exemption, whichever process began it.
pub async fn end_exemption(db: &Database) -> Result<(), Error> {
    for (id, mut doc) in listed(db).await? {
        if reinstate(&mut doc) {
            put(db, &id, &doc).await?;
        }
    }
    Ok(())
}

/// Makes a design doc what it was before an exemption, and says whether it had one.
pub(super) fn reinstate(doc: &mut Map<String, Value>) -> bool {
    let kept = doc.get(KEPT).and_then(Value::as_str);
    let Some(source) = kept
        .and_then(|kept| kept.strip_prefix(EXPORT))
        .map(Value::from)
    else {
        return false;
    };
    doc.shift_remove(KEPT);
    // Somebody may have written a newer validator meanwhile.
    let is_ours =
        |validator: &&mut Value| validator.as_str().is_some_and(|text| text.contains(KEPT));
    if let Some(validator) = doc.get_mut(VALIDATOR).filter(is_ours) {
        *validator = source;
    }
    true
}

async fn put(db: &Database, id: &str, doc: &Map<String, Value>) -> Result<(), Error> {
    let request = db.put(&[id]).cost(Class::Write, 1).json_body(doc);
    request.json::<IgnoredAny>().await.map(drop)
}
