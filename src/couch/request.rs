//! One request: its retries, its bounds and its errors.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::throttle::{Class, Lane, Ticket};
use super::{Couch, Error, Refusal};

const DEFAULT_REPLY_LIMIT: usize = 32 << 20;
const ERROR_REPLY_LIMIT: usize = 64 << 10;
const LONGEST_REASON: usize = 300;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Bytes a second. A request gets the time to send its body at this rate.
const SLOWEST_UPLOAD: u64 = 256 << 10;
const LONGEST_TRACED_BODY: usize = 2048;
/// CouchDB reads a bare `+` in a path as a space, so only unreserved characters stay.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// A request being built. It is retried by default, so it must be safe to repeat; see [`Self::once`].
#[derive(Debug)]
#[must_use]
pub struct Request {
    couch: Couch,
    method: Method,
    url: Url,
    headers: HeaderMap,
    body: Option<Bytes>,
    length: u64,
    cost: Option<(Class, u32)>,
    limit: usize,
    patience: Duration,
    retry: bool,
    invalid: Option<String>,
}

/// A successful reply whose body is still to be read. It holds its place in the throttle.
#[derive(Debug)]
pub struct Reply {
    response: reqwest::Response,
    request: String,
    patience: Duration,
    _ticket: Ticket,
}

impl Reply {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    /// The time by the server's clock.
    pub fn date(&self) -> Option<DateTime<Utc>> {
        let text = self.headers().get(DATE)?.to_str().ok()?;
        DateTime::parse_from_rfc2822(text).ok().map(Into::into)
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        within(self.patience, &self.request, self.response.chunk()).await
    }

    pub async fn bytes(&mut self, limit: usize) -> Result<Bytes, Error> {
        read_bounded(&mut self.response, limit, self.patience, &self.request).await
    }

    /// An error that makes the request be tried again.
    pub fn unusable(&self, cause: impl ToString) -> Error {
        Error::BadReply {
            request: self.request.clone(),
            cause: cause.to_string(),
        }
    }
}

