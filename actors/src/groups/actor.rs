//! A consumer group's actor: its members, who reads which partition, and how far each has polled.
//!
//! Cursors and fences are in the store. After a restart the members come back by polling, and
//! start again at the cursors.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use mq_model::{
    AuditEntry, Command, Cursor, Fence, GroupId, Membership, Offset, PartitionCommand, Refusal,
    Reply, StreamId,
};
use mq_store::StoreError;

use super::{
    cursors::GetCursor,
    message::{
        Assignment, Commit, GroupMessage, GroupRef, Member, PollId, PollStart, Renewal, Step,
    },
};
use crate::{
    BrokerError,
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

/// How far a partition's owner has polled.
#[derive(Clone, Copy, Debug)]
struct Position {
    next: Offset,
    generation: u64,
    last_record: Option<Offset>,
}

#[derive(Debug, Default)]
struct Readers {
    membership: Membership,
    generation: u64,
    /// Whether `generation` has been read from the cursors.
    knows_generation: bool,
    positions: HashMap<u32, Position>,
    /// Each member's latest poll.
    polls: HashMap<String, PollId>,
}

pub(crate) struct GroupActor {
    core: Arc<Core>,
    started: Instant,
    streams: HashMap<StreamId, ((GroupId, Option<u64>), Readers)>,
}

impl Behavior for GroupActor {
    type Message = (GroupRef, GroupMessage);

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, started: Instant::now(), streams: HashMap::new() }
    }

    async fn handle(&mut self, (of, message): Self::Message, permit: Permit) {
        // Members are forgotten if the group was recreated, or if another node has led it since.
        let identity = (of.group.id, self.core.leader_term(of.stream.home()));
        let known = self.streams.remove(&of.stream.id).filter(|(id, _)| *id == identity);
        let now_ms = self.started.elapsed().as_millis() as u64;
        let mut turn = Turn::new(&self.core, &of, known.map(|(_, readers)| readers), now_ms);
        match message {
            GroupMessage::Renew { consumer, renewal, answer } => {
                drop(answer.send(turn.renew(&consumer, renewal).await))
            }
            GroupMessage::Advance { consumer, poll, generation, steps, answer } => {
                drop(answer.send(Ok(turn.advance(&consumer, poll, generation, &steps))));
            }
            GroupMessage::Leave { consumer, answer } => {
                turn.readers.membership.leave(&consumer);
                turn.settle();
                self.core.watchers.wake(of.stream.id);
                drop(answer.send(Ok(())));
            }
            GroupMessage::Commit(commit, answer) => {
                let loaded =
                    if commit.generation.is_some() { turn.load_generation().await } else { Ok(()) };
                match loaded {
                    Ok(()) => turn.commit(commit, answer, permit),
                    Err(error) => drop(answer.send(Err(error))),
                }
            }
            GroupMessage::Seek { offsets, event, answer } => {
                drop(answer.send(turn.seek(&offsets, event).await))
            }
            GroupMessage::Members { answer } => drop(answer.send(Ok(turn.members()))),
        }
        if turn.readers.membership.members().next().is_some() {
            self.streams.insert(of.stream.id, (identity, turn.readers));
        }
    }
}

/// The handling of one message.
struct Turn<'a> {
    core: &'a Arc<Core>,
    of: &'a GroupRef,
    readers: Readers,
    now_ms: u64,
}

impl<'a> Turn<'a> {
    fn new(core: &'a Arc<Core>, of: &'a GroupRef, known: Option<Readers>, now_ms: u64) -> Self {
        let mut turn = Self { core, of, readers: known.unwrap_or_default(), now_ms };
        turn.settle();
        turn
    }

    async fn load_generation(&mut self) -> Result<(), BrokerError> {
        if !self.readers.knows_generation {
            let cursors =
                self.core.ask_existing(self.of.stream.partitions(), GetCursor(self.of.group.id));
            self.readers.generation =
                cursors.await?.iter().map(|(it, _)| it.generation).max().unwrap_or(0);
            self.readers.knows_generation = true;
        }
        Ok(())
    }

    fn all_partitions(&self) -> std::ops::Range<u32> {
        0..self.of.stream.config.partitions
    }

