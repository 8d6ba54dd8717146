//! Holds one request in a proxy while the test does something.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;

use super::{Call, Proxy, Reply};

#[derive(Default)]
pub struct Pause {
    arrivals: AtomicUsize,
    reached: Notify,
    over: Notify,
}

impl Pause {
    /// Holds the first request that `is_point` picks.
    pub fn before(
        proxy: &Proxy,
        is_point: impl Fn(&Call) -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        let pause = Arc::new(Self::default());
        let in_hook = pause.clone();
        proxy.hook(move |call| in_hook.clone().forward(is_point(&call), call));
        pause
    }

    pub async fn forward(self: Arc<Self>, is_point: bool, call: Call) -> Reply {
        if is_point {
            self.wait().await;
        }
        call.forward().await
    }

    /// For the hook. Only its first caller waits.
    pub async fn wait(&self) {
        if self.arrivals.fetch_add(1, Relaxed) == 0 {
            self.reached.notify_one();
            self.over.notified().await;
        }
    }

    pub async fn run<T>(&self, meanwhile: impl Future<Output = T>) -> T {
        let reached = tokio::time::timeout(Duration::from_secs(120), self.reached.notified());
        reached.await.expect("the request to pause at");
        let outcome = meanwhile.await;
        self.over.notify_one();
        outcome
    }

    pub fn was_reached(&self) -> bool {
        self.arrivals.load(Relaxed) > 0
    }
}
