//! A small volume that something else fills.

use std::{
    fs::{self, File},
    io::Write,
};

use mq_harness::{Broker, Workload, eventually};
use serde_json::json;

use crate::volume::Volume;

fn fill(volume: &Volume) {
    let mut filler = File::options().create(true).append(true).open(volume.path("filler")).unwrap();
    for bytes in [1 << 20, 4096] {
        while filler.write_all(&vec![1; bytes]).is_ok() {}
        let _ = filler.sync_all();
    }
}

#[test]
fn a_disk_that_fills_during_publishing_refuses_only_publishes_and_recovers_by_itself() {
    // With no floor, the broker meets the full disk itself instead of stopping short of it.
    for args in [&[][..], &["--min-free-bytes", "0"]] {
        let volume = Volume::new(128);
        let mut broker = Broker::at(&volume.path("data"), args);
        let workload = Workload::new(&broker, &["quorum", "local-append"]);
        for stream in ["s", "doomed"] {
            broker.create(stream, json!({}));
            broker.fill(stream, 0, ["kept"]);
        }
        broker.fill("s", 0, 0..2);
        let mut queue = broker.subscribe("s", "q", json!({}));
        let publish = |broker: &Broker| broker.publish("s", json!({"payload": "x".repeat(10_000)}));
        workload.run_until(&broker, 500, || {
            fill(&volume);
            eventually("publishes are refused", || publish(&broker).status == 507);
        });

        for restart in [false, true] {
            fill(&volume);
            if restart {
                broker.crash_and_restart();
            }
            publish(&broker).fails(507, "write_not_allowed");
            assert_eq!(broker.health()["storage"]["status"], "degraded");
            workload.check(&broker);
            queue.reconnect();
            assert_eq!(queue.settle("ack", &queue.receive(1)), 1);
            (0..200).for_each(|_| {
                drop(broker.post("s/groups/g/commit", json!({"next_offset": 1})).is(200))
            });
        }
        broker
            .command_with(
                "purge",
                "stream:doomed",
                json!({"confirm": "stream:doomed", "reason": "room"}),
            )
            .is(200);
        broker.call("DELETE", "doomed", "").is(204);

        fs::remove_file(volume.path("filler")).unwrap();
        eventually("publishes are taken again", || publish(&broker).status == 201);
        workload.run_until(&broker, 200, || ());
        broker.stop();
        broker.launch();
        workload.check(&broker);
        assert_eq!(broker.health()["status"], "ok");
    }
}

#[test]
fn deleting_a_stream_frees_a_disk_that_the_broker_filled_itself() {
    let volume = Volume::new(64);
    let broker = Broker::at(&volume.path("data"), &["--min-free-bytes", "0"]);
    let record = json!({"payload": "x".repeat(200_000)});
    for stream in ["hog", "small"] {
        broker.create(stream, json!({}));
    }
    let accepted = std::iter::repeat_with(|| broker.publish("hog", &record))
        .take_while(|answer| answer.status == 201)
        .count();
    assert_eq!(broker.payloads("hog").as_array().unwrap().len(), accepted);
    broker.call("DELETE", "hog", "").is(204);
    eventually("publishes are taken again", || broker.publish("small", &record).status == 201);
}

#[test]
fn with_the_reserve_gone_changes_are_refused_cleanly_until_there_is_room() {
    let volume = Volume::new(32);
    let mut broker = Broker::at(&volume.path("data"), &[]);
    broker.create("s", json!({}));
    broker.fill("s", 0, 0..3);
    let queue = broker.subscribe("s", "q", json!({"lease_ms": 600_000}));
    let ids = mq_harness::column(&queue.receive(1), "delivery_id");
    let commit =
        |next_offset: u64| broker.post("s/groups/g/commit", json!({"next_offset": next_offset}));
    // Each of these takes two kilobytes of the log.
    let churn = |number: u64| {
        broker.post("s/groups/other/poll", json!({"consumer_id": format!("{number:01000}")})).status
            == 200
            && broker
                .post("s/groups/other/leave", json!({"consumer_id": format!("{number:01000}")}))
                .status
                == 200
    };
    commit(1).is(200);
    assert!(churn(0));
    for number in (1..).take_while(|number| churn(*number)) {
        if number % 20 == 1 {
            fill(&volume);
        }
    }
    eventually("commits are refused", || commit(1).status != 200);
    commit(2).fails(507, "write_not_allowed");
    queue.post("ack", json!({"delivery_ids": ids})).fails(507, "write_not_allowed");
    assert_eq!(broker.payloads("s"), json!([0, 1, 2]));

    fs::remove_file(volume.path("filler")).unwrap();
    eventually("publishes are taken again", || {
        broker.publish("s", json!({"payload": 3})).status == 201
    });
    assert_eq!(queue.post("ack", json!({"delivery_ids": ids})).is(200)["accepted"], 1);
    broker.crash_and_restart();
    assert_eq!(broker.get("s/groups/g").is(200)["partitions"][0]["next_offset"], 1);
}
