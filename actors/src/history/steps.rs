//! Puts a message's steps together from its records or their stubs, the journals of the
//! subscriptions where it has been, and the applications' notes.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{
    DedupKey, Hop, Internal, Name, Step, StreamDef, TenantId, Term, Timestamp, Window,
    format::Record, history::Stub, queue::Event,
};
use mq_store::{Seen, StoreError};

use super::{
    HistoryStep, Location, Search,
    copy::{Copy, EVERYTHING, Letter, unless_deleted},
};
use crate::core::Core;

/// A message id that has been used more often than this is traced for its first uses.
const MAX_COPIES: usize = 1000;
const MAX_STEPS: usize = 10_000;

/// Where a message has been.
struct Place {
    location: Location,
    /// How many times it had been copied.
    depth: usize,
    stored_at: Option<Timestamp>,
    is_test: bool,
    is_set_aside: bool,
    /// It has left a detour's quarantine as a copy.
    is_released: bool,
}

struct Collector<'a> {
    core: &'a Core,
    streams: &'a [Arc<StreamDef>],
    /// Each step with the number of times the message had been copied, which orders steps within a
    /// millisecond.
    steps: Vec<(usize, HistoryStep)>,
    places: Vec<Place>,
    letters: Vec<(Location, Letter)>,
}

