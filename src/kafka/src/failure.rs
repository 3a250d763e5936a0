//! Maps the broker's errors to Kafka's codes. Each code is chosen for whether it makes clients
//! retry or stop.

use kafka_protocol::ResponseError as Code;
use mq_actors::{BrokerError, StoreError};
use mq_api::ErrorCode;
use mq_gateway::{Error, RequestCount, Session};
use mq_model::Refusal;

/// On this code every client retries, knows that nothing was stored, and does not look for another
/// leader.
pub const RETRY_LATER: Code = Code::NotEnoughReplicas;

#[derive(Clone, Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// For a batch: the records that are at fault, by their indexes, and why.
    pub records: Vec<(i32, String)>,
}

pub type Outcome<T> = Result<T, Failure>;

/// Counts a request, or with `error` a part of one that failed.
pub fn count(session: &Session, api: &'static str, error: Option<i16>) {
    let metric = if error.is_some() { "mq_kafka_errors_total" } else { "mq_kafka_requests_total" };
    *session
        .gateway
        .counters
        .requests
        .lock()
        .entry(RequestCount { metric, api, error })
        .or_default() += 1;
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        // Goes through `Error`, which shortens a long message.
        Self { code, message: Error::invalid(message).0.message, records: Vec::new() }
    }

    /// Replaces the code `from` with `to`, since APIs use different codes for the same failure.
    pub fn recode(self, from: Code, to: Code) -> Self {
        Self { code: if self.code == from { to } else { self.code }, ..self }
    }

    /// Replaces the code of a temporary failure with `code`, for an API whose clients retry only
    /// that.
    pub fn if_passing(self, code: Code) -> Self {
        let is_passing = matches!(
            self.code,
            RETRY_LATER
                | Code::NotLeaderOrFollower
                | Code::RequestTimedOut
                | Code::KafkaStorageError
        );
        Self { code: if is_passing { code } else { self.code }, ..self }
    }

    pub fn for_group(self) -> Self {
        self.if_passing(Code::NotCoordinator)
    }
}

impl From<Error> for Failure {
    fn from(Error(error): Error) -> Self {
        let code = match error.code {
            ErrorCode::StreamNotFound => Code::UnknownTopicOrPartition,
            ErrorCode::GroupNotFound => Code::GroupIdNotFound,
            ErrorCode::OffsetOutOfRange => Code::OffsetOutOfRange,
            ErrorCode::Unauthenticated | ErrorCode::Forbidden | ErrorCode::TenantNotFound => {
                Code::TopicAuthorizationFailed
            }
            ErrorCode::InvalidRequest => Code::InvalidRequest,
            ErrorCode::PayloadTooLarge => Code::MessageTooLarge,
            ErrorCode::DetourRejected => Code::InvalidRecord,
            ErrorCode::StreamConfigConflict => Code::TopicAlreadyExists,
            ErrorCode::OffsetConflict => Code::OutOfOrderSequenceNumber,
            ErrorCode::Fenced => Code::InvalidProducerEpoch,
            ErrorCode::TransactionConflict => Code::InvalidTxnState,
            ErrorCode::TransactionNotFound => Code::InvalidProducerIdMapping,
            ErrorCode::StreamProtected
            | ErrorCode::KeyOrderConflict
            | ErrorCode::ReplicaReadOnly
            | ErrorCode::QuotaExceeded => Code::PolicyViolation,
            ErrorCode::Paused
            | ErrorCode::Throttled
            | ErrorCode::Overloaded
            | ErrorCode::QueueFull
            | ErrorCode::StreamFull => RETRY_LATER,
            ErrorCode::WriteNotAllowed => Code::KafkaStorageError,
            ErrorCode::Unavailable => Code::NotLeaderOrFollower,
            ErrorCode::OutcomeUnknown => Code::RequestTimedOut,
            _ => Code::UnknownServerError,
        };
        Self { code, message: error.message, records: Vec::new() }
    }
}

impl From<BrokerError> for Failure {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Store(StoreError::Refused(it @ Refusal::TooFewReplicas(_))) => {
                Self::new(RETRY_LATER, it.to_string())
            }
            other => Error::from(other).into(),
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}
