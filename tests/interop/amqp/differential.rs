//! Sends the same random operations to `mq` and to RabbitMQ, and compares answers, deliveries, returns,
//! errors and counts after each. `MQ_TEST_SEEDS=FROM..TO` runs other seeds.
//!
//! It leaves out what depends on timing in RabbitMQ too, and the differences that `docs/amqp.md` lists.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use fastrand::Rng;
use mq_harness::{
    Broker,
    amqp::{Amqp, Closed, Login, Outcome, method_frame, table},
    method,
};
use serde_json::{Value, json};

use super::{
    operations::{EXCHANGES, Operation, QUEUES, any_operation},
    rabbit::Rabbit,
};

const STEPS: usize = 150;

/// One connection to one of the brokers.
struct Side {
    address: SocketAddr,
    amqp: Amqp,
    channel: u16,
    /// For looking at the queues, which closes it if one is missing.
    probe: u16,
    /// Tags differ where two queues deliver at once. So these are by queue, each with the body and the tag.
    unacked: BTreeMap<String, Vec<(Value, Value)>>,
    /// By queue, with whether it takes no acks.
    consumers: BTreeMap<String, bool>,
    /// What has come unasked, by consumer.
    events: BTreeMap<String, Vec<Value>>,
}

fn describe(closed: &Closed) -> Value {
    json!({"code": closed.code, "closes_connection": closed.is_connection, "method": closed.method})
}

impl Side {
    fn connect(address: SocketAddr) -> Self {
        let mut amqp = Amqp::connect(address, Login::default()).unwrap();
        let (channel, probe, (unacked, consumers, events)) =
            (amqp.channel, amqp.open_channel(false).unwrap(), Default::default());
        Self { address, amqp, channel, probe, unacked, consumers, events }
    }

    fn reopen(&mut self) {
        self.take_events();
        (self.channel, self.unacked, self.consumers) =
            (self.amqp.open_channel(true).unwrap(), BTreeMap::new(), BTreeMap::new());
    }

    fn note_delivery(&mut self, queue: &str, message: &mut Value, is_acked: bool) {
        let tag = message.as_object_mut().unwrap().remove("tag").unwrap();
        self.unacked
            .entry(queue.into())
            .or_default()
            .extend((!is_acked).then(|| (message["body"].clone(), tag)));
    }

    fn take_events(&mut self) {
        while let Some(mut event) = self.amqp.events.pop_front() {
            let consumer = event["consumer"].as_str().unwrap_or_default().to_owned();
            event.as_object_mut().unwrap().remove("channel");
            if event["kind"] == "deliver" {
                self.note_delivery(
                    &consumer,
                    &mut event,
                    self.consumers.get(&consumer) == Some(&true),
                );
            } else {
                self.consumers.remove(&consumer);
            }
            self.events.entry(consumer).or_default().push(event);
        }
    }

