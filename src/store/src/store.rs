//! An open data directory and its shards.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use mq_model::{ShardId, StreamId};

use crate::{
    DiskUsage, Finding, OpenError, Shard, StoreError,
    directory::{self, DirectoryLock},
    disk::Disk,
    error::AtPath,
    files,
    findings::Findings,
};

/// Told, on a shard's own thread, each time that a stream has new records to read.
pub type AppendObserver = Arc<dyn Fn(StreamId) + Send + Sync>;

#[derive(Clone, Debug)]
pub struct StoreOptions {
    pub directory: PathBuf,
    /// The least number of data shards. A directory that has more keeps them.
    pub data_shards: u32,
    /// `None` picks a floor that suits the size of the volume.
    pub min_free_bytes: Option<u64>,
    /// Never trim the command logs, so that the whole state can be rebuilt from them.
    pub keep_command_log: bool,
    /// Build and use the term indexes. Without them, a search reads the records.
    pub indexes: bool,
}

/// What all shards of a store share.
pub(crate) struct Context {
    pub disk: Disk,
    pub findings: Findings,
    pub keep_command_log: bool,
    pub indexes: bool,
    pub on_append: AppendObserver,
}

pub struct Store {
    shards: Vec<Shard>,
    context: Arc<Context>,
    _lock: DirectoryLock,
}

impl Store {
    /// Opens or creates a data directory, and recovers every shard in it.
    pub fn open(options: &StoreOptions, on_append: AppendObserver) -> Result<Self, OpenError> {
        let root = &options.directory;
        let lock = directory::claim(root)?;
        let context = Arc::new(Context {
            disk: Disk::open(root, options.min_free_bytes).at(root)?,
            findings: Findings::new(root),
            keep_command_log: options.keep_command_log,
            indexes: options.indexes,
            on_append,
        });
        let shards_path = root.join("shards");
        files::create_directory(&shards_path).at(&shards_path)?;
        let existing = files::list(&shards_path).at(&shards_path)?;
        let existing = existing.iter().filter_map(|name| name.parse::<u8>().ok().map(u32::from));
        let shards = (0..=existing.fold(options.data_shards, u32::max))
            .map(|id| Shard::open(ShardId(id), &shards_path.join(id.to_string()), &context))
            .collect::<Result<_, _>>()?;
        let store = Self { shards, context, _lock: lock };
        match store.lost_shard() {
            Some(id) => Err(OpenError::ShardLost { path: shards_path.join(id.to_string()) }),
            None => Ok(store),
        }
    }

    /// A shard that has never applied a command, although another shard shows that it must have.
    fn lost_shard(&self) -> Option<ShardId> {
        let is_blank =
            |id: &ShardId| !self.shard(*id).is_ok_and(|shard| shard.applied().index.0 > 0);
        let has_partitions = |shard: &Shard| shard.applied().state.partitions().next().is_some();
        let mut needed = BTreeSet::from_iter(
            self.data_shards().iter().any(has_partitions).then_some(ShardId::CATALOG),
        );
        needed.extend(
            self.catalog().applied().state.catalog().all_streams().flat_map(|def| &def.shards),
        );
        needed.into_iter().find(is_blank)
    }

    pub fn catalog(&self) -> &Shard {
        &self.shards[0]
    }

    pub fn data_shards(&self) -> &[Shard] {
        &self.shards[1..]
    }

    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    pub fn shard(&self, id: ShardId) -> Result<&Shard, StoreError> {
        self.shards
            .get(id.0 as usize)
            .ok_or_else(|| StoreError::Unavailable(format!("there is no shard {id}")))
    }

    pub fn disk_usage(&self) -> DiskUsage {
        self.context.disk.usage()
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.context.findings.list()
    }

    /// Commits what has been proposed, syncs, and stops the shards' threads.
    pub fn close(&self) -> Result<(), StoreError> {
        self.shards.iter().map(Shard::close).fold(Ok(()), Result::and)
    }
}
