//! The Rust SDK and its examples.

use std::{
    net::SocketAddr,
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, future::join_all};
use mq_client::{
    Client, ClientOptions, ConsumerOptions, Error, ErrorCode, GroupSettings, NewRecord,
    ProducerOptions, ReadQuery, TailQuery,
};
use mq_harness::{Api, Broker, Hook, assert_has, built, private_address, run};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};

fn connect(broker: &Broker) -> (Runtime, Client) {
    (Runtime::new().unwrap(), Client::new(&broker.url).unwrap())
}

/// A client whose connections pass requests on, but hang up in place of every third answer.
async fn lossy_client(broker: SocketAddr) -> Client {
    let listener = TcpListener::bind(private_address()).await.unwrap();
    let client = Client::new(&listener.local_addr().unwrap().to_string()).unwrap();
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut upstream, mut answers) = (TcpStream::connect(broker).await?, 0);
                let (mut request, mut answer) = (vec![0; 1 << 16], vec![0; 1 << 16]);
                loop {
                    tokio::select! {
                        read = caller.read(&mut request) => match read? {
                            0 => return std::io::Result::Ok(()),
                            length => upstream.write_all(&request[..length]).await?,
                        },
                        read = upstream.read(&mut answer) => {
                            let answer = &answer[..read?];
                            // The second is the start of a WebSocket's text frame.
                            answers += usize::from(answer.starts_with(b"HTTP/1.1") || answer.starts_with(&[0x81]));
                            if answer.is_empty() || answers == 3 {
                                return Ok(());
                            }
                            caller.write_all(answer).await?;
                        }
                    }
                }
            });
        }
    });
    client
}

#[test]
fn a_producer_stores_each_record_once_and_in_order_through_lost_answers_and_crashes() {
    let mut broker = Broker::with_stream(json!({}));
    let runtime = Runtime::new().unwrap();
    let producer = runtime.block_on(async {
        lossy_client(broker.address)
            .await
            .producer("s", ProducerOptions::default().batch_records(50))
    });
    let mut pending = Vec::new();
    for round in 0..3 {
        for number in round * 1000..(round + 1) * 1000 {
            pending.push(runtime.block_on(producer.send(NewRecord::json(&number).unwrap())));
        }
        broker.crash_and_restart();
    }
    runtime.block_on(producer.flush()).unwrap();
    let stored: Vec<_> =
        runtime.block_on(join_all(pending)).into_iter().map(Result::unwrap).collect();
    assert!(stored.iter().map(|it| it.offset).eq(0..3000) && stored.iter().any(|it| it.duplicate));
    assert_eq!(broker.payloads("s"), json!((0..3000).collect::<Vec<_>>()));
}

#[test]
fn a_retry_that_a_detour_refuses_is_of_unknown_outcome_and_is_not_sent_as_new() {
    let (broker, calls) = (Broker::with_stream(json!({})), AtomicU32::new(0));
    let schema = json!({"validate": {"schema": {"maximum": 0}}});
    broker.define("detours/d", json!({"stream": "s", "steps": [schema]}));
    // On one thread, both records are queued before the batch is made.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // It stores the first try, enables the detour, and withholds the receipt.
    let relay = Hook::start({
        let api = Api::clone(&broker);
        move |body| {
            let answer = api.post("s/records/batch", body);
            if calls.fetch_add(1, Relaxed) > 0 {
                return Some((answer.status.to_string(), answer.is(answer.status)));
            }
            api.steer("enable", "detour:d");
            let lost = json!({"error": {"code": "outcome_unknown", "message": "lost"}});
            Some(("503".into(), lost))
        }
    });
    let outcomes = runtime.block_on(async {
        let client = Client::new(&relay.address.to_string()).unwrap();
        let (producer, mut pending) =
            (client.producer("s", ProducerOptions::default()), Vec::new());
        for number in 0..2 {
            pending.push(producer.send(NewRecord::json(&number).unwrap()).await);
        }
        join_all(pending).await
    });
    assert!(
        outcomes.iter().all(|it| it.as_ref().is_err_and(Error::is_outcome_unknown)),
        "{outcomes:?}"
    );
    assert_eq!(broker.payloads("s"), json!([0, 1]));
}

#[test]
fn a_bad_record_fails_alone_or_stops_the_producer_as_asked() {
    for (stop_on_error, expected) in [(false, json!([0, 1, 2, 4, 5, 6])), (true, json!([0, 1, 2]))]
    {
        let broker = Broker::with_stream(json!({}));
        let (runtime, client) = connect(&broker);
        runtime.block_on(async {
            let (producer, mut pending) = (
                client.producer("s", ProducerOptions::default().stop_on_error(stop_on_error)),
                Vec::new(),
            );
            for number in 0..7 {
                pending.push(
                    producer
                        .send(NewRecord::json(&number).unwrap().priority(if number == 3 {
                            99
                        } else {
                            0
                        }))
                        .await,
                );
            }
            assert_eq!(producer.flush().await.unwrap_err().code(), Some(ErrorCode::InvalidRequest));
            assert_eq!(matches!(join_all(pending).await[4], Err(Error::NotSent)), stop_on_error);
        });
        assert_eq!(broker.payloads("s"), expected);
    }
}

