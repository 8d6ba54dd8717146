use std::time::Duration;

use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[tokio::test]
async fn months_are_created_published_archived_and_deleted_across_a_year_end() {
    let mut rig = Rig::at("2024-11-15").await;
    rig.collection(
        "orders",
        json!({"retention": {"keep": 1, "gracePeriod": "0s"}, "archive": rig.archive()}),
    )
    .await;
    rig.start();
    rig.ready("orders").await;
    let view = json!({"views": {"by_status": {"map": "function (doc) { emit(doc.status); }"}}});
    let security = json!({"members": {"roles": ["billing"]}, "admins": {"names": ["ops"]}});
    rig.couch.put("orders_2024_11/_design/app", &view).await;
    rig.couch.put("orders_2024_11/_security", &security).await;

    let months = [
        "2024-11", "2024-12", "2025-01", "2025-02", "2025-03", "2025-04",
    ];
    let names = months.map(|month| format!("orders_{}", month.replace('-', "_")));
    let names = names.each_ref().map(String::as_str);
    let mut originals = Vec::new();
    for at in 0..5 {
        rig.jump_to(&format!("{}-15", months[at]));
        let live = &names[at.saturating_sub(1)..=at + 1];
        rig.databases(live).await;

        let listed: String = live.iter().map(|name| format!("{name}\n")).collect();
        let rotates_at = format!("{}-01T00:00:00Z", months[at + 1]);
        let previous = if at == 0 { "" } else { names[at - 1] };
        let expected = json!({"current": names[at], "next": names[at + 1], "previous": previous, "rotatesAt": rotates_at, "databases": listed});
        assert_eq!(
            rig.published("orders", "databases", &listed).await,
            expected
        );

        let is_settled = |object: &serde_json::Value| {
            object["status"]["next"] == names[at + 1] && object["status"]["boxCount"] == live.len()
        };
        let object = rig
            .namespace
            .wait_for(COLLECTION, "orders", is_settled)
            .await;
        assert_eq!(object["status"]["current"], names[at]);
        assert_eq!(object["status"]["rotatesAt"], rotates_at);
        assert_eq!(condition(&object, "Ready")["status"], "True");
        for (index, name) in names.iter().enumerate().take(at + 2) {
            let phase = ["Upcoming", "Current", "Retained"]
                .get(at + 1 - index)
                .unwrap_or(&"Archived");
            rig.phase("orders", name, phase).await;
            let expected = if *phase == "Archived" { 2 } else { 0 };
            assert_eq!(
                rig.catalog(name).await.len(),
                expected,
                "a manifest and a receipt for {name}"
            );
        }

        let next = names[at + 1];
        until(
            "_security",
            async || rig.couch.get(&format!("{next}/_security")).await,
            |seen| *seen == security,
        )
        .await;
        assert_eq!(
            rig.couch.get(&format!("{next}/_design/app")).await["views"],
            view["views"]
        );
        rig.couch
            .write_leaves(
                names[at],
                Dataset::new(Shape::Churn, 30)
                    .seed(at as u64)
                    .leaves()
                    .collect(),
            )
            .await;
        originals.push(rig.dump(names[at]).await);
    }

    for (name, original) in names.iter().zip(&originals).take(3) {
        rig.archived(name).await.assert_same(original);
        for reason in ["Created", "Sealed", "Archived", "Deleted"] {
            assert_eq!(rig.event(reason, name).await["type"], "Normal");
        }
    }
    let events = rig.namespace.events().await;
    assert_eq!(events.iter().find(|event| event["type"] == "Warning"), None);
    let table = rig
        .namespace
        .kubectl(["get", "tbc"])
        .run()
        .await
        .success()
        .stdout;
    let row: Vec<_> = table
        .lines()
        .nth(1)
        .unwrap()
        .split_whitespace()
        .take(5)
        .collect();
    assert_eq!(
        row,
        [
            "orders",
            "True",
            "orders_2025_03",
            "3",
            "2025-04-01T00:00:00Z"
        ]
    );
}

#[tokio::test]
async fn the_config_map_moves_at_midnight_with_no_event_and_with_couchdb_hanging() {
    let mut rig = Rig::at("2026-06-30T23:00:00Z").await;
    rig.settings.resync = Duration::from_secs(3600);
    rig.collection("orders", json!({})).await;
    rig.start();
    rig.published("orders", "next", "orders_2026_07").await;

    rig.proxy.hook(|_| Reply::stall());
    rig.jump_to("2026-06-30T23:59:59Z");
    let data = rig.published("orders", "current", "orders_2026_07").await;
    assert!(rig.clock.now() >= time("2026-07-01T00:00:00Z"));
    assert_eq!(
        (&data["previous"], &data["next"]),
        (&json!("orders_2026_06"), &json!(""))
    );
}

