//! Keeps Timebox within its share of a server, so that the application beside it is not slowed.
//!
//! Cloudant counts each class of request in a sliding window of one second. A request therefore
//! takes one permit for each unit that it costs and returns them a second after it has arrived,
//! which no token bucket with a burst could guarantee.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(1);
/// Rotation's requests are small, and must not wait for a slot behind an archive's.
const FOREGROUND_CONCURRENCY: usize = 16;
/// How long a bulk request gives way. Many collections on a small plan can fill every window, and
/// their boxes must still retire.
const LONGEST_GIVING_WAY: Duration = Duration::from_secs(5);

/// The quotas that Cloudant keeps apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Read,
    Write,
    Query,
}

/// Units per second for each class. `None` is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub reads: Option<u32>,
    pub writes: Option<u32>,
    pub queries: Option<u32>,
}

impl Rates {
    pub fn of(&self, class: Class) -> Option<u32> {
        match class {
            Class::Read => self.reads,
            Class::Write => self.writes,
            Class::Query => self.queries,
        }
    }

    /// Fills the rates that are unset from `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            reads: self.reads.or(defaults.reads),
            writes: self.writes.or(defaults.writes),
            queries: self.queries.or(defaults.queries),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How many bulk requests may be in flight.
    pub concurrency: u32,
    pub rates: Rates,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            concurrency: 4,
            rates: Rates::default(),
        }
    }
}

/// What a client has spent since it was made.
#[derive(Debug, Default)]
pub struct Usage {
    pub requests: AtomicU64,
    /// Replies with status 429.
    pub rate_limited: AtomicU64,
    /// Time that requests were held back to stay within the rates.
    pub waited_micros: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    Foreground,
    Background,
}

#[derive(Debug)]
pub(super) struct Throttle {
    pub limits: Limits,
    foreground: Arc<Semaphore>,
    background: Arc<Semaphore>,
    windows: [Option<Window>; 3],
}

/// Leave to send one request.
#[derive(Debug)]
pub(super) struct Ticket {
    _slot: OwnedSemaphorePermit,
    in_transit: Option<oneshot::Sender<()>>,
}

impl Ticket {
    /// The server has the request, so its second in the window is running.
    pub fn arrived(&mut self) {
        self.in_transit = None;
    }
}

impl Throttle {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            foreground: Arc::new(Semaphore::new(FOREGROUND_CONCURRENCY)),
            background: Arc::new(Semaphore::new(limits.concurrency.max(1) as usize)),
            windows: [Class::Read, Class::Write, Class::Query]
                .map(|class| limits.rates.of(class).map(Window::new)),
        }
    }

    pub async fn admit(&self, lane: Lane, cost: Option<(Class, u32)>, usage: &Usage) -> Ticket {
        let slots = match lane {
            Lane::Foreground => &self.foreground,
            Lane::Background => &self.background,
        };
        let slot = slots
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        let mut in_transit = None;
        if let Some((class, units)) = cost
            && let Some(window) = &self.windows[class as usize]
        {
            let asked = Instant::now();
            in_transit = Some(window.spend(lane, units).await);
            usage
                .waited_micros
                .fetch_add(asked.elapsed().as_micros() as u64, Relaxed);
        }
        usage.requests.fetch_add(1, Relaxed);
        Ticket {
            _slot: slot,
            in_transit,
        }
    }
}

#[derive(Debug)]
struct Window {
    rate: u32,
    permits: Arc<Semaphore>,
    returned: Arc<Notify>,
    background_turn: Mutex<()>,
}

impl Window {
    fn new(rate: u32) -> Self {
        let rate = rate.max(1);
        Self {
            rate,
            permits: Arc::new(Semaphore::new(rate as usize)),
            returned: Arc::default(),
            background_turn: Mutex::default(),
        }
    }

    /// Waits for room. The units come back a window after the returned sender is dropped.
    async fn spend(&self, lane: Lane, units: u32) -> oneshot::Sender<()> {
        let wanted = units.clamp(1, self.rate);
        let permits = match lane {
            Lane::Foreground => self.take_in_turn(wanted).await,
            Lane::Background => self.take_leftovers(wanted).await,
        };
        // A request that costs more than a whole window keeps the average by holding it longer.
        let hold = WINDOW * units.div_ceil(self.rate).max(1);
        let returned = self.returned.clone();
        let (in_transit, arrival) = oneshot::channel();
        tokio::spawn(async move {
            // A slow reply does not mean a slow arrival.
            let _ = tokio::time::timeout(WINDOW, arrival).await;
            tokio::time::sleep(hold).await;
            drop(permits);
            returned.notify_one();
        });
        in_transit
    }

    async fn take_in_turn(&self, wanted: u32) -> OwnedSemaphorePermit {
        let permits = self.permits.clone().acquire_many_owned(wanted).await;
        permits.expect("the semaphore is never closed")
    }

    /// Stays out of the semaphore's queue, so that rotation is ahead of an archive.
    async fn take_leftovers(&self, wanted: u32) -> OwnedSemaphorePermit {
        let _turn = self.background_turn.lock().await;
        let since = Instant::now();
        while since.elapsed() < LONGEST_GIVING_WAY {
            if let Ok(permits) = self.permits.clone().try_acquire_many_owned(wanted) {
                return permits;
            }
            // The timeout covers permits handed back by a foreground request that was cancelled.
            let _ = tokio::time::timeout(WINDOW, self.returned.notified()).await;
        }
        self.take_in_turn(wanted).await
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn rotation_overtakes_an_archive_that_asked_first_and_both_wait_out_the_window() {
        let window = Window::new(10);
        let started = Instant::now();
        window.spend(Lane::Background, 10).await;
        let mut archive = pin!(window.spend(Lane::Background, 10));
        assert!(poll!(&mut archive).is_pending());
        tokio::select! {
            biased;
            _ = &mut archive => panic!("the archive went first"),
            _ = window.spend(Lane::Foreground, 1) => assert!(started.elapsed() >= WINDOW),
        }
        archive.await;
        assert!(started.elapsed() >= 2 * WINDOW);
    }

    #[tokio::test]
    async fn an_archive_gets_a_turn_though_rotation_fills_every_window() {
        let window = Window::new(1);
        let rotate = || async {
            for _ in 0..30 {
                window.spend(Lane::Foreground, 1).await;
            }
        };
        tokio::select! {
            biased;
            _ = futures::future::join(rotate(), rotate()) => panic!("the archive never ran"),
            _ = window.spend(Lane::Background, 1) => {}
        }
    }
}
