//! A consumer: of a queue, of a stream's log, or of direct replies.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use mq_actors::{
    Delivery, DeliveryId, Listener, Page, Start, StoredRecord,
    memory::{Direction, Reservation},
};
use mq_api::ErrorCode;
use mq_model::{
    Author, Offset, Pattern, Refusal, StreamDef,
    amqp::{AmqpCommand, ConsumerDef, Message},
    limits,
    queue::Verdict,
};
use tokio::time::{Interval, MissedTickBehavior, interval, sleep};

use super::{AmqpClient, OpenQueue, REPLY_TO, publish::decode_reply};
use crate::{
    Caller, Error,
    consume::{ConsumeSession, Event, Settlement},
};

const WAIT: Duration = Duration::from_secs(20);
/// How often it checks that it is still a consumer, and more often while it waits to be the active one.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
const LOOK_FOR_TURN: Duration = Duration::from_millis(100);
const ENOUGH_ATTEMPTS: u32 = 10;

pub enum Fetched {
    Leased(Vec<Delivery>, Reservation),
    Read(Vec<StoredRecord>, Reservation),
    Reply(Message),
}

type Reading = BoxFuture<'static, Result<(Page, Reservation), Error>>;

enum Source {
    /// With the acks that the session has not answered yet.
    Queue(OpenQueue, Box<ConsumeSession>, VecDeque<Vec<DeliveryId>>),
    Log {
        stream: Arc<StreamDef>,
        next: Offset,
        reading: Option<Reading>,
    },
    Replies(Arc<str>, Listener),
}

/// It must end with [`Self::stop`].
pub struct Consumer {
    client: Arc<AmqpClient>,
    caller: Caller,
    /// Direct replies need none.
    def: Option<ConsumerDef>,
    source: Source,
    credit: u64,
    is_active: bool,
    checks: Interval,
}

fn every(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

impl AmqpClient {
    async fn register(&self, stream: &StreamDef, is_exclusive: bool) -> Result<ConsumerDef, Error> {
        let def = ConsumerDef {
            stream: stream.id,
            client: self.id,
            number: self.next_number(),
            is_exclusive,
            order: 0,
        };
        self.note_belongings();
        self.broker().amqp().change(AmqpCommand::Consume(def), Author::default()).await?;
        Ok(def)
    }

    fn consumer(
        self: &Arc<Self>,
        caller: &Caller,
        def: Option<ConsumerDef>,
        source: Source,
    ) -> Consumer {
        let (client, caller, is_active) =
            (Arc::clone(self), caller.clone(), !matches!(source, Source::Queue(..)));
        let checks = every(if is_active { LOOK_AGAIN } else { LOOK_FOR_TURN });
        let mut consumer = Consumer { client, caller, def, source, credit: 0, is_active, checks };
        let _ = consumer.check();
        consumer
    }

    pub async fn consume_queue(
        self: &Arc<Self>,
        queue: &OpenQueue,
        tag: &str,
        is_exclusive: bool,
    ) -> Result<Consumer, Error> {
        let OpenQueue { caller, subscription } = queue;
        let def = self.register(&subscription.stream, is_exclusive).await?;
        let session = ConsumeSession::new(
            caller.clone(),
            subscription.clone(),
            self.id.lease_holder(def.number, tag),
        );
        Ok(self.consumer(
            caller,
            Some(def),
            Source::Queue(queue.clone(), session.without_leases().into(), VecDeque::new()),
        ))
    }

    /// An offset that the log does not have stands for its nearer end. `None` is its last record.
    pub async fn consume_log(
        self: &Arc<Self>,
        caller: &Caller,
        stream: Arc<StreamDef>,
        (start, is_exclusive): (Option<Start>, bool),
    ) -> Result<Consumer, Error> {
        if stream.config.partitions > 1 {
            let cause =
                "has several partitions, and so no one offset; consume it without x-stream-offset";
            return Err(Error::invalid(format!("stream '{}' {cause}", stream.name)));
        }
        caller.catch_up().await?;
        let records = self.broker().records();
        let (first, end) = records.bounds(&stream, 0).await?.visible_to(mq_model::Reader::Plain);
        let next = match start {
            None => Offset(end.0.saturating_sub(1)).max(first),
            Some(Start::Offset(offset)) => offset.clamp(first, end),
            Some(start) => records.resolve(&stream, 0, start).await?,
        };
        let def = self.register(&stream, is_exclusive).await?;
        Ok(self.consumer(caller, Some(def), Source::Log { stream, next, reading: None }))
    }

    /// Also gives the address that replies go to. Nobody can guess it.
    pub fn consume_replies(self: &Arc<Self>) -> Result<(Consumer, Arc<str>), Error> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret)
            .map_err(|it| Error::new(ErrorCode::Unavailable, it.to_string()))?;
        let address = Arc::<str>::from(format!("{REPLY_TO}.{}", hex::encode(secret)));
        let (pattern, backlog) = (
            Pattern::new("reply_to", address.to_string())?,
            self.session.connection.reserve(Direction::Out),
        );
        let listener =
            self.broker().amqp().listen_for_replies(self.tenant().clone(), pattern, backlog);
        Ok((
            self.consumer(&self.caller, None, Source::Replies(Arc::clone(&address), listener)),
            address,
        ))
    }
}

