//! The audit logs: three internal streams in the catalog's shard, each a hash chain.
//!
//! An event is stored as the line of JSON that is served:
//!
//! ```text
//! {"offset":N,"log":"…","sequence":N,FIELDS,"previous_hash":"…","hash":"…"}
//! ```
//!
//! `offset` counts the events of all logs, and `sequence` those of one. `hash` is the SHA-256, in
//! hex, of the line up to the comma before it. The first event's `previous_hash` is all zeros.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    IdSeed, Name, Offset, PartitionKey, PartitionSpec, PrincipalId, StreamId, StreamName,
    format::{BodyBuilder, Payload, Record},
    limits::{DAY_MS, GIB},
    queue::Keep,
};

const START: &str = "{\"offset\":";

/// Each has its own retention, so that no amount of one kind of event pushes out another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AuditLog {
    #[default]
    Changes,
    Refusals,
    Traffic,
}

impl AuditLog {
    pub const ALL: [Self; 3] = [Self::Changes, Self::Refusals, Self::Traffic];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Changes => "changes",
            Self::Refusals => "refusals",
            Self::Traffic => "traffic",
        }
    }

    /// Its id is one that the catalog never draws.
    pub fn key(self) -> PartitionKey {
        PartitionKey { stream: StreamId(0), partition: self as u32 }
    }

    pub fn default_retention(self) -> Keep {
        Keep {
            max_age_ms: if self == Self::Changes { 400 * DAY_MS } else { 30 * DAY_MS },
            max_bytes: GIB,
        }
    }

    pub fn spec(self, keep: Keep) -> PartitionSpec {
        let stream =
            StreamName { tenant: Name::trusted("mq.audit"), name: Name::trusted(self.as_str()) };
        PartitionSpec {
            stream,
            id_seed: IdSeed(0),
            config: keep.as_stream(),
            owner: None,
            is_paused: false,
            is_replica: false,
        }
    }

    /// The `offset` of a stored event.
    pub fn offset_of(line: &[u8]) -> Option<u64> {
        let digits = line.strip_prefix(START.as_bytes())?.split(|byte| *byte == b',').next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    }
}

/// An event before it has its place in a chain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditEntry {
    /// Whose administrators may see it. It is the key of the event's record.
    pub tenant: Option<Name>,
    /// The members of a JSON object, without its braces.
    pub fields: String,
}

/// Who changes the catalog. The event is stored by the same command, if anything changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    pub principal: PrincipalId,
    pub event: AuditEntry,
}

/// The ends of the chains.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditHead {
    pub next_offset: u64,
    last_hashes: [[u8; 32]; 3],
}

impl AuditHead {
    pub fn last_hash(&self, log: AuditLog) -> String {
        hex::encode(self.last_hashes[log as usize])
    }

    pub(crate) fn link(
        &mut self,
        log: AuditLog,
        sequence: Offset,
        entry: &AuditEntry,
        into: &mut BodyBuilder,
    ) {
        let (offset, name, fields, previous) =
            (self.next_offset, log.as_str(), &entry.fields, self.last_hash(log));
        let line = format!(
            r#"{START}{offset},"log":"{name}","sequence":{sequence},{fields},"previous_hash":"{previous}""#
        );
        (self.next_offset, self.last_hashes[log as usize]) =
            (offset + 1, Sha256::digest(&line).into());
        let line = format!(r#"{line},"hash":"{}"}}"#, self.last_hash(log));
        let key = entry.tenant.as_ref().map(|tenant| tenant.as_str().as_bytes());
        into.push(&Record { payload: Payload::Json(line.as_bytes()), key, ..Record::default() });
    }
}
