//! Finds the signs of a message in the shards: its records, their stubs and dead letters, and the
//! places that its id names.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{
    DedupKey, Hop, Name, Offset, PartitionKey, Step, StreamDef, Term, Timestamp, Window,
    format::Record, history::Stub,
};
use mq_store::{Seen, Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::{
    Location, Places, Search, by_shard,
    copy::{EVERYTHING, Letter, unless_deleted},
};
use crate::{BrokerError, core::Core, query::Query};

/// A message id that has been used more often than this is traced for its first uses.
pub(super) const MAX_COPIES: usize = 1000;

/// Where and when a record was stored, and by whom.
pub(super) type Stay = (Location, Timestamp, Option<Name>);

#[derive(Serialize, Deserialize)]
pub(crate) enum Sighting {
    /// A record or its stub. A dead letter has no `own` stay.
    Record {
        hops: Vec<Hop>,
        is_test: bool,
        own: Option<Stay>,
    },
    /// It has come from that site, after so many copies.
    Replicated {
        site: Name,
        at: Timestamp,
        location: Location,
        depth: usize,
    },
    Letter(Location, Letter),
    /// Nothing but its place is known, and perhaps when it was stored.
    Place(Location, Option<Timestamp>),
}

impl Sighting {
    fn of(record: &Record<'_>, own: Option<Stay>) -> Self {
        Self::Record { hops: Hop::all_of(record), is_test: record.hidden, own }
    }
}

/// Those of the records that exist come first, oldest first.
pub(super) async fn find(
    core: &Arc<Core>,
    streams: &[Arc<StreamDef>],
    id: &str,
) -> Result<Vec<Sighting>, BrokerError> {
    let (mut stored, mut removed) = (Vec::new(), Vec::new());
    for found in core.ask_all(by_shard(streams, None), FindSightings(id.to_owned())).await? {
        stored.extend(found.0);
        removed.extend(found.1);
    }
    stored.sort_by_key(|(order, _)| *order);
    removed.sort_by_key(|(place, _)| *place);
    let stored = stored.into_iter().take(MAX_COPIES).flat_map(|(_, it)| it);
    Ok(stored.chain(removed.into_iter().flat_map(|(_, it)| it)).collect())
}

/// Sightings, each with what they are sorted by.
type Sorted<K> = Vec<(K, Vec<Sighting>)>;

/// Gives those of the records that exist, and those of the others.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindSightings(String);

impl Query for FindSightings {
    type Key = Places;
    type Answer = (Sorted<super::search::Match>, Sorted<(usize, u32)>);
    const BLOCKS: bool = true;

    fn run(
        &self,
        core: &Core,
        shard: &Shard,
        places: Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let search = Search {
            message_id: Some(self.0.clone()),
            include_test: true,
            include_open: true,
            ..Search::default()
        };
        let (mut stored, mut removed) = (Vec::new(), Vec::new());
        for order @ (_, _, index, partition, offset) in
            search.find(shard, &places, MAX_COPIES)?.into_iter().take(MAX_COPIES)
        {
            let key = places.iter().find(|(of, key)| (*of, key.partition) == (index, partition));
            if let Some((key, stream)) =
                key.and_then(|(_, key)| Some((*key, core.stream(key.stream).ok()?)))
            {
                stored.push((order, of_record(shard, (&stream, key), offset)?));
            }
        }
        for (index, key) in places {
            let Ok(stream) = core.stream(key.stream) else { continue };
            let found = of_removed(core, shard, (&stream, key), &self.0)?;
            removed.extend((!found.is_empty()).then_some(((index, key.partition), found)));
        }
        Ok((stored, removed))
    }
}

fn locate(stream: &StreamDef, key: PartitionKey, offset: Offset) -> Location {
    Location { stream: stream.name.name.clone(), partition: key.partition, offset }
}

fn of_record(
    shard: &Shard,
    (stream, key): (&StreamDef, PartitionKey),
    offset: Offset,
) -> Result<Vec<Sighting>, StoreError> {
    let is_replicated = offset < shard.applied().state.partition(key)?.replicated_end();
    let site = stream.replica.as_ref().and_then(|it| it.via.last()).filter(|_| is_replicated);
    let (location, mut found) = (locate(stream, key, offset), Vec::new());
    shard.visit(key, offset..offset.plus(1), |seen| {
        found.push(Sighting::of(
            &seen.record,
            Some((location.clone(), seen.time, seen.publisher())),
        ));
        if let Some(site) = site.cloned() {
            // In a replica's batch, `received_us` is when the source packed it.
            let at = seen.time.max(Timestamp((seen.sender().received_us / 1000).cast_signed()));
            let depth = Hop::all_of(&seen.record).iter().filter(|hop| hop.step.is_copy()).count();
            found.push(Sighting::Replicated { site, at, location: location.clone(), depth });
        }
        ControlFlow::Continue(())
    })?;
    Ok(found)
}

/// Finds where removed records were: from dead letters, stubs, a generated id or the dedup window.
fn of_removed(
    core: &Core,
    shard: &Shard,
    (stream, key): (&StreamDef, PartitionKey),
    id: &str,
) -> Result<Vec<Sighting>, StoreError> {
    let (at, mut found) = (|offset| locate(stream, key, offset), Vec::new());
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
    for queue in core
        .with_catalog(|it| Vec::from_iter(it.subscriptions(stream.id).map(|def| def.queue(key))))
    {
        find(queue.dead_letters(), id, &mut |seen| {
            found.push(Sighting::of(&seen.record, None));
            let is_open =
                shard.applied().state.queue(queue).is_ok_and(|it| !it.is_cleared(seen.offset));
            if let Some(Hop { step: Step::DeadLettered { attempts, reason }, offset, .. }) =
                Hop::all_of(&seen.record).pop().filter(|_| is_open)
            {
                let letter =
                    Letter { subscription: queue.subscription, at: seen.time, attempts, reason };
                found.push(Sighting::Letter(at(offset), letter));
            }
        })?;
    }
    for (sought, is_erased) in [(id, false), (&*Stub::hashed(id), true)] {
        find(key.history(), sought, &mut |seen| {
            found.extend(Stub::of(&seen.record).filter(|it| it.is_erased == is_erased).map(
                |stub| match is_erased {
                    true => Sighting::Place(at(stub.offset), Some(stub.time)),
                    false => Sighting::of(
                        &seen.record,
                        Some((at(stub.offset), stub.time, seen.publisher())),
                    ),
                },
            ));
        })?;
    }
    // What format 1 stored has no stubs.
    let sought = DedupKey::of(&Record { message_id: Some(id), ..Record::default() });
    let sought = Vec::from_iter(sought.map(|it| (Window::MessageIds, it)));
    let recent = shard.remembered(key, &sought)?.pop().map(|(_, entry)| entry.offset);
    let by_id = id.parse().ok().and_then(|id| stream.id_seed.place_of(id));
    let given = by_id.filter(|(partition, _)| *partition == key.partition).map(|it| it.1);
    found.extend(recent.into_iter().chain(given).map(|offset| Sighting::Place(at(offset), None)));
    Ok(found)
}
