use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{CollectionStatus, DurationText, LocalRef, S3Spec, namespace_of, rules};
use crate::calendar::Period;
use crate::plan::{ApplyTo, RetireAction, Verification};

pub(super) const MOST_AHEAD: u32 = 1000;

/// How the boxes are named, made and retired.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "timebox.dev",
    version = "v1alpha1",
    kind = "TimeBoxedCollection",
    namespaced,
    shortname = "tbc",
    category = "timebox",
    status = "CollectionStatus",
    derive = "PartialEq",
    doc = "A database split by time into boxes, one for each period, such as `orders_2027_01`."
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules::collection)]
pub struct TimeBoxedCollectionSpec {
    /// The CouchAccount that holds the boxes.
    pub account_ref: AccountRef,
    /// What each box's name starts with. Immutable. Default: `metadata.name`.
    #[schemars(transform = rules::prefix)]
    pub prefix: Option<String>,
    /// How much time each box covers. `Hour` needs the time zone UTC, and a `Week` is an ISO week.
    /// Immutable. Default: `Month`.
    #[serde(default)]
    pub period: Period,
    /// The IANA time zone whose midnight starts a period, such as `America/Chicago`. Immutable.
    /// Default: `UTC`.
    #[schemars(transform = rules::time_zone)]
    pub time_zone: Option<String>,
    /// The name of a box: `{prefix}`, a separator (`_`, `-` or `/`), and each of `{YYYY}`, `{Q}`,
    /// `{MM}`, `{WW}`, `{DD}` and `{HH}` that the period needs. Immutable. Default: by period,
    /// such as `{prefix}_{YYYY}_{MM}`.
    #[schemars(transform = rules::name_format)]
    pub name_format: Option<String>,
    /// How many boxes exist beyond the current one. Default: enough to cover 48 hours.
    #[schemars(range(max = MOST_AHEAD))]
    pub create_ahead: Option<u32>,
    /// Take over the databases that have one of the collection's names and no owner. Retention
    /// then applies to them. Default: false.
    #[serde(default)]
    pub adopt_existing: bool,
    /// Take over the boxes of collections that are gone, each as `namespace/name`, or as
    /// `instance/namespace/name` if an operator with another `--instance` owned them.
    #[serde(default)]
    #[schemars(length(max = 32), transform = rules::owners)]
    pub adopt_from: Vec<String>,
    /// The settings of new boxes. Each defaults to that of the box before.
    pub database: Option<DatabaseSpec>,
    /// Where design docs come from. Default: each box's are copied forward to the next.
    pub design_docs: Option<DesignDocsSpec>,
    /// When and how boxes retire. Without it, nothing is ever sealed or deleted.
    pub retention: Option<RetentionSpec>,
    /// Where archives go. Needed by the actions that archive.
    pub archive: Option<ArchiveSpec>,
    /// Change nothing at all, and do not even rotate. Default: false.
    #[serde(default)]
    pub suspend: bool,
    /// Fields that this program does not know, kept so that it can refuse them.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AccountRef {
    /// Its name.
    #[schemars(transform = rules::object_name)]
    pub name: String,
    /// Its namespace. Another than the collection's must be granted in the account's `tenants`.
    /// Default: the collection's.
    #[schemars(transform = rules::namespace)]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DatabaseSpec {
    /// Whether new boxes are partitioned.
    pub partitioned: Option<bool>,
    /// The number of shards of new boxes, CouchDB's `q`.
    #[schemars(range(min = 1, max = 1024))]
    pub shards: Option<u32>,
    /// The `_security` of the current and upcoming boxes. Other keys than these are written as
    /// they are.
    pub security: Option<SecuritySpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = rules::security)]
pub struct SecuritySpec {
    /// Who may write design docs and `_security`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admins: Option<Principals>,
    /// Who may read and write. With empty `names` and `roles`, everyone may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub members: Option<Principals>,
    /// Cloudant's legacy API keys, each with its roles, such as `[_reader, _writer]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloudant: Option<BTreeMap<String, Vec<String>>>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub other: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Principals {
    /// Users.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub names: Option<Vec<String>>,
    /// Roles.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roles: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules::design_docs)]
pub struct DesignDocsSpec {
    /// A ConfigMap in the collection's namespace with one design doc under each key, `NAME.json`.
    pub config_map_ref: Option<LocalRef>,
    /// A database on the same server that holds the design docs.
    #[schemars(transform = rules::database_name)]
    pub template_database: Option<String>,
    /// Which boxes follow the ConfigMap or the template: the `Upcoming` ones, those and the
    /// `Current` one, or `All` that are not sealed. Default: `Current`.
    #[serde(default)]
    pub apply_to: ApplyTo,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules::retention)]
pub struct RetentionSpec {
    /// How many finished periods are kept, besides the current one.
    #[schemars(range(max = 1_000_000))]
    pub keep: u32,
    /// Set below `keep`, it lets a full budget retire the boxes between the two early.
    /// Default: `keep`.
    #[schemars(range(max = 1_000_000))]
    pub min_keep: Option<u32>,
    /// What happens to an expired box. `ArchiveOnly` never seals or deletes it.
    /// Default: `ArchiveAndDelete`.
    #[serde(default)]
    pub action: RetireAction,
    /// How long a box must be expired, with no document written, before it retires, such as `90m`,
    /// `36h` or `7d`. Default: `24h`.
    pub grace_period: Option<DurationText>,
    /// Boxes that are never sealed or deleted, by name.
    #[serde(default)]
    #[schemars(length(max = 1000), inner(length(min = 1, max = 238)))]
    pub holds: Vec<String>,
    /// Show what would retire, retire nothing, and keep rotating. Default: false.
    #[serde(default)]
    pub paused: bool,
    /// Fields that this program does not know, kept so that it can refuse them.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArchiveSpec {
    /// An S3 bucket, or one of a compatible store.
    pub s3: S3Spec,
    /// How an archive is checked. Both ways read it back and compare its revisions with the
    /// box's. `Compare` also checks every body against a second read of the box.
    /// Default: `Compare`.
    #[serde(default)]
    pub verify: Verification,
}

impl TimeBoxedCollection {
    /// The namespace and name of its CouchAccount.
    pub fn account_key(&self) -> (String, String) {
        let account = &self.spec.account_ref;
        let namespace = account.namespace.as_deref().unwrap_or(namespace_of(self));
        (namespace.into(), account.name.clone())
    }

    pub fn s3(&self) -> Option<&S3Spec> {
        self.spec.archive.as_ref().map(|archive| &archive.s3)
    }

    /// The Secrets that it reads, all in its own namespace.
    pub fn secret_names(&self) -> Vec<&str> {
        self.s3().map(S3Spec::secret_names).unwrap_or_default()
    }

    /// The ConfigMap that holds its design docs.
    pub fn config_map_name(&self) -> Option<&str> {
        let reference = self.spec.design_docs.as_ref()?.config_map_ref.as_ref()?;
        Some(&reference.name)
    }
}
