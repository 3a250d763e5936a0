//! What one node of a cluster asks of another.
//!
//! Any node can propose any command. But a shard is read where it has a replica, and an actor that must
//! exist only once runs where its shard is led, so the calls that need either are sent there.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use mq_model::{
    AuditEntry, Author, CatalogCommand, FlowDef, GroupDef, LogIndex, Name, Offset, PartitionKey,
    ShardId, StreamDef, StreamId, StreamName, Subject, SubscriptionId,
};
use mq_store::StoreError;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Broker, ReadOptions};
use crate::{BrokerError, DeliveryId, core::Core, history::Place, ledger::Spending};

const BROADCAST_DEADLINE: Duration = Duration::from_secs(1);
/// When a node stops, the answers that are on their way to it get this long to arrive.
const LAST_ANSWERS: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub(crate) enum Rpc {
    Change(Box<CatalogCommand>, Author),
    Compact(ShardId, PartitionKey),
    MakeRoom(ShardId, PartitionKey, u64),
    Wipe(ShardId),
    Hide((StreamId, u64)),
    Group(StreamId, GroupDef, GroupRpc),
    Receive {
        ids: (StreamId, SubscriptionId),
        consumer: String,
        acks: Vec<DeliveryId>,
        options: ReadOptions,
    },
    Upkeep((StreamId, SubscriptionId)),
    PushObstacle((StreamId, SubscriptionId)),
    Interrupt((StreamId, SubscriptionId), String),
    Seek((StreamId, SubscriptionId), Vec<(u32, Offset)>, AuditEntry),
    Report(Box<FlowDef>),
    PollWorker(Box<FlowDef>),
    Coordinate(Name, Name, mq_model::coordination::Call),
    Readers(ShardId, StreamName, (String, String)),
    AwaitCopies(ShardId, u32),
    // These go to any replica.
    /// A query's name, and the query with its keys.
    Query(ShardId, String, Bytes),
    Watch(StreamId, Option<u64>),
    Trace(StreamId, Box<Place>, String),
    // These go to every node.
    Wipes,
    Actors(Subject),
    Restart(Subject),
    Signal(Name, String, Bytes),
    Reply(Name, String, Bytes),
    Spent(Spending),
    FlushAudit,
    Refusals,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum GroupRpc {
    Poll { consumer: String, start: crate::PollStart, options: ReadOptions },
    Heartbeat(String),
    Leave(String),
    Commit(crate::Commit),
    Seek(Vec<(u32, Offset)>, AuditEntry),
    Members,
}

impl Rpc {
    /// How long it may wait for records, or `None` if it fetches none.
    fn wait(&self) -> Option<Duration> {
        match self {
            Self::Receive { options, .. } | Self::Group(_, _, GroupRpc::Poll { options, .. }) => {
                Some(options.wait)
            }
            _ => None,
        }
    }

    /// Prepares a long poll to be sent again without its wait.
    fn hurry(&mut self) {
        match self {
            Self::Receive { options, .. } => options.wait = Duration::ZERO,
            Self::Group(_, _, GroupRpc::Poll { options, start, .. }) => {
                // The abandoned poll may have just moved the member past records that it never got.
                (options.wait, *start) = (Duration::ZERO, crate::PollStart::Cursor);
            }
            _ => {}
        }
    }
}

/// How far the sender knows each shard to be committed. The receiver's reads then show as much.
pub(super) type Marks = Vec<(ShardId, LogIndex)>;

/// What the receiver must be.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Recipient {
    Any,
    Leader(ShardId),
    Replica(ShardId),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    pub to: Recipient,
    pub marks: Marks,
    pub rpc: Rpc,
}

pub(super) fn changing_leader() -> StoreError {
    StoreError::Cluster("the shard is changing its leader; retry".into())
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Bytes, StoreError> {
    rmp_serde::to_vec(value)
        .map(Into::into)
        .map_err(|error| StoreError::Unavailable(error.to_string()))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes).map_err(|error| {
        StoreError::Unavailable(format!("another node's message can't be read: {error}"))
    })
}

impl Core {
    pub(super) fn marks(&self, shards: impl IntoIterator<Item = ShardId>) -> Marks {
        let shards = BTreeSet::from_iter(shards.into_iter().chain([ShardId::CATALOG]));
        shards.into_iter().map(|id| (id, self.known_index(id))).collect()
    }

