//! Brings a partition in line with the catalog.
//!
//! A change to the catalog and its consequences in the data shards are separate commits. Rather
//! than record what is left to do, the broker compares the two after each change and at start-up.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Catalog, Command, FlowDef, Offset, Partition, PartitionCommand, PartitionKey, PartitionSpec,
    Role, ShardState, StreamDef, queue::QueueCommand,
};

/// The commands that make a stream's partition in `shard`, or its absence, agree with the catalog.
pub fn reconcile(catalog: &Catalog, shard: &ShardState, key: PartitionKey) -> Vec<Command> {
    let partition = shard.partition(key).ok();
    let Some(def) = catalog.stream_by_id(key.stream) else {
        // A stream that the catalog has never heard of is kept: the catalog may be the one at fault.
        let is_left_over = partition.is_some_and(|it| it.spec().owner.is_none())
            && catalog.has_deleted(key.stream);
        return is_left_over.then_some(Command::DropPartition(key)).into_iter().collect();
    };
    let mut commands = Vec::new();
    let spec = PartitionSpec::from(&**def);
    let is_replica = spec.is_replica;
    if partition.is_none_or(|partition| *partition.spec() != spec) {
        commands.push(Command::PutPartition(key, Box::new(spec)));
    }
    reconcile_queues(catalog, shard, (key, is_replica), &mut commands);
    let purge = def.purged.get(key.partition as usize).filter(|trim| {
        partition.is_some_and(|it| {
            it.first_offset() < trim.first_offset && trim.first_offset <= it.end_offset()
        })
    });
    commands.extend(purge.map(|trim| Command::Partition(key, PartitionCommand::Trim(*trim))));

    let groups: BTreeSet<_> = catalog.groups(key.stream).map(|group| group.id).collect();
    let cursors = partition.into_iter().flat_map(Partition::cursor_groups);
    let deleted = cursors
        .filter(|group| !groups.contains(group))
        .map(|group| PartitionCommand::DropCursor { group });
    let new = groups.iter().filter(|group| partition.and_then(|it| it.cursor(**group)).is_none());
    let opened = new.map(|group| PartitionCommand::OpenCursor { group: *group });
    let changes = deleted.chain(opened).chain(flow_changes(catalog, def, key, partition));
    commands.extend(changes.map(|change| Command::Partition(key, change)));
    commands
}

fn reconcile_queues(
    catalog: &Catalog,
    shard: &ShardState,
    (key, is_replica): (PartitionKey, bool),
    commands: &mut Vec<Command>,
) {
    let mut present: BTreeMap<_, _> =
        shard.queues_of(key).map(|queue| (queue.key(), queue.config())).collect();
    for def in catalog.subscriptions(key.stream) {
        let config = def.config.clone().at_site(is_replica);
        if present.remove(&def.queue(key)) != Some(&config) {
            let from_end =
                def.config.starts_at_latest && key.partition < def.partitions_at_creation;
            commands.push(Command::PutQueue {
                key: def.queue(key),
                config: Box::new(config),
                from_end,
            });
        }
        let is_due =
            shard.queue(def.queue(key)).is_ok_and(|queue| queue.purges() < def.purge.number);
        if let Some(&(backlog, dead_letters)) =
            def.purge.before.get(key.partition as usize).filter(|_| is_due)
        {
            commands.push(Command::Queue(
                def.queue(key),
                QueueCommand::Purge { number: def.purge.number, backlog, dead_letters },
            ));
        }
    }
    commands.extend(present.into_keys().map(Command::DropQueue));
}

fn flow_changes(
    catalog: &Catalog,
    stream: &StreamDef,
    key: PartitionKey,
    partition: Option<&Partition>,
) -> Vec<PartitionCommand> {
    let opened = catalog.readers_of(&stream.name).filter_map(|def| opening(def, key, partition));
    let known: BTreeSet<_> = partition.into_iter().flat_map(Partition::flow_ids).collect();
    let deleted = known.into_iter().filter(|flow| catalog.flow_by_id(*flow).is_none());
    opened.chain(deleted.map(|flow| PartitionCommand::DropFlow { flow })).collect()
}

/// As [`reconcile`], for one flow in a partition that it reads, when all else agrees already.
pub fn reconcile_flow(def: &FlowDef, shard: &ShardState, key: PartitionKey) -> Option<Command> {
    opening(def, key, shard.partition(key).ok()).map(|open| Command::Partition(key, open))
}

fn opening(
    def: &FlowDef,
    key: PartitionKey,
    partition: Option<&Partition>,
) -> Option<PartitionCommand> {
    if partition.is_some_and(|it| it.flow(def.id).is_some()) {
        return None;
    }
    let (start, end) = match &def.role {
        Role::Replay(replay) => {
            let range = replay.ranges.get(key.partition as usize);
            let (start, end) = range.filter(|_| replay.stream == key.stream)?;
            (Some(*start), Some(*end))
        }
        _ => {
            let from_end = def
                .skips
                .is_some_and(|(id, partitions)| id == key.stream && key.partition < partitions);
            (from_end.then_some(Offset(u64::MAX)), None)
        }
    };
    let is_passive = matches!(def.role, Role::Tap(_));
    Some(PartitionCommand::OpenFlow { flow: def.id, start, is_passive, end })
}
