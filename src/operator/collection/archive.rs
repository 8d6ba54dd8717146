//! A collection's store, tried when the collection is applied rather than a year later.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::operator::context::Context;
use crate::operator::events::Journal;
use crate::operator::problem::Problem;
use crate::operator::world::Collection;
use crate::store::{S3Settings, Store};

const HEALTHY_PROBE_INTERVAL: Duration = Duration::from_secs(6 * 3600);

#[derive(Default)]
pub(super) struct Archive {
    store: Option<(S3Settings, Store)>,
    /// Why there is no store, though the collection needs one.
    unresolved: Option<Problem>,
    /// The last probe of this store, and when it ended.
    verdict: Option<(Result<(), Problem>, Instant)>,
    /// In the background, since a store that hangs must not hold up the collection's readiness.
    probing: JoinSet<Result<(), Problem>>,
    failures: u32,
}

impl Archive {
    pub async fn resolve(&mut self, context: &Context, collection: &Collection) {
        self.unresolved = self.connect(context, collection).await.err();
        // A short outage of Kubernetes is no reason to cancel an archive.
        if self
            .unresolved
            .as_ref()
            .is_some_and(|problem| !problem.is_outage())
        {
            self.store = None;
        }
        let is_due = match &self.verdict {
            None => true,
            Some((Ok(()), at)) => at.elapsed() > HEALTHY_PROBE_INTERVAL,
            Some((Err(_), at)) => at.elapsed() > context.backoff(self.failures, 1) / 2,
        };
        if let Some(store) = self
            .store()
            .filter(|_| is_due && self.probing.is_empty() && !collection.policy.suspend)
        {
            self.probing.spawn(async move { Ok(store.probe().await?) });
        }
    }

    async fn connect(&mut self, context: &Context, collection: &Collection) -> Result<(), Problem> {
        let archives = collection
            .policy
            .retention
            .as_ref()
            .is_none_or(|retention| retention.action.archives());
        let Some(spec) = collection.object.s3().filter(|_| archives) else {
            *self = Self::default();
            return Ok(());
        };
        let settings = context.resolver.s3(&collection.key.namespace, spec).await?;
        if self
            .store
            .as_ref()
            .is_none_or(|(known, _)| *known != settings)
        {
            *self = Self::default();
            self.store = Some((settings.clone(), Store::s3(settings).await?));
        }
        Ok(())
    }

    /// Resolves when a probe ends with something new to report. `None` if there is none to wait for.
    pub async fn probed(&mut self, journal: &Journal) -> Option<()> {
        let verdict = self
            .probing
            .join_next()
            .await?
            .unwrap_or_else(|error| Err(Problem::new("ProbeCrashed", error)));
        self.failures = verdict.as_ref().map_or(self.failures + 1, |()| 0);
        if let Err(problem) = &verdict {
            journal.failure("", problem);
        }
        let reason =
            |verdict: &Result<(), Problem>| verdict.as_ref().err().map(|problem| problem.reason);
        let is_news = self
            .verdict
            .as_ref()
            .is_none_or(|(before, _)| reason(before) != reason(&verdict));
        self.verdict = Some((verdict, Instant::now()));
        is_news.then_some(())
    }

    pub fn store(&self) -> Option<Store> {
        self.store.as_ref().map(|(_, store)| store.clone())
    }

    pub fn location(&self) -> Option<String> {
        self.store.as_ref().map(|(_, store)| store.to_string())
    }

    pub fn problem(&self) -> Option<Problem> {
        let probed = self.verdict.as_ref().filter(|_| self.store.is_some());
        self.unresolved.clone().or_else(|| probed?.0.clone().err())
    }

    pub fn is_untried(&self) -> bool {
        self.store.is_some() && self.verdict.is_none()
    }
}
