//! The data directory of a node in a cluster: who the node is, and how it becomes a member.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::Arc,
};

use mq_model::{Command, NodeId, ShardId};
use serde::{Deserialize, Serialize};

use crate::{
    AppendObserver, OpenError, RaftLog, Store, StoreOptions,
    checkpoint::journal,
    directory::{self, DirectoryLock},
    error::AtPath,
    files,
};

const IDENTITY: &str = "NODE";
/// What a node held before it last started afresh.
pub(crate) const FORMER: &str = "former";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: u64,
    pub node: NodeId,
    /// Until `replicas` is set, it has all shards up to this one.
    pub data_shards: u32,
    /// How often it has run as this node.
    pub starts: u64,
    /// Where the other nodes were last known to be.
    pub addresses: BTreeMap<NodeId, String>,
    #[serde(default)]
    pub replicas: Option<BTreeSet<ShardId>>,
    /// For each shard whose replica it has dropped: the term and index of an entry that was committed
    /// when it was no member any more.
    #[serde(default)]
    pub dropped_at: BTreeMap<ShardId, (u64, u64)>,
}

impl Identity {
    /// A node that has not run yet, and has the catalog and the first `data_shards`.
    pub fn new(cluster: u64, node: NodeId, data_shards: u32) -> Self {
        let (addresses, dropped_at) = Default::default();
        Self { cluster, node, data_shards, starts: 0, addresses, replicas: None, dropped_at }
    }

    /// The shards whose log and vote it must have.
    pub fn replicas(&self) -> BTreeSet<ShardId> {
        self.replicas.clone().unwrap_or_else(|| (0..=self.data_shards).map(ShardId).collect())
    }
}

fn has_raft_state(root: &Path) -> bool {
    root.join("shards/0/raft").exists() || root.join(FORMER).exists()
}

/// Used alone, a member's directory would part from the other replicas.
pub(crate) fn check_is_alone(root: &Path) -> Result<(), OpenError> {
    match root.join(IDENTITY).exists() || has_raft_state(root) {
        true => Err(OpenError::InCluster { path: root.to_owned() }),
        false => Ok(()),
    }
}

pub struct Home {
    options: StoreOptions,
    lock: DirectoryLock,
}

impl Home {
    pub fn claim(options: StoreOptions) -> Result<Self, OpenError> {
        directory::check_is_whole(&options.directory)?;
        Ok(Self { lock: directory::claim(&options.directory)?, options })
    }

    /// `None` if it is in no cluster, or no longer knows as whom.
    pub fn identity(&self) -> Result<Option<Identity>, OpenError> {
        let path = self.options.directory.join(IDENTITY);
        journal::load(&path).at(&path)
    }

    pub fn save(&self, identity: &Identity) -> Result<(), OpenError> {
        let path = self.options.directory.join(IDENTITY);
        journal::save(&path, identity).at(&path)
    }

    fn open_alone(&self) -> Result<Store, OpenError> {
        Store::open_locked(self.lock.clone(), &self.options, Arc::new(|_| {}))
    }

    /// Whether it has run as one node, and anything was defined then.
    pub fn has_data(&self) -> Result<bool, OpenError> {
        let root = &self.options.directory;
        let has_run = root.join("shards").exists() && check_is_alone(root).is_ok();
        Ok(has_run && self.open_alone()?.catalog().applied().state.catalog().last_id() > 0)
    }

    /// Whether it may found a cluster, which a node that has been in one may not.
    pub fn is_unattached(&self) -> bool {
        check_is_alone(&self.options.directory).is_ok()
    }

    /// Commits the catalog's last command as one node, and saves checkpoints that need no log.
    /// Gives the number of data shards, as `command` is given it.
    pub fn found(&self, command: impl FnOnce(u32) -> Command) -> Result<u32, OpenError> {
        let store = self.open_alone()?;
        let data_shards = store.data_shards().len() as u32;
        let pinged =
            store.data_shards().iter().try_for_each(|shard| shard.commit(Command::Ping).map(drop));
        let committed = pinged.and_then(|()| store.catalog().commit(command(data_shards)));
        committed.and(store.close()).map_err(|error| OpenError::Refused(error.to_string()))?;
        match store.shards().iter().all(|shard| shard.saved_index() == shard.applied().index) {
            true => Ok(data_shards),
            false => Err(OpenError::Refused(
                "a checkpoint could not be saved; see the log, and start again".into(),
            )),
        }
    }

    /// Sets aside all that it holds, but for a member's segments: those are checked and used again.
    pub fn start_afresh(&self) -> Result<(), OpenError> {
        let root = &self.options.directory;
        let (former, keeps_segments) = (root.join(FORMER), !self.is_unattached());
        let set_aside = || {
            if !keeps_segments {
                return files::if_present(fs::remove_dir_all(root.join("shards"))).map(drop);
            }
            files::if_present(fs::remove_dir_all(&former))?;
            for shard in files::if_present(files::list(&root.join("shards")))?.unwrap_or_default() {
                let (from, to) = (root.join("shards").join(&shard), former.join(&shard));
                files::create_directory(&to)?;
                for name in files::list(&from)?.into_iter().filter(|name| name != "segments") {
                    fs::rename(from.join(&name), to.join(&name))?;
                }
                files::sync(&from)?;
            }
            Ok(())
        };
        // With no identity first, a crash in between can't leave the old voter without its state.
        if keeps_segments {
            files::replace(&root.join(IDENTITY), b"").at(root)?;
        }
        set_aside().and_then(|()| files::sync(root)).at(root)
    }

    /// Opens each of its replicas at its checkpoint, with its Raft log.
    pub fn open(
        &self,
        identity: &Identity,
        on_append: AppendObserver,
    ) -> Result<(Store, Vec<RaftLog>), OpenError> {
        let replicas = (&identity.replicas(), identity.starts == 0);
        Store::open_replicas(self.lock.clone(), &self.options, replicas, on_append)
    }
}
