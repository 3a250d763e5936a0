//! The connections that own queues, and their consumers.
//!
//! They are in the catalog so that all nodes agree on a queue's consumers, and so that one command
//! removes the last of them and the auto-delete queue with it.

use std::{collections::BTreeSet, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

use super::{AmqpRow, Catalog, exchanges::check_count};
use crate::{NodeId, Refusal, RowKey, StreamId, Timestamp, limits};

const LEASE_PREFIX: &str = "amqp:";

/// A node's process, from its first AMQP connection until it ends or is out of reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub id: u64,
    pub node: NodeId,
    pub nonce: u64,
}

/// A connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Client {
    pub incarnation: u64,
    pub connection: u64,
}

impl Client {
    pub(super) fn all_of(incarnation: u64) -> RangeInclusive<Self> {
        Self { incarnation, connection: 0 }..=Self { incarnation, connection: u64::MAX }
    }

    /// Who holds the leases of one of its consumers.
    pub fn lease_holder(self, number: u64, tag: &str) -> String {
        format!("{LEASE_PREFIX}{}.{}.{number}:{tag}", self.incarnation, self.connection)
    }

    /// The incarnation in a name that [`Self::lease_holder`] has given.
    pub fn incarnation_of(holder: &str) -> Option<u64> {
        holder.strip_prefix(LEASE_PREFIX)?.split_once('.')?.0.parse().ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerDef {
    pub stream: StreamId,
    pub client: Client,
    /// Among those of its client.
    pub number: u64,
    pub is_exclusive: bool,
    /// The catalog gives it. Where only one consumer is active, that is the one with the lowest.
    pub order: u64,
}

impl Catalog {
    pub fn incarnations(&self) -> impl Iterator<Item = &Incarnation> {
        self.topology.incarnations.values()
    }

    /// It is false for one that this node has not heard of yet.
    pub fn has_ended(&self, incarnation: u64) -> bool {
        incarnation <= self.last_id && !self.topology.incarnations.contains_key(&incarnation)
    }

    /// The oldest first.
    pub fn consumers(&self, stream: StreamId) -> impl Iterator<Item = &ConsumerDef> {
        self.topology.consumers.get(&stream).into_iter().flat_map(|it| it.values())
    }

    pub fn consumer_count(&self, stream: StreamId) -> usize {
        self.topology.consumers.get(&stream).map_or(0, |it| it.len())
    }

    pub fn has_consumer(&self, client: Client, number: u64) -> bool {
        self.topology.by_client.contains_key(&(client, number))
    }

    pub(super) fn check_client(&self, client: Client) -> Result<(), Refusal> {
        self.topology
            .incarnations
            .contains_key(&client.incarnation)
            .then_some(())
            .ok_or(Refusal::Disconnected)
    }

    fn consumers_of(&self, clients: &RangeInclusive<Client>) -> Vec<ConsumerDef> {
        let range = (*clients.start(), 0)..=(*clients.end(), u64::MAX);
        self.topology.by_client.range(range).map(|(_, it)| *it).collect()
    }

    fn queues_of(&self, clients: &RangeInclusive<Client>) -> Vec<StreamId> {
        let range = (*clients.start(), StreamId(0))..=(*clients.end(), StreamId(u64::MAX));
        self.topology.exclusive_queues.range(range).map(|(_, id)| *id).collect()
    }

    pub(super) fn streams_of_clients(&self, clients: RangeInclusive<Client>) -> Vec<StreamId> {
        let consumed = self.consumers_of(&clients).into_iter().map(|it| it.stream);
        consumed.chain(self.queues_of(&clients)).collect()
    }

    pub(super) fn add_consumer(
        &mut self,
        def: ConsumerDef,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<(), Refusal> {
        self.check_client(def.client)?;
        let stream = self.stream_by_id(def.stream).ok_or(Refusal::StreamDeleted)?;
        if self.has_consumer(def.client, def.number) {
            return Ok(());
        }
        if self.consumers(def.stream).next().is_some_and(|it| it.is_exclusive || def.is_exclusive) {
            return Err(Refusal::Reserved(format!(
                "queue '{}' in exclusive use",
                stream.queue_name()
            )));
        }
        check_count(
            "consumers of a queue",
            self.consumer_count(def.stream),
            limits::GROUP_MEMBERS,
        )?;
        let order = self.draw_id(dirty);
        dirty.insert(self.topology.insert(AmqpRow::Consumer(ConsumerDef { order, ..def })));
        Ok(())
    }

    /// A durable queue stays if its consumer `was_cut_off` by the broker's own end.
    pub(super) fn cancel(
        &mut self,
        now: Timestamp,
        def: ConsumerDef,
        was_cut_off: bool,
        dirty: &mut BTreeSet<RowKey>,
    ) {
        dirty.extend(self.topology.remove(&AmqpRow::Consumer(def)));
        self.touch(now, def.stream, dirty);
        let queue = self.stream_by_id(def.stream).and_then(|it| it.queue.as_ref());
        if queue.is_some_and(|it| it.is_auto_delete && !(was_cut_off && it.is_durable)) {
            // It is refused while the queue has other consumers, or is protected.
            let _ = self.delete_queue(def.stream, true, dirty);
        }
    }

    pub(super) fn disconnect(
        &mut self,
        now: Timestamp,
        clients: RangeInclusive<Client>,
        were_cut_off: bool,
        dirty: &mut BTreeSet<RowKey>,
    ) {
        for consumer in self.consumers_of(&clients) {
            self.cancel(now, consumer, were_cut_off, dirty);
        }
        for stream in self.queues_of(&clients) {
            let _ = self.delete_queue(stream, false, dirty);
        }
    }

    pub(super) fn start_incarnation(
        &mut self,
        now: Timestamp,
        node: NodeId,
        nonce: u64,
        dirty: &mut BTreeSet<RowKey>,
    ) {
        let earlier = self.incarnations().find(|it| it.node == node).copied();
        if earlier.is_none_or(|it| it.nonce != nonce) {
            earlier.into_iter().for_each(|it| self.end_incarnation(now, it.id, dirty));
            let id = self.draw_id(dirty);
            dirty.insert(self.topology.insert(AmqpRow::Incarnation(Incarnation {
                id,
                node,
                nonce,
            })));
        }
    }

    pub(super) fn end_incarnation(
        &mut self,
        now: Timestamp,
        id: u64,
        dirty: &mut BTreeSet<RowKey>,
    ) {
        if let Some(incarnation) = self.topology.incarnations.get(&id).copied() {
            self.disconnect(now, Client::all_of(id), true, dirty);
            dirty.extend(self.topology.remove(&AmqpRow::Incarnation(incarnation)));
        }
    }
}
