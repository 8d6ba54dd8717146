//! Copies one large database into a collection's boxes, and never changes it.
//!
//! A run is a few rounds: the first covers every document, and each later one what changed during
//! the one before. A round compares the source's revisions with the boxes', plans what differs,
//! writes it, and compares again. It keeps no account of its progress, so any rerun resumes.

mod boxes;
mod changes;
mod compare;
mod copy;
mod holdings;
mod prepare;
mod report;
mod round;
mod route;
mod rule;
mod sorted;
mod survey;

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::archive::{self, IDS_PER_LOOKUP, entries_of};
use crate::calendar::{Calendar, Slot, Window};
use crate::couch::{self, Database, DatabaseInfo};
use crate::lifecycle::{self, design};
use crate::progress::Progress;
use crate::query::Collection;
use prepare::Touched;
pub use report::{Fault, Problem, Problems, Report, Tally};
pub use rule::Rule;

/// A source that is still being written to is never caught up with.
const MOST_ROUNDS: usize = 4;
/// With more problems than this, the next run compares everything again.
const MOST_PROBLEMS_REMEMBERED: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Couch(#[from] couch::Error),
    #[error(transparent)]
    Archive(#[from] archive::Error),
    #[error(transparent)]
    Lifecycle(#[from] lifecycle::Error),
    #[error("{0}")]
    Obstacle(String),
    #[error(
        "the documents' times fall into more than {0} periods; check --time-field or --id-pattern, or give --since and --until"
    )]
    TooManyBoxes(usize),
    #[error("interrupted; run the same command again to carry on")]
    Interrupted,
}

impl Error {
    fn no_database(database: &Database) -> Self {
        archive::Error::NoDatabase(database.name().to_owned()).into()
    }
}

pub struct Split<'a> {
    pub collection: Collection<'a>,
    /// The most databases that the server may hold.
    pub budget: u32,
    pub source: Database,
    pub rule: Rule,
    pub window: Window,
    pub dry_run: bool,
    /// Look only at what changed since the last run, if that can be told.
    pub changes_only: bool,
}

impl Split<'_> {
    /// When `stop` resolves, it puts the boxes' validators back and ends.
    pub async fn run(
        &self,
        stop: impl Future<Output = ()>,
        progress: &Progress,
    ) -> Result<Report, Error> {
        let mut touched = Touched::default();
        let outcome = tokio::select! {
            outcome = self.rounds(&mut touched, progress) => outcome,
            () = stop => Err(Error::Interrupted),
        };
        for (_, database) in self
            .databases(touched.now)
            .iter()
            .filter(|_| outcome.is_err())
        {
            let ended = design::end_exemption(database).await;
            if let Some(error) = ended.err().filter(|error| !error.is_not_found()) {
                tracing::warn!(
                    "this user stays exempt from the boxes' validators until the split is run again: {error}"
                );
                break;
            }
        }
        outcome
    }

    async fn rounds(&self, touched: &mut Touched, progress: &Progress) -> Result<Report, Error> {
        let source = self.source.info().await?;
        let source = source.ok_or_else(|| Error::no_database(&self.source))?;
        let mut boxes = self.observe().await?;
        self.check(&source, &boxes)?;
        // A run that was killed may have left these exempt.
        let unfinished = boxes
            .filled()
            .filter(|(_, record)| !record.complete && record.source == self.source.name());
        touched.before = unfinished.map(|(state, _)| state.slot).collect();
        for (_, database) in self
            .databases(touched.before.clone())
            .iter()
            .filter(|_| !self.dry_run)
        {
            design::end_exemption(database).await?;
        }

        let checkpoint = self
            .checkpoint(&boxes, &source)
            .filter(|_| self.changes_only);
        let mut report = Report {
            changes_only: checkpoint.is_some(),
            ..Report::default()
        };
        let mut changes = self
            .list(
                &source,
                checkpoint.as_ref().map(|it| it.seq.as_str()),
                progress,
            )
            .await?;
        for ids in checkpoint
            .iter()
            .flat_map(|it| it.open.chunks(IDS_PER_LOOKUP))
        {
            changes.open.extend(entries_of(&self.source, ids).await?);
        }
        loop {
            self.round(
                &changes,
                &source,
                &boxes,
                &mut touched.now,
                &mut report,
                progress,
            )
            .await?;
            if self.dry_run || !report.obstacles.is_empty() {
                return summed_up(report, false);
            }
            let later = self
                .list(&source, Some(&changes.listing.last_seq), progress)
                .await?;
            if report.rounds == MOST_ROUNDS || later.count()? == 0 {
                break;
            }
            report.problems.forget(later.entries())?;
            (changes, boxes) = (later, self.observe().await?);
        }

        progress.start("finishing", None);
        let seq = changes.listing.last_seq;
        let (mut flawed, mut open) = (BTreeSet::new(), Vec::new());
        for problem in report.problems.read() {
            let problem = problem?;
            flawed.extend(problem.database().map(String::from));
            open.extend((open.len() <= MOST_PROBLEMS_REMEMBERED).then_some(problem.id));
        }
        let checkpoint = (open.len() <= MOST_PROBLEMS_REMEMBERED).then(|| (seq.clone(), open));
        report
            .notes
            .extend(self.close(&source, touched, &flawed, checkpoint).await?);
        // Last of all, so that the verdict covers every write that came before it.
        report.behind = self.list(&source, Some(&seq), progress).await?.count()?;
        summed_up(report, true)
    }

    /// Refuses what is wrong whatever the documents hold, before they are read.
    fn check(&self, source: &DatabaseInfo, boxes: &boxes::Boxes) -> Result<(), Error> {
        let (name, rule) = (self.source.name(), self.rule.to_string());
        let other_rule = boxes
            .filled()
            .find(|(_, record)| record.source == name && record.rule != rule);
        let layout = self.collection.policy.partitioned;
        Err(Error::Obstacle(if self.calendar().parse(name).is_some() {
            format!(
                "{name} is itself a box of this collection; split it into a collection with another prefix"
            )
        } else if layout.is_some_and(|partitioned| partitioned != source.partitioned) {
            let partitioned = source.partitioned;
            format!(
                "the boxes must be partitioned as {name} is, or its ids and views would change their meaning; set database.partitioned: {partitioned}"
            )
        } else if let Some((state, record)) = other_rule {
            format!(
                "{} was filled from {name} with {}; give that again, or delete the boxes that it made",
                state.name, record.rule
            )
        } else {
            return Ok(());
        }))
    }

    fn calendar(&self) -> &Calendar {
        &self.collection.policy.calendar
    }

    fn current(&self) -> Slot {
        self.calendar().slot_at(self.collection.now)
    }

    fn database(&self, slot: Slot) -> Database {
        let couch = self.collection.couch.background();
        couch.database(&self.calendar().name(slot))
    }
}

fn summed_up(mut report: Report, has_finished: bool) -> Result<Report, Error> {
    for problem in report.problems.read() {
        match problem?.is_untimed() {
            true => report.untimed_count += 1,
            false => report.difference_count += 1,
        }
    }
    report.notes = report.notes.into_iter().unique().collect();
    report.complete =
        has_finished && report.untimed_count + report.difference_count + report.behind == 0;
    Ok(report)
}
