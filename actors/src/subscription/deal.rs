//! The steps of a dispatch: how much each waiter may have, the search, and the leases.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::{join, join_all};
use mq_model::{
    Command, Reply, Timestamp, limits,
    queue::{QueueCommand, QueueReply},
};
use mq_store::StoreError;
use tokio::sync::oneshot;

use super::{
    Subscription, SubscriptionActor, Waiter,
    ahead::Cursors,
    assignments::{Assignments, Leases},
    remote::{SearchQueues, highest_priority},
    search::{BusyKeys, Findings, Search},
    standby::Offer,
};
use crate::BrokerError;

/// A dispatch serves at most this many, so that its cost does not grow with all who wait.
const WAITERS_AT_ONCE: usize = 128;
const QUICK_SEARCH: Duration = Duration::from_millis(1);

impl SubscriptionActor {
    /// How many records each of the first waiters may have. `leasing` more are being leased on standby.
    pub(super) fn wants(&self, subscription: &Subscription, leasing: usize) -> Vec<usize> {
        let (config, ahead) = (&subscription.def.config, self.ahead.records() + leasing);
        let (own, remote) = (
            self.queues(subscription, |queue, _| queue.entries().in_flight()),
            &self.remote.queues,
        );
        let in_flight: u32 = own.into_iter().chain(remote.iter().map(|it| it.in_flight)).sum();
        let mut room =
            config.max_in_flight.saturating_sub(in_flight + ahead as u32).min(limits::PAGE_RECORDS)
                as usize;
        room = room.min(self.core.throttles.room(subscription.def.id.0, subscription.def.control));
        let (mut held, mut places) = (HashMap::new(), WAITERS_AT_ONCE);
        let want = |(request, _): &Waiter| {
            let leased = || {
                let own = self
                    .queues(subscription, |queue, _| queue.entries().leased_to(&request.consumer));
                let others =
                    remote.iter().filter_map(|it| it.leases.get(&*request.consumer).copied());
                own.into_iter().chain(others).sum::<u32>() as usize + ahead
            };
            let held: &mut usize = held.entry(Arc::clone(&request.consumer)).or_insert_with(leased);
            let want =
                request.max_records.min((config.prefetch as usize).saturating_sub(*held)).min(room);
            let want = if request.answer.is_closed() { 0 } else { want };
            (room > 0 && places > 0)
                .then(|| (*held, room, places) = (*held + want, room - want, places - want.min(1)))
                .map(|()| want)
        };
        self.waiting.iter().map_while(want).collect()
    }

    /// The first waiter answers for what a search reads, until that is dealt out. If it has no
    /// room it is sent to wait for some, so that it holds up no other.
    fn reserve_memory(&mut self, bytes: u64) -> bool {
        let Some((first, _)) = self.waiting.front_mut() else { return true };
        first.memory.resize(0);
        let has_room = first.memory.has_room(bytes as usize);
        if has_room {
            first.memory.add(bytes as usize);
        } else {
            let answer = std::mem::replace(&mut first.answer, oneshot::channel().0);
            let _ = answer.send(Err(BrokerError::NoMemory));
        }
        has_room
    }

    /// With no `wants`, it only passes what nobody will get. It takes the lanes to be at `cursors`.
    pub(super) async fn search(
        &mut self,
        subscription: &Subscription,
        wants: &[usize],
        cursors: &Cursors,
    ) -> Result<Findings, BrokerError> {
        let max_bytes = self
            .waiting
            .iter()
            .take(wants.len())
            .map(|(request, _)| request.max_bytes)
            .min()
            .unwrap_or(0);
        if !wants.is_empty() && !self.reserve_memory(max_bytes) {
            return Ok(Findings { has_more: true, ..Findings::default() });
        }
        let (mut has_ticked, term) = (false, self.core.leader_term(subscription.stream.home()));
        if std::mem::replace(&mut self.term, term) != term {
            (self.windows, self.epoch) = (Default::default(), fastrand::u64(..));
        }
        loop {
            let search = Search { max_records: wants.iter().sum(), max_bytes };
            let findings = self.search_all(subscription, search, cursors).await?;
            if findings.behind_the_clock.is_empty() || std::mem::replace(&mut has_ticked, true) {
                return Ok(findings);
            }
            self.propose_all(
                subscription,
                findings.behind_the_clock.iter().map(|it| (*it, QueueCommand::Tick)).collect(),
            )
            .await?;
        }
    }

