//! Site replication on the wire, and the bindings of the config file.

mod bindings;
mod deletions;
mod jobs;
mod shipment;
mod uplink;

pub use self::{
    bindings::{Configured, adopt_configured, describe, to_binding},
    shipment::from_wire,
    uplink::connect,
};

pub use self::deletions::{answer_to_wire, kind_of};
