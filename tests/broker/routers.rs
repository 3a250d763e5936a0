//! Routers.

use mq_harness::{Api, Broker, assert_has, column, eventually};
use serde_json::{Value, json};

fn route(api: &Api, settings: Value) {
    assert!(api.call("PUT", "/v1/routers/r", settings).status < 300);
}

fn status(api: &Api) -> Value {
    api.get("/v1/routers/r").is(200)
}

fn catch_up(api: &Api) {
    eventually("the router has caught up", || status(api)["lag"] == 0);
}

#[test]
fn records_go_once_to_each_stream_of_every_rule_that_matches() {
    let broker = Broker::with_streams(&["s", "exact", "eu", "gold", "rest"]);
    route(
        &broker,
        json!({"source": "s", "unmatched": "rest", "rules": [
            {"filter": {"type": "orders.new.eu"}, "to": ["exact", "eu"]},
            {"filter": {"type": "*.*.eu"}, "to": ["eu"]},
            {"filter": {"headers": {"tier": "gold"}}, "to": ["gold"]},
            {"filter": {"type": "noise"}, "to": []},
        ]}),
    );
    broker.publish_all(
        "s",
        [
            json!({"payload": 0, "type": "orders.new.eu", "key": "k"}),
            json!({"payload": 1, "type": "orders.paid.eu", "headers": {"tier": "gold"}}),
            json!({"payload": 2, "type": "noise"}),
            json!({"payload": 3}),
        ],
    );
    catch_up(&broker);
    assert_eq!(
        ["exact", "eu", "gold", "rest"].map(|it| broker.payloads(it)),
        [json!([0]), json!([0, 1]), json!([1]), json!([3])]
    );
    let (original, copy) = (&broker.read_all("s", 0).0[1], &broker.read_all("gold", 0).0[0]);
    assert_eq!(
        [&copy["message_id"], &copy["headers"]],
        [&original["message_id"], &original["headers"]]
    );
    assert_eq!(
        copy["hops"],
        json!([{"step": "routed", "component": "r", "stream": "s", "partition": 0, "offset": 1, "timestamp": original["timestamp"]}])
    );
    assert_eq!([&status(&broker)["routed_records"], &status(&broker)["unmatched_records"]], [5, 1]);
}

#[test]
fn each_record_is_copied_exactly_once_through_crashes_and_changes_of_the_rules() {
    let mut broker = Broker::with_streams(&["s", "all", "left", "right"]);
    let rules = |side: &str| json!({"source": "s", "rules": [{"to": ["all", side]}]});
    for round in 0..10 {
        route(&broker, rules(["left", "right"][round % 2]));
        broker
            .publish_all("s", (round * 4000..(round + 1) * 4000).map(|it| json!({"payload": it})));
        eventually("copying is under way", || {
            broker.get("all").is(200)["records"].as_u64() > Some(round as u64 * 4000)
        });
        broker.crash_and_restart();
    }
    catch_up(&broker);
    let numbers = |stream| serde_json::from_value::<Vec<u32>>(broker.payloads(stream)).unwrap();
    let mut sides = [numbers("left"), numbers("right")].concat();
    sides.sort_unstable();
    for (name, copied) in [("all", numbers("all")), ("left and right", sides)] {
        let first_wrong = copied.iter().zip(0..).find(|(found, due)| *found != due);
        assert_eq!((copied.len(), first_wrong), (40_000, None), "{name}: {}", status(&broker));
    }
}

#[test]
fn a_crash_between_a_copy_and_its_cursor_repeats_nothing() {
    let mut broker = Broker::with_streams(&["s", "a", "b"]);
    broker.fill("s", 0, 0..3);
    broker.crash_at(
        "after-copy",
        ("PUT", "/v1/routers/r", json!({"source": "s", "rules": [{"to": ["a", "b"]}]})),
    );
    catch_up(&broker);
    assert_eq!([broker.payloads("a"), broker.payloads("b")], [json!([0, 1, 2]), json!([0, 1, 2])]);
}

#[test]
fn a_crash_while_a_held_batch_is_planned_anew_loses_and_repeats_nothing() {
    let mut broker = Broker::with_streams(&["s", "open", "shut", "other"]);
    let rules = |to: [&str; 2]| json!({"source": "s", "rules": [{"to": to}]});
    broker.steer("pause", "stream:shut");
    broker.fill("s", 0, 0..3);
    route(&broker, rules(["open", "shut"]));
    broker.until("routers/r", "state", "held");
    broker.crash_at("after-withdrawal", ("PUT", "/v1/routers/r", rules(["open", "other"])));
    catch_up(&broker);
    assert_eq!(
        ["open", "shut", "other"].map(|it| broker.payloads(it)),
        [json!([0, 1, 2]), json!([]), json!([0, 1, 2])]
    );
}

