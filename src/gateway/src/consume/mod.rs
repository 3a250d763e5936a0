//! Leasing a subscription's records to a worker, and settling them.

mod in_order;
mod session;

use std::{fmt, sync::Arc};

use mq_actors::{
    BrokerError, Delivery, DeliveryId, ReadOptions, Settled, StoreError, Subscription,
};
use mq_api::{ErrorCode, SettleResponse, build};
use mq_model::{
    Refusal, limits,
    queue::{Slot, Verdict},
};

pub use self::session::{ConsumeSession, Event};
use crate::{Caller, Error};

/// A delivery's id as workers see it.
pub struct IdText(pub DeliveryId);

impl fmt::Display for IdText {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeliveryId { subscription, partition, slot, token } = self.0;
        let mut number = itoa::Buffer::new();
        formatter.write_str(number.format(subscription))?;
        [partition.into(), slot.0, token].into_iter().try_for_each(|it: u64| {
            formatter.write_str("-").and_then(|()| formatter.write_str(number.format(it)))
        })
    }
}

/// Text that is no delivery id becomes one that was never given, and so is stale like any other.
fn parse_id(text: &str) -> DeliveryId {
    let parse = || {
        let mut numbers = text.splitn(4, '-').map(|number| number.parse::<u64>().ok());
        let mut next = || numbers.next().flatten();
        Some(DeliveryId {
            subscription: next()?,
            partition: next()?.try_into().ok()?,
            slot: Slot(next()?),
            token: next()?,
        })
    };
    parse().unwrap_or(DeliveryId { subscription: u64::MAX, partition: 0, slot: Slot(0), token: 0 })
}

/// What a worker says of some of its deliveries.
pub struct Settlement {
    verdict: Verdict,
    ids: Vec<DeliveryId>,
    /// The ids as they were given, if they were given as text.
    texts: Vec<String>,
}

impl Settlement {
    pub fn new(mut verdict: Verdict, texts: Vec<String>) -> Result<Self, Refusal> {
        if texts.len() > limits::BATCH_RECORDS {
            let most = limits::BATCH_RECORDS;
            return Err(Refusal::TooLarge(format!(
                "a request takes at most {most} delivery ids; split it"
            )));
        }
        match &mut verdict {
            Verdict::Extend { lease_ms: Some(ms) } => {
                Refusal::check_range("lease_ms", *ms, 1..=limits::LEASE_MS)?
            }
            // A worker's reason may be a whole stack trace, and a nack should not fail for that.
            Verdict::Nack { reason: Some(text), .. } | Verdict::Reject { reason: Some(text) } => {
                *text = Arc::from(&text[..text.floor_char_boundary(limits::LABEL_BYTES as usize)]);
            }
            _ => {}
        }
        Ok(Self { verdict, ids: texts.iter().map(|text| parse_id(text)).collect(), texts })
    }

    pub(crate) fn of(verdict: Verdict, ids: Vec<DeliveryId>) -> Self {
        Self { verdict, ids, texts: Vec::new() }
    }

    fn take_text(&mut self, index: usize) -> String {
        self.texts
            .get_mut(index)
            .map_or_else(|| IdText(self.ids[index]).to_string(), std::mem::take)
    }

    fn answer(
        mut self,
        caller: &Caller,
        subscription: &Subscription,
        mut settled: Settled,
    ) -> Result<SettleResponse, Error> {
        if let Some((failed, error)) = settled.failed {
            let others = match failed.len() - 1 {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let what = format!("the change to delivery {}{others}", self.take_text(failed[0]));
            return Err(not_stored(subscription, &what, error));
        }
        settled.stale.sort_unstable();
        let stale = Vec::from_iter(settled.stale.into_iter().map(|it| self.take_text(it)));
        let accepted = (self.ids.len() - stale.len()) as u64;
        Ok(build!(SettleResponse { accepted: self.count(caller, accepted), stale }))
    }

    pub(crate) fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    pub(crate) fn ids(&self) -> &[DeliveryId] {
        &self.ids
    }

    /// Counts so many of its deliveries as the caller's traffic, and gives that number.
    pub(crate) fn count(&self, caller: &Caller, accepted: u64) -> u64 {
        let action = match self.verdict {
            Verdict::Ack => "delivery.ack",
            Verdict::Nack { .. } => "delivery.nack",
            Verdict::Extend { .. } => "delivery.extend",
            Verdict::Release => "delivery.release",
            Verdict::Reject { .. } => "delivery.reject",
        };
        caller.count_as(action, accepted, 0);
        accepted
    }
}

/// The error for a change to a queue that failed. `what` names the change.
pub fn not_stored(
    Subscription { stream, def }: &Subscription,
    what: &str,
    error: BrokerError,
) -> Error {
    let (outcome, cause) = match error {
        BrokerError::Store(StoreError::OutcomeUnknown(cause)) => {
            ("may or may not have stored", cause)
        }
        BrokerError::Store(StoreError::Unavailable(cause)) => ("could not store", cause),
        other => return other.into(),
    };
    let message = format!(
        "subscription '{}' of stream '{}' {outcome} {what}, which can be tried again: {cause}",
        def.name, stream.name
    );
    Error::new(ErrorCode::QueuePersistenceError, message)
}

pub struct Leased {
    pub deliveries: Vec<Delivery>,
    pub lease_ms: u64,
    /// Whether the subscription is paused, which is then why there are no deliveries.
    pub is_paused: bool,
}

impl Caller {
    pub async fn settle(
        &self,
        subscription: &Subscription,
        settlement: Settlement,
    ) -> Result<SettleResponse, Error> {
        let settled =
            self.gateway.broker.settle(subscription, &settlement.verdict, &settlement.ids).await;
        settlement.answer(self, subscription, settled)
    }

    /// Acknowledges `acks` and leases records with one sync. If the acks fail, nothing is leased.
    pub async fn receive(
        &self,
        subscription: &Subscription,
        consumer: &str,
        acks: Settlement,
        options: &ReadOptions,
    ) -> Result<(SettleResponse, Result<Leased, Error>), Error> {
        debug_assert_eq!(acks.verdict, Verdict::Ack);
        if subscription.stream.queue.is_some() {
            // If this fails, the next call tries again.
            let _ = Box::pin(self.touch(&subscription.stream)).await;
        }
        let broker = &self.gateway.broker;
        let (settled, received) = broker.receive(subscription, consumer, &acks.ids, options).await;
        let acks = acks.answer(self, subscription, settled)?;
        let leased = received.map(|deliveries| {
            self.has_read(deliveries.iter().map(|delivery| &delivery.record));
            // The settings may have changed during the wait, before or after the leases were given.
            let latest =
                broker.subscription(Arc::clone(&subscription.stream), &subscription.def.name).ok();
            let configs = latest.iter().chain([subscription]).map(|it| &it.def.config);
            Leased {
                lease_ms: configs
                    .map(|it| it.lease_ms.min(it.max_processing_ms))
                    .fold(u64::MAX, Ord::min),
                is_paused: deliveries.is_empty()
                    && latest.is_some_and(|it| it.def.control.is_paused),
                deliveries,
            }
        });
        Ok((acks, leased.map_err(|error| not_stored(subscription, "new deliveries", error))))
    }
}
