//! The fault harness, and the proof that its checker sees what it looks for. `interop` adds power cuts.

use mq_harness::faults::{self, Contents, Fault, History};

#[test]
fn nothing_acknowledged_is_lost_doubled_or_reordered_through_any_kind_of_fault() {
    let (history, contents) = faults::run(1, Fault::PLAIN.len(), &Fault::PLAIN, None);
    assert_eq!(history.check(&contents), [].into());
    assert!(!history.refused.is_empty() && !history.committed.is_empty());
    assert!(history.compacted > 0);
}

#[test]
fn the_checker_catches_a_node_that_skips_a_committed_batch() {
    let (history, contents) = faults::run(1, 2, &[Fault::Planted], None);
    let found = history.check(&contents);
    assert!(found.contains_key("lost") && found.contains_key("two values"), "{found:?}");
}

#[test]
fn the_checker_names_each_kind_of_violation() {
    let records = [((0, 0), (1, 1)), ((0, 1), (1, 2)), ((0, 2), (1, 3))];
    let sound = History {
        acknowledged: records[..1].to_vec(),
        delivered: records.map(|(place, _)| (place, 1)).into(),
        settled: vec![((0, 0), 1)],
        polled: [(0, 0)].into(),
        table: [(7, 2)].into(),
        ..History::default()
    };
    let whole = Contents {
        replicas: vec![records.into()],
        cursors: vec![vec![1]],
        copies: vec![records.map(|(_, id)| id).into()],
        tables: vec![[(7, 2)].into()],
    };
    assert_eq!(sound.check(&whole), [].into());
    type Harm = fn(&mut History, &mut Contents);
    let harms: [(&str, Harm); 14] = [
        ("lost", |_, it| _ = it.replicas[0].remove(&(0, 0))),
        ("doubled", |_, it| _ = it.replicas[0].insert((0, 2), (1, 2))),
        ("reordered", |_, it| it.replicas[0].extend([((0, 1), (1, 3)), ((0, 2), (1, 2))])),
        ("two values", |it, _| it.seen.push(((0, 2), (1, 2)))),
        ("refused but stored", |it, _| _ = it.refused.insert((1, 3))),
        ("returned after its ack", |it, _| it.delivered.push(((0, 0), 2))),
        ("two leases", |it, _| it.delivered.push(((0, 1), 1))),
        ("never delivered", |it, _| _ = it.delivered.pop()),
        ("routed twice", |_, it| it.copies[0].push((1, 2))),
        ("never routed", |_, it| _ = it.copies[0].pop()),
        ("compacted away", |_, it| _ = it.tables[0].insert(7, 1)),
        ("never polled", |it, _| it.polled.clear()),
        ("stale read", |it, _| it.missed.push((0, 0))),
        ("commit undone", |it, _| _ = it.committed.insert(0, 2)),
    ];
    for (kind, harm) in harms {
        let (mut history, mut contents) = (sound.clone(), whole.clone());
        harm(&mut history, &mut contents);
        assert_eq!(Vec::from_iter(history.check(&contents).into_keys()), [kind]);
    }
}
