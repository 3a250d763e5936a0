//! A stream's settings under the names that Kafka has for them.
//!
//! Some of Kafka's configs are settings of the stream, and the rest are stored as they were given. So
//! is one that its setting can't tell exactly, such as -2, for as long as nobody changes that.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use mq_model::{Cleanup, StreamConfig, StreamPatch, TopicConfigs, WhenFull, limits};

use super::table::{self, CONFIGS, items};
use crate::failure::{Failure, Outcome};

/// A pebibyte, for Kafka's "no limit".
const ENDLESS_BYTES: u64 = 1 << 50;

pub fn invalid(cause: impl ToString) -> Failure {
    Failure::new(Code::InvalidConfig, cause.to_string())
}

/// The configs that are set on a topic. The others have their defaults.
#[derive(Debug, Default)]
pub struct Settings(BTreeMap<&'static str, String>);

/// As in Kafka, a topic has no size limit unless it is given one.
fn topic_defaults() -> StreamConfig {
    StreamConfig { max_bytes: ENDLESS_BYTES, ..StreamConfig::default() }
}

/// The value of a config that is one of the stream's own settings.
fn shown(config: &StreamConfig, name: &str) -> Option<String> {
    let limit =
        |value: u64, endless| if value >= endless { "-1".to_owned() } else { value.to_string() };
    Some(match (name, config.cleanup) {
        ("cleanup.policy", Cleanup::Compact) if config.max_age_ms >= limits::CENTURY_MS => {
            "compact".to_owned()
        }
        ("cleanup.policy", Cleanup::Compact) => "compact,delete".to_owned(),
        ("cleanup.policy", _) => "delete".to_owned(),
        ("delete.retention.ms", _) => config.tombstone_grace_ms.to_string(),
        ("local.retention.ms", _) => limit(config.local_age_ms, limits::CENTURY_MS),
        ("max.message.bytes", _) => config.max_record_bytes.to_string(),
        ("remote.storage.enable", _) => config.is_tiered.to_string(),
        ("retention.bytes", _) => limit(config.max_bytes, ENDLESS_BYTES),
        ("retention.ms", _) => limit(config.max_age_ms, limits::CENTURY_MS),
        ("segment.bytes", _) => config.segment_bytes.to_string(),
        _ => return None,
    })
}

impl Settings {
    pub fn of(config: &StreamConfig) -> Self {
        let stored = CONFIGS
            .iter()
            .filter_map(|(name, ..)| Some((*name, config.topic.get(name)?.to_owned())));
        let mut settings = Self(stored.collect());
        // The policy comes first, since the meaning of the retention depends on it.
        for (name, ..) in &CONFIGS {
            let Some(own) = shown(config, name) else { continue };
            if shown(&settings.applied_to(config, name), name).as_ref() != Some(&own) {
                settings.0.insert(name, own);
            }
        }
        settings
    }

    pub fn given(&self) -> &BTreeMap<&'static str, String> {
        &self.0
    }

    pub fn value(&self, name: &str) -> String {
        let default = || {
            table::find(name).ok()?.2.map(str::to_owned).or_else(|| shown(&topic_defaults(), name))
        };
        self.0.get(name).cloned().or_else(default).unwrap_or_default()
    }

    /// `None` stands for the default.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Outcome<()> {
        let (name, values, _) = table::find(name)?;
        match value {
            Some(text) => self.0.insert(name, values.check(name, text)?),
            None => self.0.remove(name),
        };
        Ok(())
    }

    fn has_policy(&self, policy: &str) -> bool {
        items(&self.value("cleanup.policy")).any(|it| it == policy)
    }

    /// A negative one is `endless`.
    fn number(&self, name: &str, endless: u64) -> u64 {
        self.value(name).parse().unwrap_or(endless)
    }

    /// `config` with the stream's settings that the config `name` stands for.
    fn applied_to(&self, config: &StreamConfig, name: &str) -> StreamConfig {
        let mut config = config.clone();
        // Without `delete`, Kafka removes no record for its age.
        let max_age_ms = if self.has_policy("delete") {
            self.number("retention.ms", limits::CENTURY_MS).max(1)
        } else {
            limits::CENTURY_MS
        };
        match name {
            "cleanup.policy" => {
                let plain =
                    if config.cleanup == Cleanup::Acked { Cleanup::Acked } else { Cleanup::Delete };
                config.cleanup = if self.has_policy("compact") { Cleanup::Compact } else { plain };
                config.max_age_ms = max_age_ms;
            }
            "retention.ms" => config.max_age_ms = max_age_ms,
            "delete.retention.ms" => config.tombstone_grace_ms = self.number(name, 0),
            "local.retention.ms" => config.local_age_ms = self.number(name, limits::CENTURY_MS),
            "max.message.bytes" => {
                config.max_record_bytes = self.number(name, 0).clamp(1, limits::RECORD_BYTES)
            }
            "remote.storage.enable" => config.is_tiered = self.value(name) == "true",
            "retention.bytes" => config.max_bytes = self.number(name, ENDLESS_BYTES).max(1),
            "segment.bytes" => {
                config.segment_bytes =
                    self.number(name, 0).clamp(limits::MIN_SEGMENT_BYTES, limits::SEGMENT_BYTES)
            }
            _ => {}
        }
        config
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
        if self.number("min.compaction.lag.ms", 0) > self.number("max.compaction.lag.ms", 0) {
            return Err(invalid("min.compaction.lag.ms is above max.compaction.lag.ms"));
        }
        let (old, mut new) = (Self::of(current), current.clone());
        for (name, ..) in CONFIGS.iter().filter(|(name, ..)| old.value(name) != self.value(name)) {
            new = self.applied_to(&new, name);
        }
        let max_bytes = (new.max_bytes != current.max_bytes).then_some(new.max_bytes);
        let had_size = !current.has_default_size && current.max_bytes < ENDLESS_BYTES;
        let has_size = max_bytes.map_or(had_size, |it| it < ENDLESS_BYTES);
        let has_new_policy =
            ["compact", "delete"].iter().any(|it| self.has_policy(it) != old.has_policy(it));
        let when_full = match has_new_policy || has_size != had_size {
            true if self.has_policy("delete") && has_size && current.cleanup != Cleanup::Acked => {
                WhenFull::DropOldest
            }
            true => WhenFull::Reject,
            false => current.when_full,
        };
        // A default is stored too, since tools ask whether a config is set on the topic.
        let is_told = |name: &str, text: &String| {
            // Compaction alone shows as no age limit, whatever the retention is.
            let is_ambiguous = name == "retention.ms" && new.cleanup == Cleanup::Compact;
            shown(&new, name).as_ref() == Some(text)
                && Self::default().value(name) != *text
                && !is_ambiguous
        };
        let stored = self.0.iter().filter(|(name, text)| !is_told(name, text));
        Ok(StreamPatch {
            cleanup: (new.cleanup != current.cleanup).then_some(new.cleanup),
            when_full: (max_bytes.is_some() || has_size || when_full != current.when_full)
                .then_some(when_full),
            max_age_ms: Some(new.max_age_ms),
            max_bytes,
            max_record_bytes: Some(new.max_record_bytes),
            segment_bytes: Some(new.segment_bytes),
            tombstone_grace_ms: Some(new.tombstone_grace_ms),
            local_age_ms: Some(new.local_age_ms),
            is_tiered: Some(new.is_tiered),
            topic: Some(TopicConfigs(
                BTreeMap::from_iter(stored.map(|(name, text)| (name.to_string(), text.clone())))
                    .into(),
            )),
            ..StreamPatch::default()
        })
    }
}
