//! A span for each request, and one in a producer's trace when its record reaches a consumer.

use std::collections::{BTreeMap, HashMap};

use axum::http::{HeaderMap, StatusCode};
use mq_actors::StoredRecord;
use mq_model::TRACEPARENT;
use opentelemetry::{Context, propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Span, field::Empty, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::SPANS;
use crate::access::{Caller, Policy};

const TRACEPARENT_BYTES: usize = 55;
/// A page of records from more traces than this reports only to the first of them.
const TRACES_PER_PAGE: usize = 128;

fn parse(traceparent: &[u8]) -> Option<Context> {
    let text = str::from_utf8(traceparent).ok().filter(|text| text.len() == TRACEPARENT_BYTES)?;
    let carrier = HashMap::from([(TRACEPARENT.to_owned(), text.to_owned())]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    let is_valid = context.span().span_context().is_valid();
    is_valid.then_some(context)
}

/// The request's, if it is valid. The standard has one that is not be ignored.
pub fn traceparent(headers: &HeaderMap) -> Option<String> {
    headers
        .get(TRACEPARENT)?
        .to_str()
        .ok()
        .filter(|text| parse(text.as_bytes()).is_some())
        .map(str::to_owned)
}

pub fn request_span(policy: &Policy, headers: &HeaderMap) -> Span {
    let (method, route) = policy.route.split_once(' ').unwrap_or_default();
    let span = info_span!(
        target: SPANS, parent: None, "request",
        otel.name = policy.route, otel.kind = "server", otel.status_code = Empty,
        http.request.method = method, http.route = route, http.response.status_code = Empty,
        mq.action = policy.action, mq.tenant = Empty, mq.principal = Empty, mq.target = Empty,
    );
    if !span.is_disabled()
        && let Some(parent) = headers.get(TRACEPARENT).and_then(|it| parse(it.as_bytes()))
    {
        let _ = span.set_parent(parent);
    }
    span
}

pub fn note_caller(caller: &Caller) {
    if caller.app.config.otlp_endpoint.is_some() {
        let span = Span::current();
        span.record("mq.tenant", caller.tenant().as_str())
            .record("mq.principal", caller.principal().name.as_str());
        span.record("mq.target", &*caller.target);
    }
}

pub fn note_status(span: &Span, status: StatusCode) {
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.record("otel.status_code", "error");
    }
}

pub fn note_deliveries<'a>(caller: &Caller, records: impl Iterator<Item = &'a StoredRecord>) {
    let mut traces = BTreeMap::<_, i64>::new();
    for trace in records.filter_map(|record| record.content().headers.get(TRACEPARENT)) {
        if traces.len() < TRACES_PER_PAGE || traces.contains_key(trace) {
            *traces.entry(trace).or_default() += 1;
        }
    }
    let request = Span::current().context().span().span_context().clone();
    for (producer, records) in
        traces.into_iter().filter_map(|(trace, records)| Some((parse(trace)?, records)))
    {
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
