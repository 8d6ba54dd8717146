//! A database's shards, for checks that must reach every one of them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;

use crate::couch::{Database, Error};

/// Far more than it takes to hit the narrowest range that resharding makes in practice.
const KEY_ATTEMPTS: u32 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Shard {
    /// As CouchDB writes it, such as `00000000-7fffffff`.
    pub range: String,
    /// The nodes that should hold a copy.
    pub nodes: Vec<String>,
    hashes: RangeInclusive<u32>,
}

impl Shard {
    /// The first of `candidate(0)`, `candidate(1)`… that CouchDB places in this shard, as a
    /// document id or, in a partitioned database, as a partition.
    pub fn key(&self, candidate: impl Fn(u32) -> String) -> Option<String> {
        (0..KEY_ATTEMPTS).map(candidate).find(|key| {
            let mut crc = flate2::Crc::new();
            crc.update(key.as_bytes());
            self.hashes.contains(&crc.sum())
        })
    }
}

pub async fn shards(db: &Database) -> Result<Vec<Shard>, Error> {
    #[derive(Deserialize)]
    struct Map {
        shards: BTreeMap<String, Vec<String>>,
    }

    let shard = |(range, nodes): (String, Vec<String>)| {
        let (first, last) = range.split_once('-')?;
        let hashes = u32::from_str_radix(first, 16).ok()?..=u32::from_str_radix(last, 16).ok()?;
        Some(Shard {
            range,
            nodes,
            hashes,
        })
    };
    let read = |body: &[u8]| {
        let map: Map = serde_json::from_slice(body).ok()?;
        map.shards
            .into_iter()
            .map(shard)
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty())
    };
    db.get(&["_shards"])
        .parse(|body| read(&body).ok_or("it is not a shard map"))
        .await
}
