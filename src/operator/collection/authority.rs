//! Answers "may this box still be retired?" from uncached reads.

use std::sync::Arc;

use kube::api::{DynamicObject, ListParams};

use super::jobs::Assignment;
use crate::couch::parse_url;
use crate::lifecycle::{Authority, Error, Mandate};
use crate::operator::problem::{Problem, kubernetes};
use crate::operator::world::{Account, Collection, Entry, Key, Kind, Restore};

impl Authority for Assignment {
    async fn mandate(&self) -> Result<Mandate, Error> {
        let context = &self.context;
        if let Some(outdated) = context.read_outdated_crds().await.map_err(unconfirmed)? {
            return Err(withdrawn(outdated));
        }
        let key = &self.collection.key;
        let restores = Restore::api(&context.client, &key.namespace);
        let everything = ListParams::default();
        let (leads, account, collection, restores) = tokio::join!(
            context.leadership.confirm(),
            self.live::<Account>(&self.collection.account),
            self.live::<Collection>(key),
            kubernetes("list the TimeBoxRestores", restores.list(&everything)),
        );
        if !leads.map_err(unconfirmed)? {
            return Err(withdrawn("this process no longer leads"));
        }
        let ((_, account), (object, collection)) = (account?, collection?);
        let url = parse_url(&account.0.spec.url).map_err(withdrawn)?.0;
        let is_the_same = object.metadata.uid == self.uid
            && collection.account == self.collection.account
            && collection.object.s3() == self.collection.object.s3()
            && url == *self.connection.couch.url();
        if !is_the_same {
            return Err(withdrawn(
                "the collection was replaced, or its server or archive changed",
            ));
        }
        if collection.policy.suspend {
            return Err(withdrawn("the collection is suspended"));
        }
        account.0.admit(&collection.policy).map_err(withdrawn)?;

        let (now, instance) = (context.now(), &context.settings.instance);
        let restores = restores
            .map_err(unconfirmed)?
            .into_iter()
            .map(|raw| Entry::<Restore>::new(raw, instance, Arc::default()));
        let restores = restores
            .filter_map(|restore| restore.keeps(key, now).map(String::from))
            .collect();
        Ok(Mandate {
            policy: collection.policy,
            restores,
        })
    }

    fn leads(&self) -> bool {
        self.context.leadership.holds()
    }
}

impl Assignment {
    async fn live<K: Kind>(&self, key: &Key) -> Result<(DynamicObject, K), Error> {
        let what = format!("{} {key}", K::resource().kind);
        let api = K::api(&self.context.client, &key.namespace);
        let object = kubernetes(&format!("read {what}"), api.get_opt(&key.name))
            .await
            .map_err(unconfirmed)?;
        let object = object.filter(|object| object.metadata.deletion_timestamp.is_none());
        let object = object.ok_or_else(|| withdrawn(format!("{what} was deleted")))?;
        let spec = K::parse(&object, &self.context.settings.instance).map_err(withdrawn)?;
        Ok((object, spec))
    }
}

fn withdrawn(why: impl ToString) -> Error {
    Error::Withdrawn(why.to_string())
}

fn unconfirmed(problem: Problem) -> Error {
    Error::Unconfirmed(problem.message)
}
