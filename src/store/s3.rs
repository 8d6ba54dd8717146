//! A store in an S3 bucket, using only PutObject, GetObject and ListObjectsV2.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use aws_sdk_s3::types::{ObjectLockMode, ServerSideEncryption};
use backon::{ExponentialBuilder, Retryable};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use md5::{Digest, Md5};

use super::{Encryption, Error, Listed, LockMode, Object, S3Settings, Tier, check_key, s3_client};
use crate::quote::quote;

/// Bytes a second. A request gets the time to move its object at this rate.
const SLOWEST_TRANSFER: u64 = 128 << 10;
const MOST_LISTED: usize = 1_000_000;

pub(super) struct Bucket {
    client: aws_sdk_s3::Client,
    settings: S3Settings,
    /// Empty, or ending in a slash.
    prefix: String,
    refuses_conditions: AtomicBool,
}

/// One failed exchange.
#[derive(Debug, Default)]
struct Failure {
    status: Option<u16>,
    code: String,
    message: String,
}

impl Bucket {
    pub async fn new(settings: S3Settings) -> Result<Self, Error> {
        let prefix = match settings.prefix.trim_matches('/') {
            "" => String::new(),
            prefix => check_key(prefix).map(|()| format!("{prefix}/"))?,
        };
        let client = s3_client::client(&settings).await?;
        Ok(Self {
            client,
            settings,
            prefix,
            refuses_conditions: AtomicBool::new(false),
        })
    }

    pub async fn put_if_absent(
        &self,
        key: &str,
        bytes: Bytes,
        tier: Tier,
    ) -> Result<Option<String>, Error> {
        // Some stores ignore If-None-Match. Unlike HEAD, a listing says why it fails.
        let first = self.page(key, None, 1).await?;
        let full_key = format!("{}{key}", self.prefix);
        if first
            .contents()
            .iter()
            .any(|object| object.key() == Some(&full_key))
        {
            return Ok(None);
        }
        self.put(key, bytes, tier).await
    }

    /// Each way of writing has an object of its own, so a changed setting is really tried.
    /// Later probes are answered 412, which a store says only to those who may write.
    pub async fn write_probe(&self, bytes: Bytes) -> Result<String, Error> {
        let S3Settings {
            storage_class,
            server_side_encryption,
            object_lock,
            ..
        } = &self.settings;
        let digest = Md5::digest(format!(
            "{storage_class:?}{server_side_encryption:?}{object_lock:?}"
        ));
        let key = format!("probe/{}", hex::encode(&digest[..4]));
        self.put(&key, bytes, Tier::Data).await.map(|_| key)
    }

    async fn put(&self, key: &str, bytes: Bytes, tier: Tier) -> Result<Option<String>, Error> {
        let md5 = BASE64_STANDARD.encode(Md5::digest(&bytes));
        let send = |conditional: bool| {
            let class = self
                .settings
                .storage_class
                .as_deref()
                .filter(|_| tier == Tier::Data);
            let mut request = (self.client.put_object())
                .bucket(&self.settings.bucket)
                .key(format!("{}{key}", self.prefix))
                .body(bytes.clone().into())
                .content_md5(&md5)
                .set_storage_class(class.map(|class| class.to_uppercase().as_str().into()))
                .set_if_none_match(conditional.then(|| "*".into()));
            request = match &self.settings.server_side_encryption {
                None => request,
                Some(Encryption::Aes256) => {
                    request.server_side_encryption(ServerSideEncryption::Aes256)
                }
                Some(Encryption::Kms { key_id }) => request
                    .server_side_encryption(ServerSideEncryption::AwsKms)
                    .set_ssekms_key_id(key_id.clone()),
            };
            if let Some(lock) = self.settings.object_lock {
                request = request
                    .object_lock_retain_until_date((SystemTime::now() + lock.retain_for).into())
                    .object_lock_mode(match lock.mode {
                        LockMode::Governance => ObjectLockMode::Governance,
                        LockMode::Compliance => ObjectLockMode::Compliance,
                    });
            }
            Box::pin(async { Ok::<_, Failure>(request.send().await?.version_id) })
        };
        let size = bytes.len() as u64;
        let conditional = !self.refuses_conditions.load(Relaxed);
        let mut outcome = self.retrying(size, || send(conditional)).await;
        // Stores refuse the condition in different words, so the test is whether it works without.
        if conditional
            && matches!(
                outcome,
                Err(Failure {
                    status: Some(400 | 501),
                    ..
                })
            )
        {
            outcome = self.retrying(size, || send(false)).await;
            self.refuses_conditions.store(outcome.is_ok(), Relaxed);
        }
        match outcome {
            Err(Failure {
                status: Some(412), ..
            }) => Ok(None),
            outcome => outcome.map_err(|failure| self.explain("writing", key, failure)),
        }
    }

