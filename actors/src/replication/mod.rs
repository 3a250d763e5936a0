//! Site replication. A worker at the source sends shipments, and the target applies them.
//!
//! The target's end offsets are the truth, and each answer gives them. The source's checkpoint says
//! how far the two are known to agree, so what lies between is sent again and compared.

mod deletions;
pub(crate) mod pack;
pub(crate) mod positions;
pub(crate) mod target;
mod worker;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::BoxFuture;
use mq_model::{
    Binding, ErasureProgress, ErasureRequest, IdSeed, Name, Offset, Positions, StreamConfig,
    StreamPatch, Timestamp,
    format::Placed,
    queue::{QueueConfig, QueuePatch},
};
use serde::{Deserialize, Serialize};

pub(crate) use self::worker::Worker;
pub use self::{
    target::Authors,
    worker::{HEARTBEAT, SHIPMENT_BYTES, WorkerStatus},
};

/// The source sends full settings. The target parses them as patches, since the wire may leave fields out.
#[derive(Debug)]
pub struct Shipment<S = StreamPatch, Q = QueuePatch> {
    pub stream: Name,
    pub id_seed: IdSeed,
    /// The sites that the records come through, the sender last.
    pub via: Vec<Name>,
    pub settings: S,
    pub parts: Vec<ShippedPart>,
    /// Each group with its lease. This field and the next two hold only what changed since the last shipment.
    pub groups: Vec<(Name, u64)>,
    pub subscriptions: Vec<(Name, Q)>,
    pub positions: Vec<(u32, Positions)>,
    /// The names of all groups and of all subscriptions, sorted, if those have changed.
    pub consumers: Option<(Vec<Name>, Vec<Name>)>,
    /// For each partition, if the stream has ever been purged.
    pub purged_before: Vec<(Offset, Timestamp)>,
    pub erasures: Vec<ErasureRequest>,
}

/// The target's answer.
#[derive(Debug, Default)]
pub struct Applied {
    /// The end offset of each of the replica's partitions. Everything before it is synced.
    pub ends: Vec<Offset>,
    /// Why the replica keeps records that its source has purged.
    pub purge_refusal: Option<String>,
    /// The progress of each erasure in the shipment, by its id.
    pub erasures: BTreeMap<u64, ErasureProgress>,
}

pub type Outgoing = Shipment<StreamConfig, QueueConfig>;

#[derive(Debug)]
pub struct ShippedPart {
    pub partition: u32,
    pub start_offset: Offset,
    pub batches: Vec<Placed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShipError {
    /// The target's error code, or one of the worker's own.
    pub code: String,
    pub message: String,
}

impl ShipError {
    pub fn new(code: &str, message: impl ToString) -> Self {
        Self { code: code.to_owned(), message: message.to_string() }
    }

    /// Whether the replica is not a copy of the source, so that there is no lag to speak of.
    pub fn is_conflict(&self) -> bool {
        matches!(
            &*self.code,
            "stream_mismatch" | "policy_mismatch" | "duplicate_conflict" | "source_missing"
        )
    }
}

/// The connection to a target site. The server implements it, since this crate knows no wire format.
pub trait Uplink: Send + Sync {
    fn ship(&self, shipment: Outgoing) -> BoxFuture<'_, Result<Applied, ShipError>>;
}

/// Makes the uplink for a tenant's binding. It reads the credentials, and may block on that.
pub type Connect = fn(&Name, &Binding) -> Result<Arc<dyn Uplink>, ShipError>;

/// Batches as they go between nodes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Batches(Vec<(Placed, crate::query::Body)>);

impl From<Vec<Placed>> for Batches {
    fn from(batches: Vec<Placed>) -> Self {
        Self(batches.into_iter().map(|it| (it.clone(), it.body.into())).collect())
    }
}

impl From<Batches> for Vec<Placed> {
    fn from(Batches(batches): Batches) -> Self {
        batches.into_iter().map(|(it, body)| Placed { body: body.into(), ..it }).collect()
    }
}
