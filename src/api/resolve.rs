//! Follows a resource's references to Secrets and ConfigMaps, always within its own namespace.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use url::Url;

use super::{CaSecretRef, CouchAccount, Error, Result, S3Spec, namespace_of, rules};
use crate::couch::{self, Credentials, IAM_TOKEN_URL};
use crate::store::{S3Credentials, S3Settings};

/// Where IBM Cloud's Kubernetes Service and Code Engine put a pod's compute resource token.
const TOKEN_FILES: [&str; 3] = [
    "/var/run/secrets/tokens/vault-token",
    "/var/run/secrets/tokens/sa-token",
    "/var/run/secrets/codeengine.cloud.ibm.com/compute-resource-token/token",
];

/// Whose resources may use this process's own identity: its trusted profile, and the AWS
/// credentials that it finds around it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IdentityNamespaces {
    /// For a person at a terminal, whose identity is their own to use.
    All,
    Only(Vec<String>),
}

/// Every read goes to the API server, so an edit takes effect at once.
#[derive(Clone)]
pub struct Resolver {
    pub client: kube::Client,
    pub identity_namespaces: IdentityNamespaces,
    /// How long the API server, CouchDB or the store may stay silent during a request.
    pub timeout: Duration,
    /// The first that exists holds the token for a trusted profile.
    pub token_files: Vec<PathBuf>,
}

impl Resolver {
    pub fn new(client: kube::Client, identity_namespaces: IdentityNamespaces) -> Self {
        Self {
            client,
            identity_namespaces,
            timeout: Duration::from_secs(60),
            token_files: TOKEN_FILES.map(PathBuf::from).into(),
        }
    }

    /// Reads one object. Only a 404 makes it [`Error::NotFound`].
    pub async fn get<K>(&self, namespace: &str, name: &str) -> Result<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::namespaced(self.client.clone(), namespace);
        let kind = K::kind(&());
        let cause = match tokio::time::timeout(self.timeout, api.get_opt(name)).await {
            Ok(Ok(Some(object))) => return Ok(object),
            Ok(Ok(None)) => {
                return Err(Error::NotFound {
                    kind: kind.into(),
                    namespace: namespace.into(),
                    name: name.into(),
                });
            }
            Ok(Err(kube::Error::Api(status))) => status.message,
            // Such an error quotes the value that it could not read.
            Ok(Err(kube::Error::SerdeError(_))) if kind == "Secret" => "it is malformed".into(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {:?}", self.timeout),
        };
        let what = format!("{kind} {namespace}/{name}");
        Err(Error::Kubernetes { what, cause })
    }

    pub async fn account(&self, account: &CouchAccount) -> Result<couch::Settings> {
        let url = plain_url("url", &account.spec.url)?;
        Ok(couch::Settings {
            url,
            credentials: self.credentials(account).await?,
            ca: self
                .ca(namespace_of(account), account.ca_secret_ref())
                .await?,
            limits: account.limits(),
            timeout: self.timeout,
        })
    }

    async fn credentials(&self, account: &CouchAccount) -> Result<Credentials> {
        let (namespace, auth) = (namespace_of(account), &account.spec.auth);
        let token_url = |url: &Option<String>| {
            plain_url("auth.*.tokenUrl", url.as_deref().unwrap_or(IAM_TOKEN_URL))
        };
        match (&auth.basic, &auth.iam, &auth.trusted_profile) {
            (Some(basic), None, None) => {
                let secret = self.secret(namespace, &basic.secret_ref.name).await?;
                Ok(Credentials::Basic {
                    username: secret.text(&basic.username_key, "username")?,
                    password: secret.text(&basic.password_key, "password")?.into(),
                })
            }
            (None, Some(iam), None) => {
                let secret = self.secret(namespace, &iam.secret_ref.name).await?;
                Ok(Credentials::IamKey {
                    key: secret.text(&iam.key, "apikey")?.trim().into(),
                    token_url: token_url(&iam.token_url)?,
                })
            }
            (None, None, Some(profile)) => {
                self.allow_identity(namespace, "use auth.iam with an API key")?;
                Ok(Credentials::TrustedProfile {
                    profile_id: profile.profile_id.clone(),
                    token_files: self.token_files.clone(),
                    token_url: token_url(&profile.token_url)?,
                })
            }
            _ => Err(Error::invalid("auth", rules::ONE_AUTH_ADVICE)),
        }
    }

