//! Kafka's ACLs, as a view of the principals' grants. One grant is one ACL, which allows from any host.

use std::{collections::BTreeMap, sync::Arc};

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
        DescribeAclsRequest, DescribeAclsResponse,
        create_acls_request::AclCreation,
        create_acls_response::AclCreationResult,
        delete_acls_request::DeleteAclsFilter,
        delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl},
        describe_acls_response::{AclDescription, DescribeAclsResource},
    },
};
use mq_api::build;
use mq_gateway::{Caller, Kind, Need, Policy, Scope as Concern};
use mq_model::{Action, Grant, Name, PrincipalDef, Scope, StreamDef};

use crate::{
    failure::{Failure, Outcome},
    request::{Request, message},
};

static LIST: Policy = Policy {
    action: "principal.list",
    kind: Kind::Look,
    need: Need::Admin,
    route: "KAFKA DescribeAcls",
};
static CREATE: Policy = Policy {
    action: "principal.put",
    kind: Kind::Definition,
    need: Need::Admin,
    route: "KAFKA CreateAcls",
};
static DELETE: Policy = Policy { route: "KAFKA DeleteAcls", ..CREATE };

/// In a filter, for a resource's type, a pattern's, an operation and a permission.
const ANY: i8 = 1;
const TOPIC: i8 = 2;
const CLUSTER: i8 = 4;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const ALLOW: i8 = 3;

const ALL: i8 = 2;
const READ: i8 = 3;
const WRITE: i8 = 4;
const CREATE_ONE: i8 = 5;
const DELETE_ONE: i8 = 6;
const ALTER: i8 = 7;
const DESCRIBE: i8 = 8;
const DESCRIBE_CONFIGS: i8 = 10;
const ALTER_CONFIGS: i8 = 11;
const IDEMPOTENT_WRITE: i8 = 12;

const ON_TOPICS: [(i8, Action); 5] = [
    (READ, Action::Consume),
    (WRITE, Action::Publish),
    (DELETE_ONE, Action::Purge),
    (ALTER, Action::Manage),
    (DESCRIBE, Action::Observe),
];

fn bits(operations: impl IntoIterator<Item = (i8, bool)>) -> i32 {
    operations.into_iter().map(|(operation, is_allowed)| i32::from(is_allowed) << operation).sum()
}

/// For a topic that the caller may see.
pub fn operations_on_topic(request: &Request, stream: &StreamDef) -> i32 {
    let may = |action| request.caller.principal().may(&[action], stream.name.name.as_str());
    let own =
        ON_TOPICS.map(|(operation, action)| (operation, operation == DESCRIBE || may(action)));
    let implied = [
        (CREATE_ONE, may(Action::Manage)),
        (ALTER_CONFIGS, may(Action::Manage)),
        (DESCRIBE_CONFIGS, true),
    ];
    bits(own.into_iter().chain(implied))
}

/// For a group that the caller may see, and whose members read `streams`.
pub fn operations_on_group<'a>(
    request: &Request,
    streams: impl Iterator<Item = &'a Name> + Clone,
    is_asked: bool,
) -> i32 {
    let principal = request.caller.principal();
    let may = |action| {
        principal.may_somewhere(&[action])
            && streams.clone().all(|it| principal.may(&[action], it.as_str()))
    };
    let all = [(READ, may(Action::Consume)), (DELETE_ONE, may(Action::Manage)), (DESCRIBE, true)];
    if is_asked { bits(all) } else { i32::MIN }
}

pub fn operations_on_cluster(request: &Request, is_asked: bool) -> i32 {
    let principal = request.caller.principal();
    let all = [
        (CREATE_ONE, principal.may(&[Action::Manage], "*")),
        (ALTER, principal.is_admin()),
        (DESCRIBE, true),
        (DESCRIBE_CONFIGS, true),
        (IDEMPOTENT_WRITE, true),
    ];
    if is_asked { bits(all) } else { i32::MIN }
}

/// A resource's type and name, and how that is matched.
type Resource = (i8, String, i8);

