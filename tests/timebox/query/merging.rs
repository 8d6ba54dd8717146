use rand::prelude::*;
use serde_json::{Value, json};

use super::{Boxes, design, totals};
use crate::support::*;

/// Cases, accents, two spellings of é, other scripts, and a character that ICU ignores.
const LETTERS: [&str; 16] = [
    "a", "A", "á", "b", "B", "é", "e\u{301}", "ß", "ss", "_", "-", "1", "я", "中", "😀", "\u{1}",
];

fn key(rng: &mut StdRng, depth: u32) -> Value {
    let word = |rng: &mut StdRng| -> String {
        (0..rng.random_range(0..3))
            .map(|_| *LETTERS.choose(rng).unwrap())
            .collect()
    };
    match rng.random_range(0..if depth == 0 { 7 } else { 12 }) {
        0 => [json!(null), json!(false), json!(true)]
            .choose(rng)
            .unwrap()
            .clone(),
        1 => json!(rng.random_range(-2..3)),
        2 => json!(f64::from(rng.random_range(-4..4)) + 0.5),
        3..7 => json!(word(rng)),
        7..11 => (0..rng.random_range(0..4))
            .map(|_| key(rng, depth - 1))
            .collect(),
        _ => (0..rng.random_range(0..3))
            .map(|_| (word(rng), key(rng, depth - 1)))
            .collect(),
    }
}

/// Three boxes, and the database `all` with the same documents.
async fn scattered(seed: u64, designs: &[Value]) -> Boxes {
    let boxes = Boxes::new().await;
    let rng = &mut StdRng::seed_from_u64(seed);
    let document = |index| {
        let id = format!("{}{index}", ["a", "B", "é"].choose(rng).unwrap());
        // Quarters add up exactly in any order.
        let amount = f64::from(rng.random_range(-40..40)) / 4.0;
        let large = rng.random_range(1_u64 << 52..1 << 53);
        json!({"_id": id, "k": key(rng, 2), "n": amount, "large": large, "of": {"g": index % 3}})
    };
    let docs: Vec<_> = (0..240).map(document).collect();
    let parts = [
        ("all", &docs[..]),
        ("orders_2026_01", &docs[..100]),
        ("orders_2026_02", &docs[100..110]),
        ("orders_2026_03", &docs[110..]),
    ];
    futures::future::join_all(parts.map(|(name, docs)| boxes.fill(name, designs, docs))).await;
    boxes
}

/// Which of a group's equal keys stands for it is up to the shards.
fn respelled(rows: &Value) -> Value {
    let text = rows
        .to_string()
        .replace("\\u0001", "")
        .replace("e\u{301}", "é");
    serde_json::from_str(&text).unwrap()
}

#[tokio::test]
async fn a_view_gives_the_rows_of_one_database_that_holds_everything() {
    let view = |value: &str, reduce: &str| json!({"map": format!("function (d) {{ emit(d.k, {value}) }}"), "reduce": reduce});
    let mut raw = view("1", "_count");
    raw["options"] = json!({"collation": "raw"});
    let designs = [design(json!({
        "sum": view("d.n", "_sum"),
        "large": view("d.large", "_sum"),
        "lists": view("d.of.g ? [d.n, 1, 2].slice(0, d.of.g + 1) : d.n", "_sum"),
        "objects": view("d.of.g ? {a: d.n, b: {c: [1]}} : {z: 1}", "_sum"),
        "stats": view("[d.n, d.of.g]", "_stats"),
        "repeats": {"map": "function (d) { for (var i = 0; i < 5; i++) emit(d.of.g, i) }"},
        "raw": raw,
    }))];
    let cases = [
        ("sum --no-reduce --page-size 7", json!({"reduce": false})),
        (
            "sum --include-docs --descending --page-size 9",
            json!({"reduce": false, "include_docs": true, "descending": true}),
        ),
        (
            "sum --no-reduce --start-key a --end-key [1] --skip 3 --limit 40",
            json!({"reduce": false, "start_key": "a", "end_key": [1], "skip": 3, "limit": 40}),
        ),
        (
            "sum --no-reduce --key null",
            json!({"reduce": false, "key": null}),
        ),
        (
            "sum --start-key -1 --end-key b --exclude-end",
            json!({"start_key": -1, "end_key": "b", "inclusive_end": false}),
        ),
        ("sum --key nothing", json!({"key": "nothing"})),
        ("sum --group --page-size 5", json!({"group": true})),
        (
            "sum --group --descending --limit 30",
            json!({"group": true, "descending": true, "limit": 30}),
        ),
        (
            "stats --group-level 1 --page-size 4",
            json!({"group_level": 1}),
        ),
        (
            "sum --group-level 1 --descending --end-key [\"\",0] --page-size 2",
            json!({"group_level": 1, "descending": true, "end_key": ["", 0]}),
        ),
        ("large", json!({})),
        ("lists --group-level 2", json!({"group_level": 2})),
        ("objects --group", json!({"group": true})),
        ("repeats --page-size 4 --limit 150", json!({"limit": 150})),
        (
            "repeats --page-size 40 --descending",
            json!({"descending": true}),
        ),
        ("raw --no-reduce --page-size 11", json!({"reduce": false})),
        (
            "raw --group --descending --page-size 11",
            json!({"group": true, "descending": true}),
        ),
    ];
    for seed in 0..2 {
        let boxes = scattered(seed, &designs).await;
        for (args, parameters) in &cases {
            let name = args.split(' ').next().unwrap();
            let path = format!("all/_design/d/_view/{name}");
            let expected = &boxes.couch.post(&path, parameters).await["rows"];
            let found = &boxes.json(&format!("--view d/{args}")).await["rows"];
            match args.contains("--group") && name != "raw" {
                true => assert_eq!(respelled(found), respelled(expected), "{seed}: {args}"),
                false => assert_eq!(found, expected, "{seed}: {args}"),
            }
        }
    }
}

