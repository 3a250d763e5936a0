//! Committing and fetching offsets, which are the groups' cursors.

use futures_util::future::{join_all, try_join_all};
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
use mq_model::{Cursor, KafkaCommit, Name, Offset, coordination::Call};

use super::identity;
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, partition_of, to_topic},
};

policy!(COMMIT: GROUP_COMMIT_OR_SEEK, "OffsetCommit");
policy!(SHOW: GROUP_SHOW, "OffsetFetch");
/// The most metadata that a commit may carry, which is Kafka's default.
const NOTE_BYTES: usize = 4096;
/// Commits that are under way together, and so share a sync.
const COMMITS_AT_ONCE: usize = 1024;

/// How often a commit is tried. It is retried if its partition was claimed again while it was under
/// way.
const TRIES: usize = 5;

/// It is the default for a topic, a partition or a group that does not exist.
async fn stored_cursor(
    topic: &Outcome<Topic>,
    group: &Name,
    partition_index: i32,
) -> Outcome<Cursor> {
    let found = topic.as_ref().ok().and_then(|topic| {
        Some((topic, topic.group(group).ok()?, partition_of(topic, partition_index).ok()?))
    });
    let Some((topic, group, partition)) = found else { return Ok(Cursor::default()) };
    Ok(topic.caller.gateway.broker.groups().stored_cursor(&topic.stream, &group, partition).await?)
}

/// One partition's commit.
struct PartitionCommit<'a> {
    topic: &'a Outcome<Topic>,
    asked: &'a OffsetCommitRequestPartition,
    /// `None` while it has still to be tried.
    outcome: Option<Outcome<()>>,
    epoch: u64,
}

impl PartitionCommit<'_> {
    async fn read_epoch(&mut self, group: &Name) {
        match stored_cursor(self.topic, group, self.asked.partition_index).await {
            Ok(cursor) => self.epoch = cursor.kafka.epoch,
            Err(failure) => self.outcome = Some(Err(failure)),
        }
    }

    async fn commit(&mut self, group: &Name, is_member: bool) {
        let asked = self.asked;
        let committed = async {
            let topic = self.topic.as_ref().map_err(Failure::clone)?;
            let note = asked.committed_metadata.as_deref().unwrap_or_default().to_owned();
            if note.len() > NOTE_BYTES {
                return Err(Failure::new(
                    Code::OffsetMetadataTooLarge,
                    format!("a commit's metadata may have {NOTE_BYTES} bytes"),
                ));
            }
            let commit = Commit {
                partition: partition_of(topic, asked.partition_index)?,
                next_offset: Offset(asked.committed_offset.cast_unsigned()),
                note,
                kafka: Some(KafkaCommit { epoch: self.epoch, is_member }),
                ..Commit::default()
            };
            topic.commit(group, commit).await.map_err(|error| topic.caller.refused(error))?;
            Ok(())
        };
        let is_fenced =
            |it: &Outcome<()>| it.as_ref().is_err_and(|it| it.code == Code::InvalidProducerEpoch);
        self.outcome = Some(committed.await).filter(|it| !is_fenced(it));
    }
}