/// Gives the steps in order, and all records of the message that there are or have been.
pub(super) fn collect(
    core: &Core,
    tenant: TenantId,
    streams: &[Arc<StreamDef>],
    id: &str,
) -> Result<(Vec<HistoryStep>, Vec<Copy>), StoreError> {
    let (steps, places, letters) = Default::default();
    let mut collector = Collector { core, streams, steps, places, letters };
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
            collector
                .add_record(&seen.record, Some((location.clone(), seen.time, seen.publisher())));
            if let Some(site) = site {
                // In a replica's batch, `received_us` is when the source packed it.
                let at = seen.time.max(Timestamp((seen.sender().received_us / 1000).cast_signed()));
                let depth =
                    Hop::all_of(&seen.record).iter().filter(|hop| hop.step.is_copy()).count();
                collector
                    .add_once(depth, plain("replicated", at, format!("site:{site}"), &location));
            }
            ControlFlow::Continue(())
        })?;
    }
    streams.iter().try_for_each(|stream| collector.add_removed(stream, id))?;
    let mut copies = Vec::new();
    for place in std::mem::take(&mut collector.places) {
        copies.extend(collector.read_copy(place, id)?);
    }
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

    fn add_place(&mut self, depth: usize, location: Location) -> Option<&mut Place> {
        let known = self.places.iter().position(|it| it.location == location);
        if known.is_none() && self.places.len() < MAX_COPIES {
            let (stored_at, is_test, is_set_aside, is_released) = Default::default();
            self.places.push(Place {
                location,
                depth,
                stored_at,
                is_test,
                is_set_aside,
                is_released,
            });
            return self.places.last_mut();
        }
        self.places.get_mut(known?)
    }

    /// Adds the steps in a record's hops. A hop names a copy's source, so its destination is the
    /// next hop's source, or `own`: where and when the record was stored, and by whom. That is `None`
    /// for a dead letter.
    fn add_record(
        &mut self,
        record: &Record<'_>,
        own: Option<(Location, Timestamp, Option<Name>)>,
    ) {
        let hops = Hop::all_of(record);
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
        for (depth, (location, at, _)) in stays.iter().enumerate() {
            if let Some(place) = self.add_place(depth, location.clone()) {
                (place.stored_at, place.is_test) = (Some(*at), record.hidden);
            }
        }
        let mut depth = 0;
        for hop in &hops {
            if let Some(place) = stays.get(depth).and_then(|it| self.add_place(depth, it.0.clone()))
            {
                place.is_set_aside |= matches!(hop.step, Step::Quarantined { .. });
                place.is_released |= hop.step == Step::Released && place.is_set_aside;
            }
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
            let Some((location, at, _)) = stays.get(depth) else { continue };
            let step = plain(step, *at, format!("{kind}:{}", hop.component), location);
            // A stub has the same step, without the detour's reason.
            let is_known = |(_, known): &(_, HistoryStep)| {
                HistoryStep { reason: None, ..known.clone() } == step
            };
            if reason.is_none() || !self.steps.iter().any(is_known) {
                self.add_once(depth, HistoryStep { reason, ..step });
            }
        }
    }

    /// Finds where removed records were: from dead letters, stubs, a generated id or the dedup window.
    fn add_removed(&mut self, stream: &StreamDef, id: &str) -> Result<(), StoreError> {
        let subscriptions: Vec<_> =
            self.core.with_catalog(|catalog| catalog.subscriptions(stream.id).cloned().collect());
        let (by_id, hash) =
            (id.parse().ok().and_then(|id| stream.id_seed.place_of(id)), Stub::hashed(id));
        for (shard, key) in stream.partitions() {
            let shard = self.core.store.shard(shard)?;
            let at = |offset| Location {
                stream: stream.name.name.clone(),
                partition: key.partition,
                offset,
            };
            let find = |log, id: &str, add: &mut dyn FnMut(&Seen<'_>)| {
                let mut left = MAX_COPIES;
                unless_deleted(shard.find(log, Some(Term::message_id(id)), EVERYTHING, |seen| {
                    if seen.record.message_id == Some(id) {
                        add(seen);
                        left -= 1;
                    }
                    if left > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                }))
            };
            for queue in subscriptions.iter().map(|it| it.queue(key)) {
                find(queue.dead_letters(), id, &mut |seen| {
                    self.add_record(&seen.record, None);
                    let is_open = shard
                        .applied()
                        .state
                        .queue(queue)
                        .is_ok_and(|it| !it.is_cleared(seen.offset));
                    if let Some(Hop {
                        step: Step::DeadLettered { attempts, reason }, offset, ..
                    }) = Hop::all_of(&seen.record).pop().filter(|_| is_open)
                    {
                        let letter = Letter {
                            subscription: queue.subscription,
                            at: seen.time,
                            attempts,
                            reason,
                        };
                        self.letters.push((at(offset), letter));
                    }
                })?;
            }
            for (sought, is_erased) in [(id, false), (&*hash, true)] {
                find(key.history(), sought, &mut |seen| match Stub::of(&seen.record)
                    .filter(|it| it.is_erased == is_erased)
                {
                    Some(stub) if is_erased => {
                        let place = self.add_place(0, at(stub.offset));
                        place.into_iter().for_each(|it| it.stored_at = Some(stub.time));
                    }
                    Some(stub) => self.add_record(
                        &seen.record,
                        Some((at(stub.offset), stub.time, seen.publisher())),
                    ),
                    None => {}
                })?;
            }
            // What format 1 stored has no stubs.
            let sought = DedupKey::of(&Record { message_id: Some(id), ..Record::default() });
            let sought = Vec::from_iter(sought.map(|it| (Window::MessageIds, it)));
            let recent = shard.remembered(key, &sought)?.pop().map(|(_, entry)| entry.offset);
            let given = by_id.filter(|(partition, _)| *partition == key.partition).map(|it| it.1);
            recent.into_iter().chain(given).for_each(|offset| _ = self.add_place(0, at(offset)));
        }
        Ok(())
    }

    /// Gives `None` if nothing is known of the message at that place, or if the caller may not see it.
    fn read_copy(&mut self, place: Place, id: &str) -> Result<Option<Copy>, StoreError> {
        let Place { location, depth, stored_at, is_test, is_set_aside, is_released } = place;
        // A hop may be from an earlier stream of the same name.
        let is_its = |it: &&Arc<StreamDef>| {
            it.name.name == location.stream
                && stored_at.is_none_or(|at| at >= it.created_at || it.replica.is_some())
        };
        let Some(stream) = self.streams.iter().find(is_its) else { return Ok(None) };
        let Ok(place) = stream.locate(location.partition) else { return Ok(None) };
        let (shard, offset) = (self.core.store.shard(place.0)?, location.offset);
        let record = shard.fetch(place.1, &[offset], u64::MAX)?.pop().flatten();
        if record.as_ref().and_then(|it| it.content().message_id).is_some_and(|own| own != id) {
            return Ok(None);
        }
        let letters = self.letters.iter().filter(|(of, _)| *of == location).map(|it| it.1.clone());
        let mut copy = Copy {
            stream: Arc::clone(stream),
            place,
            letters: letters.collect(),
            location,
            record,
            stored_at,
            is_test,
            is_set_aside,
            is_released,
            events: Vec::new(),
            journals: Vec::new(),
        };
        copy.read_history(shard)?;
        self.add_journals(depth, &mut copy)?;
        let is_known = stored_at.is_some() || !copy.events.is_empty() || !copy.journals.is_empty();
        Ok(is_known.then_some(copy))
    }

    fn add_journals(&mut self, depth: usize, copy: &mut Copy) -> Result<(), StoreError> {
        let (Copy { stream, place: (shard, key), location, journals, .. }, core) =
            (copy, self.core);
        for def in core.with_catalog(|it| Vec::from_iter(it.subscriptions(stream.id).cloned())) {
            let (journal, term) = (def.queue(*key).journal(), Term::event_about(location.offset));
            unless_deleted(core.store.shard(*shard)?.find(
                journal,
                Some(term),
                EVERYTHING,
                |seen| {
                    let events = Event::decode_all(seen.record.payload.as_bytes()).into_iter();
                    for event in events.filter(|it| it.offsets.contains(location.offset)) {
                        let component = format!("subscription:{}/{}", location.stream, def.name);
                        let [consumer, reason] = [&event.consumer, &event.reason]
                            .map(|it| it.as_deref().map(str::to_owned));
                        let step = HistoryStep {
                            consumer,
                            reason,
                            attempt: Some(event.attempt).filter(|it| *it > 0),
                            ..plain(event.kind.as_str(), seen.time, component, location)
                        };
                        self.steps.extend((self.steps.len() < MAX_STEPS).then_some((depth, step)));
                        // Only a subscription's last event bears on its fate.
                        journals.pop_if(|(id, ..)| *id == def.id);
                        journals.push((
                            def.id,
                            seen.time,
                            Event { offsets: Default::default(), ..event },
                        ));
                    }
                    ControlFlow::Continue(())
                },
            ))?;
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
