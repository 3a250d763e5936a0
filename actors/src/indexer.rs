//! Builds the term indexes and merges the dedup files, behind the publishers rather than in their way.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mq_store::clock;

use crate::{
    core::Core,
    supervision::{Address, Behavior, Permit},
};

/// It starts on no further segment after this long, so that each shard gets its turn.
const TURN: Duration = Duration::from_millis(200);

pub(crate) struct Indexer {
    core: Arc<Core>,
    myself: Address<Self>,
}

impl Behavior for Indexer {
    type Message = ();

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        Self { core, myself }
    }

    async fn handle(&mut self, (): (), _permit: Permit) {
        let mut has_more = false;
        for shard in self.core.store.shards() {
            let started = Instant::now();
            match self
                .core
                .blocking(move |_| {
                    shard.tidy();
                    shard.build_indexes(clock::now(), || started.elapsed() < TURN)
                })
                .await
            {
                Ok(is_behind) => has_more |= is_behind,
                Err(error) => tracing::debug!(%error, "a term index could not be built yet"),
            }
        }
        if has_more {
            self.myself.tell(());
        }
    }
}
