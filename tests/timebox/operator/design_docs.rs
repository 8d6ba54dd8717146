use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

const CURRENT: &str = "orders_2025_01";
const NEXT: &str = "orders_2025_02";

fn view(key: &str) -> Value {
    json!({"views": {"by": {"map": format!("function (doc) {{ emit({key}); }}")}}})
}

async fn set_files(rig: &Rig, files: &[(&str, String)]) {
    let data: Value = files.iter().cloned().collect();
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "views"}, "data": data});
    rig.namespace.apply_object(&map).await.unwrap();
}

/// Waits until a design doc has this version, or with null until it is absent.
async fn version(rig: &Rig, database: &str, name: &str, version: Value) {
    let path = format!("{database}/_design/{name}");
    until(
        &path,
        async || rig.couch.try_get(&path).await.unwrap_or_default()["version"].take(),
        |seen| *seen == version,
    )
    .await;
}

async fn running(spec: Value) -> Rig {
    let mut rig = Rig::at("2025-01-15").await;
    rig.collection("orders", spec).await;
    rig.start();
    rig
}

#[tokio::test]
async fn mango_indexes_attachments_and_search_indexes_travel_forward_unchanged() {
    let rig = running(json!({})).await;
    rig.ready("orders").await;
    rig.couch
        .post(
            &format!("{CURRENT}/_index"),
            &json!({"ddoc": "mango", "name": "ba", "index": {"fields": ["b", "a"]}}),
        )
        .await;
    let attachments = json!({"z.png": {"content_type": "image/png", "data": "iVBORw0K"}, "a/ü.txt": {"content_type": "text/plain", "data": "aGVsbG8="}});
    let search = json!({"indexes": {"text": {"index": "function (doc) { index('default', doc.a); }"}}, "_attachments": attachments, "version": 1});
    rig.couch
        .put(&format!("{CURRENT}/_design/a%2Fb+c"), &search)
        .await;
    let content = async |database| {
        let leaves = rig.dump(database).await.leaves.into_iter();
        leaves
            .map(|((id, _), leaf)| (id, leaf.body, leaf.attachments))
            .collect::<Vec<_>>()
    };
    let expected = content(CURRENT).await;
    until(
        "the copies",
        async || content(NEXT).await,
        |seen| *seen == expected,
    )
    .await;
    let indexes = rig.couch.get(&format!("{NEXT}/_index")).await;
    assert_eq!(
        indexes["indexes"][1]["def"]["fields"],
        json!([{"b": "asc"}, {"a": "asc"}])
    );

    rig.passes("orders", 1).await;
    rig.proxy.take_log();
    rig.passes("orders", 1).await;
    assert_eq!(
        rig.proxy.count("PUT", ""),
        0,
        "equal copies are not written again"
    );
}

#[tokio::test]
async fn edits_and_tombstones_travel_but_absences_and_other_peoples_docs_do_not() {
    let rig = running(json!({})).await;
    rig.ready("orders").await;
    for name in ["edited", "deleted", "purged", "theirs"] {
        rig.couch
            .put(&format!("{CURRENT}/_design/{name}"), &json!({"version": 1}))
            .await;
        version(&rig, NEXT, name, json!(1)).await;
    }
    rig.couch
        .upsert(
            &format!("{NEXT}/_design/theirs"),
            &json!({"version": "theirs"}),
        )
        .await;
    let rev = rig.couch.get(&format!("{CURRENT}/_design/purged")).await["_rev"].take();
    rig.couch
        .post(
            &format!("{CURRENT}/_purge"),
            &json!({"_design/purged": [rev]}),
        )
        .await;
    rig.couch
        .upsert(
            &format!("{CURRENT}/_design/deleted"),
            &json!({"_deleted": true}),
        )
        .await;
    for name in ["theirs", "edited"] {
        rig.couch
            .upsert(&format!("{CURRENT}/_design/{name}"), &json!({"version": 2}))
            .await;
    }

    version(&rig, NEXT, "edited", json!(2)).await;
    version(&rig, NEXT, "deleted", Value::Null).await;
    assert_mentions(
        &rig.reason("orders", "DesignDocsApplied", "ForeignDesignDoc")
            .await["message"],
        "_design/theirs",
    );
    version(&rig, NEXT, "purged", json!(1)).await;
    version(&rig, NEXT, "theirs", json!("theirs")).await;
}

