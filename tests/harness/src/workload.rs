//! Publishers that remember every answer, and a check of the stream against those answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use serde_json::{Value, json};

use crate::{Api, eventually};

const STREAM: &str = "load";
const PARTITIONS: u32 = 3;
const WRITERS: u64 = 4;

#[derive(Debug, Default)]
struct Ledger {
    /// By partition and offset. It also holds whatever an earlier check has read.
    stored: BTreeMap<(u64, u64), Value>,
    refused: BTreeSet<u64>,
    committed: u64,
}

/// Each record's payload is its writer and a number that rises, with some padding.
#[derive(Debug)]
pub struct Workload {
    modes: &'static [&'static str],
    ledger: Mutex<Ledger>,
    next_number: AtomicU64,
    acknowledged: AtomicU64,
}

impl Workload {
    /// Creates the stream. Writers take turns with the durability `modes`.
    pub fn new(api: &Api, modes: &'static [&'static str]) -> Self {
        api.create(STREAM, json!({"partitions": PARTITIONS, "segment_bytes": 100_000}));
        Self {
            modes,
            ledger: Mutex::default(),
            next_number: AtomicU64::new(0),
            acknowledged: AtomicU64::new(0),
        }
    }

    /// Publishes and commits from several threads, and calls `fault` amid that once `records` more
    /// have been acknowledged.
    pub fn run_until<T>(&self, api: &Api, records: u64, fault: impl FnOnce() -> T) -> T {
        /// Stops the writers even if the fault panics.
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let (is_over, goal) = (&AtomicBool::new(false), self.acknowledged.load(Relaxed) + records);
        std::thread::scope(|scope| {
            for writer in 0..WRITERS {
                scope.spawn(
                    move || while !is_over.load(Relaxed) && self.write(api, writer).is_ok() {},
                );
            }
            let _stop = Stop(is_over);
            eventually("enough is published", || self.acknowledged.load(Relaxed) >= goal);
            fault()
        })
    }

    fn write(&self, api: &Api, writer: u64) -> reqwest::Result<()> {
        let (count, partition) = (fastrand::u64(1..20), fastrand::u32(..PARTITIONS));
        let first = self.next_number.fetch_add(count, Relaxed);
        let payload = |number| json!({"writer": writer, "number": number, "padding": "x".repeat(number as usize % 700)});
        let mut records: Vec<_> = (first..first + count)
            .map(|it| json!({"payload": payload(it), "partition": partition}))
            .collect();
        if fastrand::u8(..10) == 0 {
            records[0]["expected_offset"] = json!(u32::MAX);
        }
        let body = json!({"records": records, "durability_mode": self.modes[writer as usize % self.modes.len()]});
        let answer = api.try_send(
            api.request("POST", &format!("{STREAM}/records/batch")).body(body.to_string()),
        )?;
        if answer.status != 201 {
            if !answer.text.contains("outcome_unknown") {
                self.ledger.lock().unwrap().refused.extend(first..first + count);
            }
            return Ok(());
        }
        let base = answer.is(201)["records"][0]["offset"].as_u64().unwrap();
        for index in 0..count {
            let earlier = self
                .ledger
                .lock()
                .unwrap()
                .stored
                .insert((partition.into(), base + index), payload(first + index));
            assert_eq!(
                earlier,
                None,
                "offset {} of partition {partition} was given out twice",
                base + index
            );
        }
        self.acknowledged.fetch_add(count, Relaxed);
        if (writer, partition) == (0, 0) {
            let commit = api
                .request("POST", &format!("{STREAM}/groups/g/commit"))
                .body(json!({"next_offset": base}).to_string());
            if api.try_send(commit)?.status == 200 {
                self.ledger.lock().unwrap().committed = base;
            }
        }
        Ok(())
    }

    /// Every acknowledged record is there once and in order, no refused one is, no offset has
    /// changed its value, and the last answered commit holds.
    pub fn check(&self, api: &Api) {
        let mut ledger = self.ledger.lock().unwrap();
        let mut found = BTreeMap::new();
        for partition in 0..PARTITIONS {
            let (records, skipped) = api.read_all(STREAM, partition);
            assert_eq!(skipped, 0);
            let mut last_numbers = BTreeMap::new();
            for (offset, record) in (0..).zip(records.as_array().unwrap()) {
                let (writer, number) = (
                    record["payload"]["writer"].as_u64(),
                    record["payload"]["number"].as_u64().unwrap(),
                );
                assert_eq!(record["offset"], offset);
                assert!(
                    last_numbers.insert(writer, number) < Some(number),
                    "record {number} is doubled or out of order"
                );
                assert!(
                    !ledger.refused.contains(&number),
                    "record {number} was refused, yet is stored"
                );
                found.insert((partition.into(), offset), record["payload"].clone());
            }
        }
        for (place, payload) in &ledger.stored {
            assert_eq!(found.get(place), Some(payload), "partition and offset {place:?}");
        }
        ledger.stored = found;
        if ledger.committed > 0 {
            let cursor =
                api.get(&format!("{STREAM}/groups/g")).is(200)["partitions"][0]["next_offset"]
                    .as_u64();
            assert!(cursor >= Some(ledger.committed), "the cursor went back to {cursor:?}");
        }
    }
}
