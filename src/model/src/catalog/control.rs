//! What the control bus changes. It is kept in each definition, and carried to the data shards
//! like any other change, so a purge that a crash interrupts is finished.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use super::{
    Catalog, FlowDef, FlowKind, KeyPlacement, Role, StreamDef, SubscriptionDef, TestResult,
};
use crate::{Name, Offset, Refusal, Reply, RowKey, StreamId, StreamName, Timestamp, Trim, limits};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Control {
    pub is_paused: bool,
    /// Its throttle lets so many through in a second, or in `period_ms`.
    records: Option<u32>,
    #[serde(default)]
    period_ms: Option<u64>,
}

/// So many records in a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub records: u32,
    pub period_ms: u64,
}

impl Rate {
    pub const SECOND_MS: u64 = 1000;

    /// If its period is a second.
    pub fn per_second(self) -> Option<u32> {
        (self.period_ms == Self::SECOND_MS).then_some(self.records)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.records == 1 { "record" } else { "records" };
        write!(formatter, "{} {noun} ", self.records)?;
        match self.period_ms {
            Self::SECOND_MS => write!(formatter, "a second"),
            60_000 => write!(formatter, "a minute"),
            3_600_000 => write!(formatter, "an hour"),
            limits::DAY_MS => write!(formatter, "a day"),
            ms => write!(formatter, "in {} s", ms as f64 / 1000.0),
        }
    }
}

/// Who paused something, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub at: Timestamp,
    pub by: Name,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    Stream(StreamName),
    Group(StreamName, Name),
    Subscription(StreamName, Name),
    /// With its tenant.
    Flow(Name, FlowKind, Name),
}

impl Subject {
    pub fn stream(&self) -> Option<&StreamName> {
        match self {
            Self::Stream(stream) | Self::Group(stream, _) | Self::Subscription(stream, _) => {
                Some(stream)
            }
            Self::Flow(..) => None,
        }
    }
}

/// A subscription's last purge.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePurge {
    pub number: u64,
    /// For each partition, where the backlog and the dead letters start from now on.
    pub before: Vec<(Offset, Offset)>,
}

