//! A batch's header.
//!
//! ```text
//!  0  magic "MQb1"         16  base_offset    u64     40  records  u32
//!  4  header_crc  u32      24  time           i64     44  span     u32
//!  8  body_bytes  u32      32  records_before u32     48  hidden   u32
//! 12  body_crc    u32      36  hidden_before  u32
//! ```
//!
//! `header_crc` covers bytes 8 to 51, and the partition and position at which the header belongs.
//! So a search for the next header after damage is not fooled by a batch inside a payload, and a
//! block that was written to the wrong place is noticed.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::Malformed;
use crate::{Offset, PartitionKey, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchHeader {
    pub body_bytes: u32,
    pub body_crc: u32,
    pub base_offset: Offset,
    /// The broker's time. It never goes back within a partition.
    pub time: Timestamp,
    /// The records before this batch in its segment, and the hidden ones among them, for counting lag.
    pub records_before: u32,
    pub hidden_before: u32,
    pub records: u32,
    /// The offsets that the batch covers: more than `records` once some have been removed.
    pub span: u32,
    pub hidden: u32,
}

impl BatchHeader {
    pub const BYTES: usize = 52;
    pub const MAGIC: &'static [u8; 4] = b"MQb1";

    pub fn end_offset(&self) -> Offset {
        self.base_offset.plus(self.span.into())
    }

    /// The size of the header and the body together.
    pub fn batch_bytes(&self) -> u64 {
        Self::BYTES as u64 + u64::from(self.body_bytes)
    }

    pub fn encode(&self, key: PartitionKey, position: u64) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut fields = &mut bytes[8..];
        fields.put_u32_le(self.body_bytes);
        fields.put_u32_le(self.body_crc);
        fields.put_u64_le(self.base_offset.0);
        fields.put_i64_le(self.time.0);
        fields.put_u32_le(self.records_before);
        fields.put_u32_le(self.hidden_before);
        fields.put_u32_le(self.records);
        fields.put_u32_le(self.span);
        fields.put_u32_le(self.hidden);
        let crc = checksum(&bytes[8..], key, position);
        bytes[..4].copy_from_slice(Self::MAGIC);
        bytes[4..8].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8], key: PartitionKey, position: u64) -> Result<Self, Malformed> {
        let bytes = bytes.get(..Self::BYTES).ok_or(Malformed)?;
        let mut fields = bytes.strip_prefix(Self::MAGIC).ok_or(Malformed)?;
        if fields.get_u32_le() != checksum(fields, key, position) {
            return Err(Malformed);
        }
        Ok(Self {
            body_bytes: fields.get_u32_le(),
            body_crc: fields.get_u32_le(),
            base_offset: Offset(fields.get_u64_le()),
            time: Timestamp(fields.get_i64_le()),
            records_before: fields.get_u32_le(),
            hidden_before: fields.get_u32_le(),
            records: fields.get_u32_le(),
            span: fields.get_u32_le(),
            hidden: fields.get_u32_le(),
        })
    }
}

fn checksum(fields: &[u8], key: PartitionKey, position: u64) -> u32 {
    let mut covered = [0; BatchHeader::BYTES - 8 + 20];
    let mut out = &mut covered[..];
    out.put_slice(fields);
    out.put_u64_le(key.stream.0);
    out.put_u32_le(key.partition);
    out.put_u64_le(position);
    crc32fast::hash(&covered)
}
