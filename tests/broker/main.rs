//! Black-box tests of the real binary, by topic. They need nothing but Rust, on Linux.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cli;
mod conventions;
mod crashes;
mod damage;
mod groups;
mod overload;
mod process;
mod publishing;
mod reading;
mod retention;
mod sdk;
mod seam;
mod streams;
mod supervision;
mod tail;
