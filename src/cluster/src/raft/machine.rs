//! A shard as openraft's state machine. The shard's checkpoint is its snapshot.

use std::{
    collections::BTreeMap,
    fmt, io,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use futures_util::{Stream, StreamExt};
use mq_model::{
    CatalogCommand, Command, LogIndex, NodeId, PartitionCommand, Reply, StorageCommand, Timestamp,
    limits::MIB,
};
use mq_store::{Image, Shard, faults};
use openraft::{
    EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::{LogId, Members, Place, Proposed, Types, decode, encode, log_id, place_of};
use crate::{proposer::Proposer, replies::Replies};

/// The most that is applied in one step. Readers are locked out during a step, and between steps a
/// backlog waits for the disk.
const STEP_BYTES: u64 = 2 * MIB;

/// A deliberate loss of records, by which the fault tests prove that their checker finds one. It
/// leaves out batches that may be refused or resent, since skipping those might lose nothing.
fn is_skipped_by_planted_bug(command: &Command) -> bool {
    matches!(command, Command::Partition(key, PartitionCommand::Append(batch))
        if batch.producer.is_none()
            && batch.expected_offsets.is_empty()
            && faults::strikes(format_args!("skip-records/{}", key.stream)))
}

/// The Raft state that is saved in the shard's checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Consensus {
    last: Option<Place>,
    members: (Option<Place>, Members),
    /// For each node, the sequence of its last applied proposal.
    sequences: BTreeMap<u64, u64>,
    as_of: u64,
}

impl Consensus {
    fn meta(&self) -> SnapshotMetaOf<Types> {
        let last_membership = match &self.members {
            (None, _) => StoredMembership::default(),
            (place, members) => StoredMembership::new(place.map(log_id), members.to_membership()),
        };
        SnapshotMeta { last_log_id: self.last.map(log_id), last_membership }
    }
}

/// How the rest of the node learns what has been applied.
#[derive(Default)]
pub struct Observer {
    /// Set when another node has changed a definition.
    pub has_foreign_change: AtomicBool,
    pub proposer: Arc<Proposer>,
    pub replies: Mutex<Replies>,
    /// The bytes that have been applied since someone last took this.
    pub applied_bytes: AtomicU64,
    pub applied: watch::Sender<u64>,
    /// The term of the last entry that has been applied.
    pub applied_term: AtomicU64,
    /// Notified after a catalog change that the actors must act on, a term's first entry, or a snapshot.
    pub redefined: Arc<Notify>,
    /// Notified when this replica may lack a segment file, as after a compaction or a snapshot.
    pub files_changed: Notify,
    /// When it began to apply the entries that it is at now.
    pub applying_since: Mutex<Option<Instant>>,
}

pub enum SnapshotData {
    /// A shard whose image is made only when it is sent, so it may be newer than openraft asked for.
    Of(Arc<Shard>),
    Received(Box<Image>),
}

impl SnapshotData {
    pub fn received(image: Image) -> io::Result<SnapshotOf<Types, Self>> {
        let consensus: Consensus = decode(image.consensus().map_or(&[], |it| it))?;
        Ok(Snapshot { meta: consensus.meta(), snapshot: Self::Received(Box::new(image)) })
    }
}

#[derive(Clone)]
pub struct Machine {
    shard: Arc<Shard>,
    me: NodeId,
    consensus: Consensus,
    observer: Arc<Observer>,
}

/// Entries that are applied together.
#[derive(Default)]
struct Step {
    commands: Vec<(Timestamp, Command)>,
    proposals: Vec<Taken>,
    bytes: u64,
}

struct Taken {
    origin: u64,
    sequence: u64,
    oldest: Option<u64>,
    /// Its index among the step's commands, unless it is outdated.
    place: Option<usize>,
}

impl Machine {
    pub fn new(shard: Arc<Shard>, me: NodeId, observer: &Arc<Observer>) -> io::Result<Self> {
        let (consensus, observer) = (Consensus::default(), Arc::clone(observer));
        let mut machine = Self { shard, me, consensus, observer };
        machine.load()?;
        Ok(machine)
    }

    fn load(&mut self) -> io::Result<()> {
        let applied = self.shard.applied();
        let (index, saved) = (applied.index.0, applied.state.consensus().cloned());
        drop(applied);
        self.consensus = match saved {
            Some(bytes) => decode(&bytes)?,
            None if index == 0 => Consensus::default(),
            // State from before the cluster was founded counts as a snapshot of term 0.
            None => {
                let members =
                    Members { voters: vec![[self.me.0].into()], nodes: [self.me.0].into() };
                Consensus {
                    last: Some((0, index)),
                    members: (Some((0, index)), members),
                    ..Consensus::default()
                }
            }
        };
        self.observer.applied_term.store(self.consensus.last.map_or(0, |(term, _)| term), SeqCst);
        self.observer.applied.send_replace(index);
        self.observer.replies.lock().restore(&self.consensus.sequences);
        Ok(())
    }

    pub fn last_applied(&self) -> Option<LogId> {
        self.consensus.last.map(log_id)
    }

    fn add(&mut self, step: &mut Step, proposed: Proposed) -> io::Result<()> {
        let (consensus, is_own) = (&mut self.consensus, proposed.origin == self.me.0);
        let last = consensus.sequences.get(&proposed.origin).copied().unwrap_or(0);
        step.bytes += proposed.bytes();
        // In format 1, only the group's own members could propose.
        let is_stranger =
            proposed.oldest.is_none() && !consensus.members.1.nodes.contains(&proposed.origin);
        if proposed.sequence <= last || proposed.after > last || is_stranger {
            return Ok(());
        }
        consensus.sequences.insert(proposed.origin, proposed.sequence);
        let is_current = proposed.as_of.is_none_or(|index| index >= consensus.as_of);
        consensus.as_of = consensus.as_of.max(proposed.as_of.unwrap_or(0));
        let mut place = None;
        if is_current {
            let command = Command::decode(&proposed.command, proposed.body).map_err(|_| {
                io::Error::other(
                    "the log has a command that this release does not know; upgrade this node",
                )
            })?;
            if !is_own
                && matches!(&command, Command::Catalog(it, _) if !matches!(it, CatalogCommand::Cluster(_)))
            {
                self.observer.has_foreign_change.store(true, SeqCst);
            }
            if is_own || !is_skipped_by_planted_bug(&command) {
                place = Some(step.commands.len());
                step.commands.push((proposed.time, command));
            }
        }
        let Proposed { origin, sequence, oldest, .. } = proposed;
        step.proposals.push(Taken { origin, sequence, oldest, place });
        Ok(())
    }

    async fn finish(&self, Step { commands, proposals, bytes }: Step) -> io::Result<()> {
        let (shard, observer, Some((term, index))) =
            (&self.shard, &self.observer, self.consensus.last)
        else {
            return Ok(());
        };
        *observer.applying_since.lock() = Some(Instant::now());
        faults::hold(fmt::from_fn(|to| write!(to, "stall-apply/{}", shard.id()))).await;
        while shard.keep_up() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let redefines = commands.iter().any(|(_, it)| match it {
            // A change to a router or tap concerns only its own actor, which is woken directly.
            Command::Catalog(CatalogCommand::PutFlow(new), _) => !new.role.only_follows(),
            other => matches!(other, Command::Catalog(..)),
        });
        let replaces = commands
            .iter()
            .any(|(_, it)| matches!(it, Command::Storage(_, StorageCommand::Replace(_))));
        let mut replies = shard
            .apply_committed(commands, bytes, (LogIndex(index), encode(&self.consensus)?))
            .map_err(io::Error::other)?;
        *observer.applying_since.lock() = None;
        let begins_term = observer.applied_term.swap(term, SeqCst) != term;
        observer.applied.send_replace(index);
        observer.applied_bytes.fetch_add(bytes, Relaxed);
        for Taken { origin, sequence, oldest, place } in proposals {
            let reply = place.map_or(Ok(Reply::Outdated), |place| {
                std::mem::replace(&mut replies[place], Ok(Reply::Done))
            });
            match oldest {
                _ if origin == self.me.0 => {
                    observer.proposer.complete(sequence, Some(reply.map_err(Into::into)))
                }
                Some(oldest) => observer.replies.lock().add(origin, (oldest, sequence), reply),
                None => {}
            }
        }
        (redefines || begins_term).then(|| observer.redefined.notify_one());
        replaces.then(|| observer.files_changed.notify_one());
        Ok(())
    }

    fn snapshot(&self) -> SnapshotOf<Types, SnapshotData> {
        Snapshot {
            meta: self.consensus.meta(),
            snapshot: SnapshotData::Of(Arc::clone(&self.shard)),
        }
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, SnapshotData>> {
        Ok(self.snapshot())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let meta = self.consensus.meta();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        let (mut step, mut responders) = (Step::default(), Vec::new());
        while let Some((entry, responder)) = entries.next().await.transpose()? {
            if step.bytes >= STEP_BYTES {
                self.finish(std::mem::take(&mut step)).await?;
                tokio::task::yield_now().await;
            }
            let place = place_of(&entry.log_id);
            let follows = |(term, index)| term <= place.0 && index + 1 == place.1;
            // openraft's test suite leaves gaps.
            debug_assert!(
                cfg!(test) || self.consensus.last.is_none_or(follows),
                "every entry is applied, in order"
            );
            self.consensus.last = Some(place);
            responders.extend(responder);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(proposed) => self.add(&mut step, proposed)?,
                EntryPayload::Membership(membership) => {
                    let members = Members::of(&membership);
                    self.consensus.members = (self.consensus.last, members);
                }
            }
        }
        self.finish(step).await?;
        responders.into_iter().for_each(|responder| responder.send(()));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMetaOf<Types>,
        snapshot: SnapshotData,
    ) -> io::Result<()> {
        let shard = Arc::clone(&self.shard);
        let install = move || {
            let image = match snapshot {
                SnapshotData::Of(source) => Image::decode(&source.encode_image()?)?,
                SnapshotData::Received(image) => *image,
            };
            shard.install(image).map_err(io::Error::other)
        };
        tokio::task::spawn_blocking(install).await??;
        self.load()?;
        self.observer
            .proposer
            .complete(self.consensus.sequences.get(&self.me.0).copied().unwrap_or(0), None);
        self.observer.redefined.notify_one();
        self.observer.files_changed.notify_one();
        Ok(())
    }

    async fn get_current_snapshot(
        &mut self,
    ) -> io::Result<Option<SnapshotOf<Types, SnapshotData>>> {
        Ok(self.consensus.last.map(|_| self.snapshot()))
    }
}
