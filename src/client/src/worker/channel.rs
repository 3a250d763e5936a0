//! A worker's connection to its subscription: a session if one can be opened, and otherwise plain requests.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use mq_api::{
    ReceiveRequest, ReceiveResponse, SettleRequest, SettleResponse, WorkerEvent, WorkerMessage,
    build,
};
use reqwest::Method;
use tokio::{
    sync::{Mutex, Notify, mpsc, oneshot},
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use crate::{
    Error, Subscription,
    socket::{Opener, Socket},
    transport::to_json,
};

const RECEIVE_WAIT_MS: u64 = 20_000;
const THROTTLED_WAIT_MS: u64 = 1000;
/// A session that has been silent for this long is asked whether it is still there.
const SILENCE: Duration = Duration::from_secs(20);

type Answer<T> = oneshot::Sender<Result<T, Error>>;

enum Call {
    Receive(u32, Answer<ReceiveResponse>),
    Settle(Box<WorkerMessage>, Answer<SettleResponse>),
    /// From now on, release any deliveries that the broker pushes.
    StopReceiving,
}

pub(super) struct Channel<'a> {
    subscription: &'a Subscription,
    consumer_id: String,
    /// If set, no session is opened, since only a plain receive reports that nothing is ready.
    stops_at_end: bool,
    opener: Mutex<Opener>,
    lost: Arc<Notify>,
    session: std::sync::Mutex<Option<(mpsc::UnboundedSender<Call>, JoinHandle<()>)>>,
}

impl<'a> Channel<'a> {
    pub fn new(subscription: &'a Subscription, consumer_id: String, stops_at_end: bool) -> Self {
        Self {
            subscription,
            consumer_id,
            stops_at_end,
            opener: Mutex::default(),
            lost: Arc::default(),
            session: None.into(),
        }
    }

    pub fn consumer_id(&self) -> &str {
        &self.consumer_id
    }

    fn calls(&self) -> Option<mpsc::UnboundedSender<Call>> {
        let session = self.session.lock().ok()?;
        session.as_ref().map(|(calls, _)| calls.clone()).filter(|calls| !calls.is_closed())
    }

    /// Gives `None` if there is no session.
    async fn ask<T>(&self, call: impl FnOnce(Answer<T>) -> Call) -> Option<Result<T, Error>> {
        let (answer, answered) = oneshot::channel();
        self.calls()?.send(call(answer)).ok()?;
        answered.await.ok()
    }

    async fn open(&self) -> Option<()> {
        let query = build!(mq_api::ConsumeSessionQuery { consumer_id: self.consumer_id.clone() });
        let handshake = async {
            let Subscription { client, stream, name } = self.subscription.clone();
            let subscription = Subscription { client: client.starting_at(None), stream, name };
            subscription.client.go_to_leader_of(&subscription.stream).await;
            subscription.call(Method::GET, &["consume"]).query(&query).upgrade().await
        };
        let (socket, (calls, queue)) =
            (self.opener.lock().await.open(handshake).await?, mpsc::unbounded_channel());
        *self.session.lock().ok()? =
            Some((calls, tokio::spawn(Session::new(socket).run(queue, Arc::clone(&self.lost)))));
        Some(())
    }

    /// Waits for at most `room` deliveries.
    pub async fn receive(&self, room: u32) -> Result<ReceiveResponse, Error> {
        if !self.stops_at_end && self.calls().is_none() {
            self.open().await;
        }
        if let Some(received) = self.ask(|answer| Call::Receive(room, answer)).await {
            return received;
        }
        let mut wait_ms = if self.stops_at_end { 0 } else { RECEIVE_WAIT_MS };
        loop {
            let request = ReceiveRequest::new(&self.consumer_id).max_records(room).wait_ms(wait_ms);
            let received = self.subscription.receive(&request).await?;
            if !self.stops_at_end || !received.deliveries.is_empty() || !self.is_throttled().await?
            {
                return Ok(received);
            }
            wait_ms = THROTTLED_WAIT_MS;
        }
    }

    /// Whether records are ready, and a throttle may be what keeps them back.
    async fn is_throttled(&self) -> Result<bool, Error> {
        let info = self.subscription.info().await?;
        Ok(info.throttled && !info.paused && info.ready > info.blocked)
    }

    pub async fn settle(&self, message: &WorkerMessage) -> Result<SettleResponse, Error> {
        if let Some(settled) = self.ask(|answer| Call::Settle(message.clone().into(), answer)).await
        {
            return settled;
        }
        match message {
            WorkerMessage { ack: Some(it), .. } => self.subscription.ack(it).await,
            WorkerMessage { nack: Some(it), .. } => self.subscription.nack(it).await,
            WorkerMessage { extend: Some(it), .. } => self.subscription.extend(it).await,
            WorkerMessage { release: Some(it), .. } => self.subscription.release(it).await,
            WorkerMessage { reject: Some(it), .. } => self.subscription.reject(it).await,
            _ => Ok(SettleResponse::default()),
        }
    }

