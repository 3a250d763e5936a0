//! Lets a command that depends on new records share their commit, rather than wait for it.
//!
//! The commit thread shows the records before it writes them, at the offsets that they get if all
//! are stored. A duplicate or a refusal moves those, so the command must check where the partition
//! ends when it is applied.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
};

use mq_model::{
    Command, Offset, Partition, PartitionCommand, PartitionKey, Segment, StreamId, Timestamp,
    Visibility,
    format::{BatchBody, Placed},
    limits::MIB,
};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::{Applied, Proposal, Seen, read::records_of};
use crate::segment::Batch;

/// A commit waits while its records are looked at, so it shows no more than this to all together.
const SHOWN_BYTES: u64 = MIB;

pub trait Piggyback: Send + Sync {
    /// Gives a command to be committed just behind `upcoming`. It runs on the commit thread, so it
    /// must not block. The command's outcome is given before the next call for that partition.
    fn propose(self: Arc<Self>, upcoming: &Upcoming<'_>) -> Option<Proposal>;
}

/// The batches that one commit is about to add to one partition.
pub struct Upcoming<'a> {
    pub key: PartitionKey,
    /// The time of the commit.
    pub time: Timestamp,
    /// `None` if the commit has commands that give out offsets by rules of their own, or a transaction's records.
    bodies: Option<Vec<&'a BatchBody>>,
    /// What is left of [`SHOWN_BYTES`].
    room_bytes: &'a Cell<u64>,
    applied: &'a RwLock<Applied>,
}

impl Upcoming<'_> {
    /// The state before the commit.
    pub fn applied(&self) -> RwLockReadGuard<'_, Applied> {
        self.applied.read()
    }

    /// Visits the records from `from` on that are not gone, the upcoming ones included, and gives
    /// their end. It visits none if they are too many, or are not all in memory.
    pub fn visit(
        &self,
        applied: &Applied,
        from: Offset,
        mut visit: impl FnMut(&Seen<'_>),
    ) -> Option<Offset> {
        let (partition, tail) =
            (applied.state.partition(self.key).ok()?, applied.tails.of(self.key));
        let stored = &tail[tail.partition_point(|it| it.header.end_offset() <= from)..];
        let is_stable = partition.stable_end() == partition.end_offset();
        let bodies = self.bodies.as_deref().filter(|_| is_stable)?;
        let bytes = stored.iter().map(|it| it.header.batch_bytes()).sum::<u64>()
            + bodies.iter().map(|it| it.stored_bytes()).sum::<u64>();
        self.room_bytes.set(self.room_bytes.get().checked_sub(bytes)?);
        let upcoming = self.batches(partition, bodies);
        let batches = || stored.iter().chain(&upcoming);
        let is_all_here = batches().next()?.header.base_offset <= from;
        if !is_all_here || !stored.iter().all(Batch::is_intact) {
            return None;
        }
        for batch in batches() {
            for record in records_of(batch).filter(|(offset, ..)| *offset >= from) {
                let visibility = partition.marks().visibility(record.0, &record.1);
                if visibility != Visibility::Gone {
                    visit(&Seen::of((batch, 0), record, visibility));
                }
            }
        }
        Some(upcoming.last()?.header.end_offset())
    }

    /// They have their offsets and their time, but no place in a file yet.
    fn batches(&self, partition: &Partition, bodies: &[&BatchBody]) -> Vec<Batch> {
        let (mut end, time) = (partition.end_offset(), self.time.max(partition.last_time()));
        let place = |body: &&BatchBody| {
            let placed =
                Placed { base_offset: end, span: body.records, time, body: (*body).clone() };
            let header = Segment::new(end, 0).add(&placed, &mut Vec::new());
            end = placed.end_offset();
            Batch { segment: placed.base_offset, position: 0, header, body: placed.body.bytes }
        };
        bodies.iter().map(place).collect()
    }
}

/// Who is asked, by stream.
#[derive(Default)]
pub(super) struct Piggybacks(Mutex<HashMap<StreamId, Vec<Weak<dyn Piggyback>>>>);

impl Piggybacks {
    pub fn add(&self, stream: StreamId, piggyback: Weak<dyn Piggyback>) {
        self.0.lock().entry(stream).or_default().push(piggyback);
    }

    pub fn forget_dropped(&self) {
        self.0.lock().retain(|_, all| {
            all.retain(|it| it.strong_count() > 0);
            !all.is_empty()
        });
    }

    /// What is to be committed behind `proposals`.
    pub fn behind(
        &self,
        proposals: &[Proposal],
        time: Timestamp,
        applied: &RwLock<Applied>,
    ) -> Vec<Proposal> {
        let (by_stream, mut concerned) = (self.0.lock(), BTreeMap::new());
        for Proposal { command, .. } in proposals.iter().filter(|_| !by_stream.is_empty()) {
            let Some((key, all)) =
                written_to(command).and_then(|it| Some((it, by_stream.get(&it.stream)?)))
            else {
                continue;
            };
            let (_, bodies) =
                concerned.entry(key).or_insert_with(|| (all.clone(), Some(Vec::new())));
            match (command, bodies.as_mut()) {
                (Command::Partition(_, PartitionCommand::Append(append)), Some(bodies))
                    if append.transaction.is_none() =>
                {
                    bodies.push(&append.body)
                }
                _ => *bodies = None,
            }
        }
        drop(by_stream);
        let (mut added, room_bytes) = (Vec::new(), &Cell::new(SHOWN_BYTES));
        for (key, (all, bodies)) in concerned {
            let upcoming = Upcoming { key, time, bodies, room_bytes, applied };
            let proposed = all.iter().filter_map(|it| it.upgrade()?.propose(&upcoming));
            added.extend(proposed.filter_map(Proposal::within_limit));
        }
        added
    }
}

fn written_to(command: &Command) -> Option<PartitionKey> {
    match command {
        Command::Partition(key, _) => command.body().map(|_| *key),
        Command::Audited(command, _) => written_to(command),
        _ => None,
    }
}
