//! Producers, a group, queue workers, a router's operator and the writer of a compacted stream.
//! They call any node, and note all that they are told.

use std::{
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use serde_json::{Value, json};

use super::{History, Id, Node, Place};
use crate::{Api, column, eventually};

pub const STREAM: &str = "load";
/// The router sends each record to one of these, and is switched between them all the time.
pub const SIDES: [&str; 2] = ["left", "right"];
/// A compacted stream. Each payload is its key and a number that rises.
pub const TABLE: &str = "table";
const ROUTER: &str = "/v1/routers/r";
pub const PARTITIONS: u32 = 3;
/// A client that waited for longer would spend a whole pause on the node that is paused.
const TIMEOUT: Duration = Duration::from_secs(2);
/// It outlasts any run, even if a clock is stepped.
pub const DEDUP_WINDOW_MS: u64 = 24 * 3_600_000;

enum Outcome {
    Done(Value),
    Refused,
    Unknown,
}

pub fn identify(record: &Value) -> (Place, Id) {
    let number = |value: &Value| value.as_u64().unwrap();
    (
        (number(&record["partition"]), number(&record["offset"])),
        (number(&record["payload"][0]), number(&record["payload"][1])),
    )
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn rules(side: &str) -> Value {
    json!({"source": STREAM, "unmatched": side})
}

#[derive(Default)]
pub struct Clients {
    nodes: Mutex<Vec<Api>>,
    history: Mutex<History>,
    is_over: AtomicBool,
    /// The pause before each call. It keeps the load within what the check can read back.
    pace: Duration,
}

impl Clients {
    pub fn new(nodes: &[Node], pace: Duration) -> Self {
        let cluster = Vec::from_iter(nodes.iter().map(|it| &it.api));
        cluster[0].create(
            STREAM,
            json!({"partitions": PARTITIONS, "segment_bytes": 100_000, "dedup_window_ms": DEDUP_WINDOW_MS}),
        );
        cluster[1].subscribe(STREAM, "q", json!({"lease_ms": 1500, "max_deliveries": 1000}));
        cluster[2].call("PUT", &format!("{STREAM}/groups/g"), json!({"lease_ms": 2000})).is(201);
        SIDES
            .iter()
            .for_each(|side| _ = cluster[0].create(side, json!({"partitions": PARTITIONS})));
        cluster[2].create(
            TABLE,
            json!({"cleanup": "compact", "segment_bytes": 20_000, "dedup_window_ms": DEDUP_WINDOW_MS}),
        );
        cluster[1].call("PUT", ROUTER, rules(SIDES[0])).is(201);
        let clients = Self { pace, ..Self::default() };
        clients.use_nodes(nodes);
        clients
    }

    pub fn use_nodes(&self, nodes: &[Node]) {
        *self.nodes.lock().unwrap() = nodes.iter().map(|node| node.api.clone()).collect();
    }

    pub fn any_node(&self) -> Api {
        fastrand::choice(self.nodes.lock().unwrap().iter()).unwrap().clone()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    pub fn into_history(self) -> History {
        self.history.into_inner().unwrap()
    }

    pub fn work_during(&self, faults: impl FnOnce()) {
        /// Stops the clients even if a round panics.
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        std::thread::scope(|scope| {
            let goes_on = || !self.is_over.load(Relaxed);
            (0..4).for_each(|writer| {
                _ = scope.spawn(move || {
                    (0..)
                        .step_by(10)
                        .take_while(|_| goes_on())
                        .for_each(|first| self.write(writer, first))
                })
            });
            (0..2).for_each(|worker| {
                _ = scope.spawn(move || {
                    while goes_on() {
                        self.work(worker, fastrand::u8(..20) > 0)
                    }
                })
            });
            scope.spawn(move || {
                let mut last_poll = 0;
                while goes_on() {
                    self.consume(&mut last_poll)
                }
            });
            scope.spawn(move || {
                (0..).take_while(|_| goes_on()).for_each(|round| self.update_table(round))
            });
            scope.spawn(move || {
                for side in SIDES.iter().cycle().take_while(|_| goes_on()) {
                    std::thread::sleep(20 * self.pace);
                    self.call("PUT", ROUTER, &rules(side));
                }
            });
            let _stop = Stop(&self.is_over);
            faults();
        });
    }

    /// Gives a check of whether so many more records have been published by then, and so many acked.
    pub fn progress_check(&self, records: usize) -> impl Fn() -> bool {
        let before = self.progress();
        move || self.progress().iter().zip(before).all(|(now, before)| *now >= before + records)
    }

    /// How many records have been published, and how many acked.
    pub fn progress(&self) -> [usize; 2] {
        let history = self.history();
        [history.acknowledged.len(), history.settled.len()]
    }

    pub(super) fn await_progress(&self, records: usize) {
        eventually("the clients get on", self.progress_check(records));
    }

    fn call(&self, method: &str, path: &str, body: &Value) -> Outcome {
        std::thread::sleep(self.pace);
        let node = self.any_node();
        let path =
            if path.starts_with("/v1/") { path.to_owned() } else { format!("{STREAM}{path}") };
        match node.try_send(node.request(method, &path).body(body.to_string()).timeout(TIMEOUT)) {
            Ok(answer) if answer.status < 300 => Outcome::Done(answer.is(answer.status)),
            Ok(answer) if answer.text.contains("outcome_unknown") => Outcome::Unknown,
            Ok(answer) => {
                let is_odd = !matches!(answer.status, 409 | 503 | 507);
                self.history()
                    .odd_answers
                    .extend(is_odd.then(|| format!("{method} {path}: {}", answer.text)));
                Outcome::Refused
            }
            Err(error) if error.is_connect() => Outcome::Refused,
            Err(_) => Outcome::Unknown,
        }
    }

    /// Even writers retry with a sequence until they know. Odd ones have no dedup, and never retry.
    fn write(&self, writer: u64, first: u64) {
        let (ids, partition, retries) = (
            Vec::from_iter((first..first + fastrand::u64(1..10)).map(|it| (writer, it))),
            u64::from(fastrand::u32(..PARTITIONS)),
            writer.is_multiple_of(2),
        );
        let record = |(writer, number): &Id| json!({"payload": [writer, number, "x".repeat(*number as usize % 300)], "partition": partition});
        let mut body = json!({"records": ids.iter().map(record).collect::<Vec<_>>()});
        match retries {
            true => body["producer"] = json!({"id": writer.to_string(), "sequence": first}),
            false if fastrand::u8(..10) == 0 => {
                body["records"][0]["expected_offset"] = json!(u32::MAX)
            }
            false => {}
        }
        let mut is_unknown = false;
        let base = loop {
            match self.call("POST", "/records/batch", &body) {
                Outcome::Done(answer) => break answer["records"][0]["offset"].as_u64().unwrap(),
                Outcome::Refused if !is_unknown => return self.history().refused.extend(ids),
                _ if !retries || self.is_over.load(Relaxed) => {
                    return self.history().abandoned.extend(ids);
                }
                _ => is_unknown = true,
            }
        };
        self.history().acknowledged.extend((base..).map(|offset| (partition, offset)).zip(ids));
        if writer == 0
            && let Outcome::Done(page) = self.call(
                "GET",
                &format!("/records?partition={partition}&start_offset={base}&max_records=1"),
                &json!({}),
            )
        {
            let mut history = self.history();
            history.missed.extend(list(&page["records"]).is_empty().then_some((partition, base)));
            history.seen.extend(list(&page["records"]).iter().map(identify));
        }
    }

    /// Overwrites some keys, and adds one that is never written again and so must outlast every compaction.
    fn update_table(&self, round: u64) {
        let keys = [fastrand::u64(..50), fastrand::u64(50..100), 100 + round];
        let records = keys.map(|key| json!({"key": key.to_string(), "payload": [key, round]}));
        let body = json!({"records": records, "producer": {"id": TABLE, "sequence": round * 3}});
        let post = |path, body| self.call("POST", &format!("/v1/streams/{TABLE}/{path}"), body);
        while !matches!(post("records/batch", &body), Outcome::Done(_)) {
            if self.is_over.load(Relaxed) {
                return;
            }
        }
        self.history().table.extend(keys.map(|key| (key, round)));
        if round.is_multiple_of(40)
            && let Outcome::Done(outcome) = post("compact", &json!({}))
        {
            self.history().compacted += outcome["removed_records"].as_u64().unwrap();
        }
    }

    fn work(&self, worker: u32, acks: bool) {
        let request =
            json!({"consumer_id": worker.to_string(), "max_records": 100, "wait_ms": 200});
        let Outcome::Done(answer) = self.call("POST", "/subscriptions/q/receive", &request) else {
            return;
        };
        let deliveries = list(&answer["deliveries"]);
        let attempt = |it: &Value| (identify(&it["record"]).0, it["attempt"].as_u64().unwrap());
        self.history().delivered.extend(deliveries.iter().map(attempt));
        self.history().seen.extend(deliveries.iter().map(|it| identify(&it["record"])));
        let ack = json!({"delivery_ids": column(&answer["deliveries"], "delivery_id")});
        if acks
            && !deliveries.is_empty()
            && let Outcome::Done(outcome) = self.call("POST", "/subscriptions/q/ack", &ack)
        {
            self.history().settled.extend(
                deliveries
                    .iter()
                    .filter(|it| !list(&outcome["stale"]).contains(&it["delivery_id"]))
                    .map(attempt),
            );
        }
    }

    fn consume(&self, last_poll: &mut u64) {
        let Outcome::Done(polled) = self.call(
            "POST",
            "/groups/g/poll",
            &json!({"consumer_id": "m", "wait_ms": 200, "max_records": 200, "after_poll": last_poll}),
        ) else {
            return;
        };
        let records: Vec<_> = list(&polled["records"]).iter().map(identify).collect();
        *last_poll = polled["poll_id"].as_u64().unwrap();
        self.history().seen.extend(&records);
        self.history().polled.extend(records.iter().map(|(place, _)| place));
        let Some(&((partition, offset), _)) = records.last() else { return };
        // A commit whose outcome is unknown may land late, so none is ever behind an earlier one by intent.
        if self.history().committed.get(&partition).is_none_or(|known| offset >= *known) {
            let commit = json!({"consumer_id": "m", "generation": polled["generation"], "partition": partition, "next_offset": offset + 1});
            match self.call("POST", "/groups/g/commit", &commit) {
                Outcome::Done(_) => drop(self.history().committed.insert(partition, offset + 1)),
                Outcome::Refused | Outcome::Unknown => {}
            }
        }
    }

    pub fn drain(&self) {
        eventually(
            "all is routed",
            || matches!(self.call("GET", ROUTER, &json!({})), Outcome::Done(it) if it["lag"] == 0 && it["state"] == "running"),
        );
        eventually("the queue is empty", || {
            self.work(0, true);
            matches!(self.call("GET", "/subscriptions/q", &json!({})), Outcome::Done(it) if ["ready", "in_flight", "delayed"].iter().all(|count| it[count] == 0))
        });
    }
}
