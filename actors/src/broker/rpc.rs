//! What one node of a cluster asks of another.
//!
//! Any node can read any state and propose any command. But an actor that must exist only once
//! runs where its shard is led, so the calls that need one are sent there.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all, try_join_all},
};
use mq_cluster::Host;
use mq_model::{
    AuditEntry, Author, CatalogCommand, FlowDef, GroupDef, LogIndex, Name, Offset, PartitionKey,
    Refusal, ShardId, StreamDef, StreamId, StreamName, Subject, SubscriptionId,
};
use mq_store::StoreError;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Broker, Inner, ReadOptions};
use crate::{
    BrokerError, DeliveryId, Restartable,
    erasure::NodeWipes,
    ledger::Spending,
    memory::{Direction, Reservation, Share},
};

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
    Seek((StreamId, SubscriptionId), Vec<(u32, Offset)>, AuditEntry),
    Report(Box<FlowDef>),
    PollWorker(Box<FlowDef>),
    Coordinate(Name, Name, mq_model::coordination::Call),
    Readers(StreamName, (String, String)),
    // These go to every node.
    Wipes,
    Actors(Subject),
    Restart(Subject),
    Signal(Name, String, Bytes),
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

/// The log index that the sender had applied in each shard. The receiver waits until it has applied
/// as much.
type Marks = Vec<(ShardId, LogIndex)>;

#[derive(Serialize, Deserialize)]
struct Envelope {
    /// The shard that the receiver must lead.
    home: Option<ShardId>,
    marks: Marks,
    rpc: Rpc,
}

fn changing_leader() -> StoreError {
    StoreError::Cluster("the shard is changing its leader; retry".into())
}

fn encode(value: &impl Serialize) -> Result<Bytes, StoreError> {
    rmp_serde::to_vec(value)
        .map(Into::into)
        .map_err(|error| StoreError::Unavailable(error.to_string()))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes).map_err(|error| {
        StoreError::Unavailable(format!("another node's message can't be read: {error}"))
    })
}

impl Broker {
    fn marks(&self, shards: impl IntoIterator<Item = ShardId>) -> Marks {
        let shards =
            std::collections::BTreeSet::from_iter(shards.into_iter().chain([ShardId::CATALOG]));
        shards
            .into_iter()
            .filter_map(|id| Some((id, self.0.core.store.shard(id).ok()?.applied().index)))
            .collect()
    }

