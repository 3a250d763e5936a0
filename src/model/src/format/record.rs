//! One record.
//!
//! ```text
//! record := offset_delta:varint flags:varint field* [payload:bytes]
//! bytes  := length:varint byte*
//! ```
//!
//! The low two bits of `flags` give the payload's kind: none, text, JSON or bytes. Each higher bit
//! says that a field is present, and the fields follow in the order of their bits.

use super::{Malformed, varint};
use crate::Timestamp;

const KIND: u64 = 0b11;
const KEY: u64 = 1 << 2;
const MESSAGE_ID: u64 = 1 << 3;
const TYPE: u64 = 1 << 4;
const HEADERS: u64 = 1 << 5;
const CORRELATION_ID: u64 = 1 << 6;
const REPLY_TO: u64 = 1 << 7;
const PRIORITY: u64 = 1 << 8;
const DELAY_MS: u64 = 1 << 9;
const DELIVER_AT: u64 = 1 << 10;
const TTL_MS: u64 = 1 << 11;
const PRODUCER_TIME: u64 = 1 << 12;
const HOPS: u64 = 1 << 13;
/// A test message. It has no field.
const HIDDEN: u64 = 1 << 14;
/// Consumers pass over it. The partition's [`crate::Marks`] say why. It has no field.
const QUARANTINED: u64 = 1 << 15;
const ENVELOPE: u64 = 1 << 16;
const KNOWN: u64 = (1 << 17) - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Payload<'a> {
    /// A tombstone.
    #[default]
    Null,
    /// UTF-8 text.
    Text(&'a [u8]),
    /// A JSON value, exactly as it was sent.
    Json(&'a [u8]),
    Bytes(&'a [u8]),
}

impl<'a> Payload<'a> {
    pub fn as_bytes(self) -> &'a [u8] {
        match self {
            Self::Null => &[],
            Self::Text(bytes) | Self::Json(bytes) | Self::Bytes(bytes) => bytes,
        }
    }

    pub(crate) fn kind(self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Text(_) => 1,
            Self::Json(_) => 2,
            Self::Bytes(_) => 3,
        }
    }
}

/// When a record becomes due. A delay stays relative, so that a retry encodes to the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    ForMs(u64),
    Until(Timestamp),
}

/// Ordered headers, in which a name may repeat and a value may be null.
///
/// ```text
/// header := name:bytes has_value:u8 [value:bytes]
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers<'a>(&'a [u8]);

impl<'a> Headers<'a> {
    /// Encodes `pairs` into `buffer`, replacing what it held.
    pub fn encode<'b>(
        pairs: impl IntoIterator<Item = (&'b str, Option<&'b [u8]>)>,
        buffer: &'a mut Vec<u8>,
    ) -> Self {
        buffer.clear();
        for (name, value) in pairs {
            varint::put_bytes(buffer, name.as_bytes());
            buffer.push(value.is_some().into());
            if let Some(value) = value {
                varint::put_bytes(buffer, value);
            }
        }
        Self(buffer)
    }

    pub fn get(self, name: &str) -> Option<&'a [u8]> {
        self.iter().find(|(it, _)| *it == name)?.1
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(self) -> impl Iterator<Item = (&'a str, Option<&'a [u8]>)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let name = varint::take_text(&mut rest).ok()?;
            let has_value = varint::take(&mut rest).ok()? != 0;
            Some((name, has_value.then(|| varint::take_bytes(&mut rest)).transpose().ok()?))
        })
    }

    /// The size of the names and values alone.
    pub fn content_bytes(self) -> usize {
        self.iter().map(|(name, value)| name.len() + value.map_or(0, <[u8]>::len)).sum()
    }
}

/// A record's content, borrowed from a request or from a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    pub payload: Payload<'a>,
    pub key: Option<&'a [u8]>,
    /// Absent if the producer gave none; see [`crate::IdSeed::message_id`].
    pub message_id: Option<&'a str>,
    pub record_type: Option<&'a str>,
    pub headers: Headers<'a>,
    pub correlation_id: Option<&'a str>,
    pub reply_to: Option<&'a str>,
    pub priority: Option<u8>,
    pub delay: Option<Delay>,
    pub ttl_ms: Option<u64>,
    /// What the producer's clock said. The broker's own time is in the batch header.
    pub producer_time: Option<Timestamp>,
    /// For a copy: where it has been, with the source position of each step.
    pub hops: Option<&'a [u8]>,
    /// For an AMQP message: its exchange and its other properties. See [`crate::amqp`].
    pub envelope: Option<&'a [u8]>,
    /// A test message, which consumers get only if they ask.
    pub hidden: bool,
    /// No consumer gets it.
    pub quarantined: bool,
}

impl<'a> Record<'a> {
    pub fn is_visible(&self, include_test: bool) -> bool {
        !self.quarantined && (include_test || !self.hidden)
    }

