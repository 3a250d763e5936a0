//! Transactions: a producer's, which it ends itself, and those of one call.

mod single;

use std::sync::Arc;

use mq_actors::{Confirmation, Home};
use mq_api::ErrorCode;
use mq_model::{
    Action, Name, PendingCommit, Refusal, StreamDef, limits,
    transaction::{Claimant, Owner, Partitions, ProducerEpoch, Transaction, TransactionState},
};

pub use self::single::{SingleTransaction, TransactionReceipt};
use crate::{Caller, Error, OpenStream, operations::ANY_GRANT};

/// A transactional id, in the hands of a caller who says that it is its producer.
pub struct TransactionalProducer {
    caller: Caller,
    home: Home,
    name: Arc<str>,
    by: Claimant,
}

impl Caller {
    async fn find_transactional_id(&self, id: &str) -> Result<Home, Error> {
        Refusal::check_label("the transactional id", id.as_bytes())?;
        Ok(self.broker().home_of(self.tenant(), id).await?)
    }

    /// The streams of a transaction that still exist, each with its partitions there.
    pub fn streams_in(&self, transaction: &Transaction) -> Vec<(Arc<StreamDef>, Vec<u32>)> {
        let mut keys = Vec::from_iter(transaction.partitions.iter().map(|(_, key)| *key));
        keys.sort();
        let of_stream = |keys: &[mq_model::PartitionKey]| {
            let stream =
                self.broker().with_catalog(|it| it.stream_by_id(keys[0].stream).cloned())?;
            Some((stream, keys.iter().map(|it| it.partition).collect()))
        };
        keys.chunk_by(|first, second| first.stream == second.stream).filter_map(of_stream).collect()
    }

    /// Whether it is the id's producer, or has one of `grants` on every stream of its last transaction.
    fn covers_transaction(&self, transaction: &Transaction, grants: &[Action]) -> bool {
        let may =
            |(it, _): &(Arc<StreamDef>, _)| self.principal().may(grants, it.name.name.as_str());
        transaction.owner.principal.0 == self.principal().id
            || self.principal().may_somewhere(grants)
                && self.streams_in(transaction).iter().all(may)
    }

    fn deny_transaction(&self, grant: &str) -> Error {
        let message = format!(
            "a transactional id needs {grant} on each stream that its last transaction used"
        );
        self.refused(Error::new(ErrorCode::Forbidden, message))
    }

    /// Starts a producer, and fences the one that had its id.
    pub async fn init_transactions(
        &self,
        id: &str,
        timeout_ms: u64,
        current: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch, Error> {
        const GRANTS: &[Action] = &[Action::Publish, Action::Consume];
        let (transactions, principal) = (self.broker().transactions(), self.principal());
        if !principal.may_somewhere(GRANTS) {
            return Err(self.deny_transaction("publish or consume"));
        }
        Refusal::check_range("the transaction's timeout", timeout_ms, 1..=limits::TRANSACTION_MS)?;
        let home = self.find_transactional_id(id).await?;
        // One who only reads its streams must not be able to fence their producer.
        let may_take_over = |it: &Transaction| {
            let streams = self.streams_in(it);
            let writes = |(it, _): &(Arc<StreamDef>, _)| {
                principal.may(&[Action::Publish], it.name.name.as_str())
            };
            let is_own = it.owner.principal.0 == principal.id;
            let is_unused = streams.is_empty() && principal.may_somewhere(&[Action::Publish]);
            self.covers_transaction(it, GRANTS)
                && (is_own || is_unused || streams.iter().any(writes))
        };
        if transactions.get(home).await?.is_some_and(|it| !may_take_over(&it)) {
            return Err(self.deny_transaction("publish"));
        }
        let owner = Owner {
            name: id.into(),
            principal: (principal.id, principal.name.clone()),
            timeout_ms,
        };
        Ok(transactions.init(home, owner, current).await?)
    }

    /// `number` is that of the transaction which its connection last heard of.
    pub async fn as_producer(
        &self,
        id: &str,
        producer: ProducerEpoch,
        number: Option<u64>,
    ) -> Result<TransactionalProducer, Error> {
        let (home, by) = (
            self.find_transactional_id(id).await?,
            Claimant { principal: self.principal().id, producer, number },
        );
        Ok(TransactionalProducer { caller: self.clone(), home, name: id.into(), by })
    }

    /// By name, those that it may see: all, or only those that this node coordinates.
    pub async fn transactions(&self, is_own_only: bool) -> Result<Vec<Transaction>, Error> {
        let mut all = self.broker().transactions().list(self.tenant(), is_own_only).await?;
        all.retain(|it| self.covers_transaction(it, ANY_GRANT));
        Ok(all)
    }

    /// One that it may not see is not found.
    pub async fn transaction(&self, id: &str) -> Result<Transaction, Error> {
        let found = self.broker().transactions().get(self.find_transactional_id(id).await?).await?;
        let shown = found.filter(|it| self.covers_transaction(it, ANY_GRANT));
        Ok(shown.ok_or(Refusal::TransactionNotFound)?)
    }

    /// Aborts an id's open transaction, and fences its producer.
    pub async fn abort_transaction(&self, id: &str) -> Result<(), Error> {
        let transaction = self.transaction(id).await?;
        if !self.covers_transaction(&transaction, &[Action::Manage]) {
            return Err(self.deny_transaction("manage"));
        }
        if transaction.state != TransactionState::Open {
            let message = "that id has no open transaction; look at it again";
            return Err(Error::new(ErrorCode::TransactionConflict, message));
        }
        let by = self.author_as((self.policy.action, &format!("transaction:{id}")), None, &());
        let home = self.find_transactional_id(id).await?;
        Ok(self.broker().transactions().abort(home, transaction.id.number, by.event).await?)
    }
}

impl TransactionalProducer {
    /// Opens a transaction unless one is open, and adds partitions to it. They are for offsets if
    /// `connection` is given, which is any number that stands for the one that those come over.
    pub async fn add(
        &self,
        partitions: &[(&OpenStream, u32)],
        connection: Option<u64>,
    ) -> Result<Confirmation, Error> {
        let (broker, mut places) = (self.caller.broker(), Partitions::new());
        for (OpenStream { stream, .. }, partition) in partitions {
            broker.await_partitions(stream).await;
            places.insert(stream.locate(*partition)?);
        }
        Ok(broker.transactions().add((self.home, &self.name), self.by, places, connection).await?)
    }

    /// Moves a group's cursor when transaction `number` commits. The partition must have been added.
    pub async fn commit_offset(
        &self,
        number: u64,
        (open, partition): (&OpenStream, u32),
        group: &Name,
        commit: PendingCommit,
    ) -> Result<(), Error> {
        let (place, group) = (open.stream.locate(partition)?, open.use_group(group).await?);
        let transactions = self.caller.broker().transactions();
        if !open.broker().groups().members(&open.stream, &group).await?.is_empty() {
            return Err(Refusal::Fenced { partition }.into());
        }
        transactions.commit_offset(place, ((self.by.producer, number), group.id), commit).await?;
        open.caller.count(1, 0);
        Ok(())
    }

    pub async fn end(&self, commits: bool) -> Result<Confirmation, Error> {
        Ok(self.caller.broker().transactions().end(self.home, self.by, commits).await?)
    }

    /// Whether its id has passed to another producer, or to a later epoch.
    pub async fn is_fenced(&self) -> Result<bool, Error> {
        let known = self.caller.broker().transactions().get(self.home).await?;
        Ok(known.is_some_and(|it| it.id.producer != self.by.producer))
    }
}
