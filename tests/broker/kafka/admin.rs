//! Topics, configs and groups, as an administrator sees them.

use std::collections::BTreeMap;

use kafka_protocol::messages::{
    create_partitions_request::*, create_topics_request::*, delete_records_request::*,
    describe_configs_request::*,
};

use super::*;

pub fn topic(
    name: &str,
    (num_partitions, replication_factor): (i32, i16),
    configs: &[(&str, &str)],
) -> CreateTopicsRequest {
    let configs = configs
        .iter()
        .map(|(name, value)| {
            build!(CreatableTopicConfig { name: text(name), value: Some(text(value)) })
        })
        .collect();
    build!(CreateTopicsRequest {
        topics: vec![build!(CreatableTopic {
            name: text(name),
            num_partitions,
            replication_factor,
            configs
        })]
    })
}

pub fn describe_request(name: &str) -> DescribeConfigsRequest {
    build!(DescribeConfigsRequest {
        resources: vec![build!(DescribeConfigsResource {
            resource_type: 2,
            resource_name: text(name),
            configuration_keys: None
        })]
    })
}

pub fn alter_request(name: &str, edits: &[(i8, &str, &str)]) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::*;
    let edit = |&(config_operation, name, value): &(i8, &str, &str)| {
        build!(AlterableConfig { config_operation, name: text(name), value: Some(text(value)) })
    };
    let resource = build!(AlterConfigsResource {
        resource_type: 2,
        resource_name: text(name),
        configs: edits.iter().map(edit).collect()
    });
    build!(IncrementalAlterConfigsRequest { resources: vec![resource] })
}

pub fn replace_request(name: &str) -> AlterConfigsRequest {
    use alter_configs_request::*;
    let configs = vec![build!(AlterableConfig {
        name: "retention.ms".into(),
        value: Some("3600000".into())
    })];
    build!(AlterConfigsRequest {
        resources: vec![build!(AlterConfigsResource {
            resource_type: 2,
            resource_name: text(name),
            configs
        })]
    })
}

pub fn grow_request(name: &str, count: i32) -> CreatePartitionsRequest {
    build!(CreatePartitionsRequest {
        topics: vec![build!(CreatePartitionsTopic { name: text(name), count, assignments: None })]
    })
}

pub fn purge_request(name: &str, offset: i64) -> DeleteRecordsRequest {
    let partitions = vec![build!(DeleteRecordsPartition { offset })];
    build!(DeleteRecordsRequest {
        topics: vec![build!(DeleteRecordsTopic { name: text(name), partitions })]
    })
}

#[test]
fn topics_are_created_grown_purged_and_deleted_and_each_change_is_audited() {
    let (broker, mut kafka) = start(json!({"protected": true}));
    for (request, code) in [
        (topic("s", (1, 1), &[]), Code::TopicAlreadyExists),
        (topic("..", (1, 1), &[]), Code::InvalidTopicException),
        (topic("t", (0, 1), &[]), Code::InvalidPartitions),
        (topic("t", (1, 3), &[]), Code::InvalidReplicationFactor),
        (topic("t", (1, 1), &[("retention.ms", "soon")]), Code::InvalidConfig),
        (topic("t", (1, 1), &[("segment.bytes", "1")]), Code::InvalidConfig),
        (topic("t", (1, 1), &[("no.such", "1")]), Code::InvalidConfig),
    ] {
        assert_eq!(kafka.call(7, &request).topics[0].error_code, code.code());
    }
    let request = topic("t", (2, -1), &[("retention.ms", "60000"), ("segment.ms", "1")]);
    for request in [request.clone().with_validate_only(true), request] {
        assert_eq!(kafka.call(7, &request).topics[0].num_partitions, 2);
    }
    assert_eq!(
        [2, 3].map(|count| kafka.call(3, &grow_request("t", count)).results[0].error_code),
        [Code::InvalidPartitions.code(), 0]
    );
    let stream = broker.get("t").is(200);
    assert_eq!(
        (&stream["partitions"], &stream["retention"]["max_age_ms"]),
        (&json!(3), &json!(60_000))
    );

    (0..2).for_each(|partition| _ = kafka.produce("t", partition, values(&["a", "b", "c"])));
    let purged = [4, 2, 1, -1].map(|offset| {
        kafka.call(2, &purge_request("t", offset)).topics.remove(0).partitions.remove(0)
    });
    assert_eq!(
        purged.map(|it| (it.error_code, it.low_watermark)),
        [(Code::OffsetOutOfRange.code(), -1), (0, 2), (0, 2), (0, 3)]
    );
    assert_eq!(broker.get("t").is(200)["records"], 3);
    let deleted = kafka
        .call(5, &build!(DeleteTopicsRequest { topic_names: ["t", "s", "u"].map(text).into() }))
        .responses;
    assert_eq!(
        Vec::from_iter(deleted.iter().map(|it| it.error_code)),
        [0, Code::PolicyViolation.code(), Code::UnknownTopicOrPartition.code()]
    );
    let mut actions = broker.audit("log=changes");
    actions.dedup_by_key(|it| it["action"].clone());
    assert_eq!(
        column(&actions.into(), "action"),
        json!(["stream.create", "stream.update", "control.purge", "stream.delete"])
    );
}

