//! One database, and the small requests that everything needs of it.

use std::time::Instant;

use http::{Method, StatusCode};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Class, Couch, Error, Request};
use crate::marker::{MARKER_ID, Marker, PIN_ID, PinRecord, SEAL_KEY};

#[derive(Clone, Debug)]
pub struct Database {
    couch: Couch,
    name: String,
    /// The node and the file, if this is one copy of a shard.
    copy: Option<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CreateOptions {
    pub partitioned: bool,
    /// `None` leaves it to the server.
    pub shards: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "RawInfo")]
pub struct DatabaseInfo {
    /// Live documents, Timebox's own design docs included.
    pub doc_count: u64,
    pub doc_del_count: u64,
    /// Opaque. An idle cluster can give different strings for the same state.
    pub update_seq: String,
    /// How many purges there have been.
    pub purges: u64,
    /// The creation time in Unix seconds, where the server gives it.
    pub instance_start_time: Option<i64>,
    pub partitioned: bool,
    pub shards: Option<u32>,
    /// How many copies each shard has.
    pub copies: Option<u32>,
    pub file_bytes: u64,
    /// The size of the live documents, uncompressed.
    pub data_bytes: u64,
}

impl DatabaseInfo {
    /// Live and deleted documents. Only a purge lowers it.
    pub fn documents(&self) -> u64 {
        self.doc_count + self.doc_del_count
    }
}

#[derive(Deserialize)]
struct RawInfo {
    doc_count: u64,
    doc_del_count: u64,
    update_seq: String,
    #[serde(flatten)]
    rest: Value,
}

impl From<RawInfo> for DatabaseInfo {
    fn from(
        RawInfo {
            doc_count,
            doc_del_count,
            update_seq,
            rest,
        }: RawInfo,
    ) -> Self {
        let number = |value: &Value| value.as_u64().or(value.as_str().map(sequence_number));
        let small = |value: &Value| number(value).and_then(|n| n.try_into().ok());
        let started = number(&rest["instance_start_time"]).filter(|&seconds| seconds > 0);
        Self {
            doc_count,
            doc_del_count,
            update_seq,
            purges: number(&rest["purge_seq"]).unwrap_or_default(),
            instance_start_time: started.and_then(|seconds| seconds.try_into().ok()),
            partitioned: rest["props"]["partitioned"] == true,
            shards: small(&rest["cluster"]["q"]),
            copies: small(&rest["cluster"]["n"]),
            file_bytes: number(&rest["sizes"]["file"]).unwrap_or_default(),
            data_bytes: number(&rest["sizes"]["external"]).unwrap_or_default(),
        }
    }
}

/// The number that starts a sequence string: the sum over one copy of each shard.
pub fn sequence_number(seq: &str) -> u64 {
    seq.split('-')
        .next()
        .and_then(|number| number.parse().ok())
        .unwrap_or_default()
}

/// A `_security` object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Security(pub Map<String, Value>);

impl Security {
    /// The object as its owner wrote it.
    pub fn without_seal(mut self) -> Self {
        self.0.shift_remove(SEAL_KEY);
        self
    }

    /// Whether it keeps anonymous users out. Cloudant goes by its own key unless told not to.
    pub fn is_private(&self, on_cloudant: bool) -> bool {
        if !on_cloudant || self.0.get("couchdb_auth_only") == Some(&Value::Bool(true)) {
            return self.names_members();
        }
        let anonymous = self
            .0
            .get("cloudant")
            .and_then(|users| users["nobody"].as_array());
        anonymous.is_none_or(Vec::is_empty)
    }

    /// Whether it grants nothing to anybody in particular, as in a new database.
    pub fn is_default(&self) -> bool {
        let admins_only = serde_json::json!({ "roles": ["_admin"] });
        self.0.values().all(|group| *group == admins_only)
    }

    /// On CouchDB, a database whose `_security` names no members is open to everyone.
    pub fn names_members(&self) -> bool {
        let listed = |kind| {
            self.0
                .get("members")
                .and_then(|members| members[kind].as_array())
        };
        ["names", "roles"]
            .into_iter()
            .any(|kind| listed(kind).is_some_and(|list| !list.is_empty()))
    }
}

impl Database {
    pub(super) fn new(couch: Couch, name: &str) -> Self {
        Self {
            couch,
            name: name.to_owned(),
            copy: None,
        }
    }

