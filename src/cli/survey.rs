//! What `plan`, `provision` and `status` first find out about collections.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use itertools::Itertools;

use super::collection::{Collection, CollectionArgs, FileArgs};
use crate::api::S3Spec;
use crate::couch::Couch;
use crate::lifecycle::Observer;
use crate::plan::{Circumstances, Now};

#[derive(clap::Args)]
#[command(next_help_heading = "Collection")]
pub struct AccountArgs {
    /// Only the collections of this CouchAccount, as NAME or NAMESPACE/NAME
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
}

/// Collections that share a budget. Never empty.
pub struct Group {
    /// The account's `namespace/name`.
    pub account: String,
    pub collections: Vec<Collection>,
}

impl AccountArgs {
    /// The chosen collections in the files, each with all others of its account.
    pub fn groups(&self, args: &CollectionArgs, files: &FileArgs) -> Result<Vec<Group>> {
        let mut by_account = BTreeMap::<_, Vec<_>>::new();
        for collection in args.read_files(files)? {
            let key = collection.resource.account_key();
            by_account.entry(key).or_default().push(collection);
        }
        let mut groups = Vec::new();
        for ((namespace, name), collections) in by_account {
            let account = format!("{namespace}/{name}");
            let is_named = self
                .account
                .iter()
                .all(|it| [&name, &account].contains(&it));
            if is_named && collections.iter().any(|it| args.chooses(it)) {
                refuse_rivals(&collections)?;
                groups.push(Group {
                    account,
                    collections,
                });
            }
        }
        if groups.is_empty() {
            bail!("no collection in the files matches --account, --collection and -n");
        }
        Ok(groups)
    }
}

/// One `--url` can stand for only one account.
pub fn only_one(groups: &[Group]) -> Result<&Group> {
    match groups {
        [group] => Ok(group),
        _ => bail!(
            "the files use several accounts; say with --account which one the server is: {}",
            groups.iter().map(|group| &group.account).join(", ")
        ),
    }
}

fn refuse_rivals(collections: &[Collection]) -> Result<()> {
    for (at, one) in collections.iter().enumerate() {
        let overlaps = |other: &&Collection| other.policy.calendar.overlaps(&one.policy.calendar);
        if let Some(other) = collections[..at].iter().find(overlaps) {
            bail!(
                "collections {} and {} claim the same database names; give one another prefix",
                other.title(),
                one.title()
            );
        }
    }
    Ok(())
}

/// A collection's boxes, and what else decides their fate.
pub struct Survey {
    pub observer: Observer,
    pub circumstances: Circumstances,
}

impl Survey {
    /// Of a server that holds none of its boxes.
    pub fn empty(now: Now) -> Self {
        Self {
            observer: Observer::default(),
            circumstances: Circumstances::at(now),
        }
    }

    /// `names` is every database on the server. This only reads.
    pub async fn take(
        collection: &Collection,
        couch: &Couch,
        names: &BTreeSet<String>,
        now: Now,
    ) -> Result<Self> {
        let calendar = &collection.policy.calendar;
        let mut survey = Self::empty(now);
        let current = calendar.slot_at(now.operator);
        let observer = &mut survey.observer;
        observer.observe(couch, calendar, names, current).await?;
        let bucket = collection.resource.s3().map(S3Spec::settings).transpose()?;
        survey.circumstances.archive = bucket.map(|bucket| bucket.location());
        for restore in collection.restores().await? {
            if restore.ends_at()?.is_none_or(|end| now.operator < end) {
                survey.circumstances.restores.insert(restore.spec.database);
            }
        }
        Ok(survey)
    }
}

/// The time by this machine's clock and by the server's.
pub async fn now(couch: &Couch) -> Result<Now> {
    Ok(Now {
        server: couch.time().await?,
        operator: chrono::Utc::now(),
    })
}
