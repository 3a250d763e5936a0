//! AMQP 0-9-1 as RabbitMQ speaks it, as a codec over the gateway.
//!
//! This is the only crate that names `amq-protocol`, which reads and writes the methods. That library
//! copies and sorts what it reads, so a message's frames are handled here, and its bytes stay as they came.

mod channel;
mod connection;
mod content;
mod failure;
mod frames;
mod handshake;
mod output;
mod shared;
#[cfg(test)]
mod tests;

pub use connection::serve;
