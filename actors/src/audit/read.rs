//! Reads the audit logs as one sequence, by the offsets in their events.

use std::ops::ControlFlow::{Break, Continue};

use mq_model::{AuditLog, Name, Offset, Timestamp, limits};
use mq_store::{Seen, Shard, StoreError};

/// A page that finds little for its tenant ends after this many events of a log.
const EXAMINED_EVENTS: usize = 200_000;

#[derive(Clone, Debug)]
pub struct AuditQuery {
    /// Without it, each log is read from `max_records` before its end.
    pub start_offset: Option<u64>,
    pub max_records: usize,
    pub log: Option<AuditLog>,
    pub tenant: Option<Name>,
    pub not_before: Timestamp,
}

#[derive(Clone, Debug)]
pub struct ChainEnd {
    pub log: AuditLog,
    pub sequences: std::ops::Range<Offset>,
    pub last_hash: String,
}

#[derive(Clone, Debug, Default)]
pub struct AuditPage {
    /// Each event's offset and its line of JSON.
    pub events: Vec<(u64, Vec<u8>)>,
    pub next_offset: u64,
    pub end_offset: u64,
    pub chains: Vec<ChainEnd>,
    /// A log whose damage ends this page, and the offset of its next readable event.
    pub damage: Option<(AuditLog, u64)>,
}

fn offset_of(seen: &Seen<'_>) -> u64 {
    AuditLog::offset_of(seen.record.payload.as_bytes()).unwrap_or_default()
}

pub(crate) fn read(shard: &Shard, query: &AuditQuery) -> Result<AuditPage, StoreError> {
    let mut page = {
        let state = &shard.applied().state;
        let (head, logs) = (state.audit_head(), AuditLog::ALL.into_iter());
        let chain = |log: AuditLog| {
            let sequences = state
                .partition(log.key())
                .map(|it| it.first_offset()..it.end_offset())
                .unwrap_or_default();
            ChainEnd { log, sequences, last_hash: head.last_hash(log) }
        };
        let chains =
            logs.filter(|log| query.log.is_none_or(|only| only == *log)).map(chain).collect();
        AuditPage {
            next_offset: head.next_offset,
            end_offset: head.next_offset,
            chains,
            ..AuditPage::default()
        }
    };
    for chain in page.chains.clone().iter().filter(|chain| !chain.sequences.is_empty()) {
        read_log(shard, chain, query, &mut page)?;
    }
    page.events.retain(|(offset, _)| *offset < page.next_offset);
    page.events.sort_unstable_by_key(|(offset, _)| *offset);
    if let Some((offset, _)) = page.events.get(query.max_records) {
        page.next_offset = *offset;
        page.events.truncate(query.max_records);
    }
    Ok(page)
}

/// Adds one log's events, and lowers `next_offset` to the first that it leaves unread.
fn read_log(
    shard: &Shard,
    chain: &ChainEnd,
    query: &AuditQuery,
    page: &mut AuditPage,
) -> Result<(), StoreError> {
    let (start_offset, end) = (query.start_offset.unwrap_or(0), chain.sequences.end);
    let mut sequence = match query.start_offset {
        Some(offset) => seek(shard, chain, offset, page.end_offset)?,
        None => chain.sequences.start.max(Offset(end.0.saturating_sub(query.max_records as u64))),
    };
    let (mut examined, mut kept, mut bytes, mut reached, mut passed) =
        (0, 0, 0, None, start_offset);
    let visited = shard.visit(chain.log.key(), sequence..end, |seen| {
        let (offset, line) = (offset_of(seen), seen.record.payload.as_bytes());
        // What is damaged before the very event that was asked for is not part of the page.
        let has_gap = seen.offset > sequence && offset > start_offset;
        if has_gap
            || kept == query.max_records
            || bytes >= limits::PAGE_BYTES / 3
            || examined == EXAMINED_EVENTS
        {
            reached = Some((offset, has_gap));
            return Break(());
        }
        (sequence, examined, passed) = (seen.offset.plus(1), examined + 1, offset + 1);
        let is_tenants =
            query.tenant.as_ref().is_none_or(|it| seen.record.key == Some(it.as_str().as_bytes()));
        if is_tenants && seen.time >= query.not_before {
            page.events.push((offset, line.to_vec()));
            (kept, bytes) = (kept + 1, bytes + line.len() as u64);
        }
        Continue(())
    })?;
    let (mut stop, has_gap) =
        reached.unwrap_or((page.end_offset, sequence < end && page.end_offset > start_offset));
    if has_gap && visited.damaged > 0 {
        // The damaged events could have any offset from here on.
        page.damage = Some((chain.log, std::mem::replace(&mut stop, passed)));
    }
    page.next_offset = page.next_offset.min(stop);
    Ok(())
}

/// The first sequence from which the next readable event has at least `offset`.
fn seek(
    shard: &Shard,
    chain: &ChainEnd,
    offset: u64,
    end_offset: u64,
) -> Result<Offset, StoreError> {
    let mut candidates = chain.sequences.start.0..chain.sequences.end.0;
    while offset > 0 && !candidates.is_empty() {
        let (middle, mut found) = (candidates.start.midpoint(candidates.end), end_offset);
        shard.visit(chain.log.key(), Offset(middle)..chain.sequences.end, |seen| {
            found = offset_of(seen);
            Break(())
        })?;
        candidates =
            if found < offset { middle + 1..candidates.end } else { candidates.start..middle };
    }
    Ok(Offset(candidates.start))
}
