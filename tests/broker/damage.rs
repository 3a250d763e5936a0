//! Flipped bits, and files that are lost or unknown.

use std::{fs, path::Path};

use mq_harness::{Broker, assert_has, column, copy_tree, eventually, files_in, flip_bit, run};
use serde_json::{Value, json};

const BATCHES: u64 = 20;
const BATCH: u64 = 10;

fn payload(offset: u64) -> String {
    format!("record-{offset:03}-{}", "x".repeat(1000))
}

/// A stopped broker whose one stream has two segments with indexes, a cursor and a dedup entry.
/// Its log has been trimmed, so nothing can be replayed into them.
fn stopped_with_data() -> Broker {
    let mut broker = Broker::with(&["--data-shards", "1"]);
    broker.create("s", json!({"segment_bytes": 105_000}));
    (0..BATCHES).for_each(|batch| {
        broker.fill("s", 0, (0..BATCH).map(|index| payload(batch * BATCH + index)))
    });
    broker.stop();
    broker.launch();
    broker.post("s/groups/g/commit", json!({"next_offset": 7})).is(200);
    broker.stop();
    broker
}

fn copy_of(original: &Broker) -> Broker {
    let copy = Broker::stopped(&["--data-shards", "1"]);
    copy_tree(&original.data_dir, &copy.data_dir, "shards");
    copy
}

fn position_of(text: &str) -> impl FnOnce(&[u8]) -> usize {
    move |bytes| bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap()
}

/// Reads everything, checks that no byte is wrong and no gap is silent, and gives the gap.
fn read_and_count_lost(broker: &Broker) -> u64 {
    let (records, skipped) = broker.read_all("s", 0);
    for record in records.as_array().unwrap() {
        assert_eq!(record["payload"], payload(record["offset"].as_u64().unwrap()));
    }
    assert_eq!(records.as_array().unwrap().len() as u64 + skipped, BATCHES * BATCH);
    assert_eq!(broker.get("s/groups/g").is(200)["partitions"][0]["next_offset"], 7);
    skipped
}

fn problem(broker: &Broker, file: &Path) -> Value {
    let problems = broker.health()["storage"]["problems"].take();
    let is_about = |problem: &&Value| file.ends_with(problem["file"].as_str().unwrap());
    problems
        .as_array()
        .unwrap()
        .iter()
        .find(is_about)
        .unwrap_or_else(|| panic!("{file:?} is not in {problems}"))
        .clone()
}

#[test]
fn a_flipped_bit_in_a_segment_costs_one_batch_and_is_named() {
    let original = stopped_with_data();
    for before_payload in [0, 20, 50] {
        let mut broker = copy_of(&original);
        let segment = broker.stream_files(".seg").remove(0);
        flip_bit(&segment, |bytes| position_of("record-030")(bytes) - before_payload);
        let damaged = fs::read(&segment).unwrap();
        broker.launch();

        assert_eq!(read_and_count_lost(&broker), BATCH);
        let page = broker.get("s/records?start_offset=35&max_records=1").is(200);
        assert_eq!(page["diagnostics"]["damaged"], json!([{"start_offset": 35, "end_offset": 40}]));
        assert_has(&problem(&broker, &segment).to_string(), &["damaged", "30 to 39"]);
        assert_eq!(broker.health()["storage"]["status"], "degraded");
        assert_eq!(broker.publish("s", json!({"payload": 1})).is(201)["offset"], BATCHES * BATCH);
        assert_eq!(fs::read(&segment).unwrap(), damaged, "the evidence is kept");
    }
}

#[test]
fn a_short_or_missing_segment_is_reported_and_its_offsets_are_not_reused() {
    let mut broker = stopped_with_data();
    let segments = broker.stream_files(".seg");
    fs::remove_file(&segments[0]).unwrap();
    fs::write(&segments[1], &fs::read(&segments[1]).unwrap()[..55_000]).unwrap();
    broker.launch();
    assert_eq!(
        [&problem(&broker, &segments[0])["kind"], &problem(&broker, &segments[1])["kind"]],
        ["damaged"; 2]
    );
    assert_eq!(read_and_count_lost(&broker), 150);
    broker.fill("s", 0, ["new"]);
    broker.stop();
    broker.launch();
    assert_eq!(
        column(&broker.get("s/records?start_offset=150").is(200)["records"], "offset"),
        json!([200])
    );
}

