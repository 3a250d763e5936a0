//! A stream's settings, their defaults and their rules.

use serde::{Deserialize, Serialize};

use crate::{Name, Refusal, TopicConfigs, format::Record, limits};

/// How safe a record must be before it is acknowledged, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Durability {
    /// Only as a stream's floor: none was chosen.
    Unset,
    LocalAppend,
    LocalFsync,
    Quorum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WhenFull {
    DropOldest,
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cleanup {
    /// Records go by age and size alone.
    Delete,
    /// Records also go once every durable cursor is past them.
    Acked,
    /// Records also go once a later one has their key.
    Compact,
}

macro_rules! shown_as {
    ($type:ty { $($variant:ident => $text:literal),+ }) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(match self { $(Self::$variant => $text),+ })
            }
        }
    };
}

shown_as!(Durability { Unset => "null", LocalAppend => "local-append", LocalFsync => "local-fsync", Quorum => "quorum" });
shown_as!(WhenFull { DropOldest => "drop_oldest", Reject => "reject" });
shown_as!(Cleanup { Delete => "delete", Acked => "acked", Compact => "compact" });

/// Declares each setting once, for the full settings, the patch, and the comparison of the two.
macro_rules! settings {
    ($($field:ident: $type:ty = $default:expr, $shown:literal;)+) => {
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub struct StreamConfig {
            $(pub $field: $type,)+
            /// Neither `max_bytes` nor `when_full` has been given.
            #[serde(default)]
            pub has_default_size: bool,
            #[serde(default)]
            pub topic: TopicConfigs,
        }

        impl Default for StreamConfig {
            fn default() -> Self {
                Self { $($field: $default,)+ has_default_size: true, topic: TopicConfigs::default() }
            }
        }

        /// The settings that a request gave.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct StreamPatch {
            $(#[serde(default)] pub $field: Option<$type>,)+
            /// They replace all that the stream has.
            #[serde(default)]
            pub topic: Option<TopicConfigs>,
        }

        impl StreamConfig {
            fn overlaid(&self, patch: &StreamPatch) -> Self {
                let keeps_size = patch.max_bytes.is_none() && patch.when_full.is_none();
                Self {
                    $($field: patch.$field.unwrap_or(self.$field),)+
                    has_default_size: self.has_default_size && keeps_size,
                    topic: patch.topic.as_ref().unwrap_or(&self.topic).clone(),
                }
            }

            /// Refuses a patch that gives any setting another value than it has.
            pub(crate) fn check_agrees(&self, stream: &Name, patch: &StreamPatch) -> Result<(), Refusal> {
                $(if let Some(requested) = patch.$field.filter(|given| *given != self.$field) {
                    return Err(Refusal::ConfigConflict {
                        stream: stream.clone(),
                        field: $shown.into(),
                        current: self.$field.to_string(),
                        requested: requested.to_string(),
                    });
                })+
                Ok(())
            }
        }
    };
}

settings! {
    partitions: u32 = 1, "partitions";
    max_age_ms: u64 = 7 * 24 * 60 * 60 * 1000, "retention.max_age_ms";
    max_bytes: u64 = 10 * limits::GIB, "retention.max_bytes";
    when_full: WhenFull = WhenFull::Reject, "when_full";
    cleanup: Cleanup = Cleanup::Delete, "cleanup";
    dedup_window_ms: u64 = limits::DEFAULT_DEDUP_WINDOW_MS, "dedup_window_ms";
    max_record_bytes: u64 = limits::DEFAULT_RECORD_BYTES, "max_record_bytes";
    segment_bytes: u64 = 64 * limits::MIB, "segment_bytes";
    durability_floor: Durability = Durability::Unset, "durability_mode";
    replicas: u32 = 1, "replicas";
    protected: bool = false, "protected";
    tombstone_grace_ms: u64 = limits::DAY_MS, "tombstone_grace_ms";
    is_tiered: bool = false, "tiering.enabled";
    local_age_ms: u64 = limits::DAY_MS, "tiering.max_age_ms";
}

impl StreamConfig {
    /// A stream that is compacted takes no record without a key, test messages aside.
    pub fn check_key(&self, record: &Record<'_>) -> Result<(), Refusal> {
        match self.cleanup == Cleanup::Compact && record.key.is_none() && !record.hidden {
            true => Err(Refusal::Invalid(
                "the record has no key, and the stream's cleanup is 'compact'; give it one".into(),
            )),
            false => Ok(()),
        }
    }

    /// Checks the sizes of all but the payload.
    pub fn check_labels(&self, record: &Record<'_>) -> Result<(), Refusal> {
        let most = self.max_record_bytes.max(limits::HEADERS_BYTES);
        Refusal::check_size("key", record.key.map_or(0, <[u8]>::len), most)?;
        if !record.headers.is_empty() {
            Refusal::check_size("headers", record.headers.content_bytes(), most)?;
        }
        if let Some(id) = record.message_id {
            Refusal::check_label("message_id", id.as_bytes())?;
        }
        for (field, label) in [
            ("type", record.record_type),
            ("correlation_id", record.correlation_id),
            ("reply_to", record.reply_to),
        ] {
            Refusal::check_size(field, label.map_or(0, str::len), limits::LABEL_BYTES)?;
        }
        Ok(())
    }

