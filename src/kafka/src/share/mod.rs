//! Share groups (KIP-932). One is the subscriptions of its name, and its members are their workers.

mod queue;
mod session;

use std::collections::BTreeMap;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest, ShareFetchResponse,
        share_acknowledge_response::{self, ShareAcknowledgeTopicResponse},
        share_fetch_response::{AcquiredRecords, PartitionData, ShareFetchableTopicResponse},
    },
};
use mq_actors::Delivery;
use mq_api::build;
use mq_model::{Action, Name, Offset, Refusal, StreamConfig, queue::QueuePatch};
use uuid::Uuid;

pub use self::session::ShareSession;
use self::session::{Acknowledged, FINAL_EPOCH, Place};
use crate::{
    apis::policy,
    batch::BatchWriter,
    failure::{Failure, Outcome},
    request::{Request, Topic, message, to_duration},
};

policy!(CREATE: SUBSCRIPTION_PUT, "ShareGroupHeartbeat");

pub fn to_subscription(request: &Request, id: &str) -> Outcome<Name> {
    request.group(id, &[Action::Consume])?;
    Name::new("share group", id).map_err(|it| Failure::new(Code::InvalidGroupId, it.to_string()))
}

/// Creates the subscription if needed. That takes `manage`, since it holds records against publishers.
pub async fn subscribe(request: &Request, topic: &Topic, name: &Name) -> Outcome<()> {
    if request.broker().subscription(topic.stream.clone(), name).is_ok() {
        return Ok(());
    }
    let stream = &topic.stream.name.name;
    let topic = request.topic(&CREATE, stream.as_str()).map_err(|_| {
        let message = format!("stream '{stream}' has no subscription '{name}'; create it, or grant this principal manage");
        Failure::new(Code::GroupAuthorizationFailed, message)
    })?;
    let created = topic
        .put_subscription(name, QueuePatch::default(), &serde_json::json!({"subscription": name}))
        .await;
    created.map(drop).map_err(|it| Failure::from(topic.caller.refused(it)).for_group())
}

fn member_of(
    request: &Request,
    group: Option<&str>,
    member: Option<&str>,
) -> Outcome<(Name, String)> {
    let member = member.unwrap_or_default();
    Refusal::check_label("the member's id", member.as_bytes())?;
    Ok((to_subscription(request, group.unwrap_or_default())?, member.to_owned()))
}

/// A partition's deliveries as a batch, and which offsets those are.
fn encode(
    config: &StreamConfig,
    mut deliveries: Vec<(Offset, Delivery)>,
) -> (Vec<u8>, Vec<AcquiredRecords>) {
    deliveries.sort_by_key(|(offset, _)| *offset);
    deliveries.dedup_by_key(|(offset, _)| *offset);
    let (mut writer, mut acquired) =
        (BatchWriter::for_stream(config, -1, true), Vec::<AcquiredRecords>::new());
    for (offset, Delivery { attempt, record, .. }) in deliveries {
        writer.push((offset, record.time), &record.content(), usize::MAX);
        let (offset, delivery_count) =
            (offset.0.cast_signed(), attempt.try_into().unwrap_or(i16::MAX));
        match acquired
            .last_mut()
            .filter(|it| (it.last_offset + 1, it.delivery_count) == (offset, delivery_count))
        {
            Some(run) => run.last_offset = offset,
            None => acquired.push(build!(AcquiredRecords {
                first_offset: offset,
                last_offset: offset,
                delivery_count
            })),
        }
    }
    (writer.finish(), acquired)
}

