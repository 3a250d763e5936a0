//! A stream's settings under the names that Kafka has for them.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError as Code;
use mq_model::{Cleanup, StreamConfig, StreamPatch, WhenFull, limits};

use crate::failure::{Failure, Outcome};

pub const CLEANUP_POLICY: &str = "cleanup.policy";
/// A pebibyte, for Kafka's "no limit".
const ENDLESS_BYTES: u64 = 1 << 50;
/// Kafka's tuning settings that mean nothing to mq. They are accepted and ignored.
const HINTS: [&str; 12] = [
    "compression.type",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "index.interval.bytes",
    "min.cleanable.dirty.ratio",
    "min.insync.replicas",
    "preallocate",
    "segment.index.bytes",
    "segment.jitter.ms",
    "segment.ms",
    "unclean.leader.election.enable",
];

pub fn invalid(cause: impl ToString) -> Failure {
    Failure::new(Code::InvalidConfig, cause.to_string())
}

#[derive(Debug, PartialEq, Eq)]
pub struct Settings(pub BTreeMap<&'static str, String>);

/// As in Kafka, a topic has no size limit unless it is given one.
fn topic_defaults() -> StreamConfig {
    StreamConfig { max_bytes: ENDLESS_BYTES, ..StreamConfig::default() }
}

impl Default for Settings {
    fn default() -> Self {
        Self::of(&topic_defaults())
    }
}

impl Settings {
    pub fn of(config: &StreamConfig) -> Self {
        let limit = |value: u64, endless| {
            if value >= endless { "-1".to_owned() } else { value.to_string() }
        };
        let policy = match config.cleanup {
            Cleanup::Compact if config.max_age_ms >= limits::CENTURY_MS => "compact",
            Cleanup::Compact => "compact,delete",
            Cleanup::Delete | Cleanup::Acked => "delete",
        };
        Self(
            [
                (CLEANUP_POLICY, policy.to_owned()),
                ("delete.retention.ms", config.tombstone_grace_ms.to_string()),
                ("local.retention.ms", config.local_age_ms.to_string()),
                ("max.message.bytes", config.max_record_bytes.to_string()),
                ("message.timestamp.type", "CreateTime".to_owned()),
                ("remote.storage.enable", config.is_tiered.to_string()),
                ("retention.bytes", limit(config.max_bytes, ENDLESS_BYTES)),
                ("retention.ms", limit(config.max_age_ms, limits::CENTURY_MS)),
                ("segment.bytes", config.segment_bytes.to_string()),
            ]
            .into(),
        )
    }

    /// The settings that differ from their defaults.
    pub fn changed(&self) -> BTreeMap<&'static str, String> {
        let defaults = Self::default().0;
        self.0.clone().into_iter().filter(|(name, value)| defaults[name] != *value).collect()
    }

    /// `None` stands for the default.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Outcome<()> {
        match Self::default().0.remove_entry(name) {
            Some((name, default)) => {
                drop(self.0.insert(name, value.map_or(default, |it| it.trim().to_owned())))
            }
            None if HINTS.contains(&name) => {}
            None => {
                return Err(invalid(format_args!(
                    "mq has no setting for {name:?}; it has {}",
                    Vec::from_iter(self.0.keys().copied()).join(", ")
                )));
            }
        }
        Ok(())
    }

    pub fn policies(&self) -> BTreeSet<&str> {
        self.0[CLEANUP_POLICY].split(',').map(str::trim).filter(|it| !it.is_empty()).collect()
    }

    fn number(&self, name: &str, endless: Option<u64>) -> Outcome<u64> {
        let text = &self.0[name];
        let number = text
            .parse::<i64>()
            .ok()
            .and_then(|it| u64::try_from(it).ok().or(endless.filter(|_| it == -1)));
        number.ok_or_else(|| invalid(format_args!("{name} is {text:?}; give a whole number")))
    }

    pub fn patch_for_new(&self) -> Outcome<StreamPatch> {
        let (defaults, patch) = (topic_defaults(), self.patch(&topic_defaults())?);
        Ok(StreamPatch {
            max_bytes: patch.max_bytes.or(Some(defaults.max_bytes)),
            when_full: patch.when_full.or(Some(defaults.when_full)),
            ..patch
        })
    }

    /// The patch that gives `current` these settings. One that Kafka already shows with the same
    /// value is left unchanged.
    pub fn patch(&self, current: &StreamConfig) -> Outcome<StreamPatch> {
        let (old, policies) = (Self::of(current), self.policies());
        let (compacts, deletes) = (policies.contains("compact"), policies.contains("delete"));
        if policies.len() != usize::from(compacts) + usize::from(deletes) || policies.is_empty() {
            return Err(invalid("cleanup.policy must be delete, compact or both"));
        }
        if self.0["message.timestamp.type"] != "CreateTime" {
            return Err(invalid("message.timestamp.type must be CreateTime"));
        }
        let changed = |name, endless| {
            self.number(name, endless).map(|it| (old.0[name] != self.0[name]).then_some(it))
        };
        let switches = compacts != (current.cleanup == Cleanup::Compact);
        // Without `delete`, Kafka removes no record for its age or for room.
        let max_bytes = changed("retention.bytes", Some(ENDLESS_BYTES))?;
        let had_size = !current.has_default_size && current.max_bytes < ENDLESS_BYTES;
        let has_size = max_bytes.map_or(had_size, |it| it < ENDLESS_BYTES);
        let when_full = match policies != old.policies() || has_size != had_size {
            true if deletes && has_size && current.cleanup != Cleanup::Acked => {
                WhenFull::DropOldest
            }
            true => WhenFull::Reject,
            false => current.when_full,
        };
        let is_tiered = self.0["remote.storage.enable"]
            .to_ascii_lowercase()
            .parse()
            .map_err(|_| invalid("remote.storage.enable must be true or false"))?;
        Ok(StreamPatch {
            cleanup: switches.then_some(if compacts { Cleanup::Compact } else { Cleanup::Delete }),
            when_full: (max_bytes.is_some() || has_size || when_full != current.when_full)
                .then_some(when_full),
            max_age_ms: Some(match changed("retention.ms", Some(limits::CENTURY_MS))? {
                _ if !deletes => limits::CENTURY_MS,
                given => given.unwrap_or(current.max_age_ms).max(1),
            }),
            max_bytes,
            max_record_bytes: changed("max.message.bytes", None)?,
            segment_bytes: changed("segment.bytes", None)?,
            tombstone_grace_ms: changed("delete.retention.ms", None)?,
            local_age_ms: changed("local.retention.ms", None)?,
            is_tiered: Some(is_tiered),
            ..StreamPatch::default()
        })
    }
}
