//! Carrying out a plan: each part arrives once, or is withdrawn before it is planned anew.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::join_all;
use mq_model::{
    Append, Command, Durability, Fate, FlowCursor, Hop, KeyPlacement, Name, Offset, OffsetSet,
    Origin, PartitionBatch, PartitionCommand, PartitionKey, Plan, PlanPart, Refusal, Reply, Role,
    ShardId, Step, StreamDef,
    format::{BodyBuilder, Headers, Payload, Record, Sender},
};
use mq_store::{Shard, StoreError, clock, faults};
use serde::{Deserialize, Serialize};

use super::{
    Arrival,
    copier::{Copier, Decisions, Obstacle, Original, Originals, Parts, Read, at_destination},
};
use crate::{
    BrokerError,
    core::Core,
    query::{Query, is_missing},
};

/// The header that gives the original payload's size, on a tap's copy that leaves the payload out.
const PAYLOAD_BYTES_HEADER: &str = "mq-payload-bytes";

impl Copier<'_> {
    /// Delivers the plan's parts and moves `cursor` past them. If any part is withdrawn, `cursor`
    /// gets a new plan instead.
    pub async fn carry_out(
        &mut self,
        plan: &Plan,
        cursor: &mut FlowCursor,
    ) -> Result<(), Obstacle> {
        let planned: OffsetSet = plan.parts.iter().flat_map(|part| part.offsets.iter()).collect();
        let Read { records, mut held, lost, .. } = self.read(planned.clone(), u64::MAX).await?;
        let records: Originals = records.into_iter().map(|it| (it.stored.offset, it)).collect();
        let missing =
            planned.offsets().filter(|it| !records.contains_key(it) && !held.contains(*it)).count();
        let origin = Origin { flow: self.def.id, source: self.place.1, sequence: cursor.sequence };
        self.open_conversations(&records, origin).await?;
        let outcomes =
            join_all(plan.parts.iter().map(|part| self.deliver(part, (&records, &held), origin)))
                .await;
        faults::crash("after-copy");
        faults::hold("stall-after-copy").await;
        let (mut done, mut unfinished) = (Vec::new(), BTreeSet::new());
        let is_overtaken = plan.revision < self.def.revision
            || plan.parts.iter().any(|part| !part.is_done && self.is_orphan(part));
        for (part, outcome) in plan.parts.iter().zip(outcomes) {
            let fate = match outcome {
                Ok(fate) => fate,
                Err(_) if self.gives_up_on(part, &records) => {
                    cursor.totals.undeliverable += part.offsets.iter().count() as u64;
                    continue;
                }
                Err(_) if is_overtaken => self.withdraw(part, origin).await?,
                Err(obstacle) => return Err(obstacle),
            };
            match fate {
                Fate::Arrived => done.push(PlanPart { is_done: true, ..part.clone() }),
                Fate::Withdrawn => unfinished.extend(part.offsets.iter()),
            }
        }
        if !unfinished.is_empty() {
            if plan.parts.iter().any(|part| !part.is_done && self.is_too_large(part)) {
                held.extend(planned.ranges());
            }
            let put_off: OffsetSet = unfinished.extract_if(.., |it| held.contains(*it)).collect();
            for part in &mut done {
                let copied = part.offsets.iter().filter(|it| put_off.contains(*it));
                let before = cursor.partly_copied.len();
                cursor.partly_copied.extend(copied.map(|it| (it, part.to.stream)));
                cursor.totals.copied += (cursor.partly_copied.len() - before) as u64;
                part.offsets = part.offsets.iter().filter(|it| !put_off.contains(*it)).collect();
            }
            cursor.skipped.extend(put_off.ranges());
            let parts = self.route_anew(&records, &unfinished, (&done, cursor))?;
            cursor.plan = Some(self.plan(plan.end_offset, parts, done, plan.closes.clone()));
            return Ok(());
        }
        let copies = done
            .iter()
            .flat_map(|part| part.offsets.iter())
            .filter(|offset| records.contains_key(offset) || held.contains(*offset));
        cursor.totals.copied += if self.reads_replies() { 0 } else { copies.count() as u64 };
        cursor.totals.lost += lost.min(missing as u64);
        planned.ranges().for_each(|range| cursor.skipped.remove(range));
        (cursor.next_offset, cursor.plan) = (plan.end_offset, None);
        self.closed.extend(&plan.closes);
        Ok(())
    }

    /// Routes the `unfinished` records by the current rules, leaving out streams that already have them.
    fn route_anew(
        &self,
        records: &Originals,
        unfinished: &BTreeSet<Offset>,
        (done, cursor): (&[PlanPart], &FlowCursor),
    ) -> Result<Parts, Obstacle> {
        let delivered: BTreeSet<_> = done
            .iter()
            .flat_map(|part| part.offsets.iter().map(|it| (it, part.to.stream)))
            .chain(cursor.partly_copied.iter().copied())
            .collect();
        let mut parts = Parts::new();
        for (offset, original) in records.iter().filter(|(offset, _)| unfinished.contains(offset)) {
            let places = self.route(original, &mut Decisions::default())?.into_iter();
            places
                .filter(|to| !delivered.contains(&(*offset, to.stream)))
                .for_each(|to| parts.entry(to).or_default().push(*offset));
        }
        Ok(parts)
    }

    /// Whether the part's destination was deleted, as opposed to not yet known on this node.
    pub fn is_orphan(&self, part: &PlanPart) -> bool {
        self.core.with_catalog(|catalog| catalog.has_deleted(part.to.stream))
    }

    /// Whether a detour enabled since planning makes the part too large. A proxy's replies can't be
    /// postponed, so they time out instead.
    fn is_too_large(&self, part: &PlanPart) -> bool {
        !self.reads_replies()
            && part.offsets.iter().nth(self.most_records(part.to.stream)).is_some()
    }

    fn stream_of(&self, part: &PlanPart) -> Result<Arc<StreamDef>, Refusal> {
        let found = self.core.with_catalog(|catalog| catalog.stream_by_id(part.to.stream).cloned());
        found.ok_or(Refusal::StreamDeleted)
    }

    /// If the destination seems not to exist, it catches up with its shard and asks again.
    pub async fn fate_at(
        &self,
        place: (ShardId, PartitionKey),
        origin: Origin,
    ) -> Result<(Option<Fate>, usize), BrokerError> {
        match self.core.ask(place, FateOf(origin)).await {
            Err(error) if is_missing(&error) => self.core.catch_up(place.0).await?,
            other => return other,
        }
        self.core.ask(place, FateOf(origin)).await
    }

    /// Settles a part whose delivery failed: the destination commits that it has arrived, or that
    /// it never will.
    async fn withdraw(&self, part: &PlanPart, origin: Origin) -> Result<Fate, Obstacle> {
        if self.is_orphan(part) {
            return Ok(Fate::Withdrawn);
        }
        let (shard, key) = self.stream_of(part)?.locate(part.to.partition)?;
        if let Ok((Some(fate), _)) = self.core.ask((shard, key), FateOf(origin)).await {
            return Ok(fate);
        }
        let command = Command::Partition(key, PartitionCommand::Withdraw(origin));
        let reply = self.core.propose(shard, command).await?;
        faults::crash("after-withdrawal");
        Ok(if reply == Reply::Done { Fate::Withdrawn } else { Fate::Arrived })
    }

    async fn deliver(
        &self,
        part: &PlanPart,
        (records, held): (&Originals, &OffsetSet),
        origin: Origin,
    ) -> Result<Fate, Obstacle> {
        if part.is_done {
            return Ok(Fate::Arrived);
        }
        let to = self.stream_of(part)?;
        let place = to.locate(part.to.partition)?;
        if let (Some(fate), _) = self.fate_at(place, origin).await? {
            return Ok(fate);
        }
        let originals = || part.offsets.iter().filter_map(|offset| records.get(&offset));
        let has_keys =
            originals().map(|it| it.stored.content()).any(|it| it.key.is_some() && !it.hidden);
        let is_misplaced = |it: &Original| {
            let record = it.stored.content();
            record.key.is_some() && self.partition_in(&to, &record) != part.to
        };
        // Withdraw the part instead of changing it, since an earlier attempt may still arrive.
        if part.offsets.iter().any(|it| held.contains(it))
            || !to.growth.is_empty() && originals().any(is_misplaced)
            || self.is_too_large(part)
        {
            return self.withdraw(part, origin).await;
        }
        let failed = at_destination(&to.name.name);
        let mut body = BodyBuilder::sent_by(
            Some(Sender { principal: "", received_us: clock::now_us() }),
            None,
            0,
        );
        for original in originals() {
            self.add_copy(original, &to, &mut body).map_err(|refusal| failed(refusal.into()))?;
        }
        let append = Append {
            body: body.finish(),
            origin: Some(origin),
            partitions: if has_keys { to.config.partitions } else { 0 },
            keys: KeyPlacement {
                by_broker: has_keys && to.config.partitions > 1,
                by_client: false,
            },
            ..Append::default()
        };
        // Check for room first, so that a blocked flow does not write a refused batch to the log at
        // every round.
        self.broker.find_room(place, &append).await.map_err(&failed)?;
        let tenant = self.core.with_catalog(|catalog| catalog.tenant(&self.def.tenant).cloned())?;
        let bytes = append.body.bytes.len();
        self.core.ledger.check_room(&tenant, bytes as u64)?;
        let batches = vec![PartitionBatch { partition: part.to.partition, append }];
        for batch in self.broker.screen(&to, batches, Arrival::Copy).await.map_err(&failed)? {
            let added = batch.append.body.bytes.len().saturating_sub(bytes);
            self.core.ledger.check_room(&tenant, added as u64)?;
            self.broker
                .publish(&to, batch, Durability::Quorum, Default::default())
                .await
                .map_err(&failed)?;
        }
        Ok(Fate::Arrived)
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
            // The payload becomes empty and not null, since null would delete the key in a compacted stream.
            (Role::Tap(tap), _) if !tap.include_payload => {
                let is_tombstone = matches!(record.payload, Payload::Null);
                let size = record.payload.as_bytes().len().to_string();
                let all =
                    record.headers.iter().chain([(PAYLOAD_BYTES_HEADER, Some(size.as_bytes()))]);
                (
                    Step::Tapped,
                    Record {
                        payload: if is_tombstone { Payload::Null } else { Payload::Text(b"") },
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
        // A queue's TTL counts from when the copy is due there, and a record's from when it was stored.
        let (now, due) = (clock::now(), record.due_at(stored.time).unwrap_or(stored.time));
        let age_ms = if step == Step::Replayed { 0 } else { due.max(now).ms_since(stored.time) };
        let most_ms =
            to.queue_settings().and_then(|it| it.message_ttl_ms).map(|ms| age_ms + ms.max(1));
        let record = Record { ttl_ms: record.ttl_ms.into_iter().chain(most_ms).min(), ..record };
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
        hop.copy(record, Hop::all_of(&record), self.source.id_seed, now, body);
        Ok(())
    }
}

/// How a plan has ended in a partition, if it has, and how many requests wait for replies there.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FateOf(Origin);

impl Query for FateOf {
    type Key = PartitionKey;
    type Answer = (Option<Fate>, usize);

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        Ok((it.fate_of(self.0), it.conversation_count()))
    }
}
