//! A shard's state at one log index, for a node that is too far behind for the log.
//!
//! It holds no records. A replica copies the segments that it names before taking it on, so a
//! voter never claims a log index whose records it lacks.

use std::{io, time::Duration};

use bytes::Bytes;
use mq_model::{DedupChange, LogIndex, Partition, Row, ShardState, Window};
use parking_lot::RwLockReadGuard;

use super::{Applied, Shard, Share, repair::local_segments, replica::Upkeep};
use crate::{StoreError, clock};

pub struct Image {
    pub(super) state: ShardState,
    pub(super) index: LogIndex,
    /// Whether its segments have been copied.
    is_fetched: bool,
}

impl Image {
    pub(super) fn encode(applied: RwLockReadGuard<'_, Applied>) -> io::Result<Bytes> {
        let (index, mut rows, dedup) =
            (applied.index, Vec::from_iter(applied.state.rows()), applied.state.dedup());
        drop(applied);
        rows.sort_by_cached_key(|(key, _)| key.encode());
        let rows: Vec<_> = rows.into_iter().map(|(_, row)| row).collect();
        rmp_serde::to_vec(&(index, rows, dedup)).map(Into::into).map_err(io::Error::other)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let (index, rows, dedup): (LogIndex, Vec<Row>, Vec<DedupChange>) =
            rmp_serde::from_slice(bytes).map_err(io::Error::other)?;
        let mut state = ShardState::default();
        rows.into_iter()
            .try_for_each(|row| state.restore_row(row))
            .map_err(|_| io::Error::other("a snapshot's rows don't fit together"))?;
        dedup.into_iter().for_each(|change| state.restore_dedup(change));
        Ok(Self { state, index, is_fetched: false })
    }

    pub fn consensus(&self) -> Option<&Bytes> {
        self.state.consensus()
    }
}

impl Shard {
    pub fn encode_image(&self) -> io::Result<Bytes> {
        Image::encode(self.applied())
    }

    /// Copies what a replica would lack of `image`. It blocks for long, and goes on where it was cut off.
    pub fn fetch_for(&self, image: &mut Image) -> Result<(), StoreError> {
        let has_spilled =
            |it: &Partition| Window::ALL.iter().any(|window| it.has_spilled(*window, clock::now()));
        if image.state.partitions().any(has_spilled) {
            self.fetch_spilled(image.index)?;
        }
        if self.shared.share() == Share::Whole {
            for found @ (id, segment, _) in local_segments(&image.state) {
                if self.parts_of(id).is_none_or(|(_, in_file, _)| in_file.bytes != segment.bytes) {
                    self.repair_in(self.segments_path(), found, image.index)?;
                }
            }
            image.is_fetched = true;
        }
        Ok(())
    }

    /// Replaces the state, and blocks until a checkpoint holds the new one.
    pub fn install(&self, Image { state, index, is_fetched }: Image) -> Result<(), StoreError> {
        let (shared, replica) = (&*self.shared, self.replica()?);
        let mut upkeep = replica.upkeep.lock();
        let upkeep = upkeep.as_mut().ok_or(StoreError::Closed)?;
        let finish = |upkeep: &mut Upkeep| {
            while upkeep.schedule.is_saving {
                shared.inbox.refusal().map_or(Ok(()), Err)?;
                upkeep.finish(shared, Duration::from_millis(100));
            }
            Ok::<_, StoreError>(())
        };
        finish(upkeep)?;
        if !is_fetched && shared.share() != Share::Nothing {
            self.set_share(Share::Filling)?;
            replica.lacking.lock().extend(local_segments(&state).map(|(id, ..)| id));
        }
        let mut applied = shared.applied.write();
        debug_assert!(applied.index <= index, "a snapshot takes back nothing that was applied");
        applied.state.replace_with(state);
        *applied =
            Applied { state: std::mem::take(&mut applied.state), index, ..Applied::default() };
        drop(applied);
        shared.stats.wipes.want(index);
        upkeep.schedule.saved_dedup_entries = None;
        upkeep.flusher.send(upkeep.schedule.start(shared));
        finish(upkeep)
    }
}
