//! Turns credentials into an `Authorization` header, without locking the user out.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::exchange::Attempt;
use super::iam::{self, Token};
use super::{Error, Refusal};
use crate::quote::quote;

/// CouchDB 3.4 locks a user out after five failed logins in five minutes. This allows four.
const LOGIN_COOL_DOWN: Duration = Duration::from_secs(90);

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

    /// Notes that the server turned `header` down, and gives the request's error.
    pub fn rejected(
        &self,
        header: Option<&HeaderValue>,
        refusal: &Refusal,
        attempt: Attempt,
    ) -> Error {
        let mut state = self.state.lock();
        let error = Error::Unauthorized(refusal.to_string());
        let may_be_stale = match &state.credentials {
            Credentials::Anonymous => return error,
            Credentials::Basic { username, password } => Some(&basic(username, password)) != header,
            _ => {
                let dropped = state.token.take_if(|token| Some(&token.header) == header);
                dropped.is_none() || attempt == Attempt::First
            }
        };
        if may_be_stale {
            return Error::StaleCredentials(refusal.to_string());
        }
        state.rejected = Some((Instant::now(), error.clone()));
        error
    }

    /// Text from the server, made fit for a message even if it echoes the credentials.
    pub fn quote(&self, text: &str, header: Option<&HeaderValue>) -> String {
        let state = self.state.lock();
        let sent = header.and_then(|header| header.to_str().ok()?.split(' ').nth(1));
        quote(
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
        let held = self.state.lock().token.clone();
        let valid = held.filter(|token| Instant::now() < token.expires_at);
        let _exchanging = match (self.exchanging.try_lock(), valid) {
            (Ok(turn), _) => turn,
            // One request waits for a renewal, and the others go on with the old token.
            (Err(_), Some(token)) => return Ok(token.header),
            (Err(_), None) => self.exchanging.lock().await,
        };
        let credentials = self.usable_credentials()?;
        let held = self.state.lock().token.clone();
        if let Some(token) = held
            .as_ref()
            .filter(|token| Instant::now() < token.renew_at)
        {
            return Ok(token.header.clone());
        }
        let renewed = iam::token(http, &credentials).await;
        let mut state = self.state.lock();
        if state.credentials != credentials {
            return Err(Error::StaleCredentials("the credentials changed".into()));
        }
        let token = match (renewed, state.token.take()) {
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
        state.token = token.as_ref().ok().cloned();
        if let Err(error @ Error::Unauthorized(_)) = &token {
            state.rejected = Some((Instant::now(), error.clone()));
        }
        token.map(|token| token.header)
    }
}

fn basic(username: &str, password: &SecretString) -> HeaderValue {
    let pair = STANDARD.encode(format!("{username}:{}", password.expose_secret()));
    let mut header =
        HeaderValue::try_from(format!("Basic {pair}")).expect("base64 is valid in a header");
    header.set_sensitive(true);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_old_token_serves_until_it_expires_while_renewal_is_slow_or_failing() {
        let auth = Authenticator::default();
        // With no token file, every renewal fails before anything is sent.
        auth.set(Credentials::TrustedProfile {
            profile_id: "Profile-1".into(),
            token_files: Vec::new(),
            token_url: "http://127.0.0.1/unused".parse().unwrap(),
        });
        let header = HeaderValue::from_static("Bearer old");
        let hold_for = |seconds| {
            auth.state.lock().token = Some(Token {
                header: header.clone(),
                renew_at: Instant::now(),
                expires_at: Instant::now() + Duration::from_secs(seconds),
            });
        };
        let http = reqwest::Client::builder()
            .tls_certs_only([])
            .build()
            .unwrap();

        hold_for(600);
        let renewing = auth.exchanging.lock().await;
        assert_eq!(auth.header(&http).await.unwrap().unwrap(), header);
        drop(renewing);
        assert_eq!(auth.header(&http).await.unwrap().unwrap(), header);
        hold_for(0);
        assert!(auth.header(&http).await.is_err());
    }
}
