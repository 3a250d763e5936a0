//! Kafka's record batches, format 2. Fixed-width numbers are big-endian, and varints are zigzagged.
//!
//! ```text
//!  0  base_offset   i64     21  attributes         i16     43  producer_id     i64
//!  8  length        i32     23  last_offset_delta  i32     51  producer_epoch  i16
//! 12  leader_epoch  i32     27  base_timestamp     i64     53  base_sequence   i32
//! 16  magic = 2     i8      35  max_timestamp      i64     57  records         i32
//! 17  crc32c of all from 21 on
//!
//! record := length attributes:i8 timestamp_delta offset_delta key:bytes value:bytes count (name:bytes value:bytes)*
//! ```

mod compression;
mod decode;
mod encode;
#[cfg(test)]
mod tests;

pub use self::{decode::Batch, encode::BatchWriter};

const HEADER_BYTES: usize = 61;
const CHECKED_FROM: usize = 21;
const MAGIC: u8 = 2;

/// The headers that stand for a record's message id, type, correlation id and reply address.
const LABELS: [&str; 4] = ["mq-message-id", "mq-type", "mq-correlation-id", "mq-reply-to"];