async fn read(
    caller: Caller,
    stream: Arc<StreamDef>,
    from: Offset,
    records: usize,
) -> Result<(Page, Reservation), Error> {
    caller.wait_to_read().await;
    let options = caller.read_options(records, WAIT)?;
    let page = caller.broker().records().read(&stream, 0, from, &options).await;
    if page.is_err() {
        sleep(LOOK_FOR_TURN).await;
    }
    Ok((page?, options.memory))
}

impl Source {
    /// It loses nothing if it is cancelled.
    async fn next(&mut self, caller: &Caller, credit: u64) -> Result<Option<Fetched>, Error> {
        match self {
            Self::Queue(queue, session, acks) => {
                session.set_credit(credit);
                Ok(match session.next().await? {
                    Event::Deliveries(leased, memory) => {
                        Some(Fetched::Leased(leased.deliveries, memory))
                    }
                    Event::Settled(answer) => {
                        // The client won't send them again.
                        if let Some(ids) = acks.pop_front().filter(|_| answer.is_err()) {
                            let queue = queue.clone();
                            tokio::spawn(async move { queue.settle(Verdict::Ack, ids).await });
                        }
                        None
                    }
                })
            }
            _ if credit == 0 => std::future::pending().await,
            Self::Log { stream, next, reading } => {
                let records = credit.min(limits::PAGE_RECORDS.into()) as usize;
                let outcome = reading
                    .get_or_insert_with(|| {
                        read(caller.clone(), Arc::clone(stream), *next, records).boxed()
                    })
                    .await;
                *reading = None;
                let (mut page, memory) = outcome?;
                // The credit may have fallen during the wait.
                *next = page.records.get(records).map_or(page.next_offset, |it| it.offset);
                page.records.truncate(records);
                caller.has_read(page.records.iter());
                Ok((!page.records.is_empty()).then_some(Fetched::Read(page.records, memory)))
            }
            Self::Replies(address, listener) => {
                let too_slow = || {
                    Error::new(ErrorCode::SlowListener, "its replies came faster than it read them")
                };
                let reply: Bytes = listener.next().await.ok_or_else(too_slow)?;
                Ok(decode_reply(address, reply).map(Fetched::Reply))
            }
        }
    }
}

impl Consumer {
    /// How many more it may give. It may give more than that if this lowers it.
    pub fn set_credit(&mut self, records: u64) {
        self.credit = records;
    }

    pub fn is_asking(&self) -> bool {
        matches!(&self.source, Source::Queue(_, session, _) if session.is_asking())
    }

    pub fn can_take_acks(&self) -> bool {
        !matches!(&self.source, Source::Queue(_, session, _) if !session.can_take_more())
    }

