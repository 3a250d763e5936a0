//! A request for each API. They are sent in the order in which the broker lists them.

use kafka_protocol::messages::{
    leave_group_request::MemberIdentity, sync_group_request::SyncGroupRequestAssignment,
};
use mq_harness::kafka_transactions::Producer;

use super::{access::acl, admin::*, heartbeats::*, *};

/// A request, and a check of its answer.
pub type Sample = (Vec<u8>, Box<dyn Fn(bytes::Bytes) -> bool>);

fn sample<R: kafka_protocol::protocol::Request + 'static>(
    version: i16,
    request: R,
    is_right: fn(R::Response) -> bool,
) -> Sample {
    (
        encode(version, 7, &request),
        Box::new(move |frame| {
            Some(decode::<R>(version, frame)).is_some_and(|(id, it)| id == 7 && is_right(it))
        }),
    )
}

pub fn sample_of(key: ApiKey, v: i16) -> Sample {
    const UNKNOWN_MEMBER: i16 = 25;
    const UNKNOWN_PRODUCER: i16 = 49;
    let new = format!("new-{v}");
    let stranger = Producer { name: "unknown".into(), id: 1, epoch: 0 };
    match key {
        ApiKey::Produce => sample(v, produce_request("s", 0, values(&["a", "b"])), |it| {
            it.responses[0].partition_responses[0].base_offset >= 0
        }),
        ApiKey::Fetch if v >= 13 => sample(v, fetch_request("", &[1]), |it| {
            it.responses[0].partitions[0].error_code == Code::UnknownTopicId.code()
        }),
        ApiKey::Fetch => sample(v, fetch_request("s", &[1]), |it| {
            records_in(&it.responses[0].partitions[0])[0].offset == 1
        }),
        ApiKey::ListOffsets => {
            sample(v, offsets_request("s", 1), |it| it.topics[0].partitions[0].timestamp == 1000)
        }
        ApiKey::Metadata => sample(v, metadata_request(&["s"]), |it| {
            it.topics[0].partitions[0].leader_id == it.brokers[0].node_id
        }),
        ApiKey::OffsetCommit => sample(v, commit_request("g", ("", -1), "s", 1), |it| {
            it.topics[0].partitions[0].error_code == 0
        }),
        ApiKey::OffsetFetch if v >= 8 => {
            let groups = vec![build!(offset_fetch_request::OffsetFetchRequestGroup {
                group_id: text("g"),
                topics: None
            })];
            sample(v, build!(OffsetFetchRequest { groups }), |it| {
                it.groups[0].topics[0].partitions[0].committed_offset == 1
            })
        }
        ApiKey::OffsetFetch => sample(v, committed_request("g", "s"), |it| {
            it.topics[0].partitions[0].committed_offset == 1
        }),
        ApiKey::FindCoordinator if v >= 4 => {
            sample(v, build!(FindCoordinatorRequest { coordinator_keys: vec!["g".into()] }), |it| {
                it.coordinators[0].port == 9092
            })
        }
        ApiKey::FindCoordinator => {
            sample(v, build!(FindCoordinatorRequest { key: "g".into() }), |it| it.port == 9092)
        }
        ApiKey::JoinGroup => sample(v, join_request(&new, "", "s"), |it| !it.member_id.is_empty()),
        ApiKey::Heartbeat => sample(v, build!(HeartbeatRequest { group_id: text("g") }), |it| {
            it.error_code == UNKNOWN_MEMBER
        }),
        ApiKey::LeaveGroup => {
            let request = build!(LeaveGroupRequest {
                group_id: text("g"),
                members: vec![MemberIdentity::default(); usize::from(v >= 3)]
            });
            sample(v, request, |it| {
                it.members.first().map_or(it.error_code, |it| it.error_code) == UNKNOWN_MEMBER
            })
        }
        ApiKey::SyncGroup => {
            let assignments = vec![build!(SyncGroupRequestAssignment {
                assignment: consumer_bytes("s", Some(&[0]))
            })];
            sample(v, build!(SyncGroupRequest { group_id: text("g"), assignments }), |it| {
                it.error_code == UNKNOWN_MEMBER
            })
        }
        ApiKey::DescribeGroups => {
            sample(v, build!(DescribeGroupsRequest { groups: vec![text("new-0")] }), |it| {
                it.groups[0].members.len() == 1
            })
        }
        ApiKey::ListGroups => {
            sample(v, ListGroupsRequest::default(), |it| it.groups[0].group_id.as_str() == "g")
        }
        ApiKey::SaslHandshake => {
            sample(v, build!(SaslHandshakeRequest { mechanism: "PLAIN".into() }), |it| {
                it.error_code == 0
            })
        }
        ApiKey::SaslAuthenticate => sample(v, SaslAuthenticateRequest::default(), |it| {
            it.error_code == Code::IllegalSaslState.code()
        }),
        ApiKey::ApiVersions => {
            sample(v, ApiVersionsRequest::default(), |it| it.api_keys.len() == 46)
        }
        ApiKey::CreateTopics => sample(v, topic(&new, (1, 1), &[("retention.ms", "-1")]), |it| {
            it.topics[0].error_code == 0
        }),
        ApiKey::DeleteTopics if v >= 6 => {
            let topics =
                vec![build!(delete_topics_request::DeleteTopicState { name: Some(text("new-7")) })];
            sample(v, build!(DeleteTopicsRequest { topics }), |it| it.responses[0].error_code == 0)
        }
        ApiKey::DeleteTopics => sample(
            v,
            build!(DeleteTopicsRequest { topic_names: vec![text(&format!("new-{}", v + 1))] }),
            |it| it.responses[0].error_code == 0,
        ),
        ApiKey::DeleteRecords => {
            sample(v, purge_request("s", 1), |it| it.topics[0].partitions[0].low_watermark == 1)
        }
        ApiKey::InitProducerId => {
            sample(v, build!(InitProducerIdRequest { transactional_id: None }), |it| {
                it.producer_id.0 > 0
            })
        }
        ApiKey::DescribeConfigs => {
            sample(v, describe_request("s"), |it| it.results[0].configs.len() == 36)
        }
        ApiKey::AlterConfigs => {
            sample(v, replace_request("s"), |it| it.responses[0].error_code == 0)
        }
        ApiKey::IncrementalAlterConfigs => {
            sample(v, alter_request("s", &[(0, "segment.bytes", "65536")]), |it| {
                it.responses[0].error_code == 0
            })
        }
        ApiKey::CreatePartitions => {
            sample(v, grow_request("s", i32::from(v) + 2), |it| it.results[0].error_code == 0)
        }
        ApiKey::DeleteGroups => {
            sample(v, build!(DeleteGroupsRequest { groups_names: vec![text("none")] }), |it| {
                it.results[0].error_code == Code::GroupIdNotFound.code()
            })
        }
        ApiKey::DescribeCluster => sample(v, DescribeClusterRequest::default(), |it| {
            it.controller_id == it.brokers[0].broker_id
        }),
        ApiKey::OffsetForLeaderEpoch => {
            use offset_for_leader_epoch_request::*;
            let topics = vec![build!(OffsetForLeaderTopic {
                topic: text("s"),
                partitions: vec![Default::default()]
            })];
            sample(v, build!(OffsetForLeaderEpochRequest { topics }), |it| {
                it.topics[0].partitions[0].end_offset > 0
            })
        }
        ApiKey::AddPartitionsToTxn => sample(v, stranger.add_request("s", 0), |it| {
            it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
                == UNKNOWN_PRODUCER
        }),
        ApiKey::AddOffsetsToTxn => {
            sample(v, stranger.add_offsets_request("g"), |it| it.error_code == UNKNOWN_PRODUCER)
        }
        ApiKey::EndTxn => {
            sample(v, stranger.end_request(true), |it| it.error_code == UNKNOWN_PRODUCER)
        }
        ApiKey::TxnOffsetCommit => sample(v, stranger.commit_request("g", "s", 0), |it| {
            it.topics[0].partitions[0].error_code == UNKNOWN_PRODUCER
        }),
        ApiKey::ListTransactions => {
            sample(v, build!(ListTransactionsRequest { state_filters: vec!["Odd".into()] }), |it| {
                it.unknown_state_filters.len() == 1
            })
        }
        ApiKey::DescribeTransactions => sample(
            v,
            build!(DescribeTransactionsRequest { transactional_ids: vec![text("t")] }),
            |it| it.transaction_states[0].error_code == Code::TransactionalIdNotFound.code(),
        ),
        ApiKey::DescribeProducers => {
            let topics = vec![build!(describe_producers_request::TopicRequest {
                name: text("s"),
                partition_indexes: vec![0]
            })];
            sample(v, build!(DescribeProducersRequest { topics }), |it| {
                it.topics[0].partitions[0].error_code == 0
            })
        }
        ApiKey::OffsetDelete => {
            sample(v, delete_offsets_request("g"), |it| it.topics[0].partitions[0].error_code == 0)
        }
        ApiKey::ConsumerGroupHeartbeat => {
            sample(v, beat_request("m", 0), |it| it.assignment.is_some())
        }
        ApiKey::ConsumerGroupDescribe => {
            sample(v, build!(ConsumerGroupDescribeRequest { group_ids: vec![text("new")] }), |it| {
                it.groups[0].members.len() == 1
            })
        }
        ApiKey::ShareGroupHeartbeat => {
            sample(v, share_beat_request(), |it| it.assignment.is_some())
        }
        ApiKey::ShareGroupDescribe => {
            sample(v, build!(ShareGroupDescribeRequest { group_ids: vec![text("q")] }), |it| {
                it.groups[0].members.len() == 1
            })
        }
        ApiKey::ShareFetch => {
            sample(v, share_fetch_request(uuid::Uuid::nil(), 5, &[(0, 1)]), |it| {
                it.error_code == Code::ShareSessionNotFound.code()
            })
        }
        ApiKey::ShareAcknowledge => {
            use share_acknowledge_request::*;
            let acknowledgement_batches =
                vec![build!(AcknowledgementBatch { acknowledge_types: vec![1] })];
            let topics = vec![build!(AcknowledgeTopic {
                partitions: vec![build!(AcknowledgePartition { acknowledgement_batches })]
            })];
            let request = build!(ShareAcknowledgeRequest {
                group_id: Some(text("q")),
                member_id: Some(text("m")),
                share_session_epoch: 5,
                topics
            });
            sample(v, request, |it| it.error_code == Code::ShareSessionNotFound.code())
        }
        ApiKey::DescribeAcls => sample(v, DescribeAclsRequest::default(), |it| it.error_code == 0),
        ApiKey::CreateAcls => {
            sample(v, build!(CreateAclsRequest { creations: vec![acl("nobody", 3)] }), |it| {
                it.results.len() == 1
            })
        }
        ApiKey::DeleteAcls => {
            sample(v, build!(DeleteAclsRequest { filters: vec![Default::default()] }), |it| {
                it.filter_results[0].error_code == 0
            })
        }
        ApiKey::DescribeLogDirs => {
            sample(v, build!(DescribeLogDirsRequest { topics: None }), |it| {
                it.results[0].topics[0].partitions[0].partition_size > 0
            })
        }
        ApiKey::ListPartitionReassignments => {
            sample(v, ListPartitionReassignmentsRequest::default(), |it| it.error_code == 0)
        }
        other => panic!("{other:?} is advertised and has no sample"),
    }
}
