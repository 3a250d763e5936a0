//! Listing, describing and deleting groups.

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
use mq_gateway::{StoredGroups, operations::VIEW_GRANTS};
use mq_model::coordination::{Description, MemberView, Phase};

use super::group_failure;
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, distinct},
};

policy!(DELETE: GROUP_DELETE, "DeleteGroups");

fn state(phase: Phase) -> &'static str {
    match phase {
        Phase::Empty => "Empty",
        Phase::Gathering => "PreparingRebalance",
        Phase::Dealing => "CompletingRebalance",
        Phase::Stable => "Stable",
    }
}

/// A group without members is shown as a consumer group.
fn protocol_type(group: &Description) -> String {
    if group.members.is_empty() { "consumer".to_owned() } else { group.protocol_type.clone() }
}

/// Clients ask every node and merge the answers, so only the coordinator lists any groups.
pub async fn list(request: &Request, asked: ListGroupsRequest) -> ListGroupsResponse {
    let listed = request.caller.list_groups().await;
    let outcome = listed.map_err(|it| Failure::from(it).if_passing(Code::CoordinatorNotAvailable));
    let Ok(Some(all)) = outcome else {
        return build!(ListGroupsResponse { error_code: request.code(&outcome) });
    };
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

async fn describe_one(
    request: &Request,
    id: &str,
    stored: &StoredGroups,
) -> Outcome<DescribedGroup> {
    let name = request.group(id, VIEW_GRANTS)?;
    let group = request.inspect(&name, VIEW_GRANTS).await?;
    if group.members.is_empty() && !stored.contains_key(&name) {
        return Ok(build!(DescribedGroup { group_state: "Dead".into() }));
    }
    // During a rebalance the members' metadata and assignments are out of date, and are left out.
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
    let (stored, mut groups) = (request.caller.stored_groups(), Vec::new());
    for id in distinct(asked.groups, GroupId::clone) {
        let outcome = describe_one(request, &id, &stored).await;
        let (error_code, mut group) = (request.code(&outcome), outcome.unwrap_or_default());
        (group.error_code, group.group_id) = (error_code, id);
        groups.push(group);
    }
    build!(DescribeGroupsResponse { groups })
}

async fn delete_one(request: &Request, id: &str, stored: &StoredGroups) -> Outcome<()> {
    let name = request.group(id, DELETE.need.actions())?;
    let deleted = request.caller.delete_unused_group(&DELETE, &name, stored).await;
    deleted.map_err(|error| group_failure(error, Code::NonEmptyGroup))
}

pub async fn delete(request: &Request, asked: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let (stored, mut results) = (request.caller.stored_groups(), Vec::new());
    for group_id in distinct(asked.groups_names, GroupId::clone) {
        let outcome = delete_one(request, &group_id, &stored).await;
        results.push(build!(DeletableGroupResult { group_id, error_code: request.code(&outcome) }));
    }
    build!(DeleteGroupsResponse { results })
}
