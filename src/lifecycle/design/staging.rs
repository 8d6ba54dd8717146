//! Builds changed indexes under a temporary name, so that no query waits for them.
//!
//! CouchDB names an index file by the definition that made it, so the real design doc finds its
//! indexes ready the moment it is written.

use std::time::Duration;

use serde::de::IgnoredAny;

use super::{DesignDoc, digest};
use crate::couch::{Class, Database, Error, Request};
use crate::lifecycle::shards::shards;
use crate::marker::STAGING_PREFIX;

/// A query waits for its index and the build outlives it, so a short query is a poll.
const POLL: Duration = Duration::from_secs(1);

pub(super) fn id_for(id: &str) -> String {
    format!("{STAGING_PREFIX}{}", digest(&id))
}

/// Starts the indexes of the design doc `id`, and says whether they have all caught up.
pub(super) async fn is_built(
    db: &Database,
    id: &str,
    doc: &DesignDoc,
    partitioned: bool,
) -> Result<bool, Error> {
    // A partitioned index can only be asked about one partition, which is on one shard.
    let mut partitions = Vec::new();
    if doc.is_partitioned(partitioned) {
        partitions.extend(
            shards(db)
                .await?
                .iter()
                .filter_map(|shard| shard.key(|n| n.to_string())),
        );
    }
    let name = id.trim_start_matches("_design/");
    let mut scopes: Vec<_> = partitions
        .iter()
        .map(|key| vec!["_partition", key, "_design", name])
        .collect();
    if scopes.is_empty() {
        scopes.push(vec![id]);
    }
    for scope in scopes {
        let ask = |endpoint, index| {
            let class = if partitions.is_empty() {
                Class::Query
            } else {
                Class::Read
            };
            db.get(&[scope.as_slice(), &[endpoint, index]].concat())
                .query("limit", 1)
                .cost(class, 1)
                .once()
        };
        // A design doc's views are built together, and its search indexes one by one.
        if let Some(view) = doc.names("views").next()
            && !answers(ask("_view", view).query("reduce", false)).await?
        {
            return Ok(false);
        }
        for (field, endpoint) in [("indexes", "_search"), ("nouveau", "_nouveau")] {
            for index in doc.names(field) {
                match answers(ask(endpoint, index).query("q", "*:*")).await {
                    Ok(false) => return Ok(false),
                    // The server has no search service, so there is nothing to wait for.
                    Err(error) if !matches!(error.status(), Some(404 | 503)) => return Err(error),
                    _ => {}
                }
            }
        }
    }
    Ok(true)
}

/// Opens the indexes under the real design doc `id`. Otherwise they are closed when the temporary
/// one goes, and lose what they have not yet committed.
pub(super) async fn hand_over(
    db: &Database,
    id: &str,
    doc: &DesignDoc,
    partitioned: bool,
) -> Result<(), Error> {
    // The server takes a moment to notice the write, and then forgets an opening that came first.
    tokio::time::sleep(POLL).await;
    is_built(db, id, doc, partitioned).await.map(drop)
}

async fn answers(query: Request) -> Result<bool, Error> {
    match query.patience(POLL).json::<IgnoredAny>().await {
        Err(Error::Unreachable { .. }) => Ok(false),
        answer => answer.map(|_| true),
    }
}
