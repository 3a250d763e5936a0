//! A channel's deliveries that the client has not settled, and their leases.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, future::join_all};
use mq_actors::DeliveryId;
use mq_gateway::amqp::OpenQueue;
use mq_model::{amqp::Reason, queue::Verdict};
use tokio::time::Instant;

use super::{Channel, Done, publishing::Mode};
use crate::failure::{Code, Outcome};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Settle {
    Ack,
    Requeue,
    Reject,
}

impl Settle {
    pub fn refusal(requeues: bool) -> Self {
        if requeues { Self::Requeue } else { Self::Reject }
    }

    fn verdict(self) -> Verdict {
        match self {
            Self::Ack => Verdict::Ack,
            Self::Requeue => requeue("it was requeued"),
            Self::Reject => Verdict::Reject { reason: Some(Reason::Rejected.as_str().into()) },
        }
    }
}

fn requeue(reason: &str) -> Verdict {
    Verdict::Nack { reason: Some(reason.into()), delay_ms: Some(0) }
}

/// A record that was read from a log has none.
pub type Lease = Option<(Arc<OpenQueue>, DeliveryId)>;

struct Delivered {
    lease: Lease,
    /// None, if it was fetched by `basic.get`.
    consumer: Option<u64>,
    at: Instant,
    extended_at: Instant,
}

/// Deliveries that the client has settled, and the broker not yet.
#[derive(Default)]
pub struct Marked {
    deliveries: Vec<(u64, Settle, Lease, Option<u64>)>,
    /// Whether all is stored. Otherwise the acks of running consumers are left to those.
    is_stored: bool,
}

/// Keeps their order within each queue and verdict.
fn by_queue<'a, T: Ord + Copy>(
    leases: impl Iterator<Item = (&'a Lease, T)>,
) -> impl Iterator<Item = (Arc<OpenQueue>, T, Vec<DeliveryId>)> {
    let mut groups = BTreeMap::<_, (_, Vec<_>)>::new();
    for ((queue, id), how) in leases.filter_map(|(lease, how)| Some((lease.as_ref()?, how))) {
        groups
            .entry((queue.subscription.def.id, how))
            .or_insert_with(|| (Arc::clone(queue), Vec::new()))
            .1
            .push(*id);
    }
    groups.into_iter().map(|((_, how), (queue, ids))| (queue, how, ids))
}

impl Marked {
    pub fn by_queue(&self) -> Vec<(Arc<OpenQueue>, Verdict, Vec<DeliveryId>)> {
        let leases = self.deliveries.iter().map(|(_, how, lease, _)| (lease, *how));
        by_queue(leases).map(|(queue, how, ids)| (queue, how.verdict(), ids)).collect()
    }

    pub fn stored(self) -> Self {
        Self { is_stored: true, ..self }
    }
}

async fn settle_all(groups: Vec<(Arc<OpenQueue>, Verdict, Vec<DeliveryId>)>) {
    let settle = |(queue, verdict, ids): (Arc<OpenQueue>, _, _)| {
        async move { queue.settle(verdict, ids).await }.boxed()
    };
    join_all(groups.into_iter().map(settle)).await;
}

#[derive(Default)]
pub struct Unacked {
    last_tag: u64,
    open: BTreeMap<u64, Delivered>,
    /// They keep their leases, and their places in the prefetch, until their verdicts are stored.
    settling: BTreeMap<u64, Delivered>,
    marked: Marked,
}