#[tokio::test]
async fn sources_get_a_last_look_just_before_rotation() {
    let mut rig = Rig::at("2026-06-30T23:00:00Z").await;
    rig.settings.resync = Duration::from_secs(3600);
    rig.collection("orders", json!({})).await;
    rig.start();
    rig.ready("orders").await;
    rig.passes("orders", 1).await;

    rig.couch
        .put(
            "orders_2026_06/_design/late",
            &json!({"note": "deployed a moment ago"}),
        )
        .await;
    // Held short of midnight, so that only the look before rotation can have copied it.
    let copied = async || {
        rig.jump_to("2026-06-30T23:59:56Z");
        rig.couch.try_get("orders_2026_07/_design/late").await
    };
    until("the design doc", copied, Option::is_some).await;
}

#[tokio::test]
async fn after_an_outage_of_several_periods_only_the_boxes_now_due_are_made() {
    let mut rig = Rig::at("2025-03-08T05:30:00Z").await;
    let spec = json!({"period": "Day", "timeZone": "America/Chicago", "nameFormat": "{prefix}-{YYYY}{MM}{DD}", "createAhead": 1});
    rig.collection("logs", spec).await;
    rig.start();
    rig.published("logs", "next", "logs-20250308").await;
    rig.couch
        .put("logs-20250308/_design/app", &json!({"version": 2}))
        .await;
    rig.crash().await;

    rig.jump_to("2025-03-12T04:30:00Z");
    rig.start();
    let data = rig.published("logs", "next", "logs-20250312").await;
    assert_eq!(data["current"], "logs-20250311");
    assert_eq!(data["previous"], "");
    // Daylight saving began meanwhile.
    assert_eq!(data["rotatesAt"], "2025-03-12T05:00:00Z");
    rig.databases(&[
        "logs-20250307",
        "logs-20250308",
        "logs-20250311",
        "logs-20250312",
    ])
    .await;
    assert_eq!(
        rig.couch.get("logs-20250312/_design/app").await["version"],
        2
    );
}

#[tokio::test]
async fn every_period_gets_its_boxes_and_enough_of_them_for_two_days() {
    let mut rig = Rig::at("2027-01-01T10:30:00Z").await;
    let expected = [
        (
            "hour",
            json!({"period": "Hour", "createAhead": 2}),
            "hour_2027_01_01_10",
            3,
        ),
        ("day", json!({"period": "Day"}), "day_2027_01_01", 3),
        (
            "week",
            json!({"period": "Week", "nameFormat": "{prefix}_{YYYY}_w{WW}"}),
            "week_2026_w53",
            2,
        ),
        ("month", json!({"prefix": "a/b+c"}), "a/b+c_2027_01", 2),
        (
            "quarter",
            json!({"period": "Quarter", "nameFormat": "{prefix}_{YYYY}_q{Q}"}),
            "quarter_2027_q1",
            2,
        ),
        (
            "year",
            json!({"period": "Year", "timeZone": "Pacific/Pago_Pago"}),
            "year_2026",
            2,
        ),
    ];
    for (name, spec, ..) in &expected {
        rig.collection(name, spec.clone()).await;
    }
    rig.start();
    for (name, _, current, count) in expected {
        let status = rig.ready(name).await["status"].take();
        assert_eq!(
            (&status["current"], &status["boxCount"]),
            (&json!(current), &json!(count))
        );
        assert!(rig.couch.has_database(current).await);
    }
}

#[tokio::test]
async fn a_new_box_is_laid_out_like_its_source_unless_the_spec_says_otherwise() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.couch
        .put("orders_2024_12?partitioned=true&q=3", &json!({}))
        .await;
    rig.collection("orders", json!({})).await;
    rig.collection(
        "plain",
        json!({"database": {"shards": 1, "security": {"members": {"names": ["app"]}}}}),
    )
    .await;
    rig.start();
    for (name, partitioned, shards) in [("orders", true, 3), ("plain", false, 1)] {
        rig.ready(name).await;
        let dump = rig.dump(&format!("{name}_2025_02")).await;
        assert_eq!((dump.partitioned, dump.shards), (partitioned, shards));
    }
    assert_eq!(
        rig.couch.get("plain_2025_01/_security").await,
        json!({"members": {"names": ["app"]}})
    );
}

#[tokio::test]
async fn a_box_whose_creation_is_answered_badly_is_still_provisioned() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.seed("orders_2024_12").await;
    let security = json!({"members": {"roles": ["billing"]}});
    rig.couch
        .put("orders_2024_12/_design/app", &json!({"version": 1}))
        .await;
    rig.couch.put("orders_2024_12/_security", &security).await;
    rig.proxy.hook(|call| async move {
        let answers = [
            ("/orders_2025_01", 500),
            ("/orders_2025_02", 412),
            ("/orders_2025_03", 202),
        ];
        let status = answers.into_iter().find(|(path, _)| call.is("PUT", path));
        let reply = call.forward().await;
        status.map_or(reply, |(_, status)| {
            Reply::couch_error(status, "odd", "though it was created")
        })
    });
    rig.collection("orders", json!({"createAhead": 2})).await;
    rig.start();
    rig.reason("orders", "UpcomingReady", "Provisioned").await;
    for name in ["orders_2025_01", "orders_2025_02", "orders_2025_03"] {
        assert_eq!(
            rig.couch.get(&format!("{name}/_design/app")).await["version"],
            1
        );
        assert_eq!(rig.couch.get(&format!("{name}/_security")).await, security);
    }
}

