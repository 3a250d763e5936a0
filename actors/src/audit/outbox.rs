//! Changes in a data shard that commit with their audit event.
//!
//! The event waits in that shard's outbox until the audit log, which is in the catalog's shard, has it.

use std::sync::Arc;

use futures_util::future::try_join_all;
use mq_model::{AuditEntry, AuditLog, Command, Reply, ShardId};
use mq_store::{Shard, StoreError, faults};
use serde::{Deserialize, Serialize};

use super::EVENTS_PER_COMMAND;
use crate::{BrokerError, core::Core, query::Query};

impl Core {
    pub async fn propose_audited(
        self: &Arc<Self>,
        shard: ShardId,
        command: Command,
        event: AuditEntry,
    ) -> Result<Reply, BrokerError> {
        let reply = self.propose(shard, command.audited(Some(event))).await?;
        // If this fails, the audit actor empties the outbox at its next flush.
        let _ = self.empty_outbox(shard).await;
        Ok(reply)
    }

    /// The first command carries the event and commits before the rest, so that no change goes unaudited.
    pub async fn propose_all_audited(
        self: &Arc<Self>,
        commands: Vec<(ShardId, Command)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let mut commands = commands.into_iter();
        if let Some((shard, first)) = commands.next() {
            self.propose_audited(shard, first, event).await?;
        }
        try_join_all(commands.map(|(shard, command)| self.propose(shard, command))).await.map(drop)
    }

    pub(super) async fn empty_outbox(self: &Arc<Self>, shard: ShardId) -> Result<(), BrokerError> {
        loop {
            let events = self.ask((shard, ()), Outbox).await?;
            let Some(&(through, _)) = events.last() else { return Ok(()) };
            let store =
                Command::AuditOnce { log: AuditLog::Changes, writer: shard.0.into(), events };
            faults::crash("before-audit-event");
            self.propose(ShardId::CATALOG, store).await?;
            faults::crash("after-audit-event");
            self.propose(shard, Command::ForgetEvents { through }).await?;
        }
    }
}

/// The first events that wait in a shard, with their numbers.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Outbox;

impl Query for Outbox {
    type Key = ();
    type Answer = Vec<(u64, AuditEntry)>;

    fn run(&self, _: &Core, shard: &Shard, (): Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        Ok(applied
            .state
            .outbox()
            .take(EVENTS_PER_COMMAND)
            .map(|(number, it)| (number, it.clone()))
            .collect())
    }
}