    pub(super) async fn search_all(
        &mut self,
        subscription: &Subscription,
        room: Search,
        ahead: &Cursors,
    ) -> Result<Findings, BrokerError> {
        let mut keys = BusyKeys::new(subscription);
        keys.turns.last_keys = self.last_keys.clone();
        if BusyKeys::is_needed(subscription) {
            let own = self.queues(subscription, |queue, _| (queue.key(), BusyKeys::of(queue)));
            own.iter().for_each(|(queue, busy)| keys.add(queue.source.partition, busy));
            self.remote
                .queues
                .iter()
                .for_each(|it| keys.add(it.key.source.partition, &it.busy_keys));
        }
        let mut turns = BTreeMap::<_, Vec<_>>::new();
        for it in self
            .remote
            .queues
            .iter()
            .filter(|it| it.priority.is_some() && self.looks_at(it.key.source.partition))
        {
            turns
                .entry(Some(subscription.queue(it.key.source.partition)?.0))
                .or_default()
                .push(it.key);
        }
        if turns.is_empty() {
            return self.search_own(subscription, room, (ahead, &mut keys));
        }

        // With priorities or turns, any shard may have the best records, so each is asked for all that are wanted.
        let own = self.queues(subscription, highest_priority);
        let is_ranked = subscription.def.config.fair_by_key
            || own.into_iter().chain(self.remote.queues.iter().map(|it| it.priority)).max()
                > Some(Some(0));
        let (mut turns, mut findings) = (Vec::from_iter(turns), Findings::default());
        turns.push((None, Vec::new()));
        fastrand::shuffle(&mut turns);
        for (shard, queues) in turns {
            let search = if is_ranked { room } else { findings.room_in(room) };
            if room.max_records > 0 && (search.max_records == 0 || search.max_bytes == 0) {
                return Ok(Findings { has_more: true, ..findings });
            }
            let found;
            match shard {
                None => found = self.search_own(subscription, search, (ahead, &mut keys))?,
                Some(shard) => {
                    let query =
                        SearchQueues { search, ahead: ahead.clone(), keys, epoch: self.epoch };
                    (found, keys) = self.core.ask((shard, queues), query).await?;
                }
            }
            findings.merge(found, room, is_ranked);
        }
        Ok(findings)
    }

    fn search_own(
        &mut self,
        subscription: &Subscription,
        search: Search,
        known: (&Cursors, &mut BusyKeys),
    ) -> Result<Findings, BrokerError> {
        let own = self
            .own_queues(subscription)
            .filter(|(_, key)| self.looks_at(key.source.partition))
            .map(|(shard, key)| Ok((self.core.store.shard(shard)?, key)));
        let own = own.collect::<Result<Vec<_>, StoreError>>()?;
        // Handing the runtime's work to another thread costs more than a search of what is cached.
        // After a slow one, or if the next might wait for the archive, that is worth it.
        let (started, is_quick) =
            (Instant::now(), self.last_search < QUICK_SEARCH && !self.core.store.has_archive());
        let run = || search.run(&own, known, &mut self.windows);
        let findings = if is_quick { run() } else { tokio::task::block_in_place(run) }?;
        self.last_search = started.elapsed();
        Ok(findings)
    }

    /// Serves all waiters without waiting for the commit, if there are new records for all.
    pub(super) fn lease_ahead(
        &mut self,
        subscription: &Subscription,
        mut wants: Vec<usize>,
        mut findings: Findings,
    ) {
        self.ahead.cursors.extend(findings.cursors());
        let records = findings.candidates.len();
        let commit = self.lease(subscription, &mut wants, &mut findings);
        self.ahead.add(records, async {
            let (unserved, failure) = commit.await;
            let is_complete = unserved.is_empty() && failure.is_none();
            for (request, _) in unserved {
                let _ = request.answer.send(failure.clone().map_or(Ok(Vec::new()), Err));
            }
            is_complete
        });
    }

