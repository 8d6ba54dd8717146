//! The three stages of a box's life: how each starts, and what must be true when it has ended.

use serde_json::{Value, json};
use timebox::lifecycle::restore::Restoration;
use timebox::marker::Pin;
use timebox::progress::Progress;

use super::driver::{Case, Driver, Step};
use super::kept::Kept;

#[derive(Clone, Debug)]
pub enum Stage {
    /// Adopts an old box, starts its grace period, and makes the current one from it.
    Provision,
    Retirement,
    /// Brings back this database's archive, under the case's own name.
    Restore {
        archived: String,
    },
}

/// One of everything that an archive must keep.
fn leaves() -> Vec<Value> {
    let second = |hash: &str| json!({"start": 2, "ids": [hash, "a"]});
    vec![
        json!({"_id": "p:plain", "_rev": "1-a", "total": 1}),
        json!({"_id": "p:spare", "_rev": "1-a", "total": 2}),
        json!({"_id": "p:conflict", "_rev": "2-b", "_revisions": second("b"), "side": "left"}),
        json!({"_id": "p:conflict", "_rev": "2-c", "_revisions": second("c"), "side": "right"}),
        json!({"_id": "p:gone", "_rev": "2-d", "_revisions": second("d"), "_deleted": true, "why": "void"}),
        json!({"_id": "p:scan", "_rev": "1-a", "_attachments": {"a": {"content_type": "image/png", "data": "AAEC"}}}),
        json!({"_id": "_design/app", "_rev": "1-a", "version": 7}),
    ]
}

fn local() -> Value {
    json!({"_id": "_local/settings", "theme": "dark"})
}

pub fn security() -> Value {
    json!({"members": {"roles": ["billing"]}})
}

/// A seeded box whose grace period has run.
pub async fn due_box(driver: &Driver) -> Case<'_> {
    let case = driver.case();
    case.seed("q=1").await;
    case.pass().await.unwrap();
    case
}

impl Case<'_> {
    /// The expired box, as somebody else made it. `options` is the query that creates it.
    pub async fn seed(&self, options: &str) {
        let (couch, name) = (&self.driver.couch, &self.expired);
        couch.create(&format!("{name}?{options}")).await;
        let batch = json!({"new_edits": false, "docs": leaves()});
        // On a cluster, a copy that took them late would look like a write in the grace period.
        couch.post(&format!("{name}/_bulk_docs?w=3"), &batch).await;
        couch.post(name, &local()).await;
        couch.put(&format!("{name}/_security"), &security()).await;
    }

    /// Marks the expired box as ours and quiet, which is cheaper than a pass.
    pub async fn make_due(&self) {
        let (couch, name) = (&self.driver.couch, &self.expired);
        let (since, info) = ("2025-06-01T00:00:00Z", couch.get(name).await);
        let quiet = json!({"since": since, "sinceByServer": since, "seq": info["update_seq"]});
        let marker =
            json!({"owner": self.policy.owner, "id": name, "retirement": {"quiet": quiet}});
        couch.put(&format!("{name}/_local/timebox"), &marker).await;
    }

    pub async fn kept(&self) -> Kept {
        Kept::read(&self.driver.bucket, &self.expired).await
    }

    /// Fails unless the bucket holds all that was seeded.
    pub async fn assert_archived(&self) -> Kept {
        let kept = self.kept().await;
        for document in leaves().into_iter().chain([local()]) {
            assert!(kept.holds(&document), "{} lost {document}", self.expired);
        }
        assert_eq!(kept.security(), security(), "{}", self.expired);
        kept
    }

    pub async fn assert_seeded(&self) {
        let (couch, name) = (&self.driver.couch, &self.expired);
        let mut live = Kept::default();
        live.add_live(couch, name).await;
        assert_eq!(live.len(), leaves().len(), "{name}");
        for document in leaves() {
            assert!(live.holds(&document), "{name} lacks {document}");
        }
        assert_eq!(
            couch.get(&format!("{name}/_local/settings")).await["theme"],
            "dark"
        );
        assert_eq!(
            couch.get(&format!("{name}/_security")).await,
            security(),
            "{name}"
        );
    }

    /// Keeps the server small.
    pub async fn clear(&self) {
        for name in [&self.expired, &self.current] {
            self.driver.couch.send("DELETE", name, None).await;
        }
    }
}

