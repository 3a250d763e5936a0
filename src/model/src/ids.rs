//! Numbers that must not be mixed up, each a type of its own.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

number! {
    /// A record's place in its partition. The first is 0.
    Offset(u64)
}
number! {
    /// A command's place in its shard's log. The first is 1, so 0 means "none yet".
    LogIndex(u64)
}
number! {
    /// Identifies a stream. Never reused, even when the name is.
    StreamId(u64)
}
number! {
    /// Identifies a consumer group of one stream. Never reused.
    GroupId(u64)
}
number! {
    /// Identifies a subscription. Never reused.
    SubscriptionId(u64)
}
number! {
    /// Identifies something that copies records, such as a router. Never reused.
    FlowId(u64)
}
number! {
    /// Identifies a tenant. Never reused, and 0 for `default`.
    TenantId(u64)
}
number! {
    /// Identifies a principal. Never reused.
    PrincipalId(u64)
}
number! {
    /// Identifies an API key. It is random, and no secret.
    KeyId(u64)
}
number! {
    /// Identifies a shard. Shard 0 holds the catalog and the others hold partitions.
    ShardId(u32)
}
number! {
    /// Identifies a node in Raft. It is random, so a node that has lost its data is another.
    NodeId(u64)
}
number! {
    /// Milliseconds since the Unix epoch.
    Timestamp(i64)
}
number! {
    /// A random number drawn when a stream is created, from which its message ids are derived.
    IdSeed(u64)
}

impl Offset {
    pub fn plus(self, records: u64) -> Self {
        Self(self.0.saturating_add(records))
    }

    /// How many offsets lie between `earlier` and this one; 0 if `earlier` is later.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl LogIndex {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl SubscriptionId {
    /// The internal stream that holds its dead letters.
    pub fn dead_letters(self) -> StreamId {
        StreamId(self.0)
    }

    pub fn journal(self) -> StreamId {
        StreamId(self.0 + 1)
    }
}

impl PrincipalId {
    /// That of all the broker's own principals.
    pub const BUILT_IN: Self = Self(0);
}

impl ShardId {
    pub const CATALOG: Self = Self(0);
}

impl Timestamp {
    pub fn plus_ms(self, ms: u64) -> Self {
        Self(self.0.saturating_add_unsigned(ms))
    }

    pub fn minus_ms(self, ms: u64) -> Self {
        Self(self.0.saturating_sub_unsigned(ms))
    }

    /// Milliseconds from `earlier` to this time; 0 if `earlier` is later.
    pub fn ms_since(self, earlier: Self) -> u64 {
        u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0)
    }
}

impl IdSeed {
    /// The id of a record that was published without one.
    ///
    /// It is a version 8 UUID of 48 seed bits, the partition and the offset, so it takes no room
    /// on disk and says where its record is.
    pub fn message_id(self, partition: u32, offset: Offset) -> Uuid {
        let high = (self.0 << 16) | 0x8000 | u64::from(partition & 0xfff);
        let low = (0b10 << 62) | (offset.0 & (u64::MAX >> 2));
        Uuid::from_u64_pair(high, low)
    }

    /// The partition and the offset that `id` names, if it is one of this stream's own.
    pub fn place_of(self, id: Uuid) -> Option<(u32, Offset)> {
        let (high, low) = id.as_u64_pair();
        Some(((high & 0xfff) as u32, Offset(low & (u64::MAX >> 2))))
            .filter(|(partition, offset)| self.message_id(*partition, *offset) == id)
    }
}

/// Names one partition of one stream. The stream id stands for the tenant too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionKey {
    pub stream: StreamId,
    pub partition: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_derived_message_id_is_a_version_8_uuid_that_holds_the_location() {
        let id = IdSeed(0xaaaa_1234_5678_9abc).message_id(1023, Offset(0x42));
        assert_eq!(id.to_string(), "12345678-9abc-83ff-8000-000000000042");
        assert_eq!(id.get_version_num(), 8);
        assert_eq!(id.get_variant(), uuid::Variant::RFC4122);
    }
}
