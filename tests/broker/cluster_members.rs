//! Founding a cluster, and adding, draining and removing nodes.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use mq_harness::{
    ADMIN_KEY, Authority, Broker, Cluster, assert_has, column, eventually, mq, run, tree_bytes,
};
use serde_json::{Value, json};

pub fn node_of<'a>(status: &'a Value, name: &str) -> &'a Value {
    status["nodes"].as_array().unwrap().iter().find(|it| it["node_id"] == name).unwrap()
}

/// Twelve partitions, each with 100 records of 1 kB.
pub fn fill(node: &Broker) -> Vec<String> {
    let payloads: Vec<_> = (0..100).map(|it| format!("{it:01000}")).collect();
    node.create("s", json!({"partitions": 12}));
    (0..12).for_each(|partition| node.publish_all("s", payloads.iter().map(|it| json!({"payload": it, "partition": partition, "message_id": format!("{partition}-{}", &it[997..])}))));
    payloads
}

pub fn assert_whole(node: &Broker, payloads: &[String]) {
    (0..12).for_each(|partition| {
        assert_eq!(column(&node.read_all("s", partition).0, "payload"), json!(payloads))
    });
}

#[test]
fn five_nodes_each_hold_a_part_in_different_racks_and_each_serves_all() {
    let mut cluster = Cluster::stopped(5, &["--data-shards=6"]);
    let racks = ["a", "a", "b", "b", "c"];
    cluster.iter_mut().zip(racks).for_each(|(node, rack)| node.set_flag("rack", rack));
    cluster.launch();
    let (status, payloads) = (cluster.settle(), fill(&cluster[0]));
    for shard in &status["shards"].as_array().unwrap()[1..] {
        let racks = shard["replicas"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| node_of(&status, it["node_id"].as_str().unwrap())["rack"].clone());
        assert_eq!(Value::from_iter(racks), json!(["a", "b", "c"]));
    }
    let stored = |node: &Broker| node.stream_files(".seg").len();
    eventually("each has its partitions, and their histories", || {
        Vec::from_iter(cluster.iter().map(stored)) == [12, 12, 12, 12, 24]
    });
    cluster.iter().for_each(|node| assert_whole(node, &payloads));
    (0..12).for_each(|partition| {
        assert_has(&cluster[0].steps(&format!("{partition}-042")), &["published"])
    });

    let (backup, mut restored) =
        (cluster[0].scratch.path().join("backup.tar"), Cluster::stopped(1, &[]));
    cluster[0].cli(&["backup", "create", backup.to_str().unwrap()]).text();
    run(mq(&["storage", "restore", "--data-dir"]).args([&restored[0].data_dir, &backup]), b"")
        .text();
    restored[0].launch();
    assert_whole(&restored[0], &payloads);

    cluster[1].call("PATCH", "s", json!({"replicas": 5})).is(200);
    eventually("each has all", || cluster.iter().all(|node| stored(node) == 24));
    cluster.settle();
    cluster[..2].iter_mut().for_each(Broker::kill);
    eventually("the other three serve", || {
        cluster[2].post("s/groups/g/poll", json!({"consumer_id": "c"})).status == 200
    });
    assert_whole(&cluster[2], &payloads);
    eventually("it knows that two are down", || cluster[2].metric("mq_cluster_node_up") == 3);
    assert_has(&cluster[2].cli(&["cluster", "shards", "7"]).failure(1), &["2 nodes are down"]);
}

#[test]
fn a_node_is_added_filled_drained_and_removed_with_the_cli() {
    let mut cluster = Cluster::start(3, &["--catch-up-rate=2MiB"]);
    let payloads = fill(&cluster[0]);
    let new = cluster.add_stopped();
    new.join(&[]);
    new.spawn(new.command());
    let address = new.cluster_address().to_string();
    eventually("it waits", || cluster[3].log().contains(&format!("mq cli cluster add {address}")));
    let change = |args: &[&str]| {
        cluster[0].cli(&[&["--json", "cluster"], args, &["--wait"]].concat()).json()
    };
    assert_eq!(node_of(&change(&["add", &address]), "n3")["replicas"], 4);
    assert_whole(&cluster[3], &payloads);
    assert_eq!(node_of(&change(&["rebalance"]), "n3")["replicas"], 4);

    let drained = change(&["drain", "n1"]);
    assert_eq!(
        ["state", "replicas", "leads"].map(|field| &node_of(&drained, "n1")[field]),
        [&json!("draining"), &json!(0), &json!(0)]
    );
    eventually("its files are gone", || tree_bytes(&cluster[1].data_dir, ".seg") == 0);
    assert_whole(&cluster[1], &payloads);
    assert_eq!(
        column(&change(&["remove", "n1", "--yes"])["nodes"], "node_id"),
        json!(["n0", "n2", "n3"])
    );
    assert_has(&cluster[0].cli(&["cluster", "drain", "n1"]).failure(1), &["node_not_found"]);
    assert_has(
        &cluster[0].cli(&["cluster", "add", "http://n1"]).failure(1),
        &["host and the port"],
    );
    assert!(cluster[1].wait().success());
    assert_has(&run(&mut cluster[1].command(), b"").stderr, &["has been removed"]);
    cluster[0].kill();
    eventually("the other two serve", || {
        cluster[3].post("s/groups/g/poll", json!({"consumer_id": "c"})).status == 200
    });
    assert_whole(&cluster[3], &payloads);
    let actions = column(&cluster[2].audit("").into(), "action").to_string();
    assert_has(
        &actions,
        &[
            "cluster.found",
            "cluster.add",
            "cluster.rebalance",
            "cluster.drain",
            "cluster.remove",
            "cluster.forget",
        ],
    );
}

