//! The one way to copy records: a batch at a time from one source partition, in the three commits
//! that [`mq_model::FlowCursor`] is made for. Routers, taps, replays and proxies all use it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{ControlFlow, Range},
    sync::Arc,
};

use mq_model::{
    Command, FlowCursor, FlowDef, FlowTotals, Name, Offset, Part, Partition, PartitionCommand,
    PartitionKey, Plan, RequestKey, Role, Runs, ShardId, StreamDef, WhenFull, format::Record,
    limits::MIB, partition_for,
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
    /// Who published it here, unless it is a copy.
    pub by: Option<Name>,
}

/// What deciding on a batch adds up to, besides where its records go.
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
            // The replies may be stored, and this node behind.
            self.core.catch_up(self.place.0).await?;
        }
        let look = self.core.with_partition(self.place, |it| {
            Some((it.flow(self.def.id)?.clone(), it.end_offset()))
        });
        let Ok(Some((stored, mut end_offset))) = look else { return Ok(false) };
        let (mut cursor, mut outcome) = (stored.clone(), Ok(()));
        if let Role::Replay(replay) = &self.def.role {
            let range =
                replay.ranges.get(self.place.1.partition as usize).filter(|_| !replay.is_cancelled);
            end_offset = range.map_or(Offset(0), |(_, end)| end_offset.min(*end));
            cursor.plan.take_if(|_| replay.is_cancelled);
        }
        if let Some(plan) = cursor.plan.clone() {
            self.carry_out(&plan, &mut cursor).await?;
        }
        match cursor.plan {
            Some(_) => {}
            None if cursor.next_offset < end_offset => {
                outcome = self.make_plan(&mut cursor, end_offset).await
            }
            None if matches!(self.def.role, Role::Replay(_)) => cursor.is_passive = true,
            None if checks_timeouts => cursor.totals.timed_out += self.time_out(now),
            None => {}
        }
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

    /// Gives the records, where they end, and how many among them are gone or in quarantine.
    pub async fn read(
        &self,
        range: Range<Offset>,
        max_bytes: u64,
    ) -> Result<(Vec<Original>, Offset, u64), BrokerError> {
        let key = self.place.1;
        let read = move |shard: &mq_store::Shard| {
            let (mut records, mut bytes, mut held) = (Vec::<Original>::new(), 0, 0);
            let visited = shard.visit(key, range, |seen| {
                bytes += seen.stored_bytes();
                if records.len() == BATCH_RECORDS || bytes > max_bytes && !records.is_empty() {
                    return ControlFlow::Break(());
                }
                if seen.is_held {
                    held += 1;
                    return ControlFlow::Continue(());
                }
                let principal = seen.sender().principal;
                let last = records
                    .last()
                    .and_then(|it| it.by.clone())
                    .filter(|by| by.as_str() == principal);
                let by = last.or_else(|| seen.publisher());
                records.push(Original { stored: seen.keep(), by });
                ControlFlow::Continue(())
            })?;
            Ok((records, visited.next_offset, visited.removed + visited.damaged + held))
        };
        self.core.on_disk(self.place.0, read).await
    }

    pub fn destination(&self, name: &Name) -> Result<Arc<StreamDef>, Obstacle> {
        self.broker
            .stream(&self.def.stream(name))
            .map_err(|refusal| at_destination(name)(refusal.into()))
    }

    /// A partition that this node lacks may be in a shard that it is behind in.
    pub async fn look_at<T>(
        &self,
        place: (ShardId, PartitionKey),
        look: impl FnOnce(&Partition) -> T,
    ) -> Result<T, BrokerError> {
        if self.core.with_partition(place, |_| ()).is_err() {
            self.core.catch_up(place.0).await?;
        }
        self.core.with_partition(place, look)
    }

    /// Without a key, a record keeps its neighbours and so its order.
    pub fn partition_in(&self, to: &StreamDef, record: &Record<'_>) -> PartitionKey {
        let partitions = to.config.partitions;
        let partition = record
            .key
            .map_or(self.place.1.partition % partitions, |key| partition_for(key, partitions));
        PartitionKey { stream: to.id, partition }
    }

    /// Where a record goes by today's definition.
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

    /// Plans as far as the first record whose destination is missing, or as its throttle allows.
    async fn make_plan(&mut self, cursor: &mut FlowCursor, end: Offset) -> Result<(), Obstacle> {
        // The records may be newer than this node's catalog, which has the rules, streams and grants.
        self.core.catch_up(ShardId::CATALOG).await?;
        let is_current = |def: &Arc<FlowDef>| std::ptr::eq(&**def, self.def);
        if !self.core.with_catalog(|it| it.flow_by_id(self.def.id).is_some_and(is_current)) {
            return Ok(());
        }
        let (id, control) = (self.def.id.0, self.def.control);
        let room =
            if self.reads_replies() { usize::MAX } else { self.core.throttles.room(id, control) };
        if room == 0 {
            return Ok(());
        }
        // A batch has to fit a bounded destination, with the steps that each copy carries.
        let bounded = self.def.routes.destinations().filter_map(|name| self.destination(name).ok());
        let max_bytes = bounded
            .filter(|to| to.config.when_full == WhenFull::Reject)
            .map(|to| to.config.max_bytes / 256);
        let (records, mut end_offset, mut lost) =
            self.read(cursor.next_offset..end, max_bytes.fold(BATCH_BYTES, Ord::min)).await?;
        let (mut parts, mut decisions, mut taken, mut outcome) =
            (Parts::new(), Decisions::default(), 0, Ok(()));
        for (index, original) in records.iter().enumerate() {
            let offset = original.stored.offset;
            match (taken < room).then(|| self.route(original, &mut decisions)).transpose() {
                Ok(Some(places)) => {
                    taken += usize::from(!places.is_empty());
                    places.into_iter().for_each(|to| parts.entry(to).or_default().push(offset));
                }
                stop => {
                    (end_offset, lost, outcome) = (
                        offset,
                        lost.min(offset.since(cursor.next_offset) - index as u64),
                        stop.map(drop),
                    );
                    break;
                }
            }
        }
        self.core.throttles.charge(id, control, if self.reads_replies() { 0 } else { taken });
        cursor.totals = cursor.totals + FlowTotals { lost, ..decisions.totals };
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
        mut done: Vec<Part>,
        closes: Vec<RequestKey>,
    ) -> Plan {
        done.extend(parts.into_iter().map(|(to, offsets)| Part { to, offsets, is_done: false }));
        Plan { end_offset, revision: self.def.revision, parts: done, closes }
    }
}
