use chrono::{DateTime, Utc};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, Error, LocalRef, RestoreStatus, Result, S3Spec, created, rules};
use crate::calendar::{Calendar, Slot};

/// Which box to bring back, from where, and for how long.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "timebox.dev",
    version = "v1alpha1",
    kind = "TimeBoxRestore",
    namespaced,
    shortname = "tbr",
    category = "timebox",
    status = "RestoreStatus",
    derive = "PartialEq",
    doc = "Brings an archived box back, and keeps it from retiring until the restore ends or is removed."
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules::restore)]
pub struct TimeBoxRestoreSpec {
    /// The TimeBoxedCollection that the box belongs to, in the same namespace. Immutable.
    pub collection_ref: LocalRef,
    /// The box, such as `orders_2025_03`. It must be one of the collection's names. Immutable.
    #[schemars(transform = rules::database_name)]
    pub database: String,
    /// Where its archives are. Default: the collection's `archive`.
    pub from: Option<RestoreSource>,
    /// Which archives to use, when the name has some from several servers or owners. `timebox ls`
    /// shows them. Default: all that are not superseded.
    pub select: Option<Selection>,
    /// How long after its creation the restore ends, such as `36h` or `7d`. The box then retires
    /// as usual, and the restore does not start again. Default: it lasts until it is removed.
    pub ttl: Option<DurationText>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RestoreSource {
    /// An S3 bucket, or one of a compatible store.
    pub s3: S3Spec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Selection {
    /// Only the archives of this server, by its URL or its uuid.
    #[schemars(length(min = 1, max = 2048))]
    pub server: Option<String>,
    /// Only the archives of this owner, as `instance/namespace/name`.
    #[schemars(length(min = 1, max = 600))]
    pub owner: Option<String>,
    /// Only the archive with this id.
    #[schemars(length(min = 1, max = 253))]
    pub archive: Option<String>,
}

impl TimeBoxRestore {
    /// When its `ttl` runs out. `None` if it has none, or is not yet applied.
    pub fn ends_at(&self) -> Result<Option<DateTime<Utc>>> {
        let ttl = self.spec.ttl.as_ref().map(|ttl| ttl.parse("ttl"));
        Ok(created(self)
            .zip(ttl.transpose()?)
            .map(|(at, ttl)| at + ttl))
    }

    /// The period of its database, which must have one of the collection's names.
    pub fn slot(&self, calendar: &Calendar) -> Result<Slot> {
        let name = &self.spec.database;
        calendar.parse(name).ok_or_else(|| {
            let example = calendar.name(calendar.slot_at(created(self).unwrap_or_default()));
            let collection = &self.spec.collection_ref.name;
            let problem = format!("{name} is no name of collection {collection}, as {example} is");
            Error::invalid("database", problem)
        })
    }

    pub fn s3(&self) -> Option<&S3Spec> {
        self.spec.from.as_ref().map(|from| &from.s3)
    }

    /// The Secrets that it reads itself, all in its own namespace.
    pub fn secret_names(&self) -> Vec<&str> {
        self.s3().map(S3Spec::secret_names).unwrap_or_default()
    }
}
