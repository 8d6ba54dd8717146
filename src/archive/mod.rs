//! Archives: making them, proving them, and reading them back.
//!
//! Revisions flow in one order everywhere: by id in UTF-8 bytes, with design docs last, and then
//! by revision. Any two sources can therefore be compared in one pass and in constant memory.
//!
//! | From a database | To a database | In a store |
//! |---|---|---|
//! | [`Listing`], [`read`], [`Download`] | [`Writer`], [`ReadBack`] | [`ensure`], [`Archive`], [`catalog`] |
//!
//! `docs/archive-format.md` describes what is stored.

mod attachment;
mod backup_file;
pub mod catalog;
pub mod compare;
mod ensure;
mod error;
mod estimate;
mod export;
mod fetch;
mod listing;
pub mod locals;
mod lookup;
pub mod manifest;
mod pack;
mod read_back;
mod reader;
mod revision;
mod snapshot;
mod spool;
mod stored;
mod supersede;
mod transfer;
mod verify;
mod writer;

pub use attachment::{Attachment, Download};
pub use backup_file::BackupFile;
pub use catalog::Selector;
pub use ensure::{Options, Verified, ensure};
pub use error::Error;
pub use estimate::{ThrottledTime, throttled_time};
pub use export::export;
pub use listing::{Entry, IDS_PER_LOOKUP, Listing, entries_of};
pub use lookup::{Found, lookup, winner};
pub use manifest::Manifest;
pub use read_back::ReadBack;
pub use reader::{Reading, read, read_some};
pub use revision::{Batches, Cursor, Revision, rank, split_rev};
pub use snapshot::{Snapshot, is_definite_refusal};
pub use spool::{Spool, Spooler};
pub use stored::Archive;
pub use verify::{verify, verify_live};
pub use writer::{Edits, Writer};

use tokio_util::task::AbortOnDropHandle;

/// Work that runs beside its caller, and stops when it is dropped.
///
/// A future that merely waited in a queue would hold its place in the throttle without moving.
struct Task<T>(AbortOnDropHandle<T>);

impl<T: Send + 'static> Task<T> {
    fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(work)))
    }

    /// For work that only computes, and ends soon by itself.
    fn compute(work: impl FnOnce() -> T + Send + 'static) -> Self {
        Self(AbortOnDropHandle::new(tokio::task::spawn_blocking(work)))
    }

    async fn finish(self) -> T {
        match self.0.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(value) => value,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // Only a runtime that is shutting down cancels a task that is being waited for.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}
