use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use serde_json::value::RawValue;

use super::location::{SelectArgs, SourceArgs, database_name};
use super::output::OutputArgs;
use crate::archive::{self, Archive, Found, Revision, catalog};

/// Print one archived document, without restoring its database
///
/// It prints the revision that CouchDB would show, one line for each database that holds the id.
/// `-o json` gives every leaf revision, with the archive that it is in.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  timebox get --from s3://archives/couchdb order-81432 | jq .")]
pub struct Args {
    /// The document's id
    id: String,
    /// The database that it was in [default: all at the location]
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: Option<String>,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Hit<'a> {
    database: &'a str,
    archive: &'a str,
    revisions: Vec<&'a RawValue>,
}

pub async fn run(args: Args) -> Result<()> {
    let (store, collection) = args.source.open().await?;
    let selector = args.select.into();
    let archives = match &args.db {
        Some(db) => catalog::select(&store, db, &selector).await?,
        None => {
            let mut entries = catalog::list(&store, None).await?;
            let calendar = collection
                .as_ref()
                .map(|collection| &collection.policy.calendar);
            entries.retain(|entry| {
                calendar.is_none_or(|calendar| calendar.parse(&entry.database).is_some())
            });
            catalog::current(entries, &selector)?
        }
    };
    let found = archive::lookup(&archives, &args.id).await?;
    ensure!(
        !found.is_empty(),
        "{:?} is in none of the {} archives searched in {store}",
        args.id,
        archives.len()
    );

    let hits: Vec<Hit> = found.iter().map(hit).try_collect()?;
    args.output.print(&hits, || {
        let mut winners = Vec::new();
        for (_, merged) in &found.iter().chunk_by(|found| origin(found)) {
            winners.extend(archive::winner(&merged.collect_vec()));
        }
        let line = |(archive, winner): (&Archive, &Revision)| {
            let manifest = archive.manifest();
            let state = if winner.deleted {
                ", where it had been deleted"
            } else {
                ""
            };
            tracing::info!(
                "found in {}, archive {}{state}",
                manifest.database,
                manifest.id
            );
            String::from_utf8_lossy(&winner.json).into_owned()
        };
        winners.into_iter().map(line).join("\n")
    })
}

/// Archives of one origin would be merged by a restore.
fn origin(found: &Found) -> impl PartialEq {
    let manifest = found.archive.manifest();
    (&manifest.database, manifest.server.key(), &manifest.owner)
}

fn hit(found: &Found) -> serde_json::Result<Hit<'_>> {
    let manifest = found.archive.manifest();
    let revisions = found
        .revisions
        .iter()
        .map(|revision| serde_json::from_slice(&revision.json));
    Ok(Hit {
        database: &manifest.database,
        archive: &manifest.id,
        revisions: revisions.try_collect()?,
    })
}
