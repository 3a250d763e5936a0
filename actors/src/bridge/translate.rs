//! Between an MQTT message and a record.

use bytes::Bytes;
use mq_model::{
    Refusal, Timestamp,
    format::{Headers, Payload, Record},
    limits,
};
use mq_mqtt::Message;

const KEY: &str = "{key}";
/// Headers for the properties that a record has no field for, or none that they fit in.
const CONTENT_TYPE: &str = "content-type";
const CORRELATION_DATA: &str = "mqtt-correlation-data";
const RESPONSE_TOPIC: &str = "mqtt-response-topic";
/// User properties for the fields that a message has no property for.
const MESSAGE_ID: &str = "mq-message-id";
const TYPE: &str = "mq-type";
/// The client id of the bridge that has sent a message.
const SENDER: &str = "mq-bridge";

fn as_label(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|it| (1..=limits::LABEL_BYTES).contains(&(it.len() as u64)))
}

fn property<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    as_label(message.user_properties.iter().find(|it| it.0 == name)?.1.as_bytes())
}

pub fn sender_of(message: &Message) -> Option<&str> {
    property(message, SENDER)
}

pub fn to_record<'a>(message: &'a Message, buffer: &'a mut Vec<u8>) -> Record<'a> {
    let (correlation, reply) =
        (message.correlation_data.as_deref(), message.response_topic.as_deref().map(str::as_bytes));
    let (correlation_id, reply_to) = (correlation.and_then(as_label), reply.and_then(as_label));
    let (message_id, record_type) = (property(message, MESSAGE_ID), property(message, TYPE));
    let is_field = |name: &str| {
        name == SENDER
            || name == MESSAGE_ID && message_id.is_some()
            || name == TYPE && record_type.is_some()
    };
    let own = message.user_properties.iter().filter(|it| !is_field(&it.0));
    let added = [
        (CONTENT_TYPE, message.content_type.as_deref().map(str::as_bytes)),
        (CORRELATION_DATA, correlation.filter(|_| correlation_id.is_none())),
        (RESPONSE_TOPIC, reply.filter(|_| reply_to.is_none())),
    ];
    let headers = own
        .map(|(name, it)| (name.as_str(), Some(it.as_bytes())))
        .chain(added.into_iter().filter(|it| it.1.is_some()));
    let bytes = &message.payload[..];
    Record {
        payload: if str::from_utf8(bytes).is_ok() {
            Payload::Text(bytes)
        } else {
            Payload::Bytes(bytes)
        },
        key: Some(&message.topic),
        message_id,
        record_type,
        correlation_id,
        reply_to,
        headers: Headers::encode(headers, buffer),
        ttl_ms: message.expiry_seconds.map(|it| (u64::from(it) * 1000).max(1)),
        ..Record::default()
    }
}

fn topic_for(pattern: &str, record: &Record<'_>) -> Result<String, Refusal> {
    if !pattern.contains(KEY) {
        return Ok(pattern.into());
    }
    // A publisher must not reach the broker's own topics, which start with $.
    let key = record
        .key
        .and_then(|it| str::from_utf8(it).ok())
        .filter(|it| !it.is_empty() && !it.starts_with('$'));
    let key = key.ok_or_else(|| {
        Refusal::Invalid(
            "its topic is made from its key, which must be text that does not start with $".into(),
        )
    })?;
    Refusal::check_size("its topic", pattern.matches(KEY).count() * key.len(), u16::MAX.into())?;
    let topic = pattern.replace(KEY, key);
    mq_mqtt::check_topic(&topic).map(|()| topic)
}

/// MQTT's strings are UTF-8 of up to 65,535 bytes, and brokers hang up on control characters.
fn as_string(bytes: &[u8]) -> Option<String> {
    let text = str::from_utf8(bytes)
        .ok()
        .filter(|it| it.len() <= u16::MAX.into() && !it.contains(char::is_control));
    text.map(str::to_owned)
}

/// What is sent for a record besides the record itself.
pub struct Sending<'a> {
    pub topic: &'a str,
    pub sender: &'a str,
    pub message_id: &'a str,
    pub expires_at: Option<Timestamp>,
    pub now: Timestamp,
}

/// Properties that MQTT can't carry are left out.
pub fn to_message(record: &Record<'_>, sending: &Sending<'_>) -> Result<Message, Refusal> {
    let header = |name| record.headers.get(name);
    let own = record.headers.iter().map(|(name, it)| (name, it.unwrap_or_default()));
    let own = own.filter(|it| {
        ![CONTENT_TYPE, CORRELATION_DATA, RESPONSE_TOPIC, MESSAGE_ID, TYPE, SENDER].contains(&it.0)
    });
    let added = [
        (MESSAGE_ID, Some(sending.message_id)),
        (TYPE, record.record_type),
        (SENDER, Some(sending.sender)),
    ];
    let added = added.into_iter().filter_map(|(name, it)| Some((name, it?.as_bytes())));
    let json = matches!(record.payload, Payload::Json(_)).then(|| "application/json".to_owned());
    let correlation = record.correlation_id.map(str::as_bytes).or(header(CORRELATION_DATA));
    let reply = record.reply_to.map(str::as_bytes).or(header(RESPONSE_TOPIC)).and_then(as_string);
    let seconds = sending.expires_at.map(|it| it.ms_since(sending.now).div_ceil(1000).max(1));
    Ok(Message {
        topic: topic_for(sending.topic, record)?.into(),
        payload: Bytes::copy_from_slice(record.payload.as_bytes()),
        is_text: matches!(record.payload, Payload::Text(_) | Payload::Json(_)),
        content_type: header(CONTENT_TYPE).and_then(as_string).or(json),
        response_topic: reply.filter(|it| mq_mqtt::check_topic(it).is_ok()),
        correlation_data: correlation
            .filter(|it| it.len() <= u16::MAX.into())
            .map(Bytes::copy_from_slice),
        expiry_seconds: seconds.map(|it| it.try_into().unwrap_or(u32::MAX)),
        user_properties: own
            .chain(added)
            .filter_map(|(name, it)| as_string(name.as_bytes()).zip(as_string(it)))
            .collect(),
    })
}