    /// Ends when a session has broken.
    pub async fn lost(&self) {
        self.lost.notified().await;
    }

    pub fn stop_receiving(&self) {
        self.calls().inspect(|calls| drop(calls.send(Call::StopReceiving)));
    }

    /// Ends the session in good order, which gives back what it still holds.
    pub async fn close(&self) {
        let session = self.session.lock().ok().and_then(|mut it| it.take());
        if let Some((calls, task)) = session {
            drop(calls);
            let _ = task.await;
        }
    }
}

struct Session {
    socket: Socket,
    /// Granted, and not yet used by the broker.
    credit: u32,
    /// Deliveries that have come since the last receive was answered.
    pushed: VecDeque<ReceiveResponse>,
    receiver: Option<Answer<ReceiveResponse>>,
    /// Settlements that await their answers, in the order sent. `None` is a release that the
    /// session made itself.
    settlements: VecDeque<Option<Answer<SettleResponse>>>,
    is_receiving: bool,
    waiting_since: Instant,
}

impl Session {
    fn new(socket: Socket) -> Self {
        let (pushed, settlements) = Default::default();
        Self {
            socket,
            credit: 0,
            pushed,
            receiver: None,
            settlements,
            is_receiving: true,
            waiting_since: Instant::now(),
        }
    }

    async fn run(mut self, mut calls: mpsc::UnboundedReceiver<Call>, lost: Arc<Notify>) {
        let error = loop {
            let is_owed = !self.settlements.is_empty();
            let deadline = self.waiting_since.checked_add(if is_owed {
                self.socket.patience()
            } else {
                SILENCE
            });
            let outcome = tokio::select! {
                biased;
                call = calls.recv() => match call {
                    Some(call) => self.take(call).await,
                    None => return self.socket.close().await,
                },
                event = self.socket.next() => event.and_then(|it| self.hear(&it)),
                () = sleep_until(deadline.unwrap_or(self.waiting_since)), if deadline.is_some() => match is_owed {
                    true => Err(self.socket.broken("the operation timed out")),
                    false => self.release(Vec::new()).await,
                },
            };
            if let Err(error) = async {
                outcome?;
                self.hand_over().await
            }
            .await
            {
                break error;
            }
        };
        calls.close();
        lost.notify_one();
        self.receiver.into_iter().for_each(|it| drop(it.send(Err(error.clone()))));
        self.settlements.into_iter().flatten().for_each(|it| drop(it.send(Err(error.clone()))));
    }

    async fn send(&mut self, message: &WorkerMessage) -> Result<(), Error> {
        self.socket.send(to_json(message)?.into()).await
    }

    async fn settle(
        &mut self,
        message: &WorkerMessage,
        answer: Option<Answer<SettleResponse>>,
    ) -> Result<(), Error> {
        if self.settlements.is_empty() {
            self.waiting_since = Instant::now();
        }
        self.settlements.push_back(answer);
        self.send(message).await
    }

    async fn release(&mut self, ids: Vec<String>) -> Result<(), Error> {
        self.settle(&WorkerMessage::default().release(SettleRequest::new(ids)), None).await
    }

    async fn take(&mut self, call: Call) -> Result<(), Error> {
        match call {
            Call::Settle(message, answer) => return self.settle(&message, Some(answer)).await,
            Call::StopReceiving => self.is_receiving = false,
            Call::Receive(room, answer) => {
                self.receiver = Some(answer);
                let pushed: usize = self.pushed.iter().map(|it| it.deliveries.len()).sum();
                if let more @ 1.. = room.saturating_sub(self.credit + pushed as u32) {
                    self.credit += more;
                    return self.send(&WorkerMessage::default().credit(more)).await;
                }
            }
        }
        Ok(())
    }

    fn hear(&mut self, json: &[u8]) -> Result<(), Error> {
        self.waiting_since = Instant::now();
        let event: WorkerEvent =
            serde_json::from_slice(json).map_err(|flaw| self.socket.broken(flaw))?;
        event.error.map_or(Ok(()), Err)?;
        if let Some(outcome) = event.settled.map(Ok).or(event.not_settled.map(|it| Err(it.into())))
        {
            self.settlements.pop_front().flatten().map(|answer| answer.send(outcome));
        }
        if let Some(lease_ms) = event.lease_ms {
            self.credit = self.credit.saturating_sub(event.deliveries.len() as u32);
            self.pushed
                .push_back(build!(ReceiveResponse { deliveries: event.deliveries, lease_ms }));
        }
        Ok(())
    }

    async fn hand_over(&mut self) -> Result<(), Error> {
        while !self.is_receiving
            && let Some(unwanted) = self.pushed.pop_front()
        {
            self.release(unwanted.deliveries.into_iter().map(|it| it.delivery_id).collect())
                .await?;
        }
        if let Some(receiver) = self.receiver.take_if(|_| !self.pushed.is_empty())
            && let Some(received) = self.pushed.pop_front()
            && let Err(Ok(unwanted)) = receiver.send(Ok(received))
        {
            self.pushed.push_front(unwanted);
        }
        Ok(())
    }
}
