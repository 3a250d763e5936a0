//! Committing and fetching offsets, which are the groups' cursors.

use futures_util::future::join_all;
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest, OffsetFetchResponse,
        TopicName,
        offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
        offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic},
        offset_fetch_response::{OffsetFetchResponsePartition, OffsetFetchResponseTopic},
    },
};
use mq_actors::Commit;
use mq_api::build;
use mq_model::{Action, GroupDef, Name, Offset, coordination::Call};

use super::identity;
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, to_topic},
};

policy!(COMMIT: "group.commit", Traffic, "OffsetCommit", [Consume, Manage]);
policy!(SHOW: "group.show", Look, "OffsetFetch", [Observe, Consume, Manage]);
/// Kafka's own default.
const NOTE_BYTES: usize = 4096;
/// Commits that are under way together, and so share a sync.
const COMMITS_AT_ONCE: usize = 1024;

async fn open(
    request: &Request,
    group: &Outcome<Name>,
    asked: &OffsetCommitRequestTopic,
) -> Outcome<(Topic, GroupDef)> {
    let group = group.as_ref().map_err(Failure::clone)?;
    let topic = request.topic(&COMMIT, &asked.name)?;
    let def = request
        .broker()
        .use_group(&topic.stream, group, || topic.caller.author_of_group(group))
        .await;
    def.map_err(|error| topic.caller.refused(error).into()).map(|def| (topic, def))
}

async fn commit_one(
    request: &Request,
    target: &Outcome<(Topic, GroupDef)>,
    asked: &OffsetCommitRequestPartition,
) -> OffsetCommitResponsePartition {
    let committed = async {
        let (topic, group) = target.as_ref().map_err(Failure::clone)?;
        let note = asked.committed_metadata.as_deref().unwrap_or_default().to_owned();
        if note.len() > NOTE_BYTES {
            return Err(Failure::new(
                Code::OffsetMetadataTooLarge,
                format!("a commit's metadata may have {NOTE_BYTES} bytes"),
            ));
        }
        let commit = Commit {
            partition: topic.partition(asked.partition_index)?,
            next_offset: Offset(asked.committed_offset.cast_unsigned()),
            note,
            ..Commit::default()
        };
        // It is fenced if a member that uses HTTP has the partition.
        request.broker().commit(&topic.stream, group, commit).await.map_err(|it| {
            Failure::from(it).recode(Code::InvalidProducerEpoch, Code::UnknownMemberId)
        })?;
        topic.caller.count(1, 0);
        Ok(())
    };
    build!(OffsetCommitResponsePartition {
        partition_index: asked.partition_index,
        error_code: request.code(&committed.await.map_err(Failure::for_group))
    })
}

pub async fn commit(request: &Request, asked: OffsetCommitRequest) -> OffsetCommitResponse {
    let allowed = async {
        let group = request.group(&asked.group_id, COMMIT.need.actions())?;
        let call = Call::MayCommit(
            identity(&asked.member_id, &asked.group_instance_id),
            asked.generation_id_or_member_epoch,
        );
        request.call(&group, call).await.map(|_| group)
    };
    let (group, mut targets, mut outcomes) = (allowed.await, Vec::new(), Vec::new());
    for topic in &asked.topics {
        targets.push(open(request, &group, topic).await);
    }
    let mut parts = Vec::new();
    for (topic, target) in asked.topics.iter().zip(&targets) {
        parts.extend(std::iter::repeat(target).zip(&topic.partitions));
    }
    for chunk in parts.chunks(COMMITS_AT_ONCE) {
        let commits: Vec<_> =
            chunk.iter().map(|(target, part)| commit_one(request, target, part)).collect();
        outcomes.extend(join_all(commits).await);
    }
    let mut outcomes = outcomes.into_iter();
    let answer = |it: &OffsetCommitRequestTopic| {
        build!(OffsetCommitResponseTopic {
            name: it.name.clone(),
            partitions: outcomes.by_ref().take(it.partitions.len()).collect()
        })
    };
    build!(OffsetCommitResponse { topics: asked.topics.iter().map(answer).collect() })
}

/// A topic or a partition that does not exist has no offset, which is no error.
fn cursor(
    request: &Request,
    topic: &Outcome<Topic>,
    group: &Name,
    partition_index: i32,
) -> OffsetFetchResponsePartition {
    let broker = request.broker();
    let found = topic.as_ref().ok().and_then(|topic| {
        let (id, partition) =
            (broker.group(&topic.stream, group).ok()?.id, topic.partition(partition_index).ok()?);
        broker.with_partition(&topic.stream, partition, |it| it.cursor(id).cloned()).ok()?
    });
    let is_absent = topic.as_ref().is_err_and(|it| it.code == Code::UnknownTopicOrPartition);
    let (offset, note) = found.map(|it| (it.next_offset, it.note)).unwrap_or_default();
    build!(OffsetFetchResponsePartition {
        partition_index,
        committed_offset: offset.map_or(-1, |it| it.0.cast_signed()),
        metadata: Some(note.into()),
        error_code: if is_absent { 0 } else { request.code(topic) },
    })
}

async fn cursors(
    request: &Request,
    id: &str,
    named: Option<Vec<(TopicName, Vec<i32>)>>,
) -> Outcome<Vec<OffsetFetchResponseTopic>> {
    const LOOK: &[Action] = &[Action::Observe, Action::Consume, Action::Manage];
    let (group, broker, is_listing) = (request.group(id, LOOK)?, request.broker(), named.is_none());
    let named = named.unwrap_or_else(|| {
        let read = request.streams(&SHOW).into_iter().filter(|it| broker.group(it, &group).is_ok());
        read.map(|it| (to_topic(&it.name.name), (0..it.config.partitions as i32).collect()))
            .collect()
    });
    let topics: Vec<_> = named.iter().map(|(name, _)| request.topic(&SHOW, name)).collect();
    let shards: Vec<_> = topics
        .iter()
        .flatten()
        .flat_map(|it| &it.stream.shards)
        .copied()
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect();
    broker.catch_up(&shards).await.map_err(|it| Failure::from(it).for_group())?;
    let mut seen = std::collections::BTreeSet::new();
    let answers = named.into_iter().zip(&topics).map(|((name, indexes), topic)| {
        let all = indexes
            .into_iter()
            .filter(|index| seen.insert((name.clone(), *index)))
            .map(|index| cursor(request, topic, &group, index));
        let partitions = all.filter(|it| !is_listing || it.committed_offset >= 0).collect();
        build!(OffsetFetchResponseTopic { name, partitions })
    });
    Ok(answers.filter(|it| !is_listing || !it.partitions.is_empty()).collect())
}

pub async fn committed(request: &Request, asked: OffsetFetchRequest) -> OffsetFetchResponse {
    let named: Option<Vec<_>> =
        asked.topics.map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
    let outcome = cursors(request, &asked.group_id, named.clone()).await;
    let error_code = request.code(&outcome);
    // Version 1 has no code for the whole.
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
    let topics = outcome.unwrap_or_else(|_| {
        named.into_iter().flatten().filter(|_| request.version < 2).map(refuse).collect()
    });
    build!(OffsetFetchResponse { error_code, topics })
}
