//! The records of a publish, borrowed from the request. These mirror the types in `mq_api`.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use mq_api::{DurabilityMode, ProducerSequence, Time, TransactionSettle};
use mq_model::{
    NewRecord, Offset, Refusal, Timestamp,
    format::{Delay, Headers, Payload, Record},
    limits,
};
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

pub(super) const TOO_MANY_RECORDS: &str = "a batch holds at most 10000 records; split it";
const ANY_PADDING: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, ANY_PADDING);

/// serde borrows a `Cow` only when it is a field by itself, not inside an `Option`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a record, which is an object")]
pub struct RecordIn<'a> {
    #[serde(borrow, default, deserialize_with = "present")]
    payload: Option<&'a RawValue>,
    #[serde(borrow)]
    payload_base64: Option<Text<'a>>,
    message_id: Option<Text<'a>>,
    key: Option<Text<'a>>,
    #[serde(rename = "type")]
    record_type: Option<Text<'a>>,
    correlation_id: Option<Text<'a>>,
    reply_to: Option<Text<'a>>,
    /// Parsed only once its size is known to be reasonable.
    headers: Option<&'a RawValue>,
    partition: Option<u32>,
    expected_offset: Option<u64>,
    priority: Option<u8>,
    delay_ms: Option<u64>,
    deliver_at: Option<Time>,
    ttl_ms: Option<u64>,
    test: Option<bool>,
    /// Allowed only on a record that is published by itself.
    pub durability_mode: Option<DurabilityMode>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BatchIn<'a> {
    #[serde(borrow, deserialize_with = "bounded")]
    pub records: Vec<RecordIn<'a>>,
    pub durability_mode: Option<DurabilityMode>,
    #[serde(default, deserialize_with = "mq_api::object")]
    pub producer: Option<ProducerSequence>,
}

impl<'a> BatchIn<'a> {
    pub fn of(records: Vec<RecordIn<'a>>) -> Self {
        Self { records, durability_mode: None, producer: None }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TransactionIn<'a> {
    #[serde(borrow, default)]
    pub publish: Vec<PublishIn<'a>>,
    #[serde(default)]
    pub settle: Vec<TransactionSettle>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct PublishIn<'a> {
    pub stream: String,
    #[serde(borrow, deserialize_with = "bounded")]
    pub records: Vec<RecordIn<'a>>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

/// Stops at the limit, as a body of tiny records would otherwise take a hundred times its size.
fn bounded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<RecordIn<'de>>, D::Error> {
    struct Visitor;
    impl<'de> de::Visitor<'de> for Visitor {
        type Value = Vec<RecordIn<'de>>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an array of records")
        }

        fn visit_seq<A: de::SeqAccess<'de>>(
            self,
            mut sequence: A,
        ) -> Result<Self::Value, A::Error> {
            let mut records = Vec::new();
            while let Some(record) = sequence.next_element()? {
                if records.len() == limits::BATCH_RECORDS {
                    return Err(de::Error::custom(TOO_MANY_RECORDS));
                }
                // A batch of one is common in a session, and a larger one is seldom small.
                if records.len() == records.capacity() {
                    records.reserve_exact(if records.is_empty() {
                        1
                    } else {
                        records.len().max(127)
                    });
                }
                records.push(record);
            }
            Ok(records)
        }
    }
    deserializer.deserialize_seq(Visitor)
}

/// Buffers that one record after another is decoded into.
#[derive(Debug, Default)]
pub struct Scratch {
    payload: Vec<u8>,
    headers: Vec<u8>,
}

fn text<'a>(field: &'a Option<Text<'_>>) -> Option<&'a str> {
    field.as_ref().map(|text| &*text.0)
}

fn invalid<T>(message: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Invalid(message.into()))
}

