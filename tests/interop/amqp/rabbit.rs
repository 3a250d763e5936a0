//! A real RabbitMQ.

use std::{
    fs::File,
    net::{SocketAddr, TcpListener},
    process::{Child, Command},
};

use mq_harness::{
    amqp::{Amqp, Login},
    eventually, run, signal,
};
use rustix::process::Signal;
use tempfile::TempDir;

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/Support/Run-RabbitMQ.sh");

pub struct Rabbit {
    pub address: SocketAddr,
    pub home: TempDir,
    process: Child,
}

impl Rabbit {
    pub fn start(plugin: &str) -> Self {
        let (home, address) = (
            TempDir::new().unwrap(),
            TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(),
        );
        let mut command = Command::new("bash");
        command
            .args([SCRIPT, "serve"])
            .arg(home.path())
            .args([&address.port().to_string(), plugin]);
        let process =
            command.stdout(File::create(home.path().join("log")).unwrap()).spawn().unwrap();
        let rabbit = Self { address, home, process };
        eventually("RabbitMQ serves", || Amqp::connect(address, Login::default()).is_ok());
        rabbit
    }

    pub fn amqp(&self) -> Amqp {
        Amqp::connect(self.address, Login::default()).unwrap()
    }

    /// `rabbitmqctl`.
    pub fn control(&self, args: &[&str]) -> String {
        run(Command::new("bash").args([SCRIPT, "ctl"]).arg(self.home.path()).args(args), b"").text()
    }
}

impl Drop for Rabbit {
    fn drop(&mut self) {
        signal(self.process.id(), Signal::TERM);
        let _ = self.process.wait();
    }
}
