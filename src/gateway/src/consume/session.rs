//! A worker that is pushed deliveries against its credit, and whose leases end when it goes.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, maybe_done},
    stream::FuturesOrdered,
};
use mq_actors::{DeliveryId, Subscription, memory::Reservation};
use mq_api::{ErrorCode, SettleResponse};
use mq_model::{Refusal, limits, queue::Verdict};
use tokio::{task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Leased, Settlement,
    in_order::{Open, poll_in_order},
};
use crate::{Caller, Error};

/// The subscription is asked again this often, with the worker's credit and quotas as they are then.
const WAIT: Duration = Duration::from_secs(20);
/// Between two tries that gave nothing.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const INTERRUPT_PAUSE: Duration = Duration::from_millis(10);
const INTERRUPTS: u32 = 200;
/// No more is read from a worker that has this many settlements unanswered.
const OPEN_SETTLEMENTS: usize = 64;
/// A shorter list of leases is not worth sifting.
const SIFTED_LEASES: usize = 4 * limits::PAGE_RECORDS as usize;

pub enum Event {
    /// With the memory that they hold.
    Deliveries(Leased, Reservation),
    /// These come in the order of their settlements.
    Settled(Result<SettleResponse, Error>),
}

type Leasing = Result<(Leased, Reservation), Error>;

/// How many records were asked for, and what came of that.
type Reply = (usize, Leasing);

/// A settlement's answer, and what was leased in its commit if that was asked for.
type Settling = BoxFuture<'static, (Result<SettleResponse, Error>, Option<Reply>)>;

pub struct ConsumeSession {
    worker: Arc<Worker>,
    /// What has not been asked for yet.
    credit: u64,
    /// What those that are open have asked for.
    asked: u64,
    /// How many requests for deliveries are open, in `waiting` or with one of `settling`.
    requests: usize,
    /// Whether the last one got less than it asked for.
    is_caught_up: bool,
    waiting: Vec<Open<Reply>>,
    settling: FuturesOrdered<Settling>,
    ready: VecDeque<Event>,
    /// All that it holds, and some that it has settled since they were last sifted.
    leases: Vec<DeliveryId>,
    sift_at: usize,
    /// How many of the first leases are being sifted, and the task that gives those that are left.
    sifting: Option<(usize, JoinHandle<Vec<DeliveryId>>)>,
    /// What becomes of those when the session ends.
    last_verdict: Option<Verdict>,
}

struct Worker {
    caller: Caller,
    subscription: Subscription,
    consumer: String,
    stopped: CancellationToken,
}

impl Worker {
    /// The caller and the subscription as they are now.
    async fn refreshed(&self) -> Result<(Caller, Subscription), Error> {
        let caller = self.caller.renewed().await?;
        let (broker, Subscription { stream, def }) = (&caller.gateway.broker, &self.subscription);
        let latest = broker.subscription(broker.refreshed(stream)?, &def.name)?;
        match latest.def.id == def.id {
            true => Ok((caller, latest)),
            false => Err(Refusal::SubscriptionDeleted.into()),
        }
    }

    async fn wait_for_deliveries(&self, records: usize) -> Leasing {
        let turn = self.stopped.run_until_cancelled(self.caller.wait_to_read()).await;
        turn.ok_or_else(nothing_leased)?;
        let (caller, subscription) = self.refreshed().await?;
        caller.catch_up().await?;
        let options = caller.read_options(records, WAIT)?;
        let no_acks = Settlement::new(Verdict::Ack, Vec::new())?;
        let leased = caller.receive(&subscription, &self.consumer, no_acks, &options).await?.1?;
        Ok((leased, options.memory))
    }

    /// With `records`, the settlement is an ack, and up to that many are leased in its commit.
    async fn settle(
        &self,
        settlement: Settlement,
        records: Option<usize>,
    ) -> Result<(SettleResponse, Option<Leasing>), Error> {
        let (caller, subscription) = self.refreshed().await?;
        caller.await_turn().await?;
        caller.catch_up().await?;
        let options = records.and_then(|it| caller.read_options(it, Duration::ZERO).ok());
        let Some(options) = options else {
            return Ok((caller.settle(&subscription, settlement).await?, None));
        };
        let (settled, leased) =
            caller.receive(&subscription, &self.consumer, settlement, &options).await?;
        Ok((settled, Some(leased.map(|it| (it, options.memory)))))
    }
}

fn nothing_leased() -> Error {
    Error::new(ErrorCode::Unavailable, "nothing was leased")
}

fn may_pass(error: &Error) -> bool {
    matches!(error.0.code.status(), 429 | 503 | 507)
}

