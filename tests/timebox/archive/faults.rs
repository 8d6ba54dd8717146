//! A server that answers wrongly, or a database that moves, never gives a short archive.

use std::sync::atomic::AtomicUsize;

use timebox::archive::Snapshot;

use super::*;

#[tokio::test]
async fn a_feed_that_ends_before_its_last_sequence_is_read_again() {
    let site = Site::with(Shape::Churn, 40).await;
    let cut = async |reply: Reply| reply.map_body(|body| body.slice(..body.len() / 2)).await;
    let close_early = async |reply: Reply| {
        reply
            .map_json(|page| *page = json!({"results": [page["results"][0]]}))
            .await
    };
    site.proxy
        .hook(once(|call| call.is("GET", "/_changes"), cut));
    assert_eq!(
        Snapshot::take(&site.database().await)
            .await
            .unwrap()
            .documents(),
        40
    );
    site.proxy
        .hook(once(|call| call.is("GET", "/_changes"), close_early));
    site.archive().await;
    site.assert_restores().await;
}

#[tokio::test]
async fn a_feed_that_shows_fewer_documents_than_are_counted_fails() {
    let site = Site::with(Shape::Readings, 10).await;
    let drop_one = async |reply: Reply| {
        reply
            .map_json(|page| drop(page["results"].as_array_mut().unwrap().pop()))
            .await
    };
    site.proxy
        .hook(once(|call| call.is("GET", "/_changes"), drop_one));
    assert_says(
        &site.ensure().await.unwrap_err().to_string(),
        "shows 9 documents, but the database counts 10",
    );
}

#[tokio::test]
async fn a_row_that_is_not_a_whole_revision_is_read_again() {
    let site = Site::new().await;
    site.couch.create_database(DB).await;
    let history = json!({"start": 2, "ids": ["b", "a"]});
    let updated = |n| json!({"_id": format!("d{n}"), "_rev": "2-b", "_revisions": history});
    site.couch
        .write_leaves(DB, (0..10).map(updated).collect())
        .await;
    let faults: [fn(&mut Value); 3] = [
        |results| {
            results[4]["docs"] = json!([{"error": {"id": "d4", "error": "internal_fabric_error"}}])
        },
        |results| drop(results.as_array_mut().unwrap().remove(4)),
        |results| {
            drop(
                results[4]["docs"][0]["ok"]
                    .as_object_mut()
                    .unwrap()
                    .remove("_revisions"),
            )
        },
    ];
    let seen = AtomicUsize::new(0);
    site.proxy.hook(move |call| {
        let fault = call
            .is("POST", "/_bulk_get")
            .then(|| seen.fetch_add(1, Ordering::Relaxed));
        async move {
            match fault.and_then(|number| faults.get(number)) {
                Some(fault) => {
                    call.forward()
                        .await
                        .map_json(|reply| fault(&mut reply["results"]))
                        .await
                }
                None => call.forward().await,
            }
        }
    });
    site.archive().await;
    assert_eq!(site.proxy.count("POST", "/_bulk_get"), 4);
    site.assert_restores().await;
}

#[tokio::test]
async fn a_document_that_cannot_be_read_fails_the_archive() {
    let site = Site::with(Shape::Readings, 10).await;
    site.proxy.hook(|call| async move {
        if call.is("POST", "/_bulk_get") {
            let error = json!({"error": {"id": "the-fifth", "error": "internal_fabric_error"}});
            return Reply::json(200, &json!({"results": [{"docs": [error]}]}));
        }
        match call.is("POST", "/_all_docs") {
            true => {
                call.forward()
                    .await
                    .map_json(|page| page["rows"][4]["doc"] = Value::Null)
                    .await
            }
            false => call.forward().await,
        }
    });
    assert_says(
        &site.command("archive", DB).run().await.failure().stderr,
        "the-fifth",
    );
    assert_eq!(site.ls().await.len(), 0);
}

#[tokio::test]
async fn a_body_that_was_garbled_on_reading_fails_the_comparison() {
    let site = Site::with(Shape::Readings, 10).await;
    let garble = async |reply: Reply| {
        reply
            .map_json(|page| page["rows"][4]["doc"]["v"] = json!("garbage"))
            .await
    };
    site.proxy
        .hook(once(|call| call.is("POST", "/_all_docs"), garble));
    let error = site.ensure().await.unwrap_err();
    assert_eq!(error.reason(), "VerificationFailed");
    assert_says(&error.to_string(), "a different body");
    assert_eq!(site.ls().await.len(), 0);

    site.ensure().await.unwrap();
    site.assert_restores().await;
}

