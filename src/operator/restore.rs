//! A TimeBoxRestore's worker: brings a box back, and keeps it until the restore ends.

use std::sync::Arc;
use std::time::Duration;

use chrono::SubsecRound;
use futures::future::OptionFuture;

use super::connections::Connection;
use super::context::Context;
use super::events::Journal;
use super::metrics::Figures;
use super::problem::Problem;
use super::status::{StatusWriter, Verdict, conditions};
use super::world::{Collection, Entry, Key, Restore, find};
use crate::api::{RestorePhase, RestoreStatus};
use crate::couch::Database;
use crate::lifecycle::EventKind;
use crate::lifecycle::restore::{Restoration, Selector, pin_existing};
use crate::marker::Pin;
use crate::plan::timestamp;
use crate::progress::Progress;
use crate::store::Store;

/// Each report is a write to Kubernetes.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// A retry can mean reading a whole archive again.
const LONGEST_PAUSE_IN_RESYNCS: u32 = 8;

const CATALOG_PATIENCE: Duration = Duration::from_secs(10);

struct Reporter {
    /// What the box lacks. `None` until this process has looked.
    caveats: Option<Vec<String>>,
    context: Arc<Context>,
    status: StatusWriter<RestoreStatus>,
    figures: Figures,
}

pub async fn work(context: Arc<Context>, entry: Arc<Entry<Restore>>) {
    let (key, journal) = (entry.key.clone(), Journal::new(&context, &entry));
    let status = StatusWriter::new(&context, &entry);
    let mut reporter = Reporter {
        caveats: None,
        context: context.clone(),
        status,
        figures: context.metrics.figures(),
    };
    let mut failures = 0;
    loop {
        let Some(entry) = context.world.read().restores.get(&key).cloned() else {
            return;
        };
        let ends_at = entry
            .spec
            .as_ref()
            .ok()
            .and_then(|restore| restore.ends_at)
            .filter(|&end| end > context.now());
        let attempt = async {
            let went_well = reconcile(&context, &entry, &journal, &mut reporter).await;
            failures = if went_well { 0 } else { failures + 1 };
            let pause = if went_well {
                context.resync()
            } else {
                context.backoff(failures, LONGEST_PAUSE_IN_RESYNCS)
            };
            tokio::time::sleep(pause).await;
        };
        // An edit cuts a restore short. It carries on from its last finished part.
        tokio::select! {
            () = attempt => {}
            () = entry.signals.wake.notified() => failures = 0,
            Some(()) = OptionFuture::from(ends_at.map(|end| context.settings.clock.sleep_until(end))) => {}
        }
    }
}

/// Says whether all went well.
async fn reconcile(
    context: &Context,
    entry: &Entry<Restore>,
    journal: &Journal,
    reporter: &mut Reporter,
) -> bool {
    let (phase, verdict) = match advance(context, entry, journal, reporter).await {
        // The account's worker wakes this one when it has signed in.
        Ok(None) => return true,
        Ok(Some(reached)) => reached,
        Err(problem) => {
            journal.failure("", &problem);
            (reporter.status.last.phase, Verdict::False(problem))
        }
    };
    let went_well = matches!(verdict, Verdict::True(..));
    reporter
        .report(entry, phase, verdict, &Progress::default())
        .await
        && went_well
}

async fn advance(
    context: &Context,
    entry: &Entry<Restore>,
    journal: &Journal,
    reporter: &mut Reporter,
) -> Result<Option<(RestorePhase, Verdict)>, Problem> {
    let restore = entry.spec.clone()?;
    let name = &restore.object.spec.database;
    // Ready, so that one left in Git does not make its application look unhealthy for ever.
    if let Some(end) = restore.ends_at.filter(|&end| end <= context.now()) {
        let message = format!(
            "The ttl ran out at {}, so {name} retires as usual",
            timestamp(end)
        );
        return Ok(Some((RestorePhase::Ended, Verdict::True("Ended", message))));
    }
    let collection = find(
        &context.world.read().collections,
        &restore.collection,
        "CollectionNotFound",
    )?;
    restore.object.slot(&collection.policy.calendar)?;
    if collection.policy.suspend {
        return Err(Problem::new(
            "Suspended",
            format!("TimeBoxedCollection {} is suspended", collection.key),
        ));
    }
    let Some(connection) = context.connection(&collection)? else {
        return Ok(None);
    };

    let job = Job {
        context,
        key: &entry.key,
        restore: &restore,
        collection: &collection,
        connection: &connection,
        progress: Progress::default(),
    };
    let events = journal.events(|_| ());
    let mut running = std::pin::pin!(job.run());
    let written = loop {
        let report = async {
            tokio::time::sleep(PROGRESS_INTERVAL.min(context.settings.resync)).await;
            if !job.progress.stage().name.is_empty() {
                let verdict = Verdict::False(Problem::new(
                    "Restoring",
                    format!("{name} is being restored"),
                ));
                reporter
                    .report(entry, RestorePhase::Restoring, verdict, &job.progress)
                    .await;
            }
        };
        tokio::select! {
            outcome = &mut running => break outcome?,
            () = report => {}
        }
    };
    let was_written = written.is_some();
    if was_written || reporter.status.last.phase != RestorePhase::Restored {
        let what = if was_written {
            "was restored, and matches its archive"
        } else {
            "exists, and is pinned"
        };
        events.emit(EventKind::Restored, name, what);
        context.connections.recount(&collection.account);
    }
    if was_written || reporter.caveats.is_none() {
        let caveats = match written {
            Some(warnings) => warnings,
            None => job.unused_archives().await,
        };
        for caveat in &caveats {
            events.emit(
                EventKind::RestoreIncomplete,
                name,
                format_args!("is ready, but {caveat}"),
            );
        }
        reporter.caveats = Some(caveats);
    }
    let until = restore
        .ends_at
        .map_or("this resource is removed".into(), timestamp);
    let mut message = format!("{name} is ready, and kept until {until}");
    message.extend(
        reporter
            .caveats
            .iter()
            .flatten()
            .map(|caveat| format!("; but {caveat}")),
    );
    Ok(Some((
        RestorePhase::Restored,
        Verdict::True("Restored", message),
    )))
}

