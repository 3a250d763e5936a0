//! A share consumer's session: the partitions that it fetches here, and the leases that it holds.
//! It settles by offset, so the session knows which delivery each is. It ends with its connection.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{join_all, poll_fn},
};
use kafka_protocol::ResponseError as Code;
use mq_actors::{Delivery, DeliveryId, ReadOptions, Subscription};
use mq_api::ErrorCode;
use mq_gateway::{
    Caller, Error,
    consume::{IdText, Leased, Settlement},
};
use mq_model::{Hop, Name, Offset, StreamDef, limits, queue::Verdict};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep_until},
};
use uuid::Uuid;

use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic},
};

policy!(RECEIVE: RECEIVE, "ShareFetch");
policy!(SETTLE: SETTLE, "ShareAcknowledge");

pub const FINAL_EPOCH: i32 = -1;
const MOST_PARTITIONS: usize = 4096;
/// A request for records may outlast its fetch, so it is kept short.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// A topic's id, and a partition.
pub type Place = (Uuid, i32);
/// Offsets, with one verdict for all or one for each.
pub type Acknowledged<'a> = (RangeInclusive<i64>, &'a [i8]);

/// With when the answer came, and what keeps its memory.
type Received = (Result<Leased, Error>, Instant, ReadOptions);

pub struct Fetched {
    pub stream: Arc<StreamDef>,
    pub lease_ms: u64,
    /// By partition, each with its offset in the stream.
    pub deliveries: BTreeMap<u32, Vec<(Offset, Delivery)>>,
}

/// The session's part in one topic.
struct Queue {
    caller: Caller,
    subscription: Subscription,
    /// By partition and offset, each with its end.
    leases: BTreeMap<(u32, Offset), (DeliveryId, Instant)>,
    /// A fetch is answered once any topic has records. The others go on waiting, for the next.
    receiving: Option<JoinHandle<Received>>,
}

pub struct ShareSession {
    group: Name,
    member: String,
    next_epoch: i32,
    places: BTreeSet<Place>,
    queues: HashMap<Uuid, Queue>,
}

fn to_verdict(kind: i8) -> Outcome<Verdict> {
    match kind {
        1 => Ok(Verdict::Ack),
        0 | 2 => Ok(Verdict::Nack {
            reason: Some("released by a share consumer".into()),
            delay_ms: None,
        }),
        3 => Ok(Verdict::Reject { reason: Some("rejected by a share consumer".into()) }),
        _ => Err(Failure::new(
            Code::InvalidRequest,
            "an acknowledgement accepts, releases or rejects",
        )),
    }
}

fn not_held() -> Failure {
    Failure::new(
        Code::InvalidRecordState,
        "a record is not this member's: its lease has ended, or it is settled",
    )
}

async fn settle(
    caller: &Caller,
    subscription: &Subscription,
    verdict: Verdict,
    ids: &[DeliveryId],
) -> Outcome<()> {
    let mut is_stale = false;
    for ids in ids.chunks(limits::BATCH_RECORDS) {
        let settlement = Settlement::new(
            verdict.clone(),
            ids.iter().map(|it| IdText(*it).to_string()).collect(),
        )?;
        is_stale |= !caller.settle(subscription, settlement).await?.stale.is_empty();
    }
    if is_stale { Err(not_held()) } else { Ok(()) }
}

