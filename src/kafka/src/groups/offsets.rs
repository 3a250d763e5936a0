//! Fetching and deleting a group's committed offsets.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest, OffsetFetchResponse,
        TopicName,
        offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic},
        offset_fetch_response::{
            OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
            OffsetFetchResponseTopic, OffsetFetchResponseTopics,
        },
    },
};
use mq_api::{ErrorCode, build};
use mq_model::{Cursor, Name};

use super::commits::{AT_ONCE, stored_cursor};
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, distinct, partition_of, to_topic},
};

policy!(SHOW: GROUP_SHOW, "OffsetFetch");
policy!(DELETE: GROUP_DELETE, "OffsetDelete");

type Named = Option<Vec<(TopicName, Vec<i32>)>>;

/// A topic or a partition that does not exist has no offset, which is no error.
async fn cursor(
    request: &Request,
    (topic, partition_index): (&Outcome<Topic>, i32),
    group: &Name,
    needs_stable: bool,
) -> Outcome<OffsetFetchResponsePartitions> {
    let (Cursor { next_offset, note, .. }, is_pending) =
        stored_cursor(topic, group, partition_index).await?;
    let (offset, error_code) = match topic {
        Ok(_) if is_pending && needs_stable => (None, Code::UnstableOffsetCommit.code()),
        Err(failure) if failure.code == Code::UnknownTopicOrPartition => (None, 0),
        _ => (next_offset, request.code(topic)),
    };
    Ok(build!(OffsetFetchResponsePartitions {
        partition_index,
        committed_offset: offset.map_or(-1, |it| it.0.cast_signed()),
        metadata: Some(note.into()),
        error_code,
    }))
}

async fn cursors(
    request: &Request,
    id: &str,
    named: Named,
    needs_stable: bool,
) -> Outcome<Vec<OffsetFetchResponseTopics>> {
    let (group, broker, is_listing) =
        (request.group(id, SHOW.need.actions())?, request.broker(), named.is_none());
    let named = named.unwrap_or_else(|| {
        let read =
            request.streams(&SHOW).into_iter().filter(|it| broker.groups().get(it, &group).is_ok());
        read.map(|it| (to_topic(&it.name.name), (0..it.config.partitions as i32).collect()))
            .collect()
    });
    let topics: Vec<_> = named.iter().map(|(name, _)| request.topic(&SHOW, name)).collect();
    let shards = Vec::from_iter(topics.iter().flatten().flat_map(|it| it.stream.distinct_shards()));
    broker.cluster().catch_up(&shards).await.map_err(|it| Failure::from(it).for_group())?;
    let (mut seen, mut answers) = (BTreeSet::new(), Vec::new());
    for ((name, mut indexes), topic) in named.into_iter().zip(&topics) {
        indexes.retain(|index| seen.insert((name.clone(), *index)));
        let mut partitions = Vec::new();
        for chunk in indexes.chunks(AT_ONCE) {
            let found = Vec::from_iter(
                chunk.iter().map(|index| cursor(request, (topic, *index), &group, needs_stable)),
            );
            partitions.extend(try_join_all(found).await.map_err(Failure::for_group)?);
        }
        partitions.retain(|it| !is_listing || it.committed_offset >= 0 || it.error_code != 0);
        if !is_listing || !partitions.is_empty() {
            answers.push(build!(OffsetFetchResponseTopics { name, partitions }));
        }
    }
    Ok(answers)
}

pub async fn committed(request: &Request, asked: OffsetFetchRequest) -> OffsetFetchResponse {
    if request.version < 8 {
        return committed_by_one(request, asked).await;
    }
    let mut groups = Vec::new();
    for it in distinct(asked.groups, |it| it.group_id.clone()) {
        let named = it
            .topics
            .map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
        let outcome = cursors(request, &it.group_id, named, asked.require_stable).await;
        let error_code = request.code(&outcome);
        groups.push(build!(OffsetFetchResponseGroup {
            group_id: it.group_id,
            error_code,
            topics: outcome.unwrap_or_default()
        }));
    }
    build!(OffsetFetchResponse { groups })
}

/// Before version 8, a request is for one group.
async fn committed_by_one(request: &Request, asked: OffsetFetchRequest) -> OffsetFetchResponse {
    let named: Named =
        asked.topics.map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
    let outcome = cursors(request, &asked.group_id, named.clone(), asked.require_stable).await;
    let error_code = request.code(&outcome);
    let convert = |it: OffsetFetchResponseTopics| {
        let partitions = it.partitions.into_iter().map(|it| {
            let OffsetFetchResponsePartitions {
                partition_index,
                committed_offset,
                metadata,
                error_code,
                ..
            } = it;
            build!(OffsetFetchResponsePartition {
                partition_index,
                committed_offset,
                metadata,
                error_code
            })
        });
        build!(OffsetFetchResponseTopic { name: it.name, partitions: partitions.collect() })
    };
    // Version 1 has no top-level error code, so each partition carries it.
    let refuse = |(name, indexes): (_, Vec<i32>)| {
        let refused = indexes.into_iter().map(|partition_index| {
            build!(OffsetFetchResponsePartition {
                partition_index,
                committed_offset: -1,
                error_code
            })
        });
        build!(OffsetFetchResponseTopic { name, partitions: refused.collect() })
    };
    let topics = match outcome {
        Ok(found) => found.into_iter().map(convert).collect(),
        Err(_) => named.into_iter().flatten().filter(|_| request.version < 2).map(refuse).collect(),
    };
    build!(OffsetFetchResponse { error_code, topics })
}

async fn delete_one(topic: &Outcome<Topic>, group: &Name, index: i32) -> Outcome<()> {
    let topic = topic.as_ref().map_err(Failure::clone)?;
    topic.forget_commit(group, partition_of(topic, index)?).await.map_err(|error| {
        match error.0.code {
            ErrorCode::GroupConflict => Failure::new(Code::GroupSubscribedToTopic, error.0.message),
            _ => Failure::from(error).for_group(),
        }
    })
}

pub async fn delete_offsets(request: &Request, asked: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let found =
        request.group(&asked.group_id, DELETE.need.actions()).and_then(|group| {
            match request.caller.stored_groups().contains_key(&group) {
                true => Ok(group),
                false => Err(Failure::new(Code::GroupIdNotFound, "no stream has that group")),
            }
        });
    let mut topics = Vec::new();
    for it in &asked.topics {
        let Ok(group) = &found else { break };
        let (topic, mut partitions) = (request.topic(&DELETE, &it.name), Vec::new());
        for partition_index in it.partitions.iter().map(|it| it.partition_index) {
            let error_code = request.code(&delete_one(&topic, group, partition_index).await);
            partitions.push(build!(OffsetDeleteResponsePartition { partition_index, error_code }));
        }
        topics.push(build!(OffsetDeleteResponseTopic { name: it.name.clone(), partitions }));
    }
    build!(OffsetDeleteResponse { error_code: request.code(&found), topics })
}
