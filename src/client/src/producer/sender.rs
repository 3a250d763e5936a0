//! Settles batches one at a time. Each batch has a sequence number, by which the broker knows a retry.

use bytes::Bytes;
use mq_api::{BatchReceipt, ErrorCode, ErrorDetail, RecordReceipt};
use reqwest::Method;
use tokio::time::Instant;

use super::{ProducerOptions, Queued, Stored};
use crate::{Client, Error, retry::Backoff};

/// The broker remembers a sequence for at least 10 minutes, so a later retry might be stored again.
const LONGEST_RETRY: std::time::Duration = std::time::Duration::from_secs(8 * 60);

/// One for each record of a batch.
pub(super) type Outcomes = Vec<Result<Stored, Error>>;

pub(super) struct Sent {
    pub records: Vec<Queued>,
    pub body: Bytes,
    /// When the earliest try that may have been stored was sent.
    since: Instant,
}

pub(super) struct Sender {
    pub client: Client,
    pub stream: String,
    pub options: ProducerOptions,
    /// Records that could go to any partition go to these in turn. If it is empty, the broker picks.
    pub partitions: Vec<u32>,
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

/// Whether the broker gives this error only after its dedup check, which proves that no earlier try
/// was stored.
fn follows_dedup(error: &Error) -> bool {
    matches!(error.code(), Some(ErrorCode::DuplicateConflict | ErrorCode::OffsetConflict))
}

/// Whether a session skipped the record because a batch before it had failed.
fn was_skipped(outcome: &Result<Stored, Error>) -> bool {
    outcome.as_ref().is_err_and(|it| it.code() == Some(ErrorCode::EarlierBatchFailed))
}

impl Sender {
    pub fn new(client: Client, stream: String, options: ProducerOptions) -> Self {
        Self {
            client,
            stream,
            options,
            partitions: Vec::new(),
            id: uuid::Uuid::new_v4(),
            sequence: 0,
            has_failed: false,
            unreported: None,
        }
    }

    /// The first failure since the last call.
    pub fn take_failure(&mut self) -> Result<(), Error> {
        self.unreported.take().map_or(Ok(()), Err)
    }

    pub fn has_stopped(&self) -> bool {
        self.has_failed && self.options.stop_on_error
    }

    /// Settles every record.
    pub async fn deliver(&mut self, records: Vec<Queued>) {
        self.settle_all(vec![records]).await;
    }

    /// Settles a batch whose first try, in a session, gave `outcomes`.
    pub async fn resume(
        &mut self,
        Sent { records, body, mut since }: Sent,
        mut outcomes: Outcomes,
    ) {
        if self.has_stopped() {
            outcomes
                .iter_mut()
                .filter(|it| was_skipped(it))
                .for_each(|it| *it = Err(Error::NotSent));
            return records
                .into_iter()
                .zip(outcomes)
                .for_each(|(record, it)| self.settle(record, it));
        }
        if outcomes.iter().all(was_skipped) {
            // Nothing of it was stored, so the next try is its first.
            since = Instant::now();
        }
        let outcomes = self.retry_until_settled(&body, since, outcomes).await;
        let halves = self.settle_or_halve(records, outcomes);
        self.settle_all(halves).await;
    }

    /// Sends and settles `batches`, which is a stack: the last goes first.
    async fn settle_all(&mut self, mut batches: Vec<Vec<Queued>>) {
        while let Some(records) = batches.pop() {
            if records.is_empty() || self.has_stopped() {
                records.into_iter().for_each(|record| self.settle(record, Err(Error::NotSent)));
                continue;
            }
            let Sent { records, body, since } = self.encode(records);
            let outcomes = self.send_once(&body, records.len()).await;
            let outcomes = self.retry_until_settled(&body, since, outcomes).await;
            batches.extend(self.settle_or_halve(records, outcomes));
        }
    }

    /// A refused batch is halved until only the record at fault fails, or until it fits its quota.
    /// Gives the halves, the later one first.
    fn settle_or_halve(&mut self, batch: Vec<Queued>, outcomes: Outcomes) -> Vec<Vec<Queued>> {
        let (is_alone, mut suspects) = (batch.len() == 1, Vec::new());
        let is_too_large =
            outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(Error::is_larger_than_quota));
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
        vec![suspects.split_off(suspects.len() / 2), suspects]
    }

    pub fn settle(&mut self, record: Queued, outcome: Result<Stored, Error>) {
        if let Err(error) = &outcome {
            self.has_failed = true;
            self.unreported.get_or_insert_with(|| error.clone());
        }
        let _ = record.outcome.send(outcome);
    }

    /// Sends the batch again while a failure may pass, and the broker would still recognise a repeat.
    async fn retry_until_settled(
        &self,
        body: &Bytes,
        since: Instant,
        mut outcomes: Outcomes,
    ) -> Outcomes {
        let mut backoff = Backoff::new(self.client.retry_for);
        // A skipped record has not been tried, so it is sent at once, even if retries are turned off.
        let mut is_untried = outcomes.iter().any(was_skipped);
        let is_unknown = |it: &Result<_, Error>| it.as_ref().is_err_and(Error::is_outcome_unknown);
        let mut in_doubt = Vec::from_iter(outcomes.iter().map(is_unknown));
        while since.elapsed() < LONGEST_RETRY {
            if !std::mem::take(&mut is_untried) {
                let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
                let Some(transient) = errors.find(|error| error.is_transient()) else { break };
                if !backoff.allows_retry(transient).await {
                    break;
                }
            }
            // The whole batch is sent, so every record that has failed gets a new outcome.
            let retried = self.send_once(body, outcomes.len()).await;
            for ((outcome, doubt), later) in outcomes.iter_mut().zip(&mut in_doubt).zip(retried) {
                if outcome.is_err() {
                    *doubt = later.is_err() && *doubt || is_unknown(&later);
                    *outcome = later;
                }
            }
        }
        // A refusal of the last try says nothing about an earlier one that got no answer. One record
        // in doubt marks all failures, so that none of the batch is sent under a new sequence.
        let may_be_stored = in_doubt.contains(&true);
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

    pub fn encode(&mut self, records: Vec<Queued>) -> Sent {
        self.sequence += 1;
        let (mode, id, sequence) = (self.options.durability_mode, self.id, self.sequence);
        let turn = sequence.checked_rem(self.partitions.len() as u64);
        let partition = turn.map(|it| format!(r#","partition":{}"#, self.partitions[it as usize]));
        let partition = partition.unwrap_or_default();
        let start = format!(
            r#"{{"durability_mode":"{mode}","producer":{{"id":"{id}","sequence":{sequence}{partition}}},"records":["#
        );
        let json: Vec<_> = records.iter().map(|record| record.json.as_slice()).collect();
        let body = [start.as_bytes(), &json.join(&b','), b"]}"].concat().into();
        Sent { records, body, since: Instant::now() }
    }

    async fn send_once(&self, body: &Bytes, records: usize) -> Outcomes {
        let call = self.client.on_stream(Method::POST, &self.stream, &["records", "batch"]);
        self.to_outcomes(call.encoded(body.clone()).answer().await, records)
    }

    pub fn to_outcomes(&self, receipt: Result<BatchReceipt, Error>, records: usize) -> Outcomes {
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
        match receipt {
            Ok(receipt) if receipt.records.len() == records => {
                receipt.records.into_iter().map(to_outcome).collect()
            }
            Ok(_) => vec![Err(unexpected()); records],
            Err(error) => vec![Err(error); records],
        }
    }
}

#[cfg(test)]
mod tests;
