//! Sending messages to the client: to its consumers, and for `basic.get`.

use std::sync::Arc;

use amq_protocol::{protocol::basic::Get, types::ShortString};
use mq_actors::{Delivery, StoredRecord};
use mq_gateway::{Policy, amqp::Fetched, operations::RECEIVE};
use mq_model::{
    StreamDef,
    amqp::{Outgoing, QueueKind, Value},
    queue::Verdict,
};
use tokio::time::Instant;

use super::{Channel, pump};
use crate::{
    failure::{Code, Outcome},
    output::{Address, Frames, method},
};

static GET: Policy = RECEIVE.at("basic.get");

/// About what the frames of a delivery have beyond its record.
const FRAMING_BYTES: usize = 96;

/// `announce` writes the method that comes first.
fn write_message(
    frames: &mut Frames,
    (stream, partition, record): (&StreamDef, u32, &StoredRecord),
    extra: Option<(&str, Value)>,
    announce: impl FnOnce(&mut Frames, Address<'_>),
) {
    let message = Outgoing::new(record.content(), stream.queue_name());
    announce(frames, Address { exchange: message.exchange(), routing_key: message.routing_key() });
    let given_id = || stream.id_seed.message_id(partition, record.offset).to_string();
    frames.content(
        |out| message.write_properties((record.time, given_id), extra, out),
        message.body(),
    );
}

fn delivery_count(stream: &StreamDef, delivery: &Delivery) -> Option<(&'static str, Value)> {
    let is_counted = delivery.attempt > 1
        && stream.queue_settings().is_some_and(|it| it.kind == QueueKind::Quorum);
    is_counted.then(|| ("x-delivery-count", Value::Integer(i64::from(delivery.attempt) - 1)))
}

fn is_redelivered(delivery: &Delivery) -> bool {
    delivery.attempt > 1 || delivery.id.slot.is_redriven()
}

impl Channel {
    pub(super) fn deliver(&mut self, number: u64, fetched: Fetched) {
        let (mut frames, now, all) = (self.frames(), Instant::now(), &mut self.consumers);
        let Some(consumer) = all.running.get_mut(&number) else { return };
        let (room, tag) = (self.prefetch.room(consumer, all.unacked), Arc::clone(&consumer.tag));
        consumer.fetched += pump::count(&fetched) as u64;
        all.changed.insert(number);
        let mut note = |lease| {
            let delivery_tag = self.unacked.next_tag();
            if !consumer.is_no_ack {
                self.unacked.add(delivery_tag, lease, Some(number), now);
                (consumer.unacked, all.unacked) = (consumer.unacked + 1, all.unacked + 1);
            }
            delivery_tag
        };
        let memory = match (fetched, &consumer.stream) {
            (Fetched::Leased(mut deliveries, memory), Some(stream)) => {
                let count =
                    room.map_or(deliveries.len(), |room| deliveries.len().min(room as usize));
                consumer.order.surplus.extend(deliveries.drain(count..).map(|it| it.id));
                frames.bytes.reserve(
                    deliveries
                        .iter()
                        .map(|it| it.record.stored_bytes() as usize + FRAMING_BYTES)
                        .sum(),
                );
                for it in &deliveries {
                    let delivery_tag = note(consumer.queue.clone().map(|queue| (queue, it.id)));
                    write_message(
                        &mut frames,
                        (stream, it.id.partition, &it.record),
                        delivery_count(stream, it),
                        |frames, address| {
                            frames.deliver((&tag, delivery_tag, is_redelivered(it)), address)
                        },
                    );
                }
                consumer
                    .order
                    .acks
                    .extend(deliveries.iter().map(|it| it.id).filter(|_| consumer.is_no_ack));
                memory
            }
            (Fetched::Read(records, memory), Some(stream)) => {
                for record in &records {
                    let (delivery_tag, offset) =
                        (note(None), Value::Integer(record.offset.0.cast_signed()));
                    write_message(
                        &mut frames,
                        (stream, 0, record),
                        Some(("x-stream-offset", offset)),
                        |frames, address| frames.deliver((&tag, delivery_tag, false), address),
                    );
                }
                memory
            }
            (Fetched::Reply(message), _) => {
                frames.deliver(
                    (&tag, note(None), false),
                    Address { exchange: "", routing_key: &message.routing_key },
                );
                frames.content(|out| out.extend_from_slice(&message.properties), &message.body);
                return self.emit_frames(frames);
            }
            (_, None) => return,
        };
        if !frames.bytes.is_empty() {
            self.emit(memory.hold(frames.bytes));
        }
    }

    pub(super) async fn get(&mut self, asked: Get) -> Outcome<()> {
        let (client, name) = (&self.shared.client, &*self.queue_name(&asked.queue)?);
        let caller = client.enter(&GET, "stream", name).await?;
        let Some(queue) = client.open_queue(&caller, client.queue(&caller, name)?).await? else {
            return Err(Code::NotImplemented
                .because(format!("basic.get not supported by stream queue '{name}'")));
        };
        let Some((delivery, ready, memory)) = client.get(&queue).await? else {
            self.send(&method!(Basic, basic, GetEmpty {}));
            return Ok(());
        };
        let (mut frames, delivery_tag, stream) =
            (self.frames(), self.unacked.next_tag(), &*queue.subscription.stream);
        write_message(
            &mut frames,
            (stream, delivery.id.partition, &delivery.record),
            delivery_count(stream, &delivery),
            |frames, address| {
                frames.method(&method!(
                    Basic,
                    basic,
                    GetOk {
                        delivery_tag,
                        redelivered: is_redelivered(&delivery),
                        exchange: ShortString::truncated(address.exchange),
                        routing_key: ShortString::truncated(address.routing_key),
                        message_count: ready.try_into().unwrap_or(u32::MAX),
                    }
                ))
            },
        );
        self.emit(memory.hold(frames.bytes));
        match asked.no_ack {
            true => queue.settle(Verdict::Ack, vec![delivery.id]).await,
            false => self.unacked.add(
                delivery_tag,
                Some((queue.into(), delivery.id)),
                None,
                Instant::now(),
            ),
        }
        Ok(())
    }
}