#[test]
fn a_cluster_of_one_serves_before_it_has_company_and_after() {
    let mut cluster = Cluster::start(1, &["--data-shards=1"]);
    cluster[0].create("s", json!({}));
    // Longer than a leader with followers may go without hearing from them.
    let keeps_serving = |node: &Broker| {
        let since = Instant::now();
        eventually("it has served for a while", || {
            node.post("s/records", json!({"payload": 1})).is(201);
            since.elapsed() > Duration::from_secs(4)
        });
    };
    keeps_serving(&cluster[0]);

    let peer = cluster[0].cluster_address();
    let second = cluster.add_stopped();
    second.join(&[peer]);
    second.launch();
    assert_eq!(node_of(&cluster.settle(), "n1")["replicas"], 2);
    cluster[0].cli(&["cluster", "remove", "n1", "--yes", "--force", "--wait"]).text();
    assert!(cluster[1].wait().success());
    keeps_serving(&cluster[0]);
}

#[test]
fn one_nodes_data_grows_into_a_cluster_that_outlives_it() {
    let mut cluster = Cluster::stopped(3, &[]);
    cluster[2].launch();
    let (payloads, queue) =
        (fill(&cluster[2]), cluster[2].subscribe("s", "q", json!({"lease_ms": 600_000})));
    let held = queue.receive(10);
    cluster[2].post("/v1/cluster/rebalance", "").fails(409, "not_clustered");
    assert_has(&cluster[2].cli(&["cluster", "status"]).text(), &["is one node"]);
    cluster[2].kill();
    let mut alone = cluster[2].command();
    cluster.launch();
    cluster.settle();
    cluster[2].stop();
    assert_has(&run(&mut alone, b"").failure(1), &["belongs to a node of a cluster"]);
    assert_has(
        &run(mq(&["storage", "repair", "--data-dir"]).arg(&cluster[2].data_dir), b"").failure(1),
        &["belongs to a node of a cluster"],
    );
    assert_whole(&cluster[0], &payloads);
    assert_eq!(
        cluster[1]
            .post("s/subscriptions/q/ack", json!({"delivery_ids": column(&held, "delivery_id")}))
            .is(200)["accepted"],
        10
    );
}

#[test]
fn a_node_of_another_cluster_or_protocol_or_with_data_or_a_taken_name_is_refused() {
    let (ours, theirs, mut others) = (
        Cluster::start(1, &["--data-shards=1"]),
        Cluster::start(1, &["--data-shards=1"]),
        Cluster::stopped(2, &[]),
    );
    assert_has(
        &ours[0]
            .post("/v1/cluster/nodes", json!({"address": theirs[0].cluster_address()}))
            .fails(409, "node_conflict"),
        &["another cluster"],
    );
    assert_has(
        &ours[0].call("DELETE", "/v1/cluster/nodes/n0", "").fails(409, "node_conflict"),
        &["last active node"],
    );
    others[1].launch();
    others[1].create("s", json!({}));
    others[1].stop();
    for (node, cause) in others.iter_mut().zip(["has node 'n0' at", "streams of its own"]) {
        node.join(&[ours[0].cluster_address()]);
        assert_has(&run(&mut node.command(), b"").failure(1), &[cause]);
    }
    for greeting in [
        &b"MQn1\x01\0\0\0"[..],
        b"GET / HTTP/1.1\r\n\r\n",
        b"MQn1\x03\0\0\0\xff\xff\xff\xff\0\0\0\0\0\0\0\0\0\0\0\0",
    ] {
        let (mut socket, mut answer) =
            (TcpStream::connect(ours[0].cluster_address()).unwrap(), Vec::new());
        socket.write_all(greeting).unwrap();
        let _ = socket.read_to_end(&mut answer);
        assert_eq!(answer, b"MQn1\x03\0\0\0");
    }
    ours.settle();
}

#[test]
fn outside_insecure_local_nodes_need_certificates_of_their_own_authority() {
    let (mut cluster, authority) =
        (Cluster::stopped(3, &["--auth-mode=api-key", "--data-shards=1"]), Authority::new("nodes"));
    cluster.iter_mut().for_each(|node| node.give_file("admin-key-file", ADMIN_KEY));
    cluster[0].join(&[]);
    assert_has(&run(&mut cluster[0].command(), b"").failure(1), &["--cluster-cert"]);
    cluster.iter_mut().for_each(|node| node.trust_nodes_of(&authority));
    cluster.launch();
    let admin = cluster[0].with_key(ADMIN_KEY);
    admin.grant("default", "app", &["observe:*"]);
    let [key, id] = admin.new_key("app", json!({}));
    cluster[1].with_key(&key).get("/v1/streams").is(200);
    cluster[1].with_key(&key).get("/v1/cluster").fails(403, "forbidden");
    admin.call("DELETE", &format!("/v1/principals/app/keys/{id}"), "").is(204);
    cluster[2].with_key(&key).get("/v1/streams").fails(401, "unauthenticated");

    // It trusts the cluster, and the cluster does not trust it.
    let peer = cluster[0].cluster_address();
    let stranger = cluster.add_stopped();
    stranger.trust_nodes_of(&Authority::new("strangers"));
    stranger.give_file("cluster-ca", authority.pem());
    stranger.join(&[peer]);
    stranger.spawn(stranger.command());
    eventually("it is turned away", || stranger.log().contains("waiting to join"));
    assert_has(
        &admin
            .post("/v1/cluster/nodes", json!({"address": stranger.cluster_address()}))
            .fails(400, "invalid_request"),
        &["certificate"],
    );
    assert_eq!(
        column(&admin.get("/v1/cluster").is(200)["nodes"], "node_id"),
        json!(["n0", "n1", "n2"])
    );
    stranger.stop();
}
