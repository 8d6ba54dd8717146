//! Makes the real CouchDB behave as IBM documents Cloudant. Where IBM's pages disagree or are
//! silent, it takes the reading that is hardest on Timebox.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::iam::Iam;
use crate::support::*;

/// The `User-Agent` of the application that shares the instance with Timebox.
pub const APPLICATION: &str = "application";
const WINDOW: Duration = Duration::from_secs(1);
/// The lowest of the figures that IBM gives.
const LARGEST_REQUEST: usize = 10_000_000;
const TIME_LIMIT: Duration = Duration::from_secs(60);
const SECURITY_KEYS: [&str; 4] = ["admins", "members", "cloudant", "couchdb_auth_only"];
const READ: usize = 0;
const WRITE: usize = 1;
const QUERY: usize = 2;

/// Reads, writes and global queries.
pub type Units = [usize; 3];

#[derive(Clone, Copy)]
pub struct Profile {
    /// Each second.
    pub capacity: Units,
    pub database_cap: usize,
    /// IAM only, with no capacity endpoints.
    pub is_gen2: bool,
    pub drops_unknown_security_keys: bool,
    /// The status for an endpoint that the role does not list.
    pub unlisted_status: u16,
}

impl Profile {
    pub fn standard(units: usize) -> Self {
        Self {
            capacity: [100, 50, 5].map(|rate| rate * units),
            database_cap: 200,
            is_gen2: false,
            drops_unknown_security_keys: false,
            unlisted_status: 403,
        }
    }

    pub fn lite() -> Self {
        Self {
            capacity: [20, 10, 5],
            database_cap: 20,
            ..Self::standard(1)
        }
    }

    pub fn gen2(units: usize) -> Self {
        Self {
            is_gen2: true,
            drops_unknown_security_keys: true,
            unlisted_status: 401,
            ..Self::standard(units)
        }
    }
}

#[derive(Clone)]
pub struct Cloudant {
    pub iam: Iam,
    pub profile: Arc<Mutex<Profile>>,
    pub ledger: Arc<Mutex<Ledger>>,
    couch: CouchServer,
}

#[derive(Default)]
pub struct Ledger {
    pub application: Spending,
    /// By every other client.
    pub timebox: Spending,
    /// Each request that was refused, apart from expired tokens and the optional endpoints.
    pub refused: Vec<String>,
}

#[derive(Default)]
pub struct Spending {
    pub total: Units,
    /// The most in any one second.
    pub peak: Units,
    recent: VecDeque<(Instant, usize, usize)>,
}

enum Access {
    Free,
    Charged {
        class: usize,
        units: usize,
    },
    /// Not for the role, but a client may ask once it can do without.
    Optional,
    Unlisted,
}

impl Cloudant {
    /// Takes over `proxy`. A later hook can pass requests on to [`Self::answer`].
    pub async fn before(couch: &CouchServer, proxy: &Proxy, profile: Profile) -> Self {
        couch
            .set_config("couchdb", "max_document_size", "1000000")
            .await;
        couch
            .set_config("couchdb", "max_attachment_size", "10000000")
            .await;
        let cloudant = Self {
            iam: Iam::start().await,
            profile: Arc::new(Mutex::new(profile)),
            ledger: Arc::default(),
            couch: couch.clone(),
        };
        let shared = cloudant.clone();
        proxy.hook(move |call| shared.clone().answer(call));
        cloudant
    }

    #[track_caller]
    pub fn assert_nothing_refused(&self) {
        assert_eq!(self.ledger.lock().refused, [""; 0]);
    }

