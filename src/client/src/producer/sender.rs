//! The producer's task. Each batch has a sequence number, by which the broker knows a retry.

use bytes::Bytes;
use mq_api::{BatchReceipt, ErrorCode, ErrorDetail, RecordReceipt};
use reqwest::Method;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Job, ProducerOptions, Queued, Stored};
use crate::{Client, Error, retry::Backoff};

const BATCH_BYTES: usize = 1 << 20;
/// The broker remembers a sequence for at least 10 minutes, so a later retry might be stored again.
const LONGEST_RETRY: std::time::Duration = std::time::Duration::from_secs(8 * 60);

pub(super) struct Sender {
    client: Client,
    stream: String,
    options: ProducerOptions,
    id: uuid::Uuid,
    sequence: u64,
    has_failed: bool,
    unreported: Option<Error>,
}

/// Whether one record may be to blame for the refusal of those that were sent with it.
fn blames_a_record(error: &Error) -> bool {
    use ErrorCode::{
        DetourRejected, DuplicateConflict, InvalidRequest, OffsetConflict, PayloadTooLarge,
    };
    matches!(
        error.code(),
        Some(
            DetourRejected | InvalidRequest | PayloadTooLarge | DuplicateConflict | OffsetConflict
        )
    )
}

/// These come only once the broker has found that no earlier try is stored.
fn follows_dedup(error: &Error) -> bool {
    matches!(error.code(), Some(ErrorCode::DuplicateConflict | ErrorCode::OffsetConflict))
}

impl Sender {
    pub fn new(client: Client, stream: String, options: ProducerOptions) -> Self {
        Self {
            client,
            stream,
            options,
            id: uuid::Uuid::new_v4(),
            sequence: 0,
            has_failed: false,
            unreported: None,
        }
    }

    pub async fn run(mut self, mut queue: UnboundedReceiver<Job>) {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(job) = queue.recv().await {
            let flush = match job {
                Job::Record(record) => {
                    bytes += record.json.len();
                    batch.push(record);
                    None
                }
                Job::Flush(done) => Some(done),
            };
            if flush.is_some()
                || queue.is_empty()
                || batch.len() >= self.options.batch_records
                || bytes >= BATCH_BYTES
            {
                self.deliver(std::mem::take(&mut batch)).await;
                bytes = 0;
            }
            if let Some(done) = flush {
                let _ = done.send(self.unreported.take().map_or(Ok(()), Err));
            }
        }
    }

    /// Settles every record. A refused batch is halved until only the record at fault fails, or until
    /// it fits its quota.
    async fn deliver(&mut self, batch: Vec<Queued>) {
        let mut batches = vec![batch];
        while let Some(batch) = batches.pop() {
            let outcomes = if batch.is_empty() || self.has_failed && self.options.stop_on_error {
                vec![Err(Error::NotSent); batch.len()]
            } else {
                self.send_until_settled(&batch).await
            };
            let (is_alone, mut suspects) = (batch.len() == 1, Vec::new());
            let is_too_large = outcomes
                .iter()
                .any(|outcome| outcome.as_ref().is_err_and(Error::is_larger_than_quota));
            if is_too_large && !is_alone {
                self.options.batch_records = self.options.batch_records.min(batch.len() / 2);
            }
            for (record, outcome) in batch.into_iter().zip(outcomes) {
                match &outcome {
                    Err(error) if !is_alone && (is_too_large || blames_a_record(error)) => {
                        suspects.push(record)
                    }
                    _ => self.settle(record, outcome),
                }
            }
            if !suspects.is_empty() {
                batches.push(suspects.split_off(suspects.len() / 2));
                batches.push(suspects);
            }
        }
    }

    fn settle(&mut self, record: Queued, outcome: Result<Stored, Error>) {
        if let Err(error) = &outcome {
            self.has_failed = true;
            self.unreported.get_or_insert_with(|| error.clone());
        }
        let _ = record.outcome.send(outcome);
    }

    async fn send_until_settled(&mut self, batch: &[Queued]) -> Vec<Result<Stored, Error>> {
        let body = self.encode(batch);
        let mut backoff = Backoff::new(self.client.retry_for.min(LONGEST_RETRY));
        let mut outcomes = self.send_once(&body, batch.len()).await;
        let mut may_be_stored = false;
        loop {
            let errors = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
            may_be_stored |= errors().any(Error::is_outcome_unknown);
            let Some(transient) = errors().find(|error| error.is_transient()) else { break };
            if !backoff.allows_retry(transient).await {
                break;
            }
            let retried = self.send_once(&body, batch.len()).await;
            outcomes = outcomes
                .into_iter()
                .zip(retried)
                .map(|(earlier, later)| earlier.or(later))
                .collect();
        }
        // A refusal of the last try says nothing about an earlier one that got no answer.
        let qualify = |error: Error| match may_be_stored
            && !follows_dedup(&error)
            && !error.is_outcome_unknown()
        {
            true => ErrorDetail::new(
                ErrorCode::OutcomeUnknown,
                format!("an earlier try may have been stored; then: {error}"),
            )
            .into(),
            false => error,
        };
        outcomes.into_iter().map(|outcome| outcome.map_err(qualify)).collect()
    }

    fn encode(&mut self, batch: &[Queued]) -> Bytes {
        self.sequence += 1;
        let (mode, id, sequence) = (self.options.durability_mode, self.id, self.sequence);
        let start = format!(
            r#"{{"durability_mode":"{mode}","producer":{{"id":"{id}","sequence":{sequence}}},"records":["#
        );
        let records: Vec<_> = batch.iter().map(|record| record.json.as_slice()).collect();
        [start.as_bytes(), &records.join(&b','), b"]}"].concat().into()
    }

    async fn send_once(&self, body: &Bytes, records: usize) -> Vec<Result<Stored, Error>> {
        let unexpected =
            || self.client.transport.unexpected(201, "the receipts do not match the records");
        let to_outcome =
            |receipt: RecordReceipt| match (receipt.error, receipt.offset, receipt.message_id) {
                (Some(error), ..) => Err(error.into()),
                (None, Some(offset), Some(message_id)) => Ok(Stored {
                    partition: receipt.partition,
                    offset,
                    message_id,
                    duplicate: receipt.duplicate,
                    quarantined: receipt.quarantined,
                }),
                _ => Err(unexpected()),
            };
        let call = self
            .client
            .on_stream(Method::POST, &self.stream, &["records", "batch"])
            .encoded(body.clone());
        match call.answer::<BatchReceipt>().await {
            Ok(receipt) if receipt.records.len() == records => {
                receipt.records.into_iter().map(to_outcome).collect()
            }
            Ok(_) => vec![Err(unexpected()); records],
            Err(error) => vec![Err(error); records],
        }
    }
}
