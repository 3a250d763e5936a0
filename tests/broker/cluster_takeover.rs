//! A node can lead a shard while it is behind in that one or another. It must not act on the old state.

use std::{fs, time::Duration};

use mq_harness::{Broker, Cluster, assert_has, column, eventually, payloads_of};
use serde_json::{Value, json};

const HOUR_MS: u64 = 3_600_000;

/// The first node leads every shard, and the third wins no election. Streams that are made in a row are in different shards.
fn led_by_the_first() -> Cluster {
    let mut cluster = Cluster::stopped(3, &["--data-shards=3"]);
    cluster[2].inject("follow-only/n2", "");
    cluster.launch();
    for node in ["n1", "n2"] {
        cluster[0].post(&format!("/v1/cluster/nodes/{node}/drain"), "").is(200);
    }
    await_sole_leader(&cluster[0]);
    cluster
}

fn await_sole_leader(node: &Broker) {
    eventually("one node leads all shards", || {
        let shards = node.show("cluster")["shards"].take();
        shards.as_array().unwrap().iter().all(|shard| shard["leader"] == node.name())
    });
}

/// The followers go on storing a shard's log, but apply none of it until the closure is called.
fn stall(cluster: &Cluster, shard: &Value) -> impl FnOnce() + use<> {
    let switches = [1, 2].map(|node| cluster[node].inject(&format!("stall-apply/{shard}"), ""));
    || switches.into_iter().for_each(|switch| fs::remove_file(switch).unwrap())
}

fn pass_all_to_the_second(cluster: &mut Cluster) {
    cluster[0].kill();
    await_sole_leader(&cluster[1]);
}

fn shard_of(node: &Broker, stream: &str) -> Value {
    node.get(stream).is(200)["offsets"][0]["shard"].take()
}

#[test]
fn a_router_whose_rules_have_changed_does_not_copy_again_what_its_node_has_not_seen_arrive() {
    let mut cluster = led_by_the_first();
    let first = &cluster[0];
    first.create("s", json!({}));
    let unseen = json!(shard_of(first, "s").as_u64().unwrap() % 3 + 1);
    let release = stall(&cluster, &unseen);
    first.create_all(&["left", "right", "seen"]);
    assert_eq!(shard_of(first, "left"), unseen);
    first.define("routers/r", json!({"source": "s", "unmatched": "left"}));
    first.define("taps/witness", json!({"stream": "s", "to_stream": "seen"}));

    first.inject("stall-after-copy", "");
    first.fill("s", 0, 0..3);
    eventually("they are copied", || first.payloads("left") == json!([0, 1, 2]));
    // Its answer would wait for the router.
    let change = first.request("PUT", "/v1/routers/r").timeout(Duration::from_millis(500));
    let _ = first.try_send(change.body(json!({"source": "s", "unmatched": "right"}).to_string()));
    first.until("routers/r", "unmatched", "right");
    pass_all_to_the_second(&mut cluster);

    let second = &cluster[1];
    second.fill("s", 0, 3..4);
    eventually("flows are running", || second.payloads("seen") == json!([0, 1, 2, 3]));
    release();
    second.until("routers/r", "lag", 0);
    assert_eq!([second.payloads("left"), second.payloads("right")], [json!([0, 1, 2]), json!([3])]);
    assert!(!second.log().contains("was deleted"));
}

#[test]
fn retention_that_has_been_raised_removes_nothing_by_its_old_limit() {
    let mut cluster = led_by_the_first();
    for (stream, hours) in [("kept", 1), ("early", 2), ("late", 4)] {
        cluster[0].create(stream, json!({"retention": {"max_age_ms": hours * HOUR_MS}}));
        cluster[0].fill(stream, 0, 0..3);
        cluster.iter().for_each(|node| assert_eq!(node.payloads(stream), json!([0, 1, 2])));
    }
    let release = stall(&cluster, &shard_of(&cluster[0], "kept"));
    cluster[0].call("PATCH", "kept", json!({"retention": {"max_age_ms": 100 * HOUR_MS}})).is(200);
    pass_all_to_the_second(&mut cluster);

    // Between these two, retention has made a whole round.
    for (stream, minutes) in [("early", 180), ("late", 300)] {
        cluster[1].set_clock_minutes(minutes);
        eventually("retention is at work", || cluster[1].read_all(stream, 0).0 == json!([]));
    }
    release();
    cluster[1].fill("kept", 0, 3..4);
    assert_eq!(column(&cluster[1].read_all("kept", 0).0, "payload"), json!([0, 1, 2, 3]));
}

