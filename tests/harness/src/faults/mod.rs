//! The fault harness: clients work on a cluster of real processes while it is mistreated, round
//! after round. Then [`History::check`] compares all that they were told with what each node has.
//!
//! The seed fixes the faults and their victims. How they interleave with the clients is up to the machine.

mod clients;
mod history;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::json;

use self::clients::{Clients, PARTITIONS, SIDES, STREAM, TABLE};
pub use self::history::{Contents, History, Id, Place};
use crate::{Broker, Cluster, eventually, files_in, flip_bit, signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillAll,
    Terminate,
    Pause,
    Isolate,
    /// It hears the others, and they don't hear it.
    Mute,
    Deafen,
    CutPair,
    FlipBits,
    Wipe,
    AddOrRemove,
    PowerCut,
    PowerCutAll,
    /// Not a fault but a bug: one node skips a committed batch of the writers' stream.
    Planted,
}

impl Fault {
    /// Those that need no [`Disks`].
    pub const PLAIN: [Self; 11] = [
        Self::Kill,
        Self::KillAll,
        Self::Terminate,
        Self::Pause,
        Self::Isolate,
        Self::Mute,
        Self::Deafen,
        Self::CutPair,
        Self::FlipBits,
        Self::Wipe,
        Self::AddOrRemove,
    ];
}

/// Volumes that can lose what was not synced.
pub trait Disks {
    fn new_directory(&mut self) -> PathBuf;
    /// Gives what a power cut would leave of `directory`, in its place.
    fn after_power_cut(&mut self, directory: &Path) -> PathBuf;
}

pub struct Run<'a> {
    cluster: Cluster,
    rng: Rng,
    disks: Option<&'a mut dyn Disks>,
}

/// Has the faults strike in shuffled order, each as often as the others, for `rounds` rounds.
pub fn run(
    seed: u64,
    rounds: usize,
    faults: &[Fault],
    disks: Option<&mut dyn Disks>,
) -> (History, Contents) {
    let mut run = Run {
        cluster: Cluster::stopped(
            0,
            &["--data-shards=3", "--scrub-interval=1s", "--min-free-bytes=1MiB"],
        ),
        rng: Rng::with_seed(seed),
        disks: disks.map(|it| it as _),
    };
    (0..3).for_each(|_| run.add_node());
    run.cluster.launch();
    let clients = Clients::new(&run.cluster);
    clients.work_during(|| {
        let mut deck = Vec::new();
        for round in 0..rounds {
            if deck.is_empty() {
                deck = faults.to_vec();
                run.rng.shuffle(&mut deck);
            }
            clients.await_progress();
            run.strike(round, deck.pop().unwrap());
            clients.use_nodes(&run.cluster);
            run.cluster.settle();
        }
    });
    clients.drain();
    let contents = run.read_every_node(!faults.contains(&Fault::Planted));
    (clients.into_history(), contents)
}

