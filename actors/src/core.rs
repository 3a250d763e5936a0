//! What every actor is started from: the store, and the means to wake readers.

use std::sync::Arc;

use mq_model::{Catalog, Command, Partition, PartitionKey, Reply, ShardId};
use mq_store::{Proposal, Shard, Store, StoreError};
use tokio::sync::oneshot;

use crate::{BrokerError, watchers::Watchers};

/// Where an actor sends its answer.
pub(crate) type Answer<T> = oneshot::Sender<Result<T, BrokerError>>;

pub(crate) struct Core {
    pub store: Store,
    pub watchers: Arc<Watchers>,
}

impl Core {
    /// Proposes `command` at once, so several calls share a sync, and gives its outcome later.
    pub fn propose(
        &self,
        shard: ShardId,
        command: Command,
    ) -> impl Future<Output = Result<Reply, BrokerError>> + use<> {
        let (answer, outcome) = oneshot::channel();
        self.submit(shard, command, true, answer, ());
        async { outcome.await.unwrap_or_else(|_| Err(BrokerError::unanswered())) }
    }

    /// Proposes `command` and has the shard answer the caller, keeping `held` until it does.
    pub fn submit(
        &self,
        shard: ShardId,
        command: Command,
        sync: bool,
        answer: Answer<Reply>,
        held: impl Send + 'static,
    ) {
        let shard = match self.store.shard(shard) {
            Ok(shard) => shard,
            Err(error) => return drop(answer.send(Err(error.into()))),
        };
        let proposal = Proposal::new(command, move |outcome| {
            drop(held);
            let _ = answer.send(outcome.map_err(Into::into));
        });
        shard.propose(if sync { proposal } else { proposal.without_sync() });
    }

    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(self.store.catalog().applied().state.catalog())
    }

    pub fn with_partition<T>(
        &self,
        (shard, key): (ShardId, PartitionKey),
        look: impl FnOnce(&Partition) -> T,
    ) -> Result<T, BrokerError> {
        Ok(look(self.store.shard(shard)?.applied().state.partition(key)?))
    }

    /// Runs disk work where it holds up no other task.
    pub async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        shard: ShardId,
        work: impl FnOnce(&Shard) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        let core = Arc::clone(self);
        let outcome = tokio::task::spawn_blocking(move || work(core.store.shard(shard)?)).await;
        Ok(outcome
            .map_err(|error| StoreError::Unavailable(format!("a read failed: {error}")))??)
    }
}
