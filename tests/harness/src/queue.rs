//! Plain HTTP calls about one subscription.

use serde_json::{Value, json};

use crate::{Answer, Api, column};

#[derive(Clone, Debug)]
pub struct Queue {
    api: Api,
    path: String,
}

impl Api {
    /// Creates a subscription.
    #[track_caller]
    pub fn subscribe(&self, stream: &str, name: &str, settings: Value) -> Queue {
        let queue = self.queue(stream, name);
        self.call("PUT", &queue.path, settings).is(201);
        queue
    }

    /// A subscription that exists.
    pub fn queue(&self, stream: &str, name: &str) -> Queue {
        Queue { api: self.clone(), path: format!("{stream}/subscriptions/{name}") }
    }

    /// Publishes whole records, in batches.
    #[track_caller]
    pub fn publish_all(&self, stream: &str, records: impl IntoIterator<Item = Value>) {
        for records in records.into_iter().collect::<Vec<_>>().chunks(10_000) {
            self.post(&format!("{stream}/records/batch"), json!({"records": records})).is(201);
        }
    }
}

impl Queue {
    /// Drops the connections to a broker that has been restarted.
    pub fn reconnect(&mut self) {
        self.api = self.api.afresh();
    }

    #[track_caller]
    pub fn post(&self, verb: &str, body: Value) -> Answer {
        self.api.post(&format!("{}/{verb}", self.path), body)
    }

    #[track_caller]
    pub fn get(&self, rest: &str) -> Value {
        self.api.get(&format!("{}/{rest}", self.path)).is(200)
    }

    /// The given fields of its description.
    #[track_caller]
    pub fn counts<const N: usize>(&self, fields: [&str; N]) -> [u64; N] {
        let info = self.api.get(&self.path).is(200);
        fields.map(|field| info[field].as_u64().unwrap())
    }

    /// The deliveries that are to be had now.
    #[track_caller]
    pub fn receive(&self, max_records: usize) -> Value {
        self.receive_with(json!({"consumer_id": "c", "max_records": max_records}))
    }

    /// Waits for at least one delivery.
    #[track_caller]
    pub fn wait(&self) -> Value {
        self.receive_with(json!({"consumer_id": "c", "wait_ms": 50_000}))
    }

    #[track_caller]
    pub fn receive_with(&self, request: Value) -> Value {
        self.post("receive", request).is(200)["deliveries"].take()
    }

    /// Settles one delivery or a list of them, and gives how many were accepted.
    #[track_caller]
    pub fn settle(&self, verb: &str, deliveries: &Value) -> u64 {
        let ids = match deliveries.is_array() {
            true => column(deliveries, "delivery_id"),
            false => json!([deliveries["delivery_id"]]),
        };
        self.post(verb, json!({"delivery_ids": ids})).is(200)["accepted"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn dead_letters(&self) -> Value {
        self.get("dead-letters?max_records=10000")["dead_letters"].take()
    }
}

/// The payloads of deliveries or of dead letters.
#[track_caller]
pub fn payloads_of(list: &Value) -> Value {
    column(&column(list, "record"), "payload")
}