impl Unacked {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.settling.is_empty()
    }

    pub fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    pub fn add(&mut self, tag: u64, lease: Lease, consumer: Option<u64>, now: Instant) {
        self.open.insert(tag, Delivered { lease, consumer, at: now, extended_at: now });
    }

    /// With `is_multiple`, also all before `tag`, and with a tag of 0 all there are.
    pub fn mark(&mut self, tag: u64, is_multiple: bool, how: Settle) -> Outcome<()> {
        let last = if is_multiple && tag == 0 { u64::MAX } else { tag };
        if last != u64::MAX && !self.open.contains_key(&tag) || tag == u64::MAX {
            return Err(Code::PreconditionFailed.because(format!("unknown delivery tag {tag}")));
        }
        for (tag, it) in self.open.extract_if(if is_multiple { 0 } else { tag }..=last, |_, _| true)
        {
            self.marked.deliveries.push((tag, how, it.lease.clone(), it.consumer));
            self.settling.insert(tag, it);
        }
        Ok(())
    }

    pub fn take_marked(&mut self) -> Marked {
        std::mem::take(&mut self.marked)
    }

    pub fn unmark(&mut self, marked: Marked) {
        self.open.extend(
            marked.deliveries.iter().filter_map(|(tag, ..)| self.settling.remove_entry(tag)),
        );
    }

    /// For `basic.recover`, which no transaction holds back.
    pub fn take_open(&mut self) -> Marked {
        let earlier = self.take_marked();
        let _ = self.mark(0, true, Settle::Requeue);
        std::mem::replace(&mut self.marked, earlier)
    }

    /// Fails if a delivery has been held for longer than its queue allows.
    pub fn extend_leases(&mut self, now: Instant, channel: u16) -> Outcome<()> {
        let (mut due, mut times) = (Vec::new(), BTreeMap::new());
        for it in self.open.values_mut().chain(self.settling.values_mut()) {
            let Some((queue, _)) = &it.lease else { continue };
            let (lease, longest) =
                *times.entry(queue.subscription.def.id).or_insert_with(|| queue.lease_times());
            if now - it.at >= longest {
                let ms = longest.as_millis();
                let text = format!(
                    "delivery acknowledgement on channel {channel} timed out. Timeout value used: {ms} ms"
                );
                return Err(Code::PreconditionFailed.because(text));
            }
            if now - it.extended_at >= lease / 4 {
                it.extended_at = now;
                due.push(it.lease.clone());
            }
        }
        if !due.is_empty() {
            let groups = by_queue(due.iter().map(|it| (it, ())));
            tokio::spawn(settle_all(
                groups
                    .map(|(queue, (), ids)| (queue, Verdict::Extend { lease_ms: None }, ids))
                    .collect(),
            ));
        }
        Ok(())
    }

    pub async fn requeue_all(&mut self) {
        let all = self.open.values().chain(self.settling.values()).map(|it| (&it.lease, ()));
        let groups = by_queue(all)
            .map(|(queue, (), ids)| (queue, requeue("its channel was closed"), ids))
            .collect();
        *self = Self::default();
        settle_all(groups).await;
    }
}

impl Channel {
    /// Says whether there was anything to settle.
    pub(super) fn start_settling(&mut self) -> bool {
        if self.mode == Mode::Transaction || self.unacked.marked.deliveries.is_empty() {
            return false;
        }
        let marked = self.unacked.take_marked();
        self.settle(marked);
        true
    }

    /// A consumer stores its own acks, together with its next leases. For anything else the channel waits,
    /// so that a message that is requeued comes before those behind it.
    pub(super) fn settle(&mut self, marked: Marked) {
        let is_left_to_consumer = |(_, how, _, consumer): &(_, Settle, _, Option<u64>)| {
            *how == Settle::Ack && consumer.is_some_and(|it| self.consumers.has(it))
        };
        if marked.deliveries.iter().all(is_left_to_consumer) {
            return self.free(marked);
        }
        self.pending =
            Some(settle_all(marked.by_queue()).map(|()| Done::Settled(marked.stored())).boxed());
    }

    /// Gives their places in the prefetch back.
    pub(super) fn free(&mut self, Marked { deliveries, is_stored }: Marked) {
        for (tag, _, lease, consumer) in deliveries {
            self.unacked.settling.remove(&tag);
            if let Some(consumer) = consumer {
                self.consumers.free(consumer, lease.filter(|_| !is_stored).map(|(_, id)| id));
            }
        }
    }
}
