//! One name with several archives.

use super::*;

async fn recreate(site: &Site, marker_id: &str, document: &str) {
    if site.couch.has_database(DB).await {
        site.couch.delete_database(DB).await;
    }
    site.couch.create_database(DB).await;
    site.own("orders", marker_id).await;
    site.couch
        .put(&format!("{DB}/{document}"), &json!({}))
        .await;
}

async fn ids(site: &Site, db: &str) -> Vec<String> {
    site.dump(db)
        .await
        .leaves
        .into_keys()
        .map(|(id, _)| id)
        .collect()
}

#[tokio::test]
async fn a_later_archive_of_one_incarnation_supersedes_the_earlier() {
    let site = Site::new().await;
    recreate(&site, "first", "a").await;
    let first = site.archive().await;
    site.couch
        .upsert("orders/a", &json!({"edited": true}))
        .await;
    let written = site.couch.put("orders/secret", &json!({})).await;
    let second = site.archive().await;
    site.couch
        .post("orders/_purge", &json!({"secret": [written["rev"]]}))
        .await;
    let third = site.archive().await;

    let successors: Vec<Value> = site
        .ls()
        .await
        .iter()
        .map(|entry| entry["supersededBy"].clone())
        .collect();
    assert_eq!(successors, [json!(second), json!(third), Value::Null]);
    site.assert_restores().await;
    site.restore_as("early")
        .args(["--archive", &first])
        .run()
        .await
        .success();
    assert_eq!(site.couch.get("early/a").await.get("edited"), None);
}

#[tokio::test]
async fn a_setting_that_changes_back_is_archived_as_it_ends_up() {
    let site = Site::with(Shape::Readings, 3).await;
    for name in ["ada", "bob", "ada"] {
        site.couch
            .put("orders/_security", &json!({"members": {"names": [name]}}))
            .await;
        site.archive().await;
    }
    site.assert_restores().await;
}

#[tokio::test]
async fn a_recreated_month_is_merged_until_a_completed_restore_is_archived() {
    let site = Site::new().await;
    recreate(&site, "first", "a").await;
    let validator = json!({"validate_doc_update": "function () { throw({forbidden: 'closed'}); }"});
    site.couch.put("orders/_design/closed", &validator).await;
    let first = site.archive().await;
    recreate(&site, "second", "b").await;
    let second = site.archive().await;
    site.couch.delete_database(DB).await;

    site.command("restore", DB).run().await.success();
    assert_eq!(ids(&site, DB).await, ["_design/closed", "a", "b"]);
    site.archive().await;
    assert_eq!(site.ls().await[2]["supersedes"], json!([first, second]));
}

#[tokio::test]
async fn a_marker_that_claims_too_much_hides_no_archive() {
    let site = Site::new().await;
    recreate(&site, "same", "a").await;
    let first = site.archive().await;
    recreate(&site, "same", "b").await;
    let mut marker = site.couch.get("orders/_local/timebox").await;
    marker["restore"] = json!({"archives": [first], "complete": true});
    site.couch.put("orders/_local/timebox", &marker).await;
    site.archive().await;
    site.restore_as("copy").run().await.success();
    assert_eq!(ids(&site, "copy").await, ["a", "b"]);
}

#[tokio::test]
async fn another_servers_archive_is_neither_reused_nor_touched_nor_merged() {
    let site = Site::with(Shape::Readings, 5).await;
    let uuid = "0123456789abcdef0123456789abcdef";
    site.proxy.hook(move |call| async move {
        match call.path == "/" {
            true => {
                call.forward()
                    .await
                    .map_json(|welcome| welcome["uuid"] = json!(uuid))
                    .await
            }
            false => call.forward().await,
        }
    });
    let theirs = site.archive().await;
    let manifest = fs::read(site.manifest_path(&theirs)).unwrap();
    site.proxy.pass_through();

    let ours = site.ensure().await.unwrap();
    assert!(!ours.is_reused() && ours.manifest().supersedes.is_empty());
    assert_eq!(fs::read(site.manifest_path(&theirs)).unwrap(), manifest);
    assert_says(
        &site.restore_as("copy").run().await.failure().stderr,
        "different servers",
    );
    assert!(!site.couch.has_database("copy").await);
    let chosen = site
        .restore_as("copy")
        .args(["--server", uuid, "-o", "json"])
        .run()
        .await;
    assert_eq!(chosen.success().json()["archives"], json!([theirs]));
}

