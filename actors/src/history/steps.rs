//! Puts a message's steps together from its records or their stubs, the journals of the
//! subscriptions where it has been, and the applications' notes.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{Hop, Internal, ShardId, Step, StreamDef, TenantId, Term, Timestamp};
use mq_store::StoreError;
use serde::{Deserialize, Serialize};

use super::{
    HistoryStep, Location,
    copy::{EVERYTHING, Letter},
    sightings::{MAX_COPIES, Sighting, Stay},
};
use crate::core::Core;

pub(super) const MAX_STEPS: usize = 10_000;

/// Where a message has been.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(super) location: Location,
    /// How many times it had been copied.
    pub(super) depth: usize,
    pub(super) stored_at: Option<Timestamp>,
    pub(super) is_test: bool,
    pub(super) is_set_aside: bool,
    /// It has left a detour's quarantine as a copy.
    pub(super) is_released: bool,
    pub(super) letters: Vec<Letter>,
}

impl Place {
    /// Gives `None` if the caller may not see its stream.
    pub(super) fn find_in(&self, streams: &[Arc<StreamDef>]) -> Option<(Arc<StreamDef>, ShardId)> {
        // A hop may be from an earlier stream of the same name.
        let is_its = |it: &&Arc<StreamDef>| {
            it.name.name == self.location.stream
                && self.stored_at.is_none_or(|at| at >= it.created_at || it.replica.is_some())
        };
        let stream = streams.iter().find(is_its)?;
        Some((Arc::clone(stream), stream.locate(self.location.partition).ok()?.0))
    }
}

#[derive(Default)]
pub(super) struct Collector {
    /// Each step with the number of times the message had been copied, which orders steps within a
    /// millisecond.
    steps: Vec<(usize, HistoryStep)>,
    places: Vec<Place>,
}

pub(super) fn plain(
    step: &str,
    at: Timestamp,
    component: String,
    location: &Location,
) -> HistoryStep {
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

impl Collector {
    pub fn add(&mut self, sighting: Sighting) {
        match sighting {
            Sighting::Record { hops, is_test, own } => self.add_record(&hops, is_test, own),
            Sighting::Replicated { site, at, location, depth } => {
                self.add_once(depth, plain("replicated", at, format!("site:{site}"), &location))
            }
            Sighting::Letter(location, letter) => self
                .add_place(0, location)
                .into_iter()
                .zip([letter])
                .for_each(|(it, letter)| it.letters.push(letter)),
            Sighting::Place(location, at) => self
                .add_place(0, location)
                .into_iter()
                .for_each(|it| it.stored_at = at.or(it.stored_at)),
        }
    }

    /// All records of the message that there are or have been.
    pub fn take_places(&mut self) -> Vec<Place> {
        std::mem::take(&mut self.places)
    }

    pub fn add_journals(&mut self, depth: usize, steps: Vec<HistoryStep>) {
        let room = MAX_STEPS.saturating_sub(self.steps.len());
        self.steps.extend(steps.into_iter().take(room).map(|it| (depth, it)));
    }

    /// Adds the applications' notes, and gives the steps in order. It blocks on the disk.
    pub fn finish(
        mut self,
        core: &Core,
        tenant: TenantId,
        streams: &[Arc<StreamDef>],
        id: &str,
    ) -> Result<Vec<HistoryStep>, StoreError> {
        self.add_notes(core, tenant, id)?;
        self.steps
            .retain(|(_, step)| streams.iter().any(|it| it.name.name == step.location.stream));
        self.steps.sort_by_key(|(depth, step)| (step.at, *depth));
        Ok(self.steps.into_iter().map(|(_, step)| step).collect())
    }

    fn add_once(&mut self, depth: usize, step: HistoryStep) {
        if self.steps.len() < MAX_STEPS && self.steps.iter().all(|(_, known)| *known != step) {
            self.steps.push((depth, step));
        }
    }

    fn add_place(&mut self, depth: usize, location: Location) -> Option<&mut Place> {
        let known = self.places.iter().position(|it| it.location == location);
        if known.is_none() && self.places.len() < MAX_COPIES {
            let (stored_at, is_test, is_set_aside, is_released, letters) = Default::default();
            self.places.push(Place {
                location,
                depth,
                stored_at,
                is_test,
                is_set_aside,
                is_released,
                letters,
            });
            return self.places.last_mut();
        }
        self.places.get_mut(known?)
    }

    /// Adds the steps in a record's hops. A hop names a copy's source, so its destination is the
    /// next hop's source, or `own`: where and when the record was stored, and by whom. That is `None`
    /// for a dead letter.
    fn add_record(&mut self, hops: &[Hop], is_test: bool, own: Option<Stay>) {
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
                (place.stored_at, place.is_test) = (Some(*at), is_test);
            }
        }
        let mut depth = 0;
        for hop in hops {
            if let Some(place) = stays.get(depth).and_then(|it| self.add_place(depth, it.0.clone()))
            {
                place.is_set_aside |= matches!(hop.step, Step::Quarantined { .. });
                place.is_released |= hop.step == Step::Released && place.is_set_aside;
            }
            depth += usize::from(hop.step.is_copy());
            let (step, kind, reason) = match &hop.step {
                Step::Routed => ("routed", "router", None),
                Step::Exchanged => ("routed", "exchange", None),
                Step::Bridged => ("bridged", "bridge", None),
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

    fn add_notes(&mut self, core: &Core, tenant: TenantId, id: &str) -> Result<(), StoreError> {
        let (shard, key, tenant) =
            (core.store.catalog(), Internal::Notes.key(), tenant.to_string());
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
