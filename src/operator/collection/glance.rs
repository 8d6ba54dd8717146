//! A cheap look at a settled collection, to see whether it needs a pass.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use futures::future::OptionFuture;

use crate::calendar::Slot;
use crate::couch::{Error, Security};
use crate::lifecycle::design::revisions_digest;
use crate::operator::connections::Connection;
use crate::operator::context::Context;
use crate::operator::world::Collection;
use crate::plan::{BoxState, DesignSource};

/// How long before a rotation the sources get their last look.
const LAST_LOOK: TimeDelta = TimeDelta::seconds(5);

pub(super) struct Glance {
    collection: Arc<Collection>,
    connection: Arc<Connection>,
    current: Slot,
    sources: Sources,
    boxes: Vec<Slot>,
    last_look: Option<DateTime<Utc>>,
}

/// What the upcoming boxes copy.
#[derive(PartialEq)]
struct Sources {
    design_docs: Option<String>,
    security: Option<Security>,
}

impl Glance {
    /// `None` if the sources cannot be read, which the pass itself then reports.
    pub async fn take(
        collection: &Arc<Collection>,
        connection: &Arc<Connection>,
        names: &BTreeSet<String>,
        now: DateTime<Utc>,
    ) -> Option<Self> {
        let calendar = &collection.policy.calendar;
        let current = calendar.slot_at(now);
        if !names.contains(&calendar.name(current)) {
            return None;
        }
        Some(Self {
            sources: read_sources(collection, connection, current).await.ok()?,
            collection: collection.clone(),
            connection: connection.clone(),
            current,
            boxes: Vec::new(),
            last_look: Some(calendar.end(current) - LAST_LOOK).filter(|&at| at > now),
        })
    }

    pub fn expecting(self, boxes: &[BoxState]) -> Self {
        Self {
            boxes: boxes.iter().map(|state| state.slot).collect(),
            ..self
        }
    }

    /// Waits for the next resync, or for the last look before rotation.
    pub async fn next_shows_change(&mut self, context: &Context) -> bool {
        let last_look = self
            .last_look
            .map(|at| context.settings.clock.sleep_until(at));
        tokio::select! {
            () = tokio::time::sleep(context.resync()) => {}
            Some(()) = OptionFuture::from(last_look) => self.last_look = None,
        }
        let calendar = &self.collection.policy.calendar;
        let names = self.connection.board.lock().names.clone();
        let mut boxes: Vec<_> = names
            .iter()
            .filter_map(|name| calendar.parse(name))
            .collect();
        boxes.sort();
        if boxes != self.boxes || calendar.slot_at(context.now()) != self.current {
            return true;
        }
        !read_sources(&self.collection, &self.connection, self.current)
            .await
            .is_ok_and(|sources| sources == self.sources)
    }
}

async fn read_sources(
    collection: &Collection,
    connection: &Connection,
    current: Slot,
) -> Result<Sources, Error> {
    let (policy, couch) = (&collection.policy, &connection.couch);
    let current = couch.database(&policy.calendar.name(current));
    Ok(Sources {
        design_docs: match &policy.design_source {
            DesignSource::CopyForward => Some(revisions_digest(&current).await?),
            DesignSource::Template(name) => Some(revisions_digest(&couch.database(name)).await?),
            // Kubernetes tells of a change to a ConfigMap.
            DesignSource::ConfigMap(_) => None,
        },
        security: match policy.security {
            Some(_) => None,
            None => Some(current.security().await?),
        },
    })
}
