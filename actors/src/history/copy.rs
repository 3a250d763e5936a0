//! All that is stored about one record of a message: its history, its journals and its dead letters.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use mq_model::{
    Name, Offset, PartitionKey, Refusal, ShardId, StreamDef, SubscriptionId, Term, Timestamp,
    history::{Cause, Change, Event, Scope},
    queue,
};
use mq_store::{Shard, StoreError, StoredRecord};
use serde::{Deserialize, Serialize};

use super::{
    HistoryStep, Location, Place,
    steps::{MAX_STEPS, plain},
};
use crate::core::Core;

pub(crate) const EVERYTHING: Range<Offset> = Offset(0)..Offset(u64::MAX);

/// A history is made when it is first needed, and any log may be deleted during a trace.
pub(super) fn unless_deleted(outcome: Result<(), StoreError>) -> Result<(), StoreError> {
    match outcome {
        Err(StoreError::Refused(Refusal::StreamDeleted)) => Ok(()),
        other => other,
    }
}

/// A dead letter that is still there, and has been neither redriven nor discarded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Letter {
    pub subscription: SubscriptionId,
    pub at: Timestamp,
    pub attempts: u32,
    pub reason: String,
}

pub(super) struct Copy {
    pub stream: Arc<StreamDef>,
    pub place: (ShardId, PartitionKey),
    pub location: Location,
    /// `None` once it is gone.
    pub record: Option<StoredRecord>,
    pub stored_at: Option<Timestamp>,
    pub is_test: bool,
    /// A detour set it aside, so consumers get only the copy that a release makes.
    pub is_set_aside: bool,
    pub is_released: bool,
    /// Those of the history about it and about its dead letters, oldest first.
    pub events: Vec<(Timestamp, Event)>,
    pub journals: Vec<(SubscriptionId, Timestamp, queue::Event)>,
    pub letters: Vec<Letter>,
}

impl Copy {
    /// Gives the steps in its journals too, or `None` if nothing is known of the message at that place.
    pub fn read(
        core: &Core,
        stream: Arc<StreamDef>,
        place: Place,
        id: &str,
    ) -> Result<Option<(Self, Vec<HistoryStep>)>, StoreError> {
        let Place { location, stored_at, is_test, is_set_aside, is_released, letters, .. } = place;
        let place = stream.locate(location.partition)?;
        let shard = core.store.shard(place.0)?;
        let record = shard.fetch(place.1, &[location.offset], u64::MAX)?.pop().flatten();
        if record.as_ref().and_then(|it| it.content().message_id).is_some_and(|own| own != id) {
            return Ok(None);
        }
        let (events, journals) = Default::default();
        let mut copy = Self {
            stream,
            place,
            location,
            record,
            stored_at,
            is_test,
            is_set_aside,
            is_released,
            events,
            journals,
            letters,
        };
        copy.read_history(&shard)?;
        let steps = copy.read_journals(core, &shard)?;
        let is_known = stored_at.is_some() || !copy.events.is_empty() || !copy.journals.is_empty();
        Ok(is_known.then_some((copy, steps)))
    }

