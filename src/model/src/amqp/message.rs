//! A message as it is published, and the record that a queue keeps of it.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;

use super::{
    Properties, QueueKind, QueueSettings, Table, Value,
    death::Trail,
    envelope::Envelope,
    value::{fields, put_name, to_header},
};
use crate::{
    Refusal,
    format::{Delay, Headers, Malformed, Payload, Record},
    limits,
};

const DELAY: &str = "x-delay";
/// In a quorum queue, a priority above this is high.
const NORMAL_PRIORITY: u8 = 4;

#[derive(Clone, Debug)]
pub struct Message {
    pub exchange: Arc<str>,
    pub routing_key: Arc<str>,
    /// See [`Properties`].
    pub properties: Bytes,
    pub body: Bytes,
}

/// What a message's properties say about where and when it goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    /// From its headers `CC` and `BCC`.
    pub more_keys: Vec<String>,
    pub delay_ms: Option<u64>,
}

/// Where the parts of a record are built.
#[derive(Default)]
pub struct Buffers {
    headers: Vec<u8>,
    types: Vec<u8>,
    envelope: Vec<u8>,
}

fn malformed(_: Malformed) -> Refusal {
    Refusal::Invalid("the message's properties are malformed".into())
}

fn keys_in(name: &str, raw: &[u8]) -> Result<Vec<String>, Refusal> {
    match Value::decode(raw).map_err(malformed)? {
        Value::List(keys) => Ok(keys.iter().filter_map(|it| Some(it.as_text()?.into())).collect()),
        _ => Err(Refusal::Invalid(format!(
            "invalid message: the header {name} must be an array of routing keys"
        ))),
    }
}

fn delay_in(raw: &[u8]) -> Option<u64> {
    let ms = Value::decode(raw).ok()?.to_string().parse::<f64>().ok()?;
    (ms >= 1.0).then_some((ms as u64).min(limits::CENTURY_MS))
}

fn expiration_of(properties: &Properties<'_>) -> Result<Option<u64>, Refusal> {
    let parse = |bytes| {
        let text = String::from_utf8_lossy(bytes);
        text.parse().ok().filter(|ms| *ms <= limits::CENTURY_MS).ok_or_else(|| {
            Refusal::Invalid(format!("invalid expiration '{text}': give a number of milliseconds"))
        })
    };
    properties.expiration.map(parse).transpose()
}

/// Moves a property to a record's field, if that can hold it.
fn take_label<'a>(property: &mut Option<&'a [u8]>) -> Option<&'a str> {
    let text = str::from_utf8((*property)?).ok().filter(|it| !it.is_empty())?;
    property.take().map(|_| text)
}

impl QueueSettings {
    /// The priority and the TTL of a message in this queue.
    pub(super) fn schedule(
        &self,
        (priority, expiration): (Option<u8>, Option<u64>),
        delay_ms: Option<u64>,
    ) -> (Option<u8>, Option<u64>) {
        let priority = match self.kind {
            QueueKind::Quorum => priority.map(|it| u8::from(it > NORMAL_PRIORITY)),
            _ => priority.min(self.max_priority),
        };
        let ttl_ms = expiration.into_iter().chain(self.message_ttl_ms).min();
        let ttl_ms = ttl_ms.filter(|_| self.kind != QueueKind::Stream);
        (priority.filter(|it| *it > 0), ttl_ms.map(|ms| ms + delay_ms.unwrap_or(0)))
    }
}

