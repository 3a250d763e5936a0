//! The HTTP API, as a codec over the gateway, and the console.

mod app;
mod console;
mod cors;
mod counters;
mod diagnostics;
mod encoding;
mod error;
mod etag;
mod extract;
mod front;
mod guard;
mod json;
mod metrics;
mod policies;
mod redact;
pub mod replication;
mod routes;
mod serve;
mod websocket;

pub use self::{
    app::{DEFAULT_METRICS_LIMIT, DEFAULT_SITE, Settings},
    diagnostics::{RecentErrors, collect_offline},
    front::Front,
    json::nearest,
    redact::Redactor,
    routes::{definitions, parse_peer, push::push_body},
    serve::{NOT_TLS, serve},
};
