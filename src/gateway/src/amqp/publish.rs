//! Routing the messages that a channel has received, so that they can be stored together.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bytes::{Buf, BufMut, Bytes};
use mq_model::{
    Action, Quota, Refusal, StreamDef, StreamId,
    amqp::{Message, Route, stream_name},
    limits,
};

use super::AmqpClient;
use crate::{Caller, Error, Kind, Need, Policy, operations::PUBLISH_BATCH};

/// The queue that stands for a channel's direct replies. Their addresses start with it.
pub const REPLY_TO: &str = "amq.rabbitmq.reply-to";

static START: Policy =
    Policy { need: Need::Somewhere(&[Action::Publish]), kind: Kind::Traffic, ..PUBLISH };
static PUBLISH: Policy = PUBLISH_BATCH.at("basic.publish");

const ROUND_BYTES: usize = 4 * limits::MIB as usize;
/// Of a message in a queue. Each takes memory until it is stored.
const ROUND_COPIES: usize = 100_000;

/// What has become of a message. Where queues differ, the last of these counts.
#[derive(Clone, Debug)]
pub enum Outcome {
    Unroutable,
    Stored,
    /// A queue was at its length limit, and is set to refuse.
    Overflowed,
    /// Sending it again would not help.
    Refused(Error),
}

/// A message by its index, and how long it is held back.
pub(super) type Entry = (usize, Option<u64>);

/// A queue, and the messages that it has still to get.
pub(super) struct Destination {
    pub stream: Arc<StreamDef>,
    /// Who pays.
    pub caller: Caller,
    pub entries: Vec<Entry>,
    /// One of them has been refused, and they are now sent singly to find which.
    pub is_singly: bool,
}

/// Messages that share a commit in each of their queues.
pub struct Round {
    pub(super) client: Arc<AmqpClient>,
    pub(super) caller: Caller,
    /// It picks the partition of messages without a key, so that those of one channel keep their order.
    pub(super) spread: u64,
    pub(super) messages: Vec<Message>,
    pub(super) outcomes: Vec<Outcome>,
    pub(super) destinations: BTreeMap<StreamId, Destination>,
    pub(super) replies: Vec<usize>,
    bytes: usize,
    copies: usize,
    /// By exchange, and for the default one by queue.
    callers: HashMap<(bool, Arc<str>), Caller>,
    /// Of the last message, if the next with its exchange and key goes the same way.
    last_route: Option<(Caller, Route)>,
}

pub(super) fn encode_reply(message: &Message) -> Bytes {
    let mut bytes = Vec::with_capacity(4 + message.bytes());
    bytes.put_u32(message.properties.len() as u32);
    bytes.extend_from_slice(&message.properties);
    bytes.extend_from_slice(&message.body);
    bytes.into()
}

/// An empty one only asks whether anyone listens.
pub(super) fn decode_reply(address: &Arc<str>, mut bytes: Bytes) -> Option<Message> {
    let length = bytes.try_get_u32().ok().filter(|it| *it as usize <= bytes.len())?;
    let properties = bytes.split_to(length as usize);
    Some(Message { exchange: "".into(), routing_key: Arc::clone(address), properties, body: bytes })
}

fn is_reply_address(name: &str) -> bool {
    name.strip_prefix(REPLY_TO).is_some_and(|rest| rest.starts_with('.'))
}

impl AmqpClient {
    /// `None` if `name` is no address of direct replies.
    pub async fn is_listened_to(&self, name: &str) -> Option<bool> {
        match is_reply_address(name) {
            true => Some(self.broker().amqp().reply(self.tenant(), name, &Bytes::new()).await),
            false => None,
        }
    }
}

impl Round {
    /// Its messages go by all definitions that have been acknowledged so far.
    pub async fn start(client: &Arc<AmqpClient>, channel: u16) -> Result<Self, Error> {
        Ok(Self::of(client, client.enter(&START, "exchange", "amq.default").await?, channel))
    }

    /// For a transaction that only settles.
    pub fn empty(client: &Arc<AmqpClient>) -> Self {
        Self::of(client, client.caller.clone(), 0)
    }

    fn of(client: &Arc<AmqpClient>, caller: Caller, channel: u16) -> Self {
        let (messages, outcomes, destinations, replies, callers) = Default::default();
        let (client, spread) = (Arc::clone(client), client.id.connection + u64::from(channel));
        Self {
            client,
            caller,
            spread,
            messages,
            outcomes,
            destinations,
            replies,
            bytes: 0,
            copies: 0,
            callers,
            last_route: None,
        }
    }