    /// The size of what its producer gave, numbers aside.
    pub fn content_bytes(&self) -> usize {
        let labels = [self.message_id, self.record_type, self.correlation_id, self.reply_to];
        let labels: usize = labels.into_iter().flatten().map(str::len).sum();
        self.payload.as_bytes().len()
            + self.key.map_or(0, <[u8]>::len)
            + self.headers.content_bytes()
            + labels
    }

    /// When a queue may deliver a record that was stored at `stored_at`, if it is delayed.
    pub fn due_at(&self, stored_at: Timestamp) -> Option<Timestamp> {
        self.delay.map(|delay| match delay {
            Delay::ForMs(ms) => stored_at.plus_ms(ms),
            Delay::Until(time) => time,
        })
    }

    pub(super) fn encode(&self, offset_delta: u32, out: &mut Vec<u8>) {
        let (delay_ms, deliver_at) = match self.delay {
            Some(Delay::ForMs(ms)) => (Some(ms), None),
            Some(Delay::Until(time)) => (None, Some(time.0.cast_unsigned())),
            None => (None, None),
        };
        let strings = [
            (KEY, self.key),
            (MESSAGE_ID, self.message_id.map(str::as_bytes)),
            (TYPE, self.record_type.map(str::as_bytes)),
            (HEADERS, Some(self.headers.0).filter(|bytes| !bytes.is_empty())),
            (CORRELATION_ID, self.correlation_id.map(str::as_bytes)),
            (REPLY_TO, self.reply_to.map(str::as_bytes)),
        ];
        let numbers = [
            (PRIORITY, self.priority.map(u64::from)),
            (DELAY_MS, delay_ms),
            (DELIVER_AT, deliver_at),
            (TTL_MS, self.ttl_ms),
            (PRODUCER_TIME, self.producer_time.map(|time| time.0.cast_unsigned())),
        ];
        let bit_if = |present: bool, bit: u64| if present { bit } else { 0 };
        let flags = self.payload.kind()
            | strings.iter().map(|(bit, field)| bit_if(field.is_some(), *bit)).sum::<u64>()
            | numbers.iter().map(|(bit, field)| bit_if(field.is_some(), *bit)).sum::<u64>()
            | bit_if(self.hops.is_some(), HOPS)
            | bit_if(self.envelope.is_some(), ENVELOPE)
            | bit_if(self.hidden, HIDDEN)
            | bit_if(self.quarantined, QUARANTINED);

        varint::put(out, offset_delta.into());
        varint::put(out, flags);
        if flags > KIND {
            strings
                .iter()
                .filter_map(|field| field.1)
                .for_each(|bytes| varint::put_bytes(out, bytes));
            numbers.iter().filter_map(|field| field.1).for_each(|number| varint::put(out, number));
            self.hops.into_iter().chain(self.envelope).for_each(|it| varint::put_bytes(out, it));
        }
        if self.payload != Payload::Null {
            varint::put_bytes(out, self.payload.as_bytes());
        }
    }

    /// Takes one record from the front of `input`, and gives it with its offset delta.
    pub fn decode(input: &mut &'a [u8]) -> Result<(u32, Self), Malformed> {
        let offset_delta = varint::take_as(input)?;
        let flags = varint::take(input)?;
        let mut record =
            if flags > KIND { Self::decode_fields(flags, input)? } else { Self::default() };
        record.payload = match flags & KIND {
            0 => Payload::Null,
            1 => Payload::Text(varint::take_bytes(input)?),
            2 => Payload::Json(varint::take_bytes(input)?),
            _ => Payload::Bytes(varint::take_bytes(input)?),
        };
        Ok((offset_delta, record))
    }

    fn decode_fields(flags: u64, input: &mut &'a [u8]) -> Result<Self, Malformed> {
        if flags & !KNOWN != 0 {
            return Err(Malformed);
        }
        macro_rules! field {
            ($bit:ident, $take:path) => {
                (flags & $bit != 0).then(|| $take(input)).transpose()?
            };
        }
        let time = |number: u64| Timestamp(number.cast_signed());
        Ok(Self {
            payload: Payload::Null,
            key: field!(KEY, varint::take_bytes),
            message_id: field!(MESSAGE_ID, varint::take_text),
            record_type: field!(TYPE, varint::take_text),
            headers: Headers(field!(HEADERS, varint::take_bytes).unwrap_or_default()),
            correlation_id: field!(CORRELATION_ID, varint::take_text),
            reply_to: field!(REPLY_TO, varint::take_text),
            priority: field!(PRIORITY, varint::take_as),
            delay: field!(DELAY_MS, varint::take).map(Delay::ForMs).or(field!(
                DELIVER_AT,
                varint::take
            )
            .map(time)
            .map(Delay::Until)),
            ttl_ms: field!(TTL_MS, varint::take),
            producer_time: field!(PRODUCER_TIME, varint::take).map(time),
            hops: field!(HOPS, varint::take_bytes),
            envelope: field!(ENVELOPE, varint::take_bytes),
            hidden: flags & HIDDEN != 0,
            quarantined: flags & QUARANTINED != 0,
        })
    }
}
