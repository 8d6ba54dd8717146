use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use timebox::api::manifests::Manifests;
use timebox::api::schema::{Kind, missing_fields};

use super::*;
use crate::support::*;

const BUCKET: &str = "archive: {s3: {bucket: b}}";

/// A kind, a mistake in its spec, and what both refusals must say.
#[rustfmt::skip]
const MISTAKES: &[(&str, &str, &str)] = &[
    (ACCOUNT, "url: 'couchdb:5984'", "must be like https://"),
    (ACCOUNT, "url: 'https://admin:hunter2@couchdb'", "put them in a Secret"),
    (ACCOUNT, "url: 'https://couchdb/?x=1'", "no space, ? or #"),
    (ACCOUNT, "url: null", "spec.url"),
    (ACCOUNT, "auth: {}", "exactly one of basic, iam and trustedProfile"),
    (ACCOUNT, "auth: {iam: {secretRef: {name: s}}, trustedProfile: {profileId: p}}", "exactly one"),
    (ACCOUNT, "auth: {iam: {secretRef: {name: other/s}}}", "with no namespace"),
    (ACCOUNT, "budget: {maxDatabases: 0}", "spec.budget.maxDatabases"),
    (ACCOUNT, "throttle: {concurrency: 65}", "64"),
    (ACCOUNT, "tenants: [{namespace: '*', prefixes: [a]}]", "name of one namespace"),
    (ACCOUNT, "tenants: [{namespace: a, prefixes: ['a*']}]", "lowercase letter"),
    (ACCOUNT, "tenants: [{namespace: a, prefixes: []}]", "at least 1 items"),
    (COLLECTION, "accountRef: {}", "spec.accountRef.name"),
    (COLLECTION, "prefix: Orders", "lowercase letter"),
    (COLLECTION, "prefix: _users", "lowercase letter"),
    (COLLECTION, "period: monthly", r#""Week", "Month""#),
    (COLLECTION, "timeZone: Europe/Berln", "IANA time zone"),
    (COLLECTION, "timeZone: '+02:00'", "IANA time zone"),
    (COLLECTION, "period: Hour, timeZone: Europe/Berlin", "Hour needs timeZone UTC"),
    (COLLECTION, "nameFormat: '{prefix}_2026_{MM}'", "each of {YYYY} {MM} once"),
    (COLLECTION, "nameFormat: '{prefix}_{YYYY}_{MM}_{DD}'", "no other field"),
    (COLLECTION, "nameFormat: '{prefix}_{YYYY}_{MM}_{prefix}'", "no other field"),
    (COLLECTION, "nameFormat: '{prefix}_{YYYY}_{MM}_{DD}', period: Hour", "{DD} {HH} once"),
    (COLLECTION, "nameFormat: '{prefix}_{YYYY}_{MM}', period: Week", "{prefix}_{YYYY}_w{WW}"),
    (COLLECTION, "nameFormat: 'orders_{YYYY}_{MM}'", "must start with {prefix}"),
    (COLLECTION, "nameFormat: '{prefix}{YYYY}{MM}'", "and then _, - or /"),
    (COLLECTION, "nameFormat: '{prefix}_{YYYY}.{MM}'", "may hold only"),
    (COLLECTION, "nameFormat: '{prefix}_{yyyy}_{mm}'", "may hold only"),
    (COLLECTION, "createAhead: -1", "spec.createAhead"),
    (COLLECTION, "createAhead: '2'", "must be of type integer"),
    (COLLECTION, "adoptFrom: [orders]", "namespace/name"),
    (COLLECTION, "database: {security: {admins: {roles: [a]}}}", "is public"),
    (COLLECTION, "database: {security: {member: {roles: [a]}}}", "give members.names"),
    (COLLECTION, "designDocs: {configMapRef: {name: a}, templateDatabase: b}", "not both"),
    (COLLECTION, "designDocs: {templateDatabase: _users}", "lowercase letter"),
    (COLLECTION, "retention: {keep: 12}", "give archive.s3"),
    (COLLECTION, "retention: {keep: 12, action: ArchiveOnly}", "give archive.s3"),
    (COLLECTION, "BUCKET, retention: {}", "spec.retention.keep"),
    (COLLECTION, "BUCKET, retention: {keep: 1.5}", "must be of type integer"),
    (COLLECTION, "BUCKET, retention: {keep: 1, minKeep: 2}", "at most keep"),
    (COLLECTION, "BUCKET, retention: {keep: 1, action: Delete}", "DeleteWithoutArchive"),
    (COLLECTION, "BUCKET, retention: {keep: 1, gracePeriod: 1 day}", "such as 90m, 36h, 7d"),
    (COLLECTION, "BUCKET, retention: {keep: 1, gracePeriod: 24}", "must be of type string"),
    (COLLECTION, "BUCKET, retention: {keep: 1, hold: [orders_2025_03]}", "unknown field"),
    (COLLECTION, "BUCKET, retention: {keep: 1}, paused: true", "unknown field"),
    (COLLECTION, "archive: {s3: {bucket: 's3://b/path'}}", "give a path as prefix"),
    (COLLECTION, "archive: {s3: {bucket: b, endpoint: 'minio:9000'}}", "must be like https://"),
    (COLLECTION, "archive: {s3: {bucket: b, storageClass: Glacier}}", "read at once"),
    (COLLECTION, "archive: {s3: {bucket: b, objectLock: {mode: Governance, retainFor: 0d}}}", "longer than 0s"),
    (COLLECTION, "archive: {s3: {bucket: b, serverSideEncryption: {algorithm: AES256, kmsKeyId: k}}}", "needs algorithm aws:kms"),
    (RESTORE, "database: ../_users", "lowercase letter"),
    (RESTORE, "ttl: 1y", "such as 90m"),
    (RESTORE, "from: {}", "spec.from.s3"),
];

#[rustfmt::skip]
const SOUND: &[(&str, &str)] = &[
    (ACCOUNT, ""),
    (ACCOUNT, "url: 'https://[::1]:6984/couch/', tenants: [{namespace: a, prefixes: [b, c_d]}]"),
    (COLLECTION, ""),
    (COLLECTION, "period: Hour, timeZone: Etc/UTC, nameFormat: '{prefix}-{YYYY}{MM}{DD}t{HH}'"),
    (COLLECTION, "period: Quarter, timeZone: America/Argentina/Salta, nameFormat: '{prefix}/q{Q}/{YYYY}'"),
    (COLLECTION, "adoptFrom: [old/orders, blue/old/orders], createAhead: 0, designDocs: {applyTo: All}"),
    (COLLECTION, "database: {security: {cloudant: {key: [_reader]}, couchdb_auth_only: false}}"),
    (COLLECTION, "retention: {keep: 0, action: DeleteWithoutArchive, gracePeriod: 0s}"),
    (COLLECTION, "BUCKET, retention: {keep: 2, minKeep: 2, gracePeriod: 1h30m, holds: [a], paused: true}"),
    (RESTORE, "ttl: 7d, select: {owner: timebox/shop/orders}, from: {s3: {bucket: b}}"),
];

/// Creates as a client that asks for no field validation, and stores nothing.
async fn dry_run(namespace: &Namespace, object: &Value) -> Result<Value, String> {
    let kind = object["kind"].as_str().unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("timebox.dev", "v1alpha1", kind));
    let api: Api<DynamicObject> = Api::default_namespaced_with(namespace.client.clone(), &resource);
    let params = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let object = serde_json::from_value(object.clone()).unwrap();
    match api.create(&params, &object).await {
        Ok(stored) => Ok(json!(stored)),
        Err(kube::Error::Api(status)) => Err(status.message),
        Err(error) => panic!("{error}"),
    }
}

