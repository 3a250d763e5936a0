//! What one router costs does not grow with the number of the others.

use mq_harness::{Broker, eventually};
use serde_json::json;

/// How many partitions the catalog's actor has compared with the catalog.
fn compared(broker: &Broker) -> u64 {
    let logs = broker.all_logs();
    let lines = logs.lines().filter(|it| it.contains("comparing partitions with the catalog"));
    lines.map(|it| it.rsplit("partitions=").next().unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn a_new_router_is_opened_in_its_source_without_a_look_at_other_streams() {
    let broker = Broker::with(&["--log-level", "debug"]);
    (0..=20).for_each(|it| drop(broker.create(&format!("s{it}"), json!({}))));
    let before = compared(&broker);
    for it in 0..20 {
        let routes = json!({"source": format!("s{it}"), "unmatched": format!("s{}", it + 1)});
        broker.define(&format!("routers/r{it}"), routes);
    }
    assert_eq!(compared(&broker) - before, 20);
    broker.fill("s0", 0, [1]);
    broker.until("routers/r19", "routed_records", 1);

    // A cycle is found by what the routers are now, and not by what they were.
    let close =
        || broker.call("PUT", "/v1/routers/back", json!({"source": "s20", "unmatched": "s10"}));
    assert_eq!(close().status, 400);
    broker.define("routers/r15", json!({"source": "s0", "unmatched": "s16"}));
    close().is(201);
}

#[test]
fn a_router_with_nothing_to_do_is_left_alone_until_a_record_comes() {
    let broker = Broker::with_streams(&["s", "to", "other"]);
    broker.define("routers/idle", json!({"source": "s", "unmatched": "to"}));
    broker.create("clock", json!({"retention": {"max_age_ms": 1}}));
    let await_rounds = || {
        for _ in 0..2 {
            broker.fill("clock", 0, [0]);
            eventually("a round has passed", || broker.get("clock").is(200)["records"] == 0);
        }
    };
    // The next message that it gets sets this off. In a cluster, a change of leader rightly does.
    let trap = (0..3).find_map(|attempt| {
        await_rounds();
        let trap = broker.inject("panic/router:idle", "");
        let routes = json!({"source": "s", "unmatched": "other"});
        broker.define(&format!("routers/other-{attempt}"), routes);
        await_rounds();
        trap.exists().then_some(trap)
    });
    let trap = trap.expect("it is woken again and again");

    // That crash loses its alarm, so a round has to wake it again.
    broker.fill("s", 0, [1]);
    eventually("it has copied the record", || broker.payloads("to") == json!([1]));
    assert!(!trap.exists());
}
