//! Tests that need more than Rust: root, loop mounts and other programs. `.ci/interop` runs them.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod amqp;
mod cluster_faults;
mod curl;
mod dashboard;
mod deploy;
mod exactly_once;
mod full_disk;
mod kafka;
mod migration;
mod mosquitto;
mod power_cut;
mod promtool;
mod runbooks;
mod s3;
mod scripts;
mod volume;
mod webhooks;
