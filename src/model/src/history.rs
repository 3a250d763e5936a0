//! A partition's history: what a trace needs once a record, or a subscription's journal, is gone.
//!
//! It is a log beside the partition, with two kinds of record. A [`Stub`] keeps the ids of a record.
//! An [`Event`] says that records were removed, passed by a group, or left by a subscription without
//! an ack. Both follow from commands that are logged anyway, so neither costs a commit.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    FlowId, GroupId, Hop, IdSeed, Offset, PartitionKey, Step, StreamId, SubscriptionId, Term,
    Timestamp,
    format::{BatchBody, BatchHeader, BodyBuilder, Payload, Record, Records, varint},
    limits::{DAY_MS, MIB},
    queue::{EventKind, Keep, QueueKey},
};

/// A subscription with a longer journal lengthens it, and a small stream has a small one.
pub const RETENTION: Keep = Keep { max_age_ms: 7 * DAY_MS, max_bytes: 256 * MIB };
/// It is set in the stream id of a history, and in no id that the catalog draws.
const ID_BIT: u64 = 1 << 62;
/// Events are indexed by blocks of offsets. Those of each level are 64 times as long.
const BLOCK_BITS: [u8; 10] = [8, 14, 20, 26, 32, 38, 44, 50, 56, 63];

impl PartitionKey {
    pub fn history(self) -> Self {
        Self { stream: StreamId(self.stream.0 | ID_BIT), ..self }
    }

    /// The stream of a partition, or of the partition whose history this is.
    pub fn own_stream(self) -> StreamId {
        StreamId(self.stream.0 & !ID_BIT)
    }

    pub fn is_history(self) -> bool {
        self.stream.0 & ID_BIT != 0
    }

    /// What a history has as its owner: its partition, and an id that no subscription has.
    pub(crate) fn as_owner(self) -> QueueKey {
        QueueKey { source: self, subscription: SubscriptionId(0) }
    }
}

/// Whom an event concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Stream,
    Group(GroupId),
    Subscription(SubscriptionId),
    /// The offsets are those of its dead letters.
    DeadLetters(SubscriptionId),
    Flow(FlowId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Retention,
    Purge,
    Compaction,
    Erasure,
    /// From quarantine, or from the dead letters.
    Discard,
    Seek,
    Abort(crate::transaction::AbortReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// For a subscription: the records that it had not settled are among these.
    Removed(Cause),
    Committed,
    /// The offset of the first record's dead letter. The others follow it.
    DeadLettered(Offset),
    /// As a journal has it. For a group, `Quarantined` means that it went past them while they were held.
    Journal(EventKind),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub scope: Scope,
    pub change: Change,
    pub offsets: Range<Offset>,
}

fn block_key(is_letter: bool, bits: u8, offset: Offset) -> Vec<u8> {
    let mut key = vec![b'e', is_letter.into(), bits];
    varint::put(&mut key, offset.0 >> bits);
    key
}

impl Event {
    /// The keys of all events about `offset`, in a log that ends at `end`.
    pub fn keys(is_letter: bool, offset: Offset, end: Offset) -> impl Iterator<Item = Vec<u8>> {
        let levels = BLOCK_BITS.iter().take_while(|bits| end.0 >> **bits > 0).count() + 1;
        BLOCK_BITS.into_iter().take(levels).map(move |bits| block_key(is_letter, bits, offset))
    }

    pub fn of(record: &Record<'_>) -> Option<Self> {
        let is_event = record.message_id.is_none();
        is_event.then(|| rmp_serde::from_slice(record.payload.as_bytes()).ok()).flatten()
    }

    /// Writes it once for each of the one or two blocks that it is in.
    pub(crate) fn write(&self, body: &mut BodyBuilder) {
        let Some(last) = self.offsets.end.0.checked_sub(1).filter(|_| !self.offsets.is_empty())
        else {
            return;
        };
        let (first, mut payload) = (self.offsets.start.0, Vec::new());
        let fits = |bits: &u8| (last >> bits) - (first >> bits) <= 1;
        let bits = BLOCK_BITS.into_iter().find(fits).unwrap_or(63);
        crate::row::encode_into(self, &mut payload);
        for block in first >> bits..=last >> bits {
            let is_letter = matches!(self.scope, Scope::DeadLetters(_));
            let key = block_key(is_letter, bits, Offset(block << bits));
            let payload = Payload::Bytes(&payload);
            body.push(&Record { key: Some(&key), payload, ..Record::default() });
        }
    }
}

/// Where a record was. The history's record for it also has its ids, its hops and the term of its key.
/// A record without any id needs none, since the id that the broker gives it says where it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stub {
    pub offset: Offset,
    pub time: Timestamp,
    /// It has only [`Stub::hashed`] of its message id left.
    pub is_erased: bool,
}