    fn try_operation(&mut self, operation: &Operation, body: &str) -> Outcome<Value> {
        let amqp = &mut self.amqp;
        Ok(match operation.clone() {
            Operation::Exchange(name, kind, settings) => {
                json!(amqp.exchange(name, kind, settings)?)
            }
            Operation::DeleteExchange(name, if_unused) => {
                amqp.call(method!(Exchange, exchange, Delete { exchange: name.into(), if_unused }))?
                    .1
            }
            Operation::Queue(name, settings) => json!(amqp.declare(name, settings)?),
            Operation::DeleteQueue(name, if_unused, if_empty) => {
                json!(amqp.delete(name, if_unused, if_empty)?)
            }
            Operation::Purge(name) => json!(amqp.purge(name)?),
            Operation::Bind { source, to, key, arguments, binds } => {
                match (QUEUES.contains(&to), binds) {
                    (true, true) => json!(amqp.bind(source, to, key, arguments)?),
                    (false, true) => json!(amqp.bind_exchange(source, to, key, arguments)?),
                    (true, false) => {
                        amqp.call(method!(
                            Queue,
                            queue,
                            Unbind {
                                queue: to.into(),
                                exchange: source.into(),
                                routing_key: key.into(),
                                arguments: table(&arguments)
                            }
                        ))?
                        .1
                    }
                    (false, false) => {
                        amqp.call(method!(
                            Exchange,
                            exchange,
                            Unbind {
                                destination: to.into(),
                                source: source.into(),
                                routing_key: key.into(),
                                arguments: table(&arguments)
                            }
                        ))?
                        .1
                    }
                }
            }
            Operation::Publish(to, properties) => json!(amqp.publish(to, body, properties)?),
            Operation::Get(queue, no_ack) => {
                let mut message = amqp.get(queue, no_ack)?;
                (!message.is_null()).then(|| self.note_delivery(queue, &mut message, no_ack));
                message
            }
            Operation::Consume(queue, ..) if self.consumers.contains_key(queue) => Value::Null,
            Operation::Consume(queue, prefetch, no_ack) => {
                // A second consumer would take turns with the first in an order that depends on timing.
                let consume = method!(
                    Basic,
                    basic,
                    Consume {
                        queue: queue.into(),
                        consumer_tag: queue.into(),
                        no_ack,
                        exclusive: true
                    }
                );
                let both = [method!(Basic, basic, Qos { prefetch_count: prefetch }), consume];
                amqp.write(&both.map(|it| method_frame(amqp.channel, &it)).concat());
                amqp.answer().and_then(|_| amqp.answer())?;
                json!(self.consumers.insert(queue.into(), no_ack))
            }
            Operation::Cancel(queue) => json!((amqp.cancel(queue)?, self.consumers.remove(queue))),
            Operation::Settle(number, requeues) => {
                let places =
                    Vec::from_iter(self.unacked.iter().flat_map(|(queue, all)| {
                        (0..all.len()).map(move |it| (queue.clone(), it))
                    }));
                let Some((queue, index)) = places.get(number % places.len().max(1)) else {
                    return Ok(Value::Null);
                };
                let (body, tag) = self.unacked.get_mut(queue).unwrap().remove(*index);
                match requeues {
                    None => amqp.ack(&tag, false),
                    Some(requeue) => amqp.send(method!(
                        Basic,
                        basic,
                        Reject { delivery_tag: tag.as_u64().unwrap(), requeue }
                    )),
                }
                json!((amqp.sync()?, body))
            }
            Operation::SettleAll(acks) => {
                let last = std::mem::take(&mut self.unacked)
                    .into_values()
                    .flatten()
                    .filter_map(|it| it.1.as_u64())
                    .max();
                last.inspect(|tag| {
                    if acks {
                        amqp.ack(&json!(tag), true)
                    } else {
                        amqp.nack(&json!(tag), true, true)
                    }
                });
                json!(amqp.sync()?)
            }
            Operation::SettleUnknown => json!((amqp.ack(&json!(1_000_000), false), amqp.sync()?)),
            Operation::Recover => {
                self.unacked.clear();
                amqp.call(method!(Basic, basic, Recover { requeue: true }))?.1
            }
            Operation::Transaction(publishes, commits) => {
                amqp.open_channel(false)?;
                amqp.call(method!(Tx, tx, Select {}))?;
                for publish in publishes {
                    let Operation::Publish(to, properties) = publish else { unreachable!() };
                    amqp.post(to, body, properties);
                }
                amqp.call(if commits {
                    method!(Tx, tx, Commit {})
                } else {
                    method!(Tx, tx, Rollback {})
                })?;
                json!(amqp.close_channel()?)
            }
            Operation::CloseChannel => json!((amqp.close_channel()?, self.reopen())),
            Operation::Reconnect => {
                json!(std::mem::replace(self, Self::connect(self.address)).amqp.close())
            }
        })
    }

    fn run(&mut self, operation: &Operation, body: &str) -> Value {
        self.amqp.channel = self.channel;
        self.try_operation(operation, body).unwrap_or_else(|closed| {
            if closed.is_connection {
                *self = Self::connect(self.address)
            } else {
                self.reopen()
            }
            describe(&closed)
        })
    }

