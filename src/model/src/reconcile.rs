//! Brings a partition in line with the catalog.
//!
//! A change to the catalog and its consequences in the data shards are separate commits. Rather
//! than record what is left to do, the broker compares the two after each change and at start-up.

use std::collections::BTreeSet;

use crate::{Catalog, Command, Partition, PartitionCommand, PartitionKey, PartitionSpec};

/// The commands that make `partition`, or its absence, agree with the catalog.
pub fn reconcile(
    catalog: &Catalog,
    key: PartitionKey,
    partition: Option<&Partition>,
) -> Vec<Command> {
    let Some(def) = catalog.stream_by_id(key.stream) else {
        // A stream that the catalog has never heard of is kept: the catalog may be the one at fault.
        let is_left_over = partition.is_some() && catalog.has_deleted(key.stream);
        return is_left_over.then_some(Command::DropPartition(key)).into_iter().collect();
    };
    let mut commands = Vec::new();
    let spec = PartitionSpec::from(&**def);
    if partition.is_none_or(|partition| *partition.spec() != spec) {
        commands.push(Command::PutPartition(key, Box::new(spec)));
    }
    let groups: BTreeSet<_> = catalog.groups(key.stream).map(|group| group.id).collect();
    let cursors = partition.into_iter().flat_map(Partition::cursor_groups);
    let deleted = cursors.filter(|group| !groups.contains(group));
    commands.extend(
        deleted.map(|group| Command::Partition(key, PartitionCommand::DropCursor { group })),
    );
    commands
}
