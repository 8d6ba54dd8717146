//! Merging the boxes' rows into the order that one database would give them.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::Error;
use super::collate::{Order, Position};
use super::feed::{Feed, Row};
use super::json::Json;
use super::reduce::Reducer;

/// A stream of rows. It holds two pages of each box at most.
pub struct Rows {
    feeds: Vec<Feed>,
    heads: BinaryHeap<Head>,
    /// The feeds whose next row is not in `heads`.
    behind: Vec<usize>,
    order: Order,
    reducer: Option<Reducer>,
    skip: usize,
    limit: usize,
}

struct Head {
    position: Position,
    row: Row,
    feed: usize,
    order: Order,
}

impl Ord for Head {
    /// Reversed, since the heap gives its greatest first.
    fn cmp(&self, other: &Self) -> Ordering {
        let positions = self.order.positions(&other.position, &self.position);
        positions.then(other.feed.cmp(&self.feed))
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Head {}

impl Rows {
    /// With a `reducer`, rows with equal keys become one.
    pub(super) fn merge(
        feeds: Vec<Feed>,
        order: Order,
        reducer: Option<Reducer>,
        skip: usize,
        limit: usize,
    ) -> Self {
        Self {
            heads: BinaryHeap::with_capacity(feeds.len()),
            behind: (0..feeds.len()).rev().collect(),
            feeds,
            order,
            reducer,
            skip,
            limit,
        }
    }

    /// Do not call it again after an error.
    pub async fn next(&mut self) -> Result<Option<Row>, Error> {
        while self.limit > 0 {
            let Some(row) = self.next_merged().await? else {
                break;
            };
            if self.skip == 0 {
                self.limit -= 1;
                return Ok(Some(row));
            }
            self.skip -= 1;
        }
        Ok(None)
    }

    async fn next_merged(&mut self) -> Result<Option<Row>, Error> {
        while let Some(feed) = self.behind.pop() {
            if let Some((position, row)) = self.feeds[feed].next().await? {
                self.heads.push(Head {
                    position,
                    row,
                    feed,
                    order: self.order,
                });
            }
        }
        let Some(mut first) = self.pop_if(|_| true) else {
            return Ok(None);
        };
        let Some(reducer) = self.reducer else {
            return Ok(Some(first.row));
        };
        let order = self.order;
        let is_same = |head: &Head| order.positions(&head.position, &first.position).is_eq();
        let mut total = value_of(&first.row);
        while let Some(head) = self.pop_if(is_same) {
            let value = value_of(&head.row);
            total = reducer
                .combine(&total, &value)
                .ok_or_else(|| Error::Unaddable {
                    database: self.feeds[head.feed].database.to_string(),
                    key: head.position.key.to_string(),
                    total: total.to_string(),
                    value: value.to_string(),
                })?;
        }
        first.row.value = Some(total.to_raw());
        first.row.database = None;
        Ok(Some(first.row))
    }

    fn pop_if(&mut self, is_wanted: impl Fn(&Head) -> bool) -> Option<Head> {
        self.heads.peek().filter(|head| is_wanted(head))?;
        let head = self.heads.pop()?;
        self.behind.push(head.feed);
        Some(head)
    }
}

/// The view's pager has read it once already; were it unreadable, null would add up to nothing.
fn value_of(row: &Row) -> Json {
    let value = row.value.as_deref().and_then(|raw| Json::read(raw).ok());
    value.unwrap_or(Json::Null)
}
