//! The groups that the broker assigns for, and membership that outlives its coordinator.

use kafka_protocol::messages::{
    consumer_group_heartbeat_request::TopicPartitions, share_fetch_request as share,
};
use mq_harness::{Cluster, payloads_of};

use super::{groups::*, *};

pub fn beat_request(member: &str, member_epoch: i32) -> ConsumerGroupHeartbeatRequest {
    build!(ConsumerGroupHeartbeatRequest {
        group_id: text("new"),
        member_id: text(member),
        member_epoch,
        rebalance_timeout_ms: 60_000,
        subscribed_topic_names: Some(vec![text("s")]),
        topic_partitions: Some(Vec::new()),
    })
}

struct Member {
    id: &'static str,
    epoch: i32,
    owned: Vec<TopicPartitions>,
}

impl Member {
    fn new(id: &'static str) -> Self {
        Self { id, epoch: 0, owned: Vec::new() }
    }

    /// Gives the partitions that it has afterwards.
    fn beat(&mut self, kafka: &mut Kafka) -> Vec<i32> {
        let request =
            beat_request(self.id, self.epoch).with_topic_partitions(Some(self.owned.clone()));
        let answer = kafka.call(1, &request);
        assert_eq!(answer.error_code, 0);
        self.epoch = answer.member_epoch;
        if let Some(given) = answer.assignment {
            let given = given.topic_partitions.into_iter();
            self.owned = given
                .map(|it| {
                    build!(TopicPartitions { topic_id: it.topic_id, partitions: it.partitions })
                })
                .collect();
        }
        self.owned.iter().flat_map(|it| it.partitions.clone()).collect()
    }

    fn commit(&self, kafka: &mut Kafka, epoch: i32) -> i16 {
        kafka.call(9, &commit_request("new", (self.id, epoch), "s", 0)).topics[0].partitions[0]
            .error_code
    }
}

#[test]
fn a_partition_moves_only_once_it_is_given_up_and_the_members_outlive_a_crash() {
    let (mut broker, mut kafka) = start(json!({"partitions": 2}));
    let (mut one, mut two) = (Member::new("one"), Member::new("two"));
    assert_eq!(one.beat(&mut kafka), [0, 1]);
    assert!(two.beat(&mut kafka).is_empty());
    let (first_epoch, kept) = (one.epoch, one.beat(&mut kafka));
    assert!(kept.len() == 1 && two.beat(&mut kafka).is_empty());
    assert_eq!(one.beat(&mut kafka), kept);
    assert_eq!(two.beat(&mut kafka), [1 - kept[0]]);
    assert_eq!(one.commit(&mut kafka, first_epoch), Code::StaleMemberEpoch.code());

    broker.crash_and_restart();
    let mut kafka = broker.kafka();
    assert_eq!((one.commit(&mut kafka, one.epoch), one.beat(&mut kafka)), (0, kept));
    assert_eq!(
        column(&broker.get("s/groups/new").is(200)["members"], "consumer_id"),
        json!(["one", "two"])
    );
    assert_eq!(
        kafka.call(3, &join_request("new", "", "s")).error_code,
        Code::InconsistentGroupProtocol.code()
    );

    broker.steer("pause", "group:s/new");
    assert!(one.beat(&mut kafka).is_empty());
    broker.steer("resume", "group:s/new");
    broker.call("PATCH", "s", json!({"partitions": 3})).is(200);
    kafka.call(1, &beat_request("two", -1));
    eventually("it has all", || one.beat(&mut kafka) == [0, 1, 2]);
}

#[test]
fn a_commit_is_taken_by_a_new_coordinator() {
    let mut cluster = Cluster::with_kafka();
    let member = settle_alone(&mut cluster[0].kafka(), &join_request("g", "", "s"), 3);
    let passing =
        [Code::NotCoordinator, Code::CoordinatorNotAvailable, Code::CoordinatorLoadInProgress];
    for victim in 0..3 {
        cluster[victim].kill();
        let mut kafka = cluster[(victim + 1) % 3].kafka();
        eventually("it is taken", || {
            let code = commit(&mut kafka, (&member, 1), "s", 0);
            assert!(code == 0 || passing.iter().any(|it| it.code() == code), "{code}");
            code == 0
        });
        cluster[victim].launch();
        cluster.settle();
    }
}

#[test]
fn members_that_start_together_get_one_assignment() {
    let mut broker = Broker::stopped(&[]);
    broker.set_flag("kafka-listen", broker.kafka_address());
    broker.launch();
    broker.create("s", json!({}));
    let mut members = [(); 3].map(|()| broker.kafka());
    let request = join_request("g", "", "s").with_rebalance_timeout_ms(60_000);
    members.iter_mut().for_each(|it| it.send(3, &request));
    assert_eq!(members.map(|mut it| it.receive::<JoinGroupRequest>(3).generation_id), [1; 3]);
}