struct Job<'a> {
    context: &'a Context,
    key: &'a Key,
    restore: &'a Restore,
    collection: &'a Collection,
    connection: &'a Connection,
    progress: Progress,
}

impl Job<'_> {
    /// What could not be brought back as it was. `None` if the box exists, and was only pinned.
    async fn run(&self) -> Result<Option<Vec<String>>, Problem> {
        let Self {
            context,
            connection,
            ..
        } = self;
        let (db, owner) = (self.database(), &self.collection.policy.owner);
        let pin = Pin::Resource {
            name: self.key.name.clone(),
        };
        // A retirement that holds the lock is cancelled by the collection's next pass.
        let _lock = connection.server.lock_box(db.name()).await;
        if pin_existing(&db, owner, pin.clone()).await? {
            return Ok(None);
        }
        let restoration = self.find().await?;
        let wants = context.wants(&context.peers(connection));
        connection
            .server
            .create(&db, restoration.create_options(&db), &wants)
            .await?;
        let outcome = restoration
            .run(&db, Some(owner.clone()), pin, &self.progress)
            .await?;
        Ok(Some(outcome.warnings))
    }

    /// A box that exists may be one that an application recreated, without the archived month in
    /// it. Pinning must work without the store, so a failure here is passed over.
    async fn unused_archives(&self) -> Vec<String> {
        let look = async {
            let outcome = self
                .find()
                .await
                .ok()?
                .still_existed(&self.database())
                .await;
            Some(outcome.ok()?.warnings)
        };
        tokio::time::timeout(CATALOG_PATIENCE, look)
            .await
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    async fn find(&self) -> Result<Restoration, Problem> {
        let (restore, collection) = (&self.restore.object, self.collection);
        let s3 = restore.s3().or(collection.object.s3()).ok_or_else(|| {
            let message = format!(
                "TimeBoxedCollection {} has no archive; say where it is in spec.from",
                collection.key
            );
            Problem::new("InvalidSpec", message)
        })?;
        let store = Store::s3(self.context.resolver.s3(&self.key.namespace, s3).await?).await?;
        let select = restore.spec.select.clone().unwrap_or_default();
        let selector = Selector {
            server: select.server,
            owner: select.owner,
            archive: select.archive,
        };
        Ok(Restoration::find(&store, &restore.spec.database, selector).await?)
    }

    fn database(&self) -> Database {
        self.connection
            .couch
            .database(&self.restore.object.spec.database)
    }
}

impl Reporter {
    async fn report(
        &mut self,
        entry: &Entry<Restore>,
        phase: RestorePhase,
        ready: Verdict,
        progress: &Progress,
    ) -> bool {
        let restore = entry.spec.clone().ok();
        let stage = Some(progress.stage()).filter(|stage| !stage.name.is_empty());
        let status = RestoreStatus {
            observed_generation: entry.generation(),
            conditions: conditions(
                ready,
                Vec::new(),
                entry.generation(),
                &self.status.last.conditions,
            ),
            phase,
            stage: stage.map(|stage| stage.name.to_owned()),
            revisions_done: stage.map(|stage| stage.done),
            revisions_total: stage.and_then(|stage| stage.total),
            ends_at: restore
                .as_ref()
                .and_then(|restore| restore.ends_at)
                .map(|end| end.trunc_subsecs(0)),
        };
        if let Some(restore) = restore.as_ref().filter(|_| phase != self.status.last.phase) {
            self.context
                .world
                .read()
                .wake_collections(|key, _| *key == restore.collection);
        }
        let (key, conditions, progress) = (
            entry.key.clone(),
            status.conditions.clone(),
            progress.clone(),
        );
        self.figures.set(move |scrape| {
            scrape.conditions("TimeBoxRestore", &key, &conditions);
            if let Some(restore) = &restore {
                scrape.job(
                    &restore.collection,
                    &restore.object.spec.database,
                    &progress,
                );
            }
        });
        self.status.write(status).await
    }
}
