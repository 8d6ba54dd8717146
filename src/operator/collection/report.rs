//! Turns a pass into a status.

use std::cmp::Reverse;

use itertools::Itertools;

use super::Worker;
use super::pass::Outcome;
use crate::api::{BoxStatus, CollectionStatus};
use crate::calendar::Slot;
use crate::operator::problem::Problem;
use crate::operator::status::{Verdict, conditions, shorten};
use crate::plan::{BoxState, Phase, Standing, describe, idle_holds};

/// Enough for four years of months, and a status of a few kilobytes.
const MOST_BOXES: usize = 50;
/// Of the boxes that are gone, the newest stay in the list. `timebox ls` has them all.
const MOST_DELETED: usize = 6;
const OTHER_CONDITIONS: [&str; 4] = [
    "UpcomingReady",
    "DesignDocsApplied",
    "RetentionHealthy",
    "WithinBudget",
];

pub(super) struct Report<'a> {
    pub worker: &'a Worker,
    pub generation: i64,
    pub outcome: &'a Result<Outcome, Problem>,
}

impl Report<'_> {
    pub fn status(&self) -> CollectionStatus {
        let last = &self.worker.status.last;
        let outcome = match self.outcome {
            Ok(outcome) => outcome,
            Err(problem) => {
                let unknown = || {
                    Verdict::Unknown(Problem::new(
                        problem.reason,
                        "Not known while the collection is not ready",
                    ))
                };
                let others = OTHER_CONDITIONS.map(|kind| (kind, unknown())).into();
                let conditions = conditions(
                    Verdict::False(problem.clone()),
                    others,
                    self.generation,
                    &last.conditions,
                );
                return CollectionStatus {
                    observed_generation: self.generation,
                    conditions,
                    ..last.clone()
                };
            }
        };
        let view = View {
            worker: self.worker,
            outcome,
            boxes: &self.worker.observer.boxes,
        };
        let verdicts = [
            view.upcoming(),
            view.design_docs(),
            view.retention(),
            view.budget(),
        ];
        let mut others: Vec<_> = OTHER_CONDITIONS.into_iter().zip(verdicts).collect();
        if !outcome.rivals.is_empty() {
            let message = format!(
                "TimeBoxedCollection {} claims the same database names and is stopped; nothing is adopted until it is deleted",
                outcome.rivals.iter().join(", ")
            );
            others.push(("NameConflict", Verdict::True("NameConflict", message)));
        }
        let current = outcome.plan.current;
        CollectionStatus {
            observed_generation: self.generation,
            conditions: conditions(view.ready(), others, self.generation, &last.conditions),
            current: view.usable(current).ok(),
            next: view.usable(current + 1).ok(),
            rotates_at: Some(outcome.collection.policy.calendar.end(current)),
            box_count: view.boxes.len().try_into().ok(),
            boxes: view.list(),
        }
    }
}

struct View<'a> {
    worker: &'a Worker,
    outcome: &'a Outcome,
    boxes: &'a [BoxState],
}

