//! What a principal may do. Whatever no grant allows is denied.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Name, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Publish,
    Consume,
    Manage,
    Observe,
    Purge,
    /// Every other action, and the administration of the tenant.
    Admin,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Consume => "consume",
            Self::Manage => "manage",
            Self::Observe => "observe",
            Self::Purge => "purge",
            Self::Admin => "admin",
        }
    }
}

/// The streams, and the subjects of signals, that a grant is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    All,
    Prefix(String),
    Only(Name),
}

impl Scope {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let scope = match text.strip_suffix('*') {
            Some("") => Ok(Self::All),
            Some(prefix) => {
                Name::new("stream", &format!("{prefix}x")).map(|_| Self::Prefix(prefix.to_owned()))
            }
            None => Name::new("stream", text).map(Self::Only),
        };
        scope.map_err(|_| {
            Refusal::Invalid(
                "streams must be one stream's name, a prefix and *, as in orders.*, or * alone"
                    .into(),
            )
        })
    }

    /// A scope has no wildcard before its end, so this also says whether it has all that a pattern matches.
    pub fn covers(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Prefix(prefix) => name.starts_with(prefix),
            Self::Only(only) => only.as_str() == name,
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => formatter.write_str("*"),
            Self::Prefix(prefix) => write!(formatter, "{prefix}*"),
            Self::Only(name) => name.fmt(formatter),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub action: Action,
    pub scope: Scope,
    /// It also shows the metrics of other tenants.
    pub all_tenants: bool,
}

impl Grant {
    pub fn allows(&self, actions: &[Action]) -> bool {
        self.action == Action::Admin || actions.contains(&self.action)
    }

    pub(crate) fn check(&self, tenant: &Name) -> Result<(), Refusal> {
        let is_whole = self.scope == Scope::All;
        let flaw = if self.action == Action::Admin && !is_whole {
            "admin is for a whole tenant; leave streams out, or grant manage"
        } else if self.all_tenants
            && !(self.action == Action::Observe && is_whole && tenant.is_default_tenant())
        {
            "all_tenants is only for observe on *, in the tenant default"
        } else {
            return Ok(());
        };
        Err(Refusal::Invalid(flaw.into()))
    }
}
