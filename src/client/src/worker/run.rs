//! One run of a worker. Receiving, extending and settling each have one request under way at most.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use mq_api::{
    Delivery, DeliveryQuery, ExtendRequest, NackRequest, ReceiveResponse, RejectRequest,
    SettleRequest, SettleResponse, WorkerMessage,
};
use tokio::{
    task::{AbortHandle, Id, JoinError, JoinSet},
    time::{Instant, sleep_until},
};

use super::{Failure, Verdict, Worker, WorkerOptions, WorkerReport, channel::Channel};
use crate::{Error, Subscription, retry::retrying};

pub(super) const LARGEST_BATCH: usize = 10_000;
const FIRST_CHECK: Duration = Duration::from_millis(50);

type Request<'a, T> = Option<BoxFuture<'a, Result<T, Error>>>;
type Verdicts = BTreeMap<Verdict, Vec<String>>;

pub(super) struct WorkerRun<'a> {
    subscription: &'a Subscription,
    options: &'a WorkerOptions,
    channel: &'a Channel<'a>,
    handlers: JoinSet<Result<(), Failure>>,
    /// The delivery that each handler has.
    held: HashMap<Id, (String, AbortHandle)>,
    unsent: Verdicts,
    receiving: Request<'a, ReceiveResponse>,
    settling: Request<'a, Vec<(Verdict, SettleResponse)>>,
    extending: Request<'a, SettleResponse>,
    extend_every: Duration,
    /// After a session was lost, a shorter pause until the next extension. It doubles each time.
    check_after: Duration,
    last_extended: Instant,
    /// Whether the last receive found nothing, and nothing has been settled since it began.
    is_drained: bool,
    has_settled_since_receive: bool,
    /// Once it is stopping: when the grace time ends.
    deadline: Option<Instant>,
    report: WorkerReport,
}

/// Ends when `request` does, and never if there is none.
async fn finish<T>(request: &mut Request<'_, T>) -> Result<T, Error> {
    let Some(future) = request else { return std::future::pending().await };
    let outcome = future.await;
    *request = None;
    outcome
}

impl<'a> WorkerRun<'a> {
    pub fn new(Worker { subscription, options }: &'a Worker, channel: &'a Channel<'a>) -> Self {
        Self {
            subscription,
            options,
            channel,
            handlers: JoinSet::new(),
            held: HashMap::new(),
            unsent: Verdicts::new(),
            receiving: None,
            settling: None,
            extending: None,
            extend_every: Duration::ZERO,
            check_after: Duration::MAX,
            last_extended: Instant::now(),
            is_drained: false,
            has_settled_since_receive: false,
            deadline: None,
            report: WorkerReport::default(),
        }
    }

