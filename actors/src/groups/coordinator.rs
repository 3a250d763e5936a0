//! The coordinator of a tenant's Kafka groups. In a cluster it runs where the catalog is led.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use mq_model::{
    Name, ShardId,
    coordination::{Answers, Call, CallResult, Coordinator, Description, Fault, Ticket},
    limits,
};
use tokio::time::Instant;

use crate::{
    core::{Answer, Core},
    supervision::{Address, Alarm, Behavior, Permit},
};

/// How often sessions and deadlines are looked at, while there is a member.
const TICK: Duration = Duration::from_millis(200);
/// The most memory that all members' metadata and assignments may take.
const MEMBERS_BYTES: usize = 24 * limits::MIB as usize;

pub(crate) enum CoordinatorMessage {
    Call(Name, Call, Answer<CallResult>),
    List(Answer<BTreeMap<Name, Description>>),
    /// The groups in which a client has partitions of a stream, and those partitions.
    Readers(Name, (String, String), Answer<Vec<(Name, Vec<u32>)>>),
    Tick,
}

pub(crate) struct CoordinatorActor {
    core: Arc<Core>,
    myself: Address<Self>,
    started: Instant,
    leader_term: Option<u64>,
    groups: BTreeMap<Name, Coordinator>,
    /// The memory that members take: exact after a tick, and an overestimate between ticks.
    bytes: usize,
    waiting: HashMap<Ticket, Answer<CallResult>>,
    last_ticket: Ticket,
    alarm: Option<Alarm>,
}

impl Behavior for CoordinatorActor {
    type Message = CoordinatorMessage;

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        let (groups, waiting) = Default::default();
        Self {
            core,
            myself,
            started: Instant::now(),
            leader_term: None,
            groups,
            bytes: 0,
            waiting,
            last_ticket: 0,
            alarm: None,
        }
    }

    async fn handle(&mut self, message: CoordinatorMessage, _: Permit) {
        let leader_term = self.core.leader_term(ShardId::CATALOG);
        if std::mem::replace(&mut self.leader_term, leader_term) != leader_term {
            // Leadership has changed, so another node may have coordinated these groups since.
            (self.groups, self.waiting) = Default::default();
        }
        let (now_ms, mut out) = (self.started.elapsed().as_millis() as u64, Answers::new());
        match message {
            CoordinatorMessage::Call(_, call, answer)
                if call.bytes() > MEMBERS_BYTES.saturating_sub(self.bytes) =>
            {
                drop(answer.send(Ok(Err(Fault::Full))));
            }
            CoordinatorMessage::Call(name, call, answer) => {
                (self.bytes, self.last_ticket) = (self.bytes + call.bytes(), self.last_ticket + 1);
                self.waiting.insert(self.last_ticket, answer);
                let group = self.groups.entry(name.clone()).or_default();
                group.handle(now_ms, self.last_ticket, call, &mut out);
                group.is_blank().then(|| self.groups.remove(&name));
            }
            CoordinatorMessage::List(answer) => {
                drop(answer.send(Ok(
                    self.groups.iter().map(|(name, it)| (name.clone(), it.describe())).collect(),
                )));
            }
            CoordinatorMessage::Readers(stream, client, answer) => {
                let all = self
                    .groups
                    .iter()
                    .map(|(name, it)| (name.clone(), it.partitions_of(&client, &stream)));
                drop(
                    answer.send(Ok(all.filter(|(_, partitions)| !partitions.is_empty()).collect())),
                );
            }
            CoordinatorMessage::Tick => {
                self.groups.values_mut().for_each(|group| group.tick(now_ms, &mut out));
                self.groups.retain(|_, group| !group.is_blank());
                (self.bytes, self.alarm) =
                    (self.groups.values().map(Coordinator::bytes).sum(), None);
            }
        }
        for (ticket, call_result) in out {
            self.waiting.remove(&ticket).map(|answer| answer.send(Ok(call_result)));
        }
        if self.bytes > 0 && self.alarm.is_none() {
            self.alarm = Some(self.myself.alarm(
                Vec::new(),
                Instant::now() + TICK,
                CoordinatorMessage::Tick,
            ));
        }
    }
}
