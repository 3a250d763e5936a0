//! Whatever clients do, the broker stays within its memory budget and serves the others.

use std::{io::Write, net::TcpStream, time::Duration};

use mq_harness::{Broker, assert_has, eventually, kafka::*};
use serde_json::{Value, json};

const MIB: usize = 1 << 20;
/// The default budget, and what the store holds besides.
const CAP_MIB: u64 = 300;

struct Watched {
    broker: Broker,
    idle_bytes: u64,
}

impl Watched {
    fn start(settings: Value) -> Self {
        Self::with(&[], settings)
    }

    fn with(args: &[&str], settings: Value) -> Self {
        let mut broker = Broker::stopped(args);
        broker.speak_amqp();
        let broker = broker.with_kafka();
        broker.create("s", settings);
        Self { idle_bytes: broker.memory_bytes("VmHWM"), broker }
    }

    #[track_caller]
    fn assert_peak_within(&self, cap_mib: u64) {
        let peak_mib = (self.broker.memory_bytes("VmHWM") - self.idle_bytes) / MIB as u64;
        assert!(peak_mib < cap_mib, "it took {peak_mib} MiB more than when idle");
    }

    /// Sends as much of a request as the broker takes, and reads nothing.
    fn open(&self, line: &str, length: usize, body: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(self.broker.address).unwrap();
        socket.set_write_timeout(Some(Duration::from_secs(10))).unwrap();
        let head =
            format!("{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n");
        let _ = socket.write_all(head.as_bytes()).and_then(|()| socket.write_all(body));
        socket
    }

    fn post(&self, path: &str, body: &str) -> TcpStream {
        self.open(&format!("POST /v1/streams/{path}"), body.len(), body.as_bytes())
    }

    fn await_eviction(&self) {
        eventually("a slow client is closed", || {
            self.broker.metric("mq_memory_evictions_total") > 0
        });
    }

    /// The scrape that asks has nothing reserved.
    fn await_all_given_back(&self) {
        eventually("nothing is reserved", || self.broker.metric("mq_memory_used_bytes") == 0);
    }
}

