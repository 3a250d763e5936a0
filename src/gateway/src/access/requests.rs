//! Charging a request to its caller, and recording one that is refused.

use std::time::Duration;

use mq_actors::{Activity, Counts};
use mq_api::ErrorDetail;
use mq_model::{AuditLog, Quota};

use super::{Caller, Kind, Need, caller::Claim, freshness};
use crate::Error;

/// A caller that hammers on its quota gets each refusal this late, which leaves the cores to others.
const HAMMERING_DELAY: Duration = Duration::from_millis(100);
const REQUEST: [(Quota, u64); 1] = [(Quota::Requests, 1)];

fn quota_of(error: &ErrorDetail) -> Option<Quota> {
    let name = &error.quota.as_ref()?.name;
    Quota::ALL.into_iter().find(|quota| quota.as_str() == name)
}

impl Claim {
    pub(crate) fn note_refusal(&self, activity: Activity, error: &ErrorDetail) {
        let (outcome, code) = match quota_of(error) {
            Some(quota) => ("quota_exceeded", quota.as_str()),
            None if matches!(error.code.status(), 401 | 403) => ("denied", error.code.as_str()),
            None if matches!(self.policy.kind, Kind::Definition | Kind::Operation) => {
                ("failed", error.code.as_str())
            }
            None => return,
        };
        self.tally_refusal(Activity { outcome, code: Some(code), ..activity });
    }

    fn tally_refusal(&self, activity: Activity) {
        let counts = Counts { requests: 1, ..Counts::default() };
        self.gateway.broker.audit().tally(AuditLog::Refusals, activity, counts);
    }
}

impl Caller {
    /// In a cluster, waits until this node has the records and cursors that the request needs.
    pub async fn catch_up(&self) -> Result<(), Error> {
        match self.gateway.broker.is_clustered() {
            true => Box::pin(freshness::of_records(self)).await,
            false => Ok(()),
        }
    }

    /// No quota may lock out those who could raise it.
    fn is_free(&self) -> bool {
        self.principal().is_broker_admin()
            && (matches!(self.policy.need, Need::Admin | Need::BrokerAdmin)
                || self.policy.action.starts_with("control."))
    }

    /// Charges a request and its connection, or refuses it.
    pub fn admit_request(&self) -> Result<(), Error> {
        if self.is_free() {
            return Ok(());
        }
        Ok(self.connection.admit(self.payer()).and_then(|()| self.payer().admit(&REQUEST))?)
    }

    /// Charges a request and its connection, for a client that is slowed rather than refused.
    pub async fn await_turn(&self) -> Result<(), Error> {
        self.connection.admit(self.payer()).map_err(|refusal| self.refused(refusal))?;
        let debt = self.debt(&[Quota::Requests]).map_err(|refusal| self.refused(refusal))?;
        self.payer().charge((Quota::Requests, 1));
        if let Some((debt, quota)) = debt {
            self.note_throttle(quota);
            self.connection.stopping.run_until_cancelled(tokio::time::sleep(debt)).await;
        }
        Ok(())
    }

    /// Records the failure of a request that has been to [`Self::admit_request`].
    /// One that a quota has refused costs nothing.
    pub async fn fail_request(&self, error: &ErrorDetail) {
        self.note_refusal(self.own_activity(), error);
        let Some(quota) = quota_of(error) else { return };
        if !self.is_free() && !matches!(quota, Quota::Requests | Quota::Connections) {
            self.payer().release(0, &REQUEST);
        }
        if self.payer().note_rejection(quota) {
            tokio::time::sleep(HAMMERING_DELAY).await;
        }
    }

    /// Records the refusal of a part of a request.
    pub fn refused(&self, error: impl Into<Error>) -> Error {
        let error = error.into();
        self.note_refusal(self.own_activity(), &error.0);
        quota_of(&error.0).map(|quota| self.payer().note_rejection(quota));
        error
    }

    fn note_throttle(&self, quota: Quota) {
        self.payer().note_rejection(quota);
        let code = Some(quota.as_str());
        self.tally_refusal(Activity { outcome: "quota_exceeded", code, ..self.own_activity() });
    }

    /// How long its client should send nothing. That is recorded as a quota's rejection.
    pub fn throttle(&self, rates: &[Quota]) -> Duration {
        let debt = self.debt(rates).ok().flatten();
        debt.inspect(|(_, quota)| self.note_throttle(*quota))
            .map_or(Duration::ZERO, |(debt, _)| debt)
    }
}
