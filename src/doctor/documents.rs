//! The checks on a database's size and on a sample of its documents. Pure.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Check, Finding, Thresholds};
use crate::archive::split_rev;
use crate::calendar::{Calendar, Period};
use crate::couch::DatabaseInfo;

const LARGE_DOCUMENT: u64 = 10 << 10;
const NEAR_SIZE_LIMIT: u64 = 800_000;
const MANY_REVISIONS: u64 = 50;
/// An array this long will not stop growing, however it got there.
const ENDLESS_ARRAY: usize = 1000;
/// An array this long is growing if its document has been rewritten `GROWING_REVISIONS` times.
const LONG_ARRAY: usize = 20;
const GROWING_REVISIONS: u64 = 20;
const MOST_DOCUMENTS_A_SHARD: u64 = 10_000_000;
/// How many field names are followed in the search for one that holds a time.
const MOST_TIME_FIELDS: usize = 100;

/// What has been seen of a database's documents. It keeps no document.
#[derive(Default)]
pub struct Sample {
    pub documents: u64,
    written_once: u64,
    time_fields: BTreeMap<String, u64>,
    faults: BTreeMap<Check, Tally>,
}

#[derive(Default)]
struct Tally {
    count: u64,
    worst: u64,
    example: String,
}

impl Sample {
    pub fn add(&mut self, id: &str, rev: &str, document: &RawValue) {
        self.documents += 1;
        let generation = split_rev(rev).0.max(1);
        self.written_once += u64::from(generation == 1);
        let mut note = |check, measure: u64, what: String| {
            let tally = self.faults.entry(check).or_default();
            tally.count += 1;
            if measure >= tally.worst {
                (tally.worst, tally.example) = (measure, format!("{id:?} {what}"));
            }
        };
        let bytes = document.get().len() as u64;
        if bytes >= NEAR_SIZE_LIMIT {
            note(Check::NearSizeLimit, bytes, format!("is {}", size(bytes)));
        }
        if bytes > LARGE_DOCUMENT {
            note(Check::LargeDocuments, bytes, format!("is {}", size(bytes)));
        }
        if generation >= MANY_REVISIONS {
            let what = format!("has been written {generation} times");
            note(Check::FrequentUpdates, generation, what);
        }
        // One that nests too deeply to be read has still been weighed.
        let Ok(Value::Object(mut fields)) = serde_json::from_str(document.get()) else {
            return;
        };
        if let Some(Value::Array(losers)) = fields.shift_remove("_conflicts") {
            let what = format!("has {} competing revisions", losers.len() + 1);
            note(Check::Conflicts, losers.len() as u64, what);
        }
        if let Some(Value::Object(files)) = fields.shift_remove("_attachments") {
            let bytes = files
                .values()
                .filter_map(|file| file["length"].as_u64())
                .sum();
            note(
                Check::Attachments,
                bytes,
                format!("carries {}", size(bytes)),
            );
        }
        let arrays = fields
            .iter()
            .filter_map(|(name, value)| growing(name, value, generation));
        if let Some((length, path)) = arrays.max() {
            let what = format!("has {length} items in {path:?} at revision {generation}");
            note(Check::GrowingArrays, length as u64, what);
        }
        for (name, _) in fields.into_iter().filter(|(_, value)| is_time(value)) {
            if self.time_fields.len() < MOST_TIME_FIELDS || self.time_fields.contains_key(&name) {
                *self.time_fields.entry(name).or_default() += 1;
            }
        }
    }

    pub fn findings(&self, database: &str, is_whole: bool) -> impl Iterator<Item = Finding> {
        let (seen, kind) = (self.documents, if is_whole { "" } else { " sampled" });
        self.faults.iter().map(move |(check, tally)| {
            let Tally { count, example, .. } = tally;
            let evidence = format!("{count} of {seen}{kind} documents; {example}");
            check.found(Some(database), evidence)
        })
    }

    fn is_most(&self, count: u64) -> bool {
        count > 0 && count * 5 >= self.documents * 4
    }

    /// For a database that is no box: whether it is large, and a record of events.
    pub fn unboxed(&self, name: &str, info: &DatabaseInfo, limits: &Thresholds) -> Option<Finding> {
        let is_large = info.documents() >= limits.database_documents
            || info.data_bytes >= limits.database_bytes;
        let field = self.time_fields.iter().max_by_key(|(_, count)| **count);
        let sign = match field.filter(|(_, count)| self.is_most(**count)) {
            Some((field, _)) => format!("most have a time in {field:?}, which suits --time-field"),
            None if self.is_most(self.written_once) => "most are written once".to_owned(),
            None => return None,
        };
        let (live, deleted, bytes) = (info.doc_count, info.doc_del_count, size(info.data_bytes));
        let evidence = format!("{live} documents and {deleted} tombstones in {bytes}; {sign}");
        is_large.then(|| Check::UnboxedDatabase.found(Some(name), evidence))
    }
}

pub fn shards(name: &str, info: &DatabaseInfo, limits: &Thresholds) -> Option<Finding> {
    let shards = u64::from(info.shards?.max(1));
    let (bytes, documents) = (info.file_bytes / shards, info.documents() / shards);
    let evidence = format!(
        "with q={shards}, a shard holds {} and {documents} documents",
        size(bytes)
    );
    (bytes > limits.shard_bytes || documents > MOST_DOCUMENTS_A_SHARD)
        .then(|| Check::OversizedShards.found(Some(name), evidence))
}

/// The length and the path of the longest array at or below `value` that looks like a log.
fn growing(name: &str, value: &Value, generation: u64) -> Option<(usize, String)> {
    match value {
        Value::Object(fields) => {
            let inner = fields
                .iter()
                .filter_map(|(name, value)| growing(name, value, generation));
            inner
                .max()
                .map(|(length, path)| (length, format!("{name}.{path}")))
        }
        Value::Array(items) => {
            let is_vector = generation == 1 && items.iter().all(Value::is_number);
            let is_growing = (items.len() >= ENDLESS_ARRAY && !is_vector)
                || (items.len() >= LONG_ARRAY && generation >= GROWING_REVISIONS);
            let inner = items
                .iter()
                .filter_map(|item| growing(name, item, generation));
            inner
                .chain(is_growing.then(|| (items.len(), name.to_owned())))
                .max()
        }
        _ => None,
    }
}

/// Stricter than a split, since any large number could pass for a time.
fn is_time(value: &Value) -> bool {
    static UTC: std::sync::LazyLock<Calendar> = std::sync::LazyLock::new(|| {
        Calendar::new("t", Period::Day, chrono_tz::UTC, None).expect("a valid calendar")
    });
    let time = match value {
        Value::String(text) => UTC.read_time(text),
        Value::Number(number) => crate::calendar::read_epoch(&number.to_string()),
        _ => None,
    };
    time.is_some_and(|time| (2005..2045).contains(&chrono::Datelike::year(&time)))
}

fn size(bytes: u64) -> impl std::fmt::Display {
    ByteSize(bytes).display().si()
}
