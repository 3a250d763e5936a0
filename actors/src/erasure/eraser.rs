//! The eraser removes the bytes of what has been purged, discarded or erased, and finishes erasures.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::try_join_all;
use mq_model::{Author, Command, Erasure, ShardId, StreamId};
use mq_store::clock;
use serde_json::json;

use super::progress::{Indexes, Survey};
use crate::{
    Activity, Broker, BrokerError,
    core::Core,
    supervision::{Address, Behavior, Permit},
};

pub(crate) struct Eraser {
    core: Arc<Core>,
    /// For each erasure whose segments have been rewritten: the index up to which each shard's log
    /// must be wiped.
    wiped_at: HashMap<(StreamId, u64), Arc<Indexes>>,
}

impl Behavior for Eraser {
    type Message = Broker;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, wiped_at: HashMap::new() }
    }

    async fn handle(&mut self, broker: Broker, _permit: Permit) {
        for erasure in self.unfinished().iter().filter(|it| !it.progress.is_hidden) {
            if let Err(error) = broker.erasures().hide(erasure.key()).await {
                tracing::debug!(%error, "the records of an erasure could not all be hidden yet");
            }
        }
        for shard in Vec::from_iter(self.core.led_shards().iter().map(|it| it.id())) {
            if let Err(error) = broker.erasures().wipe(shard, false).await {
                tracing::debug!(%error, "erased records could not be removed from a segment yet");
            }
        }
        if let Err(error) = self.finish(&broker).await {
            tracing::debug!(%error, "an erasure could not be finished yet");
        }
    }
}

impl Eraser {
    /// The unfinished erasures if this node leads the catalog, and otherwise none.
    fn unfinished(&self) -> Vec<Arc<Erasure>> {
        let leads = self.core.leader_term(ShardId::CATALOG).is_some();
        self.core.with_catalog(|it| it.unfinished_erasures().filter(|_| leads).cloned().collect())
    }

    async fn finish(&mut self, broker: &Broker) -> Result<(), BrokerError> {
        let hidden =
            Vec::from_iter(self.unfinished().into_iter().filter(|it| it.progress.is_hidden));
        let keys = std::collections::HashSet::<_>::from_iter(hidden.iter().map(|it| it.key()));
        self.wiped_at.retain(|key, _| keys.contains(key));
        if hidden.is_empty() {
            return Ok(());
        }
        let survey = Survey::take(broker, &hidden).await?;
        let mut wiped_now = None;
        for erasure in hidden {
            if !self.wiped_at.contains_key(&erasure.key()) && survey.unwritten(&erasure).is_empty()
            {
                // Always wipe the logs, since they may hold records that retention has removed. The
                // wipe also deletes the replaced segments.
                let indexes = match wiped_now.take() {
                    Some(indexes) => indexes,
                    None => self.wipe_logs().await?,
                };
                self.wiped_at.insert(erasure.key(), Arc::clone(wiped_now.insert(indexes)));
            }
            let mut progress =
                survey.progress_of(&erasure, self.wiped_at.get(&erasure.key()).map(|it| &**it));
            let mut by = Author::default();
            if progress.pending.is_empty() {
                let (now, target) = (clock::now(), format!("stream:{}", erasure.stream));
                let detail = json!({"id": erasure.request.id, "erased": progress.erased, "unreached": progress.unreached});
                let activity =
                    Activity::of_broker("erasure.finish", Some(&erasure.stream.tenant), target);
                (progress.finished_at, by.event) =
                    (Some(now), activity.to_entry(now, &json!({"detail": detail})));
            }
            broker.erasures().note_progress(&erasure, progress, by).await?;
        }
        Ok(())
    }

    async fn wipe_logs(&self) -> Result<Arc<Indexes>, BrokerError> {
        let shards = self.core.shard_ids();
        try_join_all(shards.iter().map(|id| self.core.propose(*id, Command::WipeLog))).await?;
        Ok(Arc::new(shards.into_iter().map(|id| (id, self.core.known_index(id))).collect()))
    }
}
