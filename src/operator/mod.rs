//! The Kubernetes operator: one worker for each resource, run by whichever process holds the Lease.
//!
//! Workers are plain tasks rather than kube's controllers because they wake by a clock that is
//! passed in, and own background jobs that must end with them.

mod account;
mod collection;
mod connections;
mod context;
mod events;
mod forecast;
mod http;
mod leader;
mod metrics;
mod problem;
mod restore;
mod status;
mod supervisor;
mod turnstile;
mod watch;
mod world;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::clock::Clock;
use context::Context;
use leader::Elector;

/// How long a shutdown waits for a delete that is in flight, and for Events to be sent.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Settings {
    /// Part of each box's owner, so two operators with different names never share a box.
    pub instance: String,
    /// The namespaces to watch. Empty means all.
    pub namespaces: Vec<String>,
    pub lease_namespace: String,
    /// The namespaces that may use the operator's own identity.
    pub identity_namespaces: Vec<String>,
    /// Where a trusted profile's token is. `None` means IBM's usual places.
    pub token_file: Option<std::path::PathBuf>,
    /// Where to serve `/metrics`, `/healthz` and `/readyz`.
    pub listen: Option<SocketAddr>,
    /// How often to look for changes on the servers. Retries are paced by it too.
    pub resync: Duration,
    /// How long a server or a store may stay silent during a request.
    pub request_timeout: Duration,
    pub clock: Clock,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen {
        address: SocketAddr,
        cause: std::io::Error,
    },
    #[error("lost the Lease, so another process may take over: {0}")]
    LeaseLost(String),
    #[error("a worker crashed: {0}")]
    Crashed(String),
}

/// Runs until `shutdown` resolves or the Lease is lost. Dropping the future stops all work at once.
pub async fn run(
    client: kube::Client,
    settings: Settings,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let mut elector = Elector::new(&client, &settings);
    let context = Arc::new(Context::new(client, settings, elector.leadership()));
    let _http = match context.settings.listen {
        Some(address) => Some(AbortOnDropHandle::new(tokio::spawn(
            http::serve(address, context.clone()).await?,
        ))),
        None => None,
    };
    let mut shutdown = std::pin::pin!(shutdown);
    tokio::select! {
        () = elector.acquire() => {}
        () = &mut shutdown => return Ok(()),
    }

    let mut supervisor = supervisor::Supervisor::new(context.clone());
    let outcome = tokio::select! {
        why = elector.keep() => Err(Error::LeaseLost(why)),
        why = supervisor.run() => Err(Error::Crashed(why)),
        () = shutdown => Ok(()),
    };
    context.leadership.resign();
    if outcome.is_ok() {
        let _ = tokio::time::timeout(SHUTDOWN_PATIENCE, context.deleting.write()).await;
    }
    supervisor.stop().await;
    if !matches!(outcome, Err(Error::LeaseLost(_))) {
        elector.release().await;
        let _ = tokio::time::timeout(SHUTDOWN_PATIENCE, context.recorder.flush()).await;
    }
    outcome
}