async fn try_fetch(request: &Request, asked: ShareFetchRequest) -> Outcome<ShareFetchResponse> {
    let member = member_of(
        request,
        asked.group_id.as_ref().map(|it| it.as_str()),
        asked.member_id.as_deref(),
    )?;
    let mut own = request.state.share_session.lock().await;
    let session = ShareSession::enter(&mut own, member, asked.share_session_epoch)?;
    let (mut answers, mut acks) = (BTreeMap::<Place, PartitionData>::new(), Vec::new());
    for (topic, it) in
        asked.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)))
    {
        let place = (topic.topic_id, it.partition_index);
        session.add(place)?;
        answers.entry(place).or_default();
        let batches = it.acknowledgement_batches.iter();
        let batches = Vec::from_iter(
            batches.map(|it| (it.first_offset..=it.last_offset, &it.acknowledge_types[..])),
        );
        acks.extend((!batches.is_empty()).then_some((place, batches)));
    }
    for it in &asked.forgotten_topics_data {
        it.partitions.iter().for_each(|partition| session.forget((it.topic_id, *partition)));
    }
    let has_acks = !acks.is_empty();
    for (place, outcome) in session.acknowledge(request, acks).await {
        let answer = answers.entry(place).or_default();
        (answer.acknowledge_error_code, answer.acknowledge_error_message) =
            (request.code(&outcome), message(&outcome));
    }
    let mut lease_ms = 0;
    if asked.share_session_epoch == FINAL_EPOCH {
        ShareSession::close(&mut own).await;
    } else if asked.max_records > 0 {
        // Whoever waits for the outcome of its acks should not have to wait for new records too.
        let wait = to_duration(if has_acks { 0 } else { asked.max_wait_ms });
        let limits = (asked.max_records as usize, asked.max_bytes.max(1) as u64);
        for (topic, fetched) in session.fetch(request, limits, wait).await {
            let Ok(fetched) = fetched else {
                for place in session.places_of(topic) {
                    let answer = answers.entry(place).or_default();
                    (answer.error_code, answer.error_message) =
                        (request.code(&fetched), message(&fetched));
                }
                continue;
            };
            lease_ms = lease_ms.max(fetched.lease_ms);
            for (partition, deliveries) in fetched.deliveries {
                let (records, acquired) = encode(&fetched.stream.config, deliveries);
                let answer = answers.entry((topic, partition.cast_signed())).or_default();
                (answer.records, answer.acquired_records) = (Some(records.into()), acquired);
            }
        }
    }
    let described = answers.into_iter().map(|((topic, index), mut answer)| {
        (
            answer.partition_index,
            answer.current_leader.leader_id,
            answer.current_leader.leader_epoch,
        ) = (index, -1, -1);
        (topic, answer)
    });
    let responses = by_topic(described)
        .map(|(topic_id, partitions)| build!(ShareFetchableTopicResponse { topic_id, partitions }));
    Ok(build!(ShareFetchResponse {
        acquisition_lock_timeout_ms: lease_ms.try_into().unwrap_or(i32::MAX),
        responses: responses.collect()
    }))
}

fn by_topic<T>(all: impl Iterator<Item = (Uuid, T)>) -> impl Iterator<Item = (Uuid, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    all.for_each(|(topic, it)| topics.entry(topic).or_default().push(it));
    topics.into_iter()
}

pub async fn fetch(request: Request, asked: ShareFetchRequest) -> ShareFetchResponse {
    match try_fetch(&request, asked).await {
        Ok(response) => response,
        failed => build!(ShareFetchResponse {
            error_code: request.code(&failed),
            error_message: message(&failed)
        }),
    }
}

pub async fn acknowledge(
    request: &Request,
    asked: ShareAcknowledgeRequest,
) -> ShareAcknowledgeResponse {
    let acknowledged = async {
        let member = member_of(
            request,
            asked.group_id.as_ref().map(|it| it.as_str()),
            asked.member_id.as_deref(),
        )?;
        if asked.share_session_epoch == 0 {
            return Err(Failure::new(Code::InvalidShareSessionEpoch, "a fetch opens a session"));
        }
        let mut own = request.state.share_session.lock().await;
        let session = ShareSession::enter(&mut own, member, asked.share_session_epoch)?;
        let mut acks = Vec::<(Place, Vec<Acknowledged<'_>>)>::new();
        for (topic, it) in
            asked.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)))
        {
            let batches = it
                .acknowledgement_batches
                .iter()
                .map(|it| (it.first_offset..=it.last_offset, &it.acknowledge_types[..]));
            acks.push(((topic.topic_id, it.partition_index), batches.collect()));
        }
        let outcomes = session.acknowledge(request, acks).await;
        if asked.share_session_epoch == FINAL_EPOCH {
            ShareSession::close(&mut own).await;
        }
        Ok(outcomes)
    };
    let outcome = acknowledged.await;
    let described = outcome.iter().flatten().map(|((topic, partition_index), it)| {
        let mut answer = build!(share_acknowledge_response::PartitionData {
            partition_index: *partition_index,
            error_code: request.code(it),
            error_message: message(it)
        });
        (answer.current_leader.leader_id, answer.current_leader.leader_epoch) = (-1, -1);
        (*topic, answer)
    });
    let responses = by_topic(described).map(|(topic_id, partitions)| {
        build!(ShareAcknowledgeTopicResponse { topic_id, partitions })
    });
    build!(ShareAcknowledgeResponse {
        error_code: request.code(&outcome),
        error_message: message(&outcome),
        responses: responses.collect()
    })
}
