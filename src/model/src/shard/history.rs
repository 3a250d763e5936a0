//! Writing a partition's [history](crate::history).

use std::ops::Range;

use super::ShardState;
use crate::{
    Effect, Format, GroupId, LaneSpan, Offset, OffsetSet, PartitionCommand, PartitionKey,
    PartitionSpec, RowKey, Timestamp,
    format::{BatchBody, BodyBuilder, Record},
    history::{Cause, Change, Event, RETENTION, Scope, Stub},
    limits::MIB,
    queue::{self, EventKind, Keep, QueueKey},
};

/// A group's cursor before a command moves it.
pub(super) struct Move {
    group: GroupId,
    is_commit: bool,
    from: Offset,
    skipped: OffsetSet,
}

impl ShardState {
    /// `None` for a partition that has no history, as the broker's own logs.
    fn history_spec(&self, key: PartitionKey) -> Option<PartitionSpec> {
        let source = self.partition(key).ok()?.spec();
        if self.format() < Format::V2 || source.owner.is_some() || key.stream.0 == 0 {
            return None;
        }
        let ages = self.queues_of(key).map(|it| it.config().journal.max_age_ms);
        let keep = Keep {
            max_age_ms: ages.fold(RETENTION.max_age_ms, u64::max),
            max_bytes: source.config.max_bytes.clamp(MIB, RETENTION.max_bytes),
        };
        Some(PartitionSpec {
            config: keep.as_stream(),
            owner: Some(key.as_owner()),
            is_paused: false,
            is_replica: false,
            ..source.clone()
        })
    }

    /// Gives a history the limits that follow from its partition's settings.
    pub(super) fn update_history(&mut self, key: PartitionKey) {
        let current = self.partition(key.history()).ok().map(|it| it.spec());
        let wanted = current.and_then(|old| self.history_spec(key).filter(|new| new != old));
        wanted.into_iter().for_each(|spec| self.put_partition(key.history(), spec));
    }

    fn append_to_history(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        body: BatchBody,
        effects: &mut Vec<Effect>,
    ) {
        if body.records == 0 {
            return;
        }
        if !self.partitions.contains_key(&key.history()) {
            let Some(spec) = self.history_spec(key) else { return };
            self.put_partition(key.history(), spec);
        }
        self.append_to_log(now, key.history(), body, effects);
    }

    pub(super) fn add_to_history(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        events: &[Event],
        effects: &mut Vec<Effect>,
    ) {
        if !events.is_empty() {
            let mut body = BodyBuilder::new(None, 0);
            events.iter().for_each(|event| event.write(&mut body));
            self.append_to_history(now, key, body.finish(), effects);
        }
    }

    /// Keeps the ids of the batches that `effects` stores from index `first` on.
    pub(super) fn add_stubs(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        first: usize,
        effects: &mut Vec<Effect>,
    ) {
        let Ok(seed) = self.partition(key).map(|it| it.spec().id_seed) else { return };
        for index in first..effects.len() {
            if let Effect::WriteBatch { header, body, .. } = &effects[index]
                && let Some(stubs) = Stub::all_of((seed, key.partition), header, body)
            {
                self.append_to_history(now, key, stubs, effects);
            }
        }
    }

    /// Adds what is left of erased stubs to the history `log`.
    pub(super) fn add_hashed_stubs(
        &mut self,
        now: Timestamp,
        log: PartitionKey,
        stubs: &[(String, Stub)],
        effects: &mut Vec<Effect>,
    ) {
        let (mut body, mut payload) = (BodyBuilder::new(None, 0), Vec::new());
        for (hash, stub) in stubs {
            let labels = Record { message_id: Some(hash), ..Record::default() };
            stub.write(labels, &mut payload, &mut body);
        }
        if !stubs.is_empty() {
            self.append_to_log(now, log, body.finish(), effects);
        }
    }

    /// What a queue gives up if `offsets` go. `spans` are those of a segment that is gone already.
    pub(super) fn given_up(
        &self,
        key: QueueKey,
        (offsets, spans): (&OffsetSet, &[LaneSpan]),
        cause: Cause,
    ) -> Vec<Event> {
        let (Ok(queue), Ok(source), Some(bounds)) =
            (self.queue(key), self.partition(key.source), offsets.bounds())
        else {
            return Vec::new();
        };
        if cause == Cause::Retention && queue.config().holds_records {
            return Vec::new();
        }
        let (progress, spans) = (queue.progress(), source.lanes().flat_map(|it| it.1).chain(spans));
        let mut owed = OffsetSet::from_iter(spans.filter_map(|span| progress.untaken(span)));
        owed.extend(queue.unsettled_in(source, bounds.clone()));
        owed.extend(queue.blocked_in(source, bounds).map(|it| it.offsets));
        let (scope, change) = (Scope::Subscription(key.subscription), Change::Removed(cause));
        let ranges = offsets.ranges().flat_map(|range| owed.within(range));
        ranges.map(|offsets| Event { scope, change, offsets }).collect()
    }

