//! A connection to one CouchDB cluster or Cloudant instance.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use http::Method;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::auth::Authenticator;
use super::throttle::{Lane, Throttle, Ticket};
use super::{
    Class, Credentials, Database, DatabaseInfo, Error, Limits, Rates, Request, Settings, Usage,
};

const NAMES_PER_PAGE: usize = 10_000;
/// CouchDB's default `max_db_number_for_dbs_info_req`.
const INFOS_PER_REQUEST: usize = 100;
/// One unit of Cloudant's provisioned capacity: reads, writes and queries per second.
const CAPACITY_UNIT: [u64; 3] = [100, 50, 5];
/// Timebox takes a fifth of the capacity, and leaves the rest to the application.
const CAPACITY_SHARE: u64 = 5;
/// IBM documents no greeting for Gen2, so its hosts count as Cloudant whatever they say.
const CLOUDANT_DOMAINS: [&str; 3] = [
    ".cloudant.com",
    ".cloudantnosqldb.appdomain.cloud",
    ".dataservices.appdomain.cloud",
];

/// Whether IBM serves Cloudant at this address.
pub fn is_cloudant_url(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    CLOUDANT_DOMAINS.iter().any(|domain| host.ends_with(domain))
}

/// Which server a database was on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerIdentity {
    pub url: String,
    /// CouchDB has one; Cloudant is known by its URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
}

impl ServerIdentity {
    /// Equal for two routes to one server, and different for two servers behind one name.
    pub fn key(&self) -> &str {
        self.uuid.as_deref().unwrap_or(&self.url)
    }
}

/// Cheap to clone. Clones share the credentials, the token and the throttle.
#[derive(Clone, Debug)]
pub struct Couch {
    shared: Arc<Shared>,
    lane: Lane,
}

#[derive(Debug)]
struct Shared {
    url: Url,
    http: reqwest::Client,
    timeout: Duration,
    auth: Authenticator,
    usage: Usage,
    asked_limits: Limits,
    throttle: RwLock<Arc<Throttle>>,
    facts: RwLock<Facts>,
}

#[derive(Clone, Debug, Default)]
struct Facts {
    uuid: Option<String>,
    is_cloudant: bool,
    database_cap: Option<u32>,
}

impl Couch {
    /// A client that has checked its credentials and knows its server.
    pub async fn connect(settings: Settings) -> Result<Self, Error> {
        let couch = Self::new(settings)?;
        couch.discover().await?;
        Ok(couch)
    }

