//! Where archives are kept: an S3 bucket or a directory. Nothing here deletes or overwrites.

mod directory;
mod error;
mod s3;
mod s3_client;
mod settings;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use directory::Directory;
pub use error::Error;
use s3::Bucket;
pub use settings::{Encryption, LockMode, ObjectLock, S3Credentials, S3Settings};

const PROBE: &[u8] = b"Timebox wrote this to check that it can store archives here.\n";

/// Cheap to clone. Keys are relative to the location, with `/` between their segments.
#[derive(Clone)]
pub struct Store(Arc<Backend>);

enum Backend {
    S3(Box<Bucket>),
    Directory(Directory),
}

/// Which objects the storage class applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Data,
    Catalog,
}

#[derive(Clone, Debug)]
pub struct Object {
    pub bytes: Bytes,
    pub version: Option<String>,
}

/// An object as a listing shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub size: u64,
    /// Opaque. It changes when the object is replaced.
    pub tag: String,
}

impl Store {
    /// Sends nothing to the store.
    pub async fn s3(settings: S3Settings) -> Result<Self, Error> {
        let bucket = Bucket::new(settings).await?;
        Ok(Self(Arc::new(Backend::S3(Box::new(bucket)))))
    }

    /// The directory is made by the first write.
    pub fn directory(path: impl Into<PathBuf>) -> Self {
        Self(Arc::new(Backend::Directory(Directory(path.into()))))
    }

    /// Where a person would look for `key`.
    pub fn locate(&self, key: &str) -> String {
        format!("{}/{key}", self.to_string().trim_end_matches('/'))
    }

    /// Stores an object and gives its version, if the store has versions.
    ///
    /// An object that is already there is left as it is, without an error: a repeated request
    /// cannot tell its own first attempt from a stranger's. Read back whatever matters.
    pub async fn put(&self, key: &str, bytes: Bytes, tier: Tier) -> Result<Option<String>, Error> {
        check_key(key)?;
        match &*self.0 {
            Backend::S3(bucket) => bucket.put_if_absent(key, bytes, tier).await,
            Backend::Directory(directory) => directory.put(key, bytes).await.map(|()| None),
        }
    }

    /// `None` only if the store itself says that there is no such object.
    pub async fn get(&self, key: &str, limit: u64) -> Result<Option<Object>, Error> {
        check_key(key)?;
        match &*self.0 {
            Backend::S3(bucket) => bucket.get(key, None, limit).await,
            Backend::Directory(directory) => directory.get(key, limit).await,
        }
    }

    /// An object as it was before something replaced or removed it.
    pub async fn get_version(
        &self,
        key: &str,
        version: &str,
        limit: u64,
    ) -> Result<Option<Object>, Error> {
        check_key(key)?;
        match &*self.0 {
            Backend::S3(bucket) => bucket.get(key, Some(version), limit).await,
            Backend::Directory(_) => Ok(None),
        }
    }

    /// Everything under `folder` at any depth, by key relative to it.
    pub async fn list(&self, folder: &str) -> Result<BTreeMap<String, Listed>, Error> {
        check_key(folder)?;
        match &*self.0 {
            Backend::S3(bucket) => bucket.list(folder).await,
            Backend::Directory(directory) => directory.list(folder).await,
        }
    }

    /// Proves that the store can be written, listed and read. It leaves one small object.
    pub async fn probe(&self) -> Result<(), Error> {
        let key = match &*self.0 {
            Backend::S3(bucket) => bucket.write_probe(PROBE.into()).await?,
            Backend::Directory(directory) => {
                directory.put("probe/directory", PROBE.into()).await?;
                "probe/directory".to_owned()
            }
        };
        let is_listed = !self.list("probe").await?.is_empty();
        let is_read = match self.get(&key, 4096).await {
            // A rule that covers the whole bucket moves an old probe too.
            Err(Error::Cold(_)) => true,
            read => read?.is_some_and(|object| object.bytes == PROBE),
        };
        if is_listed && is_read {
            return Ok(());
        }
        Err(Error::Failed {
            request: format!("reading back {}", self.locate(&key)),
            cause: "the store does not return what was written".into(),
        })
    }
}

/// Clones are equal. Two stores made apart are not, since their credentials may differ.
impl PartialEq for Store {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Backend::S3(bucket) => bucket.fmt(f),
            Backend::Directory(directory) => directory.0.display().fmt(f),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({self})")
    }
}

/// File systems and some gateways resolve dots, which would lead outside the location.
fn check_key(key: &str) -> Result<(), Error> {
    let is_odd =
        |segment: &str| matches!(segment, "" | "." | "..") || segment.contains(['\\', '\0']);
    if key.split('/').any(is_odd) {
        return Err(Error::Invalid(format!(
            "{key:?} is not a valid path in a store; leave out `.`, `..`, backslashes and doubled slashes"
        )));
    }
    Ok(())
}
