//! Which databases a restore writes to, and how it copes with their servers.

use std::sync::Arc;

use super::*;

#[tokio::test]
async fn batches_split_and_back_off_under_a_request_limit_and_429s() {
    let site = Site::new().await;
    site.couch.create_database(DB).await;
    let document = |n| json!({"_id": format!("d{n}"), "_rev": "1-a", "text": "x".repeat(10_000)});
    site.couch
        .write_leaves(DB, (0..500).map(document).collect())
        .await;
    site.archive().await;
    site.proxy.hook(|mut call| async move {
        match call.body().await.len() {
            _ if call.number.is_multiple_of(3) && call.is("POST", "/_bulk_docs") => {
                Reply::couch_error(429, "too_many_requests", "slow down")
            }
            600_000.. => Reply::couch_error(413, "too_large", "the request entity is too large"),
            _ => call.forward().await,
        }
    });
    site.assert_restores().await;

    site.couch
        .set_config("couchdb", "max_document_size", "5000")
        .await;
    site.proxy.pass_through();
    assert_says(
        &site.restore_as("small").run().await.failure().stderr,
        "\"d0\"",
    );
}

#[tokio::test]
async fn a_user_who_may_not_write_design_docs_fails_on_the_rows() {
    let site = Site::with(Shape::Readings, 3).await;
    site.couch.put("orders/_design/app", &json!({})).await;
    site.archive().await;
    let user = json!({"type": "user", "name": "ada", "password": "pw", "roles": []});
    site.couch.put("_users/org.couchdb.user:ada", &user).await;
    site.couch.create_database("copy").await;
    site.couch
        .put("copy/_security", &json!({"members": {"names": ["ada"]}}))
        .await;
    let restore = site
        .restore_as("copy")
        .env("COUCH_URL", site.couch.url.replace("://", "://ada:pw@"));
    assert_says(
        &restore.run().await.failure().stderr,
        "\"_design/app\": forbidden",
    );
    site.assert_restores().await;
}

#[tokio::test]
async fn a_database_that_holds_other_data_is_refused_and_left_alone() {
    let site = Site::with(Shape::Readings, 3).await;
    site.archive().await;
    site.couch.create_database("tombstones").await;
    site.couch
        .put("tombstones/a", &json!({"_deleted": true}))
        .await;
    site.couch
        .put("partitioned?partitioned=true", &json!({}))
        .await;
    site.couch.create_database("theirs").await;
    let owner = json!({"instance": "timebox", "namespace": "other", "name": "theirs"});
    site.couch
        .put("theirs/_local/timebox", &json!({"id": "1", "owner": owner}))
        .await;
    site.couch.create_database("cursors").await;
    site.couch
        .put("cursors/_local/cursor", &json!({"at": 7}))
        .await;
    for (name, expected) in [
        ("cursors", "_local documents"),
        (DB, "is not empty"),
        ("tombstones", "1 deleted"),
        ("partitioned", "is partitioned"),
        ("theirs", "belongs to"),
    ] {
        let before = site.couch.dump(name).await;
        assert_says(
            &site.restore_as(name).run().await.failure().stderr,
            expected,
        );
        before.assert_same(&site.couch.dump(name).await);
    }
}

