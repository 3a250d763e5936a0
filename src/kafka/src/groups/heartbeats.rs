//! The groups in which the broker assigns the partitions: consumer groups (KIP-848) and share groups (KIP-932).

use std::collections::BTreeMap;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, ShareGroupHeartbeatRequest,
        ShareGroupHeartbeatResponse, TopicName, consumer_group_heartbeat_response as consumer,
        share_group_heartbeat_response as share,
    },
    protocol::StrBytes,
};
use mq_api::build;
use mq_model::{
    Name, Refusal,
    coordination::{
        Assigned, Assignor, Beat, Call, CallReply, Fault, Identity, Interests, TopicId,
        TopicPartitions,
    },
    limits,
};
use uuid::Uuid;

use super::{
    identity,
    members::{CONSUME, claim, open},
};
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    metadata::topic_id,
    request::{Request, Topic, message, to_pattern},
    share::{subscribe, to_subscription},
};

policy!(JOIN: GROUP_POLL, "ConsumerGroupHeartbeat");

/// It is how long the others take to hear of a new member.
const INTERVAL_MS: i32 = 2000;
/// For a member that waits for partitions, or has some to give up.
const SHORT_INTERVAL_MS: i32 = 200;

/// One heartbeat. What a member leaves out has not changed.
struct Heartbeat {
    group: Name,
    who: Identity,
    epoch: i32,
    is_share: bool,
    topics: Option<Vec<TopicName>>,
    pattern: Option<StrBytes>,
    assignor: Option<StrBytes>,
    rack: Option<StrBytes>,
    rebalance_ms: i32,
    owned: Option<TopicPartitions>,
}

impl Heartbeat {
    async fn interests(&self, request: &Request) -> Outcome<Interests> {
        let mut interests = match self.epoch {
            0 if self.topics.is_none() && self.pattern.is_none() => {
                return Err(Failure::new(
                    Code::InvalidRequest,
                    "a member that joins must subscribe to something",
                ));
            }
            0 => request.inspect(&self.group, CONSUME).await.map(|_| Interests::default())?,
            ..0 => return Ok(Interests::default()),
            _ => match request.call(&self.group, Call::Interests(self.who.member.clone())).await? {
                CallReply::Interests(known) => known,
                _ => return Err(Fault::UnknownMember.into()),
            },
        };
        if let Some(topics) = &self.topics {
            interests.topics = topics
                .iter()
                .filter(|it| Name::check("topic", it).is_ok())
                .map(|it| it.to_string())
                .collect();
        }
        if let Some(name) = self.assignor.as_deref() {
            let known =
                [Assignor::Uniform, Assignor::Range].into_iter().find(|it| it.as_str() == name);
            interests.assignor =
                Some(known.ok_or_else(|| {
                    Failure::new(Code::UnsupportedAssignor, "use uniform or range")
                })?);
        }
        interests.pattern = self.pattern.as_ref().map(ToString::to_string).or(interests.pattern);
        interests.rack = self.rack.as_ref().map(ToString::to_string).or(interests.rack);
        interests.rebalance_ms = self.rebalance_ms.try_into().unwrap_or(interests.rebalance_ms);
        Ok(interests)
    }

    /// How many of a topic's partitions may be assigned.
    async fn assignable(&self, request: &Request, topic: &Topic) -> Outcome<u32> {
        let group = match topic.group(&self.group) {
            _ if self.is_share => {
                return subscribe(request, topic, &self.group)
                    .await
                    .map(|()| topic.stream.config.partitions);
            }
            Ok(known) if self.epoch > 0 => Some(known),
            _ => open(request, &topic.stream.name.name, &self.group).await?.map(|(_, it)| it),
        };
        Ok(if group.is_some_and(|it| it.control.is_paused) {
            0
        } else {
            topic.stream.config.partitions
        })
    }

    /// It is worked out each time, since topics come, grow and go, and so do grants and pauses.
    async fn streams(
        &self,
        request: &Request,
        interests: &Interests,
    ) -> Outcome<BTreeMap<TopicId, (Name, u32)>> {
        let mut names = interests.topics.clone();
        if let Some(pattern) = to_pattern(interests.pattern.as_deref())? {
            let all = request.streams(&JOIN).into_iter().map(|it| it.name.name.to_string());
            names.extend(all.filter(|it| pattern.is_match(it)));
        }
        let mut streams = BTreeMap::new();
        for name in names {
            let topic = match request.topic(&JOIN, &name) {
                Err(failure) if failure.code == Code::UnknownTopicOrPartition => continue,
                found => found?,
            };
            let known = (topic.stream.name.name.clone(), self.assignable(request, &topic).await?);
            streams.insert(topic_id(&topic.stream).as_u64_pair(), known);
        }
        Ok(streams)
    }

