//! Finding the records of an erasure, and their copies, in all streams of its tenant.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
    sync::Arc,
};

use mq_model::{
    Erase, Erasure, ErasureProgress, Internal, Name, PartitionKey, Refusal, ShardId, StreamDef,
    Term, Visibility, history::Stub, queue::QueueKey,
};
use mq_store::{Seen, Shard, StoreError};
use serde::{Deserialize, Serialize};

use crate::{BrokerError, HistoryStep, core::Core, history::EVERYTHING, query::Query};

/// A scan stops at about this many records, which bounds its memory and its commands. The next scan
/// finds the rest.
const RECORDS_AT_ONCE: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Depth {
    /// Only counts, for a dry run.
    Count,
    Records,
    /// Also scans records that retention has removed but whose segment file remains. No index covers those.
    Files,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Scan {
    /// The erase commands to propose, those for history notes first.
    pub erases: Vec<(ShardId, PartitionKey, Erase)>,
    /// The erasure's progress, updated with what this scan found.
    pub progress: ErasureProgress,
    /// Why some partition could not be searched.
    pub failure: Option<BrokerError>,
    /// The stream and message id of each record in `erases`.
    message_ids: BTreeSet<(Name, String)>,
    gathered: usize,
}

/// A partition of a stream, or if `letters` is set, a subscription's dead letters for that partition.
#[derive(Clone, Copy)]
struct Log<'a> {
    stream: &'a StreamDef,
    shard: &'a Shard,
    key: PartitionKey,
    letters: Option<QueueKey>,
}

/// Its progress has only what it has found. Other shards have `gathered` so many records before it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ScanShard {
    erasure: Arc<Erasure>,
    depth: Depth,
    gathered: usize,
}

impl Query for ScanShard {
    type Key = Vec<PartitionKey>;
    type Answer = Scan;
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, keys: Self::Key) -> Result<Self::Answer, StoreError> {
        let (erasure, mut scan) =
            (&*self.erasure, Scan { gathered: self.gathered, ..Scan::default() });
        let reach = core.with_catalog(|catalog| catalog.reach_of(erasure));
        for key in keys {
            let Ok(stream) = &core.stream(key.stream) else { continue };
            let queues = core.with_catalog(|it| {
                Vec::from_iter(it.subscriptions(stream.id).map(|def| def.queue(key)))
            });
            let is_meant = erasure.request.term().is_some() && reach.contains(&stream.name.name);
            // Dead letters come first, since a subscription can't dead-letter a hidden record.
            for letters in queues.into_iter().map(Some).chain([None]) {
                let log = Log {
                    stream,
                    shard,
                    key: letters.map_or(key, QueueKey::dead_letters),
                    letters,
                };
                let outcome = scan.search(erasure, log, self.depth);
                let outcome =
                    outcome.and_then(|()| if is_meant { scan.note_damage(log) } else { Ok(()) });
                scan.note(outcome);
            }
            if self.depth != Depth::Count {
                let outcome = scan.search_stubs(erasure, Log { stream, shard, key, letters: None });
                scan.note(outcome);
            }
        }
        Ok(scan)
    }
}

impl Scan {
    pub(super) async fn run(core: &Arc<Core>, erasure: &Arc<Erasure>, depth: Depth) -> Self {
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        core.with_catalog(|catalog| {
            let all = catalog.streams(&erasure.stream.tenant, None);
            let searched =
                all.filter(|it| erasure.request.term().is_some() || it.id == erasure.stream_id);
            for (shard, key) in searched.flat_map(|it| it.partitions()) {
                by_shard.entry(shard).or_default().push(key);
            }
        });
        let mut scan = Self { progress: erasure.progress.clone(), ..Self::default() };
        for place in by_shard {
            let query = ScanShard { erasure: Arc::clone(erasure), depth, gathered: scan.gathered };
            match core.ask(place, query).await {
                Ok(more) => scan.add(more),
                Err(error) => scan.failure = scan.failure.or(Some(error)),
            }
        }
        let (tenant, ids) = (erasure.stream.tenant.clone(), std::mem::take(&mut scan.message_ids));
        match core.blocking(move |core| search_notes(core, &tenant, &ids)).await {
            Ok(erase) if !erase.offsets.is_empty() => {
                scan.erases.insert(0, (ShardId::CATALOG, Internal::Notes.key(), erase))
            }
            Err(error) if !crate::query::is_missing(&error) => {
                scan.failure = scan.failure.or(Some(error))
            }
            _ => {}
        }
        scan
    }