#[test]
fn a_paused_router_stays_paused() {
    let mut cluster = led_by_the_first();
    cluster[0].create_all(&["s", "copies"]);
    cluster[0].define("routers/r", json!({"source": "s", "unmatched": "copies"}));
    cluster.iter().for_each(|node| _ = node.show("routers/r"));
    let release = stall(&cluster, &json!(0));
    cluster[0].steer("pause", "router:r");
    cluster[0].fill("s", 0, 0..3);
    pass_all_to_the_second(&mut cluster);

    eventually("the router has had its turn", || {
        cluster[1].log().contains("a flow is held back: this node is still catching up")
            || cluster[1].stream_files(".seg").len() > 1
    });
    release();
    assert_eq!(cluster[1].payloads("copies"), json!([]));
    cluster[1].steer("resume", "router:r");
    eventually("it goes on", || cluster[1].payloads("copies") == json!([0, 1, 2]));
}

/// Makes `s` in a shard that has another leader than the catalog. Gives the catalog's, and that one.
fn led_apart(settings: &Value) -> (Cluster, usize, usize) {
    let cluster = Cluster::start(3, &["--data-shards=3"]);
    cluster.settle();
    cluster.await_leaders();
    let name = cluster[0].show("cluster")["shards"][0]["leader"].take();
    let of_catalog = cluster.iter().position(|node| name == node.name()).unwrap();
    for taken in ["first", "second"] {
        cluster[of_catalog].create("s", settings.clone());
        let of_stream = cluster.leader_of("s");
        if of_stream != of_catalog {
            return (cluster, of_catalog, of_stream);
        }
        cluster[of_catalog].call("DELETE", "s", "").is(204);
        // So that the next goes to another shard.
        cluster[of_catalog].create(taken, json!({}));
    }
    panic!("the catalog's leader leads two of the three other shards");
}

#[test]
fn a_subscription_passes_no_record_by_its_old_filter() {
    let (cluster, current, behind) = led_apart(&json!({"cleanup": "acked"}));
    let (current, behind) = (&cluster[current], &cluster[behind]);
    let queue = current.subscribe("s", "q", json!({"filter": {"type": "old"}}));
    behind.get("s/subscriptions/q").is(200);
    let switch = behind.inject("stall-apply/0", "");
    current.call("PUT", "s/subscriptions/q", json!({"filter": {"type": "new"}})).is(200);
    current.publish_all("s", ["other", "new"].map(|it| json!({"type": it, "payload": it})));
    eventually("the first is passed", || {
        current.get("s").is(200)["offsets"][0]["first_offset"] != 0
    });
    fs::remove_file(switch).unwrap();
    assert_eq!(payloads_of(&queue.receive(2)), json!(["new"]));
}

#[test]
fn a_proxy_drops_no_reply_to_a_stream_that_its_node_has_not_heard_of() {
    let (cluster, current, behind) = led_apart(&json!({}));
    let (current, behind) = (&cluster[current], &cluster[behind]);
    current.create("service", json!({}));
    current.define(
        "proxies/p",
        json!({"request_stream": "s", "service_stream": "service", "timeout_ms": 600_000}),
    );
    current.publish("s", json!({"payload": 1, "reply_to": "new"})).is(201);
    current.until("proxies/p", "forwarded", 1);
    let switch = behind.inject("stall-apply/0", "");
    current.create("new", json!({}));
    let id = current.read_all("service", 0).0[0]["correlation_id"].take();
    current.publish("p.replies", json!({"payload": 2, "correlation_id": id})).is(201);
    let paused = current.command_with("pause", "proxy:p", json!({}));
    assert_has(&paused.fails(503, "outcome_unknown"), &["not yet in force"]);
    fs::remove_file(switch).unwrap();
    current.steer("resume", "proxy:p");
    current.until("proxies/p", "pending", 0);
    assert_eq!(current.payloads("new"), json!([2]));
}

#[test]
fn a_node_that_is_behind_does_not_answer_that_what_it_has_just_created_does_not_exist() {
    let cluster = led_by_the_first();
    // Another change to the catalog may come first, and then the request is refused outright.
    eventually("the change gets through", || {
        cluster[1].show("tenants");
        let switch = cluster[1].inject("stall-apply/0", "");
        let answer = cluster[1].call("PUT", "/v1/tenants/t", "");
        fs::remove_file(switch).unwrap();
        assert_eq!(answer.status, 503, "{}", answer.text);
        answer.text.contains("is recorded")
    });
    cluster[1].show("tenants/t");
}

