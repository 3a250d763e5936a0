//! Transactions through crashes and new leaders.

use super::*;

#[test]
fn an_open_transaction_survives_a_crash_and_can_go_on() {
    let (mut broker, mut client) = start(json!({}));
    client.transact("s", "aborted", false);
    client.write("s", "a");
    client.commit_offset("s", 1);
    broker.crash_and_restart();
    assert!(committed(&broker, "s").is_empty());
    client.kafka = broker.kafka();
    client.write("s", "b");
    assert_eq!(client.end(true), 0);
    broker.stop();
    broker.launch();
    assert_eq!(committed(&broker, "s"), ["a", "b"]);
    assert_eq!(stable_offset(&broker, "s"), Ok(1));
}

#[test]
fn a_decision_is_carried_out_after_a_crash_without_its_producer() {
    for commits in [true, false] {
        let (mut broker, mut client) = start(json!({}));
        broker.create_all(&["other"]);
        client.write("s", "a");
        client.write("other", "a");
        broker.inject("crash-transaction-decided", "");
        client.kafka.send(3, &client.producer.end_request(commits));
        broker.wait();
        broker.launch();
        broker.until("transactions/t", "state", if commits { "committed" } else { "aborted" });
        for topic in ["s", "other"] {
            assert_eq!(committed(&broker, topic).len(), usize::from(commits));
        }
    }
}

#[test]
fn a_call_that_a_crash_cuts_short_happens_wholly_or_not_at_all() {
    for (step, is_committed) in [("transaction-written", false), ("transaction-decided", true)] {
        let mut broker = Broker::with_streams(&["in", "a", "b"]);
        let mut queue = broker.subscribe("in", "q", json!({}));
        broker.fill("in", 0, ["job"]);
        broker.crash_at(step, ("POST", "/v1/transactions", http::work(&queue.receive(1))));
        queue.reconnect();
        broker.set_clock_minutes(1);
        if is_committed {
            eventually("it is done", || queue.counts(["ready", "in_flight"]) == [0, 0]);
        } else {
            assert_eq!(payloads_of(&queue.wait()), json!(["job"]));
        }
        eventually("none is open", || broker.metric("mq_transactions_open") == 0);
        for stream in ["a", "b"] {
            assert_eq!(read(&broker, stream).as_array().unwrap().len(), usize::from(is_committed));
        }
    }
}

#[test]
fn a_transaction_across_shards_outlives_each_node_in_turn() {
    let mut cluster = Cluster::with_kafka();
    let topics = ["s", "b", "c", "d"];
    cluster[0].create_all(&topics[1..]);
    let (mut client, mut expected) = (Client::new(&cluster[0], "t"), Vec::new());
    for (victim, commits) in [(0, true), (1, false), (2, true)] {
        let value = format!("v{victim}");
        topics.iter().for_each(|topic| client.write(topic, &value));
        cluster[victim].kill();
        let survivor = &cluster[(victim + 1) % 3];
        client.kafka = survivor.kafka();
        assert_eq!(client.end(commits), 0);
        expected.extend(commits.then_some(value));
        for topic in topics {
            eventually("it shows", || committed(survivor, topic) == expected);
        }
        cluster[victim].launch();
        cluster.settle();
    }
}
