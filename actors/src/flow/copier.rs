//! The one way to copy records: a batch at a time from one source partition, in the three commits
//! that [`mq_model::FlowCursor`] is made for. Routers, taps, replays and proxies all use it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{ControlFlow, Range},
    sync::Arc,
};

use mq_model::{
    Cleanup, Command, FlowCursor, FlowDef, FlowTotals, Name, Offset, OffsetSet, PartitionCommand,
    PartitionKey, Plan, PlanPart, RequestKey, Role, Runs, ShardId, StreamDef, StreamId, Visibility,
    WhenFull,
    format::Record,
    limits::{self, MIB},
    partition_for,
};
use mq_store::{StoredRecord, clock};

use crate::{Broker, BrokerError, core::Core};

const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: u64 = MIB;

/// Why a flow can't go on, for the operator.
pub(super) struct Obstacle(pub String);

impl<E: Into<BrokerError>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self(error.into().to_string())
    }
}

pub(super) fn at_destination(name: &Name) -> impl Fn(BrokerError) -> Obstacle {
    move |error| Obstacle(format!("destination '{name}': {error}"))
}

pub(super) struct Original {
    pub stored: StoredRecord,
    /// Its publisher, or `None` if it is itself a copy.
    pub by: Option<Name>,
}

#[derive(Default)]
pub(super) struct Read {
    pub records: Vec<Original>,
    pub end_offset: Offset,
    /// The offsets that an operator has quarantined.
    pub held: OffsetSet,
    /// How many had been removed, or are damaged.
    pub lost: u64,
}

/// The side effects of routing a batch: counts to add, and proxy requests to close.
#[derive(Default)]
pub(super) struct Decisions {
    pub totals: FlowTotals,
    pub closes: BTreeSet<RequestKey>,
}

pub(super) struct Copier<'a> {
    pub core: &'a Arc<Core>,
    pub broker: &'a Broker,
    pub def: &'a FlowDef,
    pub source: &'a StreamDef,
    pub place: (ShardId, PartitionKey),
    /// The conversations that end with the step that is being made.
    pub closed: BTreeSet<RequestKey>,
}

pub(super) type Parts = BTreeMap<PartitionKey, Runs>;
pub(super) type Originals = BTreeMap<Offset, Original>;