    pub async fn get(
        &self,
        key: &str,
        version: Option<&str>,
        limit: u64,
    ) -> Result<Option<Object>, Error> {
        // Gives `None` for an object past the limit.
        let fetch = || async {
            let request = (self.client.get_object())
                .bucket(&self.settings.bucket)
                .key(format!("{}{key}", self.prefix))
                .set_version_id(version.map(String::from));
            let mut reply = self.patiently(Box::pin(request.send())).await??;
            let announced = reply.content_length.unwrap_or_default().max(0) as u64;
            let mut bytes = Vec::with_capacity(announced.min(limit) as usize);
            while let Some(chunk) = self.patiently(reply.body.next()).await? {
                let chunk = chunk.map_err(|error| Failure::without_reply(&error))?;
                if (bytes.len() + chunk.len()) as u64 > limit {
                    return Ok(None);
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(Some(Object {
                bytes: bytes.into(),
                version: reply.version_id,
            }))
        };
        match self.retrying(limit, fetch).await {
            Ok(None) => Err(Error::TooLarge {
                object: format!("{self}/{key}"),
                limit,
            }),
            Err(failure) if matches!(&*failure.code, "NoSuchKey" | "NoSuchVersion") => Ok(None),
            outcome => outcome.map_err(|failure| self.explain("reading", key, failure)),
        }
    }

    pub async fn list(&self, folder: &str) -> Result<BTreeMap<String, Listed>, Error> {
        let folder = format!("{folder}/");
        let full_prefix = format!("{}{folder}", self.prefix);
        let (mut found, mut token) = (BTreeMap::new(), None);
        for _ in 0..MOST_LISTED / 100 {
            let page = self.page(&folder, token, 1000).await?;
            found.extend(page.contents().iter().filter_map(|object| {
                let listed = Listed {
                    size: object.size().unwrap_or_default().max(0) as u64,
                    tag: object.e_tag().unwrap_or_default().to_owned(),
                };
                Some((object.key()?.strip_prefix(&full_prefix)?.to_owned(), listed))
            }));
            if page.is_truncated != Some(true) {
                return Ok(found);
            }
            token = page.next_continuation_token;
            if token.is_none() || found.len() > MOST_LISTED {
                break;
            }
        }
        Err(Error::Failed {
            request: format!("listing {self}/{folder}"),
            cause: format!("the listing breaks off, or holds more than {MOST_LISTED} objects"),
        })
    }

    async fn page(
        &self,
        start: &str,
        token: Option<String>,
        size: i32,
    ) -> Result<ListObjectsV2Output, Error> {
        let request = (self.client.list_objects_v2())
            .bucket(&self.settings.bucket)
            .prefix(format!("{}{start}", self.prefix))
            .set_continuation_token(token)
            .max_keys(size);
        let page = self.retrying(0, || async {
            let page = Box::pin(request.clone().send()).await?;
            // The SDK reads an empty reply as an empty bucket.
            match page.is_truncated {
                Some(_) => Ok(page),
                None => Err(Failure::silent("the reply is not an S3 listing")),
            }
        });
        page.await
            .map_err(|failure| self.explain("listing", start, failure))
    }

    async fn retrying<T, F>(&self, size: u64, attempt: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let deadline = self.settings.timeout + Duration::from_secs(size / SLOWEST_TRANSFER);
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_times(5)
            .with_jitter();
        let timed = || async { within(deadline, attempt()).await? };
        timed.retry(delays).when(Failure::is_transient).await
    }

    async fn patiently<T>(&self, step: impl Future<Output = T>) -> Result<T, Failure> {
        within(self.settings.timeout, step).await
    }

    fn explain(&self, doing: &str, key: &str, failure: Failure) -> Error {
        let request = format!("{doing} {self}/{key}");
        let Failure {
            status,
            code,
            message,
        } = failure;
        let words = match status {
            Some(status) => format!("{status} {code} {message}"),
            None => message,
        };
        let keys = self.settings.credentials.iter().map(|keys| keys.expose());
        let secrets = keys.flat_map(|(_, secret, token)| token.into_iter().chain([secret]));
        let cause = quote(words.trim(), &Vec::from_iter(secrets));
        match (status, code.as_str()) {
            (_, "NoSuchBucket") => Error::BucketNotFound(self.settings.bucket.clone()),
            (_, "InvalidObjectState") => Error::Cold(format!("{self}/{key}")),
            (Some(401 | 403), _) | (_, NO_CREDENTIALS) => Error::AccessDenied { request, cause },
            (Some(301 | 307), _) => Error::Failed {
                request,
                cause: format!("{cause}; set the bucket's own region or endpoint"),
            },
            (Some(_), _) => Error::Failed { request, cause },
            (None, _) => Error::Unreachable { request, cause },
        }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.settings.location())
    }
}

const NO_CREDENTIALS: &str = "NoCredentials";

impl Failure {
    fn silent(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            ..Self::default()
        }
    }

    /// The innermost cause says what happened; the SDK's own words are "dispatch failure".
    fn without_reply(error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let causes: Vec<String> = causes.map(ToString::to_string).collect();
        let innermost = causes.last().cloned().unwrap_or_default();
        if causes.iter().any(|cause| cause.contains("credential")) {
            return Self {
                status: None,
                code: NO_CREDENTIALS.into(),
                message: format!("no AWS credentials were found ({innermost})"),
            };
        }
        Self::silent(innermost)
    }

    fn is_transient(&self) -> bool {
        match self.status {
            None => self.code != NO_CREDENTIALS,
            Some(400) => matches!(
                &*self.code,
                "RequestTimeout" | "BadDigest" | "IncompleteBody"
            ),
            Some(status) => matches!(status, 200 | 408 | 409 | 429 | 500 | 502..=599),
        }
    }
}

impl<E: ProvideErrorMetadata + std::error::Error + 'static> From<SdkError<E>> for Failure {
    fn from(error: SdkError<E>) -> Self {
        let Some(reply) = error.raw_response() else {
            return Self::without_reply(&error);
        };
        let mut message = error.message().unwrap_or_default().to_owned();
        if let Some(id) = reply.headers().get("x-amz-request-id") {
            message += &format!(" (request id {id})");
        }
        Self {
            status: Some(reply.status().as_u16()),
            code: error.code().unwrap_or_default().to_owned(),
            message,
        }
    }
}

async fn within<T>(deadline: Duration, step: impl Future<Output = T>) -> Result<T, Failure> {
    let late = |_| {
        Failure::silent(format!(
            "no answer within {}",
            humantime::format_duration(deadline)
        ))
    };
    tokio::time::timeout(deadline, step).await.map_err(late)
}
