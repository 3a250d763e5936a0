//! A group whose coordinator assigns the partitions: Kafka's consumer protocol, and its share groups.
//!
//! Members only send heartbeats. Any change raises the group's epoch and gives each a new target. A
//! consumer first gives up what is not in its target, and gets a partition once no other has it.
//! In a share group every member has all partitions.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Assigned, Assignor, Beat, Call, CallReply, CallResult, Description, Fault, Identity, Interests,
    MemberView, Phase, Protocol, Share, TopicId, TopicPartitions, assignors::Readers,
};
use crate::{Name, limits};

/// Kafka's default.
const SESSION_MS: u64 = 45_000;
const JOINS: i32 = 0;
const LEAVES: i32 = -1;
/// A static member that will be back.
const RESTARTS: i32 = -2;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Member {
    instance: Option<String>,
    client: (String, String),
    interests: Interests,
    streams: BTreeMap<TopicId, (Name, u32)>,
    epoch: i32,
    previous_epoch: i32,
    /// Since this epoch it has lost no partition, so its commits since then are good.
    least_epoch: i32,
    target: TopicPartitions,
    assigned: TopicPartitions,
    /// It has been told to give these up, and has not said yet that it has.
    revoking: TopicPartitions,
    #[serde(skip)]
    heard_ms: u64,
    #[serde(skip)]
    revoked_ms: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct HeartbeatGroup {
    is_share: bool,
    epoch: i32,
    assignor: Assignor,
    members: BTreeMap<String, Member>,
    #[serde(skip)]
    now_ms: u64,
    #[serde(skip)]
    pub has_changed: bool,
}

impl HeartbeatGroup {
    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn resume(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        self.members.values_mut().for_each(|it| (it.heard_ms, it.revoked_ms) = (now_ms, now_ms));
    }

    pub fn bytes(&self) -> usize {
        let bytes = |it: &Member| {
            let partitions = it.target.len() + it.assigned.len() + it.revoking.len();
            it.client.0.len() + Beat::bytes_of(&it.interests, &it.streams) + 32 * partitions
        };
        self.members.values().map(bytes).sum()
    }

    pub fn handle(&mut self, now_ms: u64, call: Call) -> CallResult {
        self.now_ms = now_ms;
        match call {
            Call::Beat(beat) => return self.beat(*beat).map(CallReply::Assigned),
            Call::Describe => return Ok(CallReply::Described(self.describe())),
            Call::Interests(id) => {
                let member = self.members.get(&id).ok_or(Fault::UnknownMember)?;
                return Ok(CallReply::Interests(member.interests.clone()));
            }
            Call::MayCommit(..) if self.is_share => return Err(Fault::OtherProtocol),
            Call::MayCommit(who, epoch) => {
                let member = self.member(&who)?;
                if !(member.least_epoch..=member.epoch).contains(&epoch) {
                    return Err(Fault::StaleEpoch);
                }
            }
            Call::Leave(who) => {
                let id = match who.member.is_empty() {
                    true => self.holder_of(&who.instance).ok_or(Fault::UnknownMember)?,
                    false => self.member(&who).map(|_| who.member)?,
                };
                self.remove(|other, _| other == id);
            }
            Call::Dismiss if !self.is_share => self.remove(|_, _| true),
            // Each heartbeat says anew what its member may have.
            Call::Dismiss | Call::Rebalance => {}
            Call::Join(_) | Call::Sync { .. } | Call::Heartbeat(..) => {
                return Err(Fault::UnknownMember);
            }
        }
        Ok(CallReply::Done)
    }

    pub fn tick(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        self.remove(|_, it| {
            let revoke_by_ms = it.revoked_ms + it.interests.rebalance_ms;
            now_ms >= it.heard_ms + SESSION_MS || !it.revoking.is_empty() && now_ms >= revoke_by_ms
        });
    }

    fn holder_of(&self, instance: &Option<String>) -> Option<String> {
        let found =
            self.members.iter().find(|(_, it)| instance.is_some() && it.instance == *instance);
        found.map(|(id, _)| id.clone())
    }

    fn member(&mut self, who: &Identity) -> Result<&mut Member, Fault> {
        let is_own = |it: &Member| who.instance.is_none() || it.instance == who.instance;
        if !self.members.get(&who.member).is_some_and(is_own) {
            return Err(self
                .holder_of(&who.instance)
                .map_or(Fault::UnknownMember, |_| Fault::FencedInstance));
        }
        self.members.get_mut(&who.member).ok_or(Fault::UnknownMember)
    }

    fn remove(&mut self, is_gone: impl Fn(&str, &Member) -> bool) {
        if self.members.extract_if(.., |id, it| is_gone(id, it)).count() > 0 {
            self.reassign();
        }
    }

    /// Says whether that changes the group.
    fn join(&mut self, who: &Identity, is_share: bool) -> Result<bool, Fault> {
        let holder = self.holder_of(&who.instance).filter(|it| *it != who.member);
        if holder.as_ref().is_some_and(|it| self.members[it].epoch != RESTARTS) {
            return Err(Fault::UnreleasedInstance);
        }
        let old = self.members.remove(holder.as_ref().unwrap_or(&who.member));
        if old.is_none() && self.members.len() >= limits::GROUP_MEMBERS {
            return Err(Fault::Full);
        }
        let (is_new, old) = (old.is_none(), old.unwrap_or_default());
        // It has nothing now, and gets its target again unless another has come to hold some of that.
        let (assigned, revoking) = Default::default();
        let instance = who.instance.clone();
        let member =
            Member { instance, epoch: JOINS, least_epoch: JOINS, assigned, revoking, ..old };
        let replaced = self.members.insert(who.member.clone(), member);
        (self.is_share, self.has_changed) = (is_share, true);
        Ok(is_new || replaced.is_some())
    }

    fn beat(&mut self, beat: Beat) -> Result<Assigned, Fault> {
        let Beat { who, epoch, is_share, client, interests, streams, owned } = beat;
        if self.has_members() && self.is_share != is_share {
            return Err(Fault::OtherProtocol);
        }
        let is_new = epoch == JOINS && self.join(&who, is_share)?;
        let (now_ms, member) = (self.now_ms, self.member(&who)?);
        // If an answer was lost, it comes with the epoch before.
        let has_missed_one = epoch == member.previous_epoch
            && member.epoch > JOINS
            && (is_share || owned.as_ref().is_some_and(|it| it.is_subset(&member.assigned)));
        match epoch {
            RESTARTS if who.instance.is_some() => {
                (member.epoch, member.heard_ms) = (RESTARTS, now_ms);
                member.revoking.clear();
                self.has_changed = true;
                return Ok(Assigned { epoch, ..Assigned::default() });
            }
            LEAVES | RESTARTS => {
                self.remove(|id, _| id == who.member);
                return Ok(Assigned { epoch, ..Assigned::default() });
            }
            _ if epoch == member.epoch || has_missed_one => member.heard_ms = now_ms,
            _ => return Err(Fault::FencedEpoch),
        }
        let is_same = member.streams == streams && member.interests.assignor == interests.assignor;
        let is_behind = epoch == JOINS
            || epoch != member.epoch
            || owned.as_ref().is_some_and(|it| *it != member.assigned);
        let has_news = member.interests != interests || member.client != client;
        (member.client, member.interests, member.streams) = (client, interests, streams);
        self.has_changed |= has_news;
        if is_new || !is_same {
            self.reassign();
        }
        let has_moved = self.reconcile(&who.member, owned.as_ref());
        let member = &self.members[&who.member];
        Ok(Assigned {
            epoch: member.epoch,
            partitions: (has_moved || is_behind).then(|| member.assigned.clone()),
            is_settled: self.is_settled(member),
        })
    }

    fn is_settled(&self, member: &Member) -> bool {
        member.epoch == RESTARTS
            || member.epoch == self.epoch
                && member.assigned == member.target
                && member.revoking.is_empty()
    }

    fn reassign(&mut self) {
        (self.epoch, self.has_changed) = (self.epoch % i32::MAX + 1, true);
        let mut members = Vec::from_iter(self.members.iter_mut());
        // A static member keeps its place in the order, whatever id it comes back with.
        members.sort_by(|first, second| {
            (&first.1.instance, first.0).cmp(&(&second.1.instance, second.0))
        });
        let mut members = Vec::from_iter(members.into_iter().map(|(_, it)| it));
        let mut topics = Readers::new();
        for (index, member) in members.iter_mut().enumerate() {
            if self.is_share {
                let all = member
                    .streams
                    .iter()
                    .flat_map(|(id, (_, count))| (0..*count).map(|it| (*id, it)));
                member.target = all.collect();
                continue;
            }
            for (id, (_, count)) in member.streams.iter().filter(|(_, (_, count))| *count > 0) {
                let (most, readers) = topics.entry(*id).or_default();
                *most = (*most).max(*count);
                readers.push(index);
            }
        }
        if self.is_share {
            return;
        }
        let votes =
            |assignor| members.iter().filter(|it| it.interests.assignor == Some(assignor)).count();
        self.assignor = if votes(Assignor::Range) > votes(Assignor::Uniform) {
            Assignor::Range
        } else {
            Assignor::Uniform
        };
        let targets =
            self.assignor.assign(&topics, &Vec::from_iter(members.iter().map(|it| &it.target)));
        members.into_iter().zip(targets).for_each(|(member, target)| member.target = target);
    }

    /// Takes a member one step towards its target, and says whether its partitions have changed.
    fn reconcile(&mut self, id: &str, owned: Option<&TopicPartitions>) -> bool {
        if self.members.get(id).is_none_or(|it| self.is_settled(it)) {
            return false;
        }
        let Some((id, mut member)) = self.members.remove_entry(id) else { return false };
        let has_revoked =
            !member.revoking.is_empty() && owned.is_some_and(|it| it.is_disjoint(&member.revoking));
        if has_revoked {
            member.revoking.clear();
            // Commits from before may be for those partitions, so their epoch must end.
            (member.least_epoch, self.has_changed) = (member.epoch + 1, true);
        }
        let mut has_moved = false;
        if self.is_share {
            has_moved = member.assigned != member.target;
            member.assigned.clone_from(&member.target);
        } else if member.revoking.is_empty() {
            member.revoking =
                member.assigned.extract_if(.., |it| !member.target.contains(it)).collect();
            (has_moved, member.revoked_ms) = (!member.revoking.is_empty(), self.now_ms);
        }
        if member.revoking.is_empty() {
            let mut free = &member.target - &member.assigned;
            for other in self.members.values() {
                free.retain(|it| !other.assigned.contains(it) && !other.revoking.contains(it));
            }
            has_moved |= !free.is_empty();
            member.assigned.extend(free);
            if member.epoch != self.epoch {
                member.previous_epoch = std::mem::replace(&mut member.epoch, self.epoch);
                self.has_changed = true;
            }
        }
        if member.least_epoch == JOINS {
            member.least_epoch = member.epoch;
        }
        // While it gives up more, it has to be able to commit those.
        member.least_epoch = member.least_epoch.min(member.epoch);
        self.has_changed |= has_moved;
        self.members.insert(id, member);
        has_moved
    }

    pub fn partitions_of(&self, client: &(String, String), stream: &Name) -> Vec<u32> {
        let members = self.members.values().filter(|it| it.client == *client && !self.is_share);
        let shares = members.flat_map(|it| it.by_name(&(&it.assigned | &it.revoking)));
        shares.filter(|(of, _)| of == stream).flat_map(|(_, partitions)| partitions).collect()
    }

    pub fn describe(&self) -> Description {
        let view = |(id, it): (&String, &Member)| MemberView {
            who: Identity { member: id.clone(), instance: it.instance.clone() },
            client: it.client.clone(),
            streams: BTreeSet::from_iter(it.streams.values().map(|(name, _)| name.clone())),
            share: Share { partitions: it.by_name(&it.assigned), ..Share::default() },
            remaining_ms: (it.heard_ms + SESSION_MS).saturating_sub(self.now_ms),
            epoch: it.epoch,
            interests: it.interests.clone(),
            target: it.by_name(&it.target),
            metadata: Default::default(),
        };
        let is_stable = self.is_share || self.members.values().all(|it| self.is_settled(it));
        Description {
            kind: if self.is_share { Protocol::Share } else { Protocol::Consumer },
            epoch: self.epoch,
            phase: if is_stable { Phase::Stable } else { Phase::Reconciling },
            protocol_type: if self.is_share { "share" } else { "consumer" }.to_owned(),
            protocol: if self.is_share { "simple" } else { self.assignor.as_str() }.to_owned(),
            members: self.members.iter().map(view).collect(),
        }
    }
}

impl Member {
    fn by_name(&self, partitions: &TopicPartitions) -> Vec<(Name, Vec<u32>)> {
        let of_stream = |(id, (name, _)): (&TopicId, &(Name, u32))| {
            let own = partitions.range((*id, 0)..=(*id, u32::MAX));
            (name.clone(), Vec::from_iter(own.map(|(_, number)| *number)))
        };
        self.streams.iter().map(of_stream).filter(|(_, all)| !all.is_empty()).collect()
    }
}
