//! What a record keeps of an AMQP message beyond its own fields, and the way back to a message.
//!
//! ```text
//! envelope := flags:u8 exchange:bytes routing_key:bytes types:bytes trail:bytes properties
//! ```
//!
//! Nothing that a record's own field holds is here a second time, so what a detour rewrites is gone.

use std::borrow::Cow;

use super::{
    Properties, SHORT_BYTES, Table, Value,
    death::Trail,
    value::{fields, put_name, put_tagged, take_array},
};
use crate::{
    Timestamp,
    format::{Headers, Malformed, Payload, Record, varint},
};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Envelope<'a> {
    /// Whether its publisher gave it a message id. A copy has one in any case.
    pub has_id: bool,
    /// Whether the record's key is its routing key.
    pub is_routed_by_key: bool,
    /// Whether it was published in another protocol, and has a key of its own if it has any.
    pub is_foreign: bool,
    pub exchange: &'a str,
    /// Empty if it is routed by its key.
    pub routing_key: &'a str,
    /// A table of the headers that are not strings, in their order.
    pub types: &'a [u8],
    /// An encoded [`Trail`], or nothing.
    pub trail: &'a [u8],
    /// Those that the record has no field for. The headers are empty, if there are any.
    pub properties: Properties<'a>,
}

impl<'a> Envelope<'a> {
    pub fn of(record: &Record<'a>) -> Option<Self> {
        Self::decode(record.envelope?).ok()
    }

    fn decode(mut input: &'a [u8]) -> Result<Self, Malformed> {
        let [flags] = take_array(&mut input)?;
        Ok(Self {
            has_id: flags & 1 != 0,
            is_routed_by_key: flags & 2 != 0,
            is_foreign: flags & 4 != 0,
            exchange: varint::take_text(&mut input).and_then(check_length)?,
            routing_key: varint::take_text(&mut input).and_then(check_length)?,
            types: varint::take_bytes(&mut input)?,
            trail: varint::take_bytes(&mut input)?,
            properties: Properties::decode(input)?,
        })
    }

    /// Replaces what `out` held.
    pub fn encode<'b>(&self, out: &'b mut Vec<u8>) -> &'b [u8] {
        out.clear();
        let flags = [self.is_foreign, self.is_routed_by_key, self.has_id];
        out.push(flags.into_iter().fold(0, |all, it| all << 1 | u8::from(it)));
        for part in [self.exchange.as_bytes(), self.routing_key.as_bytes(), self.types, self.trail]
        {
            varint::put_bytes(out, part);
        }
        self.properties.encode(out);
        out
    }

    /// Its own, or one for a record of another protocol in `queue`.
    pub fn or_default(record: &Record<'a>, queue: &'a str) -> Self {
        Self::of(record).unwrap_or_else(|| {
            let content_type = match record.payload {
                Payload::Json(_) => Some(&b"application/json"[..]),
                _ => None,
            };
            let properties =
                Properties { content_type, delivery_mode: Some(&[2]), ..Properties::default() };
            let is_routed_by_key = key_as_text(record).is_some();
            let routing_key = if is_routed_by_key { "" } else { queue };
            Self {
                has_id: true,
                is_routed_by_key,
                is_foreign: true,
                routing_key,
                properties,
                ..Self::default()
            }
        })
    }

    pub fn routing_key(&self, record: &Record<'a>) -> &'a str {
        key_as_text(record).filter(|_| self.is_routed_by_key).unwrap_or(self.routing_key)
    }

    /// Writes a record's headers as a table, without those that `skips` names.
    pub fn write_table(
        &self,
        headers: Headers<'_>,
        skips: impl Fn(&str) -> bool,
        out: &mut Vec<u8>,
    ) {
        let mut types = fields(self.types).map_while(Result::ok).peekable();
        for (name, value) in headers.iter() {
            let typed = types.next_if(|(typed, _)| *typed == name);
            if skips(name) {
                continue;
            }
            put_name(out, name);
            match (typed, value) {
                (Some((_, raw)), _) => out.extend_from_slice(raw),
                (None, Some(bytes)) => put_tagged(out, b'S', bytes),
                (None, None) => Value::Null.encode(out),
            }
        }
    }

    /// For a headers exchange.
    pub fn table(&self, headers: Headers<'_>) -> Table {
        let mut table = Vec::new();
        self.write_table(headers, |_| false, &mut table);
        Value::decode_table(&table).unwrap_or_default()
    }
}

