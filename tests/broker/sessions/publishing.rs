use super::*;

fn batch(sequence: usize, record: Value) -> Value {
    json!({"records": [record], "producer": {"id": "p", "sequence": sequence}})
}

fn numbered(numbers: std::ops::Range<usize>) -> impl Iterator<Item = Value> {
    numbers.map(|it| batch(it, json!({"payload": it})))
}

/// For each of `count` answers: the offset, or the error's code.
fn outcomes(session: &mut Session, count: usize) -> Value {
    let outcome = |it: Value| {
        if it["error"].is_null() {
            it["records"][0]["offset"].clone()
        } else {
            it["error"]["code"].clone()
        }
    };
    (0..count).map(|_| outcome(session.hear())).collect()
}

#[test]
fn batches_are_answered_in_order_and_share_syncs() {
    let broker = Broker::with_stream(json!({}));
    let (mut session, syncs) =
        (broker.session("s/publish"), || broker.metric("mq_log_syncs_total"));
    let before = syncs();
    session.send_all(numbered(0..500));
    assert_eq!(outcomes(&mut session, 500), json!(Vec::from_iter(0..500)));
    assert!(syncs() - before < 400, "{} syncs", syncs() - before);
    assert_eq!(broker.metric("mq_publish_sessions"), 1);
    session.close();
    eventually("it is not counted", || broker.metric("mq_publish_sessions") == 0);
}

#[test]
fn nothing_overtakes_a_batch_that_fails_at_any_step() {
    let failures = [
        (json!("{"), "invalid_request"),
        (json!({"records": [{"payload": 1, "priority": 10}]}), "invalid_request"),
        // Only the state machine can refuse these, with the later ones proposed already.
        (json!({"records": [{"payload": 1, "expected_offset": 99}]}), "offset_conflict"),
        (json!({"records": [{"payload": "x".repeat(64_000)}]}), "stream_full"),
    ];
    let mut broker = Broker::start();
    for (number, (bad, code)) in failures.into_iter().enumerate() {
        let stream = format!("s{number}");
        broker.create(&stream, json!({"retention": {"max_bytes": 100_000}, "when_full": "reject"}));
        broker.fill(&stream, 0, ["x".repeat(50_000)]);
        let mut session = broker.session(&format!("{stream}/publish"));
        session.send_all(numbered(0..2).chain([bad]).chain(numbered(2..4)));
        let behind = "earlier_batch_failed";
        assert_eq!(outcomes(&mut session, 5), json!([1, 2, code, behind, behind]));
        assert_eq!(session.call(batch(4, json!({"payload": 4})))["error"]["code"], behind);
    }
    broker.crash_and_restart();
    (0..4).for_each(|it| assert_eq!(broker.show(&format!("streams/s{it}"))["records"], 3));
}

#[test]
fn a_failure_holds_back_its_own_partition_and_with_strict_order_all() {
    for (query, last) in [("", json!(0)), ("?strict_order=true", json!("earlier_batch_failed"))] {
        let broker = Broker::with_stream(json!({"partitions": 2}));
        let mut session = broker.session(&format!("s/publish{query}"));
        let to = |partition: u32, expected: u64| json!({"records": [{"payload": 1, "partition": partition, "expected_offset": expected}]});
        session.send_all([to(0, 9), to(0, 0), to(1, 0)]);
        assert_eq!(
            outcomes(&mut session, 3),
            json!(["offset_conflict", "earlier_batch_failed", last])
        );
    }
}

#[test]
fn a_client_that_resends_after_a_crash_stores_nothing_twice_and_keeps_its_order() {
    let mut broker = Broker::with_stream(json!({}));
    let mut answered = 0;
    for round in 1..=4 {
        let mut session = broker.session("s/publish");
        session.send_all(numbered(answered..round * 200));
        let heard = round * 200 - 150;
        assert_eq!(
            outcomes(&mut session, heard - answered),
            json!(Vec::from_iter(answered..heard))
        );
        answered = heard;
        broker.crash_and_restart();
    }
    let mut session = broker.session("s/publish");
    session.send_all(numbered(0..800));
    assert_eq!(outcomes(&mut session, 800), json!(Vec::from_iter(0..800)));
    assert_eq!(broker.payloads("s"), json!(Vec::from_iter(0..800)));
}

#[test]
fn a_key_keeps_its_order_while_partitions_are_added_under_a_session() {
    let broker = Broker::with_stream(json!({}));
    let mut session = broker.session("s/publish");
    let keyed = |it: usize| batch(it, json!({"payload": it, "key": format!("k{}", it % 5)}));
    for round in 0..6 {
        session.send_all((round * 100..).take(100).map(keyed));
        broker.call("PATCH", "s", json!({"partitions": round + 2})).is(200);
        assert!(outcomes(&mut session, 100).as_array().unwrap().iter().all(Value::is_u64));
    }
    let mut all = Vec::new();
    for partition in 0..7 {
        let records = broker.read_all("s", partition).0;
        let numbers = Vec::from_iter(
            records.as_array().unwrap().iter().map(|it| it["payload"].as_u64().unwrap()),
        );
        assert!((0..5).all(|key| numbers.iter().filter(|it| *it % 5 == key).is_sorted()));
        all.extend(numbers);
    }
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..600));
}
