//! Tokens and passwords: sharing, renewing and replacing them.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::json;
use timebox::couch::{Couch, Credentials, Settings};

use super::profile::{Cloudant, Profile};
use super::{Gate, OLD, TODAY, iam, on_cloudant, ready_reason};
use crate::rig::*;
use crate::support::*;

/// A client that has sent nothing yet.
async fn client() -> (Couch, Cloudant, Proxy) {
    let server = CouchServer::lease().await;
    let proxy = Proxy::start(&server.url).await;
    let cloudant = Cloudant::before(&server, &proxy, Profile::standard(50)).await;
    let credentials = Credentials::IamKey {
        key: iam::API_KEY.into(),
        token_url: cloudant.iam.token_url.parse().unwrap(),
    };
    let settings = Settings::new(proxy.url.parse().unwrap(), credentials);
    (Couch::new(settings).unwrap(), cloudant, proxy)
}

#[tokio::test]
async fn many_requests_share_one_token_and_one_replacement() {
    let (couch, cloudant, _proxy) = client().await;
    for tokens in 1..=2 {
        try_join_all((0..12).map(|_| couch.database_names()))
            .await
            .unwrap();
        assert_eq!(cloudant.iam.tokens_issued(), tokens);
        cloudant.iam.expire_tokens();
    }
}

#[tokio::test]
async fn a_token_is_renewed_before_the_server_refuses_it() {
    let (couch, cloudant, proxy) = client().await;
    cloudant.iam.state.lock().expires_in = 2;
    couch.database_names().await.unwrap();
    cloudant.iam.state.lock().expires_in = 3600;
    // Past four fifths of its life.
    tokio::time::sleep(Duration::from_millis(1650)).await;
    couch.database_names().await.unwrap();
    let log = proxy.log();
    assert_eq!(log.len(), 2);
    assert_ne!(
        log[0].headers["authorization"],
        log[1].headers["authorization"]
    );
}

#[tokio::test]
async fn an_upload_that_meets_an_expired_token_can_be_repeated_at_once() {
    let (couch, cloudant, _proxy) = client().await;
    let db = couch.database("orders");
    db.create(Default::default()).await.unwrap();
    cloudant.iam.expire_tokens();
    let upload = || db.put(&["document"]).upload("{}".into(), 2);
    assert!(upload().await.unwrap_err().is_transient());
    upload().await.unwrap();
}

#[tokio::test]
async fn a_key_for_another_instance_fails_the_login_without_flooding_iam() {
    let (couch, cloudant, proxy) = client().await;
    proxy.hook(|_| async { Reply::couch_error(401, "unauthorized", "unknown identity") });
    for _ in 0..5 {
        assert_eq!(
            couch.discover().await.unwrap_err().reason(),
            "AuthenticationFailed"
        );
    }
    assert_eq!(cloudant.iam.tokens_issued(), 2);
}

#[tokio::test]
async fn a_wrong_key_is_named_with_iams_answer_and_is_tried_once() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    rig.namespace
        .secret("cloudant", &[("apikey", "a-revoked-key")])
        .await;
    rig.collection("orders", json!({})).await;
    rig.start();
    let ready = rig.reason("orders", "Ready", "AuthenticationFailed").await;
    assert_mentions(
        &ready["message"],
        "/identity/token answered 400 BXNIM0415E: [redacted] could not be found (request id iam-7)",
    );
    assert_eq!(
        (cloudant.iam.state.lock().requests, rig.proxy.log().len()),
        (1, 0)
    );

    // As Notepad saves it.
    let key = format!("\u{feff}{}\r\n", iam::API_KEY);
    rig.namespace.secret("cloudant", &[("apikey", &key)]).await;
    rig.ready("orders").await;
}

/// Holds the archive at its first page and at its first `_bulk_get`, and counts what is read.
struct Archiving {
    gates: [Gate; 2],
    reads: Arc<Mutex<Vec<&'static str>>>,
    original: Dump,
}

impl Archiving {
    const ENDPOINTS: [&str; 2] = ["/_all_docs", "/_bulk_get"];

    async fn start(rig: &mut Rig, cloudant: Option<Cloudant>) -> Self {
        let archiving = Self {
            gates: Default::default(),
            reads: Arc::default(),
            original: rig.seed(OLD).await,
        };
        let shared = (archiving.gates.clone(), archiving.reads.clone(), cloudant);
        rig.proxy.hook(move |call| {
            let (gates, reads, cloudant) = shared.clone();
            async move {
                let place = Self::ENDPOINTS.iter().position(|it| call.is("POST", it));
                if let Some(place) = place {
                    gates[place].pass().await;
                }
                let reply = match cloudant {
                    Some(cloudant) => cloudant.answer(call).await,
                    None => call.forward().await,
                };
                let read = place.filter(|_| reply.status == 200);
                reads
                    .lock()
                    .extend(read.map(|place| Self::ENDPOINTS[place]));
                reply
            }
        });
        let mut archive = rig.archive();
        archive["verify"] = json!("ReadBack");
        let retention = json!({"keep": 1, "gracePeriod": "0s"});
        rig.collection(
            "orders",
            json!({"adoptExisting": true, "retention": retention, "archive": archive}),
        )
        .await;
        rig.start();
        archiving
    }

