//! Where a server is, and how to reach it.

use std::time::Duration;

use url::Url;

use super::{Credentials, Error, Limits};

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Without credentials; see [`parse_url`].
    pub url: Url,
    pub credentials: Credentials,
    /// PEM certificates to trust besides the system's.
    pub ca: Option<Vec<u8>>,
    /// A rate left unset is a fifth of the capacity on Cloudant, and unlimited elsewhere.
    pub limits: Limits,
    /// How long the server may stay silent during a request.
    pub timeout: Duration,
}

impl Settings {
    pub fn new(url: Url, credentials: Credentials) -> Self {
        let timeout = Duration::from_secs(60);
        Self {
            url,
            credentials,
            ca: None,
            limits: Limits::default(),
            timeout,
        }
    }

    /// It follows no redirect, and takes its proxy from `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    pub(super) fn http_client(&self) -> Result<reqwest::Client, Error> {
        let bad_ca = || Error::Invalid("the CA holds no valid certificate; give it as PEM".into());
        let roots = match &self.ca {
            Some(pem) => {
                reqwest::Certificate::from_pem_bundle(pem.strip_prefix(BOM).unwrap_or(pem))
                    .ok()
                    .filter(|roots| !roots.is_empty())
                    .ok_or_else(bad_ca)?
            }
            None => Vec::new(),
        };
        reqwest::Client::builder()
            .user_agent(concat!("timebox/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(self.timeout.min(Duration::from_secs(10)))
            .tls_certs_merge(roots)
            .build()
            .map_err(|error| Error::unreachable("setting up TLS", error))
    }
}

/// Splits a server's URL from the credentials in it. Errors never repeat the text.
pub fn parse_url(text: &str) -> Result<(Url, Credentials), Error> {
    let invalid = |why: &str| {
        Error::Invalid(format!(
            "the server's URL {why}; write it like https://couchdb.example:6984, and percent-encode any special characters in a password"
        ))
    };
    let mut url = Url::parse(text.trim()).map_err(|e| invalid(&format!("is not valid ({e})")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(invalid("must start with http:// or https://"));
    }
    if url.query().is_some() || url.fragment().is_some() || url.path().contains('@') {
        return Err(invalid("must not have ?, # or @ after the host"));
    }
    let decode = |text| {
        percent_encoding::percent_decode_str(text)
            .decode_utf8_lossy()
            .into_owned()
    };
    let credentials = match (url.username(), url.password()) {
        ("", None) => Credentials::Anonymous,
        (username, password) => Credentials::Basic {
            username: decode(username),
            password: decode(password.unwrap_or_default()).into(),
        },
    };
    let _ = url.set_username("");
    let _ = url.set_password(None);
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(&path);
    Ok((url, credentials))
}
