//! The faults, and the rounds in which they strike. All of a round's faults end with it.

use std::{sync::atomic::Ordering::Relaxed, thread::sleep, time::Duration};

use clap::ValueEnum;
use fastrand::Rng;
use mq_harness::{eventually, faults::flip_any_bit};

use crate::{
    cluster::{Cluster, NEEDS_QUIET, stall_apply},
    kernel::{Crash, Link, MILLISECOND, OUTSIDE, SECOND, with},
};

/// The catalog comes twice, since all else depends on it.
const SHARDS: [u32; 5] = [0, 0, 1, 2, 3];
/// More would only slow the run.
const MOST_SHARDS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    /// By `kill -9` or a power cut, which may tear the writes that were not synced
    Crash,
    CrashAll,
    CrashDuringSync,
    /// It crashes, starts, and crashes again while it recovers
    CrashTwice,
    /// It stays down until its replicas have been rebuilt on the others
    StayDown,
    Terminate,
    Pause,
    /// Its threads are held up at random
    Starve,
    Isolate,
    /// It hears the others, and they don't hear it
    Mute,
    Deafen,
    CutPair,
    CutOneWay,
    SlowNetwork,
    LosePackets,
    ResetConnections,
    SlowDisk,
    /// Only for one shard, so that it falls behind in that
    SlowShard,
    /// It stores a shard's log, but applies none of it
    StallApply,
    /// The others stall in a shard, and then it crashes, so that the next leader is behind
    Takeover,
    FullDisk,
    StepClock,
    FailSyncs,
    FlipBits,
    Wipe,
    Add,
    Remove,
    Drain,
    AddShard,
    /// Every disk only pretends to sync, and then the power is cut. No broker survives that, so it is used only if it is named
    FakeSyncs,
}

impl Fault {
    /// Whether it takes a replica's data. A cluster of three can stand one of these at a time.
    fn destroys(self) -> bool {
        matches!(
            self,
            Self::StayDown | Self::FailSyncs | Self::FlipBits | Self::Wipe | Self::Remove
        )
    }
}

pub struct Faults {
    rng: Rng,
    kinds: Vec<Fault>,
    /// For each fault, one of these is drawn as the longest that it may last.
    lengths_ms: Vec<u64>,
    /// What has to be done when the round's other faults have ended.
    pending: Vec<(Fault, usize)>,
    /// The files that keep nodes from applying a shard.
    switches: Vec<String>,
}

