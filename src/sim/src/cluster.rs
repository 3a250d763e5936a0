//! Brokers on simulated hosts. Each is what `mq serve` runs, on threads of this process.

use std::{
    fs,
    net::Ipv4Addr,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use clap::Parser;
use mq_harness::{
    Api, PATIENCE,
    faults::{Clients, Node, status_if_settled},
};
use mq_server::ServeArgs;
use tokio::sync::oneshot;

use crate::kernel::{self, Crash, HostId, MILLISECOND, with};

const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Set once a wait has lasted for a quarter of its patience. Scenarios then hold back no more nodes.
pub static NEEDS_QUIET: AtomicBool = AtomicBool::new(false);

/// Through the switch that `mq_store::faults` has for it, which this gives.
pub fn stall_apply(node: &str, shard: u32) -> String {
    let directory = format!("/outside/faults/{node}/stall-apply");
    let switch = format!("{directory}/{shard}");
    fs::create_dir_all(&directory).and_then(|()| fs::write(&switch, "")).expect("it needs no room");
    switch
}

pub struct Broker {
    pub node: Node,
    pub host: HostId,
    address: Ipv4Addr,
    /// The host's count of crashes when it was started, and its SIGTERM.
    process: Option<(u64, Option<oneshot::Sender<()>>)>,
}

impl Broker {
    fn new(name: &str, number: u16, api: &Api) -> Self {
        let (address, mut api) =
            (Ipv4Addr::from_bits(0x7f01_0001 + u32::from(number)), api.clone());
        api.url = format!("http://{address}:9101");
        let node = Node { name: name.to_owned(), api, data_dir: format!("/{name}/data").into() };
        Self { node, host: with(|it| it.add_host(name, address)), address, process: None }
    }

    pub fn is_running(&self) -> bool {
        let crashes = with(|it| it.hosts[self.host].crashes);
        self.process.as_ref().is_some_and(|(at_start, _)| *at_start == crashes)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_running() && matches!(self.process, Some((_, None)))
    }

    pub fn cluster_address(&self) -> String {
        format!("{}:9111", self.address)
    }

    fn start(&mut self, more: &[String]) {
        let flags = [
            "serve".to_owned(),
            format!("--node-id={}", self.node.name),
            format!("--listen={}:9101", self.address),
            format!("--data-dir={}", self.node.data_dir.display()),
        ];
        let args = ServeArgs::parse_from(flags.iter().chain(more));
        let (host, (terminate, terminated)) = (self.host, oneshot::channel());
        let crashes = with(|kernel| {
            kernel.power_on(host);
            kernel.hosts[host].crashes
        });
        self.process = Some((crashes, Some(terminate)));
        kernel::on_host(host, || {
            std::thread::spawn(move || {
                match mq_server::serve_until(args, Box::pin(async { drop(terminated.await) })) {
                    Ok(()) => eprintln!("it has exited"),
                    Err(error) => eprintln!("it has failed: {error}"),
                }
                with(|kernel| kernel.crash(host, Crash::Process));
            })
        });
    }

    pub fn terminate(&mut self) {
        self.process.as_mut().and_then(|(_, terminate)| terminate.take());
    }

    pub fn crash(&self, how: Crash) {
        with(|kernel| kernel.crash(self.host, how));
    }
}

/// It derefs to its nodes.
pub struct Cluster {
    brokers: Vec<Broker>,
    other_site: Broker,
    named: u16,
    data_shards: u8,
}

impl Deref for Cluster {
    type Target = Vec<Broker>;

    fn deref(&self) -> &Vec<Broker> {
        &self.brokers
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Vec<Broker> {
        &mut self.brokers
    }
}

impl Cluster {
    pub fn start(nodes: u8, data_shards: u8) -> Self {
        let mut other_site = Broker::new("site", 0, &Api::new(String::new()));
        other_site.start(&["--site=other".into(), "--data-shards=1".into()]);
        fs::create_dir("/outside/archive").expect("the disk is empty");
        let mut cluster = Self { brokers: Vec::new(), other_site, named: 0, data_shards };
        (0..nodes).for_each(|_| cluster.add_stopped());
        cluster.settle();
        cluster
    }

    pub fn add_stopped(&mut self) {
        let name = format!("n{}", self.named);
        self.named += 1;
        let broker = Broker::new(&name, self.named, &self.other_site.node.api);
        with(|it| {
            it.hosts[broker.host].distance = if it.rng.u8(..4) == 0 { 3 * MILLISECOND } else { 0 }
        });
        self.brokers.push(broker);
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.iter().map(|it| it.node.clone()).collect()
    }

    /// One node that no fault strikes, for site replication.
    pub fn other_site(&self) -> Api {
        self.other_site.node.api.clone()
    }

    /// Starts the nodes that are not running, as a service manager would.
    pub fn start_stopped(&mut self) {
        let peers = Vec::from_iter(self.iter().map(Broker::cluster_address)).join(",");
        let data_shards = self.data_shards;
        for broker in self.iter_mut().filter(|it| !it.is_running()) {
            broker.start(&[
                format!("--cluster-listen={}", broker.cluster_address()),
                format!("--amqp-listen={}:5672", broker.address),
                format!("--kafka-listen={}:9092", broker.address),
                "--kafka-group-delay=0s".into(),
                format!("--peers={peers}"),
                format!("--data-shards={data_shards}"),
                "--archive=/outside/archive".into(),
                "--scrub-interval=2s".into(),
                "--heal-after=8s".into(),
                "--webhook-allow=127.0.0.1".into(),
                "--mqtt-allow=127.0.0.1".into(),
                // So that message ids and sequences are moved to disk.
                "--dedup-entries=20".into(),
            ]);
        }
    }

    /// Waits until every node is up and every replica whole.
    pub fn settle(&mut self) {
        self.wait_until("settle", status_if_settled);
    }

    pub fn await_progress(&mut self, clients: &Clients) {
        let has_progressed = clients.progress_check(1);
        self.wait_until("take and deliver records", |_| has_progressed().then_some(()));
    }

    /// Waits until no node has anything to say against another, such as that it needs a relay.
    pub fn calm_down(&mut self) {
        let is_calm = |node: &Node| {
            node.try_get("/v1/cluster").is_some_and(|it| !it.to_string().contains("problem"))
        };
        self.wait_until("calm down", |nodes| nodes.iter().all(is_calm).then_some(()));
    }

    /// Keeps a node down until the others have all its replicas.
    pub fn settle_without(&mut self, index: usize) {
        let down = self.remove(index);
        down.crash(Crash::Process);
        self.wait_until("heal", |nodes| {
            let status = nodes[0].try_get("/v1/cluster")?;
            (status["settled"] == true).then_some(()).filter(|()| {
                !status["shards"].to_string().contains(&format!("\"{}\"", down.node.name))
            })
        });
        self.insert(index, down);
    }

    #[track_caller]
    fn wait_until<T>(&mut self, what: &str, look: impl Fn(&[Node]) -> Option<T>) {
        let started = Instant::now();
        loop {
            self.start_stopped();
            std::thread::sleep(LOOK_AGAIN);
            if look(&self.nodes()).is_some() {
                return NEEDS_QUIET.store(false, Relaxed);
            }
            NEEDS_QUIET.store(started.elapsed() > PATIENCE / 4, Relaxed);
            if started.elapsed() > PATIENCE {
                self.print_status();
                panic!("the cluster does not {what}, although the faults have ended");
            }
        }
    }

    fn print_status(&self) {
        for Node { api, .. } in self.nodes() {
            for path in ["/v1/cluster", "/ready"] {
                let answer = api.try_send(api.request("GET", path));
                eprintln!(
                    "{}{path}: {}",
                    api.url,
                    answer.map_or_else(|it| it.to_string(), |it| it.text)
                );
            }
        }
    }
}
