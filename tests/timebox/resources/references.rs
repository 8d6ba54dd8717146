use timebox::api::resolve::{IdentityNamespaces, Resolver};
use timebox::api::{CouchAccount, S3Spec};
use timebox::couch::Credentials;

use super::*;
use crate::support::*;

fn account(namespace: &Namespace, changes: &str) -> CouchAccount {
    let mut account = object(ACCOUNT, changes);
    account["metadata"]["namespace"] = json!(namespace.name);
    serde_json::from_value(account).unwrap()
}

fn resolver(namespace: &Namespace, trusted: &[&Namespace]) -> Resolver {
    let trusted = trusted.iter().map(|it| it.name.clone()).collect();
    Resolver::new(namespace.client.clone(), IdentityNamespaces::Only(trusted))
}

#[tokio::test]
async fn a_secret_is_read_as_people_save_it_and_only_from_the_objects_namespace() {
    let (shop, other) = (Namespace::create().await, Namespace::create().await);
    let resolver = resolver(&shop, &[]);
    let entries = [
        ("adminUsername", "\u{feff}admin\r\n"),
        ("password", " hunter2 \n"),
    ];
    shop.secret("s", &entries).await;

    let refusal = resolver.account(&account(&other, "")).await.unwrap_err();
    assert_eq!(refusal.reason(), "SecretNotFound");
    let refusal = resolver.account(&account(&shop, "")).await.unwrap_err();
    let expected = "has no key username; its keys are: [adminUsername, password]";
    assert_eq!(
        refusal.to_string(),
        format!("Secret {}/s {expected}", shop.name)
    );

    let renamed = "auth: {basic: {secretRef: {name: s}, usernameKey: adminUsername}}";
    let settings = resolver.account(&account(&shop, renamed)).await.unwrap();
    let expected = Credentials::Basic {
        username: "admin".into(),
        password: " hunter2 ".into(),
    };
    assert_eq!(settings.credentials, expected);
}

#[tokio::test]
async fn the_operators_own_identity_serves_only_the_listed_namespaces() {
    let (trusted, other) = (Namespace::create().await, Namespace::create().await);
    let resolver = resolver(&trusted, &[&trusted]);
    let profile = "auth: {trustedProfile: {profileId: Profile-1}}";
    let bucket: S3Spec = serde_json::from_value(json!({"bucket": "b"})).unwrap();
    for (namespace, expected) in [(&trusted, None), (&other, Some("IdentityRefused"))] {
        let by_profile = resolver.account(&account(namespace, profile)).await.err();
        let by_aws = resolver.s3(&namespace.name, &bucket).await.err();
        let reasons = [by_profile, by_aws].map(|refusal| refusal.map(|it| it.reason()));
        assert_eq!(reasons, [expected; 2]);
    }
}
