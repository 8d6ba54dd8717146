//! A collection's retirements: background tasks, at most one for each box.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::budget;
use crate::lifecycle::{Error, Events, Retirement};
use crate::operator::connections::Connection;
use crate::operator::context::Context;
use crate::operator::events::Journal;
use crate::operator::problem::Problem;
use crate::operator::turnstile::Ticket;
use crate::operator::world::Collection;
use crate::plan::{Action, BoxState, Plan, Step};
use crate::progress::Progress;
use crate::store::Store;

/// Enough waiting at the account's turnstile that its order stays oldest first.
const MOST_QUEUED: usize = 4;
/// A retry can mean reading a whole database again, so the pause grows to about half an hour.
const LONGEST_PAUSE_IN_RESYNCS: u32 = 40;

/// What a retirement works with, as the pass that started it found it.
pub(super) struct Assignment {
    pub context: Arc<Context>,
    pub uid: Option<String>,
    pub collection: Arc<Collection>,
    pub connection: Arc<Connection>,
    pub store: Option<Store>,
    pub events: Events,
}

#[derive(Default)]
pub(super) struct Jobs {
    tasks: JoinSet<(String, Result<Ending, Error>)>,
    running: BTreeMap<String, Job>,
    setbacks: BTreeMap<String, Setback>,
    assignment: Option<Arc<Assignment>>,
    /// The boxes deleted since the last report, and where their archives are.
    pub deleted: Vec<(String, String)>,
}

struct Job {
    step: Step,
    cancel: CancellationToken,
    progress: Progress,
}

struct Setback {
    /// `None` if the box or the spec changed, which is nobody's fault.
    problem: Option<Problem>,
    count: u32,
    retry_at: Instant,
}

enum Ending {
    Deleted { archive: Option<String> },
    Kept,
}

impl Jobs {
    /// Starts the retirements that `plan` asks for, and cancels those that it no longer does.
    pub fn align(
        &mut self,
        assignment: Assignment,
        plan: &Plan,
        boxes: &[BoxState],
        may_start: bool,
    ) {
        let before = self.assignment.take();
        if before
            .as_ref()
            .is_some_and(|before| !before.is_like(&assignment))
        {
            self.cancel_all();
        }
        // An edit may well be the mend, so it earns a try at once.
        if before.is_some_and(|before| {
            !before.is_like(&assignment) || !Arc::ptr_eq(&before.collection, &assignment.collection)
        }) {
            self.setbacks
                .values_mut()
                .for_each(|setback| (setback.count, setback.retry_at) = (0, Instant::now()));
        }
        let assignment = self.assignment.insert(Arc::new(assignment)).clone();

        let due: Vec<_> = plan
            .actions
            .iter()
            .filter(|action| matches!(action.step, Step::Retire { .. }))
            .collect();
        // One failed read says nothing new about a box, and its job makes its own checks.
        let is_unread = |name: &String| {
            boxes
                .iter()
                .any(|state| state.name == *name && state.unreadable.is_some())
        };
        let is_due =
            |name: &String| due.iter().any(|action| action.name == *name) || is_unread(name);
        // A job that the budget asked for must not outlast that reason.
        let has_another_reason = |name: &String, job: &Job| {
            (due.iter()).any(|action| action.name == *name && action.step != job.step)
        };
        self.running
            .iter()
            .filter(|(name, job)| !is_due(name) || has_another_reason(name, job))
            .for_each(|(_, job)| job.cancel.cancel());
        self.setbacks.retain(|name, _| is_due(name));
        for action in due.iter().filter(|_| may_start) {
            let is_resting = self
                .setbacks
                .get(&action.name)
                .is_some_and(|setback| setback.retry_at > Instant::now());
            if self.running.len() >= MOST_QUEUED
                || self.running.contains_key(&action.name)
                || is_resting
            {
                continue;
            }
            let ticket = assignment
                .connection
                .turnstile
                .join(assignment.collection.policy.calendar.end(action.slot));
            let job = Job {
                step: action.step.clone(),
                cancel: CancellationToken::new(),
                progress: Progress::default(),
            };
            let (name, action) = (action.name.clone(), (*action).clone());
            let (assignment, cancel, progress) =
                (assignment.clone(), job.cancel.clone(), job.progress.clone());
            self.running.insert(name.clone(), job);
            let task = async move {
                let ending = assignment.retire(&action, ticket, &cancel, &progress).await;
                (name, ending)
            };
            self.tasks.spawn(task.in_current_span());
        }
    }

