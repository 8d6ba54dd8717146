//! What `timebox plan` prints.

use std::fmt;

use chrono::{DateTime, Utc};
use indicatif::{HumanCount, HumanDuration};
use serde::Serialize;

use crate::cli::output::table;
use crate::plan::timeline::Change;
use crate::plan::timestamp;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountReport {
    pub account: String,
    /// `None` if the timeline starts from an empty server.
    pub server: Option<String>,
    pub from: DateTime<Utc>,
    pub until: DateTime<Utc>,
    pub max_databases: u32,
    /// At the start.
    pub databases: usize,
    pub peak: usize,
    pub shortage: Option<Shortage>,
    pub warnings: Vec<String>,
    pub estimates: Vec<Estimate>,
    pub events: Vec<Event>,
    #[serde(skip)]
    pub events_left_out: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shortage {
    pub first_wait: Event,
    pub first_missing: Option<Event>,
    /// The budget under which nothing would wait.
    pub needed: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub at: DateTime<Utc>,
    pub action: Change,
    pub collection: String,
    pub database: String,
    pub databases: usize,
    #[serde(skip)]
    pub has_archive: bool,
}

/// A time is `None` where the throttle sets no limit.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Estimate {
    pub collection: String,
    pub database: String,
    pub documents: u64,
    pub seconds_if_never_updated: Option<u64>,
    pub seconds_if_all_updated: Option<u64>,
}

impl AccountReport {
    pub fn failure(&self, allow_waits: bool) -> Option<String> {
        let shortage = self.shortage.as_ref()?;
        if allow_waits && shortage.first_missing.is_none() {
            return None;
        }
        let (wait, budget) = (&shortage.first_wait, self.max_databases);
        let missing = shortage.first_missing.as_ref().map(|missing| {
            let at = timestamp(missing.at);
            format!(
                ", and {} does not exist when it is needed at {at}",
                missing.database
            )
        });
        Some(format!(
            "the budget of {} is exceeded: at {}, {} finds no slot among {budget}{}; until {} it \
             takes a budget.maxDatabases of {}, or a lower retention.keep or createAhead",
            self.account,
            timestamp(wait.at),
            wait.database,
            missing.unwrap_or_default(),
            self.until.date_naive(),
            shortage.needed
        ))
    }
}

impl Event {
    fn verb(&self) -> &'static str {
        match self.action {
            Change::Create => "create",
            Change::Adopt => "adopt",
            Change::Expire => "expire",
            Change::ExpireEarly => "expire early",
            Change::Paused => "would retire (paused)",
            Change::Reprieve => "keep after all",
            Change::Archive => "archive",
            Change::Delete if self.has_archive => "delete",
            Change::Delete => "delete with no archive",
            Change::Wait => "WAIT for a slot",
            Change::Missing => "MISSING when needed",
        }
    }
}

impl fmt::Display for AccountReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (account, budget) = (&self.account, self.max_databases);
        let server = self.server.as_deref().unwrap_or("a server");
        writeln!(
            f,
            "Account {account}, starting from {server} with {} databases\n",
            self.databases
        )?;
        let rows = self.events.iter().map(|event| {
            let count = format!("{}/{budget}", event.databases);
            [
                timestamp(event.at),
                event.verb().into(),
                event.database.clone(),
                count,
            ]
        });
        writeln!(
            f,
            "{}",
            table(&["TIME", "ACTION", "DATABASE", "COUNT"], rows)
        )?;
        if self.events_left_out > 0 {
            let more = HumanCount(self.events_left_out as u64);
            writeln!(
                f,
                "... and {more} more; give --until to see all up to a time"
            )?;
        }
        writeln!(f)?;
        for warning in &self.warnings {
            writeln!(f, "Warning: {warning}")?;
        }
        for estimate in &self.estimates {
            writeln!(f, "{estimate}")?;
        }
        let (until, peak) = (self.until.date_naive(), self.peak);
        match &self.shortage {
            None => write!(
                f,
                "The budget holds until {until}: at most {peak} of {budget} databases."
            ),
            Some(it) => write!(
                f,
                "The budget of {budget} is full at {}.",
                timestamp(it.first_wait.at)
            ),
        }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (database, documents) = (&self.database, HumanCount(self.documents));
        write!(f, "Archiving a box like {database} ({documents} documents)")?;
        let time = |seconds: Option<u64>| match seconds {
            Some(seconds) => HumanDuration(std::time::Duration::from_secs(seconds)).to_string(),
            None => "no time".into(),
        };
        match (self.seconds_if_never_updated, self.seconds_if_all_updated) {
            (None, None) => write!(f, " is not throttled."),
            (best, worst) => write!(
                f,
                " takes {} under the throttle if none was ever updated, and {} if all were.",
                time(best),
                time(worst)
            ),
        }
    }
}
