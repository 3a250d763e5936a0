//! Finds the messages that share a correlation id, whether or not their records are still there.

use std::{collections::HashMap, ops::ControlFlow, sync::Arc};

use mq_model::{Hop, Offset, StreamDef, Term, Timestamp, history::Stub};
use mq_store::StoreError;

use super::copy::{EVERYTHING, unless_deleted};
use crate::core::Core;

/// When a message was first stored, to the microsecond if that is known, and where.
type Order = (Timestamp, u64, Offset);

pub(super) fn find(
    core: &Core,
    streams: &[Arc<StreamDef>],
    id: &str,
    count: usize,
) -> Result<Vec<String>, StoreError> {
    let mut found = HashMap::<String, Order>::new();
    for stream in streams {
        let subscriptions =
            core.with_catalog(|it| Vec::from_iter(it.subscriptions(stream.id).cloned()));
        for (shard, key) in stream.partitions() {
            let letters = subscriptions.iter().map(|it| it.queue(key).dead_letters());
            for log in [key, key.history()].into_iter().chain(letters) {
                let (term, mut left) = (Some(Term::correlation_id(id)), count);
                unless_deleted(core.store.shard(shard)?.find(log, term, EVERYTHING, |seen| {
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
    }
    Ok(first(found, count).map(|(id, _)| id).collect())
}

fn first(found: HashMap<String, Order>, count: usize) -> impl Iterator<Item = (String, Order)> {
    let mut all = Vec::from_iter(found);
    all.sort_unstable_by(|first, second| (first.1, &first.0).cmp(&(second.1, &second.0)));
    all.into_iter().take(count)
}
