//! What a partition's limits want removed, and what its consumers let them.

use super::ShardState;
use crate::{
    Cleanup, Consumer, Effect, Floor, Format, Offset, Partition, PartitionKey, Refusal,
    StreamConfig, Target, Timestamp, history::Cause, partition::Changes,
};

/// An acked record waits this long for a tap, which a quick worker would otherwise outrun.
const TAP_GRACE_MS: u64 = 5000;

/// What retention may do to a partition now.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// The first record that the limits keep. The store reads the segment to find it.
    pub target: Target,
    /// No trim goes past this. Later records go only when their segment is rewritten.
    pub floor: Offset,
    /// A record that was stored, and due, before this is too old.
    pub oldest_kept: Timestamp,
    /// Whether it is too large even without the records before `floor`.
    pub is_over_size: bool,
    /// Whether a record goes as soon as no consumer needs it.
    pub empties: bool,
    /// The command that follows is void if the partition has been revised since.
    pub revision: u64,
}

impl ShardState {
    /// `None` if `config` wants nothing removed, with `room` bytes to be added.
    pub fn retention(
        &self,
        partition: &Partition,
        config: &StreamConfig,
        now: Timestamp,
        room: u64,
    ) -> Option<Retention> {
        partition.segments().front().filter(|_| self.format() >= Format::V2)?;
        let (first, oldest_kept) = (partition.first_offset(), now.minus_ms(config.max_age_ms));
        // The slack saves a busy stream from being trimmed at every look.
        let is_too_old = partition.first_time() < oldest_kept.minus_ms(config.max_age_ms / 100);
        let excess_bytes = partition.excess_bytes(config, room);
        let owner = partition.spec().owner.filter(|it| it.dead_letters() == partition.key());
        let cleared = owner.and_then(|it| Some(self.queue(it).ok()?.dead_letter_floor(partition)));
        if !is_too_old
            && excess_bytes == 0
            && config.cleanup != Cleanup::Acked
            && cleared <= Some(first)
        {
            return None;
        }
        let floors = self.floors(partition, config.cleanup);
        let consumes = |it: &Floor| match it.consumer {
            Consumer::Flow(id) => partition.flow(id).is_some_and(|it| it.end.is_none()),
            other => !matches!(other, Consumer::Quarantine | Consumer::Transaction),
        };
        let empties = config.cleanup == Cleanup::Acked && floors.iter().any(consumes);
        let is_recent = now.ms_since(partition.first_time()) < TAP_GRACE_MS;
        let taps =
            partition.flows().filter(|it| it.is_passive && is_recent).map(|it| it.next_offset);
        let consumed = floors.iter().map(|it| it.offset).chain(taps).min().filter(|_| empties);
        let passed = consumed.or(cleared).unwrap_or(first);
        // A delayed record's age counts from when it is due.
        let spans = partition.lanes().flat_map(|(_, spans)| spans);
        let delayed = spans.filter(|it| it.lane.is_delayed && it.greatest.due >= oldest_kept);
        let delayed = delayed.map(|it| it.first_offset.max(passed)).filter(|_| excess_bytes == 0);
        let held = floors.iter().filter(|it| it.holds).map(|it| it.offset);
        let floor = held.chain(delayed).fold(partition.end_offset(), Ord::min);
        Some(Retention {
            target: Target {
                offset: passed,
                time: oldest_kept,
                position: partition.position_after(excess_bytes),
            },
            floor,
            oldest_kept,
            is_over_size: excess_bytes > partition.bytes() - partition.bytes_from(floor),
            empties,
            revision: partition.revision(),
        })
    }

    /// Refuses what an append would be refused for, apart from what its records say.
    pub fn check_room(&self, key: PartitionKey, bytes: u64) -> Result<(), Refusal> {
        let partition = self.partition(key)?;
        partition.check_room(bytes, self.undroppable_bytes(partition, bytes))
    }

    /// What `drop_oldest` could not drop to make room for `bytes`, if it would have to.
    pub(super) fn undroppable_bytes(&self, partition: &Partition, bytes: u64) -> u64 {
        let is_over = partition.excess_bytes(&partition.spec().config, bytes) > 0;
        match is_over && self.format() >= Format::V2 {
            true => partition.bytes_from(self.held_from(partition)),
            false => 0,
        }
    }

    /// Keeps a fast stream within a segment of its size limit between two looks of the janitor.
    pub(super) fn remove_excess(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        effects: &mut Vec<Effect>,
    ) {
        let format = self.format();
        let floor = match self.partition(key) {
            Ok(it) if it.has_excess_segment() && format >= Format::V2 => self.held_from(it),
            Ok(it) if it.has_excess_segment() => it.end_offset(),
            _ => return,
        };
        let mut changes = Changes::new(effects, &mut self.dirty, format);
        self.partitions.entry(key).and_modify(|it| it.remove_excess_segments(floor, &mut changes));
        let removed = changes.removed;
        self.after_removal(now, key, removed, Cause::Retention, effects);
    }

    /// Voids the removals that are being planned, since more records may be needed now.
    pub(super) fn revise(&mut self, key: PartitionKey) {
        self.partitions.entry(key).and_modify(|it| it.revise(&mut self.dirty));
    }
}
