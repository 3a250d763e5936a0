//! Traces, logs, and what must stay out of them.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::mpsc,
};

use mq_client::{Client, NewRecord};
use mq_harness::{ADMIN_KEY, Broker, PATIENCE, column};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, common::v1::any_value::Value::StringValue,
    trace::v1::Span,
};
use prost::Message;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const TRACEPARENT: &str = "00-11111111111111111111111111111111-2222222222222222-01";
const OTHER_TRACEPARENT: &str = "00-33333333333333333333333333333333-4444444444444444-01";

/// An OTLP receiver on loopback. Gives its address, and the body of each export.
pub fn collector() -> (String, mpsc::Receiver<Vec<u8>>) {
    let (listener, (bodies, received)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut reader = BufReader::new(socket.unwrap());
            let head: Vec<_> = (&mut reader)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            // A broker may be killed as it exports.
            let Some(length) = head.iter().find_map(|line| line.strip_prefix("content-length: "))
            else {
                continue;
            };
            assert_eq!(head[0], "POST /v1/traces HTTP/1.1");
            let mut body = vec![0; length.parse().unwrap()];
            let _ = reader.read_exact(&mut body).map(|()| bodies.send(body));
            let _ = reader
                .get_mut()
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
        }
    });
    (url, received)
}

fn exporting_to(url: &str, args: &[&str]) -> Broker {
    let mut broker = Broker::guarded("api-key", &[&["--otlp-endpoint", url], args].concat());
    let mut command = broker.command();
    command.env("OTEL_BSP_SCHEDULE_DELAY", "20");
    broker.launch_as(command);
    broker
}

/// The spans up to and including the export that has one called `last`.
pub fn spans_until(exports: &mpsc::Receiver<Vec<u8>>, last: &str) -> Vec<Span> {
    let mut spans = Vec::<Span>::new();
    while !spans.iter().any(|span| span.name == last) {
        let export =
            ExportTraceServiceRequest::decode(&*exports.recv_timeout(PATIENCE).unwrap()).unwrap();
        spans.extend(
            export.resource_spans.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans),
        );
    }
    spans
}

#[test]
fn a_trace_goes_from_the_request_through_a_router_to_the_consumer() {
    let (url, exports) = collector();
    let broker = exporting_to(&url, &[]);
    ["s", "copy"].iter().for_each(|name| drop(broker.create(name, json!({}))));
    broker.call("PUT", "/v1/routers/r", json!({"source": "s", "unmatched": "copy"})).is(201);
    broker
        .with_header("traceparent", TRACEPARENT)
        .publish("s", json!({"payload": 1, "headers": {"a": "b"}}))
        .is(201);
    let delivery = broker.subscribe("copy", "q", json!({})).wait();
    assert_eq!(delivery[0]["record"]["headers"], json!({"a": "b", "traceparent": TRACEPARENT}));
    let receive = "POST /v1/streams/{stream}/subscriptions/{subscription}/receive";
    let spans = spans_until(&exports, receive);
    let traced: Vec<_> = spans
        .iter()
        .filter(|span| span.trace_id == [0x11; 16] && span.parent_span_id == [0x22; 8])
        .collect();
    assert_eq!(
        traced.iter().map(|span| &span.name).collect::<Vec<_>>(),
        ["POST /v1/streams/{stream}/records", "deliver"]
    );
    assert_eq!(
        traced[1].links[0].span_id,
        spans.iter().find(|span| span.name == receive).unwrap().span_id
    );
}

#[test]
fn a_record_keeps_its_own_trace_and_a_retry_in_another_trace_is_still_a_retry() {
    let broker = Broker::with_stream(json!({}));
    let records = json!([{"payload": 1}, {"payload": 2, "headers": {"traceparent": "own"}}]);
    for trace in [TRACEPARENT, OTHER_TRACEPARENT, "not a trace"] {
        let batch = json!({"records": records, "producer": {"id": "p", "sequence": 1}});
        broker.with_header("traceparent", trace).post("s/records/batch", batch).is(201);
    }
    broker
        .with_header("traceparent", &TRACEPARENT.replace('1', "0"))
        .publish("s", json!({"payload": 3}))
        .is(201);
    assert_eq!(
        column(&broker.read_all("s", 0).0, "headers"),
        json!([{"traceparent": TRACEPARENT}, {"traceparent": "own"}, null])
    );
}

#[test]
fn the_sdk_publishes_in_the_trace_that_it_is_given() {
    let broker = Broker::with_stream(json!({}));
    let client = Client::new(&broker.url).unwrap().with_traceparent(TRACEPARENT).unwrap();
    let record = NewRecord::json(&1).unwrap();
    Runtime::new().unwrap().block_on(client.publish("s", record)).unwrap();
    assert_eq!(
        column(&broker.read_all("s", 0).0, "headers"),
        json!([{"traceparent": TRACEPARENT}])
    );
}

#[test]
fn tracestate_goes_with_traceparent_to_records_and_spans() {
    let (url, exports) = collector();
    let broker = exporting_to(&url, &[]);
    broker.create("s", json!({}));
    let records = json!([{"payload": 1}, {"payload": 2, "headers": {"traceparent": "own"}}]);
    let request = broker.request("POST", "s/records/batch").header("traceparent", TRACEPARENT);
    let request = request.header("tracestate", "a=1, b=2").header("tracestate", "c=3");
    broker.send(request.body(json!({"records": records}).to_string())).is(201);
    assert_eq!(
        column(&broker.read_all("s", 0).0, "headers"),
        json!([{"traceparent": TRACEPARENT, "tracestate": "a=1,b=2,c=3"}, {"traceparent": "own"}])
    );
    let spans = spans_until(&exports, "deliver");
    let traced = spans.iter().filter(|span| span.trace_id == [0x11; 16]);
    assert_eq!(Vec::from_iter(traced.map(|span| &span.trace_state)), ["a=1,b=2,c=3"; 2]);
}