impl Queue {
    /// Takes out the leases that `batches` are about, by their kind of acknowledgement. Says whether all were there.
    fn take(
        &mut self,
        partition: u32,
        batches: &[Acknowledged<'_>],
    ) -> Outcome<(BTreeMap<i8, Vec<DeliveryId>>, bool)> {
        let width = |it: &RangeInclusive<i64>| it.end().abs_diff(*it.start()).saturating_add(1);
        for (offsets, kinds) in batches {
            if offsets.is_empty()
                || *offsets.start() < 0
                || ![1, width(offsets)].contains(&(kinds.len() as u64))
            {
                return Err(Failure::new(
                    Code::InvalidRequest,
                    "a range of offsets needs one acknowledgement, or one for each",
                ));
            }
            kinds.iter().try_for_each(|it| to_verdict(*it).map(drop))?;
        }
        let (mut by_kind, mut is_whole) = (BTreeMap::<_, Vec<_>>::new(), true);
        for (offsets, kinds) in batches {
            let [first, last] =
                [offsets.start(), offsets.end()].map(|it| Offset(it.cast_unsigned()));
            let mut found = 0;
            for ((_, offset), (id, _)) in
                self.leases.extract_if((partition, first)..=(partition, last), |_, _| true)
            {
                by_kind
                    .entry(*kinds.get(offset.since(first) as usize).unwrap_or(&kinds[0]))
                    .or_default()
                    .push(id);
                found += 1;
            }
            is_whole &= found == width(offsets);
        }
        Ok((by_kind, is_whole))
    }

    /// Notes the leases of an answer. One that has waited here until they have ended is dropped.
    fn keep(&mut self, Leased { deliveries, lease_ms, .. }: Leased, at: Instant) -> Fetched {
        let (until, now, mut by_partition) =
            (at + Duration::from_millis(lease_ms), Instant::now(), BTreeMap::<_, Vec<_>>::new());
        self.leases.retain(|_, (_, until)| *until > now);
        for delivery in deliveries.into_iter().filter(|_| until > now) {
            // A redriven record is read from its dead letter.
            let origin = delivery
                .id
                .slot
                .is_redriven()
                .then(|| Hop::all_of(&delivery.record.content()).pop());
            let offset = origin.flatten().map_or(delivery.record.offset, |it| it.offset);
            self.leases.insert((delivery.id.partition, offset), (delivery.id, until));
            by_partition.entry(delivery.id.partition).or_default().push((offset, delivery));
        }
        Fetched {
            stream: Arc::clone(&self.subscription.stream),
            lease_ms,
            deliveries: by_partition,
        }
    }

    /// Ends its leases with `verdict`. If that fails, they run out.
    async fn end(self, verdict: Verdict) {
        let Self { caller, subscription, leases, receiving } = self;
        let ids = Vec::from_iter(leases.into_values().map(|(id, _)| id));
        let _ = settle(&caller, &subscription, verdict, &ids).await;
        tokio::spawn(async move {
            let unsent = receiving?.await.ok()?.0.ok()?.deliveries;
            settle(
                &caller,
                &subscription,
                Verdict::Release,
                &Vec::from_iter(unsent.iter().map(|it| it.id)),
            )
            .await
            .ok()
        });
    }
}

impl ShareSession {
    /// The connection's session for a request with that epoch. 0 starts it again.
    pub fn enter(
        own: &mut Option<Self>,
        (group, member): (Name, String),
        epoch: i32,
    ) -> Outcome<&mut Self> {
        let is_own = |it: &Self| it.group == group && it.member == member;
        if epoch == 0 {
            let queues = own
                .take()
                .filter(is_own)
                .map(|mut it| std::mem::take(&mut it.queues))
                .unwrap_or_default();
            return Ok(own.insert(Self {
                group,
                member,
                next_epoch: 1,
                places: BTreeSet::new(),
                queues,
            }));
        }
        let found = own.as_mut().filter(|it| is_own(it));
        let session = found.ok_or_else(|| {
            Failure::new(Code::ShareSessionNotFound, "a session ends with its connection")
        })?;
        if ![session.next_epoch, FINAL_EPOCH].contains(&epoch) {
            return Err(Failure::new(
                Code::InvalidShareSessionEpoch,
                "that is not the session's next epoch",
            ));
        }
        session.next_epoch = session.next_epoch % i32::MAX + 1;
        Ok(session)
    }

    /// What its consumer has not settled comes again, without using an attempt.
    pub async fn close(own: &mut Option<Self>) {
        let queues = own.take().map(|mut it| std::mem::take(&mut it.queues)).unwrap_or_default();
        join_all(Vec::from_iter(queues.into_values().map(|it| it.end(Verdict::Release)))).await;
    }

    pub fn add(&mut self, place: Place) -> Outcome<()> {
        if self.places.len() >= MOST_PARTITIONS && !self.places.contains(&place) {
            return Err(Failure::new(
                Code::InvalidRequest,
                format!("a session has at most {MOST_PARTITIONS} partitions"),
            ));
        }
        self.places.insert(place);
        Ok(())
    }

    pub fn forget(&mut self, place: Place) {
        self.places.remove(&place);
    }

    pub fn places_of(&self, topic: Uuid) -> impl Iterator<Item = Place> {
        self.places.range((topic, i32::MIN)..=(topic, i32::MAX)).copied()
    }

