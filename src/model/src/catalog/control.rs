//! What the control bus changes. It is kept in each definition, and carried to the data shards
//! like any other change, so a purge that a crash interrupts is finished.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Catalog, FlowDef, FlowKind, Role, StreamDef, SubscriptionDef, TestResult};
use crate::{Name, Offset, Refusal, Reply, RowKey, StreamId, StreamName, Timestamp, Trim};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Control {
    pub is_paused: bool,
    /// Records a second.
    pub per_second: Option<u32>,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Steering {
    Pause(bool),
    Throttle(Option<u32>),
    PurgeStream(StreamId, Vec<Trim>),
    PurgeQueue(StreamId, Vec<(Offset, Offset)>),
    CancelReplay,
    /// Makes a replica writable.
    Promote(Timestamp),
    TurnProbe(TestResult),
}

impl Control {
    fn steer(&mut self, steering: Steering) -> Result<(), Refusal> {
        match steering {
            Steering::Pause(is_paused) => self.is_paused = is_paused,
            Steering::Throttle(per_second) => self.per_second = per_second,
            _ => {
                return Err(Refusal::Invalid(
                    "the target was replaced meanwhile, or does not take this command".into(),
                ));
            }
        }
        Ok(())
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
                    (_, steering) => def.control.steer(steering)?,
                }
                dirty.insert(RowKey::FlowDef(def.id));
                self.set_flow(def);
            }
            (Subject::Group(_, name), Some(stream)) => {
                let mut def = self.group(stream.id, name)?.clone();
                def.control.steer(steering)?;
                dirty.insert(RowKey::Group(stream.id, def.id));
                self.set_group(stream.id, def);
            }
            (Subject::Subscription(_, name), Some(stream)) => {
                let mut def = SubscriptionDef::clone(self.subscription(stream.id, name)?);
                match steering {
                    Steering::PurgeQueue(id, before) if id == stream.id => {
                        def.purge = QueuePurge { number: def.purge.number + 1, before }
                    }
                    steering => def.control.steer(steering)?,
                }
                dirty.insert(RowKey::Subscription(stream.id, def.id));
                self.set_subscription(stream.id, def);
            }
            (_, stream) => {
                let mut def = StreamDef::clone(&*stream.ok_or(Refusal::StreamDeleted)?);
                match steering {
                    Steering::PurgeStream(id, trims) if id == def.id => def.purged = trims,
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
                    steering => def.control.steer(steering)?,
                }
                dirty.insert(RowKey::Stream(def.id));
                self.set_stream(def);
            }
        }
        Ok(Reply::Done)
    }
}
