//! A span for each request, and one in a producer's trace when its record reaches a consumer.
//!
//! A request with a `traceparent` is sampled as that says. A page reports to at most 128 traces.

use std::collections::{BTreeMap, HashMap};

use mq_actors::StoredRecord;
use mq_model::{TRACEPARENT, TRACESTATE};
use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{TraceContextExt, TraceState},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Span, field::Empty, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{Caller, Gateway, Policy, Scope};

/// The target of the spans that are exported. Log events are not.
pub const SPANS: &str = "mq::spans";

const TRACEPARENT_BYTES: usize = 55;
/// What the standard asks to be passed on. Each record of a batch stores it, so more is cut off.
const TRACESTATE_BYTES: usize = 512;
/// The standard has entries longer than this be cut first.
const LONG_ENTRY_BYTES: usize = 128;
/// A page of records from more traces than this reports only to the first of them.
const TRACES_PER_PAGE: usize = 128;

fn parse(traceparent: &[u8], tracestate: Option<String>) -> Option<Context> {
    let text = str::from_utf8(traceparent).ok().filter(|text| text.len() == TRACEPARENT_BYTES)?;
    let mut carrier = HashMap::from([(TRACEPARENT.to_owned(), text.to_owned())]);
    carrier.extend(tracestate.map(|state| (TRACESTATE.to_owned(), state)));
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    let is_valid = context.span().span_context().is_valid();
    is_valid.then_some(context)
}

/// Gives as many whole entries as fit, and `None` if it is not valid.
pub fn parse_state(bytes: &[u8]) -> Option<String> {
    let state: TraceState = str::from_utf8(bytes).ok()?.parse().ok()?;
    let mut entries =
        Vec::from_iter(state.into_iter().map(|(key, value)| format!("{key}={value}")));
    while entries.join(",").len() > TRACESTATE_BYTES {
        let long = entries.iter().rposition(|entry| entry.len() > LONG_ENTRY_BYTES);
        entries.remove(long.unwrap_or(entries.len() - 1));
    }
    Some(entries.join(",")).filter(|state| !state.is_empty())
}

/// Gives `None` if it is not valid. The standard has such a one be ignored.
pub fn parse_parent(bytes: &[u8]) -> Option<String> {
    parse(bytes, None).and(str::from_utf8(bytes).ok().map(str::to_owned))
}

/// Its protocol may fill in the fields that start with `http`.
pub fn request(gateway: &Gateway, policy: &Policy, scope: &Scope) -> Span {
    // A span that nothing exports would still be stored.
    if !gateway.settings.exports_spans {
        return Span::none();
    }
    let span = info_span!(
        target: SPANS, parent: None, "request",
        otel.name = policy.route, otel.kind = "server", otel.status_code = Empty,
        http.request.method = Empty, http.route = Empty, http.response.status_code = Empty,
        mq.action = policy.action, mq.tenant = Empty, mq.principal = Empty, mq.target = Empty,
    );
    let parent = scope.traceparent.as_ref();
    if let Some(parent) = parent.and_then(|it| parse(it.as_bytes(), scope.tracestate.clone())) {
        let _ = span.set_parent(parent);
    }
    span
}

pub(crate) fn note_caller(caller: &Caller) {
    if caller.gateway.settings.exports_spans {
        let span = Span::current();
        span.record("mq.tenant", caller.tenant().as_str())
            .record("mq.principal", caller.principal().name.as_str());
        span.record("mq.target", &*caller.target);
    }
}

pub(crate) fn note_deliveries<'a>(
    caller: &Caller,
    records: impl Iterator<Item = &'a StoredRecord>,
) {
    let mut traces = BTreeMap::<_, (_, i64)>::new();
    for headers in records.map(|record| record.content().headers) {
        if let Some(trace) = headers.get(TRACEPARENT)
            && (traces.len() < TRACES_PER_PAGE || traces.contains_key(trace))
        {
            traces.entry(trace).or_insert_with(|| (headers.get(TRACESTATE), 0)).1 += 1;
        }
    }
    let request = Span::current().context().span().span_context().clone();
    for (trace, (state, records)) in traces {
        let Some(producer) = parse(trace, state.and_then(parse_state)) else { continue };
        let span = info_span!(
            target: SPANS, parent: None, "deliver",
            otel.kind = "consumer", messaging.system = "mq", messaging.batch.message_count = records,
            mq.action = caller.policy.action, mq.tenant = caller.tenant().as_str(),
            mq.principal = caller.principal().name.as_str(), mq.target = &*caller.target,
        );
        let _ = span.set_parent(producer);
        span.add_link(request.clone());
    }
}
