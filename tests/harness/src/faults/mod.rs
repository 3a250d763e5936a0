//! The fault harness: clients work on a cluster of real processes while it is mistreated, round
//! after round. Then [`History::check`] compares all that they were told with what each node has.
//!
//! The seed fixes the faults and their victims. How they interleave with the clients is up to the machine.

mod clients;
mod history;
mod nodes;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use fastrand::Rng;
use rustix::process::Signal;

use self::clients::STREAM;
pub use self::{
    clients::{Clients, DEDUP_WINDOW_MS},
    history::{Contents, History, Id, Place},
    nodes::{Node, flip_any_bit, read_every_node, status_if_settled},
};
use crate::{Cluster, eventually, signal};

const PACE: Duration = Duration::from_millis(15);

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
    let clients = Clients::new(&run.cluster.nodes(), PACE);
    clients.work_during(|| {
        let mut deck = Vec::new();
        for round in 0..rounds {
            if deck.is_empty() {
                deck = faults.to_vec();
                run.rng.shuffle(&mut deck);
            }
            clients.await_progress(100);
            run.strike(round, deck.pop().unwrap());
            clients.use_nodes(&run.cluster.nodes());
            run.cluster.settle();
        }
    });
    // Once replicas differ, a consumer may wait for ever for a record that its node lacks.
    let is_sound = !faults.contains(&Fault::Planted);
    if is_sound {
        clients.drain();
    }
    let contents = read_every_node(&run.cluster.nodes(), is_sound);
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
                Fault::FlipBits => {
                    (0..count).for_each(|_| flip_any_bit(&node.data_dir, &mut self.rng))
                }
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
    }
}
