//! The catalog's actor. It makes one change at a time, and answers once the data shards agree.

mod checks;

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::join_all;
use mq_model::{
    Author, Catalog, CatalogCommand, Command, FlowDef, Format, PartitionKey, Reply, ShardId,
    ShardState, StreamDef, reconcile, reconcile_flow,
};
use mq_store::faults;

use crate::{
    BrokerError,
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

pub(crate) enum CatalogMessage {
    /// Answers with the stream as it is after the change.
    Change(Box<CatalogCommand>, Author, Answer<(Reply, Option<Arc<StreamDef>>)>),
    /// Finishes whatever a crash or a failure has left half done.
    CatchUp(Answer<()>),
}

pub(crate) struct CatalogActor {
    core: Arc<Core>,
    /// Whether some data shard may not agree with the catalog.
    is_behind: bool,
    /// The term in which it last caught up. In a new term, the previous leader may have left a
    /// change half done.
    term: Option<u64>,
}

impl Behavior for CatalogActor {
    type Message = CatalogMessage;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, is_behind: true, term: None }
    }

    async fn handle(&mut self, message: CatalogMessage, _permit: Permit) {
        match message {
            CatalogMessage::Change(command, by, answer) => {
                drop(answer.send(self.change(*command, by).await))
            }
            CatalogMessage::CatchUp(answer) => drop(answer.send(self.catch_up().await)),
        }
    }
}

impl CatalogActor {
    async fn change(
        &mut self,
        mut command: CatalogCommand,
        by: Author,
    ) -> Result<(Reply, Option<Arc<StreamDef>>), BrokerError> {
        let (name, is_complete) = (
            command.stream().cloned(),
            matches!(
                command,
                CatalogCommand::Access(_)
                    | CatalogCommand::Steer(..)
                    | CatalogCommand::StartErasure(_)
                    | CatalogCommand::NoteErasure(..)
            ),
        );
        let look =
            |core: &Core| core.with_catalog(|catalog| catalog.stream(name.as_ref()?).ok().cloned());
        let before = look(&self.core);
        let flow = match &command {
            CatalogCommand::PutFlow(it) => {
                Some((it.tenant.clone(), it.role.kind(), it.name.clone()))
            }
            _ => None,
        };
        let look_at_flow = |core: &Core| {
            let (tenant, kind, name) = flow.as_ref()?;
            core.with_catalog(|catalog| catalog.flow(tenant, *kind, name).ok().cloned())
        };
        let old_flow = look_at_flow(&self.core);
        let grows = matches!(&command, CatalogCommand::PatchStream { patch, .. } if patch.partitions.is_some());
        self.core.upgrade(ShardId::CATALOG).await?;
        let committed = async {
            // Applying checks this again. Here it comes before any other refusal.
            self.core.with_catalog(|it| it.check_preconditions(&command, &by.preconditions))?;
            if let Some(stream) = &before {
                checks::prepare(&self.core, stream, &mut command).await?;
            }
            self.core.propose(ShardId::CATALOG, Command::Catalog(command, by)).await
        };
        let reply = match committed.await {
            Ok(reply) => reply,
            Err(error) => {
                // If adding partitions failed, undo the fence that `prepare` put on the existing ones.
                let fenced = before.iter().flat_map(|def| def.partitions()).filter(|_| grows);
                self.is_behind |= self.reconcile(fenced.collect()).await.is_err();
                return Err(error);
            }
        };
        faults::crash("after-catalog-commit");
        let after = look(&self.core);
        // A flow that got a new id needs a full reconcile, to remove its old id's state from every partition.
        let flow = look_at_flow(&self.core).filter(|it| old_flow.is_none_or(|old| old.id == it.id));
        let outcome = match (after.as_ref().or(before.as_ref()), flow) {
            (Some(def), _) => {
                let outcome = self.reconcile(def.partitions().collect()).await;
                self.core.watchers.wake(def.id);
                outcome
            }
            (None, Some(flow)) => self.open_flow(&flow).await,
            (None, None) if is_complete => Ok(()),
            (None, None) => {
                self.is_behind = true;
                self.catch_up().await
            }
        };
        self.is_behind |= outcome.is_err();
        outcome.map(|()| (reply, after)).map_err(BrokerError::not_in_force)
    }

    async fn open_flow(&mut self, def: &FlowDef) -> Result<(), BrokerError> {
        self.catch_up().await?;
        let partitions = self.core.with_catalog(|catalog| {
            let sources = def.reads().filter_map(|name| catalog.stream(&def.stream(name)).ok());
            sources.flat_map(|source| source.partitions()).collect()
        });
        self.propose_for(partitions, |catalog, shard, key| {
            Vec::from_iter(
                catalog.flow_by_id(def.id).and_then(|def| reconcile_flow(def, shard, key)),
            )
        })
        .await
    }

    async fn catch_up(&mut self) -> Result<(), BrokerError> {
        let term = self.core.leader_term(ShardId::CATALOG);
        self.is_behind |= std::mem::replace(&mut self.term, term) != term;
        if self.is_behind {
            self.core.catch_up(ShardId::CATALOG).await?;
            self.core.upgrade(ShardId::CATALOG).await?;
            join_all(
                self.core.store.data_shards().iter().map(|shard| self.core.catch_up(shard.id())),
            )
            .await;
            let mut partitions: BTreeSet<_> = self.core.with_catalog(|catalog| {
                catalog.all_streams().flat_map(|def| def.partitions()).collect()
            });
            for shard in self.core.store.data_shards() {
                partitions.extend(
                    shard
                        .applied()
                        .state
                        .partitions()
                        .map(|partition| (shard.id(), partition.key())),
                );
            }
            self.reconcile(partitions).await?;
            self.is_behind = false;
        }
        Ok(())
    }

    async fn reconcile(
        &self,
        partitions: BTreeSet<(ShardId, PartitionKey)>,
    ) -> Result<(), BrokerError> {
        self.propose_for(partitions, reconcile).await
    }

    async fn propose_for(
        &self,
        partitions: BTreeSet<(ShardId, PartitionKey)>,
        difference: impl Fn(&Catalog, &ShardState, PartitionKey) -> Vec<Command>,
    ) -> Result<(), BrokerError> {
        tracing::debug!(partitions = partitions.len(), "comparing partitions with the catalog");
        let (core, shards) =
            (&self.core, BTreeSet::from_iter(partitions.iter().map(|(shard, _)| *shard)));
        let reconcile_shard = async |id: ShardId| {
            core.catch_up(id).await?;
            core.upgrade(id).await?;
            let (shard, mut proposed) = (core.store.shard(id)?, Vec::new());
            for (_, key) in partitions.iter().filter(|(shard, _)| *shard == id) {
                let catalog = core.store.catalog().applied();
                let (index, commands) = (
                    catalog.index,
                    difference(catalog.state.catalog(), &shard.applied().state, *key),
                );
                drop(catalog);
                proposed.extend(
                    commands.into_iter().map(|command| core.propose_as_of(id, index, command)),
                );
            }
            join_all(proposed).await.into_iter().try_for_each(|outcome| outcome.map(drop))
        };
        join_all(shards.into_iter().map(reconcile_shard)).await.into_iter().collect()
    }
}

impl Core {
    /// Upgrades a shard to the newest format, if it is on an older one.
    pub async fn upgrade(&self, shard: ShardId) -> Result<(), BrokerError> {
        if self.store.shard(shard)?.applied().state.format() < Format::V2 {
            self.propose(shard, Command::Upgrade).await?;
        }
        Ok(())
    }
}
