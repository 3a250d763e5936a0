//! Delays, dead letters, priorities, order by key and filters.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use mq_harness::payloads_of;
use serde_json::{Value, json};

use super::User;

impl User<'_> {
    /// Gives its path. A lease that is lost to a fault soon runs out.
    pub(super) fn subscribe(&self, stream: &str, mut settings: Value) -> Option<String> {
        let path = format!("{stream}/subscriptions/q");
        (settings["lease_ms"], settings["max_deliveries"]) = (1500.into(), 1000.into());
        self.once("PUT", &path, settings).map(|_| path)
    }

    #[track_caller]
    fn receive(&self, queue: &str) -> Value {
        self.until("a record is delivered", || {
            let request = json!({"consumer_id": "c", "max_records": 1, "wait_ms": 1000});
            self.post(&format!("{queue}/receive"), request)["deliveries"].get(0).cloned()
        })
    }

    fn settle(&self, queue: &str, verb: &str, delivery: &Value) -> Option<bool> {
        let request = json!({"delivery_ids": [delivery["delivery_id"]]});
        self.once("POST", &format!("{queue}/{verb}"), request).map(|it| it["accepted"] == 1)
    }

    /// Receives until `verb` is accepted for a delivery, and gives that one's record.
    #[track_caller]
    pub(super) fn work(&self, queue: &str, verb: &str) -> Option<Value> {
        loop {
            let mut delivery = self.receive(queue);
            if self.settle(queue, verb, &delivery)? {
                return Some(delivery["record"].take());
            }
        }
    }
}

pub fn delay(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    let queue = user.subscribe(&stream, json!({}))?;
    let delayed = |payload, ms| json!({"payload": payload, "delay_ms": ms});
    user.publish(&stream, [delayed(0, 3_600_000), delayed(1, 1000)]);
    // If the leader's clock was half an hour ahead, so is the due time.
    let stored_at = humantime::parse_rfc3339(user.records(&stream)[0]["timestamp"].as_str()?);
    (stored_at.ok()? < SystemTime::now() + Duration::from_secs(60)).then_some(())?;
    user.expect(user.work(&queue, "ack")?["payload"].take(), json!(1));
    let info = user.get(&queue);
    user.expect(json!([info["delayed"], info["ready"], info["acked"]]), json!([1, 0, 1]));
    Some(())
}

pub fn dead_letter(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"cleanup": "acked"}));
    let queue = user.subscribe(&stream, json!({}))?;
    user.fill(&stream, 0..1);
    user.work(&queue, "reject")?;
    user.until_field(&stream, "records", 0);
    user.expect(
        payloads_of(&user.get(&format!("{queue}/dead-letters"))["dead_letters"]),
        json!([0]),
    );
    let outcome = user.once("POST", &format!("{queue}/dead-letters/redrive"), json!({}))?;
    user.expect(outcome["remaining"].clone(), json!(0));
    user.expect(user.work(&queue, "ack")?["payload"].take(), json!(0));
    Some(())
}

pub fn key_order(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"partitions": 2}));
    let queue = user.subscribe(&stream, json!({"ordered_by_key": true}))?;
    for payload in 0..4 {
        user.publish(&stream, [json!({"payload": payload, "key": (payload % 2).to_string()})]);
    }
    user.work(&queue, "release")?;
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..4 {
        let record = user.work(&queue, "ack")?;
        by_key.entry(record["key"].to_string()).or_default().push(record["payload"].clone());
    }
    user.expect(by_key.into_values().collect(), json!([[0, 2], [1, 3]]));
    Some(())
}

pub fn change_filter(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"cleanup": "acked"}));
    let queue = user.subscribe(&stream, json!({"filter": {"type": "old"}}))?;
    user.subscribe(&stream, json!({"filter": {"type": "new"}}))?;
    user.publish(&stream, ["old", "new"].map(|it| json!({"type": it, "payload": it})));
    user.expect(user.work(&queue, "ack")?["payload"].take(), json!("new"));
    Some(())
}

pub fn priority(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    let queue = user.subscribe(&stream, json!({"max_in_flight": 1}))?;
    user.publish(&stream, [0, 9, 5].map(|it| json!({"payload": it, "priority": it})));
    let mut payloads = Vec::new();
    for _ in 0..3 {
        payloads.push(user.work(&queue, "ack")?["payload"].take());
    }
    // One whose lease was lost waits for its retry, and is overtaken meanwhile.
    (user.get(&queue)["delivered"] == 3).then(|| user.expect(payloads.into(), json!([9, 5, 0])))
}
