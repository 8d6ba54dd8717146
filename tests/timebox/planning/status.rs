use chrono::{Datelike, Utc};
use serde_json::json;

use super::*;
use crate::rig::Rig;

#[tokio::test]
async fn status_shows_each_box_and_archive_and_survives_a_bucket_outage() {
    let mut rig = Rig::at(&Utc::now().to_rfc3339()).await;
    let [deleted, kept, current, next] =
        [-2, -1, 0, 1].map(|offset| format!("orders_{}", Utc::now().year() + offset));
    rig.seed(&deleted).await;
    rig.seed(&kept).await;
    let retention = json!({"keep": 1, "gracePeriod": "0s"});
    let spec = json!({"period": "Year", "adoptExisting": true, "retention": retention, "archive": rig.archive()});
    rig.collection("orders", spec).await;
    rig.start();
    rig.event("Deleted", &deleted).await;
    rig.databases(&[&kept, &current, &next]).await;

    // A COUCH_URL that is left over from other work does not outrank the account.
    let closed = ClosedPort::reserve();
    let status = timebox(["status"])
        .kube(&rig.namespace)
        .env("COUCH_URL", closed.url());
    let output = status.clone().args(["-o", "json"]).run().await.success();
    let report = &output.json()["collections"][0];
    assert_eq!(
        column(&report["boxes"], "phase"),
        ["Retained", "Current", "Upcoming"]
    );
    assert_eq!(
        report["boxes"][0]["documents"],
        rig.couch.get(&kept).await["doc_count"]
    );
    assert_eq!(column(&report["archives"], "database"), [&deleted]);

    // With --url, as through a port-forward, the account's credentials still serve.
    rig.proxy.go_down().await;
    let forwarded = status.args(["orders", "--url", &rig.couch.url]);
    let text = forwarded.clone().run().await.success().stdout;
    assert_says(&text, "Expires at");
    assert_says(
        &text,
        &format!("Archives in s3://{}/archives", rig.bucket.name),
    );

    rig.store
        .hook(|_| async { Reply::s3_error(403, "AccessDenied", "Access Denied.") });
    let output = forwarded.run().await.failure();
    assert_says(&output.stdout, &current);
    assert_says(&output.stderr, "AccessDenied");
}
