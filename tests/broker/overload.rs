//! More work than the broker can take, and clients that misbehave.

use std::{io::Write, net::TcpStream, sync::mpsc};

use mq_harness::{Broker, eventually};
use serde_json::json;

const MIB: u64 = 1 << 20;

fn open(broker: &Broker, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect(broker.address).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    socket
}

fn get(path: &str) -> String {
    format!("GET /v1/streams/{path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

#[test]
fn a_full_mailbox_answers_503_and_stores_only_what_it_accepted() {
    let broker = Broker::with_stream(json!({}));
    let record = format!(r#"{{"payload": "{}"}}"#, "x".repeat(MIB as usize));
    let stall = broker.inject("stall-log-sync", "");
    let (answered, answers) = mpsc::channel();
    std::thread::scope(|scope| {
        for _ in 0..50 {
            scope.spawn(|| answered.send(broker.publish("s", &record)).unwrap());
        }
        // While the disk hangs, the only answers are refusals.
        for answer in answers.iter().take(11) {
            answer.fails(503, "overloaded");
        }
        broker.get("s").is(200);
        std::fs::remove_file(stall).unwrap();
    });
    answers.try_iter().for_each(|answer| drop(answer.is(201)));
    assert_eq!(broker.get("s").is(200)["records"], 39);
}

#[test]
fn a_backlog_ten_times_the_memory_with_readers_that_never_read_leaves_memory_flat() {
    let mut broker = Broker::with_stream(json!({}));
    let record = format!(r#"{{"payload": "{}"}}"#, "x".repeat(MIB as usize / 2));
    broker.publish("s", &record).is(201);
    let _stuck = [
        open(&broker, &get("s/tail?start_offset=0")),
        open(&broker, &get("s/records").repeat(100)),
    ];
    let mut peak_bytes = 0;
    for _ in 0..1280 {
        broker.publish("s", &record).is(201);
        peak_bytes = peak_bytes.max(broker.memory_bytes("RssAnon"));
    }
    assert!(peak_bytes < 64 * MIB, "{} MiB", peak_bytes / MIB);
    broker.crash_and_restart();
    assert_eq!(broker.get("s").is(200)["records"], 1281);
    let replayed = broker
        .log()
        .rsplit_once("commands=")
        .map_or(0, |(_, rest)| rest.split_whitespace().next().unwrap().parse().unwrap());
    assert!(replayed < 400, "a restart replays only the end of the log, not {replayed} commands");
}

#[test]
fn clients_that_dawdle_or_hang_up_disturb_nobody_and_leak_nothing() {
    let broker = Broker::with_stream(json!({}));
    let sockets_before = broker.open_sockets();
    let publish = "POST /v1/streams/s/records HTTP/1.1\r\nHost: localhost\r\nContent-Length: 30000000\r\n\r\n{\"payload\": \"";
    let requests = [
        "",
        "POST /v1/str",
        publish,
        &get("s/records?wait_ms=300000&filter=%7B%22key%22:%22k%22%7D"),
        &get("s/tail"),
    ];
    let mut clients: Vec<_> =
        requests.iter().cycle().take(200).map(|request| open(&broker, request)).collect();
    eventually("all are connected", || broker.open_sockets() >= sockets_before + clients.len());
    for _ in 0..5 {
        clients
            .iter_mut()
            .skip(2)
            .step_by(requests.len())
            .for_each(|client| client.write_all(b"x").unwrap());
        broker.fill("s", 0, ["x".repeat(100_000)]);
    }
    drop(clients);
    eventually("their sockets are closed", || broker.open_sockets() <= sockets_before + 1);
    assert_eq!(broker.get("s").is(200)["records"], 5);
}