impl Request {
    pub(super) fn new<'a>(
        couch: &Couch,
        method: Method,
        segments: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let mut url = couch.url().clone();
        let mut path = url.path().trim_end_matches('/').to_owned();
        let mut invalid = None;
        for segment in segments {
            // URLs resolve these, which would aim the request at the database or the server.
            if matches!(segment, "" | "." | "..") {
                invalid = Some(format!("the name {segment:?} cannot be part of a URL"));
            }
            path.push('/');
            path.extend(utf8_percent_encode(segment, ENCODED));
        }
        url.set_path(&path);
        let json = HeaderValue::from_static("application/json");
        Self {
            couch: couch.clone(),
            method,
            url,
            headers: HeaderMap::from_iter([(ACCEPT, json.clone()), (CONTENT_TYPE, json)]),
            body: None,
            length: 0,
            cost: None,
            limit: DEFAULT_REPLY_LIMIT,
            patience: couch.timeout(),
            retry: true,
            invalid,
        }
    }

    pub fn query(mut self, name: &str, value: impl ToString) -> Self {
        self.url
            .query_pairs_mut()
            .append_pair(name, &value.to_string());
        self
    }

    /// A parameter that CouchDB reads as JSON, such as `start_key`.
    pub fn query_json(mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Self {
        let text = self.serialise(value);
        self.query(name, text)
    }

    pub fn header(mut self, name: HeaderName, value: &str) -> Self {
        match HeaderValue::from_str(value) {
            Ok(value) => drop(self.headers.insert(name, value)),
            Err(_) => self.invalid = Some(format!("{value:?} is not valid in the header {name}")),
        }
        self
    }

    /// A body that is already encoded: JSON, unless a header says otherwise.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        self.length = body.len() as u64;
        self.body = Some(body);
        self
    }

    pub fn json_body(mut self, value: &(impl Serialize + ?Sized)) -> Self {
        let text = self.serialise(value);
        self.body(text)
    }

    /// What Cloudant charges for it: a unit for each document read or written, or for each query.
    pub fn cost(mut self, class: Class, units: usize) -> Self {
        self.cost = Some((class, u32::try_from(units).unwrap_or(u32::MAX)));
        self
    }

    /// The most bytes that the reply may hold.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// How long the server may stay silent, in place of the client's setting.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Sends it a single time, whatever happens.
    pub fn once(mut self) -> Self {
        self.retry = false;
        self
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T, Error> {
        self.parse(|body| serde_json::from_slice(&body)).await
    }

    /// Like [`Self::json`], with `None` when CouchDB says that the thing does not exist.
    pub async fn optional<T: DeserializeOwned>(self) -> Result<Option<T>, Error> {
        match self.json().await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    /// Reads the whole reply. CouchDB reports some failures under status 200, so a reply that
    /// `parse` turns down is retried like any other failure.
    pub async fn parse<T, E: ToString>(
        self,
        parse: impl Fn(Bytes) -> Result<T, E>,
    ) -> Result<T, Error> {
        self.parse_reply(|_, body| parse(body)).await
    }

    /// Like [`Self::parse`], with the status and headers.
    pub async fn parse_reply<T, E: ToString>(
        self,
        parse: impl Fn(&Reply, Bytes) -> Result<T, E>,
    ) -> Result<T, Error> {
        self.retrying(|| async {
            let mut reply = self.send().await?;
            // Only silence is timed otherwise, which a trickle of bytes would never trip.
            let deadline = self.patience * 5;
            let body = tokio::time::timeout(deadline, reply.bytes(self.limit)).await;
            let body = body.map_err(|_| reply.unusable("it took too long to arrive"))??;
            parse(&reply, body).map_err(|cause| reply.unusable(cause))
        })
        .await
    }

    /// Leaves the body to the caller, who must bound it. Only getting the reply is retried.
    pub async fn stream(self) -> Result<Reply, Error> {
        self.retrying(|| self.send()).await
    }

    /// Sends `length` bytes that are too many to hold in memory, a single time.
    pub async fn upload(mut self, body: reqwest::Body, length: u64) -> Result<Reply, Error> {
        self.length = length;
        let request = self.header(http::header::CONTENT_LENGTH, &length.to_string());
        request
            .exchange(Some(body), true)
            .await
            .map_err(|(error, _)| error)
    }

    async fn retrying<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        // Rotation gives up soon and reports; a long job has more to lose by stopping.
        let retries = match self.couch.lane() {
            _ if !self.retry => 0,
            Lane::Foreground => 3,
            Lane::Background => 7,
        };
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_times(retries)
            .with_jitter();
        attempt
            .retry(delays)
            .when(Error::is_transient)
            .adjust(|error, delay| {
                let asked = error.refusal().and_then(|refusal| refusal.retry_after);
                // A quota's window is a second long, so the first, short delays would be wasted.
                let floor = if error.status() == Some(429) { 250 } else { 0 };
                delay.map(|delay| delay.max(asked.unwrap_or(Duration::from_millis(floor))))
            })
            .notify(|error, delay| tracing::debug!(%error, ?delay, "retrying"))
            .await
    }

    async fn send(&self) -> Result<Reply, Error> {
        let body = || self.body.clone().map(Into::into);
        match self.exchange(body(), false).await {
            Err((_, true)) if self.retry => self.exchange(body(), true).await,
            first => first,
        }
        .map_err(|(error, _)| error)
    }

    /// One round trip. The flag beside an error says that newer credentials may succeed.
    async fn exchange(
        &self,
        body: Option<reqwest::Body>,
        renewed: bool,
    ) -> Result<Reply, (Error, bool)> {
        if let Some(why) = &self.invalid {
            return Err((Error::Invalid(why.clone()), false));
        }
        let couch = &self.couch;
        let request = format!("{} {}", self.method, self.url.path());
        let mut ticket = couch.admit(self.cost).await;
        let authorization = couch
            .auth()
            .header(couch.http())
            .await
            .map_err(|e| (e, false))?;
        let mut builder = couch.http().request(self.method.clone(), self.url.clone());
        builder = builder.headers(self.headers.clone());
        if let Some(authorization) = &authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        if let Some(body) = body {
            builder = builder.body(body);
        }
        tracing::trace!(target: "timebox::http", "{}", self.as_curl());
        let patience = self.patience;
        let sending = Duration::from_secs(self.length / SLOWEST_UPLOAD);
        let target = format!("{request} on {}", self.url.origin().ascii_serialization());
        let response = within(patience + sending, &target, builder.send()).await;
        let response = response.map_err(|error| (error, false))?;
        ticket.arrived();
        let reply = Reply {
            response,
            request,
            patience,
            _ticket: ticket,
        };
        if reply.status().is_success() {
            return Ok(reply);
        }
        let refusal = self.refusal(reply, authorization.as_ref()).await;
        if refusal.status == StatusCode::TOO_MANY_REQUESTS {
            couch.usage().rate_limited.fetch_add(1, Relaxed);
        }
        if !is_failed_login(&refusal, authorization.as_ref()) {
            return Err((Error::Refused(Box::new(refusal)), false));
        }
        let error = Error::Unauthorized(refusal.to_string());
        let try_another = couch
            .auth()
            .rejected(authorization.as_ref(), &error, renewed);
        Err((error, try_another))
    }

    async fn refusal(&self, mut reply: Reply, authorization: Option<&HeaderValue>) -> Refusal {
        let body = tokio::time::timeout(self.patience, reply.bytes(ERROR_REPLY_LIMIT)).await;
        let body = body.ok().and_then(Result::ok).unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let clean = |text: &str| -> String {
            let text = self.couch.auth().scrub(text, authorization);
            text.chars()
                .filter(|c| !c.is_control())
                .take(LONGEST_REASON)
                .collect()
        };
        let header = |name: &str| reply.headers().get(name)?.to_str().ok();
        let status = reply.status();
        let reason = match (status.is_redirection(), body["reason"].as_str()) {
            (true, _) => format!(
                "redirects are not followed, to keep the credentials on this host; use the final URL, {}",
                header("location").unwrap_or("which the reply does not give")
            ),
            (_, Some(reason)) => reason.to_owned(),
            _ => status
                .canonical_reason()
                .unwrap_or("no reason given")
                .to_owned(),
        };
        Refusal {
            method: self.method.clone(),
            path: self.url.path().to_owned(),
            status,
            error: clean(body["error"].as_str().unwrap_or_default()),
            reason: clean(&reason),
            request_id: header("x-couch-request-id")
                .or(header("x-request-id"))
                .map(clean),
            retry_after: header(RETRY_AFTER.as_str())
                .and_then(|seconds| seconds.parse().ok())
                .map(|seconds| Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER)),
        }
    }

    /// The request as a shell command, without its credentials.
    fn as_curl(&self) -> String {
        let mut words = ["curl", "-g", "-X", self.method.as_str(), self.url.as_str()]
            .map(String::from)
            .to_vec();
        for (name, value) in &self.headers {
            words.extend([
                "-H".into(),
                format!("{name}: {}", value.to_str().unwrap_or_default()),
            ]);
        }
        if let Some(body) = &self.body {
            let shown = str::from_utf8(body)
                .ok()
                .filter(|text| text.len() <= LONGEST_TRACED_BODY);
            let file = || format!("@body-of-{}-bytes", body.len());
            words.extend([
                "--data-binary".into(),
                shown.map_or_else(file, String::from),
            ]);
        }
        shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
    }

    fn serialise(&mut self, value: &(impl Serialize + ?Sized)) -> String {
        serde_json::to_string(value).unwrap_or_else(|error| {
            self.invalid = Some(format!("cannot write the request as JSON: {error}"));
            String::new()
        })
    }
}

