//! The flags and variables that say which server a command works on.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use url::Url;

use super::values::{DEFAULT_TIMEOUT, interval};
use crate::couch::{self, Couch, Credentials, IAM_TOKEN_URL, Limits, Rates, Settings};

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The server, as https://USER:PASSWORD@HOST:PORT. For IAM, set CLOUDANT_IAM_API_KEY
    /// [default: the account's with --collection, else COUCH_URL]
    #[arg(long)]
    url: Option<String>,
    /// Where to exchange CLOUDANT_IAM_API_KEY for a token
    #[arg(long, env = "CLOUDANT_IAM_TOKEN_URL", default_value = IAM_TOKEN_URL, value_name = "URL")]
    iam_token_url: Url,
    /// A PEM file of certificates to trust for the server, besides the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Bulk requests in flight [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64))]
    concurrency: Option<u32>,
    /// Documents read a second [default: 20% of the capacity on Cloudant, else unlimited]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    reads_per_second: Option<u32>,
    /// Documents written a second [default: as for reads]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    writes_per_second: Option<u32>,
    /// Global queries a second [default: as for reads]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    queries_per_second: Option<u32>,
    /// How long the server may stay silent during a request
    #[arg(long, default_value = DEFAULT_TIMEOUT, value_name = "DURATION", value_parser = interval)]
    request_timeout: Duration,
}

impl ServerArgs {
    /// Whether `--url` or `COUCH_URL` names a server.
    pub fn is_given(&self) -> bool {
        self.url().is_some()
    }

    /// Whether `--url` itself does.
    pub fn is_explicit(&self) -> bool {
        self.url.is_some()
    }

    fn url(&self) -> Option<String> {
        let url = self.url.clone().or(std::env::var("COUCH_URL").ok());
        url.filter(|url| !url.trim().is_empty())
    }

    pub async fn connect(&self) -> Result<Couch> {
        Ok(Couch::connect(self.settings()?).await?)
    }

    pub fn settings(&self) -> Result<Settings> {
        let url = self.url();
        let url =
            url.context("no server is named; give --url or --collection, or set COUCH_URL")?;
        let (url, in_url) = couch::parse_url(&url)?;
        let key = std::env::var("CLOUDANT_IAM_API_KEY").unwrap_or_default();
        let credentials = match key.trim() {
            "" => in_url,
            key => Credentials::IamKey {
                key: key.into(),
                token_url: self.iam_token_url.clone(),
            },
        };
        self.adjust(Settings::new(url, credentials))
    }

    /// Lays the flags other than the URL over `settings`.
    pub fn adjust(&self, settings: Settings) -> Result<Settings> {
        let read = |file: &PathBuf| {
            std::fs::read(file).with_context(|| format!("cannot read --ca-file {}", file.display()))
        };
        let rates = Rates {
            reads: self.reads_per_second,
            writes: self.writes_per_second,
            queries: self.queries_per_second,
        };
        Ok(Settings {
            ca: self.ca_file.as_ref().map(read).transpose()?.or(settings.ca),
            limits: Limits {
                concurrency: self.concurrency.unwrap_or(settings.limits.concurrency),
                rates: rates.or(settings.limits.rates),
            },
            timeout: self.request_timeout,
            ..settings
        })
    }
}
