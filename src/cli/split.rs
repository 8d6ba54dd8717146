use std::io::{BufWriter, Write};

use anyhow::{Result, bail, ensure};
use regex::Regex;
use tokio::signal::unix::{SignalKind, signal};

use super::collection::{CollectionArgs, FileArgs};
use super::connect::ServerArgs;
use super::output::{OutputArgs, table, with_progress};
use super::query::{WindowArgs, load, open};
use crate::query::FieldPath;
use crate::split::{Report, Rule, Split, Tally};

const EXAMPLES: &str = r"Examples:
  timebox split --collection orders --db orders --time-field placed_at --dry-run
  timebox split --collection orders --db orders --time-field placed_at --since 2026
  timebox split -f readings.yaml --db readings --id-pattern ':(\d{13})'";

/// Copy one large database into a collection's boxes. It never changes the source
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("rule").required(true))]
pub struct Args {
    /// The database to split
    #[arg(long, value_name = "SOURCE")]
    db: String,
    /// The field that holds a document's time, such as order.placed_at
    #[arg(long, group = "rule", value_name = "PATH")]
    time_field: Option<FieldPath>,
    /// A regular expression whose groups find the time in a document's id
    #[arg(long, group = "rule", value_name = "REGEX")]
    id_pattern: Option<Regex>,
    #[command(flatten)]
    window: WindowArgs,
    /// Print how many documents each box would get, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Copy and compare only what changed since the last run, as for a cutover
    #[arg(long)]
    changes_only: bool,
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
    let loaded = load(&args.collection, &args.files).await?;
    let window = args.window.read(&loaded.policy.calendar)?;
    let collection = open(&loaded, &args.server).await?;
    let rule = args
        .time_field
        .map(Rule::Field)
        .or(args.id_pattern.map(Rule::Id));
    let split = Split {
        budget: loaded.budget(&collection.couch),
        source: collection.couch.background().database(&args.db),
        rule: rule.expect("clap requires one"),
        collection,
        window,
        dry_run: args.dry_run,
        changes_only: args.changes_only,
    };
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let stop = async {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    };
    let report = with_progress(async |progress| split.run(stop, progress).await).await?;

    let mut out = BufWriter::new(std::io::stdout());
    let printed = match args.output.is_json() {
        true => serde_json::to_writer_pretty(&mut out, &report)
            .map_err(|error| std::io::Error::from(error).into()),
        false => print(&mut out, &report, args.dry_run),
    };
    let printed = printed.and_then(|()| Ok(writeln!(out).and_then(|()| out.flush())?));
    // A reader that has stopped reading must not turn a failure into a success.
    verdict(&report).and(printed)
}

fn verdict(report: &Report) -> Result<()> {
    ensure!(
        report.obstacles.is_empty(),
        "the split cannot go on:\n  {}",
        report.obstacles.join("\n  ")
    );
    let faults = [
        (
            report.untimed_count,
            "have no usable time, and are in no box",
            "give them one, or move them by hand",
        ),
        (
            report.difference_count,
            "differ between the source and the boxes",
            "the list says what to do",
        ),
        (
            report.behind,
            "were written to the source after the comparison",
            "stop its writers and run again with --changes-only",
        ),
    ];
    let faults = faults.iter().filter(|(count, ..)| *count > 0);
    match faults
        .map(|(count, what, remedy)| format!("documents that {what}: {count}; {remedy}"))
        .collect::<Vec<_>>()
    {
        faults if faults.is_empty() => Ok(()),
        faults => bail!("{}", faults.join("\n       ")),
    }
}

fn print(out: &mut impl Write, report: &Report, dry_run: bool) -> Result<()> {
    let is_plan = dry_run || !report.obstacles.is_empty();
    let row = |(name, tally): (&String, &Tally)| {
        let counts = [
            tally.documents,
            tally.tombstones,
            tally.copied,
            tally.moved_out,
        ];
        let notes = [(tally.is_new, "new"), (tally.is_pinned, "pinned")];
        let notes: Vec<_> = notes
            .iter()
            .filter_map(|(is, note)| is.then_some(*note))
            .collect();
        [name.clone()]
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain([notes.join(", ")])
    };
    let (copied, moved) = if is_plan {
        ("TO COPY", "TO MOVE OUT")
    } else {
        ("COPIED", "MOVED OUT")
    };
    if !report.boxes.is_empty() {
        let header = ["BOX", "DOCUMENTS", "TOMBSTONES", copied, moved, "NOTE"];
        writeln!(out, "{}\n", table(&header, report.boxes.iter().map(row)))?;
    }
    for problem in report.problems.read() {
        writeln!(out, "{}", problem?)?;
    }
    for (count, what) in [
        (report.untimed_count, "Without a usable time"),
        (report.outside_window, "Outside --since and --until"),
        (
            report.tombstones_without_box,
            "Tombstones not copied, since nothing is left of their time",
        ),
        (
            report.newer_in_boxes,
            "Edited in their box since they were copied",
        ),
    ] {
        if count > 0 {
            writeln!(out, "{what}: {count}")?;
        }
    }
    for note in &report.notes {
        writeln!(out, "Note: {note}")?;
    }
    if report.boxes.values().any(|tally| tally.is_pinned) {
        writeln!(
            out,
            "A pinned box is past retention. It stays until you run `timebox release --db BOX`, after the cutover."
        )?;
    }
    let conclusion = match (report.complete, report.changes_only) {
        _ if dry_run => "This was a dry run, and nothing was written.",
        (true, true) => "The boxes have every change since the last run.",
        (true, false) => "The boxes match the source.",
        (false, _) => "The boxes do not have all of the source.",
    };
    Ok(write!(out, "{conclusion}")?)
}