#[test]
fn a_consumer_misses_nothing_when_answers_are_lost() {
    let broker = Broker::with_stream(json!({"partitions": 2}));
    (0..2)
        .for_each(|partition| broker.fill("s", partition, (0..100).map(|it| it + 100 * partition)));
    let seen = Runtime::new().unwrap().block_on(async {
        let options = ConsumerOptions::default().max_records(7).stop_at_end(true);
        let mut consumer = lossy_client(broker.address).await.group("s", "g").consumer(options);
        let mut seen = std::collections::BTreeSet::new();
        while let Some(message) = consumer.try_next().await.unwrap() {
            seen.insert(message.json::<u32>().unwrap());
            if consumer.items_ready() == 0 {
                consumer.commit_all().await.unwrap();
            }
        }
        seen
    });
    assert!(seen.into_iter().eq(0..200));
    assert_eq!(broker.get("s/groups/g").is(200)["lag"], 0);
}

#[test]
fn a_busy_consumer_keeps_its_lease_and_hands_over_when_it_closes() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, 0..3);
    let (runtime, client) = connect(&broker);
    runtime.block_on(async {
        let group = client.group("s", "g");
        group.put(&GroupSettings::default().lease_ms(3000)).await.unwrap();
        let (mut busy, mut next) = (
            group.consumer(ConsumerOptions::default()),
            group.consumer(ConsumerOptions::default()),
        );
        let first = busy.try_next().await.unwrap().unwrap();
        assert!(
            tokio::time::timeout(Duration::from_millis(3500), next.next()).await.is_err(),
            "the lease was lost"
        );
        busy.commit(&first).await.unwrap();
        busy.close().await.unwrap();
        assert_eq!(next.try_next().await.unwrap().unwrap().offset, 1);
    });
}

#[test]
fn a_tail_goes_on_across_a_restart_without_a_gap_or_a_repeat() {
    let mut broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, ["before"]);
    let (runtime, client) = connect(&broker);
    let mut tail = runtime.block_on(client.tail("s", TailQuery::default())).unwrap();
    for text in ["one", "two"] {
        broker.crash_and_restart();
        broker.fill("s", 0, [text]);
        assert_eq!(runtime.block_on(tail.try_next()).unwrap().unwrap().text().unwrap(), text);
    }
}

#[tokio::test]
async fn a_tail_whose_connections_all_end_at_once_gives_up() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let _ = socket.read(&mut [0; 4096]).await;
            let head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close";
            let _ =
                socket.write_all(format!("{head}\r\n\r\nid: 0:0\n\nid: 0:0\n\n").as_bytes()).await;
        }
    });
    let options = ClientOptions::default().retry_for(Duration::from_millis(200));
    let client = Client::with_options(&url, options).unwrap();
    let mut tail = client.tail("s", TailQuery::default()).await.unwrap();
    let outcome = tokio::time::timeout(Duration::from_secs(30), tail.try_next()).await;
    assert!(outcome.unwrap().unwrap_err().is_transient());
}

#[test]
fn errors_are_typed_and_payloads_keep_their_kind() {
    let broker = Broker::with_stream(json!({}));
    let (runtime, client) = connect(&broker);
    runtime.block_on(async {
        assert_eq!(client.stream("a/b").await.unwrap_err().code(), Some(ErrorCode::InvalidRequest));
        assert_eq!(
            client.stream("absent").await.unwrap_err().code(),
            Some(ErrorCode::StreamNotFound)
        );
        assert!(matches!(client.group("s", "..").delete().await, Err(Error::InvalidArgument(_))));
        let nobody = Client::with_options(
            &private_address().to_string(),
            ClientOptions::default().retry_for(Duration::ZERO),
        );
        let failure = nobody
            .unwrap()
            .producer("s", ProducerOptions::default())
            .send(NewRecord::text(""))
            .await
            .await
            .unwrap_err();
        assert!(matches!(failure, Error::Unreachable { .. }) && !failure.is_outcome_unknown());

        for record in [
            NewRecord::text("é"),
            NewRecord::bytes([0, 255]),
            NewRecord::raw_json("[1.10]").unwrap(),
            NewRecord::tombstone(),
        ] {
            client.publish("s", record).await.unwrap();
        }
        let records = client.read("s", &ReadQuery::default()).await.unwrap().records;
        assert_eq!(
            records.iter().map(|it| it.bytes()).collect::<Vec<_>>(),
            ["é".as_bytes(), &[0, 255], b"[1.10]", b""]
        );
        assert!(records[3].is_tombstone() && !records[0].is_tombstone());
    });
}

#[test]
fn the_examples_run() {
    let broker = Broker::start();
    let example = |name: &str| {
        run(Command::new(built(&format!("examples/{name}"))).env("MQ_TARGET", &broker.url), b"")
            .text()
    };
    assert_has(&example("publish_orders"), &["stored 1000 orders"]);
    assert_has(&example("consume_orders"), &["billed 1000 orders"]);
    assert_has(&example("consume_orders"), &["billed 0 orders"]);
    assert_has(&example("mail_worker"), &["mailed 1000 receipts"]);
    assert_has(
        &example("conditional_append"),
        &["the balance is 10", "2 withdrawals were declined"],
    );
}
