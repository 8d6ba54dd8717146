mod print;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::collection::{self, CollectionArgs, FileArgs};
use super::connect::ServerArgs;
use super::output::OutputArgs;
use crate::calendar::Window;
use crate::query::{Ask, Collection, FieldPath, FindQuery, Output, Query, ViewQuery};

const EXAMPLES: &str = r#"Examples:
  timebox query --collection orders --since 2026-01 --until 2026-12 --view sales/by_day --group-level 2
  timebox query --collection orders --view sales/by_customer --key '"c-17"' --include-docs
  timebox query -f orders.yaml --find '{"status": "open"}' --limit 20 -o json"#;

/// Ask a range of boxes one question, as if they were one database
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("ask").required(true))]
pub struct Args {
    /// The view to ask
    #[arg(long, group = "ask", value_name = "DDOC/VIEW", value_parser = view_name)]
    view: Option<(String, String)>,
    /// The Mango selector that documents must match
    #[arg(long, group = "ask", value_name = "SELECTOR", value_parser = selector)]
    find: Option<Box<RawValue>>,
    #[command(flatten)]
    window: WindowArgs,
    /// Ask one partition of each box
    #[arg(long, value_name = "KEY")]
    partition: Option<String>,
    /// Reverse the order. As in CouchDB, --start-key is then the greater key
    #[arg(long)]
    descending: bool,
    /// The most rows to print, or with --by-box the most for each box [default: all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Leave out the first rows
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip: usize,
    /// Give one result for each box instead of merging them
    #[arg(long)]
    by_box: bool,
    /// Answer even if a box is archived, incomplete or without the index, and say which
    #[arg(long)]
    allow_partial: bool,
    /// The most rows asked of a box at once [default: by their size]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    page_size: Option<u32>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    of_view: ViewArgs,
    #[command(flatten)]
    of_find: FindArgs,
    #[command(flatten)]
    collection: CollectionArgs,
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct WindowArgs {
    /// The first period, such as 2026, 2026-01 or 2026-01-31, or a box's name [default: the oldest]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The last period, which is included [default: the newest]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

impl WindowArgs {
    pub fn read(&self, calendar: &crate::calendar::Calendar) -> Result<Window> {
        let window = Window::read(calendar, self.since.as_deref(), self.until.as_deref())?;
        if window.is_widened {
            let name = |end: Option<_>, or: &str| end.map_or(or.into(), |slot| calendar.name(slot));
            let (first, last) = (
                name(window.first, "the oldest"),
                name(window.last, "the newest"),
            );
            eprintln!("note: only whole boxes count, so this covers all of {first} to {last}");
        }
        Ok(window)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "With --view")]
#[group(conflicts_with = "find")]
struct ViewArgs {
    /// Only this key. Keys are JSON; a word that is not JSON is a string
    #[arg(long, value_parser = key, allow_negative_numbers = true, conflicts_with_all = ["start_key", "end_key"])]
    key: Option<Box<RawValue>>,
    /// The first key
    #[arg(long, alias = "startkey", value_name = "KEY", value_parser = key, allow_negative_numbers = true)]
    start_key: Option<Box<RawValue>>,
    /// The last key
    #[arg(long, alias = "endkey", value_name = "KEY", value_parser = key, allow_negative_numbers = true)]
    end_key: Option<Box<RawValue>>,
    /// Stop before --end-key
    #[arg(long, requires = "end_key")]
    exclude_end: bool,
    /// Give the view's rows, although it has a reduce function
    #[arg(long)]
    no_reduce: bool,
    /// Give the view's rows, each with its document
    #[arg(long)]
    include_docs: bool,
    /// Give a total for each key
    #[arg(long, conflicts_with_all = ["no_reduce", "include_docs"])]
    group: bool,
    /// Give a total for the first N items of each array key
    #[arg(long, value_name = "N", conflicts_with_all = ["no_reduce", "include_docs"])]
    group_level: Option<u32>,
    /// Merge boxes whose map functions differ
    #[arg(long)]
    allow_mixed_views: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "With --find")]
#[group(conflicts_with = "view")]
struct FindArgs {
    /// The fields to sort by, which need an index
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',')]
    sort: Vec<FieldPath>,
    /// The fields to give [default: all]
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',')]
    fields: Vec<FieldPath>,
    /// The index that every box must use
    #[arg(long, value_name = "DDOC[/NAME]")]
    use_index: Option<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let ask = args.ask()?;
    let is_find = matches!(ask, Ask::Find(_));
    let loaded = load(&args.collection, &args.files).await?;
    let collection = open(&loaded, &args.server).await?;
    let query = Query {
        ask,
        window: args.window.read(&loaded.policy.calendar)?,
        partition: args.partition,
        descending: args.descending,
        skip: args.skip,
        limit: args.limit,
        page_size: args.page_size.map(|rows| rows as usize),
        by_box: args.by_box,
        allow_partial: args.allow_partial,
        allow_mixed_views: args.of_view.allow_mixed_views,
    };
    let answer = query.run(&collection).await?;
    for gap in &answer.gaps {
        eprintln!("warning: the answer leaves out {gap}");
    }
    if let Some((first, last)) = answer.boxes.first().zip(answer.boxes.last()) {
        eprintln!(
            "boxes asked: {}, from {first} to {last}",
            answer.boxes.len()
        );
    }
    match args.output.is_json() {
        true => print::json(answer, is_find, args.by_box).await,
        false => print::table(answer).await,
    }
}

