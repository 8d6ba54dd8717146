//! Agrees with an account's other collections on which boxes a full budget retires early.

use std::collections::BTreeSet;

use crate::operator::connections::Connection;
use crate::operator::context::{Context, Peer};
use crate::operator::problem::Problem;
use crate::operator::world::{Collection, Key};
use crate::plan::{self, Offer};

/// Posts the collection's offer. `None` while some collection has yet to post its own.
pub(super) async fn early_expiries(
    context: &Context,
    connection: &Connection,
    collection: &Collection,
    peers: &[Peer],
    offer: Offer,
    is_waiting: bool,
) -> Result<Option<BTreeSet<String>>, Problem> {
    // Another account's budget must not cost this one any boxes.
    let peers: Vec<_> = peers
        .iter()
        .filter(|peer| {
            peer.collection.account == collection.account && !peer.collection.policy.suspend
        })
        .collect();
    let offers: Option<Vec<_>> = {
        let mut board = connection.board.lock();
        board.offers.insert(collection.key.clone(), offer);
        board.waiting.retain(|key| *key != collection.key);
        board
            .waiting
            .extend(is_waiting.then(|| collection.key.clone()));
        if board.offers.values().all(|offer| offer.spare.is_empty()) {
            return Ok(Some(BTreeSet::new()));
        }
        peers
            .iter()
            .map(|peer| board.offers.get(&peer.collection.key).cloned())
            .collect()
    };
    let early = match offers {
        // Listed after the offers were read, so that a box deleted meanwhile is not made up for twice.
        Some(offers) => {
            let names = connection.couch.database_names().await?;
            Some(plan::early_expiries(&context.wants(peers), &names, &offers))
        }
        None => None,
    };
    if std::mem::replace(&mut connection.board.lock().early, early.clone()) != early {
        wake_those_with_spares(context, connection, &collection.key);
    }
    Ok(early)
}

/// A collection that cannot work offers nothing, and must not keep the others waiting for it.
pub(super) fn withdraw(context: &Context, connection: &Connection, key: &Key) {
    let before = connection
        .board
        .lock()
        .offers
        .insert(key.clone(), Offer::default());
    if before != Some(Offer::default()) {
        wake_those_with_spares(context, connection, key);
    }
}

/// Tells those who wait for a slot that one is free.
pub(super) fn slot_freed(context: &Context, connection: &Connection, account: &Key) {
    let waiting = connection.board.lock().waiting.clone();
    context
        .world
        .read()
        .wake_collections(|key, _| waiting.contains(key));
    context.connections.recount(account);
}

fn wake_those_with_spares(context: &Context, connection: &Connection, except: &Key) {
    let offers = connection.board.lock().offers.clone();
    let has_spares = |key: &Key| offers.get(key).is_some_and(|offer| !offer.spare.is_empty());
    context
        .world
        .read()
        .wake_collections(|key, _| key != except && has_spares(key));
}
