//! Where a bucket is, and how objects are written to it.

use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};

#[derive(Clone, Debug, PartialEq)]
pub struct S3Settings {
    pub bucket: String,
    /// Slashes around it are ignored. Empty means the whole bucket.
    pub prefix: String,
    /// `None` means AWS.
    pub endpoint: Option<String>,
    /// `None` means the ambient region with ambient credentials, and otherwise `us-east-1`.
    pub region: Option<String>,
    /// `None` means true when `endpoint` is set.
    pub force_path_style: Option<bool>,
    /// `None` means the process's own identity, found as the AWS SDK finds it.
    pub credentials: Option<S3Credentials>,
    /// PEM certificates to trust besides the system's.
    pub ca: Option<Vec<u8>>,
    /// For data. The catalog stays in the bucket's default class.
    pub storage_class: Option<String>,
    pub server_side_encryption: Option<Encryption>,
    pub object_lock: Option<ObjectLock>,
    /// How long the store may stay silent during a request.
    pub timeout: Duration,
}

impl S3Settings {
    pub fn new(bucket: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self {
            bucket: bucket.into(),
            prefix: prefix.into(),
            endpoint: None,
            region: None,
            force_path_style: None,
            credentials: None,
            ca: None,
            storage_class: None,
            server_side_encryption: None,
            object_lock: None,
            timeout: Duration::from_secs(60),
        }
    }

    /// `s3://bucket/prefix`.
    pub fn location(&self) -> String {
        let location = format!("s3://{}/{}", self.bucket, self.prefix.trim_matches('/'));
        location.trim_end_matches('/').into()
    }
}

/// White space around each value is ignored.
#[derive(Clone, Debug)]
pub struct S3Credentials {
    pub access_key_id: String,
    pub secret_access_key: SecretString,
    pub session_token: Option<SecretString>,
}

impl S3Credentials {
    /// The key id, the secret and the token.
    pub(super) fn expose(&self) -> (&str, &str, Option<&str>) {
        let token = self.session_token.as_ref();
        (
            self.access_key_id.trim(),
            self.secret_access_key.expose_secret().trim(),
            token
                .map(|token| token.expose_secret().trim())
                .filter(|token| !token.is_empty()),
        )
    }
}

impl PartialEq for S3Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encryption {
    /// SSE-S3, with keys that the store manages.
    Aes256,
    /// SSE-KMS. `None` uses the store's default key.
    Kms { key_id: Option<String> },
}

/// The retention of every object, counted from its upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectLock {
    pub mode: LockMode,
    pub retain_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    Governance,
    Compliance,
}
