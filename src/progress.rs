//! How far a long job has come. The job writes it; a progress bar, a status or a metric reads it.

use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Mutex<Stage>>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    /// A lower-case verb, such as "archiving". Empty before the first stage.
    pub name: &'static str,
    /// Revisions handled so far.
    pub done: u64,
    pub total: Option<u64>,
}

impl Progress {
    pub fn start(&self, name: &'static str, total: Option<u64>) {
        *self.0.lock() = Stage {
            name,
            done: 0,
            total,
        };
    }

    pub fn advance(&self, count: u64) {
        self.0.lock().done += count;
    }

    pub fn stage(&self) -> Stage {
        *self.0.lock()
    }
}
