//! What Timebox takes of Cloudant's capacity, and what it leaves.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;

use super::profile::{APPLICATION, Cloudant, Profile, Units};
use super::{Gate, OLD, on_cloudant, ready_reason};
use crate::rig::*;
use crate::support::*;

/// Asks for 70 reads, 35 writes and 3.5 queries a second. Each client rests after its reply, so a
/// busy machine can slow it down but never bunch it up.
async fn application(rig: &Rig) {
    let mut couch = rig.couch.clone();
    couch.url = rig.proxy.url.clone();
    let clients = [
        (
            7,
            "_bulk_get",
            json!({"docs": vec![json!({"id": "cart"}); 10]}),
            1000,
        ),
        (7, "_bulk_docs", json!({"docs": vec![json!({}); 5]}), 1000),
        (4, "_all_docs", json!({"limit": 1}), 8000 / 7),
    ];
    let couch = &couch;
    let clients = clients.iter().flat_map(|(count, endpoint, body, rest)| {
        (0..*count).map(move |number| async move {
            let rest = Duration::from_millis(*rest);
            tokio::time::sleep(rest * number / *count).await;
            loop {
                let request = couch.request("POST", &format!("shop/{endpoint}"));
                let reply = request
                    .header("user-agent", APPLICATION)
                    .json(body)
                    .send()
                    .await
                    .unwrap();
                assert!(
                    reply.status().is_success(),
                    "the application got {}",
                    reply.status()
                );
                tokio::time::sleep(rest).await;
            }
        })
    });
    join_all(clients).await;
}

#[tokio::test]
async fn an_application_at_70_percent_of_one_unit_sees_no_429_beside_an_archive_and_a_restore() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(1)).await;
    rig.settings.resync = Duration::from_secs(45);
    rig.couch.create_database("shop").await;
    rig.couch.put("shop/cart", &json!({})).await;
    // Unthrottled, reading or writing these would overrun what the application leaves.
    rig.couch.seed(OLD, Dataset::new(Shape::Churn, 70)).await;
    let original = rig.dump(OLD).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    let lifecycle = async {
        rig.phase("orders", OLD, "Archived").await;
        rig.restore("back", json!({"database": OLD})).await;
        ready_reason(&rig.namespace, "TimeBoxRestore", "back", "Restored").await;
    };
    tokio::select! {
        () = application(&rig) => unreachable!(),
        () = lifecycle => {}
    }
    rig.dump(OLD).await.assert_same(&original);
    cloudant.assert_nothing_refused();
    let ledger = cloudant.ledger.lock();
    let (timebox, application) = (&ledger.timebox, &ledger.application);
    println!(
        "most in a second: Timebox {:?}, the application {:?}",
        timebox.peak, application.peak
    );
    println!(
        "in all: Timebox {:?}, the application {:?}",
        timebox.total, application.total
    );
    for (class, share) in [20, 10, 1].into_iter().enumerate() {
        assert!(timebox.peak[class] <= share, "{:?}", timebox.peak);
        assert!(
            application.peak[class] > 2 * share,
            "{:?}",
            application.peak
        );
    }
}

#[tokio::test]
async fn rotation_goes_on_while_an_archive_holds_every_bulk_slot() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    rig.seed(OLD).await;
    let account = json!({"auth": cloudant.iam.api_key_auth(), "throttle": {"concurrency": 1}});
    rig.account(account).await;
    rig.settings.request_timeout = Duration::from_secs(600);
    let gate = Gate::default();
    let held = gate.clone();
    rig.proxy.hook(move |call| {
        let (gate, cloudant) = (held.clone(), cloudant.clone());
        async move {
            if call.is("POST", "/_all_docs") {
                gate.pass().await;
            }
            cloudant.answer(call).await
        }
    });
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    gate.reached().await;
    rig.jump_to("2025-07-15");
    rig.published("orders", "next", "orders_2025_08").await;
}

/// What each job spends on a database of orders that were written once.
async fn spending(documents: usize, with_couchbackup: bool) -> Vec<(&'static str, Units)> {
    let couch = CouchServer::lease().await;
    let proxy = Proxy::start(&couch.url).await;
    // So large that no limit is reached.
    let cloudant = Cloudant::before(&couch, &proxy, Profile::standard(1_000_000)).await;
    couch
        .seed("orders", Dataset::new(Shape::Orders, documents))
        .await;
    let directory = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        timebox(line.split(' '))
            .envs(cloudant.iam.env())
            .env("COUCH_URL", &proxy.url)
    };
    let mut jobs = vec![
        ("archive, ReadBack", run("archive --db orders --to one")),
        (
            "archive, Compare",
            run("archive --db orders --to two --compare"),
        ),
        (
            "restore",
            run("restore --db orders --from one --as restored"),
        ),
    ];
    if with_couchbackup {
        couch.create_database("theirs").await;
        let url = couch.with_credentials(&proxy.url);
        let shell = |line| Program::new("sh").args(["-c", line]).env("COUCH_URL", &url);
        jobs.push(("couchbackup", shell("couchbackup --db orders >backup")));
        jobs.push(("couchrestore", shell("couchrestore --db theirs <backup")));
    }
    let mut spent = Vec::new();
    for (name, program) in jobs {
        program.current_dir(directory.path()).run().await.success();
        spent.push((
            name,
            std::mem::take(&mut cloudant.ledger.lock().timebox).total,
        ));
    }
    cloudant.assert_nothing_refused();
    spent
}

#[tokio::test]
async fn documents_written_once_cost_a_query_a_page_and_no_reads() {
    const DOCUMENTS: usize = 1000;
    for (job, [reads, writes, queries]) in spending(DOCUMENTS, false).await {
        let most_writes = if job == "restore" { DOCUMENTS + 10 } else { 0 };
        assert!(
            reads < 30 && writes <= most_writes && queries < 20,
            "{job}: {reads}, {writes}, {queries}"
        );
    }
}

#[tokio::test]
#[ignore = "prints the figures in docs/cloudant.md"]
async fn quota_per_million_documents() {
    const DOCUMENTS: usize = 50_000;
    for (job, units) in spending(DOCUMENTS, true).await {
        let scaled = units.map(|units| units * (1_000_000 / DOCUMENTS));
        println!("{job}: reads, writes, queries {units:?}; for a million {scaled:?}");
    }
}
