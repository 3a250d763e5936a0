//! Why the broker did not do what was asked.

use mq_model::Refusal;
use mq_store::StoreError;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum BrokerError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{0} has too much work waiting; nothing was stored, so retry after a moment")]
    Overloaded(String),
    #[error(
        "the broker is holding too much for its clients; nothing was changed, so retry after a moment"
    )]
    NoMemory,
    #[error("{0} crashed and is being restarted; nothing was stored, so retry after a moment")]
    Restarting(String),
    #[error(
        "{0} kept crashing and has been parked; see the broker's log, then restart it with `mq cli control restart`"
    )]
    Parked(String),
}

impl From<Refusal> for BrokerError {
    fn from(refusal: Refusal) -> Self {
        Self::Store(refusal.into())
    }
}

impl BrokerError {
    pub fn not_in_force(cause: impl std::fmt::Display) -> Self {
        let text = format!("the change is recorded but not yet in force ({cause})");
        StoreError::OutcomeUnknown(text).into()
    }

    /// Takes the answer of the actor that a change concerns. One that is parked is doing
    /// nothing, but one on a node that is out of reach or behind may go on as before.
    pub(crate) fn check_in_force<T>(answer: Result<T, Self>) -> Result<(), Self> {
        match answer {
            Err(Self::Store(StoreError::Cluster(cause) | StoreError::OutcomeUnknown(cause))) => {
                Err(Self::not_in_force(cause))
            }
            _ => Ok(()),
        }
    }

    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self, Self::Store(StoreError::OutcomeUnknown(_)))
    }

    /// As [`Self::may_pass`], for one that can wait until consumers have brought a stored size below its quota.
    pub fn may_find_room(&self) -> bool {
        self.may_pass()
            || matches!(self, Self::Store(StoreError::Refused(Refusal::QuotaExceeded(it))) if it.requested <= it.limit)
    }

    /// Whether the same publish may be taken later.
    pub fn may_pass(&self) -> bool {
        let Self::Store(StoreError::Refused(refusal)) = self else { return true };
        matches!(
            refusal,
            Refusal::Paused(_)
                | Refusal::Throttled(..)
                | Refusal::StreamFull { .. }
                | Refusal::QueueFull(_)
                | Refusal::StreamDeleted
                | Refusal::Repartitioned
                | Refusal::TooFewReplicas(_)
        )
    }

    /// For a request that was accepted and then dropped without an answer.
    pub(crate) fn unanswered() -> Self {
        StoreError::OutcomeUnknown("the component that had the request crashed".into()).into()
    }
}
