//! What goes into an archive comes out of it.

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use sha2::{Digest, Sha256};

use super::*;

const MEMORY_LIMIT: u64 = 128 << 20;
const ODD_IDS: [&str; 16] = [
    ".", "..", "a/b", "a+b", "a b", "A", "a", "0", "%41", "?#&", "\"\\", "\u{1}", "订单", "é",
    "😀", "\u{ffff}",
];
const VALUES: [&str; 10] = [
    "9007199254740993",
    "1000000000000000000000000000000",
    "1.0",
    "0.30000000000000004",
    r#"{"z":1,"10":2,"2":3,"a":4}"#,
    r#""中文 \u0000 \n \u2028 😀""#,
    "[null,[],{}]",
    r#"{"_attachments":{"f":{"stub":true}},"_revisions":1}"#,
    r#"",\"_revisions\":""#,
    "false",
];

fn attachments(rng: &mut StdRng) -> String {
    let files = [
        ("empty", "text/plain", Vec::new()),
        (
            "notes/é.txt",
            "text/plain",
            "compressible ".repeat(300).into(),
        ),
        (
            "a.png",
            "image/png",
            [b"\x89PNG\r\n\x1a\n", &noise(700)[..]].concat(),
        ),
    ];
    let chosen = files.into_iter().filter(|_| rng.random_bool(0.6));
    let file = |(name, kind, bytes): (&str, _, _)| {
        (
            name.to_owned(),
            json!({"content_type": kind, "data": BASE64_STANDARD.encode(bytes)}),
        )
    };
    format!(
        r#","_attachments":{}"#,
        Value::Object(chosen.map(file).collect())
    )
}

