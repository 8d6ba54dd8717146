#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the bucket {0} does not exist; create it, or correct its name and the endpoint")]
    BucketNotFound(String),
    #[error("{request} was denied: {cause}; check the credentials and their permissions")]
    AccessDenied { request: String, cause: String },
    #[error("{request} failed: {cause}")]
    Unreachable { request: String, cause: String },
    #[error("{request} failed: {cause}")]
    Failed { request: String, cause: String },
    #[error(
        "{0} is in cold storage; thaw every object in its folder (on AWS with `aws s3api restore-object --bucket BUCKET --key KEY --restore-request Days=7`), wait until that has finished, and try again"
    )]
    Cold(String),
    #[error("{object} is larger than the {limit} bytes expected")]
    TooLarge { object: String, limit: u64 },
    /// The settings are wrong, so nothing was sent.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// A short, stable name for conditions and metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::BucketNotFound(_) => "BucketNotFound",
            Self::AccessDenied { .. } => "StoreAccessDenied",
            Self::Unreachable { .. } => "StoreUnreachable",
            Self::Failed { .. } | Self::TooLarge { .. } => "StoreError",
            Self::Cold(_) => "ArchiveInColdStorage",
            Self::Invalid(_) => "InvalidStoreSettings",
        }
    }
}