    /// They are stored while [`Self::next`] runs, with its next leases if it can. If it `is_idle`, and that
    /// may not run for long, they are stored now.
    pub async fn ack(&mut self, ids: Vec<DeliveryId>, is_idle: bool) {
        match &mut self.source {
            Source::Queue(queue, ..) if is_idle => queue.settle(Verdict::Ack, ids).await,
            Source::Queue(_, session, acks) => {
                session.set_credit(if self.is_active { self.credit } else { 0 });
                for ids in ids.chunks(limits::BATCH_RECORDS) {
                    acks.push_back(ids.into());
                    session
                        .settle(Settlement::of(Verdict::Ack, ids.into()), Reservation::default());
                }
            }
            _ => {}
        }
    }

    /// Whether it may hold leases for a moment before its client has room for them. That must not bend a priority
    /// or a length limit, and a crash uses an attempt of each.
    pub fn may_read_ahead(&self) -> bool {
        let Source::Queue(OpenQueue { subscription: it, .. }, ..) = &self.source else {
            return false;
        };
        let is_plain = it
            .stream
            .queue_settings()
            .is_some_and(|it| it.max_priority.is_none() && !it.has_limit());
        is_plain && it.def.config.max_deliveries >= ENOUGH_ATTEMPTS && !it.def.config.goes_by_key()
    }

    /// For deliveries that the client never got.
    pub async fn release(&mut self, ids: Vec<DeliveryId>) {
        if let Source::Queue(queue, ..) = &self.source
            && !ids.is_empty()
        {
            queue.settle(Verdict::Release, ids).await;
        }
    }

    /// Fails once it is no consumer any more.
    fn check(&mut self) -> Result<(), Error> {
        let Some(def) = self.def else { return Ok(()) };
        let is_active = self.client.broker().with_catalog(|catalog| {
            let stream = catalog
                .stream_by_id(def.stream)
                .filter(|_| catalog.has_consumer(def.client, def.number))?;
            let is_first = catalog
                .consumers(def.stream)
                .next()
                .is_some_and(|it| (it.client, it.number) == (def.client, def.number));
            Some(is_first || !stream.queue_settings().is_some_and(|it| it.is_single_active))
        });
        if is_active.ok_or(Refusal::StreamDeleted)? && !std::mem::replace(&mut self.is_active, true)
        {
            self.checks = every(LOOK_AGAIN);
        }
        Ok(())
    }

    /// Gives `None` when something else has happened, such as an ack being stored. An error ends the
    /// consumer. It loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Option<Fetched>, Error> {
        let credit = if self.is_active { self.credit } else { 0 };
        let outcome = tokio::select! {
            biased;
            error = self.caller.revoked() => return Err(error),
            _ = self.checks.tick() => return self.check().map(|()| None),
            outcome = self.source.next(&self.caller, credit) => outcome,
        };
        match outcome {
            // A queue that another client has just declared looks deleted for a moment.
            Err(error) if self.def.is_some() && !matches!(error.0.code.status(), 401 | 403) => {
                self.check().map(|()| None)
            }
            other => other,
        }
    }

    /// Stores its acks, and gives back what it has not handed over. The future that it gives takes it off its
    /// queue, which lets the next consumer in or deletes an auto-delete queue.
    pub async fn stop(self) -> BoxFuture<'static, ()> {
        if let Source::Queue(queue, session, acks) = self.source {
            let failed = acks.into_iter().zip(session.stop().await).filter(|it| it.1.is_err());
            let failed = failed.flat_map(|it| it.0).collect();
            queue.settle(Verdict::Ack, failed).await;
        }
        let is_registered = |it: &ConsumerDef| {
            self.client.broker().with_catalog(|catalog| catalog.has_consumer(it.client, it.number))
        };
        match self.def.filter(is_registered) {
            Some(def) => {
                let by = self.caller.author_as(("queue.expire", &self.caller.target), None, &());
                self.client.remove(AmqpCommand::Cancel(def.client, def.number), by).boxed()
            }
            None => std::future::ready(()).boxed(),
        }
    }
}