impl RecordIn<'_> {
    pub fn message_id(&self) -> Option<&str> {
        text(&self.message_id)
    }

    pub fn reply_to(&self) -> Option<&str> {
        text(&self.reply_to)
    }

    /// Makes a record without a payload a tombstone, rather than a mistake.
    pub fn or_null(mut self) -> Self {
        self.payload = self.payload.or(self.payload_base64.is_none().then_some(RawValue::NULL));
        self
    }

    pub fn decode<'a>(&'a self, scratch: &'a mut Scratch) -> Result<NewRecord<'a>, Refusal> {
        let delay = match (self.delay_ms, self.deliver_at) {
            (Some(_), Some(_)) => return invalid("give delay_ms or deliver_at, not both"),
            (Some(ms), None) => Some(Delay::ForMs(ms)),
            // Rounded up, so that the record is never due early.
            (None, time) => time
                .map(|it| Delay::Until(Timestamp((it.timestamp_micros() + 999).div_euclid(1000)))),
        };
        let record = Record {
            payload: self.decode_payload(&mut scratch.payload)?,
            headers: self.headers.map_or(Ok(Headers::default()), |json| {
                decode_headers(json.get(), &mut scratch.headers)
            })?,
            key: text(&self.key).map(str::as_bytes),
            message_id: text(&self.message_id),
            record_type: text(&self.record_type),
            correlation_id: text(&self.correlation_id),
            reply_to: text(&self.reply_to),
            priority: self.priority,
            delay,
            ttl_ms: self.ttl_ms,
            hidden: self.test == Some(true),
            ..Record::default()
        };
        Ok(NewRecord {
            record,
            partition: self.partition,
            expected_offset: self.expected_offset.map(Offset),
        })
    }

    fn decode_payload<'a>(&'a self, buffer: &'a mut Vec<u8>) -> Result<Payload<'a>, Refusal> {
        match (self.payload.map(RawValue::get), text(&self.payload_base64)) {
            (Some(_), Some(_)) => invalid("give payload or payload_base64, not both"),
            (None, None) => invalid(
                "a record needs payload or payload_base64; for a tombstone, send \"payload\": null",
            ),
            (None, Some(encoded)) => decode_base64(encoded, buffer).map(Payload::Bytes),
            (Some("null"), None) => Ok(Payload::Null),
            (Some(json), None) if json.starts_with('"') => {
                decode_string(json, buffer).map(Payload::Text)
            }
            (Some(json), None) => check_depth(json).map(|()| Payload::Json(json.as_bytes())),
        }
    }
}

fn decode_string<'a>(json: &'a str, buffer: &'a mut Vec<u8>) -> Result<&'a [u8], Refusal> {
    let inside = &json.as_bytes()[1..json.len() - 1];
    if memchr::memchr(b'\\', inside).is_none() {
        return Ok(inside);
    }
    match serde_json::from_str::<String>(json) {
        Ok(text) => *buffer = text.into_bytes(),
        Err(_) => {
            return invalid(
                "the payload has half of a surrogate pair, so it is not text; use payload_base64",
            );
        }
    }
    Ok(buffer)
}

fn decode_base64<'a>(encoded: &str, buffer: &'a mut Vec<u8>) -> Result<&'a [u8], Refusal> {
    buffer.clear();
    if BASE64.decode_vec(encoded, buffer).is_ok() {
        return Ok(buffer);
    }
    // The `base64` command wraps its lines, and many libraries write the URL-safe alphabet.
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let plain: Vec<_> =
        encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard).collect();
    buffer.clear();
    match BASE64.decode_vec(plain, buffer) {
        Ok(()) => Ok(buffer),
        Err(error) => invalid(format!("payload_base64 is not base64: {error}")),
    }
}

fn decode_headers<'a>(json: &str, buffer: &'a mut Vec<u8>) -> Result<Headers<'a>, Refusal> {
    // Tiny headers take many times their size once they are parsed.
    Refusal::check_size("the JSON of headers", json.len(), limits::DEFAULT_RECORD_BYTES)?;
    let Ok(headers) = serde_json::from_str::<BTreeMap<Text<'_>, Option<Text<'_>>>>(json) else {
        return invalid("headers must be an object of strings, as in {\"attempt\": \"1\"}");
    };
    let pairs =
        headers.iter().filter_map(|(name, value)| Some((&*name.0, Some(text(value)?.as_bytes()))));
    Ok(Headers::encode(pairs, buffer))
}

/// `json` is known to be valid.
fn check_depth(json: &str) -> Result<(), Refusal> {
    if memchr::memchr2_iter(b'[', b'{', json.as_bytes()).nth(limits::JSON_DEPTH).is_none() {
        return Ok(());
    }
    let mut depth = 0;
    for byte in super::parse::outside_strings(json.as_bytes()) {
        match byte {
            b'[' | b'{' if depth == limits::JSON_DEPTH => {
                return invalid(format!(
                    "the payload's JSON depth is over the limit of {depth}; flatten it, or send it as a string"
                ));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}
