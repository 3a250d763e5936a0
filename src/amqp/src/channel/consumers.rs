//! Starting and ending a channel's consumers, and giving them their credit.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use amq_protocol::{protocol::basic::Consume, types::ShortString};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::future::{BoxFuture, join_all};
use mq_actors::{DeliveryId, Start, clock};
use mq_gateway::{
    Error, Policy,
    amqp::{Consumer, OpenQueue, REPLY_TO},
    operations::RECEIVE,
};
use mq_model::{
    Offset, StreamDef, Timestamp,
    amqp::{QueueKind, Table, Value, parse_age},
    queue::Verdict,
};
use tokio::{sync::mpsc, task::JoinHandle};

use super::{
    Channel,
    pump::{self, Event, Order},
};
use crate::{
    failure::{Code, Failure, Outcome},
    frames::to_table,
    output::method,
};

static CONSUME: Policy = RECEIVE.at("basic.consume");

/// A consumer without a prefetch fetches this many at a time.
const WINDOW: u64 = 2000;
const STREAM_OFFSET: &str = "x-stream-offset";

pub struct Running {
    pub tag: Arc<str>,
    /// None for direct replies.
    pub stream: Option<Arc<StreamDef>>,
    /// None for a log as well.
    pub queue: Option<Arc<OpenQueue>>,
    pub is_no_ack: bool,
    /// 0 is no limit.
    pub prefetch: u16,
    pub unacked: u64,
    /// How many its task has handed over.
    pub fetched: u64,
    pub order: Order,
    sent_limit: u64,
    orders: mpsc::UnboundedSender<Order>,
    task: JoinHandle<BoxFuture<'static, ()>>,
}

pub struct Consumers {
    pub running: BTreeMap<u64, Running>,
    by_tag: BTreeMap<Arc<str>, u64>,
    last_number: u64,
    /// Of all that it has had.
    pub unacked: u64,
    /// Those that may need a new order.
    pub changed: BTreeSet<u64>,
    /// They get no credit while the client is behind with reading. What they have fetched is always
    /// taken from them, since only the channel keeps leases alive.
    is_stalled: bool,
    replies: Option<(u64, Arc<str>)>,
    pub events: mpsc::Receiver<Event>,
    event_sender: mpsc::Sender<Event>,
}

impl Default for Consumers {
    fn default() -> Self {
        let ((event_sender, events), (running, by_tag, changed)) =
            (mpsc::channel(1), Default::default());
        Self {
            running,
            by_tag,
            last_number: 0,
            unacked: 0,
            changed,
            is_stalled: false,
            replies: None,
            events,
            event_sender,
        }
    }
}

impl Consumers {
    pub fn has(&self, number: u64) -> bool {
        self.running.contains_key(&number)
    }

    pub fn reply_address(&self) -> Option<&str> {
        self.replies.as_ref().map(|(_, address)| &**address)
    }

    /// One of its deliveries has been settled. It is to store `ack`.
    pub fn free(&mut self, number: u64, ack: Option<DeliveryId>) {
        self.unacked -= 1;
        if let Some(consumer) = self.running.get_mut(&number) {
            consumer.unacked -= 1;
            consumer.order.acks.extend(ack);
            self.changed.insert(number);
        }
    }
}

/// A name that no other has, as RabbitMQ gives them.
pub fn random_name(prefix: &str) -> Outcome<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|it| Code::InternalError.because(it.to_string()))?;
    Ok(format!("{prefix}-{}", BASE64_URL_SAFE_NO_PAD.encode(bytes)))
}

fn invalid(argument: &str, cure: &str) -> Failure {
    Code::PreconditionFailed.because(format!("invalid arg '{argument}' for a consumer: {cure}"))
}

/// `None` is the last record.
fn to_start(offset: &Value) -> Outcome<Option<Start>> {
    let age = offset.as_text().and_then(parse_age);
    Ok(Some(match (offset, offset.as_text(), age) {
        (_, Some("first"), _) => Start::First,
        (_, Some("last"), _) => return Ok(None),
        (_, Some("next"), _) => Start::End,
        (.., Some(ms)) => Start::Time(clock::now().minus_ms(ms)),
        (Value::Integer(offset @ 0..), ..) => Start::Offset(Offset(offset.cast_unsigned())),
        (Value::Time(seconds), ..) => {
            Start::Time(Timestamp(0).plus_ms(seconds.saturating_mul(1000)))
        }
        _ => {
            return Err(invalid(
                STREAM_OFFSET,
                "give first, last, next, an offset, a timestamp, or an age such as 1h",
            ));
        }
    }))
}

