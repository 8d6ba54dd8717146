use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use serde_json::{Value, json};

use super::{FEBRUARY, JANUARY, Source, assert_says};
use crate::support::*;

const STRICT: &str =
    "function (doc, old) { if (!old && !doc.approved) throw({forbidden: 'unapproved'}) }; // end";

#[tokio::test]
async fn every_leaf_and_attachment_reaches_its_box_and_the_source_stays_as_it_was() {
    let mut source = Source::created("big").await;
    source.file = CollectionFile::orders(json!({"period": "Week"}), 500);
    let couch = &source.couch;
    let churn = Dataset::new(Shape::Churn, 200);
    couch.seed("big", churn).await;
    let file = json!({"é/a.txt": {"content_type": "text/plain", "data": "aGVsbG8="}});
    source
        .write(
            "file",
            json!({"placed_at": 1_767_225_600_000_u64, "_attachments": file}),
        )
        .await;
    // Streamed, and stored compressed, so that its stub gives no usable length.
    let large = "0123456789".repeat(1_400_000);
    let rev = couch.get("big/file").await["_rev"]
        .as_str()
        .unwrap()
        .to_owned();
    let upload = couch
        .request("PUT", &format!("big/file/large?rev={rev}"))
        .body(large);
    let upload = upload.header("content-type", "text/plain").send().await;
    assert!(upload.unwrap().status().is_success());
    let design = json!({"validate_doc_update": STRICT, "views": {"all": {"map": "function (d) { emit(0) }", "reduce": "_count"}}});
    source.write("_design/app", design.clone()).await;
    let security = json!({"members": {"roles": ["billing"]}});
    couch.put("big/_security", &security).await;
    let before = couch.dump("big").await;

    let plan = source.report("--time-field placed_at --dry-run").await;
    assert_eq!(source.writes(), [""; 0]);
    let report = source
        .report("--time-field placed_at --concurrency 1")
        .await;
    assert_eq!(
        (&report["complete"], &report["boxes"]),
        (&json!(true), &plan["boxes"])
    );
    assert!(!source.writes().iter().any(|path| path.starts_with("/big")));

    let mut copied = Vec::new();
    for (name, tally) in report["boxes"].as_object().unwrap() {
        let dump = couch.dump(name).await.without_timebox_records();
        assert_eq!(tally["documents"], source.ids(name).await.len());
        assert_eq!(dump.security, before.security);
        assert_eq!(
            couch.get(&format!("{name}/_design/app")).await["validate_doc_update"],
            STRICT
        );
        assert_eq!(source.marker(name).await["owner"]["name"], "orders");
        let rows = couch
            .get(&format!("{name}/_all_docs?include_docs=true"))
            .await;
        for time in rows["rows"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|row| row["doc"]["placed_at"].as_str())
        {
            let time = chrono::DateTime::parse_from_rfc3339(time).unwrap();
            assert_eq!(*name, time.format("orders_%G_w%V").to_string());
        }
        copied.extend(dump.leaves);
    }
    // These tombstones were written without their parents, so nothing ever gave their time.
    let timeless: Vec<_> = churn
        .leaves()
        .filter(|leaf| leaf["_deleted"] == true)
        .collect();
    assert_eq!(report["tombstonesWithoutBox"], timeless.len());
    let is_data = |id: &str| id != "_design/app" && !timeless.iter().any(|leaf| leaf["_id"] == id);
    copied.retain(|((id, _), _)| is_data(id));
    copied.sort_by(|a, b| a.0.cmp(&b.0));
    let expected = before
        .leaves
        .clone()
        .into_iter()
        .filter(|((id, _), _)| is_data(id));
    assert_eq!(copied, expected.collect::<Vec<_>>());
    couch.dump("big").await.assert_same(&before);

    let again = source.report("--time-field placed_at").await;
    assert!(
        again["boxes"]
            .as_object()
            .unwrap()
            .values()
            .all(|tally| tally["copied"] == 0)
    );
    assert_eq!(
        source.proxy.count("POST", "_bulk_docs") + source.proxy.count("POST", "_all_docs"),
        0
    );
}