#[tokio::test]
async fn archives_of_different_owners_are_not_merged() {
    let site = Site::new().await;
    recreate(&site, "first", "a").await;
    site.archive().await;
    recreate(&site, "second", "b").await;
    site.own("rival", "second").await;
    site.archive().await;
    assert_says(
        &site.restore_as("copy").run().await.failure().stderr,
        "different owners",
    );
    site.restore_as("copy")
        .args(["--owner", "shop/rival"])
        .run()
        .await
        .success();
    assert_eq!(ids(&site, "copy").await, ["b"]);
}

#[tokio::test]
async fn get_shows_what_a_merged_restore_would() {
    let site = Site::new().await;
    let first = json!({"_id": "x", "_rev": "1-a"});
    let deleted = json!({"_id": "x", "_rev": "2-b", "_deleted": true, "_revisions": {"start": 2, "ids": ["b", "a"]}});
    for (marker_id, leaf) in [("first", first), ("second", deleted)] {
        recreate(&site, marker_id, marker_id).await;
        site.couch.write_leaves(DB, vec![leaf]).await;
        site.archive().await;
    }
    let found = site.command("get", DB).arg("x").run().await.success();
    assert_eq!(found.json()["_rev"], "2-b");
    site.restore_as("copy").run().await.success();
    assert_eq!(site.couch.try_get("copy/x").await, None);
}

#[tokio::test]
async fn a_server_that_gives_no_creation_time_does_not_make_two_incarnations_one() {
    let site = Site::new().await;
    site.proxy.hook(|call| async move {
        match call.is("GET", "/orders") {
            true => {
                call.forward()
                    .await
                    .map_json(|info| info["instance_start_time"] = json!("0"))
                    .await
            }
            false => call.forward().await,
        }
    });
    recreate(&site, "first", "a").await;
    site.couch
        .put("orders/_local/cursor", &json!({"at": 1}))
        .await;
    site.archive().await;
    // As a replicator recreates it: the same revisions, and none of the `_local` documents.
    recreate(&site, "second", "a").await;
    site.archive().await;
    site.restore_as("copy").run().await.success();
    assert_eq!(site.couch.get("copy/_local/cursor").await["at"], 1);
}

#[tokio::test]
async fn a_restore_that_is_too_far_on_to_take_another_archives_local_documents_refuses_it() {
    let site = Site::new().await;
    recreate(&site, "first", "a").await;
    site.couch
        .put("orders/_local/cursor", &json!({"at": 1}))
        .await;
    site.archive().await;
    let first = site.ls().await.remove(0)["id"].take();
    recreate(&site, "second", "b").await;
    site.archive().await;
    let listed = site.ls().await;
    let second = listed
        .iter()
        .find(|archive| archive["id"] != first)
        .unwrap();
    site.proxy.hook(|mut call: Call| async move {
        let is_marker = call.is("PUT", "/copy/_local/timebox");
        match is_marker && call.json().await["restore"]["complete"] == true {
            true => Reply::couch_error(403, "forbidden", "the last step fails"),
            false => call.forward().await,
        }
    });
    let of_the_second = site
        .restore_as("copy")
        .args(["--archive", second["id"].as_str().unwrap()]);
    of_the_second.run().await.failure();

    site.proxy.pass_through();
    let merged = site.restore_as("copy").run().await.failure();
    assert_says(&merged.stderr, "unfinished restore from another source");
}

#[tokio::test]
async fn an_archive_that_omits_local_documents_does_not_hide_one_that_has_them() {
    let site = Site::new().await;
    let be_cloudant = |refuses: bool| {
        site.proxy.hook(move |call| async move {
            let greet = |it: &mut serde_json::Value| it["vendor"]["name"] = json!("IBM Cloudant");
            match call.path.as_str() {
                "/" => call.forward().await.map_json(greet).await,
                "/orders/_local_docs" if refuses => Reply::couch_error(403, "forbidden", "no"),
                _ => call.forward().await,
            }
        })
    };
    recreate(&site, "first", "a").await;
    site.couch
        .put("orders/_local/cursor", &json!({"at": 1}))
        .await;
    be_cloudant(false);
    site.archive().await;
    site.couch.put("orders/b", &json!({})).await;
    be_cloudant(true);
    site.archive().await;

    site.proxy.pass_through();
    site.restore_as("copy").run().await.success();
    assert_eq!(ids(&site, "copy").await, ["a", "b"]);
    assert_eq!(site.couch.get("copy/_local/cursor").await["at"], 1);
}