    /// One node's copy of a shard, which only a server admin may read.
    pub(crate) fn copy(&self, node: &str, file: &str) -> Self {
        Self {
            copy: Some((node.to_owned(), file.to_owned())),
            ..self.clone()
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn couch(&self) -> &Couch {
        &self.couch
    }

    /// See [`Couch::background`].
    pub fn background(&self) -> Self {
        Self {
            couch: self.couch.background(),
            ..self.clone()
        }
    }

    /// `path` holds unencoded segments. The first may be a document id such as `_design/app`.
    pub fn get(&self, path: &[&str]) -> Request {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &[&str]) -> Request {
        self.request(Method::POST, path)
    }

    /// There is no `delete`: write a document with `_deleted`, which cannot hit the database itself.
    pub fn put(&self, path: &[&str]) -> Request {
        self.request(Method::PUT, path)
    }

    fn request(&self, method: Method, path: &[&str]) -> Request {
        let mut segments = match &self.copy {
            Some((node, file)) => vec!["_node", node, file],
            None => vec![self.name.as_str()],
        };
        match path.first().and_then(|id| id.split_once('/')) {
            Some((kind @ ("_design" | "_local"), name)) => {
                segments.extend([kind, name].iter().chain(&path[1..]));
            }
            _ => segments.extend(path),
        }
        Request::new(&self.couch, method, segments)
    }

    /// `None` if the database does not exist.
    pub async fn info(&self) -> Result<Option<DatabaseInfo>, Error> {
        self.get(&[]).optional().await
    }

    /// Succeeds if the database exists afterwards, whoever made it.
    pub async fn create(&self, options: CreateOptions) -> Result<(), Error> {
        let mut request = self.put(&[]);
        if options.partitioned {
            request = request.query("partitioned", true);
        }
        if let Some(shards) = options.shards {
            request = request.query("q", shards);
        }
        match request.json::<IgnoredAny>().await {
            Err(error) if error.status() != Some(412) => Err(error),
            _ => Ok(()),
        }
    }

    /// Sent once, and not after `latest`: the checks made before it would not cover anything else.
    pub(crate) async fn delete_for_good(&self, latest: Instant) -> Result<(), Error> {
        self.request(Method::DELETE, &[])
            .once()
            .send_by(latest)
            .json::<IgnoredAny>()
            .await
            .map(drop)
    }

    pub async fn security(&self) -> Result<Security, Error> {
        self.get(&["_security"]).json().await
    }

    pub async fn set_security(&self, security: &Security) -> Result<(), Error> {
        self.put(&["_security"])
            .json_body(security)
            .json::<IgnoredAny>()
            .await
            .map(drop)
    }

    /// `None` if the marker is absent, or so damaged that it names nobody.
    pub async fn marker(&self) -> Result<Option<Marker>, Error> {
        self.record(MARKER_ID).await
    }

    pub async fn set_marker(&self, marker: &Marker) -> Result<(), Error> {
        (self.set_record(MARKER_ID, marker, marker.pin.is_some())).await
    }

    pub async fn pin_record(&self) -> Result<PinRecord, Error> {
        Ok(self.record(PIN_ID).await?.unwrap_or_default())
    }

    /// Changes it by a write alone: a deletion would have no revision to outvote a stale copy with.
    /// A pin is written even if it is there, since an earlier try may have left it on too few copies.
    pub async fn update_pin_record(
        &self,
        change: impl FnOnce(&mut PinRecord),
    ) -> Result<(), Error> {
        let stored = self.pin_record().await?;
        let mut record = stored.clone();
        change(&mut record);
        if record.pinned || record != stored {
            self.set_record(PIN_ID, &record, record.pinned).await?;
        }
        Ok(())
    }

    async fn record<T: DeserializeOwned>(&self, id: &str) -> Result<Option<T>, Error> {
        let stored: Option<Value> = self.get(&[id]).cost(Class::Read, 1).optional().await?;
        Ok(stored.and_then(|stored| serde_json::from_value(stored).ok()))
    }

    async fn set_record(&self, id: &str, body: &impl Serialize, pins: bool) -> Result<(), Error> {
        // A cluster never repairs a `_local` document, and tells its versions apart by revision
        // alone. With one each, the copies that took a write outvote a node that was away.
        let revision = format!("0-{}", chrono::Utc::now().timestamp_micros());
        let request = (self.put(&[id]).query("rev", revision))
            .cost(Class::Write, 1)
            .json_body(body);
        let outcome = request.parse_reply(|reply, body| {
            if pins && reply.status() == StatusCode::ACCEPTED {
                return Err("too few copies took the pin for it to last; try again when the other nodes are back".to_owned());
            }
            serde_json::from_slice::<IgnoredAny>(&body).map_err(|error| error.to_string())
        });
        outcome.await.map(drop)
    }
}