    pub async fn answer(self, mut call: Call) -> Reply {
        let profile = *self.profile.lock();
        let request = format!("{} {}?{}", call.method, call.path, call.query);
        let refuse = |status, error, reason: &str| {
            self.ledger
                .lock()
                .refused
                .push(format!("{status} {request}: {reason}"));
            Reply::couch_error(status, error, reason)
        };
        let bearer = call
            .header("authorization")
            .and_then(|it| it.strip_prefix("Bearer "));
        match bearer {
            Some(token) if self.iam.accepts(token) => {
                let admin = format!("{}:{}", self.couch.user, self.couch.password);
                let admin = format!("Basic {}", BASE64_STANDARD.encode(admin));
                call.headers.insert("authorization", admin.parse().unwrap());
            }
            Some(token) => {
                return Reply::couch_error(401, "unauthorized", &format!("{token} has expired"));
            }
            None if profile.is_gen2 => return refuse(401, "unauthorized", "only IAM is accepted"),
            // CouchDB checks legacy credentials itself.
            None => {}
        }
        if call.body().await.len() > LARGEST_REQUEST {
            return refuse(413, "too_large", "the request entity is too large");
        }
        if let Some(reply) = capacity(&call, &profile) {
            return reply;
        }

        let documents = call.json().await["docs"].as_array().map_or(1, Vec::len);
        let (method, path) = (call.method.to_string(), call.path.clone());
        let path: Vec<_> = path.split('/').filter(|it| !it.is_empty()).collect();
        match access(&method, &path, documents) {
            Access::Free => {}
            Access::Optional => {
                return Reply::couch_error(
                    profile.unlisted_status,
                    "forbidden",
                    "access is denied",
                );
            }
            Access::Unlisted => {
                return refuse(profile.unlisted_status, "forbidden", "access is denied");
            }
            Access::Charged { class, units } => {
                let is_application = call.header("user-agent") == Some(APPLICATION);
                if !self
                    .ledger
                    .lock()
                    .charge(class, units, profile.capacity[class], is_application)
                {
                    return refuse(429, "too_many_requests", "the capacity is used up");
                }
            }
        }
        match (method.as_str(), &path[..]) {
            ("PUT", [_]) if call.parameter("q").is_some() => {
                return refuse(
                    403,
                    "forbidden",
                    "q cannot be set on a multi-tenant cluster",
                );
            }
            ("PUT", [_]) if self.couch.all_databases().await.len() >= profile.database_cap => {
                return refuse(403, "forbidden", "too many databases");
            }
            ("PUT", [_, "_security"]) if profile.drops_unknown_security_keys => {
                let mut security = call.json().await;
                let keys = security.as_object_mut().unwrap();
                keys.retain(|key, _| SECURITY_KEYS.contains(&key.as_str()));
                call.set_body(security.to_string());
            }
            _ => {}
        }

        let Ok(reply) = tokio::time::timeout(TIME_LIMIT, call.forward()).await else {
            return refuse(504, "timeout", "the request took too long");
        };
        match (reply.status, &path[..]) {
            (413, _) => refuse(413, "document_too_large", "over 1 MB"),
            // CouchDB names its admins in a new database, and Cloudant nobody.
            (201, [database]) if method == "PUT" => {
                self.couch
                    .put(&format!("{database}/_security"), &json!({}))
                    .await;
                reply
            }
            (200, []) => {
                reply
                    .map_json(|it| it["vendor"] = json!({"name": "IBM Cloudant"}))
                    .await
            }
            _ => reply,
        }
    }
}

fn capacity(call: &Call, profile: &Profile) -> Option<Reply> {
    let [read, write, query] = profile.capacity;
    let kind = call.path.strip_prefix("/_api/v2/user/capacity/")?;
    let current: Value = match kind {
        _ if call.method != "GET" => return None,
        "databases" | "throughput" if profile.is_gen2 => {
            return Some(Reply::couch_error(404, "not_found", "no such endpoint"));
        }
        "databases" => json!({"total": profile.database_cap}),
        "throughput" => json!({"read": read, "write": write, "query": query}),
        _ => return None,
    };
    Some(Reply::json(200, &json!({"current": {kind: current}})))
}

