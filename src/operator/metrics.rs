//! Prometheus metrics. Gauges are computed at each scrape, so none outlives its resource.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::world::Key;
use crate::progress::Progress;

pub type Labels = Vec<(&'static str, String)>;

/// A metric's name after `timebox_`, and its help text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric(&'static str, &'static str);

pub const LEADER: Metric = Metric("leader", "Whether this process holds the Lease");
pub const CONDITION: Metric = Metric(
    "condition",
    "A resource's condition: 1 if true, 0 if false, -1 if unknown",
);
pub const BOXES: Metric = Metric("boxes", "Boxes in each phase");
pub const DOCUMENTS: Metric = Metric("documents", "Live documents in the boxes of each phase");
pub const BYTES: Metric = Metric("bytes", "Size on disk of the boxes of each phase");
pub const ROTATION: Metric = Metric(
    "rotation_seconds",
    "Time until the next box becomes the current one",
);
pub const OVERDUE: Metric = Metric(
    "retirement_overdue_seconds",
    "How long the longest-waiting box has been due to retire",
);
pub const JOB_DONE: Metric = Metric(
    "job_revisions_done",
    "Revisions that a running retirement or restore has handled in its stage",
);
pub const JOB_EXPECTED: Metric = Metric(
    "job_revisions_expected",
    "Revisions that the stage has to handle",
);
pub const DATABASES: Metric = Metric(
    "account_databases",
    "Databases on the server, whoever made them",
);
pub const BUDGET: Metric = Metric("account_max_databases", "The database budget in force");
pub const HEADROOM: Metric = Metric(
    "account_headroom",
    "Databases that the budget still has room for",
);
pub const FULL_IN: Metric = Metric(
    "account_full_seconds",
    "Time until the budget is forecast to be full",
);
pub const REQUESTS: Metric = Metric("account_requests", "Requests sent to the server");
pub const RATE_LIMITED: Metric = Metric(
    "account_rate_limited",
    "Requests that the server answered with 429",
);
pub const THROTTLED: Metric = Metric(
    "account_throttled_seconds",
    "Time that requests were held back to stay within the rates",
);

type Source = Mutex<Option<Box<dyn Fn(&mut Scrape) + Send>>>;

#[derive(Default)]
pub struct Metrics {
    events: Family<Labels, Counter>,
    failures: Family<Labels, Counter>,
    sources: Mutex<Vec<Weak<Source>>>,
}

/// A worker's figures, which are scraped for as long as it keeps this.
pub struct Figures(Arc<Source>);

impl Figures {
    pub fn set(&self, source: impl Fn(&mut Scrape) + Send + 'static) {
        *self.0.lock() = Some(Box::new(source));
    }
}

#[derive(Default)]
pub struct Scrape {
    gauges: BTreeMap<Metric, Family<Labels, Gauge<f64, AtomicU64>>>,
    counters: BTreeMap<Metric, Family<Labels, Counter<f64, AtomicU64>>>,
}

impl Scrape {
    pub fn gauge(&mut self, metric: Metric, labels: &Labels, value: f64) {
        self.gauges
            .entry(metric)
            .or_default()
            .get_or_create(labels)
            .set(value);
    }

    pub fn counter(&mut self, metric: Metric, labels: &Labels, count: &AtomicU64, scale: f64) {
        self.counters
            .entry(metric)
            .or_default()
            .get_or_create(labels)
            .inc_by(count.load(Relaxed) as f64 * scale);
    }

    pub fn conditions(&mut self, kind: &str, key: &Key, conditions: &[Condition]) {
        for condition in conditions {
            let value = match condition.status.as_str() {
                "True" => 1.0,
                "False" => 0.0,
                _ => -1.0,
            };
            let more = [
                ("kind", kind),
                ("type", &condition.type_),
                ("reason", &condition.reason),
            ];
            self.gauge(CONDITION, &labels(key, "name", &more), value);
        }
    }

    pub fn job(&mut self, collection: &Key, database: &str, progress: &Progress) {
        let stage = progress.stage();
        if stage.name.is_empty() {
            return;
        }
        let labels = labels(
            collection,
            "collection",
            &[("database", database), ("stage", stage.name)],
        );
        self.gauge(JOB_DONE, &labels, stage.done as f64);
        if let Some(total) = stage.total {
            self.gauge(JOB_EXPECTED, &labels, total as f64);
        }
    }
}

/// The resource's namespace, its name under the label `role`, and `more`.
pub fn labels(key: &Key, role: &'static str, more: &[(&'static str, &str)]) -> Labels {
    let own = [("namespace", key.namespace.as_str()), (role, &key.name)];
    own.iter()
        .chain(more)
        .map(|&(name, value)| (name, value.to_owned()))
        .collect()
}

impl Metrics {
    pub fn figures(&self) -> Figures {
        let source = Arc::default();
        let mut sources = self.sources.lock();
        sources.retain(|source| source.strong_count() > 0);
        sources.push(Arc::downgrade(&source));
        Figures(source)
    }

    pub fn count_event(&self, labels: Labels) {
        self.events.get_or_create(&labels).inc();
    }

    pub fn count_failure(&self, labels: Labels) {
        self.failures.get_or_create(&labels).inc();
    }

    pub fn render(&self, leads: bool) -> String {
        let mut scrape = Scrape::default();
        scrape.gauge(LEADER, &Labels::new(), f64::from(u8::from(leads)));
        for source in self.sources.lock().iter().filter_map(Weak::upgrade) {
            if let Some(source) = &*source.lock() {
                source(&mut scrape);
            }
        }
        let mut registry = Registry::with_prefix("timebox");
        registry.register(
            "events",
            "Things that happened to boxes, by reason",
            self.events.clone(),
        );
        registry.register(
            "failures",
            "Failed attempts, by reason",
            self.failures.clone(),
        );
        for (Metric(name, help), family) in scrape.gauges {
            registry.register(name, help, family);
        }
        for (Metric(name, help), family) in scrape.counters {
            registry.register(name, help, family);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a String cannot fail");
        text
    }
}
