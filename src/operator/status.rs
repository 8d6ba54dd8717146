//! Conditions, and writing a status only when it has changed.

use std::time::SystemTime;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::context::Context;
use super::problem::{Problem, kubernetes};
use super::world::{Entry, Kind};

pub const FIELD_MANAGER: &str = "timebox";
const LONGEST_MESSAGE: usize = 1000;

pub enum Verdict {
    /// With a reason and a message.
    True(&'static str, String),
    False(Problem),
    Unknown(Problem),
}

impl Verdict {
    /// False for the first of `problems`, which also says how many more there are.
    pub fn unless(
        problems: impl IntoIterator<Item = Problem>,
        reason: &'static str,
        message: impl ToString,
    ) -> Self {
        let mut problems = problems.into_iter();
        match (problems.next(), problems.count()) {
            (None, _) => Self::True(reason, message.to_string()),
            (Some(problem), 0) => Self::False(problem),
            (Some(problem), more) => Self::False(Problem::new(
                problem.reason,
                format!("{problem} (and {more} more)"),
            )),
        }
    }
}

/// The conditions for `ready` and `others`, following kstatus. One whose status is as in `previous`
/// keeps its transition time.
pub fn conditions(
    ready: Verdict,
    others: Vec<(&'static str, Verdict)>,
    generation: i64,
    previous: &[Condition],
) -> Vec<Condition> {
    let abnormal = match &ready {
        Verdict::True(..) => None,
        Verdict::False(problem) | Verdict::Unknown(problem) => {
            let kind = if problem.is_stalling() {
                "Stalled"
            } else {
                "Reconciling"
            };
            Some((kind, Verdict::True(problem.reason, problem.message.clone())))
        }
    };
    let seconds = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    let now = Time(Timestamp::from_second(seconds as i64).unwrap_or_default());
    let condition = |(kind, verdict): (&str, Verdict)| {
        let (status, reason, message) = match verdict {
            Verdict::True(reason, message) => ("True", reason, message),
            Verdict::False(problem) => ("False", problem.reason, problem.message),
            Verdict::Unknown(problem) => ("Unknown", problem.reason, problem.message),
        };
        let same = previous
            .iter()
            .find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: shorten(message),
            observed_generation: Some(generation),
            last_transition_time: same.map_or(now.clone(), |old| old.last_transition_time.clone()),
        }
    };
    [("Ready", ready)]
        .into_iter()
        .chain(abnormal)
        .chain(others)
        .map(condition)
        .collect()
}

/// Fits the text in an Event, and keeps a status small.
pub fn shorten(mut text: String) -> String {
    if text.len() > LONGEST_MESSAGE {
        text.truncate(text.floor_char_boundary(LONGEST_MESSAGE));
        text.push('…');
    }
    text
}

/// Remembers what it wrote, because the watch's copy lags behind.
pub struct StatusWriter<S> {
    api: Api<DynamicObject>,
    name: String,
    frame: Value,
    pub last: S,
    /// A write that failed or was cancelled may have taken effect all the same.
    in_doubt: bool,
}

impl<S: Default + PartialEq + Serialize + DeserializeOwned> StatusWriter<S> {
    pub fn new<K: Kind>(context: &Context, entry: &Entry<K>) -> Self {
        let (resource, name) = (K::resource(), entry.key.name.clone());
        // The uid keeps a late write off a new resource of the same name.
        let metadata = json!({ "name": name, "uid": entry.raw.metadata.uid });
        Self {
            api: K::api(&context.client, &entry.key.namespace),
            name,
            frame: json!({ "apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata }),
            last: serde_json::from_value(entry.raw.data["status"].clone()).unwrap_or_default(),
            in_doubt: false,
        }
    }

    /// Says whether Kubernetes now has it.
    pub async fn write(&mut self, status: S) -> bool {
        if status == self.last && !self.in_doubt {
            return true;
        }
        self.in_doubt = true;
        let mut object = self.frame.clone();
        object["status"] = json!(status);
        // Under an older CRD, a field that it lacks must not cost the report that says so.
        let params = PatchParams::apply(FIELD_MANAGER)
            .force()
            .validation_ignore();
        let outcome = kubernetes(
            "write the status",
            self.api
                .patch_status(&self.name, &params, &Patch::Apply(object)),
        )
        .await;
        match &outcome {
            Ok(_) => (self.last, self.in_doubt) = (status, false),
            Err(problem) => tracing::warn!("{problem}"),
        }
        outcome.is_ok()
    }
}