fn to_acl(grant: &Grant) -> (Resource, i8) {
    let operation = ON_TOPICS.iter().find(|(_, action)| *action == grant.action).map(|it| it.0);
    match (operation, &grant.scope) {
        (None, _) => ((CLUSTER, "kafka-cluster".to_owned(), LITERAL), ALL),
        (Some(operation), Scope::Prefix(prefix)) => ((TOPIC, prefix.clone(), PREFIXED), operation),
        (Some(operation), scope) => ((TOPIC, scope.to_string(), LITERAL), operation),
    }
}

fn user(principal: &PrincipalDef) -> String {
    format!("User:{}", principal.name)
}

fn is_selected(filter: &DeleteAclsFilter, principal: &PrincipalDef, grant: &Grant) -> bool {
    let ((kind, name, pattern), operation) = to_acl(grant);
    let has_name = match (filter.pattern_type_filter, filter.resource_name_filter.as_deref()) {
        (MATCH, Some(sought)) if kind == TOPIC => grant.scope.covers(sought),
        (sought_pattern, sought) => {
            [ANY, MATCH, pattern].contains(&sought_pattern) && sought.is_none_or(|it| it == name)
        }
    };
    has_name
        && [ANY, kind].contains(&filter.resource_type_filter)
        && [ANY, operation].contains(&filter.operation)
        && [ANY, ALLOW].contains(&filter.permission_type)
        && filter.host_filter.as_deref().is_none_or(|it| it == "*")
        && filter.principal_filter.as_deref().is_none_or(|it| it == user(principal))
}

fn administer(request: &Request, policy: &'static Policy) -> Outcome<Caller> {
    let denied = |message: String| Failure::new(Code::ClusterAuthorizationFailed, message);
    if request.session.gateway.settings.has_admin_port {
        return Err(denied(
            "this broker administers principals only through its --admin-listen address".into(),
        ));
    }
    request.session.authorize(policy, Concern::default()).map_err(|it| denied(it.0.message))
}

fn principals(request: &Request) -> Vec<Arc<PrincipalDef>> {
    request.broker().with_catalog(|it| {
        it.principals().filter(|it| it.tenant == *request.tenant()).cloned().collect()
    })
}

pub async fn describe(request: &Request, asked: DescribeAclsRequest) -> DescribeAclsResponse {
    let DescribeAclsRequest {
        resource_type_filter,
        resource_name_filter,
        pattern_type_filter,
        principal_filter,
        host_filter,
        operation,
        permission_type,
        ..
    } = asked;
    let filter = build!(DeleteAclsFilter {
        resource_type_filter,
        resource_name_filter,
        pattern_type_filter,
        principal_filter,
        host_filter,
        operation,
        permission_type
    });
    let (outcome, mut found) =
        (administer(request, &LIST).map(|_| principals(request)), BTreeMap::<_, Vec<_>>::new());
    for principal in outcome.iter().flatten() {
        for (resource, operation) in
            principal.grants.iter().filter(|it| is_selected(&filter, principal, it)).map(to_acl)
        {
            let acl = build!(AclDescription {
                principal: user(principal).into(),
                host: "*".into(),
                operation,
                permission_type: ALLOW
            });
            found.entry(resource).or_default().push(acl);
        }
    }
    let describe = |((resource_type, name, pattern_type), acls): (Resource, _)| {
        build!(DescribeAclsResource {
            resource_type,
            resource_name: name.into(),
            pattern_type,
            acls
        })
    };
    build!(DescribeAclsResponse {
        error_code: request.code(&outcome),
        error_message: message(&outcome),
        resources: found.into_iter().map(describe).collect(),
    })
}

