//! Committing offsets, which are the groups' cursors: by themselves, or in a transaction.

use futures_util::future::join_all;
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
        offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic},
        txn_offset_commit_response::{
            TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
        },
    },
    protocol::StrBytes,
};
use mq_actors::Commit;
use mq_api::build;
use mq_gateway::TransactionalProducer;
use mq_model::{
    Cursor, KafkaCommit, Name, Offset, PendingCommit,
    coordination::{Call, Identity},
};

use super::identity;
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, partition_of},
    transactions::Producer,
};

policy!(COMMIT: GROUP_COMMIT_OR_SEEK, "OffsetCommit");
policy!(COMMIT_IN_TRANSACTION: GROUP_COMMIT_OR_SEEK, "TxnOffsetCommit");
/// The most metadata that a commit may carry, which is Kafka's default.
const NOTE_BYTES: usize = 4096;
/// Commits that are under way together, and so share a sync.
pub(super) const AT_ONCE: usize = 1024;

/// How often a commit is tried. It is retried if its partition was claimed again while it was under
/// way.
const TRIES: usize = 5;

/// With whether an open transaction may still move it. It is the default for a topic, a partition or
/// a group that does not exist.
pub(super) async fn stored_cursor(
    topic: &Outcome<Topic>,
    group: &Name,
    partition_index: i32,
) -> Outcome<(Cursor, bool)> {
    let found = topic.as_ref().ok().and_then(|topic| {
        Some((topic, topic.group(group).ok()?, partition_of(topic, partition_index).ok()?))
    });
    let Some((topic, group, partition)) = found else { return Ok(Default::default()) };
    Ok(topic.caller.gateway.broker.groups().stored_cursor(&topic.stream, &group, partition).await?)
}

/// Who commits.
struct Committer<'a> {
    group: Name,
    who: Identity,
    generation: i32,
    transaction: Option<(&'a TransactionalProducer, u64)>,
}

/// One partition's commit.
struct PartitionCommit<'a> {
    topic: &'a Outcome<Topic>,
    index: i32,
    offset: i64,
    note: &'a str,
    /// `None` while it has still to be tried.
    outcome: Option<Outcome<()>>,
    epoch: u64,
}

impl<'a> PartitionCommit<'a> {
    fn new(topic: &'a Outcome<Topic>, index: i32, offset: i64, note: &'a Option<StrBytes>) -> Self {
        let note = note.as_deref().unwrap_or_default();
        let mut commit = Self { topic, index, offset, note, outcome: None, epoch: 0 };
        commit.outcome = commit.checked().err().map(Err);
        commit
    }

    fn checked(&self) -> Outcome<(&'a Topic, u32)> {
        let topic = self.topic.as_ref().map_err(Failure::clone)?;
        match self.offset {
            _ if self.note.len() > NOTE_BYTES => Err(Failure::new(
                Code::OffsetMetadataTooLarge,
                format!("a commit's metadata may have {NOTE_BYTES} bytes"),
            )),
            ..0 => Err(Failure::new(Code::OffsetOutOfRange, "an offset is not negative")),
            _ => Ok((topic, partition_of(topic, self.index)?)),
        }
    }

    async fn read_epoch(&mut self, group: &Name) {
        match stored_cursor(self.topic, group, self.index).await {
            Ok((cursor, _)) => self.epoch = cursor.kafka.epoch,
            Err(failure) => self.outcome = Some(Err(failure)),
        }
    }

