//! Who may see, define and delete flows.

use std::sync::Arc;

use mq_api::ErrorCode;
use mq_model::{FlowDef, FlowKind, Name, NewFlow, Role, Routes, grants_for};
use serde::Serialize;

use crate::{Caller, Error};

/// The message leaves out the stream's name, since the caller has no grant on it.
fn on_forbidden_stream(def: &FlowDef) -> Error {
    Error::new(
        ErrorCode::Forbidden,
        format!(
            "{} is on a stream that this principal may not manage; ask an administrator",
            def.target()
        ),
    )
}

impl Caller {
    /// Refused unless the caller's grants cover the flow's source.
    pub fn flow(&self, kind: FlowKind, name: &Name) -> Result<Arc<FlowDef>, Error> {
        let def = self.broker().flows().get(self.tenant(), kind, name)?;
        if self.covers(&def.routes.source) { Ok(def) } else { Err(on_forbidden_stream(&def)) }
    }

    /// Up to `count` of the flows whose source its grants cover, by name from just after `after`.
    pub fn flows(&self, kind: FlowKind, after: Option<&Name>, count: usize) -> Vec<Arc<FlowDef>> {
        self.broker().with_catalog(|catalog| {
            let all = catalog.flows_of(self.tenant(), kind);
            let shown = all.filter(|it| self.covers(&it.routes.source) && Some(&it.name) > after);
            shown.take(count).cloned().collect()
        })
    }

    /// Whoever defines a flow needs the grants to do by hand all that the flow does.
    pub fn authorize_flow(&self, name: &Name, routes: &Routes, role: &Role) -> Result<(), Error> {
        match self.broker().flows().get(self.tenant(), role.kind(), name) {
            Ok(existing) if !self.covers(&existing.routes.source) => {
                Err(on_forbidden_stream(&existing))
            }
            _ => grants_for(routes, role)
                .into_iter()
                .try_for_each(|(action, stream)| self.require(action, stream)),
        }
    }

    /// Creates or updates a flow. Says whether it was created.
    pub async fn put_flow(
        &self,
        new: NewFlow,
        detail: &impl Serialize,
    ) -> Result<(bool, Arc<FlowDef>), Error> {
        debug_assert_eq!((&new.tenant, new.maker), (self.tenant(), self.principal().id));
        self.authorize_flow(&new.name, &new.routes, &new.role)?;
        let target = format!("{}:{}", new.role.kind().as_str(), new.name);
        let by = self.author_as((self.policy.action, &target), None, detail);
        Ok(self.broker().flows().put(new, by).await?)
    }

    pub async fn delete_flow(&self, kind: FlowKind, name: &Name) -> Result<(), Error> {
        let def = self.flow(kind, name)?;
        let by = self.author_as((self.policy.action, &def.target()), None, &());
        Ok(self.broker().flows().delete(&def, by).await?)
    }
}
