//! Asks a cluster whether every copy of a database holds the same.
//!
//! One stale copy can answer every read, so an archive can match the database twice over and
//! still lack writes that only the other copies have.

use std::collections::{BTreeMap, BTreeSet};

use backon::{ExponentialBuilder, Retryable};
use futures::future::try_join_all;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Error;
use super::shards::{Shard, shards};
use crate::archive::locals::LocalDigest;
use crate::couch::{self, Couch, Database, Security};

const ROWS_PER_PAGE: usize = 5000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Copies {
    Agree(Positions),
    /// The server does not show its nodes, as on Cloudant.
    NotTold,
}

/// Where each copy's own changes feed ended, by node and file.
type Positions = BTreeMap<(String, String), u64>;

/// How much a check reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Look {
    Whole,
    WithoutLocals,
}

impl Copies {
    /// Whether some shard is known to have more than one.
    pub fn are_several(&self) -> bool {
        matches!(self, Self::Agree(positions) if !positions.is_empty())
    }

    /// A server that told once must tell again, or one stray refusal would skip the comparison.
    pub fn told_like(self, earlier: &Self) -> Result<Self, Error> {
        match (earlier, &self) {
            (Self::Agree(_), Self::NotTold) => {
                Err(disagree("the server no longer shows its nodes"))
            }
            _ => Ok(self),
        }
    }

    /// Fails if they have ceased to agree, or any has taken a document. It is quick, since it
    /// reads only the end of each feed.
    pub async fn confirm(&self, db: &Database, look: Look) -> Result<(), Error> {
        if let Self::Agree(positions) = self {
            let now = compare_once(db, Some(positions), look).await?;
            now.told_like(self)?;
        }
        Ok(())
    }
}

/// Whether the server tells. Fails if a node that holds a copy may be out of reach.
async fn shows_nodes(couch: &Couch) -> Result<bool, Error> {
    #[derive(Deserialize)]
    struct Membership {
        all_nodes: BTreeSet<String>,
        cluster_nodes: BTreeSet<String>,
    }

    if couch.is_cloudant() {
        return Ok(false);
    }
    let nodes: Membership = match couch.get(&["_membership"]).json().await {
        Err(error) if is_withheld(&error) => return Ok(false),
        nodes => nodes?,
    };
    match nodes.cluster_nodes.difference(&nodes.all_nodes).next() {
        Some(node) => Err(disagree(format!("the node {node} is not connected"))),
        None => Ok(true),
    }
}

/// Fails unless all copies agree, or the server does not tell.
pub(super) async fn compare(db: &Database) -> Result<Copies, Error> {
    let db = db.background();
    // Internal replication takes five seconds to bring a write to every copy. This waits seven.
    (|| compare_once(&db, None, Look::Whole))
        .retry(ExponentialBuilder::new())
        .when(|error| matches!(error, Error::CopiesDisagree(_)))
        .await
}

async fn compare_once(
    db: &Database,
    earlier: Option<&Positions>,
    look: Look,
) -> Result<Copies, Error> {
    #[derive(Deserialize)]
    struct ShardMap {
        shard_suffix: Vec<u8>,
    }

    let couch = db.couch();
    if !shows_nodes(couch).await? {
        return Ok(Copies::NotTold);
    }
    let mut shards = shards(db).await?;
    shards.retain(|shard| shard.nodes.len() > 1);
    let mut positions = Positions::new();
    if shards.is_empty() {
        return Ok(Copies::Agree(positions));
    }
    let map = couch.get(&["_node", "_local", "_dbs", db.name()]);
    let suffix = match map.optional::<ShardMap>().await {
        Ok(Some(map)) => String::from_utf8_lossy(&map.shard_suffix).into_owned(),
        Ok(None) => return Err(disagree("a node has yet to learn of the database")),
        Err(error) if is_withheld(&error) => return Ok(Copies::NotTold),
        Err(error) => return Err(error.into()),
    };
    for Shard { range, nodes, .. } in shards {
        let file = format!("shards/{range}/{}{suffix}", db.name());
        let key = |node: &String| (node.clone(), file.clone());
        let since = |node| earlier.map(|earlier| earlier.get(&key(node)).copied().unwrap_or(0));
        let read = |node| Contents::read(db, String::as_str(node), &file, since(node), look);
        let copies = try_join_all(nodes.iter().map(read)).await?;
        for (node, copy) in nodes.iter().zip(&copies) {
            positions.insert(key(node), copy.position);
            if let Some(difference) = copies[0].difference(copy) {
                let first = &nodes[0];
                return Err(disagree(format!(
                    "{first} and {node} differ in shard {range}, in {difference}"
                )));
            }
        }
    }
    Ok(Copies::Agree(positions))
}

/// What an archive takes from whichever copy answers first.
struct Contents {
    leaves: u128,
    position: u64,
    locals: Option<String>,
    security: Security,
}

impl Contents {
    /// With `since`, the copy's feed must end there.
    async fn read(
        db: &Database,
        node: &str,
        file: &str,
        since: Option<u64>,
        look: Look,
    ) -> Result<Self, Error> {
        let copy = db.copy(node, file);
        let security = match copy.security().await {
            Err(error) if error.is_not_found() => {
                return Err(disagree(format!("the node {node} has no copy of {file}")));
            }
            security => security?.without_seal(),
        };
        let locals = match look {
            Look::Whole => Some(LocalDigest::of(&copy).await?),
            Look::WithoutLocals => None,
        };
        let (leaves, position) = leaves_digest(&copy, since.unwrap_or(0)).await?;
        if since.is_some_and(|since| since != position) {
            return Err(Error::changed(
                db,
                format!("a document was written to its copy on {node}"),
            ));
        }
        Ok(Self {
            leaves,
            position,
            locals,
            security,
        })
    }

    fn difference(&self, other: &Self) -> Option<&'static str> {
        if self.leaves != other.leaves {
            Some("its documents")
        } else if self.locals != other.locals {
            Some(
                "its _local documents; CouchDB never repairs those, so write or delete each of them again",
            )
        } else if self.security != other.security {
            Some("its _security; if that lasts, write it again")
        } else {
            None
        }
    }
}

/// A sum, since each copy lists the same leaves in its own order. Counts alone would miss an update.
/// Beside it, where the feed ends.
async fn leaves_digest(copy: &Database, mut since: u64) -> Result<(u128, u64), Error> {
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

    let mut sum = 0u128;
    loop {
        let request = copy.get(&["_changes"]).query("style", "all_docs");
        let request = request.query("since", since).query("limit", ROWS_PER_PAGE);
        let page: Page = request.json().await?;
        if page.results.is_empty() {
            return Ok((sum, since));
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

fn disagree(how: impl Into<String>) -> Error {
    Error::CopiesDisagree(how.into())
}

/// A gateway's refusal has no `error` field, and says nothing of what the server would tell.
fn is_withheld(error: &couch::Error) -> bool {
    let is_couchdbs = error
        .refusal()
        .is_some_and(|refusal| !refusal.error.is_empty());
    is_couchdbs && matches!(error.status(), Some(401 | 403..=405))
}