    fn add(&mut self, more: Self) {
        for (name, counts) in more.progress.erased {
            let known = self.progress.erased.entry(name).or_default();
            known.records += counts.records;
            known.dead_letters += counts.dead_letters;
        }
        self.progress.unreached.extend(more.progress.unreached);
        self.erases.extend(more.erases);
        self.message_ids.extend(more.message_ids);
        (self.failure, self.gathered) = (self.failure.take().or(more.failure), more.gathered);
    }

    fn note(&mut self, outcome: Result<(), StoreError>) {
        match outcome {
            Ok(()) | Err(StoreError::Refused(Refusal::StreamDeleted)) => {}
            Err(error) => self.failure = self.failure.take().or(Some(error.into())),
        }
    }

    /// Reports damaged records as unreached: they can't be searched, but may still hold the data.
    fn note_damage(
        &mut self,
        Log { stream, shard, key, letters }: Log<'_>,
    ) -> Result<(), StoreError> {
        if shard.has_damage(key)? {
            let cause = match letters {
                Some(_) => "a subscription of it has damaged dead letters; purge those",
                None => {
                    "it has damaged records; release or discard them from quarantine, and erase again"
                }
            };
            self.progress.unreached.insert(format!("stream:{}", stream.name), cause.to_owned());
        }
        Ok(())
    }

