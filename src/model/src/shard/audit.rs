//! The audit logs within the catalog's shard. A change and its event are one command.
//!
//! A data shard has no audit log. It keeps its events in an outbox, until the catalog's shard has them.

use std::collections::BTreeSet;

use super::ShardState;
use crate::{
    AuditEntry, AuditHead, AuditLog, Author, CatalogCommand, Command, Effect, Offset, Partition,
    Refusal, Reply, RowKey, Timestamp, format::BodyBuilder, queue::QueueReply,
};

impl ShardState {
    pub fn audit_head(&self) -> &AuditHead {
        &self.audit
    }

    pub(super) fn change_catalog(
        &mut self,
        now: Timestamp,
        command: CatalogCommand,
        by: Author,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let (mut changed, is_audited) = (BTreeSet::new(), command.is_audited());
        let (log, only_if_deleting) = match &command {
            CatalogCommand::Amqp(command) => self.catalog.audit_log_of(command),
            _ => (AuditLog::Changes, false),
        };
        let reply = self.catalog.apply(now, command, &by, &mut changed);
        let counts = |key: &RowKey| {
            !only_if_deleting || matches!(key, RowKey::Stream(id) if self.catalog.has_deleted(*id))
        };
        if reply.is_ok() && is_audited && changed.iter().any(counts) {
            self.audit(now, log, &[by.event], effects);
        }
        self.dirty.extend(changed);
        reply
    }

    /// By their numbers.
    pub fn outbox(&self) -> impl Iterator<Item = (u64, &AuditEntry)> {
        self.outbox.iter().map(|(number, event)| (*number, event))
    }

    pub(super) fn apply_audited(
        &mut self,
        now: Timestamp,
        command: Command,
        mut event: AuditEntry,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let reply = self.dispatch(now, command, effects)?;
        if let Reply::Queue(QueueReply::Counted(records)) = reply {
            event.fields += &format!(r#","records":{records}"#);
        }
        // By the time, so that numbers don't start again in a shard that was repaired.
        let number = (self.settings.last_event + 1).max(now.0.max(0).cast_unsigned() << 10);
        self.settings.last_event = number;
        self.outbox.insert(number, event);
        self.dirty.extend([RowKey::Settings, RowKey::Outbox(number)]);
        Ok(reply)
    }

    pub(super) fn forget_events(&mut self, through: u64) {
        let stored = self.outbox.extract_if(..=through, |_, _| true);
        self.dirty.extend(stored.map(|(number, _)| RowKey::Outbox(number)));
    }

    pub(super) fn audit_once(
        &mut self,
        now: Timestamp,
        log: AuditLog,
        writer: u64,
        events: Vec<(u64, AuditEntry)>,
        effects: &mut Vec<Effect>,
    ) {
        let new = events.into_iter().filter(|(number, _)| self.audit.is_new(now, writer, *number));
        let new = Vec::from_iter(new.map(|(_, event)| event));
        // A writer is noted even if none of its events is new.
        self.dirty.insert(RowKey::Audit);
        self.audit(now, log, &new, effects);
    }

    pub(super) fn audit(
        &mut self,
        now: Timestamp,
        log: AuditLog,
        entries: &[AuditEntry],
        effects: &mut Vec<Effect>,
    ) {
        if entries.is_empty() {
            return;
        }
        let format = self.format();
        let new = || Partition::new(log.key(), log.spec(log.default_retention()), format);
        let end = self.partitions.entry(log.key()).or_insert_with(new).end_offset();
        let mut body = BodyBuilder::new(None, 0);
        for (sequence, entry) in (end.0..).zip(entries) {
            self.audit.link((log, Offset(sequence)), entry, format, &mut body);
        }
        self.dirty.insert(RowKey::Audit);
        self.append_to_log(now, log.key(), body.finish(), effects);
    }
}
