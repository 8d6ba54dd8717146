use anyhow::{Result, ensure};
use itertools::Itertools;

use super::collection;
use super::connect::ServerArgs;
use super::location::{SelectArgs, SourceArgs, database_name};
use super::ls;
use super::output::{OutputArgs, with_progress};
use crate::archive::{self, catalog};

/// Read a database's archives back, and check every object in them
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  timebox verify --from s3://archives/couchdb --db orders_2025_03 --live"
)]
pub struct Args {
    /// The name that the database was archived under
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: String,
    /// Also check that the database holds exactly what the archive does
    #[arg(long)]
    live: bool,
    /// With --live, compare with the database of this name
    #[arg(long = "as", value_name = "NAME", value_parser = database_name, requires = "live")]
    live_name: Option<String>,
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
    let (store, collection) = args.source.open().await?;
    let archives = catalog::find(&store, &args.db, &args.select.into()).await?;
    let manifests = || archives.iter().map(|archive| archive.manifest());
    let mut live = None;
    if args.live {
        ensure!(
            archives.len() == 1,
            "--live compares with one archive, and {} has several; choose with --archive: {}",
            args.db,
            manifests().map(|manifest| &manifest.id).join(", ")
        );
        let couch = collection::connect(collection.as_ref(), &args.couch).await?;
        live = Some(couch.database(args.live_name.as_ref().unwrap_or(&args.db)));
    }
    with_progress(async |progress| {
        for archive in &archives {
            archive::verify(archive, progress).await?;
            if let Some(db) = &live {
                archive::verify_live(archive, db, progress).await?;
            }
        }
        anyhow::Ok(())
    })
    .await?;
    let verdict = if args.live {
        "is whole, and matches the database"
    } else {
        "is whole"
    };
    args.output
        .print(&manifests().map(ls::summary).collect_vec(), || {
            manifests()
                .map(|manifest| {
                    format!(
                        "The archive of {} {verdict}: {}",
                        args.db,
                        ls::describe(manifest)
                    )
                })
                .join("\n")
        })
}
