//! A transaction's coordinator, which decides once whether it commits.
//!
//! ```text
//! Empty ── Add ──▶ Open ── End, Abort ──▶ Ending ── Complete ──▶ Ended ── Add ──▶ Open …
//! ```
//!
//! While it is `Ending`, anyone may tell its partitions, as often as it takes. Each transaction of
//! an id has the next number, and every later step names that, so a late one changes nothing.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Name, PartitionKey, PrincipalId, Refusal, ShardId, TenantId, Timestamp, limits};

/// Kafka's epochs are signed, and an abort needs one more.
const LAST_EPOCH: u16 = i16::MAX as u16 - 1;
const NO_CONNECTION: u64 = u64::MAX;

/// Finds the stored state of a transactional id, or of a group's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CoordinatorKey {
    pub tenant: TenantId,
    pub hash: u64,
}

impl CoordinatorKey {
    pub fn of(tenant: TenantId, name: &str) -> Self {
        Self { tenant, hash: xxhash_rust::xxh3::xxh3_64(name.as_bytes()) }
    }

    pub fn all_of(tenant: TenantId) -> std::ops::RangeInclusive<Self> {
        Self { tenant, hash: 0 }..=Self { tenant, hash: u64::MAX }
    }
}

/// What is fixed for good when a broker first needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster_id: u64,
    /// The coordinators are spread over the data shards up to this one, however many are added.
    pub last_coordinator: ShardId,
}

impl Identity {
    pub fn shard_of(self, key: CoordinatorKey) -> ShardId {
        ShardId(1 + (key.hash % u64::from(self.last_coordinator.0.max(1))) as u32)
    }

