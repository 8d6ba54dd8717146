//! Makes a box refuse writes while it retires.
//!
//! A seal only narrows the race with writers: some writes land after it, and any admin can remove
//! it. The recheck before the delete carries the safety.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::shards::shards;
use crate::couch::{Class, Database, Error};
use crate::marker::{PROBE_PREFIX, SEAL_ID, SEAL_KEY};

const REFUSAL: &str = "This database has expired, and Timebox has sealed it against writes.";
const ATTEMPTS: usize = 3;
/// In milliseconds, for each write of the seal's key.
const PAUSES_BEFORE_LOOKS: [[u64; 2]; 2] = [[0, 100], [400, 1500]];
/// More conflicting revisions of the seal than replication could plausibly leave.
const MOST_CONFLICTS: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Seal {
    /// Whether every shard refused a write, with the seal's own message.
    pub is_proven: bool,
    /// By how much the seal and its probes raised the database's count of documents.
    pub new_documents: u64,
    /// Whether some copy of a shard accepted a probe.
    pub let_probe_in: bool,
}

/// The server's answer to one document.
#[derive(Default, Deserialize)]
struct Written {
    rev: Option<String>,
    reason: Option<String>,
}

impl Written {
    fn new_documents(&self) -> u64 {
        self.rev
            .as_ref()
            .is_some_and(|rev| rev.starts_with("1-"))
            .into()
    }
}

#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "_rev")]
    rev: String,
    #[serde(default)]
    validate_doc_update: Value,
}

pub async fn seal(db: &Database, partitioned: bool) -> Result<Seal, Error> {
    let validator = if set_key(db).await? {
        validator_on_key()
    } else {
        validator_on_name(db)
    };
    let mut seal = Seal::default();
    for attempt in 0..ATTEMPTS {
        let stored = stored(db).await?;
        let is_written = stored
            .as_ref()
            .is_some_and(|doc| doc.validate_doc_update == *validator);
        // A shard can go on using a stale list of validators until a design doc changes again.
        if !is_written || attempt > 0 {
            let doc = json!({
                "language": "javascript",
                "options": { "partitioned": false },
                "autoupdate": false,
                "validate_doc_update": validator,
            });
            seal.new_documents += write(db, doc, stored).await?.new_documents();
        }
        let answers = probe_every_shard(db, partitioned).await?;
        seal.new_documents += answers.iter().map(Written::new_documents).sum::<u64>();
        seal.let_probe_in |= answers.iter().any(|answer| answer.rev.is_some());
        seal.is_proven = answers
            .iter()
            .all(|answer| answer.reason.as_deref() == Some(REFUSAL));
        if seal.is_proven {
            break;
        }
    }
    Ok(seal)
}

/// Says whether the server keeps it. One miss does not show that it does not: a copy that has yet
/// to take the write may have answered, or somebody may have written `_security` just after.
async fn set_key(db: &Database) -> Result<bool, Error> {
    for pauses in PAUSES_BEFORE_LOOKS {
        let mut security = db.security().await?;
        if security.0.contains_key(SEAL_KEY) {
            return Ok(true);
        }
        security.0.insert(SEAL_KEY.into(), true.into());
        db.set_security(&security).await?;
        for pause in pauses {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            if db.security().await?.0.contains_key(SEAL_KEY) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Does nothing to a box that is not sealed. Says whether there was a seal.
pub async fn unseal(db: &Database) -> Result<bool, Error> {
    let mut was_sealed = false;
    // The key goes last, because it is what shows a half-finished unsealing to the planner.
    for _ in 0..MOST_CONFLICTS {
        let Some(stored) = stored(db).await? else {
            break;
        };
        write(db, json!({ "_deleted": true }), Some(stored)).await?;
        was_sealed = true;
    }
    let security = db.security().await?;
    if security.0.contains_key(SEAL_KEY) {
        db.set_security(&security.without_seal()).await?;
        was_sealed = true;
    }
    Ok(was_sealed)
}

/// Whether the database lacks even a tombstone of the seal, so that one will add to its count.
pub async fn was_never_sealed(db: &Database) -> Result<bool, Error> {
    match db
        .get(&[SEAL_ID])
        .cost(Class::Read, 1)
        .json::<Stored>()
        .await
    {
        Err(error) if error.is_not_found() => {
            Ok(error.refusal().is_some_and(|it| it.reason == "missing"))
        }
        stored => stored.map(|_| false),
    }
}

/// Whether the seal is still as it was written.
pub async fn is_sealed(db: &Database) -> Result<bool, Error> {
    Ok(match stored(db).await? {
        Some(doc) if doc.validate_doc_update == *validator_on_key() => {
            db.security().await?.0.contains_key(SEAL_KEY)
        }
        Some(doc) => doc.validate_doc_update == *validator_on_name(db),
        None => false,
    })
}

/// `_security` never replicates, so a replica that receives this design doc stays writable.
fn validator_on_key() -> String {
    validator(&format!("security && security.{SEAL_KEY}"))
}

/// For a server that drops unknown `_security` keys. It spares replicas with another name.
fn validator_on_name(db: &Database) -> String {
    validator(&format!("user.db === {}", json!(db.name())))
}

fn validator(condition: &str) -> String {
    let refusal = json!({ "forbidden": REFUSAL });
    format!("function (doc, old, user, security) {{ if ({condition}) throw({refusal}); }}")
}

async fn stored(db: &Database) -> Result<Option<Stored>, Error> {
    db.get(&[SEAL_ID]).cost(Class::Read, 1).optional().await
}

async fn write(db: &Database, mut doc: Value, over: Option<Stored>) -> Result<Written, Error> {
    if let Some(stored) = over {
        doc["_rev"] = stored.rev.into();
    }
    match db
        .put(&[SEAL_ID])
        .cost(Class::Write, 1)
        .json_body(&doc)
        .json()
        .await
    {
        // A retry meets its own first attempt. Both callers look again afterwards.
        Err(error) if error.status() == Some(409) => Ok(Written::default()),
        written => written,
    }
}

/// Tries to write a tombstone to each shard, which is all that an open one would keep. A shard
/// that gave no answer has an empty one.
async fn probe_every_shard(db: &Database, partitioned: bool) -> Result<Vec<Written>, Error> {
    let shards = shards(db).await?;
    let keys = shards
        .iter()
        .filter_map(|shard| shard.key(|n| format!("{PROBE_PREFIX}{n}")));
    let ids = keys.map(|key| if partitioned { format!("{key}:0") } else { key });
    let probes = Vec::from_iter(ids.map(|id| json!({ "_id": id, "_deleted": true })));
    let mut answers = Vec::new();
    for batch in probes.chunks(db.couch().batch_size(Class::Write, shards.len())) {
        let request = db.post(&["_bulk_docs"]).cost(Class::Write, batch.len());
        match request
            .json_body(&json!({ "docs": batch }))
            .json::<Vec<_>>()
            .await
        {
            Ok(rows) => answers.extend(rows),
            // One of the application's validators is broken, and fails every write.
            Err(error) if error.status() == Some(500) => break,
            Err(error) => return Err(error),
        }
    }
    answers.resize_with(shards.len(), Written::default);
    Ok(answers)
}
