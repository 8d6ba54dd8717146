use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AccountStatus, CaSecretRef, LocalRef, rules};
use crate::couch::{Couch, Limits, Rates, is_cloudant_url};

/// CouchDB's default `max_dbs_open`.
const DEFAULT_BUDGET: u32 = 500;
/// The cap of Cloudant's Standard plan.
const CLOUDANT_CAP: u32 = 200;

/// The server, how to sign in to it, and how much of it Timebox may use.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "timebox.dev",
    version = "v1alpha1",
    kind = "CouchAccount",
    namespaced,
    category = "timebox",
    status = "AccountStatus",
    derive = "PartialEq",
    doc = "One Cloudant instance or CouchDB cluster, with its budget of databases."
)]
#[serde(rename_all = "camelCase")]
pub struct CouchAccountSpec {
    /// The server's URL, such as `https://couchdb.shop:6984`. It may have a path, and must hold no
    /// credentials.
    #[schemars(transform = rules::url)]
    pub url: String,
    /// How to sign in: exactly one of `basic`, `iam` and `trustedProfile`.
    pub auth: Auth,
    /// How to check the server's certificate. Default: by the system's authorities.
    pub tls: Option<Tls>,
    /// How many databases the server may hold.
    pub budget: Option<Budget>,
    /// Limits shared by all of Timebox's work on the server.
    pub throttle: Option<Throttle>,
    /// Other namespaces whose collections may use the account. Default: none.
    #[serde(default)]
    #[schemars(length(max = 256))]
    pub tenants: Vec<Tenant>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules::auth)]
pub struct Auth {
    /// A username and password.
    pub basic: Option<BasicAuth>,
    /// An IBM Cloud IAM API key.
    pub iam: Option<IamAuth>,
    /// The IBM Cloud trusted profile of the operator's pod. It serves only the namespaces in the
    /// operator's `--identity-namespaces`.
    pub trusted_profile: Option<TrustedProfile>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BasicAuth {
    /// The Secret that holds both, in the account's namespace.
    pub secret_ref: LocalRef,
    /// The key of the username. Default: `username`.
    #[schemars(length(min = 1, max = 253))]
    pub username_key: Option<String>,
    /// The key of the password. Default: `password`.
    #[schemars(length(min = 1, max = 253))]
    pub password_key: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IamAuth {
    /// The Secret that holds the API key, in the account's namespace.
    pub secret_ref: LocalRef,
    /// The key of the API key. Default: `apikey`.
    #[schemars(length(min = 1, max = 253))]
    pub key: Option<String>,
    /// Where to get tokens. Default: `https://iam.cloud.ibm.com/identity/token`.
    #[schemars(transform = rules::url)]
    pub token_url: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TrustedProfile {
    /// The profile's id, which starts with `Profile-`.
    #[schemars(length(min = 1, max = 253))]
    pub profile_id: String,
    /// Where to get tokens. Default: `https://iam.cloud.ibm.com/identity/token`.
    #[schemars(transform = rules::url)]
    pub token_url: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// Authorities to trust besides the system's.
    pub ca_secret_ref: Option<CaSecretRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Budget {
    /// Timebox creates no database once the server holds this many, whoever made them. The
    /// server's own cap applies if it is lower. Default: 500, or 200 on a Cloudant instance that
    /// does not tell its cap.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_databases: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Throttle {
    /// Bulk requests in flight. Default: 4.
    #[schemars(range(min = 1, max = 64))]
    pub concurrency: Option<u32>,
    /// Documents read a second. Default: 20% of the capacity on Cloudant, and no limit elsewhere.
    #[schemars(range(min = 1, max = 10_000_000))]
    pub reads_per_second: Option<u32>,
    /// Documents written a second. Default: as for reads.
    #[schemars(range(min = 1, max = 10_000_000))]
    pub writes_per_second: Option<u32>,
    /// Global queries a second. Default: as for reads.
    #[schemars(range(min = 1, max = 10_000_000))]
    pub queries_per_second: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tenant {
    /// The tenant's namespace.
    #[schemars(transform = rules::namespace)]
    pub namespace: String,
    /// The prefixes that its collections may have. Each is matched whole.
    #[schemars(length(min = 1, max = 64), transform = rules::prefixes)]
    pub prefixes: Vec<String>,
}

impl CouchAccount {
    /// The budget in force on `couch`.
    pub fn max_databases(&self, couch: &Couch) -> u32 {
        self.budget_under(couch.database_cap(), couch.is_cloudant())
    }

    /// The budget as far as it can be known without asking the server.
    pub fn expected_max_databases(&self) -> u32 {
        let url = url::Url::parse(&self.spec.url);
        self.budget_under(None, url.is_ok_and(|url| is_cloudant_url(&url)))
    }

    fn budget_under(&self, cap: Option<u32>, is_cloudant: bool) -> u32 {
        let asked = self.spec.budget.as_ref().and_then(|b| b.max_databases);
        match (asked, cap) {
            (asked, Some(cap)) => cap.min(asked.unwrap_or(DEFAULT_BUDGET)),
            (Some(asked), None) => asked,
            (None, None) if is_cloudant => CLOUDANT_CAP,
            (None, None) => DEFAULT_BUDGET,
        }
    }

    /// The limits that the spec asks for.
    pub fn limits(&self) -> Limits {
        let throttle = self.spec.throttle.clone().unwrap_or_default();
        let at_least_one = |value: Option<u32>| value.map(|value| value.max(1));
        Limits {
            concurrency: at_least_one(throttle.concurrency)
                .unwrap_or(Limits::default().concurrency),
            rates: Rates {
                reads: at_least_one(throttle.reads_per_second),
                writes: at_least_one(throttle.writes_per_second),
                queries: at_least_one(throttle.queries_per_second),
            },
        }
    }

    /// The Secrets that it reads, all in its own namespace.
    pub fn secret_names(&self) -> Vec<&str> {
        let auth = &self.spec.auth;
        let names = [
            auth.basic.as_ref().map(|basic| &basic.secret_ref.name),
            auth.iam.as_ref().map(|iam| &iam.secret_ref.name),
            self.ca_secret_ref().map(|ca| &ca.name),
        ];
        names.into_iter().flatten().map(String::as_str).collect()
    }

    pub(super) fn ca_secret_ref(&self) -> Option<&CaSecretRef> {
        self.spec.tls.as_ref()?.ca_secret_ref.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lower_of_the_budget_and_the_servers_cap_applies() {
        let cases = [
            (None, None, false, 500),
            (Some(900), None, false, 900),
            (None, None, true, 200),
            (Some(900), None, true, 900),
            (None, Some(20), true, 20),
            (Some(900), Some(200), true, 200),
            (Some(50), Some(200), true, 50),
        ];
        for (max_databases, cap, is_cloudant, expected) in cases {
            let mut account = CouchAccount::new("main", CouchAccountSpec::default());
            account.spec.budget = Some(Budget { max_databases });
            assert_eq!(account.budget_under(cap, is_cloudant), expected);
        }
    }
}
