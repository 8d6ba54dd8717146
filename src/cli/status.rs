use std::fmt;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use chrono::{DateTime, SubsecRound, Utc};
use indicatif::HumanCount;
use itertools::Itertools;
use serde::Serialize;

use super::collection::{Collection, CollectionArgs, FileArgs};
use super::connect::ServerArgs;
use super::output::{OutputArgs, table};
use super::survey::{self, Survey};
use crate::archive::catalog;
use crate::plan::{self, Phase, timestamp};

/// Show a collection's boxes, what happens to each next, and its archives
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  timebox status orders -n shop\n  \
                        timebox status -f manifests/ --url \"$COUCH_URL\"")]
pub struct Args {
    /// The collection [default: all in the namespace or the files]
    #[arg(conflicts_with = "collection")]
    name: Option<String>,
    /// Do not look in the bucket
    #[arg(long)]
    no_archives: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    collection: CollectionArgs,
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    collection: String,
    server: String,
    databases: usize,
    max_databases: u32,
    rotates_at: DateTime<Utc>,
    warnings: Vec<String>,
    boxes: Vec<BoxRow>,
    location: Option<String>,
    /// `None` if no bucket was read.
    archives: Option<Vec<ArchiveRow>>,
}

#[derive(Serialize)]
struct BoxRow {
    name: String,
    phase: Phase,
    documents: Option<u64>,
    bytes: Option<u64>,
    message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ArchiveRow {
    database: String,
    id: String,
    documents: Option<u64>,
    bytes: Option<u64>,
    archived_at: Option<DateTime<Utc>>,
    deleted_at: Option<DateTime<Utc>>,
    note: String,
}

pub async fn run(mut args: Args) -> Result<()> {
    args.collection.collection = args.name.take().or(args.collection.collection);
    let collections = args.collection.load_all(&args.files).await?;
    let accounts = collections.iter().map(|it| it.resource.account_key());
    ensure!(
        accounts.dedup().count() == 1
            || (args.files.files.is_empty() && !args.server.is_explicit()),
        "the collections use several accounts, and one URL is given; name one collection"
    );
    // What can be shown is shown, since this is what people run when something is wrong.
    let (mut reports, mut failures) = (Vec::new(), Vec::new());
    for collection in &collections {
        let outcome = async {
            let mut report = Report::of_server(collection, &args.server).await?;
            let has_bucket = report.location.is_some() && !args.no_archives;
            let archives = match has_bucket {
                true => archives(collection).await.map(Some),
                false => Ok(None),
            };
            let outcome = archives.map(|archives| report.archives = archives);
            reports.push(report);
            outcome
        };
        if let Err(error) = outcome.await {
            failures.push(format!("collection {}: {error:#}", collection.title()));
        }
    }
    if !reports.is_empty() {
        let result = serde_json::json!({ "collections": reports });
        args.output.print(&result, || reports.iter().join("\n\n"))?;
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

impl Report {
    async fn of_server(collection: &Collection, server: &ServerArgs) -> Result<Self> {
        let (policy, couch) = (&collection.policy, collection.connect(server).await?);
        let (names, now) = (couch.database_names().await?, survey::now(&couch).await?);
        let survey = Survey::take(collection, &couch, &names, now).await?;
        let states = &survey.observer.boxes;
        let plan = plan::plan(policy, states, &survey.circumstances);
        let reported = collection.resource.status.clone().unwrap_or_default();
        let boxes = states.iter().zip(&plan.standings).map(|(state, standing)| {
            let (info, phase) = (survey.observer.info(&state.name), standing.phase());
            // Only the operator knows what blocks a box that is on its way out.
            let mut by_operator = reported.boxes.iter().filter(|_| standing.is_retiring());
            let by_operator = by_operator.find(|it| it.name == state.name && it.phase == phase);
            BoxRow {
                name: state.name.clone(),
                phase,
                documents: info.map(|info| info.doc_count),
                bytes: info.map(|info| info.file_bytes),
                message: by_operator.map_or_else(
                    || plan::describe(policy, state, standing),
                    |it| it.message.clone(),
                ),
            }
        });

        let conditions = reported.conditions.iter().filter(|it| it.status != "True");
        let mut warnings =
            Vec::from_iter(conditions.map(|it| format!("not {}: {}", it.type_, it.message)));
        if policy.suspend {
            warnings.push("the collection is suspended, so none of this will happen".into());
        }
        if !plan.ready(states).any(|state| state.slot == plan.current) {
            let name = policy.calendar.name(plan.current);
            warnings.push(format!("the current box, {name}, is not ready"));
        }
        let idle = plan::idle_holds(policy, states, now.operator);
        if !idle.is_empty() {
            warnings.push(format!("these holds match no box: {}", idle.join(", ")));
        }
        Ok(Self {
            collection: collection.title(),
            server: couch.identity().url,
            databases: names.len(),
            max_databases: collection.budget(&couch),
            rotates_at: policy.calendar.end(plan.current),
            warnings,
            boxes: boxes.collect(),
            location: survey.circumstances.archive.clone(),
            archives: None,
        })
    }
}

async fn archives(collection: &Collection) -> Result<Vec<ArchiveRow>> {
    let calendar = &collection.policy.calendar;
    let store = collection.store().await?;
    let mut entries = catalog::list_where(&store, |name| calendar.parse(name).is_some()).await?;
    entries.sort_by_key(|entry| calendar.parse(&entry.database));
    let rows = entries.into_iter().map(|entry| {
        let manifest = entry.manifest();
        let owner = manifest.and_then(|manifest| manifest.owner.as_ref());
        ArchiveRow {
            documents: manifest.map(|manifest| manifest.totals.documents),
            bytes: manifest.map(|manifest| manifest.totals.stored_bytes),
            archived_at: manifest.map(|manifest| manifest.created_at.trunc_subsecs(0)),
            deleted_at: entry.deleted_at,
            note: match (&entry.archive, &entry.superseded_by, owner) {
                (Err(error), ..) => error.to_string(),
                (_, Some(id), _) => format!("Superseded by {id}"),
                (.., Some(owner)) if *owner != collection.policy.owner => format!("Of {owner}"),
                _ => String::new(),
            },
            database: entry.database,
            id: entry.id,
        }
    });
    Ok(rows.collect())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |n: Option<u64>| n.map_or("-".into(), |n| HumanCount(n).to_string());
        let size = |n: Option<u64>| n.map_or("-".into(), |n| ByteSize(n).to_string());
        let time = |at: Option<DateTime<Utc>>| at.map_or("-".into(), timestamp);
        let (databases, budget) = (self.databases, self.max_databases);
        writeln!(f, "Collection: {}", self.collection)?;
        writeln!(
            f,
            "Server:     {}, with {databases} of {budget} databases",
            self.server
        )?;
        writeln!(f, "Rotates at: {}", timestamp(self.rotates_at))?;
        for warning in &self.warnings {
            writeln!(f, "Warning:    {warning}")?;
        }
        let rows = self.boxes.iter().map(|it| {
            let (name, message) = (it.name.clone(), it.message.clone());
            [
                name,
                it.phase.to_string(),
                count(it.documents),
                size(it.bytes),
                message,
            ]
        });
        write!(
            f,
            "\n{}",
            table(&["BOX", "PHASE", "DOCUMENTS", "SIZE", "NEXT"], rows)
        )?;
        let Some((archives, location)) = self.archives.as_ref().zip(self.location.as_ref()) else {
            return Ok(());
        };
        if archives.is_empty() {
            return write!(f, "\n\nNo archives in {location}");
        }
        let header = [
            "DATABASE",
            "ARCHIVE",
            "DOCUMENTS",
            "SIZE",
            "ARCHIVED",
            "DELETED",
            "NOTE",
        ];
        let rows = archives.iter().map(|it| {
            [
                it.database.clone(),
                it.id.clone(),
                count(it.documents),
                size(it.bytes),
                time(it.archived_at),
                time(it.deleted_at),
                it.note.clone(),
            ]
        });
        write!(f, "\n\nArchives in {location}\n{}", table(&header, rows))
    }
}
