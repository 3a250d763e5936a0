//! `Support/Start-LocalCluster.sh`, on ports of its own.

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Api, built, signal};

/// It is stopped when it is dropped.
#[derive(Debug)]
pub struct LocalCluster {
    pub directory: TempDir,
    pub port: u16,
    script: Child,
}

impl LocalCluster {
    pub fn start(args: &[&str]) -> Self {
        // The script listens on 127.0.0.1, so this stays below the ports that the kernel hands out.
        let is_free = |port: &u16| {
            [0, 1, 2, 10, 11, 12, 100]
                .iter()
                .all(|more| TcpListener::bind(("127.0.0.1", port + more)).is_ok())
        };
        let (port, directory) =
            ((10_000 + fastrand::u16(..9000)..).find(is_free).unwrap(), TempDir::new().unwrap());
        let mut script = Command::new("bash")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../Support/Start-LocalCluster.sh"))
            .args(args)
            .env("MQ_BIN", built("mq"))
            .env("STORNAMICS_LOCAL_CLUSTER_DIR", directory.path())
            .env("MQ_LOCAL_CLUSTER_PORT", port.to_string())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let is_running = BufReader::new(script.stdout.as_mut().unwrap())
            .lines()
            .any(|line| line.unwrap().contains("Ctrl-C"));
        let cluster = Self { directory, port, script };
        assert!(is_running, "the script ended");
        cluster
    }

    /// The broker whose port is so far above the first.
    pub fn at(&self, more: u16) -> Api {
        Api::new(format!("http://127.0.0.1:{}", self.port + more))
    }

    pub fn stop(&mut self) -> ExitStatus {
        if self.script.try_wait().unwrap().is_none() {
            signal(self.script.id(), Signal::TERM);
        }
        self.script.wait().unwrap()
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        self.stop();
    }
}
