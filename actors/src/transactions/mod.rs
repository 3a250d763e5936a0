//! Transactions. Their coordinator is a state machine in a data shard, so any node can run one: it
//! proposes to the coordinator, and passes what that has decided on to the partitions.

pub(crate) mod describe;
mod sweeper;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::future::{join_all, try_join_all};
use mq_model::{
    AuditEntry, Command, GroupId, Name, PartitionKey, PendingCommit, PendingSettlement, Refusal,
    Reply, ShardId, Timestamp, TransactionStep,
    queue::Verdict,
    transaction::{
        AbortReason, Claimant, CoordinatorKey, Identity, Owner, Partitions, ProducerEpoch,
        Transaction, TransactionCommand, TransactionRef, TransactionReply, TransactionState,
    },
};
use mq_store::{StoreError, clock, faults};

pub use self::describe::ProducerInfo;
pub(crate) use self::sweeper::Sweeper;
use crate::{Broker, BrokerError, DeliveryId, Subscription, core::Core};

/// A producer id is its time in milliseconds, above a counter and the node's number.
const ID_TIME_SHIFT: u32 = 20;
/// Each try may find one more transaction that has to be finished first.
const TRIES: usize = 4;

/// Where a coordinator keeps what it knows of one name.
pub type Home = (ShardId, CoordinatorKey);

/// What has become of a producer's request, and the number of its transaction.
#[derive(Clone, Copy, Debug)]
pub struct Confirmation {
    pub number: u64,
    /// If not, nothing has changed. The same request is taken once it names that number.
    pub is_taken: bool,
}

#[derive(Clone, Copy)]
pub struct Transactions<'a> {
    pub(crate) broker: &'a Broker,
}

impl Core {
    pub fn identity(&self) -> Option<Identity> {
        self.store.catalog().applied().state.identity()
    }

    async fn coordinate(
        &self,
        (shard, key): Home,
        command: TransactionCommand,
    ) -> Result<TransactionReply, BrokerError> {
        to_reply(self.propose(shard, Command::Transaction(key, command)).await?)
    }

    /// Tells a transaction's partitions how it has ended. The future notes that they know, and is
    /// proposed whether or not it is awaited.
    async fn tell_partitions(
        &self,
        (shard, key): Home,
        Transaction { id, state, partitions, .. }: &Transaction,
    ) -> Result<impl Future<Output = Result<Reply, BrokerError>> + use<>, BrokerError> {
        let TransactionState::Ending(decision) = *state else {
            return Err(BrokerError::unanswered());
        };
        faults::crash("transaction-decided");
        let tell = |&(shard, key): &(ShardId, PartitionKey)| {
            self.propose(shard, Command::InTransaction(key, TransactionStep::End(*id, decision)))
        };
        crate::query::existing(join_all(partitions.iter().map(tell)).await)?;
        let complete = TransactionCommand::Complete { number: id.number };
        Ok(self.propose(shard, Command::Transaction(key, complete)))
    }

    async fn finish(&self, home: Home, transaction: &Transaction) -> Result<(), BrokerError> {
        self.tell_partitions(home, transaction).await?.await.map(drop)
    }

    /// Proposes `command`, again if a transaction had to be finished first.
    async fn coordinate_when_free(
        &self,
        home: Home,
        command: TransactionCommand,
    ) -> Result<TransactionReply, BrokerError> {
        for _ in 0..TRIES {
            match self.coordinate(home, command.clone()).await? {
                TransactionReply::Ending(transaction) => self.finish(home, &transaction).await?,
                other => return Ok(other),
            }
        }
        Err(StoreError::Unavailable(
            "another producer is using that transactional id; retry".into(),
        )
        .into())
    }

    /// It is proposed at once, so whatever this node proposes next to those shards comes after it.
    fn begin(
        &self,
        (id, deadline): (TransactionRef, Timestamp),
        name: &Arc<str>,
        partitions: &Partitions,
    ) -> impl Future<Output = Result<Vec<Reply>, BrokerError>> + use<> {
        let begin = |&(shard, key): &(ShardId, PartitionKey)| {
            let step = TransactionStep::Begin { id, name: Arc::clone(name), deadline };
            self.propose(shard, Command::InTransaction(key, step))
        };
        try_join_all(Vec::from_iter(partitions.iter().map(begin)))
    }
}

fn to_reply(reply: Reply) -> Result<TransactionReply, BrokerError> {
    match reply {
        Reply::Transaction(reply) => Ok(reply),
        _ => Err(BrokerError::unanswered()),
    }
}

impl Broker {
    /// The first call fixes it.
    pub async fn identity(&self) -> Result<Identity, BrokerError> {
        let core = self.core();
        if core.identity().is_none() {
            let is_starting = |shard: &ShardId| {
                self.with_catalog(|it| {
                    it.cluster().is_some_and(|map| map.starting.contains_key(shard))
                })
            };
            let ready = core.shard_ids().into_iter().take_while(|it| !is_starting(it));
            let identity = Identity {
                cluster_id: self
                    .cluster()
                    .status()
                    .map_or_else(|| fastrand::u64(..), |it| it.cluster),
                last_coordinator: ready.last().unwrap_or_default(),
            };
            core.propose(ShardId::CATALOG, Command::Identify(identity)).await?;
        }
        core.identity()
            .ok_or_else(|| StoreError::Unavailable("this node is behind; retry".into()).into())
    }

    /// Where a transactional id, or a Kafka group, is coordinated.
    pub async fn home_of(&self, tenant: &Name, name: &str) -> Result<Home, BrokerError> {
        let key =
            CoordinatorKey::of(self.with_catalog(|it| it.tenant(tenant).map(|it| it.id))?, name);
        Ok((self.identity().await?.shard_of(key), key))
    }
}

