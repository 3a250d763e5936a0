//! The stored members of the Kafka groups that a shard coordinates.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ShardState;
use crate::{Name, Reply, RowKey, TenantId, transaction::CoordinatorKey};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedGroup {
    pub name: Name,
    /// A random number that changes with each save.
    pub version: u64,
    /// See [`crate::coordination::Coordinator::save`].
    pub members: Bytes,
}

impl ShardState {
    pub fn saved_groups(&self, tenant: TenantId) -> impl Iterator<Item = &SavedGroup> {
        self.saved_groups.range(CoordinatorKey::all_of(tenant)).map(|(_, it)| it)
    }

    pub fn saved_group(&self, key: CoordinatorKey) -> Option<&SavedGroup> {
        self.saved_groups.get(&key)
    }

    pub fn tenants_with_saved_groups(&self) -> impl Iterator<Item = TenantId> {
        let first_from = |tenant| {
            let all = self.saved_groups.range(CoordinatorKey { tenant, hash: 0 }..);
            all.map(|(key, _)| key.tenant).next()
        };
        std::iter::successors(first_from(TenantId(0)), move |it| first_from(TenantId(it.0 + 1)))
    }

    /// It is outdated if another coordinator has saved the group since this one read it.
    pub(super) fn save_group(
        &mut self,
        key: CoordinatorKey,
        replaces: Option<u64>,
        group: Option<SavedGroup>,
    ) -> Reply {
        if self.saved_groups.get(&key).map(|it| it.version) != replaces {
            return Reply::Outdated;
        }
        self.saved_groups.remove(&key);
        self.saved_groups.extend(group.map(|it| (key, it)));
        self.dirty.insert(RowKey::SavedGroup(key));
        Reply::Done
    }
}
