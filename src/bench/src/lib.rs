//! A load generator.
//!
//! In most loads, each connection sends a round of records, waits until all are acknowledged, and sends the
//! next. The client is a bare socket with requests that are encoded once, so that it takes little
//! of the machine, and so that clients for other brokers can be just as light.

mod catch_up;
mod drain;
mod http;
mod latency;
mod load;
mod mq;
mod trace;
mod wire;

pub use drain::{Worker, drain};
pub use latency::{Receiver, Sender, latency};
pub use load::{Load, Publisher, Report, run};
pub use mq::{Backlog, MqTarget};
pub use trace::TraceTimes;
pub use wire::Wire;