impl Transactions<'_> {
    /// A later producer gets a higher id.
    pub fn new_producer_id(self) -> u64 {
        static LAST: AtomicU64 = AtomicU64::new(0);
        LAST.fetch_max(clock::now().0.cast_unsigned() << ID_TIME_SHIFT, Relaxed);
        LAST.fetch_add(256, Relaxed) | u64::from(self.broker.cluster().node_number() as u8)
    }

    /// When a producer got its id.
    pub fn birth_of(self, producer: u64) -> Timestamp {
        Timestamp((producer >> ID_TIME_SHIFT).cast_signed())
    }

    /// Starts a producer. By then the one before it is fenced, and its transaction has ended.
    pub async fn init(
        self,
        home: Home,
        owner: Owner,
        current: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch, BrokerError> {
        let init = TransactionCommand::Init { owner, fresh_id: self.new_producer_id(), current };
        match self.broker.core().coordinate_when_free(home, init).await? {
            TransactionReply::Current(id, _) => Ok(id.producer),
            _ => Err(BrokerError::unanswered()),
        }
    }

    /// Lets a producer write to `partitions`, or with `offsets_connection` commit offsets in them.
    pub async fn add(
        self,
        (home, name): (Home, &Arc<str>),
        by: Claimant,
        partitions: Partitions,
        offsets_connection: Option<u64>,
    ) -> Result<Confirmation, BrokerError> {
        let (core, added) = (self.broker.core(), partitions.clone());
        let command = match offsets_connection {
            Some(connection) => TransactionCommand::AddForOffsets { by, partitions, connection },
            None => TransactionCommand::Add { by, partitions },
        };
        match core.coordinate_when_free(home, command).await? {
            TransactionReply::Current(id, deadline) => {
                core.begin((id, deadline), name, &added).await?;
                Ok(Confirmation { number: id.number, is_taken: true })
            }
            TransactionReply::Unconfirmed(number) => Ok(Confirmation { number, is_taken: false }),
            TransactionReply::Ending(_) => Err(BrokerError::unanswered()),
        }
    }

    /// Opens a transaction that has an id to itself.
    pub async fn open_single(
        self,
        home: Home,
        (owner, fresh_id): (Owner, u64),
        partitions: Partitions,
    ) -> Result<Claimant, BrokerError> {
        let (core, name, principal) =
            (self.broker.core(), Arc::clone(&owner.name), owner.principal.0);
        let single = TransactionCommand::Single { owner, fresh_id, partitions: partitions.clone() };
        let TransactionReply::Current(id, deadline) = core.coordinate(home, single).await? else {
            return Err(BrokerError::unanswered());
        };
        // If one of these fails, so does the step that follows it there.
        drop(core.begin((id, deadline), &name, &partitions));
        Ok(Claimant { principal, producer: id.producer, number: Some(id.number) })
    }

    /// Moves a group's cursor when the producer's transaction commits.
    pub async fn commit_offset(
        self,
        (shard, key): (ShardId, PartitionKey),
        (transaction, group): ((ProducerEpoch, u64), GroupId),
        commit: PendingCommit,
    ) -> Result<(), BrokerError> {
        if faults::strikes("catch-commit") {
            faults::hold("stall-caught-commit").await;
        }
        let step = TransactionStep::Commit(transaction, group, commit);
        self.broker.core().propose(shard, Command::InTransaction(key, step)).await.map(drop)
    }

    /// Settles deliveries when the producer's transaction commits. It is refused if any is stale.
    pub async fn settle(
        self,
        producer: ProducerEpoch,
        subscription: &Subscription,
        verdict: &Verdict,
        mut ids: Vec<DeliveryId>,
    ) -> Result<(), BrokerError> {
        if ids.iter().any(|it| it.subscription != subscription.def.number) {
            return Err(Refusal::StaleDelivery.into());
        }
        ids.sort_by_key(|it| it.partition);
        let mut proposed = Vec::new();
        for ids in ids.chunk_by(|first, second| first.partition == second.partition) {
            let (shard, queue) = subscription.queue(ids[0].partition)?;
            let settlement = PendingSettlement {
                subscription: queue.subscription,
                verdict: verdict.clone(),
                deliveries: ids.iter().map(|it| (it.slot, it.token)).collect(),
            };
            let step = TransactionStep::Settle(producer, settlement);
            proposed.push(
                self.broker.core().propose(shard, Command::InTransaction(queue.source, step)),
            );
        }
        try_join_all(proposed).await.map(drop)
    }

    /// The decision stands once this has succeeded. If a partition could not be told, the sweeper tells it.
    pub async fn end(
        self,
        home: Home,
        by: Claimant,
        commits: bool,
    ) -> Result<Confirmation, BrokerError> {
        let core = self.broker.core();
        faults::crash("transaction-written");
        faults::hold("stall-transaction-written").await;
        Ok(match core.coordinate(home, TransactionCommand::End { by, commits }).await? {
            TransactionReply::Ending(transaction) => {
                drop(core.tell_partitions(home, &transaction).await);
                Confirmation { number: transaction.id.number, is_taken: true }
            }
            TransactionReply::Current(id, _) => Confirmation { number: id.number, is_taken: true },
            TransactionReply::Unconfirmed(number) => Confirmation { number, is_taken: false },
        })
    }

    /// Aborts an open transaction for an operator, and fences its producer.
    pub async fn abort(
        self,
        home: Home,
        number: u64,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let (core, reason) = (self.broker.core(), AbortReason::Operator);
        let abort = Command::Transaction(home.1, TransactionCommand::Abort { number, reason });
        if let TransactionReply::Ending(it) =
            to_reply(core.propose_audited(home.0, abort, event).await?)?
        {
            drop(core.finish(home, &it).await);
        }
        Ok(())
    }
}