    /// Sends an RPC that is safe to repeat to a replica of `shard`. Gives `None` if this node has one.
    pub async fn ask_replica<T: DeserializeOwned>(
        &self,
        shard: ShardId,
        rpc: Rpc,
    ) -> Result<Option<T>, BrokerError> {
        let Some((answer, cluster)) =
            self.send_to_replica(shard, rpc).await?.zip(self.cluster.as_ref())
        else {
            return Ok(None);
        };
        let (marks, answer): (Marks, Result<T, BrokerError>) = decode(&answer)?;
        marks.into_iter().for_each(|(shard, index)| cluster.note_index(shard, index));
        answer.map(Some)
    }

    async fn send_to_replica(&self, shard: ShardId, rpc: Rpc) -> Result<Option<Bytes>, StoreError> {
        let Some(cluster) = self.cluster.as_ref().filter(|it| it.local(shard).is_none()) else {
            return Ok(None);
        };
        let request =
            encode(&Envelope { to: Recipient::Replica(shard), marks: self.marks([shard]), rpc })?;
        let ask = |node| {
            let request = request.clone();
            async move {
                if node != cluster.node() {
                    return cluster.send(node, request).await.map(Some);
                }
                cluster.reach(shard, cluster.known_index(shard)).await?;
                cluster.local(shard).map(|_| None).ok_or_else(|| StoreError::no_replica(shard))
            }
        };
        cluster.with_replica(shard, ask).await
    }
}

impl Broker {
    /// Sends an RPC to the leader of `home`. Gives `None` if it is for this node to do.
    /// Afterwards this node's reads show what the RPC did to `shards`, unless it only fetches records.
    pub(crate) async fn delegate<T: DeserializeOwned>(
        &self,
        home: ShardId,
        shards: &[ShardId],
        rpc: impl FnOnce() -> Rpc,
    ) -> Result<Option<T>, BrokerError> {
        let Some(cluster) =
            self.0.core.cluster.as_ref().filter(|it| it.leader_term(home).is_none())
        else {
            return Ok(None);
        };
        let mut envelope = Envelope {
            to: Recipient::Leader(home),
            marks: self.0.core.marks(shards.iter().copied()),
            rpc: rpc(),
        };
        let ask = |request: Bytes| {
            cluster.with_leader(home, move |node| {
                let request = request.clone();
                async move {
                    if node == cluster.node() {
                        cluster.leader_term(home).map(|_| None).ok_or_else(changing_leader)
                    } else {
                        cluster.send(node, request).await.map(Some)
                    }
                }
            })
        };
        let (wait, request) = (envelope.rpc.wait(), encode(&envelope)?);
        // The leader does not know that this node is stopping, and would go on waiting.
        let stopped = self.stopping().then(|()| tokio::time::sleep(LAST_ANSWERS));
        let answer = tokio::select! {
            answer = ask(request) => answer,
            () = stopped, if wait.is_some_and(|it| !it.is_zero()) => {
                envelope.rpc.hurry();
                ask(encode(&envelope)?).await
            }
        };
        let Some(answer) = answer? else { return Ok(None) };
        let (marks, outcome): (Marks, Result<T, BrokerError>) = decode(&answer)?;
        let reach = async |(shard, index)| (shard, cluster.reach(shard, index).await);
        let reached = join_all(
            marks
                .into_iter()
                .filter(|(shard, _)| wait.is_none() || cluster.local(*shard).is_none())
                .map(reach),
        )
        .await;
        let answer = outcome?;
        // The caller goes on to read the changed definition here, and would not find it.
        match reached.into_iter().find(|(shard, _)| *shard == ShardId::CATALOG && home == *shard) {
            Some((_, Err(error))) => Err(BrokerError::not_in_force(error)),
            _ => Ok(Some(answer)),
        }
    }

    /// As [`Self::delegate`], for the consumers of `stream`.
    pub(crate) async fn delegate_for<T: DeserializeOwned>(
        &self,
        stream: &StreamDef,
        rpc: impl FnOnce() -> Rpc,
    ) -> Result<Option<T>, BrokerError> {
        self.delegate(stream.home(), &stream.shards, rpc).await
    }

    /// Sends an RPC to all other nodes, and gives the answers that arrive in time.
    pub(crate) async fn broadcast<T: DeserializeOwned>(&self, rpc: impl FnOnce() -> Rpc) -> Vec<T> {
        let Some(cluster) = &self.0.core.cluster else { return Vec::new() };
        let Ok(request) = encode(&Envelope { to: Recipient::Any, marks: Vec::new(), rpc: rpc() })
        else {
            return Vec::new();
        };
        let ask =
            |node| tokio::time::timeout(BROADCAST_DEADLINE, cluster.send(node, request.clone()));
        let answers =
            join_all(cluster.others().into_iter().map(ask)).await.into_iter().flatten().flatten();
        answers
            .filter_map(|answer| decode::<(Marks, Result<T, BrokerError>)>(&answer).ok()?.1.ok())
            .collect()
    }
}
