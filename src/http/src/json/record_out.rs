//! Writes records and receipts straight into a response. The output mirrors the types in `mq_api`.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::SecondsFormat;
use mq_actors::StoredRecord;
use mq_api::Time;
use mq_model::{
    Hop, IdSeed, Offset, Step, Timestamp,
    format::{Delay, Payload, Record},
};
use serde::Serialize;

/// The last moment that RFC 3339 can write.
const LAST_TIME_MS: i64 = 253_402_300_799_999;

pub fn to_time(time: Timestamp) -> Time {
    Time::from_timestamp_millis(time.0.min(LAST_TIME_MS)).unwrap_or_default()
}

fn to_step(step: &Step) -> mq_api::Step {
    match step {
        Step::Routed | Step::Exchanged => mq_api::Step::Routed,
        Step::Bridged => mq_api::Step::Bridged,
        Step::Tapped => mq_api::Step::Tapped,
        Step::Replayed => mq_api::Step::Replayed,
        Step::Forwarded | Step::Returned => mq_api::Step::Proxied,
        Step::Released => mq_api::Step::Released,
        Step::Detoured { .. } => mq_api::Step::Detoured,
        Step::Quarantined { .. } => mq_api::Step::Quarantined,
        Step::DeadLettered { .. } => mq_api::Step::DeadLettered,
    }
}

fn to_hop(hop: &Hop) -> mq_api::Hop {
    mq_api::build!(mq_api::Hop {
        step: to_step(&hop.step),
        component: hop.component.to_string(),
        stream: hop.stream.to_string(),
        partition: hop.partition,
        offset: hop.offset.0,
        timestamp: to_time(hop.stored_at),
    })
}

#[derive(Debug)]
pub struct JsonWriter {
    pub bytes: Vec<u8>,
    /// The last two seconds that were written, each with its text: records that follow each
    /// other share them, and each may have its producer's time besides the broker's.
    seconds: [(Option<i64>, String); 2],
}