    /// Sends an RPC to the leader of `home`. Gives `None` if it is for this node to do.
    /// Afterwards this node has applied what the RPC did to `shards`, unless it only fetches records.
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
        let mut envelope =
            Envelope { home: Some(home), marks: self.marks(shards.iter().copied()), rpc: rpc() };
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
        let reached = join_all(marks.into_iter().filter(|_| wait.is_none()).map(reach)).await;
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
        let Ok(request) = encode(&Envelope { home: None, marks: Vec::new(), rpc: rpc() }) else {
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

    /// `memory` counts the records that are read for the answer.
    async fn serve_rpc(self, request: Bytes, memory: Reservation) -> Result<Bytes, StoreError> {
        let (Envelope { home, marks, rpc }, core) = (decode(&request)?, &self.0.core);
        let cluster = core.cluster.as_ref().ok_or(StoreError::Closed)?;
        try_join_all(marks.iter().map(|(shard, index)| cluster.reach(*shard, *index))).await?;
        if home.is_some_and(|shard| cluster.leader_term(shard).is_none()) {
            return Err(changing_leader());
        }
        let shards = match rpc {
            Rpc::Change(..) => core.store.shards().iter().map(|it| it.id()).collect(),
            _ => Vec::from_iter(marks.iter().map(|(shard, _)| *shard)),
        };
        macro_rules! answer {
            ($outcome:expr) => {{
                let outcome: Result<_, BrokerError> = async { $outcome }.await;
                encode(&(self.marks(shards), outcome))
            }};
        }
        let stream = |id| {
            self.with_catalog(|catalog| {
                catalog.stream_by_id(id).cloned().ok_or(Refusal::StreamDeleted)
            })
        };
        match rpc {
            Rpc::Change(command, by) => answer!(self.change(*command, by).await),
            Rpc::Compact(shard, key) => answer!(self.storage().compact_partition(shard, key).await),
            Rpc::MakeRoom(shard, key, bytes) => answer!(self.make_room(shard, key, bytes).await),
            Rpc::Wipe(shard) => answer!(self.erasures().wipe(shard, true).await),
            Rpc::Hide(key) => answer!(self.erasures().hide(key).await),
            Rpc::Wipes => answer!(Ok(NodeWipes::of(core))),
            Rpc::Refusals => answer!(Ok(core.refusals.recent())),
            Rpc::Readers(stream, client) => {
                answer!(self.kafka_groups().readers(stream, client).await)
            }
            Rpc::Group(id, group, rpc) => match rpc {
                GroupRpc::Poll { consumer, start, options } => {
                    let options = ReadOptions { memory, ..options };
                    answer!(
                        self.groups()
                            .poll(&*stream(id)?, &group.name, &consumer, start, &options)
                            .await
                    )
                }
                GroupRpc::Heartbeat(consumer) => {
                    answer!(self.groups().heartbeat(&stream(id)?, &group, &consumer, None).await)
                }
                GroupRpc::Leave(consumer) => {
                    answer!(self.groups().leave(&stream(id)?, &group, consumer).await)
                }
                GroupRpc::Commit(commit) => {
                    answer!(self.groups().commit(&stream(id)?, &group, commit).await)
                }
                GroupRpc::Seek(offsets, event) => {
                    answer!(self.groups().move_cursors(&stream(id)?, &group, offsets, event).await)
                }
                GroupRpc::Members => answer!(self.groups().members(&stream(id)?, &group).await),
            },
            Rpc::Receive { ids, consumer, acks, options } => answer!(Ok(self
                .receive(
                    &core.subscription(ids)?,
                    &consumer,
                    &acks,
                    &ReadOptions { memory, ..options }
                )
                .await)),
            Rpc::Coordinate(tenant, group, call) => {
                answer!(self.kafka_groups().call(&tenant, &group, call).await)
            }
            Rpc::Upkeep(ids) => answer!(self.upkeep(&core.subscription(ids)?).await),
            Rpc::Seek(ids, offsets, event) => {
                answer!(
                    self.subscriptions()
                        .move_queues(&core.subscription(ids)?, offsets, event)
                        .await
                )
            }
            Rpc::Report(def) => {
                let report = self.flows().own_report(&def).await;
                // This is how the node that runs a router or tap hears of a new definition.
                if def.role.only_follows() && !self.flow_mailbox(&def).is_resting() {
                    self.wake_flow(&def);
                }
                answer!(report)
            }
            Rpc::PollWorker(def) => answer!(self.flows().poll_worker(&def).await),
            Rpc::Actors(subject) => answer!(Ok(self.control().own_actors_of(&subject))),
            Rpc::Restart(subject) => {
                answer!(self.control().restart_own(Restartable::Defined(subject)).await)
            }
            Rpc::Signal(tenant, subject, signal) => {
                answer!(Ok(self.0.signals.send(&tenant, &subject, &signal).await))
            }
            Rpc::Spent(spending) => answer!({
                core.absorb(spending);
                Ok(())
            }),
            Rpc::FlushAudit => answer!({
                self.audit().flush(true).await;
                Ok(())
            }),
        }
    }
}

/// All reads for other nodes' clients have one share of the memory budget.
pub(super) struct RpcHandler(pub Weak<Inner>, pub Arc<Share>);

impl Host for RpcHandler {
    fn rpc(&self, rpc: Bytes) -> BoxFuture<'static, Result<Bytes, StoreError>> {
        let Some(inner) = self.0.upgrade() else {
            return std::future::ready(Err(StoreError::Closed)).boxed();
        };
        let memory = self.1.reserve(Direction::Out);
        // On the actors' threads, so that Raft's stay free.
        let task = Arc::clone(&inner).runtime.spawn(async move {
            let answer = Broker(inner).serve_rpc(rpc, memory.clone()).await?;
            // The records count until the link has taken the answer.
            Ok(memory.attach(answer))
        });
        let crashed =
            |_| Err(StoreError::OutcomeUnknown("the node that had the request met a bug".into()));
        tokio_util::task::AbortOnDropHandle::new(task)
            .map(move |outcome| outcome.unwrap_or_else(crashed))
            .boxed()
    }
}
