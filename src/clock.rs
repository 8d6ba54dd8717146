//! The wall clock, passed in so that a caller can move it.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::watch;

/// Timers run on monotonic time, so a long sleep would miss a change of the system's time.
const LONGEST_NAP: Duration = Duration::from_secs(10);

/// The system's time plus an offset that all clones share.
#[derive(Clone, Debug, Default)]
pub struct Clock {
    offset: watch::Sender<TimeDelta>,
}

impl Clock {
    pub fn now(&self) -> DateTime<Utc> {
        Utc::now() + *self.offset.borrow()
    }

    /// Jumps to `time`, and runs on from there.
    pub fn set(&self, time: DateTime<Utc>) {
        self.offset.send_replace(time - Utc::now());
    }

    pub async fn sleep_until(&self, time: DateTime<Utc>) {
        let mut jumps = self.offset.subscribe();
        while let Ok(left) = (time - self.now()).to_std() {
            let _ = tokio::time::timeout(left.min(LONGEST_NAP), jumps.changed()).await;
        }
    }
}
