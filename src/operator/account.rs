//! A CouchAccount's worker: signs in, counts the databases and forecasts the budget.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::connections::{Attempt, Connection};
use super::context::{Context, RESYNCS_PER_FULL_CHECK};
use super::events::Journal;
use super::forecast;
use super::metrics::{self, Figures};
use super::problem::Problem;
use super::status::{StatusWriter, Verdict, conditions};
use super::world::{Account, Entry, Key};
use crate::api::AccountStatus;
use crate::couch::{Couch, Credentials, Settings};

/// Gathers the requests for a recount that come when many boxes are made at once.
const RECOUNT_DELAY: Duration = Duration::from_secs(1);

struct Worker {
    context: Arc<Context>,
    key: Key,
    status: StatusWriter<AccountStatus>,
    journal: Journal,
    figures: Figures,
    recount: Arc<Notify>,
    /// Kept after a failed login too, since it is the client that remembers not to try again soon.
    client: Option<(Settings, Couch)>,
    connection: Option<Arc<Connection>>,
}

pub async fn work(context: Arc<Context>, entry: Arc<Entry<Account>>) {
    let mut worker = Worker {
        key: entry.key.clone(),
        status: StatusWriter::new(&context, &entry),
        journal: Journal::new(&context, &entry),
        figures: context.metrics.figures(),
        recount: Arc::default(),
        client: None,
        connection: None,
        context: context.clone(),
    };
    let (mut failures, mut counts_left) = (0, 0);
    loop {
        let Some(entry) = context.world.read().accounts.get(&worker.key).cloned() else {
            return;
        };
        let signs_in = counts_left == 0 || failures > 0;
        counts_left = if signs_in {
            RESYNCS_PER_FULL_CHECK
        } else {
            counts_left - 1
        };
        failures = if worker.reconcile(&entry, signs_in).await {
            0
        } else {
            failures + 1
        };
        let pause = if failures == 0 {
            context.resync()
        } else {
            context.backoff(failures, 1)
        };
        tokio::select! {
            biased;
            () = entry.signals.wake.notified() => counts_left = 0,
            () = async { worker.recount.notified().await; tokio::time::sleep(RECOUNT_DELAY).await } => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

impl Worker {
    /// Says whether all went well.
    async fn reconcile(&mut self, entry: &Entry<Account>, signs_in: bool) -> bool {
        let outcome = match &entry.spec {
            Ok(account) => self.look(account, signs_in).await,
            Err(problem) => Err(problem.clone()),
        };
        if outcome.as_ref().is_err_and(|problem| !problem.is_outage()) {
            self.connection = None;
        }
        let has_news = entry.spec.as_ref().map_or(true, |account| {
            let attempt = Attempt {
                account: account.clone(),
                connection: self.connection.clone(),
                problem: outcome.as_ref().err().cloned(),
                recount: self.recount.clone(),
            };
            self.context.connections.record(&self.key, attempt)
        });
        if has_news {
            self.context.world.read().wake_users_of(&self.key);
        }

        let mut status = AccountStatus {
            observed_generation: entry.generation(),
            ..self.status.last.clone()
        };
        let ready = match (&outcome, &entry.spec) {
            (Ok(connection), Ok(account)) => self.describe(connection, account, &mut status).await,
            (Err(problem), _) | (_, Err(problem)) => {
                self.journal.failure("", problem);
                Verdict::False(problem.clone())
            }
        };
        status.conditions = conditions(ready, Vec::new(), entry.generation(), &status.conditions);
        self.export(status.clone());
        self.status.write(status).await && outcome.is_ok()
    }

    async fn look(
        &mut self,
        account: &Account,
        signs_in: bool,
    ) -> Result<Arc<Connection>, Problem> {
        let connection = match self.connection.clone().filter(|_| !signs_in) {
            Some(connection) => connection,
            None => self.sign_in(account).await?,
        };
        let names = connection.couch.database_names().await?;
        connection.board.lock().names = Arc::new(names);
        Ok(self.connection.insert(connection).clone())
    }

    async fn sign_in(&mut self, account: &Account) -> Result<Arc<Connection>, Problem> {
        let mut settings = self.context.resolver.account(&account.0).await?;
        // New credentials go into the same client, so that an archive under way carries on.
        let credentials = std::mem::replace(&mut settings.credentials, Credentials::Anonymous);
        let couch = match &self.client {
            Some((known, couch)) if *known == settings => couch.clone(),
            _ => {
                self.connection = None;
                self.client
                    .insert((settings.clone(), Couch::new(settings)?))
                    .1
                    .clone()
            }
        };
        couch.set_credentials(credentials);
        couch.discover().await?;
        Ok(self
            .connection
            .clone()
            .unwrap_or_else(|| self.context.connections.connect(couch)))
    }

    async fn describe(
        &self,
        connection: &Connection,
        account: &Account,
        status: &mut AccountStatus,
    ) -> Verdict {
        let names = connection.board.lock().names.clone();
        let budget = account.0.max_databases(&connection.couch);
        status.databases = names.len().try_into().ok();
        status.max_databases = Some(budget);
        status.full_at = forecast::full_at(&self.context, connection, names, budget).await;
        status.limits = Some(connection.couch.limits().into());
        Verdict::True(
            "Connected",
            format!("Connected to {}", connection.couch.identity().url),
        )
    }

    fn export(&self, status: AccountStatus) {
        let (key, clock) = (self.key.clone(), self.context.settings.clock.clone());
        let couch = self.client.as_ref().map(|(_, couch)| couch.clone());
        self.figures.set(move |scrape| {
            let labels = metrics::labels(&key, "account", &[]);
            scrape.conditions("CouchAccount", &key, &status.conditions);
            if let Some((count, budget)) = status
                .databases
                .map(f64::from)
                .zip(status.max_databases.map(f64::from))
            {
                scrape.gauge(metrics::DATABASES, &labels, count);
                scrape.gauge(metrics::BUDGET, &labels, budget);
                scrape.gauge(metrics::HEADROOM, &labels, budget - count);
            }
            if let Some(full_at) = status.full_at {
                scrape.gauge(
                    metrics::FULL_IN,
                    &labels,
                    (full_at - clock.now()).as_seconds_f64().max(0.0),
                );
            }
            if let Some(usage) = couch.as_ref().map(Couch::usage) {
                scrape.counter(metrics::REQUESTS, &labels, &usage.requests, 1.0);
                scrape.counter(metrics::RATE_LIMITED, &labels, &usage.rate_limited, 1.0);
                scrape.counter(metrics::THROTTLED, &labels, &usage.waited_micros, 1e-6);
            }
        });
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.context.connections.forget(&self.key, &self.recount);
    }
}
