//! Repeats a measurement, and prints Markdown tables of medians.

use std::time::Duration;

use crate::support::{CouchServer, Output, Program, eventually_within};

pub fn runs() -> usize {
    std::env::var("RUNS").map_or(3, |runs| runs.parse().expect("RUNS is a number"))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub seconds: f64,
    pub mebibytes: f64,
}

impl Sample {
    /// The median time, and the highest peak of memory.
    pub fn of(samples: &[Self]) -> Self {
        Self {
            seconds: median(samples.iter().map(|sample| sample.seconds)),
            mebibytes: samples
                .iter()
                .map(|sample| sample.mebibytes)
                .fold(0.0, f64::max),
        }
    }
}

impl From<&Output> for Sample {
    fn from(output: &Output) -> Self {
        Self {
            seconds: output.elapsed.as_secs_f64(),
            mebibytes: mebibytes(output.peak_memory),
        }
    }
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Runs a program that must succeed.
pub async fn time(program: Program) -> Sample {
    Sample::from(
        &program
            .time_limit(Duration::from_secs(3600))
            .run()
            .await
            .success(),
    )
}

/// Waits out the compaction that seeding sets off, which would slow whatever is timed first.
pub async fn settle(couch: &CouchServer) {
    let is_idle = async || match couch.get("_active_tasks").await {
        tasks if tasks == serde_json::json!([]) => Ok(()),
        tasks => Err(tasks),
    };
    eventually_within(Duration::from_secs(3600), "compaction to end", is_idle).await
}

/// A shell pipeline that fails if any part of it does. Its arguments are `$1`, `$2`...
pub fn pipeline(script: &str) -> Program {
    Program::new("bash").args(["-o", "pipefail", "-c", script, "bash"])
}

/// Prints its header with its first row, so that a table with no case picked leaves no trace.
pub struct Table(Option<&'static str>);

impl Table {
    /// `header` holds the columns' names with `|` between them.
    pub fn new(header: &'static str) -> Self {
        Self(Some(header))
    }

    pub fn row(&mut self, cells: std::fmt::Arguments) {
        if let Some(header) = self.0.take() {
            println!(
                "\n| {header} |\n{}|",
                "|---".repeat(header.split('|').count())
            );
        }
        println!("| {cells} |");
    }
}