impl Stub {
    pub fn of(record: &Record<'_>) -> Option<Self> {
        let payload = &mut record.message_id.map(|_| record.payload.as_bytes())?;
        let mut next = || varint::take(payload).ok();
        let (offset, time) = (Offset(next()?), Timestamp(next()?.cast_signed()));
        Some(Self { offset, time, is_erased: next()? != 0 })
    }

    /// What finds an erased record by its message id, without holding that.
    pub fn hashed(message_id: &str) -> String {
        format!("{:032x}", xxh3_128(message_id.as_bytes()))
    }

    /// A stub's key. The key itself is often personal, and only an erasure needs it.
    pub fn key_of(term: Term) -> [u8; 4] {
        term.0.to_le_bytes()
    }

    pub(crate) fn write(self, labels: Record<'_>, payload: &mut Vec<u8>, body: &mut BodyBuilder) {
        payload.clear();
        [self.offset.0, self.time.0.cast_unsigned(), self.is_erased.into()]
            .into_iter()
            .for_each(|number| varint::put(payload, number));
        body.push(&Record { payload: Payload::Bytes(payload), ..labels });
    }

    /// The stubs of a stored batch, if any of its records has an id.
    pub(crate) fn all_of(
        (seed, partition): (IdSeed, u32),
        &BatchHeader { base_offset, time, .. }: &BatchHeader,
        batch: &[u8],
    ) -> Option<BatchBody> {
        let (mut stubs, mut payload) = (None, Vec::new());
        for (delta, record) in Records::new(batch).ok()?.map_while(Result::ok) {
            let Record { message_id, correlation_id, hidden, quarantined, .. } = record;
            let is_redelivery = quarantined
                && Hop::all_of(&record).last().is_some_and(|it| it.step == Step::Released);
            if message_id.or(correlation_id).is_none() || is_redelivery {
                continue;
            }
            let (key, hops) =
                (record.key.map(|it| Self::key_of(Term::key(it))), without_reasons(&record));
            let offset = base_offset.plus(delta.into());
            let given =
                message_id.is_none().then(|| seed.message_id(partition, offset).to_string());
            let labels = Record {
                message_id: message_id.or(given.as_deref()),
                correlation_id,
                key: key.as_ref().map(|it| &it[..]),
                hops: hops.as_deref().or(record.hops),
                hidden,
                ..Record::default()
            };
            let body = match &mut stubs {
                Some(body) => body,
                None => stubs.insert(BodyBuilder::like(batch).ok()?),
            };
            Self { offset, time, is_erased: false }.write(labels, &mut payload, body);
        }
        stubs.map(BodyBuilder::finish)
    }
}

/// A detour's reason may quote the payload. Gives `None` if the record has passed no detour.
fn without_reasons(record: &Record<'_>) -> Option<Vec<u8>> {
    // Variants are stored by name, and most copies can be spared the decoding.
    record.hops.filter(|hops| hops.windows(4).any(|it| matches!(it, b"Deto" | b"Quar")))?;
    let mut hops = Hop::all_of(record);
    for hop in &mut hops {
        match &mut hop.step {
            Step::Detoured { failure: Some(reason) } | Step::Quarantined { reason } => {
                *reason = "a check failed".into();
            }
            _ => {}
        }
    }
    Some(Hop::encode(&hops))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_found_exactly_once_by_any_offset_in_it_however_long_it_is() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let [start, length] = [(); 2].map(|()| rng.u64(..) >> rng.u32(2..64));
            let offsets = Offset(start)..Offset(start + length + 1);
            let event = Event { scope: Scope::Stream, change: Change::Committed, offsets };
            let mut body = BodyBuilder::new(None, 0);
            event.write(&mut body);
            let (body, offset) = (body.finish(), Offset(start + rng.u64(..=length)));
            let keys = Vec::from_iter(Event::keys(false, offset, event.offsets.end));
            let records = body.checked_records().unwrap().map(|it| it.unwrap().1);
            let found = records.filter(|it| keys.iter().any(|key| it.key == Some(key)));
            assert!(found.map(|it| Event::of(&it)).eq([Some(event.clone())]), "seed {seed}");
            assert!(body.records <= 2);
        }
    }
}
