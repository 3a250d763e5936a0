//! What this node has on its disk, and which replicas are moving.

use std::{collections::BTreeSet, sync::Arc};

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        DescribeLogDirsRequest, DescribeLogDirsResponse, ListPartitionReassignmentsRequest,
        ListPartitionReassignmentsResponse, TopicName,
        describe_log_dirs_response::{
            DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
        },
        list_partition_reassignments_response::{
            OngoingPartitionReassignment, OngoingTopicReassignment,
        },
    },
};
use mq_actors::{PartitionInfo, ReplicaStatus};
use mq_api::build;
use mq_model::{ShardId, StreamDef};

use crate::{
    apis::policy,
    failure::Failure,
    metadata::Nodes,
    request::{Request, to_topic},
};

policy!(SHOW: STREAM_SHOW, "DescribeLogDirs");

/// The partitions that a request is about: those that it names, or all that its caller may see.
struct Selection(Option<BTreeSet<(TopicName, i32)>>);

impl Selection {
    fn new(named: Option<impl Iterator<Item = (TopicName, Vec<i32>)>>) -> Self {
        let each =
            |(name, all): (TopicName, Vec<i32>)| all.into_iter().map(move |it| (name.clone(), it));
        Self(named.map(|all| all.flat_map(each).collect()))
    }

    fn partitions(&self, stream: &StreamDef) -> Vec<(i32, ShardId)> {
        let (name, all) = (to_topic(&stream.name.name), (0..).zip(stream.shards.iter().copied()));
        all.filter(|(index, _)| {
            self.0.as_ref().is_none_or(|it| it.contains(&(name.clone(), *index)))
        })
        .collect()
    }
}

pub async fn log_dirs(request: &Request, asked: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let selection =
        Selection::new(asked.topics.map(|all| all.into_iter().map(|it| (it.topic, it.partitions))));
    let nodes = Nodes::of(request);
    let is_here = |shard| {
        nodes
            .shard(shard)
            .is_none_or(|it| it.replicas.iter().any(|it| nodes.number(it.node) == nodes.own))
    };
    let own = |stream: &StreamDef| {
        Vec::from_iter(selection.partitions(stream).into_iter().filter(|it| is_here(it.1)))
    };
    let streams: Vec<Arc<StreamDef>> =
        request.streams(&SHOW).into_iter().filter(|it| !own(it).is_empty()).collect();
    let described = request.broker().streams().partitions_of_each(&streams).await;
    let outcome = described.into_iter().collect::<Result<Vec<_>, _>>();
    let outcome = outcome.map_err(|it| Failure::from(it).if_passing(Code::KafkaStorageError));
    let describe = |(stream, all): (&Arc<StreamDef>, &Vec<PartitionInfo>)| {
        let partitions = own(stream).into_iter().filter_map(|(partition_index, _)| {
            let info = all.iter().find(|it| it.partition.cast_signed() == partition_index)?;
            let partition_size = (info.bytes - info.archived_bytes).cast_signed();
            Some(build!(DescribeLogDirsPartition { partition_index, partition_size }))
        });
        build!(DescribeLogDirsTopic {
            name: to_topic(&stream.name.name),
            partitions: partitions.collect()
        })
    };
    // The disk is shared by all tenants.
    let disk = Some(request.broker().monitor().disk_usage())
        .filter(|_| request.caller.principal().is_broker_admin());
    let results = vec![build!(DescribeLogDirsResult {
        error_code: request.code(&outcome),
        log_dir: "/data".into(),
        topics: streams.iter().zip(outcome.iter().flatten()).map(describe).collect(),
        total_bytes: disk.as_ref().map_or(-1, |it| it.total_bytes.cast_signed()),
        usable_bytes: disk.as_ref().map_or(-1, |it| it.free_bytes.cast_signed()),
    })];
    build!(DescribeLogDirsResponse { results })
}

/// A partition moves with its shard.
pub async fn reassignments(
    request: &Request,
    asked: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let selection = Selection::new(
        asked.topics.map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes))),
    );
    let nodes = Nodes::of(request);
    let describe = |(partition_index, shard)| {
        let replicas = &nodes.shard(shard)?.replicas;
        let those = |pick: fn(&&ReplicaStatus) -> bool| {
            Vec::from_iter(replicas.iter().filter(pick).map(|it| nodes.number(it.node)))
        };
        let (adding_replicas, removing_replicas) =
            (those(|it| !it.is_voter), those(|it| !it.is_wanted));
        (adding_replicas.len() + removing_replicas.len() > 0).then(|| {
            build!(OngoingPartitionReassignment {
                partition_index,
                replicas: those(|_| true),
                adding_replicas,
                removing_replicas
            })
        })
    };
    let topics = request.streams(&SHOW).into_iter().map(|stream| {
        let partitions = selection.partitions(&stream).into_iter().filter_map(describe).collect();
        build!(OngoingTopicReassignment { name: to_topic(&stream.name.name), partitions })
    });
    build!(ListPartitionReassignmentsResponse {
        error_message: None,
        topics: topics.filter(|it| !it.partitions.is_empty()).collect()
    })
}
