//! Finds the messages that share a correlation id, whether or not their records are still there.

use std::{collections::HashMap, ops::ControlFlow, sync::Arc};

use mq_model::{Hop, Offset, StreamDef, Term, Timestamp, history::Stub};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::{
    Places, by_shard,
    copy::{EVERYTHING, unless_deleted},
};
use crate::{BrokerError, core::Core, query::Query};

/// When a message was first stored, to the microsecond if that is known, and where.
type Order = (Timestamp, u64, Offset);

pub(super) async fn find(
    core: &Arc<Core>,
    streams: &[Arc<StreamDef>],
    id: String,
    count: usize,
) -> Result<Vec<String>, BrokerError> {
    let mut found = HashMap::<String, Order>::new();
    let all = core.ask_all(by_shard(streams, None), FindConversation { id, count }).await?;
    for (id, order) in all.into_iter().flatten() {
        found.entry(id).and_modify(|known| *known = order.min(*known)).or_insert(order);
    }
    Ok(first(found, count).map(|(id, _)| id).collect())
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindConversation {
    id: String,
    count: usize,
}

impl Query for FindConversation {
    type Key = Places;
    type Answer = Vec<(String, Order)>;
    const BLOCKS: bool = true;

    fn run(
        &self,
        core: &Core,
        shard: &Shard,
        places: Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let (id, count, mut found) =
            (self.id.as_str(), self.count, HashMap::<String, Order>::new());
        for (_, key) in places {
            let Ok(stream) = core.stream(key.stream) else { continue };
            let letters = core.with_catalog(|it| {
                Vec::from_iter(it.subscriptions(stream.id).map(|def| def.queue(key).dead_letters()))
            });
            for log in [key, key.history()].into_iter().chain(letters) {
                let (term, mut left) = (Some(Term::correlation_id(id)), count);
                unless_deleted(shard.find(log, term, EVERYTHING, |seen| {
                    if seen.record.correlation_id != Some(id) {
                        return ControlFlow::Continue(());
                    }
                    let stub = Stub::of(&seen.record).filter(|_| log.is_history());
                    let (time, offset) =
                        stub.map_or((seen.time, seen.offset), |it| (it.time, it.offset));
                    let first = Hop::all_of(&seen.record).into_iter().find(|it| it.step.is_copy());
                    let order = match first {
                        Some(hop) => (hop.stored_at, u64::MAX, hop.offset),
                        None => (time, seen.sender().received_us, offset),
                    };
                    let given = || stream.id_seed.message_id(key.partition, offset).to_string();
                    let known = found
                        .entry(seen.record.message_id.map_or_else(given, str::to_owned))
                        .or_insert(order);
                    (*known, left) = (order.min(*known), left.saturating_sub(1));
                    if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                }))?;
                if found.len() > 2 * count {
                    found = first(found, count).collect();
                }
            }
        }
        Ok(first(found, count).collect())
    }
}

fn first(found: HashMap<String, Order>, count: usize) -> impl Iterator<Item = (String, Order)> {
    let mut all = Vec::from_iter(found);
    all.sort_unstable_by(|first, second| (first.1, &first.0).cmp(&(second.1, &second.0)));
    all.into_iter().take(count)
}