fn record_of(bytes: usize) -> String {
    format!(r#"{{"payload": "{}"}}"#, "x".repeat(bytes))
}

#[test]
fn long_polls_of_every_kind_that_never_read_share_one_budget() {
    let it = Watched::start(json!({"max_record_bytes": 8 * MIB}));
    let (mut stuck, mut consumers) = (Vec::new(), Vec::new());
    for number in 0..40 {
        it.broker.subscribe("s", &format!("q{number}"), json!({}));
        let poll = r#"{"consumer_id": "c", "wait_ms": 300000}"#;
        stuck.extend([
            it.open("GET /v1/streams/s/records?wait_ms=300000", 0, b""),
            it.open("GET /v1/streams/s/tail?start_offset=0", 0, b""),
            it.post(&format!("s/subscriptions/q{number}/receive"), poll),
            it.post(&format!("s/groups/g{number}/poll"), poll),
        ]);
        let (mut kafka, mut fetch) = (it.broker.kafka(), fetch_request("s", &[0]));
        fetch.max_wait_ms = 300_000;
        kafka.send(12, &fetch);
        consumers.push(kafka);
    }
    it.broker.publish("s", record_of(7_000_000)).is(201);
    it.await_eviction();
    it.broker.create("other", json!({}));
    it.broker.publish("other", record_of(500_000)).is(201);
    eventually("another reader is served", || it.broker.get("other/records").status == 200);
    drop((stuck, consumers));
    it.await_all_given_back();
    it.assert_peak_within(CAP_MIB);
}

#[test]
fn signal_listeners_that_never_read_share_one_budget() {
    let it = Watched::with(&["--memory-budget", "32MiB"], json!({}));
    let listen = |number| it.open(&format!("GET /v1/signals/s{number}"), 0, b"");
    let (stuck, signal) = (Vec::from_iter((0..25).map(listen)), record_of(MIB - 100));
    for number in (0..stuck.len()).cycle().take(8 * stuck.len()) {
        it.broker.post(&format!("/v1/signals/s{number}"), &signal).is(200);
    }
    it.await_eviction();
    it.assert_peak_within(50);
    drop(stuck);
    it.await_all_given_back();
}

#[test]
fn a_signal_counts_once_however_many_wait_for_it() {
    let it = Watched::start(json!({}));
    let _stuck = Vec::from_iter((0..60).map(|_| it.open("GET /v1/signals/s", 0, b"")));
    let send = |body: &str| it.broker.post("/v1/signals/s", body).is(200)["listeners"].take();
    eventually("all listen", || send("{}") == 60);
    let signal = record_of(MIB - 100);
    eventually("they have fallen behind", || send(&signal) == 0);
    assert!(it.broker.metric("mq_memory_used_bytes") < 20 * MIB as u64);
}

#[test]
fn small_fetches_that_wait_take_only_their_principals_share() {
    let broker = Broker::stopped(&["--memory-budget", "32MiB"]).with_kafka();
    broker.create("s", json!({"partitions": 900}));
    let (mut kafka, mut fetch) = (broker.kafka(), fetch_request("s", &[0; 900]));
    fetch.max_wait_ms = 300_000;
    (0..64).for_each(|_| kafka.send(4, &fetch));
    let used = || broker.metric("mq_memory_used_bytes");
    eventually("it is refused", || {
        broker.metric("mq_memory_refusals_total") > 0 || used() > 20 * MIB as u64
    });
    assert!(used() < 20 * MIB as u64);
}

#[test]
fn a_full_budget_refuses_tiny_records_and_costs_a_worker_no_lease() {
    let broker = Broker::with(&["--memory-budget", "32MiB"]);
    broker.create("s", json!({}));
    broker.fill("s", 0, [1]);
    let queue = broker.subscribe("s", "q", json!({}));
    let mut worker = broker.session("s/subscriptions/q/consume?consumer_id=c");
    let held = worker.call(json!({"credit": 1}));
    let (stall, tiny) = (
        broker.inject("stall-log-sync", ""),
        json!({"records": vec![json!({"payload": 1}); 1100]}),
    );
    let publish = |_| {
        let mut session = broker.session("s/publish");
        session.send(&tiny);
        session
    };
    let publishers = Vec::from_iter((0..60).map(publish));
    eventually("the share is spent", || broker.metric("mq_memory_used_bytes") > 13 * MIB as u64);
    let ids = vec![&held["deliveries"][0]["delivery_id"]; 5000];
    assert_eq!(
        worker.call(json!({"extend": {"delivery_ids": ids}}))["error"]["code"],
        "overloaded"
    );
    eventually("publishers are refused too", || broker.metric("mq_memory_refusals_total") > 1);
    std::fs::remove_file(stall).unwrap();
    drop((worker, publishers));
    assert_eq!(queue.settle("ack", &held["deliveries"]), 1);
}

#[test]
fn what_another_node_has_read_for_a_client_counts_too() {
    let mut cluster = mq_harness::Cluster::stopped(3, &["--memory-budget", "32MiB"]);
    cluster.launch();
    cluster[0].create("s", json!({"max_record_bytes": 8 * MIB}));
    (0..4).for_each(|it| drop(cluster[0].subscribe("s", &format!("q{it}"), json!({}))));
    cluster[0].publish("s", record_of(7_000_000)).is(201);
    let receive = |node: &Broker, queue| {
        let (mut socket, body) = (
            TcpStream::connect(node.address).unwrap(),
            r#"{"consumer_id": "c", "wait_ms": 60000}"#,
        );
        let line = format!(
            "POST /v1/streams/s/subscriptions/q{queue}/receive HTTP/1.1\r\nHost: localhost"
        );
        write!(socket, "{line}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    };
    let follower = &cluster[(cluster.leader_of("s") + 1) % 3];
    let _stuck = Vec::from_iter((0..4).map(|queue| receive(follower, queue)));
    eventually("a slow worker is closed", || follower.metric("mq_memory_evictions_total") > 0);
}

#[test]
fn publishers_that_hang_up_on_a_slow_disk_free_nothing_and_are_refused() {
    let it = Watched::start(json!({"partitions": 64}));
    let record = |partition| json!({"partition": partition, "payload": "x".repeat(125_000)});
    let batch = json!({"records": Vec::from_iter((0..64).map(record))}).to_string();
    let stall = it.broker.inject("stall-log-sync", "");
    let is_refused = || it.broker.metric("mq_memory_refusals_total") > 0;
    for sent in (1..=60).take_while(|_| !is_refused()) {
        let _publisher = it.post("s/records/batch", &batch);
        let is_queued = || it.broker.metric("mq_mailbox_depth_bytes") >= sent * 125_000;
        eventually("it is queued or refused", || is_queued() || is_refused());
    }
    assert!(it.broker.metric("mq_memory_refusals_total") > 0);
    it.assert_peak_within(CAP_MIB);
    std::fs::remove_file(stall).unwrap();
    it.await_all_given_back();
    it.broker.post("s/records/batch", &batch).is(201);
}

#[test]
fn a_request_that_would_unfold_into_much_memory_is_refused_before_it_does() {
    let it = Watched::start(json!({}));
    it.broker.subscribe("s", "q", json!({}));
    let list = |item: &str, count: usize| vec![item; count].join(",");
    let schema = format!(r#"{{"anyOf": [{}]}}"#, list(r#"{"type":"string"}"#, 1_300_000));
    for (method, path, body) in [
        (
            "PUT",
            "/v1/routers/r",
            format!(r#"{{"source": "s", "rules": [{}]}}"#, list(r#"{"to":[]}"#, 1_000_000)),
        ),
        (
            "POST",
            "s/subscriptions/q/ack",
            format!(r#"{{"delivery_ids": [{}]}}"#, list(r#""""#, 8_000_000)),
        ),
        ("PUT", "/v1/detours/d", format!(r#"{{"stream": "s", "schema": {schema}}}"#)),
    ] {
        let message = it.broker.call(method, path, body).fails(413, "payload_too_large");
        assert_has(&message, &["100000 JSON values"]);
    }
    it.assert_peak_within(100);
}

#[test]
fn a_shipment_or_a_signals_headers_with_too_many_values_are_refused_before_they_are_parsed() {
    let it = Watched::start(json!({}));
    let list = |item: &str, count: usize| vec![item; count].join(",");
    let shipment = |sites| {
        let names = r#""stream": "r", "source_id": "01", "source_site": "a", "target_site": "b""#;
        format!(r#"{{{names}, "via": [{}]}}"#, list(r#""""#, sites))
    };
    let json = shipment(2_000_000);
    let refusal = it.broker.post("/v1/replication/target/apply", &json);
    assert_has(&refusal.fails(413, "payload_too_large"), &["shipment", "2000000 JSON values"]);

    let mut session = it.broker.session("/v1/replication/target/session");
    let message = [&(json.len() as u32).to_be_bytes(), json.as_bytes()].concat();
    session.0.send(tungstenite::Message::binary(message)).unwrap();
    assert_has(session.hear()["error"]["message"].as_str().unwrap(), &["2000000 JSON values"]);
    drop(session);

    let headers = Vec::from_iter((0..1_000_000).map(|name| format!(r#""{name}":"""#))).join(",");
    let refusal = it.broker.post("/v1/signals/s", format!(r#"{{"headers": {{{headers}}}}}"#));
    assert_has(&refusal.fails(413, "payload_too_large"), &["headers", "100000 JSON values"]);
    it.assert_peak_within(70);

    // A payload's values don't count, and a shipment may have more than other bodies.
    it.broker.post("/v1/signals/s", format!(r#"{{"payload": [{}]}}"#, list("0", 200_000))).is(200);
    let refusal = it.broker.post("/v1/replication/target/apply", shipment(200_000));
    refusal.fails(400, "invalid_request");
    it.await_all_given_back();
}

#[test]
fn uploads_that_stop_a_byte_short_make_way_for_others() {
    let it = Watched::start(json!({}));
    let body = vec![b' '; 26_843_545];
    let stuck = std::thread::scope(|scope| {
        let upload = || it.open("POST /v1/streams/s/records/batch", body.len() + 1, &body);
        [(); 5].map(|()| scope.spawn(upload)).map(|thread| thread.join().unwrap())
    });
    for _ in 0..3 {
        it.broker
            .post(
                "s/records/batch",
                format!(r#"{{"records": [{}]}}"#, vec![record_of(1_000_000); 25].join(",")),
            )
            .is(201);
    }
    it.await_eviction();
    it.assert_peak_within(CAP_MIB);
    drop(stuck);
    it.await_all_given_back();
}

#[test]
fn a_kafka_frame_that_is_only_announced_takes_nothing() {
    let it = Watched::start(json!({}));
    let sockets = it.broker.open_sockets();
    let mut stuck = Vec::from_iter((0..129).map(|_| it.broker.kafka()));
    stuck.iter_mut().for_each(|it| it.socket.write_all(&(30 * MIB as u32).to_be_bytes()).unwrap());
    eventually("all are connected", || it.broker.open_sockets() >= sockets + stuck.len());
    it.broker.publish("s", record_of(500_000)).is(201);
    assert_eq!(it.broker.kafka().produce("s", 0, batch([record(&"x".repeat(500_000))])), Ok(1));
    it.await_all_given_back();
    it.assert_peak_within(50);
}

#[test]
fn a_broker_that_has_just_started_keeps_nothing_of_opening_its_store() {
    let mut broker = Broker::with_streams(&["s"]);
    broker.stop();
    broker.launch();
    let mib = broker.memory_bytes("RssAnon") / MIB as u64;
    assert!(mib < 38, "{mib} MiB");
}

#[test]
fn an_idle_broker_gives_back_what_a_burst_took() {
    let broker = Broker::with_streams(&["s"]);
    let idle = broker.memory_bytes("RssAnon");
    let batch = json!({"records": vec![json!({"payload": "x".repeat(8000)}); 1000]}).to_string();
    std::thread::scope(|scope| {
        for api in [(); 6].map(|()| broker.afresh()) {
            let batch = &batch;
            // The budget may turn one away at first.
            scope.spawn(move || {
                eventually("it is stored", || api.post("s/records/batch", batch).status == 201)
            });
        }
    });
    eventually("it is given back", || broker.memory_bytes("RssAnon") < idle + 40 * MIB as u64);
}

fn amqp_queues(it: &Watched, count: usize) -> mq_harness::amqp::Amqp {
    let mut amqp = it.broker.amqp();
    for name in (0..count).map(|number| format!("q{number}")) {
        amqp.queue(&name, json!({}));
        amqp.bind("amq.fanout", &name, "", json!({})).unwrap();
    }
    amqp
}

#[test]
fn amqp_consumers_that_never_read_share_one_budget_and_lose_nothing() {
    let it = Watched::with(&["--memory-budget", "32MiB"], json!({}));
    let mut amqp = amqp_queues(&it, 12);
    let stuck = Vec::from_iter((0..12).map(|number| {
        let mut consumer = it.broker.amqp();
        consumer.consume(&format!("q{number}"), "c", json!({})).unwrap();
        consumer
    }));
    for _ in 0..24 {
        assert_eq!(amqp.publish(("amq.fanout", ""), &"x".repeat(MIB), json!({})), Ok(true));
    }
    it.await_eviction();
    drop(stuck);
    (0..12).for_each(|number| amqp.await_ready(&format!("q{number}"), 24));
    amqp.close();
    it.await_all_given_back();
    it.assert_peak_within(200);
}

#[test]
fn amqp_publishers_that_fall_silent_inside_a_message_or_a_transaction_share_one_budget() {
    let it = Watched::with(&["--memory-budget", "32MiB"], json!({}));
    let mut amqp = amqp_queues(&it, 1);
    let body = vec![0; 5 * MIB];
    let stuck = Vec::from_iter((0..40).map(|number| {
        let mut publisher = it.broker.amqp();
        publisher.open_channel(false).unwrap();
        publisher.call(mq_harness::method!(Tx, tx, Select {})).unwrap();
        let frames = publisher.message(("", "q0"), &body, &[0, 0], false);
        publisher.write(&frames[..frames.len() - number % 2]);
        publisher
    }));
    it.await_eviction();
    amqp.fill("q0", ["another is served"]);
    drop((stuck, amqp));
    it.await_all_given_back();
    it.assert_peak_within(100);
}

#[test]
fn amqp_publishers_are_blocked_and_not_closed_while_memory_is_short() {
    let it = Watched::with(&["--memory-budget", "32MiB"], json!({}));
    let mut amqp = amqp_queues(&it, 1);
    it.broker.steer("pause", "stream:q0");
    std::thread::scope(|scope| {
        for bytes in [100_000, 3 * MIB].repeat(4) {
            let (mut publisher, count) = (it.broker.amqp(), 12 * MIB / bytes);
            scope.spawn(move || {
                let frames = publisher.message(("", "q0"), &vec![0; bytes], &[0, 0], false);
                (0..count).for_each(|_| publisher.write(&frames));
                while publisher.event(&["ack"]).unwrap()["tag"] != count {}
            });
        }
        eventually("they have waited in vain", || it.broker.metric("mq_memory_refusals_total") > 0);
        it.broker.steer("resume", "stream:q0");
    });
    assert_eq!(
        (amqp.counts("q0"), it.broker.metric("mq_memory_evictions_total")),
        (Ok((516, 0)), 0)
    );
}
