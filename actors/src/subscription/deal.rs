//! The steps of a dispatch: how much each waiter may have, the search, and the leases.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{join, join_all};
use mq_model::{
    Command, Reply, limits,
    queue::{QueueCommand, QueueReply, Verdict},
};
use mq_store::{Shard, StoreError};
use tokio::sync::oneshot;

use super::{
    Delivery, DeliveryId, Request, Subscription, SubscriptionActor,
    search::{Candidate, Findings, Search},
};
use crate::{BrokerError, supervision::Permit};

/// A dispatch serves at most this many, so that its cost does not grow with all who wait.
const WAITERS_AT_ONCE: usize = 128;
const QUICK_SEARCH: Duration = Duration::from_millis(1);

impl SubscriptionActor {
    /// How many records each of the first waiters may have.
    pub(super) fn wants(&self, subscription: &Subscription) -> Vec<usize> {
        let (config, ahead) = (&subscription.def.config, self.ahead.records());
        let in_flight: u32 =
            self.queues(subscription, |queue| queue.entries().in_flight()).iter().sum();
        let mut room =
            config.max_in_flight.saturating_sub(in_flight + ahead as u32).min(limits::PAGE_RECORDS)
                as usize;
        room = room.min(self.core.throttles.room(subscription.def.id.0, subscription.def.control));
        let (mut held, mut places) = (HashMap::new(), WAITERS_AT_ONCE);
        let want = |(request, _): &(Request, Permit)| {
            let leased = || {
                self.queues(subscription, |queue| {
                    queue.entries().leased_to(&request.consumer) as usize
                })
                .iter()
                .sum::<usize>()
                    + ahead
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

    /// With no `wants`, it only passes what nobody will get.
    pub(super) async fn search(
        &mut self,
        subscription: &Subscription,
        wants: &[usize],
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
            self.windows.clear();
        }
        loop {
            let search = Search {
                subscription: subscription.clone(),
                max_records: wants.iter().sum(),
                max_bytes,
            };
            // Handing the runtime's work to another thread costs more than a search of what is cached.
            // After a slow one, or if the next might wait for the archive, that is worth it.
            let (started, is_quick) =
                (Instant::now(), self.last_search < QUICK_SEARCH && !self.core.store.has_archive());
            let mut run = || search.run(&self.core, &self.ahead.cursors, &mut self.windows);
            let findings = if is_quick { run() } else { tokio::task::block_in_place(run) }?;
            self.last_search = started.elapsed();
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

    /// Serves all waiters without waiting for the commit, if there are new records for all.
    pub(super) fn lease_ahead(
        &mut self,
        subscription: &Subscription,
        wants: &[usize],
        mut findings: Findings,
    ) {
        self.ahead.note(&findings);
        let commit = self.lease(subscription, wants, &mut findings);
        self.ahead.add(wants.iter().sum(), async {
            let (unserved, failure) = commit.await;
            let is_complete = unserved.is_empty() && failure.is_none();
            for (request, _) in unserved {
                let _ = request.answer.send(failure.clone().map_or(Ok(Vec::new()), Err));
            }
            is_complete
        });
    }

    /// Those who get nothing go on waiting.
    pub(super) async fn lease_now(
        &mut self,
        subscription: &Subscription,
        wants: &[usize],
        findings: &mut Findings,
    ) -> Result<(), BrokerError> {
        let (unserved, failure) = self.lease(subscription, wants, findings).await;
        unserved.into_iter().rev().for_each(|waiter| self.waiting.push_front(waiter));
        failure.map_or(Ok(()), Err)
    }

    /// Deals out the candidates, and proposes that with the acks. The future answers each waiter
    /// that got any, and gives the others.
    fn lease(
        &mut self,
        subscription: &Subscription,
        wants: &[usize],
        findings: &mut Findings,
    ) -> impl Future<Output = (Vec<(Request, Permit)>, Option<BrokerError>)> + use<> {
        self.core.throttles.charge(
            subscription.def.id.0,
            subscription.def.control,
            findings.candidates.len(),
        );
        let mut candidates = std::mem::take(&mut findings.candidates).into_iter();
        let mut hands: Vec<Vec<Candidate>> = Vec::new();
        for (want, (request, _)) in wants.iter().zip(&self.waiting) {
            let hand: Vec<_> = candidates.by_ref().take(*want).collect();
            let bytes: u64 = hand.iter().map(|it| it.record.stored_bytes()).sum();
            request.memory.resize(2 * bytes as usize);
            for run in hand.chunk_by(|first, second| first.partition == second.partition) {
                let slots = run.iter().map(|candidate| candidate.slot).collect();
                findings
                    .takes
                    .entry(run[0].partition)
                    .or_default()
                    .leases
                    .push((Arc::clone(&request.consumer), slots));
            }
            hands.push(hand);
        }
        let (core, mut proposed) = (Arc::clone(&self.core), Vec::new());
        let together: Vec<_> = core.store.data_shards().iter().map(Shard::gather).collect();
        let acks = self.acknowledge(subscription);
        for (partition, take) in std::mem::take(&mut findings.takes) {
            let Ok((shard, key)) = subscription.queue(partition) else { continue };
            let reply = core.propose(shard, Command::Queue(key, QueueCommand::Take(take)));
            proposed.push(async move { (partition, reply.await) });
        }
        drop(together);
        let (subscription, waiters): (_, Vec<_>) =
            (subscription.clone(), self.waiting.drain(..wants.len()).collect());
        async move {
            // Each partition's leases come back in the order in which they were dealt.
            let (mut leased, mut failure) = (BTreeMap::new(), None);
            for (partition, reply) in join(join_all(proposed), acks).await.0 {
                match reply {
                    Ok(Reply::Queue(QueueReply::Leased { token, attempts })) => {
                        leased.insert(partition, (token, VecDeque::from(attempts)));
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
            let mut unserved = Vec::new();
            for (hand, waiter) in hands.into_iter().zip(waiters) {
                let deliver = |Candidate { partition, slot, record, .. }| {
                    let (token, attempts) = leased.get_mut(&partition)?;
                    let (token, (_, attempt)) =
                        (*token, attempts.pop_front_if(|(leased, _)| *leased == slot)?);
                    Some(Delivery {
                        id: DeliveryId {
                            subscription: subscription.def.number,
                            partition,
                            slot,
                            token,
                        },
                        attempt,
                        record,
                    })
                };
                let deliveries: Vec<_> = hand.into_iter().filter_map(deliver).collect();
                if deliveries.is_empty() {
                    unserved.push(waiter);
                } else if let Err(Ok(unwanted)) = waiter.0.answer.send(Ok(deliveries)) {
                    // The worker hung up. If this fails too, the leases run out.
                    let ids: Vec<_> = unwanted.iter().map(|delivery| delivery.id).collect();
                    drop(core.settle(&subscription, &Verdict::Release, &ids));
                }
            }
            (unserved, failure)
        }
    }
}