/// It refuses what no grant means exactly, since a wider one would give more than was asked for.
fn to_grants(acl: &AclCreation) -> Outcome<(Name, Vec<Grant>)> {
    let refuse = |message: &str| Err(Failure::new(Code::InvalidRequest, message));
    let Some(name) = acl.principal.strip_prefix("User:") else {
        return refuse("a principal is User:NAME");
    };
    if acl.permission_type != ALLOW || acl.host.as_str() != "*" {
        return refuse("mq's grants only allow, and from any host; use ALLOW and the host *");
    }
    let (scope, actions) = match (acl.resource_type, acl.resource_pattern_type, acl.operation) {
        (CLUSTER, LITERAL, ALL) => (Scope::All, vec![Action::Admin]),
        (TOPIC, pattern @ (LITERAL | PREFIXED), operation) => {
            let scope = match (pattern, acl.resource_name.as_str()) {
                (PREFIXED, prefix) => {
                    Name::check("topic", prefix).map(|()| Scope::Prefix(prefix.to_owned()))?
                }
                (_, "*") => Scope::All,
                (_, topic) => Scope::Only(Name::new("topic", topic)?),
            };
            (
                scope,
                ON_TOPICS
                    .iter()
                    .filter(|it| [ALL, it.0].contains(&operation))
                    .map(|it| it.1)
                    .collect(),
            )
        }
        _ => {
            return refuse(
                "mq has grants on topics, and ALL on the cluster; groups and transactional ids go by the grants on their topics",
            );
        }
    };
    if actions.is_empty() {
        return refuse(
            "on a topic, give READ, WRITE, DESCRIBE, DELETE or ALL, or ALTER, which lets it create and configure too",
        );
    }
    let grants = actions.into_iter().map(|action| Grant {
        action,
        scope: scope.clone(),
        all_tenants: false,
    });
    Ok((Name::new("principal", name)?, grants.collect()))
}

async fn edit(caller: &Caller, name: &Name, edit: impl Fn(&mut Vec<Grant>)) -> Outcome<()> {
    let edited = caller.edit_grants(name, edit).await;
    edited.map_err(|it| Failure::from(caller.refused(it)).if_passing(Code::NotController))
}

pub async fn create(request: &Request, asked: CreateAclsRequest) -> CreateAclsResponse {
    let (caller, mut results) = (administer(request, &CREATE), Vec::new());
    for acl in &asked.creations {
        let created = async {
            let (caller, (name, new)) = (caller.clone()?, to_grants(acl)?);
            edit(&caller, &name, |grants| {
                let missing = Vec::from_iter(new.iter().filter(|it| !grants.contains(it)).cloned());
                grants.extend(missing);
            })
            .await
        };
        let outcome = created.await;
        results.push(build!(AclCreationResult {
            error_code: request.code(&outcome),
            error_message: message(&outcome)
        }));
    }
    build!(CreateAclsResponse { results })
}

pub async fn delete(request: &Request, asked: DeleteAclsRequest) -> DeleteAclsResponse {
    let (caller, mut filter_results) = (administer(request, &DELETE), Vec::new());
    for filter in &asked.filters {
        let mut matching_acls = Vec::new();
        for (caller, principal) in caller
            .iter()
            .flat_map(|caller| principals(request).into_iter().map(move |it| (caller, it)))
        {
            let selected = Vec::from_iter(
                principal.grants.iter().filter(|it| is_selected(filter, &principal, it)),
            );
            if selected.is_empty() {
                continue;
            }
            let outcome =
                edit(caller, &principal.name, |grants| grants.retain(|it| !selected.contains(&it)))
                    .await;
            matching_acls.extend(selected.into_iter().map(to_acl).map(
                |((resource_type, name, pattern_type), operation)| {
                    build!(DeleteAclsMatchingAcl {
                        error_code: request.code(&outcome),
                        error_message: message(&outcome),
                        resource_type,
                        resource_name: name.into(),
                        pattern_type,
                        principal: user(&principal).into(),
                        host: "*".into(),
                        operation,
                        permission_type: ALLOW,
                    })
                },
            ));
        }
        filter_results.push(build!(DeleteAclsFilterResult {
            error_code: request.code(&caller),
            error_message: message(&caller),
            matching_acls
        }));
    }
    build!(DeleteAclsResponse { filter_results })
}
