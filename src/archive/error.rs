use std::io;

use crate::{couch, store};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Couch(#[from] couch::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("the database {0} does not exist")]
    NoDatabase(String),
    #[error(
        "{database} changed while it was being read: {change}; try again once nothing writes to it"
    )]
    SourceChanged { database: String, change: String },
    /// A stored object is not what was written.
    #[error("{object} {problem}")]
    Damaged { object: String, problem: String },
    /// Two things that must agree do not.
    #[error("{0}")]
    Mismatch(String),
    #[error(
        "{object} is in archive format {format}, and this release reads up to format {}; upgrade Timebox",
        super::manifest::FORMAT
    )]
    NewerFormat { object: String, format: u64 },
    #[error("{0}")]
    NotFound(String),
    /// Several archives fit, and they must not be merged.
    #[error("{0}")]
    Ambiguous(String),
    #[error("{database} refused {count} of a batch of documents, such as {id:?}: {reason}")]
    Rejected {
        database: String,
        count: usize,
        id: String,
        reason: String,
    },
    #[error("line {line} of the backup {problem}")]
    BadBackup { line: u64, problem: String },
    #[error(
        "cannot use a temporary file: {0}; TMPDIR must be writable, with room for 150 bytes a document"
    )]
    Scratch(String),
    #[error("cannot write the output: {0}")]
    Output(io::ErrorKind),
}

impl Error {
    /// A short, stable name for conditions and metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Couch(error) => error.reason(),
            Self::Store(error) => error.reason(),
            Self::NoDatabase(_) => "DatabaseNotFound",
            Self::SourceChanged { .. } => "SourceChanged",
            Self::Damaged { .. } | Self::Mismatch(_) => "VerificationFailed",
            Self::NewerFormat { .. } => "NewerArchiveFormat",
            Self::NotFound(_) => "ArchiveNotFound",
            Self::Ambiguous(_) => "ArchivesMixed",
            Self::Rejected { .. } => "DocumentsRejected",
            Self::BadBackup { .. } => "InvalidBackup",
            Self::Scratch(_) | Self::Output(_) => "LocalFileError",
        }
    }

    /// Whether the database was written to, or vanished, while it was being read.
    pub fn is_source_changed(&self) -> bool {
        matches!(self, Self::SourceChanged { .. } | Self::NoDatabase(_))
    }

    /// Whether the archive itself is wrong, so that reading it again cannot help.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Mismatch(_))
    }

    pub(super) fn scratch(error: impl ToString) -> Self {
        Self::Scratch(error.to_string())
    }
}
