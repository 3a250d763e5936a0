//! Real Kafka clients, on their default settings. `.ci/interop` installs them.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use mq_harness::{
    ADMIN_KEY, Authority, Broker, Cluster, Finished, assert_has, eventually, payloads_of, run,
};
use serde_json::json;

use crate::scripts::script;

const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

pub const JAVA: &str = "WithJava";

pub fn kcat(broker: &Broker, line: &str, input: &str) -> Finished {
    let mut command = Command::new("timeout");
    command
        .args(["60", "kcat", "-q", "-b", &broker.kafka_address().to_string()])
        .args(line.split(' '));
    run(command.current_dir(broker.scratch.path()), input.as_bytes())
}

/// Each script's `first` produces 100 records and commits after 60. Its `second` must get just the rest.
fn produces_consumes_and_resumes(name: &str) {
    let mut broker = Broker::stopped(&[]).with_kafka();
    let play = |broker: &Broker, scene: &str| {
        run(script(name, broker.kafka_address()).arg(scene), b"").text()
    };
    play(&broker, "first");
    assert_eq!(broker.get("s/groups/g").is(200)["lag"], 40);
    broker.crash_and_restart();
    play(&broker, "second");
    assert_eq!(broker.get("s/groups/g").is(200)["lag"], 0);
    play(&broker, "rebalance");
    play(&broker, "administer");
    let guarded = Broker::guarded("api-key", &[]).with_kafka();
    guarded.create_all(&["s"]);
    play(&guarded, "sign_in");
}

#[test]
fn confluent_kafka() {
    produces_consumes_and_resumes("with_confluent.py");
}

#[test]
fn java() {
    produces_consumes_and_resumes(JAVA);
}

#[test]
fn librdkafka_shares_a_pattern_by_the_consumer_protocol() {
    let broker = Broker::stopped(&[]).with_kafka();
    let mut client = script("with_confluent.py", broker.kafka_address());
    run(client.arg("rebalance_on_the_broker"), b"").text();
    assert_eq!(broker.get("x-a/groups/team%2Fapp:%201").is(200)["lag"], 0);
}

#[test]
fn java_aborts_fences_and_describes_transactions() {
    let broker = Broker::stopped(&[]).with_kafka();
    run(script(JAVA, broker.kafka_address()).arg("transact"), b"").text();
}

#[test]
fn a_java_share_consumer_retries_and_dead_letters_through_a_subscription() {
    let broker = Broker::stopped(&[]).with_kafka();
    run(script(JAVA, broker.kafka_address()).arg("share"), b"").text();
    let queue = broker.queue("s", "workers");
    assert_eq!(queue.counts(["ready", "in_flight"]), [0, 0]);
    assert_eq!(payloads_of(&queue.dead_letters()), json!(["2"]));
}

#[test]
fn kafka_python() {
    produces_consumes_and_resumes("with_kafka_python.py");
}

#[test]
fn kafkajs() {
    produces_consumes_and_resumes("with_kafkajs.cjs");
}

#[test]
fn kcat_produces_with_each_codec_and_resumes_in_a_group() {
    let mut broker = Broker::stopped(&[]).with_kafka();
    let long = "x".repeat(500);
    for codec in CODECS {
        let sent = kcat(
            &broker,
            &format!("-P -t s -K: -Z -H h=1 -H h=2 -z {codec} -d msg"),
            &format!("{codec}:{long}\n:{long}\nnull:\n"),
        );
        assert_has(&sent.stderr, &[&format!(", {})", codec.replace("none", "uncompressed"))]);
    }
    let consume = |broker: &Broker| {
        kcat(broker, "-G g -X auto.offset.reset=earliest -e -Z -f %k,%S,%h; s", "").text()
    };
    assert_eq!(
        consume(&broker),
        CODECS
            .map(|codec| format!("{codec},500,h=1,h=2;NULL,500,h=1,h=2;null,-1,h=1,h=2;"))
            .concat()
    );
    broker.crash_and_restart();
    broker.publish("s", json!({"payload": "http", "key": "k", "type": "t"})).is(201);
    assert_eq!(consume(&broker), "k,4,mq-type=t;");
}

