//! Turns credentials into an `Authorization` header, without locking the user out.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use super::Error;
use super::request::read_bounded;

pub const IAM_TOKEN_URL: &str = "https://iam.cloud.ibm.com/identity/token";
/// CouchDB 3.4 locks a user out after five failed logins in five minutes. This allows four.
const LOGIN_COOL_DOWN: Duration = Duration::from_secs(90);
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const TOKEN_REPLY_LIMIT: usize = 1 << 20;
const LONGEST_TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Default)]
pub enum Credentials {
    #[default]
    Anonymous,
    Basic {
        username: String,
        password: SecretString,
    },
    IamKey {
        key: SecretString,
        token_url: Url,
    },
    /// The first of `token_files` that exists holds the pod's compute resource token.
    TrustedProfile {
        profile_id: String,
        token_files: Vec<PathBuf>,
        token_url: Url,
    },
}

impl Credentials {
    /// What is shown, the secret, and where they are sent.
    fn parts(&self) -> (&str, &str, Option<&Url>) {
        match self {
            Self::Anonymous => ("", "", None),
            Self::Basic { username, password } => (username, password.expose_secret(), None),
            Self::IamKey { key, token_url } => ("", key.expose_secret(), Some(token_url)),
            Self::TrustedProfile {
                profile_id,
                token_url,
                ..
            } => (profile_id, "", Some(token_url)),
        }
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

#[derive(Debug, Default)]
pub(super) struct Authenticator {
    state: Mutex<State>,
    /// Held during an exchange, so that an account shares one token.
    exchanging: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct State {
    credentials: Credentials,
    token: Option<Token>,
    rejected: Option<(Instant, Error)>,
}

#[derive(Clone, Debug)]
struct Token {
    header: HeaderValue,
    renew_at: Instant,
    expires_at: Instant,
}

impl Authenticator {
    /// Takes effect for work that is already running, and ends any cool-down.
    pub fn set(&self, credentials: Credentials) {
        let mut state = self.state.lock();
        if state.credentials != credentials {
            *state = State {
                credentials,
                token: None,
                rejected: None,
            };
        }
    }

    pub async fn header(&self, http: &reqwest::Client) -> Result<Option<HeaderValue>, Error> {
        match self.usable_credentials()? {
            Credentials::Anonymous => Ok(None),
            Credentials::Basic { username, password } => Ok(Some(basic(&username, &password))),
            _ => self.bearer(http).await.map(Some),
        }
    }

    /// Notes that the server turned `header` down. Says whether another header is worth a try.
    pub fn rejected(&self, header: Option<&HeaderValue>, error: &Error, renewed: bool) -> bool {
        let mut state = self.state.lock();
        let try_another = match &state.credentials {
            Credentials::Anonymous => return false,
            Credentials::Basic { username, password } => Some(&basic(username, password)) != header,
            _ => {
                state.token.take_if(|token| Some(&token.header) == header);
                !renewed
            }
        };
        if !try_another {
            state.rejected = Some((Instant::now(), error.clone()));
        }
        try_another
    }

    /// Removes the secrets in use from text that a server sent, in case it echoes them.
    pub fn scrub(&self, text: &str, header: Option<&HeaderValue>) -> String {
        let state = self.state.lock();
        let sent = header.and_then(|header| header.to_str().ok()?.split(' ').nth(1));
        scrub(
            text,
            &[sent.unwrap_or_default(), state.credentials.parts().1],
        )
    }

    fn usable_credentials(&self) -> Result<Credentials, Error> {
        let state = self.state.lock();
        match &state.rejected {
            Some((at, error)) if at.elapsed() < LOGIN_COOL_DOWN => Err(error.clone()),
            _ => Ok(state.credentials.clone()),
        }
    }

    async fn bearer(&self, http: &reqwest::Client) -> Result<HeaderValue, Error> {
        let _exchanging = self.exchanging.lock().await;
        let credentials = self.usable_credentials()?;
        let held = self.state.lock().token.clone();
        if let Some(token) = held
            .as_ref()
            .filter(|token| Instant::now() < token.renew_at)
        {
            return Ok(token.header.clone());
        }
        let token = match (exchange(http, &credentials).await, held) {
            (Ok(token), _) => Ok(token),
            // Renewing early exists so that an outage of IAM can be ridden out on the old token.
            (Err(_), Some(old)) if Instant::now() < old.expires_at => {
                let left = old.expires_at.saturating_duration_since(Instant::now());
                Ok(Token {
                    renew_at: Instant::now() + left / 4,
                    ..old
                })
            }
            (Err(error), _) => Err(error),
        };
        let mut state = self.state.lock();
        if state.credentials == credentials {
            state.token = token.as_ref().ok().cloned();
            if let Err(error @ Error::Unauthorized(_)) = &token {
                state.rejected = Some((Instant::now(), error.clone()));
            }
        }
        token.map(|token| token.header)
    }
}

fn basic(username: &str, password: &SecretString) -> HeaderValue {
    let pair = STANDARD.encode(format!("{username}:{}", password.expose_secret()));
    sensitive(&format!("Basic {pair}")).expect("base64 is valid in a header")
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut header = HeaderValue::from_str(text).ok()?;
    header.set_sensitive(true);
    Some(header)
}

fn scrub(text: &str, secrets: &[&str]) -> String {
    let secrets = secrets.iter().filter(|secret| !secret.is_empty());
    secrets.fold(text.to_owned(), |text, secret| {
        text.replace(secret, "[redacted]")
    })
}

async fn exchange(http: &reqwest::Client, credentials: &Credentials) -> Result<Token, Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Answer {
        access_token: String,
        expires_in: u64,
        #[serde(rename = "errorMessage")]
        error_message: String,
    }

    let compute_token;
    let (url, form) = match credentials {
        Credentials::IamKey { key, token_url } => (
            token_url,
            [
                ("apikey", key.expose_secret()),
                ("grant_type", "urn:ibm:params:oauth:grant-type:apikey"),
                ("response_type", "cloud_iam"),
            ],
        ),
        Credentials::TrustedProfile {
            profile_id,
            token_files,
            token_url,
        } => {
            compute_token = read_compute_token(token_files).await?;
            (
                token_url,
                [
                    ("cr_token", compute_token.trim()),
                    ("grant_type", "urn:ibm:params:oauth:grant-type:cr-token"),
                    ("profile_id", profile_id.as_str()),
                ],
            )
        }
        _ => return Err(Error::Invalid("the credentials changed; try again".into())),
    };
    let request = format!("POST {url}");
    let asked = Instant::now();
    let sent = http
        .post(url.clone())
        .header("accept", "application/json")
        .form(&form);
    let response = sent.timeout(TOKEN_TIMEOUT).send().await;
    let mut response = response.map_err(|error| Error::unreachable(&request, error))?;
    let status = response.status().as_u16();
    let body = read_bounded(&mut response, TOKEN_REPLY_LIMIT, TOKEN_TIMEOUT, &request).await?;
    let answer: Answer = serde_json::from_slice(&body).unwrap_or_default();
    let message = scrub(&answer.error_message, &[form[0].1]);
    match (
        status,
        sensitive(&format!("Bearer {}", answer.access_token)),
    ) {
        (200, Some(header)) if !answer.access_token.is_empty() => {
            let life = Duration::from_secs(answer.expires_in).min(LONGEST_TOKEN_LIFE);
            Ok(Token {
                header,
                renew_at: asked + life.mul_f32(0.8),
                expires_at: asked + life,
            })
        }
        (400..=403, _) => Err(Error::Unauthorized(format!(
            "{request} answered {status}: {message}"
        ))),
        _ => Err(Error::BadReply {
            request,
            cause: format!("status {status} and no token"),
        }),
    }
}

/// Read for each exchange, because the kubelet rotates it.
async fn read_compute_token(files: &[PathBuf]) -> Result<String, Error> {
    for file in files {
        if let Ok(token) = tokio::fs::read_to_string(file).await {
            return Ok(token);
        }
    }
    Err(Error::Invalid(format!(
        "a trusted profile needs a projected service account token, and none of {files:?} can be read; mount one there"
    )))
}
