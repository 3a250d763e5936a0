//! Decides whether this node should run a flow now.
//!
//! A probe, a schedule, a bridge or a binding runs where its source's home shard is led. A flow that copies runs on each node
//! that leads some of its source's partitions, for those.
//!
//! A new leader starts work once it has applied an entry of its own term. It may still be behind in other shards.
//! So what judges a record comes from that record's shard, as a queue's filter does, or from a catalog that was
//! caught up after the record was seen, as a flow's rules do.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use mq_model::{FlowDef, FlowId, Role, ShardId};

use super::Report;
use crate::{Broker, BrokerError};

pub(super) enum Decision {
    Run(Arc<FlowDef>),
    /// The flow is paused, deleted or led by another node, or the broker is stopping.
    Stop,
    /// This node could not catch up with the catalog. The next round asks again.
    Unknown,
}

#[derive(Default)]
pub(super) struct Leadership {
    /// The flow's shards that this node leads, each with the term in which it last caught up.
    terms: BTreeMap<ShardId, u64>,
    obstacle: Option<String>,
}

impl Leadership {
    pub async fn decide(&mut self, broker: &Broker, id: FlowId) -> Decision {
        match self.take_over(broker, id).await {
            Ok(Some(def)) if !is_paused(&def) && !broker.is_stopping() => Decision::Run(def),
            Ok(_) => {
                self.obstacle = None;
                Decision::Stop
            }
            Err(error) => {
                self.note_obstacle(broker, id, Some(error.to_string()));
                Decision::Unknown
            }
        }
    }

    /// Records why the flow can't make progress, and logs when that begins.
    pub fn note_obstacle(&mut self, broker: &Broker, id: FlowId, obstacle: Option<String>) {
        if let (None, Some(cause)) = (&self.obstacle, &obstacle) {
            let flow = broker.with_catalog(|it| it.flow_by_id(id).map(|def| def.target()));
            tracing::warn!(flow, "a flow is held back: {cause}");
        }
        self.obstacle = obstacle;
    }

    pub fn leads(&self, shard: ShardId) -> bool {
        self.terms.contains_key(&shard)
    }

    pub fn report(&self) -> Report {
        Report { obstacle: self.obstacle.clone(), ..Report::default() }
    }

    /// Returns the flow if this node leads it. A new leader first catches up with the catalog and
    /// the sources, since it may not have applied a pause or new rules that the old leader obeyed.
    async fn take_over(
        &mut self,
        broker: &Broker,
        id: FlowId,
    ) -> Result<Option<Arc<FlowDef>>, BrokerError> {
        let core = broker.core();
        loop {
            let Some(def) = core.with_catalog(|catalog| catalog.flow_by_id(id).cloned()) else {
                return Ok(None);
            };
            let runners = core.runners_of(&def).into_iter();
            let terms =
                BTreeMap::from_iter(runners.filter_map(|it| Some((it, core.leader_term(it)?))));
            if terms.is_empty() || self.terms == terms {
                return Ok((!terms.is_empty()).then_some(def));
            }
            core.catch_up(ShardId::CATALOG).await?;
            let sources = def.reads().filter_map(|name| broker.stream(&def.stream(name)).ok());
            let mut shards = Vec::from_iter(sources.flat_map(|it| it.distinct_shards()));
            // A binding reads all partitions, and the others only those that are up to date here.
            shards.retain(|_| def.binding().is_some());
            // Failures are ignored, so that one unreachable partition does not hold up the others.
            join_all(shards.into_iter().map(|shard| core.catch_up(shard))).await;
            (self.terms, self.obstacle) = (terms, None);
        }
    }
}

/// A cancelled replay runs even while paused, because it must release the records that it holds.
fn is_paused(def: &FlowDef) -> bool {
    def.control.is_paused && !matches!(&def.role, Role::Replay(replay) if replay.is_cancelled)
}

pub(super) fn has_grants(broker: &Broker, def: &FlowDef) -> bool {
    broker.with_catalog(|catalog| catalog.lack_of_grant(def)).is_none()
}
