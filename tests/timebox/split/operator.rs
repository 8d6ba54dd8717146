use chrono::Utc;
use serde_json::json;

use super::JANUARY;
use crate::rig::Rig;
use crate::support::*;

#[tokio::test]
async fn a_running_operator_takes_the_boxes_on_and_retires_one_only_when_it_is_released() {
    let mut rig = Rig::at(&Utc::now().to_rfc3339()).await;
    // With none, the operator could begin to seal a box between its creation and its pin.
    rig.retiring("orders", json!({"keep": 1, "gracePeriod": "1h"}))
        .await;
    rig.start();
    let status = rig.ready("orders").await["status"].clone();
    rig.couch.create_database("big").await;
    rig.couch.put("big/a", &json!({"at": "2026-01-10"})).await;
    let design = json!({"views": {"all": {"map": "function (d) { emit(d.at) }"}}});
    rig.couch.put("big/_design/app", &design).await;
    let command = |args: &str| {
        let collection = ["--collection", "orders", "-n", &rig.namespace.name];
        timebox(args.split(' ').chain(collection)).kube(&rig.namespace)
    };

    command("split --db big --time-field at")
        .run()
        .await
        .success();
    rig.phase("orders", JANUARY, "Restored").await;
    // The source has nothing for the current box, whose views the next one inherits all the same.
    let path = format!("{}/_design/app", status["next"].as_str().unwrap());
    until(
        "the design doc is copied forward",
        async || rig.couch.try_get(&path).await,
        Option::is_some,
    )
    .await;
    let query = || command("query --view app/all --until 2026-01 -o json").run();
    assert_eq!(query().await.success().json()["rows"][0]["id"], "a");

    rig.edit("orders", json!({"retention": {"gracePeriod": "0s"}}))
        .await;
    command("release --db orders_2026_01").run().await.success();
    until(
        "the box retires",
        async || rig.couch.has_database(JANUARY).await,
        |exists| !exists,
    )
    .await;
    assert!(
        query()
            .await
            .failure()
            .stderr
            .contains("orders_2026_01: archived")
    );
}
