//! The SDK's producer and worker in their sessions, and without.

use std::{future::pending, sync::Arc};

use mq_client::{Client, Delivery, Error, ErrorCode, NewRecord, ProducerOptions, WorkerOptions};
use mq_harness::private_address;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    sync::{Notify, mpsc},
};

use super::*;
use crate::subscriptions::queue_of;

/// A client behind a proxy, which cuts its connections when it is told to.
pub async fn proxied(broker: &Broker, passes_upgrades: bool) -> (Client, Arc<Notify>) {
    let (listener, broker) = (TcpListener::bind(private_address()).await.unwrap(), broker.address);
    let (client, cut) = (
        Client::new(&listener.local_addr().unwrap().to_string()).unwrap(),
        Arc::new(Notify::new()),
    );
    let told = Arc::clone(&cut);
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            let told = Arc::clone(&told);
            tokio::spawn(async move {
                let (mut upstream, mut head) = (TcpStream::connect(broker).await?, vec![0; 4096]);
                let length = caller.read(&mut head).await?;
                let head = String::from_utf8_lossy(&head[..length]);
                let dropped = if passes_upgrades { "none: none" } else { "upgrade: websocket\r\n" };
                upstream.write_all(head.replace(dropped, "").as_bytes()).await?;
                tokio::select! {
                    copied = tokio::io::copy_bidirectional(&mut caller, &mut upstream) => copied.map(drop),
                    () = told.notified() => {
                        // The broker hears of it later than the client does.
                        drop(caller);
                        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
                        Ok(())
                    }
                }
            });
        }
    });
    (client, cut)
}

#[test]
fn a_producer_and_a_worker_use_sessions_and_work_behind_a_proxy_that_passes_none() {
    for passes_upgrades in [true, false] {
        let (broker, runtime) = (Broker::with_stream(json!({})), Runtime::new().unwrap());
        let queue = broker.subscribe("s", "q", json!({}));
        let (client, _) = runtime.block_on(proxied(&broker, passes_upgrades));
        let _producer = runtime.block_on(async {
            let producer = client.producer("s", ProducerOptions::default().batch_records(10));
            for number in 0..300 {
                producer.send(NewRecord::json(&number).unwrap()).await;
            }
            producer.flush().await.map(|()| producer).unwrap()
        });
        assert_eq!(broker.payloads("s"), json!(Vec::from_iter(0..300)));
        // The proxy looks only at a connection's first request.
        let (client, _) = runtime.block_on(proxied(&broker, passes_upgrades));
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let worker = client.subscription("s", "q").worker(WorkerOptions::default().concurrency(20));
        let working = runtime.spawn(worker.run(async |_| Ok(()), stopped));
        eventually("all are acked", || queue.counts(["acked"]) == [300]);
        let sessions = ["mq_publish_sessions", "mq_consume_sessions"].map(|it| broker.metric(it));
        assert_eq!(sessions, [u64::from(passes_upgrades); 2]);
        drop(stop);
        assert_eq!(runtime.block_on(working).unwrap().unwrap().acked, 300);
    }
}

#[test]
fn a_producer_with_batches_in_flight_fails_only_the_record_at_fault_or_all_from_it_on() {
    for (stop_on_error, partitions) in [(false, 1), (true, 1), (true, 3)] {
        let (broker, runtime) =
            (Broker::with_stream(json!({"partitions": partitions})), Runtime::new().unwrap());
        let options = ProducerOptions::default().batch_records(1).stop_on_error(stop_on_error);
        let outcomes = runtime.block_on(async {
            let (producer, mut sent) =
                (Client::new(&broker.url).unwrap().producer("s", options), Vec::new());
            for number in 0..20 {
                let record = NewRecord::json(&number).unwrap();
                sent.push(
                    producer
                        .send(if number == 7 { record.expected_offset(99) } else { record })
                        .await,
                );
            }
            futures_util::future::join_all(sent).await
        });
        assert_eq!(outcomes[7].as_ref().unwrap_err().code(), Some(ErrorCode::OffsetConflict));
        let is_expected = |it: &Result<_, _>| {
            if stop_on_error { matches!(it, Err(Error::NotSent)) } else { it.is_ok() }
        };
        assert!(outcomes[..7].iter().all(Result::is_ok) && outcomes[8..].iter().all(is_expected));
        assert_eq!(broker.show("streams/s")["records"], if stop_on_error { 7 } else { 19 });
        if !stop_on_error {
            assert_eq!(broker.payloads("s"), json!(Vec::from_iter((0..7).chain(8..20))));
        }
    }
}

#[test]
fn a_worker_whose_connection_is_cut_gives_up_its_job_and_takes_it_again() {
    let (broker, queue) =
        queue_of(1, json!({"lease_ms": 3_600_000, "max_processing_ms": 3_600_000}));
    let (runtime, (started, mut attempts)) = (Runtime::new().unwrap(), mpsc::unbounded_channel());
    let (client, cut) = runtime.block_on(proxied(&broker, true));
    let handler = move |delivery: Delivery| {
        started.send(delivery.attempt).unwrap();
        async move { if delivery.attempt == 1 { pending().await } else { Ok(()) } }
    };
    runtime.spawn(
        client
            .subscription("s", "q")
            .worker(WorkerOptions::default())
            .run(handler, pending::<()>()),
    );
    assert_eq!(attempts.blocking_recv(), Some(1));
    cut.notify_waiters();
    eventually("it is done", || queue.counts(["acked"]) == [1]);
    assert_eq!(attempts.blocking_recv(), Some(2));
}