#[tokio::test]
async fn the_api_server_and_the_offline_check_refuse_the_same_mistakes_with_advice() {
    let namespace = Namespace::create().await;
    let mistakes = MISTAKES
        .iter()
        .map(|(kind, changes, advice)| (object(kind, &changes.replace("BUCKET", BUCKET)), *advice));
    let names = [("orders.eu", "give spec.prefix"), (&*"a".repeat(64), "63")];
    let names = names.map(|(name, advice)| {
        let mut collection = object(COLLECTION, "");
        collection["metadata"]["name"] = json!(name);
        (collection, advice)
    });
    for (object, advice) in mistakes.chain(names) {
        let online = dry_run(&namespace, &object).await.err();
        let offline = Manifests::parse(&object.to_string(), "shop").err();
        for refusal in [online, offline.map(|problems| problems.to_string())] {
            let refusal = refusal.unwrap_or_else(|| panic!("{object} was accepted"));
            assert!(refusal.contains(advice), "{object}: {refusal}");
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }
}

#[tokio::test]
async fn a_sound_spec_is_stored_exactly_as_written_and_does_not_look_finished() {
    let namespace = Namespace::create().await;
    for (kind, changes) in SOUND {
        let object = object(kind, &changes.replace("BUCKET", BUCKET));
        let stored = dry_run(&namespace, &object).await.unwrap();
        assert_eq!(stored["spec"], object["spec"]);
        Manifests::parse(&object.to_string(), "shop").unwrap();
    }
    for kind in [ACCOUNT, COLLECTION, RESTORE] {
        namespace.apply_object(&object(kind, "")).await.unwrap();
        let stored = namespace.get(kind, "orders").await.unwrap();
        assert_eq!(stored["status"], json!({"observedGeneration": -1}));
    }
    let listing = namespace.kubectl(["get", "tbc"]).run().await.success();
    let header = listing.stdout.lines().next().unwrap().split_whitespace();
    let header = Vec::from_iter(header).join(" ");
    assert_eq!(header, "NAME READY CURRENT BOXES ROTATES AT AGE MESSAGE");
}

#[tokio::test]
async fn what_names_the_boxes_cannot_change_but_its_defaults_can_be_spelt_out() {
    let namespace = Namespace::create().await;
    let apply = async |kind, changes| namespace.apply_object(&object(kind, changes)).await;
    let defaults =
        "prefix: orders, period: Month, timeZone: UTC, nameFormat: '{prefix}_{YYYY}_{MM}'";
    for changes in ["", defaults, ""] {
        apply(COLLECTION, changes).await.unwrap();
    }
    apply(RESTORE, "ttl: 1d").await.unwrap();
    apply(RESTORE, "ttl: 2d").await.unwrap();
    for (kind, changes) in [
        (COLLECTION, "prefix: sales"),
        (COLLECTION, "period: Day"),
        (COLLECTION, "timeZone: Asia/Tokyo"),
        (COLLECTION, "nameFormat: '{prefix}-{YYYY}-{MM}'"),
        (RESTORE, "database: orders_2025_04"),
    ] {
        let (field, _) = changes.split_once(':').unwrap();
        let refusal = apply(kind, changes).await.unwrap_err();
        assert!(
            refusal.contains(&format!("{field} is immutable")),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_field_that_an_old_crd_lacks_is_found() {
    let server = ApiServer::lease().await;
    let namespace = server.namespace().await;
    let install = async |crd: Value| {
        let apply = namespace.kubectl(["apply", "--server-side", "--force-conflicts", "-f", "-"]);
        apply.stdin(crd.to_string()).run().await.success();
    };
    let missing = async || missing_fields(&namespace.client).await.ok();
    for kind in Kind::ALL {
        install(kind.crd()).await;
    }
    until("the schemas", missing, |it| *it == Some(Vec::new())).await;

    let mut old = Kind::Collection.crd();
    let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec";
    let retention = &mut old.pointer_mut(spec).unwrap()["properties"]["retention"];
    retention["properties"]
        .as_object_mut()
        .unwrap()
        .remove("holds");
    retention["x-kubernetes-validations"] = json!([]);
    install(old).await;
    let expected = Some(vec!["TimeBoxedCollection spec.retention.holds".to_owned()]);
    until("the old schema", missing, |it| *it == expected).await;
}