#[tokio::test]
async fn a_feed_that_rewinds_gives_the_same_archive_and_is_no_change() {
    let site = Site::with(Shape::Churn, 40).await;
    let first = site.ensure().await.unwrap();
    site.proxy.hook(|mut call| async move {
        if !call.is("GET", "/_changes") {
            return call.forward().await;
        }
        // Half of the feed, and then all of it again, whatever sequence is asked for.
        let is_first = call.parameter("since").as_deref() == Some("0");
        call.query = format!("style=all_docs&limit={}", if is_first { 20 } else { 1000 });
        call.forward()
            .await
            .map_json(|page| page["last_seq"] = json!(format!("40-{}", uuid::Uuid::new_v4())))
            .await
    });
    let again = site.ensure().await.unwrap();
    assert!(again.is_reused());
    assert_eq!(again.manifest(), first.manifest());
    let db = site.database().await;
    assert_eq!(again.snapshot().change_since(&db).await.unwrap(), None);
    site.couch.put("orders/late", &json!({})).await;
    assert_says(
        &again.snapshot().change_since(&db).await.unwrap().unwrap(),
        "\"late\"",
    );
}

#[tokio::test]
async fn a_write_during_the_archive_commits_nothing() {
    let site = Site::with(Shape::Readings, 10).await;
    let couch = site.couch.clone();
    site.proxy.hook(move |call| {
        let couch = couch.clone();
        async move {
            if call.is("POST", "/_all_docs") {
                couch.post(DB, &json!({})).await;
            }
            call.forward().await
        }
    });
    assert!(site.ensure().await.unwrap_err().is_source_changed());
    assert_eq!(site.ls().await.len(), 0);
}

#[tokio::test]
async fn a_snapshot_notices_every_kind_of_change_and_none_of_timeboxs_own() {
    let site = Site::with(Shape::Readings, 3).await;
    let db = site.database().await;
    site.own("orders", "first").await;
    let checkpoint = json!({"session_id": "s", "source_last_seq": 1, "history": []});
    let before = Snapshot::take(&db).await.unwrap();
    timebox::lifecycle::seal::seal(&db, false).await.unwrap();
    assert_eq!(before.change_since(&db).await.unwrap(), None);
    timebox::lifecycle::seal::unseal(&db).await.unwrap();
    site.couch
        .put("orders/_local/checkpoint", &checkpoint)
        .await;
    assert_eq!(before.change_since(&db).await.unwrap(), None);
    assert_eq!(before.difference(&Snapshot::take(&db).await.unwrap()), None);

    let leaf = |rev| json!({"new_edits": false, "docs": [{"_id": "a", "_rev": rev}]});
    for (method, path, body, expected) in [
        ("POST", "/_bulk_docs", leaf("1-z"), "\"a\" was written"),
        ("POST", "/_bulk_docs", leaf("1-b"), "\"a\" was written"),
        ("POST", "/_purge", json!({"a": ["1-z", "1-b"]}), "purged"),
        (
            "PUT",
            "/_security",
            json!({"members": {"names": ["ada"]}}),
            "_security",
        ),
        ("PUT", "/_revs_limit", json!(5), "_revs_limit"),
        ("PUT", "/_local/setting", json!({}), "_local"),
        (
            "PUT",
            "/_local/timebox",
            json!({"id": "second"}),
            "created again",
        ),
    ] {
        let before = Snapshot::take(&db).await.unwrap();
        assert!(
            site.couch
                .send(method, &format!("{DB}{path}"), Some(&body))
                .await
                .0
                < 300
        );
        assert_says(&before.change_since(&db).await.unwrap().unwrap(), expected);
        assert_says(
            &before
                .difference(&Snapshot::take(&db).await.unwrap())
                .unwrap(),
            expected,
        );
    }
    site.couch.delete_database(DB).await;
    assert_says(
        &before.change_since(&db).await.unwrap().unwrap(),
        "no longer exists",
    );
}

#[tokio::test]
async fn only_cloudant_may_refuse_local_documents_and_the_manifest_says_so() {
    let site = Site::with(Shape::Readings, 3).await;
    let refuse = |vendor: &'static str| {
        move |call: Call| async move {
            match call.path.as_str() {
                "/" => {
                    call.forward()
                        .await
                        .map_json(|welcome| welcome["vendor"]["name"] = json!(vendor))
                        .await
                }
                "/orders/_local_docs" | "/orders/_revs_limit" => {
                    Reply::couch_error(403, "forbidden", "Access is denied")
                }
                _ => call.forward().await,
            }
        }
    };
    site.proxy.hook(refuse("Apache"));
    assert_says(
        &site.command("archive", DB).run().await.failure().stderr,
        "403",
    );
    site.proxy.hook(refuse("IBM Cloudant"));
    let archive = site
        .command("archive", DB)
        .args(["--queries-per-second", "50"]);
    assert_says(
        &archive.run().await.success().stderr,
        "refuses to show _local documents",
    );
    assert_eq!(
        site.ls().await[0]["omissions"],
        json!(["localDocuments", "revsLimit"])
    );
}