#[test]
fn a_follower_whose_disk_is_behind_does_not_show_erased_records_again() {
    let cluster = led_by_the_first();
    cluster[0].create("s", json!({}));
    cluster[1].inject("stall-flush", "");
    cluster[0].publish_all("s", ["kept", "erased"].map(|it| json!({"key": it, "payload": it})));
    let id = cluster[0].post("s/erasures", json!({"key": "erased"})).is(202)["id"].take();
    eventually("the segment has been written anew", || {
        let pending = cluster[0].get(&format!("s/erasures/{id}")).is(200)["pending"].to_string();
        pending.contains("node:n1") && !pending.contains("stream:s")
    });
    assert_eq!(column(&cluster[1].read_all("s", 0).0, "payload"), json!(["kept"]));
}

#[test]
fn a_replay_that_could_not_begin_is_not_done() {
    let cluster = led_by_the_first();
    let first = &cluster[0];
    first.create_all(&["s", "copies"]);
    first.fill("s", 0, 0..3);
    let shard = shard_of(first, "s");
    cluster.iter().for_each(|it| drop(it.inject(&format!("stall-apply/{shard}"), "")));
    let mut replay = Value::Null;
    eventually("it is recorded", || {
        let start = first.request("POST", "/v1/replays").timeout(Duration::from_secs(1));
        let _ = first.try_send(
            start.body(json!({"stream": "s", "to_stream": "copies", "id": "r"}).to_string()),
        );
        let listed = first.get("/v1/control/components?search=replay:r");
        replay = listed.is(listed.status)["components"][0].clone();
        !replay.is_null()
    });
    assert_eq!(replay["state"], "unavailable");
    assert_has(&first.get("/v1/replays/r").fails(503, "unavailable"), &[&format!("shard {shard}")]);
}

#[test]
fn a_leader_goes_on_applying_while_it_waits_to_take_back_a_compacted_segment() {
    let cluster = led_by_the_first();
    let first = &cluster[0];
    first.create("s", json!({"cleanup": "compact"}));
    let [_, reached, stalled] = ["fail-keep", "reach-abandon", "stall-abandon"]
        .map(|fault| [1, 2].map(|node| cluster[node].inject(fault, "")));
    let publish = || first.publish("s", json!({"key": "k", "payload": 1})).is(201);
    (0..3).for_each(|_| drop(publish()));
    std::thread::scope(|scope| {
        scope.spawn(|| first.post("s/compact", ""));
        eventually("it waits for a follower", || reached.iter().any(|it| !it.exists()));
        publish();
        stalled.iter().for_each(|it| fs::remove_file(it).unwrap());
    });
}

#[test]
fn a_read_lease_has_ended_before_a_change_is_answered() {
    let cluster = led_by_the_first();
    let (leader, busy) = (&cluster[0], &cluster[1]);
    leader.create("s", json!({}));
    for (stream, hears_the_leader) in [("revoked", true), ("waited-out", false)] {
        (0..10).for_each(|it| busy.fill("s", 0, [it]));
        let switch = busy.inject("stall-apply/0", "");
        (!hears_the_leader).then(|| cluster.cut(0, 1));
        leader.create(stream, json!({}));
        // It has to wait for the catalog, so all that it may do meanwhile is fail or time out.
        let publish = busy.request("POST", &format!("{stream}/records")).body(r#"{"payload": 1}"#);
        let answer = busy.try_send(publish.timeout(Duration::from_millis(200)));
        assert!(answer.as_ref().ok().is_none_or(|it| it.status == 503), "{stream}: {answer:?}");
        fs::remove_file(switch).unwrap();
    }
}

#[test]
fn a_change_that_a_former_leader_commits_and_does_not_finish_is_finished_by_the_next() {
    let cluster = led_by_the_first();
    let (former, next) = (&cluster[0], &cluster[1]);
    let stalls =
        ["stall-caught-change", "stall-after-catalog-commit"].map(|it| former.inject(it, ""));
    let catch = former.inject("catch-catalog-change", "");
    std::thread::scope(|scope| {
        scope.spawn(|| former.try_send(former.request("PUT", "late").body("{}")));
        eventually("the change is under way", || !catch.exists());
        next.post("/v1/cluster/nodes", json!({"address": next.cluster_address()})).is(200);
        next.post("/v1/cluster/nodes/n0/drain", "").is(200);
        await_sole_leader(next);
        // A flow is opened only once the new leader has compared every shard with the catalog.
        next.create_all(&["s", "copies"]);
        next.define("routers/r", json!({"source": "s", "unmatched": "copies"}));

        fs::remove_file(&stalls[0]).unwrap();
        eventually("it takes records", || {
            next.publish("late", json!({"payload": 0})).status == 201
        });
        fs::remove_file(&stalls[1]).unwrap();
    });
}
