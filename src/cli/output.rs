//! Results go to stdout; progress goes to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use itertools::Itertools;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::progress::{Progress, Stage};

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const PLAIN_LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct OutputArgs {
    /// The format of the result
    #[arg(
        short,
        long,
        value_enum,
        default_value = "text",
        value_name = "FORMAT",
        help_heading = None::<&str>
    )]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl OutputArgs {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    /// Prints `result` for a script, or `text` for a person.
    pub fn print<T: Display>(
        &self,
        result: &impl Serialize,
        text: impl FnOnce() -> T,
    ) -> Result<()> {
        match self.output {
            Format::Json => line(serde_json::to_string_pretty(result)?),
            Format::Text => line(text()),
        }
    }
}

/// `println!` panics on a closed pipe; this returns the error, which `main` ends quietly on.
pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Columns as kubectl prints them.
pub fn table<Row: IntoIterator<Item = String>>(
    header: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let header = header.join("\t");
    let rows = rows.into_iter().map(|row| {
        let mut cells = row.into_iter().map(|cell| cell.replace(['\t', '\n'], " "));
        cells.join("\t")
    });
    let mut table = TabWriter::new(Vec::new()).padding(3);
    for line in [header].into_iter().chain(rows) {
        writeln!(table, "{line}").expect("writing to memory cannot fail");
    }
    let text = table.into_inner().expect("writing to memory cannot fail");
    String::from_utf8_lossy(&text)
        .lines()
        .map(str::trim_end)
        .join("\n")
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| cause.kind() == ErrorKind::BrokenPipe)
}

/// Runs a long job, with a progress bar on a terminal and plain lines anywhere else.
pub async fn with_progress<T>(job: impl AsyncFnOnce(&Progress) -> T) -> T {
    let progress = Progress::default();
    let mut display = ProgressDisplay::new();
    let mut ticks = tokio::time::interval(REDRAW_INTERVAL);
    let mut job = std::pin::pin!(job(&progress));
    loop {
        tokio::select! {
            outcome = &mut job => return outcome,
            _ = ticks.tick() => display.show(progress.stage()),
        }
    }
}

struct ProgressDisplay {
    bar: ProgressBar,
    shown: &'static str,
    last_line: Instant,
}

impl ProgressDisplay {
    fn new() -> Self {
        Self {
            bar: ProgressBar::no_length(),
            shown: "",
            last_line: Instant::now(),
        }
    }

    fn show(&mut self, stage: Stage) {
        if stage.name.is_empty() {
            return;
        }
        let is_new = std::mem::replace(&mut self.shown, stage.name) != stage.name;
        if is_new {
            let template = match stage.total {
                Some(_) => "{msg:10} {wide_bar} {human_pos}/{human_len}  {per_sec:0}  {eta} left",
                None => "{msg:10} {spinner} {human_pos}  {per_sec:0}",
            };
            self.bar.reset();
            self.bar
                .set_style(ProgressStyle::with_template(template).expect("a valid template"));
            self.bar.set_message(stage.name);
        }
        self.bar
            .set_length(stage.total.unwrap_or_default().max(stage.done));
        self.bar.set_position(stage.done);
        if !std::io::stderr().is_terminal()
            && (is_new || self.last_line.elapsed() > PLAIN_LINE_INTERVAL)
        {
            self.last_line = Instant::now();
            let total = stage
                .total
                .map(|total| format!(" of {}", HumanCount(total)));
            let (name, done) = (stage.name, HumanCount(stage.done));
            let _ = writeln!(
                std::io::stderr(),
                "{name}: {done}{}",
                total.unwrap_or_default()
            );
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
