//! The audit logs within the catalog's shard. A change and its event are one command.

use std::collections::BTreeSet;

use super::ShardState;
use crate::{
    AuditEntry, AuditHead, AuditLog, Author, CatalogCommand, Effect, Offset, Partition, Refusal,
    Reply, RowKey, Timestamp, format::BodyBuilder,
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
        let mut changed = BTreeSet::new();
        let reply = self.catalog.apply(now, command, by.principal, &mut changed);
        if reply.is_ok() && !changed.is_empty() {
            self.audit(now, AuditLog::Changes, &[by.event], effects);
        }
        self.dirty.extend(changed);
        reply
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
        let new = || Partition::new(log.key(), log.spec(log.default_retention()));
        let end = self.partitions.entry(log.key()).or_insert_with(new).end_offset();
        let mut body = BodyBuilder::new(None, 0);
        for (sequence, entry) in (end.0..).zip(entries) {
            self.audit.link(log, Offset(sequence), entry, &mut body);
        }
        self.dirty.insert(RowKey::Audit);
        self.append_to_log(now, log.key(), body.finish(), effects);
    }
}
