//! Kafka's topic configs that a stream has no setting of its own for. They hold for every protocol.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Refusal, Timestamp};

/// Those that were given, by their names in Kafka. Their values have been checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicConfigs(pub Arc<BTreeMap<String, String>>);

impl TopicConfigs {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }

    /// A record that is younger is not compacted.
    pub fn min_compaction_lag_ms(&self) -> u64 {
        self.number("min.compaction.lag.ms").unwrap_or(0)
    }

    /// Compaction begins once a record that it has not seen is this old.
    pub fn max_compaction_lag_ms(&self) -> u64 {
        self.number("max.compaction.lag.ms").unwrap_or(u64::MAX)
    }

    pub(crate) fn segment_ms(&self) -> u64 {
        self.number("segment.ms").unwrap_or(u64::MAX)
    }

    pub(crate) fn min_insync_replicas(&self) -> u64 {
        self.number("min.insync.replicas").unwrap_or(1)
    }

    /// Whether every record has the time at which it was stored, whatever its producer gave.
    pub fn has_append_time(&self) -> bool {
        self.get("message.timestamp.type") == Some("LogAppendTime")
    }

    /// Refuses a producer's time that is too far from `now`.
    pub(crate) fn check_time(&self, time: Timestamp, now: Timestamp) -> Result<(), Refusal> {
        let sides = [
            ("message.timestamp.before.max.ms", now.ms_since(time)),
            ("message.timestamp.after.max.ms", time.ms_since(now)),
        ];
        for (name, distance) in sides {
            let both = || self.number("message.timestamp.difference.max.ms");
            if let Some(most) = self.number(name).or_else(both).filter(|most| distance > *most) {
                return Err(Refusal::TimeOutOfRange(format!(
                    "the record's timestamp is {distance} ms from the broker's clock, and {name} is {most}"
                )));
            }
        }
        Ok(())
    }
}
