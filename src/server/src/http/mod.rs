//! HTTP below the routes: connections, their limits, and taking requests apart.

mod budget;
mod extract;
mod front;
mod listener;
mod stall;

pub use self::{
    budget::Budget,
    extract::{
        Body, GroupPath, JsonBody, NoQuery, Query, RouterPath, StreamPath, SubjectPath,
        SubscriptionPath, Tenant,
    },
    front::Front,
    listener::Listener,
};
