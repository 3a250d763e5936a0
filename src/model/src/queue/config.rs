//! A subscription's settings, their defaults and their rules.

use serde::{Deserialize, Serialize};

use crate::{
    Filter, Format, Hop, PushChange, Refusal, StreamConfig, WhenFull, format::Record, limits,
    limits::DAY_MS,
};

/// The limits of one of a subscription's own logs, for each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keep {
    pub max_age_ms: u64,
    pub max_bytes: u64,
}

impl Keep {
    pub(crate) fn as_stream(self) -> StreamConfig {
        StreamConfig {
            max_age_ms: self.max_age_ms,
            max_bytes: self.max_bytes,
            ..StreamConfig::of_format_1()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueConfig {
    pub starts_at_latest: bool,
    pub filter: Filter,
    pub lease_ms: u64,
    pub max_deliveries: u32,
    pub backoff_ms: Vec<u64>,
    pub max_processing_ms: u64,
    pub max_in_flight: u32,
    pub prefetch: u32,
    pub ordered_by_key: bool,
    pub include_test: bool,
    pub dead_letters: Keep,
    pub journal: Keep,
    /// Its unfinished records stay, whatever the stream's limits say.
    #[serde(default)]
    pub holds_records: bool,
    #[serde(default)]
    /// It also goes for those that overflow an AMQP queue.
    pub dead_letter_expired: bool,
    #[serde(default)]
    pub fair_by_key: bool,
    /// 0 is no limit.
    #[serde(default)]
    pub max_in_flight_per_key: u32,
    /// It is a bridge's, and leaves out the records that have come over one.
    #[serde(default)]
    pub skips_bridged: bool,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            starts_at_latest: false,
            filter: Filter::default(),
            lease_ms: limits::DEFAULT_LEASE_MS,
            max_deliveries: 5,
            backoff_ms: vec![1000, 10_000, 60_000, 600_000],
            max_processing_ms: DAY_MS,
            max_in_flight: 10_000,
            prefetch: 10_000,
            ordered_by_key: false,
            include_test: false,
            dead_letters: Keep { max_age_ms: 14 * DAY_MS, max_bytes: limits::GIB },
            journal: Keep { max_age_ms: 7 * DAY_MS, max_bytes: 256 * limits::MIB },
            holds_records: true,
            dead_letter_expired: true,
            fair_by_key: false,
            max_in_flight_per_key: 0,
            skips_bridged: false,
        }
    }
}

/// The settings that a request gave.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePatch {
    pub starts_at_latest: Option<bool>,
    pub filter: Option<Filter>,
    pub lease_ms: Option<u64>,
    pub max_deliveries: Option<u32>,
    pub backoff_ms: Option<Vec<u64>>,
    pub max_processing_ms: Option<u64>,
    pub max_in_flight: Option<u32>,
    pub prefetch: Option<u32>,
    pub ordered_by_key: Option<bool>,
    pub include_test: Option<bool>,
    /// Age and size.
    pub dead_letters: (Option<u64>, Option<u64>),
    pub journal: (Option<u64>, Option<u64>),
    #[serde(default)]
    pub holds_records: Option<bool>,
    #[serde(default)]
    pub dead_letter_expired: Option<bool>,
    #[serde(default)]
    pub fair_by_key: Option<bool>,
    #[serde(default)]
    pub max_in_flight_per_key: Option<u32>,
    #[serde(default)]
    pub skips_bridged: Option<bool>,
    /// It stays in the catalog, since it has a secret.
    #[serde(default)]
    pub push: Option<PushChange>,
}

