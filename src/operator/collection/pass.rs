//! One pass over a collection.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use super::glance::Glance;
use super::jobs::Assignment;
use super::report::Report;
use super::{Schedule, Worker, budget};
use crate::lifecycle::design::Note;
use crate::lifecycle::{Error, EventKind, Findings, Rotation};
use crate::operator::connections::Connection;
use crate::operator::context::Peer;
use crate::operator::problem::Problem;
use crate::operator::world::{Collection, Entry, Key};
use crate::plan::{self, BoxState, Circumstances, Now, Plan, Policy, Standing};

/// The ConfigMap moves first. With many collections, their passes would otherwise delay it.
const AFTER_ROTATION: TimeDelta = TimeDelta::seconds(1);
const INDEX_POLL: Duration = Duration::from_secs(2);

/// What a pass found and did.
pub(super) struct Outcome {
    pub collection: Arc<Collection>,
    pub plan: Plan,
    pub findings: Findings,
    pub now: Now,
    /// The collections that claim some of the same names.
    pub rivals: Vec<Key>,
    pub publishing: Result<(), Problem>,
    glance: Option<Glance>,
}

impl Worker {
    pub(super) async fn reconcile(&mut self, entry: &Entry<Collection>) -> Schedule {
        let resolved = entry
            .spec
            .clone()
            .and_then(|collection| Ok((self.context.connection(&collection)?, collection)));
        let outcome = match resolved {
            // The account's worker wakes this one when it has signed in.
            Ok((None, _)) => return Schedule::default(),
            Ok((Some(connection), collection)) => {
                let outcome = self.pass(entry, &collection, &connection).await;
                if outcome.is_err() {
                    budget::withdraw(&self.context, &connection, &self.key);
                }
                outcome
            }
            Err(problem) => Err(problem),
        };
        match &outcome {
            Ok(outcome) => {
                for (name, error) in &outcome.findings.errors {
                    self.journal.failure(name, &error.into());
                }
            }
            Err(problem) => {
                self.journal.failure("", problem);
                // Through an outage, jobs retry and the ConfigMap moves on to a box that is prepared.
                if !problem.is_outage() {
                    self.jobs.cancel_all();
                }
                let is_suspended = entry
                    .spec
                    .as_ref()
                    .is_ok_and(|collection| collection.policy.suspend);
                if is_suspended
                    || matches!(
                        problem.reason,
                        "ClockBehind" | "NotGranted" | "NameConflict" | "AccountNotFound"
                    )
                {
                    self.jobs.cancel_all();
                    self.publisher.stop().await;
                }
            }
        }

        let report = Report {
            worker: self,
            generation: entry.generation(),
            outcome: &outcome,
        };
        let status = report.status();
        self.export(outcome.as_ref().ok(), &status);
        let is_reported = self.status.write(status).await;
        if is_reported && outcome.is_ok() {
            self.jobs.deleted.clear();
        }
        let has_failed = outcome.as_ref().map_or(true, |outcome| {
            outcome.publishing.is_err()
                || outcome
                    .findings
                    .errors
                    .values()
                    .any(|error| !error.is_budget_full())
        });
        self.failures = if has_failed || !is_reported {
            self.failures + 1
        } else {
            0
        };
        let mut schedule = outcome
            .map(|outcome| self.schedule(outcome))
            .unwrap_or_default();
        let retry = (self.failures > 0).then(|| self.context.backoff(self.failures, 1));
        schedule.after = [schedule.after, retry, self.jobs.next_retry()]
            .into_iter()
            .flatten()
            .min();
        schedule
    }

    async fn pass(
        &mut self,
        entry: &Entry<Collection>,
        collection: &Arc<Collection>,
        connection: &Arc<Connection>,
    ) -> Result<Outcome, Problem> {
        let (context, couch) = (self.context.clone(), &connection.couch);
        let calendar = &collection.policy.calendar;
        // Read before the boxes are, so that a change during the pass shows in the next glance.
        let names = couch.database_names().await?;
        let operator = context.now();
        let glance = Glance::take(collection, connection, &names, operator).await;
        self.observer
            .observe(couch, calendar, &names, calendar.slot_at(operator))
            .await?;
        let server = match collection.policy.retention {
            Some(_) => couch.time().await?,
            // Nothing expires here, so a proxy that drops `Date` need not stop rotation.
            None => couch.time().await.unwrap_or(operator),
        };
        let now = Now {
            operator: context.now(),
            server,
        };

        let peers = context.peers(connection);
        let rivals: Vec<_> = peers
            .iter()
            .filter(|peer| {
                peer.collection.key != self.key
                    && peer.collection.policy.calendar.overlaps(calendar)
            })
            .collect();
        let policy = &beside_rivals(collection, &rivals, &self.observer.boxes)?;
        self.warn_of_vanished(policy, operator).await;
        let mut circumstances = Circumstances {
            now,
            restores: context
                .world
                .read()
                .restored_databases(&self.key, now.operator),
            early: None,
            archive: None,
        };
        let design_files = match collection.object.config_map_name() {
            Some(name) => Some(
                context
                    .resolver
                    .design_docs(&self.key.namespace, name)
                    .await
                    .map_err(|error| error.to_string()),
            ),
            None => None,
        };
        let wants = context.wants(&peers);
        let events = self.events.clone();
        let rotation = Rotation {
            couch,
            server: &connection.server,
            policy,
            wants: &wants,
            design_files,
            clock: &context.settings.clock,
            events: &events,
        };
        let mut findings = Findings::default();
        let known = self.observer.boxes.len();
        rotation
            .provide(&mut self.observer, &circumstances, &mut findings)
            .await;
        if self.observer.boxes.len() != known || names != *connection.board.lock().names {
            context.connections.recount(&collection.account);
        }

        let plan = plan::plan(policy, &self.observer.boxes, &circumstances);
        if plan.clock_is_behind {
            let message = "the operator's clock is in a period that has already ended, so nothing is changed; correct the node's time";
            return Err(Problem::new("ClockBehind", message));
        }
        let publishing = match policy.suspend {
            true => {
                self.publisher.stop().await;
                Ok(())
            }
            false => {
                self.publisher
                    .publish(calendar, now.operator, plan.ready(&self.observer.boxes))
                    .await
            }
        };

        self.archive.resolve(&context, collection).await;
        circumstances.archive = self.archive.location();
        let offer = plan.offer(policy, &self.observer.boxes, &circumstances);
        let is_waiting = findings.errors.values().any(Error::is_budget_full);
        circumstances.early =
            budget::early_expiries(&context, connection, collection, &peers, offer, is_waiting)
                .await?;
        if context.outdated_crds().is_none() {
            rotation
                .tend(&mut self.observer, &circumstances, &mut findings)
                .await;
        }

        if context.sightings.post(collection, &self.observer.boxes) {
            context.connections.recount(&collection.account);
        }

        let plan = plan::plan(policy, &self.observer.boxes, &circumstances);
        let assignment = Assignment {
            context: context.clone(),
            uid: entry.raw.metadata.uid.clone(),
            collection: collection.clone(),
            connection: connection.clone(),
            store: self.archive.store(),
            events,
        };
        let may_start = self.archive.problem().is_none() && context.outdated_crds().is_none();
        self.jobs
            .align(assignment, &plan, &self.observer.boxes, may_start);
        let rivals = rivals
            .iter()
            .map(|rival| rival.collection.key.clone())
            .collect();
        Ok(Outcome {
            collection: collection.clone(),
            plan,
            findings,
            now,
            rivals,
            publishing,
            glance,
        })
    }