    async fn commit(&mut self, by: &Committer<'_>) {
        let committed = async {
            let (topic, partition) = self.checked()?;
            let (next_offset, note) = (Offset(self.offset.cast_unsigned()), self.note.to_owned());
            let kafka = KafkaCommit { epoch: self.epoch, is_member: !by.who.member.is_empty() };
            let outcome = match by.transaction {
                Some((it, number)) => {
                    it.commit_offset(
                        number,
                        (topic, partition),
                        &by.group,
                        PendingCommit { next_offset, note, kafka },
                    )
                    .await
                }
                None => {
                    let commit = Commit {
                        partition,
                        next_offset,
                        note,
                        kafka: Some(kafka),
                        ..Commit::default()
                    };
                    topic.commit(&by.group, commit).await.map(drop)
                }
            };
            Ok(outcome.map_err(|error| topic.caller.refused(error))?)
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
    by: &Committer<'_>,
    parts: &mut [PartitionCommit<'_>],
) -> Outcome<()> {
    for _ in 0..TRIES {
        let mut open = Vec::from_iter(parts.iter_mut().filter(|it| it.outcome.is_none()));
        if open.is_empty() {
            return Ok(());
        }
        for chunk in open.chunks_mut(AT_ONCE) {
            join_all(Vec::from_iter(chunk.iter_mut().map(|it| it.read_epoch(&by.group)))).await;
        }
        open.retain(|it| it.outcome.is_none());
        // A transactional producer need not say for which member it commits.
        if by.transaction.is_none() || !by.who.member.is_empty() {
            request.call(&by.group, Call::MayCommit(by.who.clone(), by.generation)).await?;
        }
        // If the group is new, one commit for each topic goes first and creates it.
        for of_topic in open.chunk_by_mut(|first, second| std::ptr::eq(first.topic, second.topic)) {
            if of_topic[0].topic.as_ref().is_ok_and(|it| it.group(&by.group).is_err()) {
                of_topic[0].commit(by).await;
            }
        }
        open.retain(|it| it.outcome.is_none());
        for chunk in open.chunks_mut(AT_ONCE) {
            join_all(Vec::from_iter(chunk.iter_mut().map(|it| it.commit(by)))).await;
        }
    }
    Err(Failure::new(
        Code::UnknownMemberId,
        "the partition has been moved, or belongs to a member that uses HTTP",
    ))
}

/// Each part's index and code. `rest` is the outcome of those that were not tried.
fn codes(
    request: &Request,
    parts: Vec<PartitionCommit<'_>>,
    rest: Outcome<()>,
) -> std::vec::IntoIter<(i32, i16)> {
    let code = |it: PartitionCommit<'_>| {
        let outcome = it.outcome.unwrap_or_else(|| rest.clone()).map_err(Failure::for_group);
        (it.index, request.code(&outcome))
    };
    Vec::from_iter(parts.into_iter().map(code)).into_iter()
}

// The two requests that commit have the same fields, in types that share no trait.
macro_rules! parts_of {
    ($asked:ident, $topics:expr) => {
        Vec::from_iter($asked.topics.iter().zip($topics).flat_map(|(it, topic)| {
            it.partitions.iter().map(move |it| {
                let (index, offset) = (it.partition_index, it.committed_offset);
                PartitionCommit::new(topic, index, offset, &it.committed_metadata)
            })
        }))
    };
}

macro_rules! answer {
    ($asked:ident, $codes:ident, $response:ident, $topic:ident, $partition:ident) => {{
        let mut parts = $codes.map(|(partition_index, error_code)| {
            build!($partition { partition_index, error_code })
        });
        let topics = $asked.topics.iter().map(|it| {
            let partitions = parts.by_ref().take(it.partitions.len()).collect();
            build!($topic { name: it.name.clone(), partitions })
        });
        build!($response { topics: topics.collect() })
    }};
}

pub async fn commit(request: &Request, asked: OffsetCommitRequest) -> OffsetCommitResponse {
    let topics = Vec::from_iter(asked.topics.iter().map(|it| request.topic(&COMMIT, &it.name)));
    let mut parts = parts_of!(asked, &topics);
    let rest = match request.group(&asked.group_id, COMMIT.need.actions()) {
        Ok(group) => {
            let (who, generation) = (
                identity(&asked.member_id, &asked.group_instance_id),
                asked.generation_id_or_member_epoch,
            );
            commit_all(
                request,
                &Committer { group, who, generation, transaction: None },
                &mut parts,
            )
            .await
        }
        Err(failure) => {
            parts.iter_mut().for_each(|it| it.outcome = None);
            Err(failure)
        }
    };
    let codes = codes(request, parts, rest);
    answer!(
        asked,
        codes,
        OffsetCommitResponse,
        OffsetCommitResponseTopic,
        OffsetCommitResponsePartition
    )
}

pub async fn commit_in_transaction(
    request: &Request,
    asked: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let topics = Vec::from_iter(
        asked.topics.iter().map(|it| request.topic(&COMMIT_IN_TRANSACTION, &it.name)),
    );
    let mut parts = parts_of!(asked, &topics);
    let committed = async {
        let group = request.group(&asked.group_id, COMMIT.need.actions())?;
        let named = (asked.transactional_id.as_str(), asked.producer_id, asked.producer_epoch);
        let producer = Producer::of(request, named, i16::MAX).await?;
        let places = Vec::from_iter(parts.iter().filter_map(|it| it.checked().ok()));
        let number = producer.confirm(producer.inner.add(&places, Some(request.state.id)).await)?;
        let (who, generation) =
            (identity(&asked.member_id, &asked.group_instance_id), asked.generation_id);
        let by = Committer { group, who, generation, transaction: Some((&producer.inner, number)) };
        let outcome = commit_all(request, &by, &mut parts).await;
        outcome.map_err(|it| it.recode(Code::StaleMemberEpoch, Code::IllegalGeneration))
    };
    let rest = committed.await;
    // It was open a moment ago, so it has been aborted since.
    for failure in parts.iter_mut().filter_map(|it| it.outcome.as_mut()?.as_mut().err()) {
        *failure = failure.clone().recode(Code::InvalidTxnState, Code::InvalidProducerEpoch);
    }
    let codes = codes(request, parts, rest);
    answer!(
        asked,
        codes,
        TxnOffsetCommitResponse,
        TxnOffsetCommitResponseTopic,
        TxnOffsetCommitResponsePartition
    )
}
