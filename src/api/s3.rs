use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CaSecretRef, DurationText, Error, Result, rules};
use crate::store::{self, Encryption, ObjectLock, S3Settings};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3Spec {
    /// The bucket's name. It must exist.
    #[schemars(transform = rules::bucket)]
    pub bucket: String,
    /// The path in the bucket, such as `timebox/production`. Default: its top.
    #[schemars(length(max = 512))]
    pub prefix: Option<String>,
    /// The store's URL, such as `https://minio.storage:9000`. Default: AWS.
    #[schemars(transform = rules::url)]
    pub endpoint: Option<String>,
    /// The bucket's region. Default: the operator's when it uses its own credentials, and
    /// otherwise `us-east-1`.
    #[schemars(length(min = 1, max = 64))]
    pub region: Option<String>,
    /// Put the bucket's name in the URL's path, and not in its host. Default: true when `endpoint`
    /// is set.
    pub force_path_style: Option<bool>,
    /// The access keys, in a Secret of the same namespace. Default: the operator's own AWS
    /// credentials, which serve only the namespaces in its `--identity-namespaces`.
    pub secret_ref: Option<S3SecretRef>,
    /// Authorities to trust for the store, besides the system's.
    pub ca_secret_ref: Option<CaSecretRef>,
    /// The storage class of the data, such as `STANDARD_IA`. Offline classes are refused.
    /// Default: the bucket's.
    #[schemars(transform = rules::storage_class)]
    pub storage_class: Option<String>,
    /// How the store encrypts the objects. Default: as the bucket says.
    pub server_side_encryption: Option<EncryptionSpec>,
    /// Keeps each object from being deleted for a time. The bucket must have object lock enabled.
    pub object_lock: Option<ObjectLockSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3SecretRef {
    /// The Secret's name.
    #[schemars(transform = rules::object_name)]
    pub name: String,
    /// The key of the access key's id. Default: `AWS_ACCESS_KEY_ID`.
    #[schemars(length(min = 1, max = 253))]
    pub access_key_id_key: Option<String>,
    /// The key of the secret access key. Default: `AWS_SECRET_ACCESS_KEY`.
    #[schemars(length(min = 1, max = 253))]
    pub secret_access_key_key: Option<String>,
    /// The key of a session token. Default: `AWS_SESSION_TOKEN`, if the Secret has it.
    #[schemars(length(min = 1, max = 253))]
    pub session_token_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules::encryption)]
pub struct EncryptionSpec {
    /// `AES256` uses keys that the store manages, and `aws:kms` a KMS key.
    pub algorithm: EncryptionAlgorithm,
    /// The KMS key's id or ARN. Default: the store's default key.
    #[schemars(length(min = 1, max = 2048))]
    pub kms_key_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EncryptionAlgorithm {
    #[serde(rename = "AES256")]
    Aes256,
    #[serde(rename = "aws:kms")]
    Kms,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectLockSpec {
    /// A privileged user can lift a `Governance` lock. Nobody can lift a `Compliance` lock.
    pub mode: LockMode,
    /// How long each object is locked after its upload, such as `365d`.
    #[schemars(transform = rules::not_zero)]
    pub retain_for: DurationText,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LockMode {
    Governance,
    Compliance,
}

impl S3Spec {
    pub fn secret_names(&self) -> Vec<&str> {
        let keys = self.secret_ref.iter().map(|secret| secret.name.as_str());
        let ca = self.ca_secret_ref.iter().map(|secret| secret.name.as_str());
        keys.chain(ca).collect()
    }

    /// The settings, apart from those that are in Secrets.
    pub fn settings(&self) -> Result<S3Settings> {
        let encryption = self.server_side_encryption.as_ref();
        let lock = self.object_lock.as_ref();
        Ok(S3Settings {
            endpoint: self.endpoint.clone(),
            region: self.region.clone(),
            force_path_style: self.force_path_style,
            storage_class: self.storage_class.clone(),
            server_side_encryption: encryption.map(|spec| match spec.algorithm {
                EncryptionAlgorithm::Aes256 => Encryption::Aes256,
                EncryptionAlgorithm::Kms => Encryption::Kms {
                    key_id: spec.kms_key_id.clone(),
                },
            }),
            object_lock: lock.map(ObjectLockSpec::settings).transpose()?,
            ..S3Settings::new(&self.bucket, self.prefix.as_deref().unwrap_or_default())
        })
    }
}

impl ObjectLockSpec {
    fn settings(&self) -> Result<ObjectLock> {
        const FIELD: &str = "archive.s3.objectLock.retainFor";
        let retain_for = self.retain_for.parse(FIELD)?.to_std().ok();
        Ok(ObjectLock {
            mode: match self.mode {
                LockMode::Governance => store::LockMode::Governance,
                LockMode::Compliance => store::LockMode::Compliance,
            },
            retain_for: retain_for
                .filter(|time| !time.is_zero())
                .ok_or_else(|| Error::invalid(FIELD, rules::NOT_ZERO_ADVICE))?,
        })
    }
}