pub(super) async fn load(
    args: &CollectionArgs,
    files: &FileArgs,
) -> Result<collection::Collection> {
    let loaded = args.load_from(files).await?;
    loaded.context("no collection is named; give --collection NAME, or -f FILE with --url")
}

pub(super) async fn open<'a>(
    loaded: &'a collection::Collection,
    server: &ServerArgs,
) -> Result<Collection<'a>> {
    let store = async { loaded.store().await.map_err(|error| format!("{error:#}")) };
    Ok(Collection {
        couch: loaded.connect(server).await?,
        policy: &loaded.policy,
        archive: loaded.resource.s3().map(|_| store.boxed_local().shared()),
        now: chrono::Utc::now(),
    })
}

impl Args {
    fn ask(&self) -> Result<Ask> {
        let (view, find) = (&self.of_view, &self.of_find);
        if let Some(selector) = self.find.clone() {
            ensure!(
                !self.descending || !find.sort.is_empty(),
                "--descending needs an order to reverse; give --sort FIELD"
            );
            let index = find
                .use_index
                .iter()
                .map(|name| name.trim_start_matches("_design/"));
            return Ok(Ask::Find(FindQuery {
                selector,
                sort: find.sort.clone(),
                fields: find.fields.clone(),
                use_index: index
                    .flat_map(|name| name.splitn(2, '/'))
                    .map(String::from)
                    .collect(),
            }));
        }
        let (design, name) = self.view.clone().unwrap_or_default();
        Ok(Ask::View(ViewQuery {
            design,
            name,
            start_key: view.key.clone().or(view.start_key.clone()),
            end_key: view.key.clone().or(view.end_key.clone()),
            exclude_end: view.exclude_end,
            output: match view.group_level {
                Some(level) => Output::GroupLevel(level),
                None if view.group => Output::Groups,
                None if view.include_docs => Output::RowsWithDocuments,
                None if view.no_reduce => Output::Rows,
                None => Output::Natural,
            },
        }))
    }
}

fn view_name(text: &str) -> Result<(String, String), &'static str> {
    let text = text.trim_start_matches("_design/");
    let parts = text.split_once("/_view/").or(text.split_once('/'));
    let parts = parts.filter(|(design, name)| !design.is_empty() && !name.is_empty());
    let (design, name) = parts.ok_or("write the design doc and the view, such as sales/by_day")?;
    Ok((design.into(), name.into()))
}

fn key(text: &str) -> Result<Box<RawValue>, String> {
    match serde_json::from_str(text) {
        Err(_) if !text.trim_start().starts_with(['[', '{', '"']) => {
            serde_json::value::to_raw_value(text)
        }
        json => json,
    }
    .map_err(|error| format!("it is not JSON ({error}); quote it for the shell, like '[\"a\", 1]'"))
}

fn selector(text: &str) -> Result<Box<RawValue>, String> {
    let unreadable = |error| {
        format!("it is not a JSON object ({error}); write it like '{{\"status\": \"open\"}}'")
    };
    let text = text.trim_start_matches('\u{feff}');
    let fields: Map<String, Value> = serde_json::from_str(text).map_err(unreadable)?;
    // A whole request would be a valid selector that matches nothing.
    if fields.get("selector").is_some_and(Value::is_object) {
        return Err(
            "give only what is inside \"selector\", and the rest as --sort, --fields and --limit"
                .into(),
        );
    }
    serde_json::from_str(text).map_err(unreadable)
}
