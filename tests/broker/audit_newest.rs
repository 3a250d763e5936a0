//! The audit log, read backwards and filtered.

use mq_harness::{Api, Broker, assert_has, column};
use serde_json::{Value, json};

fn all_pages(api: &Api, query: &str) -> Vec<Value> {
    let (mut events, mut start) = (Vec::new(), String::new());
    loop {
        let page = api.show(&format!("audit/events?newest_first=true&{query}{start}"));
        events.extend(page["events"].as_array().unwrap().clone());
        if page["end_of_log"] == true {
            return events;
        }
        start = format!("&start_offset={}", page["next_offset"]);
    }
}

#[test]
fn pages_backwards_are_the_whole_log_in_reverse_for_the_broker_and_for_a_tenant() {
    let broker = Broker::with_keys(&[]);
    let tenant = broker.principal("acme", "boss", &["admin:*"]);
    let stranger = broker.principal("acme", "stranger", &["publish:other"]);
    for (number, api) in (0..24).zip([&*broker, &tenant].into_iter().cycle()) {
        api.with_header("x-reason", &"r".repeat(1000)).create(&format!("s{number}"), json!({}));
        api.publish(&format!("s{number}"), json!({"payload": 1})).is(201);
        stranger.get(&format!("s{number}")).fails(403, "forbidden");
    }
    for api in [&*broker, &tenant] {
        let mut forwards = api.audit("");
        forwards.reverse();
        assert_eq!(all_pages(api, "max_records=7"), forwards);
        forwards.retain(|it| it["outcome"] == "denied");
        assert!(!forwards.is_empty());
        assert_eq!(all_pages(api, "max_records=7&outcome=DENIED&principal=strang"), forwards);
    }
    let newest = tenant.show("audit/events?newest_first=true&log=changes&max_records=2");
    assert_eq!(column(&newest["events"], "target"), json!(["stream:s23", "stream:s21"]));
    let args = ["audit", "events", "--newest-first", "--action", "stream.create", "-n", "1"];
    assert_has(&broker.cli(&args).text(), &["stream:s23"]);
    broker.get("/v1/audit/export?newest_first=true").fails(400, "invalid_request");
}
