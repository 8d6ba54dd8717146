//! Reads a reply, within bounds on its size and on the server's silence.

use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use http::{HeaderMap, StatusCode};

use super::Error;
use super::throttle::Ticket;

/// A successful reply whose body is still to be read. It holds its place in the throttle.
#[derive(Debug)]
pub struct Reply {
    response: reqwest::Response,
    request: String,
    patience: Duration,
    _ticket: Ticket,
}

impl Reply {
    pub(super) fn new(
        response: reqwest::Response,
        request: String,
        patience: Duration,
        ticket: Ticket,
    ) -> Self {
        Self {
            response,
            request,
            patience,
            _ticket: ticket,
        }
    }

    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    pub(super) fn request_id(&self) -> Option<&str> {
        self.header("x-couch-request-id")
            .or(self.header("x-request-id"))
    }

    /// The time by the server's clock.
    pub fn date(&self) -> Option<DateTime<Utc>> {
        let text = self.header("date")?;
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

pub(super) async fn within<T>(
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
