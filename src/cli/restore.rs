use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanCount;
use serde_json::json;

use super::collection::{self, Collection};
use super::connect::ServerArgs;
use super::location::{SelectArgs, SourceArgs, database_name};
use super::output::{OutputArgs, with_progress};
use crate::couch::Database;
use crate::lifecycle::restore::{self, Done, Outcome, Restoration};
use crate::marker::Pin;

/// Restore a database from its archives, or from a couchbackup file
///
/// The database is created if it is absent, and refused if it holds other data. An interrupted
/// run carries on where it stopped. A restored box does not retire until `timebox release`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  timebox restore --from s3://archives/couchdb --db orders_2025_03
  timebox restore --from ./archives --db orders_2025_03 --as orders_audit
  timebox restore --file orders.txt.gz --db orders")]
pub struct Args {
    /// The name that the database was archived under; with --file, the name to give it
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: String,
    /// Restore it under this name
    #[arg(long = "as", value_name = "NAME", value_parser = database_name)]
    new_name: Option<String>,
    /// A couchbackup file, plain, gzip or zstd, or - for stdin
    #[arg(long, value_name = "BACKUP", conflicts_with_all = ["from", "new_name", "archive", "server", "owner"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    couch: ServerArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let name = args.new_name.as_ref().unwrap_or(&args.db);
    let outcome = match &args.file {
        Some(file) => {
            let input = open(file)?;
            let db = target(
                args.source.collection.load().await?.as_ref(),
                &args.couch,
                name,
            )
            .await?;
            with_progress(async |progress| restore::from_file(input, &db, progress).await).await?
        }
        None => {
            let (store, collection) = args.source.open().await?;
            let db = target(collection.as_ref(), &args.couch, name).await?;
            let owner = collection.map(|collection| collection.policy.owner);
            // A box that was never archived can be pinned too.
            let may_exist = owner.as_ref().filter(|_| *name == args.db);
            match (
                Restoration::find(&store, &args.db, args.select.into()).await,
                may_exist,
            ) {
                (Err(_), Some(owner)) if restore::pin_existing(&db, owner, Pin::Cli).await? => {
                    Outcome::still_existed()
                }
                (found, _) => {
                    let found = found?;
                    with_progress(async |progress| found.run(&db, owner, Pin::Cli, progress).await)
                        .await?
                }
            }
        }
    };
    outcome
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let mut result = json!(outcome);
    result["database"] = json!(name);
    args.output.print(&result, || describe(name, &outcome))
}

fn open(file: &Path) -> Result<Box<dyn Read + Send>> {
    if file == "-" {
        return Ok(Box::new(std::io::stdin()));
    }
    let opened = std::fs::File::open(file);
    Ok(Box::new(opened.with_context(|| {
        format!("cannot open {}", file.display())
    })?))
}

async fn target(
    collection: Option<&Collection>,
    server: &ServerArgs,
    name: &str,
) -> Result<Database> {
    let couch = collection::connect(collection, server).await?;
    if let Some(budget) = collection.map(|collection| collection.budget(&couch)) {
        let names = couch.database_names().await?;
        ensure!(
            names.contains(name) || names.len() < budget as usize,
            "the server holds {} databases, and its budget is {budget}; raise spec.budget.maxDatabases, or restore to another server",
            names.len()
        );
    }
    Ok(couch.database(name))
}

fn describe(name: &str, outcome: &Outcome) -> String {
    let revisions = HumanCount(outcome.revisions);
    let done = match outcome.result {
        Done::Restored if outcome.archives.is_empty() => {
            return format!("{name} is restored: {revisions} revisions");
        }
        Done::Restored => {
            format!("{name} is restored, and matches its archive: {revisions} revisions")
        }
        Done::AlreadyRestored => format!("{name} was already restored"),
        Done::StillExisted => format!("{name} still exists, so it was only unsealed and pinned"),
    };
    format!("{done}\nIt will not retire until `timebox release --db '{name}'`.")
}
