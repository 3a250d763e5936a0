//! Reads the audit logs backwards, for the newest events that match a filter.

use std::ops::ControlFlow::{Break, Continue};

use mq_model::{AuditLog, Offset, Term, limits};
use mq_store::{Seen, Shard, StoreError};
use serde::Deserialize;

use super::read::{AuditPage, AuditQuery, ChainEnd, EXAMINED_EVENTS, offset_of, seek};

/// Parts of an event's fields, in lower case. An event matches if it has them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct AuditFilter {
    pub principal: Option<String>,
    pub action: Option<String>,
    pub target: Option<String>,
    pub outcome: Option<String>,
}

impl AuditFilter {
    fn fields(&self) -> [Option<&str>; 4] {
        [&self.principal, &self.action, &self.target, &self.outcome].map(Option::as_deref)
    }

    pub(super) fn matches(&self, line: &[u8]) -> bool {
        let has = |(part, field): (Option<&str>, Option<&str>)| {
            part.is_none_or(|part| field.is_some_and(|it| it.to_lowercase().contains(part)))
        };
        *self == Self::default()
            || serde_json::from_slice::<Self>(line)
                .is_ok_and(|event| self.fields().into_iter().zip(event.fields()).all(has))
    }
}

/// Adds a log's last events before `before`, and raises `next_offset` to where it has stopped.
fn read_log(
    shard: &Shard,
    chain: &ChainEnd,
    (query, before): (&AuditQuery, u64),
    page: &mut AuditPage,
) -> Result<(), StoreError> {
    let (key, tenant) = (chain.log.key(), query.tenant.as_ref().map(|it| it.as_str().as_bytes()));
    let is_tenants = |seen: &Seen<'_>| tenant.is_none_or(|it| seen.record.key == Some(it));
    let shown =
        |seen: &Seen<'_>| match query.viewer().and_then(|_| chain.log.for_tenant(&seen.record)) {
            Some((link, line)) => (link.offset, line),
            None => (offset_of(seen), seen.record.payload.as_bytes().to_vec()),
        };
    let next_from = |from: Offset| {
        let mut found = None;
        shard.find(key, tenant.map(Term::key), from..chain.sequences.end, |seen| {
            found = is_tenants(seen).then(|| shown(seen).0);
            if found.is_some() { Break(()) } else { Continue(()) }
        })?;
        Ok(found)
    };
    let end = if before < page.end_offset {
        seek(chain, before, next_from)?
    } else {
        chain.sequences.end
    };
    let (range, limits) = (chain.sequences.start..end, (query.max_records + 1, EXAMINED_EVENTS));
    // Only places are gathered, since the events of one page may be very long.
    let (places, stopped) =
        shard.find_last((key, tenant.map(Term::key)), range, limits, |seen| {
            let is_shown = is_tenants(seen) && seen.time >= query.not_before;
            (is_shown && query.filter.matches(seen.record.payload.as_bytes()))
                .then_some(seen.offset)
        })?;
    let (mut bytes, mut reached) = (0, stopped.map(next_from).transpose()?.flatten());
    for place in places {
        let mut event = None;
        shard.visit(key, place..place.plus(1), |seen| {
            event = Some(shown(seen));
            Break(())
        })?;
        let Some((offset, line)) = event else { continue };
        if bytes >= limits::PAGE_BYTES / AuditLog::ALL.len() as u64 {
            reached = Some(offset + 1);
            break;
        }
        bytes += line.len() as u64;
        page.events.push((offset, line));
    }
    page.next_offset = page.next_offset.max(reached.unwrap_or(0));
    Ok(())
}

/// `next_offset` is where the next page ends, or 0 if there is none.
pub(super) fn read(
    shard: &Shard,
    query: &AuditQuery,
    mut page: AuditPage,
) -> Result<AuditPage, StoreError> {
    let before = query.start_offset.unwrap_or(u64::MAX);
    page.next_offset = 0;
    for chain in page.chains.clone().iter().filter(|chain| !chain.sequences.is_empty()) {
        read_log(shard, chain, (query, before), &mut page)?;
    }
    page.events.retain(|(offset, _)| *offset >= page.next_offset);
    page.events.sort_unstable_by_key(|(offset, _)| std::cmp::Reverse(*offset));
    if let Some((offset, _)) = page.events.get(query.max_records) {
        page.next_offset = offset + 1;
        page.events.truncate(query.max_records);
    }
    Ok(page)
}
