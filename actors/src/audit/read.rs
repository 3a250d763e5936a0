//! Reads the audit logs as one sequence, by the offsets in their events.

use std::ops::ControlFlow::{self, Break, Continue};

use mq_model::{AuditLog, Name, Offset, Term, Timestamp, limits};
use mq_store::{Seen, Shard, StoreError};

/// A page ends after scanning this many events of a log, even if few were for its tenant.
pub(super) const EXAMINED_EVENTS: usize = 200_000;

#[derive(Clone, Debug)]
pub struct AuditQuery {
    /// Without it, each log is read from `max_records` before its end. With `is_newest_first`, the
    /// page has events before it.
    pub start_offset: Option<u64>,
    pub is_newest_first: bool,
    pub filter: super::AuditFilter,
    pub max_records: usize,
    pub log: Option<AuditLog>,
    pub tenant: Option<Name>,
    pub not_before: Timestamp,
    /// Whether offsets and hashes are those of the tenant's own chains.
    pub is_own_view: bool,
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

impl AuditQuery {
    pub(super) fn viewer(&self) -> Option<&Name> {
        self.tenant.as_ref().filter(|_| self.is_own_view)
    }
}

pub(super) fn offset_of(seen: &Seen<'_>) -> u64 {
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
        let end_offset =
            query.viewer().map_or(head.next_offset, |it| head.chains_of(it).next_offset);
        AuditPage { next_offset: end_offset, end_offset, chains, ..AuditPage::default() }
    };
    if query.is_newest_first {
        return super::newest::read(shard, query, page);
    }
    for chain in page.chains.clone().iter().filter(|chain| !chain.sequences.is_empty()) {
        match query.viewer() {
            Some(tenant) => read_own(shard, (chain, tenant), query, &mut page)?,
            None => read_log(shard, chain, query, &mut page)?,
        }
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
        Some(offset) => seek(chain, offset, |from| {
            let mut found = None;
            shard.visit(chain.log.key(), from..end, |seen| {
                found = Some(offset_of(seen));
                Break(())
            })?;
            Ok(found)
        })?,
        None => chain.sequences.start.max(Offset(end.0.saturating_sub(query.max_records as u64))),
    };
    let (mut examined, mut kept, mut bytes, mut reached, mut passed) =
        (0, 0, 0, None, start_offset);
    let visited = shard.visit(chain.log.key(), sequence..end, |seen| {
        let (offset, line) = (offset_of(seen), seen.record.payload.as_bytes());
        // Damage just before the requested offset is outside the page, so it is no gap.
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
        if is_tenants && seen.time >= query.not_before && query.filter.matches(line) {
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

/// Takes an event's offset, its sequence in the tenant's chain if it has one, its line and its time.
type Visitor<'a> = &'a mut dyn FnMut(u64, Option<Offset>, Vec<u8>, Timestamp) -> ControlFlow<()>;

/// As [`read_log`], by a tenant's own offsets.
fn read_own(
    shard: &Shard,
    (chain, tenant): (&ChainEnd, &Name),
    query: &AuditQuery,
    page: &mut AuditPage,
) -> Result<(), StoreError> {
    let (log, name, start_offset) =
        (chain.log, tenant.as_str().as_bytes(), query.start_offset.unwrap_or(0));
    let visit = |from, visit: Visitor<'_>| {
        shard.find(log.key(), Some(Term::key(name)), from..chain.sequences.end, |seen| {
            if seen.record.key != Some(name) {
                return Continue(());
            }
            let (offset, sequence, line) = match log.for_tenant(&seen.record) {
                Some((link, line)) => (link.offset, Some(link.sequence), line),
                None => (offset_of(seen), None, seen.record.payload.as_bytes().to_vec()),
            };
            visit(offset, sequence, line, seen.time)
        })
    };
    let from = seek(chain, start_offset, |from| {
        let mut found = None;
        visit(from, &mut |offset, _, _, _| {
            found = Some(offset);
            Break(())
        })?;
        Ok(found)
    })?;
    let (mut kept, mut bytes, mut last) = (0, 0, None::<(Offset, u64)>);
    visit(from, &mut |offset, sequence, line, time| {
        let gap = last.filter(|(before, _)| sequence.is_some_and(|it| it > before.plus(1)));
        if gap.is_some() || kept == query.max_records || bytes >= limits::PAGE_BYTES / 3 {
            page.damage = gap.map(|_| (log, offset)).or(page.damage);
            page.next_offset = page.next_offset.min(gap.map_or(offset, |(_, before)| before + 1));
            return Break(());
        }
        last = sequence.map(|it| (it, offset));
        if time >= query.not_before && query.filter.matches(&line) {
            (kept, bytes) = (kept + 1, bytes + line.len() as u64);
            page.events.push((offset, line));
        }
        Continue(())
    })
}

/// Finds by binary search the first sequence whose event has at least `offset`. `next_from` gives
/// the offset of the first readable event from a sequence on.
pub(super) fn seek(
    chain: &ChainEnd,
    offset: u64,
    next_from: impl Fn(Offset) -> Result<Option<u64>, StoreError>,
) -> Result<Offset, StoreError> {
    let mut candidates = chain.sequences.start.0..chain.sequences.end.0;
    while offset > 0 && !candidates.is_empty() {
        let middle = candidates.start.midpoint(candidates.end);
        candidates = if next_from(Offset(middle))?.is_some_and(|found| found < offset) {
            middle + 1..candidates.end
        } else {
            candidates.start..middle
        };
    }
    Ok(Offset(candidates.start))
}
