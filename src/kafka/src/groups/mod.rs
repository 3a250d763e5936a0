//! Consumer groups. A Kafka group is the mq groups of its name on all of a tenant's streams.

mod admin;
mod cursors;
mod members;
mod shares;

use kafka_protocol::{ResponseError as Code, protocol::StrBytes};
use mq_gateway::Error;
use mq_model::{
    Action, Name,
    coordination::{Call, CallReply, CallResult, Description, Fault, Identity},
};

pub use self::{
    admin::{delete, describe, list},
    cursors::{commit, committed},
    members::{heartbeat, join, leave, sync},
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
            Fault::Full => Code::GroupMaxSizeReached,
        };
        Self::new(code, "")
    }
}

impl Request {
    /// A group's name, for a caller who has one of `actions` on some stream.
    fn group(&self, id: &str, actions: &[Action]) -> Outcome<Name> {
        self.require(self.caller.principal().may_somewhere(actions))?;
        Name::new("group", id)
            .map_err(|refusal| Failure::new(Code::InvalidGroupId, refusal.to_string()))
    }

    fn require(&self, is_allowed: bool) -> Outcome<()> {
        let refusal = || {
            self.caller.refused(Error::new(
                mq_api::ErrorCode::Forbidden,
                "a group needs a grant on each stream that it reads",
            ))
        };
        is_allowed
            .then_some(())
            .ok_or_else(|| Failure::new(Code::GroupAuthorizationFailed, refusal().0.message))
    }

    fn covers(&self, group: &Description, actions: &[Action]) -> bool {
        group
            .members
            .iter()
            .flat_map(|it| &it.streams)
            .all(|stream| self.caller.principal().may(actions, stream.as_str()))
    }

    /// A member can deal the others' partitions, and anyone who sees its id can act as it. So all their streams count.
    async fn inspect(&self, group: &Name, actions: &[Action]) -> Outcome<Description> {
        let description = self
            .broker()
            .coordinated(self.tenant(), group)
            .await
            .map_err(|it| Failure::from(it).for_group())?;
        self.require(self.covers(&description, actions)).map(|()| description)
    }

    async fn try_call(&self, group: &Name, call: Call) -> Outcome<CallResult> {
        let call_result = self
            .session
            .connection
            .stopping
            .run_until_cancelled(self.broker().coordinate(self.tenant(), group, call))
            .await;
        call_result
            .ok_or_else(|| Failure::new(Code::NotCoordinator, "this node is stopping"))?
            .map_err(|it| Failure::from(it).for_group())
    }

    async fn call(&self, group: &Name, call: Call) -> Outcome<CallReply> {
        Ok(self.try_call(group, call).await??)
    }
}
