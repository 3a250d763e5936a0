//! Erasures. Each is in the catalog from its request on, so that a crash does not leave one half done.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Catalog;
use crate::{
    Hop, Name, Offset, Refusal, Reply, RowKey, Scope, Step, StreamId, StreamName, Term, Timestamp,
    format::Record, history::Stub, limits,
};

const REMEMBERED_MS: u64 = 30 * limits::DAY_MS;

/// Finds a key or a message id again without holding it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub term: Term,
    /// SHA-256 of the erasure's id and the value.
    pub digest: [u8; 32],
}

impl Fingerprint {
    pub fn new(erasure: u64, term: Term, value: &[u8]) -> Self {
        let digest = Sha256::new().chain_update(erasure.to_le_bytes()).chain_update(value);
        Self { term, digest: digest.finalize().into() }
    }

    fn is_of(&self, erasure: u64, term: Term, value: &[u8]) -> bool {
        self.term == term && *self == Self::new(erasure, term, value)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Selector {
    Key(Fingerprint),
    /// With the place that it names, if the broker gave it.
    MessageId(Fingerprint, Option<(u32, Offset)>),
    /// What is discarded from quarantine. Copies in other streams stay.
    Offsets(u32, Range<Offset>),
}

/// What is to be erased. It is the same at every site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErasureRequest {
    /// Random.
    pub id: u64,
    /// The stream that was named.
    pub origin: Name,
    pub selector: Selector,
    /// That stream's time and its partitions' ends. Later records are not meant.
    pub at: Timestamp,
    pub ends: Vec<Offset>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErasedCounts {
    pub records: u64,
    pub dead_letters: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErasureProgress {
    /// By stream.
    pub erased: BTreeMap<Name, ErasedCounts>,
    /// Targets where records stay, each with the cause.
    pub unreached: BTreeMap<String, String>,
    /// Targets that have still to remove them, each with the cause.
    pub pending: BTreeMap<String, String>,
    /// Nobody at this site can see the records any more.
    pub is_hidden: bool,
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erasure {
    pub request: ErasureRequest,
    /// The origin, or at another site the replica that it came through.
    pub stream: StreamName,
    pub stream_id: StreamId,
    /// The other streams from which it may remove copies.
    pub scopes: Vec<Scope>,
    pub started_at: Timestamp,
    pub progress: ErasureProgress,
}

impl ErasureRequest {
    /// What the term index knows its records by.
    pub fn term(&self) -> Option<Term> {
        match self.selector {
            Selector::Key(it) | Selector::MessageId(it, _) => Some(it.term),
            Selector::Offsets(..) => None,
        }
    }

    /// What the index of a history knows their stubs by.
    pub fn stub_term(&self) -> Option<Term> {
        match self.selector {
            Selector::Key(it) => Some(Term::key(&Stub::key_of(it.term))),
            _ => self.term(),
        }
    }

    /// Offsets of the origin that no index finds.
    pub fn offsets_in(&self, partition: u32) -> Option<Range<Offset>> {
        match &self.selector {
            Selector::MessageId(_, Some((of, offset))) if *of == partition => {
                Some(*offset..offset.plus(1))
            }
            Selector::Offsets(of, range) if *of == partition => Some(range.clone()),
            _ => None,
        }
    }

    pub fn has_label_of(&self, record: &Record<'_>) -> bool {
        match &self.selector {
            Selector::Key(it) => {
                record.key.is_some_and(|key| it.is_of(self.id, Term::key(key), key))
            }
            Selector::MessageId(it, _) => record
                .message_id
                .is_some_and(|id| it.is_of(self.id, Term::message_id(id), id.as_bytes())),
            Selector::Offsets(..) => false,
        }
    }

    fn was_there(&self, partition: u32, offset: Offset) -> bool {
        self.ends.get(partition as usize).is_some_and(|end| offset < *end)
    }
}

impl Erasure {
    pub fn key(&self) -> (StreamId, u64) {
        (self.stream_id, self.request.id)
    }

    /// Whether a record of `stream` is meant. A dead letter has no `place`.
    pub fn selects(
        &self,
        stream: &Name,
        place: Option<(u32, Offset)>,
        record: &Record<'_>,
    ) -> bool {
        self.selects_if(self.request.has_label_of(record), stream, place, record)
    }

    /// The same for a record's stub, which has only the term of its key.
    pub fn selects_stub(&self, stream: &Name, place: (u32, Offset), stub: &Record<'_>) -> bool {
        let has_label = match self.request.selector {
            Selector::Key(it) => stub.key == Some(&Stub::key_of(it.term)),
            _ => self.request.has_label_of(stub),
        };
        self.selects_if(has_label, stream, Some(place), stub)
    }

    fn selects_if(
        &self,
        has_label: bool,
        stream: &Name,
        place: Option<(u32, Offset)>,
        record: &Record<'_>,
    ) -> bool {
        let request = &self.request;
        let is_at = |partition, offset| {
            request.offsets_in(partition).is_some_and(|it| it.contains(&offset))
        };
        let is_discard = request.term().is_none();
        if let Some((partition, offset)) =
            place.filter(|_| *stream == request.origin && *stream == self.stream.name)
            && (has_label && request.was_there(partition, offset)
                || is_at(partition, offset) && (is_discard || record.message_id.is_none()))
        {
            return true;
        }
        let hops = if has_label || is_discard { Hop::all_of(record) } else { Vec::new() };
        let is_from_origin = |hop: &Hop| {
            let is_early = hop.stored_at < request.at
                || hop.stored_at == request.at && request.was_there(hop.partition, hop.offset);
            hop.step.is_copy() && hop.stream == request.origin && is_early
        };
        match hops.last() {
            Some(hop) if is_discard => {
                let is_letter = matches!(hop.step, Step::DeadLettered { .. }) && place.is_none();
                let is_redelivery = hop.step == Step::Released && record.quarantined;
                (is_letter || is_redelivery)
                    && is_from_origin(hop)
                    && is_at(hop.partition, hop.offset)
            }
            _ => {
                hops.iter().any(is_from_origin)
                    && (*stream == self.stream.name
                        || hops.iter().any(|it| it.stream == self.stream.name))
            }
        }
    }

    pub fn may_erase_in(&self, stream: &Name) -> bool {
        *stream == self.stream.name || self.scopes.iter().any(|it| it.covers(stream.as_str()))
    }
}

impl Catalog {
    pub fn erasure(&self, key: (StreamId, u64)) -> Result<&Arc<Erasure>, Refusal> {
        self.erasures.get(&key).ok_or(Refusal::ErasureNotFound)
    }

    pub fn erasures(&self) -> impl Iterator<Item = &Arc<Erasure>> {
        self.erasures.values()
    }

    pub fn unfinished_erasures(&self) -> impl Iterator<Item = &Arc<Erasure>> {
        self.erasures().filter(|it| it.progress.finished_at.is_none())
    }

    /// The streams that `erasure` may have found copies in, by their names.
    pub fn reach_of(&self, erasure: &Erasure) -> BTreeSet<Name> {
        let mut reached = BTreeSet::from_iter(erasure.progress.erased.keys().cloned());
        reached.insert(erasure.stream.name.clone());
        let flows = Vec::from_iter(self.flows().filter(|it| it.tenant == erasure.stream.tenant));
        let mut frontier =
            Vec::from_iter(reached.iter().filter(|_| erasure.request.term().is_some()).cloned());
        while let Some(source) = frontier.pop() {
            let next = flows
                .iter()
                .filter(|it| it.routes.source == source)
                .flat_map(|it| it.routes.destinations());
            frontier.extend(next.filter(|it| reached.insert((*it).clone())).cloned());
        }
        reached.retain(|it| erasure.may_erase_in(it));
        reached
    }

    pub(super) fn start_erasure(
        &mut self,
        now: Timestamp,
        erasure: Erasure,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        if self.erasure(erasure.key()).is_ok() {
            return Ok(Reply::Done);
        }
        let tenant = erasure.stream.tenant.clone();
        if self.unfinished_erasures().filter(|it| it.stream.tenant == tenant).count()
            >= limits::ERASURES
        {
            return Err(Refusal::Invalid(format!(
                "{} erasures are not finished yet; see what they wait for",
                limits::ERASURES
            )));
        }
        let own = self.erasures().filter(|it| it.stream.tenant == tenant);
        let mut finished =
            Vec::from_iter(own.filter_map(|it| Some((it.progress.finished_at?, it.key()))));
        finished.sort();
        let excess = finished.len().saturating_sub(limits::ERASURES);
        for (index, (at, (stream, id))) in finished.into_iter().enumerate() {
            if index < excess || now.ms_since(at) > REMEMBERED_MS {
                self.erasures.remove(&(stream, id));
                dirty.insert(RowKey::Erasure(stream, id));
            }
        }
        dirty.insert(RowKey::Erasure(erasure.stream_id, erasure.request.id));
        self.set_erasure(erasure);
        Ok(Reply::Created)
    }

    /// Once it is finished, nothing is left by which a guess of the key could be checked.
    pub(super) fn note_erasure(
        &mut self,
        (stream, id): (StreamId, u64),
        progress: ErasureProgress,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let mut erasure = Erasure { progress, ..Erasure::clone(self.erasure((stream, id))?) };
        if self.erasure((stream, id))?.progress.finished_at.is_some() {
            return Ok(Reply::Outdated);
        }
        if let (Some(_), Selector::Key(it) | Selector::MessageId(it, _)) =
            (erasure.progress.finished_at, &mut erasure.request.selector)
        {
            *it = Fingerprint { term: Term(0), digest: [0; 32] };
        }
        dirty.insert(RowKey::Erasure(stream, id));
        self.set_erasure(erasure);
        Ok(Reply::Done)
    }

    pub(crate) fn set_erasure(&mut self, erasure: Erasure) {
        self.erasures.insert(erasure.key(), Arc::new(erasure));
    }
}
