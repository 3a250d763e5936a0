//! Dealing the records that were found to those who wait, and answering them after the commit.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use mq_model::queue::{Slot, Verdict};

use super::{
    Delivery, DeliveryId, Subscription, Waiter,
    search::{Candidate, Findings},
};
use crate::core::Core;

static ANSWERS: AtomicU64 = AtomicU64::new(0);

/// By partition: the token of a commit's leases, and each slot with its attempt, in the order dealt.
pub(super) type Leases = BTreeMap<u32, (u64, VecDeque<(Slot, u32)>)>;

/// Waiters, each with the records that are being leased to it.
#[derive(Default)]
pub(super) struct Assignments(Vec<(Waiter, Vec<Candidate>)>);

impl Assignments {
    /// Deals out the candidates, and adds the leases to the takes. `wants` are those of the first
    /// waiters. Whoever gets a record is taken out of both.
    pub fn deal(
        subscription: &Subscription,
        waiting: &mut VecDeque<Waiter>,
        wants: &mut Vec<usize>,
        findings: &mut Findings,
    ) -> Self {
        let takes_turns = subscription.queue_def().is_some();
        let shares = match takes_turns {
            true => even_shares(waiting, wants, findings.candidates.len()),
            false => wants.clone(),
        };
        let mut candidates = std::mem::take(&mut findings.candidates).into_iter().peekable();
        let (mut assignments, mut index) = (Vec::<(Waiter, _)>::new(), 0);
        for share in shares {
            if share == 0 || candidates.peek().is_none() {
                index += 1;
                continue;
            }
            let Some(waiter) = waiting.remove(index) else { break };
            wants.remove(index);
            let hand = Vec::from_iter(candidates.by_ref().take(share));
            let bytes: u64 = hand.iter().map(|it| it.record.stored_bytes()).sum();
            waiter.0.memory.resize(2 * bytes as usize);
            for run in hand.chunk_by(|first, second| first.partition == second.partition) {
                let slots = run.iter().map(|candidate| candidate.slot).collect();
                let take = findings.takes.entry(run[0].partition).or_default();
                take.leases.push((Arc::clone(&waiter.0.consumer), slots));
            }
            assignments.push((waiter, hand));
        }
        if takes_turns {
            // A consumer may have a second request, which must not come before the others' turns.
            let was_served = |waiter: &Waiter| {
                assignments.iter().any(|(it, _)| it.0.consumer == waiter.0.consumer)
            };
            let mut rest = Vec::from_iter(waiting.drain(..wants.len()).zip(wants.drain(..)));
            rest.sort_by_cached_key(|(waiter, _)| was_served(waiter));
            wants.extend(rest.iter().map(|(_, want)| *want));
            rest.into_iter().rev().for_each(|(waiter, _)| waiting.push_front(waiter));
        }
        Self(assignments)
    }

    pub fn records(&self) -> usize {
        self.0.iter().map(|(_, hand)| hand.len()).sum()
    }

    /// Answers each waiter of whose records any was leased, and gives the others.
    pub fn answer(
        self,
        core: &Core,
        subscription: &Subscription,
        mut leases: Leases,
    ) -> Vec<Waiter> {
        let mut unserved = Vec::new();
        for (waiter, hand) in self.0 {
            let mut deliveries = Vec::with_capacity(hand.len());
            let sequence = ANSWERS.fetch_add(1, Relaxed);
            deliveries.extend(hand.into_iter().filter_map(
                |Candidate { partition, slot, record, .. }| {
                    let (token, attempts) = leases.get_mut(&partition)?;
                    let (_, attempt) = attempts.pop_front_if(|(leased, _)| *leased == slot)?;
                    let id = DeliveryId {
                        subscription: subscription.def.number,
                        partition,
                        slot,
                        token: *token,
                    };
                    Some(Delivery { id, attempt, record, sequence })
                },
            ));
            if deliveries.is_empty() {
                waiter.0.memory.resize(0);
                unserved.push(waiter);
            } else if let Err(Ok(unwanted)) = waiter.0.answer.send(Ok(deliveries)) {
                // The worker hung up. If this fails too, the leases run out.
                let ids = Vec::from_iter(unwanted.iter().map(|delivery| delivery.id));
                drop(core.settle(subscription, &Verdict::Release, &ids));
            }
        }
        unserved
    }
}

/// Shares `records` among the consumers of the first waiters, as RabbitMQ's round robin would.
fn even_shares(waiting: &VecDeque<Waiter>, wants: &[usize], mut records: usize) -> Vec<usize> {
    let mut shares = vec![0; wants.len()];
    loop {
        let mut seen = HashSet::new();
        let is_next = |index: &usize| {
            shares[*index] < wants[*index] && seen.insert(&waiting[*index].0.consumer)
        };
        let open = Vec::from_iter((0..wants.len()).filter(is_next));
        if open.is_empty() || records == 0 {
            return shares;
        }
        let each = (records / open.len()).max(1);
        for index in open {
            let more = each.min(wants[index] - shares[index]).min(records);
            (shares[index], records) = (shares[index] + more, records - more);
        }
    }
}
