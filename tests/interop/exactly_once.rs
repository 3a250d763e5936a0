//! A consume-transform-produce loop gives each result once, whoever is killed when.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Stdio},
    sync::mpsc,
    time::{Duration, Instant},
};

use mq_harness::{Broker, Cluster};
use serde_json::json;

use crate::{
    kafka::{JAVA, kcat},
    scripts::script,
};

const RECORDS: usize = 3000;

struct Application {
    process: Child,
    /// One for each transaction, while that is open.
    reports: mpsc::Receiver<()>,
}

impl Application {
    fn start(client: &str, bootstrap: &str, directory: &Path) -> Self {
        let mut command = script(client, bootstrap);
        command.arg("transform").current_dir(directory).stdout(Stdio::piped());
        let (mut process, (report, reports)) = (command.spawn().unwrap(), mpsc::channel());
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|_| report.send(())));
        Self { process, reports }
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn survives(client: &str, brokers: &mut [Broker]) {
    for stream in ["in", "out"] {
        brokers[0].create(stream, json!({"partitions": 3}));
    }
    let numbers = Vec::from_iter((0..RECORDS).map(|it| format!("{it:04}")));
    brokers[0].publish_all("in", numbers.iter().map(|it| json!({"key": it, "payload": it})));
    let bootstrap =
        Vec::from_iter(brokers.iter().map(|it| it.kafka_address().to_string())).join(",");
    let directory = brokers[0].scratch.path().to_owned();
    let start = || Application::start(client, &bootstrap, &directory);

    let (mut application, mut transactions, began) = (start(), 0, Instant::now());
    loop {
        assert!(began.elapsed() < Duration::from_secs(150), "it is stuck after {transactions}");
        match application.reports.recv_timeout(Duration::from_millis(200)) {
            Ok(()) => transactions += 1,
            // It gave up, as clients do after some errors.
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                application = start();
                continue;
            }
            Err(_) if transactions > 0 && brokers[0].get("in/groups/g").is(200)["lag"] == 0 => {
                break;
            }
            Err(_) => continue,
        }
        match transactions {
            3 | 20 => {
                drop(application);
                application = start();
            }
            8 | 14 | 28 => brokers[transactions / 2 % brokers.len()].crash_and_restart(),
            _ => {}
        }
    }
    assert!(transactions > 28);
    let output = kcat(&brokers[0], "-C -t out -e -X isolation.level=read_committed", "").text();
    let mut results = Vec::from_iter(output.lines());
    results.sort_unstable();
    assert!(results == numbers, "{} results of {RECORDS} records", results.len());
}

fn survives_on_one_node(client: &str) {
    survives(client, &mut [Broker::stopped(&[]).with_kafka()]);
}

#[test]
fn librdkafka() {
    survives_on_one_node("with_confluent.py");
}

#[test]
fn aiokafka() {
    survives_on_one_node("with_aiokafka.py");
}

#[test]
fn quixstreams() {
    survives_on_one_node("with_quixstreams.py");
}

#[test]
fn java() {
    survives_on_one_node(JAVA);
}

#[test]
fn java_on_a_cluster() {
    survives(JAVA, &mut Cluster::with_kafka());
}
