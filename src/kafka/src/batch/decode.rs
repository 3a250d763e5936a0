//! Reading the batch that a producer sends.

use std::borrow::Cow;

use kafka_protocol::ResponseError as Code;
use mq_model::{
    Timestamp,
    format::{Headers, Payload, Record},
};

use super::{CHECKED_FROM, HEADER_BYTES, LABELS, MAGIC, compression::decompress};
use crate::{
    failure::{Failure, Outcome},
    reader::Reader,
};

const MOST_RECORDS: i32 = 100_000;
const MOST_HEADERS: i64 = 10_000;
const CODEC: i16 = 0b111;
const ZSTD: i16 = 4;
const TRANSACTIONAL: i16 = 0b1_0000;
const CONTROL: i16 = 0b10_0000;

#[derive(Debug)]
pub struct Batch<'a> {
    /// The id, the epoch and the first sequence of an idempotent producer.
    pub producer: Option<(u64, u16, u32)>,
    pub is_transactional: bool,
    base_time: i64,
    count: i32,
    records: Cow<'a, [u8]>,
}

fn invalid(message: impl Into<String>) -> Failure {
    Failure::new(Code::InvalidRecord, message)
}

impl<'a> Batch<'a> {
    /// Its decompressed size is subtracted from `room`, even if it is refused for being too large.
    pub fn parse(bytes: &'a [u8], version: i16, room: &mut usize) -> Outcome<Self> {
        if bytes.get(16).is_some_and(|magic| *magic < MAGIC) {
            return Err(invalid("only format 2 is taken; use a client for Kafka 0.11 or later"));
        }
        let corrupt = || {
            Failure::new(Code::CorruptMessage, "the batch is cut short, or its checksum is wrong")
        };
        let (header, body) = bytes
            .split_at_checked(HEADER_BYTES)
            .ok_or_else(|| invalid("a partition needs one whole batch"))?;
        let [length, crc, last_delta, sequence, count] =
            [8, 17, 23, 53, 57].map(|at| Reader(&header[at..]).i32().unwrap_or(0));
        let [attributes, epoch] = [21, 51].map(|at| Reader(&header[at..]).i16().unwrap_or(0));
        let [base_time, producer] = [27, 43].map(|at| Reader(&header[at..]).i64().unwrap_or(0));
        let end = usize::try_from(length)
            .ok()
            .map(|it| it + 12)
            .filter(|end| (HEADER_BYTES..=bytes.len()).contains(end))
            .ok_or_else(corrupt)?;
        if header[16] != MAGIC || crc32c::crc32c(&bytes[CHECKED_FROM..end]) != crc.cast_unsigned() {
            return Err(corrupt());
        }
        match () {
            () if end < bytes.len() => {
                return Err(invalid("a partition takes one batch in a request"));
            }
            () if attributes & CONTROL != 0 => {
                return Err(invalid("a client can't write control records"));
            }
            () if attributes & TRANSACTIONAL != 0 && producer < 0 => {
                return Err(invalid("a transaction's batch needs a producer id"));
            }
            () if count < 1 || last_delta != count - 1 => {
                return Err(invalid("the batch's count and its last offset do not agree"));
            }
            () if producer >= 0 && (epoch < 0 || sequence < 0) => {
                return Err(invalid("a producer id needs an epoch and a sequence"));
            }
            () if count > MOST_RECORDS => {
                return Err(Failure::new(
                    Code::MessageTooLarge,
                    format!("a batch may have {MOST_RECORDS} records"),
                ));
            }
            () if attributes & CODEC == ZSTD && version < 7 => {
                return Err(Failure::new(
                    Code::UnsupportedCompressionType,
                    "zstd needs version 7 of Produce",
                ));
            }
            () => {}
        }
        let records = match attributes & CODEC {
            0 => Cow::from(body),
            codec => Cow::from(decompress(codec, body, *room).inspect_err(|_| *room = 0)?),
        };
        *room = room.saturating_sub(records.len());
        Ok(Self {
            producer: Self::producer_of(header),
            is_transactional: attributes & TRANSACTIONAL != 0,
            base_time,
            count,
            records,
        })
    }

    /// What [`Self::producer`] will be, from the header alone.
    pub fn producer_of(bytes: &[u8]) -> Option<(u64, u16, u32)> {
        let mut input = Reader(bytes.get(43..HEADER_BYTES)?);
        Some((
            input.i64()?.try_into().ok()?,
            input.i16()?.try_into().ok()?,
            input.i32()?.try_into().ok()?,
        ))
    }

    pub fn bytes(&self) -> usize {
        self.records.len()
    }

    pub fn for_each(&self, mut take: impl FnMut(Record<'_>) -> Outcome<()>) -> Outcome<()> {
        let (mut input, mut pairs, mut buffer) = (Reader(&self.records), Vec::new(), Vec::new());
        for index in 0..self.count {
            pairs.clear();
            let record = input
                .field()
                .flatten()
                .and_then(|bytes| self.record(Reader(bytes), index, &mut pairs));
            let mut record = record.ok_or_else(|| {
                invalid(format!("record {index} is malformed, or has over {MOST_HEADERS} headers"))
            })?;
            if !pairs.is_empty() {
                [record.message_id, record.record_type, record.correlation_id, record.reply_to] =
                    LABELS.map(|label| lift(&mut pairs, label));
                record.headers = Headers::encode(pairs.iter().copied(), &mut buffer);
            }
            take(record)?;
        }
        if input.0.is_empty() {
            Ok(())
        } else {
            Err(invalid("the batch has more than its count says"))
        }
    }

    fn record<'b>(
        &self,
        mut input: Reader<'b>,
        index: i32,
        headers: &mut Vec<Header<'b>>,
    ) -> Option<Record<'b>> {
        let (_attributes, time_delta, offset_delta) =
            (input.take(1)?, input.varlong()?, input.varlong()?);
        let (key, value, count) = (
            input.field()?,
            input.field()?,
            input.varlong().filter(|it| (0..=MOST_HEADERS).contains(it))?,
        );
        for _ in 0..count {
            headers.push((str::from_utf8(input.field()??).ok()?, input.field()?));
        }
        let payload = match value {
            None => Payload::Null,
            Some(text) if text.is_ascii() || str::from_utf8(text).is_ok() => Payload::Text(text),
            Some(bytes) => Payload::Bytes(bytes),
        };
        // A time before 1970 stands for none.
        let producer_time =
            Some(self.base_time.wrapping_add(time_delta)).filter(|ms| *ms >= 0).map(Timestamp);
        (offset_delta == i64::from(index) && input.0.is_empty()).then_some(Record {
            payload,
            key,
            producer_time,
            ..Record::default()
        })
    }
}

type Header<'a> = (&'a str, Option<&'a [u8]>);

/// Takes out the last header of that name, if it is text.
fn lift<'a>(headers: &mut Vec<Header<'a>>, label: &str) -> Option<&'a str> {
    let place = headers.iter().rposition(|(name, _)| *name == label)?;
    str::from_utf8(headers[place].1?)
        .ok()
        .filter(|text| !text.is_empty())
        .inspect(|_| _ = headers.remove(place))
}
