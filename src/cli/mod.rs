//! The command line: one file a command.

mod archive;
pub mod collection;
mod completions;
pub mod connect;
mod crds;
mod doctor;
mod export;
mod get;
pub mod location;
mod ls;
pub mod output;
mod plan;
mod provision;
mod query;
mod release;
mod restore;
mod run;
mod split;
mod status;
mod survey;
mod values;
mod verify;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

/// Rotate, archive and restore time-boxed CouchDB and Cloudant databases.
#[derive(Parser)]
#[command(name = "timebox", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print each request to CouchDB as a curl command, without credentials
    #[arg(long, global = true, help_heading = "Logging")]
    trace_http: bool,
    /// The format of the logs on stderr; RUST_LOG sets their level
    #[arg(
        long,
        global = true,
        value_enum,
        default_value = "text",
        help_heading = "Logging"
    )]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Plan(plan::Args),
    Provision(provision::Args),
    Status(status::Args),
    Query(Box<query::Args>),
    Split(split::Args),
    Doctor(doctor::Args),
    Archive(archive::Args),
    Restore(restore::Args),
    Verify(verify::Args),
    Ls(ls::Args),
    Get(get::Args),
    Export(export::Args),
    Release(release::Args),
    Crds(crds::Args),
    Completions(completions::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => run::run(args).await,
            Self::Plan(args) => plan::run(args).await,
            Self::Provision(args) => provision::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Query(args) => query::run(*args).await,
            Self::Split(args) => split::run(args).await,
            Self::Doctor(args) => doctor::run(args).await,
            Self::Archive(args) => archive::run(args).await,
            Self::Restore(args) => restore::run(args).await,
            Self::Verify(args) => verify::run(args).await,
            Self::Ls(args) => ls::run(args).await,
            Self::Get(args) => get::run(args).await,
            Self::Export(args) => export::run(args).await,
            Self::Release(args) => release::run(args).await,
            Self::Crds(args) => crds::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging(&cli);
    let outcome = tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(cli.command.run());
            // A read of stdin that is still blocked must not keep the process alive.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start_logging(cli: &Cli) {
    let asked = std::env::var("RUST_LOG").unwrap_or_else(|_| "warn,timebox=info".into());
    let http = if cli.trace_http { "trace" } else { "off" };
    // At their most talkative, these crates print headers and Secrets.
    let quiet = "aws=error,kube_client=warn,kube_runtime=warn,hyper=warn,reqwest=warn,rustls=warn";
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!(
            "{asked},{quiet},timebox::http={http}"
        )))
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal());
    match cli.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
