//! The membership of a Kafka consumer group, by Kafka's classic protocol.
//!
//! Members join, one of them deals the partitions, and all fetch their shares. Any change starts that round again:
//!
//! ```text
//! Stable ── a member comes, goes or changes ──▶ Gathering ── all have joined ──▶ Dealing ── the leader syncs ──▶ Stable
//! ```

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Answers, Call, CallReply, CallResult, Description, Fault, Identity, Join, MemberView, Phase,
    Share, Ticket,
};
use crate::Name;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Member {
    pub join: Join,
    pub share: Share,
    #[serde(skip)]
    pub heard_ms: u64,
    /// Its join while the group gathers, or its sync while the leader deals.
    #[serde(skip)]
    pub waiting: Option<Ticket>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct ClassicGroup {
    pub phase: Phase,
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
    pub members: BTreeMap<String, Member>,
    /// Ids that have been given out and not used yet, each with its end.
    #[serde(skip)]
    pub promised: BTreeMap<String, u64>,
    /// Until when the phase waits.
    #[serde(skip)]
    pub deadline_ms: u64,
    /// Until when a group that was empty waits for more members.
    #[serde(skip)]
    pub open_until_ms: u64,
    #[serde(skip)]
    pub now_ms: u64,
    #[serde(skip)]
    pub has_changed: bool,
}

impl ClassicGroup {
    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    /// The joins and syncs that were waiting are lost, so a round that was under way starts again.
    pub fn resume(&mut self, now_ms: u64) {
        self.members.values_mut().for_each(|it| it.heard_ms = now_ms);
        (self.now_ms, self.deadline_ms) = (now_ms, now_ms + self.patience_ms());
        if self.phase == Phase::Dealing {
            self.phase = Phase::Gathering;
        }
    }

    /// Whether it is as good as new.
    pub fn is_blank(&self) -> bool {
        self.members.is_empty() && self.promised.is_empty()
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.members.values().map(|it| it.join.bytes() + it.share.bytes()).sum::<usize>()
            + 512 * self.promised.len()
    }

    pub fn handle(&mut self, now_ms: u64, ticket: Ticket, call: Call, out: &mut Answers) {
        self.now_ms = now_ms;
        let call_result = match call {
            Call::Join(join) => self.join(*join, ticket, out).transpose(),
            Call::Sync { who, generation, protocol, shares } => {
                self.sync((&who, generation), &protocol, shares, ticket, out).transpose()
            }
            Call::Heartbeat(who, generation) => Some(self.hear(&who, generation, Phase::Gathering)),
            // A consumer that picks its own partitions may commit, unless the group deals them.
            Call::MayCommit(who, ..0) if who.member.is_empty() && self.members.is_empty() => {
                Some(Ok(CallReply::Done))
            }
            Call::MayCommit(who, generation) => Some(self.hear(&who, generation, Phase::Dealing)),
            Call::Leave(who) => Some(self.leave(&who, out)),
            Call::Beat(_) | Call::Interests(_) => Some(Err(Fault::UnknownMember)),
            Call::Describe => Some(Ok(CallReply::Described(self.describe()))),
            Call::Rebalance => {
                if !self.members.is_empty() {
                    self.start_gathering(out);
                }
                Some(Ok(CallReply::Done))
            }
            Call::Dismiss => {
                self.remove(|_, _| true, out);
                Some(Ok(CallReply::Done))
            }
        };
        out.extend(call_result.map(|call_result| (ticket, call_result)));
    }

    pub fn tick(&mut self, now_ms: u64, out: &mut Answers) {
        self.now_ms = now_ms;
        self.promised.retain(|_, end_ms| *end_ms > now_ms);
        let (overdue, leader) =
            ((now_ms >= self.deadline_ms).then_some(self.phase), self.leader.clone());
        let is_gone = |id: &str, it: &Member| {
            let is_late = match overdue {
                Some(Phase::Gathering) => it.join.who.instance.is_none(),
                Some(Phase::Dealing) => id == leader,
                _ => false,
            };
            it.waiting.is_none() && (is_late || now_ms >= it.heard_ms + it.join.session_ms)
        };
        self.remove(is_gone, out);
        self.finish_gathering(out);
    }

    pub fn holder_of(&self, instance: &str) -> Option<&String> {
        self.members
            .iter()
            .find(|(_, it)| it.join.who.instance.as_deref() == Some(instance))
            .map(|(id, _)| id)
    }

    pub fn member(&mut self, who: &Identity) -> Result<&mut Member, Fault> {
        let is_own = self
            .members
            .get(&who.member)
            .is_some_and(|it| who.instance.is_none() || it.join.who == *who);
        match who.instance.as_deref() {
            _ if is_own => self.members.get_mut(&who.member).ok_or(Fault::UnknownMember),
            Some(instance) if self.holder_of(instance).is_some() => Err(Fault::FencedInstance),
            _ => Err(Fault::UnknownMember),
        }
    }

    /// Renews a member's session. In the phase `busy`, it is told to join again.
    fn hear(&mut self, who: &Identity, generation: i32, busy: Phase) -> CallResult {
        let (now_ms, is_current) = (self.now_ms, generation == self.generation);
        let member = self.member(who)?;
        if !is_current {
            return Err(Fault::IllegalGeneration);
        }
        member.heard_ms = now_ms;
        if self.phase == busy { Err(Fault::Rebalancing) } else { Ok(CallReply::Done) }
    }

    fn sync(
        &mut self,
        (who, generation): (&Identity, i32),
        (protocol_type, protocol): &(Option<String>, Option<String>),
        mut shares: BTreeMap<String, Share>,
        ticket: Ticket,
        out: &mut Answers,
    ) -> Result<Option<CallReply>, Fault> {
        self.hear(who, generation, Phase::Gathering)?;
        let differs =
            |given: &Option<String>, own: &str| given.as_ref().is_some_and(|it| it != own);
        if differs(protocol_type, self.protocol_type()) || differs(protocol, &self.protocol) {
            return Err(Fault::InconsistentProtocol);
        }
        if self.phase == Phase::Stable {
            return Ok(self.members.get(&who.member).map(|it| it.dealt(&self.protocol)));
        }
        out.extend(
            self.member(who)?
                .waiting
                .replace(ticket)
                .map(|earlier| (earlier, Err(Fault::Rebalancing))),
        );
        if who.member == self.leader {
            (self.phase, self.has_changed) = (Phase::Stable, true);
            for (id, member) in &mut self.members {
                member.share = shares.remove(id).unwrap_or_default();
                out.extend(
                    member
                        .stop_waiting(self.now_ms)
                        .map(|ticket| (ticket, Ok(member.dealt(&self.protocol)))),
                );
            }
        }
        Ok(None)
    }

    /// An operator names a static member by its instance alone.
    fn leave(&mut self, who: &Identity, out: &mut Answers) -> CallResult {
        let id = match &who.instance {
            Some(instance) if who.member.is_empty() => {
                self.holder_of(instance).ok_or(Fault::UnknownMember)?.clone()
            }
            _ if self.promised.remove(&who.member).is_some() => return Ok(CallReply::Done),
            _ => self.member(who)?.join.who.member.clone(),
        };
        self.remove(|other, _| other == id, out);
        Ok(CallReply::Done)
    }

    fn remove(&mut self, is_gone: impl Fn(&str, &Member) -> bool, out: &mut Answers) {
        let before = self.members.len();
        let tickets =
            self.members.extract_if(.., |id, it| is_gone(id, it)).filter_map(|(_, it)| it.waiting);
        out.extend(tickets.map(|ticket| (ticket, Err(Fault::UnknownMember))));
        if self.members.len() < before {
            self.has_changed = true;
            self.start_gathering(out);
            self.finish_gathering(out);
        }
    }

    fn protocol_type(&self) -> &str {
        self.members.values().next().map_or("", |it| &it.join.protocol_type)
    }

    /// The partitions of `stream` that have been dealt to members with that client id and host.
    pub fn partitions_of(&self, client: &(String, String), stream: &Name) -> Vec<u32> {
        let members = self.members.values().filter(|it| it.join.client == *client);
        let shares = members.flat_map(|it| &it.share.partitions).filter(|(of, _)| of == stream);
        shares.flat_map(|(_, partitions)| partitions.iter().copied()).collect()
    }

    pub fn describe(&self) -> Description {
        let (protocol_type, protocol) = (self.protocol_type().to_owned(), self.protocol.clone());
        let (kind, epoch) = (super::Protocol::Classic, self.generation);
        Description {
            kind,
            epoch,
            phase: self.phase,
            protocol_type,
            protocol,
            members: self.views(),
        }
    }

    pub fn views(&self) -> Vec<MemberView> {
        let view = |it: &Member| MemberView {
            who: it.join.who.clone(),
            client: it.join.client.clone(),
            streams: it.join.streams.clone(),
            metadata: it.join.metadata(&self.protocol).cloned().unwrap_or_default(),
            share: it.share.clone(),
            remaining_ms: (it.heard_ms + it.join.session_ms).saturating_sub(self.now_ms),
            epoch: self.generation,
            ..MemberView::default()
        };
        self.members.values().map(view).collect()
    }
}

impl Member {
    pub fn stop_waiting(&mut self, now_ms: u64) -> Option<Ticket> {
        self.waiting.take().inspect(|_| self.heard_ms = now_ms)
    }

    fn dealt(&self, protocol: &str) -> CallReply {
        CallReply::Dealt {
            protocol_type: self.join.protocol_type.clone(),
            protocol: protocol.to_owned(),
            share: self.share.clone(),
        }
    }
}
