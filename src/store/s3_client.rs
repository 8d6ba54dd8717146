//! Turns settings into an SDK client that works on any S3 store.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation, SharedHttpClient,
    StalledStreamProtectionConfig,
};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};
use tokio::sync::OnceCell;

use super::{Error, S3Settings};

/// Objects in these classes cannot be read back, so no archive could be verified.
const OFFLINE_CLASSES: [&str; 3] = ["GLACIER", "DEEP_ARCHIVE", "ACCELERATED"];
const SHARED_CLIENTS: usize = 64;

pub(super) async fn client(settings: &S3Settings) -> Result<aws_sdk_s3::Client, Error> {
    check(settings)?;
    let mut config = aws_sdk_s3::Config::builder().behavior_version(BehaviorVersion::latest());
    let mut region = settings.region.clone().map(Region::new);
    match &settings.credentials {
        Some(credentials) => {
            let (id, secret, token) = credentials.expose();
            let token = token.map(String::from);
            config =
                config.credentials_provider(Credentials::new(id, secret, token, None, "timebox"));
        }
        None => {
            let ambient = ambient().await;
            config.set_credentials_provider(ambient.credentials_provider());
            region = region.or(ambient.region().cloned());
        }
    }
    let endpoint = settings
        .endpoint
        .as_deref()
        .map(|url| url.trim().trim_end_matches('/'));
    config.set_endpoint_url(endpoint.map(String::from));
    let timeouts =
        TimeoutConfig::builder().connect_timeout(settings.timeout.min(Duration::from_secs(10)));
    let config = config
        .region(region.unwrap_or(Region::from_static("us-east-1")))
        .force_path_style(settings.force_path_style.unwrap_or(endpoint.is_some()))
        .http_client(http_client(settings.ca.as_deref())?)
        // Many stores reject the SDK's checksums. Every upload carries Content-MD5 instead.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
        // `Bucket` retries and times whole exchanges, since the SDK stops at a reply's headers.
        .retry_config(RetryConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        .timeout_config(timeouts.build());
    Ok(aws_sdk_s3::Client::from_conf(config.build()))
}

fn check(settings: &S3Settings) -> Result<(), Error> {
    let invalid = |why: &str| Err(Error::Invalid(why.to_owned()));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if settings.bucket.trim_matches('.').is_empty() || !settings.bucket.chars().all(is_plain) {
        return invalid("the bucket's name is not valid; give the name alone, such as my-archives");
    }
    if let Some(endpoint) = &settings.endpoint {
        let is_usable = url::Url::parse(endpoint.trim()).is_ok_and(|url| {
            let is_bare =
                url.username().is_empty() && url.password().is_none() && url.query().is_none();
            matches!(url.scheme(), "http" | "https") && is_bare
        });
        if !is_usable {
            return invalid(
                "the store's endpoint is not valid; write it like https://s3.example.com, without credentials",
            );
        }
    }
    if let Some(class) = &settings.storage_class
        && OFFLINE_CLASSES.contains(&class.to_uppercase().as_str())
    {
        return invalid(&format!(
            "the storage class {class} is offline, so an archive could not be read back; choose an online class, and move data/ later with a bucket rule"
        ));
    }
    match settings.credentials.as_ref().map(|keys| keys.expose()) {
        Some(("", ..) | (_, "", _)) => invalid("the store's access key id or secret key is empty"),
        _ => Ok(()),
    }
}

/// The process's own identity, looked up at most once and only when a store asks for it.
async fn ambient() -> &'static SdkConfig {
    static AMBIENT: OnceCell<SdkConfig> = OnceCell::const_new();
    AMBIENT
        .get_or_init(|| Box::pin(aws_config::defaults(BehaviorVersion::latest()).load()))
        .await
}

/// One pool of connections for all stores that trust the same certificates. A connection lives
/// on the runtime that opened it, so runtimes do not share.
fn http_client(ca: Option<&[u8]>) -> Result<SharedHttpClient, Error> {
    type Clients = HashMap<(Id, Option<Vec<u8>>), SharedHttpClient>;
    static CLIENTS: LazyLock<Mutex<Clients>> = LazyLock::new(Mutex::default);

    let key = (Handle::current().id(), ca.map(Vec::from));
    let mut clients = CLIENTS.lock();
    if let Some(client) = clients.get(&key) {
        return Ok(client.clone());
    }
    let bad_ca =
        || Error::Invalid("the store's CA holds no valid certificate; give it as PEM".into());
    let mut trust = TrustStore::default();
    if let Some(pem) = ca {
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
        // The SDK panics on a certificate that it cannot parse.
        let roots = reqwest::Certificate::from_pem_bundle(pem).ok();
        let roots = roots.filter(|roots| !roots.is_empty()).ok_or_else(bad_ca)?;
        reqwest::Client::builder()
            .tls_certs_only(roots)
            .build()
            .map_err(|_| bad_ca())?;
        trust = trust.with_pem_certificate(pem);
    }
    let tls = TlsContext::builder()
        .with_trust_store(trust)
        .build()
        .map_err(|_| bad_ca())?;
    // The builder's own `build_https` ignores HTTPS_PROXY.
    let client = Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector
            .tls_provider(Provider::Rustls(CryptoMode::AwsLc))
            .tls_context(tls.clone())
            .build()
    });
    if clients.len() >= SHARED_CLIENTS {
        clients.clear();
    }
    clients.insert(key, client.clone());
    Ok(client)
}