impl Message {
    pub fn decoded(&self) -> Result<Properties<'_>, Refusal> {
        Properties::decode(&self.properties).map_err(malformed)
    }

    /// Also checks all that [`Self::to_record`] relies on.
    pub fn routing(&self) -> Result<Routing, Refusal> {
        let (properties, mut routing) = (self.decoded()?, Routing::default());
        expiration_of(&properties)?;
        for field in fields(properties.headers.unwrap_or_default()) {
            match field.map_err(malformed)? {
                (name @ ("CC" | "BCC"), raw) => routing.more_keys.extend(keys_in(name, raw)?),
                (DELAY, raw) => routing.delay_ms = delay_in(raw),
                (_, raw @ [b'A' | b'F', ..]) => drop(Value::decode(raw).map_err(malformed)?),
                _ => {}
            }
        }
        routing.more_keys.iter().try_for_each(|it| super::check_short("a key in CC or BCC", it))?;
        Ok(routing)
    }

    pub fn headers(&self) -> Table {
        let table = self.decoded().ok().and_then(|it| it.headers);
        Value::decode_table(table.unwrap_or_default()).unwrap_or_default()
    }

    pub fn bytes(&self) -> usize {
        self.exchange.len() + self.routing_key.len() + self.properties.len() + self.body.len()
    }

    /// The record for a queue with `settings`, or for a stream that is none. Its TTL may be 0.
    pub fn to_record<'a>(
        &'a self,
        settings: Option<&QueueSettings>,
        delay_ms: Option<u64>,
        Buffers { headers, types, envelope }: &'a mut Buffers,
    ) -> Result<Record<'a>, Refusal> {
        let mut properties = self.decoded()?;
        let (mut pairs, mut trail) = (Vec::<(_, Option<Cow<'_, _>>)>::new(), Trail::default());
        let mut negated = Vec::new();
        delay_ms.into_iter().for_each(|ms| Value::Integer(-ms.cast_signed()).encode(&mut negated));
        types.clear();
        for field in fields(properties.headers.unwrap_or_default()) {
            let (name, mut raw) = field.map_err(malformed)?;
            if matches!(name, "CC" | "BCC") {
                trail.more_keys.extend(keys_in(name, raw)?);
            }
            let mut value = to_header(raw).map_err(malformed)?;
            match (name, delay_ms) {
                ("BCC", _) => continue,
                // As RabbitMQ's plugin does, so that a consumer that passes it on does not delay it again.
                (DELAY, Some(ms)) => {
                    (raw, value) = (&negated, Some(format!("-{ms}").into_bytes().into()));
                }
                _ => {}
            }
            if !matches!(raw, [b'S' | b'V', ..]) {
                put_name(types, name);
                types.extend_from_slice(raw);
            }
            pairs.push((name, value));
        }
        let asked = (properties.priority_number(), expiration_of(&properties)?);
        let (priority, ttl_ms) = match settings {
            Some(settings) => settings.schedule(asked, delay_ms),
            None => QueueSettings::of_stream().schedule(asked, delay_ms),
        };
        // The default exchange's routing key only names the queue.
        let key = Some(self.routing_key.as_bytes())
            .filter(|it| !it.is_empty() && !self.exchange.is_empty());
        let record = Record {
            payload: match str::from_utf8(&self.body) {
                Ok(_) => Payload::Text(&self.body),
                Err(_) => Payload::Bytes(&self.body),
            },
            key,
            message_id: take_label(&mut properties.message_id),
            record_type: take_label(&mut properties.message_type),
            correlation_id: take_label(&mut properties.correlation_id),
            reply_to: take_label(&mut properties.reply_to),
            headers: Headers::encode(
                pairs.iter().map(|(name, it)| (*name, it.as_deref())),
                headers,
            ),
            priority,
            delay: delay_ms.map(Delay::ForMs),
            ttl_ms,
            ..Record::default()
        };
        let rest = Envelope {
            has_id: record.message_id.is_some(),
            is_routed_by_key: key.is_some(),
            is_foreign: false,
            exchange: &self.exchange,
            routing_key: if key.is_some() { "" } else { &self.routing_key },
            types,
            trail: &trail.encode(),
            properties: Properties { headers: properties.headers.map(|_| &[][..]), ..properties },
        };
        Ok(Record { envelope: Some(rest.encode(envelope)), ..record })
    }
}
