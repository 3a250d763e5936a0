//! Several broker processes as one cluster.

use std::{
    fs,
    net::SocketAddr,
    ops::{Deref, DerefMut},
};

use serde_json::Value;

use crate::{
    Api, Authority, Broker, eventually,
    faults::{Node, status_if_settled},
};

impl Broker {
    /// Beside its API, on an address that is its own.
    pub fn cluster_address(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), 9111)
    }

    /// Replaces a flag that is written `--flag=value`.
    pub fn set_flag(&mut self, flag: &str, value: impl ToString) {
        self.args.retain(|arg| !arg.starts_with(&format!("--{flag}=")));
        self.args.push(format!("--{flag}={}", value.to_string()));
    }

    pub fn name(&self) -> &str {
        self.args.iter().find_map(|arg| arg.strip_prefix("--node-id=")).unwrap_or("node-1")
    }

    pub fn trust_nodes_of(&mut self, authority: &Authority) {
        let issued = authority.issue("node", &[&self.address.ip().to_string()]);
        self.give_file("cluster-cert", issued.certificate);
        self.give_file("cluster-key", issued.key);
        self.give_file("cluster-ca", authority.pem());
    }

    pub fn join(&mut self, peers: &[SocketAddr]) {
        self.set_flag("cluster-listen", self.cluster_address());
        if !peers.is_empty() {
            self.set_flag(
                "peers",
                peers.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
            );
        }
    }

    pub(crate) fn keep_company(&mut self, count: usize) {
        self.company = (0..count).map(|_| Self::alone(&[])).collect();
        let (peers, authority) = (
            Vec::from_iter(self.company.iter().chain([&*self]).map(Self::cluster_address)),
            Authority::new("nodes"),
        );
        for other in &mut self.company {
            other.faults.clone_from(&self.faults);
            other.trust_nodes_of(&authority);
        }
        self.trust_nodes_of(&authority);
        self.join(&peers);
        self.inject("follow-only/node-1", "");
        if std::env::var_os("MQ_TEST_REMOTE").is_some() {
            self.inject("use-only-led-replicas", "");
        }
    }

    /// Starts those that are not running, with this one's settings.
    pub(crate) fn launch_company(&mut self) {
        for (number, other) in
            self.company.iter_mut().enumerate().filter(|(_, it)| !it.is_running())
        {
            other
                .args
                .retain(|arg| arg.starts_with("--cluster-c") || arg.starts_with("--cluster-key"));
            other
                .args
                .extend(self.args.iter().filter(|arg| !arg.starts_with("--cluster-")).cloned());
            other.set_flag("node-id", format!("leader-{number}"));
            other.join(&[]);
            other.spawn(other.command());
        }
    }
}

/// It derefs to its nodes, which are named `n0`, `n1` and so on.
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<Broker>,
    args: Vec<String>,
    named: usize,
}

impl Deref for Cluster {
    type Target = Vec<Broker>;

    fn deref(&self) -> &Vec<Broker> {
        &self.nodes
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Vec<Broker> {
        &mut self.nodes
    }
}

impl Cluster {
    pub fn start(count: usize, args: &[&str]) -> Self {
        let mut cluster = Self::stopped(count, args);
        cluster.launch();
        cluster
    }

    pub fn stopped(count: usize, args: &[&str]) -> Self {
        let mut cluster = Self {
            nodes: Vec::new(),
            args: args.iter().map(ToString::to_string).collect(),
            named: 0,
        };
        (0..count).for_each(|_| _ = cluster.add_stopped());
        cluster
    }

    pub fn add_stopped(&mut self) -> &mut Broker {
        let mut node = Broker::alone(&self.args.iter().map(String::as_str).collect::<Vec<_>>());
        node.set_flag("node-id", format!("n{}", self.named));
        self.named += 1;
        self.nodes.push_mut(node)
    }

    /// Starts those that are not running, each with all as its peers.
    pub fn launch(&mut self) {
        let peers: Vec<_> = self.iter().map(Broker::cluster_address).collect();
        let mut started: Vec<_> = self.iter_mut().filter(|it| !it.is_running()).collect();
        for node in &mut started {
            node.join(&peers);
            node.spawn(node.command());
        }
        started.into_iter().for_each(Broker::await_listening);
    }

    /// All addresses, as the SDK and the CLI take them.
    pub fn target(&self) -> String {
        self.iter().map(|it| it.url.as_str()).collect::<Vec<_>>().join(",")
    }

    /// Waits until every node sees all up, and every replica whole and in its place. Gives the status.
    #[track_caller]
    pub fn settle(&self) -> Value {
        let (nodes, mut status) = (self.nodes(), None);
        eventually("the cluster has settled", || {
            status = status_if_settled(&nodes);
            status.is_some()
        });
        status.unwrap()
    }

    pub fn nodes(&self) -> Vec<Node> {
        let node = |it: &Broker| Node {
            name: it.name().to_owned(),
            api: Api::clone(it),
            data_dir: it.data_dir.clone(),
        };
        self.iter().map(node).collect()
    }

    /// Waits until each shard has the leader that it will keep.
    #[track_caller]
    pub fn await_leaders(&self) {
        let is_led = |shard: &Value| shard["leader"] == shard["preferred_leader"];
        eventually("the leaders are spread", || {
            self.iter().all(|node| {
                node.get("/v1/cluster").is(200)["shards"].as_array().unwrap().iter().all(is_led)
            })
        });
    }

    /// The description of the shard that has a stream's first partition, as a running node sees it.
    #[track_caller]
    pub fn shard_of(&self, stream: &str) -> Value {
        let node = self.iter().find(|it| it.is_running()).unwrap();
        let shard = node.get(stream).is(200)["offsets"][0]["shard"].as_u64().unwrap();
        node.get("/v1/cluster").is(200)["shards"][shard as usize].take()
    }

    #[track_caller]
    pub fn leader_of(&self, stream: &str) -> usize {
        let leader = self.shard_of(stream)["leader"].take();
        self.iter().position(|it| leader == it.name()).unwrap()
    }

    /// Nothing that `from` sends reaches `to`, until [`Self::heal`].
    pub fn cut(&self, from: usize, to: usize) {
        self[from].inject(&format!("cut/{}", self[to].cluster_address()), "");
    }

    pub fn isolate(&self, node: usize) {
        for other in (0..self.len()).filter(|other| *other != node) {
            self.cut(node, other);
            self.cut(other, node);
        }
    }

    pub fn heal(&self) {
        self.iter().for_each(|node| drop(fs::remove_dir_all(node.faults.join("cut"))));
    }
}
