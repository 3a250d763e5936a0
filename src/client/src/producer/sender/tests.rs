//! A mock broker gives these tests mixed outcomes and old batches, which a real one can't on demand.

use std::{sync::mpsc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::oneshot,
};

use super::*;
use crate::ClientOptions;

const SKIPPED: ErrorCode = ErrorCode::EarlierBatchFailed;
const UNKNOWN: ErrorCode = ErrorCode::OutcomeUnknown;
/// Neither transient nor a reason to halve the batch.
const FULL: ErrorCode = ErrorCode::StreamFull;

/// A record's offset, or why it has none.
type Outcome = Result<u64, ErrorCode>;

fn receipt_of(outcomes: &[Outcome]) -> Value {
    let record = |outcome: &Outcome| match outcome {
        Ok(offset) => json!({"partition": 0, "offset": offset, "message_id": "m"}),
        Err(code) => json!({"partition": 0, "error": ErrorDetail::new(*code, "refused")}),
    };
    let records = Vec::from_iter(outcomes.iter().map(record));
    json!({"stream": "s", "durability_mode": "quorum", "records": records})
}

/// Answers every publish with `outcomes`. Returns its address, and the requests that it gets.
async fn mock_broker(outcomes: &[Outcome]) -> (String, mpsc::Receiver<Vec<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (seen, requests)) = (listener.local_addr().unwrap(), mpsc::channel());
    let body = receipt_of(outcomes).to_string();
    let head = "HTTP/1.1 207 Multi-Status\r\nconnection: close\r\ncontent-type: application/json";
    let answer = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let mut request = Vec::new();
            while !request.ends_with(b"]}") && socket.read_buf(&mut request).await.unwrap() > 0 {}
            seen.send(request).unwrap();
            socket.write_all(answer.as_bytes()).await.unwrap();
        }
    });
    (address.to_string(), requests)
}

/// Resumes a batch that a session answered with `first`, `age` ago, and whose resends get `later`.
/// Returns the final outcomes, and the number of resends.
async fn resume(age: Duration, first: &[Outcome], later: &[Outcome]) -> (Vec<Outcome>, usize) {
    let (address, requests) = mock_broker(later).await;
    let options = ClientOptions::default().retry_for(2 * LONGEST_RETRY);
    let client = Client::with_options(&address, options).unwrap();
    let mut sender = Sender::new(client, "s".into(), ProducerOptions::default());
    let queue = |_| {
        let (outcome, pending) = oneshot::channel();
        (
            Queued {
                json: br#"{"payload":1}"#.to_vec(),
                target: crate::producer::Target::Any,
                outcome,
                _room: None,
            },
            pending,
        )
    };
    let (records, pending): (Vec<_>, Vec<_>) = first.iter().map(queue).unzip();
    let sent = Sent { since: Instant::now() - age, ..sender.encode(records) };
    let (body, receipt) = (sent.body.clone(), serde_json::from_value(receipt_of(first)).unwrap());
    let outcomes = sender.to_outcomes(Ok(receipt), first.len());
    let resumed = tokio::time::timeout(Duration::from_secs(30), sender.resume(sent, outcomes));
    resumed.await.expect("it goes on retrying");

    let requests = Vec::from_iter(requests.try_iter());
    assert!(requests.iter().all(|it| it.ends_with(&body)), "a resend must keep its sequence");
    let settled = pending.into_iter().map(|mut it| it.try_recv().unwrap());
    let settled = settled.map(|it| it.map(|stored| stored.offset).map_err(|it| it.code().unwrap()));
    (settled.collect(), requests.len())
}

#[tokio::test]
async fn a_resend_replaces_every_failure_and_no_success() {
    let first = [Ok(0), Err(FULL), Err(UNKNOWN), Err(SKIPPED)];
    let resumed = resume(Duration::ZERO, &first, &[Err(FULL), Ok(1), Ok(2), Ok(3)]).await;
    assert_eq!(resumed, (vec![Ok(0), Ok(1), Ok(2), Ok(3)], 1));
}

#[tokio::test]
async fn a_refused_resend_is_certain_only_if_no_record_is_left_in_doubt() {
    let first = [Err(UNKNOWN), Err(SKIPPED)];
    let resumed = resume(Duration::ZERO, &first, &[Err(FULL); 2]).await;
    assert_eq!(resumed, (vec![Err(UNKNOWN); 2], 1));
    let resumed = resume(Duration::ZERO, &first, &[Ok(0), Err(FULL)]).await;
    assert_eq!(resumed, (vec![Ok(0), Err(FULL)], 1));
}

#[tokio::test]
async fn a_batch_that_may_be_stored_is_retried_only_within_the_dedup_window() {
    let stored = [Ok(0), Ok(1)];
    for first in [[Err(UNKNOWN); 2], [Err(UNKNOWN), Err(SKIPPED)]] {
        assert_eq!(resume(LONGEST_RETRY / 2, &first, &stored).await, (stored.to_vec(), 1));
        assert_eq!(resume(LONGEST_RETRY, &first, &stored).await, (vec![Err(UNKNOWN); 2], 0));
    }
}

#[tokio::test]
async fn retries_end_with_the_dedup_window_of_the_first_try() {
    let age = LONGEST_RETRY - Duration::from_millis(100);
    assert_eq!(resume(age, &[Err(UNKNOWN)], &[Err(UNKNOWN)]).await.0, [Err(UNKNOWN)]);
}

#[tokio::test]
async fn a_batch_that_was_skipped_whole_is_sent_however_old_it_is() {
    let resumed = resume(2 * LONGEST_RETRY, &[Err(SKIPPED); 2], &[Ok(0), Ok(1)]).await;
    assert_eq!(resumed, (vec![Ok(0), Ok(1)], 1));
}