fn check_arguments(arguments: &Table) -> Outcome<()> {
    arguments.iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        (STREAM_OFFSET, _)
        | ("x-priority", Value::Integer(0))
        | ("x-cancel-on-ha-failover", Value::Bool(false)) => Ok(()),
        _ if name.starts_with("x-") => Err(invalid(name, "it can't be honoured; leave it out")),
        _ => Ok(()),
    })
}

impl Channel {
    /// Also gives its stream and its queue, if it has those.
    async fn open_consumer(
        &mut self,
        asked: &Consume,
        tag: &str,
    ) -> Outcome<(Consumer, Option<Arc<StreamDef>>, Option<OpenQueue>)> {
        let (client, arguments) = (&self.shared.client, to_table(&asked.arguments)?);
        check_arguments(&arguments)?;
        if asked.queue.as_str() == REPLY_TO {
            return match (&self.consumers.replies, asked.no_ack) {
                (Some(_), _) => Err(Code::PreconditionFailed.because("reply consumer already set")),
                (None, false) => {
                    Err(Code::PreconditionFailed.because("reply consumer cannot acknowledge"))
                }
                (None, true) => {
                    let (consumer, address) = client.consume_replies()?;
                    self.consumers.replies = Some((self.consumers.last_number, address));
                    Ok((consumer, None, None))
                }
            };
        }
        let name = &*self.queue_name(&asked.queue)?;
        let caller = client.enter(&CONSUME, "stream", name).await?;
        let (stream, offset) = (client.queue(&caller, name)?, arguments.get(STREAM_OFFSET));
        let is_log = match stream.queue.as_deref() {
            Some(queue) if queue.settings.kind == QueueKind::Stream => true,
            Some(queue) if !queue.is_adopted && offset.is_some() => {
                return Err(invalid(STREAM_OFFSET, "the queue's type is not stream"));
            }
            _ => offset.is_some(),
        };
        if !is_log && let Some(queue) = client.open_queue(&caller, Arc::clone(&stream)).await? {
            if asked.exclusive && stream.queue_settings().is_some_and(|it| it.is_single_active) {
                return Err(Code::AccessRefused.because(format!(
                    "queue '{name}' in exclusive use: it has a single active consumer"
                )));
            }
            let consumer = client.consume_queue(&queue, tag, asked.exclusive).await?;
            return Ok((consumer, Some(Arc::clone(&queue.subscription.stream)), Some(queue)));
        }
        if asked.no_ack {
            return Err(Code::NotImplemented.because(format!(
                "automatic acknowledgement not supported by stream queue '{name}'"
            )));
        }
        if self.prefetch.for_next_consumer() == 0 {
            return Err(Code::PreconditionFailed
                .because(format!("consumer prefetch count is not set for stream queue '{name}'")));
        }
        let start = offset.map_or(Ok(Some(Start::End)), to_start)?;
        Ok((
            client.consume_log(&caller, Arc::clone(&stream), (start, asked.exclusive)).await?,
            Some(stream),
            None,
        ))
    }

    pub(super) async fn consume(&mut self, asked: Consume) -> Outcome<()> {
        let tag = Arc::<str>::from(match asked.consumer_tag.as_str() {
            "" => random_name("amq.ctag")?,
            given => given.into(),
        });
        if self.consumers.by_tag.contains_key(&tag) {
            return Err(Code::NotAllowed.because(format!("attempt to reuse consumer tag '{tag}'")));
        }
        self.keep_running_prefetches();
        self.consumers.last_number += 1;
        let (consumer, stream, queue) = self.open_consumer(&asked, &tag).await?;
        if !asked.nowait {
            self.send(&method!(
                Basic,
                basic,
                ConsumeOk { consumer_tag: ShortString::truncated(&*tag) }
            ));
        }
        let (all, (orders, received)) = (&mut self.consumers, mpsc::unbounded_channel());
        let running = Running {
            tag: Arc::clone(&tag),
            stream,
            queue: queue.map(Arc::new),
            is_no_ack: asked.no_ack,
            prefetch: self.prefetch.for_next_consumer(),
            unacked: 0,
            fetched: 0,
            order: Order::default(),
            sent_limit: 0,
            orders,
            task: tokio::spawn(pump::run(
                (all.last_number, consumer),
                received,
                all.event_sender.clone(),
            )),
        };
        all.running.insert(all.last_number, running);
        all.by_tag.insert(tag, all.last_number);
        all.changed.insert(all.last_number);
        Ok(())
    }