fn check_length(text: &str) -> Result<&str, Malformed> {
    (text.len() <= SHORT_BYTES).then_some(text).ok_or(Malformed)
}

fn key_as_text<'a>(record: &Record<'a>) -> Option<&'a str> {
    str::from_utf8(record.key?).ok().and_then(|it| check_length(it).ok())
}

/// The envelope of a record that has got `new` headers. Only unchanged ones keep their types.
pub fn after_rewrite(record: &Record<'_>, new: Headers<'_>) -> Option<Vec<u8>> {
    let (envelope, mut types, mut out) = (Envelope::of(record)?, Vec::new(), Vec::new());
    let typed = std::collections::HashMap::<_, _>::from_iter(fields(envelope.types).flatten());
    for (name, value) in new.iter() {
        let is_same =
            |raw: &&&[u8]| super::value::to_header(raw).is_ok_and(|old| old.as_deref() == value);
        if let Some(raw) = typed.get(name).filter(is_same) {
            put_name(&mut types, name);
            types.extend_from_slice(raw);
        }
    }
    Envelope { types: &types, ..envelope }.encode(&mut out);
    Some(out)
}

/// A record as an AMQP consumer gets it.
pub struct Outgoing<'a> {
    record: Record<'a>,
    envelope: Envelope<'a>,
}

impl<'a> Outgoing<'a> {
    pub fn new(record: Record<'a>, queue: &'a str) -> Self {
        Self { envelope: Envelope::or_default(&record, queue), record }
    }

    pub fn exchange(&self) -> &'a str {
        self.envelope.exchange
    }

    pub fn routing_key(&self) -> &'a str {
        self.envelope.routing_key(&self.record)
    }

    pub fn body(&self) -> &'a [u8] {
        self.record.payload.as_bytes()
    }

    /// `given_id` is the id of a record that was published without one. `extra` is a header that
    /// the delivery adds.
    pub fn write_properties(
        &self,
        (stored_at, given_id): (Timestamp, impl FnOnce() -> String),
        extra: Option<(&str, Value)>,
        out: &mut Vec<u8>,
    ) {
        let (Self { record, envelope }, mut added) = (self, Vec::from_iter(extra));
        let id = envelope
            .has_id
            .then(|| record.message_id.map_or_else(|| given_id().into(), Cow::Borrowed));
        let mut label = |text, header| match text {
            Some(text) if check_length(text).is_err() => {
                added.push((header, Value::from(text)));
                None
            }
            short => short.map(str::as_bytes),
        };
        let own = envelope.properties;
        let mut properties = Properties {
            message_id: label(id.as_deref(), "x-mq-message-id").or(own.message_id),
            message_type: label(record.record_type, "x-mq-type").or(own.message_type),
            correlation_id: label(record.correlation_id, "x-mq-correlation-id")
                .or(own.correlation_id),
            reply_to: label(record.reply_to, "x-mq-reply-to").or(own.reply_to),
            ..own
        };
        let seconds = (record.producer_time.unwrap_or(stored_at).0.max(0) / 1000).to_be_bytes();
        if record.envelope.is_none() {
            properties.timestamp = Some(&seconds);
            properties.priority = record.priority.as_ref().map(std::slice::from_ref);
        }
        let own_key = record.key.filter(|_| envelope.is_foreign && !envelope.is_routed_by_key);
        added.extend(own_key.map(|it| ("x-mq-key", Value::Bytes(it.into()))));
        added.extend((record.payload == Payload::Null).then_some(("x-mq-null", Value::Bool(true))));
        if !envelope.trail.is_empty() {
            added.extend(Trail::decode(envelope.trail).headers());
        }
        let mut table = Vec::new();
        envelope.write_table(
            record.headers,
            |name| added.iter().any(|it| it.0 == name),
            &mut table,
        );
        added.iter().for_each(|(name, value)| value.encode_field(name, &mut table));
        properties.headers = Some(&table[..]).filter(|it| !it.is_empty()).or(own.headers);
        properties.encode(out);
    }
}
