//! The order in which delayed records become due.
//!
//! Due times are in the records themselves, on disk. For each lane that has some due, a window
//! reads each segment once, when its turn comes, and sorts its records with their places.

use std::{collections::HashMap, ops::ControlFlow};

use mq_model::{
    Lane, LaneKey, LaneSpan, Offset, PartitionKey, Segment, Timestamp, queue::Progress,
};
use mq_store::{Place, Shard, Sorter, StoreError};

/// A window that runs short is filled to this, which is more than one search may lease.
const FILLED_KEYS: usize = Sorter::KEPT_KEYS / 2;

/// By partition and lane. It is only a cache.
pub(super) type Windows = HashMap<(u32, Lane), Window>;

/// A segment's base offset and generation. One that is written anew has its records in new places.
type File = (Offset, u32);

/// A lane's records in one segment.
pub(super) struct Stretch {
    file: File,
    pub span: LaneSpan,
}

impl Stretch {
    pub fn new(segment: &Segment, span: LaneSpan) -> Self {
        Self { file: (segment.base_offset, segment.generation), span }
    }
}

/// One lane of a queue, as a search sees it.
pub(super) struct Source<'a> {
    pub shard: &'a Shard,
    pub partition: PartitionKey,
    pub progress: &'a Progress,
    pub lane: Lane,
    /// Those with records that have not been taken.
    pub stretches: &'a [Stretch],
}

#[derive(Debug, Default)]
pub(super) struct Window {
    sorter: Sorter,
    /// It has seen each file's records before this offset.
    read_to: HashMap<File, Offset>,
    /// No key before this is missing.
    horizon: Option<LaneKey>,
    /// The queue's start and the lane's cursor when it was last refreshed.
    progress: Option<(Offset, LaneKey)>,
}

impl Window {
    /// Drops what has been taken, and sees to it that it has the next `wanted` that are due.
    pub fn refresh(
        &mut self,
        source: &Source<'_>,
        wanted: usize,
        now: Timestamp,
    ) -> Result<(), StoreError> {
        let (start, cursor) = (source.progress.start(), source.progress.cursor(source.lane));
        // A seek can come from another node, or commit after it seemed to fail.
        if self.progress.is_none_or(|last| start != last.0 || cursor < last.1) {
            *self = Self { sorter: source.shard.sorter(), ..Self::default() };
        }
        self.progress = Some((start, cursor));
        self.sorter.drop_before(cursor);

        let (mut read_to, mut unread) = (HashMap::new(), Vec::new());
        for stretch in source.stretches {
            match self.read_to.get(&stretch.file) {
                Some(from) => _ = read_to.insert(stretch.file, self.read(source, stretch, *from)?),
                None => unread.push(stretch),
            }
        }
        self.read_to = read_to;
        unread.sort_by_key(|it| std::cmp::Reverse(it.span.least));

        let (mut goal, mut count, mut counted_to) = (wanted.clamp(1, FILLED_KEYS), 0, cursor);
        loop {
            let next_unread = unread.last().map(|it| it.span.least);
            self.horizon = next_unread.into_iter().chain(self.sorter.horizon()).min();
            let Some(horizon) = self.horizon.filter(|it| it.due <= now) else { return Ok(()) };
            let new = self.sorter.from(counted_to).take_while(|(key, _)| *key < horizon);
            count += new.take(goal - count).count();
            if count == goal {
                return Ok(());
            }
            (goal, counted_to) = (FILLED_KEYS, counted_to.max(horizon));
            if let Some(stretch) = unread.pop_if(|it| it.span.least == horizon) {
                let end = self.read(source, stretch, Offset(0))?;
                self.read_to.insert(stretch.file, end);
            } else if !self.sorter.advance() {
                if count > 0 {
                    return Ok(());
                }
                // The rest had no room on the disk. Starting again finds the least of them.
                self.progress = None;
                return self.refresh(source, wanted, now);
            }
        }
    }

    /// Adds the untaken records of `stretch` from `from` on, and gives where they end.
    fn read(
        &mut self,
        source: &Source<'_>,
        Stretch { span, .. }: &Stretch,
        from: Offset,
    ) -> Result<Offset, StoreError> {
        let untaken = source.progress.untaken(span).map(|it| it.start.max(from)..it.end);
        if let Some(range) = untaken.filter(|it| !it.is_empty()) {
            source.shard.visit(source.partition, range, |seen| {
                let schedule = seen.schedule();
                if schedule.lane == source.lane && source.progress.is_ahead(&schedule) {
                    self.sorter.insert(schedule.key, seen.place());
                }
                ControlFlow::Continue(())
            })?;
        }
        Ok(span.end_offset.max(from))
    }

    pub fn records(&self) -> impl Iterator<Item = (LaneKey, Place)> + Clone {
        let all = self.sorter.from(LaneKey::default());
        all.take_while(|(key, _)| self.horizon.is_none_or(|horizon| *key < horizon))
    }

    /// No record that comes after those has a lesser key. `None` if there is none.
    pub fn horizon(&self) -> Option<LaneKey> {
        self.horizon
    }
}