    /// A publisher with a rate overdraws it by no more than a second's worth.
    pub fn is_full(&self) -> bool {
        let most = |quota, most: usize| {
            self.caller.payer().limit(quota).map_or(most, |it| most.min(it as usize))
        };
        self.messages.len() >= most(Quota::PublishRecords, limits::BATCH_RECORDS)
            || self.bytes >= most(Quota::PublishBytes, ROUND_BYTES)
            || self.copies >= ROUND_COPIES
    }

    /// Whether it has more than one transaction takes.
    pub fn is_too_large(&self) -> bool {
        self.copies.max(self.messages.len()) > limits::BATCH_RECORDS
            || self.bytes as u64 > limits::REQUEST_BYTES
    }

    fn caller_for(&mut self, is_queue: bool, name: &Arc<str>) -> Result<Caller, Error> {
        if let Some(known) = self.callers.get(&(is_queue, Arc::clone(name))) {
            return Ok(known.clone());
        }
        let caller = self.client.authorize(
            &PUBLISH,
            if is_queue { "stream" } else { "exchange" },
            &stream_name(name),
        )?;
        self.callers.insert((is_queue, Arc::clone(name)), caller.clone());
        Ok(caller)
    }

    /// The grant is on the exchange, whose bindings someone with the grants for that has made.
    /// The default exchange leads to any queue, so there it is on the queue.
    fn route(&mut self, message: &Message, more_keys: &[String]) -> Result<(Caller, Route), Error> {
        let Message { exchange, routing_key, .. } = message;
        let caller = self.caller_for(
            exchange.is_empty(),
            if exchange.is_empty() { routing_key } else { exchange },
        )?;
        for key in more_keys.iter().filter(|_| exchange.is_empty()) {
            self.caller_for(true, &key.as_str().into())?;
        }
        let keys = Vec::from_iter(
            [&**routing_key].into_iter().chain(more_keys.iter().map(String::as_str)),
        );
        let route = self.client.broker().with_catalog(|catalog| {
            if !exchange.is_empty() && catalog.exchange(caller.tenant(), exchange)?.is_internal {
                return Err(Refusal::Reserved(format!(
                    "cannot publish to internal exchange '{exchange}'"
                )));
            }
            Ok(catalog.route(caller.tenant(), exchange, &keys, || message.headers()))
        })?;
        Ok((caller, route))
    }

    /// A message that is refused here is not added.
    pub fn add(&mut self, message: Message) -> Result<(), Error> {
        let (routing, index) = (message.routing()?, self.messages.len());
        let is_like_last = self.messages.last().is_some_and(|it| {
            (&it.exchange, &it.routing_key) == (&message.exchange, &message.routing_key)
        });
        let known = self.last_route.take().filter(|_| is_like_last && routing.more_keys.is_empty());
        let mut outcome = Outcome::Unroutable;
        if message.exchange.is_empty() && is_reply_address(&message.routing_key) {
            self.replies.push(index);
        } else {
            let (caller, route) =
                known.map_or_else(|| self.route(&message, &routing.more_keys), Ok)?;
            for (stream, is_delayed) in &route.queues {
                let new = || Destination {
                    stream: Arc::clone(stream),
                    caller: caller.clone(),
                    entries: Vec::new(),
                    is_singly: false,
                };
                self.destinations
                    .entry(stream.id)
                    .or_insert_with(new)
                    .entries
                    .push((index, routing.delay_ms.filter(|_| *is_delayed)));
                outcome = Outcome::Stored;
            }
            self.copies += route.queues.len();
            self.last_route = (!route.depends_on_headers && routing.more_keys.is_empty())
                .then_some((caller, route));
        }
        self.bytes += message.bytes();
        self.messages.push(message);
        self.outcomes.push(outcome);
        Ok(())
    }

    /// In the order in which they were added. They are final once nothing is left to store.
    pub fn into_outcomes(self) -> impl Iterator<Item = (Message, Outcome)> {
        let unroutable =
            self.outcomes.iter().filter(|it| matches!(it, Outcome::Unroutable)).count();
        self.caller
            .gateway
            .counters
            .unroutable_messages
            .fetch_add(unroutable as u64, std::sync::atomic::Ordering::Relaxed);
        self.messages.into_iter().zip(self.outcomes)
    }
}
