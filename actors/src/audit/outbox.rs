//! Changes in a data shard that commit with their audit event.
//!
//! The event waits in that shard's outbox until the audit log, which is in the catalog's shard, has it.

use futures_util::future::try_join_all;
use mq_model::{AuditEntry, AuditLog, Command, Reply, ShardId};

use mq_store::faults;

use super::EVENTS_PER_COMMAND;
use crate::{BrokerError, core::Core};

impl Core {
    pub async fn propose_audited(
        &self,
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
        &self,
        commands: Vec<(ShardId, Command)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let mut commands = commands.into_iter();
        if let Some((shard, first)) = commands.next() {
            self.propose_audited(shard, first, event).await?;
        }
        try_join_all(commands.map(|(shard, command)| self.propose(shard, command))).await.map(drop)
    }

    pub(super) async fn empty_outbox(&self, shard: ShardId) -> Result<(), BrokerError> {
        loop {
            let events = {
                let state = &self.store.shard(shard)?.applied().state;
                Vec::from_iter(
                    state
                        .outbox()
                        .take(EVENTS_PER_COMMAND)
                        .map(|(number, it)| (number, it.clone())),
                )
            };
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
