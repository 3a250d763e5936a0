//! The coordinator of those of a tenant's Kafka groups whose members one data shard stores. It runs
//! where that shard is led, and answers for a change only once that is stored.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use mq_model::{
    Command, Name, Reply, SavedGroup, ShardId, TenantId,
    coordination::{Answers, Call, CallResult, Coordinator, Description, Fault, Ticket},
    limits,
    transaction::CoordinatorKey,
};
use mq_store::StoreError;
use tokio::time::Instant;

use crate::{
    core::{Answer, Core},
    supervision::{Address, Alarm, Behavior, Permit},
};

/// How often sessions and deadlines are looked at, while there is a member.
const TICK: Duration = Duration::from_millis(200);
/// The most memory that all members' metadata and assignments may take.
const MEMBERS_BYTES: usize = 24 * limits::MIB as usize;

pub(crate) type Charge = (TenantId, ShardId);

pub(crate) enum CoordinatorMessage {
    Call(Name, Call, Answer<CallResult>),
    List(Answer<BTreeMap<Name, Description>>),
    /// The groups in which a client has partitions of a stream, and those partitions.
    Readers(Name, (String, String), Answer<Vec<(Name, Vec<u32>)>>),
    Tick,
    /// A group's save with that version is over, and whether it is stored.
    Saved(Name, u64, bool),
}

#[derive(Default)]
struct Group {
    members: Coordinator,
    /// Of what is stored, if anything is.
    version: Option<u64>,
    /// One save is under way at a time, and the changes that come meanwhile share the next.
    saving: Option<Save>,
    has_changed: bool,
    /// They wait for the next save, or for the one under way if nothing has changed since.
    answers: Answers,
}

struct Save {
    version: u64,
    has_members: bool,
    answers: Answers,
}

pub(crate) struct CoordinatorActor {
    core: Arc<Core>,
    myself: Address<Self>,
    started: Instant,
    charge: Charge,
    leader_term: Option<u64>,
    groups: BTreeMap<Name, Group>,
    /// Those that may have something to save or to answer.
    touched: BTreeSet<Name>,
    /// The memory that members take: exact after a tick, and an overestimate between ticks.
    bytes: usize,
    waiting: HashMap<Ticket, (Name, Answer<CallResult>)>,
    last_ticket: Ticket,
    alarm: Option<Alarm>,
}

impl Behavior for CoordinatorActor {
    type Message = (Charge, CoordinatorMessage);

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        let (charge, groups, touched, waiting) = Default::default();
        Self {
            core,
            myself,
            started: Instant::now(),
            charge,
            leader_term: None,
            groups,
            touched,
            bytes: 0,
            waiting,
            last_ticket: 0,
            alarm: None,
        }
    }

    async fn handle(&mut self, (charge, message): Self::Message, _: Permit) {
        let (leader_term, now_ms) = (self.core.leader_term(charge.1), self.now_ms());
        if std::mem::replace(&mut self.leader_term, leader_term) != leader_term {
            // Another node may have coordinated these groups since.
            (self.charge, self.groups, self.waiting) = (charge, BTreeMap::new(), HashMap::new());
            self.load(None);
        }
        let is_elsewhere =
            || StoreError::Cluster("the group's coordinator has moved; retry".into()).into();
        match message {
            CoordinatorMessage::Call(.., answer) if leader_term.is_none() => {
                drop(answer.send(Err(is_elsewhere())))
            }
            CoordinatorMessage::List(answer) if leader_term.is_none() => {
                drop(answer.send(Err(is_elsewhere())))
            }
            CoordinatorMessage::Readers(.., answer) if leader_term.is_none() => {
                drop(answer.send(Err(is_elsewhere())))
            }
            CoordinatorMessage::Call(_, call, answer)
                if call.bytes() > room_for(&call).saturating_sub(self.bytes) =>
            {
                drop(answer.send(Ok(Err(Fault::Full))));
            }
            CoordinatorMessage::Call(name, call, answer) => {
                (self.bytes, self.last_ticket) = (self.bytes + call.bytes(), self.last_ticket + 1);
                self.waiting.insert(self.last_ticket, (name.clone(), answer));
                let group = self.groups.entry(name.clone()).or_default();
                group.members.handle(now_ms, self.last_ticket, call, &mut group.answers);
                self.touched.insert(name);
            }
            CoordinatorMessage::List(answer) => {
                let used = self.groups.iter().filter(|(_, it)| !it.members.is_blank());
                drop(answer.send(Ok(
                    used.map(|(name, it)| (name.clone(), it.members.describe())).collect(),
                )));
            }
            CoordinatorMessage::Readers(stream, client, answer) => {
                let all = self
                    .groups
                    .iter()
                    .map(|(name, it)| (name.clone(), it.members.partitions_of(&client, &stream)));
                drop(
                    answer.send(Ok(all.filter(|(_, partitions)| !partitions.is_empty()).collect())),
                );
            }
            CoordinatorMessage::Tick => {
                self.groups.values_mut().for_each(|it| it.members.tick(now_ms, &mut it.answers));
                self.touched.extend(self.groups.keys().cloned());
                (self.bytes, self.alarm) =
                    (self.groups.values().map(|it| it.members.bytes()).sum(), None);
            }
            CoordinatorMessage::Saved(name, version, is_stored) => {
                self.end_save(name, version, is_stored)
            }
        }
    }

    fn flush(&mut self) {
        for name in std::mem::take(&mut self.touched) {
            let Some(group) = self.groups.get_mut(&name) else { continue };
            group.has_changed |= group.members.take_changed();
            match (&mut group.saving, group.has_changed) {
                (Some(_), true) => {}
                (Some(save), false) => save.answers.append(&mut group.answers),
                (None, true) => self.begin_save(name),
                (None, false) => {
                    let answers = std::mem::take(&mut group.answers);
                    group.members.is_blank().then(|| self.groups.remove(&name));
                    self.answer(answers);
                }
            }
        }
        if !self.groups.is_empty() && self.alarm.is_none() {
            let tick = (self.charge, CoordinatorMessage::Tick);
            self.alarm = Some(self.myself.alarm(Vec::new(), Instant::now() + TICK, tick));
        }
    }
}

