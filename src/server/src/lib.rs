//! The broker's process: its settings, its telemetry and its listeners.

mod allocator;
mod config;
mod listener;
mod serve;
mod stall;
mod telemetry;

pub use config::{ServeArgs, parse_address, parse_size};
pub use mq_actors::{offline, restore};
pub use serve::{ServeError, serve, serve_until};