#[test]
fn a_tracestate_that_is_invalid_or_alone_is_dropped_and_a_long_one_is_cut_by_entries() {
    let broker = Broker::with_stream(json!({}));
    let (runtime, long) = (Runtime::new().unwrap(), "x".repeat(256));
    let too_long = format!("a={long},b={long},c=3");
    for (parent, state) in [(TRACEPARENT, "no entry"), ("bad", "a=1"), (TRACEPARENT, &too_long)] {
        let client = Client::new(&broker.url).unwrap().with_traceparent(parent).unwrap();
        let client = client.with_tracestate(state).unwrap();
        runtime.block_on(client.publish("s", NewRecord::text("x"))).unwrap();
    }
    assert_eq!(
        column(&column(&broker.read_all("s", 0).0, "headers"), "tracestate"),
        json!([null, null, format!("a={long},c=3")])
    );
}

#[test]
fn the_service_is_named_by_the_standard_variables() {
    for (name, attributes, expected) in
        [("", "", "mq"), ("", "service.name=b", "b"), ("a", "service.name=b", "a")]
    {
        let (url, exports) = collector();
        let mut broker = Broker::stopped(&["--otlp-endpoint", &url]);
        let mut command = broker.command();
        command.env("OTEL_SERVICE_NAME", name).env("OTEL_RESOURCE_ATTRIBUTES", attributes);
        command.env("OTEL_BSP_SCHEDULE_DELAY", "20");
        broker.launch_as(command);
        broker.create("s", json!({}));
        let mut export =
            ExportTraceServiceRequest::decode(&*exports.recv_timeout(PATIENCE).unwrap()).unwrap();
        let attributes = export.resource_spans.remove(0).resource.unwrap().attributes;
        let found = attributes.into_iter().find(|it| it.key == "service.name").unwrap();
        assert_eq!(found.value.unwrap().value, Some(StringValue(expected.to_owned())));
    }
}

#[test]
fn a_collector_that_never_answers_holds_up_no_request_and_no_shutdown() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut broker =
        Broker::with(&["--otlp-endpoint", &format!("http://{}", silent.local_addr().unwrap())]);
    // Several times what the queue of spans holds.
    mq_harness::pipeline(broker.address, "GET /v1/whoami", "", 10_000);
    drop(silent.accept().unwrap());
    broker.stop();
}

#[test]
fn nothing_of_a_record_and_no_key_reaches_audit_logs_metrics_traces_or_a_bundle() {
    const MARKER: &str = "MARKER";
    let (url, exports) = collector();
    let mut broker = exporting_to(&url, &["--log-level", "trace", "--log-format", "json"]);
    broker.create("s", json!({}));
    broker.grant("default", "app", &["publish:*", "consume:*"]);
    let [key, _] = broker.new_key("app", json!({}));
    let app = broker
        .with_key(&key)
        .with_header("traceparent", TRACEPARENT)
        .with_header("baggage", "a=MARKER")
        .with_header("user-agent", MARKER);
    let record = json!({"payload": MARKER, "key": MARKER, "headers": {MARKER: MARKER}, "type": MARKER, "message_id": MARKER, "correlation_id": MARKER});
    let filter = json!({"key": MARKER, "headers": {MARKER: MARKER}});
    let queue = broker.subscribe("s", "q", json!({"filter": filter}));
    broker
        .call(
            "PUT",
            "/v1/routers/r",
            json!({"source": "s", "rules": [{"filter": filter, "to": "absent"}]}),
        )
        .is(201);
    app.publish("s", &record).is(201);
    app.publish("s", json!({"payload": "other", "message_id": MARKER}))
        .fails(409, "duplicate_conflict");
    app.publish("s", json!({MARKER: MARKER})).fails(400, "invalid_request");
    app.post("/v1/signals/a", json!({"payload": MARKER})).is(200);
    app.get(&format!("s/records?filter=%7B%22key%22:%22{MARKER}%22%7D")).is(200);
    app.call("PUT", "t", &record).fails(403, "forbidden");
    broker.call("PUT", "t", &record).fails(400, "invalid_request");
    broker.with_key(MARKER).publish("s", &record).fails(401, "unauthenticated");
    queue
        .post(
            "reject",
            json!({"delivery_ids": column(&queue.wait(), "delivery_id"), "reason": MARKER}),
        )
        .is(200);
    queue.post("dead-letters/redrive", json!({"filter": filter, "message_ids": [MARKER]})).is(200);
    broker.inject("panic/stream:s/0", "");
    app.publish("s", &record).fails(503, "outcome_unknown");

    let mut outputs = vec![
        broker.get("/v1/audit/export").text,
        broker.get("/metrics").text,
        broker.cli(&["diagnostics", "collect"]).text(),
    ];
    let spans = spans_until(&exports, "GET /v1/diagnostics");
    outputs.push(spans.iter().map(|span| format!("{span:?}")).collect());
    broker.stop();
    outputs.extend([
        broker
            .cli(&["diagnostics", "collect", "--data-dir", broker.data_dir.to_str().unwrap()])
            .text(),
        broker.log(),
    ]);
    for output in outputs {
        assert!(
            output.len() > 200
                && ![MARKER, &key[20..], ADMIN_KEY].iter().any(|secret| output.contains(secret)),
            "{output}"
        );
    }
    let logged: Vec<Value> =
        broker.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(logged.iter().any(|line| line["level"] == "INFO" && line["message"] == "ready"));
}
