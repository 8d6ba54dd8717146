//! Seeded documents: the same seed gives the same ids, revisions and bodies.

use futures::{StreamExt, stream};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{CouchServer, encode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Written once, about 0.5 KB.
    Orders,
    /// Written once, about 0.1 KB.
    Readings,
    /// Written once, about 20 KB.
    Large,
    /// Orders of which 30% were updated, 5% deleted and 2% are in conflict.
    Churn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ids {
    Random,
    TimeOrdered,
}

#[derive(Clone, Copy, Debug)]
pub struct Dataset {
    pub shape: Shape,
    /// Distinct ids, deleted ones included.
    pub count: usize,
    pub ids: Ids,
    pub seed: u64,
}

impl Dataset {
    pub fn new(shape: Shape, count: usize) -> Self {
        Self {
            shape,
            count,
            ids: Ids::Random,
            seed: 1,
        }
    }

    pub fn ids(self, ids: Ids) -> Self {
        Self { ids, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Every leaf, as `_bulk_docs` takes it with `new_edits: false`.
    pub fn leaves(self) -> impl Iterator<Item = Value> + Send {
        let mut rng = StdRng::seed_from_u64(self.seed);
        (0..self.count).flat_map(move |index| self.document(index, &mut rng))
    }

    fn document(self, index: usize, rng: &mut StdRng) -> Vec<Value> {
        let id = match self.ids {
            Ids::Random => hash(rng),
            Ids::TimeOrdered => format!(
                "{:012x}{}",
                START * 1000 + index as u64 * 7,
                &hash(rng)[..20]
            ),
        };
        let body = match self.shape {
            Shape::Readings => reading(rng),
            Shape::Large => order(rng, 250),
            Shape::Orders | Shape::Churn => {
                let lines = rng.random_range(1..=8);
                order(rng, lines)
            }
        };
        let percentile = rng.random_range(0..100);
        if self.shape != Shape::Churn || percentile >= 37 {
            return vec![leaf(&id, &[], body, rng)];
        }
        let ancestors: Vec<_> = (0..rng.random_range(1..=5)).map(|_| hash(rng)).collect();
        let bodies = match percentile {
            0..5 => vec![json!({"_deleted": true})],
            5..7 => vec![body, order(rng, 2)],
            _ => vec![body],
        };
        bodies
            .into_iter()
            .map(|body| leaf(&id, &ancestors, body, rng))
            .collect()
    }
}

/// 2026-01-01, in Unix seconds.
const START: u64 = 1_767_225_600;
const MONTH: u64 = 30 * 24 * 3600;

fn hash(rng: &mut StdRng) -> String {
    format!("{:032x}", rng.random::<u128>())
}

fn leaf(id: &str, ancestors: &[String], mut body: Value, rng: &mut StdRng) -> Value {
    let history = [&[hash(rng)], ancestors].concat();
    body["_id"] = json!(id);
    body["_rev"] = json!(format!("{}-{}", history.len(), history[0]));
    body["_revisions"] = json!({"start": history.len(), "ids": history});
    body
}

fn reading(rng: &mut StdRng) -> Value {
    json!({
        "meter": rng.random_range(0..500),
        "at": START + rng.random_range(0..MONTH),
        "kwh": f64::from(rng.random_range(0..4000)) / 100.0,
    })
}

fn order(rng: &mut StdRng, lines: usize) -> Value {
    const PRODUCTS: [&str; 4] = [
        "Oak shelf, 80 cm",
        "Brass hinge",
        "Crème brûlée torch",
        "Linen apron",
    ];
    let placed = START + rng.random_range(0..MONTH);
    let lines: Vec<_> = (0..lines)
        .map(|_| {
            json!({
                "product_id": rng.random_range(0..10_000),
                "product": PRODUCTS[rng.random_range(0..PRODUCTS.len())],
                "quantity": rng.random_range(1..10),
                "price": f64::from(rng.random_range(1..10_000)) / 100.0,
            })
        })
        .collect();
    let status = ["open", "paid", "shipped"][rng.random_range(0..3)];
    json!({
        "type": "order",
        "customer": rng.random_range(0..100_000_000),
        "status": status,
        "placed_at": chrono::DateTime::from_timestamp(placed as i64, 0),
        "lines": lines,
    })
}

impl CouchServer {
    /// Fills a database, which is created if need be.
    pub async fn seed(&self, database: &str, dataset: Dataset) {
        if !self.has_database(database).await {
            self.create_database(database).await;
        }
        let size = if dataset.shape == Shape::Large {
            100
        } else {
            2000
        };
        let batches = dataset.leaves().batching(|leaves| {
            Some(leaves.take(size).collect_vec()).filter(|batch| !batch.is_empty())
        });
        stream::iter(batches)
            .for_each_concurrent(2, |batch| self.write_leaves(database, batch))
            .await;
    }

    /// Stores revisions exactly as given, the way a replicator does, and waits for every copy.
    pub async fn write_leaves(&self, database: &str, leaves: Vec<Value>) {
        let path = format!("{}/_bulk_docs?w=3", encode(database));
        let refused = self
            .post(&path, &json!({"new_edits": false, "docs": leaves}))
            .await;
        assert_eq!(refused, json!([]), "{database} refused documents");
    }
}
