//! Joining a group, getting a share of its partitions, staying and leaving.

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
    Action, Name,
    coordination::{Call, Fault, Join, Joined, MemberView, Said, Share, Word},
    limits,
};
use uuid::Uuid;

use super::identity;
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    reader::Reader,
    request::{Request, Topic},
    shape::MOST_ELEMENTS,
};

policy!(TAKE_SHARE: "group.poll", Traffic, "SyncGroup", [Consume]);
const CONSUME: &[Action] = &[Action::Consume];
const SESSION_MS: RangeInclusive<i32> = 1000..=30 * 60 * 1000;
const MOST_PROTOCOLS: usize = 16;
const CONSUMER: &str = "consumer";

/// The list that a consumer's subscription or assignment has after its version, as far as it is well formed.
fn list_in<'a, T>(
    encoded: &'a [u8],
    mut element: impl FnMut(&mut Reader<'a>) -> Option<T>,
) -> impl Iterator<Item = T> {
    let mut input = Reader(encoded);
    let count = input.i16().and_then(|_| input.i32()).unwrap_or(0);
    (0..count).take(MOST_ELEMENTS).map_while(move |_| element(&mut input))
}

fn to_share(encoded: &[u8]) -> Share {
    let partitions = list_in(encoded, |input| {
        let (name, count) = (Name::new("topic", input.string()?).ok()?, input.i32()?);
        Some((
            name,
            (0..count).map(|_| input.i32().map(i32::cast_unsigned)).collect::<Option<_>>()?,
        ))
    });
    // A slice would keep its whole request in memory.
    Share { encoded: Bytes::copy_from_slice(encoded), partitions: partitions.collect() }
}

async fn try_join(request: &Request, asked: &JoinGroupRequest) -> Outcome<Said> {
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
        client: (request.client_id.to_string(), format!("/{}", request.session.peer_address())),
        streams,
    };
    request.try_call(&group, Call::Join(Box::new(join))).await
}

pub async fn join(request: Request, asked: JoinGroupRequest) -> JoinGroupResponse {
    let (error_code, member_id) = match try_join(&request, &asked).await {
        Ok(Ok(Word::Joined(Joined {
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
        other => (request.code(&other.and_then(|said| Ok(said?))), asked.member_id),
    };
    build!(JoinGroupResponse {
        error_code,
        member_id,
        protocol_name: (request.version < 7).then(Default::default)
    })
}

pub async fn sync(request: Request, asked: SyncGroupRequest) -> SyncGroupResponse {
    let call = Call::Sync {
        who: identity(&asked.member_id, &asked.group_instance_id),
        generation: asked.generation_id,
        protocol: (
            asked.protocol_type.map(|it| it.to_string()),
            asked.protocol_name.map(|it| it.to_string()),
        ),
        shares: asked
            .assignments
            .iter()
            .map(|it| (it.member_id.to_string(), to_share(&it.assignment)))
            .collect(),
    };
    let outcome = async {
        let group = request.group(&asked.group_id, CONSUME)?;
        Ok((request.call(&group, call).await?, group))
    }
    .await;
    let Ok((Word::Dealt { protocol_type, protocol, share }, group)) = outcome else {
        return build!(SyncGroupResponse { error_code: request.code(&outcome) });
    };
    for (name, _) in share.partitions.iter().filter(|_| protocol_type == CONSUMER) {
        // So operators see the group before its first commit, which is where a refusal is told.
        if let Ok(Topic { caller, stream }) = request.topic(&TAKE_SHARE, name.as_str()) {
            let _ = request
                .broker()
                .use_group(&stream, &group, || caller.author_of_group(&group))
                .await;
        }
    }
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
            let said = request
                .try_call(&group, Call::Leave(identity(&it.member_id, &it.group_instance_id)))
                .await?;
            members.push(build!(MemberResponse {
                error_code: request.code(&said.map_err(Into::into)),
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
