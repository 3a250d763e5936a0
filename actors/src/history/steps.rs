//! Puts a message's steps together from its copies and their hops, the journals of the
//! subscriptions where it has been, and the applications' notes.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{
    DedupKey, Hop, Internal, Offset, Step, StreamDef, TenantId, Term, Timestamp, Window,
    format::Record, queue::Event,
};
use mq_store::{Seen, StoreError};

use super::{HistoryStep, Hit, Location, Search};
use crate::core::Core;

/// A message id that has been used more often than this is traced for its first uses.
const MAX_COPIES: usize = 1000;
const MAX_STEPS: usize = 10_000;
const EVERYTHING: std::ops::Range<Offset> = Offset(0)..Offset(u64::MAX);

struct Collector<'a> {
    core: &'a Core,
    streams: &'a [Arc<StreamDef>],
    /// Each step with the number of times the message had been copied, which orders steps within a
    /// millisecond.
    steps: Vec<(usize, HistoryStep)>,
    places: Vec<(usize, Location)>,
}

/// Gives the steps in order, and the copies that still exist.
pub(super) fn collect(
    core: &Core,
    tenant: TenantId,
    streams: &[Arc<StreamDef>],
    id: &str,
) -> Result<(Vec<HistoryStep>, Vec<Hit>), StoreError> {
    let (mut collector, mut copies) =
        (Collector { core, streams, steps: Vec::new(), places: Vec::new() }, Vec::new());
    let search =
        Search { message_id: Some(id.to_owned()), include_test: true, ..Search::default() };
    for (_, _, index, partition, offset) in
        search.find(core, streams, MAX_COPIES)?.into_iter().take(MAX_COPIES)
    {
        let (stream, (shard, key)) = (&streams[index], streams[index].locate(partition)?);
        let shard = core.store.shard(shard)?;
        let is_replicated = offset < shard.applied().state.partition(key)?.replicated_end();
        let site = stream.replica.as_ref().and_then(|it| it.via.last()).filter(|_| is_replicated);
        shard.visit(key, offset..offset.plus(1), |seen| {
            let location = Location { stream: stream.name.name.clone(), partition, offset };
            collector.add_record(seen, Some(location.clone()));
            if let Some(site) = site {
                // In a replica's batch, `received_us` is when the source packed it.
                let at = seen.time.max(Timestamp((seen.sender().received_us / 1000).cast_signed()));
                let depth =
                    Hop::all_of(&seen.record).iter().filter(|hop| hop.step.is_copy()).count();
                collector
                    .add_once(depth, plain("replicated", at, format!("site:{site}"), &location));
            }
            copies.push(Hit { stream: Arc::clone(stream), partition, record: seen.keep() });
            ControlFlow::Continue(())
        })?;
    }
    streams.iter().try_for_each(|stream| collector.add_removed(stream, id))?;
    std::mem::take(&mut collector.places)
        .into_iter()
        .try_for_each(|(depth, location)| collector.add_journals(depth, &location))?;
    collector.add_notes(tenant, id)?;
    let Collector { mut steps, .. } = collector;
    steps.retain(|(_, step)| streams.iter().any(|stream| stream.name.name == step.location.stream));
    steps.sort_by_key(|(depth, step)| (step.at, *depth));
    Ok((steps.into_iter().map(|(_, step)| step).collect(), copies))
}

fn plain(step: &str, at: Timestamp, component: String, location: &Location) -> HistoryStep {
    HistoryStep {
        step: step.to_owned(),
        at,
        component,
        location: location.clone(),
        principal: None,
        consumer: None,
        attempt: None,
        reason: None,
    }
}