#[test]
fn a_group_of_any_name_works_in_the_api_and_the_cli_and_may_commit_past_the_end() {
    let (broker, mut kafka) = start(json!({}));
    for (name, escaped) in [
        ("svc:orders", "svc:orders"),
        ("team/app", "team%2Fapp"),
        ("my \"group\"", "my%20%22group%22"),
    ] {
        assert_eq!(
            kafka.call(8, &commit_request(name, ("", -1), "s", 7)).topics[0].partitions[0]
                .error_code,
            0
        );
        assert_eq!(
            kafka.call(7, &committed_request(name, "s")).topics[0].partitions[0].committed_offset,
            7
        );
        assert_eq!(broker.get(&format!("s/groups/{escaped}")).is(200)["lag"], 0);
        assert_has(&broker.cli(&["group", "show", "s", name]).text(), &[name]);
        broker.steer("pause", &format!("group:s/{name}"));
    }
    let exported = broker.write("all.toml", broker.cli(&["definitions", "export"]).text());
    assert_has(&std::fs::read_to_string(&exported).unwrap(), &["team/app"]);
    broker.cli(&["definitions", "plan", &exported]).text();
    let site = Broker::with(&["--site", "b"]);
    broker.define(
        "replication/bindings/b",
        json!({"stream": "s", "target_site": "b", "target_url": site.url}),
    );
    broker.fill("s", 0, ["a"]);
    eventually("the other site has the group", || site.get("s/groups/team%2Fapp").status == 200);
    assert_has(&broker.get("/metrics").text, &[r#"group="my \"group\"""#]);
    assert_eq!(
        kafka.call(0, &delete_offsets_request("team/app")).topics[0].partitions[0].error_code,
        0
    );
    assert_eq!(
        kafka.call(7, &committed_request("team/app", "s")).topics[0].partitions[0].committed_offset,
        -1
    );
}

pub fn delete_offsets_request(group: &str) -> OffsetDeleteRequest {
    use offset_delete_request::*;
    let topics = vec![build!(OffsetDeleteRequestTopic {
        name: text("s"),
        partitions: vec![Default::default()]
    })];
    build!(OffsetDeleteRequest { group_id: text(group), topics })
}

pub fn share_beat_request() -> ShareGroupHeartbeatRequest {
    build!(ShareGroupHeartbeatRequest {
        group_id: text("q"),
        member_id: text("m"),
        subscribed_topic_names: Some(vec![text("s")])
    })
}

/// Each of `acks` is an offset with its verdict.
pub fn share_fetch_request(
    topic_id: uuid::Uuid,
    share_session_epoch: i32,
    acks: &[(i64, i8)],
) -> ShareFetchRequest {
    let batches = acks.iter().map(|&(offset, verdict)| {
        build!(share::AcknowledgementBatch {
            first_offset: offset,
            last_offset: offset,
            acknowledge_types: vec![verdict]
        })
    });
    let partitions =
        vec![build!(share::FetchPartition { acknowledgement_batches: batches.collect() })];
    build!(ShareFetchRequest {
        group_id: Some(text("q")),
        member_id: Some(text("m")),
        share_session_epoch,
        max_wait_ms: 500,
        max_records: 10,
        topics: vec![build!(share::FetchTopic { topic_id, partitions })],
    })
}

#[test]
fn a_share_group_is_a_subscription_with_its_retries_dead_letters_and_trace() {
    let (broker, mut kafka) = start(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker
        .publish_all("s", ["a", "b", "c", "d"].map(|it| json!({"payload": it, "message_id": it})));
    let id = kafka.call(1, &share_beat_request()).assignment.unwrap().topic_partitions[0].topic_id;
    let mut epochs = 0..;
    let mut fetch = |acks: &[(i64, i8)]| {
        let mut answer = kafka.call(1, &share_fetch_request(id, epochs.next().unwrap(), acks));
        let part = answer.responses.pop().map(|mut it| it.partitions.remove(0)).unwrap_or_default();
        assert_eq!([answer.error_code, part.error_code], [0, 0]);
        let acquired = part
            .acquired_records
            .iter()
            .map(|it| (it.first_offset..=it.last_offset, it.delivery_count));
        (part.acknowledge_error_code, Vec::from_iter(acquired))
    };
    assert_eq!(fetch(&[]), (0, vec![(0..=3, 1)]));
    assert_eq!(queue.receive(9), json!([]));
    assert_eq!(fetch(&[(0, 1), (1, 2), (2, 3)]).0, 0);
    assert_eq!(fetch(&[(0, 1)]).0, Code::InvalidRecordState.code());
    eventually("the released one is back", || fetch(&[]).1 == [(1..=1, 2)]);
    assert_eq!(fetch(&[(1, 1)]).0, 0);
    assert_eq!(payloads_of(&queue.dead_letters()), json!(["c"]));
    assert_eq!(broker.show("messages/a/history")["fates"][0]["fate"], "acked");
    // What it holds is free as soon as its connection ends.
    drop(kafka);
    assert_eq!(payloads_of(&queue.wait()), json!(["d"]));
}

#[test]
fn records_that_come_after_a_share_fetch_was_answered_go_back_without_using_an_attempt() {
    let (broker, mut kafka) = start(json!({}));
    broker.create_all(&["late"]);
    let queues = ["s", "late"].map(|it| broker.subscribe(it, "q", json!({"lease_ms": 600_000})));
    broker.fill("s", 0, ["a"]);
    let ids = kafka.call(12, &metadata_request(&["s", "late"])).topics;
    let mut request = share_fetch_request(ids[0].topic_id, 0, &[]).with_max_wait_ms(5000);
    request.topics.extend(share_fetch_request(ids[1].topic_id, 0, &[]).topics);
    assert_eq!(kafka.call(1, &request).error_code, 0);
    broker.fill("late", 0, ["b"]);
    assert_eq!(queues[1].wait()[0]["attempt"], 1);
}
