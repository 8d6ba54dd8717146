//! No secret shows anywhere, at the most talkative settings and when servers repeat it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::profile::Profile;
use super::{OLD, iam, on_cloudant, ready_reason};
use crate::rig::*;
use crate::support::*;

const WRONG_PASSWORD: &str = "Wr0ng/pass@word#1";
const WRONG_KEY: &str = "a-revoked-api-key";
const WRONG_S3_KEY: &str = "a-wrong-secret-access-key";
const SESSION_TOKEN: &str = "a-session-token-for-s3";

fn talkative(line: &str) -> Program {
    timebox(line.split(' '))
        .arg("--trace-http")
        .env("RUST_LOG", "trace")
}

#[tokio::test]
async fn no_log_status_event_archive_or_command_output_holds_a_secret() {
    let (rig, cloudant) = on_cloudant(Profile::standard(50)).await;
    let (namespace, iam) = (&rig.namespace, &cloudant.iam);
    rig.proxy.set_date(chrono::Utc::now);
    let echo = Proxy::start(&rig.couch.url).await;
    echo.hook(|call| async move {
        let sent = call.header("authorization").unwrap_or_default();
        match call.header("x-amz-security-token") {
            Some(token) => Reply::s3_error(403, "InvalidToken", &format!("{token} is not valid")),
            None => Reply::couch_error(
                401,
                sent,
                &format!("{sent} ({WRONG_PASSWORD}) is a wrong password"),
            ),
        }
    });
    let token_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token_file, iam::POD_TOKEN).unwrap();
    let wrong = [
        ("username", "admin"),
        ("password", WRONG_PASSWORD),
        ("apikey", WRONG_KEY),
        ("AWS_ACCESS_KEY_ID", &rig.bucket.access_key),
        ("AWS_SECRET_ACCESS_KEY", WRONG_S3_KEY),
        ("AWS_SESSION_TOKEN", SESSION_TOKEN),
    ];
    namespace.secret("wrong", &wrong).await;
    let accounts = [
        (
            "basic",
            &rig.proxy.url,
            json!({"basic": {"secretRef": {"name": "couchdb"}}}),
            "Connected",
        ),
        (
            "profile",
            &rig.proxy.url,
            iam.trusted_profile_auth(),
            "Connected",
        ),
        (
            "echoed",
            &echo.url,
            json!({"basic": {"secretRef": {"name": "wrong"}}}),
            "AuthenticationFailed",
        ),
        (
            "revoked",
            &rig.proxy.url,
            json!({"iam": {"secretRef": {"name": "wrong"}, "tokenUrl": iam.token_url}}),
            "AuthenticationFailed",
        ),
        (
            "keyless",
            &rig.proxy.url,
            json!({"basic": {"secretRef": {"name": "wrong"}, "passwordKey": "other"}}),
            "SecretKeyNotFound",
        ),
    ];
    for (name, url, auth, _) in &accounts {
        let spec = json!({"url": url, "auth": auth});
        let account = json!({"apiVersion": "timebox.dev/v1alpha1", "kind": "CouchAccount", "metadata": {"name": name}, "spec": spec});
        namespace.apply_object(&account).await.unwrap();
    }
    rig.seed(OLD).await;
    rig.retiring("orders", json!({"keep": 1})).await;
    let s3 =
        json!({"bucket": rig.bucket.name, "endpoint": echo.url, "secretRef": {"name": "wrong"}});
    rig.collection(
        "denied",
        json!({"retention": {"keep": 1}, "archive": {"s3": s3}}),
    )
    .await;

    let run = talkative(&format!(
        "run --namespace {0} --identity-namespaces {0}",
        namespace.name
    ));
    let operator = run
        .arg("--token-file")
        .arg(token_file.path())
        .kube(namespace)
        .spawn();
    for (name, .., reason) in &accounts {
        ready_reason(namespace, "CouchAccount", name, reason).await;
    }
    rig.reason("denied", "RetentionHealthy", "StoreAccessDenied")
        .await;
    rig.phase("orders", OLD, "Archived").await;
    iam.expire_tokens();
    rig.restore("back", json!({"database": OLD})).await;
    ready_reason(namespace, "TimeBoxRestore", "back", "Restored").await;
    let mut outputs = vec![operator.terminate().await.success()];
    assert!(outputs[0].stderr.contains("apikey=REDACTED"));

    let location = rig.bucket.location("commands");
    let archive = talkative(&format!("archive --db {OLD} --to {location}")).bucket(&rig.bucket);
    let as_wrong = |url: &str, password: &str| url.replace("://", &format!("://admin:{password}@"));
    for working in [
        archive.clone().couch(&rig.couch),
        archive
            .clone()
            .env("COUCH_URL", &rig.proxy.url)
            .envs(iam.env()),
        archive
            .clone()
            .couch(&rig.couch)
            .envs(iam.env())
            .arg("--help"),
        talkative(&format!("verify --collection orders --db {OLD}")).kube(namespace),
    ] {
        outputs.push(working.run().await.success());
    }
    for failing in [
        archive
            .clone()
            .env("COUCH_URL", as_wrong(&echo.url, &encode(WRONG_PASSWORD))),
        // Typed without its escapes.
        archive
            .clone()
            .arg("--url")
            .arg(as_wrong(&echo.url, WRONG_PASSWORD)),
        archive
            .clone()
            .env("COUCH_URL", &rig.proxy.url)
            .envs(iam.env())
            .env("CLOUDANT_IAM_API_KEY", WRONG_KEY),
        archive
            .clone()
            .couch(&rig.couch)
            .env("AWS_SECRET_ACCESS_KEY", WRONG_S3_KEY),
        archive
            .clone()
            .couch(&rig.couch)
            .env("AWS_ENDPOINT_URL", &echo.url)
            .env("AWS_SESSION_TOKEN", SESSION_TOKEN),
    ] {
        outputs.push(failing.run().await.failure());
    }

    let mut shown: Vec<_> = outputs
        .into_iter()
        .flat_map(|it| [it.stdout, it.stderr])
        .collect();
    for kind in [
        "CouchAccount",
        COLLECTION,
        "TimeBoxRestore",
        "Event",
        "ConfigMap",
    ] {
        shown.push(format!("{:#}", json!(namespace.list(kind).await)));
    }
    for key in rig.bucket.list("").await {
        shown.push(String::from_utf8_lossy(&rig.bucket.get(&key).await).into());
    }
    let given = [
        &rig.couch.password,
        &format!("{}:{}", rig.couch.user, rig.couch.password),
        WRONG_PASSWORD,
        &format!("admin:{WRONG_PASSWORD}"),
        &rig.bucket.secret_key,
        iam::API_KEY,
        iam::POD_TOKEN,
        WRONG_KEY,
        WRONG_S3_KEY,
        SESSION_TOKEN,
        &harness::read_state("kube/token"),
    ]
    .map(|secret| secret.trim().to_owned());
    for secret in given.iter().chain(&iam.state.lock().issued) {
        let in_form = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        for form in [
            secret.clone(),
            BASE64_STANDARD.encode(secret),
            encode(secret),
            in_form,
        ] {
            let leak = shown
                .iter()
                .flat_map(|text| text.lines())
                .find(|line| line.contains(&form));
            assert_eq!(leak, None, "{form} is shown");
        }
    }
}