    /// Each with the offset at which the group goes on.
    async fn cursors(&self, partitions: &[u32]) -> Result<Vec<(Cursor, Offset)>, BrokerError> {
        let places = partitions
            .iter()
            .map(|it| self.of.stream.locate(*it))
            .collect::<Result<Vec<_>, _>>()?;
        self.core.ask_all(places, GetCursor(self.of.group.id)).await
    }

    fn settle(&mut self) {
        let moved = self.readers.membership.settle(self.now_ms, self.all_partitions().len());
        self.readers.positions.retain(|partition, _| !moved.contains(partition));
        let Readers { membership, polls, .. } = &mut self.readers;
        if polls.len() > membership.size() {
            polls.retain(|consumer, _| membership.has_member(consumer));
        }
        if moved.iter().any(|partition| self.readers.membership.owner(*partition).is_some()) {
            self.core.watchers.wake(self.of.stream.id);
        }
    }

    async fn renew(
        &mut self,
        consumer: &str,
        renewal: Renewal,
    ) -> Result<Option<Assignment>, BrokerError> {
        let is_member = self.readers.membership.has_member(consumer);
        let mut goes_back = false;
        match renewal {
            Renewal::Join { poll, start, admits } if admits || is_member => {
                let last = self.readers.polls.insert(consumer.to_owned(), poll);
                goes_back = match start {
                    PollStart::Cursor => true,
                    PollStart::Uncommitted => {
                        self.forget_uncommitted(consumer).await?;
                        false
                    }
                    PollStart::After(seen) => last != Some(PollId(seen)),
                };
            }
            Renewal::Wait(poll) if is_member && self.readers.polls.get(consumer) == Some(&poll) => {
            }
            // A newer poll has replaced this one. The error makes a caller that is still waiting go
            // back to its cursor.
            Renewal::Wait(_) if is_member => {
                let cause =
                    "another poll has come with this consumer_id; poll again with from_cursor";
                return Err(StoreError::Cluster(cause.into()).into());
            }
            Renewal::Stay if is_member => {}
            _ => return Ok(None),
        }
        self.load_generation().await?;
        let lease_ms = self.of.group.lease_ms;
        self.readers.membership.renew(consumer, self.now_ms + lease_ms)?;
        self.settle();
        let owned = self.readers.membership.partitions_of(consumer);
        let owned: Vec<_> =
            owned.filter(|partition| self.all_partitions().contains(partition)).collect();
        if goes_back {
            self.readers.positions.retain(|partition, _| !owned.contains(partition));
        }
        let new = Vec::from_iter(
            owned.iter().copied().filter(|it| !self.readers.positions.contains_key(it)),
        );
        self.claim(consumer, &new).await?;
        for (partition, (_, next)) in new.iter().zip(self.cursors(&new).await?) {
            let position =
                Position { next, generation: self.readers.generation, last_record: None };
            self.readers.positions.insert(*partition, position);
        }
        let position = |partition| Some((partition, self.readers.positions.get(&partition)?.next));
        let positions = owned.into_iter().filter_map(position).collect();
        let next_expiry_ms =
            self.readers.membership.members().map(|(_, until_ms)| until_ms - self.now_ms).min();
        let next_expiry = Duration::from_millis(next_expiry_ms.unwrap_or(lease_ms));
        Ok(Some(Assignment {
            generation: self.readers.generation,
            lease_ms,
            positions,
            next_expiry,
        }))
    }

    /// Rewinds to the cursor wherever the member has uncommitted records, since the answer that
    /// carried them may have been lost.
    async fn forget_uncommitted(&mut self, consumer: &str) -> Result<(), BrokerError> {
        let given =
            |partition| Some((partition, self.readers.positions.get(&partition)?.last_record?));
        let (partitions, given): (Vec<_>, Vec<_>) =
            self.readers.membership.partitions_of(consumer).filter_map(given).unzip();
        let cursors = self.cursors(&partitions).await?;
        for ((partition, given), (cursor, _)) in partitions.iter().zip(given).zip(cursors) {
            if Some(given) >= cursor.next_offset {
                self.readers.positions.remove(partition);
            }
        }
        Ok(())
    }