    pub async fn s3(&self, namespace: &str, spec: &S3Spec) -> Result<S3Settings> {
        let credentials = match &spec.secret_ref {
            None => {
                self.allow_identity(namespace, "give s3.secretRef")?;
                None
            }
            Some(keys) => {
                const TOKEN_KEY: &str = "AWS_SESSION_TOKEN";
                let secret = self.secret(namespace, &keys.name).await?;
                let token = secret.text(&keys.session_token_key, TOKEN_KEY);
                Some(S3Credentials {
                    access_key_id: secret.text(&keys.access_key_id_key, "AWS_ACCESS_KEY_ID")?,
                    secret_access_key: secret
                        .text(&keys.secret_access_key_key, "AWS_SECRET_ACCESS_KEY")?
                        .into(),
                    session_token: match keys.session_token_key {
                        Some(_) => Some(token?.into()),
                        None => token.ok().map(Into::into),
                    },
                })
            }
        };
        Ok(S3Settings {
            credentials,
            ca: self.ca(namespace, spec.ca_secret_ref.as_ref()).await?,
            timeout: self.timeout,
            ..spec.settings()?
        })
    }

    /// The text under each key of a ConfigMap.
    pub async fn design_docs(
        &self,
        namespace: &str,
        config_map: &str,
    ) -> Result<BTreeMap<String, String>> {
        Ok(texts(self.get(namespace, config_map).await?))
    }

    fn allow_identity(&self, namespace: &str, instead: &'static str) -> Result<()> {
        match &self.identity_namespaces {
            IdentityNamespaces::Only(listed) if !listed.iter().any(|it| it == namespace) => {
                let namespace = namespace.into();
                Err(Error::IdentityRefused { namespace, instead })
            }
            _ => Ok(()),
        }
    }

    async fn ca(&self, namespace: &str, ca: Option<&CaSecretRef>) -> Result<Option<Vec<u8>>> {
        let Some(ca) = ca else {
            return Ok(None);
        };
        let secret = self.secret(namespace, &ca.name).await?;
        Ok(Some((secret.text(&ca.key, "ca.crt")? + "\n").into_bytes()))
    }

    async fn secret(&self, namespace: &str, name: &str) -> Result<SecretValues> {
        let secret: Secret = self.get(namespace, name).await?;
        let values = secret.data.into_iter().flatten();
        Ok(SecretValues {
            name: format!("{namespace}/{name}"),
            values: values.map(|(key, value)| (key, value.0)).collect(),
        })
    }
}

/// Not `Debug`, so that it cannot be logged.
struct SecretValues {
    name: String,
    values: BTreeMap<String, Vec<u8>>,
}

impl SecretValues {
    /// A value without the BOM and the line ends that editors and `echo` add.
    fn text(&self, key: &Option<String>, default_key: &str) -> Result<String> {
        let key = key.as_deref().unwrap_or(default_key);
        let bytes = self.values.get(key).ok_or_else(|| Error::MissingKey {
            secret: self.name.clone(),
            key: key.into(),
            found: self.values.keys().cloned().collect(),
        })?;
        let bad = |problem| Error::BadValue {
            object: format!("Secret {}", self.name),
            key: key.into(),
            problem,
        };
        let text = super::read_text(&bytes[..])
            .map_err(|_| bad("is not text; a value under `data` is base64-encoded once"))?;
        match text.trim_end_matches(['\r', '\n']) {
            "" => Err(bad("is empty")),
            text => Ok(text.into()),
        }
    }
}

/// The text under each key of `data` and `binaryData`. Bytes that are not text give an empty
/// value, so that only that design doc is invalid.
pub fn texts(config_map: ConfigMap) -> BTreeMap<String, String> {
    let data = config_map.data.into_iter().flatten();
    let binary = config_map.binary_data.into_iter().flatten();
    data.map(|(key, text)| (key, text.into_bytes()))
        .chain(binary.map(|(key, bytes)| (key, bytes.0)))
        .map(|(key, bytes)| (key, super::read_text(&bytes[..]).unwrap_or_default()))
        .collect()
}

fn plain_url(field: &'static str, text: &str) -> Result<Url> {
    match couch::parse_url(text) {
        Ok((url, Credentials::Anonymous)) => Ok(url),
        Ok(_) => Err(Error::invalid(field, rules::NO_CREDENTIALS_ADVICE)),
        Err(error) => Err(Error::invalid(field, error.to_string())),
    }
}
