//! A router's actor. It copies a batch at a time from each source partition, in the three commits
//! that [`mq_model::FlowCursor`] is made for.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use mq_model::{
    Append, Command, Durability, FlowCursor, FlowId, Hop, Name, Offset, Origin, Part,
    PartitionBatch, PartitionCommand, PartitionKey, Plan, Refusal, RouterDef, Runs, ShardId, Step,
    StreamDef, WhenFull, format::BodyBuilder, limits::MIB, partition_for,
};
use mq_store::{StoredRecord, clock, faults};
use tokio::time::Instant;

use crate::{
    Broker, BrokerError,
    core::{Answer, Core},
    supervision::{Address, Alarm, Behavior, Permit},
};

const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: u64 = MIB;
/// The broker's rounds wake a router too, so its own alarm needs no near deadline.
const NAP: Duration = Duration::from_secs(60);

pub(crate) enum RouterMessage {
    Work(Broker, FlowId),
    /// Answers with why the router is held back, if it is.
    Obstacle(Answer<Option<String>>),
}

pub(crate) struct RouterActor {
    core: Arc<Core>,
    myself: Address<Self>,
    alarm: Option<Alarm>,
    obstacle: Option<String>,
}

impl Behavior for RouterActor {
    type Message = RouterMessage;

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        Self { core, myself, alarm: None, obstacle: None }
    }

    async fn handle(&mut self, message: RouterMessage, _permit: Permit) {
        match message {
            RouterMessage::Work(broker, id) => self.work(broker, id).await,
            RouterMessage::Obstacle(answer) => drop(answer.send(Ok(self.obstacle.clone()))),
        }
    }
}

impl RouterActor {
    async fn work(&mut self, broker: Broker, id: FlowId) {
        self.alarm = None;
        let Some(def) = self.core.with_catalog(|catalog| catalog.router_by_id(id).cloned()) else {
            return;
        };
        let Ok(source) = broker.stream(&def.stream(&def.routes.source)) else {
            return self.note_obstacle(
                &def,
                Some(format!("its source, stream '{}', does not exist", def.routes.source)),
            );
        };
        let watch = broker.watch(&source);
        let (mut has_moved, mut obstacle) = (false, None);
        for place in source.partitions() {
            let copier =
                Copier { core: &self.core, broker: &broker, def: &def, source: &source, place };
            match copier.advance().await {
                Ok(moved) => has_moved |= moved,
                Err(Obstacle(cause)) => obstacle = obstacle.or(Some(cause)),
            }
        }
        // One that is held waits for the next round, rather than try again at each publish.
        if !watch.is_stopping() && (has_moved || obstacle.is_none()) {
            let deadline = Instant::now() + if has_moved { Duration::ZERO } else { NAP };
            self.alarm =
                Some(self.myself.alarm(vec![watch], deadline, RouterMessage::Work(broker, id)));
        }
        self.note_obstacle(&def, obstacle);
    }

    fn note_obstacle(&mut self, def: &RouterDef, obstacle: Option<String>) {
        if let (None, Some(cause)) = (&self.obstacle, &obstacle) {
            tracing::warn!(router = %def.name, "a router is held back: {cause}");
        }
        self.obstacle = obstacle;
    }
}

/// Why a router can't go on, for the operator.
struct Obstacle(String);

impl<E: Into<BrokerError>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self(error.into().to_string())
    }
}

fn at_destination(name: &Name) -> impl Fn(BrokerError) -> Obstacle {
    move |error| Obstacle(format!("destination '{name}': {error}"))
}

/// The work on one source partition.
struct Copier<'a> {
    core: &'a Arc<Core>,
    broker: &'a Broker,
    def: &'a RouterDef,
    source: &'a StreamDef,
    place: (ShardId, PartitionKey),
}

type Parts = BTreeMap<PartitionKey, Runs>;