#[tokio::test]
async fn a_selector_gives_the_documents_of_one_database_that_holds_everything() {
    let index = json!({"_id": "_design/i", "language": "query", "views": {"by": {
        "map": {"fields": {"of.g": "asc", "k": "asc"}},
        "reduce": "_count",
        "options": {"def": {"fields": ["of.g", "k"]}},
    }}});
    let boxes = scattered(7, &[index]).await;
    let (any, indexed) = (
        json!({"n": {"$gt": -5}}),
        json!({"of.g": 1, "k": {"$exists": true}}),
    );
    for (selector, args, mut request) in [
        (&any, "", json!({})),
        (
            &any,
            "--limit 30 --skip 2 --page-size 7",
            json!({"limit": 30, "skip": 2}),
        ),
        (
            &json!({"_id": {"$gt": null}}),
            "--sort _id --descending --page-size 50",
            json!({"sort": [{"_id": "desc"}]}),
        ),
        (&indexed, "--page-size 6", json!({})),
        (
            &indexed,
            "--sort of.g,k --descending --page-size 6",
            json!({"sort": [{"of.g": "desc"}, {"k": "desc"}]}),
        ),
        (
            &indexed,
            "--sort of.g --fields n,large --use-index i/by",
            json!({"sort": ["of.g"], "fields": ["n", "large"]}),
        ),
    ] {
        request["selector"] = selector.clone();
        request["limit"] = request["limit"].as_u64().unwrap_or(1000).into();
        let expected = &boxes.couch.post("all/_find", &request).await["docs"];
        assert!(
            expected.as_array().unwrap().len() > 25,
            "more than Mango's default limit"
        );
        let found = boxes.json(&format!("--find {selector} {args}")).await;
        assert_eq!(found, json!({"docs": expected}), "{selector} {args}");
    }
    boxes
        .refuses(
            "--find {} --sort n",
            &["orders_2026_02: has no Mango index"],
        )
        .await;
    boxes
        .refuses(r#"--find {"selector":{}}"#, &["inside \"selector\""])
        .await;
}

#[tokio::test]
async fn totals_are_exact_past_64_bits_and_a_failed_reduce_is_an_error() {
    let boxes = Boxes::new().await;
    let doc = |id: &str, n: Value| json!({"_id": id, "n": n});
    boxes
        .fill(
            "orders_2026_01",
            &[totals()],
            &[doc("a", json!(1e20)), doc("b", json!(1))],
        )
        .await;
    boxes
        .fill("orders_2026_02", &[totals()], &[doc("c", json!(1e20))])
        .await;
    boxes
        .fill("orders_2026_03", &[totals()], &[doc("d", json!({"x": 1}))])
        .await;
    boxes
        .fill("orders_2026_04", &[totals()], &[doc("e", json!("text"))])
        .await;

    let output = boxes
        .query("--view d/total --until 2026-02")
        .run()
        .await
        .success();
    assert_eq!(
        output.stdout,
        "KEY    VALUE\nnull   200000000000000000001\n"
    );
    boxes
        .refuses(
            "--view d/total --until 2026-03",
            &["orders_2026_03", "cannot be added"],
        )
        .await;
    boxes
        .refuses(
            "--view d/total --since 2026-04",
            &["orders_2026_04", "builtin_reduce_error"],
        )
        .await;
}

#[tokio::test]
async fn a_custom_reduce_is_only_given_box_by_box() {
    let boxes = Boxes::new().await;
    let most = design(json!({"most": {
        "map": "function (d) { emit(d._id, d.n) }",
        "reduce": "function (keys, values) { return Math.max.apply(null, values) }",
    }}));
    let most = std::slice::from_ref(&most);
    boxes
        .fill("orders_2026_01", most, &[json!({"_id": "a", "n": 3})])
        .await;
    boxes.fill("orders_2026_02", most, &[]).await;

    boxes
        .refuses("--view d/most", &["cannot be combined", "--by-box"])
        .await;
    let expected = json!({"boxes": [
        {"name": "orders_2026_01", "rows": [{"key": null, "value": 3}]},
        {"name": "orders_2026_02", "rows": []},
    ]});
    assert_eq!(boxes.json("--view d/most --by-box").await, expected);
    let table = boxes
        .query("--view d/most --no-reduce")
        .run()
        .await
        .success();
    assert_eq!(
        table.stdout,
        "BOX              ID   KEY   VALUE\norders_2026_01   a    \"a\"   3\n"
    );
}

#[tokio::test]
async fn a_partition_is_asked_in_every_box() {
    let boxes = Boxes::new().await;
    for (name, n) in [("orders_2026_01", 1), ("orders_2026_02", 2)] {
        let docs = ["a/é", "b"].map(|key| json!({"_id": format!("{key}:{n}"), "n": n}));
        boxes
            .fill(&format!("{name}?partitioned=true"), &[totals()], &docs)
            .await;
    }
    let total = boxes.json("--view d/total --partition a/é").await;
    assert_eq!(total, json!({"rows": [{"key": null, "value": 3}]}));
    let docs = boxes.json("--find {} --partition b --fields _id").await;
    assert_eq!(docs, json!({"docs": [{"_id": "b:1"}, {"_id": "b:2"}]}));
}

#[tokio::test]
async fn paging_loses_no_row_to_a_deletion_or_to_a_reply_that_breaks_off() {
    let boxes = Boxes::new().await;
    let docs = ["a", "b", "c", "d", "e", "f"].map(|id| json!({"_id": id, "n": 1}));
    boxes.fill("orders_2026_01", &[totals()], &docs).await;
    let proxy = Proxy::start(&boxes.couch.url).await;
    let (couch, pages) = (boxes.couch.clone(), std::sync::atomic::AtomicU32::new(0));
    proxy.hook(move |call| {
        let is_page = call.is("POST", "/total");
        let page = is_page.then(|| pages.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        let couch = couch.clone();
        async move {
            let reply = call.forward().await;
            match page {
                Some(0) => {
                    couch
                        .upsert("orders_2026_01/c", &json!({"_deleted": true}))
                        .await;
                    reply
                }
                Some(1) => {
                    reply
                        .map_json(|body| *body = json!({"rows": [], "error": "timeout"}))
                        .await
                }
                _ => reply,
            }
        }
    });
    let query = boxes.query("--view d/total --no-reduce --page-size 3 -o json");
    let query = query.env("COUCH_URL", boxes.couch.with_credentials(&proxy.url));
    let rows = query.run().await.success().json();
    let ids: Vec<_> = rows["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| &row["id"])
        .collect();
    assert_eq!(ids, ["a", "b", "d", "e", "f"]);
}

#[tokio::test]
async fn totals_stay_whole_for_keys_that_versions_of_icu_order_differently() {
    let boxes = Boxes::new().await;
    // The server orders 娄 by its radical, far from where its code point puts it.
    for (name, ids) in [("orders_2026_01", "中州砹籠娄"), ("orders_2026_02", "a娄")] {
        let docs = ids.chars().map(|id| json!({"_id": id, "n": 1}));
        boxes
            .fill(name, &[totals()], &docs.collect::<Vec<_>>())
            .await;
    }
    for (args, groups) in [
        ("--page-size 2", 6),
        ("--page-size 2 --descending", 6),
        ("--limit 3", 3),
    ] {
        let answer = boxes.json(&format!("--view d/total --group {args}")).await;
        let rows = answer["rows"].as_array().unwrap();
        assert_eq!(rows.len(), groups, "{answer}");
        for row in rows {
            assert_eq!(
                row["value"],
                if row["key"] == "娄" { 2 } else { 1 },
                "{answer}"
            );
        }
    }
}