#[test]
fn a_damaged_or_missing_index_is_rebuilt() {
    let mut broker = stopped_with_data();
    let indexes = broker.stream_files(".idx");
    let intact: Vec<_> = indexes.iter().map(|index| fs::read(index).unwrap()).collect();
    flip_bit(&indexes[0], |_| 30);
    fs::remove_file(&indexes[1]).unwrap();
    broker.launch();
    for (offset, (index, intact)) in [77, 177].into_iter().zip(indexes.iter().zip(intact)) {
        assert_eq!(
            broker.get(&format!("s/records?start_offset={offset}")).is(200)["records"][0]["payload"],
            payload(offset)
        );
        assert_eq!(
            (&problem(&broker, index)["kind"], fs::read(index).unwrap()),
            (&json!("repaired"), intact)
        );
    }
}

#[test]
fn a_flipped_bit_in_any_file_gives_no_wrong_byte_silent_gap_or_lost_stream() {
    let original = stopped_with_data();
    let files = files_in(&original.data_dir, "shards");
    let mut rng = fastrand::Rng::with_seed(7);
    for file in
        files.iter().cycle().take(4 * files.len()).filter(|file| file.metadata().unwrap().len() > 0)
    {
        let mut broker = copy_of(&original);
        let file = broker.data_dir.join(file.strip_prefix(&original.data_dir).unwrap());
        flip_bit(&file, |bytes| {
            rng.choice((0..bytes.len()).filter(|at| bytes[*at] != 0).collect::<Vec<_>>())
                .unwrap_or(0)
        });
        broker.launch();
        let allowed =
            if file.extension().is_some_and(|extension| extension == "seg") { BATCH } else { 0 };
        assert!(read_and_count_lost(&broker) <= allowed, "{file:?}");
    }
}

#[test]
fn sled_and_its_mirror_each_restore_the_other() {
    let mut broker = stopped_with_data();
    for lost in ["shards/0/sled", "shards/0/mirror", "shards/1/mirror", "shards/1/sled"] {
        let lost = broker.data_dir.join(lost);
        fs::remove_dir_all(&lost).or_else(|_| fs::remove_file(&lost)).unwrap();
        broker.launch();
        assert_eq!(
            (read_and_count_lost(&broker), &problem(&broker, &lost)["kind"]),
            (0, &json!("repaired"))
        );
        broker.stop();
    }
    let segments = broker.stream_files(".seg");
    fs::remove_dir_all(broker.data_dir.join("shards/1/sled")).unwrap();
    fs::remove_file(broker.data_dir.join("shards/1/mirror")).unwrap();
    assert_has(&run(&mut broker.command(), b"").failure(1), &["shards/1", "backup"]);
    assert_eq!(broker.stream_files(".seg"), segments);
}

#[test]
fn a_lost_shard_refuses_the_start_rather_than_serve_empty_streams() {
    let original = stopped_with_data();
    for shard in ["shards/0", "shards/1"] {
        let broker = copy_of(&original);
        fs::remove_dir_all(broker.data_dir.join(shard)).unwrap();
        assert_has(&run(&mut broker.command(), b"").failure(1), &[shard, "missing"]);
    }
}

#[test]
fn a_record_damaged_in_the_log_keeps_its_offset_so_that_later_ones_keep_theirs() {
    let mut broker = Broker::with(&["--data-shards", "1", "--keep-command-log"]);
    broker.create("s", json!({}));
    ["first", "second", "third"].into_iter().for_each(|text| broker.fill("s", 0, [text]));
    broker.stop();
    for (victim, survivors) in [("second", json!([0, 2])), ("third", json!([0, 1]))] {
        let mut copy = Broker::stopped(&["--data-shards", "1"]);
        copy_tree(&broker.data_dir, &copy.data_dir, ".log");
        let log = files_in(&copy.data_dir, "shards/1").remove(0);
        flip_bit(&log, position_of(victim));
        copy.launch();
        let (records, skipped) = copy.read_all("s", 0);
        assert_eq!((column(&records, "offset"), skipped), (survivors, 1));
        assert_eq!(problem(&copy, &log)["kind"], "damaged");
    }
}

#[test]
fn a_file_that_the_catalog_does_not_know_is_kept_and_reported() {
    let mut broker = stopped_with_data();
    let next_segment =
        broker.data_dir.join("shards/1/segments/0000000001-0000-00000000000000000200.seg");
    fs::write(&next_segment, "not ours").unwrap();
    broker.launch();
    assert_eq!(problem(&broker, &next_segment)["kind"], "unknown_file");
    broker.fill("s", 0, ["x".repeat(300_000)]);
    eventually("it is moved out of the way", || !files_in(&broker.data_dir, ".unknown").is_empty());
    assert_eq!(fs::read(&files_in(&broker.data_dir, ".unknown")[0]).unwrap(), b"not ours");
}
