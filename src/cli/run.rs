use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::values::{DEFAULT_INSTANCE, DEFAULT_TIMEOUT, dns_label, interval};
use crate::clock::Clock;
use crate::operator::{self, Settings};

/// Run the operator
#[derive(clap::Args)]
#[command(after_help = "Example:\n  timebox run --namespace shop --listen 0.0.0.0:8080")]
pub struct Args {
    /// Names this operator in the boxes that it owns; keep it the same across reinstalls
    #[arg(long, default_value = DEFAULT_INSTANCE, value_name = "NAME", value_parser = dns_label)]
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
    #[arg(long, default_value = DEFAULT_TIMEOUT, value_name = "DURATION", value_parser = interval)]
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
