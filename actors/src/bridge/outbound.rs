//! From a stream to an MQTT broker. The bridge is the worker of its own subscription, and acks what that broker has.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use mq_model::{
    Author, Bridge, FlowDef, Hop, MqttServer, Refusal, Schedule,
    queue::{Slot, Verdict},
};
use mq_mqtt::{Event, Message};
use mq_store::clock;
use tokio::time::Instant;

use super::{Link, Status, note_working, translate};
use crate::{
    Activity, Broker, BrokerError, Delivery, DeliveryId, ReadOptions, Subscription,
    memory::Direction,
};

const CONSUMER: &str = "bridge";
const BATCH_RECORDS: usize = 500;
const WAIT: Duration = Duration::from_secs(10);
/// An MQTT broker that has failed so many different records in a row takes none.
const FAILED_RECORDS: usize = 5;
/// Twice this is within the default lease.
const ACK_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct Outbound<'a> {
    pub broker: &'a Broker,
    pub def: &'a FlowDef,
    pub status: &'a Status,
    pub topic: &'a str,
    pub server: &'a MqttServer,
}

/// What has become of the deliveries of one receive.
type Verdicts = Vec<(DeliveryId, Verdict)>;

/// The records that have failed by themselves since the MQTT broker last took one, and why the last did.
#[derive(Default)]
pub(super) struct Failed {
    records: HashSet<(u32, Slot)>,
    cause: Option<Arc<str>>,
}

impl Failed {
    pub fn is_outage(&self) -> bool {
        self.records.len() >= FAILED_RECORDS
    }

    /// During an outage, it has failures given back without using an attempt.
    fn judge(&mut self, verdicts: &mut Verdicts) {
        if verdicts.iter().any(|it| it.1 == Verdict::Ack) {
            return *self = Self::default();
        }
        for (id, verdict) in verdicts {
            let Verdict::Nack { reason, .. } = verdict else { continue };
            self.records.extend((!self.is_outage()).then_some((id.partition, id.slot)));
            if self.is_outage() {
                (self.cause, *verdict) = (reason.take(), Verdict::Release);
            }
        }
    }
}

