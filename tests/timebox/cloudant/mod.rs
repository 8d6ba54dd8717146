//! Cloudant, signing in, the way to the server, tenants and secrets.
//!
//! No test reaches IBM. `profile` makes the real CouchDB behave as IBM documents Cloudant.

mod iam;
mod plans;
mod profile;
mod quota;
mod secrets;
mod sign_in;
mod stores;
mod tenants;
mod transport;

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::watch;

use crate::rig::Rig;
use profile::{Cloudant, Profile};

const TODAY: &str = "2025-06-15";
const OLD: &str = "orders_2025_01";

/// A rig whose server is Cloudant, and whose account signs in with an API key.
async fn on_cloudant(profile: Profile) -> (Rig, Cloudant) {
    let rig = Rig::at(TODAY).await;
    let cloudant = Cloudant::before(&rig.couch, &rig.proxy, profile).await;
    let key = [("apikey", iam::API_KEY)];
    rig.namespace.secret("cloudant", &key).await;
    rig.account(json!({"auth": cloudant.iam.api_key_auth()}))
        .await;
    (rig, cloudant)
}

/// Waits for the `Ready` condition to have this reason under the latest spec, and returns the status.
async fn ready_reason(
    namespace: &crate::support::Namespace,
    kind: &str,
    name: &str,
    reason: &str,
) -> Value {
    let object = namespace.wait_for(kind, name, |object| {
        object["status"]["observedGeneration"] == object["metadata"]["generation"]
            && crate::support::condition(object, "Ready")["reason"] == reason
    });
    object.await["status"].take()
}

/// Holds requests in a proxy's hook until the test opens it.
#[derive(Clone, Default)]
struct Gate {
    reached: Arc<watch::Sender<bool>>,
    open: Arc<watch::Sender<bool>>,
}

impl Gate {
    async fn pass(&self) {
        self.reached.send_replace(true);
        let _ = self.open.subscribe().wait_for(|&open| open).await;
    }

    async fn reached(&self) {
        crate::support::until("a held request", async || *self.reached.borrow(), |&it| it).await;
    }

    fn open(&self) {
        self.open.send_replace(true);
    }
}
