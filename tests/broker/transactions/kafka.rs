//! What Kafka's protocol promises of a transaction.

use super::*;

#[test]
fn records_and_offsets_show_together_at_the_commit_and_never_after_an_abort() {
    let (broker, mut client) = start(json!({}));
    broker.create_all(&["other", "source"]);
    broker.fill("source", 0, 0..9);
    for (commits, value, offset) in [(false, "no", 3), (true, "yes", 5)] {
        client.write("s", value);
        client.write("other", value);
        client.commit_offset("source", offset);
        assert!(committed(&broker, "s").is_empty() && committed(&broker, "other").is_empty());
        assert_eq!(fetched(&broker, "s", 0).last().unwrap(), value);
        assert_eq!(stable_offset(&broker, "source"), Err(Code::UnstableOffsetCommit.code()));
        assert_eq!(client.end(commits), 0);
        assert_eq!(stable_offset(&broker, "source"), Ok(if commits { offset } else { -1 }));
    }
    assert_eq!([committed(&broker, "s"), committed(&broker, "other")], [["yes"], ["yes"]]);
    assert_eq!(broker.get("source/groups/g").is(200)["lag"], 4);
    assert_eq!([client.end(true), client.end(false)], [0, Code::InvalidTxnState.code()]);
    let totals = [r#"outcome="committed"} 1"#, r#"outcome="aborted"} 1"#];
    eventually("both are counted", || {
        totals.iter().all(|it| broker.get("/metrics").text.contains(it))
    });
}

#[test]
fn the_oldest_open_transaction_holds_back_all_that_is_behind_it() {
    let (broker, mut first) = start(json!({}));
    let mut second = Client::new(&broker, "u");
    broker.fill("s", 0, ["before"]);
    first.write("s", "open");
    second.transact("s", "behind", true);
    broker.fill("s", 0, ["plain"]);
    let part = broker.kafka().fetch("s", 0);
    assert_eq!((part.last_stable_offset, part.high_watermark), (1, 4));
    assert_eq!(committed(&broker, "s"), ["before"]);
    assert_eq!(first.end(false), 0);
    assert_eq!(committed(&broker, "s"), ["before", "behind", "plain"]);
}

#[test]
fn a_new_producer_fences_the_old_one_and_aborts_its_transaction() {
    let (broker, mut old) = start(json!({}));
    old.write("s", "old");
    let mut new = Client::new(&broker, "t");
    assert_eq!(new.producer.id, old.producer.id);
    assert_eq!(old.produce(("s", 0), "late"), Code::InvalidProducerEpoch.code());
    assert_eq!([old.add(("s", 0)), old.end(true)], [Code::ProducerFenced.code(); 2]);
    new.transact("s", "new", true);
    assert_eq!(committed(&broker, "s"), ["new"]);
}

#[test]
fn a_transaction_that_outlasts_its_timeout_is_aborted() {
    let (broker, mut client) = start(json!({}));
    client.write("s", "slow");
    broker.fill("s", 0, ["behind"]);
    broker.set_clock_minutes(2);
    broker.until("transactions/t", "state", "aborted");
    assert_eq!(broker.show("transactions/t")["aborted_by"], "timeout");
    assert_ne!(client.end(true), 0);
    assert_eq!(committed(&broker, "s"), ["behind"]);
    let endless = client.kafka.call(4, &Producer::init_request("t", i32::MAX));
    assert_eq!(endless.error_code, Code::InvalidTransactionTimeout.code());
}

#[test]
fn an_end_that_was_held_up_on_an_old_connection_does_not_land_on_the_next_transaction() {
    for late_commits in [true, false] {
        let (broker, mut client) = start(json!({}));
        client.write("s", "first");
        // The client gives up waiting, and asks again on a new connection.
        let mut old = std::mem::replace(&mut client.kafka, broker.kafka());
        assert_eq!(client.end(late_commits), 0);
        client.write("s", "second");
        let late = old.call(3, &client.producer.end_request(late_commits));
        assert_ne!(late.error_code, 0);
        assert_eq!(broker.show("transactions/t")["state"], "open");
        assert_eq!(client.end(!late_commits), 0);
        assert_eq!(committed(&broker, "s"), [if late_commits { "first" } else { "second" }]);
    }
}

#[test]
fn a_batch_is_stored_only_in_a_transaction_that_has_its_partition() {
    let (broker, mut client) = start(json!({"partitions": 2}));
    client.write("s", "a");
    assert_eq!(client.produce(("s", 1), "not added"), Code::InvalidTxnState.code());
    assert_eq!(client.end(true), 0);
    assert_eq!(client.produce(("s", 0), "too late"), Code::InvalidTxnState.code());
    assert_eq!(client.add(("missing", 0)), Code::UnknownTopicOrPartition.code());
    assert_eq!(broker.get("s").is(200)["records"], 1);
}

#[test]
fn open_transactions_are_listed_and_described_and_an_operator_can_abort_one() {
    let (broker, mut client) = start(json!({}));
    client.write("s", "a");
    let listed = client.kafka.call(1, &ListTransactionsRequest::default()).transaction_states;
    assert_eq!((listed.len(), listed[0].transaction_state.as_str()), (1, "Ongoing"));
    let topics = vec![build!(describe_producers_request::TopicRequest {
        name: text("s"),
        partition_indexes: vec![0]
    })];
    let producers = client.kafka.call(0, &build!(DescribeProducersRequest { topics }));
    assert_eq!(producers.topics[0].partitions[0].active_producers[0].current_txn_start_offset, 0);
    assert_eq!(
        broker.show("transactions")["transactions"][0]["streams"],
        json!([{"stream": "s", "partitions": [0]}])
    );
    assert_eq!(broker.metric("mq_transactions_open"), 1);
    assert_has(&broker.cli(&["transaction", "list"]).text(), &["open"]);

    broker.cli(&["transaction", "abort", "t", "--yes"]).text();
    assert_has(&broker.cli(&["transaction", "show", "t"]).text(), &["aborted", "operator"]);
    assert_ne!(client.end(true), 0);
    assert_eq!(broker.audit("action=transaction.abort").len(), 1);
    broker.get("/v1/transactions/none").fails(404, "transaction_not_found");
}

#[test]
fn a_transactional_id_is_safe_from_other_principals_and_tenants() {
    let broker = Broker::guarded("api-key", &[]).with_kafka();
    broker.create_all(&["s"]);
    let sign_in = |tenant, name, grant| {
        broker.grant(tenant, name, &[grant]);
        let mut kafka = broker.kafka();
        assert_eq!(kafka.sign_in(&broker.new_key(name, json!({}))[0]).error_code, 0);
        let answer = kafka.call(4, &Producer::init_request("t", 60_000));
        (
            answer.error_code,
            Client { kafka, producer: Producer::of("t", &answer), sequences: BTreeMap::new() },
        )
    };
    let (_, mut owner) = sign_in("default", "owner", "publish:s");
    assert_ne!(sign_in("default", "early", "consume:x").0, 0);
    owner.write("s", "a");
    assert_eq!(
        sign_in("default", "reader", "consume:s").0,
        Code::TransactionalIdAuthorizationFailed.code()
    );
    assert_eq!(
        sign_in("default", "neighbour", "publish:x").0,
        Code::TransactionalIdAuthorizationFailed.code()
    );
    let (code, mut stranger) = sign_in("other", "stranger", "publish:*");
    assert_eq!(code, 0);
    stranger.producer = owner.producer.clone();
    assert_ne!(stranger.end(false), 0);
    assert_eq!(owner.end(true), 0);
    assert_eq!(read(&broker, "s"), json!(["a"]));
}

#[test]
fn offsets_that_were_held_up_do_not_land_in_the_next_transaction() {
    for is_in_the_broker in [true, false] {
        let (broker, mut client) = start(json!({}));
        client.commit_offset("s", 1);
        let late = client.producer.commit_request("g", "s", 100);
        let mut old = std::mem::replace(&mut client.kafka, broker.kafka());
        let stall = broker.inject("stall-caught-commit", "");
        if is_in_the_broker {
            let catch = broker.inject("catch-commit", "");
            old.send(3, &late);
            eventually("the coordinator has let it pass", || !catch.exists());
        }
        assert_eq!(client.end(false), 0);
        client.write("s", "next");
        std::fs::remove_file(stall).unwrap();
        if !is_in_the_broker {
            old.send(3, &late);
        }
        assert_ne!(old.receive::<TxnOffsetCommitRequest>(3).topics[0].partitions[0].error_code, 0);
        assert_eq!(client.end(true), 0);
        assert_eq!(stable_offset(&broker, "s"), Ok(-1));
    }
}
