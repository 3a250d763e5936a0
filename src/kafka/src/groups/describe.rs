//! Describing groups. Each protocol has a request of its own, and clients try one after another.

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DescribeGroupsRequest,
        DescribeGroupsResponse, GroupId, ShareGroupDescribeRequest, ShareGroupDescribeResponse,
        TopicName, consumer_group_describe_response as consumer,
        describe_groups_response as classic, share_group_describe_response as share,
    },
};
use mq_api::build;
use mq_gateway::operations::VIEW_GRANTS;
use mq_model::{
    Name, StreamName,
    coordination::{Description, MemberView, Phase, Protocol},
};
use uuid::Uuid;

use super::admin::{protocol_type, state};
use crate::{
    acls::operations_on_group,
    failure::{Failure, Outcome},
    metadata::topic_id,
    request::{Request, distinct, message, to_topic},
};

/// `exists` says whether a group without members is one of that kind.
async fn find(
    request: &Request,
    id: &str,
    kind: Protocol,
    exists: impl Fn(&Name) -> bool,
) -> Outcome<Description> {
    let name = request.group(id, VIEW_GRANTS)?;
    let group = request.inspect(&name, VIEW_GRANTS).await?;
    match if group.members.is_empty() { exists(&name) } else { group.kind == kind } {
        true => Ok(group),
        false => Err(Failure::new(
            Code::GroupIdNotFound,
            format!("no group of this kind is called '{name}'"),
        )),
    }
}

fn operations(request: &Request, group: &Description, is_asked: bool) -> i32 {
    operations_on_group(request, group.members.iter().flat_map(|it| &it.streams), is_asked)
}

fn topics_of(member: &MemberView) -> Vec<TopicName> {
    member.interests.topics.iter().map(|it| TopicName(it.clone().into())).collect()
}

/// Those of the streams that still exist, each with its id.
fn with_ids(
    request: &Request,
    partitions: &[(Name, Vec<u32>)],
) -> impl Iterator<Item = (Uuid, TopicName, Vec<i32>)> {
    partitions.iter().filter_map(|(name, all)| {
        let stream = request
            .broker()
            .stream(&StreamName { tenant: request.tenant().clone(), name: name.clone() })
            .ok()?;
        Some((topic_id(&stream), to_topic(name), all.iter().map(|it| it.cast_signed()).collect()))
    })
}

fn to_classic(group: Description, authorized_operations: i32) -> classic::DescribedGroup {
    // During a rebalance the members' metadata and assignments are out of date, and are left out.
    let is_stable = group.phase == Phase::Stable;
    let describe = |it: MemberView| {
        build!(classic::DescribedGroupMember {
            member_id: it.who.member.into(),
            group_instance_id: it.who.instance.map(Into::into),
            client_id: it.client.0.into(),
            client_host: it.client.1.into(),
            member_metadata: if is_stable { it.metadata } else { Default::default() },
            member_assignment: if is_stable { it.share.encoded } else { Default::default() },
        })
    };
    build!(classic::DescribedGroup {
        authorized_operations,
        group_state: state(group.phase).into(),
        protocol_type: protocol_type(&group).into(),
        protocol_data: if is_stable { group.protocol.into() } else { Default::default() },
        members: group.members.into_iter().map(describe).collect(),
    })
}

pub async fn describe(request: &Request, asked: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let (stored, mut groups) = (request.caller.stored_groups(), Vec::new());
    for id in distinct(asked.groups, GroupId::clone) {
        let mut group = match find(request, &id, Protocol::Classic, |it| stored.contains_key(it))
            .await
        {
            Ok(found) => {
                let operations = operations(request, &found, asked.include_authorized_operations);
                to_classic(found, operations)
            }
            // Before version 6, that is no error.
            Err(it) if it.code == Code::GroupIdNotFound && request.version < 6 => {
                build!(classic::DescribedGroup { group_state: "Dead".into() })
            }
            failed => build!(classic::DescribedGroup {
                error_code: request.code(&failed),
                error_message: message(&failed).filter(|_| request.version >= 6),
            }),
        };
        group.group_id = id;
        groups.push(group);
    }
    build!(DescribeGroupsResponse { groups })
}

pub async fn describe_consumers(
    request: &Request,
    asked: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let assignment = |partitions: &[_]| {
        let topics = with_ids(request, partitions).map(|(topic_id, topic_name, partitions)| {
            build!(consumer::TopicPartitions { topic_id, topic_name, partitions })
        });
        build!(consumer::Assignment { topic_partitions: topics.collect() })
    };
    let describe = |it: MemberView| {
        build!(consumer::Member {
            subscribed_topic_names: topics_of(&it),
            assignment: assignment(&it.share.partitions),
            target_assignment: assignment(&it.target),
            member_id: it.who.member.into(),
            instance_id: it.who.instance.map(Into::into),
            rack_id: it.interests.rack.map(Into::into),
            member_epoch: it.epoch,
            client_id: it.client.0.into(),
            client_host: it.client.1.into(),
            subscribed_topic_regex: it
                .interests
                .pattern
                .filter(|it| !it.is_empty())
                .map(Into::into),
            member_type: 1,
        })
    };
    let mut groups = Vec::new();
    for group_id in distinct(asked.group_ids, GroupId::clone) {
        groups.push(match find(request, &group_id, Protocol::Consumer, |_| false).await {
            Ok(it) => build!(consumer::DescribedGroup {
                group_id,
                authorized_operations: operations(
                    request,
                    &it,
                    asked.include_authorized_operations
                ),
                group_state: state(it.phase).into(),
                group_epoch: it.epoch,
                assignment_epoch: it.epoch,
                assignor_name: it.protocol.into(),
                members: it.members.into_iter().map(describe).collect(),
            }),
            failed => build!(consumer::DescribedGroup {
                group_id,
                error_code: request.code(&failed),
                error_message: message(&failed)
            }),
        });
    }
    build!(ConsumerGroupDescribeResponse { groups })
}

pub async fn describe_shares(
    request: &Request,
    asked: ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let describe = |it: MemberView| {
        let topics =
            with_ids(request, &it.share.partitions).map(|(topic_id, topic_name, partitions)| {
                build!(share::TopicPartitions { topic_id, topic_name, partitions })
            });
        build!(share::Member {
            subscribed_topic_names: topics_of(&it),
            assignment: build!(share::Assignment { topic_partitions: topics.collect() }),
            member_id: it.who.member.into(),
            rack_id: it.interests.rack.map(Into::into),
            member_epoch: it.epoch,
            client_id: it.client.0.into(),
            client_host: it.client.1.into(),
        })
    };
    let (streams, mut groups) = (request.caller.streams(VIEW_GRANTS, None, usize::MAX), Vec::new());
    let exists = |name: &Name| {
        streams.iter().any(|it| request.broker().subscription(it.clone(), name).is_ok())
    };
    for group_id in distinct(asked.group_ids, GroupId::clone) {
        groups.push(match find(request, &group_id, Protocol::Share, exists).await {
            Ok(it) => build!(share::DescribedGroup {
                group_id,
                authorized_operations: operations(
                    request,
                    &it,
                    asked.include_authorized_operations
                ),
                group_state: state(it.phase).into(),
                group_epoch: it.epoch,
                assignment_epoch: it.epoch,
                assignor_name: "simple".into(),
                members: it.members.into_iter().map(describe).collect(),
            }),
            failed => build!(share::DescribedGroup {
                group_id,
                error_code: request.code(&failed),
                error_message: message(&failed)
            }),
        });
    }
    build!(ShareGroupDescribeResponse { groups })
}
