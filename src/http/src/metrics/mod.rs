//! Prometheus metrics. Each scrape is put together for its viewer, from figures that are kept anyway.

mod flows;
mod node;
mod page;
mod tenants;
mod transactions;

use mq_actors::Broker;
use mq_model::{Action, Name, PrincipalDef, Scope};

use self::page::Page;
use crate::app::App;

/// What a principal may see.
pub struct Viewer<'a> {
    pub principal: &'a PrincipalDef,
    /// Only this tenant, even if it may see more.
    pub only: Option<&'a Name>,
}

impl Viewer<'_> {
    fn sees_all_tenants(&self) -> bool {
        self.principal.is_broker_admin()
            || self.principal.grants.iter().any(|grant| grant.all_tenants)
    }

    fn sees_stream(&self, tenant: &Name, stream: &Name) -> bool {
        let is_own = *tenant == self.principal.tenant
            && self.principal.may(&[Action::Observe], stream.as_str());
        self.only.is_none_or(|only| only == tenant) && (is_own || self.sees_all_tenants())
    }

    fn sees_tenant(&self, tenant: &Name) -> bool {
        let has_whole = self
            .principal
            .grants
            .iter()
            .any(|it| it.allows(&[Action::Observe]) && it.scope == Scope::All);
        self.only.is_none_or(|only| only == tenant)
            && (has_whole && *tenant == self.principal.tenant || self.sees_all_tenants())
    }
}

/// `limit` bounds how many things of each kind have series. Without `app`, the broker is not serving.
pub async fn render(
    broker: &Broker,
    app: Option<&App>,
    viewer: Viewer<'_>,
    limit: usize,
) -> String {
    let mut page = Page::default();
    if viewer.sees_tenant(&Name::default_tenant()) {
        node::add_storage(&mut page, broker);
        node::add_cluster(&mut page, broker);
        if let Some(app) = app {
            node::add_process(&mut page, app);
            node::add_requests(&mut page, app);
        }
    }
    tenants::add(&mut page, broker, &viewer, limit).await;
    page.finish()
}