    pub fn coordinators(self) -> impl Iterator<Item = ShardId> {
        (1..=self.last_coordinator.0).map(ShardId)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerEpoch {
    pub id: u64,
    pub epoch: u16,
}

/// Names one transaction of one transactional id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionRef {
    pub key: CoordinatorKey,
    pub producer: ProducerEpoch,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AbortReason {
    Producer,
    /// Another producer has started with its id.
    Fenced,
    Timeout,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    Commit,
    Abort(AbortReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionState {
    Empty,
    Open,
    /// It is decided, and some partitions may not know yet.
    Ending(Decision),
    Ended(Decision),
}

pub type Partitions = BTreeSet<(ShardId, PartitionKey)>;

/// Who starts a producer, and how long its transactions may last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub name: Arc<str>,
    pub principal: (PrincipalId, Name),
    pub timeout_ms: u64,
}

/// A transactional id, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub owner: Owner,
    pub id: TransactionRef,
    pub state: TransactionState,
    pub partitions: Partitions,
    pub started_at: Timestamp,
    pub changed_at: Timestamp,
    /// The id serves for one call of our own API, and is forgotten after that.
    pub is_single: bool,
    /// The producer before the last bump, which may still ask for its new epoch.
    previous: Option<ProducerEpoch>,
    /// Over which offsets last came.
    offsets_connection: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionCommand {
    /// Fences the id's last producer. One that gives its `current` epoch only wants the next.
    Init {
        owner: Owner,
        fresh_id: u64,
        current: Option<ProducerEpoch>,
    },
    /// Makes an id for one transaction, and opens that.
    Single {
        owner: Owner,
        fresh_id: u64,
        partitions: Partitions,
    },
    /// Opens a transaction, unless one is open.
    Add {
        by: Claimant,
        partitions: Partitions,
    },
    /// Adds the partitions of offsets. They may come over another connection than the rest.
    AddForOffsets {
        by: Claimant,
        partitions: Partitions,
        connection: u64,
    },
    End {
        by: Claimant,
        commits: bool,
    },
    /// Ends it without its producer, which is fenced.
    Abort {
        number: u64,
        reason: AbortReason,
    },
    /// All its partitions know.
    Complete {
        number: u64,
    },
    /// Drops an id, if that is still idle.
    Forget,
}

/// What a producer's request says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimant {
    pub principal: PrincipalId,
    pub producer: ProducerEpoch,
    /// The transaction that the last answer on its connection was about. Kafka's requests name
    /// none, so this is what tells one that was delayed on an abandoned connection.
    pub number: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionReply {
    /// With the time at which it is aborted, if it is open.
    Current(TransactionRef, Timestamp),
    /// Its partitions have to be told.
    Ending(Box<Transaction>),
    /// The request may be meant for an earlier transaction than this, and changed nothing.
    Unconfirmed(u64),
}

impl Transaction {
    pub(crate) fn new(now: Timestamp, key: CoordinatorKey, owner: Owner, id: u64) -> Self {
        Self {
            owner,
            id: TransactionRef { key, producer: ProducerEpoch { id, epoch: 0 }, number: 0 },
            state: TransactionState::Empty,
            partitions: Partitions::new(),
            started_at: now,
            changed_at: now,
            is_single: false,
            previous: None,
            offsets_connection: None,
        }
    }

    pub fn deadline(&self) -> Timestamp {
        self.started_at.plus_ms(self.owner.timeout_ms)
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.state, TransactionState::Open | TransactionState::Ending(_))
    }

    pub fn is_stale(&self, now: Timestamp) -> bool {
        let has_rested = now.ms_since(self.changed_at) >= limits::TRANSACTIONAL_ID_MS;
        !self.is_under_way() && (self.is_single || has_rested)
    }

    pub(crate) fn reply(&self) -> TransactionReply {
        match self.state {
            TransactionState::Ending(_) => TransactionReply::Ending(Box::new(self.clone())),
            _ => TransactionReply::Current(self.id, self.deadline()),
        }
    }

    pub(crate) fn apply(
        &mut self,
        now: Timestamp,
        command: TransactionCommand,
    ) -> Result<TransactionReply, Refusal> {
        let is_open = self.state == TransactionState::Open;
        match command {
            TransactionCommand::Init { owner, fresh_id, current } => {
                self.init(owner, fresh_id, current)?
            }
            TransactionCommand::Add { by, partitions }
            | TransactionCommand::AddForOffsets { by, partitions, .. }
                if self.check(by).is_err() || partitions.len() > limits::TRANSACTION_PARTITIONS =>
            {
                return self.check(by).and(Err(too_many_partitions()));
            }
            TransactionCommand::Single { partitions, .. }
            | TransactionCommand::Add { partitions, .. } => self.add(now, partitions)?,
            TransactionCommand::AddForOffsets { .. } if !is_open => {
                return Err(Refusal::NoTransaction);
            }
            TransactionCommand::AddForOffsets { by, partitions, connection } => {
                // Requests on one connection are in order, so only a change of it is in doubt.
                let has_moved = self.offsets_connection.is_some_and(|it| it != connection);
                if has_moved && by.number != Some(self.id.number) {
                    return Ok(TransactionReply::Unconfirmed(self.id.number));
                }
                self.add(now, partitions)?;
                self.offsets_connection = Some(connection);
            }
            TransactionCommand::End { by, commits } => {
                self.check(by)?;
                if is_open && by.number != Some(self.id.number) {
                    return Ok(TransactionReply::Unconfirmed(self.id.number));
                }
                self.end(commits)?
            }
            TransactionCommand::Abort { number, reason } if is_open && number == self.id.number => {
                self.previous = Some(self.id.producer).filter(|_| reason == AbortReason::Timeout);
                self.fence(reason)
            }
            TransactionCommand::Abort { .. } => return Err(Refusal::NoTransaction),
            TransactionCommand::Complete { number } => match self.state {
                TransactionState::Ending(decision) if number == self.id.number => {
                    self.state = TransactionState::Ended(decision);
                    // Its producer may have given up on offsets that are still on their way.
                    if decision != Decision::Commit {
                        self.offsets_connection = Some(NO_CONNECTION);
                    }
                }
                _ => return Ok(self.reply()),
            },
            TransactionCommand::Forget => return Ok(self.reply()),
        }
        self.changed_at = now;
        Ok(self.reply())
    }

    fn check(&self, by: Claimant) -> Result<(), Refusal> {
        let is_known = [Some(self.id.producer), self.previous]
            .into_iter()
            .any(|it| it.is_some_and(|it| it.id == by.producer.id));
        match by.producer == self.id.producer && by.principal == self.owner.principal.0 {
            true => Ok(()),
            false if is_known => Err(Refusal::StaleEpoch),
            false => Err(Refusal::UnknownProducer),
        }
    }

    fn init(
        &mut self,
        owner: Owner,
        fresh_id: u64,
        current: Option<ProducerEpoch>,
    ) -> Result<(), Refusal> {
        if self.is_single || owner.name != self.owner.name {
            return Err(Refusal::Invalid("that transactional id is taken; use another".into()));
        }
        let is_retry = current.is_some() && current == self.previous;
        let is_own = owner.principal.0 == self.owner.principal.0
            && (is_retry || current == Some(self.id.producer));
        match self.state {
            _ if current.is_some() && !is_own => return Err(Refusal::StaleEpoch),
            TransactionState::Ending(_) => {}
            TransactionState::Open if is_retry => return Err(Refusal::StaleEpoch),
            TransactionState::Open => {
                self.previous = current;
                self.fence(if is_own { AbortReason::Producer } else { AbortReason::Fenced })
            }
            _ if is_retry && self.id.producer.epoch <= LAST_EPOCH => {
                self.state = TransactionState::Empty
            }
            _ => {
                let ProducerEpoch { id, epoch } = self.id.producer;
                self.id.producer = match epoch < LAST_EPOCH {
                    true => ProducerEpoch { id, epoch: epoch + 1 },
                    false => ProducerEpoch { id: fresh_id, epoch: 0 },
                };
                (self.owner, self.previous) = (owner, current);
                (self.state, self.offsets_connection) = (TransactionState::Empty, None);
            }
        }
        Ok(())
    }

    fn fence(&mut self, reason: AbortReason) {
        self.id.producer.epoch += 1;
        self.state = TransactionState::Ending(Decision::Abort(reason));
    }

    fn add(&mut self, now: Timestamp, partitions: Partitions) -> Result<(), Refusal> {
        match self.state {
            TransactionState::Ending(_) => {}
            TransactionState::Open => {
                let new = partitions.iter().filter(|it| !self.partitions.contains(it)).count();
                if self.partitions.len() + new > limits::TRANSACTION_PARTITIONS {
                    return Err(too_many_partitions());
                }
                self.partitions.extend(partitions);
            }
            _ => {
                (self.state, self.partitions) = (TransactionState::Open, partitions);
                (self.id.number, self.started_at) = (self.id.number + 1, now);
            }
        }
        Ok(())
    }

    fn end(&mut self, commits: bool) -> Result<(), Refusal> {
        match self.state {
            TransactionState::Open => {
                let abort = Decision::Abort(AbortReason::Producer);
                self.state =
                    TransactionState::Ending(if commits { Decision::Commit } else { abort });
            }
            TransactionState::Empty if !commits => {}
            TransactionState::Ending(it) | TransactionState::Ended(it)
                if commits == (it == Decision::Commit) => {}
            _ => return Err(Refusal::NoTransaction),
        }
        Ok(())
    }
}

pub fn too_many_partitions() -> Refusal {
    let most = limits::TRANSACTION_PARTITIONS;
    Refusal::Invalid(format!("a transaction spans at most {most} partitions; split it"))
}