    fn look(&mut self) -> Value {
        let mut count = |name: &str| {
            self.amqp.channel = self.probe;
            self.amqp.counts(name).map_or_else(
                |closed| {
                    self.probe = self.amqp.open_channel(false).unwrap();
                    describe(&closed)
                },
                |counts| json!(counts),
            )
        };
        let dead = Vec::from_iter((0..QUEUES.len()).map(|it| count(&format!("dead-{it}"))));
        let counts = json!([QUEUES.map(count), dead]);
        self.amqp.channel = self.channel;
        self.amqp.sync().unwrap();
        self.take_events();
        json!({"counts": counts, "events": self.events})
    }
}

/// Two connections to one broker.
struct Pair([Side; 2]);

impl Pair {
    fn connect(address: SocketAddr) -> Self {
        let mut pair = Self([(); 2].map(|()| Side::connect(address)));
        (0..QUEUES.len()).for_each(|it| _ = pair.0[0].amqp.queue(&format!("dead-{it}"), json!({})));
        pair
    }

    fn look(&mut self) -> Value {
        json!(self.0.each_mut().map(Side::look))
    }

    /// Gives all that is left in the queues, and removes all definitions.
    fn finish(self) -> Value {
        let address = self.0[0].address;
        self.0.into_iter().for_each(|it| it.amqp.close());
        let (mut amqp, mut left) = (Amqp::connect(address, Login::default()).unwrap(), Vec::new());
        for name in QUEUES
            .map(String::from)
            .into_iter()
            .chain((0..QUEUES.len()).map(|it| format!("dead-{it}")))
        {
            match amqp.counts(&name) {
                Ok(_) => left.push(json!([
                    name,
                    amqp.drain(&name),
                    amqp.delete(&name, false, false).unwrap()
                ])),
                Err(_) => drop(amqp.open_channel(true)),
            }
        }
        for name in EXCHANGES {
            amqp.call(method!(Exchange, exchange, Delete { exchange: name.into() })).unwrap();
        }
        left.into()
    }
}

fn compare(seed: u64, ours: SocketAddr, theirs: SocketAddr) {
    let (mut random, mut mq, mut rabbit, mut log) =
        (Rng::with_seed(seed), Pair::connect(ours), Pair::connect(theirs), String::new());
    for step in 0..STEPS {
        let (operation, side) =
            (any_operation(&mut random, seed, step), usize::from(random.u8(..5) == 0));
        let [answer, expected] =
            [&mut mq, &mut rabbit].map(|it| it.0[side].run(&operation, &format!("m{step}")));
        log += &format!("{step}: {side} {operation:?} -> {expected}\n");
        assert!(answer == expected, "{log}seed {seed}: mq answered {answer}");
        // Each look goes through every queue's process, so RabbitMQ is at rest after the first.
        let (_, deadline) = (rabbit.look(), Instant::now() + Duration::from_secs(10));
        loop {
            let (state, expected) = (mq.look(), rabbit.look());
            if state == expected {
                break;
            }
            assert!(
                Instant::now() < deadline,
                "{log}seed {seed}:\nmq       {state}\nRabbitMQ {expected}"
            );
        }
        mq.0.iter_mut().chain(&mut rabbit.0).for_each(|it| it.events.clear());
    }
    let (left, expected) = (mq.finish(), rabbit.finish());
    assert!(left == expected, "{log}seed {seed}:\nmq       {left}\nRabbitMQ {expected}");
}

#[test]
fn random_operations_have_the_same_outcome_as_in_rabbitmq() {
    let seeds = std::env::var("MQ_TEST_SEEDS").unwrap_or("0..4".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let (broker, rabbit) = (Broker::stopped(&[]).with_amqp(), Rabbit::start(""));
    (from.parse().unwrap()..to.parse().unwrap())
        .for_each(|seed| compare(seed, broker.amqp_address(), rabbit.address));
}
