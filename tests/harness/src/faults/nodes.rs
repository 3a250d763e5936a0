//! Looking at the nodes of a cluster, and damaging their files, whether they are processes or simulated.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use fastrand::Rng;
use serde_json::Value;

use super::{
    Contents,
    clients::{PARTITIONS, SIDES, STREAM, TABLE, identify, list},
};
use crate::{Api, eventually, files_in, flip_bit};

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub api: Api,
    pub data_dir: PathBuf,
}

impl Node {
    pub fn try_get(&self, path: &str) -> Option<Value> {
        let answer = self.api.try_send(self.api.request("GET", path)).ok();
        answer.filter(|it| it.status == 200).map(|it| it.is(200))
    }
}

/// The first node's status, if every node sees all up, and every replica whole and in its place.
pub fn status_if_settled(nodes: &[Node]) -> Option<Value> {
    let status_of = |node: &Node| {
        let status = node.try_get("/v1/cluster")?;
        let listed = list(&status["nodes"]);
        let are_up = listed.len() == nodes.len() && listed.iter().all(|it| it["state"] != "down");
        (are_up && status["settled"] == true && node.try_get("/ready").is_some()).then_some(status)
    };
    nodes.iter().map(status_of).collect::<Option<Vec<_>>>()?.into_iter().next()
}

/// A node may answer a read with another's bytes, so with `compares_files` those are looked at too.
pub fn read_every_node(nodes: &[Node], compares_files: bool) -> Contents {
    let mut contents = Contents::default();
    for node in nodes.iter().map(|it| &it.api) {
        let read = |stream| {
            let mut records = BTreeMap::new();
            for partition in 0..PARTITIONS {
                records.extend(list(&node.read_all(stream, partition).0).iter().map(identify));
            }
            records
        };
        contents.replicas.push(read(STREAM));
        contents.copies.push(SIDES.into_iter().flat_map(|side| read(side).into_values()).collect());
        let table = node.read_all(TABLE, 0).0;
        contents.tables.push(list(&table).iter().map(|it| identify(it).1).collect());
        let cursors = node.get(&format!("{STREAM}/groups/g")).is(200)["partitions"].take();
        let next_offset = |it: &Value| it["next_offset"].as_u64().unwrap();
        contents.cursors.push(list(&cursors).iter().map(next_offset).collect());
    }
    if compares_files {
        eventually("the replicas of each shard have the same files", || {
            status_if_settled(nodes).is_some_and(|status| {
                list(&status["shards"])[1..].iter().all(|it| has_equal_files(nodes, it))
            })
        });
    }
    contents
}

/// Some may also have a later generation of a segment, which a leader failed to commit. That stays for an hour.
fn has_equal_files(nodes: &[Node], shard: &Value) -> bool {
    let is_replica =
        |node: &&Node| list(&shard["replicas"]).iter().any(|it| it["node_id"] == node.name);
    let files = |node: &Node| {
        let paths = files_in(&node.data_dir.join(format!("shards/{}", shard["shard"])), ".seg");
        let stem = |path: &PathBuf| path.file_stem().unwrap().to_string_lossy().into_owned();
        BTreeMap::from_iter(paths.iter().map(|path| (stem(path), fs::read(path).ok())))
    };
    let all: Vec<_> = nodes.iter().filter(is_replica).map(files).collect();
    let is_common = |stem: &String| {
        all.iter().all(|it| it.contains_key(stem) && it.get(stem) == all[0].get(stem))
    };
    let is_draft = |stem: &String| {
        let (segment, generation) = split_generation(stem);
        let is_earlier = |other: &&String| {
            Some(split_generation(other)).is_some_and(|it| it.0 == segment && it.1 < generation)
        };
        all[0].keys().filter(is_earlier).any(is_common)
    };
    all.len() == 3 && all.iter().flat_map(BTreeMap::keys).all(|it| is_common(it) || is_draft(it))
}

/// A segment's file is named for its stream, partition and base offset, and then for any generation but the first.
fn split_generation(stem: &str) -> (&str, u32) {
    match stem.match_indices('-').nth(2) {
        Some((at, _)) => (&stem[..at], stem[at + 1..].parse().unwrap()),
        None => (stem, 0),
    }
}

/// In a kind of file that is drawn first, so that the many segments don't crowd out the rest.
pub fn flip_any_bit(data_dir: &Path, rng: &mut Rng) {
    let kinds = [
        ".seg", ".seg", ".idx", ".log", ".log", "mirror", "sled/db", "vote", "share", "dedup-",
        "NODE",
    ];
    let mut files = files_in(data_dir, rng.choice(kinds).unwrap());
    files.retain(|path| {
        !path.starts_with(data_dir.join("former")) && path.metadata().unwrap().len() > 0
    });
    if let Some(path) = rng.choice(files) {
        eprintln!("  a bit flips in {:?}", path.strip_prefix(data_dir).unwrap());
        flip_bit(&path, |bytes| {
            rng.usize(..=bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0))
        });
    }
}
