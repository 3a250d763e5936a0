//! Why a request was refused. A refusal always means that nothing changed.

use crate::{Excess, FlowKind, Name, Offset, Rate};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// Each message names the cause and the remedy, and is shown to the caller as it is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("stream '{0}' does not exist; check the name, or create it first")]
    StreamNotFound(Name),
    #[error("the stream was deleted while this request was under way; create it again")]
    StreamDeleted,
    #[error("group '{0}' does not exist on this stream; a read, poll or commit creates it")]
    GroupNotFound(Name),
    #[error("subscription '{0}' does not exist on this stream; check the name, or create it first")]
    SubscriptionNotFound(Name),
    #[error("the subscription was deleted while this request was under way; create it again")]
    SubscriptionDeleted,
    #[error("{} '{}' does not exist; check the name, or create it first", .0.as_str(), .1)]
    FlowNotFound(FlowKind, Name),
    #[error(
        "stream '{0}' is paused; retry later, or resume it with `mq cli control resume stream:{0}`"
    )]
    Paused(Name),
    #[error("stream '{0}' is throttled to {1}; slow down, or lift the throttle")]
    Throttled(Name, Rate),
    #[error("detour '{0}' refused a record: {1}")]
    DetourRejected(Name, String),
    #[error("that record is not in quarantine; list those that are")]
    NotQuarantined,
    #[error("offsets {} to {} are still damaged; put back a good copy of their segment file, or discard them to accept the loss", .0.start, .0.end.0 - 1)]
    StillDamaged(std::ops::Range<Offset>),
    #[error(
        "stream '{0}' is a replica, and takes records only from its source; publish there, or run `mq cli replication promote {0}`"
    )]
    Replica(Name),
    #[error("{0}")]
    StreamMismatch(String),
    #[error("{0}")]
    PolicyMismatch(String),
    #[error(
        "the records go on from offset {start}, but the replica ends at {end}; send them again from {end}"
    )]
    Gap { start: Offset, end: Offset },
    #[error("{0}")]
    Diverged(String),
    #[error(
        "no message in the streams that you may see has that id; check it, or its history may have ended"
    )]
    MessageNotFound,
    #[error("tenant '{0}' does not exist; check the name, or create it first")]
    TenantNotFound(Name),
    #[error("tenant '{0}' still has {1}; delete those first")]
    TenantNotEmpty(Name, Cow<'static, str>),
    #[error("principal '{0}' does not exist; check the name, or create it first")]
    PrincipalNotFound(Name),
    #[error("several tenants have a principal '{0}'; name the tenant, with X-Tenant or --tenant")]
    PrincipalAmbiguous(Name),
    #[error("the principal has no key with that id; list its keys")]
    KeyNotFound,
    #[error("{0}")]
    QuotaExceeded(Box<Excess>),
    #[error(
        "stream '{stream}' exists with {field} = {current}, not {requested}; \
         leave the field out, or update the stream (PATCH)"
    )]
    ConfigConflict { stream: Name, field: Cow<'static, str>, current: String, requested: String },
    #[error("stream '{0}' is protected; update it (PATCH) with protected set to false first")]
    Protected(Name),
    #[error(
        "{what} was already stored at offset {offset} with other content; \
         use a new one for new content"
    )]
    DuplicateConflict { what: Cow<'static, str>, offset: Offset },
    #[error(
        "expected_offset is {expected}, but the record would get offset {actual}; \
         read the newer records and try again"
    )]
    OffsetConflict { expected: Offset, actual: Offset },
    #[error("offset {offset} is past the end of the partition; use at most {end}")]
    OffsetOutOfRange { offset: Offset, end: Offset },
    #[error(
                "the partition holds {bytes} of its {max_bytes} bytes{}",
        match &holders[..] {
            [] => "; raise retention.max_bytes, or wait until records are removed".to_owned(),
            _ => format!(
                ", and keeps what is unfinished for {}; have that catch up, or raise retention.max_bytes",
                holders.join(", ")
            ),
        }
    )]
    StreamFull { bytes: u64, max_bytes: u64, holders: Vec<String> },
    #[error("the stream is getting more partitions; nothing was stored, so retry")]
    Repartitioned,
    #[error(
        "too many ids came while this batch was checked for repeats; nothing was stored, so retry"
    )]
    DedupMoved,
    #[error(
        "an earlier batch of this session failed, so this one was not stored; send it again in a new session"
    )]
    EarlierBatchFailed,
    /// It would let the records of a key lie in two partitions.
    #[error("{0}")]
    KeyOrder(String),
    #[error("{0}")]
    GroupConflict(String),
    #[error("the stream has no erasure with that id; list its erasures")]
    ErasureNotFound,
    #[error(
        "partition {partition} belongs to another member, or has been moved by a seek since \
         this consumer's poll; poll, and go on from there"
    )]
    Fenced { partition: u32 },
    #[error("this consumer is not a member, or its lease has ended; poll to join the group again")]
    NotAMember,
    #[error("node '{0}' is not in this cluster; see `mq cli cluster status`")]
    NodeNotFound(Name),
    #[error(
        "this broker is one node; start it with --cluster-listen and --peers to make it a cluster"
    )]
    NotClustered,
    #[error("{0}")]
    NodeConflict(String),
    #[error(
        "the batch starts at sequence {given}, and the producer's next is {expected}; send the earlier batches first"
    )]
    OutOfSequence { expected: u32, given: u32 },
    #[error("the producer has been fenced: a newer one has its id, or its transaction was aborted")]
    StaleEpoch,
    #[error("the transactional id has no such producer; start it again")]
    UnknownProducer,
    #[error("no transaction is open for this, or it has ended in the other way")]
    NoTransaction,
    #[error("no transaction has that id; list them")]
    TransactionNotFound,
    #[error("an open transaction has that message_id; nothing was stored, so retry")]
    IdInTransaction,
    #[error("a delivery's lease has ended, or it has been settled; nothing was stored or settled")]
    StaleDelivery,
    #[error(
        "the stream's min.insync.replicas is {0}, and fewer replicas are up; retry later, or lower that"
    )]
    TooFewReplicas(u32),
    #[error("{0}")]
    TimeOutOfRange(String),
    #[error("no exchange '{0}'; check the name, or declare it first")]
    ExchangeNotFound(String),
    #[error("no queue '{0}'; check the name, or declare it first")]
    QueueNotFound(String),
    #[error("unknown exchange type '{0}'; use direct, fanout, topic, headers or x-delayed-message")]
    UnknownExchangeType(String),
    /// A queue or an exchange exists, and is not as it was declared now.
    #[error("{0}")]
    Inequivalent(String),
    #[error(
        "cannot obtain exclusive access to locked queue '{0}'; it is another connection's, or was declared otherwise"
    )]
    QueueLocked(String),
    /// No grant would allow it.
    #[error("{0}")]
    Reserved(String),
    #[error("the cluster took this node for dead, and has ended its connections; connect again")]
    Disconnected,
    #[error(
        "queue '{0}' is at its x-max-length or x-max-length-bytes; retry once its consumers have caught up"
    )]
    QueueFull(String),
    /// Things are not as the caller saw them.
    #[error("{0}")]
    PreconditionFailed(String),
    #[error("it is too late to change the job: {0}")]
    TooLate(String),
}

