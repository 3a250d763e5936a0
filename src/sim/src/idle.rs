//! Many partitions that get one record each before the faults, and must still have it afterwards.

use mq_harness::{Api, column, faults::Node};
use serde_json::{Value, json};

const PER_STREAM: u32 = 1000;

/// Each stream's name and partitions, and a node to call.
fn streams(nodes: &[Node], partitions: u32) -> impl Iterator<Item = (String, u32, &Api)> {
    let firsts = (0..partitions).step_by(PER_STREAM as usize);
    firsts.zip(nodes.iter().cycle()).map(move |(first, node)| {
        (format!("idle{first}"), PER_STREAM.min(partitions - first), &node.api)
    })
}

pub fn fill(nodes: &[Node], partitions: u32) {
    for (name, count, node) in streams(nodes, partitions) {
        node.create(&name, json!({"partitions": count}));
        node.publish_all(&name, (0..count).map(|it| json!({"payload": it, "partition": it})));
    }
}

pub fn check(nodes: &[Node], partitions: u32) {
    for (name, count, node) in streams(nodes, partitions) {
        let poll = json!({"consumer_id": "c", "max_records": count});
        let polled = node.post(&format!("{name}/groups/g/poll"), poll).is(200);
        let mut found: Vec<u32> =
            serde_json::from_value(column(&polled["records"], "payload")).expect("numbers");
        found.sort_unstable();
        assert!(found.iter().copied().eq(0..count), "{name} has {}", Value::from(found));
    }
}