/// CouchDB also answers 401 to a known user who lacks a permission, and for a validator that
/// throws `unauthorized`. Neither counts towards a lockout, so neither may stop other work.
fn is_failed_login(refusal: &Refusal, authorization: Option<&HeaderValue>) -> bool {
    let is_token = authorization.is_some_and(|header| header.as_bytes().starts_with(b"Bearer"));
    let is_write = refusal.method != Method::GET;
    let names_login = ["password", "credentials"]
        .iter()
        .any(|word| refusal.reason.contains(word));
    let names_permission = refusal.reason.starts_with("You are not");
    match refusal.status {
        StatusCode::UNAUTHORIZED if authorization.is_none() || names_login => true,
        StatusCode::UNAUTHORIZED => !names_permission && (is_token || !is_write),
        StatusCode::FORBIDDEN => refusal.reason.contains("temporarily locked"),
        _ => false,
    }
}

pub(super) async fn read_bounded(
    response: &mut reqwest::Response,
    limit: usize,
    patience: Duration,
    request: &str,
) -> Result<Bytes, Error> {
    let too_large = || Error::ReplyTooLarge {
        request: request.to_owned(),
        limit,
    };
    let announced = response.content_length().unwrap_or_default();
    if announced > limit as u64 {
        return Err(too_large());
    }
    let mut body = Vec::with_capacity(announced as usize);
    while let Some(chunk) = within(patience, request, response.chunk()).await? {
        if body.len() + chunk.len() > limit {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.into())
}

async fn within<T>(
    patience: Duration,
    request: &str,
    step: impl Future<Output = reqwest::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(patience, step).await {
        Ok(result) => result.map_err(|error| Error::unreachable(request, error)),
        Err(_) => Err(Error::Unreachable {
            request: request.to_owned(),
            cause: format!("no answer within {}", humantime::format_duration(patience)),
        }),
    }
}