/// What a stream's purge asked for, which at a site that keeps more may be more than it removes here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PurgeBounds {
    /// For each partition: the records before either of these.
    pub before: Vec<(Offset, Timestamp)>,
    pub is_whole: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Steering {
    Pause(bool),
    /// Records a second.
    Throttle(Option<u32>),
    PurgeStream(StreamId, Vec<Trim>, #[serde(default)] PurgeBounds),
    PurgeQueue(StreamId, Vec<(Offset, Offset)>),
    CancelReplay,
    /// Makes a replica writable.
    Promote(Timestamp),
    TurnProbe(TestResult),
    /// Notes who chooses the partitions of keys, before the first such record is stored.
    PlaceKeys(KeyPlacement),
    /// Forgets that, for the records after these offsets.
    ResetKeys(Vec<Offset>),
    /// The groups and subscriptions that a replica's source has. Those that it has deleted go here too.
    Mirror(Vec<Name>, Vec<Name>),
    /// As `Pause(true)`, with a note.
    PauseFor(Pause),
    /// As `Throttle`, with any period.
    ThrottleTo(Rate),
}

impl Control {
    pub(super) fn new(is_paused: bool, per_second: Option<u32>) -> Self {
        Self { is_paused, records: per_second, period_ms: None }
    }

    pub fn throttle(self) -> Option<Rate> {
        Some(Rate { records: self.records?, period_ms: self.period_ms.unwrap_or(Rate::SECOND_MS) })
    }

    fn steer(&mut self, steering: Steering, note: &mut Option<Pause>) -> Result<(), Refusal> {
        match steering {
            Steering::Pause(is_paused) => (self.is_paused, *note) = (is_paused, None),
            Steering::PauseFor(pause) => (self.is_paused, *note) = (true, Some(pause)),
            Steering::Throttle(records) => (self.records, self.period_ms) = (records, None),
            Steering::ThrottleTo(Rate { records, period_ms }) => {
                (self.records, self.period_ms) = (Some(records), Some(period_ms))
            }
            _ => {
                return Err(Refusal::Invalid(
                    "the target was replaced meanwhile, or does not take this command".into(),
                ));
            }
        }
        Ok(())
    }
}

impl StreamDef {
    fn note_purge(&mut self, trims: Vec<Trim>, PurgeBounds { before, is_whole }: PurgeBounds) {
        self.purged = trims;
        self.purged_before.resize(before.len().max(self.purged_before.len()), Default::default());
        for (known, (offset, time)) in self.purged_before.iter_mut().zip(before) {
            *known = (known.0.max(offset), known.1.max(time));
        }
        if is_whole {
            self.keys = KeyPlacement::default();
        }
    }
}

impl Catalog {
    pub(super) fn steer(
        &mut self,
        subject: &Subject,
        steering: Steering,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let stream = subject.stream().map(|name| self.stream(name).cloned()).transpose()?;
        if let (Some(def), Steering::PurgeStream(..) | Steering::PurgeQueue(..)) =
            (&stream, &steering)
            && def.config.protected
        {
            return Err(Refusal::Protected(def.name.name.clone()));
        }
        match (subject, stream) {
            (Subject::Flow(tenant, kind, name), _) => {
                let mut def = FlowDef::clone(self.flow(tenant, *kind, name)?);
                match (&mut def.role, steering) {
                    (Role::Replay(replay), Steering::CancelReplay) => replay.is_cancelled = true,
                    (Role::Probe(probe), Steering::TurnProbe(result)) => {
                        probe.turning_point = Some(result)
                    }
                    (_, steering) => def.control.steer(steering, &mut def.pause)?,
                }
                dirty.insert(RowKey::FlowDef(def.id));
                self.set_flow(def);
            }
            (Subject::Group(_, name), Some(stream)) => {
                let mut def = self.group(stream.id, name)?.clone();
                def.control.steer(steering, &mut def.pause)?;
                dirty.insert(RowKey::Group(stream.id, def.id));
                self.set_group(stream.id, def);
            }
            (Subject::Subscription(_, name), Some(stream)) => {
                let mut def = SubscriptionDef::clone(self.subscription(stream.id, name)?);
                match steering {
                    Steering::PurgeQueue(id, before) if id == stream.id => {
                        def.purge = QueuePurge { number: def.purge.number + 1, before }
                    }
                    steering => def.control.steer(steering, &mut def.pause)?,
                }
                dirty.insert(RowKey::Subscription(stream.id, def.id));
                self.set_subscription(stream.id, def);
            }
            (_, stream) => {
                let mut def = StreamDef::clone(&*stream.ok_or(Refusal::StreamDeleted)?);
                match steering {
                    Steering::PurgeStream(id, trims, bounds) if id == def.id => {
                        def.note_purge(trims, bounds)
                    }
                    Steering::PlaceKeys(new) => {
                        self.check_placement(&def, new)?;
                        def.keys = def.keys.with(new);
                    }
                    Steering::ResetKeys(ends) => {
                        (def.keys, def.moved_keys_end) = (KeyPlacement::default(), ends)
                    }
                    Steering::Mirror(groups, subscriptions) => {
                        let replica = def
                            .replica
                            .as_mut()
                            .ok_or_else(|| Refusal::promoted(&def.name.name))?;
                        let old = std::mem::replace(&mut replica.mirrored, (groups, subscriptions));
                        for name in
                            old.0.iter().filter(|it| replica.mirrored.0.binary_search(it).is_err())
                        {
                            let _ = self.delete_group(def.id, name, dirty);
                        }
                        for name in
                            old.1.iter().filter(|it| replica.mirrored.1.binary_search(it).is_err())
                        {
                            let _ = self.delete_subscription(def.id, name, dirty);
                        }
                    }
                    Steering::Promote(at) => {
                        let not_a_replica = || {
                            Refusal::Invalid(format!(
                                "stream '{}' is not a replica; promote it at the site that it is replicated to",
                                def.name
                            ))
                        };
                        def.replica
                            .as_mut()
                            .ok_or_else(not_a_replica)?
                            .promoted_at
                            .get_or_insert(at);
                    }
                    steering => def.control.steer(steering, &mut def.pause)?,
                }
                dirty.insert(RowKey::Stream(def.id));
                self.set_stream(def);
            }
        }
        Ok(Reply::Done)
    }
}