impl Faults {
    /// Unless `kinds` names some, a seed has about half of them, so that rare combinations come up.
    pub fn new(mut rng: Rng, kinds: &[Fault]) -> Self {
        let mut kinds = kinds.to_vec();
        while kinds.is_empty() {
            kinds.extend(
                Fault::value_variants().iter().filter(|it| **it != Fault::FakeSyncs && rng.bool()),
            );
        }
        // Some end before an election could, and a few outlast every deadline.
        let lengths_ms = match rng.u8(..3) {
            0 => [&[20, 300, 1500, 5000].repeat(6)[..], &[35_000]].concat(),
            _ => vec![20, 300, 1500],
        };
        Self { rng, kinds, lengths_ms, pending: Vec::new(), switches: Vec::new() }
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())]
    }

    pub fn play_round(&mut self, round: usize, cluster: &mut Cluster) {
        let kinds = self.kinds.clone();
        let mut faults = Vec::from_iter((0..self.pick(&[1, 1, 2, 3])).map(|_| self.pick(&kinds)));
        let mut destroys = false;
        faults.retain(|it| !(it.destroys() && std::mem::replace(&mut destroys, true)));
        // Most rounds strike a cluster that is still recovering from the last.
        if destroys || self.rng.u8(..10) == 0 {
            cluster.settle();
        }
        for fault in faults {
            let victim = self.rng.usize(..cluster.len());
            eprintln!("round {round}: {fault:?} of {}", cluster[victim].node.name);
            self.strike(fault, victim, cluster);
            let longest_ms = self.pick(&self.lengths_ms.clone());
            sleep(Duration::from_millis(self.rng.u64(..longest_ms)));
        }
        eprintln!("round {round} ends");
        with(|kernel| {
            kernel.restore_links();
            for host in cluster.iter().map(|it| it.host) {
                kernel.set_paused(host, false);
                let host = &mut kernel.hosts[host];
                host.disk.restore();
                (host.clock_error, host.longest_stall) = (0, 0);
            }
        });
        self.switches.drain(..).for_each(|it| drop(std::fs::remove_file(it)));
        let all = self.pending.clone();
        self.pending.retain(|it| it.0 != Fault::Drain || !all.contains(&(Fault::Remove, it.1)));
        // A drain needs its node to be sound. A removal shifts the later nodes, so it comes last.
        self.pending.sort_by_key(|(fault, _)| match fault {
            Fault::Terminate => 0,
            Fault::FailSyncs => 1,
            Fault::Remove => 3,
            _ => 2,
        });
        for (fault, victim) in std::mem::take(&mut self.pending) {
            self.finish(fault, victim, cluster);
        }
    }

    fn any_shard(&mut self) -> u32 {
        self.pick(&SHARDS)
    }

    fn any_crash(&mut self) -> Crash {
        self.pick(&[Crash::Process, Crash::Power, Crash::TornWrites])
    }

    fn strike(&mut self, fault: Fault, victim: usize, cluster: &mut Cluster) {
        let (host, hosts) =
            (cluster[victim].host, Vec::from_iter(cluster.iter().map(|it| it.host)));
        let other = hosts[(victim + self.rng.usize(1..hosts.len())) % hosts.len()];
        let (sent, received) = (
            Vec::from_iter(hosts.iter().map(|to| (host, *to))),
            Vec::from_iter(hosts.iter().map(|from| (*from, host))),
        );
        let set_links = |links: &[(usize, usize)], link: Link| {
            with(|it| links.iter().for_each(|(from, to)| it.set_link(*from, *to, link.clone())));
        };
        let (both, cut) =
            ([&sent[..], &received].concat(), Link { is_cut: true, ..Link::default() });
        match fault {
            Fault::Crash => cluster[victim].crash(self.any_crash()),
            Fault::StayDown => {
                cluster[victim].crash(self.any_crash());
                self.pending.extend((cluster.len() > 3).then_some((fault, victim)));
            }
            Fault::CrashAll => cluster.iter().for_each(|it| it.crash(self.any_crash())),
            Fault::CrashDuringSync | Fault::CrashTwice => {
                if fault == Fault::CrashTwice {
                    cluster[victim].crash(self.any_crash());
                    cluster.start_stopped();
                }
                let crash = (self.rng.u32(..60), self.any_crash());
                with(|it| it.hosts[host].disk.crash_at_sync = Some(crash));
            }
            Fault::Terminate => {
                cluster[victim].terminate();
                self.pending.push((fault, victim));
            }
            Fault::Pause => with(|it| it.set_paused(host, true)),
            Fault::Starve => {
                let longest = self.pick(&[5, 100, 1000]) * MILLISECOND;
                with(|it| it.hosts[host].longest_stall = longest);
            }
            Fault::Isolate => set_links(&both, cut),
            Fault::Mute => set_links(&sent, cut),
            Fault::Deafen => set_links(&received, cut),
            Fault::CutPair => set_links(&[(host, other), (other, host)], cut),
            Fault::CutOneWay => set_links(&[(host, other)], cut),
            Fault::SlowNetwork => {
                let latency = MILLISECOND..self.pick(&[20, 300, 2000]) * MILLISECOND;
                set_links(
                    &[&both[..], &[(OUTSIDE, host)]].concat(),
                    Link { latency, ..Link::default() },
                );
            }
            Fault::LosePackets => {
                set_links(&both, Link { loss: self.rng.u8(5..60), ..Link::default() })
            }
            Fault::ResetConnections => with(|it| it.reset_connections(host)),
            Fault::SlowDisk | Fault::SlowShard => {
                let shard = format!("/shards/{}/", self.any_shard());
                let files = if fault == Fault::SlowShard { shard } else { String::new() };
                let latency = MILLISECOND..self.pick(&[50, 1000, 8000]) * MILLISECOND;
                with(|it| it.hosts[host].disk.slow_files = Some((files, latency)));
            }
            Fault::StallApply => {
                let shard = self.any_shard();
                self.switches.push(stall_apply(&cluster[victim].node.name, shard))
            }
            Fault::Takeover => {
                let shard = self.any_shard();
                let others = cluster.iter().filter(|it| it.host != host);
                self.switches.extend(others.map(|it| stall_apply(&it.node.name, shard)));
                sleep(Duration::from_millis(self.rng.u64(..1500)));
                cluster[victim].crash(Crash::Process);
                sleep(Duration::from_millis(1500));
            }
            Fault::FullDisk => {
                let free_bytes = self.pick(&[0, 3000, 1 << 20]);
                with(|it| it.hosts[host].disk.free_bytes = free_bytes);
            }
            Fault::StepClock => {
                let seconds = self.pick(&[-1800, -5, -1, 1, 5, 1800]);
                with(|it| it.hosts[host].clock_error = seconds * SECOND as i64);
            }
            Fault::FailSyncs => {
                let count = self.rng.u32(1..4);
                with(|it| it.hosts[host].disk.failing_syncs = count);
                self.pending.push((fault, victim));
            }
            Fault::FakeSyncs => {
                with(|it| hosts.iter().for_each(|host| it.hosts[*host].disk.fakes_syncs = true));
                sleep(Duration::from_millis(400));
                cluster.iter().for_each(|it| it.crash(Crash::Power));
            }
            Fault::FlipBits => {
                cluster[victim].crash(self.any_crash());
                with(|it| it.hosts[host].disk.restore());
                (0..self.rng.u8(1..4))
                    .for_each(|_| flip_any_bit(&cluster[victim].node.data_dir, &mut self.rng));
            }
            Fault::Wipe => {
                cluster[victim].crash(Crash::Power);
                with(|it| it.hosts[host].disk.wipe());
            }
            Fault::Add if cluster.len() < 6 => {
                cluster.add_stopped();
                cluster.start_stopped();
            }
            Fault::Remove | Fault::Drain if cluster.len() > 3 || fault == Fault::Drain => {
                // The other faults may keep it from an answer.
                let (api, request) = request_for(fault, victim, cluster);
                let _ = api.try_send(request.timeout(Duration::from_secs(1)));
                self.pending.push((fault, victim));
            }
            Fault::AddShard => {
                // The other faults may keep it from an answer.
                let node = &cluster[victim].node;
                let shards =
                    node.try_get("/v1/cluster").and_then(|it| Some(it["shards"].as_array()?.len()));
                let body = serde_json::json!({"data_shards": shards.unwrap_or(0).min(MOST_SHARDS)});
                let request = node.api.request("PUT", "/v1/cluster/shards").body(body.to_string());
                let _ = node.api.try_send(request.timeout(Duration::from_secs(1)));
            }
            Fault::Add | Fault::Remove | Fault::Drain => {}
        }
    }

    fn finish(&mut self, fault: Fault, victim: usize, cluster: &mut Cluster) {
        match fault {
            // A shard stops after a failed sync, and tells the operator to restart the node.
            Fault::FailSyncs => cluster[victim].crash(self.any_crash()),
            Fault::StayDown => cluster.settle_without(victim),
            Fault::Terminate => eventually("it has exited", || !cluster[victim].is_stopping()),
            Fault::Drain => {
                let address = cluster[victim].cluster_address();
                eventually("its drain has ended", || {
                    cluster.start_stopped();
                    let api = &cluster[victim].node.api;
                    let body = serde_json::json!({"address": address}).to_string();
                    api.try_send(api.request("POST", "/v1/cluster/nodes").body(body))
                        .is_ok_and(|it| it.status < 500)
                });
            }
            _ => {
                eventually("it is removed", || {
                    cluster.start_stopped();
                    let (api, request) = request_for(fault, victim, cluster);
                    api.try_send(request).is_ok_and(|it| matches!(it.status, 200 | 404))
                });
                let removed = cluster.remove(victim);
                cluster.settle();
                eventually("the removed node has exited", || !removed.is_running());
            }
        }
    }
}

/// The operator's request to drain or remove a node, and another node to send it to.
fn request_for(
    fault: Fault,
    victim: usize,
    cluster: &Cluster,
) -> (mq_harness::Api, mq_harness::RequestBuilder) {
    let api = cluster[(victim + 1) % cluster.len()].node.api.clone();
    let path = format!("/v1/cluster/nodes/{}", cluster[victim].node.name);
    let request = match fault {
        Fault::Drain => api.request("POST", &format!("{path}/drain")),
        _ => api.request("DELETE", &path),
    };
    (api, request)
}

/// Has a node fall behind in one shard, whatever the round is doing: for a moment, or for longer than
/// a request waits for it.
pub fn hold_back_any_node(is_for_long: bool) {
    if NEEDS_QUIET.load(Relaxed) {
        return;
    }
    // The first two hosts are the outside and the other site.
    let node = with(|it| it.hosts[it.rng.usize(2..it.hosts.len())].name.clone());
    let switch = stall_apply(&node, SHARDS[fastrand::usize(..SHARDS.len())]);
    let length =
        Duration::from_millis(fastrand::u64(if is_for_long { 6000..13_000 } else { 0..1200 }));
    std::thread::spawn(move || {
        sleep(length);
        std::fs::remove_file(switch)
    });
}
