//! Exchanges and queues: declaring them, publishing through them, and consuming from them.
//!
//! A grant covers an exchange or a queue by [its name as a stream's](mq_model::amqp::stream_name).

mod client;
mod consumer;
mod definitions;
mod publish;
mod queue;
mod store;

pub use self::{
    client::AmqpClient,
    consumer::{Consumer, Fetched},
    definitions::{BindTo, NewBinding},
    publish::{Outcome, REPLY_TO, Round},
    queue::OpenQueue,
};