    fn read_journals(
        &mut self,
        core: &Core,
        shard: &Shard,
    ) -> Result<Vec<HistoryStep>, StoreError> {
        let (Self { stream, place: (_, key), location, journals, .. }, mut steps) =
            (self, Vec::new());
        for def in core.with_catalog(|it| Vec::from_iter(it.subscriptions(stream.id).cloned())) {
            let (journal, term) = (def.queue(*key).journal(), Term::event_about(location.offset));
            unless_deleted(shard.find(journal, Some(term), EVERYTHING, |seen| {
                let events = queue::Event::decode_all(seen.record.payload.as_bytes()).into_iter();
                for event in events.filter(|it| it.offsets.contains(location.offset)) {
                    let component = format!("subscription:{}/{}", location.stream, def.name);
                    let [consumer, reason] =
                        [&event.consumer, &event.reason].map(|it| it.as_deref().map(str::to_owned));
                    let is_by_principal = matches!(
                        event.kind,
                        queue::EventKind::Cancelled | queue::EventKind::Rescheduled
                    );
                    let principal = consumer
                        .as_deref()
                        .filter(|_| is_by_principal)
                        .and_then(|it| Name::new("principal", it).ok());
                    let step = HistoryStep {
                        principal,
                        consumer: consumer.filter(|_| !is_by_principal),
                        reason,
                        attempt: Some(event.attempt).filter(|it| *it > 0),
                        ..plain(event.kind.as_str(), seen.time, component, location)
                    };
                    steps.extend((steps.len() < MAX_STEPS).then_some(step));
                    // Only a subscription's last event bears on its fate.
                    journals.pop_if(|(id, ..)| *id == def.id);
                    journals.push((
                        def.id,
                        seen.time,
                        queue::Event { offsets: Default::default(), ..event },
                    ));
                }
                ControlFlow::Continue(())
            }))?;
        }
        Ok(steps)
    }

    fn read_history(&mut self, shard: &Shard) -> Result<(), StoreError> {
        let (key, offset) = (self.place.1, self.location.offset);
        self.events = read_events(shard, key, (key, offset))?;
        let letter_of = |(_, event): &(_, Event)| match (event.scope, event.change) {
            (Scope::Subscription(id), Change::DeadLettered(first)) => {
                Some((id, first.plus(offset.since(event.offsets.start))))
            }
            _ => None,
        };
        // Only a subscription's last dead letter decides anything.
        let letters =
            std::collections::BTreeMap::from_iter(self.events.iter().filter_map(letter_of));
        for (id, letter) in letters {
            let log = PartitionKey { stream: id.dead_letters(), ..key };
            let events = read_events(shard, key, (log, letter))?.into_iter();
            self.events.extend(events.filter(|(_, it)| it.scope == Scope::DeadLetters(id)));
        }
        Ok(())
    }

    /// Each with its index among all events.
    pub fn changes(&self, scope: Scope) -> impl Iterator<Item = (usize, Timestamp, Change)> {
        let own = self.events.iter().enumerate().filter(move |(_, (_, it))| it.scope == scope);
        own.map(|(index, (at, it))| (index, *at, it.change))
    }

    /// What took it out of its stream. Later removals pass over the gap that it left.
    pub fn removal(&self) -> Option<(usize, Timestamp, Cause)> {
        self.first_removal(Scope::Stream).filter(|_| self.record.is_none())
    }

    pub fn first_removal(&self, scope: Scope) -> Option<(usize, Timestamp, Cause)> {
        self.changes(scope).find_map(|(index, at, change)| match change {
            Change::Removed(cause) => Some((index, at, cause)),
            _ => None,
        })
    }
}

/// The events in the history of `key` that are about an offset of `log`.
fn read_events(
    shard: &Shard,
    key: PartitionKey,
    (log, offset): (PartitionKey, Offset),
) -> Result<Vec<(Timestamp, Event)>, StoreError> {
    let Ok(end) = shard.applied().state.partition(log).map(|it| it.end_offset()) else {
        return Ok(Vec::new());
    };
    let mut found = Vec::new();
    for block in Event::keys(log != key, offset, end) {
        unless_deleted(shard.find(key.history(), Some(Term::key(&block)), EVERYTHING, |seen| {
            let event = (seen.record.key == Some(&block)).then(|| Event::of(&seen.record));
            let event = event.flatten().filter(|it| it.offsets.contains(&offset));
            found.extend(event.map(|it| (seen.offset, seen.time, it)));
            ControlFlow::Continue(())
        }))?;
    }
    found.sort_by_key(|(place, ..)| *place);
    Ok(found.into_iter().map(|(_, at, event)| (at, event)).collect())
}