impl Refusal {
    pub fn on_default_exchange() -> Self {
        Self::Reserved("operation not permitted on the default exchange".into())
    }

    pub fn promoted(stream: &Name) -> Self {
        Self::StreamMismatch(format!(
            "stream '{stream}' has been promoted at the target, and no longer takes its old source's records; delete the binding, and publish to the target"
        ))
    }

    /// Refuses to remove more records than someone has agreed to.
    pub fn check_removal(records: u64, most: Option<u64>) -> Result<(), Self> {
        match most.filter(|most| records > *most) {
            None => Ok(()),
            Some(most) => Err(Self::PreconditionFailed(format!(
                "this would now remove {records} records, and at most {most} were agreed to; nothing was changed, so look again"
            ))),
        }
    }

    /// Refuses a value outside `range`, naming the field.
    pub fn check_range(
        field: &str,
        value: u64,
        range: std::ops::RangeInclusive<u64>,
    ) -> Result<(), Self> {
        match (range.contains(&value), *range.start(), *range.end()) {
            (true, ..) => Ok(()),
            (_, min, u64::MAX) => {
                Err(Self::Invalid(format!("{field} is {value}; use at least {min}")))
            }
            (_, min, max) => Err(Self::Invalid(format!("{field} is {value}; use {min} to {max}"))),
        }
    }

    /// Refuses something of more than `limit` bytes, naming it.
    pub fn check_size(what: &str, bytes: usize, limit: u64) -> Result<(), Self> {
        if bytes as u64 <= limit {
            return Ok(());
        }
        Err(Self::TooLarge(format!("{what} is {bytes} bytes; the limit is {limit} bytes")))
    }

    /// Refuses an id or a similar label that is empty or too long.
    pub fn check_label(field: &str, label: &[u8]) -> Result<(), Self> {
        if label.is_empty() {
            return Err(Self::Invalid(format!("{field} is empty; give it a value")));
        }
        Self::check_size(field, label.len(), crate::limits::LABEL_BYTES)
    }

    /// Says which part of a request, such as one record of a batch, the refusal is about.
    pub fn within(self, part: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{part}: {message}")),
            Self::TooLarge(message) => Self::TooLarge(format!("{part}: {message}")),
            other => other,
        }
    }
}
