use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::clock::Clock;
use crate::operator::{self, Settings};

/// Run the operator
#[derive(clap::Args)]
#[command(after_help = "Example:\n  timebox run --namespace shop --listen 0.0.0.0:8080")]
pub struct Args {
    /// Names this operator in the boxes that it owns; keep it the same across reinstalls
    #[arg(long, default_value = "timebox", value_name = "NAME", value_parser = dns_label)]
    instance: String,
    /// Watch only these namespaces [default: all]
    #[arg(short, long, value_delimiter = ',', value_name = "NAMESPACE", value_parser = dns_label)]
    namespace: Vec<String>,
    /// Where the Lease that elects the leader is [default: the pod's or kubeconfig's namespace]
    #[arg(long, value_name = "NAMESPACE", value_parser = dns_label)]
    lease_namespace: Option<String>,
    /// The namespaces that may use the operator's own trusted profile and AWS credentials
    #[arg(long, value_delimiter = ',', value_name = "NAMESPACE", value_parser = dns_label)]
    identity_namespaces: Vec<String>,
    /// The projected token for a trusted profile [default: IBM Cloud's usual paths]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz on this address
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// How often to look for changes on the servers
    #[arg(long, default_value = "45s", value_name = "DURATION", value_parser = interval)]
    resync: Duration,
    /// How long a server or a store may stay silent during a request
    #[arg(long, default_value = "60s", value_name = "DURATION", value_parser = interval)]
    request_timeout: Duration,
}

pub async fn run(args: Args) -> Result<()> {
    let client = kube::Client::try_default()
        .await
        .context("cannot find a cluster; set KUBECONFIG")?;
    let settings = Settings {
        instance: args.instance,
        namespaces: args.namespace,
        lease_namespace: args
            .lease_namespace
            .unwrap_or_else(|| client.default_namespace().into()),
        identity_namespaces: args.identity_namespaces,
        token_file: args.token_file,
        listen: args.listen,
        resync: args.resync,
        request_timeout: args.request_timeout,
        clock: Clock::default(),
    };
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    };
    Ok(operator::run(client, settings, shutdown).await?)
}

fn dns_label(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid = (1..=63).contains(&text.len())
        && text.chars().all(is_allowed)
        && text.trim_matches('-') == text;
    is_valid
        .then(|| text.to_owned())
        .ok_or("use up to 63 lower-case letters, digits and inner hyphens")
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let duration = humantime::parse_duration(text)
        .ok()
        .filter(|duration| allowed.contains(duration));
    duration.ok_or("give a duration from 100ms to 1h, such as 45s")
}