impl Collector<'_> {
    fn add_once(&mut self, depth: usize, step: HistoryStep) {
        if self.steps.len() < MAX_STEPS && self.steps.iter().all(|(_, known)| *known != step) {
            self.steps.push((depth, step));
        }
    }

    fn add_place(&mut self, depth: usize, location: Location) {
        if self.places.iter().all(|(_, known)| *known != location) {
            self.places.push((depth, location));
        }
    }

    /// Adds the steps in a record's hops. A hop names a copy's source, so its destination is the
    /// next hop's source, or `location`. That is `None` for a dead letter.
    fn add_record(&mut self, seen: &Seen<'_>, location: Option<Location>) {
        let hops = Hop::all_of(&seen.record);
        let source = |hop: &Hop| {
            (
                Location {
                    stream: hop.stream.clone(),
                    partition: hop.partition,
                    offset: hop.offset,
                },
                hop.stored_at,
                hop.by.clone(),
            )
        };
        let own = location.map(|it| (it, seen.time, seen.publisher()));
        let stays: Vec<_> =
            hops.iter().filter(|hop| hop.step.is_copy()).map(source).chain(own).collect();
        if let Some((first, at, principal)) = stays.first() {
            self.add_once(
                0,
                HistoryStep {
                    principal: principal.clone(),
                    ..plain("published", *at, format!("stream:{}", first.stream), first)
                },
            );
        }
        let mut depth = 0;
        for hop in &hops {
            depth += usize::from(hop.step.is_copy());
            let (step, kind, reason) = match &hop.step {
                Step::Routed => ("routed", "router", None),
                Step::Tapped => ("tapped", "tap", None),
                Step::Replayed => ("replayed", "replay", None),
                Step::Forwarded | Step::Returned => ("proxied", "proxy", None),
                Step::Detoured { failure } => ("detoured", "detour", failure.clone()),
                Step::Quarantined { reason } => ("quarantined", "detour", Some(reason.clone())),
                Step::Released => ("released", "principal", None),
                Step::DeadLettered { .. } => continue,
            };
            if let Some((location, at, _)) = stays.get(depth) {
                self.add_once(
                    depth,
                    HistoryStep {
                        reason,
                        ..plain(step, *at, format!("{kind}:{}", hop.component), location)
                    },
                );
            }
        }
        stays
            .into_iter()
            .enumerate()
            .for_each(|(depth, (location, ..))| self.add_place(depth, location));
    }

    /// Finds where a removed record was, from its dead letter, its generated id or the dedup window.
    fn add_removed(&mut self, stream: &StreamDef, id: &str) -> Result<(), StoreError> {
        let subscriptions: Vec<_> =
            self.core.with_catalog(|catalog| catalog.subscriptions(stream.id).cloned().collect());
        let by_id = id.parse().ok().and_then(|id| stream.id_seed.place_of(id));
        for (shard, key) in stream.partitions().filter(|_| !subscriptions.is_empty()) {
            let shard = self.core.store.shard(shard)?;
            for def in &subscriptions {
                shard.find(
                    def.queue(key).dead_letters(),
                    Some(Term::message_id(id)),
                    EVERYTHING,
                    |seen| {
                        if seen.record.message_id == Some(id) {
                            self.add_record(seen, None);
                        }
                        ControlFlow::Continue(())
                    },
                )?;
            }
            let sought = DedupKey::of(&Record { message_id: Some(id), ..Record::default() });
            let sought = Vec::from_iter(sought.map(|it| (Window::MessageIds, it)));
            let recent = shard.remembered(key, &sought)?.pop().map(|(_, entry)| entry.offset);
            if let Some(offset) = recent.or(by_id
                .filter(|(partition, _)| *partition == key.partition)
                .map(|(_, offset)| offset))
            {
                self.add_place(
                    0,
                    Location { stream: stream.name.name.clone(), partition: key.partition, offset },
                );
            }
        }
        Ok(())
    }

    fn add_journals(&mut self, depth: usize, location: &Location) -> Result<(), StoreError> {
        let stream = self.streams.iter().find(|it| it.name.name == location.stream);
        let Some((stream, Ok((shard, key)))) = stream.map(|it| (it, it.locate(location.partition)))
        else {
            return Ok(());
        };
        // A hop may be from an earlier stream of the same name.
        if self
            .steps
            .iter()
            .any(|(_, step)| step.location == *location && step.at < stream.created_at)
        {
            return Ok(());
        }
        for def in self
            .core
            .with_catalog(|catalog| catalog.subscriptions(stream.id).cloned().collect::<Vec<_>>())
        {
            self.core.store.shard(shard)?.find(
                def.queue(key).journal(),
                Some(Term::event_about(location.offset)),
                EVERYTHING,
                |seen| {
                    for event in Event::decode_all(seen.record.payload.as_bytes())
                        .into_iter()
                        .filter(|it| it.offsets.contains(location.offset))
                    {
                        let step = plain(
                            event.kind.as_str(),
                            seen.time,
                            format!("subscription:{}/{}", location.stream, def.name),
                            location,
                        );
                        let [consumer, reason] = [event.consumer, event.reason]
                            .map(|text| text.as_deref().map(str::to_owned));
                        self.steps.push((
                            depth,
                            HistoryStep {
                                consumer,
                                reason,
                                attempt: Some(event.attempt).filter(|it| *it > 0),
                                ..step
                            },
                        ));
                    }
                    if self.steps.len() < MAX_STEPS {
                        ControlFlow::Continue(())
                    } else {
                        ControlFlow::Break(())
                    }
                },
            )?;
        }
        Ok(())
    }

    fn add_notes(&mut self, tenant: TenantId, id: &str) -> Result<(), StoreError> {
        let (shard, key, tenant) =
            (self.core.store.catalog(), Internal::Notes.key(), tenant.to_string());
        if shard.applied().state.partition(key).is_err() {
            return Ok(());
        }
        shard.find(key, Some(Term::message_id(id)), EVERYTHING, |seen| {
            let is_ours =
                seen.record.message_id == Some(id) && seen.record.key == Some(tenant.as_bytes());
            if let Some(Ok(step)) = is_ours
                .then(|| serde_json::from_slice::<HistoryStep>(seen.record.payload.as_bytes()))
            {
                let depth = self
                    .steps
                    .iter()
                    .find(|(_, known)| known.location == step.location)
                    .map_or(0, |(depth, _)| *depth);
                // Within a millisecond, a note goes before the ack or failure of the delivery
                // during which it was written.
                let is_end = |known: &HistoryStep| {
                    known.location == step.location
                        && known.at >= step.at
                        && known.consumer.is_some()
                        && known.step != "delivered"
                };
                let index = self
                    .steps
                    .iter()
                    .position(|(_, known)| is_end(known))
                    .unwrap_or(self.steps.len());
                self.steps.insert(index, (depth, step));
            }
            if self.steps.len() < MAX_STEPS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })
    }
}
