//! How many deliveries a consumer, or a whole channel, may have unacknowledged.
//!
//! RabbitMQ applies a consumer's prefetch only to consumers that start later. Here it also changes those that
//! are running, unless a new one starts at once and so shows that it was meant for that.

use std::time::Duration;

use amq_protocol::protocol::basic::Qos;
use tokio::time::Instant;

use super::{Channel, consumers::Running};
use crate::{
    failure::{Code, MethodId, Outcome},
    frames::method_id,
};

const QOS: MethodId = (60, 10);
const NEW_CONSUMER_WAIT: Duration = Duration::from_millis(250);

/// A limit of 0 is none.
#[derive(Default)]
pub struct Prefetch {
    of_consumer: u16,
    of_channel: u16,
    /// From then on `of_consumer` is that of the running consumers too. Until then it can only hold them back.
    settles_at: Option<Instant>,
    /// The channel's limit and its deliveries, when its consumers were last told.
    shared: (u16, u64),
}

/// The library leaves this field out.
pub fn check_size(method: &[u8]) -> Outcome<()> {
    match method_id(method) == QOS && method.get(4..8) != Some(&[0; 4]) {
        true => Err(Code::NotImplemented.because("prefetch_size!=0").during(QOS)),
        false => Ok(()),
    }
}

impl Prefetch {
    pub fn for_next_consumer(&self) -> u16 {
        self.of_consumer
    }

    pub fn settles_at(&self) -> Option<Instant> {
        self.settles_at
    }

    /// How many more `consumer` may be sent, if there is a limit. The channel's consumers have `unacked` in all.
    pub fn room(&self, consumer: &Running, unacked: u64) -> Option<u64> {
        let new = if self.settles_at.is_some() { self.of_consumer } else { 0 };
        let limits = [
            (consumer.prefetch, consumer.unacked),
            (new, consumer.unacked),
            (self.of_channel, unacked),
        ];
        let limits = limits.into_iter().filter(|(limit, _)| *limit > 0 && !consumer.is_no_ack);
        limits.map(|(limit, used)| u64::from(limit).saturating_sub(used)).min()
    }

    /// Whether the room that all consumers share has changed since the last call.
    pub fn take_shared_change(&mut self, unacked: u64) -> bool {
        let now = (self.of_channel, if self.of_channel == 0 { 0 } else { unacked });
        std::mem::replace(&mut self.shared, now) != now
    }
}

impl Channel {
    pub(super) fn set_prefetch(&mut self, Qos { prefetch_count, global }: Qos) {
        self.prefetch.of_channel = if global { prefetch_count } else { 0 };
        if !global {
            self.prefetch.of_consumer = prefetch_count;
            if !self.consumers.running.is_empty() {
                self.prefetch.settles_at.get_or_insert_with(|| Instant::now() + NEW_CONSUMER_WAIT);
                self.consumers.changed.extend(self.consumers.running.keys());
            }
        }
    }

    /// A new consumer is starting.
    pub(super) fn keep_running_prefetches(&mut self) {
        if self.prefetch.settles_at.take().is_some() {
            self.consumers.changed.extend(self.consumers.running.keys());
        }
    }

    pub(super) fn settle_prefetch(&mut self, now: Instant) {
        if self.prefetch.settles_at.take_if(|at| *at <= now).is_some() {
            self.consumers
                .running
                .values_mut()
                .for_each(|it| it.prefetch = self.prefetch.of_consumer);
            self.consumers.changed.extend(self.consumers.running.keys());
        }
    }
}
