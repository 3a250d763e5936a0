//! The checks of a change that depend on what a stream holds, which the catalog does not know.

use std::sync::Arc;

use futures_util::future::try_join_all;
use mq_model::{
    Author, CatalogCommand, Cleanup, Command, Offset, PartitionSpec, Refusal, ShardId, Steering,
    StreamConfig, StreamDef, Subject, queue::QueueKey,
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use crate::{
    Bounds, BrokerError,
    core::Core,
    query::{GetBounds, Query},
};

/// Refuses a change that would lose records or spread a key over two partitions, and fills in the
/// fields of `command` that depend on the partitions.
pub(super) async fn prepare(
    core: &Arc<Core>,
    stream: &StreamDef,
    command: &mut CatalogCommand,
) -> Result<(), BrokerError> {
    // A replica skips the checks on keys, since its source has made them.
    let is_own = stream.upstream().is_empty();
    match command {
        CatalogCommand::PatchStream { patch, keyed_ends, .. } => {
            let (old, new) = (&stream.config, stream.config.patched(patch)?);
            if old.protected
                && new.keeps_less_than(old)
                && each(core, stream, |it| it.records).await?.iter().any(|it| *it > 0)
            {
                return Err(Refusal::Protected(stream.name.name.clone()).into());
            }
            if is_own && new.cleanup == Cleanup::Compact && old.cleanup != Cleanup::Compact {
                let cure = "purge it first, or compact a new stream";
                check_keys_are_together(core, stream, false, ("be compacted", cure)).await?;
            }
            if new.partitions > old.partitions {
                fence(core, stream, new.partitions).await?;
                *keyed_ends = each(core, stream, |it| it.keyed_end).await?;
                if is_own {
                    check_growth(core, stream, &new).await?;
                }
            }
        }
        CatalogCommand::PutSubscription { name, patch, .. }
            if is_own
                && patch.ordered_by_key == Some(true)
                && core.with_catalog(|it| it.subscription(stream.id, name).is_err()) =>
        {
            let cure = "have it start at latest, or purge the stream first";
            let need = ("have a new subscription that is ordered by key", cure);
            check_keys_are_together(core, stream, patch.starts_at_latest == Some(true), need)
                .await?;
        }
        _ => {}
    }
    Ok(())
}

async fn each<T>(
    core: &Arc<Core>,
    stream: &StreamDef,
    look: impl Fn(&Bounds) -> T,
) -> Result<Vec<T>, BrokerError> {
    let shards = std::collections::BTreeSet::from_iter(&stream.shards);
    try_join_all(shards.into_iter().map(|shard| core.catch_up(*shard))).await?;
    Ok(core.ask_all(stream.partitions(), GetBounds).await?.iter().map(look).collect())
}

/// Makes the partitions refuse batches that were routed with the old partition count.
async fn fence(core: &Arc<Core>, stream: &StreamDef, partitions: u32) -> Result<(), BrokerError> {
    let mut spec = PartitionSpec::from(stream);
    spec.config.partitions = partitions;
    let index = core.store.catalog().applied().index;
    let put = |(shard, key)| {
        core.propose_as_of(shard, index, Command::PutPartition(key, Box::new(spec.clone())))
    };
    try_join_all(stream.partitions().map(put)).await.map(drop)
}

async fn check_growth(
    core: &Arc<Core>,
    stream: &StreamDef,
    new: &StreamConfig,
) -> Result<(), BrokerError> {
    let refuse = |cause: String| {
        let name = &stream.name;
        Err(Refusal::KeyOrder(format!(
            "more partitions would move the keys of stream '{name}', {cause}"
        ))
        .into())
    };
    if new.cleanup == Cleanup::Compact
        && each(core, stream, |it| it.keyed_end > it.first_offset).await?.contains(&true)
    {
        return refuse(
            "and compaction would keep their old values; pause it, replay it into a stream with more partitions, and have its publishers go on there".into(),
        );
    }
    let subscriptions =
        core.with_catalog(|it| Vec::from_iter(it.subscriptions(stream.id).cloned()));
    for def in subscriptions.iter().filter(|it| it.config.ordered_by_key) {
        let queues =
            Vec::from_iter(stream.partitions().map(|(shard, key)| (shard, def.queue(key))));
        if core.ask_all(queues, IsBehindOnKeys).await?.contains(&true) {
            return refuse(format!(
                "and subscription '{}', which is ordered by key, has unfinished records, perhaps delayed ones; pause the stream, let that drain, and try again",
                def.name
            ));
        }
    }
    Ok(())
}

/// Refuses if stored records of one key may be in two partitions, unless `only_new_records` matter.
async fn check_keys_are_together(
    core: &Arc<Core>,
    stream: &StreamDef,
    only_new_records: bool,
    (need, cure): (&str, &str),
) -> Result<(), BrokerError> {
    let bounds = each(core, stream, |it| (it.first_offset, it.keyed_end)).await?;
    let (firsts, keyed_ends): (Vec<Offset>, Vec<Offset>) = bounds.into_iter().unzip();
    let (cause, ends) = match stream.keys.is_mixed() {
        true => ("its publishers have chosen partitions by different rules", &keyed_ends),
        false => ("it has had fewer partitions", &stream.moved_keys_end),
    };
    if !only_new_records && firsts.iter().zip(ends).any(|(first, end)| first < end) {
        return Err(Refusal::KeyOrder(format!(
            "stream '{}' can't {need}: {cause}, so a key may be in two of them; {cure}",
            stream.name
        ))
        .into());
    }
    if stream.keys.is_mixed() {
        let reset = CatalogCommand::Steer(
            Subject::Stream(stream.name.clone()),
            Steering::ResetKeys(keyed_ends),
        );
        core.propose(ShardId::CATALOG, Command::Catalog(reset, Author::default())).await?;
    }
    Ok(())
}

/// Whether a queue has unfinished records before the last one that has a key.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct IsBehindOnKeys;

impl Query for IsBehindOnKeys {
    type Key = QueueKey;
    type Answer = bool;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let queue = state.queue(key)?;
        Ok(state.partition(key.source).is_ok_and(|it| queue.floor(it) < it.keyed_end()))
    }
}
