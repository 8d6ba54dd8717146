//! Changes in Kubernetes between verification and the DELETE, which no watch has delivered.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::json;
use timebox::lifecycle::Error;

use super::driver::{Case, Driver};
use super::kube_proxy::KubeProxy;
use super::stages::due_box;
use crate::rig::*;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Edit {
    /// Shows that the box would have gone.
    Nothing,
    Hold,
    Keep,
    Paused,
    Suspend,
    Restore,
    RevokedGrant,
    LostLease,
    DeletedCollection,
}

#[tokio::test]
async fn the_last_check_sees_every_edit_that_the_watch_has_missed() {
    use Edit::*;
    let (couch, owner) = tokio::join!(CouchServer::lease(), Namespace::create());
    owner.couch_secret("couchdb", &couch).await;
    let api = KubeProxy::start(&owner).await;
    let edits = [
        Nothing,
        Hold,
        Keep,
        Paused,
        Suspend,
        Restore,
        RevokedGrant,
        LostLease,
        DeletedCollection,
    ];
    for edit in edits {
        api.proxy.take_log();
        let rig = Rig::on(couch.clone(), "2025-06-15").await;
        retire_despite(edit, rig, &owner, &api).await;
    }
}

async fn retire_despite(edit: Edit, mut rig: Rig, owner: &Namespace, api: &KubeProxy) {
    let prefix = format!("{edit:?}").to_lowercase();
    let database = format!("{prefix}_2025_01");
    rig.couch.create_database(&database).await;
    let account = json!({"apiVersion": "timebox.dev/v1alpha1", "kind": "CouchAccount", "metadata": {"name": "shared"}, "spec": {
        "url": rig.proxy.url,
        "auth": {"basic": {"secretRef": {"name": "couchdb"}}},
        "tenants": [{"namespace": rig.namespace.name, "prefixes": [prefix]}],
    }});
    owner.apply_object(&account).await.unwrap();
    let spec = json!({
        "accountRef": {"name": "shared", "namespace": owner.name},
        "prefix": prefix,
        "adoptExisting": true,
        "retention": {"keep": 1, "gracePeriod": "0s"},
        "archive": rig.archive(),
    });
    rig.collection("orders", spec).await;

    api.proxy.hook(|call| async move {
        match call.parameter("watch") {
            Some(_) => Reply::stall().await,
            None => call.forward().await,
        }
    });
    // The manifest is read back once when it is written, and once more by the recheck.
    let reads = AtomicUsize::new(0);
    let pause = Pause::before(&rig.store, move |call| {
        call.is("GET", ".json") && reads.fetch_add(1, Relaxed) == 1
    });
    rig.settings.namespaces.push(owner.name.clone());
    let direct = std::mem::replace(&mut rig.namespace.client, api.client());
    rig.start();
    rig.namespace.client = direct;

    let make = async {
        let retention = async |change| rig.edit("orders", json!({ "retention": change })).await;
        match edit {
            Edit::Nothing => {}
            Edit::Hold => retention(json!({"holds": [database]})).await,
            Edit::Keep => retention(json!({"keep": 12})).await,
            Edit::Paused => retention(json!({"paused": true})).await,
            Edit::Suspend => rig.edit("orders", json!({"suspend": true})).await,
            Edit::Restore => rig.restore("audit", json!({ "database": database })).await,
            Edit::RevokedGrant => {
                let patch = json!({"spec": {"tenants": null}});
                owner.patch("CouchAccount", "shared", &patch).await.unwrap();
            }
            Edit::LostLease => {
                let patch = json!({"spec": {"holderIdentity": "another"}});
                rig.namespace
                    .patch("Lease", "timebox-timebox", &patch)
                    .await
                    .unwrap();
            }
            Edit::DeletedCollection => rig.namespace.delete(COLLECTION, "orders").await,
        }
        api.proxy.take_log();
    };
    pause.run(make).await;

    // A second uncached read belongs to the next try, so the first has ended.
    let deletes = || rig.proxy.count("DELETE", "");
    let tries = || api.proxy.count("GET", "/timeboxrestores");
    let has_ended =
        async || deletes() > 0 || (edit != Edit::Nothing && tries() > 1) || rig.has_ended();
    until("the retirement to end", has_ended, |&ended| ended).await;
    assert_eq!(deletes(), usize::from(edit == Edit::Nothing), "{edit:?}");
}

/// A box that the budget chose and that has since expired anyway, and the path of its marker.
async fn once_chosen_early(driver: &Driver) -> (Case<'_>, String) {
    let case = due_box(driver).await;
    let path = format!("{}/_local/timebox", case.expired);
    let mut marker = driver.couch.get(&path).await;
    marker["retirement"]["early"] = true.into();
    driver.couch.put(&path, &marker).await;
    (case, path)
}

#[tokio::test]
async fn raising_keep_saves_a_box_that_was_once_chosen_early_but_sealed_as_expired() {
    let driver = Driver::start().await;
    let (mut case, path) = once_chosen_early(&driver).await;
    case.intercept(|step, call| async move {
        match step.is("PUT", ".zst") {
            true => Reply::new(403, "the archive breaks off"),
            false => call.forward().await,
        }
    });
    case.retire().await.unwrap_err();
    assert_eq!(driver.couch.get(&path).await["retirement"]["sealed"], true);

    case.record();
    case.policy.retention.as_mut().unwrap().keep = 12;
    assert!(matches!(case.retire().await, Err(Error::Withdrawn(_))));
    case.pass().await.unwrap();
    assert_eq!(driver.couch.get(&path).await["retirement"]["sealed"], false);
}

#[tokio::test]
async fn raising_keep_just_before_the_seal_saves_a_box_that_the_budget_no_longer_wants() {
    let driver = Driver::start().await;
    let (mut case, path) = once_chosen_early(&driver).await;

    case.policy.retention.as_mut().unwrap().keep = 12;
    assert!(matches!(case.retire().await, Err(Error::Withdrawn(_))));
    assert_eq!(driver.couch.get(&path).await["retirement"]["sealed"], false);
}
