//! Joining, and the gathering of all members for a new generation.

use super::{
    Answers, CallReply, Fault, Join, Joined, Phase, Share, Ticket,
    classic::{ClassicGroup, Member},
};
use crate::limits;

impl ClassicGroup {
    /// Gives `None` if the answer comes when the group has gathered.
    pub(super) fn join(
        &mut self,
        mut join: Join,
        ticket: Ticket,
        out: &mut Answers,
    ) -> Result<Option<CallReply>, Fault> {
        let is_new = join.who.member.is_empty();
        // The member whose place it takes: itself, or its instance before a restart.
        let former = match &join.who.instance {
            Some(instance) if is_new => self.holder_of(instance).cloned(),
            None if is_new || self.promised.contains_key(&join.who.member) => None,
            _ => {
                join.who = self.member(&join.who)?.join.who.clone();
                Some(join.who.member.clone())
            }
        };
        self.check_protocols(&join, former.as_ref())?;
        if former.is_none() && self.members.len() >= limits::GROUP_MEMBERS {
            return Err(Fault::Full);
        }
        if is_new {
            join.who.member.clone_from(&join.fresh_id);
        }
        if is_new && join.who.instance.is_none() && join.confirms_id {
            self.promised.insert(join.fresh_id.clone(), self.now_ms + join.session_ms);
            return Err(Fault::IdRequired(join.fresh_id));
        }
        self.promised.remove(&join.who.member);
        self.has_changed = true;
        // Members that start together get one assignment, so each newcomer prolongs the first wait.
        if former.is_none() && (self.members.is_empty() || self.now_ms < self.open_until_ms) {
            self.open_until_ms = self.now_ms + join.first_wait_ms;
        }

        let (id, old) =
            (join.who.member.clone(), former.as_ref().and_then(|id| self.members.remove(id)));
        let leads = former.as_ref() == Some(&self.leader);
        let goes_on = old.as_ref().is_some_and(|old| match self.phase {
            Phase::Stable if is_new => {
                old.join.streams == join.streams && join.metadata(&self.protocol).is_some()
            }
            Phase::Stable => old.join.protocols == join.protocols && !leads,
            Phase::Dealing => old.join.protocols == join.protocols && !is_new,
            _ => false,
        });
        let (share, earlier) = old.map_or((Share::default(), None), |old| (old.share, old.waiting));
        out.extend(
            earlier.map(|it| {
                (it, Err(if is_new { Fault::FencedInstance } else { Fault::Rebalancing }))
            }),
        );
        let (may_skip, former_leader) = (join.may_skip_dealing, self.leader.clone());
        if leads {
            self.leader.clone_from(&id);
        }
        let mut member = Member { join, share, heard_ms: self.now_ms, waiting: None };
        if goes_on {
            self.members.insert(id.clone(), member);
            let mut joined = self.joined(&id);
            match (leads && is_new, may_skip) {
                (true, true) => joined.skips_dealing = true,
                // So it takes itself for a follower, and does not deal again.
                (true, false) => (joined.leader, joined.members) = (former_leader, Vec::new()),
                _ => {}
            }
            return Ok(Some(CallReply::Joined(joined)));
        }
        self.start_gathering(out);
        self.deadline_ms = self
            .deadline_ms
            .max(self.now_ms + if self.members.is_empty() { member.join.rebalance_ms } else { 0 });
        member.waiting = Some(ticket);
        self.members.insert(id, member);
        self.finish_gathering(out);
        Ok(None)
    }

    fn check_protocols(&self, join: &Join, former: Option<&String>) -> Result<(), Fault> {
        let others =
            || self.members.iter().filter(|(id, _)| Some(*id) != former).map(|(_, it)| &it.join);
        let fits = |name| {
            others().all(|it| it.protocol_type == join.protocol_type && it.metadata(name).is_some())
        };
        let agrees =
            !join.protocol_type.is_empty() && join.protocols.iter().any(|(name, _)| fits(name));
        agrees.then_some(()).ok_or(Fault::InconsistentProtocol)
    }

    pub(super) fn patience_ms(&self) -> u64 {
        self.members.values().map(|it| it.join.rebalance_ms).max().unwrap_or(0)
    }

    pub(super) fn start_gathering(&mut self, out: &mut Answers) {
        if self.phase != Phase::Gathering {
            let syncs = self.members.values_mut().filter_map(|it| it.stop_waiting(self.now_ms));
            out.extend(syncs.map(|ticket| (ticket, Err(Fault::Rebalancing))));
            (self.phase, self.deadline_ms) = (Phase::Gathering, self.now_ms + self.patience_ms());
            self.has_changed = true;
        }
    }

    /// A static member that is late keeps its place, and is dealt a share.
    pub(super) fn finish_gathering(&mut self, out: &mut Answers) {
        let is_overdue = self.now_ms >= self.deadline_ms;
        let is_awaited =
            |it: &Member| it.waiting.is_none() && !(is_overdue && it.join.who.instance.is_some());
        if self.members.is_empty() {
            self.phase = Phase::Empty;
        }
        let is_open = self.now_ms < self.open_until_ms && !is_overdue;
        if self.phase != Phase::Gathering || is_open || self.members.values().any(is_awaited) {
            return;
        }
        let present: Vec<_> = self
            .members
            .iter()
            .filter(|(_, it)| it.waiting.is_some())
            .map(|(id, _)| id.clone())
            .collect();
        let Some(leader) = present.iter().find(|id| **id == self.leader).or(present.first()) else {
            return;
        };
        (self.leader, self.protocol) = (leader.clone(), self.vote());
        self.generation = self.generation % i32::MAX + 1;
        (self.open_until_ms, self.has_changed) = (0, true);
        (self.phase, self.deadline_ms) = (Phase::Dealing, self.now_ms + self.patience_ms());
        for id in present {
            let ticket = self.members.get_mut(&id).and_then(|it| it.stop_waiting(self.now_ms));
            out.extend(ticket.map(|ticket| (ticket, Ok(CallReply::Joined(self.joined(&id))))));
        }
    }

    /// Of the protocols that all have, the one that most of them prefer.
    fn vote(&self) -> String {
        let joins = || self.members.values().map(|it| &it.join);
        let offered = joins().take(1).flat_map(|it| &it.protocols).map(|(name, _)| name);
        let common: Vec<_> =
            offered.filter(|name| joins().all(|it| it.metadata(name).is_some())).collect();
        let votes: Vec<_> = joins()
            .filter_map(|it| {
                it.protocols.iter().map(|(name, _)| name).find(|name| common.contains(name))
            })
            .collect();
        let winner =
            common.iter().rev().max_by_key(|name| votes.iter().filter(|vote| vote == name).count());
        winner.map(|name| name.to_string()).unwrap_or_default()
    }

    fn joined(&self, id: &str) -> Joined {
        Joined {
            member: id.to_owned(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            members: if id == self.leader { self.views() } else { Vec::new() },
            skips_dealing: false,
        }
    }
}