impl Stage {
    /// A restore of a box that `case` retires for the purpose.
    pub async fn restore_of(case: Case<'_>) -> Self {
        Self::Retirement.set_up(&case).await;
        case.retire().await.unwrap();
        Self::Restore {
            archived: case.expired,
        }
    }

    pub async fn set_up(&self, case: &Case<'_>) {
        case.record();
        if !matches!(self, Self::Restore { .. }) {
            case.seed("q=1").await;
        }
        if matches!(self, Self::Retirement) {
            case.make_due().await;
        }
    }

    pub async fn attempt(&self, case: &Case<'_>) -> anyhow::Result<()> {
        match self {
            Self::Provision => case.pass().await?,
            Self::Retirement => case.retire().await?,
            Self::Restore { archived } => {
                let found =
                    Restoration::find(&case.driver.store, archived, Default::default()).await?;
                let db = case.driver.client.database(&case.expired);
                let owner = Some(case.policy.owner.clone());
                found
                    .run(&db, owner, Pin::Cli, &Progress::default())
                    .await?;
            }
        }
        Ok(())
    }

    /// Every request of a run in which nothing goes wrong.
    pub async fn sample(&self, case: &mut Case<'_>) -> Vec<Step> {
        loop {
            self.set_up(case).await;
            let steps = case.record();
            self.attempt(case).await.unwrap();
            let steps = steps.lock().clone();
            // Now and then a seal has to be written twice, which other runs would not repeat.
            let is_second_probe = |step: &Step| step.is("POST", "/_bulk_docs") && step.repeat > 0;
            if !matches!(self, Self::Retirement) || !steps.iter().any(is_second_probe) {
                return steps;
            }
            let retention = case.policy.retention.take();
            *case = case.driver.case();
            case.policy.retention = retention;
        }
    }

    /// A sample whose end is checked too.
    pub async fn steps(&self, mut case: Case<'_>) -> Vec<Step> {
        let steps = self.sample(&mut case).await;
        self.finish(&case, &steps).await;
        steps
    }

    /// Starts afresh after a try that made `steps`, and checks where that ends.
    pub async fn finish(&self, case: &Case<'_>, steps: &[Step]) {
        let (couch, later) = (&case.driver.couch, case.record());
        let marker = async |name: &str| couch.try_get(&format!("{name}/_local/timebox")).await;
        let assert_provisioned = async || {
            let current = &case.current;
            let design = couch.try_get(&format!("{current}/_design/app")).await;
            assert_eq!(design.unwrap_or_default()["version"], 7, "{current}");
            assert_eq!(couch.get(&format!("{current}/_security")).await, security());
        };
        match self {
            Self::Provision => {
                // A box that says it is complete is published, so that must never be said early.
                let first = marker(&case.current).await.unwrap_or_default();
                if first["provisioning"]["complete"] == true {
                    assert_provisioned().await;
                }
                self.repeat(case).await;
                assert_provisioned().await;
                let last = marker(&case.current).await.unwrap();
                assert_eq!(last["provisioning"]["complete"], true, "{}", case.current);
                case.assert_seeded().await;
            }
            Self::Retirement => {
                case.finish_retiring().await;
                case.assert_archived().await;
            }
            Self::Restore { .. } => {
                self.repeat(case).await;
                case.assert_seeded().await;
                let last = marker(&case.expired).await.unwrap();
                assert_eq!(last["restore"]["complete"], true, "{}", case.expired);
                assert_eq!(last["pin"]["by"], "cli", "{}", case.expired);
            }
        }
        let all = [steps, &later.lock()].concat();
        self.assert_kept_to_its_own(&all);
        case.clear().await;
    }

    async fn repeat(&self, case: &Case<'_>) {
        // A request of the try before may still land, and spoil one more.
        if self.attempt(case).await.is_err() {
            let outcome = self.attempt(case).await;
            outcome.unwrap_or_else(|error| panic!("{}: {error}", case.prefix));
        }
    }

    /// The server holds other cases' boxes all the while.
    fn assert_kept_to_its_own(&self, steps: &[Step]) {
        for (at, step) in steps.iter().enumerate() {
            if step.is("DELETE", "") {
                assert!(matches!(self, Self::Retirement) && step.is("DELETE", " /PREFIX_2025_01"));
                assert!(
                    steps[at - 1].is("GET", "/_changes"),
                    "no recheck in {steps:#?}"
                );
            } else if step.is_write() && !step.is_store {
                assert!(step.request.contains(" /PREFIX_"), "{step:?}");
            }
        }
    }
}
