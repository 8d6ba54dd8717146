//! Archive and restore beside the real couchbackup and couchrestore, in turn on one CouchDB.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::measure::{Sample, Table, median, pipeline, runs, settle, time};
use crate::support::*;
use crate::{chart, floor};

const LATENCY: Duration = Duration::from_millis(30);
/// The case whose bare requests are timed too.
const PROFILED: &str = "orders-100k";
const ATTACHMENT_BYTES: usize = 50_000;

#[derive(Clone, Copy, PartialEq)]
enum Twist {
    None,
    /// Each document has one that does not compress.
    Attachments,
    /// Added to each request to CouchDB, for both tools.
    Latency,
}

fn cases() -> Vec<(String, Dataset, Twist)> {
    let shapes = [
        ("orders", Shape::Orders, 50_000),
        ("churn", Shape::Churn, 50_000),
        ("readings", Shape::Readings, 50_000),
        ("large", Shape::Large, 2000),
    ];
    let ids = [("random", Ids::Random), ("ordered", Ids::TimeOrdered)];
    let plain = shapes.into_iter().cartesian_product(ids).map(
        |((shape_name, shape, count), (ids_name, ids))| {
            (
                format!("{shape_name}-{ids_name}"),
                Dataset::new(shape, count).ids(ids),
                Twist::None,
            )
        },
    );
    let orders = |count| Dataset::new(Shape::Orders, count);
    [(PROFILED.into(), orders(100_000), Twist::None)]
        .into_iter()
        .chain(plain)
        .chain([
            ("attachments".into(), orders(2000), Twist::Attachments),
            ("latency".into(), orders(50_000), Twist::Latency),
            ("small".into(), orders(1000), Twist::None),
        ])
        .collect()
}

pub async fn run(wanted: &impl Fn(&str) -> bool) {
    let mut table = Table::new(
        "Case | Documents | couchbackup | Archive | Ratio | couchrestore | Restore | Ratio | Size | Peak MiB",
    );
    let (mut ratios, mut floors) = (Vec::new(), Vec::new());
    for (name, dataset, twist) in cases()
        .into_iter()
        .filter(|(name, ..)| wanted(&format!("peer/{name}")))
    {
        let couch = CouchServer::lease().await;
        match twist {
            Twist::Attachments => seed_with_attachments(&couch, dataset).await,
            _ => couch.seed("source", dataset).await,
        }
        settle(&couch).await;
        let mut rounds = Vec::new();
        for _ in 0..runs() {
            rounds.push(round(&couch, twist).await);
            if name == PROFILED {
                floors.push(floor::measure(&couch, dataset).await);
            }
        }
        let step =
            |at: usize| Sample::of(&rounds.iter().map(|round| round.steps[at]).collect_vec());
        let ratio = |at: usize| {
            median(
                rounds
                    .iter()
                    .map(|round| round.steps[at].seconds / round.steps[at + 1].seconds),
            )
        };
        table.row(format_args!(
            "{name} | {} | {:.2} s | {:.2} s | {:.1}× | {:.2} s | {:.2} s | {:.1}× | {:.2}× | {:.0}",
            dataset.count,
            step(0).seconds,
            step(1).seconds,
            ratio(0),
            step(2).seconds,
            step(3).seconds,
            ratio(2),
            rounds[0].relative_size,
            step(1).mebibytes.max(step(3).mebibytes),
        ));
        ratios.push((name, [ratio(0), ratio(2)]));
    }
    floor::print(&floors);
    if ratios.len() == cases().len() {
        std::fs::write(
            harness::repository("target/performance.svg"),
            chart::draw(&ratios),
        )
        .unwrap();
    }
}

struct Round {
    /// couchbackup, archive, couchrestore, restore.
    steps: [Sample; 4],
    relative_size: f64,
}

async fn round(couch: &CouchServer, twist: Twist) -> Round {
    let (bucket, folder) = (Bucket::create().await, tempfile::tempdir().unwrap());
    let (file, location) = (folder.path().join("backup.gz"), bucket.location("archives"));
    let proxy = Proxy::start(&couch.url).await;
    proxy.hook(|call| async {
        tokio::time::sleep(LATENCY).await;
        call.forward().await
    });
    let url = couch.with_credentials(if twist == Twist::Latency {
        &proxy.url
    } else {
        &couch.url
    });
    // Without it, couchbackup writes a backup that couchrestore refuses.
    let flags = if twist == Twist::Attachments {
        "--attachments"
    } else {
        ""
    };
    let peer = |script| {
        pipeline(script)
            .arg(&file)
            .arg(flags)
            .env("COUCH_URL", &url)
    };
    let ours = |args: &[&str]| timebox(args).bucket(&bucket).env("COUCH_URL", &url);
    let counts = async |database| {
        let info = couch.get(database).await;
        (info["doc_count"].clone(), info["doc_del_count"].clone())
    };
    let check_and_delete_copy = async || {
        assert_eq!(counts("copy").await, counts("source").await);
        couch.delete_database("copy").await;
    };

    let backup = time(peer(r#"couchbackup --quiet $2 --db source | gzip >"$1""#)).await;
    let archive = time(ours(&["archive", "--db", "source", "--to", &location])).await;
    couch.create_database("copy").await;
    let peer_restore = time(peer(r#"gunzip <"$1" | couchrestore --quiet $2 --db copy"#)).await;
    check_and_delete_copy().await;
    let restore = time(ours(&[
        "restore", "--from", &location, "--db", "source", "--as", "copy",
    ]))
    .await;
    check_and_delete_copy().await;

    let objects = bucket
        .client
        .list_objects_v2()
        .bucket(&bucket.name)
        .send()
        .await
        .unwrap();
    let stored: i64 = objects
        .contents()
        .iter()
        .filter_map(|object| object.size)
        .sum();
    Round {
        steps: [backup, archive, peer_restore, restore],
        relative_size: stored as f64 / file.metadata().unwrap().len() as f64,
    }
}

async fn seed_with_attachments(couch: &CouchServer, dataset: Dataset) {
    couch.create_database("source").await;
    let mut rng = rand::rngs::StdRng::seed_from_u64(dataset.seed);
    let mut leaves = dataset.leaves().map(|mut leaf| {
        let mut photo = vec![0; ATTACHMENT_BYTES];
        rng.fill_bytes(&mut photo);
        leaf["_attachments"] = json!({"photo.jpg": {"content_type": "image/jpeg", "data": BASE64_STANDARD.encode(photo)}});
        leaf
    });
    while let Some(batch) =
        Some(leaves.by_ref().take(50).collect_vec()).filter(|batch| !batch.is_empty())
    {
        couch.write_leaves("source", batch).await;
    }
}
