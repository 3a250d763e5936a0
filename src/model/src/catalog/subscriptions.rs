//! The catalog's subscriptions.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Catalog, Control, Push, QueuePurge};
use crate::{
    Name, PartitionKey, PrincipalId, Quota, Refusal, Reply, RowKey, StreamDef, StreamId,
    SubscriptionId, limits,
    queue::{QueueConfig, QueueKey, QueuePatch},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionDef {
    pub id: SubscriptionId,
    pub name: Name,
    pub config: QueueConfig,
    /// How many partitions the stream had then. Later ones are read from their start.
    pub partitions_at_creation: u32,
    pub creator: PrincipalId,
    pub control: Control,
    pub purge: QueuePurge,
    /// What its tenant knows it by.
    #[serde(default)]
    pub number: u64,
    /// It rises whenever it is defined anew.
    #[serde(default)]
    pub version: u64,
    #[serde(default)]
    pub pause: Option<super::Pause>,
    #[serde(default)]
    pub push: Option<Box<Push>>,
}

impl SubscriptionDef {
    pub fn queue(&self, source: PartitionKey) -> QueueKey {
        QueueKey { source, subscription: self.id }
    }
}

impl Catalog {
    pub fn subscription(
        &self,
        stream: StreamId,
        name: &Name,
    ) -> Result<&Arc<SubscriptionDef>, Refusal> {
        let entry = self.entries.get(&stream).ok_or(Refusal::StreamDeleted)?;
        entry.subscriptions.get(name).ok_or_else(|| Refusal::SubscriptionNotFound(name.clone()))
    }

    /// A stream's subscriptions by name.
    pub fn subscriptions(&self, stream: StreamId) -> impl Iterator<Item = &Arc<SubscriptionDef>> {
        self.entries.get(&stream).into_iter().flat_map(|entry| entry.subscriptions.values())
    }

    pub fn subscription_by_id(
        &self,
        stream: StreamId,
        id: SubscriptionId,
    ) -> Option<&Arc<SubscriptionDef>> {
        self.subscriptions(stream).find(|def| def.id == id)
    }

    pub fn pushing_subscriptions(&self) -> impl Iterator<Item = (StreamId, SubscriptionId)> {
        self.pushing.iter().copied()
    }

    pub(super) fn put_subscription(
        &mut self,
        stream: &StreamDef,
        name: Name,
        mut patch: QueuePatch,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let existing = self.subscription(stream.id, &name).ok().cloned();
        let old_push = existing.as_ref().and_then(|it| it.push.clone());
        let push = match patch.push.take() {
            Some(change) => change.applied_to(old_push.as_deref())?.map(Box::new),
            None => old_push,
        };
        let config = QueueConfig::patched(existing.as_ref().map(|it| &it.config), patch)?;
        let (def, reply) = match existing {
            Some(existing) => {
                (SubscriptionDef { config, push, ..SubscriptionDef::clone(&existing) }, Reply::Done)
            }
            None if self.subscriptions(stream.id).count() >= limits::SUBSCRIPTIONS_PER_STREAM => {
                return Err(Refusal::Invalid(format!(
                    "the stream has the most subscriptions allowed, {}; delete one that is unused",
                    limits::SUBSCRIPTIONS_PER_STREAM
                )));
            }
            None => {
                self.check_quota(Quota::ConsumerGroups, &stream.name.tenant, by)?;
                // Its dead letters are stored under its own id, and its journal under the next.
                let tenant = &stream.name.tenant;
                let ((id, number), _journal) =
                    (self.draw_in(tenant, dirty), self.draw_in(tenant, dirty));
                (
                    SubscriptionDef {
                        id: SubscriptionId(id),
                        number,
                        name,
                        config,
                        partitions_at_creation: stream.config.partitions,
                        creator: by,
                        control: Control::default(),
                        purge: QueuePurge::default(),
                        version: 0,
                        pause: None,
                        push,
                    },
                    Reply::Created,
                )
            }
        };
        dirty.insert(RowKey::Subscription(stream.id, def.id));
        self.set_subscription(stream.id, def);
        Ok(reply)
    }

    pub(super) fn delete_subscription(
        &mut self,
        stream: StreamId,
        name: &Name,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let id = self.subscription(stream, name)?.id;
        dirty.insert(RowKey::Subscription(stream, id));
        self.pushing.remove(&(stream, id));
        self.entries.entry(stream).and_modify(|entry| drop(entry.subscriptions.remove(name)));
        Ok(Reply::Done)
    }

    pub(crate) fn set_subscription(&mut self, stream: StreamId, mut def: SubscriptionDef) {
        def.number = super::number_or_id(def.number, def.id.0);
        if let Some(entry) = self.entries.get_mut(&stream) {
            match def.push {
                Some(_) => self.pushing.insert((stream, def.id)),
                None => self.pushing.remove(&(stream, def.id)),
            };
            entry.subscriptions.insert(def.name.clone(), Arc::new(def));
        }
    }
}