/// What the Manager role may call, and what it costs.
fn access(method: &str, path: &[&str], documents: usize) -> Access {
    let charged = |class, units| Access::Charged { class, units };
    let is_name = |segment: &str| !segment.starts_with('_');
    let (database, rest) = match (method, path) {
        (
            "GET" | "HEAD",
            [] | ["_all_dbs" | "_session" | "_up" | "_uuids" | "_membership" | "_active_tasks"],
        )
        | ("GET", ["_scheduler", "jobs" | "docs"])
        | ("POST", ["_dbs_info" | "_session"]) => return Access::Free,
        (_, [database, rest @ ..]) => (database, rest),
        _ => return Access::Unlisted,
    };
    match (method, rest) {
        _ if !is_name(database) => Access::Unlisted,
        ("GET" | "HEAD" | "PUT" | "DELETE", [])
        | ("GET" | "PUT", ["_security"])
        | ("POST", ["_explain" | "_revs_diff"])
        | ("GET", ["_shards"] | ["_design", _, "_info"]) => Access::Free,
        (_, ["_local_docs" | "_revs_limit"]) => Access::Optional,
        ("POST", ["_bulk_get"]) => charged(READ, documents),
        ("POST", [] | ["_bulk_docs"]) => charged(WRITE, documents),
        // IBM's table of charges lists neither `_changes` nor `_design_docs`.
        ("GET" | "POST", ["_all_docs" | "_changes"] | ["_design", _, "_view" | "_search", _])
        | ("GET", ["_design_docs"])
        | ("POST", ["_find"]) => charged(QUERY, 1),
        ("GET", ["_partition", _, "_design", _, "_view" | "_search", _]) => charged(READ, 1),
        (_, [id, attachment @ ..]) => {
            let is_document = match (*id, attachment) {
                ("_design" | "_local", [_]) => true,
                ("_design", [_, name]) => is_name(name),
                _ => is_name(id),
            };
            match method {
                "GET" | "HEAD" if is_document => charged(READ, 1),
                "PUT" | "DELETE" if is_document => charged(WRITE, 1),
                _ => Access::Unlisted,
            }
        }
        _ => Access::Unlisted,
    }
}

impl Ledger {
    /// Says whether the last second has room for it.
    fn charge(
        &mut self,
        class: usize,
        units: usize,
        capacity: usize,
        is_application: bool,
    ) -> bool {
        let (payer, other) = match is_application {
            true => (&mut self.application, &mut self.timebox),
            false => (&mut self.timebox, &mut self.application),
        };
        let own = payer.in_window(class) + units;
        if own + other.in_window(class) > capacity {
            return false;
        }
        payer.recent.push_back((Instant::now(), class, units));
        payer.total[class] += units;
        payer.peak[class] = payer.peak[class].max(own);
        true
    }
}

impl Spending {
    fn in_window(&mut self, wanted: usize) -> usize {
        self.recent.retain(|(at, ..)| at.elapsed() < WINDOW);
        let charges = self.recent.iter().filter(|(_, class, _)| *class == wanted);
        charges.map(|(.., units)| units).sum()
    }
}

#[tokio::test]
async fn the_stand_in_refuses_what_cloudant_would() {
    let couch = CouchServer::lease().await;
    let proxy = Proxy::start(&couch.url).await;
    let cloudant = Cloudant::before(&couch, &proxy, Profile::lite()).await;
    let mut through = couch.clone();
    through.url = proxy.url.clone();
    through.create_database("a").await;
    let cases = [
        ("GET", "_node/_local/_config", json!(null), 403),
        ("POST", "a/_purge", json!({}), 403),
        ("PUT", "b?q=2", json!(null), 403),
        (
            "POST",
            "a/_bulk_docs",
            json!({"docs": vec![json!({}); 11]}),
            429,
        ),
        (
            "PUT",
            "a/large",
            json!({"text": "x".repeat(1_000_001)}),
            413,
        ),
    ];
    for (method, path, body, status) in &cases {
        let body = Some(body).filter(|body| !body.is_null());
        assert_eq!(through.send(method, path, body).await.0, *status, "{path}");
    }
    assert_eq!(cloudant.ledger.lock().refused.len(), cases.len());
    *cloudant.profile.lock() = Profile::gen2(1);
    assert_eq!(through.send("GET", "a", None).await.0, 401);
}