    /// An expired box is expected to go, and an earlier process may have deleted it.
    async fn warn_of_vanished(&self, policy: &Policy, now: DateTime<Utc>) {
        let retention = policy
            .retention
            .as_ref()
            .filter(|retention| retention.action.deletes());
        for name in self.publisher.published().await {
            let slot = policy.calendar.parse(&name);
            let Some(slot) = slot.filter(|&slot| self.observer.state(slot).is_none()) else {
                continue;
            };
            if retention.is_none_or(|retention| {
                now < plan::expiry(policy, slot, retention.min_keep)
                    || retention.holds.contains(&name)
            }) {
                self.events.emit(
                    EventKind::Vanished,
                    &name,
                    "was published and no longer exists; Timebox did not delete it",
                );
            }
        }
    }

    fn schedule(&self, outcome: Outcome) -> Schedule {
        let Outcome {
            collection,
            plan,
            findings,
            now,
            rivals,
            glance,
            ..
        } = outcome;
        let mut at = collection.policy.calendar.end(plan.current) + AFTER_ROTATION;
        let mut is_settled = findings.errors.is_empty()
            && findings.notes.is_empty()
            && rivals.is_empty()
            && self.archive.problem().is_none();
        for standing in &plan.standings {
            match *standing {
                Standing::InGrace { until } if until > now.operator => at = at.min(until),
                Standing::Retained { until } if until.is_none_or(|until| until > now.operator) => {}
                // The server's clock has yet to agree. It only gives whole seconds.
                Standing::InGrace { until } | Standing::Retained { until: Some(until) } => {
                    let late_by = (now.operator - until).max(TimeDelta::milliseconds(250));
                    at = at.min(now.operator + late_by);
                    is_settled = false;
                }
                Standing::Upcoming
                | Standing::Current
                | Standing::Held
                | Standing::Paused
                | Standing::Archived
                | Standing::Unmanaged { .. } => {}
                _ => is_settled = false,
            }
        }
        let is_building = findings
            .notes
            .iter()
            .any(|(note, _)| matches!(note, Note::Building { .. }));
        Schedule {
            at: Some(at),
            after: is_building.then_some(INDEX_POLL.min(self.context.settings.resync)),
            glance: glance
                .filter(|_| is_settled)
                .map(|glance| glance.expecting(&self.observer.boxes)),
        }
    }
}

/// Of two collections that claim the same names, the one that owns the newest box carries on, or
/// else the older one. It takes nothing over while the other exists, and the other does nothing.
fn beside_rivals(
    collection: &Collection,
    rivals: &[&Peer],
    boxes: &[BoxState],
) -> Result<Policy, Problem> {
    let claimants = || {
        rivals
            .iter()
            .map(|rival| &*rival.collection)
            .chain([collection])
    };
    let mut owners = boxes
        .iter()
        .rev()
        .filter_map(|state| state.marker.as_ref()?.owner.as_ref());
    let incumbent =
        owners.find_map(|owner| claimants().find(|claimant| claimant.policy.owner == *owner));
    let oldest = || claimants().min_by_key(|claimant| (claimant.policy.created, &claimant.key));
    if let Some(winner) = incumbent
        .or_else(oldest)
        .filter(|winner| winner.key != collection.key)
    {
        let message = format!(
            "TimeBoxedCollection {} has the same database names on this server, so this one does nothing; delete one of them, or make this one again with another prefix",
            winner.key
        );
        return Err(Problem::new("NameConflict", message));
    }
    let mut policy = collection.policy.clone();
    policy.adopt_existing &= rivals.is_empty();
    policy.adopt_from.retain(|owner| {
        rivals
            .iter()
            .all(|rival| rival.collection.policy.owner != *owner)
    });
    Ok(policy)
}
