use anyhow::{Result, bail};
use chrono::Utc;
use serde_json::json;

use super::collection::{self, CollectionArgs};
use super::connect::ServerArgs;
use super::location::{StoreArgs, database_name};
use super::ls;
use super::output::{OutputArgs, with_progress};
use crate::archive::{self, Options};
use crate::store::{Encryption, LockMode, ObjectLock, S3Settings};

/// Archive a database and read the archive back; the database is not changed
///
/// An interrupted run carries on where it stopped. If the location already holds an archive of
/// the database as it is now, that one is verified and no other is written.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  timebox archive --db orders_2025_03 --to s3://archives/couchdb"
)]
pub struct Args {
    /// The database to archive
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: String,
    /// Where to put it: s3://BUCKET/PREFIX, or a directory [default: the collection's]
    #[arg(long, value_name = "LOCATION")]
    to: Option<String>,
    /// Also compare every body with a second read of the database
    #[arg(long)]
    compare: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    upload: UploadArgs,
    #[command(flatten)]
    collection: CollectionArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Uploads to S3")]
struct UploadArgs {
    /// The storage class of the data, such as STANDARD_IA
    #[arg(long, value_name = "CLASS", requires = "to")]
    storage_class: Option<String>,
    /// Server-side encryption
    #[arg(long, value_parser = ["AES256", "aws:kms"], value_name = "KIND", requires = "to")]
    sse: Option<String>,
    /// The KMS key to encrypt with; implies --sse aws:kms
    #[arg(long, value_name = "ID", requires = "to")]
    sse_kms_key_id: Option<String>,
    /// Lock every object for this long, such as 365d, in governance mode
    #[arg(long, value_name = "DURATION", requires = "to")]
    lock_for: Option<humantime::Duration>,
    /// Lock in compliance mode, which nobody can lift
    #[arg(long, requires = "lock_for")]
    lock_compliance: bool,
}

impl UploadArgs {
    fn apply(self, settings: &mut S3Settings) {
        settings.storage_class = self.storage_class;
        settings.server_side_encryption = match (self.sse.as_deref(), self.sse_kms_key_id) {
            (None, None) => None,
            (Some("AES256"), None) => Some(Encryption::Aes256),
            (_, key_id) => Some(Encryption::Kms { key_id }),
        };
        settings.object_lock = self.lock_for.map(|duration| ObjectLock {
            mode: if self.lock_compliance {
                LockMode::Compliance
            } else {
                LockMode::Governance
            },
            retain_for: duration.into(),
        });
    }

    fn protects(&self) -> bool {
        self.sse.is_some() || self.sse_kms_key_id.is_some() || self.lock_for.is_some()
    }
}

pub async fn run(args: Args) -> Result<()> {
    let collection = args.collection.load().await?;
    let store = match (&args.to, &collection) {
        (Some(to), _) if args.upload.protects() && !to.starts_with("s3://") => {
            bail!(
                "a directory has no encryption or locks; archive to s3://, or leave those flags out"
            )
        }
        (Some(to), _) => {
            args.store
                .open(to, |settings| args.upload.apply(settings))
                .await?
        }
        (None, Some(collection)) => collection.store().await?,
        (None, None) => bail!("no location is named; give --to or --collection"),
    };
    let db = collection::connect(collection.as_ref(), &args.server)
        .await?
        .database(&args.db);
    let calendar = collection
        .as_ref()
        .map(|collection| &collection.policy.calendar);
    let period = calendar.and_then(|it| {
        it.parse(&args.db)
            .map(|slot| (it.start(slot), it.end(slot)))
    });
    let options = Options {
        period,
        compare: args.compare,
        now: Utc::now(),
    };
    let verified =
        with_progress(async |progress| archive::ensure(&db, &store, options, progress).await)
            .await?;

    let manifest = verified.manifest();
    for omission in &manifest.omissions {
        tracing::warn!("the server refuses to show {omission}, so the archive lacks that");
    }
    let mut result = ls::summary(manifest);
    result["location"] = json!(store.to_string());
    result["reused"] = json!(verified.is_reused());
    args.output.print(&result, || {
        let done = if verified.is_reused() {
            "was already archived"
        } else {
            "is archived"
        };
        format!(
            "{} {done} in {store}, and verified: {}",
            args.db,
            ls::describe(manifest)
        )
    })
}
