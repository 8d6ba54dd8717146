//! What the operator reports. Status never authorises anything.

use chrono::{DateTime, Utc};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::couch::Limits;
use crate::plan::Phase;

/// No generation is this one, so a new object never looks finished.
pub(super) const NEVER_OBSERVED: i64 = -1;

/// What the operator last saw of the server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AccountStatus {
    /// The generation of the spec that this status is about; -1 until there is one.
    pub observed_generation: i64,
    /// `Ready`, with `Reconciling` or `Stalled` while they are true.
    pub conditions: Vec<Condition>,
    /// How many databases the server holds, whoever made them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub databases: Option<u32>,
    /// The budget in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_databases: Option<u32>,
    /// When the budget will first have no room for a box that is due. Absent if not within ten
    /// years.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_at: Option<DateTime<Utc>>,
    /// The throttle in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<LimitsStatus>,
}

impl Default for AccountStatus {
    fn default() -> Self {
        Self {
            observed_generation: NEVER_OBSERVED,
            conditions: Vec::new(),
            databases: None,
            max_databases: None,
            full_at: None,
            limits: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LimitsStatus {
    /// Bulk requests in flight.
    pub concurrency: u32,
    /// Documents read a second. Absent if there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reads_per_second: Option<u32>,
    /// Documents written a second. Absent if there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writes_per_second: Option<u32>,
    /// Global queries a second. Absent if there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queries_per_second: Option<u32>,
}

impl From<Limits> for LimitsStatus {
    fn from(limits: Limits) -> Self {
        Self {
            concurrency: limits.concurrency,
            reads_per_second: limits.rates.reads,
            writes_per_second: limits.rates.writes,
            queries_per_second: limits.rates.queries,
        }
    }
}

/// What the operator last saw of the boxes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CollectionStatus {
    /// The generation of the spec that this status is about; -1 until there is one.
    pub observed_generation: i64,
    /// `Ready` says that the current box can be used. Other trouble shows in `UpcomingReady`,
    /// `RetentionHealthy` and `WithinBudget`. `Reconciling` and `Stalled` appear while they are
    /// true.
    pub conditions: Vec<Condition>,
    /// The current box, once it is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current: Option<String>,
    /// The next box, once it is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// When the next box becomes the current one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotates_at: Option<DateTime<Utc>>,
    /// How many boxes exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub box_count: Option<u32>,
    /// The boxes. A large collection lists only some; `timebox status` shows all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub boxes: Vec<BoxStatus>,
}

impl Default for CollectionStatus {
    fn default() -> Self {
        Self {
            observed_generation: NEVER_OBSERVED,
            conditions: Vec::new(),
            current: None,
            next: None,
            rotates_at: None,
            box_count: None,
            boxes: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BoxStatus {
    /// The database's name.
    pub name: String,
    /// Where the box is in its life.
    pub phase: Phase,
    /// What happens next, when, and what blocks it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// How far the restore has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RestoreStatus {
    /// The generation of the spec that this status is about; -1 until there is one.
    pub observed_generation: i64,
    /// `Ready`, with `Reconciling` or `Stalled` while they are true.
    pub conditions: Vec<Condition>,
    /// Where the restore is in its life.
    pub phase: RestorePhase,
    /// What a running restore is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// How many revisions that stage has handled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revisions_done: Option<u64>,
    /// How many revisions that stage has to handle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revisions_total: Option<u64>,
    /// When the `ttl` runs out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ends_at: Option<DateTime<Utc>>,
}

impl Default for RestoreStatus {
    fn default() -> Self {
        Self {
            observed_generation: NEVER_OBSERVED,
            conditions: Vec::new(),
            phase: RestorePhase::Pending,
            stage: None,
            revisions_done: None,
            revisions_total: None,
            ends_at: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestorePhase {
    #[default]
    Pending,
    Restoring,
    Restored,
    Ended,
}
