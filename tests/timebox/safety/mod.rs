//! Evidence for the promise in `docs/safety.md`: every committed write is in the live database or
//! in a committed archive, and nothing unowned or unexpired is changed.

mod archives;
mod chaos;
mod cluster;
mod driver;
mod edits;
mod faults;
mod kept;
mod kube_proxy;
mod leader;
mod pins;
mod races;
mod seal;
mod stages;
mod stale;

/// `SWEEP=all` adds the cases that mostly repeat their neighbours, which takes minutes.
fn sweeps_all() -> bool {
    std::env::var("SWEEP").is_ok_and(|value| value == "all")
}
