//! The command logs alone determine the state.

use std::{fs, path::Path, sync::Arc};

use mq_harness::{copy_tree, files_in};
use mq_store::{Store, StoreOptions};

use crate::everything::{copy_rewritten, stopped_broker, use_everything};

/// Each shard's rows and dedup entries, and then each segment and index.
fn everything_in(directory: &Path) -> Vec<String> {
    let options = StoreOptions {
        directory: directory.into(),
        data_shards: 2,
        min_free_bytes: Some(0),
        keep_command_log: true,
        indexes: true,
        archive: None,
    };
    let store = Store::open(&options, Arc::new(drop)).unwrap();
    let mut found = Vec::new();
    for shard in store.shards() {
        let (index, mut state) = {
            let applied = shard.applied();
            (applied.index, applied.state.clone())
        };
        found.push(format!("shard {} at {index}", shard.id()));
        found.extend(state.rows().map(|(_, row)| format!("{row:?}")));
        found.extend(state.take_dedup_changes(true).iter().map(|change| format!("{change:?}")));
    }
    store.close().unwrap();
    assert_eq!(store.findings(), []);
    let describe = |path: &Path| {
        format!("{:?} {}", path.strip_prefix(directory), fs::read(path).unwrap().escape_ascii())
    };
    found.extend(
        files_in(directory, "segments")
            .iter()
            .filter(|path| path.extension().unwrap() != "terms")
            .map(|path| describe(path)),
    );
    found
}

#[test]
fn one_brokers_command_logs_give_an_empty_store_the_same_state() {
    let mut broker = stopped_broker();
    broker.set_flag("dedup-entries", 100);
    let mut broker = broker.with_kafka();
    use_everything(&mut broker);
    broker.stop();
    let replica = broker.scratch.path().join("replica");
    copy_tree(&broker.data_dir, &replica, ".log");
    copy_rewritten(&broker.data_dir, &replica);

    let (original, rebuilt) = (everything_in(&broker.data_dir), everything_in(&replica));
    for kind in [
        "Settings(",
        "Stream(",
        "Group(",
        "Partition(",
        "Segment(",
        "Cursor(",
        "Subscription(",
        "Queue(",
        "Entries(",
        "Cleared(",
        "FlowDef(",
        "Quarantine(",
        "Conversation(",
        "Hold(",
        "Erasure(",
        "Flow(",
        "Origin(",
        "Producer(",
        "Tenant(",
        "Principal(",
        "Audit(",
        "OpenTransaction(",
        "Aborted(",
        "TransactionTotals(",
        "SavedGroup(",
        "Amqp(Exchange(",
        "Amqp(Binding(",
        "JobMarks(",
        "TakenEarly(",
        "DedupChange",
        ".seg",
        ".idx",
    ] {
        assert!(original.iter().any(|line| line.contains(kind)), "the test makes no {kind}");
    }
    assert_eq!(original.len(), rebuilt.len());
    for (original, rebuilt) in original.iter().zip(&rebuilt) {
        assert!(original == rebuilt, "{original:.600}\nis not\n{rebuilt:.600}");
    }
}
