//! A subscription that posts its records. Its pusher is a worker like any other, on the node that leads it.

mod outage;
mod post;

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use mq_model::{Push, StreamId, SubscriptionId, limits, queue::Verdict};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub use self::post::{PushBody, new_secret, secret_key};
use self::{
    outage::Outage,
    post::{Failure, Fault},
};
use crate::{
    Broker, Delivery, DeliveryId, ReadOptions, Subscription,
    core::{Answer, Core},
    memory::{Direction, Reservation, Share},
    supervision::{Address, Behavior, Permit},
};

/// What the trace calls it.
const CONSUMER: &str = "push";
/// How soon it notices a change of its settings while it has nothing to do.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
const WAIT: Duration = Duration::from_secs(10);
/// A lease outlasts its post by this.
const LEASE_MARGIN_MS: u64 = 10_000;
const PARKED_LEASE_MS: u64 = 60_000;
const MOST_PARKED: usize = 1000;

pub(crate) enum PushMessage {
    Wake(Broker, (StreamId, SubscriptionId)),
    Obstacle(Answer<Option<String>>),
}

#[derive(Default)]
pub(crate) struct Pusher {
    task: Option<AbortOnDropHandle<()>>,
    obstacle: Arc<Mutex<Option<String>>>,
}

impl Behavior for Pusher {
    type Message = PushMessage;

    fn start(_: Arc<Core>, _: Address<Self>) -> Self {
        Self::default()
    }

    async fn handle(&mut self, message: PushMessage, _permit: Permit) {
        match message {
            PushMessage::Wake(broker, ids) => {
                let subscription = broker.core().subscription(ids).ok();
                if let Some(subscription) =
                    subscription.filter(|_| self.task.as_ref().is_none_or(|it| it.is_finished()))
                {
                    let work = Work::new(broker, subscription).run(Arc::clone(&self.obstacle));
                    self.task = Some(AbortOnDropHandle::new(tokio::spawn(work)));
                }
            }
            PushMessage::Obstacle(answer) => drop(answer.send(Ok(self.obstacle.lock().clone()))),
        }
    }
}

fn share_for(broker: &Broker, Subscription { stream, def }: &Subscription) -> Arc<Share> {
    let maker = def.push.as_ref().map(|it| it.maker).unwrap_or_default();
    broker.core().share_of(&stream.name.tenant, maker)
}

type Posted = (DeliveryId, Result<(), Failure>);

struct Work {
    broker: Broker,
    subscription: Subscription,
    memory: Arc<Share>,
    outage: Outage,
    receiving: Option<BoxFuture<'static, (Vec<Delivery>, Reservation)>>,
    posts: FuturesUnordered<BoxFuture<'static, Posted>>,
    settling: FuturesUnordered<BoxFuture<'static, ()>>,
    /// What the endpoint has refused during an outage. These stay leased, so that each try is with another
    /// record, and a run of bad ones can't keep the rest back.
    parked: Vec<DeliveryId>,
    parked_since: Instant,
    /// Whether every record within reach has been refused since an attempt was last used.
    has_tried_all: bool,
}

impl Work {
    fn new(broker: Broker, subscription: Subscription) -> Self {
        let (memory, (outage, receiving, posts, settling, parked, has_tried_all)) =
            (share_for(&broker, &subscription), Default::default());
        let parked_since = Instant::now();
        Self {
            broker,
            subscription,
            memory,
            outage,
            receiving,
            posts,
            settling,
            parked,
            parked_since,
            has_tried_all,
        }
    }

    async fn run(mut self, obstacle: Arc<Mutex<Option<String>>>) {
        loop {
            let push = self.settings();
            if push.is_none() {
                self.start_afresh();
            }
            *obstacle.lock() = self.outage.describe();
            let busy = self.posts.len() + self.settling.len();
            let room = match push {
                Some(push) => self.outage.room(push.concurrency as usize, busy),
                None if busy == 0 => return,
                None => 0,
            };
            if room > 0 && self.receiving.is_none() {
                self.receiving = Some(self.receive(room));
            }
            let wake_at = self.outage.next_try().filter(|it| *it > Instant::now());
            let wake_at = wake_at.into_iter().fold(Instant::now() + LOOK_AGAIN, Ord::min);
            tokio::select! {
                biased;
                Some(()) = self.settling.next() => {}
                Some(posted) = self.posts.next() => self.judge(posted),
                Some(received) = OptionFuture::from(self.receiving.as_mut()) => self.post_all(received),
                () = sleep_until(wake_at) => {}
                () = self.broker.stopping(), if !self.broker.is_stopping() => {}
            }
        }
    }

    fn start_afresh(&mut self) {
        (self.outage, self.receiving, self.has_tried_all) = Default::default();
        self.release_parked();
    }

