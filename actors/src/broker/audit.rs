//! The audit logs.

use mq_model::{AuditEntry, AuditLog, ShardId};
use mq_store::clock;

use super::{Broker, rpc::Rpc};
use crate::{
    Activity, AuditPage, AuditQuery, BrokerError, Counts,
    audit::{self, AuditMessage},
};

/// Writes and reads the audit logs.
#[derive(Clone, Copy)]
pub struct Audit<'a> {
    pub(crate) broker: &'a Broker,
}

impl Audit<'_> {
    /// Stores the event of a change outside the catalog. A catalog command carries its own event.
    pub async fn record(self, event: AuditEntry) -> Result<(), BrokerError> {
        self.broker
            .0
            .audit
            .ask(event.fields.len(), |answer| AuditMessage::Record(event, answer))
            .await
    }

    /// Adds to this second's count of traffic or of refusals.
    pub fn tally(self, log: AuditLog, activity: Activity, counts: Counts) {
        self.broker.core().tally.add(log, activity, clock::now(), counts);
    }

    pub(super) async fn flush(self, all: bool) {
        if let Err(error) =
            self.broker.0.audit.ask(0, |answer| AuditMessage::Flush { all, answer }).await
        {
            tracing::debug!(%error, "the audit counts could not be stored yet");
        }
    }

    /// Reads a page of events. All nodes store their pending counts first, so that it includes
    /// them.
    pub async fn events(self, query: AuditQuery) -> Result<AuditPage, BrokerError> {
        self.broker.broadcast::<()>(|| Rpc::FlushAudit).await;
        self.flush(true).await;
        self.broker.core().catch_up(ShardId::CATALOG).await?;
        self.broker.core().on_disk(ShardId::CATALOG, move |shard| audit::read(shard, &query)).await
    }
}
