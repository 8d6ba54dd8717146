use std::io::{self, BufWriter};

use anyhow::Result;

use super::location::{SelectArgs, SourceArgs, database_name};
use super::output::with_progress;
use crate::archive::{self, Error, catalog};

/// Write an archived database to stdout in couchbackup's format
///
/// That format has no place for _security, _local documents or the database's settings.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  timebox export --from s3://archives/couchdb --db orders_2025_03 | gzip > orders.txt.gz"
)]
pub struct Args {
    /// The name that the database was archived under
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: String,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    select: SelectArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let (store, _) = args.source.open().await?;
    let archives = catalog::select(&store, &args.db, &args.select.into()).await?;
    let mut stdout = BufWriter::with_capacity(256 << 10, io::stdout());
    match with_progress(async |progress| archive::export(&archives, &mut stdout, progress).await)
        .await
    {
        Err(Error::Output(kind @ io::ErrorKind::BrokenPipe)) => Err(io::Error::from(kind).into()),
        outcome => Ok(outcome?),
    }
}
