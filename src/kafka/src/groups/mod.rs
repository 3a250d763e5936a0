//! Consumer groups. A Kafka group is the mq groups of its name on all of a tenant's streams.

mod admin;
mod assignments;
mod commits;
mod describe;
mod heartbeats;
mod members;
mod offsets;

use kafka_protocol::{ResponseError as Code, protocol::StrBytes};
use mq_api::ErrorCode;
use mq_gateway::Error;
use mq_model::{
    Action, Name,
    coordination::{Call, CallReply, CallResult, Description, Fault, Identity},
};

pub use self::{
    admin::{delete, list},
    commits::{commit, commit_in_transaction},
    describe::{describe, describe_consumers, describe_shares},
    heartbeats::{consumer_heartbeat, share_heartbeat},
    members::{heartbeat, join, leave, sync},
    offsets::{committed, delete_offsets},
};
use crate::{
    failure::{Failure, Outcome},
    request::Request,
};

fn identity(member: &StrBytes, instance: &Option<StrBytes>) -> Identity {
    Identity { member: member.to_string(), instance: instance.as_ref().map(ToString::to_string) }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let code = match fault {
            Fault::UnknownMember => Code::UnknownMemberId,
            Fault::IllegalGeneration => Code::IllegalGeneration,
            Fault::Rebalancing => Code::RebalanceInProgress,
            Fault::FencedInstance => Code::FencedInstanceId,
            Fault::InconsistentProtocol => Code::InconsistentGroupProtocol,
            Fault::IdRequired(_) => Code::MemberIdRequired,
            Fault::FencedEpoch => Code::FencedMemberEpoch,
            Fault::StaleEpoch => Code::StaleMemberEpoch,
            Fault::UnreleasedInstance => Code::UnreleasedInstanceId,
            Fault::OtherProtocol => {
                return Self::new(
                    Code::GroupIdNotFound,
                    "the group's members use another protocol; stop them all first, or use another group",
                );
            }
            Fault::Full => Code::GroupMaxSizeReached,
        };
        Self::new(code, "")
    }
}

/// Kafka's group APIs have their own codes. `conflict` is the one for members that are in the way.
fn group_failure(error: Error, conflict: Code) -> Failure {
    match error.0.code {
        ErrorCode::GroupConflict => Failure::new(conflict, error.0.message),
        _ => Failure::from(error)
            .recode(Code::TopicAuthorizationFailed, Code::GroupAuthorizationFailed)
            .for_group(),
    }
}

impl Request {
    /// Parses a group's id, for a caller that has one of `grants` on some stream.
    pub fn group(&self, id: &str, grants: &[Action]) -> Outcome<Name> {
        let denied = |error: Error| Failure::new(Code::GroupAuthorizationFailed, error.0.message);
        self.caller.require_group_grant(grants).map_err(denied)?;
        Name::of_group(id)
            .map_err(|refusal| Failure::new(Code::InvalidGroupId, refusal.to_string()))
    }

    /// Describes a group, if the caller has one of `grants` on all the streams that it reads.
    async fn inspect(&self, group: &Name, grants: &[Action]) -> Outcome<Description> {
        let described = self.caller.describe_group(group, grants).await;
        described.map_err(|error| group_failure(error, Code::InconsistentGroupProtocol))
    }

    async fn try_call(&self, group: &Name, call: Call) -> Outcome<CallResult> {
        let call_result = self
            .session
            .connection
            .stopping
            .run_until_cancelled(self.broker().kafka_groups().call(self.tenant(), group, call))
            .await;
        call_result
            .ok_or_else(|| Failure::new(Code::NotCoordinator, "this node is stopping"))?
            .map_err(|it| Failure::from(it).for_group())
    }

    async fn call(&self, group: &Name, call: Call) -> Outcome<CallReply> {
        Ok(self.try_call(group, call).await??)
    }
}