impl Copier<'_> {
    /// Carries out the stored plan and commits the next. Says whether anything changed.
    pub async fn advance(mut self, checks_timeouts: bool) -> Result<bool, Obstacle> {
        let now = clock::now();
        if checks_timeouts && self.has_overdue(now) {
            // Catch up before timing requests out, since their replies may be committed and not yet
            // applied here.
            self.core.catch_up(self.place.0).await?;
        }
        let look = self.core.with_partition(self.place, |it| {
            let cursor = it.flow(self.def.id)?;
            Some((cursor.clone(), it.stable_end()))
        });
        let Ok(Some((stored, mut end_offset))) = look else { return Ok(false) };
        let (mut cursor, mut outcome) = (stored.clone(), Ok(()));
        if let Role::Replay(replay) = &self.def.role {
            let range =
                replay.ranges.get(self.place.1.partition as usize).filter(|_| !replay.is_cancelled);
            end_offset = range.map_or(Offset(0), |(_, end)| end_offset.min(*end));
            if replay.is_cancelled {
                (cursor.plan, cursor.skipped, cursor.partly_copied) = Default::default();
            }
        }
        if let Some(plan) = cursor.plan.clone() {
            self.carry_out(&plan, &mut cursor).await?;
        }
        // Skipped records that have been released from quarantine come first, since they are older.
        let released = self.core.with_partition(self.place, |it| it.released(&cursor.skipped))?;
        let next =
            released.ranges().chain([cursor.next_offset..end_offset]).find(|it| !it.is_empty());
        match (&cursor.plan, next) {
            (Some(_), _) => {}
            (None, Some(range)) => outcome = self.make_plan(&mut cursor, range).await,
            _ if matches!(self.def.role, Role::Replay(_)) => {
                cursor.is_passive = cursor.skipped.is_empty()
            }
            _ if checks_timeouts => cursor.totals.timed_out += self.time_out(now),
            _ => {}
        }
        cursor.partly_copied.retain(|(offset, _)| cursor.skipped.contains(*offset));
        if cursor == stored {
            return outcome.map(|()| false);
        }
        cursor.sequence += 1;
        let step = PartitionCommand::StepFlow {
            flow: self.def.id,
            cursor: Box::new(cursor),
            closed: self.closed.into_iter().collect(),
        };
        self.core.propose(self.place.0, Command::Partition(self.place.1, step)).await?;
        Ok(true)
    }

    /// Reads a batch of the `wanted` offsets.
    pub async fn read(&self, wanted: OffsetSet, max_bytes: u64) -> Result<Read, BrokerError> {
        let (key, is_passive) = (self.place.1, matches!(self.def.role, Role::Tap(_)));
        let read = move |shard: &mq_store::Shard| {
            let range =
                wanted.first().unwrap_or_default()..wanted.ranges().last().unwrap_or_default().end;
            let (mut read, mut bytes) = (Read::default(), 0);
            let visited = shard.visit(key, range.clone(), |seen| {
                if !wanted.contains(seen.offset) {
                    return ControlFlow::Continue(());
                }
                bytes += seen.stored_bytes();
                if read.records.len() == BATCH_RECORDS
                    || bytes > max_bytes && !read.records.is_empty()
                {
                    return ControlFlow::Break(());
                }
                if seen.visibility == Visibility::Held {
                    read.held.add(seen.offset);
                    return ControlFlow::Continue(());
                }
                let principal = seen.sender().principal;
                let last = read
                    .records
                    .last()
                    .and_then(|it| it.by.clone())
                    .filter(|by| by.as_str() == principal);
                read.records
                    .push(Original { stored: seen.keep(), by: last.or_else(|| seen.publisher()) });
                ControlFlow::Continue(())
            })?;
            // A tap does not hold records, so it can also lose ones that were removed behind a held record.
            let removed = match is_passive {
                true => {
                    let applied = shard.applied();
                    let partition = applied.state.partition(key)?;
                    partition
                        .removed_from(range.start)
                        .saturating_sub(partition.removed_from(visited.next_offset))
                }
                false => visited.removed,
            };
            Ok(Read { end_offset: visited.next_offset, lost: removed + visited.damaged, ..read })
        };
        self.core.on_disk(self.place.0, read).await
    }

    /// The most records in one batch for `to`. A detour's webhook may rewrite each to the largest
    /// size, and the batch must still fit in a command.
    pub fn most_records(&self, to: StreamId) -> usize {
        self.core.with_catalog(|catalog| {
            let rewrites =
                |it: &&Arc<StreamDef>| catalog.detours_of(&it.name).iter().any(|it| it.calls_out());
            let largest = catalog
                .stream_by_id(to)
                .filter(rewrites)
                .map(|it| 2 * it.config.max_record_bytes + MIB / 4);
            largest.map_or(usize::MAX, |bytes| (limits::REQUEST_BYTES / bytes).max(1) as usize)
        })
    }

    /// The destinations that already got a newer value for a skipped record's key. Under
    /// compaction, a late copy would replace that value.
    async fn overtaken_in(
        &self,
        original: &Original,
        end: Offset,
    ) -> Result<Vec<StreamId>, BrokerError> {
        let is_compacted = |it: &StreamDef| it.config.cleanup == Cleanup::Compact;
        let destinations =
            self.def.routes.destinations().filter_map(|name| self.destination(name).ok());
        let mut waiting =
            Vec::from_iter(destinations.filter(|it| is_compacted(it) || is_compacted(self.source)));
        let Some(own) =
            original.stored.content().key.filter(|_| !waiting.is_empty()).map(<[u8]>::to_vec)
        else {
            return Ok(Vec::new());
        };
        let (key, routes, later) =
            (self.place.1, self.def.routes.clone(), original.stored.offset.plus(1)..end);
        let search = move |shard: &mq_store::Shard| {
            let mut overtaken = Vec::new();
            shard.find_key(key, (&own, later), |record| {
                let names =
                    routes.matches(record).unwrap_or_else(|| routes.unmatched.iter().collect());
                overtaken.extend(
                    waiting.extract_if(.., |it| names.contains(&it.name.name)).map(|it| it.id),
                );
                if waiting.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            Ok(overtaken)
        };
        self.core.on_disk(self.place.0, search).await
    }

    pub fn destination(&self, name: &Name) -> Result<Arc<StreamDef>, Obstacle> {
        self.broker
            .stream(&self.def.stream(name))
            .map_err(|refusal| at_destination(name)(refusal.into()))
    }

    /// A record without a key goes by its source partition, which keeps its order.
    pub fn partition_in(&self, to: &StreamDef, record: &Record<'_>) -> PartitionKey {
        let partitions = to.config.partitions;
        let partition = record
            .key
            .map_or(self.place.1.partition % partitions, |key| partition_for(key, partitions));
        PartitionKey { stream: to.id, partition }
    }

    /// The partitions that a record goes to under the current definition.
    pub fn route(
        &self,
        original: &Original,
        decisions: &mut Decisions,
    ) -> Result<Vec<PartitionKey>, Obstacle> {
        let record = original.stored.content();
        let is_taken = match &self.def.role {
            _ if !record.is_visible(!matches!(self.def.role, Role::Replay(_))) => false,
            Role::Proxy(proxy) if self.reads_replies() => {
                return Ok(self
                    .route_reply(proxy, &original.stored, decisions)
                    .into_iter()
                    .collect());
            }
            Role::Proxy(_) => {
                self.may_forward(original).inspect_err(|()| decisions.totals.refused += 1).is_ok()
            }
            Role::Tap(tap) => tap.takes(self.place.1.partition, original.stored.offset),
            _ => true,
        };
        if !is_taken {
            return Ok(Vec::new());
        }
        let matches = self.def.routes.matches(&record);
        let is_unmatched = matches.is_none() && !record.hidden;
        let names = matches.unwrap_or_else(|| self.def.routes.unmatched.iter().collect());
        let places =
            names.into_iter().map(|name| Ok(self.partition_in(&*self.destination(name)?, &record)));
        places
            .collect::<Result<_, _>>()
            .inspect(|_| decisions.totals.unmatched += u64::from(is_unmatched))
    }

    /// Plans the next batch, stopping at a missing destination or at the throttle. `range` starts
    /// at the cursor, or covers records that were skipped earlier.
    async fn make_plan(
        &mut self,
        cursor: &mut FlowCursor,
        range: Range<Offset>,
    ) -> Result<(), Obstacle> {
        // The records may be newer than this node's catalog, which has the rules, streams and grants.
        self.core.catch_up(ShardId::CATALOG).await?;
        let is_current = |def: &Arc<FlowDef>| std::ptr::eq(&**def, self.def);
        if !self.core.with_catalog(|it| it.flow_by_id(self.def.id).is_some_and(is_current)) {
            return Ok(());
        }
        if let Some(cause) = self.core.with_catalog(|it| it.lack_of_grant(self.def)) {
            return Err(Obstacle(cause));
        }
        let (id, control) = (self.def.id.0, self.def.control);
        let mut room =
            if self.reads_replies() { usize::MAX } else { self.core.throttles.room(id, control) };
        if room == 0 {
            return Ok(());
        }
        // Keep the batch small enough for a destination that rejects when full, allowing for the
        // hops added to each copy.
        let bounded = self.def.routes.destinations().filter_map(|name| self.destination(name).ok());
        let max_bytes = bounded
            .filter(|to| to.config.when_full == WhenFull::Reject)
            .map(|to| to.config.max_bytes / 256)
            .fold(BATCH_BYTES, Ord::min);
        let Read { records, mut end_offset, held, mut lost } =
            self.read(vec![range.clone()].into(), max_bytes).await?;
        let was_skipped = range.start < cursor.next_offset;
        let (mut parts, mut decisions, mut taken, mut outcome) =
            (Parts::new(), Decisions::default(), 0, Ok(()));
        for (index, original) in records.iter().enumerate() {
            let offset = original.stored.offset;
            match (taken < room).then(|| self.route(original, &mut decisions)).transpose() {
                Ok(Some(mut places)) => {
                    if was_skipped {
                        let overtaken = self.overtaken_in(original, cursor.next_offset).await?;
                        places.retain(|to| {
                            !overtaken.contains(&to.stream)
                                && !cursor.partly_copied.contains(&(offset, to.stream))
                        });
                    }
                    taken += usize::from(!places.is_empty());
                    for to in places {
                        let new = || {
                            room = room.min(self.most_records(to.stream));
                            Runs::default()
                        };
                        parts.entry(to).or_insert_with(new).push(offset);
                    }
                }
                stop => {
                    (end_offset, lost, outcome) = (
                        offset,
                        lost.min(offset.since(range.start) - index as u64),
                        stop.map(drop),
                    );
                    break;
                }
            }
        }
        self.core.throttles.charge(id, control, if self.reads_replies() { 0 } else { taken });
        cursor.totals = cursor.totals + FlowTotals { lost, ..decisions.totals };
        if was_skipped {
            // Planned records stay in `skipped`, which keeps them from being removed, until their
            // copies are stored.
            cursor.skipped.remove(range.start..end_offset);
            cursor.skipped.extend(parts.values().flat_map(Runs::iter).map(|it| it..it.plus(1)));
        }
        cursor.skipped.extend(held.within(range.start..end_offset));
        let end_offset = end_offset.max(cursor.next_offset);
        if parts.is_empty() {
            cursor.next_offset = end_offset;
            self.closed.extend(decisions.closes);
        } else {
            cursor.plan = Some(self.plan(
                end_offset,
                parts,
                Vec::new(),
                decisions.closes.into_iter().collect(),
            ));
        }
        outcome
    }

    pub fn plan(
        &self,
        end_offset: Offset,
        parts: Parts,
        mut done: Vec<PlanPart>,
        closes: Vec<RequestKey>,
    ) -> Plan {
        done.extend(parts.into_iter().map(|(to, offsets)| PlanPart {
            to,
            offsets,
            is_done: false,
        }));
        Plan { end_offset, revision: self.def.revision, parts: done, closes }
    }
}
