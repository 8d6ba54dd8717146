//! Lets an account's boxes retire one at a time, oldest first.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use tokio::sync::watch;

/// The end of a box's period, and a number that tells equal ones apart.
type Place = (DateTime<Utc>, u64);

#[derive(Default)]
pub struct Turnstile(watch::Sender<Queue>);

#[derive(Default)]
struct Queue {
    waiting: BTreeSet<Place>,
    inside: Option<Place>,
    issued: u64,
}

/// A place in the queue, and then the turn itself, until it is dropped.
pub struct Ticket {
    turnstile: Arc<Turnstile>,
    place: Place,
}

impl Turnstile {
    pub fn join(self: &Arc<Self>, period_end: DateTime<Utc>) -> Ticket {
        let mut place = (period_end, 0);
        self.0.send_modify(|queue| {
            queue.issued += 1;
            place.1 = queue.issued;
            queue.waiting.insert(place);
        });
        Ticket {
            turnstile: self.clone(),
            place,
        }
    }
}

impl Ticket {
    pub async fn turn(&self) {
        let mut changes = self.turnstile.0.subscribe();
        let enter = |queue: &mut Queue| {
            let is_next = queue.inside.is_none() && queue.waiting.first() == Some(&self.place);
            if is_next {
                queue.inside = queue.waiting.pop_first();
            }
            is_next
        };
        while !self.turnstile.0.send_if_modified(enter) {
            let _ = changes.changed().await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.turnstile.0.send_modify(|queue| {
            queue.waiting.remove(&self.place);
            queue.inside.take_if(|inside| *inside == self.place);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_oldest_box_goes_first_and_alone() {
        let turnstile = Arc::new(Turnstile::default());
        let at = |seconds| DateTime::from_timestamp(seconds, 0).unwrap();
        let (newer, older) = (turnstile.join(at(2)), turnstile.join(at(1)));
        assert!(newer.turn().now_or_never().is_none());
        assert!(older.turn().now_or_never().is_some());
        let oldest = turnstile.join(at(0));
        assert!(oldest.turn().now_or_never().is_none());
        drop((older, oldest));
        assert!(newer.turn().now_or_never().is_some());
    }
}
