//! An open data directory and its shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use mq_model::{ShardId, StreamId};
use parking_lot::{Mutex, RwLock};

use crate::{
    DiskUsage, Finding, Hold, OpenError, RaftLog, Shard, StoreError,
    archive::{Archive, ArchiveOptions},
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
    pub archive: Option<ArchiveOptions>,
}

impl StoreOptions {
    /// For working on the directory of a broker that is stopped.
    pub fn offline(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            data_shards: 1,
            min_free_bytes: None,
            keep_command_log: true,
            indexes: false,
            archive: None,
        }
    }
}

/// What all shards of a store share.
pub(crate) struct Context {
    pub disk: Disk,
    pub findings: Findings,
    pub keep_command_log: bool,
    pub indexes: bool,
    pub on_append: AppendObserver,
    pub archive: Option<Archive>,
    /// Shared by whoever deletes segment files, and taken whole while a backup links them.
    pub removals: RwLock<()>,
    /// Held while a backup is written. No object is deleted meanwhile.
    pub backup: Mutex<()>,
    pub hold: Hold,
}

impl Context {
    pub fn new(
        options: &StoreOptions,
        disk: Disk,
        on_append: AppendObserver,
    ) -> Result<Arc<Self>, OpenError> {
        Ok(Arc::new(Self {
            disk,
            findings: Findings::new(&options.directory),
            keep_command_log: options.keep_command_log,
            indexes: options.indexes,
            on_append,
            archive: options
                .archive
                .as_ref()
                .map(Archive::open)
                .transpose()
                .map_err(OpenError::Archive)?,
            removals: RwLock::default(),
            backup: Mutex::default(),
            hold: Hold::new(&options.directory),
        }))
    }

    pub fn archive(&self) -> Result<&Archive, StoreError> {
        self.archive.as_ref().ok_or_else(|| {
            StoreError::Unavailable(
                "those records are in an archive; start mq with the --archive that has them".into(),
            )
        })
    }
}

pub struct Store {
    catalog: Arc<Shard>,
    /// In a cluster, only those that this node has a replica of.
    pub(crate) shards: RwLock<BTreeMap<ShardId, Arc<Shard>>>,
    pub(crate) context: Arc<Context>,
    pub(crate) root: PathBuf,
    _lock: DirectoryLock,
}

pub(crate) fn shard_path(root: &Path, id: ShardId) -> PathBuf {
    root.join("shards").join(id.to_string())
}

impl Store {
    /// Opens or creates a data directory, and recovers every shard in it.
    pub fn open(options: &StoreOptions, on_append: AppendObserver) -> Result<Self, OpenError> {
        directory::check_is_whole(&options.directory)?;
        crate::home::check_is_alone(&options.directory)?;
        Self::open_locked(directory::claim(&options.directory)?, options, on_append)
    }

    pub(crate) fn open_locked(
        lock: DirectoryLock,
        options: &StoreOptions,
        on_append: AppendObserver,
    ) -> Result<Self, OpenError> {
        let (root, context) = (&options.directory, Self::prepare(options, on_append)?);
        let shards_path = root.join("shards");
        files::create_directory(&shards_path).at(&shards_path)?;
        let existing = files::list(&shards_path).at(&shards_path)?;
        let existing = existing.iter().filter_map(|name| name.parse::<u8>().ok().map(u32::from));
        let shards = (0..=existing.fold(options.data_shards, u32::max))
            .map(|id| Shard::open(ShardId(id), &shards_path.join(id.to_string()), &context))
            .collect::<Result<_, _>>()?;
        let store = Self::of(shards, context, root, lock);
        match store.lost_shard() {
            Some(id) => Err(OpenError::ShardLost { path: shards_path.join(id.to_string()) }),
            None => Ok(store),
        }
    }

    /// The first of `ids` is the catalog's.
    pub(crate) fn open_replicas(
        lock: DirectoryLock,
        options: &StoreOptions,
        (ids, is_new): (&BTreeSet<ShardId>, bool),
        on_append: AppendObserver,
    ) -> Result<(Self, Vec<RaftLog>), OpenError> {
        let (root, context) = (&options.directory, Self::prepare(options, on_append)?);
        let open =
            |id: &ShardId| Shard::open_replica(*id, &shard_path(root, *id), is_new, &context);
        let (shards, logs) = ids.iter().map(open).collect::<Result<_, _>>()?;
        Ok((Self::of(shards, context, root, lock), logs))
    }

