//! Taking single messages from a queue, and settling deliveries.

use std::{sync::Arc, time::Duration};

use mq_actors::{Delivery, DeliveryId, Subscription, memory::Reservation};
use mq_model::{
    StreamDef,
    amqp::{QueueDef, QueueKind, TIMEOUT_MARGIN_MS, Table},
    limits,
    queue::Verdict,
};
use tracing::Instrument;

use super::AmqpClient;
use crate::{Caller, Error, consume::Settlement};

const SETTLE_TRIES: u32 = 10;
const SETTLE_PAUSE: Duration = Duration::from_millis(300);

/// A queue, and a caller who may consume from it.
#[derive(Clone)]
pub struct OpenQueue {
    pub(super) caller: Caller,
    pub subscription: Subscription,
}

impl AmqpClient {
    /// The stream that is this queue, unless it is another connection's.
    pub fn queue(&self, caller: &Caller, name: &str) -> Result<Arc<StreamDef>, Error> {
        let stream = caller.queue(name)?;
        Ok(stream.check_owner(Some(self.id)).map(|()| stream)?)
    }

    /// As [`Self::queue`], for a passive declare, which counts as a use.
    pub async fn find_queue(&self, caller: &Caller, name: &str) -> Result<Arc<StreamDef>, Error> {
        let stream = self.queue(caller, name)?;
        caller.touch(&stream).await.map(|()| stream)
    }

    /// A stream that is no queue yet is declared as one, which takes `manage`. Gives `None` for one whose type is `stream`.
    pub async fn open_queue(
        &self,
        caller: &Caller,
        mut stream: Arc<StreamDef>,
    ) -> Result<Option<OpenQueue>, Error> {
        if stream.queue_settings().is_some_and(|it| it.kind == QueueKind::Stream) {
            return Ok(None);
        }
        if self.broker().amqp().subscription(&stream).is_none() {
            stream =
                caller.declare_queue(QueueDef::new(stream.queue_name(), Table::new())?).await?.1;
        }
        let subscription = self.broker().subscription(stream, &mq_model::amqp::subscription())?;
        Ok(Some(OpenQueue { caller: caller.clone(), subscription }))
    }

    /// Leases the next message, if there is one. Also gives how many are ready after it.
    pub async fn get(
        &self,
        queue: &OpenQueue,
    ) -> Result<Option<(Delivery, u64, Reservation)>, Error> {
        let OpenQueue { caller, subscription } = queue;
        caller.wait_to_read().await;
        caller.catch_up().await?;
        let (options, no_acks) =
            (caller.read_options(1, Duration::ZERO)?, Settlement::of(Verdict::Ack, Vec::new()));
        let holder = self.id.lease_holder(self.next_number(), "get");
        let Some(delivery) = caller
            .receive(subscription, &holder, no_acks, &options)
            .instrument(caller.span())
            .await?
            .1?
            .deliveries
            .pop()
        else {
            return Ok(None);
        };
        // The message is leased, and must not be lost for want of a count.
        let (ready, _) = self.broker().amqp().length(subscription).await.unwrap_or_default();
        Ok(Some((delivery, ready, options.memory)))
    }
}

impl OpenQueue {
    /// Whatever fails here comes again when its lease runs out.
    pub async fn settle(&self, verdict: Verdict, ids: Vec<DeliveryId>) {
        for ids in ids.chunks(limits::BATCH_RECORDS) {
            for _ in 0..SETTLE_TRIES {
                let settlement = Settlement::of(verdict.clone(), ids.into());
                let subscription = self.subscription.refreshed(self.caller.broker());
                if self.caller.catch_up().await.is_ok()
                    && self.caller.settle(&subscription, settlement).await.is_ok()
                {
                    break;
                }
                tokio::time::sleep(SETTLE_PAUSE).await;
            }
        }
        if !ids.is_empty() && matches!(verdict, Verdict::Nack { .. } | Verdict::Release) {
            self.caller.broker().amqp().enforce_limit(&self.subscription.stream).await;
        }
    }

    /// How long a lease lasts, and how long it can be kept by extending it.
    pub fn lease_times(&self) -> (Duration, Duration) {
        let config = &self.subscription.refreshed(self.caller.broker()).def.config;
        let longest_ms = config.max_processing_ms.saturating_sub(TIMEOUT_MARGIN_MS);
        (Duration::from_millis(config.lease_ms), Duration::from_millis(longest_ms))
    }
}