    /// The latest, for as long as this node is to push.
    fn settings(&mut self) -> Option<Push> {
        let latest = self.broker.core().subscription(self.subscription.ids()).ok()?;
        let old = std::mem::replace(&mut self.subscription, latest);
        // New settings may be the cure for an outage.
        if old.def.push != self.subscription.def.push {
            self.memory = share_for(&self.broker, &self.subscription);
            self.outage = Outage::default();
            self.release_parked();
        }
        let (core, Subscription { stream, def }) = (self.broker.core(), &self.subscription);
        let push =
            def.push.as_deref().filter(|_| !def.control.is_paused && !self.broker.is_stopping())?;
        core.leader_term(stream.home())?;
        (stream.upstream().is_empty()
            && core.with_catalog(|it| it.lack_of_push_grant(push, &stream.name)).is_none())
        .then(|| push.clone())
    }

    fn receive(&self, max_records: usize) -> BoxFuture<'static, (Vec<Delivery>, Reservation)> {
        let (broker, subscription) = (self.broker.clone(), self.subscription.clone());
        let wait = if self.parked.is_empty() { WAIT } else { Duration::ZERO };
        let options =
            ReadOptions::of_worker(max_records, wait, self.memory.reserve(Direction::Out));
        async move {
            let received = broker.receive(&subscription, CONSUMER, &[], &options).await.1;
            if received.is_err() {
                tokio::time::sleep(LOOK_AGAIN).await;
            }
            (received.unwrap_or_default(), options.memory)
        }
        .boxed()
    }

    fn post_all(&mut self, (mut deliveries, memory): (Vec<Delivery>, Reservation)) {
        self.receiving = None;
        if deliveries.is_empty() {
            self.has_tried_all |=
                !self.parked.is_empty() && self.subscription.def.control.throttle().is_none();
            return self.release_parked();
        }
        // The settings may have changed, or an outage begun, during the wait.
        let push = self.settings();
        let room = push.as_ref().map_or(0, |_| self.outage.room(usize::MAX, self.posts.len()));
        let surplus = deliveries.split_off(deliveries.len().min(room));
        self.settle(Verdict::Release, surplus.iter().map(|it| it.id).collect());
        let Some(push) = push.map(Arc::new) else { return };
        let lease_ms = push.webhook.timeout_ms + LEASE_MARGIN_MS;
        if lease_ms > self.subscription.def.config.lease_ms {
            self.settle(
                Verdict::Extend { lease_ms: Some(lease_ms) },
                deliveries.iter().map(|it| it.id).collect(),
            );
        }
        for delivery in deliveries {
            let (core, subscription) = (Arc::clone(self.broker.core()), self.subscription.clone());
            let (push, memory, id) = (Arc::clone(&push), memory.clone(), delivery.id);
            let posted = async move {
                let outcome = post::post(&core, (&subscription, &push), delivery).await;
                drop(memory);
                (id, outcome)
            };
            self.posts.push(posted.boxed());
        }
    }

    fn judge(&mut self, (id, outcome): Posted) {
        let is_down =
            self.outage.note((id.partition, id.slot), outcome.as_ref().err(), Instant::now());
        self.has_tried_all &= is_down;
        match outcome {
            Ok(()) => self.settle(Verdict::Ack, vec![id]),
            Err(Failure { fault: Fault::Unreachable, .. }) => {
                self.parked.push(id);
                self.release_parked();
            }
            // The fault may be theirs after all, so each round costs one of them an attempt.
            Err(it)
                if is_down
                    && (it.fault == Fault::Unavailable
                        || !std::mem::take(&mut self.has_tried_all)) =>
            {
                self.park(id)
            }
            Err(Failure { reason, retry_after, .. }) => {
                let delay_ms = retry_after.map(|it| it.as_millis() as u64);
                self.settle(Verdict::Nack { reason: Some(reason.into()), delay_ms }, vec![id])
            }
        }
        self.has_tried_all |= self.parked.len() >= MOST_PARKED;
        if !is_down || self.parked.len() >= MOST_PARKED {
            self.release_parked();
        }
    }

    fn park(&mut self, id: DeliveryId) {
        if self.parked.is_empty() {
            self.parked_since = Instant::now();
        }
        self.parked.push(id);
        // They have to last through the pause, and through the next post.
        let pause = self.outage.next_try().map(|it| it.saturating_duration_since(Instant::now()));
        let def = &self.subscription.def;
        let timeout_ms = def.push.as_ref().map_or(0, |it| it.webhook.timeout_ms);
        let lease_ms = PARKED_LEASE_MS + timeout_ms + pause.unwrap_or_default().as_millis() as u64;
        let needed_ms = self.parked_since.elapsed().as_millis() as u64 + timeout_ms + lease_ms;
        if lease_ms > limits::LEASE_MS || needed_ms > def.config.max_processing_ms {
            return self.release_parked();
        }
        self.settle(Verdict::Extend { lease_ms: Some(lease_ms) }, self.parked.clone());
    }

    fn release_parked(&mut self) {
        let parked = std::mem::take(&mut self.parked);
        self.settle(Verdict::Release, parked);
    }

    /// If it fails, the leases run out.
    fn settle(&mut self, verdict: Verdict, ids: Vec<DeliveryId>) {
        if !ids.is_empty() {
            let (broker, subscription) = (self.broker.clone(), self.subscription.clone());
            self.settling.push(
                async move { drop(broker.settle(&subscription, &verdict, &ids).await) }.boxed(),
            );
        }
    }
}
