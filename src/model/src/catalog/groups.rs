//! Consumer groups' definitions.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Catalog, Control};
use crate::{
    GroupId, Name, PrincipalId, Quota, Refusal, Reply, RowKey, StreamId, StreamName, limits,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupDef {
    pub id: GroupId,
    pub name: Name,
    pub lease_ms: u64,
    pub creator: PrincipalId,
    pub control: Control,
    /// It rises whenever it is defined anew.
    #[serde(default)]
    pub version: u64,
    #[serde(default)]
    pub pause: Option<super::Pause>,
}

impl Catalog {
    pub fn group(&self, stream: StreamId, name: &Name) -> Result<&GroupDef, Refusal> {
        let entry = self.entries.get(&stream).ok_or(Refusal::StreamDeleted)?;
        entry.groups.get(name).ok_or_else(|| Refusal::GroupNotFound(name.clone()))
    }

    /// A stream's groups by name.
    pub fn groups(&self, stream: StreamId) -> impl Iterator<Item = &GroupDef> {
        self.entries.get(&stream).into_iter().flat_map(|entry| entry.groups.values())
    }

    pub(super) fn delete_group(
        &mut self,
        stream: StreamId,
        name: &Name,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        dirty.insert(RowKey::Group(stream, self.group(stream, name)?.id));
        self.entries.entry(stream).and_modify(|entry| drop(entry.groups.remove(name)));
        Ok(Reply::Done)
    }

    pub(super) fn put_group(
        &mut self,
        stream: &StreamName,
        name: Name,
        lease_ms: Option<u64>,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let (tenant, stream) = (&stream.tenant, self.stream(stream)?.id);
        if let Some(lease_ms) = lease_ms {
            Refusal::check_range("lease_ms", lease_ms, limits::MIN_LEASE_MS..=limits::LEASE_MS)?;
        }
        let (mut group, reply) = match self.group(stream, &name) {
            Ok(existing) => (existing.clone(), Reply::Done),
            Err(_) if self.groups(stream).count() >= limits::GROUPS_PER_STREAM => {
                return Err(Refusal::Invalid(format!(
                    "the stream has the most groups allowed, {}; delete one that is unused",
                    limits::GROUPS_PER_STREAM
                )));
            }
            Err(_) => {
                self.check_quota(Quota::ConsumerGroups, tenant, by)?;
                let id = GroupId(self.draw_in(tenant, dirty).0);
                (
                    GroupDef {
                        id,
                        name,
                        lease_ms: limits::DEFAULT_LEASE_MS,
                        creator: by,
                        control: Control::default(),
                        version: 0,
                        pause: None,
                    },
                    Reply::Created,
                )
            }
        };
        group.lease_ms = lease_ms.unwrap_or(group.lease_ms);
        dirty.insert(RowKey::Group(stream, group.id));
        self.set_group(stream, group);
        Ok(reply)
    }
}
