//! The broker's own logs in the catalog's shard, besides those of the audit.

use crate::{
    AuditLog, IdSeed, Name, PartitionKey, PartitionSpec, StreamId, StreamName,
    limits::{GIB, KIB},
    queue::Keep,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Internal {
    /// The steps that applications add to messages' histories. A record's key is its tenant's id.
    Notes,
    /// The records of the built-in probe.
    SelfProbe,
}

impl Internal {
    pub fn key(self) -> PartitionKey {
        PartitionKey { stream: StreamId(0), partition: AuditLog::ALL.len() as u32 + self as u32 }
    }

    pub fn spec(self) -> PartitionSpec {
        let (name, keep) = match self {
            Self::Notes => ("notes", Keep { max_age_ms: 7 * 24 * 60 * 60 * 1000, max_bytes: GIB }),
            Self::SelfProbe => {
                ("probe", Keep { max_age_ms: 24 * 60 * 60 * 1000, max_bytes: 16 * KIB })
            }
        };
        let stream = StreamName { tenant: Name::trusted("mq.internal"), name: Name::trusted(name) };
        PartitionSpec {
            stream,
            id_seed: IdSeed(0),
            config: keep.as_stream(),
            owner: None,
            is_paused: false,
            is_replica: false,
        }
    }
}