#[tokio::test]
async fn a_change_made_while_the_operator_was_down_reaches_the_box_that_became_current() {
    let mut rig = running(json!({})).await;
    rig.reason("orders", "UpcomingReady", "Provisioned").await;
    rig.crash().await;
    let security = json!({"members": {"roles": ["billing"]}});
    rig.couch
        .put(&format!("{CURRENT}/_design/app"), &json!({"version": 1}))
        .await;
    rig.couch
        .put(&format!("{CURRENT}/_security"), &security)
        .await;
    rig.jump_to("2025-02-15");
    rig.start();
    rig.published("orders", "next", "orders_2025_03").await;
    for database in [NEXT, "orders_2025_03"] {
        version(&rig, database, "app", json!(1)).await;
        assert_eq!(
            rig.couch.get(&format!("{database}/_security")).await,
            security
        );
    }

    rig.couch
        .upsert(&format!("{CURRENT}/_design/app"), &json!({"version": 2}))
        .await;
    rig.passes("orders", 1).await;
    version(&rig, NEXT, "app", json!(1)).await;
}

#[tokio::test]
async fn a_public_source_does_not_make_the_next_box_public() {
    let rig = running(json!({})).await;
    rig.ready("orders").await;
    let private = rig.couch.get(&format!("{NEXT}/_security")).await;
    rig.couch
        .put(&format!("{CURRENT}/_security"), &json!({}))
        .await;
    rig.reason("orders", "DesignDocsApplied", "PublicSecurity")
        .await;
    assert_eq!(rig.couch.get(&format!("{NEXT}/_security")).await, private);
}