#[test]
fn configs_are_the_streams_settings() {
    let (broker, mut kafka) = start(json!({}));
    let mut alter = |edits: &[(i8, &str, &str)]| {
        assert_eq!(kafka.call(1, &alter_request("s", edits)).responses[0].error_code, 0);
        let configs = kafka.call(4, &describe_request("s")).results.remove(0).configs;
        let all: BTreeMap<_, _> = configs
            .into_iter()
            .map(|it| (it.name.to_string(), it.value.unwrap().to_string()))
            .collect();
        ["cleanup.policy", "retention.ms", "retention.bytes"]
            .map(|name| all[name].clone())
            .join(" ")
    };
    assert_eq!(
        alter(&[(0, "retention.bytes", "-1"), (0, "retention.ms", "5000")]),
        "delete 5000 -1"
    );
    assert_eq!(alter(&[(2, "cleanup.policy", "compact")]), "delete,compact 5000 -1");
    assert_eq!(
        alter(&[(3, "cleanup.policy", "delete"), (1, "retention.bytes", "")]),
        "compact 5000 -1"
    );
    let settings = || ["cleanup", "when_full"].map(|field| broker.get("s").is(200)[field].take());
    assert_eq!(settings(), ["compact", "reject"]);
    assert_eq!(
        kafka.call(1, &alter_request("s", &[(0, "cleanup.policy", "keep")])).responses[0]
            .error_code,
        Code::InvalidConfig.code()
    );
    assert_eq!(kafka.call(2, &replace_request("s")).responses[0].error_code, 0);
    assert_eq!(settings(), ["delete", "reject"]);
}

#[test]
fn metadata_creates_a_topic_only_when_both_ends_allow_it_and_gives_the_advertised_address() {
    let (mut broker, mut kafka) = start(json!({}));
    let unknown = Code::UnknownTopicOrPartition.code();
    assert_eq!(
        kafka.call(4, &metadata_request(&["t"]).with_allow_auto_topic_creation(false)).topics[0]
            .error_code,
        unknown
    );
    let created = kafka.call(12, &metadata_request(&["t", "t"])).topics;
    let by_id = build!(MetadataRequest {
        topics: Some(vec![build!(MetadataRequestTopic {
            name: None,
            topic_id: created[0].topic_id
        })])
    });
    assert_eq!(kafka.call(12, &by_id).topics, created);
    assert_eq!(
        [0, 1].map(|version| kafka.call(version, &metadata_request(&[])).topics.len()),
        [2, 0]
    );
    broker.set_flag("kafka-auto-create", false);
    broker.set_flag("kafka-advertise", "mq.example:19092");
    broker.crash_and_restart();
    let metadata = broker.kafka().call(12, &metadata_request(&["u"]));
    assert_eq!(
        (
            metadata.topics[0].error_code,
            metadata.brokers[0].host.as_str(),
            metadata.brokers[0].port
        ),
        (unknown, "mq.example", 19092)
    );
}

#[test]
fn a_group_over_several_topics_is_listed_described_and_deleted_as_one() {
    let (broker, mut kafka) = start(json!({}));
    broker.create("t", json!({}));
    assert_eq!(["s", "t"].map(|topic| commit(&mut kafka, ("", -1), topic, 0)), [0, 0]);
    kafka.call(3, &join_request("live", "", "s"));
    let listed =
        kafka.call(4, &build!(ListGroupsRequest { states_filter: vec!["empty".into()] })).groups;
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it.group_id.as_str())), ["g"]);
    let groups = Vec::from(["g", "live", "none"].map(text));
    let described = kafka.call(5, &build!(DescribeGroupsRequest { groups: groups.clone() })).groups;
    assert_eq!(
        Vec::from_iter(described.iter().map(|it| it.group_state.as_str())),
        ["Empty", "CompletingRebalance", "Dead"]
    );
    let deleted = kafka.call(2, &build!(DeleteGroupsRequest { groups_names: groups })).results;
    assert_eq!(
        Vec::from_iter(deleted.iter().map(|it| it.error_code)),
        [0, Code::NonEmptyGroup.code(), Code::GroupIdNotFound.code()]
    );
    broker.get("t/groups/g").fails(404, "group_not_found");
}
