//! Everything that a call can fail with.

use mq_api::{ErrorCode, ErrorDetail, Gap, QuotaExcess};

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker answered with an error.
    #[error("{message} ({code})")]
    #[non_exhaustive]
    Api {
        code: ErrorCode,
        message: String,
        /// With `quota_exceeded`.
        quota: Option<Box<QuotaExcess>>,
    },
    /// No connection could be made, so nothing was sent.
    #[error("cannot reach the broker at {url}: {cause}; check that `mq serve` is running there")]
    #[non_exhaustive]
    Unreachable { url: String, cause: String },
    /// One end did not accept the other's certificate, or does not speak TLS.
    #[error(
        "no TLS connection could be made with {url}: {cause}; check the address, the CA certificates and the client's certificate"
    )]
    #[non_exhaustive]
    Tls { url: String, cause: String },
    /// The request may have arrived, but no answer did.
    #[error("no answer came from {url}, so the request may or may not have taken effect: {cause}")]
    #[non_exhaustive]
    NoAnswer { url: String, cause: String },
    /// Something answered, but not as mq does.
    #[error("{url} did not answer as mq does (status {status}): {cause}")]
    #[non_exhaustive]
    Unexpected { url: String, status: u16, cause: String },
    /// The call was not made, because of one of its arguments.
    #[error("{0}")]
    InvalidArgument(String),
    /// A tail or a consumer had to pass over records. It goes on after them if it is polled again.
    #[error(
        "{} records of partition {} were skipped, because retention removed them, or they are damaged or in quarantine",
        .0.skipped_records, .0.partition
    )]
    Skipped(Gap),
    /// The record was not sent, because an earlier one failed and the producer was told to stop then.
    #[error("not sent, because an earlier record failed")]
    NotSent,
}

impl Error {
    /// The broker's code, if the broker answered.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Api { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Whether the same call may work a little later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Api { quota: Some(quota), .. } => {
                quota.requested <= quota.limit
                    && (quota.name.ends_with("_per_second") || quota.name == "connections")
            }
            Self::Api { code, .. } => matches!(code.status(), 408 | 429 | 503),
            Self::Unreachable { .. } | Self::NoAnswer { .. } => true,
            Self::Unexpected { status, .. } => matches!(status, 502..=504),
            _ => false,
        }
    }

    /// Whether a quota refused it for its size alone, so that a smaller request could be admitted.
    pub(crate) fn is_larger_than_quota(&self) -> bool {
        matches!(self, Self::Api { quota: Some(quota), .. } if quota.requested > quota.limit && quota.limit > 0)
    }

    /// Whether the request may have taken effect although it failed.
    pub fn is_outcome_unknown(&self) -> bool {
        use ErrorCode::{OutcomeUnknown, ProxyTimeout, QueuePersistenceError};
        matches!(self, Self::NoAnswer { .. } | Self::Unexpected { .. })
            || matches!(self.code(), Some(OutcomeUnknown | QueuePersistenceError | ProxyTimeout))
    }
}

impl From<ErrorDetail> for Error {
    fn from(detail: ErrorDetail) -> Self {
        Self::Api { code: detail.code, message: detail.message, quota: detail.quota }
    }
}
