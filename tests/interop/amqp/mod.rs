//! RabbitMQ's clients and tools, and RabbitMQ itself as the reference. `.ci/interop` installs them.

mod differential;
mod rabbit;
