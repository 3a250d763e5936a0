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
use mq_actors::{Delivery, ReadOptions};
use mq_api::ErrorCode;
use mq_gateway::Error;
use mq_model::{Name, Offset, StreamDef, limits, queue::Verdict};
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::queue::{Queue, not_held, settle, to_verdict};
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
/// For the other topics to answer too, so that the quickest does not starve them.
const GRACE: Duration = Duration::from_millis(20);

/// A topic's id, and a partition.
pub type Place = (Uuid, i32);
/// Offsets, with one verdict for all or one for each.
pub type Acknowledged<'a> = (RangeInclusive<i64>, &'a [i8]);

pub struct Fetched {
    pub stream: Arc<StreamDef>,
    pub lease_ms: u64,
    /// By partition, each with its offset in the stream.
    pub deliveries: BTreeMap<u32, Vec<(Offset, Delivery)>>,
}

pub struct ShareSession {
    group: Name,
    member: String,
    next_epoch: i32,
    places: BTreeSet<Place>,
    queues: HashMap<Uuid, Queue>,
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
        queue.start_receiving(member, options);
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
        // What has come while nobody fetched may have gone back since.
        for queue in self.queues.values_mut() {
            let Some(done) = queue.receiving.as_mut().filter(|it| it.is_finished()) else {
                continue;
            };
            let kept = done.now_or_never().and_then(Result::ok).filter(|it| it.lock().is_some());
            queue.receiving = kept.map(|it| tokio::spawn(async { it }));
        }
        let is_idle =
            |topic: &&Uuid| self.queues.get(topic).is_none_or(|it| it.receiving.is_none());
        let fresh = BTreeSet::from_iter(topics.iter().filter(is_idle).copied());
        for &topic in &topics {
            let started = self.start_receiving(request, topic, limits, wait);
            answers.extend(started.err().map(|failure| (topic, Err(failure))));
        }
        for (_, queue) in
            self.queues.extract_if(|topic, it| !topics.contains(topic) && it.leases.is_empty())
        {
            tokio::spawn(queue.end(Verdict::Release));
        }
        let is_busy = |queues: &HashMap<Uuid, Queue>, among: &BTreeSet<Uuid>| {
            queues.iter().any(|(topic, it)| it.receiving.is_some() && among.contains(topic))
        };
        let (failures, mut grace) = (answers.len(), None);
        poll_fn(|context| {
            for (topic, queue) in self.queues.iter_mut().filter(|(topic, _)| topics.contains(topic))
            {
                let Some(Poll::Ready(done)) =
                    queue.receiving.as_mut().map(|it| it.poll_unpin(context))
                else {
                    continue;
                };
                queue.receiving = None;
                match done.ok().and_then(|it| it.lock().take()) {
                    Some((Ok(leased), at, _)) if !leased.deliveries.is_empty() => {
                        answers.push((*topic, Ok(queue.keep(leased, at))))
                    }
                    Some((Err(Error(it)), ..)) if it.code == ErrorCode::Forbidden => {
                        answers.push((*topic, Err(Error(it).into())))
                    }
                    // Whatever else has failed is tried again by the next fetch.
                    _ => {}
                }
            }
            match answers.len() > failures {
                false if is_busy(&self.queues, &topics) => Poll::Pending,
                true if is_busy(&self.queues, &fresh) => {
                    grace.get_or_insert_with(|| sleep(GRACE).boxed()).poll_unpin(context)
                }
                _ => Poll::Ready(()),
            }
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