impl ConsumeSession {
    pub fn new(caller: Caller, subscription: Subscription, consumer: String) -> Self {
        // An attempt is used, or a record that makes its worker crash would come for ever.
        let reason = Some("the worker's connection was lost".into());
        Self {
            worker: Arc::new(Worker {
                caller,
                subscription,
                consumer,
                stopped: CancellationToken::new(),
            }),
            credit: 0,
            asked: 0,
            requests: 0,
            is_caught_up: false,
            waiting: Vec::new(),
            settling: FuturesOrdered::new(),
            ready: VecDeque::new(),
            leases: Vec::new(),
            sift_at: SIFTED_LEASES,
            sifting: None,
            last_verdict: Some(Verdict::Nack { reason, delay_ms: Some(0) }),
        }
    }

    /// For a protocol that keeps its own list of what its worker holds. It must end with [`Self::stop`].
    pub(crate) fn without_leases(mut self) -> Self {
        self.last_verdict = None;
        self
    }

    /// How many more it may give, with those that it has asked for already. Those can't be taken back.
    pub(crate) fn set_credit(&mut self, records: u64) {
        let unsent = self.ready.iter().map(|it| match it {
            Event::Deliveries(leased, _) => leased.deliveries.len() as u64,
            Event::Settled(_) => 0,
        });
        self.credit = records.saturating_sub(self.asked + unsent.sum::<u64>());
    }

    pub fn add_credit(&mut self, records: u32) {
        self.credit = self.credit.saturating_add(records.into());
    }

    /// Whether deliveries may come without further credit.
    pub(crate) fn is_asking(&self) -> bool {
        self.requests > 0 || !self.ready.is_empty()
    }

    pub fn can_take_more(&self) -> bool {
        self.settling.len() < OPEN_SETTLEMENTS
    }

    /// How many records to ask for now, if any.
    ///
    /// A worker that has caught up splits its credit between two requests. While one is answered
    /// and made anew, the other is there for the next commit to lease to. A cluster does not lease
    /// that way, and might answer them out of order.
    fn start_asking(&mut self) -> Option<usize> {
        let is_split = self.is_caught_up && !self.worker.caller.broker().is_clustered();
        let records = match (self.requests, is_split) {
            (0, true) => self.credit.div_ceil(2),
            (0, false) | (1, true) => self.credit,
            _ => 0,
        };
        let records = Some(records.min(limits::PAGE_RECORDS.into())).filter(|it| *it > 0)?;
        (self.credit, self.requests) = (self.credit - records, self.requests + 1);
        self.asked += records;
        Some(records as usize)
    }

    /// Gives the answer that was sent first.
    fn poll_waiting(waiting: &mut Vec<Open<Reply>>, context: &mut Context<'_>) -> Poll<Reply> {
        poll_in_order(waiting, context, |(_, leasing)| {
            Some(leasing.as_ref().ok()?.0.deliveries.first()?.sequence)
        })
    }

    /// Its answer comes from [`Self::next`]. `memory` is what its message has reserved.
    pub fn settle(&mut self, settlement: Settlement, memory: Reservation) {
        let has_backlog = settlement.verdict == Verdict::Ack && !self.is_caught_up;
        let records = has_backlog.then(|| self.start_asking()).flatten();
        let (worker, span) = (Arc::clone(&self.worker), self.worker.caller.span());
        let settled = async move {
            let (answer, leasing) = match worker.settle(settlement, records).await {
                Ok((answer, leasing)) => (Ok(answer), leasing),
                Err(error) => (Err(error), None),
            };
            drop(memory);
            (answer, records.map(|asked| (asked, leasing.unwrap_or_else(|| Err(nothing_leased())))))
        };
        self.settling.push_back(settled.instrument(span).boxed());
    }

