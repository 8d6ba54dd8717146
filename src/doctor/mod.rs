//! Checks a server, or one collection, against what CouchDB is known to handle badly. It only reads.

mod account;
mod design;
mod documents;
mod finding;
mod sampling;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::calendar::Calendar;
use crate::couch::{Couch, DatabaseInfo, Error};
use crate::lifecycle::design::stored;
use crate::marker::is_own_record;
use crate::progress::Progress;
pub use finding::{Check, Finding};

/// Few, since the server is somebody's production.
const DATABASES_AT_ONCE: usize = 2;

pub struct Doctor<'a> {
    pub couch: &'a Couch,
    /// Confines the checks on databases to one collection's boxes.
    pub calendar: Option<&'a Calendar>,
    /// Confines them to these databases, if there are any.
    pub only: &'a [String],
    pub budget: u32,
    /// The most documents read from one database.
    pub sample: usize,
    /// The most databases that are looked into. The largest come first.
    pub most_examined: usize,
    pub thresholds: Thresholds,
}

/// The sizes that depend on the hardware.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub database_documents: u64,
    pub database_bytes: u64,
    pub shard_bytes: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// How many databases were in scope. The sizes of their shards are always checked.
    pub databases: usize,
    /// How many of them were looked into.
    pub examined: usize,
    /// The databases of which only some documents were read.
    pub sampled: Vec<Sampled>,
    pub unchecked: Vec<Unchecked>,
}

#[derive(Debug, Serialize)]
pub struct Sampled {
    pub database: String,
    pub read: u64,
    pub documents: u64,
}

#[derive(Debug, Serialize)]
pub struct Unchecked {
    pub what: String,
    pub cause: String,
    /// Whether the credentials or the kind of server rule the check out, as opposed to a fault.
    #[serde(skip)]
    pub is_refused: bool,
}

impl Report {
    /// One check that cannot be made must not cost the others, nor pass for a clean result.
    fn attempt<T>(&mut self, what: String, outcome: Result<T, Error>) -> Option<T> {
        let note = |error: Error| {
            self.unchecked.push(Unchecked {
                what,
                cause: error.to_string(),
                is_refused: matches!(error.status(), Some(401 | 403 | 404)),
            });
        };
        outcome.map_err(note).ok()
    }
}

impl Doctor<'_> {
    pub async fn examine(&self, progress: &Progress) -> Result<Report, Error> {
        let couch = self.couch.background();
        let mut report = Report::default();
        let names = couch.database_names().await?;
        if let Some(name) = self.only.iter().find(|name| !names.contains(*name)) {
            let why = format!("the server has no database {name:?}; check --db");
            return Err(Error::Invalid(why));
        }
        if self.only.is_empty() {
            report.findings = account::count(names.len(), self.budget);
        }
        if self.only.is_empty() && self.calendar.is_none() {
            report.findings.extend(account::per_user(&names));
            let jobs = report.attempt("replication jobs".into(), replication_jobs(&couch).await);
            report.findings.extend(jobs.and_then(account::replications));
        }

        let names = names.iter().map(String::as_str);
        let names = names.filter(|name| self.includes(name)).collect_vec();
        let infos = couch.database_infos(&names).await?;
        let shards = |(name, info): (&String, _)| documents::shards(name, info, &self.thresholds);
        report.findings.extend(infos.iter().filter_map(shards));
        let largest = infos
            .iter()
            .sorted_by_key(|(_, info)| Reverse(info.data_bytes));
        let chosen = largest
            .take(self.most_examined)
            .sorted_by_key(|(name, _)| *name)
            .collect_vec();
        (report.databases, report.examined) = (infos.len(), chosen.len());

        progress.start("examining", Some(chosen.len() as u64));
        let looks = stream::iter(chosen).map(|(name, info)| async move {
            let look = self.look_into(name, info).await;
            progress.advance(1);
            (name.as_str(), look)
        });
        let mut designs = Vec::new();
        for (name, (part, digests)) in looks.buffered(DATABASES_AT_ONCE).collect::<Vec<_>>().await {
            report.findings.extend(part.findings);
            report.sampled.extend(part.sampled);
            report.unchecked.extend(part.unchecked);
            designs.extend(digests.map(|digests| (name, digests)));
        }
        let order = |name: &str| self.calendar.and_then(|calendar| calendar.parse(name));
        designs.sort_by_key(|(name, _)| order(name));
        let boxes = designs
            .iter()
            .filter_map(|(name, digests)| Some((self.family(name)?, (*name, digests))));
        for family in boxes.into_group_map().values() {
            report.findings.extend(design::drift(family));
        }
        report
            .findings
            .sort_by(|a, b| (a.check, &a.database).cmp(&(b.check, &b.database)));
        Ok(report)
    }

    fn includes(&self, name: &str) -> bool {
        let is_named = self.only.iter().any(|only| only == name);
        match self.calendar {
            _ if !self.only.is_empty() => is_named,
            Some(calendar) => calendar.parse(name).is_some(),
            None => !name.starts_with('_'),
        }
    }

    /// What the boxes of one collection have in common. `None` for a database that is no box.
    fn family(&self, name: &str) -> Option<String> {
        match self
            .calendar
            .filter(|calendar| calendar.parse(name).is_some())
        {
            Some(calendar) => Some(calendar.stem().to_owned()),
            None => account::family(name),
        }
    }

    /// What is found in one database, and the digests of its design docs.
    async fn look_into(
        &self,
        name: &str,
        info: &DatabaseInfo,
    ) -> (Report, Option<BTreeMap<String, String>>) {
        let database = self.couch.background().database(name);
        let mut report = Report::default();

        let security = report.attempt(
            format!("the _security of {name}"),
            database.security().await,
        );
        let public =
            security.and_then(|found| design::public(name, &found, self.couch.is_cloudant()));
        report.findings.extend(public);

        let sample = sampling::sample(&database, info, self.sample).await;
        if let Some((sample, is_whole)) = report.attempt(format!("the documents of {name}"), sample)
        {
            report.findings.extend(sample.findings(name, is_whole));
            if self.family(name).is_none() {
                report
                    .findings
                    .extend(sample.unboxed(name, info, &self.thresholds));
            }
            report.sampled.extend((!is_whole).then(|| Sampled {
                database: name.to_owned(),
                read: sample.documents,
                documents: info.doc_count,
            }));
        }

        let designs = report.attempt(
            format!("the design docs of {name}"),
            stored(&database).await,
        );
        let digests = designs.map(|mut designs| {
            designs.retain(|id, _| !is_own_record(id, false));
            for (id, stored) in &designs {
                let reduces = design::custom_reduces(name, id, &stored.doc, info.partitioned);
                report.findings.extend(reduces);
            }
            let digests = designs
                .into_iter()
                .map(|(id, stored)| (id, stored.doc.digest()));
            digests.collect()
        });
        (report, digests)
    }
}

async fn replication_jobs(couch: &Couch) -> Result<u64, Error> {
    #[derive(Deserialize)]
    struct Jobs {
        total_rows: u64,
    }

    let request = couch.get(&["_scheduler", "jobs"]).query("limit", 1);
    Ok(request.json::<Jobs>().await?.total_rows)
}