    /// Fences the previous owners of these partitions, so that no late commit moves a cursor after
    /// the new owner has read it.
    async fn claim(&mut self, consumer: &str, partitions: &[u32]) -> Result<(), BrokerError> {
        let cursors = self.cursors(partitions).await?;
        let others = partitions
            .iter()
            .zip(cursors)
            .filter(|(_, (it, _))| it.owner.as_deref() != Some(consumer));
        let unclaimed = Vec::from_iter(others.map(|(partition, _)| *partition));
        if unclaimed.is_empty() {
            return Ok(());
        }
        self.readers.generation += 1;
        let owner = Fence { consumer: consumer.to_owned(), generation: self.readers.generation };
        let claim = |partition| {
            (partition, PartitionCommand::Claim { group: self.of.group.id, owner: owner.clone() })
        };
        self.propose_all(unclaimed.into_iter().map(claim).collect()).await
    }

    fn advance(
        &mut self,
        consumer: &str,
        poll: PollId,
        generation: u64,
        steps: &[Step],
    ) -> Vec<u32> {
        let Readers { membership, positions, polls, .. } = &mut self.readers;
        if polls.get(consumer) != Some(&poll) {
            return Vec::new();
        }
        let take = |step: &Step| {
            let position = positions.get_mut(&step.partition).filter(|it| {
                membership.owner(step.partition) == Some(consumer)
                    && it.generation <= generation
                    && it.next == step.from
            })?;
            (position.next, position.last_record) =
                (step.to, step.last_record.or(position.last_record));
            Some(step.partition)
        };
        steps.iter().filter_map(take).collect()
    }

    fn commit(
        &self,
        Commit { partition, next_offset, consumer, generation, note, kafka }: Commit,
        answer: Answer<Reply>,
        permit: Permit,
    ) {
        let belongs_to_another = self
            .readers
            .membership
            .owner(partition)
            .is_some_and(|it| Some(it) != consumer.as_deref());
        let is_member = consumer.as_ref().is_some_and(|it| self.readers.membership.has_member(it));
        let place = match generation {
            _ if belongs_to_another => Err(Refusal::Fenced { partition }),
            // Without a generation, a commit of records polled before a seek would undo the seek.
            None if is_member => Err(Refusal::Invalid(
                "a member's commit needs the generation that its poll gave".into(),
            )),
            Some(never_given) if never_given > self.readers.generation => {
                Err(Refusal::Fenced { partition })
            }
            _ => self.of.stream.locate(partition),
        };
        let (shard, key) = match place {
            Ok(place) => place,
            Err(refusal) => return drop(answer.send(Err(refusal.into()))),
        };
        let fence =
            consumer.zip(generation).map(|(consumer, generation)| Fence { consumer, generation });
        let commit =
            PartitionCommand::Commit { group: self.of.group.id, next_offset, fence, note, kafka };
        self.core.submit(shard, Command::Partition(key, commit), true, answer, permit);
    }

    async fn seek(
        &mut self,
        offsets: &[(u32, Offset)],
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        self.load_generation().await?;
        self.readers.generation += 1;
        self.readers
            .positions
            .retain(|partition, _| offsets.iter().all(|(moved, _)| moved != partition));
        let (group, generation) = (self.of.group.id, self.readers.generation);
        let seek = |&(partition, next_offset): &(u32, Offset)| {
            let seek = PartitionCommand::Seek { group, next_offset, generation };
            self.of
                .stream
                .locate(partition)
                .map(|(shard, key)| (shard, Command::Partition(key, seek)))
        };
        let seeks = offsets.iter().map(seek).collect::<Result<_, _>>()?;
        let outcome = self.core.propose_all_audited(seeks, event).await;
        self.core.watchers.wake(self.of.stream.id);
        outcome
    }

    async fn propose_all(&self, commands: Vec<(u32, PartitionCommand)>) -> Result<(), BrokerError> {
        let mut proposed = Vec::new();
        for (partition, command) in commands {
            let (shard, key) = self.of.stream.locate(partition)?;
            proposed.push(self.core.propose(shard, Command::Partition(key, command)));
        }
        try_join_all(proposed).await.map(drop)
    }

    fn members(&self) -> Vec<Member> {
        let membership = &self.readers.membership;
        let describe = |(consumer, until_ms): (&str, u64)| Member {
            consumer: consumer.to_owned(),
            partitions: membership.partitions_of(consumer).collect(),
            lease_remaining_ms: until_ms - self.now_ms,
        };
        membership.members().map(describe).collect()
    }
}
