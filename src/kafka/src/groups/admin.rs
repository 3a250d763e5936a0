//! Listing, describing and deleting groups.

use std::collections::BTreeMap;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
        GroupId, ListGroupsRequest, ListGroupsResponse,
        delete_groups_response::DeletableGroupResult,
        describe_groups_response::{DescribedGroup, DescribedGroupMember},
        list_groups_response::ListedGroup,
    },
};
use mq_api::build;
use mq_model::{
    Name,
    coordination::{Description, MemberView, Phase},
};
use serde_json::json;

use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, distinct},
};

policy!(LOOK: "group.show", Look, "DescribeGroups", [Observe, Consume, Manage]);
policy!(DELETE: "group.delete", Definition, "DeleteGroups", [Manage]);

/// By a group's name, the streams that have it and that the caller may look at.
type Stored = BTreeMap<Name, Vec<Name>>;

fn stored(request: &Request) -> Stored {
    let mut all = Stored::new();
    for stream in request.streams(&LOOK) {
        for group in request.broker().groups(&stream, None, usize::MAX) {
            all.entry(group.name).or_default().push(stream.name.name.clone());
        }
    }
    all
}

fn state(phase: Phase) -> &'static str {
    match phase {
        Phase::Empty => "Empty",
        Phase::Gathering => "PreparingRebalance",
        Phase::Dealing => "CompletingRebalance",
        Phase::Stable => "Stable",
    }
}

/// One that has only cursors is a group of consumers.
fn protocol_type(group: &Description) -> String {
    if group.members.is_empty() { "consumer".to_owned() } else { group.protocol_type.clone() }
}

/// Clients ask every node and add up the answers, so only the coordinator gives any.
pub async fn list(request: &Request, asked: ListGroupsRequest) -> ListGroupsResponse {
    let outcome = request
        .broker()
        .all_coordinated(request.tenant())
        .await
        .map_err(|it| Failure::from(it).if_passing(Code::CoordinatorNotAvailable));
    let Ok(Some(mut all)) = outcome else {
        return build!(ListGroupsResponse { error_code: request.code(&outcome) });
    };
    all.retain(|_, it| {
        request.caller.principal().may_somewhere(LOOK.need.actions())
            && request.covers(it, LOOK.need.actions())
    });
    stored(request).into_keys().for_each(|name| _ = all.entry(name).or_default());
    let wanted: Vec<_> = [Phase::Empty, Phase::Gathering, Phase::Dealing, Phase::Stable]
        .into_iter()
        .filter(|phase| {
            asked.states_filter.is_empty()
                || asked.states_filter.iter().any(|it| it.eq_ignore_ascii_case(state(*phase)))
        })
        .collect();
    let groups = all.iter().filter(|(_, it)| wanted.contains(&it.phase)).map(|(name, it)| {
        build!(ListedGroup {
            group_id: GroupId(name.to_string().into()),
            protocol_type: protocol_type(it).into(),
            group_state: state(it.phase).into()
        })
    });
    build!(ListGroupsResponse { groups: groups.collect() })
}

async fn describe_one(request: &Request, id: &str, stored: &Stored) -> Outcome<DescribedGroup> {
    let name = request.group(id, LOOK.need.actions())?;
    let group = request.inspect(&name, LOOK.need.actions()).await?;
    if group.members.is_empty() && !stored.contains_key(&name) {
        return Ok(build!(DescribedGroup { group_state: "Dead".into() }));
    }
    // While a group is changing, what its members had says nothing.
    let is_stable = group.phase == Phase::Stable;
    let describe = |it: MemberView| {
        build!(DescribedGroupMember {
            member_id: it.who.member.into(),
            group_instance_id: it.who.instance.map(Into::into),
            client_id: it.client.0.into(),
            client_host: it.client.1.into(),
            member_metadata: if is_stable { it.metadata } else { Default::default() },
            member_assignment: if is_stable { it.share.encoded } else { Default::default() },
        })
    };
    Ok(build!(DescribedGroup {
        group_state: state(group.phase).into(),
        protocol_type: protocol_type(&group).into(),
        protocol_data: if is_stable { group.protocol.into() } else { Default::default() },
        members: group.members.into_iter().map(describe).collect(),
    }))
}

pub async fn describe(request: &Request, asked: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let (stored, mut groups) = (stored(request), Vec::new());
    for id in distinct(asked.groups, GroupId::clone) {
        let outcome = describe_one(request, &id, &stored).await;
        let (error_code, mut group) = (request.code(&outcome), outcome.unwrap_or_default());
        (group.error_code, group.group_id) = (error_code, id);
        groups.push(group);
    }
    build!(DescribeGroupsResponse { groups })
}

async fn delete_one(request: &Request, id: &str, stored: &Stored) -> Outcome<()> {
    let (name, broker) = (request.group(id, DELETE.need.actions())?, request.broker());
    let in_use = || Failure::new(Code::NonEmptyGroup, "the group has members");
    if !request.inspect(&name, DELETE.need.actions()).await?.members.is_empty() {
        return Err(in_use());
    }
    let streams = stored
        .get(&name)
        .ok_or_else(|| Failure::new(Code::GroupIdNotFound, "no stream has that group"))?;
    let topics: Outcome<Vec<_>> =
        streams.iter().map(|stream| request.topic(&DELETE, stream.as_str())).collect();
    let topics = topics
        .map_err(|it| it.recode(Code::TopicAuthorizationFailed, Code::GroupAuthorizationFailed))?;
    for topic in &topics {
        if !broker
            .describe_group(&topic.stream, broker.group(&topic.stream, &name)?)
            .await?
            .members
            .is_empty()
        {
            return Err(in_use());
        }
    }
    for topic in topics {
        let by = topic.caller.author_as(
            (DELETE.action, &format!("group:{}/{name}", topic.stream.name)),
            None,
            &json!(null),
        );
        broker
            .delete_group(&topic.stream, name.clone(), by)
            .await
            .map_err(|error| topic.caller.refused(error))?;
    }
    Ok(())
}

pub async fn delete(request: &Request, asked: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let (stored, mut results) = (stored(request), Vec::new());
    for group_id in distinct(asked.groups_names, GroupId::clone) {
        let outcome = delete_one(request, &group_id, &stored).await.map_err(Failure::for_group);
        results.push(build!(DeletableGroupResult { group_id, error_code: request.code(&outcome) }));
    }
    build!(DeleteGroupsResponse { results })
}
