//! Publishing and settling in one call.

use super::*;

/// Acks `deliveries` of `in/q`, and publishes to `a` and `b`.
pub fn work(deliveries: &Value) -> Value {
    let publish =
        ["a", "b"].map(|stream| json!({"stream": stream, "records": [{"payload": stream}]}));
    let ids = column(deliveries, "delivery_id");
    json!({"publish": publish, "settle": [{"stream": "in", "subscription": "q", "delivery_ids": ids}]})
}

fn does_it_once(nodes: &[&Api]) {
    nodes[0].create_all(&["in", "a", "b"]);
    let queue = nodes[0].subscribe("in", "q", json!({}));
    for (done, node) in (1..).zip(nodes) {
        node.fill("in", 0, ["job"]);
        let request = work(&queue.wait());
        let receipt = node.post("/v1/transactions", &request).is(201);
        assert_eq!(
            (&receipt["settled"], receipt["publish"].as_array().unwrap().len()),
            (&json!(1), 2)
        );
        node.post("/v1/transactions", &request).fails(409, "stale_delivery");
        assert_eq!(queue.counts(["ready", "in_flight"]), [0, 0]);
        for stream in ["a", "b"] {
            assert_eq!(read(nodes[0], stream), json!(vec![stream; done]));
        }
    }
}

#[test]
fn a_call_publishes_and_acks_once_although_it_is_sent_twice() {
    does_it_once(&[&Broker::start()]);
}

#[test]
fn any_node_of_a_cluster_takes_the_call() {
    let cluster = Cluster::start(3, &[]);
    does_it_once(&[&cluster[0], &cluster[1], &cluster[2]]);
}

#[test]
fn a_refusal_anywhere_stores_and_settles_nothing() {
    let broker = Broker::with_keys(&[]);
    broker.create_all(&["in", "a"]);
    let queue = broker.subscribe("in", "q", json!({}));
    broker.fill("in", 0, ["job"]);
    let request = work(&queue.receive(1));
    broker.post("/v1/transactions", &request).fails(404, "stream_not_found");
    broker.create_all(&["b"]);
    for (name, grants) in [("one", &["publish:*"][..]), ("two", &["publish:a", "consume:in"])] {
        broker
            .principal("default", name, grants)
            .post("/v1/transactions", &request)
            .fails(403, "forbidden");
    }
    broker.steer("pause", "stream:b");
    assert!(broker.post("/v1/transactions", &request).status >= 400);
    for flawed in
        [json!({}), json!({"publish": [{"stream": "a", "records": []}]}), json!({"publish": 1})]
    {
        broker.post("/v1/transactions", flawed).fails(400, "invalid_request");
    }
    assert_eq!((read(&broker, "a"), queue.counts(["in_flight"])), (json!([]), [1]));

    broker.steer("resume", "stream:b");
    broker.post("/v1/transactions", &request).is(201);
    assert_eq!(read(&broker, "a"), json!(["a"]));
}

#[test]
fn a_message_id_counts_as_seen_only_once_it_is_committed() {
    let broker = Broker::with_streams(&["a", "b"]);
    let publish =
        ["a", "b"].map(|it| json!({"stream": it, "records": [{"payload": 1, "message_id": "m"}]}));
    let file = broker.write("work.json", json!({"publish": publish}).to_string());
    broker.steer("pause", "stream:b");
    assert_ne!(broker.cli(&["transaction", "commit", &file]).code, Some(0));
    broker.steer("resume", "stream:b");
    for _ in 0..2 {
        broker.cli(&["transaction", "commit", &file]).text();
        assert_eq!([read(&broker, "a"), read(&broker, "b")], [json!([1]), json!([1])]);
    }
}

#[tokio::test]
async fn the_sdk_settles_and_publishes_in_one_call() {
    let (broker, id) = tokio::task::spawn_blocking(|| {
        let broker = Broker::with_streams(&["in", "out"]);
        let queue = broker.subscribe("in", "q", json!({}));
        broker.fill("in", 0, ["job"]);
        let id = queue.receive(1)[0]["delivery_id"].as_str().unwrap().to_owned();
        (broker, id)
    })
    .await
    .unwrap();
    let request = mq_client::TransactionRequest::default()
        .publish("out", mq_client::NewRecord::text("result"))
        .settle(("in", "q"), mq_client::SettleAction::Ack, id);
    let client = mq_client::Client::new(&broker.url).unwrap();
    assert_eq!(client.transact(&request).await.unwrap().settled, 1);
    let again = client.transact(&request).await.unwrap_err();
    assert_eq!(again.code(), Some(mq_client::ErrorCode::StaleDelivery));
    tokio::task::spawn_blocking(move || assert_eq!(read(&broker, "out"), json!(["result"])))
        .await
        .unwrap();
}

#[test]
fn a_quarantine_that_comes_before_the_commit_does_not_undo_its_ack() {
    let broker = Broker::with_streams(&["in", "a", "b"]);
    let queue = broker.subscribe("in", "q", json!({}));
    broker.fill("in", 0, ["job"]);
    let (request, stall) =
        (work(&queue.receive(1)), broker.inject("stall-transaction-written", ""));
    std::thread::scope(|scope| {
        scope.spawn(|| broker.post("/v1/transactions", &request).is(201));
        broker.until("streams/b", "records", 1);
        broker.post("in/quarantine", json!({"offset": 0})).is(201);
        std::fs::remove_file(stall).unwrap();
    });
    broker.call("DELETE", "in/quarantine/0:0", "").is(200);
    assert_eq!((queue.receive(1), queue.counts(["acked"])), (json!([]), [1]));
}
