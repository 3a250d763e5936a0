//! The one way to copy records: a batch at a time from one source partition, in the three commits
//! that [`mq_model::FlowCursor`] is made for. Routers, taps, replays and proxies all use it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{ControlFlow, Range},
    sync::Arc,
};

use futures_util::future::join_all;
use mq_model::{
    Append, Command, Durability, FlowCursor, FlowDef, FlowTotals, Hop, Name, Offset, Origin, Part,
    PartitionBatch, PartitionCommand, PartitionKey, Plan, Refusal, RequestKey, Role, Runs, ShardId,
    Step, StreamDef, WhenFull,
    format::{BodyBuilder, Headers, Payload, Record, Sender},
    limits::MIB,
    partition_for,
};
use mq_store::{StoredRecord, clock, faults};

use super::Arrival;
use crate::{Broker, BrokerError, core::Core};

const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: u64 = MIB;
/// On a tap's copy that has no payload: the size that it had.
const PAYLOAD_BYTES_HEADER: &str = "mq-payload-bytes";

/// Why a flow can't go on, for the operator.
pub(super) struct Obstacle(pub String);

impl<E: Into<BrokerError>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self(error.into().to_string())
    }
}

fn at_destination(name: &Name) -> impl Fn(BrokerError) -> Obstacle {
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

type Parts = BTreeMap<PartitionKey, Runs>;
pub(super) type Originals = BTreeMap<Offset, Original>;

impl Copier<'_> {
    /// Carries out the stored plan and commits the next. Says whether anything changed.
    pub async fn advance(mut self, checks_timeouts: bool) -> Result<bool, Obstacle> {
        let now = clock::now();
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
    async fn read(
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

    /// Without a key, a record keeps its neighbours and so its order.
    pub fn partition_in(&self, to: &StreamDef, record: &Record<'_>) -> PartitionKey {
        let partitions = to.config.partitions;
        let partition = record
            .key
            .map_or(self.place.1.partition % partitions, |key| partition_for(key, partitions));
        PartitionKey { stream: to.id, partition }
    }

    /// Where a record goes by today's definition.
    fn route(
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

    fn plan(
        &self,
        end_offset: Offset,
        parts: Parts,
        mut done: Vec<Part>,
        closes: Vec<RequestKey>,
    ) -> Plan {
        done.extend(parts.into_iter().map(|(to, offsets)| Part { to, offsets, is_done: false }));
        Plan { end_offset, revision: self.def.revision, parts: done, closes }
    }

    /// Moves `cursor` past the batch, or gives it another plan if this one has been overtaken.
    async fn carry_out(&mut self, plan: &Plan, cursor: &mut FlowCursor) -> Result<(), Obstacle> {
        let planned: BTreeSet<_> = plan.parts.iter().flat_map(|part| part.offsets.iter()).collect();
        let (records, ..) = self
            .read(planned.first().copied().unwrap_or_default()..plan.end_offset, u64::MAX)
            .await?;
        let records: Originals = records
            .into_iter()
            .map(|it| (it.stored.offset, it))
            .filter(|(offset, _)| planned.contains(offset))
            .collect();
        let origin = Origin { flow: self.def.id, source: self.place.1, sequence: cursor.sequence };
        self.open_conversations(&records, origin).await?;
        let outcomes =
            join_all(plan.parts.iter().map(|part| self.deliver(part, &records, origin))).await;
        faults::crash("after-copy");
        let (mut done, mut unfinished, mut obstacle, mut undeliverable) =
            (Vec::new(), BTreeSet::new(), None, 0);
        let (mut failed, mut is_overtaken) = (Vec::new(), plan.revision != self.def.revision);
        for (part, outcome) in plan.parts.iter().zip(outcomes) {
            match outcome {
                Ok(()) => done.push(Part { is_done: true, ..part.clone() }),
                Err(_) if self.gives_up_on(part, &records) => {
                    undeliverable += part.offsets.iter().count() as u64
                }
                Err(failure) => {
                    is_overtaken |= self.stream_of(part).is_none();
                    unfinished.extend(part.offsets.iter());
                    failed.push(part);
                    obstacle = obstacle.or(Some(failure));
                }
            }
        }
        match obstacle {
            Some(obstacle) if !is_overtaken || self.has_any_arrived(&failed, origin).await? => {
                return Err(obstacle);
            }
            Some(_) => {
                let delivered: BTreeSet<_> = done
                    .iter()
                    .flat_map(|part| part.offsets.iter().map(|it| (it, part.to.stream)))
                    .collect();
                let mut parts = Parts::new();
                for (offset, original) in
                    records.iter().filter(|(offset, _)| unfinished.contains(offset))
                {
                    let places = self.route(original, &mut Decisions::default())?.into_iter();
                    places
                        .filter(|to| !delivered.contains(&(*offset, to.stream)))
                        .for_each(|to| parts.entry(to).or_default().push(*offset));
                }
                cursor.plan = Some(self.plan(plan.end_offset, parts, done, plan.closes.clone()));
            }
            None => {
                let copies = done
                    .iter()
                    .flat_map(|part| part.offsets.iter())
                    .filter(|offset| records.contains_key(offset));
                cursor.totals.copied +=
                    if self.reads_replies() { 0 } else { copies.count() as u64 };
                cursor.totals.lost += (planned.len() - records.len()) as u64;
                (cursor.next_offset, cursor.plan) = (plan.end_offset, None);
                self.closed.extend(&plan.closes);
            }
        }
        cursor.totals.undeliverable += undeliverable;
        Ok(())
    }

    /// A node that is behind a destination's shard can fail on a part that is stored already.
    /// Planning that part again would copy it twice.
    async fn has_any_arrived(&self, parts: &[&Part], origin: Origin) -> Result<bool, Obstacle> {
        for part in parts {
            let Some(to) = self.stream_of(part) else { continue };
            let place = to.locate(part.to.partition)?;
            self.core.catch_up(place.0).await?;
            if self.core.with_partition(place, |it| it.has_copies_from(origin)).unwrap_or(false) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn stream_of(&self, part: &Part) -> Option<Arc<StreamDef>> {
        self.core.with_catalog(|catalog| catalog.stream_by_id(part.to.stream).cloned())
    }

    async fn deliver(
        &self,
        part: &Part,
        records: &Originals,
        origin: Origin,
    ) -> Result<(), Obstacle> {
        if part.is_done {
            return Ok(());
        }
        let to = self.stream_of(part).ok_or(Refusal::StreamDeleted)?;
        let place = to.locate(part.to.partition)?;
        if self.core.with_partition(place, |it| it.has_copies_from(origin))? {
            return Ok(());
        }
        let failed = at_destination(&to.name.name);
        let mut body = BodyBuilder::sent_by(
            Some(Sender { principal: "", received_us: clock::now_us() }),
            None,
            0,
        );
        for original in part.offsets.iter().filter_map(|offset| records.get(&offset)) {
            self.add_copy(original, &to, &mut body).map_err(|refusal| failed(refusal.into()))?;
        }
        let append = Append { body: body.finish(), origin: Some(origin), ..Append::default() };
        // Asked first, so that a flow that is held does not log a refused batch at every round.
        self.core
            .with_partition(place, |it| it.check_room(&append.body))?
            .map_err(|refusal| failed(refusal.into()))?;
        let tenant = self.core.with_catalog(|catalog| catalog.tenant(&self.def.tenant).cloned())?;
        self.core.ledger.check_room(&tenant, append.body.bytes.len() as u64)?;
        let batches = vec![PartitionBatch { partition: part.to.partition, append }];
        for batch in self.broker.screen(&to, batches, Arrival::Copy).await.map_err(&failed)? {
            self.broker.publish(&to, batch, Durability::Quorum).await.map_err(&failed)?;
        }
        Ok(())
    }

    fn add_copy(
        &self,
        Original { stored, by }: &Original,
        to: &StreamDef,
        body: &mut BodyBuilder,
    ) -> Result<(), Refusal> {
        let (record, mut headers) = (stored.content(), Vec::new());
        let address = self.readdress(stored);
        let (step, record) = match (&self.def.role, &address) {
            (Role::Tap(tap), _) if !tap.include_payload => {
                let size = record.payload.as_bytes().len().to_string();
                let all =
                    record.headers.iter().chain([(PAYLOAD_BYTES_HEADER, Some(size.as_bytes()))]);
                (
                    Step::Tapped,
                    Record {
                        payload: Payload::Null,
                        headers: Headers::encode(all, &mut headers),
                        ..record
                    },
                )
            }
            (Role::Tap(_), _) => (Step::Tapped, record),
            (Role::Replay(_), _) => (Step::Replayed, record),
            (_, Some((step, reply_to, correlation_id))) => (
                step.clone(),
                Record {
                    reply_to: reply_to.as_ref().map(Name::as_str),
                    correlation_id: correlation_id.as_deref(),
                    ..record
                },
            ),
            _ => (Step::Routed, record),
        };
        let size = Refusal::check_size(
            "a payload",
            record.payload.as_bytes().len(),
            to.config.max_record_bytes,
        );
        size.map_err(|refusal| refusal.within("raise its max_record_bytes"))?;
        to.config.check_key(&record)?;
        let (component, stream, partition) =
            (self.def.name.clone(), self.source.name.name.clone(), self.place.1.partition);
        let hop = Hop {
            step,
            component,
            stream,
            partition,
            offset: stored.offset,
            stored_at: stored.time,
            by: by.clone(),
        };
        hop.copy(record, Hop::all_of(&record), self.source.id_seed, clock::now(), body);
        Ok(())
    }
}