    async fn assert_finishes_undisturbed(self, rig: &Rig) {
        self.gates.iter().for_each(Gate::open);
        rig.phase("orders", OLD, "Archived").await;
        assert_eq!(
            *self.reads.lock(),
            Self::ENDPOINTS,
            "something was read again"
        );
        let events = rig.namespace.events().await;
        assert!(
            events
                .iter()
                .all(|event| event["reason"] != "AuthenticationFailed")
        );
        rig.archived(OLD).await.assert_same(&self.original);
    }
}

#[tokio::test]
async fn an_expiry_and_a_new_key_in_the_middle_of_an_archive_lose_no_progress() {
    let (mut rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    let iam = cloudant.iam.clone();
    let archiving = Archiving::start(&mut rig, Some(cloudant)).await;
    archiving.gates[0].reached().await;
    iam.expire_tokens();
    archiving.gates[0].open();

    archiving.gates[1].reached().await;
    let issued = iam.tokens_issued();
    iam.state.lock().api_key = "the-next-api-key".into();
    rig.namespace
        .secret("cloudant", &[("apikey", "the-next-api-key")])
        .await;
    until(
        "a token for the new key",
        async || iam.tokens_issued(),
        |&now| now > issued,
    )
    .await;
    iam.expire_oldest(issued);
    archiving.assert_finishes_undisturbed(&rig).await;
}

#[tokio::test]
async fn a_new_admin_in_the_helm_charts_secret_takes_over_in_the_middle_of_an_archive() {
    let mut rig = Rig::at(TODAY).await;
    let sign_in_as = async |rig: &Rig, user: &str| {
        let mut admin = rig.couch.clone();
        (admin.user, admin.password) = (user.into(), format!("{user}: pässword"));
        rig.couch.set_config("admins", user, &admin.password).await;
        until(
            "the admin",
            async || admin.send("GET", "_all_dbs", None).await.0,
            |&it| it == 200,
        )
        .await;
        let secret = [
            ("adminUsername", user),
            ("adminPassword", &admin.password),
            ("cookieAuthSecret", "unused"),
        ];
        rig.namespace.secret("db-couchdb", &secret).await;
    };
    sign_in_as(&rig, "first").await;
    let example = include_str!("../../../examples/accounts/couchdb-helm-chart.yaml");
    let example = example.replace("http://db-svc-couchdb:5984", &rig.proxy.url);
    assert!(example.contains(&rig.proxy.url));
    rig.account(serde_saphyr::from_str::<serde_json::Value>(&example).unwrap()["spec"].take())
        .await;
    let throttle = json!({"spec": {"throttle": {"readsPerSecond": 10_000}}});
    rig.namespace
        .patch("CouchAccount", "main", &throttle)
        .await
        .unwrap();
    let archiving = Archiving::start(&mut rig, None).await;
    archiving.gates[0].reached().await;

    let last_sent = || rig.proxy.log().pop().unwrap().headers["authorization"].clone();
    let first = last_sent();
    sign_in_as(&rig, "second").await;
    until(
        "the new password",
        async || last_sent(),
        |sent| *sent != first,
    )
    .await;
    rig.couch.delete("_node/_local/_config/admins/first").await;
    archiving.assert_finishes_undisturbed(&rig).await;
}

#[tokio::test]
async fn a_member_can_archive_and_the_operator_says_that_it_needs_an_admin() {
    let mut rig = Rig::at(TODAY).await;
    let user = json!({"name": "reader", "password": "password", "roles": [], "type": "user"});
    rig.couch.put("_users/org.couchdb.user:reader", &user).await;
    rig.seed(OLD).await;
    rig.couch
        .put(
            &format!("{OLD}/_security"),
            &json!({"members": {"names": ["reader"]}}),
        )
        .await;
    let url = rig.couch.url.replace("://", "://reader:password@");
    let archive = timebox([
        "archive",
        "--db",
        OLD,
        "--url",
        &url,
        "--to",
        &rig.bucket.location("archives"),
    ]);
    archive.bucket(&rig.bucket).run().await.success();
    rig.archived(OLD).await.assert_same(&rig.dump(OLD).await);

    rig.namespace
        .secret(
            "couchdb",
            &[("username", "reader"), ("password", "password")],
        )
        .await;
    rig.start();
    let status = ready_reason(&rig.namespace, "CouchAccount", "main", "PermissionDenied").await;
    assert_mentions(&json!(status.to_string()), "not a server admin");
}
