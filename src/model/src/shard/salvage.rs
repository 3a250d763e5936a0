//! Putting a state together again from what is left, for `mq storage repair`.

use super::ShardState;
use crate::{
    Catalog, Command, Control, FlowCursor, GroupDef, LaneSpan, Name, Offset, Partition,
    PartitionCommand, PartitionKey, PartitionSpec, PrincipalId, QueuePurge, Segment, ShardId,
    StreamDef, SubscriptionDef, TenantDef, TenantId, Timestamp, limits,
    queue::{QueueConfig, QueueKey},
    reconcile,
};

/// Ids go on this far beyond the highest that is found, so that none of a lost definition is reused.
const ID_MARGIN: u64 = 1 << 32;

impl ShardState {
    /// `spec` is used if the partition is not known. One that is empty goes on from `least_end`.
    pub fn adopt(
        &mut self,
        key: PartitionKey,
        spec: PartitionSpec,
        segments: Vec<(Segment, Vec<LaneSpan>)>,
        least_end: Offset,
    ) {
        self.partitions
            .entry(key)
            .or_insert_with(|| Partition::new(key, spec, self.settings.format))
            .adopt(segments, least_end);
    }

    /// Gives a partition the readers that the catalog has for it, each at the first record unless it is known.
    pub fn adopt_readers(&mut self, catalog: &Catalog, key: PartitionKey, now: Timestamp) {
        for mut command in reconcile(catalog, self, key) {
            match &mut command {
                Command::PutQueue { from_end, .. } => *from_end = false,
                Command::Partition(
                    _,
                    PartitionCommand::OpenFlow { start, is_passive: false, .. },
                ) => _ = start.take_if(|it| it.0 == u64::MAX),
                _ => continue,
            }
            let _ = self.apply(now, command, &mut Vec::new());
        }
        // A destination drops a plan whose number it has seen, so the numbers must not start again.
        let Some(partition) = self.partitions.get_mut(&key) else { return };
        for flow in partition.flow_ids().collect::<Vec<_>>() {
            if let Some(cursor) = partition.flow(flow).cloned() {
                partition.set_flow(
                    flow,
                    FlowCursor {
                        sequence: cursor.sequence.max(now.0.cast_unsigned() << 10),
                        ..cursor
                    },
                );
            }
        }
    }

    /// Adds to the catalog what `shards` hold and it has not heard of, and says what that is.
    /// Groups and subscriptions have only ids in a data shard, so they get names made from those.
    pub fn rebuild_catalog(&mut self, shards: &[(ShardId, &Self)], now: Timestamp) -> Vec<String> {
        let (known_ids, catalog, mut added) =
            (self.catalog.last_id(), &mut self.catalog, Vec::new());
        let all = || {
            shards
                .iter()
                .flat_map(|(id, state)| state.partitions().map(move |it| (*id, *state, it)))
                .filter(|(.., it)| !it.key().is_history())
        };
        let source_of =
            |it: &Partition| it.spec().owner.map_or(it.key(), |QueueKey { source, .. }| source);
        let mut next_id =
            all().map(|(.., it)| it.key().stream.0).fold(known_ids, Ord::max) + ID_MARGIN;
        let recovered = |id: u64| Name::trusted(&format!("recovered-{id}"));
        for (shard, state, partition) in all() {
            let (key, spec) = (source_of(partition), partition.spec());
            let mut def = match catalog.stream_by_id(key.stream) {
                Some(def) => StreamDef::clone(def),
                None if key.stream.0 <= known_ids => continue,
                None => {
                    let is_newer = |(.., other): (_, _, &Partition)| {
                        other.spec().stream == spec.stream && source_of(other).stream > key.stream
                    };
                    let mut name = spec.stream.clone();
                    if all().any(is_newer) || catalog.stream(&name).is_ok() {
                        name.name = recovered(key.stream.0);
                    }
                    added.push(format!("stream {}/{}", name.tenant, name.name));
                    let config = state
                        .partition(key)
                        .map_or(&spec.config, |source| &source.spec().config)
                        .clone();
                    StreamDef {
                        id: key.stream,
                        name,
                        id_seed: spec.id_seed,
                        created_at: Timestamp(0),
                        config,
                        shards: Vec::new(),
                        creator: PrincipalId::BUILT_IN,
                        control: Control::default(),
                        purged: Vec::new(),
                        replica: None,
                        number: key.stream.0,
                        purged_before: Vec::new(),
                        growth: Vec::new(),
                        keys: Default::default(),
                        moved_keys_end: Vec::new(),
                        version: 0,
                        pause: None,
                        queue: None,
                    }
                }
            };
            def.config.partitions = def.config.partitions.max(key.partition + 1);
            def.shards.resize(def.config.partitions as usize, shard);
            def.shards[key.partition as usize] = shard;
            if catalog.tenant(&def.name.tenant).is_err() {
                next_id += 1;
                catalog.set_tenant(TenantDef {
                    id: TenantId(next_id),
                    name: def.name.tenant.clone(),
                    created_at: now,
                    quotas: Default::default(),
                    last_number: 0,
                    version: 0,
                });
            }
            let stream = def.name.clone();
            catalog.set_stream(def);
            for id in partition.cursor_groups().filter(|id| id.0 > known_ids) {
                next_id = next_id.max(id.0 + ID_MARGIN);
                added.push(format!("group {stream}/{}", recovered(id.0)));
                catalog.set_group(
                    key.stream,
                    GroupDef {
                        id,
                        name: recovered(id.0),
                        lease_ms: limits::DEFAULT_LEASE_MS,
                        creator: PrincipalId::BUILT_IN,
                        control: Control::default(),
                        version: 0,
                        pause: None,
                    },
                );
            }
            if let Some(queue) = spec.owner.filter(|it| it.subscription.0 > known_ids) {
                let (id, known) = (queue.subscription, state.queue(queue).ok());
                added.push(format!("subscription {stream}/{}", recovered(id.0)));
                let purge =
                    QueuePurge { number: known.map_or(0, |it| it.purges()), before: Vec::new() };
                let config = known.map_or_else(QueueConfig::default, |it| it.config().clone());
                catalog.set_subscription(
                    key.stream,
                    SubscriptionDef {
                        id,
                        name: recovered(id.0),
                        config,
                        partitions_at_creation: 0,
                        creator: PrincipalId::BUILT_IN,
                        control: Control::default(),
                        purge,
                        number: id.0,
                        version: 0,
                        pause: None,
                        push: None,
                    },
                );
            }
        }
        catalog.set_last_id(next_id);
        catalog.start_numbering();
        added.sort();
        added.dedup();
        added
    }
}
