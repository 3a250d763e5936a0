//! Carrying out what another node asks.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use mq_cluster::Host;
use mq_model::Command;
use mq_store::StoreError;

use super::{
    Broker, Inner, ReadOptions,
    rpc::{Envelope, GroupRpc, Recipient, Rpc, changing_leader, decode, encode},
};
use crate::{
    BrokerError, Restartable,
    erasure::NodeWipes,
    memory::{Direction, Reservation, Share},
};

impl Broker {
    /// `memory` counts the records that are read for the answer.
    async fn serve_rpc(self, request: Bytes, memory: Reservation) -> Result<Bytes, StoreError> {
        let (Envelope { to, marks, rpc }, core) = (decode(&request)?, &self.0.core);
        let cluster = core.cluster.as_ref().ok_or(StoreError::Closed)?;
        try_join_all(marks.iter().map(|(shard, index)| cluster.reach(*shard, *index))).await?;
        match to {
            Recipient::Leader(shard) if cluster.leader_term(shard).is_none() => {
                return Err(changing_leader());
            }
            Recipient::Replica(shard) if cluster.local(shard).is_none() => {
                return Err(StoreError::no_replica(shard));
            }
            _ => {}
        }
        let shards = match rpc {
            Rpc::Change(..) => core.shard_ids(),
            _ => Vec::from_iter(marks.iter().map(|(shard, _)| *shard)),
        };
        macro_rules! answer {
            ($outcome:expr) => {{
                let outcome: Result<_, BrokerError> = async { $outcome }.await;
                encode(&(core.marks(shards), outcome))
            }};
        }
        let stream = |id| core.stream(id);
        match rpc {
            Rpc::Change(command, by) => answer!(self.change(*command, by).await),
            Rpc::Compact(shard, key) => answer!(self.storage().compact_partition(shard, key).await),
            Rpc::MakeRoom(shard, key, bytes) => answer!(self.make_room(shard, key, bytes).await),
            Rpc::Wipe(shard) => answer!(self.erasures().wipe(shard, true).await),
            Rpc::Hide(key) => answer!(self.erasures().hide(key).await),
            Rpc::Query(shard, name, request) => {
                let answer = core.answer_query(shard, &name, request).await;
                memory.add(answer.as_ref().map_or(0, Bytes::len));
                answer!(answer)
            }
            Rpc::Watch(id, known) => answer!(Ok(core.watchers.await_version(id, known).await?)),
            Rpc::Trace(id, place, message_id) => {
                answer!(self.messages().trace_here(stream(id)?, *place, message_id).await)
            }
            Rpc::Wipes => answer!(NodeWipes::of(core)),
            Rpc::Refusals => answer!(Ok(core.refusals.recent())),
            Rpc::Readers(shard, stream, client) => {
                answer!(self.kafka_groups().readers(shard, stream, client).await)
            }
            Rpc::AwaitCopies(shard, copies) => answer!(self.await_copies(shard, copies).await),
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
            Rpc::PushObstacle(ids) => {
                answer!(Ok(self.subscriptions().push_obstacle(&core.subscription(ids)?).await))
            }
            Rpc::Interrupt(ids, consumer) => {
                answer!(self.interrupt(&core.subscription(ids)?, &consumer).await)
            }
            Rpc::Reply(tenant, address, reply) => {
                answer!(Ok(self.amqp().reply_here(&tenant, &address, &reply).await))
            }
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

pub(super) struct RpcHandler {
    pub broker: Weak<Inner>,
    /// All reads for other nodes' clients have one share of the memory budget.
    pub memory: Arc<Share>,
    pub dedup_entries: u64,
}

impl Host for RpcHandler {
    fn first_commands(&self) -> Vec<Command> {
        vec![Command::Upgrade, Command::SetDedupLimit { entries: self.dedup_entries }]
    }

    fn rpc(&self, rpc: Bytes) -> BoxFuture<'static, Result<Bytes, StoreError>> {
        let Some(inner) = self.broker.upgrade() else {
            return std::future::ready(Err(StoreError::Closed)).boxed();
        };
        let memory = self.memory.reserve(Direction::Out);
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
