//! A batch's body: its attributes, then its records.
//!
//! ```text
//! attributes := length:varint [flags:varint [producer_id:varint epoch:varint sequence:varint]]
//! ```
//!
//! The attributes are length-prefixed, so a reader skips those that it has no use for.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Malformed, Record, varint};

const PRODUCER: u64 = 1;

/// Which producer sent a batch, and the batch's place in what that producer sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStamp {
    pub id: u64,
    pub epoch: u16,
    pub sequence: u64,
}

/// An encoded body, with what must be known of it to apply it without decoding it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchBody {
    /// The command log stores these beside the command and not inside it, to save a copy.
    #[serde(skip)]
    pub bytes: Bytes,
    pub crc: u32,
    pub records: u32,
    pub hidden: u32,
    /// The number of records up to and including the last one that is not hidden.
    pub visible_span: u32,
    /// Whether any record has a priority, a delay or a TTL.
    pub is_scheduled: bool,
}

impl BatchBody {
    /// Its records, unless they were damaged in the log.
    pub(crate) fn checked_records(&self) -> Result<Records<'_>, Malformed> {
        if crc32fast::hash(&self.bytes) == self.crc {
            Records::new(&self.bytes)
        } else {
            Err(Malformed)
        }
    }

    /// The same body with only the records whose index passes `keep`, numbered again from 0.
    pub(crate) fn retain(&self, mut keep: impl FnMut(usize) -> bool) -> Result<Self, Malformed> {
        let records = self.checked_records()?;
        let attributes = &self.bytes[..self.bytes.len() - records.remaining().len()];
        let mut builder = BodyBuilder { bytes: attributes.to_vec(), counts: Self::default() };
        for (index, record) in records.enumerate() {
            if keep(index) {
                builder.push(&record?.1);
            }
        }
        Ok(builder.finish())
    }
}

#[derive(Debug)]
pub struct BodyBuilder {
    bytes: Vec<u8>,
    counts: BatchBody,
}

impl BodyBuilder {
    pub fn new(producer: Option<ProducerStamp>, capacity_bytes: usize) -> Self {
        let mut attributes = Vec::new();
        if let Some(ProducerStamp { id, epoch, sequence }) = producer {
            for number in [PRODUCER, id, epoch.into(), sequence] {
                varint::put(&mut attributes, number);
            }
        }
        let mut bytes = Vec::with_capacity(capacity_bytes + attributes.len() + 1);
        varint::put_bytes(&mut bytes, &attributes);
        Self { bytes, counts: BatchBody::default() }
    }

    /// Adds a record and gives its index in the batch.
    pub fn push(&mut self, record: &Record<'_>) -> u32 {
        let index = self.counts.records;
        record.encode(index, &mut self.bytes);
        self.counts.records += 1;
        self.counts.is_scheduled |=
            record.priority.is_some() || record.delay.is_some() || record.ttl_ms.is_some();
        if record.hidden {
            self.counts.hidden += 1;
        } else {
            self.counts.visible_span = self.counts.records;
        }
        index
    }

    pub fn finish(mut self) -> BatchBody {
        // Memory budgets count a body's length, so it must not hold on to much more than that.
        if self.bytes.capacity() > 2 * self.bytes.len() {
            self.bytes.shrink_to_fit();
        }
        BatchBody { crc: crc32fast::hash(&self.bytes), bytes: self.bytes.into(), ..self.counts }
    }
}

/// The records of a body, each with its offset delta. It ends after a malformed one.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    rest: &'a [u8],
}

impl<'a> Records<'a> {
    pub fn new(mut body: &'a [u8]) -> Result<Self, Malformed> {
        varint::take_bytes(&mut body)?;
        Ok(Self { rest: body })
    }

    /// The bytes of the records that have not been taken yet.
    pub fn remaining(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<(u32, Record<'a>), Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        Some(Record::decode(&mut self.rest).inspect_err(|_| self.rest = &[]))
    }
}
