//! Request bodies with a `Content-Encoding`.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use mq_harness::{Answer, Broker, assert_has, eventually};
use serde_json::json;

const MIB: usize = 1 << 20;

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn publish(broker: &Broker, encoding: &str, body: Vec<u8>) -> Answer {
    broker.send(broker.request("POST", "s/records").header("content-encoding", encoding).body(body))
}

#[test]
fn gzip_is_taken_and_any_other_encoding_is_415() {
    let broker = Broker::with_stream(json!({}));
    let record = gzip(r#"{"payload": 1}"#);
    publish(&broker, "gzip", record.clone()).is(201);
    publish(&broker, "X-GZIP", [gzip(r#"{"payl"#), gzip(r#"oad": 2}"#)].concat()).is(201);
    publish(&broker, "Identity", br#"{"payload": 3}"#.into()).is(201);
    for encoding in ["br", "gzip, gzip", "gzip, zstd"] {
        let answer = publish(&broker, encoding, record.clone());
        assert_has(&answer.fails(415, "unsupported_encoding"), &["gzip"]);
        assert_eq!(answer.headers["accept-encoding"], "gzip");
    }
    let cut = record[..record.len() - 1].to_vec();
    for body in [cut, [&record[..], b"more"].concat(), br#"{"payload": 4}"#.into()] {
        assert_has(&publish(&broker, "gzip", body).fails(400, "invalid_request"), &["gzip"]);
    }
    assert_eq!(broker.payloads("s"), json!([1, 2, 3]));
}

#[test]
fn the_size_limit_applies_to_the_decompressed_body_before_it_takes_more_memory() {
    let broker = Broker::with_stream(json!({}));
    let (record, padding) = (r#"{"payload": 1}"#, gzip(&" ".repeat(MIB)));
    let before = broker.memory_bytes("VmHWM");
    let gibibyte = [gzip(record), padding.repeat(1024)].concat();
    assert_has(
        &publish(&broker, "gzip", gibibyte).fails(413, "payload_too_large"),
        &["decompressed"],
    );
    assert!(broker.memory_bytes("VmHWM") - before < 100 * MIB as u64);
    let largest =
        [gzip(&format!("{record}{}", " ".repeat(MIB - record.len()))), padding.repeat(31)];
    publish(&broker, "gzip", largest.concat()).is(201);
}

#[test]
fn the_decompressed_body_counts_against_the_budget_of_all_requests() {
    let broker = Broker::with_stream(json!({}));
    let body = gzip(&format!(r#"{{"payload": 1}}{}"#, " ".repeat(10 * MIB)));
    assert!(body.len() < 16 << 10);
    let stall = broker.inject("stall-log-sync", "");
    std::thread::scope(|scope| {
        scope.spawn(|| publish(&broker, "gzip", body).is(201));
        eventually("it is counted", || broker.metric("mq_memory_used_bytes") > 20 * MIB as u64);
        std::fs::remove_file(stall).unwrap();
    });
}