    pub async fn acknowledge(
        &mut self,
        request: &Request,
        acks: Vec<(Place, Vec<Acknowledged<'_>>)>,
    ) -> Vec<(Place, Outcome<()>)> {
        let mut settling = Vec::new();
        for (place @ (topic, partition), batches) in acks {
            let taken = request.topic_by_id(&SETTLE, topic).and_then(|Topic { caller, .. }| {
                let queue = self.queues.get_mut(&topic).ok_or_else(not_held)?;
                Ok((
                    caller,
                    queue.subscription.refreshed(request.broker()),
                    queue.take(partition.cast_unsigned(), &batches)?,
                ))
            });
            settling.push(async move {
                let settled = async {
                    let (caller, subscription, (by_kind, is_whole)) = taken?;
                    // Leases that this node has not heard of yet would seem to have ended.
                    caller.catch_up().await?;
                    let mut outcome = if is_whole { Ok(()) } else { Err(not_held()) };
                    for (kind, ids) in by_kind {
                        outcome = settle(&caller, &subscription, to_verdict(kind)?, &ids)
                            .await
                            .and(outcome);
                    }
                    outcome
                };
                (place, settled.await)
            });
        }
        join_all(settling).await
    }

    fn start_receiving(
        &mut self,
        request: &Request,
        topic: Uuid,
        (records, bytes): (usize, u64),
        wait: Duration,
    ) -> Outcome<()> {
        let Topic { caller, stream } = request.topic_by_id(&RECEIVE, topic)?;
        let wanted = BTreeSet::from_iter(self.places_of(topic).map(|(_, it)| it.cast_unsigned()));
        let is_all = (0..stream.config.partitions).all(|it| wanted.contains(&it));
        // The member's next heartbeat makes a missing subscription anew. One that is over its quota just gets nothing.
        let (Ok(subscription), Ok(options)) = (
            request.broker().subscription(stream, &self.group),
            caller.read_options(records.min(limits::PAGE_RECORDS as usize), wait),
        ) else {
            return Ok(());
        };
        let new = || Queue {
            caller: caller.clone(),
            subscription: subscription.clone(),
            leases: BTreeMap::new(),
            receiving: None,
        };
        let (queue, member) = (self.queues.entry(topic).or_insert_with(new), self.member.clone());
        (queue.caller, queue.subscription) = (caller.clone(), subscription.clone());
        let options = ReadOptions {
            max_bytes: options.max_bytes.min(bytes),
            partitions: (!is_all).then(|| wanted.into()),
            ..options
        };
        queue.receiving.get_or_insert_with(|| {
            tokio::spawn(async move {
                let received = async {
                    caller.catch_up().await?;
                    caller
                        .receive(
                            &subscription,
                            &member,
                            Settlement::new(Verdict::Ack, Vec::new())?,
                            &options,
                        )
                        .await?
                        .1
                };
                (received.await, Instant::now(), options)
            })
        });
        Ok(())
    }

    /// Waits until some topic has records or has failed, or for `wait`.
    pub async fn fetch(
        &mut self,
        request: &Request,
        limits: (usize, u64),
        wait: Duration,
    ) -> Vec<(Uuid, Outcome<Fetched>)> {
        let (wait, topics) =
            (wait.min(LONGEST_WAIT), BTreeSet::from_iter(self.places.iter().map(|it| it.0)));
        let (deadline, mut answers) = (Instant::now() + wait, Vec::new());
        for &topic in &topics {
            let started = self.start_receiving(request, topic, limits, wait);
            answers.extend(started.err().map(|failure| (topic, Err(failure))));
        }
        for (_, queue) in
            self.queues.extract_if(|topic, it| !topics.contains(topic) && it.leases.is_empty())
        {
            tokio::spawn(queue.end(Verdict::Release));
        }
        let failures = answers.len();
        poll_fn(|context| {
            for (topic, queue) in self.queues.iter_mut().filter(|(topic, _)| topics.contains(topic))
            {
                let Some(Poll::Ready(done)) =
                    queue.receiving.as_mut().map(|it| it.poll_unpin(context))
                else {
                    continue;
                };
                queue.receiving = None;
                match done {
                    Ok((Ok(leased), at, _)) if !leased.deliveries.is_empty() => {
                        answers.push((*topic, Ok(queue.keep(leased, at))))
                    }
                    Ok((Err(Error(it)), ..)) if it.code == ErrorCode::Forbidden => {
                        answers.push((*topic, Err(Error(it).into())))
                    }
                    // Whatever else has failed is tried again by the next fetch.
                    _ => {}
                }
            }
            let is_waiting = self
                .queues
                .iter()
                .any(|(topic, it)| it.receiving.is_some() && topics.contains(topic));
            if answers.len() == failures && is_waiting { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        if answers.is_empty() {
            request.session.connection.stopping.run_until_cancelled(sleep_until(deadline)).await;
        }
        answers
    }
}

impl Drop for ShareSession {
    fn drop(&mut self) {
        for (_, queue) in self.queues.drain() {
            let reason = Some("its consumer's connection ended".into());
            tokio::spawn(queue.end(Verdict::Nack { reason, delay_ms: Some(0) }));
        }
    }
}