    /// The settings of a new stream.
    pub fn created(patch: &StreamPatch) -> Result<Self, Refusal> {
        Self::default().changed(patch).validated()
    }

    /// The defaults of format 1. The broker's own logs still go by them.
    pub(crate) fn of_format_1() -> Self {
        Self {
            when_full: WhenFull::DropOldest,
            dedup_window_ms: 2 * 60 * 1000,
            has_default_size: false,
            ..Self::default()
        }
    }

    /// Format 1 did not note what was given, so a setting with its default counts as not given.
    pub(crate) fn upgrade(&mut self) {
        let (old, new) = (Self::of_format_1(), Self::default());
        if (self.max_bytes, self.when_full) == (old.max_bytes, old.when_full) {
            (self.when_full, self.has_default_size) = (new.when_full, true);
        }
        if self.dedup_window_ms == old.dedup_window_ms {
            self.dedup_window_ms = new.dedup_window_ms;
        }
    }

    /// Whether it would remove records that `old` keeps.
    pub fn keeps_less_than(&self, old: &Self) -> bool {
        let size = |it: &Self| match it.when_full {
            WhenFull::DropOldest => it.max_bytes,
            WhenFull::Reject => u64::MAX,
        };
        self.max_age_ms < old.max_age_ms
            || size(self) < size(old)
            || self.cleanup != old.cleanup && self.cleanup != Cleanup::Delete
    }

    /// A new `cleanup` brings its own defaults, for the limits that still have the common ones.
    pub(crate) fn changed(&self, patch: &StreamPatch) -> Self {
        let mut config = self.overlaid(patch);
        // A size that was asked for drops records. The default one never does.
        if self.has_default_size
            && config.cleanup == Cleanup::Delete
            && (patch.max_bytes.is_some(), patch.when_full) == (true, None)
        {
            config.when_full = WhenFull::DropOldest;
        }
        if self.cleanup == Cleanup::Delete
            && config.cleanup != Cleanup::Delete
            && patch.when_full.is_none()
        {
            config.when_full = WhenFull::Reject;
        }
        // A key's last value is not stale because it is old.
        let has_own_age =
            patch.max_age_ms.is_some() || self.max_age_ms != Self::default().max_age_ms;
        if self.cleanup != Cleanup::Compact && config.cleanup == Cleanup::Compact && !has_own_age {
            config.max_age_ms = limits::CENTURY_MS;
        }
        config
    }

    /// The settings of an existing stream after a change.
    pub fn patched(&self, patch: &StreamPatch) -> Result<Self, Refusal> {
        let mut config = self.changed(patch);
        // Whoever makes more room does not mean to start dropping records.
        if self.has_default_size && config.max_bytes >= self.max_bytes {
            config.when_full = patch.when_full.unwrap_or(self.when_full);
        }
        if config.partitions < self.partitions {
            return Err(Refusal::Invalid(format!(
                "partitions can only grow: the stream has {}, so use at least that",
                self.partitions
            )));
        }
        config.validated()
    }

    pub(crate) fn validated(self) -> Result<Self, Refusal> {
        let check = Refusal::check_range;
        check("partitions", self.partitions.into(), 1..=limits::PARTITIONS.into())?;
        check("retention.max_age_ms", self.max_age_ms, 1..=u64::MAX)?;
        check("retention.max_bytes", self.max_bytes, 1..=u64::MAX)?;
        check("max_record_bytes", self.max_record_bytes, 1..=limits::RECORD_BYTES)?;
        check(
            "segment_bytes",
            self.segment_bytes,
            limits::MIN_SEGMENT_BYTES..=limits::SEGMENT_BYTES,
        )?;
        check("replicas", self.replicas.into(), 1..=u64::MAX)?;
        Ok(self)
    }

    /// How many replicas must have a record before it is acknowledged, if that is more than a majority.
    pub fn extra_copies(&self) -> Option<u32> {
        let wanted = self.topic.min_insync_replicas().min(self.replicas.into()) as u32;
        Some(wanted).filter(|it| *it > self.replicas / 2 + 1)
    }

    /// The size at which a segment is closed. Disk is freed a segment at a time, so a small
    /// stream gets small segments.
    pub fn roll_bytes(&self) -> u64 {
        self.segment_bytes.min((self.max_bytes / 8).max(16 * limits::KIB))
    }

    /// The age at which a segment is closed, so that a slow stream frees disk too.
    pub(crate) fn roll_ms(&self) -> u64 {
        // Compaction waits for a segment's last record to be old enough, so it must not grow for ever.
        let lag_ms = Some(self.topic.min_compaction_lag_ms()).filter(|it| *it > 0);
        let for_compaction = lag_ms
            .map_or(u64::MAX, |it| it.min(self.topic.max_compaction_lag_ms().saturating_sub(it)));
        (self.max_age_ms / 8).min(for_compaction).max(1000).min(self.topic.segment_ms())
    }
}
