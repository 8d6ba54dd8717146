//! A stand-in for IBM Cloud's token service.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

/// Characters that a form must escape.
pub const API_KEY: &str = "Kq7+api&key=9f3Zt%41";
pub const POD_TOKEN: &str = "eyJwb2Q.projected-token.c2ln";
const PROFILE_ID: &str = "Profile-1234";

#[derive(Clone)]
pub struct Iam {
    pub token_url: String,
    pub state: Arc<Mutex<State>>,
    _server: Arc<Proxy>,
}

pub struct State {
    pub api_key: String,
    pub pod_token: String,
    /// What replies say. A token works until `expire_tokens`, so that a slow test sees no expiry.
    pub expires_in: u64,
    pub issued: Vec<String>,
    pub requests: usize,
    expired: usize,
}

impl Iam {
    pub async fn start() -> Self {
        let state = Arc::new(Mutex::new(State {
            api_key: API_KEY.into(),
            pod_token: POD_TOKEN.into(),
            expires_in: 3600,
            issued: Vec::new(),
            requests: 0,
            expired: 0,
        }));
        // It forwards nothing, so it needs no upstream.
        let server = Proxy::start("").await;
        let shared = state.clone();
        server.hook(move |mut call| {
            let state = shared.clone();
            async move {
                let body = call.body().await;
                state.lock().answer(&call, &body)
            }
        });
        Self {
            token_url: format!("{}/identity/token", server.url),
            state,
            _server: Arc::new(server),
        }
    }

    /// An account's `auth`, with the key in the Secret `cloudant`.
    pub fn api_key_auth(&self) -> Value {
        json!({"iam": {"secretRef": {"name": "cloudant"}, "tokenUrl": self.token_url}})
    }

    pub fn trusted_profile_auth(&self) -> Value {
        json!({"trustedProfile": {"profileId": PROFILE_ID, "tokenUrl": self.token_url}})
    }

    /// The variables that make a command sign in here.
    pub fn env(&self) -> [(&str, &str); 2] {
        [
            ("CLOUDANT_IAM_API_KEY", API_KEY),
            ("CLOUDANT_IAM_TOKEN_URL", &self.token_url),
        ]
    }

    pub fn tokens_issued(&self) -> usize {
        self.state.lock().issued.len()
    }

    pub fn expire_tokens(&self) {
        self.expire_oldest(self.tokens_issued());
    }

    pub fn expire_oldest(&self, count: usize) {
        self.state.lock().expired = count;
    }

    pub fn accepts(&self, token: &str) -> bool {
        let state = self.state.lock();
        state.issued[state.expired..].iter().any(|it| it == token)
    }
}

impl State {
    fn answer(&mut self, call: &Call, body: &[u8]) -> Reply {
        self.requests += 1;
        let form: HashMap<_, _> = url::form_urlencoded::parse(body).collect();
        let field = |name: &str| form.get(name).map_or("", |value| value);
        let is_form = call.is("POST", "/identity/token")
            && call.header("content-type") == Some("application/x-www-form-urlencoded")
            && call.header("accept") == Some("application/json");
        let is_known = match field("grant_type").strip_prefix("urn:ibm:params:oauth:grant-type:") {
            Some("apikey") => field("apikey") == self.api_key,
            Some("cr-token") => {
                field("cr_token") == self.pod_token && field("profile_id") == PROFILE_ID
            }
            _ => false,
        };
        if !is_form || !is_known {
            // It repeats the secret, as a careless gateway might.
            let message = format!(
                "{}{} could not be found",
                field("apikey"),
                field("cr_token")
            );
            let refusal = json!({"errorCode": "BXNIM0415E", "errorMessage": message});
            return Reply::json(400, &refusal).header("transaction-id", "iam-7");
        }
        let token = format!("eyJhbGc.{:032x}.c2ln", rand::random::<u128>());
        self.issued.push(token.clone());
        Reply::json(
            200,
            &json!({"access_token": token, "token_type": "Bearer", "expires_in": self.expires_in}),
        )
    }
}
