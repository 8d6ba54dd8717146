use anyhow::Result;
use bytesize::ByteSize;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::location::{SourceArgs, database_name};
use super::output::{OutputArgs, table};
use crate::archive::catalog::{self, Entry};
use crate::archive::{Error, Manifest};
use crate::plan::timestamp;

const COLUMNS: [&str; 8] = [
    "DATABASE",
    "ARCHIVE",
    "CREATED",
    "DOCUMENTS",
    "SIZE",
    "SERVER",
    "OWNER",
    "STATE",
];

/// List the archives at a location
#[derive(clap::Args)]
#[command(after_help = "Example:\n  timebox ls --from s3://archives/couchdb")]
pub struct Args {
    /// Only the archives of this database
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: Option<String>,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let (store, collection) = args.source.open().await?;
    let mut entries = catalog::list(&store, args.db.as_deref()).await?;
    if let Some(collection) = collection {
        entries.retain(|entry| collection.policy.calendar.parse(&entry.database).is_some());
    }
    for error in entries
        .iter()
        .filter_map(|entry| entry.archive.as_ref().err())
    {
        tracing::warn!("{error}");
    }
    let result: Vec<Value> = entries.iter().map(as_json).collect();
    args.output.print(&result, || match entries.is_empty() {
        true => format!("No archives found in {store}."),
        false => table(&COLUMNS, entries.iter().map(row)),
    })
}

fn row(entry: &Entry) -> [String; 8] {
    let cell = |text: fn(&Manifest) -> Option<String>| {
        entry.manifest().and_then(text).unwrap_or("-".into())
    };
    let state = match (&entry.archive, &entry.superseded_by, entry.deleted_at) {
        (_, Some(id), _) => format!("superseded by {id}"),
        (Err(Error::NewerFormat { .. }), ..) => "needs a newer Timebox".into(),
        (Err(_), ..) => "damaged".into(),
        (.., Some(time)) => format!("database deleted {}", timestamp(time)),
        _ => "archived".into(),
    };
    [
        entry.database.clone(),
        entry.id.clone(),
        cell(|it| Some(timestamp(it.created_at))),
        cell(|it| Some(HumanCount(it.totals.documents).to_string())),
        cell(|it| Some(ByteSize(it.totals.stored_bytes).to_string())),
        cell(|it| Some(it.server.url.clone())),
        cell(|it| it.owner.as_ref().map(ToString::to_string)),
        state,
    ]
}

fn as_json(entry: &Entry) -> Value {
    let mut json = match &entry.archive {
        Ok(archive) => summary(archive.manifest()),
        Err(error) => {
            json!({ "database": entry.database, "id": entry.id, "error": error.to_string() })
        }
    };
    json["supersededBy"] = json!(entry.superseded_by);
    json["deletedAt"] = json!(entry.deleted_at);
    json
}

/// A manifest for scripts, without its lists of objects.
pub(super) fn summary(manifest: &Manifest) -> Value {
    json!({
        "database": manifest.database,
        "id": manifest.id,
        "createdAt": manifest.created_at,
        "server": manifest.server,
        "owner": manifest.owner,
        "period": manifest.period,
        "totals": manifest.totals,
        "omissions": manifest.omissions,
        "supersedes": manifest.supersedes,
    })
}

/// A manifest for people.
pub(super) fn describe(Manifest { id, totals, .. }: &Manifest) -> String {
    format!(
        "archive {id}, {} documents, {} revisions, {}",
        HumanCount(totals.documents),
        HumanCount(totals.revisions),
        ByteSize(totals.stored_bytes)
    )
}