impl QueueConfig {
    /// The settings after `patch`, of a subscription that has `current` or is new.
    pub fn patched(current: Option<&Self>, patch: QueuePatch) -> Result<Self, Refusal> {
        let old = current.cloned().unwrap_or_default();
        let ordered_by_key = patch.ordered_by_key.unwrap_or(old.ordered_by_key);
        if current.is_some() && ordered_by_key != old.ordered_by_key {
            return Err(Refusal::Invalid(
                "ordered_by_key is fixed when a subscription is created; create another one".into(),
            ));
        }
        let fair_by_key = patch.fair_by_key.unwrap_or(old.fair_by_key);
        let keep = |(age, bytes): (Option<u64>, Option<u64>), old: Keep| Keep {
            max_age_ms: age.unwrap_or(old.max_age_ms),
            max_bytes: bytes.unwrap_or(old.max_bytes),
        };
        Self {
            starts_at_latest: patch
                .starts_at_latest
                .filter(|_| current.is_none())
                .unwrap_or(old.starts_at_latest),
            filter: patch.filter.unwrap_or(old.filter),
            lease_ms: patch.lease_ms.unwrap_or(old.lease_ms),
            max_deliveries: patch.max_deliveries.unwrap_or(old.max_deliveries),
            backoff_ms: patch.backoff_ms.unwrap_or(old.backoff_ms),
            max_processing_ms: patch.max_processing_ms.unwrap_or(old.max_processing_ms),
            max_in_flight: patch.max_in_flight.unwrap_or(old.max_in_flight),
            prefetch: patch.prefetch.unwrap_or(old.prefetch),
            ordered_by_key,
            include_test: patch.include_test.unwrap_or(old.include_test),
            dead_letters: keep(patch.dead_letters, old.dead_letters),
            journal: keep(patch.journal, old.journal),
            holds_records: patch.holds_records.unwrap_or(old.holds_records),
            dead_letter_expired: patch.dead_letter_expired.unwrap_or(old.dead_letter_expired),
            fair_by_key,
            max_in_flight_per_key: patch.max_in_flight_per_key.unwrap_or(if fair_by_key {
                old.max_in_flight_per_key
            } else {
                0
            }),
            skips_bridged: patch.skips_bridged.unwrap_or(old.skips_bridged),
        }
        .validated()
    }

    fn validated(self) -> Result<Self, Refusal> {
        let check = Refusal::check_range;
        check("lease_ms", self.lease_ms, 1..=limits::LEASE_MS)?;
        check("max_deliveries", self.max_deliveries.into(), 1..=u64::MAX)?;
        check("the length of backoff_ms", self.backoff_ms.len() as u64, 0..=100)?;
        check("max_processing_ms", self.max_processing_ms, 1..=u64::MAX)?;
        check("max_in_flight", self.max_in_flight.into(), 1..=limits::IN_FLIGHT.into())?;
        check("prefetch", self.prefetch.into(), 1..=limits::IN_FLIGHT.into())?;
        check(
            "max_in_flight_per_key",
            self.max_in_flight_per_key.into(),
            0..=limits::IN_FLIGHT.into(),
        )?;
        if self.fair_by_key && self.ordered_by_key {
            let cause = "ordered_by_key lets a key have one record in flight, so it needs no fair_by_key; leave one out";
            return Err(Refusal::Invalid(cause.into()));
        }
        if self.max_in_flight_per_key > 0 && !self.fair_by_key {
            return Err(Refusal::Invalid(
                "max_in_flight_per_key needs fair_by_key; set that too".into(),
            ));
        }
        for (name, keep, least_bytes) in [
            ("dead_letter_retention", self.dead_letters, 1),
            ("journal_retention", self.journal, 0),
        ] {
            check(&format!("{name}.max_age_ms"), keep.max_age_ms, 1..=u64::MAX)?;
            check(&format!("{name}.max_bytes"), keep.max_bytes, least_bytes..=u64::MAX)?;
        }
        Ok(self)
    }

    /// A replica's queue is moved back again and again, and would make the same dead letter each time.
    pub(crate) fn at_site(self, is_replica: bool) -> Self {
        Self { dead_letter_expired: self.dead_letter_expired && !is_replica, ..self }
    }

    /// The default size drops none: once it is reached, the records stay in the stream.
    pub(crate) fn dead_letter_log(&self, format: Format) -> StreamConfig {
        let is_default = self.dead_letters.max_bytes == Self::default().dead_letters.max_bytes;
        let refuses = is_default && format >= Format::V2;
        let when_full = if refuses { WhenFull::Reject } else { WhenFull::DropOldest };
        StreamConfig { when_full, ..self.dead_letters.as_stream() }
    }

    pub fn selects(&self, record: &Record<'_>) -> bool {
        record.is_visible(self.include_test)
            && self.filter.matches(record)
            && !(self.skips_bridged && Hop::has_bridge(record))
    }

    /// Whether it selects every record that is not hidden.
    pub fn selects_all(&self) -> bool {
        self.filter.matches_all() && !self.skips_bridged
    }

    /// Whether its entries have their records' keys.
    pub fn goes_by_key(&self) -> bool {
        self.ordered_by_key || self.fair_by_key
    }

    /// The wait after a failed attempt. The last one repeats.
    pub(super) fn backoff_after(&self, attempts: u32) -> u64 {
        self.backoff_ms.iter().take(attempts.max(1) as usize).next_back().copied().unwrap_or(0)
    }
}