#[test]
fn clients_reach_the_end_offset_after_a_final_tombstone_is_dropped() {
    let broker = Broker::stopped(&[]).with_kafka();
    broker.create("s", json!({"cleanup": "compact", "tombstone_grace_ms": 0}));
    kcat(&broker, "-P -t s -K: -Z", "kept:1\ngone:2\ngone:\n").text();
    eventually("the tombstone is gone", || {
        broker.post("s/compact", "").is(200);
        broker.get("s").is(200)["records"] == 1
    });
    for name in ["with_confluent.py", "with_kafka_python.py"] {
        run(script(name, broker.kafka_address()).arg("reach_the_end"), b"").text();
    }
}

#[test]
fn a_member_of_a_paused_group_gets_its_records_once_that_is_resumed() {
    let broker = Broker::stopped(&[]).with_kafka();
    kcat(&broker, "-P -t s", "0\n1\n2\n").text();
    broker.call("PUT", "s/groups/g", "").is(201);
    broker.steer("pause", "group:s/g");
    let mut client = script("with_confluent.py", broker.kafka_address());
    let mut client = client.arg("wait_for_resume").stdout(Stdio::piped()).spawn().unwrap();
    let said = BufReader::new(client.stdout.take().unwrap()).lines().next();
    assert_eq!(said.unwrap().unwrap(), "held");
    broker.steer("resume", "group:s/g");
    assert!(client.wait().unwrap().success());
}

#[test]
fn librdkafkas_own_rule_for_keys_is_refused_beside_https_and_the_cure_works() {
    let broker = Broker::stopped(&[]).with_kafka();
    broker.create("s", json!({"cleanup": "compact", "partitions": 8}));
    broker.publish_all("s", (0..20).map(|key| json!({"key": key.to_string(), "payload": "x"})));
    let tombstones = String::from_iter((0..20).map(|key| format!("{key}:\n")));
    assert_has(&kcat(&broker, "-v -P -t s -K: -Z", &tombstones).stderr, &["Policy violation"]);
    kcat(&broker, "-P -t s -K: -Z -X partitioner=murmur2_random", &tombstones).text();
    broker.post("s/compact", "").is(200);
    assert_eq!(kcat(&broker, "-C -t s -e -Z -f %s", "").text(), "NULL".repeat(20));
}

#[test]
fn kcat_signs_in_over_tls_with_a_key_or_a_certificate() {
    let authority = Authority::new("ca");
    let issued = authority.issue("ops", &[]);
    let sasl = format!(
        "sasl_ssl -X sasl.mechanism=PLAIN -X sasl.username=ops -X sasl.password={ADMIN_KEY}"
    );
    for (mode, settings) in [
        ("api-key", &*sasl),
        ("mtls", "ssl -X ssl.certificate.location=ops.pem -X ssl.key.location=ops.key"),
    ] {
        let mut broker = Broker::guarded(mode, &["--kafka-auto-create", "true"]);
        broker.use_tls(&authority);
        if mode == "mtls" {
            broker.give_file("tls-client-ca", authority.pem());
            broker.give_file(
                "trust-file",
                "[[certificates]]\nprincipal = 'mq.admin'\ncommon_name = 'ops'\n",
            );
        }
        for (name, pem) in [
            ("ca.pem", &authority.pem()),
            ("ops.pem", &issued.certificate),
            ("ops.key", &issued.key),
        ] {
            broker.write(name, pem);
        }
        let broker = broker.with_kafka();
        // This librdkafka can't match a certificate with an IP address.
        let tls = "-X ssl.ca.location=ca.pem -X ssl.endpoint.identification.algorithm=none -X security.protocol=";
        kcat(&broker, &format!("{tls}{settings} -P -t s"), "a\n").text();
        assert_eq!(kcat(&broker, &format!("{tls}{settings} -C -t s -e"), "").text(), "a\n");
        assert_ne!(kcat(&broker, &format!("{tls}ssl -L -m 1"), "").code, Some(0));
    }
}

#[test]
fn an_idempotent_producer_stores_each_record_once_and_in_order_through_its_leaders_death() {
    let mut cluster = Cluster::with_kafka();

    let bootstrap =
        Vec::from_iter(cluster.iter().map(|it| it.kafka_address().to_string())).join(",");
    let mut client = script("with_confluent.py", bootstrap)
        .arg("outlive")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    assert_eq!(
        BufReader::new(client.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
        "under way"
    );
    let leader = cluster.leader_of("s");
    cluster[leader].kill();
    // The client has to be told: if it hears of the new leader soon enough, it sees no error.
    drop(client.stdin.take());
    assert!(client.wait().unwrap().success());
}