impl Copier<'_> {
    /// Carries out the stored plan and commits the next. Says whether anything changed.
    async fn advance(&self) -> Result<bool, Obstacle> {
        let look = self.core.with_partition(self.place, |it| {
            Some((it.flow(self.def.id)?.clone(), it.end_offset()))
        });
        let Ok(Some((stored, end_offset))) = look else { return Ok(false) };
        let (mut cursor, mut outcome) = (stored.clone(), Ok(()));
        if let Some(plan) = &stored.plan {
            self.carry_out(plan, &mut cursor).await?;
        }
        if cursor.plan.is_none() && cursor.next_offset < end_offset {
            outcome = self.make_plan(&mut cursor).await;
        }
        if cursor == stored {
            return outcome.map(|()| false);
        }
        cursor.sequence += 1;
        let step = PartitionCommand::StepFlow { flow: self.def.id, cursor };
        self.core.propose(self.place.0, Command::Partition(self.place.1, step)).await?;
        Ok(true)
    }

    /// Gives the records, where they end, and how many among them are gone.
    async fn read(
        &self,
        range: std::ops::Range<Offset>,
        max_bytes: u64,
    ) -> Result<(Vec<StoredRecord>, Offset, u64), BrokerError> {
        let key = self.place.1;
        let read = move |shard: &mq_store::Shard| {
            let (mut records, mut bytes) = (Vec::new(), 0);
            let visited = shard.visit(key, range, |seen| {
                bytes += seen.stored_bytes();
                if records.len() == BATCH_RECORDS || bytes > max_bytes && !records.is_empty() {
                    return ControlFlow::Break(());
                }
                records.push(seen.keep());
                ControlFlow::Continue(())
            })?;
            Ok((records, visited.next_offset, visited.removed + visited.damaged))
        };
        self.core.on_disk(self.place.0, read).await
    }

    fn destination(&self, name: &Name) -> Result<Arc<StreamDef>, Obstacle> {
        self.broker
            .stream(&self.def.stream(name))
            .map_err(|refusal| at_destination(name)(refusal.into()))
    }

    /// Where a record goes by today's rules, and whether any of them matched.
    fn route(&self, stored: &StoredRecord) -> Result<(Vec<PartitionKey>, bool), Obstacle> {
        let record = stored.content();
        let matches = self.def.routes.matches(&record);
        let is_matched = matches.is_some();
        let place = |name| {
            let to = self.destination(name)?;
            // Without a key, a record keeps its neighbours and so its order.
            let partitions = to.config.partitions;
            let partition = record
                .key
                .map_or(self.place.1.partition % partitions, |key| partition_for(key, partitions));
            Ok(PartitionKey { stream: to.id, partition })
        };
        let names = matches.unwrap_or_else(|| self.def.routes.unmatched.iter().collect());
        Ok((names.into_iter().map(place).collect::<Result<_, Obstacle>>()?, is_matched))
    }

    /// Plans as far as the first record whose destination is missing.
    async fn make_plan(&self, cursor: &mut FlowCursor) -> Result<(), Obstacle> {
        // A batch has to fit a bounded destination, with the steps that each copy carries.
        let bounded = self.def.routes.destinations().filter_map(|name| self.destination(name).ok());
        let max_bytes = bounded
            .filter(|to| to.config.when_full == WhenFull::Reject)
            .map(|to| to.config.max_bytes / 256);
        let (records, mut end_offset, mut lost) = self
            .read(cursor.next_offset..Offset(u64::MAX), max_bytes.fold(BATCH_BYTES, Ord::min))
            .await?;
        let (mut parts, mut outcome) = (Parts::new(), Ok(()));
        for (index, record) in records.iter().enumerate() {
            match self.route(record) {
                Ok((places, is_matched)) => {
                    cursor.totals.unmatched += u64::from(!is_matched);
                    places
                        .into_iter()
                        .for_each(|to| parts.entry(to).or_default().push(record.offset));
                }
                Err(obstacle) => {
                    (end_offset, lost, outcome) = (
                        record.offset,
                        record.offset.since(cursor.next_offset) - index as u64,
                        Err(obstacle),
                    );
                    break;
                }
            }
        }
        cursor.totals.lost += lost;
        match parts.is_empty() {
            true => cursor.next_offset = end_offset,
            false => cursor.plan = Some(self.plan(end_offset, parts, Vec::new())),
        }
        outcome
    }

    fn plan(&self, end_offset: Offset, parts: Parts, mut done: Vec<Part>) -> Plan {
        done.extend(parts.into_iter().map(|(to, offsets)| Part { to, offsets, is_done: false }));
        Plan { end_offset, revision: self.def.revision, parts: done }
    }

    /// Moves `cursor` past the batch, or gives it another plan if this one has been overtaken.
    async fn carry_out(&self, plan: &Plan, cursor: &mut FlowCursor) -> Result<(), Obstacle> {
        let planned: BTreeSet<_> = plan.parts.iter().flat_map(|part| part.offsets.iter()).collect();
        let (records, ..) = self
            .read(planned.first().copied().unwrap_or_default()..plan.end_offset, u64::MAX)
            .await?;
        let records: BTreeMap<_, _> =
            records.into_iter().map(|record| (record.offset, record)).collect();
        let origin = Origin { flow: self.def.id, source: self.place.1, sequence: cursor.sequence };
        let outcomes =
            join_all(plan.parts.iter().map(|part| self.deliver(part, &records, origin))).await;

        faults::crash("after-copy");
        let (mut done, mut unfinished, mut obstacle) = (Vec::new(), BTreeSet::new(), None);
        let mut is_overtaken = plan.revision != self.def.revision;
        for (part, outcome) in plan.parts.iter().zip(outcomes) {
            match outcome {
                Ok(()) => done.push(Part { is_done: true, ..part.clone() }),
                Err(failure) => {
                    is_overtaken |= self.stream_of(part).is_none();
                    unfinished.extend(part.offsets.iter());
                    obstacle = obstacle.or(Some(failure));
                }
            }
        }
        match obstacle {
            Some(obstacle) if !is_overtaken => return Err(obstacle),
            Some(_) => {
                let delivered: BTreeSet<_> = done
                    .iter()
                    .flat_map(|part| part.offsets.iter().map(|it| (it, part.to.stream)))
                    .collect();
                let mut parts = Parts::new();
                for record in unfinished.iter().filter_map(|offset| records.get(offset)) {
                    let places = self
                        .route(record)?
                        .0
                        .into_iter()
                        .filter(|to| !delivered.contains(&(record.offset, to.stream)));
                    places.for_each(|to| parts.entry(to).or_default().push(record.offset));
                }
                cursor.plan = Some(self.plan(plan.end_offset, parts, done));
            }
            None => {
                let copies = done.iter().flat_map(|part| part.offsets.iter());
                cursor.totals.copied +=
                    copies.filter(|offset| records.contains_key(offset)).count() as u64;
                cursor.totals.lost +=
                    planned.iter().filter(|offset| !records.contains_key(offset)).count() as u64;
                (cursor.next_offset, cursor.plan) = (plan.end_offset, None);
            }
        }
        Ok(())
    }

    fn stream_of(&self, part: &Part) -> Option<Arc<StreamDef>> {
        self.core.with_catalog(|catalog| catalog.stream_by_id(part.to.stream).cloned())
    }

    async fn deliver(
        &self,
        part: &Part,
        records: &BTreeMap<Offset, StoredRecord>,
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
        let (mut body, now) = (BodyBuilder::new(None, 0), clock::now());
        for stored in part.offsets.iter().filter_map(|offset| records.get(&offset)) {
            let record = stored.content();
            let size = Refusal::check_size(
                "a payload",
                record.payload.as_bytes().len(),
                to.config.max_record_bytes,
            );
            size.map_err(|refusal| failed(refusal.within("raise its max_record_bytes").into()))?;
            let hop = Hop {
                step: Step::Routed,
                component: self.def.name.clone(),
                stream: self.source.name.name.clone(),
                partition: self.place.1.partition,
                offset: stored.offset,
                stored_at: stored.time,
            };
            hop.copy(record, Hop::all_of(&record), self.source.id_seed, now, &mut body);
        }
        let append = Append { body: body.finish(), origin: Some(origin), ..Append::default() };
        // Asked first, so that a router that is held does not log a refused batch at every round.
        self.core
            .with_partition(place, |it| it.check_room(&append.body))?
            .map_err(|refusal| failed(refusal.into()))?;
        let tenant = self.core.with_catalog(|catalog| catalog.tenant(&self.def.tenant).cloned())?;
        self.core.ledger.check_room(&tenant, append.body.bytes.len() as u64)?;
        let batch = PartitionBatch { partition: part.to.partition, append };
        self.broker.publish(&to, batch, Durability::Quorum).await.map(drop).map_err(failed)
    }
}
