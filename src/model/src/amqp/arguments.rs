//! A queue's arguments, and the settings of the stream and the subscription that follow from them.

use serde::{Deserialize, Serialize};

use super::{Table, Value};
use crate::{
    Cleanup, Refusal, StreamConfig, StreamPatch,
    limits::{self, CENTURY_MS, DAY_MS, MIB},
    queue::QueuePatch,
};

/// RabbitMQ's default, for a quorum queue.
const DELIVERY_LIMIT: u64 = 20;
/// A consumer's channel is closed this long before its lease can be extended no further. Otherwise
/// it could get the message again first, and use up another attempt.
pub const TIMEOUT_MARGIN_MS: u64 = 5000;
/// RabbitMQ keeps none, so the oldest may go.
const DEAD_LETTER_BYTES: u64 = 256 * MIB;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueKind {
    #[default]
    Classic,
    Quorum,
    Stream,
}

impl QueueKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overflow {
    #[default]
    DropHead,
    Reject,
    RejectToExchange,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueSettings {
    pub kind: QueueKind,
    pub message_ttl_ms: Option<u64>,
    /// It is deleted once it has been unused for so long.
    pub expires_ms: Option<u64>,
    /// Of the messages that are ready, and of their bodies.
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter_exchange: Option<String>,
    pub dead_letter_key: Option<String>,
    pub max_priority: Option<u8>,
    pub is_single_active: bool,
    delivery_limit: Option<u64>,
    consumer_timeout_ms: Option<u64>,
    /// For a stream.
    max_age_ms: Option<u64>,
    max_bytes: Option<u64>,
    segment_bytes: Option<u64>,
    replicas: Option<u64>,
}

/// Milliseconds, from a number and one of the units Y, M, D, h, m and s.
pub fn parse_age(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit_ms = match unit {
        "Y" => 365 * DAY_MS,
        "M" => 30 * DAY_MS,
        "D" => DAY_MS,
        "h" => 3_600_000,
        "m" => 60_000,
        "s" => 1000,
        _ => return None,
    };
    Some(number.parse::<u64>().ok()?.saturating_mul(unit_ms).min(CENTURY_MS))
}

/// Says what to give instead.
type Parsed<T> = Result<T, String>;

fn number(value: &Value, range: std::ops::RangeInclusive<u64>) -> Parsed<u64> {
    match value {
        Value::Integer(it @ 0..) if range.contains(&it.cast_unsigned()) => Ok(it.cast_unsigned()),
        _ if *range.end() == u64::MAX => Err(format!("give a whole number from {}", range.start())),
        _ => Err(format!("give a whole number from {} to {}", range.start(), range.end())),
    }
}

fn choice<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Parsed<T> {
    let chosen = choices.iter().find(|(word, _)| value.as_text() == Some(word));
    let words = || Vec::from_iter(choices.iter().map(|it| it.0)).join(", ");
    chosen.map(|it| it.1).ok_or_else(|| format!("give one of {}", words()))
}

fn short_text(value: &Value) -> Parsed<String> {
    let text = value.as_text().filter(|it| it.len() <= super::SHORT_BYTES);
    text.map(Into::into).ok_or_else(|| "give a string of at most 255 bytes".into())
}

impl QueueSettings {
    /// Arguments that don't start with `x-` are the application's own labels.
    pub fn parse(queue: &str, arguments: &Table) -> Result<Self, Refusal> {
        let refuse = |name: &str, cure: String| {
            Refusal::Invalid(format!("invalid arg '{name}' for queue '{queue}': {cure}"))
        };
        let kinds =
            [QueueKind::Classic, QueueKind::Quorum, QueueKind::Stream].map(|it| (it.as_str(), it));
        let kind = arguments.get("x-queue-type").map(|it| choice(it, &kinds)).transpose();
        let kind = kind.map_err(|cure| refuse("x-queue-type", cure))?.unwrap_or_default();
        let delivery_limit = (kind == QueueKind::Quorum).then_some(DELIVERY_LIMIT);
        let mut settings = Self { kind, delivery_limit, ..Self::default() };
        for (name, value) in arguments.iter().filter(|(name, _)| name.starts_with("x-")) {
            settings.set(name, value).map_err(|cure| refuse(name, cure))?;
        }
        if settings.dead_letter_key.is_some() && settings.dead_letter_exchange.is_none() {
            return Err(refuse(
                "x-dead-letter-routing-key",
                "give x-dead-letter-exchange too".into(),
            ));
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &Value) -> Parsed<()> {
        use QueueKind::{Classic, Quorum, Stream};
        let (count, time) =
            (|least| number(value, least..=u64::MAX), |least| number(value, least..=CENTURY_MS));
        let one_of =
            |words: &[&str]| choice(value, &Vec::from_iter(words.iter().map(|it| (*it, ()))));
        match (name, self.kind) {
            ("x-queue-type", _) => {}
            ("x-max-length-bytes", Stream) => self.max_bytes = Some(count(1)?),
            ("x-max-age", Stream) => {
                let age = value.as_text().and_then(parse_age).filter(|ms| *ms > 0);
                self.max_age_ms = Some(age.ok_or("give a number and one of Y, M, D, h, m, s")?);
            }
            ("x-stream-max-segment-size-bytes", Stream) => self.segment_bytes = Some(count(1)?),
            ("x-initial-cluster-size", Stream)
            | ("x-quorum-initial-group-size" | "x-quorum-target-group-size", Quorum) => {
                self.replicas = self.replicas.max(Some(count(1)?));
            }
            ("x-message-ttl", Classic | Quorum) => self.message_ttl_ms = Some(time(0)?),
            ("x-expires", Classic | Quorum) => self.expires_ms = Some(time(1)?),
            ("x-max-length", Classic | Quorum) => self.max_length = Some(count(0)?),
            ("x-max-length-bytes", _) => self.max_length_bytes = Some(count(0)?),
            ("x-overflow", Classic | Quorum) => {
                let modes = [
                    ("drop-head", Overflow::DropHead),
                    ("reject-publish", Overflow::Reject),
                    ("reject-publish-dlx", Overflow::RejectToExchange),
                ];
                self.overflow = choice(value, &modes)?;
            }
            ("x-dead-letter-exchange", Classic | Quorum) => {
                self.dead_letter_exchange = Some(short_text(value)?)
            }
            ("x-dead-letter-routing-key", Classic | Quorum) => {
                self.dead_letter_key = Some(short_text(value)?)
            }
            ("x-single-active-consumer", Classic | Quorum) => match value {
                Value::Bool(it) => self.is_single_active = *it,
                _ => return Err("give true or false".into()),
            },
            ("x-consumer-timeout", Classic | Quorum) => self.consumer_timeout_ms = Some(time(1)?),
            ("x-max-priority", Classic) => self.max_priority = Some(number(value, 0..=255)? as u8),
            ("x-delivery-limit", Quorum) if matches!(value, Value::Integer(..0)) => {
                self.delivery_limit = None
            }
            ("x-delivery-limit", Quorum) => self.delivery_limit = Some(count(0)?),
            // Whatever these ask for holds for every queue: it is on disk, replicated, evenly placed,
            // and loses no dead letter.
            ("x-queue-mode", Classic) => one_of(&["default", "lazy"])?,
            ("x-queue-version", Classic) => drop(number(value, 1..=2)?),
            ("x-ha-policy", _) => one_of(&["all"])?,
            ("x-max-in-memory-length" | "x-max-in-memory-bytes", Quorum) => drop(count(0)?),
            ("x-dead-letter-strategy", Quorum) => one_of(&["at-most-once", "at-least-once"])?,
            ("x-queue-leader-locator" | "x-queue-master-locator", _) => {
                one_of(&["balanced", "client-local", "min-masters", "least-leaders", "random"])?
            }
            (_, kind) => {
                return Err(format!("a {} queue has no such argument", kind.as_str()));
            }
        }
        Ok(())
    }

    /// How a stream that is no queue takes messages.
    pub(super) fn of_stream() -> Self {
        Self { max_priority: Some(limits::HIGHEST_PRIORITY), ..Self::default() }
    }

    pub fn has_limit(&self) -> bool {
        self.max_length.or(self.max_length_bytes).is_some()
    }

    /// Whether it asks for another retention than `config` has.
    pub(crate) fn differs_from(&self, config: &StreamConfig) -> bool {
        self.max_age_ms.is_some_and(|it| it != config.max_age_ms)
            || self.max_bytes.is_some_and(|it| it != config.max_bytes)
    }

    /// Whether so many ready messages, with bodies of so many bytes, are too many.
    pub fn is_over(&self, (messages, bytes): (u64, u64)) -> bool {
        self.max_length.is_some_and(|most| messages > most)
            || self.max_length_bytes.is_some_and(|most| bytes > most)
    }

    /// `nodes` is the size of the cluster.
    pub(crate) fn stream(&self, nodes: usize) -> StreamPatch {
        let is_log = self.kind == QueueKind::Stream;
        // Measuring a limited queue reads the segment at its head.
        let segment_bytes = self.segment_bytes.or(self.has_limit().then_some(MIB));
        StreamPatch {
            cleanup: Some(if is_log { Cleanup::Delete } else { Cleanup::Acked }),
            max_age_ms: is_log.then(|| self.max_age_ms.unwrap_or(CENTURY_MS)),
            max_bytes: self.max_bytes,
            max_record_bytes: Some(limits::RECORD_BYTES),
            segment_bytes: segment_bytes
                .map(|it| it.clamp(limits::MIN_SEGMENT_BYTES, limits::SEGMENT_BYTES)),
            replicas: self.replicas.map(|it| it.min(nodes as u64) as u32),
            ..StreamPatch::default()
        }
    }

    pub(crate) fn subscription(&self) -> QueuePatch {
        let deliveries = self.delivery_limit.and_then(|it| u32::try_from(it + 1).ok());
        QueuePatch {
            max_deliveries: Some(deliveries.unwrap_or(u32::MAX)),
            max_processing_ms: self.consumer_timeout_ms.map(|ms| ms + TIMEOUT_MARGIN_MS),
            max_in_flight: Some(limits::IN_FLIGHT),
            prefetch: Some(limits::IN_FLIGHT),
            dead_letters: (None, Some(DEAD_LETTER_BYTES)),
            dead_letter_expired: Some(self.dead_letter_exchange.is_some()),
            ..QueuePatch::default()
        }
    }
}
