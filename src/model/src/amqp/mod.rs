//! What AMQP adds to streams: queue settings, and how a message's parts are kept in a record.
//!
//! Exchanges, bindings and consumers are in the [`crate::Catalog`].

mod arguments;
mod death;
mod envelope;
mod message;
mod properties;
#[cfg(test)]
mod tests;
mod value;

use sha2::{Digest, Sha256};

pub use self::{
    arguments::{Overflow, QueueKind, QueueSettings, TIMEOUT_MARGIN_MS, parse_age},
    death::{DeadLetter, Reason},
    envelope::{Outgoing, after_rewrite},
    message::{Buffers, Message, Routing},
    properties::Properties,
    value::{Table, Value},
};
pub use crate::catalog::amqp::{
    AmqpCommand, Client, ConsumerDef, Destination, ExchangeBinding, ExchangeDef, ExchangeKind,
    Incarnation, QueueDef, Route,
};
use crate::{Name, Refusal};

/// The subscription that makes a stream a queue.
pub const SUBSCRIPTION: &str = "amqp";
/// The longest name or routing key.
pub const SHORT_BYTES: usize = 255;
/// Only the broker gives names that start with this.
pub const RESERVED_PREFIX: &str = "amq.";

const KEPT_CHARS: usize = 200;

pub fn subscription() -> Name {
    Name::trusted(SUBSCRIPTION)
}

/// The stream of a queue, and what a grant has to cover for a queue or an exchange.
///
/// A name that a stream can't have gets `_` for each other character, and a hash that keeps it distinct.
pub fn stream_name(name: &str) -> Name {
    Name::new("stream", name).unwrap_or_else(|_| {
        let plain = |c: char| if c.is_ascii_alphanumeric() || ".-".contains(c) { c } else { '_' };
        let start = String::from_iter(name.chars().take(KEPT_CHARS).map(plain));
        Name::trusted(&format!("{start}-{}", hex::encode(&Sha256::digest(name)[..8])))
    })
}

/// For a name or a routing key that has not come in an AMQP frame.
pub fn check_short(what: &str, text: &str) -> Result<(), Refusal> {
    match text.len() > SHORT_BYTES {
        true => Err(Refusal::Invalid(format!(
            "{what} has {} bytes; use at most {SHORT_BYTES}",
            text.len()
        ))),
        false => Ok(()),
    }
}