#[tokio::test]
async fn a_box_is_not_published_until_it_has_its_security() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.proxy.hook(|call| async move {
        match call.is("PUT", "/orders_2025_02/_security") {
            true => Reply::couch_error(503, "unavailable", "not now"),
            false => call.forward().await,
        }
    });
    rig.collection(
        "orders",
        json!({"database": {"security": {"members": {"roles": ["billing"]}}}}),
    )
    .await;
    rig.start();
    rig.reason("orders", "UpcomingReady", "ServerError").await;
    assert_eq!(
        rig.published("orders", "current", "orders_2025_01").await["next"],
        ""
    );
    rig.ready("orders").await;

    rig.proxy.pass_through();
    rig.published("orders", "next", "orders_2025_02").await;
    assert_eq!(
        rig.couch.get("orders_2025_02/_security").await["members"]["roles"][0],
        "billing"
    );
}

#[tokio::test]
async fn a_deleted_config_map_comes_back_and_a_vanished_box_raises_a_warning() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.collection("orders", json!({})).await;
    rig.start();
    let before = rig.published("orders", "next", "orders_2025_02").await;
    rig.namespace.delete("ConfigMap", "orders-timebox").await;
    assert_eq!(
        rig.published("orders", "next", "orders_2025_02").await,
        before
    );
    rig.namespace
        .patch(
            "ConfigMap",
            "orders-timebox",
            &json!({"data": {"current": "x"}}),
        )
        .await
        .unwrap();
    rig.published("orders", "current", "orders_2025_01").await;

    rig.couch.delete_database("orders_2025_02").await;
    assert_eq!(
        rig.event("Vanished", "orders_2025_02").await["type"],
        "Warning"
    );
    rig.databases(&["orders_2025_01", "orders_2025_02"]).await;
}

#[tokio::test]
async fn a_box_that_vanishes_while_it_is_being_read_raises_the_warning_too() {
    let mut rig = Rig::at("2025-01-15").await;
    rig.collection("orders", json!({})).await;
    rig.start();
    rig.published("orders", "next", "orders_2025_02").await;
    rig.passes("orders", 2).await;
    let pause = Pause::before(&rig.proxy, |call| {
        call.is("GET", "/orders_2025_02/_local/timebox")
    });
    pause.run(rig.couch.delete_database("orders_2025_02")).await;
    rig.event("Vanished", "orders_2025_02").await;
}

async fn rotated_into_february() -> Rig {
    let mut rig = Rig::at("2025-01-15").await;
    rig.collection("orders", json!({})).await;
    rig.start();
    rig.ready("orders").await;
    rig.jump_to("2025-02-15");
    rig.published("orders", "next", "orders_2025_03").await;
    rig
}

#[tokio::test]
async fn a_clock_that_goes_back_between_passes_does_not_move_the_config_map_back() {
    let rig = rotated_into_february().await;

    let pause = Pause::before(&rig.proxy, |call| call.is("POST", "/_dbs_info"));
    let spoil = async {
        rig.jump_to("2025-01-15");
        let edit = json!({"data": {"next": "spoiled"}});
        let edited = rig.namespace.patch("ConfigMap", "orders-timebox", &edit);
        edited.await.unwrap();
        let map = rig
            .namespace
            .wait_for("ConfigMap", "orders-timebox", |map| {
                map["data"]["next"] != "spoiled"
            });
        map.await["data"]["current"].take()
    };
    let (current, ()) = tokio::join!(pause.run(spoil), rig.passes("orders", 0));
    assert_eq!(current, "orders_2025_02");
}

#[tokio::test]
async fn a_clock_that_goes_back_past_a_rotation_changes_nothing() {
    let rig = rotated_into_february().await;
    let security = json!({"members": {"names": ["only_in_february"]}});
    rig.couch.put("orders_2025_02/_security", &security).await;

    rig.proxy.set_date(|| time("2025-02-15"));
    for wrong in ["2025-01-15", "2024-06-15"] {
        rig.jump_to(wrong);
        rig.reason("orders", "Ready", "ClockBehind").await;
        rig.passes("orders", 1).await;
        assert_eq!(rig.couch.get("orders_2025_02/_security").await, security);
        rig.databases(&["orders_2025_01", "orders_2025_02", "orders_2025_03"])
            .await;
        rig.published("orders", "current", "orders_2025_02").await;
    }
    rig.jump_to("2025-02-15");
    rig.ready("orders").await;
}
