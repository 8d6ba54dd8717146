use std::fmt::Write;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use itertools::Itertools;

use super::collection::{CollectionArgs, FileArgs, connect};
use super::connect::ServerArgs;
use super::output::{OutputArgs, with_progress};
use crate::api::CouchAccount;
use crate::doctor::{Doctor, Report, Thresholds, Unchecked};

const EXAMPLES: &str = "Examples:
  timebox doctor --url https://admin:secret@couchdb.example:6984
  timebox doctor --collection orders --strict -o json";
/// The JSON has the rest.
const LINES_SHOWN: usize = 10;

/// Check a server or a collection for what CouchDB handles badly. Changes nothing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Check only this database; may be repeated
    #[arg(long, value_name = "NAME")]
    db: Vec<String>,
    /// Exit non-zero if anything is found, or cannot be checked
    #[arg(long)]
    strict: bool,
    /// The most documents to read from one database
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(4..=100_000))]
    sample: u32,
    /// The most databases to look into, largest first
    #[arg(long, value_name = "N", default_value_t = 200)]
    examine: usize,
    /// The budget [default: the account's, or the server's own cap]
    #[arg(long, value_name = "N")]
    max_databases: Option<u32>,
    /// The number of documents from which a database should be boxed
    #[arg(long, value_name = "N", default_value_t = 5_000_000)]
    large_database_docs: u64,
    /// The size from which a database should be boxed
    #[arg(long, value_name = "SIZE", default_value = "10GB")]
    large_database: ByteSize,
    /// The size above which a shard is too large
    #[arg(long, value_name = "SIZE", default_value = "10GB")]
    large_shard: ByteSize,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    collection: CollectionArgs,
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let collection = args.collection.load_from(&args.files).await?;
    let couch = connect(collection.as_ref(), &args.server).await?;
    let budget = match &collection {
        Some(collection) => collection.budget(&couch),
        None => CouchAccount::new("", Default::default()).max_databases(&couch),
    };
    let doctor = Doctor {
        couch: &couch,
        calendar: collection.as_ref().map(|it| &it.policy.calendar),
        only: &args.db,
        budget: args.max_databases.unwrap_or(budget),
        sample: args.sample as usize,
        most_examined: args.examine,
        thresholds: Thresholds {
            database_documents: args.large_database_docs,
            database_bytes: args.large_database.as_u64(),
            shard_bytes: args.large_shard.as_u64(),
        },
    };
    let report = with_progress(async |progress| doctor.examine(progress).await).await?;
    args.output.print(&report, || text(&report))?;
    let counts = |check: &&Unchecked| args.strict || !check.is_refused;
    let failed = report.unchecked.iter().filter(counts).count();
    ensure!(failed == 0, "checks that could not be made: {failed}");
    ensure!(
        !args.strict || report.findings.is_empty(),
        "findings: {}",
        report.findings.len()
    );
    Ok(())
}

fn text(report: &Report) -> String {
    let mut text = String::new();
    let mut section = |title: &str, lines: Vec<String>, remedy: Option<&str>| {
        if lines.is_empty() {
            return;
        }
        let more = lines.len().checked_sub(LINES_SHOWN + 1);
        let more = more.map(|more| format!("and {} more, which -o json lists", more + 1));
        let remedy = remedy.map(|remedy| format!("Remedy: {remedy}"));
        let lines = lines
            .into_iter()
            .take(LINES_SHOWN)
            .chain(more)
            .chain(remedy);
        let _ = write!(text, "{title}\n  {}\n\n", lines.format("\n  "));
    };
    for findings in report.findings.chunk_by(|a, b| a.check == b.check) {
        let lines = findings.iter().map(|finding| match &finding.database {
            Some(database) => format!("{database}: {}", finding.evidence),
            None => finding.evidence.clone(),
        });
        section(
            findings[0].check.title(),
            lines.collect(),
            Some(findings[0].remedy),
        );
    }
    let sampled = report.sampled.iter();
    let sampled =
        sampled.map(|it| format!("{}: {} of {} documents", it.database, it.read, it.documents));
    section(
        "Only sampled (--sample reads more)",
        sampled.collect(),
        None,
    );
    let unchecked = report
        .unchecked
        .iter()
        .map(|it| format!("{}: {}", it.what, it.cause));
    section("Not checked", unchecked.collect(), None);
    let (found, examined, all) = (report.findings.len(), report.examined, report.databases);
    let rest = if examined < all {
        ", largest first (--examine looks into more)"
    } else {
        ""
    };
    text + &format!("Findings: {found}. Databases examined: {examined} of {all}{rest}.")
}
