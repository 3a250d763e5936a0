//! The last warnings and errors, for the diagnostics bundle.

use std::{
    collections::VecDeque,
    fmt::{Debug, Write},
};

use mq_actors::clock;
use mq_api::Time;
use parking_lot::Mutex;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context};

use crate::json::to_time;

const KEPT_ERRORS: usize = 100;

static ERRORS: Mutex<VecDeque<RecentError>> = Mutex::new(VecDeque::new());

#[derive(Clone, Debug, serde::Serialize)]
pub struct RecentError {
    at: Time,
    level: &'static str,
    /// The place in mq's source that logged it.
    source: String,
    pub message: String,
}

pub fn recent_errors() -> Vec<RecentError> {
    ERRORS.lock().iter().cloned().collect()
}

pub struct RecentErrors;

impl<S: Subscriber> Layer<S> for RecentErrors {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (metadata, mut message) = (event.metadata(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = if field.name() == "message" {
                write!(message, "{value:?}")
            } else {
                write!(message, " {field}={value:?}")
            };
        });
        let source = format!("{}:{}", metadata.target(), metadata.line().unwrap_or(0));
        let mut errors = ERRORS.lock();
        if errors.len() == KEPT_ERRORS {
            errors.pop_front();
        }
        errors.push_back(RecentError {
            at: to_time(clock::now()),
            level: metadata.level().as_str(),
            source,
            message,
        });
    }
}
