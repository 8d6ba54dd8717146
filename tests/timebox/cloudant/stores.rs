//! A collection's store: its settings arrive, and its faults show when it is applied.

use chrono::Utc;
use serde_json::json;

use super::{OLD, TODAY};
use crate::rig::*;
use crate::support::*;

#[tokio::test]
async fn the_class_the_encryption_the_lock_and_the_authority_reach_the_store() {
    let mut rig = Rig::at(TODAY).await;
    rig.bucket = Bucket::create_with_object_lock().await;
    rig.store = Proxy::start_tls(&rig.bucket.endpoint).await;
    let original = rig.seed(OLD).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    rig.start();
    let untrusted = rig
        .reason("orders", "RetentionHealthy", "StoreUnreachable")
        .await;
    assert_mentions(&untrusted["message"], "certificate");

    rig.namespace
        .secret("ca", &[("ca.crt", &rig.store.ca_pem)])
        .await;
    let s3 = json!({
        "caSecretRef": {"name": "ca"},
        "storageClass": "REDUCED_REDUNDANCY",
        "serverSideEncryption": {"algorithm": "aws:kms", "kmsKeyId": Bucket::KMS_KEY},
        "objectLock": {"mode": "Governance", "retainFor": "30d"},
    });
    rig.edit("orders", json!({"archive": {"s3": s3}})).await;
    rig.phase("orders", OLD, "Archived").await;
    rig.archived(OLD).await.assert_same(&original);
    for (folder, class) in [("data", Some("REDUCED_REDUNDANCY")), ("catalog", None)] {
        let keys = rig.bucket.list(&format!("archives/{folder}/")).await;
        assert!(!keys.is_empty());
        for key in keys {
            let head = rig
                .bucket
                .client
                .head_object()
                .bucket(&rig.bucket.name)
                .key(&key);
            let head = head.send().await.unwrap();
            assert_eq!(head.storage_class().map(|it| it.as_str()), class, "{key}");
            assert!(
                head.ssekms_key_id().unwrap().ends_with(Bucket::KMS_KEY),
                "{key}"
            );
            assert_eq!(
                head.object_lock_mode().unwrap().as_str(),
                "GOVERNANCE",
                "{key}"
            );
            let locked_for =
                head.object_lock_retain_until_date().unwrap().secs() - Utc::now().timestamp();
            assert_eq!((locked_for + 3600) / 86_400, 30, "{key}");
        }
    }
}

#[tokio::test]
async fn a_store_that_cannot_be_written_read_or_listed_is_reported_with_no_box_due() {
    let mut rig = Rig::at(TODAY).await;
    rig.start();
    for denied in ["write", "read", "list"] {
        rig.store.hook(move |call| async move {
            let kind = match (call.method.as_str(), call.parameter("list-type")) {
                ("PUT", _) => "write",
                (_, None) => "read",
                _ => "list",
            };
            match kind == denied {
                true => Reply::s3_error(403, "AccessDenied", &format!("may not {kind}")),
                false => call.forward().await,
            }
        });
        rig.retiring(denied, json!({"keep": 12})).await;
        let healthy = rig
            .reason(denied, "RetentionHealthy", "StoreAccessDenied")
            .await;
        assert_mentions(&healthy["message"], &format!("may not {denied}"));
        rig.ready(denied).await;
    }
    rig.store.pass_through();
    rig.reason("list", "RetentionHealthy", "Healthy").await;

    // This bucket has no object lock.
    let lock = json!({"objectLock": {"mode": "Governance", "retainFor": "1d"}});
    rig.edit("list", json!({"archive": {"s3": lock}})).await;
    let healthy = rig.reason("list", "RetentionHealthy", "StoreError").await;
    assert_mentions(&healthy["message"], "Lock");
}
