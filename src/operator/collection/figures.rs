//! Turns a pass into metrics.

use chrono::{DateTime, Utc};

use super::Worker;
use super::pass::Outcome;
use crate::api::CollectionStatus;
use crate::operator::metrics::{self, Metric};
use crate::plan::{Phase, Standing};

const BY_PHASE: [Metric; 3] = [metrics::BOXES, metrics::DOCUMENTS, metrics::BYTES];

impl Worker {
    /// `outcome` is `None` after a pass that failed, when nothing is known of the boxes.
    pub(super) fn export(&self, outcome: Option<&Outcome>, status: &CollectionStatus) {
        let sums =
            outcome.map(|outcome| Phase::ALL.map(|phase| (phase, self.sums(outcome, phase))));
        let due_since = outcome.and_then(|outcome| self.due_since(outcome));
        let (key, clock, jobs) = (
            self.key.clone(),
            self.context.settings.clock.clone(),
            self.jobs.progress(),
        );
        let (conditions, rotates_at) = (status.conditions.clone(), status.rotates_at);
        self.figures.set(move |scrape| {
            let (labels, now) = (metrics::labels(&key, "collection", &[]), clock.now());
            scrape.conditions("TimeBoxedCollection", &key, &conditions);
            for (phase, sums) in sums.iter().flatten() {
                let labels = metrics::labels(&key, "collection", &[("phase", phase.as_str())]);
                for (metric, sum) in BY_PHASE.into_iter().zip(sums) {
                    scrape.gauge(metric, &labels, *sum as f64);
                }
            }
            if let Some(at) = rotates_at {
                scrape.gauge(metrics::ROTATION, &labels, (at - now).as_seconds_f64());
            }
            let overdue = due_since.map_or(0.0, |since| (now - since).as_seconds_f64());
            scrape.gauge(metrics::OVERDUE, &labels, overdue);
            for (database, progress) in &jobs {
                scrape.job(&key, database, progress);
            }
        });
    }

    /// The values of [`BY_PHASE`].
    fn sums(&self, outcome: &Outcome, phase: Phase) -> [u64; 3] {
        let boxes = self.observer.boxes.iter().zip(&outcome.plan.standings);
        let in_phase = boxes.filter(|(_, standing)| standing.phase() == phase);
        in_phase.fold([0; 3], |[count, documents, bytes], (state, _)| {
            let info = self.observer.info(&state.name);
            let (more_documents, more_bytes) =
                info.map_or((0, 0), |info| (info.doc_count, info.file_bytes));
            [count + 1, documents + more_documents, bytes + more_bytes]
        })
    }

    fn due_since(&self, outcome: &Outcome) -> Option<DateTime<Utc>> {
        let retention = outcome.collection.policy.retention.as_ref()?;
        let boxes = self.observer.boxes.iter().zip(&outcome.plan.standings);
        let due = boxes.filter(|(_, standing)| matches!(standing, Standing::Due { .. }));
        let quiet = due.filter_map(|(state, _)| state.marker.as_ref()?.retirement.quiet.as_ref());
        quiet
            .map(|quiet| quiet.since + retention.grace_period)
            .min()
    }
}
