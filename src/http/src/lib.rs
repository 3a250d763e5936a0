//! The HTTP API, as a codec over the gateway, and the console.

mod app;
mod console;
mod diagnostics;
mod encoding;
mod error;
mod extract;
mod front;
mod guard;
mod json;
mod metrics;
mod policies;
pub mod replication;
mod routes;
mod serve;
mod websocket;

pub use self::{
    app::{DEFAULT_METRICS_LIMIT, DEFAULT_SITE, Settings},
    diagnostics::{RecentErrors, Redactor, collect_offline},
    front::Front,
    json::nearest,
    routes::{definitions, parse_peer},
    serve::{NOT_TLS, serve},
};