    /// A client that has sent nothing yet. Call [`Self::discover`] before any other request.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        let http = settings.http_client()?;
        let auth = Authenticator::default();
        auth.set(settings.credentials);
        let shared = Shared {
            url: settings.url,
            http,
            timeout: settings.timeout,
            auth,
            usage: Usage::default(),
            asked_limits: settings.limits,
            throttle: RwLock::new(Arc::new(Throttle::new(settings.limits))),
            facts: RwLock::default(),
        };
        Ok(Self {
            shared: Arc::new(shared),
            lane: Lane::Foreground,
        })
    }

    /// Learns what the server is and what it allows. Its first request goes alone, so wrong
    /// credentials cost one failed login.
    pub async fn discover(&self) -> Result<(), Error> {
        let welcome = self.get(&[]).parse(|body| match serde_json::from_slice::<Value>(&body) {
            Ok(welcome) if welcome.get("couchdb").is_some() => Ok(welcome),
            _ => Err("it is not a CouchDB server's greeting; give the server's URL, without a database"),
        });
        let welcome = welcome.await?;
        let vendor = welcome["vendor"]["name"].as_str().unwrap_or_default();
        let mut facts = Facts {
            uuid: welcome["uuid"].as_str().map(String::from),
            is_cloudant: vendor.contains("Cloudant") || is_cloudant_url(self.url()),
            database_cap: None,
        };
        let mut limits = self.shared.asked_limits;
        if facts.is_cloudant {
            // Instances on one multi-tenant cluster could share a uuid.
            facts.uuid = None;
            let cap = self.capacity("databases").await?["total"].as_u64();
            facts.database_cap = cap.and_then(|cap| cap.try_into().ok());
            let throughput = self.capacity("throughput").await?;
            let share = |name: &str, class: Class| {
                let capacity = throughput[name]
                    .as_u64()
                    .unwrap_or(CAPACITY_UNIT[class as usize]);
                u32::try_from((capacity / CAPACITY_SHARE).max(1)).ok()
            };
            limits.rates = limits.rates.or(Rates {
                reads: share("read", Class::Read),
                writes: share("write", Class::Write),
                queries: share("query", Class::Query),
            });
        }
        *self.shared.facts.write() = facts;
        if limits != self.limits() {
            *self.shared.throttle.write() = Arc::new(Throttle::new(limits));
        }
        Ok(())
    }

    /// `Null` where the plan has no such endpoint or the role may not read it.
    async fn capacity(&self, kind: &str) -> Result<Value, Error> {
        match self
            .get(&["_api", "v2", "user", "capacity", kind])
            .probe()
            .json::<Value>()
            .await
        {
            Ok(reply) => Ok(reply["current"][kind].clone()),
            Err(error) if error.status().is_some() && !error.is_transient() => Ok(Value::Null),
            Err(error) => Err(error),
        }
    }

    /// The same client for bulk work, which is limited by `concurrency` and yields to the rest.
    pub fn background(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            lane: Lane::Background,
        }
    }

    pub fn set_credentials(&self, credentials: Credentials) {
        self.shared.auth.set(credentials);
    }

    pub fn url(&self) -> &Url {
        &self.shared.url
    }

    pub fn identity(&self) -> ServerIdentity {
        let url = self.url().as_str().trim_end_matches('/').to_owned();
        ServerIdentity {
            url,
            uuid: self.shared.facts.read().uuid.clone(),
        }
    }

    pub fn is_cloudant(&self) -> bool {
        self.shared.facts.read().is_cloudant
    }

    /// The shards to ask for in a database made like one that has `shards`. Cloudant chooses for
    /// itself, and may refuse to be told.
    pub fn shards_like(&self, shards: Option<u32>) -> Option<u32> {
        shards.filter(|_| !self.is_cloudant())
    }

    /// The most databases that the server says it allows.
    pub fn database_cap(&self) -> Option<u32> {
        self.shared.facts.read().database_cap
    }

    /// The limits in force.
    pub fn limits(&self) -> Limits {
        self.shared.throttle.read().limits
    }

    /// At most `wanted`: how many documents one request may read or write within the rate.
    pub fn batch_size(&self, class: Class, wanted: usize) -> usize {
        self.limits()
            .rates
            .of(class)
            .map_or(wanted, |rate| wanted.min(rate.max(1) as usize))
    }

    pub fn usage(&self) -> &Usage {
        &self.shared.usage
    }

    pub fn database(&self, name: &str) -> Database {
        Database::new(self.clone(), name)
    }

    pub fn get(&self, path: &[&str]) -> Request {
        Request::new(self, Method::GET, path.iter().copied())
    }

    /// Every database on the server, ours or not.
    pub async fn database_names(&self) -> Result<BTreeSet<String>, Error> {
        let mut names = BTreeSet::<String>::new();
        loop {
            let mut request = self.get(&["_all_dbs"]).query("limit", NAMES_PER_PAGE);
            if let Some(last) = names.last() {
                request = request.query_json("start_key", last);
            }
            let page: Vec<String> = request.json().await?;
            let (known, is_last) = (names.len(), page.len() < NAMES_PER_PAGE);
            names.extend(page);
            if is_last || names.len() == known {
                return Ok(names);
            }
        }
    }

    /// The information of those of `names` that exist.
    pub async fn database_infos(
        &self,
        names: &[&str],
    ) -> Result<BTreeMap<String, DatabaseInfo>, Error> {
        #[derive(Deserialize)]
        struct Row {
            key: String,
            info: Option<DatabaseInfo>,
            error: Option<String>,
        }

        let mut infos = BTreeMap::new();
        for keys in names.chunks(INFOS_PER_REQUEST) {
            let request = Request::new(self, Method::POST, ["_dbs_info"]);
            let rows = request.json_body(&json!({ "keys": keys })).parse(|body| {
                let rows: Vec<Row> = serde_json::from_slice(&body).map_err(|e| e.to_string())?;
                let answered =
                    |row: &&Row| row.info.is_some() || row.error.as_deref() == Some("not_found");
                if rows.iter().filter(answered).count() != keys.len() {
                    return Err("a database is missing from it".to_owned());
                }
                Ok(rows)
            });
            infos.extend(
                rows.await?
                    .into_iter()
                    .filter_map(|row| Some((row.key, row.info?))),
            );
        }
        Ok(infos)
    }

    /// The time by the server's clock, from its `Date` header.
    pub async fn time(&self) -> Result<DateTime<Utc>, Error> {
        self.get(&[])
            .parse_reply(|reply, _| reply.date().ok_or("it has no Date header"))
            .await
    }

    pub(super) async fn admit(&self, cost: Option<(Class, u32)>) -> Ticket {
        let throttle = self.shared.throttle.read().clone();
        throttle.admit(self.lane, cost, self.usage()).await
    }

    pub(super) fn http(&self) -> &reqwest::Client {
        &self.shared.http
    }

    pub(super) fn auth(&self) -> &Authenticator {
        &self.shared.auth
    }

    pub(super) fn lane(&self) -> Lane {
        self.lane
    }

    pub(super) fn timeout(&self) -> Duration {
        self.shared.timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ibms_own_domains_are_taken_for_cloudant() {
        let is = |host| is_cloudant_url(&format!("https://{host}").parse().unwrap());
        assert!(is("a-bluemix.cloudantnosqldb.appdomain.cloud"));
        assert!(is(
            "a.private.abc.cloudant.eu-de.dataservices.appdomain.cloud"
        ));
        assert!(is("a.cloudant.com:443"));
        assert!(!is("couchdb.cloudant-mirror.svc"));
        assert!(!is("notcloudant.com"));
    }
}