#[tokio::test]
async fn an_interrupted_restore_does_not_redo_finished_parts() {
    let site = Site::with_three_parts().await;
    site.archive().await;
    let sent = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let watch = |stalls: bool| {
        let sent = sent.clone();
        move |mut call: Call| {
            let sent = sent.clone();
            async move {
                if call.is("POST", "/_bulk_docs") {
                    let first = call.json().await["docs"][0]["_id"]
                        .as_str()
                        .unwrap()
                        .to_owned();
                    if stalls && first.as_str() >= "d34" {
                        return Reply::stall().await;
                    }
                    sent.lock().push(first);
                }
                call.forward().await
            }
        }
    };
    site.proxy.hook(watch(true));
    let running = site.restore_as("copy").spawn();
    let marker = async || {
        site.couch
            .try_get("copy/_local/timebox")
            .await
            .unwrap_or_default()
    };
    until("the first part to be recorded", marker, |marker| {
        marker["restore"]["partsDone"] == 1
    })
    .await;
    running.kill().await;
    assert_eq!(marker().await["restore"]["complete"], false);

    sent.lock().clear();
    site.proxy.hook(watch(false));
    site.assert_restores().await;
    assert_eq!(sent.lock().iter().min().unwrap(), "d18");
    site.proxy.take_log();
    assert_says(
        &site.restore_as("copy").run().await.success().stdout,
        "already restored",
    );
    let only_pins =
        |call: &Logged| call.method == "GET" || call.path.starts_with("/copy/_local/timebox");
    assert!(site.proxy.log().iter().all(only_pins));
}

#[tokio::test]
async fn a_write_that_the_server_loses_or_alters_fails_the_comparison() {
    let site = Site::with(Shape::Readings, 10).await;
    site.archive().await;
    let spoil = |fault: fn(&mut Value)| {
        move |mut call: Call| async move {
            if call.is("POST", "/_bulk_docs") {
                let mut body = call.json().await;
                fault(&mut body["docs"]);
                call.set_body(body.to_string());
            }
            call.forward().await
        }
    };
    site.proxy
        .hook(spoil(|docs| docs[3]["v"] = json!("altered")));
    assert_says(
        &site.restore_as("altered").run().await.failure().stderr,
        "a different body",
    );
    site.proxy
        .hook(spoil(|docs| drop(docs.as_array_mut().unwrap().pop())));
    assert_says(
        &site.restore_as("copy").run().await.failure().stderr,
        "lacks revision",
    );
    site.proxy.pass_through();
    site.assert_restores().await;
}

#[tokio::test]
async fn a_write_that_was_altered_before_an_interruption_fails_the_resumed_restore() {
    let site = Site::with(Shape::Readings, 10).await;
    site.archive().await;
    site.proxy.hook(|mut call: Call| async move {
        if call.is("POST", "/_all_docs") {
            return Reply::couch_error(403, "forbidden", "the reading back fails");
        }
        if call.is("POST", "/_bulk_docs") {
            let mut body = call.json().await;
            body["docs"][3]["v"] = json!("altered");
            call.set_body(body.to_string());
        }
        call.forward().await
    });
    site.restore_as("copy").run().await.failure();
    let marker = site.couch.get("copy/_local/timebox").await;
    assert_eq!(marker["restore"]["partsDone"], 1);
    site.proxy.pass_through();
    assert_says(
        &site.restore_as("copy").run().await.failure().stderr,
        "a different body",
    );
}

#[tokio::test]
async fn a_document_that_is_purged_after_it_was_read_back_fails_the_restore() {
    let site = Site::with(Shape::Readings, 10).await;
    site.archive().await;
    let pause = Arc::new(Pause::default());
    let in_hook = pause.clone();
    site.proxy.hook(move |mut call: Call| {
        let pause = in_hook.clone();
        async move {
            let is_marker = call.is("PUT", "/copy/_local/timebox");
            let is_late = is_marker && call.json().await["restore"]["localsDone"] == true;
            pause.forward(is_late, call).await
        }
    });
    let running = site.restore_as("copy").spawn();
    let purge = async {
        let row = &site.couch.get("copy/_all_docs?limit=1").await["rows"][0];
        let leaves = json!({row["id"].as_str().unwrap(): [row["value"]["rev"]]});
        site.couch.post("copy/_purge", &leaves).await;
    };
    pause.run(purge).await;
    assert_says(&running.wait().await.failure().stderr, "lacks revision");
}

