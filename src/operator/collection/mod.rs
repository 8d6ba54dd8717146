//! A TimeBoxedCollection's worker: resolve, observe, plan, execute, report, and wait.

mod archive;
mod authority;
mod budget;
mod figures;
mod glance;
mod jobs;
mod pass;
mod publisher;
mod report;

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::future::OptionFuture;
pub use publisher::CONFIG_MAP_SUFFIX;
use tokio::time::sleep;

use self::archive::Archive;
use self::glance::Glance;
use self::jobs::Jobs;
use self::publisher::Publisher;
use super::context::{Context, RESYNCS_PER_FULL_CHECK};
use super::events::Journal;
use super::metrics::Figures;
use super::status::StatusWriter;
use super::world::{Collection, Entry, Key};
use crate::api::CollectionStatus;
use crate::lifecycle::{EventKind, Events, Observer};

struct Worker {
    context: Arc<Context>,
    key: Key,
    status: StatusWriter<CollectionStatus>,
    journal: Journal,
    events: Events,
    figures: Figures,
    publisher: Arc<Publisher>,
    observer: Observer,
    archive: Archive,
    jobs: Jobs,
    /// Passes in a row in which something failed.
    failures: u32,
}

/// When the next pass is due, if nothing wakes the worker first.
#[derive(Default)]
struct Schedule {
    /// By the clock: a rotation, or the end of a grace period.
    at: Option<DateTime<Utc>>,
    /// After a pause: a retry, or a poll.
    after: Option<Duration>,
    /// What to compare on each resync. Without it, each resync is a pass.
    glance: Option<Glance>,
}

pub async fn work(context: Arc<Context>, entry: Arc<Entry<Collection>>) {
    let journal = Journal::new(&context, &entry);
    let signals = entry.signals.clone();
    let publisher = Arc::new(Publisher::new(&context, &entry));
    let mut worker = Worker {
        key: entry.key.clone(),
        status: StatusWriter::new(&context, &entry),
        // A seal comes in the middle of a job, and changes the box's phase.
        events: journal.events(move |event| {
            if matches!(event.kind, EventKind::Sealed | EventKind::SealUnproven) {
                signals.wake.notify_one();
            }
        }),
        journal,
        figures: context.metrics.figures(),
        publisher: publisher.clone(),
        observer: Observer::default(),
        archive: Archive::default(),
        jobs: Jobs::default(),
        failures: 0,
        context,
    };
    // Side by side, so that a slow server never keeps the ConfigMap from moving.
    tokio::select! {
        () = publisher.follow() => {}
        () = worker.run() => {}
    }
}

impl Worker {
    async fn run(&mut self) {
        loop {
            let Some(entry) = self
                .context
                .world
                .read()
                .collections
                .get(&self.key)
                .cloned()
            else {
                return;
            };
            let schedule = self.reconcile(&entry).await;
            self.wait(&entry, schedule).await;
        }
    }

    async fn wait(&mut self, entry: &Entry<Collection>, schedule: Schedule) {
        let context = &*self.context;
        let routine = async {
            let Some(mut glance) = schedule.glance else {
                return sleep(context.resync()).await;
            };
            for _ in 0..RESYNCS_PER_FULL_CHECK {
                if glance.next_shows_change(context).await {
                    return;
                }
            }
        };
        tokio::select! {
            () = entry.signals.wake.notified() => {}
            Some(()) = OptionFuture::from(schedule.at.map(|at| context.settings.clock.sleep_until(at))) => {}
            Some(()) = OptionFuture::from(schedule.after.map(sleep)) => {}
            Some(name) = self.jobs.next_ended(context, &self.journal) => self.observer.forget(&name),
            Some(()) = self.archive.probed(&self.journal) => {}
            () = routine => {}
        }
    }
}
