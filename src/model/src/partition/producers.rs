//! Kafka's idempotent producers, whose records must come without a gap and only once.

use serde::{Deserialize, Serialize};

use super::{Changes, Partition};
use crate::{DedupEntry, DedupKey, Format, Offset, Refusal, RowKey, Timestamp, limits};

/// As many batches as a client may have unanswered.
const RECENT_BATCHES: usize = 5;

/// The number that a producer gave the first record of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    /// A later producer has a higher one.
    pub producer: u64,
    pub epoch: u16,
    pub first: u32,
    /// The producer is older than the stream, and so may have numbered records for an earlier one of its name.
    pub predates_stream: bool,
    /// It was sent behind a batch that may not be stored.
    #[serde(default)]
    pub follows_another: bool,
}

impl Sequence {
    /// What its batch is known by once the producer has been forgotten.
    pub(super) fn dedup_key(self, records: u32) -> DedupKey {
        batch_key(self.producer, self.epoch, (self.first, records))
    }
}

fn batch_key(producer: u64, epoch: u16, (first, records): (u32, u32)) -> DedupKey {
    let words = [producer, epoch.into(), first.into(), records.into()].map(u64::to_le_bytes);
    DedupKey::new(xxhash_rust::xxh3::xxh3_128(words.as_flattened()), 0)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerState {
    pub epoch: u16,
    pub last_time: Timestamp,
    /// The first number, the length and the offset of each recent batch.
    recent: Vec<(u32, u32, Offset)>,
}

impl ProducerState {
    /// Numbers start again after the highest that Kafka's signed 32 bits hold.
    pub fn next(&self) -> u32 {
        self.recent
            .last()
            .map_or(0, |(first, records, _)| first.wrapping_add(*records) & (u32::MAX >> 1))
    }
}

impl Partition {
    pub fn producers(&self) -> impl Iterator<Item = (u64, &ProducerState)> {
        self.producers.iter().map(|(id, it)| (*id, it))
    }

    pub(super) fn may_have_forgotten(&self, producer: u64) -> bool {
        producer <= self.head.forgotten_producer
    }

    /// Gives the offset of a batch that is stored already.
    pub(super) fn check_sequence(
        &self,
        sequence: Sequence,
        records: u32,
    ) -> Result<Option<Offset>, Refusal> {
        let expected = match self.producers.get(&sequence.producer) {
            Some(known) if known.epoch > sequence.epoch => return Err(Refusal::StaleEpoch),
            Some(known) if known.epoch == sequence.epoch => {
                match known.recent.iter().find(|it| (it.0, it.1) == (sequence.first, records)) {
                    Some((_, _, offset)) => return Ok(Some(*offset)),
                    None => known.next(),
                }
            }
            None if !sequence.follows_another
                && (sequence.predates_stream || self.may_have_forgotten(sequence.producer)) =>
            {
                sequence.first
            }
            // Otherwise a second batch could overtake a first that was refused for a moment.
            _ => 0,
        };
        if sequence.first == expected {
            Ok(None)
        } else {
            Err(Refusal::OutOfSequence { expected, given: sequence.first })
        }
    }

    /// To be called just before the batch is stored.
    pub(super) fn note_sequence(
        &mut self,
        now: Timestamp,
        sequence: Sequence,
        records: u32,
        changes: &mut Changes<'_>,
    ) {
        if !self.producers.contains_key(&sequence.producer) {
            self.forget_producers(now, changes);
        }
        let state = self.producers.entry(sequence.producer).or_default();
        let kept = if state.epoch == sequence.epoch { RECENT_BATCHES - 1 } else { 0 };
        state.recent.drain(..state.recent.len().saturating_sub(kept));
        state.recent.push((sequence.first, records, self.head.end_offset));
        (state.epoch, state.last_time) = (sequence.epoch, now);
        changes.dirty.insert(RowKey::Producer(self.key, sequence.producer));
    }

    /// Makes room for one more, and drops those that have been silent for a day.
    fn forget_producers(&mut self, now: Timestamp, changes: &mut Changes<'_>) {
        let stalest = self.producers.iter().min_by_key(|(_, it)| it.last_time).map(|(id, _)| *id);
        let evicted = stalest.filter(|_| self.producers.len() >= limits::PRODUCERS);
        let is_gone = |id: &u64, it: &mut ProducerState| {
            Some(*id) == evicted || now.ms_since(it.last_time) > limits::DAY_MS
        };
        for (id, state) in self.producers.extract_if(.., is_gone) {
            // One that was only crowded out may still retry.
            let is_live =
                changes.format >= Format::V2 && now.ms_since(state.last_time) <= limits::DAY_MS;
            for (first, records, offset) in state.recent.into_iter().filter(|_| is_live) {
                let (key, time) =
                    (batch_key(id, state.epoch, (first, records)), now.max(self.head.last_time));
                self.producer_batches.insert(DedupEntry { key, offset, time });
            }
            self.head.forgotten_producer = self.head.forgotten_producer.max(id);
            changes.dirty.insert(RowKey::Producer(self.key, id));
        }
    }

    pub(crate) fn set_producer(&mut self, id: u64, state: ProducerState) {
        self.producers.insert(id, state);
    }
}