#[test]
fn a_cycle_is_refused_with_its_path() {
    let broker = Broker::with_streams(&["a", "b", "c"]);
    let put = |name: &str, to: &str| {
        broker.call(
            "PUT",
            &format!("/v1/routers/{name}"),
            json!({"source": name, "rules": [{"to": [to]}]}),
        )
    };
    put("a", "b").is(201);
    put("b", "c").is(201);
    assert_has(&put("c", "a").fails(400, "invalid_request"), &["c → a → b → c"]);
    assert_has(&put("a", "a").fails(400, "invalid_request"), &["a → a"]);
    put("absent", "a").fails(404, "stream_not_found");
    assert_eq!(column(&broker.get("/v1/routers").is(200)["routers"], "name"), json!(["a", "b"]));
    broker.call("DELETE", "/v1/routers/b", "").is(204);
    put("c", "a").is(201);
}

#[test]
fn a_missing_or_full_destination_holds_the_router_visibly_and_skips_nothing() {
    let broker = Broker::with_streams(&["s", "open"]);
    let payloads: Vec<_> = (0..20).map(|it| format!("{it:01000}")).collect();
    broker.fill("s", 0, payloads.clone());
    route(&broker, json!({"source": "s", "rules": [{"to": ["open", "narrow"]}]}));
    let is_held_by = |cause: &str| {
        let status = status(&broker);
        status["state"] == "held"
            && status["lag"] != 0
            && status["obstacle"].as_str().unwrap().contains(cause)
    };
    eventually("it is held", || is_held_by("'narrow' does not exist"));
    broker.create("narrow", json!({"when_full": "reject", "retention": {"max_bytes": 5000}}));
    eventually("it is held again", || is_held_by("max_bytes"));
    broker.call("PATCH", "narrow", json!({"retention": {"max_bytes": 1_000_000}})).is(200);
    catch_up(&broker);
    assert_eq!(
        [broker.payloads("open"), broker.payloads("narrow")],
        [json!(payloads), json!(payloads)]
    );
    eventually("it runs", || status(&broker)["state"] == "running");
}

#[test]
fn a_change_of_rules_frees_a_held_router_and_copies_pass_dedup() {
    let broker = Broker::with_streams(&["s", "open", "other"]);
    broker.create("full", json!({"when_full": "reject", "retention": {"max_bytes": 1}}));
    ["s", "open"].iter().for_each(|stream| {
        drop(broker.publish(stream, json!({"payload": 1, "message_id": "m"})).is(201))
    });
    route(&broker, json!({"source": "s", "rules": [{"to": ["open", "full"]}]}));
    eventually("it is held", || status(&broker)["state"] == "held");
    route(&broker, json!({"source": "s", "rules": [{"to": ["open", "other"]}]}));
    catch_up(&broker);
    assert_eq!([broker.payloads("open"), broker.payloads("other")], [json!([1, 1]), json!([1])]);
}

#[test]
fn a_router_whose_cursors_are_not_open_yet_lags_by_all_that_it_will_copy() {
    let broker = Broker::with_streams(&["s", "copies"]);
    broker.fill("s", 0, 0..3);
    let switch = broker.inject("stall-after-catalog-commit", "");
    std::thread::scope(|scope| {
        let rules = json!({"source": "s", "unmatched": "copies"});
        scope.spawn(|| broker.define("routers/r", rules));
        eventually("it is recorded", || broker.get("/v1/routers/r").status == 200);
        let lag = broker.show("routers/r")["lag"].take();
        std::fs::remove_file(switch).unwrap();
        assert_eq!(lag, 3);
    });
}

#[test]
fn it_copies_from_the_partitions_in_every_shard() {
    let broker = Broker::with_stream(json!({"partitions": 8}));
    broker.create("copies", json!({}));
    broker.define("routers/r", json!({"source": "s", "unmatched": "copies"}));
    (0..8).for_each(|partition| broker.fill("s", partition, [0]));
    broker.until("routers/r", "lag", 0);
    assert_eq!(broker.get("copies").is(200)["records"], 8);
}
