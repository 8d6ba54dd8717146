use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use chrono::{DateTime, Utc};
use itertools::Itertools;
use serde::Serialize;

use super::collection::{Collection, CollectionArgs, FileArgs};
use super::connect::ServerArgs;
use super::output::{OutputArgs, table};
use super::survey::{self, AccountArgs, Survey, only_one};
use crate::clock::Clock;
use crate::couch::Couch;
use crate::lifecycle::design::Note;
use crate::lifecycle::{EventKind, Events, Findings, Rotation, Server};
use crate::plan::{self, Now, Publication, Want, timestamp};

const INDEX_POLL: Duration = Duration::from_secs(2);

/// Create the boxes that are due, once and with no cluster
///
/// Each gets its design docs and _security, as from the operator. Nothing is created over the
/// budget, and nothing is sealed, archived or deleted.
#[derive(clap::Args)]
#[command(
    mut_arg("files", |files| files.required(true)),
    after_help = "Example:\n  timebox provision -f manifests/ --url http://admin:password@localhost:5984"
)]
pub struct Args {
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    account: AccountArgs,
    #[command(flatten)]
    collection: CollectionArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    collection: String,
    current: Option<String>,
    next: Option<String>,
    rotates_at: DateTime<Utc>,
    created: Vec<String>,
    problems: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let groups = args.account.groups(&args.collection, &args.files)?;
    let all = &only_one(&groups)?.collections;
    let chosen = all.iter().filter(|it| args.collection.chooses(it));
    for collection in chosen.clone() {
        if let Some(Err(why)) = collection.design_files().await {
            bail!("collection {}: {why}", collection.title());
        }
    }
    let couch = all[0].connect(&args.server).await?;
    let now = survey::now(&couch).await?;
    // A collection that is not chosen still has its claim on the free slots.
    let wants =
        (all.iter()).flat_map(|it| plan::wants(&it.policy, it.budget(&couch), now.operator));
    let (wants, server) = (wants.collect_vec(), Server::default());

    let mut reports = Vec::new();
    for collection in chosen {
        reports.push(provide(collection, &couch, &server, &wants, now).await?);
    }
    let result = serde_json::json!({ "collections": reports });
    let printed = args.output.print(&result, || {
        let header = ["COLLECTION", "CURRENT", "NEXT", "ROTATES AT", "CREATED"];
        table(&header, reports.iter().map(Report::row))
    });
    // A closed pipe ends quietly, and so must not hide a failure.
    let problems = reports.iter().flat_map(|it| &it.problems).join("\n");
    ensure!(problems.is_empty(), "{problems}");
    printed
}

async fn provide(
    collection: &Collection,
    couch: &Couch,
    server: &Server,
    wants: &[Want],
    now: Now,
) -> Result<Report> {
    let policy = &collection.policy;
    if policy.suspend {
        tracing::warn!("{} is suspended, so it is left alone", collection.title());
    }
    let created = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let events = Events::new({
        let created = created.clone();
        move |event| {
            tracing::info!("{}", event.note);
            if event.kind == EventKind::Created {
                created.lock().push(event.database);
            }
        }
    });
    let rotation = Rotation {
        couch,
        server,
        policy,
        wants,
        design_files: collection.design_files().await,
        clock: &Clock::default(),
        events: &events,
    };
    let mut has_said_why = false;
    let (survey, findings) = loop {
        let names = couch.database_names().await?;
        let mut survey = Survey::take(collection, couch, &names, now).await?;
        let mut findings = Findings::default();
        let (observer, circumstances) = (&mut survey.observer, &survey.circumstances);
        rotation
            .provide(observer, circumstances, &mut findings)
            .await;
        // No later pass will come to swap in an index that is still being built.
        let mut notes = findings.notes.iter();
        let Some((note, name)) = notes.find(|(it, _)| matches!(it, Note::Building { .. })) else {
            break (survey, findings);
        };
        if !std::mem::replace(&mut has_said_why, true) {
            tracing::info!("{name}: {note}");
        }
        tokio::time::sleep(INDEX_POLL).await;
    };

    let boxes = &survey.observer.boxes;
    let plan = plan::plan(policy, boxes, &survey.circumstances);
    let errors = findings.errors.iter();
    let mut problems = Vec::from_iter(errors.map(|(name, error)| format!("{name}: {error}")));
    for (note, name) in &findings.notes {
        match note {
            Note::Invalid { .. } | Note::SourceMissing(_) => {
                problems.push(format!("{name}: {note}"))
            }
            _ => tracing::warn!("{name}: {note}"),
        }
    }
    for (state, standing) in boxes.iter().zip(&plan.standings) {
        if state.slot >= plan.current && !standing.is_owned() && !policy.suspend {
            let why = plan::describe(policy, state, standing);
            problems.push(format!("{}: {why}", state.name));
        }
    }
    let ready = plan.ready(boxes).map(|it| (it.slot, it.name.clone()));
    let publication = Publication::at(now.operator, &policy.calendar, &ready.collect());
    Ok(Report {
        collection: collection.title(),
        current: publication.current,
        next: publication.next,
        rotates_at: publication.rotates_at,
        created: std::mem::take(&mut created.lock()),
        problems,
    })
}

impl Report {
    fn row(&self) -> [String; 5] {
        let name = |name: &Option<String>| name.as_deref().unwrap_or("<none>").to_owned();
        [
            self.collection.clone(),
            name(&self.current),
            name(&self.next),
            timestamp(self.rotates_at),
            self.created.len().to_string(),
        ]
    }
}
