//! The Kubernetes resources, and their conversion into the plain types that the rest works on.
//!
//! `crds/` and `docs/resources.md` are generated from these types: run `make generate`.

mod access;
mod account;
mod collection;
mod duration;
mod error;
pub mod manifests;
mod policy;
#[cfg(test)]
mod reference;
pub mod resolve;
mod restore;
mod rules;
mod s3;
pub mod schema;
mod status;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use account::{
    Auth, BasicAuth, Budget, CouchAccount, CouchAccountSpec, IamAuth, Tenant, Throttle, Tls,
    TrustedProfile,
};
pub use collection::{
    AccountRef, ArchiveSpec, DatabaseSpec, DesignDocsSpec, Principals, RetentionSpec, SecuritySpec,
    TimeBoxedCollection, TimeBoxedCollectionSpec,
};
pub use duration::DurationText;
pub use error::{Error, Result};
pub use restore::{RestoreSource, Selection, TimeBoxRestore, TimeBoxRestoreSpec};
pub use s3::{EncryptionAlgorithm, EncryptionSpec, LockMode, ObjectLockSpec, S3SecretRef, S3Spec};
pub use status::{
    AccountStatus, BoxStatus, CollectionStatus, LimitsStatus, RestorePhase, RestoreStatus,
};

/// An object in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LocalRef {
    /// Its name.
    #[schemars(transform = rules::object_name)]
    pub name: String,
}

/// Certificates in a Secret of the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CaSecretRef {
    /// The Secret's name.
    #[schemars(transform = rules::object_name)]
    pub name: String,
    /// The key that holds the certificates, as PEM. Default: `ca.crt`.
    #[schemars(length(min = 1, max = 253))]
    pub key: Option<String>,
}

/// The namespace of an object. One that was read from a file may name none.
fn namespace_of(object: &impl kube::Resource) -> &str {
    object.meta().namespace.as_deref().unwrap_or("default")
}

/// When an object was created, if it has been.
fn created(object: &impl kube::Resource) -> Option<chrono::DateTime<chrono::Utc>> {
    let time = object.meta().creation_timestamp.as_ref()?;
    Some(std::time::SystemTime::from(time.0).into())
}

/// Text without its BOM.
fn read_text(bytes: impl std::io::Read) -> std::io::Result<String> {
    let mut reader = encoding_rs_io::DecodeReaderBytesBuilder::new();
    std::io::read_to_string(reader.strip_bom(true).utf8_passthru(true).build(bytes))
}
