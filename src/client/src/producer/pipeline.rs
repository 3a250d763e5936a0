//! The producer's task. It gathers batches, and keeps several in flight on a session.
//!
//! When one fails, the session stores nothing behind it. All that were in flight are then settled
//! one at a time by plain requests, which is also how it works where no session can be had.

use std::{collections::VecDeque, future::pending, time::Duration};

use bytes::Bytes;
use mq_api::{BatchReceipt, ErrorBody, PublishSessionQuery};
use reqwest::Method;
use tokio::{
    sync::{mpsc::UnboundedReceiver, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    Job, Queued,
    sender::{Outcomes, Sender, Sent},
};
use crate::{
    Error,
    socket::{Opener, Socket},
};

const BATCH_BYTES: usize = 1 << 20;
const FULL_BATCHES_IN_FLIGHT: usize = 5;
/// With this many batches in flight, a batch that is not full keeps gathering records.
const SMALL_BATCHES_IN_FLIGHT: usize = 2;
const IDLE: Duration = Duration::from_secs(30);
/// After a failure plain requests are used for this long, so that repeated refusals don't open a
/// connection for each batch.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(super) struct Pipeline {
    sender: Sender,
    opener: Opener,
    socket: Option<Socket>,
    gathered: Vec<Queued>,
    gathered_bytes: usize,
    in_flight: VecDeque<Sent>,
    /// When the session was last heard from, or began to be waited for.
    waiting_since: Instant,
    /// A flush that is waiting. No more records are taken from the queue until it is answered.
    flush: Option<oneshot::Sender<Result<(), Error>>>,
}

impl Pipeline {
    pub fn new(sender: Sender) -> Self {
        Self {
            sender,
            opener: Opener::default(),
            socket: None,
            gathered: Vec::new(),
            gathered_bytes: 0,
            in_flight: VecDeque::new(),
            waiting_since: Instant::now(),
            flush: None,
        }
    }

    pub async fn run(mut self, mut queue: UnboundedReceiver<Job>) {
        let mut is_open = true;
        loop {
            while self.can_gather()
                && let Ok(job) = queue.try_recv()
            {
                self.take(job);
            }
            let most =
                if self.can_gather() { SMALL_BATCHES_IN_FLIGHT } else { FULL_BATCHES_IN_FLIGHT };
            if !self.gathered.is_empty() && self.in_flight.len() < most {
                self.send().await;
                continue;
            }
            if self.gathered.is_empty() && self.in_flight.is_empty() {
                if let Some(done) = self.flush.take() {
                    let _ = done.send(self.sender.take_failure());
                    continue;
                }
                if !is_open {
                    return;
                }
            }
            let patience =
                if self.in_flight.is_empty() { IDLE } else { self.sender.client.transport.timeout };
            let deadline =
                self.waiting_since.checked_add(patience).filter(|_| self.socket.is_some());
            tokio::select! {
                biased;
                job = queue.recv(), if is_open && self.can_gather() => match job {
                    Some(job) => self.take(job),
                    None => is_open = false,
                },
                answer = next(&mut self.socket) => self.settle(answer).await,
                () = sleep_until(deadline.unwrap_or(self.waiting_since)), if deadline.is_some() => {
                    match self.socket.take().filter(|_| !self.in_flight.is_empty()) {
                        Some(socket) => self.recover(Vec::new(), socket.broken("the operation timed out")).await,
                        None => continue,
                    }
                }
            }
        }
    }

    fn can_gather(&self) -> bool {
        self.flush.is_none()
            && self.gathered.len() < self.sender.options.batch_records
            && self.gathered_bytes < BATCH_BYTES
    }

    fn take(&mut self, job: Job) {
        match job {
            Job::Record(record) => {
                self.gathered_bytes += record.json.len();
                self.gathered.push(record);
            }
            Job::Flush(done) => self.flush = Some(done),
        }
    }

    async fn send(&mut self) {
        let records = std::mem::take(&mut self.gathered);
        self.gathered_bytes = 0;
        if self.socket.is_none() && !self.sender.has_stopped() {
            let Sender { client, stream, options, .. } = &self.sender;
            let query = PublishSessionQuery::default().strict_order(options.stop_on_error);
            let call = client.on_stream(Method::GET, stream, &["publish"]).query(&query);
            self.socket = self.opener.open(call.upgrade()).await;
        }
        let Some(socket) = &mut self.socket else { return self.sender.deliver(records).await };
        if self.in_flight.is_empty() {
            self.waiting_since = Instant::now();
        }
        let sent = self.sender.encode(records);
        let outcome = socket.send(sent.body.clone()).await;
        self.in_flight.push_back(sent);
        if let Err(error) = outcome {
            self.recover(Vec::new(), error).await;
        }
    }

    fn outcomes(&self, answer: &[u8], sent: &Sent) -> Outcomes {
        let receipt = serde_json::from_slice::<BatchReceipt>(answer).map_err(|flaw| {
            let error = serde_json::from_slice::<ErrorBody>(answer);
            error.map_or_else(
                |_| self.sender.client.transport.unexpected(101, flaw),
                |it| it.error.into(),
            )
        });
        self.sender.to_outcomes(receipt, sent.records.len())
    }

    async fn settle(&mut self, answer: Result<Bytes, Error>) {
        self.waiting_since = Instant::now();
        let outcomes = match (answer, self.in_flight.front()) {
            (Ok(answer), Some(sent)) => self.outcomes(&answer, sent),
            (Err(error), Some(_)) => return self.recover(Vec::new(), error).await,
            // An idle session has been ended.
            (_, None) => return self.socket = None,
        };
        if let Some(sent) = self.in_flight.pop_front_if(|_| outcomes.iter().all(Result::is_ok)) {
            return sent
                .records
                .into_iter()
                .zip(outcomes)
                .for_each(|(record, it)| self.sender.settle(record, it));
        }
        // Read the answers to the other batches in flight, to learn which were stored.
        let (mut known, transport) = (vec![outcomes], &self.sender.client.transport);
        while let Some(sent) = self.in_flight.get(known.len())
            && let Ok(Ok(answer)) =
                tokio::time::timeout(transport.timeout, next(&mut self.socket)).await
        {
            known.push(self.outcomes(&answer, sent));
        }
        self.recover(known, transport.no_answer("the session has ended")).await;
    }

    /// Settles every batch in flight. `known` has the outcomes of the first ones; the rest got no
    /// answer, because of `cause`.
    async fn recover(&mut self, known: Vec<Outcomes>, cause: Error) {
        self.socket = None;
        self.opener.pause(PAUSE_AFTER_FAILURE);
        let mut known = known.into_iter();
        while let Some(sent) = self.in_flight.pop_front() {
            let outcomes =
                known.next().unwrap_or_else(|| vec![Err(cause.clone()); sent.records.len()]);
            self.sender.resume(sent, outcomes).await;
        }
    }
}

async fn next(socket: &mut Option<Socket>) -> Result<Bytes, Error> {
    match socket {
        Some(socket) => socket.next().await,
        None => pending().await,
    }
}
