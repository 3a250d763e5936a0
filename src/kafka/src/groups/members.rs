//! The classic protocol: joining a group, getting a share of its partitions, staying and leaving.

use std::{collections::BTreeSet, ops::RangeInclusive};

use bytes::Bytes;
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse,
        LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
        join_group_response::JoinGroupResponseMember, leave_group_response::MemberResponse,
    },
};
use mq_api::build;
use mq_model::{
    Action, GroupDef, Name, StreamName,
    coordination::{Call, CallReply, CallResult, Fault, Join, Joined, MemberView},
    limits,
};
use uuid::Uuid;

use super::{
    assignments::{list_in, to_share},
    group_failure, identity,
};
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    reader::Reader,
    request::{Request, Topic},
};

policy!(TAKE_SHARE: GROUP_POLL, "SyncGroup");
pub(super) const CONSUME: &[Action] = &[Action::Consume];
const SESSION_MS: RangeInclusive<i32> = 1000..=30 * 60 * 1000;
const MOST_PROTOCOLS: usize = 16;
const CONSUMER: &str = "consumer";

/// Kafka Streams checks an assignment against its own data, so paused streams can't be removed from
/// it. Its fetches are blocked instead.
const STREAMS_PROTOCOL: &str = "stream";

/// Admits a member to the group on one stream. `None` if the stream or the group can't be used,
/// which the member learns when it fetches or commits.
pub(super) async fn open(
    request: &Request,
    stream: &Name,
    group: &Name,
) -> Outcome<Option<(Topic, GroupDef)>> {
    let Ok(topic) = request.topic(&TAKE_SHARE, stream.as_str()) else { return Ok(None) };
    let admitted = topic.admit_kafka_member(group).await;
    let def = admitted.map_err(|error| group_failure(error, Code::InconsistentGroupProtocol))?;
    Ok(def.map(|def| (topic, def)))
}

/// The member reads its offsets next, so no earlier owner's commit may land after this.
pub(super) async fn claim(
    request: &Request,
    (stream, partitions): (&Name, &[u32]),
    group: &Name,
) -> Outcome<()> {
    let Some((topic, def)) = open(request, stream, group).await? else { return Ok(()) };
    let claimed = request.broker().kafka_groups().claim(&topic.stream, &def, partitions).await;
    claimed.map_err(|it| Failure::new(Code::NotCoordinator, it.to_string()))
}

async fn try_join(request: &Request, asked: &JoinGroupRequest) -> Outcome<CallResult> {
    let group = request.group(&asked.group_id, CONSUME)?;
    if !SESSION_MS.contains(&asked.session_timeout_ms) {
        return Err(Failure::new(
            Code::InvalidSessionTimeout,
            "a session lasts 1 second to 30 minutes",
        ));
    }
    if asked.protocols.len() > MOST_PROTOCOLS {
        return Err(Fault::InconsistentProtocol.into());
    }
    request.inspect(&group, CONSUME).await?;
    let subscriptions = asked.protocols.iter().filter(|_| asked.protocol_type.as_str() == CONSUMER);
    let topics = subscriptions.flat_map(|it| list_in(&it.metadata, Reader::string));
    let streams: BTreeSet<_> = topics
        .filter(|it| request.caller.principal().may(CONSUME, it))
        .filter_map(|it| Name::new("topic", it).ok())
        .collect();
    for stream in &streams {
        open(request, stream, &group).await?;
    }
    let (who, session_ms) =
        (identity(&asked.member_id, &asked.group_instance_id), asked.session_timeout_ms as u64);
    let prefix = who.instance.as_deref().unwrap_or(&request.client_id);
    let join = Join {
        fresh_id: format!(
            "{}-{}",
            &prefix[..prefix.floor_char_boundary(limits::NAME_CHARS)],
            Uuid::new_v4()
        ),
        who,
        confirms_id: request.version >= 4,
        may_skip_dealing: request.version >= 9,
        session_ms,
        rebalance_ms: asked.rebalance_timeout_ms.try_into().unwrap_or(session_ms),
        protocol_type: asked.protocol_type.to_string(),
        protocols: asked
            .protocols
            .iter()
            .map(|it| (it.name.to_string(), Bytes::copy_from_slice(&it.metadata)))
            .collect(),
        client: request.client(),
        streams,
        first_wait_ms: request.settings.group_delay.as_millis() as u64,
    };
    request.try_call(&group, Call::Join(Box::new(join))).await
}

