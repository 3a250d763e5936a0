//! Applies committed commands and carries out their effects, live and during a replay alike.
//!
//! A new batch waits in its partition's tail, where readers find it, until enough has gathered for
//! one large write. So a full disk can delay a segment write without losing or hiding anything.

use std::{collections::BTreeSet, io, path::PathBuf, sync::Arc};

use mq_model::{
    Command, Effect, LogIndex, PartitionKey, Refusal, Reply, Timestamp,
    limits::{KIB, MIB},
};

use super::{Applied, Shared};
use crate::segment::{Batch, SegmentId, SegmentWriter};

const PARTITION_TAIL_BYTES: u64 = 256 * KIB;
const SHARD_TAIL_BYTES: u64 = 8 * MIB;

pub struct Applier {
    shared: Arc<Shared>,
    writer: SegmentWriter,
    effects: Vec<Effect>,
    tail_bytes: u64,
    long_tails: BTreeSet<PartitionKey>,
    removed: Vec<SegmentId>,
}

fn memory_bytes(batch: &Batch) -> u64 {
    (size_of::<Batch>() + batch.body.len()) as u64
}

impl Applier {
    pub fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: Arc::clone(shared),
            writer: SegmentWriter::new(&shared.segments_path),
            effects: Vec::new(),
            tail_bytes: 0,
            long_tails: BTreeSet::new(),
            removed: Vec::new(),
        }
    }

    /// Applies the next commands of the log, each with the time that was logged with it.
    pub fn apply(
        &mut self,
        commands: impl IntoIterator<Item = (Timestamp, Command)>,
    ) -> Vec<Result<Reply, Refusal>> {
        let shared = Arc::clone(&self.shared);
        let mut applied = shared.applied.write();
        let mut effects = std::mem::take(&mut self.effects);
        let replies: Vec<_> = commands
            .into_iter()
            .map(|(time, command)| applied.state.apply(time, command, &mut effects))
            .collect();
        applied.index = LogIndex(applied.index.0 + replies.len() as u64);

        let mut grown = Vec::new();
        for effect in effects.drain(..) {
            match effect {
                Effect::WriteBatch { key, segment, position, header, body } => {
                    self.add_to_tail(&mut applied, key, Batch { segment, position, header, body });
                    grown.push(key.stream);
                }
                Effect::RemoveSegment { key, segment } => {
                    self.remove_segment(&mut applied, SegmentId { key, base_offset: segment });
                }
            }
        }
        drop(applied);
        self.effects = effects;
        grown.dedup();
        grown.into_iter().for_each(&*shared.context.on_append);
        replies
    }

    fn add_to_tail(&mut self, applied: &mut Applied, key: PartitionKey, batch: Batch) {
        let tail = applied.tails.entry(key).or_default();
        tail.bytes += memory_bytes(&batch);
        self.tail_bytes += memory_bytes(&batch);
        tail.batches.push(batch);
        if tail.bytes >= PARTITION_TAIL_BYTES {
            self.long_tails.insert(key);
        }
    }

    fn remove_segment(&mut self, applied: &mut Applied, id: SegmentId) {
        if let Some(tail) = applied.tails.get_mut(&id.key) {
            let count = tail.batches.partition_point(|batch| batch.segment <= id.base_offset);
            let bytes: u64 = tail.batches.drain(..count).map(|batch| memory_bytes(&batch)).sum();
            tail.bytes -= bytes;
            self.tail_bytes -= bytes;
        }
        self.removed.push(id);
    }

    /// The segments whose files should now be deleted.
    pub fn take_removed(&mut self) -> Vec<SegmentId> {
        std::mem::take(&mut self.removed)
    }

    /// Writes out the tails that have grown long.
    pub fn flush_due(&mut self) -> io::Result<()> {
        if self.tail_bytes >= SHARD_TAIL_BYTES {
            return self.flush_all();
        }
        std::mem::take(&mut self.long_tails).into_iter().try_for_each(|key| self.flush(key))
    }

    pub fn flush_all(&mut self) -> io::Result<()> {
        self.long_tails.clear();
        let keys: Vec<_> = self.shared.applied.read().tails.keys().copied().collect();
        keys.into_iter().try_for_each(|key| self.flush(key))
    }

    fn flush(&mut self, key: PartitionKey) -> io::Result<()> {
        {
            // Only this thread takes the write lock, so holding this one across IO delays nobody.
            let applied = self.shared.applied.read();
            if let (Some(tail), Ok(partition)) =
                (applied.tails.get(&key), applied.state.partition(key))
            {
                self.shared
                    .context
                    .disk
                    .with_reserve(|| self.writer.write(key, partition.spec(), &tail.batches))?;
            }
        }
        let written = self.shared.applied.write().tails.remove(&key);
        self.tail_bytes -= written.map_or(0, |tail| tail.bytes);
        Ok(())
    }

    pub fn protect(&mut self, stranger: PathBuf) {
        self.writer.protect(stranger);
    }

    pub fn take_unsynced(&mut self) -> BTreeSet<PathBuf> {
        self.writer.take_unsynced()
    }
}
