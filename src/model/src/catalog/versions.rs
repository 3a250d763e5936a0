//! Each definition has a version, so that a change can be made to depend on what its author saw.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{AccessCommand, Catalog, CatalogCommand, FlowKind, Subject};
use crate::{Name, Refusal, Timestamp};

/// What must hold of a definition for a change to be made. `None` stands for any version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precondition {
    /// It exists, in one of these versions.
    Matches(Option<Vec<u64>>),
    /// It is in none of these versions.
    Differs(Option<Vec<u64>>),
}

/// What a command creates, changes or deletes.
pub(super) enum Definition {
    Tenant(Name),
    /// After its tenant.
    Principal(Name, Name),
    Other(Subject),
}

impl Definition {
    fn describe(&self) -> String {
        match self {
            Self::Tenant(name) => format!("tenant '{name}'"),
            Self::Principal(_, name) => format!("principal '{name}'"),
            Self::Other(Subject::Stream(name)) => format!("stream '{name}'"),
            Self::Other(Subject::Group(_, name)) => format!("group '{name}'"),
            Self::Other(Subject::Subscription(_, name)) => format!("subscription '{name}'"),
            Self::Other(Subject::Flow(_, FlowKind::Replication, name)) => {
                format!("binding '{name}'")
            }
            Self::Other(Subject::Flow(_, kind, name)) => format!("{} '{name}'", kind.as_str()),
        }
    }
}

impl CatalogCommand {
    pub(super) fn definition(&self) -> Option<Definition> {
        use AccessCommand::{DeletePrincipal, DeleteTenant, PutPrincipal, PutTenant};
        Some(Definition::Other(match self {
            Self::PutStream { name, .. }
            | Self::PatchStream { name, .. }
            | Self::DeleteStream { name } => Subject::Stream(name.clone()),
            Self::PutGroup { stream, group, .. } | Self::DeleteGroup { stream, group } => {
                Subject::Group(stream.clone(), group.clone())
            }
            Self::PutSubscription { stream, name, .. }
            | Self::DeleteSubscription { stream, name } => {
                Subject::Subscription(stream.clone(), name.clone())
            }
            Self::PutFlow(it) => Subject::Flow(it.tenant.clone(), it.role.kind(), it.name.clone()),
            Self::DeleteFlow { tenant, kind, name } => {
                Subject::Flow(tenant.clone(), *kind, name.clone())
            }
            Self::Access(PutTenant { name, .. } | DeleteTenant { name }) => {
                return Some(Definition::Tenant(name.clone()));
            }
            Self::Access(PutPrincipal { tenant, name, .. } | DeletePrincipal { tenant, name }) => {
                return Some(Definition::Principal(tenant.clone(), name.clone()));
            }
            _ => return None,
        }))
    }
}

impl Catalog {
    /// `None` if it does not exist.
    pub(super) fn version_of(&self, definition: &Definition) -> Option<u64> {
        let id = |name| self.stream(name).map(|it| it.id);
        match definition {
            Definition::Tenant(name) => self.tenant(name).map(|it| it.version),
            Definition::Principal(tenant, name) => {
                self.principal(tenant, name).map(|it| it.version)
            }
            Definition::Other(Subject::Stream(name)) => self.stream(name).map(|it| it.version),
            Definition::Other(Subject::Group(stream, name)) => {
                id(stream).and_then(|id| self.group(id, name)).map(|it| it.version)
            }
            Definition::Other(Subject::Subscription(stream, name)) => {
                id(stream).and_then(|id| self.subscription(id, name)).map(|it| it.version)
            }
            Definition::Other(Subject::Flow(tenant, kind, name)) => {
                self.flow(tenant, *kind, name).map(|it| it.version)
            }
        }
        .ok()
    }

    pub fn check_preconditions(
        &self,
        command: &CatalogCommand,
        preconditions: &[Precondition],
    ) -> Result<(), Refusal> {
        let definition = preconditions.first().and_then(|_| command.definition());
        definition.map_or(Ok(()), |it| self.check_version(&it, preconditions))
    }

    /// For a request that has more to do before the command that they are about.
    pub fn check_preconditions_of(
        &self,
        subject: Subject,
        preconditions: &[Precondition],
    ) -> Result<(), Refusal> {
        self.check_version(&Definition::Other(subject), preconditions)
    }

    fn check_version(
        &self,
        definition: &Definition,
        preconditions: &[Precondition],
    ) -> Result<(), Refusal> {
        let version = self.version_of(definition);
        let is_among = |versions: &Option<Vec<u64>>| {
            version.is_some_and(|own| versions.as_ref().is_none_or(|it| it.contains(&own)))
        };
        let flaw = preconditions.iter().find_map(|it| match it {
            Precondition::Matches(_) if version.is_none() => {
                Some("does not exist any more; look again, or create it")
            }
            Precondition::Matches(versions) if !is_among(versions) => {
                Some("has been changed since you read it; look again, and repeat your change")
            }
            Precondition::Differs(versions) if is_among(versions) => {
                Some("exists already; choose another name, or update it")
            }
            _ => None,
        });
        flaw.map_or(Ok(()), |flaw| {
            Err(Refusal::PreconditionFailed(format!("{} {flaw}", definition.describe())))
        })
    }

    /// Versions follow the time, so that one that is made again does not repeat them, and so that
    /// they tell a tenant nothing of the others.
    pub(super) fn raise_version(
        &mut self,
        definition: &Definition,
        before: Option<u64>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let version = now.0.max(0).cast_unsigned().max(before.unwrap_or(0) + 1);
        fn copy<T: Clone>(def: &Arc<T>, change: impl FnOnce(&mut T)) -> T {
            let mut def = T::clone(def);
            change(&mut def);
            def
        }
        match definition {
            Definition::Tenant(name) => {
                self.set_tenant(copy(self.tenant(name)?, |it| it.version = version))
            }
            Definition::Principal(tenant, name) => {
                self.set_principal(copy(self.principal(tenant, name)?, |it| it.version = version))
            }
            Definition::Other(Subject::Stream(name)) => {
                self.set_stream(copy(self.stream(name)?, |it| it.version = version))
            }
            Definition::Other(Subject::Group(stream, name)) => {
                let id = self.stream(stream)?.id;
                self.set_group(id, super::GroupDef { version, ..self.group(id, name)?.clone() })
            }
            Definition::Other(Subject::Subscription(stream, name)) => {
                let id = self.stream(stream)?.id;
                let def = copy(self.subscription(id, name)?, |it| it.version = version);
                self.set_subscription(id, def)
            }
            Definition::Other(Subject::Flow(tenant, kind, name)) => {
                self.set_flow(copy(self.flow(tenant, *kind, name)?, |it| it.version = version))
            }
        }
        Ok(())
    }
}
