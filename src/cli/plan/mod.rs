mod report;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use itertools::Itertools;

use super::collection::{Collection, CollectionArgs, FileArgs};
use super::connect::ServerArgs;
use super::output::OutputArgs;
use super::survey::{AccountArgs, Group, Survey, only_one};
use crate::calendar::{Calendar, Period};
use crate::couch::Couch;
use crate::plan::timeline::{Change, Entry, FORECAST_HORIZON, Member, Timeline};
use crate::plan::{self, Now, Standing, timestamp};
use report::{AccountReport, Estimate, Event, Shortage};

const SHORTEST_DEFAULT_SPAN: TimeDelta = TimeDelta::days(366);
const LONGEST_SPAN: TimeDelta = TimeDelta::days(30 * 366);
/// Without `--until`, a person sees the start of the timeline. The verdict still covers all of it.
const EVENTS_AT_A_GLANCE: usize = 60;
const MOST_EVENTS: usize = 1_000_000;

/// Show what would be created, archived and deleted, and whether the budget holds
///
/// It checks the resources as the API server does, and changes nothing. With --url it starts from
/// that server's databases, and otherwise from an empty server. It fails if a box that is due
/// would find no slot in the budget.
#[derive(clap::Args)]
#[command(
    mut_arg("files", |files| files.required(true)),
    after_help = "Examples:\n  timebox plan -f manifests/ --until 2y\n  \
                  helm template shop ./chart | timebox plan -f - --url \"$COUCH_URL\""
)]
pub struct Args {
    /// When to start, such as 2027-03-01 or 2027-03-01T12:00:00Z [default: now]
    #[arg(long, value_name = "TIME")]
    at: Option<String>,
    /// When to stop: a time, or a span such as 90d or 2y; at most 30 years on [default: when every
    /// retention has run its course, from one to ten years on]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Try this budget instead of the account's
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_databases: Option<u32>,
    /// Count this many more databases on the server, such as other teams'
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    other_databases: u32,
    /// Let boxes wait for a slot, as minKeep makes them do; fail only if one misses its period
    #[arg(long)]
    allow_waits: bool,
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

pub async fn run(args: Args) -> Result<()> {
    let groups = args.account.groups(&args.collection, &args.files)?;
    let from = match &args.at {
        Some(text) => read_time(text).with_context(|| {
            format!("--at {text:?} is not a time; write it like 2027-03-01 or 2027-03-01T12:00:00Z")
        })?,
        None => Utc::now().trunc_subsecs(0),
    };
    let couch = match args.server.is_given() {
        true => Some(
            only_one(&groups)?.collections[0]
                .connect(&args.server)
                .await?,
        ),
        false => None,
    };
    let mut reports = Vec::new();
    for group in &groups {
        let start = Start::find(&args, group, couch.as_ref(), from).await?;
        reports.push(start.simulate(&args, args.until(group, from)?)?);
    }
    // Not a JSON value, which would take several times the memory of a long timeline.
    let result = BTreeMap::from([("accounts", &reports)]);
    let printed = args.output.print(&result, || reports.iter().join("\n\n"));
    // A closed pipe ends quietly, and so must not hide a failure.
    let failures = reports.iter().filter_map(|it| it.failure(args.allow_waits));
    let failures = failures.collect_vec();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    printed
}

/// A time without an offset is in UTC, and a month or a year stands for its start.
fn read_time(text: &str) -> Option<DateTime<Utc>> {
    let utc = Calendar::new("t", Period::Hour, chrono_tz::UTC, None).ok()?;
    let window = crate::calendar::Window::read(&utc, Some(text), None).ok()?;
    (utc.read_time(text)).or(window.first.map(|slot| utc.start(slot)))
}

impl Args {
    fn until(&self, group: &Group, from: DateTime<Utc>) -> Result<DateTime<Utc>> {
        let Some(text) = &self.until else {
            let spans = group.collections.iter().filter_map(|it| {
                let retention = it.policy.retention.as_ref()?;
                let slot = it.policy.calendar.slot_at(from) + 1;
                Some(plan::expiry(&it.policy, slot, retention.keep) - from + retention.grace_period)
            });
            let span = spans.max().unwrap_or_default();
            return Ok(from + span.clamp(SHORTEST_DEFAULT_SPAN, FORECAST_HORIZON));
        };
        let span = match (read_time(text), humantime::parse_duration(text)) {
            (Some(time), _) => time - from,
            (_, Ok(span)) => TimeDelta::from_std(span).unwrap_or(TimeDelta::MAX),
            _ => bail!("--until {text:?} is not a time; write it like 2028-01-01, 90d or 2y"),
        };
        let start = timestamp(from);
        ensure!(
            span >= TimeDelta::zero(),
            "--until {text} is before the start, {start}"
        );
        ensure!(
            span <= LONGEST_SPAN,
            "--until {text} is over 30 years after {start}"
        );
        Ok(from + span)
    }
}

/// An account's server, as the timeline finds it.
struct Start<'a> {
    group: &'a Group,
    couch: Option<&'a Couch>,
    at: DateTime<Utc>,
    budget: u32,
    names: BTreeSet<String>,
    /// One for each collection.
    surveys: Vec<Survey>,
}