#[tokio::test]
async fn apply_to_chooses_the_boxes_that_follow_a_config_map_or_a_template() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.couch.create_database("template").await;
    let publish = async |rig: &Rig, number: usize| {
        // As an editor on Windows saves it.
        set_files(
            rig,
            &[(
                "app.json",
                format!("\u{feff}{{\r\n  \"version\": {number}\r\n}}\r\n\r\n"),
            )],
        )
        .await;
        rig.couch
            .upsert("template/_design/app", &json!({"version": number}))
            .await;
    };
    publish(&rig, 0).await;
    let sources = [
        ("git", json!({"configMapRef": {"name": "views"}})),
        ("copy", json!({"templateDatabase": "template"})),
    ];
    for (name, source) in &sources {
        rig.seed(&format!("{name}_2024_12")).await;
        rig.collection(name, json!({"adoptExisting": true, "designDocs": source}))
            .await;
    }
    rig.start();

    let steps = [
        ("Upcoming", json!([null, 0, 1])),
        ("Current", json!([null, 2, 2])),
        ("All", json!([3, 3, 3])),
    ];
    for (number, (apply_to, expected)) in (1..).zip(steps) {
        for (name, _) in &sources {
            rig.ready(name).await;
            rig.edit(name, json!({"designDocs": {"applyTo": apply_to}}))
                .await;
            rig.ready(name).await;
        }
        publish(&rig, number).await;
        for (name, _) in &sources {
            for (at, month) in ["2024_12", "2025_01", "2025_02"].iter().enumerate().rev() {
                version(
                    &rig,
                    &format!("{name}_{month}"),
                    "app",
                    expected[at].clone(),
                )
                .await;
            }
        }
    }
    set_files(&rig, &[("app.json", r#"{"_deleted": true}"#.into())]).await;
    version(&rig, "git_2025_01", "app", Value::Null).await;
}

#[tokio::test]
async fn invalid_design_docs_are_named_and_neither_block_rotation_nor_reach_a_box() {
    let rig = running(json!({"designDocs": {"configMapRef": {"name": "views"}}})).await;
    let good = json!({"version": 1, "validate_doc_update": "function (doc) { if (doc.bad) throw({forbidden: 'bad'}); }"});
    set_files(&rig, &[("rules.json", good.to_string())]).await;
    rig.reason("orders", "DesignDocsApplied", "Applied").await;
    version(&rig, CURRENT, "rules", json!(1)).await;

    let faults = [
        (
            "rules.json",
            json!({"version": 2, "validate_doc_update": "function (doc) { if ("}).to_string(),
        ),
        (
            "map.json",
            json!({"views": {"by": {"map": "function ("}}}).to_string(),
        ),
        ("json.json", "{\"views\": ".to_owned()),
        (
            "language.json",
            json!({"language": "cobol", "views": {"by": {"map": "MOVE"}}}).to_string(),
        ),
        (
            "mango.json",
            json!({"language": "query", "validate_doc_update": "function () {}"}).to_string(),
        ),
        ("shape.json", json!({"views": {"by": 5}}).to_string()),
    ];
    for fault in &faults {
        set_files(&rig, std::slice::from_ref(fault)).await;
        let named = format!("_design/{} is invalid", fault.0.trim_end_matches(".json"));
        rig.namespace
            .wait_for(COLLECTION, "orders", |object| {
                condition(object, "DesignDocsApplied")["message"]
                    .to_string()
                    .contains(&named)
            })
            .await;
    }
    set_files(&rig, &faults).await;
    rig.jump_to("2025-02-15");
    rig.published("orders", "next", "orders_2025_03").await;
    for database in [CURRENT, NEXT, "orders_2025_03"] {
        let rows = rig.couch.get(&format!("{database}/_design_docs")).await;
        assert_eq!(rows["rows"].as_array().unwrap().len(), 1, "{rows}");
        version(&rig, database, "rules", json!(1)).await;
        assert!(rig.accepts_writes(database).await);
    }

    rig.namespace.delete("ConfigMap", "views").await;
    rig.reason("orders", "DesignDocsApplied", "DesignSourceMissing")
        .await;
    rig.jump_to("2025-03-15");
    rig.published("orders", "next", "orders_2025_04").await;
    version(&rig, "orders_2025_04", "rules", json!(1)).await;
}

#[tokio::test]
async fn queries_keep_answering_while_a_changed_index_is_built() {
    for (partitioned, scope) in [(false, ""), (true, "/_partition/p0")] {
        let spec = json!({"database": {"partitioned": partitioned}, "designDocs": {"configMapRef": {"name": "views"}}});
        let rig = running(spec).await;
        set_files(&rig, &[("app.json", view("'old'").to_string())]).await;
        rig.ready("orders").await;
        let documents: Vec<_> = (0..40)
            .map(|n| json!({"_id": format!("p{}:{n}", n % 8)}))
            .collect();
        rig.couch
            .post(
                &format!("{CURRENT}/_bulk_docs"),
                &json!({"docs": documents}),
            )
            .await;
        let query = format!("{CURRENT}{scope}/_design/app/_view/by");
        let total = rig.couch.get(&query).await["rows"]
            .as_array()
            .unwrap()
            .len();

        let slow = "(function () { var end = Date.now() + 120; while (Date.now() < end); return 'new'; })()";
        let swap = format!("/{CURRENT}/_design/app");
        let swap = Pause::before(&rig.proxy, move |call| call.is("PUT", &swap));
        set_files(&rig, &[("app.json", view(slow).to_string())]).await;
        rig.reason("orders", "DesignDocsApplied", "BuildingIndexes")
            .await;
        // Without waiting for any index, every answer is whole: first the old one, then the new.
        let ask = async || {
            let answer = rig.couch.get(&format!("{query}?update=false")).await;
            assert_eq!(answer["rows"].as_array().unwrap().len(), total);
            answer["rows"][0]["key"].clone()
        };
        assert_eq!(ask().await, "old");
        let asking = until("the swap", ask, |key| key == "new");
        tokio::join!(asking, swap.run(async {}));
        rig.reason("orders", "DesignDocsApplied", "Applied").await;
        let left = rig.couch.get(&format!("{CURRENT}/_design_docs")).await;
        assert_eq!(left["rows"].as_array().unwrap().len(), 1, "{left}");
    }
}

#[tokio::test]
async fn global_views_stay_global_when_the_next_box_is_partitioned() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.seed(CURRENT).await;
    rig.couch
        .put(&format!("{CURRENT}/_design/app"), &view("doc.status"))
        .await;
    rig.collection(
        "orders",
        json!({"adoptExisting": true, "database": {"partitioned": true}}),
    )
    .await;
    rig.start();
    rig.published("orders", "next", NEXT).await;
    assert_eq!(
        rig.couch.get(&format!("{NEXT}/_design/app/_view/by")).await["total_rows"],
        0
    );
}
