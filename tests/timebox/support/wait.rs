//! Waiting on conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Generous, because it only costs time when a test fails.
const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives `Ok`. On a timeout, the panic shows the last `Err`.
pub async fn eventually<T, E: Debug>(what: &str, probe: impl AsyncFnMut() -> Result<T, E>) -> T {
    eventually_within(PATIENCE, what, probe).await
}

pub async fn eventually_within<T, E: Debug>(
    limit: Duration,
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let started = Instant::now();
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(last) if started.elapsed() > limit => {
                panic!("waited {limit:?} for {what}; last saw {last:#?}")
            }
            Err(_) => {}
        }
        let pause = started.elapsed() / 10;
        tokio::time::sleep(pause.clamp(Duration::from_millis(20), Duration::from_millis(250)))
            .await;
    }
}

/// Polls `observe` until its value satisfies `done`, and returns that value.
pub async fn until<T: Debug>(
    what: &str,
    mut observe: impl AsyncFnMut() -> T,
    done: impl Fn(&T) -> bool,
) -> T {
    eventually(what, async || {
        let seen = observe().await;
        if done(&seen) { Ok(seen) } else { Err(seen) }
    })
    .await
}