    fn of(shards: Vec<Shard>, context: Arc<Context>, root: &Path, lock: DirectoryLock) -> Self {
        let shards = BTreeMap::from_iter(shards.into_iter().map(|it| (it.id(), Arc::new(it))));
        let catalog = Arc::clone(&shards[&ShardId::CATALOG]);
        Self { catalog, shards: shards.into(), context, root: root.to_owned(), _lock: lock }
    }

    fn prepare(
        options: &StoreOptions,
        on_append: AppendObserver,
    ) -> Result<Arc<Context>, OpenError> {
        let root = &options.directory;
        directory::raise_format(root)?;
        files::if_present(std::fs::remove_dir_all(root.join(crate::backup::LINKS))).at(root)?;
        Hold::new(root).release().at(root)?;
        Context::new(options, Disk::open(root, options.min_free_bytes).at(root)?, on_append)
    }

    /// A shard that has never applied a command, although another shard shows that it must have.
    fn lost_shard(&self) -> Option<ShardId> {
        let is_blank =
            |id: &ShardId| !self.shard(*id).is_ok_and(|shard| shard.applied().index.0 > 0);
        let has_partitions =
            |shard: &Arc<Shard>| shard.applied().state.partitions().next().is_some();
        let mut needed = BTreeSet::from_iter(
            self.data_shards().iter().any(has_partitions).then_some(ShardId::CATALOG),
        );
        needed.extend(
            self.catalog().applied().state.catalog().all_streams().flat_map(|def| &def.shards),
        );
        needed.into_iter().find(is_blank)
    }

    pub fn catalog(&self) -> &Shard {
        &self.catalog
    }

    pub fn data_shards(&self) -> Vec<Arc<Shard>> {
        self.shards().split_off(1)
    }

    /// By their ids.
    pub fn shards(&self) -> Vec<Arc<Shard>> {
        self.shards.read().values().cloned().collect()
    }

    pub fn shard(&self, id: ShardId) -> Result<Arc<Shard>, StoreError> {
        self.shards.read().get(&id).cloned().ok_or_else(|| StoreError::no_replica(id))
    }

    pub fn disk_usage(&self) -> DiskUsage {
        self.context.disk.usage()
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut all = self.context.findings.list();
        for recorded in self.shards().iter().flat_map(|it| it.recorded_damage()) {
            if !all.contains(&recorded) {
                all.push(recorded);
            }
        }
        all
    }

    /// Where this node keeps copies of records that nothing removes by itself.
    pub fn unwiped_files(&self) -> Option<&'static str> {
        let in_shards =
            self.shards().into_iter().map(|it| it.segments_path().with_file_name("lost+found"));
        let has_leftovers = in_shards
            .chain([self.root.join("lost+found")])
            .any(|it| files::list(&it).is_ok_and(|names| !names.is_empty()));
        match self.context.keep_command_log {
            true => Some("it runs with --keep-command-log, so its logs keep every record"),
            false => has_leftovers.then_some("a repair has left files in lost+found; delete them"),
        }
    }

    /// Whether a backup, on this node or another, keeps removed segments on this disk.
    pub fn is_held_by_backup(&self) -> bool {
        self.context.backup.is_locked() || self.context.hold.is_in_force()
    }

    pub fn hold(&self) -> &Hold {
        &self.context.hold
    }

    pub fn has_archive(&self) -> bool {
        self.context.archive.is_some()
    }

    pub fn archive_failure(&self) -> Option<String> {
        self.context.archive.as_ref()?.failure()
    }

    /// Commits what has been proposed, syncs, and stops the shards' threads.
    pub fn close(&self) -> Result<(), StoreError> {
        self.shards().iter().map(|it| it.close()).fold(Ok(()), Result::and)
    }
}

#[cfg(test)]
mod tests {
    use mq_model::{Command, GroupId, Offset, PartitionCommand, PartitionKey, StreamId, limits};

    use super::*;

    #[test]
    fn a_command_that_is_too_large_is_refused_before_it_is_logged() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&StoreOptions::offline(directory.path()), Arc::new(drop)).unwrap();
        let (shard, key) = (store.catalog(), PartitionKey { stream: StreamId(1), partition: 0 });
        let commit = PartitionCommand::Commit {
            group: GroupId(1),
            next_offset: Offset(0),
            fence: None,
            note: "x".repeat(limits::COMMAND_BYTES as usize),
            kafka: None,
        };
        let before = shard.applied().index;
        let refusal = shard.commit(Command::Partition(key, commit)).unwrap_err().to_string();
        assert!(refusal.contains("as it would be stored"), "{refusal}");
        assert_eq!(shard.applied().index, before);
        store.close().unwrap();
    }
}
