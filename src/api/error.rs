use crate::calendar;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete, and none holds a Secret's value.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("spec.{field}: {problem}")]
    Invalid {
        field: &'static str,
        problem: String,
    },
    #[error(transparent)]
    Calendar(#[from] calendar::Error),
    #[error("CouchAccount {account} {problem}")]
    NotGranted { account: String, problem: String },
    #[error(
        "namespace {namespace} may not use the operator's own identity; {instead}, or add the \
         namespace to the operator's --identity-namespaces"
    )]
    IdentityRefused {
        namespace: String,
        instead: &'static str,
    },
    #[error("{kind} {name} does not exist in namespace {namespace}; create it or name another")]
    NotFound {
        kind: String,
        namespace: String,
        name: String,
    },
    #[error("Secret {secret} has no key {key}; its keys are: [{}]", found.join(", "))]
    MissingKey {
        secret: String,
        key: String,
        found: Vec<String>,
    },
    #[error("key {key} of {object} {problem}")]
    BadValue {
        object: String,
        key: String,
        problem: &'static str,
    },
    #[error("cannot read {what} from Kubernetes: {cause}")]
    Kubernetes { what: String, cause: String },
}

impl Error {
    pub(super) fn invalid(field: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid {
            field,
            problem: problem.into(),
        }
    }

    /// The reason for a condition or an event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Invalid { .. } | Self::Calendar(_) => "InvalidSpec",
            Self::NotGranted { .. } => "NotGranted",
            Self::IdentityRefused { .. } => "IdentityRefused",
            Self::NotFound { kind, .. } => match kind.as_str() {
                "Secret" => "SecretNotFound",
                "CouchAccount" => "AccountNotFound",
                "TimeBoxedCollection" => "CollectionNotFound",
                _ => "NotFound",
            },
            Self::MissingKey { .. } => "SecretKeyNotFound",
            Self::BadValue { .. } => "InvalidValue",
            Self::Kubernetes { .. } => "KubernetesUnavailable",
        }
    }

    /// Whether trying again may help, with nobody changing anything.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Kubernetes { .. })
    }
}
