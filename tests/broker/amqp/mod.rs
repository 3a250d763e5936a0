//! AMQP, frame by frame. Real clients and the comparison with RabbitMQ are in the interop tests.

mod access;
mod admin;
mod cluster;
mod connections;
mod consuming;
mod dead_letters;
mod exchanges;
mod one_broker;
mod publishing;
mod queues;

use mq_harness::{
    Broker,
    amqp::{Amqp, code},
    assert_has, column, eventually, method,
};
use serde_json::{Value, json};

const NONE: Value = Value::Null;

/// A broker with the queue `q`, and a connection to it.
fn with_queue(settings: Value) -> (Broker, Amqp) {
    let broker = Broker::stopped(&[]).with_amqp();
    let mut amqp = broker.amqp();
    amqp.queue("q", settings);
    (broker, amqp)
}

fn bodies(messages: &Value) -> Value {
    column(messages, "body")
}

/// Makes a call that must close its channel, and opens another. Gives the reply's code and text.
#[track_caller]
fn refused<T: std::fmt::Debug>(
    amqp: &mut Amqp,
    call: impl FnOnce(&mut Amqp) -> mq_harness::amqp::Outcome<T>,
) -> String {
    let closed = call(amqp).unwrap_err();
    assert!(!closed.is_connection, "{closed:?}");
    amqp.open_channel(true).unwrap();
    format!("{} {}", closed.code, closed.text)
}

#[track_caller]
fn await_gone(amqp: &mut Amqp, queue: &str) {
    eventually("the queue has gone", || {
        let found = amqp.counts(queue);
        found.is_err() && amqp.open_channel(true).is_ok() && code(found) == 404
    });
}
