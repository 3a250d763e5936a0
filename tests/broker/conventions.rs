//! What all routes have in common.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use mq_harness::{Broker, assert_has, column, kafka_transactions::Producer};
use serde_json::{Value, json};

#[test]
fn unknown_routes_and_methods_get_the_one_error_shape() {
    let broker = Broker::start();
    assert_has(
        &broker.get("/v2/nothing").fails(404, "route_not_found"),
        &["/v2/nothing", "openapi.json"],
    );
    broker.call("DELETE", "/health", "").fails(405, "method_not_allowed");
    assert_has(
        &broker.publish("missing", json!({"payload": 1})).fails(404, "stream_not_found"),
        &["'missing'", "create it"],
    );
    broker.get("missing/records").fails(404, "stream_not_found");
    assert_eq!(broker.get("/v1/streams").is(200), json!({"streams": [], "next_page": null}));
}

#[test]
fn bodies_are_taken_as_people_send_them() {
    let broker = Broker::start();
    broker.call("PUT", "empty", "").is(201);
    let body = "\u{feff}\r\n{\r\n\"when_full\": \"REJECT\",\r\n\"partitions\": null, \"retention\": {\"max_age_ms\": null}}\r\n";
    let created = broker.send(
        broker
            .request("PUT", "s")
            .header("content-type", "application/x-www-form-urlencoded")
            .body(body),
    );
    assert_eq!(
        (&created.is(201)["when_full"], &created.is(201)["partitions"]),
        (&json!("reject"), &json!(1))
    );
    let record = json!({"payload_base64": "_-8\n", "key": null, "headers": null, "durability_mode": "Local-Append"});
    assert_eq!(broker.publish("s", record).is(201)["durability_mode"], "local-append");
    assert_eq!(broker.read_all("s", 0).0[0]["payload_base64"], "/+8=");
}