impl CoordinatorActor {
    fn now_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    /// Reads all stored groups, or `only` one.
    fn load(&mut self, only: Option<&Name>) {
        let (now_ms, (tenant, shard)) = (self.now_ms(), self.charge);
        let Some(shard) = self.core.store.shard(shard).ok().filter(|_| self.leader_term.is_some())
        else {
            return;
        };
        let saved = Vec::from_iter(shard.applied().state.saved_groups(tenant).cloned());
        for SavedGroup { name, version, members } in saved {
            if only.is_none_or(|it| *it == name) {
                let members = Coordinator::restore(&members, now_ms);
                self.groups
                    .insert(name, Group { members, version: Some(version), ..Group::default() });
            }
        }
    }

    fn answer(&mut self, answers: Answers) {
        for (ticket, call_result) in answers {
            self.waiting.remove(&ticket).map(|(_, answer)| answer.send(Ok(call_result)));
        }
    }

    fn begin_save(&mut self, name: Name) {
        let (charge, version, myself) = (self.charge, fastrand::u64(..), self.myself.clone());
        let Some(group) = self.groups.get_mut(&name) else { return };
        let saved =
            group.members.save().map(|members| SavedGroup { name: name.clone(), version, members });
        let answers = std::mem::take(&mut group.answers);
        group.saving = Some(Save { version, has_members: saved.is_some(), answers });
        group.has_changed = false;
        let key = CoordinatorKey::of(charge.0, name.as_str());
        let reply = self
            .core
            .propose(charge.1, Command::SaveGroup { key, replaces: group.version, group: saved });
        tokio::spawn(async move {
            let is_stored = reply.await == Ok(Reply::Done);
            myself.tell((charge, CoordinatorMessage::Saved(name, version, is_stored)));
        });
    }

    fn end_save(&mut self, name: Name, version: u64, is_stored: bool) {
        let Some(group) = self.groups.get_mut(&name) else { return };
        let Some(save) = group.saving.take_if(|it| it.version == version) else { return };
        if is_stored {
            group.version = save.has_members.then_some(version);
            self.answer(save.answers);
        } else {
            // Its members ask again, and find it as it is stored.
            self.groups.remove(&name);
            self.waiting.retain(|_, (of, _)| *of != name);
            self.load(Some(&name));
        }
        self.touched.insert(name);
    }
}

/// Those who are members already go on when no more may join.
fn room_for(call: &Call) -> usize {
    match call {
        Call::Beat(beat) if beat.epoch > 0 => 2 * MEMBERS_BYTES,
        _ => MEMBERS_BYTES,
    }
}
