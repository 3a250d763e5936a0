//! Black-box tests of the real binary, by topic. They need nothing but Rust, on Linux.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod access;
mod audit;
mod auth_modes;
mod cli;
mod control;
mod conventions;
mod crashes;
mod damage;
mod dead_letters;
mod definitions;
mod detours;
mod diagnostics;
mod groups;
mod history;
mod metrics;
mod overload;
mod probes;
mod process;
mod proxies;
mod publishing;
mod purges;
mod queue_faults;
mod queue_model;
mod queue_order;
mod quotas;
mod reading;
mod retention;
mod routers;
mod sdk;
mod seam;
mod search;
mod signals;
mod streams;
mod subscriptions;
mod supervision;
mod tail;
mod taps;
mod tracing;
mod walkthrough;
mod workers;