#[test]
fn a_mistake_is_named_with_its_nearest_remedy() {
    let broker = Broker::with_stream(json!({}));
    for (method, path, body, parts) in [
        ("PUT", "t", r#"{"partitons": 2}"#, &["\"partitons\"", "\"partitions\""][..]),
        (
            "PUT",
            "t",
            r#"{"retention": {"max_age": 2}}"#,
            &["\"max_age\" in retention", "\"max_age_ms\""],
        ),
        ("PUT", "t", r#"{"partitions": "2"}"#, &["partitions:", "whole number"]),
        ("PUT", "t", r#"{"partitions": 0}"#, &["partitions is 0", "1 to 1024"]),
        ("PUT", "t", r#"{"when_full": "block"}"#, &["when_full", "drop_oldest, reject"]),
        ("PUT", "t", r#"{"replicas": 3}"#, &["1 node"]),
        ("PUT", "t", "[]", &["JSON object"]),
        ("PUT", "t", r#"{"partitions": 2"#, &["not valid JSON", "column 16"]),
        ("PUT", "t?force=1", "", &["\"force\""]),
        ("PUT", "a%20b", "", &["contains ' '"]),
        ("PUT", "a%ff", "", &["A-Z a-z 0-9"]),
        ("GET", "s/records?start_ofset=1", "", &["\"start_ofset\"", "\"start_offset\""]),
        ("GET", "s/records?max_records=10001", "", &["max_records", "10000"]),
        ("GET", "s/records?start_time=noon", "", &["start_time", "2030-01-31T12:00:00Z"]),
        ("GET", "s/records?partition=1", "", &["partition is 1"]),
        ("POST", "s/records", "{}", &["needs payload"]),
        ("POST", "s/records", r#"{"payload": 1, "headers": {"a": 1}}"#, &["object of strings"]),
        ("POST", "s/records", r#"{"payload": "\ud800"}"#, &["surrogate"]),
        ("POST", "s/records", r#"{"payload": 1, "priority": 10}"#, &["0 to 9"]),
        (
            "POST",
            "s/records/batch",
            r#"{"records": [{"payload": 1}, {"paylod": 1}]}"#,
            &["in records[1]", "\"payload\""],
        ),
        (
            "POST",
            "s/records/batch",
            r#"{"records": [{"payload": 1}, {"payload_base64": "*"}]}"#,
            &["records[1]", "base64"],
        ),
        ("POST", "s/groups/g/poll", "{}", &["consumer_id"]),
    ] {
        assert_has(&broker.call(method, path, body).fails(400, "invalid_request"), parts);
    }
    assert_eq!(column(&broker.get("/v1/streams").is(200)["streams"], "records"), json!([0]));
}

#[test]
fn each_limit_is_refused_by_name_and_the_size_below_it_is_taken() {
    let broker = Broker::with_stream(json!({}));
    let sized = |bytes: usize| json!({"payload": "x".repeat(bytes)});
    broker.publish("s", sized(1 << 20)).is(201);
    assert_has(
        &broker.publish("s", sized((1 << 20) + 1)).fails(413, "payload_too_large"),
        &["max_record_bytes"],
    );
    broker.create("large", json!({"max_record_bytes": 16 << 20}));
    broker.publish("large", sized(16 << 20)).is(201);

    let with_header = |bytes: usize| json!({"payload": 1, "headers": {"h": "x".repeat(bytes - 1)}});
    broker.publish("s", with_header((1 << 20) - 16)).is(201);
    assert_has(
        &broker.publish("s", with_header((1 << 20) + 1)).fails(413, "payload_too_large"),
        &["headers"],
    );

    let batch = |records: usize| json!({"records": vec![json!({"payload": 1}); records]});
    broker.post("s/records/batch", batch(10_000)).is(201);
    assert_has(
        &broker.post("s/records/batch", batch(10_001)).fails(413, "payload_too_large"),
        &["10000"],
    );

    let nested = |depth: usize| {
        format!(r#"{{"payload": {}"[\"["{}}}"#, "[".repeat(depth), "]".repeat(depth))
    };
    broker.publish("s", nested(128)).is(201);
    for depth in [129, 100_000] {
        assert_has(
            &broker.publish("s", nested(depth)).fails(400, "invalid_request"),
            &["depth", "128"],
        );
    }
    assert_has(
        &broker.publish("s", " ".repeat((32 << 20) + 1)).fails(413, "payload_too_large"),
        &["request"],
    );
}

#[test]
fn an_oversized_request_is_refused_before_its_body_is_sent() {
    let broker = Broker::with_stream(json!({}));
    let mut socket = TcpStream::connect(broker.address).unwrap();
    write!(socket, "POST /v1/streams/s/records HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n").unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
}

#[test]
fn a_web_page_cannot_drive_an_insecure_local_broker() {
    let broker = Broker::start();
    let put_with =
        |name: &str, value: &str| broker.send(broker.request("PUT", "s").header(name, value));
    for (name, value) in [
        ("origin", "https://example.com"),
        ("origin", "http://localhost:3000"),
        ("origin", "null"),
        ("host", "example.com"),
        ("host", "127.0.0.1.example.com"),
        ("host", "example.com@localhost"),
        ("sec-fetch-site", "cross-site"),
    ] {
        put_with(name, value).fails(403, "forbidden");
    }
    put_with("origin", &broker.url).is(201);
    put_with("host", "LOCALHOST:9101").is(200);
    put_with("host", "[::1]:9101").is(200);
    put_with("x-tenant", "default").is(200);
    put_with("x-tenant", "other").fails(404, "tenant_not_found");
}

/// Fails if `value` has a field that `schema` does not describe, or lacks one that it requires.
fn assert_described(document: &Value, schema: &Value, value: &Value) {
    if let Some(reference) = schema["$ref"].as_str() {
        return assert_described(document, document.pointer(&reference[1..]).unwrap(), value);
    }
    assert!(
        schema["enum"].as_array().is_none_or(|words| words.contains(value)),
        "{value} is not in {schema}"
    );
    for element in value.as_array().into_iter().flatten().filter(|_| schema["type"] == "array") {
        assert_described(document, &schema["items"], element);
    }
    if let Some((fields, described)) = value.as_object().zip(schema["properties"].as_object()) {
        for (name, field) in fields {
            assert_described(
                document,
                described.get(name).unwrap_or_else(|| panic!("{name} is not documented")),
                field,
            );
        }
        for name in schema["required"].as_array().into_iter().flatten() {
            assert!(fields.contains_key(name.as_str().unwrap()), "{name} is missing from {value}");
        }
    }
}

fn shipment(stream: &str) -> Value {
    json!({"stream": stream, "source_id": "01", "source_site": "a", "target_site": "b"})
}

/// Defines the flow that the route at `path` needs, under the name of `stream`, and gives its settings.
fn define_flow(broker: &Broker, path: &str, stream: &str) -> Value {
    let (kind, sink) = (
        if path.contains("/quarantine") {
            "detours"
        } else {
            path.split('/').nth(2).unwrap_or_default()
        },
        format!("{stream}.sink"),
    );
    let settings = match kind {
        "taps" => json!({"stream": stream, "to_stream": sink}),
        "replays" => json!({"stream": stream, "to_stream": sink, "id": stream}),
        "detours" => {
            json!({"stream": stream, "steps": [{"validate": {"schema": false}}], "on_failure": "quarantine"})
        }
        "proxies" => json!({"request_stream": stream, "service_stream": sink, "timeout_ms": 100}),
        "probes" => json!({"stream": stream}),
        "schedules" => json!({"stream": stream, "cron": "@yearly"}),
        "bridges" => json!({"url": format!("mqtt://{}", broker.address), "from_stream": stream}),
        "replication" => {
            let binding = json!({"stream": stream, "target_site": "b", "target_url": broker.url});
            broker.define(&format!("replication/bindings/{stream}"), binding.clone());
            broker.post("/v1/replication/target/apply", shipment(&sink)).is(200);
            return binding;
        }
        _ => return Value::Null,
    };
    broker.create(&sink, json!({}));
    match kind {
        "replays" => broker.post("/v1/replays", &settings).is(201),
        _ => broker.define(&format!("{kind}/{stream}"), settings.clone()),
    };
    if kind == "detours" {
        broker.steer("enable", &format!("detour:{stream}"));
        broker.fill(stream, 0, [3]);
    }
    settings
}

#[test]
fn every_documented_route_answers_as_the_document_says() {
    let cluster = mq_harness::Cluster::start(3, &[]);

    let mut broker = Broker::stopped(&[]);
    broker.set_flag("mqtt-allow", broker.address);
    let broker = broker.with_kafka();
    let document = broker.get("/v1/openapi.json").is(200);
    let record = json!({"payload": {"a": 1}, "key": "k", "type": "t", "message_id": "m", "correlation_id": "c", "reply_to": "r",
        "headers": {"h": "v"}, "priority": 1, "delay_ms": 1, "ttl_ms": 100_000, "partition": 0, "expected_offset": 0});
    let mut operations = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            operations += 1;
            let stream = format!("s{operations}");
            broker.create(&stream, json!({}));
            broker.publish(&stream, &record).is(201);
            broker.post(&format!("{stream}/groups/g/poll"), json!({"consumer_id": "c"})).is(200);
            let queue = broker.subscribe(&stream, "q", json!({}));
            queue.settle("reject", &queue.wait());
            broker.fill(&stream, 0, [1, 2]);
            let ids = column(&queue.receive(1), "delivery_id");
            let router =
                json!({"source": stream, "rules": [{"filter": {"key": "k"}, "to": ["absent"]}]});
            broker.call("PUT", &format!("/v1/routers/{stream}"), &router).is(201);
            broker.call("PUT", &format!("/v1/tenants/{stream}"), "").is(201);
            broker.grant("default", &stream, &["publish:s*"]);
            let [_, key_id] = broker.new_key(&stream, json!({}));
            let flow = define_flow(&broker, path, &stream);
            let body = match (method.as_str(), path.rsplit('/').next().unwrap()) {
                ("post", "commands") => {
                    json!({"command": "pause", "target": format!("stream:{stream}")})
                }
                ("post", "history") => json!({"step": "charged"}),
                ("post", "request") => json!({"payload": 1}),
                ("post", "test-messages") => json!({"stream": stream}),
                ("post", "replays")
                | (
                    "put",
                    "{tap}" | "{detour}" | "{proxy}" | "{probe}" | "{schedule}" | "{bridge}"
                    | "{binding}",
                ) => flow,
                ("post", "pause" | "resume") => json!({"stream": stream}),
                ("post", "promote") => json!({"stream": format!("{stream}.sink")}),
                ("post", "apply") => shipment(&format!("{stream}.sink")),
                ("post", "quarantine") => json!({"offset": 0}),
                ("post", "transactions") => {
                    json!({"publish": [{"stream": stream, "records": [{"payload": 1}]}]})
                }
                ("get", "{transaction}") | ("post", "abort") => {
                    let mut kafka = broker.kafka();
                    let started = kafka.call(4, &Producer::init_request(&stream, 60_000));
                    kafka.call(3, &Producer::of(&stream, &started).add_request(&stream, 0));
                    json!({})
                }
                _ if path.starts_with("/v1/exchanges/") || path.starts_with("/v1/queues/") => {
                    broker.define(&format!("exchanges/{stream}"), json!({}));
                    broker.define(&format!("queues/{stream}"), json!({}));
                    let binding = json!({"queue": stream});
                    broker.post(&format!("/v1/exchanges/{stream}/bind"), &binding).is(204);
                    if method == "post" { binding } else { json!({}) }
                }
                ("post", verb @ ("cancel" | "reschedule")) if path.contains("/jobs/") => {
                    queue.post("dead-letters/redrive", json!({})).is(200);
                    if verb == "cancel" { json!({}) } else { json!({"delay_ms": 1000}) }
                }
                ("post", "erasures") => json!({"key": "k"}),
                ("get", "{erasure}") => {
                    broker.post(&format!("{stream}/erasures"), json!({"key": "k"})).is(202)
                }
                ("post", "compact") => {
                    broker.call("PATCH", &stream, json!({"cleanup": "compact"})).is(200)
                }

                ("post", "records") => record.clone(),
                ("post", "batch") => json!({"records": [record]}),
                ("post", "commit") => {
                    json!({"consumer_id": "c", "next_offset": 1, "generation": 1})
                }
                ("post", "seek") => json!({"to": "start"}),
                ("post", "ack" | "nack" | "extend" | "release" | "reject") => {
                    json!({"delivery_ids": ids})
                }
                ("post", "poll" | "heartbeat" | "leave" | "receive") => json!({"consumer_id": "c"}),
                ("put", "{router}") => router,
                ("put", "shards") => json!({"data_shards": 7}),
                ("post", "nodes") => json!({"address": cluster[1].cluster_address().to_string()}),
                _ => json!({}),
            };
            let erasure = body["id"].to_string();
            let names = [
                ("{erasure}", &*erasure),
                ("{stream}", &*stream),
                ("{router}", &stream),
                ("{exchange}", &stream),
                ("{queue}", &stream),
                ("{transaction}", &stream),
                ("{group}", "g"),
                ("{subscription}", "q"),
                ("{subject}", "a"),
                ("{tenant}", &stream),
                ("{principal}", &stream),
                ("{key}", &key_id),
                ("{message}", "m"),
                ("{record}", "0:3"),
                ("{tap}", &stream),
                ("{detour}", &stream),
                ("{proxy}", &stream),
                ("{probe}", &stream),
                ("{schedule}", &stream),
                ("{bridge}", &stream),
                ("{replay}", &stream),
                ("{binding}", &stream),
                ("{node}", if method == "delete" { "n2" } else { "n1" }),
            ];
            let path =
                names.iter().fold(path.clone(), |path, (part, name)| path.replace(part, name));
            let path = if method == "delete" && path.ends_with("quarantine") {
                path + "?id=0:3"
            } else if path == "/v1/cluster/nodes/n2" {
                path + "?force=true"
            } else if path == "/v1/trace" {
                path + "?id=m"
            } else {
                path
            };
            // Another site's session is tried in `sessions`.
            if path == "/v1/replication/target/session" {
                continue;
            }
            if operation["responses"]["101"].is_object() {
                let query = if path.ends_with("/consume") { "?consumer_id=c" } else { "" };
                let message = if query.is_empty() {
                    json!({"records": [record]})
                } else {
                    json!({"credit": 1})
                };
                let answer = broker
                    .session(&format!("{}{query}", &path["/v1/streams/".len()..]))
                    .call(message);
                let schema =
                    &operation["responses"]["101"]["content"]["application/json"]["schema"];
                assert!(answer["error"].is_null(), "{answer}");
                assert_described(&document, schema, &answer);
                continue;
            }
            let node = if path.starts_with("/v1/cluster") { &cluster[0] } else { &broker };
            let response =
                node.request(&method.to_uppercase(), &path).body(body.to_string()).send().unwrap();
            let described = &operation["responses"][response.status().as_str()];
            assert!(described.is_object(), "{method} {path} gave {}", response.status());
            if let Some(content) = described["content"].get("application/json") {
                assert_described(
                    &document,
                    &content["schema"],
                    &serde_json::from_str(&response.text().unwrap()).unwrap(),
                );
            }
        }
    }
    assert!(operations >= 59);
}
