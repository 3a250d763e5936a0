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
//!
//! Those numbers would tell a tenant how active the others are. So each has chains of its own,
//! and an event's record has its place in those as a header.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Format, IdSeed, Name, Offset, PartitionKey, PartitionSpec, PrincipalId, StreamId, StreamName,
    Timestamp,
    format::{BodyBuilder, Headers, Payload, Record},
    limits::{DAY_MS, GIB},
    queue::Keep,
};

const START: &str = "{\"offset\":";

const TENANT_LINK: &str = "link";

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

    /// An event as its tenant sees it. Those of format 1 have no place of their own.
    pub fn for_tenant(self, record: &Record<'_>) -> Option<(Link, Vec<u8>)> {
        let link: Link = rmp_serde::from_slice(record.headers.get(TENANT_LINK)?).ok()?;
        let line = str::from_utf8(record.payload.as_bytes()).ok()?;
        let fields = line.splitn(4, ',').nth(3)?.rsplit_once(r#","previous_hash":"#)?.0;
        Some((link, link.line(self, fields).0.into_bytes()))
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
    #[serde(default)]
    pub preconditions: Vec<crate::Precondition>,
}

/// An event's place in a chain.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Link {
    pub offset: u64,
    pub sequence: Offset,
    previous_hash: [u8; 32],
}

impl Link {
    fn line(self, log: AuditLog, fields: &str) -> (String, [u8; 32]) {
        let (Self { offset, sequence, .. }, name) = (self, log.as_str());
        let previous = hex::encode(self.previous_hash);
        let line = format!(
            r#"{START}{offset},"log":"{name}","sequence":{sequence},{fields},"previous_hash":"{previous}""#
        );
        let hash = Sha256::digest(&line).into();
        (format!(r#"{line},"hash":"{}"}}"#, hex::encode(hash)), hash)
    }
}

/// The ends of one tenant's chains.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chains {
    pub next_offset: u64,
    pub next_sequences: [Offset; 3],
    last_hashes: [[u8; 32]; 3],
}

/// The ends of the chains.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditHead {
    pub next_offset: u64,
    last_hashes: [[u8; 32]; 3],
    #[serde(default)]
    tenants: BTreeMap<Name, Chains>,
    /// The number and the time of the last event of each that may send one again.
    #[serde(default)]
    writers: BTreeMap<u64, (u64, Timestamp)>,
}

impl AuditHead {
    pub fn last_hash(&self, log: AuditLog) -> String {
        hex::encode(self.last_hashes[log as usize])
    }

    pub fn chains_of(&self, tenant: &Name) -> Chains {
        self.tenants.get(tenant).cloned().unwrap_or_default()
    }

    /// Each tenant's chains go on from the shared ones, so the offsets that it knows keep their meaning.
    pub(crate) fn upgrade<'a>(
        &mut self,
        tenants: impl Iterator<Item = &'a Name>,
        next_sequences: [Offset; 3],
    ) {
        let chains =
            Chains { next_offset: self.next_offset, next_sequences, last_hashes: self.last_hashes };
        self.tenants = tenants.map(|name| (name.clone(), chains.clone())).collect();
    }

    /// Notes a writer's event, unless it has been seen.
    pub(crate) fn is_new(&mut self, now: Timestamp, writer: u64, number: u64) -> bool {
        if !self.writers.contains_key(&writer) {
            self.writers.retain(|_, (_, at)| now.ms_since(*at) < 30 * DAY_MS);
        }
        let last = self.writers.entry(writer).or_default();
        let is_new = number > last.0;
        if is_new {
            *last = (number, now);
        }
        is_new
    }

    pub(crate) fn link(
        &mut self,
        (log, sequence): (AuditLog, Offset),
        entry: &AuditEntry,
        format: Format,
        into: &mut BodyBuilder,
    ) {
        let (index, mut own, mut buffer) = (log as usize, Vec::new(), Vec::new());
        let link =
            Link { offset: self.next_offset, sequence, previous_hash: self.last_hashes[index] };
        let (line, hash) = link.line(log, &entry.fields);
        (self.next_offset, self.last_hashes[index]) = (link.offset + 1, hash);
        // The administrators of `default` see the whole.
        if let Some(tenant) =
            entry.tenant.as_ref().filter(|it| format >= Format::V2 && !it.is_default_tenant())
        {
            let chains = self.tenants.entry(tenant.clone()).or_default();
            let (offset, sequence) = (chains.next_offset, chains.next_sequences[index]);
            let link = Link { offset, sequence, previous_hash: chains.last_hashes[index] };
            (chains.next_offset, chains.next_sequences[index]) = (offset + 1, sequence.plus(1));
            chains.last_hashes[index] = link.line(log, &entry.fields).1;
            crate::row::encode_into(&link, &mut own);
        }
        let header = (!own.is_empty()).then_some((TENANT_LINK, Some(&own[..])));
        let headers = Headers::encode(header, &mut buffer);
        let key = entry.tenant.as_ref().map(|tenant| tenant.as_str().as_bytes());
        into.push(&Record {
            payload: Payload::Json(line.as_bytes()),
            key,
            headers,
            ..Record::default()
        });
    }
}
