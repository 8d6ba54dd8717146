//! Any failure, in the form that a condition takes.

use std::time::Duration;

use crate::{api, couch, lifecycle, store};

const KUBERNETES_TIMEOUT: Duration = Duration::from_secs(20);
/// The reasons that last until a person acts. A missing object is not among them, because
/// resources may be applied in any order.
const STALLING: [&str; 12] = [
    "ArchivesMixed",
    "AuthenticationFailed",
    "BoxUnmanaged",
    "IdentityRefused",
    "InvalidSettings",
    "InvalidSpec",
    "InvalidValue",
    "NameConflict",
    "NotGranted",
    "PermissionDenied",
    "SecretKeyNotFound",
    "TargetNotEmpty",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: &'static str,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self {
            reason,
            message: message.to_string(),
        }
    }

    /// The same problem, with what it concerns in front.
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self {
            message: format!("{subject}: {}", self.message),
            ..self
        }
    }

    pub fn is_stalling(&self) -> bool {
        STALLING.contains(&self.reason)
    }

    /// Whether a server is failing, as opposed to the settings or the permission to use it.
    pub fn is_outage(&self) -> bool {
        matches!(
            self.reason,
            "ServerUnreachable" | "ServerError" | "RateLimited" | "KubernetesUnavailable"
        )
    }
}

macro_rules! problem_from {
    ($($error:ty),*) => {$(
        impl From<$error> for Problem {
            fn from(error: $error) -> Self {
                Self::new(error.reason(), error)
            }
        }
    )*};
}

problem_from!(
    api::Error,
    couch::Error,
    store::Error,
    lifecycle::Error,
    &lifecycle::Error,
    lifecycle::restore::Error
);

/// Gives a request to Kubernetes a deadline, which the client does not do by itself.
pub async fn kubernetes<T>(
    what: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Problem> {
    let cause = match tokio::time::timeout(KUBERNETES_TIMEOUT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "Kubernetes did not answer in time".to_owned(),
    };
    Err(Problem::new(
        "KubernetesUnavailable",
        format!("cannot {what}: {cause}"),
    ))
}
