//! What ractor leaves to its users: restarts with backoff, and mailboxes that are bounded.

mod address;
mod mailbox;
mod registry;
mod shell;
mod supervisor;

pub use self::mailbox::Component;
pub(crate) use self::{
    address::{Address, Alarm},
    mailbox::{Behavior, Mailbox, Permit},
    registry::Registry,
    supervisor::Supervisor,
};