impl View<'_> {
    /// The name of the box for `slot`, or why applications cannot use it.
    fn usable(&self, slot: Slot) -> Result<String, Problem> {
        let Outcome {
            collection,
            plan,
            findings,
            ..
        } = self.outcome;
        let name = collection.policy.calendar.name(slot);
        if plan.ready(self.boxes).any(|state| state.slot == slot) {
            return Ok(name);
        }
        let found = self.standings().find(|(state, _)| state.slot == slot);
        // After one box could not be created, the later ones are not tried.
        let error = findings.errors.get(&name).or(findings
            .errors
            .values()
            .find(|error| found.is_none() && error.is_budget_full()));
        let problem = match (error, found) {
            (Some(error), _) => error.into(),
            (_, Some((state, standing @ Standing::Unmanaged { .. }))) => Problem::new(
                "BoxUnmanaged",
                describe(&collection.policy, state, standing),
            ),
            _ if collection.policy.suspend => Problem::new(
                "Suspended",
                "it is not provisioned, and the collection is suspended",
            ),
            _ => Problem::new("Provisioning", "it is not provisioned yet"),
        };
        Err(problem.about(name))
    }

    fn ready(&self) -> Verdict {
        match self
            .usable(self.outcome.plan.current)
            .and_then(|name| self.outcome.publishing.clone().map(|()| name))
        {
            Ok(name) if self.outcome.collection.policy.suspend => Verdict::True(
                "Suspended",
                format!("{name} is ready, but the collection is suspended and will not rotate"),
            ),
            Ok(name) => Verdict::True("Provisioned", format!("{name} is ready")),
            Err(problem) => Verdict::False(problem),
        }
    }

    fn upcoming(&self) -> Verdict {
        let ahead = i64::from(self.outcome.collection.policy.create_ahead);
        let problems =
            (1..=ahead).filter_map(|ahead| self.usable(self.outcome.plan.current + ahead).err());
        Verdict::unless(problems, "Provisioned", "The upcoming boxes are ready")
    }

    fn design_docs(&self) -> Verdict {
        let findings = &self.outcome.findings;
        let failed = self
            .standings()
            .filter(|(state, _)| state.slot >= self.outcome.plan.current);
        let errors = failed.filter_map(|(state, _)| {
            Some(Problem::from(findings.errors.get(&state.name)?).about(&state.name))
        });
        // One fault usually shows in every box, and each is worth naming once.
        let notes: Vec<_> = findings
            .notes
            .iter()
            .dedup_by(|one, other| one.0 == other.0)
            .collect();
        let message = notes
            .iter()
            .map(|(note, name)| format!("{name}: {note}"))
            .join(". ");
        let notes = notes
            .first()
            .map(|(note, _)| Problem::new(note.reason(), message));
        Verdict::unless(
            notes.into_iter().chain(errors),
            "Applied",
            "Design docs and _security are up to date",
        )
    }

    fn retention(&self) -> Verdict {
        let Outcome {
            collection,
            plan,
            now,
            ..
        } = self.outcome;
        let (policy, archive) = (&collection.policy, &self.worker.archive);
        let past = self
            .standings()
            .filter(|(state, _)| state.slot < plan.current);
        let stuck = past.filter_map(|(state, _)| Some(self.trouble(state)?.about(&state.name)));
        let holds = idle_holds(policy, self.boxes, now.operator)
            .into_iter()
            .map(|hold| {
                Problem::new(
                    "HoldMatchesNothing",
                    format!(
                        "the hold {hold} matches no box of this collection; correct it or remove it"
                    ),
                )
            });
        let outdated = self.worker.context.outdated_crds();
        let problems: Vec<_> = outdated
            .into_iter()
            .chain(archive.problem())
            .chain(stuck)
            .chain(holds)
            .collect();
        match &policy.retention {
            _ if problems.is_empty() && policy.suspend => {
                Verdict::True("Suspended", "The collection is suspended".into())
            }
            _ if problems.is_empty() && archive.is_untried() => Verdict::Unknown(Problem::new(
                "Probing",
                "Checking that the archive can be written and read",
            )),
            None => Verdict::unless(problems, "NoRetention", "Every box is kept"),
            Some(retention) if retention.paused => {
                Verdict::unless(problems, "Paused", "Retention is paused")
            }
            Some(_) => Verdict::unless(
                problems,
                "Healthy",
                "Nothing keeps a box from retiring when it is due",
            ),
        }
    }

    fn budget(&self) -> Verdict {
        let full = self
            .outcome
            .findings
            .errors
            .values()
            .filter(|error| error.is_budget_full());
        Verdict::unless(
            full.map(Problem::from),
            "WithinBudget",
            "Every box that is due has a slot",
        )
    }

    fn standings(&self) -> impl Iterator<Item = (&BoxState, &Standing)> {
        self.boxes.iter().zip(&self.outcome.plan.standings)
    }

    fn trouble(&self, state: &BoxState) -> Option<Problem> {
        let job = || {
            self.worker
                .jobs
                .problems()
                .find(|(name, _)| **name == state.name)
                .map(|(_, problem)| problem.clone())
        };
        let unreadable = || {
            state
                .unreadable
                .as_ref()
                .map(|why| Problem::new("BoxUnreadable", why))
        };
        self.outcome
            .findings
            .errors
            .get(&state.name)
            .map(Problem::from)
            .or_else(job)
            .or_else(unreadable)
    }

    /// Oldest first. When there are too many, those that need attention and those nearest to now.
    fn list(&self) -> Vec<BoxStatus> {
        let (policy, current) = (&self.outcome.collection.policy, self.outcome.plan.current);
        let blocker = self
            .worker
            .context
            .outdated_crds()
            .or(self.worker.archive.problem());
        let existing = self.standings().map(|(state, standing)| {
            let is_due = matches!(standing, Standing::Due { .. });
            let trouble = self
                .trouble(state)
                .filter(|_| state.unreadable.is_none())
                .or(blocker.clone().filter(|_| is_due));
            let rank = (
                trouble.is_none() && standing.phase() != Phase::Archiving,
                state.slot.0.abs_diff(current.0),
            );
            let mut message = describe(policy, state, standing);
            message.extend(trouble.map(|problem| format!("; blocked: {problem}")));
            let rank = if state.slot == current {
                (false, 0)
            } else {
                rank
            };
            (
                rank,
                state.slot,
                BoxStatus {
                    name: state.name.clone(),
                    phase: standing.phase(),
                    message: shorten(message),
                },
            )
        });
        let existing = existing
            .sorted_by_key(|(rank, ..)| *rank)
            .take(MOST_BOXES)
            .map(|(_, slot, status)| (slot, status));

        let just_deleted = self
            .worker
            .jobs
            .deleted
            .iter()
            .map(|(name, location)| BoxStatus {
                name: name.clone(),
                phase: Phase::Archived,
                message: format!("Deleted; a TimeBoxRestore can bring it back from {location}"),
            });
        let listed = self
            .worker
            .status
            .last
            .boxes
            .iter()
            .filter(|status| status.message.starts_with("Deleted;"))
            .cloned();
        let deleted = just_deleted
            .chain(listed)
            .filter_map(|status| Some((policy.calendar.parse(&status.name)?, status)));
        let deleted = deleted
            .filter(|(slot, _)| self.worker.observer.state(*slot).is_none())
            .unique_by(|(slot, _)| *slot);
        let deleted = deleted
            .sorted_by_key(|(slot, _)| Reverse(*slot))
            .take(MOST_DELETED);
        existing
            .chain(deleted)
            .sorted_by_key(|(slot, _)| *slot)
            .map(|(_, status)| status)
            .collect()
    }
}
