//! Listing and deleting groups.

use std::collections::BTreeSet;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        DeleteGroupsRequest, DeleteGroupsResponse, GroupId, ListGroupsRequest, ListGroupsResponse,
        delete_groups_response::DeletableGroupResult, list_groups_response::ListedGroup,
    },
};
use mq_api::build;
use mq_gateway::StoredGroups;
use mq_model::coordination::{Description, Phase, Protocol};

use super::group_failure;
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, distinct},
};

policy!(DELETE: GROUP_DELETE, "DeleteGroups");

pub(super) fn state(phase: Phase) -> &'static str {
    match phase {
        Phase::Empty => "Empty",
        Phase::Gathering => "PreparingRebalance",
        Phase::Dealing => "CompletingRebalance",
        Phase::Stable => "Stable",
        Phase::Reconciling => "Reconciling",
    }
}

/// A group without members is shown as a consumer group.
pub(super) fn protocol_type(group: &Description) -> String {
    if group.members.is_empty() { "consumer".to_owned() } else { group.protocol_type.clone() }
}

fn kind(group: &Description) -> &'static str {
    match group.kind {
        Protocol::Classic => "classic",
        Protocol::Consumer => "consumer",
        Protocol::Share => "share",
    }
}

/// Clients ask every node and merge the answers, so each lists the groups that it coordinates.
pub async fn list(request: &Request, asked: ListGroupsRequest) -> ListGroupsResponse {
    let listed = request.caller.list_groups().await;
    let outcome = listed.map_err(|it| Failure::from(it).if_passing(Code::CoordinatorNotAvailable));
    let [states, kinds] = [asked.states_filter, asked.types_filter]
        .map(|all| BTreeSet::from_iter(all.iter().map(|it| it.to_ascii_lowercase())));
    let is_in = |filter: &BTreeSet<String>, word: &str| {
        filter.is_empty() || filter.contains(&word.to_ascii_lowercase())
    };
    let wanted = outcome
        .iter()
        .flatten()
        .filter(|(_, it)| is_in(&states, state(it.phase)) && is_in(&kinds, kind(it)));
    let groups = wanted.map(|(name, it)| {
        build!(ListedGroup {
            group_id: GroupId(name.to_string().into()),
            protocol_type: protocol_type(it).into(),
            group_state: state(it.phase).into(),
            group_type: kind(it).into(),
        })
    });
    build!(ListGroupsResponse { error_code: request.code(&outcome), groups: groups.collect() })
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