impl Run<'_> {
    fn add_node(&mut self) {
        let node = self.cluster.add_stopped();
        node.data_dir =
            self.disks.as_mut().map_or(node.data_dir.clone(), |disks| disks.new_directory());
    }

    fn strike(&mut self, round: usize, fault: Fault) {
        let (cluster, count) = (&mut self.cluster, self.rng.usize(1..4));
        let (nodes, any) = (cluster.len(), self.rng.usize(..cluster.len()));
        let other = (any + self.rng.usize(1..nodes)) % nodes;
        // Some end before an election could, and some after proposals have been given up.
        let length = Duration::from_millis([100, 700, 2500, 4500][self.rng.usize(..4)]);
        eprintln!(
            "round {round}: {fault:?} of {} among {nodes}, for {length:?}",
            cluster[any].name()
        );
        let victims = if matches!(fault, Fault::KillAll | Fault::PowerCutAll) {
            0..nodes
        } else {
            any..any + 1
        };
        match fault {
            Fault::Kill
            | Fault::KillAll
            | Fault::FlipBits
            | Fault::Wipe
            | Fault::PowerCut
            | Fault::PowerCutAll => {
                cluster[victims.clone()].iter().for_each(|node| signal(node.pid(), Signal::KILL));
                cluster[victims.clone()].iter_mut().for_each(|node| _ = node.wait());
            }
            Fault::Terminate => cluster[any].stop(),
            Fault::Pause => signal(cluster[any].pid(), Signal::STOP),
            Fault::Isolate => cluster.isolate(any),
            Fault::Mute => (0..nodes).for_each(|to| cluster.cut(any, to)),
            Fault::Deafen => (0..nodes).for_each(|from| cluster.cut(from, any)),
            Fault::CutPair => [(any, other), (other, any)]
                .into_iter()
                .for_each(|(from, to)| cluster.cut(from, to)),
            Fault::Planted => {
                let stream = cluster[any].get(STREAM).is(200)["id"].take();
                cluster[any].inject(&format!("skip-records/{stream}"), "");
            }
            Fault::AddOrRemove if nodes == 3 || nodes == 4 && count > 1 => self.add_node(),
            Fault::AddOrRemove => {
                let path = format!("/v1/cluster/nodes/{}", cluster[any].name());
                eventually("the node is removed", || {
                    matches!(cluster[other].call("DELETE", &path, "").status, 200 | 404)
                });
                assert!(cluster.remove(any).wait().success());
            }
        }
        for node in self.cluster.iter_mut().filter(|it| !it.is_running()) {
            match fault {
                Fault::FlipBits => (0..count).for_each(|_| flip_any_bit(node, &mut self.rng)),
                Fault::Wipe => fs::remove_dir_all(&node.data_dir).unwrap(),
                Fault::PowerCut | Fault::PowerCutAll => {
                    node.data_dir = self.disks.as_mut().unwrap().after_power_cut(&node.data_dir)
                }
                _ => {}
            }
        }
        // How long a fault lasts is part of the fault.
        std::thread::sleep(if victims.len() > 1 || fault == Fault::AddOrRemove {
            Duration::ZERO
        } else {
            length
        });
        (fault == Fault::Pause).then(|| signal(self.cluster[any].pid(), Signal::CONT));
        self.cluster.heal();
        self.cluster.launch();
        if fault == Fault::AddOrRemove {
            eventually("it is rebalanced", || {
                self.cluster[0].post("/v1/cluster/rebalance", "").status == 200
            });
        }
    }

    /// A node may answer a read with another's bytes, so with `compares_files` those are looked at too.
    fn read_every_node(&self, compares_files: bool) -> Contents {
        let mut contents = Contents::default();
        for node in self.cluster.iter() {
            let read = |stream| {
                let mut records = BTreeMap::new();
                for partition in 0..PARTITIONS {
                    let all = node.read_all(stream, partition).0;
                    records.extend(all.as_array().unwrap().iter().map(clients::identify));
                }
                records
            };
            contents.replicas.push(read(STREAM));
            contents
                .copies
                .push(SIDES.into_iter().flat_map(|side| read(side).into_values()).collect());
            let table = node.read_all(TABLE, 0).0;
            let entries = table.as_array().unwrap().iter().map(|it| clients::identify(it).1);
            contents.tables.push(entries.collect());
            let cursors = node.get(&format!("{STREAM}/groups/g")).is(200)["partitions"].take();
            contents.cursors.push(
                cursors
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it["next_offset"].as_u64().unwrap())
                    .collect(),
            );
        }
        for shard in self.cluster.settle()["shards"]
            .as_array()
            .unwrap()
            .iter()
            .skip(1)
            .filter(|_| compares_files)
        {
            let is_replica = |node: &&Broker| {
                shard["replicas"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|it| it["node_id"] == json!(node.name()))
            };
            let files = |node: &Broker| {
                let paths =
                    files_in(&node.data_dir.join(format!("shards/{}", shard["shard"])), ".seg");
                Vec::from_iter(
                    paths
                        .iter()
                        .map(|path| (path.file_name().unwrap().to_owned(), fs::read(path).ok())),
                )
            };
            eventually(
                &format!("the replicas of shard {} have the same files", shard["shard"]),
                || {
                    let all: Vec<_> = self.cluster.iter().filter(is_replica).map(files).collect();
                    all.len() == 3 && all.iter().all(|it| *it == all[0])
                },
            );
        }
        contents
    }
}

/// In a kind of file that is drawn first, so that the many segments don't crowd out the rest.
fn flip_any_bit(node: &Broker, rng: &mut Rng) {
    let kind = rng
        .choice([
            ".seg", ".seg", ".idx", ".log", ".log", "mirror", "sled/db", "vote", "share", "dedup-",
            "NODE",
        ])
        .unwrap();
    let mut files = files_in(&node.data_dir, kind);
    files.retain(|path| {
        !path.starts_with(node.data_dir.join("former")) && path.metadata().unwrap().len() > 0
    });
    if let Some(path) = rng.choice(files) {
        eprintln!("  a bit flips in {:?}", path.strip_prefix(&node.data_dir).unwrap());
        flip_bit(&path, |bytes| {
            rng.usize(..=bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0))
        });
    }
}
