use std::sync::Arc;

use mq_model::{NodeId, ShardId};
use mq_store::{Home, Identity, StoreOptions};
use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use tempfile::TempDir;

use super::{Log, Machine, Types};

struct OnDisk;

impl StoreBuilder<Types, Log, Machine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<Types>> {
        let directory = TempDir::new().unwrap();
        let identity = Identity::new(1, NodeId(1), 0);
        let home = Home::claim(StoreOptions::offline(directory.path())).unwrap();
        let (store, mut logs) = home.open(&identity, Arc::new(|_| {})).unwrap();
        let machine =
            Machine::new(store.shard(ShardId::CATALOG).unwrap(), identity.node, &Arc::default())
                .unwrap();
        Ok((directory, Log { files: Arc::new(logs.remove(0)), purged: None }, machine))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}
