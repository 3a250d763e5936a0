//! Messages on their way to a dead-letter exchange, and the headers that tell where they have died.

use serde::{Deserialize, Serialize};

use super::{Properties, QueueDef, QueueSettings, Table, Value, envelope::Envelope};
use crate::{Timestamp, format::Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Death {
    queue: String,
    reason: Reason,
    count: u64,
    at: Timestamp,
    exchange: String,
    routing_keys: Vec<String>,
    expiration: Option<String>,
}

/// The parts of an envelope that few messages have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Trail {
    /// It was routed by these too.
    pub more_keys: Vec<String>,
    /// One for each queue and reason, the latest first.
    deaths: Vec<Death>,
    first: Option<Death>,
}

impl Trail {
    pub fn decode(bytes: &[u8]) -> Self {
        rmp_serde::from_slice(bytes).unwrap_or_default()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if !self.more_keys.is_empty() || !self.deaths.is_empty() {
            crate::row::encode_into(self, &mut bytes);
        }
        bytes
    }

    pub fn headers(&self) -> Vec<(&'static str, Value)> {
        let Some((first, last)) = self.first.as_ref().zip(self.deaths.first()) else {
            return Vec::new();
        };
        vec![
            ("x-death", Value::List(self.deaths.iter().map(Death::to_value).collect())),
            ("x-first-death-exchange", first.exchange.as_str().into()),
            ("x-first-death-queue", first.queue.as_str().into()),
            ("x-first-death-reason", first.reason.as_str().into()),
            ("x-last-death-exchange", last.exchange.as_str().into()),
            ("x-last-death-queue", last.queue.as_str().into()),
            ("x-last-death-reason", last.reason.as_str().into()),
        ]
    }
}

impl Death {
    fn to_value(&self) -> Value {
        let keys = self.routing_keys.iter().map(|it| it.as_str().into());
        let fields = [
            ("count", Value::Integer(self.count.cast_signed())),
            ("exchange", self.exchange.as_str().into()),
            ("queue", self.queue.as_str().into()),
            ("reason", self.reason.as_str().into()),
            ("routing-keys", Value::List(keys.collect())),
            ("time", Value::Time(self.at.0.max(0).cast_unsigned() / 1000)),
        ];
        let expiration = self.expiration.as_deref().map(|it| ("original-expiration", it.into()));
        Value::Table(
            fields.into_iter().chain(expiration).map(|(name, it)| (name.into(), it)).collect(),
        )
    }
}

/// A record that is to be published to its queue's dead-letter exchange.
pub struct DeadLetter<'a> {
    record: Record<'a>,
    envelope: Envelope<'a>,
    trail: Trail,
}

impl<'a> DeadLetter<'a> {
    /// `None` if the queue has no such exchange.
    pub fn new(
        record: Record<'a>,
        queue: &'a QueueDef,
        reason: Reason,
        now: Timestamp,
    ) -> Option<Self> {
        let QueueSettings { dead_letter_exchange, dead_letter_key, .. } = &queue.settings;
        let (exchange, old) =
            (dead_letter_exchange.as_deref()?, Envelope::or_default(&record, &queue.name));
        let (mut trail, key) = (Trail::decode(old.trail), old.routing_key(&record));
        // The keys in BCC stay hidden.
        let copies = match old.table(record.headers).remove("CC") {
            Some(Value::List(keys)) if !trail.more_keys.is_empty() => keys,
            _ => Vec::new(),
        };
        let known =
            trail.deaths.iter().position(|it| *it.queue == *queue.name && it.reason == reason);
        let mut death = known.map(|index| trail.deaths.remove(index)).unwrap_or_else(|| Death {
            queue: queue.name.to_string(),
            reason,
            count: 0,
            at: now,
            exchange: old.exchange.into(),
            routing_keys: [key]
                .into_iter()
                .chain(copies.iter().filter_map(Value::as_text))
                .map(Into::into)
                .collect(),
            expiration: old.properties.expiration.map(|it| String::from_utf8_lossy(it).into()),
        });
        death.count += 1;
        trail.first.get_or_insert_with(|| death.clone());
        trail.deaths.insert(0, death);
        if dead_letter_key.is_some() {
            trail.more_keys.clear();
        }
        let routing_key = dead_letter_key.as_deref().unwrap_or(key);
        let properties = Properties { expiration: None, ..old.properties };
        Some(Self {
            record,
            envelope: Envelope { exchange, routing_key, properties, ..old },
            trail,
        })
    }

    pub fn exchange(&self) -> &'a str {
        self.envelope.exchange
    }

    pub fn routing_keys(&self) -> Vec<&str> {
        let more = self.trail.more_keys.iter().map(String::as_str);
        [self.envelope.routing_key].into_iter().chain(more).collect()
    }

    pub fn headers(&self) -> Table {
        let mut table = self.envelope.table(self.record.headers);
        table.extend(self.trail.headers().into_iter().map(|(name, it)| (name.into(), it)));
        table
    }

    /// Whether it would go round for ever from `queue`, with no consumer rejecting it on the way.
    pub fn would_cycle(&self, queue: &str) -> bool {
        let mut unattended =
            self.trail.deaths.iter().take_while(|it| it.reason != Reason::Rejected);
        unattended.any(|it| it.queue == queue)
    }

    /// As [`super::Message::to_record`].
    pub fn to_record<'b>(
        &'b self,
        settings: Option<&QueueSettings>,
        buffer: &'b mut Vec<u8>,
    ) -> Record<'b> {
        let Self { record, envelope, trail } = self;
        let priority = match record.envelope {
            Some(_) => envelope.properties.priority_number(),
            None => record.priority,
        };
        let of_stream = QueueSettings::of_stream();
        let (priority, ttl_ms) = settings.unwrap_or(&of_stream).schedule((priority, None), None);
        // It keeps its key, by which an erasure finds it.
        let is_routed_by_key = record.key == Some(envelope.routing_key.as_bytes());
        let routing_key = if is_routed_by_key { "" } else { envelope.routing_key };
        let envelope =
            Envelope { is_routed_by_key, routing_key, trail: &trail.encode(), ..*envelope }
                .encode(buffer);
        Record { priority, ttl_ms, delay: None, envelope: Some(envelope), ..*record }
    }
}