    fn search(&mut self, erasure: &Erasure, log: Log<'_>, depth: Depth) -> Result<(), StoreError> {
        let (Log { stream, shard, key, letters }, request) = (log, &erasure.request);
        let (name, is_discard) = (&stream.name.name, request.term().is_none());
        let (marked, end, has_trimmed_terms) = {
            let applied = shard.applied();
            let partition = applied.state.partition(key)?;
            let has_terms = partition.segments().front().is_some_and(|it| it.has_terms);
            (partition.erased().clone(), partition.end_offset(), has_terms)
        };
        let obstacle = match () {
            () if !erasure.may_erase_in(name) => {
                Some("it has copies, and the request had no grant purge on it")
            }
            () if stream.config.protected && !is_discard => Some("it has copies, and is protected"),
            () => None,
        };
        let (mut erase, mut ids) = (Erase { is_discard, ..Erase::default() }, BTreeSet::new());
        let mut take = |seen: &Seen<'_>, ids: &mut BTreeSet<String>| {
            let place = letters.is_none().then_some((key.partition, seen.offset));
            if marked.contains(seen.offset)
                || erase.offsets.contains(seen.offset)
                || !erasure.selects(name, place, &seen.record)
            {
                return ControlFlow::Continue(());
            }
            if let Some(obstacle) = obstacle {
                self.progress.unreached.insert(format!("stream:{name}"), obstacle.to_owned());
                return ControlFlow::Break(());
            }
            if self.gathered >= RECORDS_AT_ONCE {
                return ControlFlow::Break(());
            }
            let counts = self.progress.erased.entry(name.clone()).or_default();
            let is_cleared = |queue| {
                shard.applied().state.queue(queue).is_ok_and(|it| it.is_cleared(seen.offset))
            };
            match letters {
                _ if matches!(seen.visibility, Visibility::Gone | Visibility::Redelivery) => {}
                Some(queue) => counts.dead_letters += u64::from(!is_cleared(queue)),
                None => counts.records += 1,
            }
            erase.offsets.add(seen.offset);
            if depth != Depth::Count {
                let by_place = || stream.id_seed.message_id(key.partition, seen.offset).to_string();
                ids.insert(seen.record.message_id.map_or_else(by_place, str::to_owned));
                let own =
                    seen.record.key.filter(|_| place.is_some() && seen.record.is_visible(true));
                erase.keys.extend(own.map(|it| (seen.offset, mq_model::queue::hash_key(it))));
                self.gathered += 1;
            }
            ControlFlow::Continue(())
        };
        let named = request.offsets_in(key.partition).filter(|_| *name == request.origin);
        match (request.term(), &named) {
            (Some(term), _) => {
                shard.find_stored(key, Some(term), EVERYTHING, |seen| take(seen, &mut ids))?
            }
            (None, Some(_)) if letters.is_some() => {
                shard.find_stored(key, None, EVERYTHING, |seen| take(seen, &mut ids))?
            }
            (None, _) => {}
        }
        if let Some(offsets) = named.clone().filter(|_| letters.is_none()) {
            shard.visit_stored(key, offsets.clone(), |seen| take(seen, &mut ids))?;
            // An earlier release from quarantine may have appended copies for a group to read.
            for id in ids.clone().iter().filter(|_| is_discard) {
                let term = Some(Term::message_id(id));
                shard.find_stored(key, term, offsets.end..end, |seen| take(seen, &mut ids))?;
            }
        }
        if depth == Depth::Files && (has_trimmed_terms || named.is_some()) {
            shard.visit_trimmed(key, |seen| _ = take(seen, &mut ids))?;
        }
        if let Some(offsets) = named.filter(|_| is_discard && letters.is_none()) {
            // A hold ends only if all its offsets are named, gaps included.
            let held =
                shard.applied().state.partition(key)?.holds().open().any(|(it, _)| it == offsets);
            erase.offsets.extend(held.then_some(offsets));
        }
        self.message_ids.extend(ids.into_iter().map(|id| (name.clone(), id)));
        self.erases.extend((!erase.offsets.is_empty()).then(|| (shard.id(), key, erase)));
        Ok(())
    }

    /// Finds the ids that a partition's history has kept. A hash of each message id stays, so that a
    /// trace can say that it was erased.
    fn search_stubs(&mut self, erasure: &Erasure, log: Log<'_>) -> Result<(), StoreError> {
        let (Log { stream, shard, key, .. }, mut erase) = (log, Erase::default());
        let (name, term) = (&stream.name.name, erasure.request.stub_term());
        if term.is_none() || !erasure.may_erase_in(name) || stream.config.protected {
            return Ok(());
        }
        shard.find(key.history(), term, EVERYTHING, |seen| {
            let is_meant = |stub: &Stub| {
                !stub.is_erased
                    && erasure.selects_stub(name, (key.partition, stub.offset), &seen.record)
            };
            if self.gathered >= RECORDS_AT_ONCE {
                return ControlFlow::Break(());
            }
            if let Some((stub, id)) =
                Stub::of(&seen.record).filter(is_meant).zip(seen.record.message_id)
            {
                erase.offsets.add(seen.offset);
                erase.hashed_stubs.push((Stub::hashed(id), Stub { is_erased: true, ..stub }));
                self.message_ids.insert((name.clone(), id.to_owned()));
                self.gathered += 1;
            }
            ControlFlow::Continue(())
        })?;
        self.erases.extend((!erase.offsets.is_empty()).then(|| (shard.id(), key.history(), erase)));
        Ok(())
    }
}

/// Finds the notes that applications have added to the histories of the erased records.
fn search_notes(
    core: &Core,
    tenant: &Name,
    message_ids: &BTreeSet<(Name, String)>,
) -> Result<Erase, StoreError> {
    let mut erase = Erase::default();
    let Some((_, first)) = message_ids.first() else { return Ok(erase) };
    let term = message_ids.iter().all(|(_, id)| id == first).then(|| Term::message_id(first));
    let tenant = core.with_catalog(|it| it.tenant(tenant).map(|it| it.id.to_string()))?;
    core.store.catalog().find(Internal::Notes.key(), term, EVERYTHING, |seen| {
        let step = serde_json::from_slice::<HistoryStep>(seen.record.payload.as_bytes()).ok();
        let about =
            step.map(|it| it.location.stream).zip(seen.record.message_id.map(str::to_owned));
        if seen.record.key == Some(tenant.as_bytes())
            && about.is_some_and(|it| message_ids.contains(&it))
        {
            erase.offsets.add(seen.offset);
        }
        ControlFlow::Continue(())
    })?;
    Ok(erase)
}
