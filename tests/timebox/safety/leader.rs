//! Leader election, between real processes.

use std::time::{Duration, Instant};

use super::kube_proxy::KubeProxy;
use crate::support::*;

fn operator(namespace: &Namespace) -> Program {
    timebox(["run", "--namespace", &namespace.name]).kube(namespace)
}

/// A leader, and a standby beside it.
async fn pair(first: Program, namespace: &Namespace) -> (Running, Running) {
    let leader = first.spawn();
    leader.wait_for_log("leading").await;
    let standby = operator(namespace).spawn();
    standby.wait_for_log("standing by").await;
    (leader, standby)
}

#[tokio::test]
async fn a_standby_takes_over_within_20_seconds_of_a_kill() {
    let namespace = Namespace::create().await;
    let (leader, standby) = pair(operator(&namespace), &namespace).await;
    leader.kill().await;
    let killed = Instant::now();
    standby.wait_for_log("leading").await;
    let took = killed.elapsed();
    println!("failover took {took:?}");
    // A leader that is only cut off may work for ten seconds after its last renewal.
    assert!((10..20).contains(&took.as_secs()), "{took:?}");
}

#[tokio::test]
async fn a_clean_shutdown_hands_over_without_waiting_for_the_lease_to_lapse() {
    let namespace = Namespace::create().await;
    let (leader, standby) = pair(operator(&namespace), &namespace).await;
    leader.terminate().await.success();
    let stopped = Instant::now();
    standby.wait_for_log("leading").await;
    println!("the handover took {:?}", stopped.elapsed());
    assert!(stopped.elapsed() < Duration::from_secs(8));
}

#[tokio::test]
async fn a_leader_that_cannot_renew_stops_before_another_starts() {
    let namespace = Namespace::create().await;
    let kube = KubeProxy::start(&namespace).await;
    let cut_off = operator(&namespace).env("KUBECONFIG", kube.kubeconfig(&namespace));
    let (leader, standby) = pair(cut_off, &namespace).await;
    kube.proxy.hook(|_| Reply::stall());
    let ended = leader.wait().await.failure();
    assert!(!standby.stderr().contains("leading"));
    assert!(ended.stderr.contains("lost the Lease"), "{ended:?}");
    standby.wait_for_log("leading").await;
}