impl JsonWriter {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), seconds: Default::default() }
    }

    #[inline]
    pub fn raw(&mut self, json: &str) -> &mut Self {
        self.bytes.extend_from_slice(json.as_bytes());
        self
    }

    pub fn number(&mut self, number: u64) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        // Wire types have string keys and memory takes every write, so this can't fail.
        let _ = serde_json::to_writer(&mut self.bytes, value);
        self
    }

    /// Starts the next element of an array or object.
    pub fn separate(&mut self) -> &mut Self {
        if matches!(self.bytes.last(), Some(b'[' | b'{')) { self } else { self.raw(",") }
    }

    pub fn string(&mut self, text: &[u8]) -> &mut Self {
        // No early exit, so that the compiler can check many bytes at a time.
        let is_plain = text.iter().fold(true, |plain, byte| {
            plain & matches!(byte, b' '..=b'!' | b'#'..=b'[' | b']'..=b'~')
        });
        if !is_plain {
            return self.value(&String::from_utf8_lossy(text));
        }
        self.raw("\"").bytes.extend_from_slice(text);
        self.raw("\"")
    }

    /// The id that the producer gave, or else the one that the record's place gives.
    pub fn message_id(
        &mut self,
        given: Option<&str>,
        seed: IdSeed,
        partition: u32,
        offset: Offset,
    ) -> &mut Self {
        self.raw(",\"message_id\":");
        match given {
            Some(id) => self.string(id.as_bytes()),
            None => self
                .raw("\"")
                .raw(seed.message_id(partition, offset).hyphenated().encode_lower(&mut [0; 36]))
                .raw("\""),
        }
    }

    pub fn time(&mut self, time: Timestamp) -> &mut Self {
        let time = to_time(time);
        let (second, ms) = (Some(time.timestamp()), time.timestamp_subsec_millis());
        if self.seconds[0].0 != second {
            self.seconds.swap(0, 1);
        }
        if self.seconds[0].0 != second {
            let text = time.to_rfc3339_opts(SecondsFormat::Secs, true);
            self.seconds[0] = (second, format!("\"{}.", text.trim_end_matches('Z')));
        }
        self.bytes.extend_from_slice(self.seconds[0].1.as_bytes());
        self.bytes.extend([ms / 100, ms / 10 % 10, ms % 10].map(|digit| b'0' + digit as u8));
        self.raw("Z\"")
    }

    pub fn record(&mut self, seed: IdSeed, partition: u32, stored: &StoredRecord) -> &mut Self {
        let record = stored.content();
        self.record_at(
            seed,
            (partition, stored.offset, stored.time),
            &record,
            &Hop::all_of(&record),
        )
    }

    /// Adds a field to the object that has just been written.
    pub fn also(&mut self, name: &str, value: &impl Serialize) -> &mut Self {
        self.bytes.pop();
        self.raw(",\"").raw(name).raw("\":").value(value).raw("}")
    }

    /// Writes a dead letter's record as it was in the stream, and gives the step that took it out.
    pub fn dead_record(
        &mut self,
        seed: IdSeed,
        partition: u32,
        stored: &StoredRecord,
    ) -> Option<Hop> {
        let record = stored.content();
        let mut hops = Hop::all_of(&record);
        let last = hops.pop();
        let (offset, time) =
            last.as_ref().map_or((stored.offset, stored.time), |hop| (hop.offset, hop.stored_at));
        self.record_at(seed, (partition, offset, time), &record, &hops);
        last
    }

    pub fn record_at(
        &mut self,
        seed: IdSeed,
        (partition, offset, time): (u32, Offset, Timestamp),
        record: &Record<'_>,
        hops: &[Hop],
    ) -> &mut Self {
        self.raw("{\"partition\":").number(partition.into()).raw(",\"offset\":").number(offset.0);
        self.raw(",\"timestamp\":").time(time).message_id(
            record.message_id,
            seed,
            partition,
            offset,
        );
        self.labels(record);
        self.schedule(record, time);
        let copies: Vec<_> = hops.iter().filter(|hop| hop.step.is_copy()).map(to_hop).collect();
        if !copies.is_empty() {
            self.raw(",\"hops\":").value(&copies);
        }
        // The copy of a released record is marked only to keep it from other readers.
        let is_redelivery =
            record.quarantined && hops.last().is_some_and(|it| it.step == Step::Released);
        if !record.is_visible(false) && !is_redelivery {
            self.raw(",\"test\":")
                .value(&record.hidden)
                .raw(",\"quarantined\":")
                .value(&record.quarantined);
        }
        self.payload(record)
    }

    pub fn signal(&mut self, subject: &str, time: Timestamp, content: &Record<'_>) -> &mut Self {
        self.raw("{\"subject\":").string(subject.as_bytes()).raw(",\"timestamp\":").time(time);
        self.labels(content);
        self.payload(content)
    }

    /// Writes the data of a server-sent event, and ends the event.
    pub fn event_data(&mut self, write: impl FnOnce(&mut Self) -> &mut Self) {
        let start = self.raw("data: ").bytes.len();
        // A JSON payload may have line breaks between its tokens, and they would end the field.
        let mut rest = &mut write(self).bytes[start..];
        while let Some(at) = memchr::memchr2(b'\r', b'\n', rest) {
            rest[at] = b' ';
            rest = &mut rest[at..];
        }
        self.raw("\n\n");
    }

    /// It is the last field, so this ends the object.
    fn payload(&mut self, record: &Record<'_>) -> &mut Self {
        match record.payload {
            Payload::Null => self.raw(",\"payload\":null}"),
            Payload::Text(text) => self.raw(",\"payload\":").string(text).raw("}"),
            Payload::Json(json) => {
                self.raw(",\"payload\":").bytes.extend_from_slice(json);
                self.raw("}")
            }
            Payload::Bytes(bytes) => {
                self.raw(",\"payload_base64\":\"").raw(&BASE64_STANDARD.encode(bytes)).raw("\"}")
            }
        }
    }

    fn labels(&mut self, record: &Record<'_>) {
        for (field, text) in [
            (",\"key\":", record.key),
            (",\"type\":", record.record_type.map(str::as_bytes)),
            (",\"correlation_id\":", record.correlation_id.map(str::as_bytes)),
            (",\"reply_to\":", record.reply_to.map(str::as_bytes)),
        ] {
            if let Some(text) = text {
                self.raw(field).string(text);
            }
        }
        if let Some(key) = record.key.filter(|key| str::from_utf8(key).is_err()) {
            self.raw(",\"key_base64\":").value(&BASE64_STANDARD.encode(key));
        }
        if !record.headers.is_empty() {
            self.raw(",\"headers\":{");
            for (name, value) in record.headers.iter() {
                self.separate().string(name.as_bytes()).raw(":").string(value.unwrap_or_default());
            }
            self.raw("}");
        }
    }

    fn schedule(&mut self, record: &Record<'_>, stored_at: Timestamp) {
        if let Some(time) = record.producer_time {
            self.raw(",\"producer_timestamp\":").time(time);
        }
        if let Some(priority) = record.priority {
            self.raw(",\"priority\":").number(priority.into());
        }
        if let Some(Delay::ForMs(ms)) = record.delay {
            self.raw(",\"delay_ms\":").number(ms);
        }
        if let Some(due_at) = record.due_at(stored_at) {
            self.raw(",\"deliver_at\":").time(due_at);
        }
        if let Some(ttl_ms) = record.ttl_ms {
            self.raw(",\"ttl_ms\":").number(ttl_ms);
        }
    }
}
