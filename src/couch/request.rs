//! Builds a request, and repeats it while it may yet succeed.

use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exchange::{Attempt, Exchange};
use super::throttle::{Class, Lane};
use super::{Couch, Error, Reply};

const DEFAULT_REPLY_LIMIT: usize = 32 << 20;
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
    exchange: Exchange,
    limit: usize,
    retry: bool,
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
        // A gateway that serves CouchDB under /couch/ answers /couch with a redirect.
        if path == url.path().trim_end_matches('/') {
            path.push('/');
        }
        url.set_path(&path);
        let json = HeaderValue::from_static("application/json");
        let exchange = Exchange {
            couch: couch.clone(),
            method,
            url,
            headers: HeaderMap::from_iter([(ACCEPT, json.clone()), (CONTENT_TYPE, json)]),
            body: None,
            length: 0,
            cost: None,
            patience: couch.timeout(),
            send_by: None,
            is_probe: false,
            invalid,
        };
        Self {
            exchange,
            limit: DEFAULT_REPLY_LIMIT,
            retry: true,
        }
    }

    pub fn query(mut self, name: &str, value: impl ToString) -> Self {
        self.exchange
            .url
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
            Ok(value) => drop(self.exchange.headers.insert(name, value)),
            Err(_) => {
                self.exchange.invalid = Some(format!("{value:?} is not valid in the header {name}"))
            }
        }
        self
    }

    /// A body that is already encoded: JSON, unless a header says otherwise.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        self.exchange.length = body.len() as u64;
        self.exchange.body = Some(body);
        self
    }

    pub fn json_body(mut self, value: &(impl Serialize + ?Sized)) -> Self {
        let text = self.serialise(value);
        self.body(text)
    }

    /// What Cloudant charges for it: a unit for each document read or written, or for each query.
    pub fn cost(mut self, class: Class, units: usize) -> Self {
        self.exchange.cost = Some((class, u32::try_from(units).unwrap_or(u32::MAX)));
        self
    }

    /// The most bytes that the reply may hold.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// How long the server may stay silent, in place of the client's setting.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.exchange.patience = patience;
        self
    }

    /// After `latest` it fails without being sent.
    pub fn send_by(mut self, latest: Instant) -> Self {
        self.exchange.send_by = Some(latest);
        self
    }

    /// For an endpoint that a role may lack: a 401 from it is a refusal, and not a failed login.
    pub fn probe(mut self) -> Self {
        self.exchange.is_probe = true;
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
            let deadline = self.exchange.patience * 5;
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
        self.exchange.length = length;
        let request = self.header(http::header::CONTENT_LENGTH, &length.to_string());
        request.exchange.run(Some(body), Attempt::First).await
    }

    async fn retrying<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        // Rotation gives up soon and reports; a long job has more to lose by stopping.
        let retries = match self.exchange.couch.lane() {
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
        let attempt = |attempt| {
            let body = self.exchange.body.clone().map(Into::into);
            self.exchange.run(body, attempt)
        };
        match attempt(Attempt::First).await {
            Err(Error::StaleCredentials(_)) if self.retry => attempt(Attempt::Renewed).await,
            first => first,
        }
    }

    fn serialise(&mut self, value: &(impl Serialize + ?Sized)) -> String {
        serde_json::to_string(value).unwrap_or_else(|error| {
            self.exchange.invalid = Some(format!("cannot write the request as JSON: {error}"));
            String::new()
        })
    }
}
