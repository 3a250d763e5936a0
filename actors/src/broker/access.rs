//! Tenants, principals and their quotas.

use std::sync::Arc;

use mq_model::{AccessCommand, Author, Catalog, CatalogCommand, PrincipalDef, Reply, TenantDef};
use tokio::sync::watch;

use super::Broker;
use crate::{
    BrokerError, Payer, Usage,
    ledger::{Balance, Stored},
};

impl Broker {
    /// Runs `look` under the catalog's lock, so it must be brief and must not call the broker.
    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        self.0.core.with_catalog(look)
    }

    /// Corrects the quota accounts from what is stored. If this fails, the next round does it.
    pub(super) async fn balance(&self) {
        let _ = self.0.ledger.ask(0, Balance).await;
    }
}

/// Tenants, principals and their quota accounts.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub(crate) broker: &'a Broker,
}

impl Access<'_> {
    /// Changes a tenant, a principal or a key, and says whether one was created. Open requests are
    /// told to check their access again before this returns.
    pub async fn change(self, command: AccessCommand, by: Author) -> Result<bool, BrokerError> {
        let outcome = self.broker.change(CatalogCommand::Access(command), by).await;
        self.announce_change();
        self.broker.balance().await;
        Ok(outcome?.0 == Reply::Created)
    }

    /// Makes open requests check again that they are allowed.
    pub fn announce_change(self) {
        self.broker.0.access_changes.send_replace(());
    }

    pub fn changes(self) -> watch::Receiver<()> {
        self.broker.0.access_changes.subscribe()
    }

    pub fn payer(self, tenant: Arc<TenantDef>, principal: Arc<PrincipalDef>) -> Payer {
        self.broker.core().ledger.payer(tenant, principal)
    }

    /// What each tenant, or a principal in it, uses of each quota.
    pub async fn usage(self, holders: Vec<(&TenantDef, Option<&PrincipalDef>)>) -> Vec<Usage> {
        let stored = Stored::measure(self.broker.core()).await;
        holders
            .into_iter()
            .map(|(tenant, principal)| self.broker.core().usage(&stored, tenant, principal))
            .collect()
    }
}
