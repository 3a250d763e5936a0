//! A flow or a push runs only while its maker has the grants to define it again.

use super::{Catalog, FlowDef, FlowKind, Push, Role, Routes};
use crate::{Action, Name, PrincipalId, StreamName};

/// The grants that a flow's maker needs.
pub fn grants_for<'a>(routes: &'a Routes, role: &'a Role) -> Vec<(Action, &'a Name)> {
    let source = &routes.source;
    let mut needed = vec![(Action::Manage, source)];
    match role {
        Role::Probe(it) => {
            needed.extend([(Action::Publish, source), (Action::Consume, &it.test.expect_stream)])
        }
        Role::Schedule(_) => needed.push((Action::Publish, source)),
        Role::Bridge(it) if !it.sends() => needed.push((Action::Publish, source)),
        Role::Detour(_) => needed.extend([(Action::Consume, source), (Action::Publish, source)]),
        Role::Proxy(it) => needed.extend([
            (Action::Consume, source),
            (Action::Manage, &it.reply_stream),
            (Action::Consume, &it.reply_stream),
        ]),
        _ => needed.push((Action::Consume, source)),
    }
    needed.extend(routes.destinations().map(|it| (Action::Publish, it)));
    needed
}

impl Push {
    /// What its maker needs on the stream.
    pub const GRANTS: [Action; 2] = [Action::Manage, Action::Consume];
}

impl Catalog {
    /// Why a flow may not run, if its maker could no longer define it.
    pub fn lack_of_grant(&self, def: &FlowDef) -> Option<String> {
        let tenant = (def.kind() != FlowKind::Replication).then_some(&def.tenant);
        self.lack_of(def.maker, tenant, grants_for(&def.routes, &def.role))
    }

    pub fn lack_of_push_grant(&self, push: &Push, stream: &StreamName) -> Option<String> {
        self.lack_of(
            push.maker,
            Some(&stream.tenant),
            Push::GRANTS.map(|it| (it, &stream.name)).into(),
        )
    }

    /// Without a tenant, the maker must administer the broker.
    fn lack_of(
        &self,
        maker: PrincipalId,
        tenant: Option<&Name>,
        needed: Vec<(Action, &Name)>,
    ) -> Option<String> {
        let cure = "give that back, or define it again as someone who has its grants";
        let maker = match self.principal_by_id(maker) {
            _ if maker == PrincipalId::BUILT_IN => return None,
            Some(maker) => maker,
            None => {
                return Some(
                    "the principal that defined it has been deleted; define it again".into(),
                );
            }
        };
        if !maker.is_broker_admin() && tenant != Some(&maker.tenant) {
            return Some(format!(
                "its maker, '{}', no longer administers the broker; {cure}",
                maker.name
            ));
        }
        let (action, stream) =
            needed.into_iter().find(|(action, stream)| !maker.may(&[*action], stream.as_str()))?;
        Some(format!(
            "its maker, '{}', no longer has {} on '{stream}'; {cure}",
            maker.name,
            action.as_str()
        ))
    }
}