    async fn send(self, request: &Request) -> Outcome<Assigned> {
        Refusal::check_label("the member's id", self.who.member.as_bytes())?;
        for text in self.who.instance.as_deref().into_iter().chain(self.rack.as_deref()) {
            Refusal::check_size("an instance or rack id", text.len(), limits::LABEL_BYTES)?;
        }
        let interests = self.interests(request).await?;
        let streams = self.streams(request, &interests).await?;
        let Self { group, who, epoch, is_share, owned, .. } = self;
        let beat = Beat {
            who,
            epoch,
            is_share,
            client: request.client(),
            interests,
            streams: streams.clone(),
            owned,
        };
        let CallReply::Assigned(assigned) = request.call(&group, Call::Beat(beat.into())).await?
        else {
            return Err(Fault::UnknownMember.into());
        };
        for (id, partitions) in assigned.partitions.iter().filter(|_| !is_share).flat_map(by_topic)
        {
            if let Some((name, _)) = streams.get(&id.as_u64_pair()) {
                let partitions = Vec::from_iter(partitions.into_iter().map(i32::cast_unsigned));
                claim(request, (name, &partitions), &group).await?;
            }
        }
        Ok(assigned)
    }
}

fn by_topic(partitions: &TopicPartitions) -> BTreeMap<Uuid, Vec<i32>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for ((high, low), partition) in partitions {
        all.entry(Uuid::from_u64_pair(*high, *low)).or_default().push(partition.cast_signed());
    }
    all
}

fn interval_ms(assigned: &Assigned) -> i32 {
    if assigned.is_settled { INTERVAL_MS } else { SHORT_INTERVAL_MS }
}

pub async fn consumer_heartbeat(
    request: &Request,
    asked: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let mut who = identity(&asked.member_id, &asked.instance_id);
    // From version 1 on, a member chooses its id.
    if who.member.is_empty() && asked.member_epoch == 0 && request.version == 0 {
        who.member = Uuid::new_v4().to_string();
    }
    let owned = asked.topic_partitions.map(|all| {
        all.iter()
            .flat_map(|it| {
                it.partitions
                    .iter()
                    .map(|number| (it.topic_id.as_u64_pair(), number.cast_unsigned()))
            })
            .collect()
    });
    let member_id = Some(who.member.clone().into());
    let sent = async {
        let heartbeat = Heartbeat {
            group: request.group(&asked.group_id, CONSUME)?,
            who,
            epoch: asked.member_epoch,
            is_share: false,
            topics: asked.subscribed_topic_names,
            pattern: asked.subscribed_topic_regex,
            assignor: asked.server_assignor,
            rack: asked.rack_id,
            rebalance_ms: asked.rebalance_timeout_ms,
            owned,
        };
        heartbeat.send(request).await
    };
    let outcome = sent.await;
    let Ok(assigned) = &outcome else {
        return build!(ConsumerGroupHeartbeatResponse {
            error_code: request.code(&outcome),
            error_message: message(&outcome)
        });
    };
    let assignment = assigned.partitions.as_ref().map(|all| {
        let topics = by_topic(all).into_iter().map(|(topic_id, partitions)| {
            build!(consumer::TopicPartitions { topic_id, partitions })
        });
        build!(consumer::Assignment { topic_partitions: topics.collect() })
    });
    build!(ConsumerGroupHeartbeatResponse {
        member_id,
        member_epoch: assigned.epoch,
        heartbeat_interval_ms: interval_ms(assigned),
        assignment
    })
}

pub async fn share_heartbeat(
    request: &Request,
    asked: ShareGroupHeartbeatRequest,
) -> ShareGroupHeartbeatResponse {
    let sent = async {
        let heartbeat = Heartbeat {
            group: to_subscription(request, &asked.group_id)?,
            who: identity(&asked.member_id, &None),
            epoch: asked.member_epoch,
            is_share: true,
            topics: asked.subscribed_topic_names,
            pattern: None,
            assignor: None,
            rack: asked.rack_id,
            rebalance_ms: -1,
            owned: None,
        };
        heartbeat.send(request).await
    };
    let outcome = sent.await;
    let Ok(assigned) = &outcome else {
        return build!(ShareGroupHeartbeatResponse {
            error_code: request.code(&outcome),
            error_message: message(&outcome)
        });
    };
    let assignment = assigned.partitions.as_ref().map(|all| {
        let topics = by_topic(all)
            .into_iter()
            .map(|(topic_id, partitions)| build!(share::TopicPartitions { topic_id, partitions }));
        build!(share::Assignment { topic_partitions: topics.collect() })
    });
    build!(ShareGroupHeartbeatResponse {
        member_id: Some(asked.member_id),
        member_epoch: assigned.epoch,
        heartbeat_interval_ms: interval_ms(assigned),
        assignment
    })
}
