//! The calls that most tests make.

use std::io::{Read, Write};

use amq_protocol::protocol::{AMQPClass, queue};
use serde_json::{Value, json};

use super::{Amqp, Outcome, encode_properties, table};
use crate::{eventually, method};

/// Takes a flag out of settings, whose other fields are arguments.
fn flag(settings: &mut Value, name: &str) -> Option<bool> {
    settings.as_object_mut()?.remove(name)?.as_bool()
}

impl<S: Read + Write> Amqp<S> {
    /// `settings` has its arguments, and `passive`, `durable`, `exclusive` and `auto_delete`.
    /// Gives its name, and how many messages and consumers it has.
    pub fn declare(&mut self, name: &str, mut settings: Value) -> Outcome<(String, u32, u32)> {
        let mut flag = |name| flag(&mut settings, name);
        let durable = flag("durable").unwrap_or(true);
        let [passive, exclusive, auto_delete] =
            ["passive", "exclusive", "auto_delete"].map(|it| flag(it) == Some(true));
        let declare = method!(
            Queue,
            queue,
            Declare {
                queue: name.into(),
                passive,
                durable,
                exclusive,
                auto_delete,
                arguments: table(&settings)
            }
        );
        match self.call(declare)?.0 {
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(it)) => {
                Ok((it.queue.to_string(), it.message_count, it.consumer_count))
            }
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn queue(&mut self, name: &str, settings: Value) -> String {
        self.declare(name, settings).unwrap().0
    }

    /// Of its ready messages and its consumers.
    pub fn counts(&mut self, name: &str) -> Outcome<(u32, u32)> {
        self.declare(name, json!({"passive": true}))
            .map(|(_, messages, consumers)| (messages, consumers))
    }

    #[track_caller]
    pub fn await_ready(&mut self, name: &str, count: u32) {
        eventually(&format!("{name} has {count} messages"), || {
            self.counts(name).unwrap().0 == count
        });
    }

    /// `settings` has its arguments, and `passive`, `durable`, `auto_delete` and `internal`.
    pub fn exchange(&mut self, name: &str, kind: &str, mut settings: Value) -> Outcome<()> {
        let mut flag = |name| flag(&mut settings, name);
        let durable = flag("durable").unwrap_or(true);
        let [passive, auto_delete, internal] =
            ["passive", "auto_delete", "internal"].map(|it| flag(it) == Some(true));
        let arguments = table(&settings);
        self.call(method!(
            Exchange,
            exchange,
            Declare {
                exchange: name.into(),
                kind: kind.into(),
                passive,
                durable,
                auto_delete,
                internal,
                arguments
            }
        ))
        .map(drop)
    }

    pub fn bind(
        &mut self,
        exchange: &str,
        queue: &str,
        key: &str,
        arguments: Value,
    ) -> Outcome<()> {
        let arguments = table(&arguments);
        self.call(method!(
            Queue,
            queue,
            Bind {
                queue: queue.into(),
                exchange: exchange.into(),
                routing_key: key.into(),
                arguments
            }
        ))
        .map(drop)
    }

    pub fn bind_exchange(
        &mut self,
        source: &str,
        to: &str,
        key: &str,
        arguments: Value,
    ) -> Outcome<()> {
        let arguments = table(&arguments);
        self.call(method!(
            Exchange,
            exchange,
            Bind {
                destination: to.into(),
                source: source.into(),
                routing_key: key.into(),
                arguments
            }
        ))
        .map(drop)
    }

    pub fn purge(&mut self, name: &str) -> Outcome<u32> {
        match self.call(method!(Queue, queue, Purge { queue: name.into() }))?.0 {
            AMQPClass::Queue(queue::AMQPMethod::PurgeOk(it)) => Ok(it.message_count),
            other => panic!("{other:?}"),
        }
    }

    pub fn delete(&mut self, name: &str, if_unused: bool, if_empty: bool) -> Outcome<u32> {
        match self
            .call(method!(Queue, queue, Delete { queue: name.into(), if_unused, if_empty }))?
            .0
        {
            AMQPClass::Queue(queue::AMQPMethod::DeleteOk(it)) => Ok(it.message_count),
            other => panic!("{other:?}"),
        }
    }

    /// It does not wait. `properties` may also have `mandatory`.
    pub fn post(&mut self, to: (&str, &str), body: &str, mut properties: Value) {
        let is_mandatory = flag(&mut properties, "mandatory") == Some(true);
        self.write(&self.message(
            to,
            body.as_bytes(),
            &encode_properties(&properties),
            is_mandatory,
        ));
    }

    /// Says whether the next confirm is an ack.
    pub fn confirm(&mut self) -> Outcome<bool> {
        Ok(self.event(&["ack", "nack"])?["kind"] == "ack")
    }

    pub fn publish(&mut self, to: (&str, &str), body: &str, properties: Value) -> Outcome<bool> {
        self.post(to, body, properties);
        self.confirm()
    }

    /// Publishes each to a queue, and waits for its ack.
    #[track_caller]
    pub fn fill(&mut self, queue: &str, bodies: impl IntoIterator<Item = impl ToString>) {
        for body in bodies {
            assert_eq!(self.publish(("", queue), &body.to_string(), json!({})), Ok(true));
        }
    }

    /// It is `null` if the queue is empty.
    pub fn get(&mut self, queue: &str, no_ack: bool) -> Outcome<Value> {
        Ok(self.call(method!(Basic, basic, Get { queue: queue.into(), no_ack }))?.1)
    }

    /// Takes all that a queue has ready.
    pub fn drain(&mut self, queue: &str) -> Value {
        std::iter::from_fn(|| Some(self.get(queue, true).unwrap()).filter(|it| !it.is_null()))
            .collect()
    }

    pub fn bodies(&mut self, queue: &str) -> Value {
        crate::column(&self.drain(queue), "body")
    }

    pub fn qos(&mut self, prefetch_count: u16, global: bool) {
        self.call(method!(Basic, basic, Qos { prefetch_count, global })).unwrap();
    }

    /// `settings` has its arguments, and `no_ack` and `exclusive`.
    pub fn consume(&mut self, queue: &str, tag: &str, mut settings: Value) -> Outcome<()> {
        let [no_ack, exclusive] =
            ["no_ack", "exclusive"].map(|it| flag(&mut settings, it) == Some(true));
        let arguments = table(&settings);
        self.call(method!(
            Basic,
            basic,
            Consume { queue: queue.into(), consumer_tag: tag.into(), no_ack, exclusive, arguments }
        ))
        .map(drop)
    }

    pub fn cancel(&mut self, tag: &str) -> Outcome<()> {
        self.call(method!(Basic, basic, Cancel { consumer_tag: tag.into() })).map(drop)
    }

    /// Waits for so many deliveries.
    pub fn deliveries(&mut self, count: usize) -> Value {
        (0..count).map(|_| self.event(&["deliver"]).unwrap()).collect()
    }

    pub fn ack(&mut self, tag: &Value, multiple: bool) {
        self.send(method!(Basic, basic, Ack { delivery_tag: tag.as_u64().unwrap(), multiple }));
    }

    pub fn nack(&mut self, tag: &Value, multiple: bool, requeue: bool) {
        self.send(method!(
            Basic,
            basic,
            Nack { delivery_tag: tag.as_u64().unwrap(), multiple, requeue }
        ));
    }

    /// Returns once the channel has dealt with all that it was sent.
    pub fn sync(&mut self) -> Outcome<()> {
        self.call(method!(Channel, channel, Flow { active: true })).map(drop)
    }

    pub fn close_channel(&mut self) -> Outcome<()> {
        self.call(method!(Channel, channel, Close { reply_code: 200 })).map(drop)
    }

    pub fn close(mut self) {
        self.channel = 0;
        self.call(method!(Connection, connection, Close { reply_code: 200 })).unwrap();
    }
}