    pub fn cancel_all(&self) {
        self.running.values().for_each(|job| job.cancel.cancel());
    }

    /// The box of the next job to end. `None` if none is running.
    pub async fn next_ended(&mut self, context: &Context, journal: &Journal) -> Option<String> {
        let (name, ending) = self
            .tasks
            .join_next()
            .await?
            .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        self.running.remove(&name);
        let problem = match ending {
            Ok(ending) => {
                self.setbacks.remove(&name);
                if let Ending::Deleted {
                    archive: Some(location),
                } = ending
                {
                    self.deleted.push((name.clone(), location));
                }
                return Some(name);
            }
            Err(error @ (Error::Changed { .. } | Error::Withdrawn(_))) => {
                tracing::info!(database = name, "{error}");
                None
            }
            Err(error) => Some(Problem::from(error)),
        };
        problem
            .iter()
            .for_each(|problem| journal.failure(&name, &problem.clone().about(&name)));
        let count = self
            .setbacks
            .get(&name)
            .map_or(1, |setback| setback.count + 1);
        let retry_at = Instant::now() + context.backoff(count, LONGEST_PAUSE_IN_RESYNCS);
        self.setbacks.insert(
            name.clone(),
            Setback {
                problem,
                count,
                retry_at,
            },
        );
        Some(name)
    }

    pub fn next_retry(&self) -> Option<Duration> {
        let pauses = self
            .setbacks
            .values()
            .map(|setback| setback.retry_at.saturating_duration_since(Instant::now()));
        pauses.filter(|pause| !pause.is_zero()).min()
    }

    /// Why each box's last try failed. It stands until a try succeeds.
    pub fn problems(&self) -> impl Iterator<Item = (&String, &Problem)> {
        self.setbacks
            .iter()
            .filter_map(|(name, setback)| Some((name, setback.problem.as_ref()?)))
    }

    pub fn progress(&self) -> Vec<(String, Progress)> {
        self.running
            .iter()
            .map(|(name, job)| (name.clone(), job.progress.clone()))
            .collect()
    }
}

impl Assignment {
    /// Whether a job that began under `other` would do the same under this.
    fn is_like(&self, other: &Self) -> bool {
        let method = |of: &Self| {
            of.collection
                .policy
                .retention
                .as_ref()
                .map(|retention| (retention.action, retention.verify))
        };
        Arc::ptr_eq(&self.connection, &other.connection)
            && self.store == other.store
            && method(self) == method(other)
    }

    async fn retire(
        &self,
        Action { name, slot, step }: &Action,
        ticket: Ticket,
        cancel: &CancellationToken,
        progress: &Progress,
    ) -> Result<Ending, Error> {
        let db = self.connection.couch.database(name);
        let retirement = Retirement {
            db: &db,
            slot: *slot,
            may_be_early: *step == Step::Retire { early: true },
            store: self.store.as_ref(),
            authority: self,
            clock: &self.context.settings.clock,
            events: &self.events,
            progress,
        };
        let preparation = cancel.run_until_cancelled(async {
            ticket.turn().await;
            let lock = self.connection.server.lock_box(name).await;
            retirement.prepare().await.map(|cleared| (cleared, lock))
        });
        let Some((Some(cleared), _lock)) = preparation.await.transpose()? else {
            return Ok(Ending::Kept);
        };
        let _deleting = self
            .context
            .deleting
            .try_read()
            .map_err(|_| Error::Withdrawn("the operator is stopping".into()))?;
        cleared.delete().await?;
        budget::slot_freed(&self.context, &self.connection, &self.collection.account);
        Ok(Ending::Deleted {
            archive: self.store.as_ref().map(Store::to_string),
        })
    }
}
