//! Exchanges an API key or a pod's token for an IBM Cloud IAM token.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, Method};
use secrecy::ExposeSecret;
use serde_json::Value;
use url::Url;

use super::reply::read_bounded;
use super::{Credentials, Error, Refusal, trace};
use crate::quote::quote;

pub const IAM_TOKEN_URL: &str = "https://iam.cloud.ibm.com/identity/token";
const TIMEOUT: Duration = Duration::from_secs(30);
const REPLY_LIMIT: usize = 1 << 20;
const USUAL_LIFE: Duration = Duration::from_secs(3600);
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// As in IBM's own clients.
const RENEWAL_SHARE: f32 = 0.8;

#[derive(Clone, Debug)]
pub(super) struct Token {
    pub header: HeaderValue,
    pub renew_at: Instant,
    pub expires_at: Instant,
}

pub(super) async fn token(
    http: &reqwest::Client,
    credentials: &Credentials,
) -> Result<Token, Error> {
    match credentials {
        Credentials::IamKey { key, token_url } => {
            let fields = [
                ("grant_type", "urn:ibm:params:oauth:grant-type:apikey"),
                ("response_type", "cloud_iam"),
            ];
            ask(http, token_url, fields, ("apikey", key.expose_secret())).await
        }
        Credentials::TrustedProfile {
            profile_id,
            token_files,
            token_url,
        } => {
            let fields = [
                ("grant_type", "urn:ibm:params:oauth:grant-type:cr-token"),
                ("profile_id", profile_id.as_str()),
            ];
            let pod_token = read_pod_token(token_files).await?;
            ask(http, token_url, fields, ("cr_token", pod_token.trim())).await
        }
        _ => Err(Error::StaleCredentials("the way to sign in changed".into())),
    }
}

async fn ask(
    http: &reqwest::Client,
    url: &Url,
    fields: [(&str, &str); 2],
    (secret_name, secret): (&str, &str),
) -> Result<Token, Error> {
    let form = |secret| [fields[0], fields[1], (secret_name, secret)];
    let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("application/json"))]);
    // A token service behind a gateway may have a password in its URL.
    let mut shown_url = url.clone();
    let _ = shown_url.set_password(None);
    let shown = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(form("REDACTED"))
        .finish();
    trace::request(&Method::POST, &shown_url, &headers, Some(shown.as_bytes()));

    let request = format!("POST {shown_url}");
    let asked = Instant::now();
    let sent = http.post(url.clone()).headers(headers).form(&form(secret));
    let response = sent.timeout(TIMEOUT).send().await;
    let mut response = response.map_err(|error| Error::unreachable(&request, error))?;
    let status = response.status();
    let id = response.headers().get("transaction-id");
    let request_id = id
        .and_then(|id| id.to_str().ok())
        .map(|id| quote(id, &[secret]));
    trace::reply(&request, status, asked.elapsed(), request_id.as_deref());
    let body = read_bounded(&mut response, REPLY_LIMIT, TIMEOUT, &request).await?;
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();

    let token = answer["access_token"]
        .as_str()
        .filter(|token| !token.is_empty());
    let header = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
    if let Some(mut header) = header.filter(|_| status.is_success()) {
        header.set_sensitive(true);
        let life = answer["expires_in"].as_u64().map(Duration::from_secs);
        let life = life.unwrap_or(USUAL_LIFE).min(LONGEST_LIFE);
        return Ok(Token {
            header,
            renew_at: asked + life.mul_f32(RENEWAL_SHARE),
            expires_at: asked + life,
        });
    }
    let text = |field: &str, default| quote(answer[field].as_str().unwrap_or(default), &[secret]);
    let refusal = Refusal {
        method: Method::POST,
        path: shown_url.to_string(),
        status,
        error: text("errorCode", ""),
        reason: text(
            "errorMessage",
            "the reply holds no token; check the token URL",
        ),
        request_id,
        retry_after: None,
    };
    // Never `Refused`, which callers would take for the database's answer to their own request.
    Err(match status.as_u16() {
        400..=403 => Error::Unauthorized(refusal.to_string()),
        _ => Error::Unreachable {
            request: "getting an IAM token".into(),
            cause: refusal.to_string(),
        },
    })
}

/// Read for each exchange, because the kubelet rotates it.
async fn read_pod_token(files: &[PathBuf]) -> Result<String, Error> {
    for file in files {
        if let Ok(token) = tokio::fs::read_to_string(file).await {
            return Ok(token);
        }
    }
    Err(Error::Invalid(format!(
        "a trusted profile needs a projected service account token, and none of {files:?} can be read; mount one there"
    )))
}
