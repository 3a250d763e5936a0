//! The broker's process: its settings, its HTTP listener and its routes.

mod app;
mod config;
mod error;
mod http;
mod json;
mod metrics;
mod routes;
mod serve;

pub use config::{ServeArgs, parse_size};
pub use serve::{ServeError, serve};