/// Reads each cursor's epoch before it asks the coordinator, so that a member that gets the
/// partition afterwards fences the commit.
async fn commit_all(
    request: &Request,
    asked: &OffsetCommitRequest,
    parts: &mut [PartitionCommit<'_>],
) -> Outcome<()> {
    let group = request.group(&asked.group_id, COMMIT.need.actions())?;
    let (who, generation) =
        (identity(&asked.member_id, &asked.group_instance_id), asked.generation_id_or_member_epoch);
    for _ in 0..TRIES {
        let mut open = Vec::from_iter(parts.iter_mut().filter(|it| it.outcome.is_none()));
        if open.is_empty() {
            return Ok(());
        }
        for chunk in open.chunks_mut(COMMITS_AT_ONCE) {
            join_all(Vec::from_iter(chunk.iter_mut().map(|it| it.read_epoch(&group)))).await;
        }
        open.retain(|it| it.outcome.is_none());
        request.call(&group, Call::MayCommit(who.clone(), generation)).await?;
        // If the group is new, one commit for each topic goes first and creates it.
        for of_topic in open.chunk_by_mut(|first, second| std::ptr::eq(first.topic, second.topic)) {
            let is_new = of_topic[0]
                .topic
                .as_ref()
                .is_ok_and(|it| request.broker().groups().get(&it.stream, &group).is_err());
            if is_new {
                of_topic[0].commit(&group, !who.member.is_empty()).await;
            }
        }
        open.retain(|it| it.outcome.is_none());
        for chunk in open.chunks_mut(COMMITS_AT_ONCE) {
            let commits = Vec::from_iter(
                chunk.iter_mut().map(|it| it.commit(&group, !who.member.is_empty())),
            );
            join_all(commits).await;
        }
    }
    Err(Failure::new(
        Code::UnknownMemberId,
        "the partition has been moved, or belongs to a member that uses HTTP",
    ))
}

pub async fn commit(request: &Request, asked: OffsetCommitRequest) -> OffsetCommitResponse {
    let (topics, mut parts) = (
        Vec::from_iter(asked.topics.iter().map(|it| request.topic(&COMMIT, &it.name))),
        Vec::new(),
    );
    for (it, topic) in asked.topics.iter().zip(&topics) {
        parts.extend(it.partitions.iter().map(|asked| PartitionCommit {
            topic,
            asked,
            outcome: None,
            epoch: 0,
        }));
    }
    let rest = commit_all(request, &asked, &mut parts).await;
    let mut outcomes = parts.into_iter().map(|it| {
        let outcome = it.outcome.unwrap_or_else(|| rest.clone()).map_err(Failure::for_group);
        build!(OffsetCommitResponsePartition {
            partition_index: it.asked.partition_index,
            error_code: request.code(&outcome)
        })
    });
    let answer = |it: &OffsetCommitRequestTopic| {
        build!(OffsetCommitResponseTopic {
            name: it.name.clone(),
            partitions: outcomes.by_ref().take(it.partitions.len()).collect()
        })
    };
    build!(OffsetCommitResponse { topics: asked.topics.iter().map(answer).collect() })
}

/// A topic or a partition that does not exist has no offset, which is no error.
async fn cursor(
    request: &Request,
    topic: &Outcome<Topic>,
    group: &Name,
    partition_index: i32,
) -> Outcome<OffsetFetchResponsePartition> {
    let Cursor { next_offset: offset, note, .. } =
        stored_cursor(topic, group, partition_index).await?;
    let is_absent = topic.as_ref().is_err_and(|it| it.code == Code::UnknownTopicOrPartition);
    Ok(build!(OffsetFetchResponsePartition {
        partition_index,
        committed_offset: offset.map_or(-1, |it| it.0.cast_signed()),
        metadata: Some(note.into()),
        error_code: if is_absent { 0 } else { request.code(topic) },
    }))
}

async fn cursors(
    request: &Request,
    id: &str,
    named: Option<Vec<(TopicName, Vec<i32>)>>,
) -> Outcome<Vec<OffsetFetchResponseTopic>> {
    let (group, broker, is_listing) =
        (request.group(id, SHOW.need.actions())?, request.broker(), named.is_none());
    let named = named.unwrap_or_else(|| {
        let read =
            request.streams(&SHOW).into_iter().filter(|it| broker.groups().get(it, &group).is_ok());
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
    broker.cluster().catch_up(&shards).await.map_err(|it| Failure::from(it).for_group())?;
    let (mut seen, mut answers) = (std::collections::BTreeSet::new(), Vec::new());
    for ((name, mut indexes), topic) in named.into_iter().zip(&topics) {
        indexes.retain(|index| seen.insert((name.clone(), *index)));
        let mut partitions = Vec::new();
        for chunk in indexes.chunks(COMMITS_AT_ONCE) {
            let found =
                Vec::from_iter(chunk.iter().map(|index| cursor(request, topic, &group, *index)));
            partitions.extend(try_join_all(found).await.map_err(Failure::for_group)?);
        }
        partitions.retain(|it| !is_listing || it.committed_offset >= 0);
        if !is_listing || !partitions.is_empty() {
            answers.push(build!(OffsetFetchResponseTopic { name, partitions }));
        }
    }
    Ok(answers)
}

pub async fn committed(request: &Request, asked: OffsetFetchRequest) -> OffsetFetchResponse {
    let named: Option<Vec<_>> =
        asked.topics.map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
    let outcome = cursors(request, &asked.group_id, named.clone()).await;
    let error_code = request.code(&outcome);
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
    let topics = outcome.unwrap_or_else(|_| {
        named.into_iter().flatten().filter(|_| request.version < 2).map(refuse).collect()
    });
    build!(OffsetFetchResponse { error_code, topics })
}
