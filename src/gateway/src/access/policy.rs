//! What a kind of request needs of its caller.

use mq_model::Action::{self, Purge};

use self::Need::*;

/// Of a list of actions, any one is enough. `admin` always is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    Identity,
    /// A grant that covers the stream or the subject in the path.
    OnPath(&'static [Action]),
    /// A grant on any stream. The route then shows or changes only what the grants cover.
    Somewhere(&'static [Action]),
    /// `admin`. The route then keeps to the caller's tenant, unless that is `default`.
    Admin,
    BrokerAdmin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Look,
    /// It counts what it moves.
    Traffic,
    /// Traffic that can go on for long, and so is ended if it is no longer allowed.
    Waiting,
    /// A change to the catalog, which stores its audit event itself.
    Definition,
    /// Another administrative change.
    Operation,
}

#[derive(Debug)]
pub struct Policy {
    /// Its name in audit events, metrics and spans.
    pub action: &'static str,
    pub kind: Kind,
    pub need: Need,
    /// The request as its protocol names it, such as a method and a path.
    pub route: &'static str,
}

impl Policy {
    /// Whether it removes records for good.
    pub fn destroys(&self) -> bool {
        self.need == OnPath(&[Purge])
    }
}

impl Need {
    pub fn actions(self) -> &'static [Action] {
        match self {
            OnPath(actions) | Somewhere(actions) => actions,
            _ => &[],
        }
    }
}

impl std::fmt::Display for Need {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let actions: Vec<_> = self.actions().iter().map(|action| action.as_str()).collect();
        match self {
            Nothing => formatter.write_str("no credential"),
            Identity => formatter.write_str("a credential"),
            OnPath(_) | Somewhere(_) => write!(formatter, "the grant {}", actions.join(" or ")),
            Admin => formatter.write_str("the grant admin"),
            BrokerAdmin => formatter.write_str("the grant admin in the tenant default"),
        }
    }
}