/// The leaves of one document, as text, so that nothing here can change a number.
fn document(rng: &mut StdRng, id: &str, churn: f64) -> Vec<String> {
    let hashes = |rng: &mut StdRng, count| {
        (0..count)
            .map(|_| format!("{:032x}", rng.random::<u128>()))
            .collect_vec()
    };
    let is_plain = !rng.random_bool(churn);
    let depth = if is_plain {
        0
    } else {
        *[0, 1, 3, 1400].choose(rng).unwrap()
    };
    let trunk = hashes(rng, depth);
    let leaf = |_| {
        let ids = [hashes(rng, 1), trunk.clone()].concat();
        let history = json!({"start": ids.len(), "ids": ids});
        let mut text = format!(
            r#"{{"_id":{},"_rev":"{}-{}","_revisions":{history}"#,
            json!(id),
            ids.len(),
            ids[0]
        );
        for key in ["z", "a", "键"] {
            text += &format!(r#","{key}":{}"#, VALUES.choose(rng).unwrap());
        }
        if !is_plain && rng.random_bool(0.3) {
            text += r#","_deleted":true"#;
        }
        if rng.random_bool(0.2) {
            text += &attachments(rng);
        }
        text + "}"
    };
    (0..if is_plain { 1 } else { 1 + depth % 3 })
        .map(leaf)
        .collect()
}

async fn generate(couch: &CouchServer, name: &str, seed: u64) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let (path, is_partitioned) = (encode(name), seed.is_multiple_of(2));
    couch
        .create(&format!(
            "{path}?q={}&partitioned={is_partitioned}",
            1 + seed % 3
        ))
        .await;
    couch
        .put(&format!("{path}/_revs_limit"), &json!(1500))
        .await;
    let partition = if is_partitioned { "p:" } else { "" };
    // A database of few updates is read in ranges, and any other by revision.
    let churn = [0.05, 0.7, 0.7, 0.05][seed as usize % 4];
    let ids = ODD_IDS
        .map(String::from)
        .into_iter()
        .chain((0..30).map(|n| format!("d{n}")));
    let deep = format!(
        r#"{{"_id":"{partition}deep","_rev":"1-a","v":{}1{}}}"#,
        "[".repeat(300),
        "]".repeat(300)
    );
    let mut leaves = ids
        .flat_map(|id| document(rng, &format!("{partition}{id}"), churn))
        .collect_vec();
    leaves.push(deep);
    leaves.extend(document(rng, "_design/churned", 1.0));
    let body = format!(r#"{{"new_edits":false,"docs":[{}]}}"#, leaves.join(","));
    assert_eq!(
        couch
            .send_text("POST", &format!("{path}/_bulk_docs"), body)
            .await,
        (201, json!([]))
    );

    let headers = [("content-type", "text/csv"), ("content-encoding", "gzip")];
    attach(
        couch,
        &format!("{path}/{partition}zipped/rows.csv"),
        &headers,
        gzip(&b"1,2\n".repeat(500)),
    )
    .await;
    let local = couch
        .send_text(
            "PUT",
            &format!("{path}/_local/purge-订单"),
            r#"{"z":1.0,"a":[1]}"#,
        )
        .await;
    assert_eq!(local.0, 201);
    let refuse_all = "function () { throw({forbidden: 'closed'}); }";
    let validator = json!({"options": {"partitioned": false}, "validate_doc_update": refuse_all});
    couch
        .put(&format!("{path}/_design/closed"), &validator)
        .await;
    let security =
        json!({"members": {"roles": ["billing"]}, "admins": {"names": ["ada"]}, "team": 7});
    couch.put(&format!("{path}/_security"), &security).await;
}

#[tokio::test]
async fn generated_databases_come_back_leaf_for_leaf() {
    let site = Site::new().await;
    for (seed, name) in (1..).zip(["orders", "eu/orders+2025", "eu", "a$(b)-c", "empty"]) {
        match name {
            "empty" => site.couch.create_database(name).await,
            _ => generate(&site.couch, name, seed).await,
        }
        let (before, info) = (
            site.couch.dump(name).await,
            site.couch.get(&encode(name)).await,
        );
        site.command("archive", name)
            .arg("--compare")
            .run()
            .await
            .success();
        assert_eq!(
            site.couch.get(&encode(name)).await["update_seq"],
            info["update_seq"]
        );
        site.couch.delete_database(name).await;
        site.command("restore", name).run().await.success();
        before.assert_same(&site.dump(name).await);
        site.command("verify", name)
            .arg("--live")
            .run()
            .await
            .success();
    }
    let names = site
        .ls()
        .await
        .into_iter()
        .map(|entry| entry["database"].clone())
        .collect_vec();
    assert_eq!(
        names,
        ["a$(b)-c", "empty", "eu", "eu/orders+2025", "orders"]
    );
}

#[tokio::test]
async fn a_300_mb_attachment_round_trips_in_bounded_memory() {
    let site = Site::new().await;
    site.couch.create_database(DB).await;
    // The default of 4 KiB slows the server down.
    site.couch
        .set_config("couchdb", "attachment_stream_buffer_size", "1048576")
        .await;
    // Not a divisor of the chunk size, so that no two chunks are alike.
    let block = bytes::Bytes::from(noise(1_000_000));
    let expected = (0..300)
        .fold(Sha256::new(), |digest, _| digest.chain_update(&block))
        .finalize();
    let blocks = futures::stream::iter(vec![block; 300].into_iter().map(Ok::<_, std::io::Error>));
    let headers = [
        ("content-type", "video/mp4"),
        ("content-length", "300000000"),
    ];
    attach(
        &site.couch,
        "orders/film/reel",
        &headers,
        reqwest::Body::wrap_stream(blocks),
    )
    .await;

    let archived = site
        .command("archive", DB)
        .couch(&site.couch)
        .run()
        .await
        .success();
    let restored = site
        .restore_as("copy")
        .couch(&site.couch)
        .run()
        .await
        .success();
    let peaks = [archived.peak_memory, restored.peak_memory];
    assert!(peaks.iter().all(|peak| *peak < MEMORY_LIMIT), "{peaks:?}");
    let mut response = site
        .couch
        .request("GET", "copy/film/reel")
        .send()
        .await
        .unwrap();
    let mut digest = Sha256::new();
    while let Some(chunk) = response.chunk().await.unwrap() {
        digest.update(&chunk);
    }
    assert_eq!(digest.finalize(), expected);
}

#[tokio::test]
async fn attachments_larger_than_they_seem_survive_a_broken_download() {
    let site = Site::with(Shape::Readings, 5).await;
    let text = b"0123456789abcdef".repeat(1 << 20);
    let zipped = [("content-type", "text/plain"), ("content-encoding", "gzip")];
    attach(&site.couch, "orders/zipped/a", &zipped, gzip(&text)).await;
    attach(&site.couch, "orders/zipped-too/a", &zipped, gzip(b"small")).await;
    let file =
        |bytes: &[u8]| json!({"content_type": "image/png", "data": BASE64_STANDARD.encode(bytes)});
    let files = json!({"z/大": file(&noise(9 << 20)), "empty": file(b""), "a": file(b"a")});
    let loser = json!({"_id": "é", "_rev": "1-a", "_deleted": true, "_attachments": files});
    site.couch
        .write_leaves(DB, vec![loser, json!({"_id": "é", "_rev": "1-b"})])
        .await;
    site.proxy.hook(once(
        |call| call.method == "GET" && call.path.contains("/z%2F"),
        async |reply: Reply| reply.cut_after(5 << 20),
    ));
    site.archive().await;
    assert_eq!(site.proxy.count("GET", "/z%2F"), 2);
    site.assert_restores().await;

    let exported = site.command("export", DB).run().await.success();
    let restore = timebox(["restore", "--file", "-", "--db", "exported"]).couch(&site.couch);
    restore.stdin(exported.stdout).run().await.success();
    assert_eq!(
        site.dump("exported").await.leaves,
        site.dump(DB).await.leaves
    );
}

#[tokio::test]
async fn large_documents_among_small_ones_stay_in_bounded_memory() {
    let site = Site::with(Shape::Readings, 2000).await;
    let document =
        |n| json!({"_id": format!("z{n:02}"), "_rev": "1-a", "text": "x".repeat(1 << 20)});
    site.couch
        .write_leaves(DB, (0..24).map(document).collect())
        .await;
    let archived = site.command("archive", DB).run().await.success();
    let restored = site.restore_as("copy").run().await.success();
    let peaks = [archived.peak_memory, restored.peak_memory];
    assert!(peaks.iter().all(|peak| *peak < MEMORY_LIMIT), "{peaks:?}");
    assert_eq!(site.couch.get("copy").await["doc_count"], 2024);
}

#[tokio::test]
async fn the_largest_inline_attachments_stay_in_bounded_memory() {
    let site = Site::with(Shape::Readings, 1).await;
    site.couch
        .set_config("couchdb", "attachment_stream_buffer_size", "1048576")
        .await;
    for n in 0..6 {
        let path = format!("orders/scan-{n}/page");
        attach(
            &site.couch,
            &path,
            &[("content-type", "image/png")],
            noise(6_200_000),
        )
        .await;
    }
    let archived = site
        .command("archive", DB)
        .arg("--compare")
        .couch(&site.couch)
        .run()
        .await
        .success();
    let restored = site
        .restore_as("copy")
        .couch(&site.couch)
        .run()
        .await
        .success();
    let peaks = [archived.peak_memory, restored.peak_memory];
    assert!(peaks.iter().all(|peak| *peak < MEMORY_LIMIT), "{peaks:?}");
}

#[tokio::test]
async fn a_listing_of_several_pages_and_sorted_runs_keeps_every_document() {
    let site = Site::new().await;
    let dataset = Dataset::new(Shape::Readings, 51_000).ids(Ids::TimeOrdered);
    site.couch.seed(DB, dataset).await;
    site.archive().await;
    let exported = site.command("export", DB).run().await.success().stdout;
    let lines = exported
        .lines()
        .skip(1)
        .map(|line| serde_json::from_str::<Vec<Value>>(line).unwrap());
    let key = |leaf: Value| {
        (
            leaf["_id"].clone(),
            leaf["_rev"].clone(),
            leaf["kwh"].as_f64(),
        )
    };
    itertools::assert_equal(lines.flatten().map(key), dataset.leaves().map(key));
}

#[tokio::test]
async fn checkpoints_are_archived_but_not_restored() {
    let site = Site::with(Shape::Readings, 3).await;
    let checkpoint = json!({"session_id": "s", "source_last_seq": "3-x", "history": []});
    site.couch
        .put("orders/_local/checkpoint", &checkpoint)
        .await;
    let settings = (0..600)
        .map(|n| json!({"_id": format!("_local/setting-{n}"), "n": n}))
        .collect_vec();
    site.couch
        .post("orders/_bulk_docs", &json!({"docs": settings}))
        .await;
    site.archive().await;
    site.restore_as("copy").run().await.success();

    let mut expected = site.dump(DB).await;
    expected.locals.remove("_local/checkpoint").unwrap();
    expected.assert_same(&site.dump("copy").await);
    let found = site
        .command("get", DB)
        .arg("_local/checkpoint")
        .run()
        .await
        .success();
    assert_eq!(found.json()["source_last_seq"], "3-x");
}

/// The fixture must never be regenerated: it stands for the archives that users already have.
#[tokio::test]
async fn an_archive_in_format_1_restores() {
    let couch = CouchServer::lease().await;
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
    let command =
        |name| timebox([name, "--from", fixture, "--db", "shop/orders_2025_03"]).couch(&couch);
    command("verify").run().await.success();
    command("restore")
        .args(["--as", "old"])
        .run()
        .await
        .success();

    let dump = couch.dump("old").await.without_timebox_records();
    let leaves = dump.leaves.iter().map(|((id, rev), leaf)| {
        let files = leaf
            .attachments
            .iter()
            .map(|(name, file)| format!(" {name} {} {}", file.content_type, file.length));
        format!(
            "{id} {rev} {} {} {}{}",
            leaf.ancestry.join("<"),
            leaf.deleted,
            leaf.body,
            files.format("")
        )
    });
    // Equal attachments share one small chunk, and are together too large to be inline.
    let zeros = (0..257).map(|n| format!(" zeros-{n:03} application/octet-stream 32768"));
    assert_eq!(
        leaves.collect_vec(),
        [
            r#"_design/closed 1-d d false {"options":{"partitioned":false},"validate_doc_update":"function () { throw({forbidden: 'closed'}); }"}"#,
            r#"eu:conflict 2-b b<a false {"side":"left"} note.txt text/plain 5"#,
            r#"eu:conflict 2-c c<a false {"side":"right"}"#,
            r#"eu:gone 2-b b<a true {"why":"returned"}"#,
            &format!("eu:large 1-a a false {{}}{}", zeros.format("")),
            r#"eu:订单 1-a a false {"z":9007199254740993,"a":1.0}"#,
        ]
    );
    assert_eq!(
        json!(dump.locals),
        json!({"_local/settings": {"_id": "_local/settings", "theme": "dark"}})
    );
    assert_eq!(dump.security, json!({"members": {"roles": ["billing"]}}));
    assert_eq!(
        (dump.partitioned, dump.shards, dump.revs_limit),
        (true, 3, 1500)
    );
    assert_eq!(
        couch.get("old/_local/timebox").await["owner"]["name"],
        "orders"
    );
}
