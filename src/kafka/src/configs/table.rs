//! Kafka's topic configs: their names, the values that they take, and their defaults.

use super::invalid;
use crate::failure::Outcome;

const LONGEST: &str = "9223372036854775807";
const INT: i64 = i32::MAX as i64;

#[derive(Clone, Copy, Debug)]
pub enum Values {
    Boolean,
    /// From the first to the second.
    Whole(i64, i64),
    Ratio,
    OneOf(&'static [&'static str]),
    /// With commas between them.
    SomeOf(&'static [&'static str]),
    List,
    Text,
}

use Values::{Boolean, List, OneOf, Ratio, SomeOf, Text, Whole};

/// Each with its default. A stream's own settings stand for those that have none here.
pub static CONFIGS: [(&str, Values, Option<&str>); 36] = [
    ("cleanup.policy", SomeOf(&["compact", "delete"]), None),
    ("compression.gzip.level", Whole(-1, 9), Some("-1")),
    ("compression.lz4.level", Whole(1, 17), Some("9")),
    (
        "compression.type",
        OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
        Some("producer"),
    ),
    ("compression.zstd.level", Whole(-131_072, 22), Some("3")),
    ("delete.retention.ms", Whole(0, i64::MAX), None),
    ("file.delete.delay.ms", Whole(0, i64::MAX), Some("60000")),
    ("flush.messages", Whole(1, i64::MAX), Some(LONGEST)),
    ("flush.ms", Whole(0, i64::MAX), Some(LONGEST)),
    ("follower.replication.throttled.replicas", List, Some("")),
    ("index.interval.bytes", Whole(0, INT), Some("4096")),
    ("leader.replication.throttled.replicas", List, Some("")),
    ("local.retention.bytes", Whole(-2, i64::MAX), Some("-2")),
    ("local.retention.ms", Whole(-2, i64::MAX), None),
    ("max.compaction.lag.ms", Whole(1, i64::MAX), Some(LONGEST)),
    ("max.message.bytes", Whole(0, INT), None),
    ("message.downconversion.enable", Boolean, Some("true")),
    ("message.format.version", Text, Some("3.0-IV1")),
    ("message.timestamp.after.max.ms", Whole(0, i64::MAX), Some(LONGEST)),
    ("message.timestamp.before.max.ms", Whole(0, i64::MAX), Some(LONGEST)),
    ("message.timestamp.difference.max.ms", Whole(0, i64::MAX), Some(LONGEST)),
    ("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), Some("CreateTime")),
    ("min.cleanable.dirty.ratio", Ratio, Some("0.5")),
    ("min.compaction.lag.ms", Whole(0, i64::MAX), Some("0")),
    ("min.insync.replicas", Whole(1, INT), Some("1")),
    ("preallocate", Boolean, Some("false")),
    ("remote.log.copy.disable", Boolean, Some("false")),
    ("remote.log.delete.on.disable", Boolean, Some("false")),
    ("remote.storage.enable", Boolean, None),
    ("retention.bytes", Whole(i64::MIN, i64::MAX), None),
    ("retention.ms", Whole(-1, i64::MAX), None),
    ("segment.bytes", Whole(14, INT), None),
    ("segment.index.bytes", Whole(4, INT), Some("10485760")),
    ("segment.jitter.ms", Whole(0, i64::MAX), Some("0")),
    ("segment.ms", Whole(1, i64::MAX), Some("604800000")),
    ("unclean.leader.election.enable", Boolean, Some("false")),
];

pub fn find(name: &str) -> Outcome<&'static (&'static str, Values, Option<&'static str>)> {
    CONFIGS
        .iter()
        .find(|it| it.0 == name)
        .ok_or_else(|| invalid(format_args!("{name:?} is not a topic config")))
}

pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|it| !it.is_empty())
}

impl Values {
    /// Gives the value as it reads back.
    pub fn check(self, name: &str, text: &str) -> Outcome<String> {
        let text = text.trim();
        let (checked, wanted) = match self {
            _ if text.len() > mq_model::limits::LABEL_BYTES as usize => {
                (None, "at most 1024 bytes".to_owned())
            }
            Boolean => (
                text.to_ascii_lowercase().parse::<bool>().ok().map(|it| it.to_string()),
                "true or false".to_owned(),
            ),
            Whole(least, most) => (
                text.parse().ok().filter(|it| (least..=most).contains(it)).map(|it| it.to_string()),
                format!("a whole number from {least} to {most}"),
            ),
            Ratio => (
                text.parse().is_ok_and(|it| (0.0..=1.0).contains(&it)).then(|| text.to_owned()),
                "a number from 0 to 1".to_owned(),
            ),
            OneOf(words) => (
                words.contains(&text).then(|| text.to_owned()),
                format!("one of {}", words.join(", ")),
            ),
            SomeOf(words) => (
                items(text)
                    .all(|it| words.contains(&it))
                    .then(|| Vec::from_iter(items(text)).join(",")),
                format!("any of {}", words.join(", ")),
            ),
            List | Text => return Ok(text.to_owned()),
        };
        checked.ok_or_else(|| invalid(format_args!("{name} is {text:?}; give {wanted}")))
    }

    /// Its type's number on the wire.
    pub fn code(self) -> i8 {
        match self {
            Boolean => 1,
            OneOf(_) | Text => 2,
            Whole(_, i64::MAX) => 5,
            Whole(..) => 3,
            Ratio => 6,
            SomeOf(_) | List => 7,
        }
    }
}
