use std::fmt;
use std::time::Duration;

use http::{Method, StatusCode};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The server answered, and not with success.
    #[error("{0}")]
    Refused(Box<Refusal>),
    #[error("{0}; check the credentials")]
    Unauthorized(String),
    /// The request had no effect, and newer credentials are at hand.
    #[error("{0}; the next try uses newer credentials")]
    StaleCredentials(String),
    #[error("{request} failed: {cause}")]
    Unreachable { request: String, cause: String },
    #[error("{request} gave an unusable reply: {cause}")]
    BadReply { request: String, cause: String },
    #[error("the reply to {request} is larger than the limit of {}", bytesize::ByteSize(*limit as u64))]
    ReplyTooLarge { request: String, limit: usize },
    /// The settings or the request are wrong, so nothing was sent.
    #[error("{0}")]
    Invalid(String),
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub method: Method,
    pub path: String,
    pub status: StatusCode,
    /// CouchDB's `error` field, such as `not_found`.
    pub error: String,
    pub reason: String,
    /// What the server's administrators need to find the request in their logs.
    pub request_id: Option<String>,
    pub retry_after: Option<Duration>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} answered {}",
            self.method,
            self.path,
            self.status.as_u16()
        )?;
        if !self.error.is_empty() {
            write!(f, " {}", self.error)?;
        }
        write!(f, ": {}", self.reason)?;
        match &self.request_id {
            Some(id) => write!(f, " (request id {id})"),
            None => Ok(()),
        }
    }
}

impl Error {
    pub fn refusal(&self) -> Option<&Refusal> {
        match self {
            Self::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    /// The status that the server answered with, if it answered.
    pub fn status(&self) -> Option<u16> {
        self.refusal().map(|refusal| refusal.status.as_u16())
    }

    /// Whether CouchDB itself says that the thing is absent. A proxy's 404 says no such thing.
    pub fn is_not_found(&self) -> bool {
        self.refusal().is_some_and(|refusal| {
            refusal.status == StatusCode::NOT_FOUND && refusal.error == "not_found"
        })
    }

    /// Whether the same request might succeed a moment later.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unreachable { .. } | Self::BadReply { .. } | Self::StaleCredentials(_)
        ) || matches!(self.status(), Some(408 | 429 | 500 | 502..=599))
    }

    /// A short, stable name for conditions and metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Unauthorized(_) => "AuthenticationFailed",
            Self::Unreachable { .. } => "ServerUnreachable",
            Self::Invalid(_) => "InvalidSettings",
            _ => match self.status() {
                Some(401 | 403) => "PermissionDenied",
                Some(429) => "RateLimited",
                _ => "ServerError",
            },
        }
    }

    pub(super) fn unreachable(request: &str, error: reqwest::Error) -> Self {
        // The outermost message only repeats the URL; the causes say what happened.
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
        let causes: Vec<_> = causes.map(ToString::to_string).collect();
        let mentions = |word| causes.iter().any(|cause| cause.contains(word));
        let remedy = if mentions("UnknownIssuer") {
            "; give the authority's certificate in tls.caSecretRef or --ca-file"
        } else if mentions("tunnel") {
            "; check the proxy in HTTPS_PROXY, or add the host to NO_PROXY"
        } else {
            ""
        };
        Self::Unreachable {
            request: request.to_owned(),
            cause: causes.last().cloned().unwrap_or_default() + remedy,
        }
    }
}
