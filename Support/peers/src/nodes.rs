//! Starts the processes of a cluster on loopback.

use std::{
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
};

use anyhow::{Context, Result};
use mq_client::Client;

use crate::wait_until;

pub struct Node {
    pub name: String,
    pub address: String,
    pub command: Command,
    pub process: Child,
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

impl Node {
    pub fn kill(&mut self) -> Result<()> {
        Ok(self.process.kill().and_then(|()| self.process.wait()).map(drop)?)
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let ticks = stat
            .rsplit(") ")
            .next()
            .unwrap_or_default()
            .split(' ')
            .skip(11)
            .take(2)
            .map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
    }
}

/// Its port is below those that the kernel gives to connections, so it stays free while its node is down.
fn free_address() -> Result<String> {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    std::iter::repeat_with(|| NEXT_PORT.fetch_add(1, Ordering::Relaxed))
        .take_while(|port| *port < 30_000)
        .map(|port| format!("127.0.0.1:{port}"))
        .find(|address| TcpListener::bind(address).is_ok())
        .context("no port is free")
}

/// `command` is given a node's name, its address for clients, that for the nodes, and all of those.
pub fn start(
    count: usize,
    command: impl Fn(&str, &str, &str, &[String]) -> Command,
) -> Result<Vec<Node>> {
    let addresses = (0..2 * count).map(|_| free_address()).collect::<Result<Vec<_>>>()?;
    let start = |number: usize| {
        let (name, address) = (format!("n{number}"), addresses[number].clone());
        let mut command = command(&name, &address, &addresses[count + number], &addresses[count..]);
        Ok(Node {
            process: command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?,
            name,
            address,
            command,
        })
    };
    (0..count).map(start).collect()
}

pub fn start_mq(mq: &Path, data: &Path, count: usize) -> Result<Vec<Node>> {
    start(count, |name, address, own, all| {
        let mut command = Command::new(mq);
        command.args(["serve", "--node-id", name, "--listen", address, "--cluster-listen", own]);
        command.args(["--peers", &all.join(","), "--data-dir"]).arg(data.join(name));
        command
    })
}

/// Waits until each shard is whole and has the leader that it will keep. Gives the sum of their terms.
pub async fn settle(client: &Client, nodes: usize) -> Result<u64> {
    let is_calm = async || {
        Ok(client.cluster().await.is_ok_and(|it| {
            it.settled
                && it.nodes.len() == nodes
                && it.shards.iter().all(|shard| shard.leader == shard.preferred_leader)
        }))
    };
    if let Err(late) = wait_until("mq has settled", is_calm).await {
        return Err(late.context(format!("the cluster is {:?}", client.cluster().await)));
    }
    Ok(client.cluster().await?.shards.iter().map(|it| it.term).sum())
}

/// As the SDK takes them.
pub fn addresses(nodes: &[Node]) -> String {
    Vec::from_iter(nodes.iter().map(|it| &*it.address)).join(",")
}