    pub async fn run<F>(
        mut self,
        mut handler: impl FnMut(Delivery) -> F,
        shutdown: impl Future,
    ) -> Result<WorkerReport, Error>
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let (mut shutdown, mut failure) = (pin!(shutdown), None);
        while self.start_requests() {
            let is_holding = !self.held.is_empty();
            let mut outcome = Ok(());
            let (extend_at, cancel_at) = (
                self.last_extended + self.extend_every.min(self.check_after),
                self.deadline.filter(|_| is_holding),
            );
            tokio::select! {
                biased;
                _ = &mut shutdown, if self.deadline.is_none() => self.stop(),
                () = sleep_until(extend_at), if is_holding && self.extending.is_none() => self.extend(),
                // A lost session usually ends its leases, but not if the broker restarted.
                // Extending shows which are left, once the broker has noticed the loss too.
                () = self.channel.lost(), if is_holding && self.extending.is_none() => {
                    self.check_after = FIRST_CHECK;
                    self.extend();
                }
                () = sleep_until(cancel_at.unwrap_or(extend_at)), if cancel_at.is_some() => self.cancel(|_| true),
                Some(ended) = self.handlers.join_next_with_id() => self.collect(ended),
                settled = finish(&mut self.settling) => outcome = settled.map(|it| self.count(it)),
                extended = finish(&mut self.extending) => self.drop_lost(extended),
                received = finish(&mut self.receiving) => outcome = received.map(|it| self.hand_out(it, &mut handler)),
            }
            if let Err(error) = outcome {
                failure.get_or_insert(error);
                self.stop();
            }
        }
        failure.map_or(Ok(()), Err)?;
        self.release_the_rest().await?;
        Ok(self.report)
    }

    /// Starts the settle and receive requests that are due. Returns whether anything is left to wait for.
    fn start_requests(&mut self) -> bool {
        let (channel, patience) = (self.channel, self.subscription.client.retry_for);
        if self.settling.is_none() && !self.unsent.is_empty() {
            self.settling =
                Some(settle(channel, patience, std::mem::take(&mut self.unsent)).boxed());
        }
        // While verdicts pile up unsent, taking on more would only let leases run out.
        let unsent: usize = self.unsent.values().map(Vec::len).sum();
        let room = self.options.concurrency.saturating_sub(self.held.len() + unsent);
        if self.receiving.is_none() && room > 0 && self.deadline.is_none() && !self.is_drained {
            self.receiving = Some(retrying(patience, move || channel.receive(room as u32)).boxed());
            self.has_settled_since_receive = false;
        }
        !self.handlers.is_empty() || self.settling.is_some() || self.receiving.is_some()
    }

    fn stop(&mut self) {
        let grace = self.options.shutdown_grace.min(Duration::from_secs(u32::MAX.into()));
        self.deadline.get_or_insert(Instant::now() + grace);
        self.receiving = None;
        self.channel.stop_receiving();
    }

    fn hand_out<F>(&mut self, received: ReceiveResponse, handler: &mut impl FnMut(Delivery) -> F)
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.is_drained = self.options.stop_at_end
            && received.deliveries.is_empty()
            && !self.has_settled_since_receive;

        let extend_every = Duration::from_millis((received.lease_ms / 3).max(1));
        if self.held.is_empty() {
            (self.extend_every, self.last_extended) = (extend_every, Instant::now());
        }
        // Keep the shorter interval, since held deliveries may have an older, shorter lease.
        self.extend_every = self.extend_every.min(extend_every);
        for delivery in received.deliveries {
            let id = delivery.delivery_id.clone();
            let task = self.handlers.spawn(handler(delivery));
            self.held.insert(task.id(), (id, task));
        }
    }

    /// Takes the verdict of one handler, and of any others that have ended.
    fn collect(&mut self, first: Result<(Id, Result<(), Failure>), JoinError>) {
        for ended in
            [first].into_iter().chain(std::iter::from_fn(|| self.handlers.try_join_next_with_id()))
        {
            let (task, outcome) = ended
                .unwrap_or_else(|error| (error.id(), Err(Failure::retry("the handler panicked"))));
            if let Some((id, _)) = self.held.remove(&task) {
                self.unsent
                    .entry(outcome.err().map_or(Verdict::Ack, |it| it.0))
                    .or_default()
                    .push(id);
            }
            self.is_drained = false;
        }
    }

    fn extend(&mut self) {
        // Give the length explicitly, since the subscription's lease may have been shortened since
        // the last receive.
        let request = ExtendRequest::new(self.held.values().map(|(id, _)| id))
            .lease_ms(3 * self.extend_every.as_millis() as u64);
        let (channel, message) = (self.channel, WorkerMessage::default().extend(request));
        self.extending = Some(async move { channel.settle(&message).await }.boxed());
        (self.last_extended, self.check_after) =
            (Instant::now(), self.check_after.saturating_mul(2));
    }

    /// Cancels the handlers whose leases are lost. A failed extension is ignored, since the next
    /// one retries it.
    fn drop_lost(&mut self, extended: Result<SettleResponse, Error>) {
        let lost: std::collections::HashSet<_> =
            extended.into_iter().flat_map(|it| it.stale).collect();
        let before = self.held.len();
        self.cancel(|id| lost.contains(id));
        self.report.stale += (before - self.held.len()) as u64;
    }

    fn cancel(&mut self, is_chosen: impl Fn(&str) -> bool) {
        self.held.extract_if(|_, (id, _)| is_chosen(id)).for_each(|(_, (_, task))| task.abort());
    }

    fn count(&mut self, settled: Vec<(Verdict, SettleResponse)>) {
        (self.is_drained, self.has_settled_since_receive) = (false, true);
        for (verdict, response) in settled {
            *match verdict {
                Verdict::Ack => &mut self.report.acked,
                Verdict::Nack { .. } => &mut self.report.nacked,
                Verdict::Reject { .. } => &mut self.report.rejected,
                Verdict::Release => &mut self.report.released,
            } += response.accepted;
            self.report.stale += response.stale.len() as u64;
        }
    }

    /// Releases all that this worker still holds. It asks the broker for the list, since a
    /// cancelled receive may have leased records.
    async fn release_the_rest(&mut self) -> Result<(), Error> {
        let query = DeliveryQuery::default()
            .consumer_id(self.channel.consumer_id())
            .max_records(LARGEST_BATCH as u32);
        let held = self.subscription.deliveries(&query).await?.deliveries;
        let ids = held.into_iter().filter_map(|it| it.delivery_id).collect();
        // Close the session first, or released records would be pushed to it again on its remaining credit.
        self.channel.close().await;
        let released = settle(
            self.channel,
            self.subscription.client.retry_for,
            [(Verdict::Release, ids)].into(),
        )
        .await?;
        // Stale deliveries count too: closing the session released them.
        self.report.released +=
            released.iter().map(|(_, it)| it.accepted + it.stale.len() as u64).sum::<u64>();
        Ok(())
    }
}

async fn settle(
    channel: &Channel<'_>,
    patience: Duration,
    verdicts: Verdicts,
) -> Result<Vec<(Verdict, SettleResponse)>, Error> {
    let mut settled = Vec::new();
    for (verdict, ids) in &verdicts {
        for ids in ids.chunks(LARGEST_BATCH) {
            let message = to_message(verdict, ids);
            settled.push((verdict.clone(), retrying(patience, || channel.settle(&message)).await?));
        }
    }
    Ok(settled)
}

fn to_message(verdict: &Verdict, ids: &[String]) -> WorkerMessage {
    let message = WorkerMessage::default();
    match verdict {
        Verdict::Ack => message.ack(SettleRequest::new(ids)),
        Verdict::Release => message.release(SettleRequest::new(ids)),
        Verdict::Reject { reason } => message.reject(RejectRequest::new(ids).reason(reason)),
        Verdict::Nack { reason, delay } => {
            let mut request = NackRequest::new(ids).reason(reason);
            request.delay_ms = delay.map(|delay| delay.as_millis().try_into().unwrap_or(u64::MAX));
            message.nack(request)
        }
    }
}
