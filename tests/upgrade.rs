//! A cluster of the last release is upgraded as the changelog says. `Support/Test-Upgrade.sh` builds
//! that release, and names it in `MQ_OLD_BIN`.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::process::Command;

use mq_harness::{Broker, Cluster, column, eventually};
use serde_json::json;

fn launch_old(cluster: &mut Cluster) {
    let peers: Vec<_> = cluster.iter().map(Broker::cluster_address).collect();
    let mut started: Vec<_> = cluster.iter_mut().filter(|it| !it.is_running()).collect();
    for node in &mut started {
        node.join(&peers);
        let mut command = Command::new(std::env::var_os("MQ_OLD_BIN").unwrap());
        command.args(node.command().get_args());
        node.spawn(command);
    }
    started.into_iter().for_each(Broker::await_listening);
}

fn upgrade_after(end: fn(&mut Broker)) {
    let mut cluster = Cluster::stopped(3, &[]);
    launch_old(&mut cluster);
    cluster[0].create("s", json!({"partitions": 6}));
    let record =
        |it: u32| json!({"payload": it, "partition": it % 6, "message_id": it.to_string()});
    cluster[1].publish_all("s", (0..600).map(record));
    let held = cluster[2].subscribe("s", "q", json!({"lease_ms": 600_000})).receive(10);
    cluster[0].post("s/groups/g/commit", json!({"partition": 1, "next_offset": 7})).is(200);
    cluster.add_stopped();
    launch_old(&mut cluster);
    let replicas_of = |status: &serde_json::Value| column(&status["nodes"], "replicas");
    let replicas = replicas_of(&cluster.settle());
    cluster[3].publish_all("s", (600..660).map(record));

    cluster.iter_mut().for_each(end);
    cluster.launch();
    assert_eq!(replicas_of(&cluster.settle()), replicas);
    let assert_whole = |node: &Broker| {
        for partition in 0..6 {
            let payloads = Vec::from_iter((partition..660).step_by(6));
            assert_eq!(column(&node.read_all("s", partition).0, "payload"), json!(payloads));
        }
    };
    cluster.iter().for_each(assert_whole);
    let ack = json!({"delivery_ids": column(&held, "delivery_id")});
    assert_eq!(cluster[3].post("s/subscriptions/q/ack", ack).is(200)["accepted"], 10);
    assert_eq!(cluster[1].get("s/groups/g").is(200)["partitions"][1]["next_offset"], 7);
    assert_eq!(cluster[2].publish("s", record(659)).is(201)["duplicate"], true);
    cluster[0].cli(&["audit", "verify"]).text();

    cluster[1].cli(&["cluster", "remove", "n0", "--yes", "--wait"]).text();
    cluster[1].kill();
    eventually("the other two serve", || {
        cluster[3].post("s/groups/h/poll", json!({"consumer_id": "c"})).status == 200
    });
    assert_whole(&cluster[3]);
}

#[test]
fn a_cluster_that_was_stopped_opens_whole() {
    upgrade_after(Broker::stop);
}

#[test]
fn a_cluster_that_was_killed_opens_whole() {
    upgrade_after(Broker::kill);
}
