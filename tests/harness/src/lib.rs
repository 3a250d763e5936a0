//! Runs the real `mq` binary, and talks to it over real sockets.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod access;
pub mod amqp;
mod api;
mod broker;
mod cluster;
mod command;
pub mod faults;
mod files;
mod flows;
mod hook;
pub mod kafka;
pub mod kafka_transactions;
mod local_cluster;
mod manual;
mod mqtt;
mod queue;
mod server;
mod session;
mod workload;

use std::time::{Duration, Instant};

pub use reqwest::blocking::RequestBuilder;

pub use self::{
    access::{ADMIN_KEY, Authority, Issued},
    api::{Answer, Api, Events, pipeline},
    broker::{Broker, private_address},
    cluster::Cluster,
    command::{Finished, built, mq, run, signal},
    files::{copy_tree, files_in, files_with, flip_bit, tree_bytes},
    hook::{Call, Hook},
    local_cluster::LocalCluster,
    manual::follow_manual,
    mqtt::Mqtt,
    queue::{Queue, payloads_of},
    session::Session,
    workload::Workload,
};

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

/// One field of each element of a JSON array.
#[track_caller]
pub fn column(array: &serde_json::Value, field: &str) -> serde_json::Value {
    array.as_array().unwrap().iter().map(|element| element[field].clone()).collect()
}
