//! Tenants, principals, their quotas, and the audit logs.

use std::sync::Arc;

use mq_model::{
    AccessCommand, AuditEntry, AuditLog, Author, Catalog, CatalogCommand, PrincipalDef, Reply,
    ShardId, TenantDef,
};
use mq_store::clock;
use tokio::sync::watch;

use super::{Broker, rpc::Rpc};
use crate::{
    Activity, AuditPage, AuditQuery, BrokerError, Counts, Payer, Usage,
    audit::{self, AuditMessage},
    ledger::{Balance, Stored},
};

impl Broker {
    /// Nothing can change the catalog meanwhile, so `look` must be brief and not call the broker.
    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        self.0.core.with_catalog(look)
    }

    /// Says whether something was created. Open requests have been told by the time that this ends.
    pub async fn change_access(
        &self,
        command: AccessCommand,
        by: Author,
    ) -> Result<bool, BrokerError> {
        let outcome = self.change(CatalogCommand::Access(command), by).await;
        self.announce_access_change();
        self.balance().await;
        Ok(outcome?.0 == Reply::Created)
    }

    /// Makes open requests check again that they are allowed.
    pub fn announce_access_change(&self) {
        self.0.access_changes.send_replace(());
    }

    pub fn access_changes(&self) -> watch::Receiver<()> {
        self.0.access_changes.subscribe()
    }

    pub fn payer(&self, tenant: Arc<TenantDef>, principal: Arc<PrincipalDef>) -> Payer {
        self.0.core.ledger.payer(tenant, principal)
    }

    /// What each tenant, or a principal in it, uses of each quota.
    pub fn usage<'a>(
        &self,
        holders: impl IntoIterator<Item = (&'a TenantDef, Option<&'a PrincipalDef>)>,
    ) -> Vec<Usage> {
        let stored = Stored::measure(&self.0.core);
        holders
            .into_iter()
            .map(|(tenant, principal)| self.0.core.usage(&stored, tenant, principal))
            .collect()
    }

    /// If this fails, the next round does it.
    pub(super) async fn balance(&self) {
        let _ = self.0.ledger.ask(0, Balance).await;
    }

    /// Stores an administrative change that is not one to the catalog.
    pub async fn audit(&self, event: AuditEntry) -> Result<(), BrokerError> {
        self.0.audit.ask(event.fields.len(), |answer| AuditMessage::Record(event, answer)).await
    }

    /// Adds to this second's count of traffic or of refusals.
    pub fn tally(&self, log: AuditLog, activity: Activity, counts: Counts) {
        self.0.core.tally.add(log, activity, clock::now(), counts);
    }

    pub(super) async fn flush_audit(&self, all: bool) {
        if let Err(error) = self.0.audit.ask(0, |answer| AuditMessage::Flush { all, answer }).await
        {
            tracing::debug!(%error, "the audit counts could not be stored yet");
        }
    }

    /// It includes what has been counted up to now.
    pub async fn audit_events(&self, query: AuditQuery) -> Result<AuditPage, BrokerError> {
        self.broadcast::<()>(|| Rpc::FlushAudit).await;
        self.flush_audit(true).await;
        self.0.core.catch_up(ShardId::CATALOG).await?;
        self.0.core.on_disk(ShardId::CATALOG, move |shard| audit::read(shard, &query)).await
    }
}
