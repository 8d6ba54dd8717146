//! Logs what happens to a box, counts it, and tells Kubernetes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kube::runtime::events::{self, EventType, Reporter};
use tokio_util::task::TaskTracker;

use super::context::Context;
use super::problem::{Problem, kubernetes};
use super::status::shorten;
use super::world::{Entry, Key, Kind};
use crate::lifecycle::{Event, Events};

pub struct Recorder {
    recorder: events::Recorder,
    sending: TaskTracker,
}

impl Recorder {
    pub fn new(client: kube::Client) -> Self {
        let reporter = Reporter {
            controller: "timebox.dev/operator".into(),
            instance: std::env::var("HOSTNAME").ok(),
        };
        Self {
            recorder: events::Recorder::new(client, reporter),
            sending: TaskTracker::new(),
        }
    }

    pub async fn flush(&self) {
        self.sending.close();
        self.sending.wait().await;
    }
}

/// Reports on one resource.
#[derive(Clone)]
pub struct Journal {
    context: Arc<Context>,
    key: Key,
    subject: ObjectReference,
}

impl Journal {
    pub fn new<K: Kind>(context: &Arc<Context>, entry: &Entry<K>) -> Self {
        Self {
            context: context.clone(),
            key: entry.key.clone(),
            subject: entry.raw.object_ref(&K::resource()),
        }
    }

    /// `also` hears of each event after it is recorded.
    pub fn events(&self, also: impl Fn(&Event) + Send + Sync + 'static) -> Events {
        let journal = self.clone();
        Events::new(move |event| {
            let reason = format!("{:?}", event.kind);
            journal.context.metrics.count_event(journal.labels(&reason));
            journal.publish(
                event.kind.is_warning(),
                &reason,
                &event.database,
                &event.note,
            );
            also(&event);
        })
    }

    /// `database` is empty when the failure concerns no one box.
    pub fn failure(&self, database: &str, problem: &Problem) {
        self.context
            .metrics
            .count_failure(self.labels(problem.reason));
        self.publish(true, problem.reason, database, &problem.message);
    }

    fn labels(&self, reason: &str) -> super::metrics::Labels {
        let Key { namespace, name } = self.key.clone();
        let kind = self.subject.kind.clone().unwrap_or_default();
        vec![
            ("kind", kind),
            ("namespace", namespace),
            ("name", name),
            ("reason", reason.to_owned()),
        ]
    }

    fn publish(&self, is_warning: bool, reason: &str, database: &str, note: &str) {
        match is_warning {
            true => tracing::warn!(reason, database, "{note}"),
            false => tracing::info!(reason, database, "{note}"),
        }
        // Kubernetes folds Events that differ only in their notes, so each names its database.
        let related = ObjectReference {
            kind: Some("Database".into()),
            name: Some(database.into()),
            ..Default::default()
        };
        let event = events::Event {
            type_: if is_warning {
                EventType::Warning
            } else {
                EventType::Normal
            },
            reason: reason.into(),
            note: Some(shorten(note.into())),
            action: "Reconcile".into(),
            secondary: (!database.is_empty()).then_some(related),
        };
        let Recorder { recorder, sending } = &self.context.recorder;
        let (recorder, subject) = (recorder.clone(), self.subject.clone());
        sending.spawn(async move {
            if let Err(problem) =
                kubernetes("record an Event", recorder.publish(&event, &subject)).await
            {
                tracing::warn!("{problem}");
            }
        });
    }
}
