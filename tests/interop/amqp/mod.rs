//! RabbitMQ's clients and tools, and RabbitMQ itself as the reference. `.ci/interop` installs them.

mod clients;
mod differential;
mod moving_in;
mod operations;
pub mod rabbit;