    /// The events for a removal from a partition or from dead letters, and whose history they are for.
    /// It must be called before the queues are told.
    pub(super) fn removal_events(
        &self,
        key: PartitionKey,
        removed: (&OffsetSet, &[LaneSpan]),
        cause: Cause,
    ) -> (PartitionKey, Vec<Event>) {
        let (source, scope) = match self.partition(key).ok().and_then(|it| it.spec().owner) {
            None => (key, Scope::Stream),
            Some(it) if it.dead_letters() == key => {
                (it.source, Scope::DeadLetters(it.subscription))
            }
            Some(_) => return (key, Vec::new()),
        };
        let queues = self.queues_of(key).flat_map(|it| self.given_up(it.key(), removed, cause));
        let event = |scope, offsets| Event { scope, change: Change::Removed(cause), offsets };
        let cursors = self.partition(key).into_iter().flat_map(|it| it.flow_positions());
        let flows = cursors.flat_map(|(id, next)| {
            let unread = removed.0.within(next..Offset(u64::MAX));
            unread.map(move |offsets| event(Scope::Flow(id), offsets))
        });
        let own = removed.0.ranges().map(|offsets| event(scope, offsets));
        (source, queues.chain(flows).chain(own).collect())
    }

    /// Where a group stands, if `command` is to move it.
    pub(super) fn before_move(
        &self,
        key: PartitionKey,
        command: &PartitionCommand,
    ) -> Option<Move> {
        let (group, is_commit) = match *command {
            PartitionCommand::Commit { group, .. } => (group, true),
            PartitionCommand::Seek { group, .. } | PartitionCommand::OpenCursor { group } => {
                (group, false)
            }
            _ => return None,
        };
        let partition = self.partition(key).ok().filter(|_| self.format() >= Format::V2)?;
        let skipped = partition.cursor(group).map(|it| it.skipped.clone()).unwrap_or_default();
        Some(Move { group, is_commit, from: partition.resume_offset(group), skipped })
    }

    pub(super) fn note_move(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        Move { group, is_commit, from, skipped: mut passed }: Move,
        effects: &mut Vec<Effect>,
    ) {
        let Some(partition) = self.partitions.get_mut(&key) else { return };
        let (range, scope) = (from..partition.resume_offset(group), Scope::Group(group));
        partition.note_move(now, group, range.clone(), is_commit);
        let held = partition.cursor(group).map(|it| it.skipped.clone()).unwrap_or_default();
        if !is_commit {
            passed = OffsetSet::default();
        }
        passed.insert(range.clone());
        held.ranges().for_each(|it| passed.remove(it));
        let change = if is_commit { Change::Committed } else { Change::Removed(Cause::Seek) };
        let passed = passed.ranges().map(|offsets| Event { scope, change, offsets });
        let change = Change::Journal(EventKind::Quarantined);
        let held = held.within(range).map(|offsets| Event { scope, change, offsets });
        self.add_to_history(now, key, &Vec::from_iter(passed.chain(held)), effects);
    }

    /// Notes the time for each group that retention has overtaken.
    pub(super) fn note_group_losses(&mut self, now: Timestamp, key: PartitionKey, end: Offset) {
        let is_current = self.format() >= Format::V2;
        let Some(partition) = self.partitions.get_mut(&key).filter(|_| is_current) else { return };
        let losers = partition.note_losses(now, end);
        self.dirty.extend(losers.into_iter().map(|group| RowKey::Cursor(key, group)));
    }
}

/// The events of a journal that end a record's life in a queue other than by an ack, or begin a new one.
/// `letter` is the offset of the next dead letter.
pub(super) fn outcomes(key: QueueKey, journal: &[queue::Event], mut letter: Offset) -> Vec<Event> {
    use EventKind::{
        Cancelled, DeadLettered, Discarded, Erased, Expired, Forwarded, Lost, Overflowed, Purged,
        Redriven,
    };
    let (scope, mut events) = (Scope::Subscription(key.subscription), Vec::new());
    for event in journal {
        let mut change = |offsets: &Range<Offset>| match event.kind {
            DeadLettered => {
                let first = letter;
                letter = letter.plus(offsets.end.since(offsets.start));
                Some(Change::DeadLettered(first))
            }
            Cancelled | Discarded | Erased | Expired | Forwarded | Lost | Overflowed | Purged
            | Redriven => Some(Change::Journal(event.kind)),
            _ => None,
        };
        let ranges = event.offsets.ranges();
        events.extend(
            ranges.map_while(|it| Some(Event { scope, change: change(&it)?, offsets: it })),
        );
    }
    events
}
