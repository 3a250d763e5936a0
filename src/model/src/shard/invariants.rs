//! What holds after every command. Builds with debug assertions check it, so that a test or the
//! simulator fails at the command that broke it.

use super::ShardState;
use crate::{Command, Offset, PartitionKey, queue::QueueKey};

/// What a command concerns, with the numbers there that never fall.
pub(super) enum Before {
    Partition(PartitionKey, [Offset; 3]),
    Queue(QueueKey, [u64; 4]),
}

impl ShardState {
    pub(super) fn before(&self, command: &Command) -> Option<Before> {
        match command {
            Command::Partition(key, _)
            | Command::Storage(key, _)
            | Command::InTransaction(key, _) => Some(Before::Partition(*key, self.bounds(*key)?)),
            Command::Queue(key, _) => Some(Before::Queue(*key, self.totals(*key)?)),
            Command::Audited(command, _) => self.before(command),
            _ => None,
        }
    }

    fn bounds(&self, key: PartitionKey) -> Option<[Offset; 3]> {
        self.partitions.get(&key).map(|it| [it.first_offset(), it.stable_end(), it.end_offset()])
    }

    fn totals(&self, key: QueueKey) -> Option<[u64; 4]> {
        let it = self.queues.get(&key)?.totals();
        Some([it.delivered, it.acked, it.dead_lettered, it.lost])
    }

    pub(super) fn check_invariants(&self, before: Before, is_refused: bool) {
        match before {
            Before::Partition(key, [first, stable, end]) => {
                let it = &self.partitions[&key];
                assert!(first <= it.first_offset(), "removed records stay removed");
                assert!(stable <= it.stable_end(), "a decided record stays decided");
                assert!(end <= it.end_offset(), "no offset is given twice");
                assert!(!is_refused || end == it.end_offset(), "a refused command stores nothing");
                assert!(it.first_offset().max(it.visible_end()) <= it.end_offset());
                let newest = Vec::from_iter(it.segments().iter().rev().take(2));
                assert!(newest.iter().all(|segment| segment.end_offset <= it.end_offset()));
                assert!(newest.iter().all(|it| it.base_offset < it.end_offset), "none is empty");
                assert!(newest.is_sorted_by(|later, it| it.end_offset <= later.base_offset));
            }
            Before::Queue(key, totals) => {
                let after = self.totals(key).into_iter().flatten();
                assert!(
                    after.zip(totals).all(|(after, before)| after >= before),
                    "totals only rise"
                );
                let (queue, source) = (&self.queues[&key], &self.partitions[&key.source]);
                assert!(queue.entries().in_flight() as usize <= queue.entries().len());
                assert!(queue.floor(source) <= source.end_offset(), "it passes only what exists");
            }
        }
    }
}