    /// An error ends the session. It loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            while let Some(records) = self.start_asking() {
                let worker = Arc::clone(&self.worker);
                let waiting = async move {
                    let (started, leasing) =
                        (Instant::now(), worker.wait_for_deliveries(records).await);
                    if !leasing.as_ref().is_ok_and(|(it, _)| !it.deliveries.is_empty()) {
                        worker
                            .stopped
                            .run_until_cancelled(tokio::time::sleep_until(started + RETRY_PAUSE))
                            .await;
                    }
                    (records, leasing)
                };
                self.waiting
                    .push(maybe_done(waiting.instrument(self.worker.caller.span()).boxed()));
            }
            let (asked, leasing) = tokio::select! {
                biased;
                Some((answer, reply)) = self.settling.next() => {
                    self.ready.push_back(Event::Settled(answer));
                    let Some(reply) = reply else { continue };
                    reply
                }
                reply = poll_fn(|context| Self::poll_waiting(&mut self.waiting, context)) => reply,
            };
            let got = leasing.as_ref().map_or(0, |(it, _)| it.deliveries.len());
            self.credit = self.credit.saturating_add(asked.saturating_sub(got) as u64);
            self.asked -= asked as u64;
            (self.requests, self.is_caught_up) = (self.requests - 1, got < asked);
            match leasing {
                Ok((leased, memory)) if got > 0 => {
                    if self.last_verdict.is_some() {
                        self.note_leases(&leased);
                    }
                    self.ready.push_back(Event::Deliveries(leased, memory));
                }
                Err(error) if !may_pass(&error) => return Err(error),
                _ => {}
            }
        }
    }

    /// Whether [`Self::next`] would give an event at once.
    pub fn has_more(&self) -> bool {
        !self.ready.is_empty()
    }

    fn note_leases(&mut self, leased: &Leased) {
        if let Some((count, task)) = self.sifting.take_if(|(_, task)| task.is_finished())
            && let Some(Ok(left)) = tokio::task::unconstrained(task).now_or_never()
        {
            self.leases.splice(..count, left);
            self.sift_at = SIFTED_LEASES.max(2 * self.leases.len());
        }
        if self.leases.len() >= self.sift_at && self.sifting.is_none() {
            let (worker, leases) = (Arc::clone(&self.worker), self.leases.clone());
            let sift = async move {
                let broker = &worker.caller.gateway.broker;
                broker.still_leased(&worker.subscription.refreshed(broker), leases).await
            };
            self.sifting = Some((self.leases.len(), tokio::spawn(sift)));
        }
        self.leases.extend(leased.deliveries.iter().map(|it| it.id));
    }

    /// For a worker that says goodbye. What it holds is given back without using an attempt.
    /// Gives the answers that it was still owed.
    pub async fn close(mut self) -> Vec<Result<SettleResponse, Error>> {
        self.last_verdict = Some(Verdict::Release);
        self.end().await
    }

    /// For a broker that stops. The worker can still settle what it holds, here later or on another node.
    pub async fn keep_leases(mut self) -> Vec<Result<SettleResponse, Error>> {
        self.last_verdict = None;
        self.end().await
    }

    /// As [`Self::keep_leases`], but it has its requests answered. One that is merely dropped may still lease a record.
    pub(crate) async fn stop(mut self) -> Vec<Result<SettleResponse, Error>> {
        let worker = Arc::clone(&self.worker);
        worker.stopped.cancel();
        // A request may still be on its way to the subscription.
        let interrupt = async {
            for _ in 0..INTERRUPTS {
                let _ =
                    worker.caller.broker().interrupt(&worker.subscription, &worker.consumer).await;
                tokio::time::sleep(INTERRUPT_PAUSE).await;
            }
        };
        let answered = async {
            while !self.waiting.is_empty() {
                let (_, leasing) =
                    poll_fn(|context| Self::poll_waiting(&mut self.waiting, context)).await;
                self.ready
                    .extend(leasing.map(|(leased, memory)| Event::Deliveries(leased, memory)));
            }
        };
        tokio::select! {
            biased;
            () = answered => {}
            _ = tokio::time::timeout(INTERRUPTS * 2 * INTERRUPT_PAUSE, interrupt) => {}
        }
        self.keep_leases().await
    }

    /// Finishes the settlements under way, releases what the worker never got, and ends the other leases.
    fn end(&mut self) -> impl Future<Output = Vec<Result<SettleResponse, Error>>> + use<> {
        let (worker, verdict) = (Arc::clone(&self.worker), self.last_verdict.take());
        let (mut leases, mut settling) =
            (std::mem::take(&mut self.leases), std::mem::take(&mut self.settling));
        let (ready, mut waiting) =
            (std::mem::take(&mut self.ready), std::mem::take(&mut self.waiting));
        let answered =
            || poll_fn(|context| Self::poll_waiting(&mut waiting, context)).now_or_never();
        let last = Vec::from_iter(std::iter::from_fn(answered).filter_map(|(_, it)| it.ok()));
        drop(waiting);
        async move {
            let (mut answers, mut unsent) =
                (Vec::new(), Vec::from_iter(last.into_iter().map(|it| it.0)));
            for event in ready {
                match event {
                    Event::Settled(answer) => answers.push(answer),
                    Event::Deliveries(leased, _) => unsent.push(leased),
                }
            }
            while let Some((answer, reply)) = settling.next().await {
                answers.push(answer);
                unsent.extend(reply.and_then(|(_, it)| it.ok()).map(|it| it.0));
            }
            let unsent =
                Vec::from_iter(unsent.iter().flat_map(|it| &it.deliveries).map(|it| it.id));
            leases.retain(|_| verdict.is_some());
            if !unsent.is_empty() || !leases.is_empty() {
                let (caller, broker) = (&worker.caller, &worker.caller.gateway.broker);
                // Whatever fails here comes again when its lease runs out.
                let (_, subscription) =
                    (caller.catch_up().await, worker.subscription.refreshed(broker));
                broker.settle(&subscription, &Verdict::Release, &unsent).await;
                broker.settle(&subscription, &verdict.unwrap_or(Verdict::Release), &leases).await;
            }
            answers
        }
    }
}

impl Drop for ConsumeSession {
    fn drop(&mut self) {
        if self.last_verdict.is_some() {
            tokio::spawn(self.end());
        }
    }
}