pub async fn join(request: Request, asked: JoinGroupRequest) -> JoinGroupResponse {
    let (error_code, member_id) = match try_join(&request, &asked).await {
        Ok(Ok(CallReply::Joined(Joined {
            member,
            generation,
            protocol,
            leader,
            members,
            skips_dealing,
        }))) => {
            let describe = |it: MemberView| {
                build!(JoinGroupResponseMember {
                    member_id: it.who.member.into(),
                    group_instance_id: it.who.instance.map(Into::into),
                    metadata: it.metadata
                })
            };
            return build!(JoinGroupResponse {
                generation_id: generation,
                protocol_type: Some(asked.protocol_type),
                protocol_name: Some(protocol.into()),
                leader: leader.into(),
                skip_assignment: skips_dealing,
                member_id: member.into(),
                members: members.into_iter().map(describe).collect(),
            });
        }
        Ok(Err(Fault::IdRequired(id))) => (Code::MemberIdRequired.code(), id.into()),
        other => (request.code(&other.and_then(|call_result| Ok(call_result?))), asked.member_id),
    };
    build!(JoinGroupResponse {
        error_code,
        member_id,
        protocol_name: (request.version < 7).then(Default::default)
    })
}

async fn try_sync(request: &Request, asked: SyncGroupRequest) -> Outcome<CallReply> {
    let (broker, group) = (request.broker(), request.group(&asked.group_id, CONSUME)?);
    let is_paused = |name: &Name| {
        let stream =
            broker.stream(&StreamName { tenant: request.tenant().clone(), name: name.clone() });
        stream.and_then(|it| broker.groups().get(&it, &group)).is_ok_and(|it| it.control.is_paused)
    };
    let mut may_cut = false;
    if !asked.assignments.is_empty() {
        let known = broker
            .kafka_groups()
            .describe(request.tenant(), &group)
            .await
            .map_err(|it| Failure::from(it).for_group())?;
        may_cut = known.protocol_type == CONSUMER && known.protocol != STREAMS_PROTOCOL;
    }
    let shares = asked.assignments.iter();
    let call = Call::Sync {
        who: identity(&asked.member_id, &asked.group_instance_id),
        generation: asked.generation_id,
        protocol: (
            asked.protocol_type.map(|it| it.to_string()),
            asked.protocol_name.map(|it| it.to_string()),
        ),
        shares: shares
            .map(|it| {
                (
                    it.member_id.to_string(),
                    to_share(&it.assignment, |name| may_cut && is_paused(name)),
                )
            })
            .collect(),
    };
    let call_reply = request.call(&group, call).await?;
    if let CallReply::Dealt { protocol_type, share, .. } = &call_reply {
        for (name, partitions) in share.partitions.iter().filter(|_| protocol_type == CONSUMER) {
            let claimed = claim(request, (name, partitions), &group).await;
            claimed.map_err(|it| {
                it.recode(Code::InconsistentGroupProtocol, Code::RebalanceInProgress)
            })?;
        }
    }
    Ok(call_reply)
}

pub async fn sync(request: Request, asked: SyncGroupRequest) -> SyncGroupResponse {
    let outcome = try_sync(&request, asked).await;
    let Ok(CallReply::Dealt { protocol_type, protocol, share }) = outcome else {
        return build!(SyncGroupResponse { error_code: request.code(&outcome) });
    };
    build!(SyncGroupResponse {
        protocol_type: Some(protocol_type.into()),
        protocol_name: Some(protocol.into()),
        assignment: share.encoded
    })
}

pub async fn heartbeat(request: &Request, asked: HeartbeatRequest) -> HeartbeatResponse {
    let call =
        Call::Heartbeat(identity(&asked.member_id, &asked.group_instance_id), asked.generation_id);
    let outcome =
        async { request.call(&request.group(&asked.group_id, CONSUME)?, call).await }.await;
    build!(HeartbeatResponse { error_code: request.code(&outcome) })
}

pub async fn leave(request: &Request, asked: LeaveGroupRequest) -> LeaveGroupResponse {
    const NEEDS: &[Action] = &[Action::Consume, Action::Manage];
    let left = async {
        let (group, mut members) = (request.group(&asked.group_id, NEEDS)?, Vec::new());
        request.inspect(&group, NEEDS).await?;
        if request.version < 3 {
            request.call(&group, Call::Leave(identity(&asked.member_id, &None))).await?;
        }
        for it in asked.members {
            let call_result = request
                .try_call(&group, Call::Leave(identity(&it.member_id, &it.group_instance_id)))
                .await?;
            members.push(build!(MemberResponse {
                error_code: request.code(&call_result.map_err(Into::into)),
                member_id: it.member_id,
                group_instance_id: it.group_instance_id
            }));
        }
        Ok(members)
    };
    let outcome = left.await;
    build!(LeaveGroupResponse {
        error_code: request.code(&outcome),
        members: outcome.unwrap_or_default()
    })
}
