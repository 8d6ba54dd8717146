//! The flags and variables that say where archives are, and which of them a command means.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::collection::{Collection, CollectionArgs};
use super::values::{DEFAULT_TIMEOUT, interval};
use crate::archive::Selector;
use crate::calendar::is_database_name;
use crate::store::{S3Credentials, S3Settings, Store};

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub struct StoreArgs {
    /// An S3 store other than AWS [default: AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    endpoint_url: Option<String>,
    /// The bucket's region [default: AWS_REGION, AWS_DEFAULT_REGION, the profile's, us-east-1]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// Whether the bucket goes in the path, not the host name [default: true with an endpoint]
    #[arg(long, value_name = "BOOL")]
    force_path_style: Option<bool>,
    /// A PEM file of certificates to trust for the store [default: AWS_CA_BUNDLE]
    #[arg(long, value_name = "FILE")]
    store_ca_file: Option<PathBuf>,
    /// How long the store may stay silent during a request
    #[arg(long, default_value = DEFAULT_TIMEOUT, value_name = "DURATION", value_parser = interval)]
    store_timeout: Duration,
}

/// Where a command reads archives.
#[derive(clap::Args)]
pub struct SourceArgs {
    /// Where the archives are: s3://BUCKET/PREFIX, or a directory [default: the collection's]
    #[arg(long, value_name = "LOCATION")]
    from: Option<String>,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    pub collection: CollectionArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Choosing among the archives of one name")]
pub struct SelectArgs {
    /// Only this archive, even if another supersedes it; `timebox ls` shows the ids
    #[arg(long, value_name = "ID")]
    archive: Option<String>,
    /// Only those of the server with this URL or uuid
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Only those of this collection, as NAMESPACE/NAME or INSTANCE/NAMESPACE/NAME
    #[arg(long, value_name = "OWNER")]
    owner: Option<String>,
}

impl From<SelectArgs> for Selector {
    fn from(
        SelectArgs {
            archive,
            server,
            owner,
        }: SelectArgs,
    ) -> Self {
        Self {
            server,
            owner,
            archive,
        }
    }
}

/// For clap. CouchDB's own databases, such as `_users`, can be archived too.
pub fn database_name(text: &str) -> Result<String, &'static str> {
    match is_database_name(text.strip_prefix('_').unwrap_or(text)) {
        true => Ok(text.to_owned()),
        false => Err(
            "a database's name starts with a lower-case letter, and has only those, digits and _$()+-/",
        ),
    }
}

impl SourceArgs {
    pub async fn open(&self) -> Result<(Store, Option<Collection>)> {
        let collection = self.collection.load().await?;
        let store = match (&self.from, &collection) {
            (Some(from), _) => {
                // An absent directory would pass for an empty one.
                ensure!(
                    from.contains("://") || Path::new(from).is_dir(),
                    "{from} is not a directory; give a directory of archives, or s3://BUCKET/PREFIX"
                );
                self.store.open(from, |_| {}).await?
            }
            (None, Some(collection)) => collection.store().await?,
            (None, None) => bail!("no location is named; give --from or --collection"),
        };
        Ok((store, collection))
    }
}

impl StoreArgs {
    pub async fn open(
        &self,
        location: &str,
        adjust: impl FnOnce(&mut S3Settings),
    ) -> Result<Store> {
        let path = match location.split_once("://") {
            Some(("s3", path)) => path,
            None if !location.is_empty() && !location.starts_with("s3:") => {
                return Ok(Store::directory(location));
            }
            _ => bail!(
                "a location is s3://BUCKET/PREFIX or a directory; for a store other than AWS, also set AWS_ENDPOINT_URL"
            ),
        };
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        let endpoint = self
            .endpoint_url
            .clone()
            .or(variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]));
        let region = self
            .region
            .clone()
            .or(variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]));
        let ca_file = self
            .store_ca_file
            .clone()
            .or(variable(&["AWS_CA_BUNDLE"]).map(Into::into));
        let read = |file| {
            std::fs::read(&file)
                .with_context(|| format!("cannot read {}", Path::new(&file).display()))
        };
        let mut settings = S3Settings {
            // Without either, the SDK has to look for the region, and finds the same keys.
            credentials: credentials().filter(|_| endpoint.is_some() || region.is_some()),
            endpoint,
            region,
            force_path_style: self.force_path_style,
            ca: ca_file.map(read).transpose()?,
            timeout: self.store_timeout,
            ..S3Settings::new(bucket, prefix)
        };
        adjust(&mut settings);
        Ok(Store::s3(settings).await?)
    }
}

fn credentials() -> Option<S3Credentials> {
    Some(S3Credentials {
        access_key_id: variable(&["AWS_ACCESS_KEY_ID"])?,
        secret_access_key: variable(&["AWS_SECRET_ACCESS_KEY"])?.into(),
        session_token: variable(&["AWS_SESSION_TOKEN"]).map(Into::into),
    })
}

/// The first of `names` that is set to something.
fn variable(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| std::env::var(name).ok());
    values
        .map(|value| value.trim().to_owned())
        .find(|value| !value.is_empty())
}
