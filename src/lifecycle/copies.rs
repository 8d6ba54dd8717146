//! Asks a cluster whether every copy of a database holds the same revisions.
//!
//! One stale copy can answer every read, so an archive can match the database twice over and
//! still lack writes that only the other copies have.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Error;
use super::shards::shards;
use crate::couch::{self, Couch, Database};

const ROWS_PER_PAGE: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Copies {
    Agree,
    /// The server does not show its nodes, as on Cloudant.
    NotTold,
}

/// Fails if a node that holds a copy may be out of reach. Cheap, so it also comes before the seal.
pub(super) async fn check_nodes(couch: &Couch) -> Result<Copies, Error> {
    #[derive(Deserialize)]
    struct Membership {
        all_nodes: BTreeSet<String>,
        cluster_nodes: BTreeSet<String>,
    }

    if couch.is_cloudant() {
        return Ok(Copies::NotTold);
    }
    let nodes: Membership = match couch.get(&["_membership"]).json().await {
        Err(error) if is_withheld(&error) => return Ok(Copies::NotTold),
        nodes => nodes?,
    };
    match nodes.cluster_nodes.difference(&nodes.all_nodes).next() {
        Some(node) => Err(Error::CopiesDisagree(format!(
            "the node {node} is not connected"
        ))),
        None => Ok(Copies::Agree),
    }
}

pub(super) async fn compare(db: &Database) -> Result<Copies, Error> {
    #[derive(Deserialize)]
    struct ShardMap {
        shard_suffix: Vec<u8>,
    }

    let couch = db.couch();
    if check_nodes(couch).await? == Copies::NotTold {
        return Ok(Copies::NotTold);
    }
    let mut shards = shards(db).await?;
    shards.retain(|shard| shard.nodes.len() > 1);
    if shards.is_empty() {
        return Ok(Copies::Agree);
    }
    let suffix = match couch
        .get(&["_node", "_local", "_dbs", db.name()])
        .json::<ShardMap>()
        .await
    {
        Err(error) if is_withheld(&error) => return Ok(Copies::NotTold),
        map => String::from_utf8_lossy(&map?.shard_suffix).into_owned(),
    };
    for shard in shards {
        let file = format!("shards/{}/{}{suffix}", shard.range, db.name());
        let digests = try_join_all(
            shard
                .nodes
                .iter()
                .map(|node| leaves_digest(couch, node, &file)),
        )
        .await?;
        if let Some(odd) = digests.iter().position(|digest| *digest != digests[0]) {
            let (range, one, other) = (&shard.range, &shard.nodes[0], &shard.nodes[odd]);
            return Err(Error::CopiesDisagree(format!(
                "shard {range} differs between {one} and {other}"
            )));
        }
    }
    Ok(Copies::Agree)
}

/// A sum, since each copy lists the same leaves in its own order. Counts alone would miss an update.
async fn leaves_digest(couch: &Couch, node: &str, file: &str) -> Result<u128, Error> {
    #[derive(Deserialize)]
    struct Page {
        results: Vec<Row>,
        last_seq: u64,
    }
    #[derive(Deserialize)]
    struct Row {
        id: String,
        changes: Vec<Leaf>,
    }
    #[derive(Deserialize)]
    struct Leaf {
        rev: String,
    }

    let (mut since, mut sum) = (0, 0u128);
    loop {
        let request = couch
            .get(&["_node", node, file, "_changes"])
            .query("style", "all_docs");
        let page = request
            .query("since", since)
            .query("limit", ROWS_PER_PAGE)
            .optional::<Page>()
            .await?;
        let page = page.ok_or_else(|| {
            Error::CopiesDisagree(format!("the node {node} has no copy of {file}"))
        })?;
        if page.results.is_empty() {
            return Ok(sum);
        }
        for row in &page.results {
            for leaf in &row.changes {
                let hash = Sha256::new()
                    .chain_update(&leaf.rev)
                    .chain_update("/")
                    .chain_update(&row.id)
                    .finalize();
                sum = sum.wrapping_add(u128::from_le_bytes(std::array::from_fn(|at| hash[at])));
            }
        }
        since = page.last_seq;
    }
}

fn is_withheld(error: &couch::Error) -> bool {
    matches!(error.status(), Some(401 | 403..=405))
}
