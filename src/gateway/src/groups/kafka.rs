//! Groups that span streams, as Kafka's do: one name stands for the groups of that name on all of
//! a tenant's streams.

use std::collections::BTreeMap;

use mq_actors::{BrokerError, StoreError};
use mq_api::ErrorCode;
use mq_model::{Action, GroupDef, Name, coordination::Description};

use crate::{Caller, Error, OpenStream, Policy, operations::VIEW_GRANTS};

/// For each group's name, the streams that have such a group.
pub type StoredGroups = BTreeMap<Name, Vec<Name>>;

impl Caller {
    /// Refuses a caller that has none of `grants` on any stream. The refusal is recorded.
    pub fn require_group_grant(&self, grants: &[Action]) -> Result<(), Error> {
        if self.principal().may_somewhere(grants) { Ok(()) } else { Err(self.deny_group()) }
    }

    fn deny_group(&self) -> Error {
        let message = "a group needs a grant on each stream that it reads";
        self.refused(Error::new(ErrorCode::Forbidden, message))
    }

    fn covers_members(&self, group: &Description, grants: &[Action]) -> bool {
        let mut streams = group.members.iter().flat_map(|it| &it.streams);
        streams.all(|stream| self.principal().may(grants, stream.as_str()))
    }

    /// Describes a group to a caller that has one of `grants` on every stream that its members read.
    ///
    /// It needs them all because a member can assign the others' partitions, and anyone who sees a
    /// member's id can act as that member.
    pub async fn describe_group(
        &self,
        name: &Name,
        grants: &[Action],
    ) -> Result<Description, Error> {
        let group = self.broker().kafka_groups().describe(self.tenant(), name).await?;
        if self.covers_members(&group, grants) { Ok(group) } else { Err(self.deny_group()) }
    }

    /// The groups on the streams that the caller may view.
    pub fn stored_groups(&self) -> StoredGroups {
        let mut all = StoredGroups::new();
        for stream in self.streams(VIEW_GRANTS, None, usize::MAX) {
            for group in self.broker().groups().list(&stream, None, usize::MAX) {
                all.entry(group.name).or_default().push(stream.name.name.clone());
            }
        }
        all
    }

    /// Of the groups that this node coordinates, those that the caller may view, with or without members.
    pub async fn list_groups(&self) -> Result<BTreeMap<Name, Description>, Error> {
        let stored = self.stored_groups();
        let mut all =
            self.broker().kafka_groups().list(self.tenant(), stored.keys().cloned()).await?;
        let may_view = self.principal().may_somewhere(VIEW_GRANTS);
        all.retain(|name, group| {
            if !self.covers_members(group, VIEW_GRANTS) {
                *group = Description::default();
            }
            may_view && !group.members.is_empty() || stored.contains_key(name)
        });
        Ok(all)
    }

    /// Deletes a group from all the streams that have it, unless it has members of any protocol.
    /// All grants are checked before anything is deleted.
    pub async fn delete_unused_group(
        &self,
        policy: &'static Policy,
        name: &Name,
        stored: &StoredGroups,
    ) -> Result<(), Error> {
        let in_use = || Error::new(ErrorCode::GroupConflict, "the group has members");
        if !self.describe_group(name, policy.need.actions()).await?.members.is_empty() {
            return Err(in_use());
        }
        let missing = || Error::new(ErrorCode::GroupNotFound, "no stream has that group");
        let (session, mut streams) = (self.session(), Vec::new());
        for stream in stored.get(name).ok_or_else(missing)? {
            streams.push(session.open_stream(policy, stream)?);
        }
        for open in &streams {
            let group = self.broker().groups().describe(&open.stream, open.group(name)?).await?;
            if !group.members.is_empty() {
                return Err(in_use());
            }
        }
        for open in &streams {
            open.delete_group(name).await.map_err(|error| open.caller.refused(error))?;
        }
        Ok(())
    }
}

impl OpenStream {
    /// Makes a group's cursor in one partition as new, unless the group has members on this stream.
    pub async fn forget_commit(&self, name: &Name, partition: u32) -> Result<(), Error> {
        let (broker, Ok(group)) = (self.broker(), self.group(name)) else { return Ok(()) };
        if !broker.groups().all_members(&self.stream, &group).await?.is_empty() {
            return Err(Error::new(
                ErrorCode::GroupConflict,
                "the group has members that read the stream",
            ));
        }
        let target = format!("group:{}/{name}", self.stream.name);
        let detail = serde_json::json!({"partition": partition});
        let event = self.caller.author_as(("group.forget_offset", &target), None, &detail).event;
        Ok(broker.kafka_groups().forget_commit(&self.stream, (&group, partition), event).await?)
    }

    /// Creates the group if needed, so that it holds records from when a member joins. It is
    /// refused while the group has members that poll, since both would get the same records.
    ///
    /// `None` if the group can't be created. The member's first commit is told why.
    pub async fn admit_kafka_member(&self, name: &Name) -> Result<Option<GroupDef>, Error> {
        let group = match self.use_group(name).await {
            Err(BrokerError::Store(StoreError::Refused(_))) => return Ok(None),
            found => found?,
        };
        match self.broker().groups().members(&self.stream, &group).await?.is_empty() {
            true => Ok(Some(group)),
            false => {
                Err(Error::new(ErrorCode::GroupConflict, "the group has members that use HTTP"))
            }
        }
    }
}