#[tokio::test]
async fn an_owned_box_is_unsealed_and_pinned_if_it_exists_and_filled_if_it_is_empty() {
    let site = Site::with(Shape::Readings, 3).await;
    let seal = async || {
        timebox::lifecycle::seal::seal(&site.database().await, false)
            .await
            .unwrap()
    };
    site.own("orders", "first").await;
    let before = site.dump(DB).await;
    seal().await;
    site.archive().await;
    let kept = site
        .command("restore", DB)
        .args(["-o", "json"])
        .run()
        .await
        .success()
        .json();
    assert_eq!(
        (&kept["result"], &kept["warnings"]),
        (&json!("StillExisted"), &json!([]))
    );
    site.couch.put("orders/late", &json!({})).await;
    assert_eq!(
        site.couch.get("orders/_local/timebox").await["pin"],
        json!({"by": "cli"})
    );

    site.couch.delete_database(DB).await;
    site.couch.create_database(DB).await;
    site.own("orders", "second").await;
    seal().await;
    site.command("restore", DB).run().await.success();
    before.assert_same(&site.dump(DB).await);
    timebox(["release", "--db", DB])
        .couch(&site.couch)
        .run()
        .await
        .success();
    let marker = site.couch.get("orders/_local/timebox").await;
    assert_eq!(
        (marker.get("pin"), &marker["provisioning"]["complete"]),
        (None, &json!(true))
    );
}

#[tokio::test]
async fn a_restore_never_makes_a_database_public() {
    let site = Site::with(Shape::Readings, 3).await;
    site.couch.put("orders/_security", &json!({})).await;
    site.archive().await;
    assert_says(
        &site.restore_as("copy").run().await.success().stderr,
        "names no members",
    );
    assert_eq!(
        site.couch.get("copy/_security").await["members"]["roles"],
        json!(["_admin"])
    );
}

#[tokio::test]
async fn a_resumed_restore_keeps_local_documents_and_security_that_were_changed_meanwhile() {
    let site = Site::with(Shape::Readings, 3).await;
    site.couch
        .put("orders/_local/cursor", &json!({"at": 1}))
        .await;
    site.archive().await;
    site.proxy.hook(|mut call: Call| async move {
        let is_marker = call.is("PUT", "/copy/_local/timebox");
        match is_marker && call.json().await["restore"]["complete"] == true {
            true => Reply::couch_error(403, "forbidden", "the last step fails"),
            false => call.forward().await,
        }
    });
    site.restore_as("copy").run().await.failure();
    assert_eq!(site.couch.get("copy/_local/cursor").await["at"], 1);
    site.couch
        .put("copy/_local/cursor", &json!({"at": 2}))
        .await;
    let revoked = json!({"members": {"roles": ["auditors"]}});
    site.couch
        .send("PUT", "copy/_security", Some(&revoked))
        .await;
    site.proxy.pass_through();
    let resumed = site.restore_as("copy").run().await.success();
    assert_says(&resumed.stderr, "_local/cursor");
    assert_eq!(site.couch.get("copy/_local/cursor").await["at"], 2);
    assert_eq!(site.couch.get("copy/_security").await, revoked);
}

#[tokio::test]
async fn a_local_document_that_is_written_during_a_restore_is_left_as_it_is() {
    let site = Site::with(Shape::Readings, 3).await;
    for id in ["cursor", "theme"] {
        site.couch
            .put(&format!("orders/_local/{id}"), &json!({"at": 1}))
            .await;
    }
    site.archive().await;
    let pause = Pause::before(&site.proxy, |call| call.is("POST", "/copy/_bulk_docs"));
    let running = site.restore_as("copy").spawn();
    pause
        .run(site.couch.put("copy/_local/cursor", &json!({"at": 2})))
        .await;
    assert_says(&running.wait().await.success().stderr, "_local/cursor");
    assert_eq!(site.couch.get("copy/_local/cursor").await["at"], 2);
    assert_eq!(site.couch.get("copy/_local/theme").await["at"], 1);
}