impl Outbound<'_> {
    pub async fn run(self, mut link: Link, failed: &mut Failed) -> Result<Infallible, String> {
        let share = self.broker.core().share_of(&self.def.tenant, self.def.maker);
        while !self.broker.is_stopping() {
            let subscription = self.subscription().await.map_err(|it| it.to_string())?;
            let options =
                ReadOptions::of_worker(BATCH_RECORDS, WAIT, share.reserve(Direction::Out));
            let deliveries = tokio::select! {
                biased;
                (_, received) = self.broker.receive(&subscription, CONSUMER, &[], &options) => received.map_err(|it| it.to_string())?,
                Err(cause) = link.next() => return Err(cause),
            };
            let (leased_at, mut unsent, mut outcome) = (Instant::now(), Verdicts::new(), Ok(()));
            // A record may be what made the MQTT broker hang up, so a retry goes by itself.
            for group in
                deliveries.chunk_by(|first, second| first.attempt == 1 && second.attempt == 1)
            {
                if outcome.is_err() || leased_at.elapsed() > ACK_DEADLINE {
                    unsent.extend(group.iter().map(|it| (it.id, Verdict::Release)));
                    continue;
                }
                let mut verdicts = Verdicts::new();
                outcome = self.send(&mut link, (&subscription, group), &mut verdicts).await;
                if outcome.is_ok() || group.len() == 1 {
                    failed.judge(&mut verdicts);
                }
                self.settle(&subscription, verdicts).await;
            }
            self.settle(&subscription, unsent).await;
            outcome?;
            match failed.cause.as_ref().filter(|_| !deliveries.is_empty()) {
                Some(cause) => return Err(cause.to_string()),
                None => note_working(self.status),
            }
        }
        Err("the broker is stopping".into())
    }

    /// It is made again if its stream has been.
    async fn subscription(&self) -> Result<Subscription, BrokerError> {
        let (broker, def) = (self.broker, self.def);
        let (stream, name) =
            (broker.stream(&def.stream(&def.routes.source))?, Bridge::subscription(&def.name)?);
        if !stream.upstream().is_empty() {
            return Err(Refusal::Replica(stream.name.name.clone()).into());
        }
        if let Ok(subscription) = broker.subscription(stream.clone(), &name) {
            return Ok(subscription);
        }
        let activity = Activity::of_broker(
            "subscription.put",
            Some(&def.tenant),
            format!("subscription:{}/{name}", stream.name),
        );
        let by = Author {
            event: activity.to_entry(clock::now(), &serde_json::json!({})),
            ..Author::default()
        };
        Ok(broker.subscriptions().put(&stream, &name, Bridge::queue_settings(false), by).await?.1)
    }

    fn to_message(
        &self,
        subscription: &Subscription,
        Delivery { id, record: stored, .. }: &Delivery,
    ) -> Result<Message, Refusal> {
        let record = stored.content();
        let origin = id.slot.is_redriven().then(|| Hop::all_of(&record).pop()).flatten();
        let given = subscription
            .stream
            .id_seed
            .message_id(id.partition, origin.map_or(stored.offset, |it| it.offset))
            .to_string();
        let sending = translate::Sending {
            topic: self.topic,
            sender: &self.server.client_id,
            message_id: record.message_id.unwrap_or(&given),
            expires_at: Schedule::of(&record, stored.offset, stored.time)
                .expires_at
                .filter(|_| !id.slot.is_redriven()),
            now: clock::now(),
        };
        translate::to_message(&record, &sending)
    }

    /// Sends `group`, and gives each of it a verdict.
    async fn send(
        &self,
        link: &mut Link,
        (subscription, group): (&Subscription, &[Delivery]),
        verdicts: &mut Verdicts,
    ) -> Result<(), String> {
        let (mut unsent, mut unacked) = (VecDeque::new(), HashMap::new());
        for delivery in group {
            match self.to_message(subscription, delivery) {
                Ok(message) => {
                    link.client.publish(message);
                    unsent.push_back(delivery.id);
                }
                Err(refusal) => verdicts.push((
                    delivery.id,
                    Verdict::Reject { reason: Some(refusal.to_string().into()) },
                )),
            }
        }
        let acked = async {
            while !unsent.is_empty() || !unacked.is_empty() {
                match link.next().await?.0 {
                    Event::Sent(packet_id) => {
                        unacked.extend(unsent.pop_front().map(|it| (packet_id, it)))
                    }
                    Event::Acked(packet_id, refusal) => {
                        let reason =
                            refusal.map(|it| format!("the MQTT broker refused it: {it}").into());
                        let verdict = reason.map_or(Verdict::Ack, |it| Verdict::Nack {
                            reason: Some(it),
                            delay_ms: None,
                        });
                        verdicts.extend(unacked.remove(&packet_id).map(|it| (it, verdict)));
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        let outcome: Result<(), String> = tokio::time::timeout(ACK_DEADLINE, acked)
            .await
            .unwrap_or_else(|_| Err("the MQTT broker did not acknowledge in time".into()));
        let failed =
            Verdict::Nack { reason: outcome.clone().err().map(Into::into), delay_ms: Some(0) };
        verdicts
            .extend(unsent.into_iter().chain(unacked.into_values()).map(|it| (it, failed.clone())));
        outcome
    }

    /// If it fails, the leases run out.
    async fn settle(&self, subscription: &Subscription, verdicts: Verdicts) {
        self.status.lock().messages +=
            verdicts.iter().filter(|it| it.1 == Verdict::Ack).count() as u64;
        for alike in verdicts.chunk_by(|first, second| first.1 == second.1) {
            let ids = Vec::from_iter(alike.iter().map(|it| it.0));
            self.broker.settle(subscription, &alike[0].1, &ids).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use mq_model::Offset;

    use super::*;

    #[test]
    fn from_the_fifth_record_that_fails_in_a_row_none_uses_an_attempt() {
        let (mut failed, nack) =
            (Failed::default(), Verdict::Nack { reason: Some("no".into()), delay_ms: None });
        let mut judge = |offset, verdict: &Verdict| {
            let id = DeliveryId {
                partition: 0,
                slot: Slot::in_stream(Offset(offset)),
                token: 1,
                subscription: Default::default(),
            };
            let mut verdicts = vec![(id, verdict.clone())];
            failed.judge(&mut verdicts);
            verdicts[0].1 == Verdict::Release
        };
        assert_eq!(
            [0, 0, 1, 2, 3, 4, 0].map(|it| u8::from(judge(it, &nack))),
            [0, 0, 0, 0, 0, 1, 1]
        );
        assert_eq!([judge(5, &Verdict::Ack), judge(6, &nack)], [false; 2]);
    }
}
