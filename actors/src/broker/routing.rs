//! Routers and signals.

use std::sync::Arc;

use bytes::Bytes;
use mq_model::{
    Author, CatalogCommand, FlowTotals, Name, Pattern, Refusal, Reply, RouterDef, Routes,
};

use super::Broker;
use crate::{
    BrokerError, Listener,
    router::{RouterActor, RouterMessage},
    supervision::Mailbox,
};

#[derive(Clone, Debug, Default)]
pub struct RouterStatus {
    /// Source records that exist and have not been routed.
    pub lag: u64,
    pub totals: FlowTotals,
    /// Why it is held back, if it is.
    pub obstacle: Option<String>,
}

impl Broker {
    pub fn router(&self, tenant: &Name, name: &Name) -> Result<Arc<RouterDef>, Refusal> {
        self.0.core.with_catalog(|catalog| catalog.router(tenant, name).cloned())
    }

    /// Creates or updates a router, and says whether it was created. Records that are published
    /// after this has ended go by the new rules.
    pub async fn put_router(
        &self,
        tenant: &Name,
        name: &Name,
        routes: Routes,
        starts_at_latest: bool,
        by: Author,
    ) -> Result<(bool, Arc<RouterDef>), BrokerError> {
        let (reply, _) = self
            .change(
                CatalogCommand::PutRouter {
                    tenant: tenant.clone(),
                    name: name.clone(),
                    routes,
                    starts_at_latest,
                },
                by,
            )
            .await?;
        let def = self.router(tenant, name)?;
        self.wake_router(&def);
        // Its answer comes after any work that it began under the old rules.
        let _ = self.router_mailbox(&def).ask(0, RouterMessage::Obstacle).await;
        Ok((reply == Reply::Created, def))
    }

    pub async fn delete_router(
        &self,
        tenant: Name,
        name: Name,
        by: Author,
    ) -> Result<(), BrokerError> {
        let mailbox = self.router_mailbox(&*self.router(&tenant, &name)?);
        self.change(CatalogCommand::DeleteRouter { tenant, name }, by).await?;
        let _ = mailbox.ask(0, RouterMessage::Obstacle).await;
        Ok(())
    }

    pub async fn router_status(&self, def: &RouterDef) -> RouterStatus {
        let obstacle = self
            .router_mailbox(def)
            .ask(0, RouterMessage::Obstacle)
            .await
            .unwrap_or_else(|error| Some(error.to_string()));
        let mut status = RouterStatus { obstacle, ..RouterStatus::default() };
        for place in self
            .stream(&def.stream(&def.routes.source))
            .iter()
            .flat_map(|source| source.partitions())
        {
            let _ = self.0.core.with_partition(place, |source| {
                let Some(cursor) = source.flow(def.id) else { return };
                status.lag +=
                    source.end_offset().since(cursor.next_offset.max(source.first_offset()));
                status.totals.copied += cursor.totals.copied;
                status.totals.unmatched += cursor.totals.unmatched;
                status.totals.lost +=
                    cursor.totals.lost + source.first_offset().since(cursor.next_offset);
            });
        }
        status
    }

    pub(super) fn wake_router(&self, def: &RouterDef) {
        self.router_mailbox(def).tell(RouterMessage::Work(self.clone(), def.id));
    }

    pub(super) fn router_mailbox(&self, def: &RouterDef) -> Arc<Mailbox<RouterActor>> {
        self.0.routers.get(def.id, || format!("router:{}", def.name))
    }

    /// Hands `signal` to those who listen for `subject` now, and gives their number.
    pub fn signal(&self, tenant: &Name, subject: &str, signal: &Bytes) -> usize {
        self.0.signals.send(tenant, subject, signal)
    }

    pub fn listen(&self, tenant: Name, pattern: Pattern) -> Listener {
        self.0.signals.listen(tenant, pattern)
    }
}
