//! Why the store could not open, or could not do what was asked.

use std::{
    io,
    path::{Path, PathBuf},
};

use mq_model::{LogIndex, Refusal, ShardId};
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "the data directory {path:?} is locked by another mq process{holder}; \
         stop that one, or choose another directory with --data-dir"
    )]
    Locked { path: PathBuf, holder: String },
    #[error(
        "the data directory {path:?} has format version {found}, and this mq reads up to version \
         {supported}; run the newer release that wrote it"
    )]
    NewerFormat { path: PathBuf, found: u32, supported: u32 },
    #[error(
        "{path:?} does not hold an mq format version; restore it, or choose another --data-dir"
    )]
    NotADataDirectory { path: PathBuf },
    #[error(
        "cannot use {path:?}: {cause}; check that it is on a writable disk with free space and \
         belongs to the user that runs mq, or choose another directory with --data-dir"
    )]
    Io { path: PathBuf, cause: io::Error },
    #[error(
        "command {index} was synced to {path:?} but cannot be read, and no checkpoint holds it; \
         nothing was removed: restore a backup, or run `mq storage repair`"
    )]
    CommandLost { path: PathBuf, index: LogIndex },
    #[error(
        "both the sled database and its mirror in {path:?} are damaged or missing; the records \
         are untouched: restore a backup, or run `mq storage repair`"
    )]
    CheckpointLost { path: PathBuf },
    #[error(
        "{path:?} is empty or missing, but the other shards depend on it; restore a backup, or run `mq storage repair`"
    )]
    ShardLost { path: PathBuf },
    #[error("a restore into {path:?} was cut short; run `mq storage restore` again")]
    HalfRestored { path: PathBuf },
    #[error(
        "{path:?} belongs to a node of a cluster; start it with --cluster-listen, and it repairs itself from the other nodes"
    )]
    InCluster { path: PathBuf },
    #[error("this node's copy of {path:?} is damaged: {cause}")]
    ReplicaLost { path: PathBuf, cause: String },
    #[error("cannot use --archive: {0}")]
    Archive(io::Error),
    #[error("{0}")]
    Refused(String),
}

/// Names the file that an IO error is about.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T, OpenError>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, OpenError> {
        self.map_err(|cause| OpenError::Io { path: path.to_owned(), cause })
    }
}

/// Nothing was stored, unless the error is [`Self::OutcomeUnknown`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum StoreError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "the disk is full or below --min-free-bytes; free some space, delete a stream or lower \
         its retention, and writes will resume by themselves"
    )]
    DiskFull,
    #[error("storage is unavailable: {0}")]
    Unavailable(String),
    #[error(
        "the write may or may not have been stored: {0}; a retry with the same message_id is safe"
    )]
    OutcomeUnknown(String),
    #[error("{0}")]
    Cluster(String),
    #[error("the broker is shutting down; retry when it is back")]
    Closed,
}

impl StoreError {
    pub fn no_replica(shard: ShardId) -> Self {
        Self::Cluster(format!("shard {shard} is moving between nodes; retry"))
    }
}

impl From<io::Error> for StoreError {
    fn from(cause: io::Error) -> Self {
        if crate::disk::is_out_of_space(&cause) {
            return Self::DiskFull;
        }
        Self::Unavailable(format!("{cause}; see the broker's log"))
    }
}
