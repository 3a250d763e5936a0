//! Applies committed commands, live and during a replay alike.

use mq_model::{Command, Effect, LogIndex, Refusal, Reply, Timestamp};

use super::{Shared, flusher::Removal};
use crate::segment::{Batch, SegmentId};

impl Shared {
    /// Applies the next commands of the log, each with the time that was logged with it. Segments
    /// whose files should go are added to `removed`. In a cluster, `mark` is where Raft is after them.
    pub(super) fn apply(
        &self,
        commands: impl IntoIterator<Item = (Timestamp, Command)>,
        mark: Option<(LogIndex, bytes::Bytes)>,
        removed: &mut Vec<Removal>,
    ) -> Vec<Result<Reply, Refusal>> {
        let (mut applied, mut effects, mut grown) = (self.applied.write(), Vec::new(), Vec::new());
        let apply = |(time, command)| applied.state.apply(time, command, &mut effects);
        let replies: Vec<_> = commands.into_iter().map(apply).collect();
        applied.index = LogIndex(applied.index.0 + replies.len() as u64);
        if let Some((index, consensus)) = mark {
            debug_assert!(applied.index <= index, "no entry is applied twice");
            applied.index = index;
            applied.state.set_consensus(consensus);
        }
        for effect in effects {
            match effect {
                Effect::WriteBatch { key, segment, position, header, body } => {
                    applied.tails.push(key, Batch { segment, position, header, body });
                    grown.push(key.stream);
                }
                Effect::Wake(key) => grown.push(key.stream),
                Effect::WipeLog => self.stats.wipes.want(applied.index),
                Effect::SpillDedup(entries) => self.spill.add(entries, applied.index),
                Effect::RemoveSegment { key, segment } => {
                    self.stats.wipes.note_removal();
                    removed.push(Removal { id: SegmentId::of(key, &segment), keeps_indexes: false })
                }
                Effect::FreeLocalCopy { key, segment } => {
                    removed.push(Removal { id: SegmentId::of(key, &segment), keeps_indexes: true })
                }
            }
        }
        drop(applied);
        grown.dedup();
        grown.into_iter().for_each(&*self.context.on_append);
        replies
    }
}
