//! The fault harness with power cuts. `MQ_FAULT_SEED` and `MQ_FAULT_ROUNDS` make a longer run of every kind.

use std::path::{Path, PathBuf};

use mq_harness::faults::{self, Disks, Fault};

use crate::volume::Volume;

#[derive(Default)]
struct Volumes(Vec<Volume>);

impl Disks for Volumes {
    fn new_directory(&mut self) -> PathBuf {
        self.0.push_mut(Volume::new(1024)).path("data")
    }

    fn after_power_cut(&mut self, directory: &Path) -> PathBuf {
        let volume = self.0.iter_mut().find(|it| it.path("data") == directory).unwrap();
        *volume = volume.after_power_cut();
        volume.path("data")
    }
}

#[test]
fn a_cluster_loses_nothing_acknowledged_when_nodes_lose_what_they_had_not_synced() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<usize>().unwrap());
    let (seed, rounds, mut volumes) = (
        setting("MQ_FAULT_SEED").unwrap_or(1) as u64,
        setting("MQ_FAULT_ROUNDS"),
        Volumes::default(),
    );
    let mut kinds = vec![Fault::PowerCut, Fault::PowerCutAll];
    kinds.extend(Fault::PLAIN.iter().filter(|_| rounds.is_some()));
    let (history, contents) = faults::run(seed, rounds.unwrap_or(4), &kinds, Some(&mut volumes));
    assert_eq!(history.check(&contents), [].into(), "seed {seed}");
    eprintln!(
        "seed {seed}: {} records acknowledged, {} refused, {} of unknown outcome; {} deliveries acknowledged; {} records compacted away",
        history.acknowledged.len(),
        history.refused.len(),
        history.abandoned.len(),
        history.settled.len(),
        history.compacted
    );
}