    /// Tells the consumers for which anything has changed how far they may fetch, and what to store.
    pub(super) fn give_credit(&mut self) {
        let (all, is_stalled) = (&mut self.consumers, !self.outbox.is_empty());
        let was_stalled = std::mem::replace(&mut all.is_stalled, is_stalled);
        if self.prefetch.take_shared_change(all.unacked) || was_stalled != is_stalled {
            all.changed.extend(all.running.keys());
        }
        for number in std::mem::take(&mut all.changed) {
            let Some(consumer) = all.running.get_mut(&number) else { continue };
            let room = self.prefetch.room(consumer, all.unacked).unwrap_or(WINDOW);
            let limit = consumer.fetched + if is_stalled { 0 } else { room };
            let order = Order { limit, ..std::mem::take(&mut consumer.order) };
            if std::mem::replace(&mut consumer.sent_limit, limit) != limit
                || !order.acks.is_empty()
                || !order.surplus.is_empty()
            {
                let _ = consumer.orders.send(order);
            }
        }
    }

    /// Gives the futures that take them off their queues. What they have fetched and the client has not got goes back.
    async fn stop_consumers(&mut self, numbers: Vec<u64>) -> Outcome<Vec<BoxFuture<'static, ()>>> {
        let (mut tasks, mut queues) = (Vec::new(), BTreeMap::new());
        for number in numbers {
            let Some(it) = self.consumers.running.remove(&number) else { continue };
            self.consumers.by_tag.remove(&it.tag);
            self.consumers.replies.take_if(|(of, _)| *of == number);
            let _ = it.orders.send(Order { limit: 0, ..it.order });
            queues.insert(number, it.queue);
            tasks.push(it.task);
        }
        let removals = Vec::from_iter(join_all(tasks).await.into_iter().flatten());
        // There is room for only one event, so none of theirs can be behind another.
        if let Ok(event) = self.consumers.events.try_recv() {
            match event {
                Event::Fetched(number, fetched) if queues.contains_key(&number) => {
                    join_all(
                        queues[&number]
                            .iter()
                            .map(|it| it.settle(Verdict::Release, pump::leases(&fetched))),
                    )
                    .await;
                }
                other => Box::pin(self.take_event(other)).await?,
            }
        }
        Ok(removals)
    }

    pub(super) async fn cancel(&mut self, tag: &str) -> Outcome<()> {
        let number = self.consumers.by_tag.get(tag).copied();
        join_all(self.stop_consumers(Vec::from_iter(number)).await?).await;
        Ok(())
    }

    /// Its queue has gone, or it may no longer consume.
    pub(super) async fn lose_consumer(&mut self, number: u64, error: Error) -> Outcome<()> {
        let Some(tag) = self.consumers.running.get(&number).map(|it| Arc::clone(&it.tag)) else {
            return Ok(());
        };
        if matches!(error.0.code.status(), 401 | 403) {
            return Err(error.into());
        }
        self.cancel(&tag).await?;
        if self.shared.terms.takes_cancel_notices {
            self.send(&method!(
                Basic,
                basic,
                Cancel { consumer_tag: ShortString::truncated(&*tag), nowait: true }
            ));
        }
        Ok(())
    }

    /// Its deliveries return before its consumers leave, so that the next active consumer gets them first.
    pub(super) async fn clear_up(&mut self) {
        let all = self.consumers.running.keys().copied().collect();
        let removals = self.stop_consumers(all).await.unwrap_or_default();
        self.unacked.requeue_all().await;
        join_all(removals).await;
    }
}
