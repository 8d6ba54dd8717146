//! One round: compare, plan, write, and compare again.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;

use super::boxes::Boxes;
use super::changes::Changes;
use super::route::Route;
use super::{Error, Report, Split, holdings};
use crate::archive::{self, Spool};
use crate::calendar::Slot;
use crate::couch::{Database, DatabaseInfo};
use crate::lifecycle::{design, seal};
use crate::progress::Progress;

/// A shard goes on using its old validators for a moment after they change.
const EXEMPTION_PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];

impl Split<'_> {
    pub(super) async fn round(
        &self,
        changes: &Changes,
        source: &DatabaseInfo,
        boxes: &Boxes,
        written: &mut BTreeSet<Slot>,
        report: &mut Report,
        progress: &Progress,
    ) -> Result<(), Error> {
        report.rounds += 1;
        let is_first = report.rounds == 1;
        let filled = self.databases(boxes.filled().map(|(state, _)| state.slot));
        let ids = changes.entries().map_ok(|entry| entry.id);
        let holdings = holdings::holdings(&filled, ids, changes.count()?, progress).await?;
        let survey = self
            .survey(
                changes.entries(),
                changes.listing.is_whole,
                holdings,
                progress,
            )
            .await?;

        let mut slots = Vec::new();
        for (&slot, found) in &survey.boxes {
            let tally = report.boxes.entry(self.calendar().name(slot)).or_default();
            if is_first {
                (tally.documents, tally.tombstones) = (found.documents, found.tombstones);
            }
            tally.copied += found.copied;
            tally.moved_out += found.moved_out;
            if found.copied + found.moved_out > 0 {
                tally.is_new |= !boxes.0.contains_key(&slot);
                tally.is_pinned |= self.needs_pin(slot);
                slots.push(slot);
            }
        }
        if is_first {
            report.outside_window = survey.outside_window;
            report.tombstones_without_box = survey.forgotten;
        }
        report.problems.add(survey.problems);
        if slots.is_empty() {
            return Ok(());
        }
        report.obstacles = self.obstacles(&slots, boxes, source).await?;
        if self.dry_run || !report.obstacles.is_empty() {
            return Ok(());
        }

        progress.start("creating", None);
        report.notes.extend(self.open(&slots, boxes, source).await?);
        written.extend(&slots);
        let targets = self.databases(slots);
        self.copy_past_validators(&survey.routes, &targets, progress)
            .await?;
        let comparison = self.compare(&survey.routes, &targets, progress).await?;
        report.newer_in_boxes += comparison.ahead;
        report.problems.add(comparison.problems);
        Ok(())
    }

    async fn copy_past_validators(
        &self,
        routes: &Spool<Route>,
        targets: &[(Slot, Database)],
        progress: &Progress,
    ) -> Result<(), Error> {
        let mut pauses = EXEMPTION_PAUSES.into_iter();
        let mut exempt = Vec::new();
        for (_, database) in targets {
            if design::exempt(database).await? {
                exempt.push(database);
            }
        }
        loop {
            progress.start("copying", Some(routes.count()));
            let Err(error) = self.copy(routes, progress).await else {
                break;
            };
            let (archive::Error::Rejected { database, .. }, Some(pause)) = (&error, pauses.next())
            else {
                return Err(error.into());
            };
            // The operator may also have given the box a validator since.
            let refusing = targets
                .iter()
                .map(|(_, target)| target)
                .find(|target| target.name() == database);
            match refusing {
                Some(target)
                    if !seal::is_sealed(target).await? && design::exempt(target).await? =>
                {
                    exempt.push(target)
                }
                _ => return Err(error.into()),
            }
            tokio::time::sleep(pause).await;
        }
        for database in exempt {
            design::end_exemption(database).await?;
        }
        Ok(())
    }
}
