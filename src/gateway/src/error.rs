//! Turns every failure into the API's one shape of error.

use mq_actors::{BrokerError, StoreError};
use mq_api::{ErrorCode, ErrorDetail, QuotaExcess, build};
use mq_model::{Excess, FlowKind, Refusal};

/// A message may quote the request, which can be far longer than anyone wants back.
const MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Error(pub ErrorDetail);

impl Error {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if let Some((cut, _)) = message.char_indices().nth(MESSAGE_CHARS) {
            message.replace_range(cut.., "…");
        }
        Self(ErrorDetail::new(code, message))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Invalid(_) | Refusal::TimeOutOfRange(_) => ErrorCode::InvalidRequest,
            Refusal::TooLarge(_) => ErrorCode::PayloadTooLarge,
            Refusal::StreamNotFound(_) | Refusal::StreamDeleted => ErrorCode::StreamNotFound,
            Refusal::GroupNotFound(_) => ErrorCode::GroupNotFound,
            Refusal::SubscriptionNotFound(_) | Refusal::SubscriptionDeleted => {
                ErrorCode::SubscriptionNotFound
            }
            Refusal::TenantNotFound(_) => ErrorCode::TenantNotFound,
            Refusal::TenantNotEmpty(..) => ErrorCode::TenantNotEmpty,
            Refusal::PrincipalNotFound(_) => ErrorCode::PrincipalNotFound,
            Refusal::PrincipalAmbiguous(_) => ErrorCode::PrincipalConflict,
            Refusal::Repartitioned | Refusal::DedupMoved => ErrorCode::Unavailable,
            Refusal::IdInTransaction | Refusal::TooFewReplicas(_) => ErrorCode::Unavailable,
            Refusal::UnknownProducer | Refusal::TransactionNotFound => {
                ErrorCode::TransactionNotFound
            }
            Refusal::NoTransaction => ErrorCode::TransactionConflict,
            Refusal::StaleDelivery => ErrorCode::StaleDelivery,
            Refusal::EarlierBatchFailed => ErrorCode::EarlierBatchFailed,
            Refusal::PreconditionFailed(_) => ErrorCode::PreconditionFailed,
            Refusal::TooLate(_) => ErrorCode::TooLate,
            Refusal::KeyOrder(_) => ErrorCode::KeyOrderConflict,
            Refusal::GroupConflict(_) => ErrorCode::GroupConflict,
            Refusal::ErasureNotFound => ErrorCode::ErasureNotFound,
            Refusal::KeyNotFound => ErrorCode::KeyNotFound,
            Refusal::QuotaExceeded(excess) => return (*excess).into(),
            Refusal::FlowNotFound(kind, _) => match kind {
                FlowKind::Router => ErrorCode::RouterNotFound,
                FlowKind::Tap => ErrorCode::TapNotFound,
                FlowKind::Detour => ErrorCode::DetourNotFound,
                FlowKind::Proxy => ErrorCode::ProxyNotFound,
                FlowKind::Schedule => ErrorCode::ScheduleNotFound,
                FlowKind::Bridge => ErrorCode::BridgeNotFound,
                FlowKind::Probe => ErrorCode::ProbeNotFound,
                FlowKind::Replay => ErrorCode::ReplayNotFound,
                FlowKind::Replication => ErrorCode::BindingNotFound,
            },
            Refusal::ExchangeNotFound(_) => ErrorCode::ExchangeNotFound,
            Refusal::QueueNotFound(_) => ErrorCode::StreamNotFound,
            Refusal::UnknownExchangeType(_) => ErrorCode::InvalidRequest,
            Refusal::Inequivalent(_) => ErrorCode::DeclarationConflict,
            Refusal::QueueLocked(_) => ErrorCode::QueueLocked,
            Refusal::QueueFull(_) => ErrorCode::QueueFull,
            Refusal::Reserved(_) => ErrorCode::Forbidden,
            Refusal::Disconnected => ErrorCode::Unavailable,
            Refusal::NodeNotFound(_) => ErrorCode::NodeNotFound,
            Refusal::NodeConflict(_) => ErrorCode::NodeConflict,
            Refusal::NotClustered => ErrorCode::NotClustered,
            Refusal::Paused(_) => ErrorCode::Paused,
            Refusal::Throttled(..) => ErrorCode::Throttled,
            Refusal::DetourRejected(..) => ErrorCode::DetourRejected,
            Refusal::NotQuarantined => ErrorCode::NotQuarantined,
            Refusal::MessageNotFound => ErrorCode::MessageNotFound,
            Refusal::ConfigConflict { .. } => ErrorCode::StreamConfigConflict,
            Refusal::Protected(_) => ErrorCode::StreamProtected,
            Refusal::StillDamaged(_) => ErrorCode::StillDamaged,
            Refusal::Replica(_) => ErrorCode::ReplicaReadOnly,
            Refusal::StreamMismatch(_) => ErrorCode::StreamMismatch,
            Refusal::PolicyMismatch(_) => ErrorCode::PolicyMismatch,
            Refusal::Gap { .. } => ErrorCode::Gap,
            Refusal::DuplicateConflict { .. } | Refusal::Diverged(_) => {
                ErrorCode::DuplicateConflict
            }
            Refusal::OffsetConflict { .. } | Refusal::OutOfSequence { .. } => {
                ErrorCode::OffsetConflict
            }
            Refusal::OffsetOutOfRange { .. } => ErrorCode::OffsetOutOfRange,
            Refusal::StreamFull { .. } => ErrorCode::StreamFull,
            Refusal::Fenced { .. } | Refusal::NotAMember | Refusal::StaleEpoch => ErrorCode::Fenced,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<Excess> for Error {
    fn from(excess: Excess) -> Self {
        let (mut error, (scope, holder)) = (
            Self::new(ErrorCode::QuotaExceeded, excess.to_string()),
            excess.holder.kind_and_name(),
        );
        error.0.quota = Some(Box::new(build!(QuotaExcess {
            name: excess.quota.as_str().to_owned(),
            scope: scope.to_owned(),
            holder: holder.to_string(),
            limit: excess.limit,
            used: excess.used,
            requested: excess.requested,
        })));
        error
    }
}

impl From<BrokerError> for Error {
    fn from(error: BrokerError) -> Self {
        let code = match error {
            BrokerError::Store(StoreError::Refused(refusal)) => return refusal.into(),
            BrokerError::Store(StoreError::DiskFull) => ErrorCode::WriteNotAllowed,
            BrokerError::Store(StoreError::OutcomeUnknown(_)) => ErrorCode::OutcomeUnknown,
            BrokerError::Overloaded(_) | BrokerError::NoMemory => ErrorCode::Overloaded,
            BrokerError::Store(
                StoreError::Unavailable(_) | StoreError::Cluster(_) | StoreError::Closed,
            )
            | BrokerError::Restarting(_)
            | BrokerError::Parked(_) => ErrorCode::Unavailable,
        };
        Self::new(code, error.to_string())
    }
}
