//! Adding and dropping this node's replicas while it runs. All of this blocks on the disk.

use std::{collections::BTreeSet, fs, io, path::Path, sync::Arc};

use mq_model::ShardId;

use crate::{
    OpenError, RaftLog, Shard, Store, StoreError, error::AtPath, files, home::FORMER,
    store::shard_path,
};

fn remove(path: &Path) -> io::Result<()> {
    files::if_present(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })
        .map(drop)
}

impl Store {
    /// One that `is_new` starts with nothing but any segments that are left, which are checked and used again.
    pub fn open_replica(
        &self,
        id: ShardId,
        is_new: bool,
    ) -> Result<(Arc<Shard>, RaftLog), OpenError> {
        let directory = shard_path(&self.root, id);
        if is_new {
            let names = files::if_present(files::list(&directory)).at(&directory)?;
            for name in names.iter().flatten().filter(|it| *it != "segments") {
                remove(&directory.join(name)).at(&directory)?;
            }
        }
        let (shard, log) = Shard::open_replica(id, &directory, is_new, &self.context)?;
        let shard = Arc::new(shard);
        self.shards.write().insert(id, Arc::clone(&shard));
        Ok((shard, log))
    }

    /// Stops its threads, and leaves its files.
    pub fn close_replica(&self, id: ShardId) -> Result<(), StoreError> {
        let shard = self.shards.write().remove(&id);
        shard.map_or(Ok(()), |it| it.close())
    }

    /// The shards that are not open, but have files here.
    pub fn closed_replicas(&self) -> io::Result<BTreeSet<ShardId>> {
        let names = files::list(&self.root.join("shards"))?;
        let (ids, open) = (names.iter().filter_map(|it| it.parse().ok()), self.shards.read());
        Ok(ids.map(ShardId).filter(|id| !open.contains_key(id)).collect())
    }

    pub fn delete_replica(&self, id: ShardId) -> io::Result<()> {
        let (directory, _no_backup_is_linking) =
            (shard_path(&self.root, id), self.context.removals.read());
        remove(&self.root.join(FORMER).join(id.to_string()).join("raft"))?;
        remove(&directory)?;
        self.context.findings.forget_all_in(&directory);
        files::sync_parent(&directory)
    }
}

#[cfg(test)]
mod tests {
    use mq_model::{Offset, PartitionKey, StreamId};

    use super::*;
    use crate::{StoreOptions, segment::SegmentId};

    #[test]
    fn a_replica_that_has_been_closed_leaves_its_successors_files_alone() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&StoreOptions::offline(directory.path()), Arc::new(drop)).unwrap();
        let id = ShardId(9);
        let (old, log) = store.open_replica(id, true).unwrap();
        log.close();
        store.close_replica(id).unwrap();
        let (new, _log) = store.open_replica(id, true).unwrap();
        let key = PartitionKey { stream: StreamId(1), partition: 0 };
        let file =
            SegmentId { key, base_offset: Offset(0), generation: 0 }.path(new.segments_path());
        fs::write(&file, "").unwrap();
        assert_eq!([old.fill(), old.survey(StreamId(2))], [0, 1].map(|_| Err(StoreError::Closed)));
        assert!(file.exists());
    }
}
