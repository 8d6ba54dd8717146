//! Timebox beside couchbackup, and at scale, on real servers. Run it with `make bench`.
//!
//! Arguments pick the cases whose names contain them. `RUNS` sets how often each is repeated.

mod chart;
mod commands;
mod fleet;
mod floor;
mod measure;
mod peer;
#[allow(dead_code)]
#[path = "../../tests/timebox/rig.rs"]
mod rig;
#[path = "../../tests/timebox/support/mod.rs"]
mod support;

#[tokio::main]
async fn main() {
    let filters: Vec<_> = std::env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    let wanted =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    peer::run(&wanted).await;
    commands::run(&wanted).await;
    fleet::run(&wanted).await;
}