    /// Those who get nothing go on waiting, and are on standby during the commit.
    pub(super) async fn lease_now(
        &mut self,
        subscription: &Subscription,
        mut wants: Vec<usize>,
        findings: &mut Findings,
    ) -> Result<(), BrokerError> {
        let (cursors, has_deliveries) = (findings.cursors(), !findings.candidates.is_empty());
        let commit = self.lease(subscription, &mut wants, findings);
        if !findings.has_more {
            self.stand_by(subscription, wants, findings.next_due, (cursors, has_deliveries));
        }
        let (unserved, failure) = commit.await;
        self.standby.take_back(&mut self.waiting);
        unserved.into_iter().rev().for_each(|waiter| self.waiting.push_front(waiter));
        failure.map_or(Ok(()), Err)
    }

    /// Puts the first waiters on standby. The last argument describes the actor's own commit, if any.
    pub(super) fn stand_by(
        &mut self,
        subscription: &Subscription,
        wants: Vec<usize>,
        next_due: Option<Timestamp>,
        (cursors, is_behind_others): (Cursors, bool),
    ) {
        let Subscription { stream, def } = subscription;
        // Keys and throttles span the partitions, so only the actor can see to them.
        let needs_actor =
            def.config.goes_by_key() || def.control.throttle().is_some() || self.has_selective;
        if needs_actor || self.core.cluster.is_some() || wants.iter().all(|it| *it == 0) {
            return;
        }
        for shard in stream.shards.iter().filter_map(|it| self.core.store.shard(*it).ok()) {
            if self.standby_shards.insert(shard.id()) {
                let standby: Weak<_> = Arc::downgrade(&self.standby);
                shard.add_piggyback(stream.id, standby);
            }
        }
        let (subscription, waiting) =
            (subscription.clone(), self.waiting.drain(..wants.len()).collect());
        self.standby.offer(Offer {
            subscription,
            waiting,
            wants,
            cursors,
            is_behind_others,
            next_due,
        });
    }

    /// Deals out the candidates, and proposes that with the acks. The future answers each waiter
    /// that got any, and gives those whose leases came to nothing. `wants` is left with the others'.
    fn lease(
        &mut self,
        subscription: &Subscription,
        wants: &mut Vec<usize>,
        findings: &mut Findings,
    ) -> impl Future<Output = (Vec<Waiter>, Option<BrokerError>)> + use<> {
        let Subscription { def, .. } = subscription;
        self.last_keys.note(findings.candidates.iter().filter_map(|it| it.turn));
        self.core.throttles.charge(def.id.0, def.control, findings.candidates.len());
        self.waiting.front().inspect(|(first, _)| first.memory.resize(0));
        let assignments = Assignments::deal(subscription, &mut self.waiting, wants, findings);
        let (core, mut proposed) = (Arc::clone(&self.core), Vec::new());
        let has_commands = !self.acks.is_empty() || !findings.takes.is_empty();
        let shards = if has_commands && core.cluster.is_none() {
            core.store.data_shards()
        } else {
            Vec::new()
        };
        let together = Vec::from_iter(shards.iter().map(|it| it.gather()));
        let acks = self.acknowledge(subscription);
        for (partition, take) in std::mem::take(&mut findings.takes) {
            let Ok((shard, key)) = subscription.queue(partition) else { continue };
            let reply = core.propose(shard, Command::Queue(key, QueueCommand::Take(take)));
            proposed.push(async move { (partition, reply.await) });
        }
        drop(together);
        let subscription = subscription.clone();
        async move {
            let (mut leases, mut failure) = (Leases::new(), None);
            for (partition, reply) in join(join_all(proposed), acks).await.0 {
                match reply {
                    Ok(Reply::Queue(QueueReply::Leased { token, attempts })) => {
                        leases.insert(partition, (token, attempts.into()));
                    }
                    other => {
                        let void = || {
                            StoreError::Unavailable("an earlier lease could not be stored".into())
                                .into()
                        };
                        failure = failure.or(Some(other.err().unwrap_or_else(void)));
                    }
                }
            }
            (assignments.answer(&core, &subscription, leases), failure)
        }
    }
}