impl<'a> Start<'a> {
    async fn find(
        args: &Args,
        group: &'a Group,
        couch: Option<&'a Couch>,
        at: DateTime<Utc>,
    ) -> Result<Self> {
        let account = group.collections[0].account_or_default();
        let (mut names, budget) = match couch {
            Some(couch) => (couch.database_names().await?, account.max_databases(couch)),
            None => (BTreeSet::new(), account.expected_max_databases()),
        };
        let mut surveys = Vec::new();
        for collection in &group.collections {
            surveys.push(match couch {
                Some(couch) => Survey::take(collection, couch, &names, Now::agreed(at)).await?,
                None => Survey::empty(Now::agreed(at)),
            });
        }
        // No database's name starts with a digit.
        names.extend((0..args.other_databases).map(|number| number.to_string()));
        Ok(Self {
            group,
            couch,
            at,
            budget: args.max_databases.unwrap_or(budget),
            names,
            surveys,
        })
    }

    fn members(&self) -> impl Iterator<Item = (&Collection, &Survey)> {
        self.group.collections.iter().zip(&self.surveys)
    }

    fn timeline(&self, budget: u32, until: DateTime<Utc>) -> Timeline<'_> {
        let members = self.members().map(|(collection, survey)| Member {
            policy: &collection.policy,
            boxes: &survey.observer.boxes,
            circumstances: &survey.circumstances,
        });
        let names = self.names.clone();
        Timeline::new(&members.collect_vec(), names, budget, self.at, until)
    }

    fn simulate(&self, args: &Args, until: DateTime<Utc>) -> Result<AccountReport> {
        let is_glance = args.until.is_none() && !args.output.is_json();
        let mut report = AccountReport {
            account: self.group.account.clone(),
            server: self.couch.map(|couch| couch.identity().url),
            from: self.at,
            until,
            max_databases: self.budget,
            databases: self.names.len(),
            peak: self.names.len(),
            shortage: None,
            warnings: self.warnings(args),
            estimates: self.estimates(),
            events: Vec::new(),
            events_left_out: 0,
        };
        let (mut first_wait, mut first_missing) = (None, None);
        for entry in self.timeline(self.budget, until) {
            report.peak = report.peak.max(entry.databases);
            if matches!(entry.change, Change::Wait | Change::Missing) {
                first_wait.get_or_insert_with(|| self.event(&entry));
            }
            if entry.change == Change::Missing {
                first_missing.get_or_insert_with(|| self.event(&entry));
            }
            if !args
                .collection
                .chooses(&self.group.collections[entry.member])
            {
                continue;
            }
            match report.events.len() {
                MOST_EVENTS => bail!("there are over a million events; give an earlier --until"),
                EVENTS_AT_A_GLANCE if is_glance => report.events_left_out += 1,
                _ => report.events.push(self.event(&entry)),
            }
        }
        report.shortage = first_wait.map(|first_wait| {
            let unbounded = self.timeline(u32::MAX, until);
            Shortage {
                first_wait,
                first_missing,
                needed: unbounded.map(|it| it.databases).max().unwrap_or_default(),
            }
        });
        Ok(report)
    }

    fn event(&self, entry: &Entry) -> Event {
        let collection = &self.group.collections[entry.member];
        let mut retention = collection.policy.retention.iter();
        Event {
            at: entry.at,
            action: entry.change,
            collection: collection.title(),
            database: entry.database.clone(),
            databases: entry.databases,
            has_archive: retention.any(|retention| retention.action.archives()),
        }
    }

    fn warnings(&self, args: &Args) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.group.collections[0].account.is_none() && args.max_databases.is_none() {
            let (account, budget) = (&self.group.account, self.budget);
            warnings.push(format!(
                "the files lack CouchAccount {account}, so a budget of {budget} is assumed; add \
                 it, or give --max-databases"
            ));
        }
        for (collection, survey) in self.members() {
            let (policy, boxes) = (&collection.policy, &survey.observer.boxes);
            let mut warn = |text: String| warnings.push(format!("{}: {text}", collection.title()));
            if policy.suspend {
                warn("is suspended, so nothing happens to it".into());
            }
            let mut idle = plan::idle_holds(policy, boxes, self.at);
            // With no server to look at, any name of the calendar may be a box.
            idle.retain(|name| self.couch.is_some() || policy.calendar.parse(name).is_none());
            if !idle.is_empty() {
                warn(format!("these holds match no box: {}", idle.join(", ")));
            }
            let standings = plan::plan(policy, boxes, &survey.circumstances).standings;
            let left_alone = (boxes.iter().zip(&standings))
                .filter(|(_, it)| !it.is_owned() && **it != Standing::Adoptable)
                .map(|(state, standing)| (plan::describe(policy, state, standing), &state.name));
            for (why, names) in &left_alone.chunk_by(|(why, _)| why.clone()) {
                let names = names.map(|(_, name)| name).collect_vec();
                warn(match names[..] {
                    [first, .., last] => format!("{first} to {last}: {why}"),
                    _ => format!("{}: {why}", names[0]),
                });
            }
        }
        warnings
    }

    /// For each collection that archives, how long its largest box would take.
    fn estimates(&self) -> Vec<Estimate> {
        let estimate = |(collection, survey): (&Collection, &Survey)| {
            let retention = collection.policy.retention.as_ref();
            let retention = retention.filter(|it| it.action.archives())?;
            let boxes = survey.observer.boxes.iter();
            let largest = boxes.max_by_key(|state| state.documents)?;
            let info = survey.observer.info(&largest.name)?;
            let rates = self.couch?.limits().rates;
            let reads = 1 + u32::from(retention.verify == plan::Verification::Compare);
            let time = crate::archive::throttled_time(info, rates, reads);
            Some(Estimate {
                collection: collection.title(),
                database: largest.name.clone(),
                documents: largest.documents,
                seconds_if_never_updated: time.never_updated.map(|it| it.as_secs()),
                seconds_if_all_updated: time.all_updated.map(|it| it.as_secs()),
            })
        };
        self.members().filter_map(estimate).collect()
    }
}
