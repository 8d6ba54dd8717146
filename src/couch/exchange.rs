//! One round trip: its place in the throttle, its credentials, and what a refusal means.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde_json::Value;
use url::Url;

use super::reply::within;
use super::{Class, Couch, Error, Refusal, Reply, trace};

const ERROR_REPLY_LIMIT: usize = 64 << 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Bytes a second. A request gets the time to send its body at this rate.
const SLOWEST_UPLOAD: u64 = 256 << 10;

#[derive(Debug)]
pub(super) struct Exchange {
    pub couch: Couch,
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<Bytes>,
    pub length: u64,
    pub cost: Option<(Class, u32)>,
    pub patience: Duration,
    pub send_by: Option<Instant>,
    pub is_probe: bool,
    /// Why it must not be sent.
    pub invalid: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attempt {
    First,
    /// With newer credentials than those that the server has just turned down.
    Renewed,
}

impl Exchange {
    pub async fn run(&self, body: Option<reqwest::Body>, attempt: Attempt) -> Result<Reply, Error> {
        if let Some(why) = &self.invalid {
            return Err(Error::Invalid(why.clone()));
        }
        let couch = &self.couch;
        // Before the throttle, so that a slow IAM cannot push the request out of its second, and
        // again after it, since the wait may outlast a token or see a login fail.
        couch.auth().header(couch.http()).await?;
        let mut ticket = couch.admit(self.cost).await;
        let authorization = couch.auth().header(couch.http()).await?;
        let mut builder = couch.http().request(self.method.clone(), self.url.clone());
        builder = builder.headers(self.headers.clone());
        if let Some(authorization) = &authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        if let Some(body) = body {
            builder = builder.body(body);
        }

        let request = format!("{} {}", self.method, self.url.path());
        let target = format!("{request} on {}", self.url.origin().ascii_serialization());
        if self.send_by.is_some_and(|latest| Instant::now() > latest) {
            return Err(Error::Unreachable {
                request: target,
                cause: "it waited too long for a token or for its turn, and was not sent".into(),
            });
        }
        trace::request(&self.method, &self.url, &self.headers, self.body.as_deref());
        let sending = Duration::from_secs(self.length / SLOWEST_UPLOAD);
        let sent = Instant::now();
        let response = within(self.patience + sending, &target, builder.send()).await?;
        ticket.arrived();
        let reply = Reply::new(response, request.clone(), self.patience, ticket);
        let id = (reply.request_id()).map(|id| couch.auth().quote(id, authorization.as_ref()));
        trace::reply(&request, reply.status(), sent.elapsed(), id.as_deref());
        if reply.status().is_success() {
            return Ok(reply);
        }
        Err(self
            .failure(reply, id, authorization.as_ref(), attempt)
            .await)
    }

    async fn failure(
        &self,
        mut reply: Reply,
        request_id: Option<String>,
        authorization: Option<&HeaderValue>,
        attempt: Attempt,
    ) -> Error {
        let body = tokio::time::timeout(self.patience, reply.bytes(ERROR_REPLY_LIMIT)).await;
        // Only its body tells CouchDB's 404 from a gateway's, so one that broke off is asked again.
        let broke_off = matches!(body, Err(_) | Ok(Err(Error::Unreachable { .. })));
        if broke_off && reply.status() == 404 {
            return reply.unusable("the body of its 404 broke off");
        }
        let body = body.ok().and_then(Result::ok).unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let (auth, status) = (self.couch.auth(), reply.status());
        let reason = match body["reason"].as_str() {
            _ if status.is_redirection() => &format!(
                "redirects are not followed, to keep the credentials on this host; use the final URL, {}",
                reply
                    .header("location")
                    .unwrap_or("which the reply does not give")
            ),
            Some(reason) => reason,
            None => status.canonical_reason().unwrap_or("no reason given"),
        };
        let refusal = Refusal {
            method: self.method.clone(),
            path: self.url.path().to_owned(),
            status,
            error: auth.quote(body["error"].as_str().unwrap_or_default(), authorization),
            reason: auth.quote(reason, authorization),
            request_id,
            retry_after: (reply.header("retry-after"))
                .and_then(|seconds| seconds.parse().ok())
                .map(|seconds| Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER)),
        };
        if status == StatusCode::TOO_MANY_REQUESTS {
            self.couch.usage().rate_limited.fetch_add(1, Relaxed);
        }
        if self.is_failed_login(status, reason, authorization, attempt) {
            return auth.rejected(authorization, &refusal, attempt);
        }
        Error::Refused(Box::new(refusal))
    }

    /// CouchDB also answers 401 to a known user who lacks a permission, and for a validator that
    /// throws `unauthorized`. Neither counts towards a lockout, so neither may stop other work.
    fn is_failed_login(
        &self,
        status: StatusCode,
        reason: &str,
        authorization: Option<&HeaderValue>,
        attempt: Attempt,
    ) -> bool {
        let is_token = authorization.is_some_and(|header| header.as_bytes().starts_with(b"Bearer"));
        let names_login = ["password", "credentials"]
            .iter()
            .any(|word| reason.contains(word));
        let is_permission = self.is_probe || reason.starts_with("You are not");
        match status {
            // No wording is documented for an expired token, so only a new one can tell.
            StatusCode::UNAUTHORIZED if is_token => attempt == Attempt::First || !is_permission,
            StatusCode::UNAUTHORIZED if authorization.is_none() || names_login => true,
            StatusCode::UNAUTHORIZED => self.method == Method::GET && !is_permission,
            StatusCode::FORBIDDEN => reason.contains("temporarily locked"),
            _ => false,
        }
    }
}