#[tokio::test]
async fn edits_and_deletions_follow_their_documents_past_the_boxes_validators() {
    let source = Source::new().await;
    let couch = &source.couch;
    for id in ["deleted", "early", "timeless", "wanderer"] {
        source
            .write(id, json!({"at": "2026-01-20T00:00:00Z"}))
            .await;
    }
    source.write("early", json!({"_deleted": true})).await;
    source
        .write("_design/app", json!({"validate_doc_update": STRICT}))
        .await;
    let report = source.report("").await;
    assert_eq!(
        report["boxes"][JANUARY]["tombstones"], 1,
        "its parent has its time"
    );

    source
        .write("a", json!({"at": "2026-01-10", "paid": true}))
        .await;
    source.write("deleted", json!({"_deleted": true})).await;
    source.write("timeless", json!({"at": "soon"})).await;
    source.write("wanderer", json!({"at": "2026-02-20"})).await;
    // While the split writes, everybody else must still be validated.
    couch
        .put(
            "_users/org.couchdb.user:app",
            &json!({"name": "app", "password": "p", "type": "user", "roles": []}),
        )
        .await;
    couch
        .put(
            &format!("{FEBRUARY}/_security"),
            &json!({"members": {"names": ["app"]}}),
        )
        .await;
    let (url, was_refused) = (couch.url.clone(), Arc::new(AtomicBool::new(false)));
    let refused = was_refused.clone();
    source.proxy.hook(move |call| {
        let (url, refused) = (format!("{url}/{FEBRUARY}"), refused.clone());
        async move {
            if call.is("POST", "02/_bulk_docs") {
                let client = reqwest::Client::builder().no_proxy().build().unwrap();
                let reply = client
                    .post(url)
                    .basic_auth("app", Some("p"))
                    .json(&json!({}))
                    .send()
                    .await;
                refused.store(
                    reply.unwrap().text().await.unwrap().contains("unapproved"),
                    Relaxed,
                );
            }
            call.forward().await
        }
    });
    let output = source.split("--changes-only").run().await.failure();
    assert_says(
        &output.stdout,
        &[r#""timeless": "soon" is not a usable time"#],
    );
    assert!(was_refused.load(Relaxed));
    assert_eq!(source.ids(JANUARY).await, ["a"]);
    assert_eq!(source.ids(FEBRUARY).await, ["b", "wanderer"]);
    assert_eq!(couch.get(&format!("{JANUARY}/a")).await["paid"], true);
    let design = couch.get(&format!("{FEBRUARY}/_design/app")).await;
    assert_eq!(design["validate_doc_update"], STRICT);
    assert_eq!(design.as_object().unwrap().len(), 3, "{design}");

    // A document without a time stays a failure although it has not changed.
    source.write("wanderer", json!({"at": "2026-01-21"})).await;
    source.proxy.take_log();
    let report = source
        .split("--changes-only -o json")
        .run()
        .await
        .failure()
        .json();
    assert_eq!(
        (&report["changesOnly"], &report["untimedCount"]),
        (&json!(true), &json!(1))
    );
    assert!(
        !source
            .proxy
            .log()
            .iter()
            .any(|call| call.query.contains("since=0"))
    );
    assert_eq!(source.ids(JANUARY).await, ["a", "wanderer"]);
    assert_eq!(source.ids(FEBRUARY).await, ["b"]);

    source.write("timeless", json!({"at": "2026-02-01"})).await;
    source.write("wanderer", json!({"_deleted": true})).await;
    couch
        .upsert(
            &format!("{FEBRUARY}/b"),
            &json!({"edited": "after the cutover"}),
        )
        .await;
    assert_eq!(source.report("").await["newerInBoxes"], 1);
    assert_eq!(source.ids(JANUARY).await, ["a"]);
    assert_eq!(source.ids(FEBRUARY).await, ["b", "timeless"]);
    assert!(couch.get(&format!("{FEBRUARY}/b")).await["edited"].is_string());
}

#[tokio::test]
async fn a_partitioned_source_moves_a_window_at_a_time_by_its_ids() {
    let source = Source::created("big?partitioned=true").await;
    for id in [
        "m1:20260131T235959Z",
        "m2:20260201T000000Z",
        "m1:20260501T000000Z",
    ] {
        source.write(id, json!({})).await;
    }
    let design = json!({"views": {"all": {"map": "function (d) { emit(0) }", "reduce": "_count"}}});
    source.write("_design/app", design).await;

    let report = source.report("--id-pattern :(.+) --until 2026-01").await;
    assert_eq!(report["outsideWindow"], 2);
    assert_eq!(source.couch.databases().await, ["big", JANUARY]);
    source.report("--id-pattern :(.+) --since 2026-02").await;
    assert_eq!(source.ids(FEBRUARY).await, ["m2:20260201T000000Z"]);

    // March and April have no box, and a query knows that they lack nothing.
    for (until, count) in [("2026-12", 2), ("2026-03", 1)] {
        let query = source.file.command("query", &source.couch);
        let query = query.args([
            "--view",
            "app/all",
            "--partition",
            "m1",
            "-o",
            "json",
            "--until",
            until,
        ]);
        assert_eq!(
            query.run().await.success().json()["rows"][0]["value"],
            count
        );
    }
}

#[tokio::test]
async fn a_run_that_is_stopped_leaves_the_validators_and_the_next_one_finishes() {
    let source = Source::new().await;
    source
        .write("_design/app", json!({"validate_doc_update": STRICT}))
        .await;
    source.report("").await;
    let validator = async || {
        source.couch.get(&format!("{JANUARY}/_design/app")).await["validate_doc_update"].clone()
    };

    source.write("a", json!({"at": "2026-02-11"})).await;
    source.proxy.hook(|call| async move {
        match call.is("POST", "01/_bulk_docs") {
            true => Reply::stall().await,
            false => call.forward().await,
        }
    });
    for is_killed in [false, true] {
        source.proxy.take_log();
        let running = source.split("").spawn();
        let stalled = async || source.proxy.count("POST", "01/_bulk_docs");
        until("the split writes", stalled, |count| *count > 0).await;
        if is_killed {
            running.kill().await;
        } else {
            assert_says(
                &running.terminate().await.failure().stderr,
                &["interrupted"],
            );
            assert_eq!(validator().await, STRICT);
        }
    }
    let query = source
        .file
        .command("query", &source.couch)
        .args(["--find", "{}"]);
    assert_says(
        &query.run().await.failure().stderr,
        &["partly filled from big"],
    );

    source.proxy.pass_through();
    assert_eq!(source.report("--changes-only").await["changesOnly"], false);
    assert_eq!(validator().await, STRICT);
    assert_eq!(source.ids(JANUARY).await, [""; 0]);
    assert_eq!(source.ids(FEBRUARY).await, ["a", "b"]);
}

#[tokio::test]
async fn writes_during_a_run_are_caught_up_with_or_else_reported() {
    let source = Source::new().await;
    let (couch, budget) = (source.couch.clone(), Arc::new(AtomicU32::new(1)));
    let writes_left = budget.clone();
    source.proxy.hook(move |call| {
        let (couch, writes_left) = (couch.clone(), writes_left.clone());
        async move {
            let spend = || writes_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            let is_read = call.is("POST", "big/_bulk_get") || call.is("POST", "big/_all_docs");
            if is_read && let Ok(left) = spend() {
                // The revision that was listed is gone by the time it is read.
                let old = couch.get("big/a").await["_rev"].clone();
                couch.post("big/_purge", &json!({"a": [old]})).await;
                couch
                    .upsert("big/a", &json!({"at": "2026-01-10", "left": left}))
                    .await;
            }
            call.forward().await
        }
    });
    let report = source.report("").await;
    assert_eq!(
        (&report["complete"], &report["rounds"]),
        (&json!(true), &json!(2))
    );
    assert_eq!(source.couch.get(&format!("{JANUARY}/a")).await["left"], 1);

    budget.store(1000, Relaxed);
    source.write("a", json!({"at": "2026-01-11"})).await;
    let output = source.split("-o json").run().await.failure();
    assert_eq!(
        (&output.json()["complete"], &output.json()["behind"]),
        (&json!(false), &json!(1))
    );
    assert_says(&output.stderr, &["stop its writers"]);
}

#[tokio::test]
async fn a_write_that_the_server_drops_fails_the_comparison() {
    let source = Source::new().await;
    source.proxy.hook(|call| async move {
        match call.is("POST", "01/_bulk_docs") {
            true => Reply::json(201, &Value::Array(Vec::new())),
            false => call.forward().await,
        }
    });
    let output = source.split("").run().await.failure();
    assert_says(&output.stdout, &[r#""a": orders_2026_01 lacks"#]);
    assert_eq!(source.marker(JANUARY).await["split"]["complete"], false);
    assert_eq!(source.marker(FEBRUARY).await["split"]["complete"], true);
}
