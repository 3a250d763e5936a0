//! Writing stored records as batches.

use bytes::BufMut;
use mq_model::{
    Offset, StreamConfig, Timestamp,
    format::{Payload, Record},
};

use super::{CHECKED_FROM, HEADER_BYTES, LABELS, MAGIC, compression::Codec};
use crate::reader::Reader;

const HAS_APPEND_TIME: u16 = 0b1000;

#[derive(Debug, Default)]
pub struct BatchWriter {
    bytes: Vec<u8>,
    open: Option<Open>,
    leader_epoch: i32,
    has_append_time: bool,
    codec: Option<Codec>,
}

#[derive(Clone, Copy, Debug)]
struct Open {
    start: usize,
    base: Offset,
    last: Offset,
    base_time: i64,
    max_time: i64,
    count: i32,
    /// All its records have the one time at which they were stored.
    has_append_time: bool,
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)).cast_unsigned()
}

fn varint_bytes(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_bytes(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}

impl BatchWriter {
    /// `knows_zstd` is about the client.
    pub fn for_stream(config: &StreamConfig, leader_epoch: i32, knows_zstd: bool) -> Self {
        let codec = config.topic.get("compression.type").and_then(Codec::named);
        let codec = codec.filter(|it| knows_zstd || *it != Codec::Zstd);
        Self {
            leader_epoch,
            has_append_time: config.topic.has_append_time(),
            codec,
            ..Self::default()
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes + HEADER_BYTES);
    }

    /// Adds a record, unless all would then take more than `limit` bytes. Offsets must rise.
    pub fn push(
        &mut self,
        (offset, stored_at): (Offset, Timestamp),
        record: &Record<'_>,
        limit: usize,
    ) -> bool {
        let time = record.producer_time.unwrap_or(stored_at).0;
        let has_append_time = self.has_append_time && record.producer_time.is_none();
        let is_alike = |it: Open| {
            it.has_append_time == has_append_time
                && (!has_append_time || it.base_time == time)
                && offset.since(it.base) <= i32::MAX as u64
        };
        if !self.open.is_none_or(is_alike) {
            self.close();
        }
        let fresh = Open {
            start: self.len(),
            base: offset,
            last: offset,
            base_time: time,
            max_time: time,
            count: 0,
            has_append_time,
        };
        let (open, header_bytes) = self.open.map_or((fresh, HEADER_BYTES), |open| (open, 0));

        let labels = LABELS.into_iter().zip([
            record.message_id,
            record.record_type,
            record.correlation_id,
            record.reply_to,
        ]);
        let labels = labels.filter_map(|(name, label)| Some((name, Some(label?.as_bytes()))));
        let headers = || record.headers.iter().chain(labels.clone());
        let (count, headers_bytes) = headers().fold((0, 0), |(count, bytes), (name, value)| {
            (count + 1, bytes + field_bytes(Some(name.as_bytes())) + field_bytes(value))
        });
        let deltas = [time.wrapping_sub(open.base_time), offset.since(open.base) as i64];
        let fields = [
            record.key,
            (!matches!(record.payload, Payload::Null)).then(|| record.payload.as_bytes()),
        ];
        let length = 1
            + deltas.map(varint_bytes).iter().chain(&fields.map(field_bytes)).sum::<usize>()
            + varint_bytes(count)
            + headers_bytes;
        if self.len() + header_bytes + varint_bytes(length as i64) + length > limit {
            return false;
        }

        let out = &mut self.bytes;
        out.put_bytes(0, header_bytes);
        put_varint(out, length as i64);
        out.push(0);
        deltas.into_iter().for_each(|delta| put_varint(out, delta));
        fields.into_iter().for_each(|field| put_field(out, field));
        put_varint(out, count);
        headers()
            .flat_map(|(name, value)| [Some(name.as_bytes()), value])
            .for_each(|field| put_field(out, field));
        self.open = Some(Open {
            last: offset,
            max_time: open.max_time.max(time),
            count: open.count + 1,
            ..open
        });
        true
    }

    /// Adds a batch without records, which takes a consumer past a gap that ends at `last`.
    pub fn pass(&mut self, last: Offset) {
        self.close();
        self.open = Some(Open {
            start: self.len(),
            base: last,
            last,
            base_time: -1,
            max_time: -1,
            count: 0,
            has_append_time: false,
        });
        self.bytes.put_bytes(0, HEADER_BYTES);
        self.close();
    }

    fn close(&mut self) {
        let Some(Open { start, base, last, base_time, max_time, count, has_append_time }) =
            self.open.take()
        else {
            return;
        };
        let batch = &mut self.bytes[start..];
        let (length, mut header) = (batch.len() - 12, &mut *batch);
        header.put_u64(base.0);
        header.put_u32(length as u32);
        header.put_i32(self.leader_epoch);
        header.put_u8(MAGIC);
        header.put_u32(0);
        header.put_u16(if has_append_time { HAS_APPEND_TIME } else { 0 });
        header.put_u32(last.since(base) as u32);
        header.put_i64(base_time);
        header.put_i64(max_time);
        // No producer id, epoch or sequence.
        header.put_bytes(0xff, 8 + 2 + 4);
        header.put_i32(count);
        set_checksum(batch);
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.close();
        match self.codec {
            None => self.bytes,
            Some(codec) if self.len() < 64 * 1024 => compressed(&self.bytes, codec),
            Some(codec) => tokio::task::block_in_place(|| compressed(&self.bytes, codec)),
        }
    }
}

fn set_checksum(batch: &mut [u8]) {
    let crc = crc32c::crc32c(&batch[CHECKED_FROM..]);
    batch[CHECKED_FROM - 4..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
}

/// The same batches, each compressed unless it is empty.
fn compressed(mut batches: &[u8], codec: Codec) -> Vec<u8> {
    let mut out = Vec::new();
    while let Some(length) = batches.get(8..).and_then(|it| Reader(it).i32())
        && let Some(batch) = batches.split_off(..12 + length as usize)
    {
        let ((header, records), start) = (batch.split_at(HEADER_BYTES), out.len());
        let Some(packed) =
            Some(records).filter(|it| !it.is_empty()).and_then(|it| codec.compress(it))
        else {
            out.extend_from_slice(batch);
            continue;
        };
        out.extend(header.iter().chain(&packed));
        let batch = &mut out[start..];
        let length = (batch.len() - 12) as u32;
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[CHECKED_FROM + 1] |= codec as u8;
        set_checksum(batch);
    }
    out
}
