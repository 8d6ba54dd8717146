//! Archives open without Timebox, and couchbackup's files open with it.

use std::process::Stdio;

use super::*;

async fn site_with_chinese_text_and_attachments() -> Site {
    let site = Site::new().await;
    site.couch.create_database(DB).await;
    let document =
        |n| json!({"_id": format!("订单{n}"), "_rev": "1-a", "text": "铁链轮和橡胶楔".repeat(200)});
    let mut leaves: Vec<Value> = (0..60).map(document).collect();
    leaves.push(json!({"_id": "gone", "_rev": "2-b", "_revisions": {"start": 2, "ids": ["b", "a"]}, "_deleted": true}));
    site.couch.write_leaves(DB, leaves).await;
    attach(
        &site.couch,
        "orders/photo/a.png",
        &[("content-type", "image/png")],
        noise(5000),
    )
    .await;
    attach(
        &site.couch,
        "orders/note/a.txt",
        &[("content-type", "text/plain")],
        "text ".repeat(999),
    )
    .await;
    site.couch
        .put("orders/_design/app", &json!({"language": "javascript"}))
        .await;
    site
}

#[tokio::test]
async fn couchrestore_restores_the_raw_parts_and_an_export() {
    let site = site_with_chinese_text_and_attachments().await;
    let id = site.archive().await;
    let parts = Program::new("sh").args(["-c", "cat part-* | zstd -dc"]);
    let parts = parts.current_dir(site.part_path(&id, 0).parent().unwrap());
    for (name, source) in [("parts", parts), ("export", site.command("export", DB))] {
        site.couch.create_database(name).await;
        let restore = Program::new("couchrestore")
            .args(["--db", name, "--attachments"])
            .couch(&site.couch);
        restore
            .stdin(source.run().await.success().stdout)
            .run()
            .await
            .success();
        site.dump(DB).await.assert_same(&site.dump(name).await);
    }
}

#[tokio::test]
async fn couchbackups_own_files_restore() {
    let site = site_with_chinese_text_and_attachments().await;
    let backup = Program::new("couchbackup")
        .args(["--db", DB, "--attachments"])
        .couch(&site.couch);
    let file = site.path().join("backup.txt.gz");
    fs::write(&file, gzip(backup.run().await.success().stdout.as_bytes())).unwrap();
    timebox(["restore", "--db", "copy", "--file"])
        .arg(file)
        .couch(&site.couch)
        .run()
        .await
        .success();
    site.dump(DB).await.assert_same(&site.dump("copy").await);
}

#[tokio::test]
async fn a_torn_file_names_its_line_and_restores_once_it_is_mended() {
    let couch = CouchServer::lease().await;
    let start = concat!(
        r#"{"name":"@cloudant/couchbackup","version":"2.11.0","mode":"shallow"}"#,
        "\n",
        r#"[{"_id":"_design/closed","_rev":"1-a","validate_doc_update":"function () { throw({forbidden: 'no'}); }"}]"#,
        "\n",
        r#"[{"_id":"old-shallow"},{"_id":"a","_rev":"3-c"}]"#,
        "\n",
    );
    let restore = |text: String| {
        timebox(["restore", "--file", "-", "--db", DB])
            .couch(&couch)
            .stdin(text)
            .run()
    };
    assert_says(&restore("<html>".into()).await.failure().stderr, "line 1");
    assert!(!couch.has_database(DB).await);
    assert_says(
        &restore(format!(r#"{start}[{{"_id":"b","#))
            .await
            .failure()
            .stderr,
        "line 4",
    );
    let mended = format!(r#"{start}[{{"_id":"b","_rev":"1-a"}}]"#);
    restore(mended.clone()).await.success();
    assert_eq!(couch.get(DB).await["doc_count"], 4);
    assert_says(
        &restore(mended).await.failure().stderr,
        "already been restored",
    );
}

#[tokio::test]
async fn an_export_into_a_closed_pipe_ends_quietly() {
    let site = Site::with(Shape::Orders, 500).await;
    site.archive().await;
    let mut command = site.command("export", DB).command();
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().await.unwrap();
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("error"),
        "{output:?}"
    );
}
