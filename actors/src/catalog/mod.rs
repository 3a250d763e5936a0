//! The catalog's actor. It makes one change at a time, or one group of AMQP's, and answers once the data shards agree.

mod amqp;
pub(crate) mod checks;
pub(crate) mod reconcile;

use std::sync::Arc;

use mq_model::{
    Author, CatalogCommand, Command, FlowDef, Format, PartitionKey, Reply, ShardId, StreamDef,
    limits::KIB,
};
use mq_store::{Shard, faults};

use crate::{
    BrokerError,
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

/// Shards that write less than this a second count as equally idle.
const IDLE_BYTES: u64 = 256 * KIB;

pub(crate) enum CatalogMessage {
    /// Answers with the stream as it is after the change.
    Change(Box<CatalogCommand>, Author, Changed),
    /// Finishes whatever a crash or a failure has left half done.
    CatchUp(Answer<()>),
    /// Makes the changes to queues and exchanges that have gathered.
    CommitAmqp,
}

type Changed = Answer<(Reply, Option<Arc<StreamDef>>)>;

pub(crate) struct CatalogActor {
    core: Arc<Core>,
    /// Whether some data shard may not agree with the catalog.
    is_behind: bool,
    /// The term in which it last caught up. In a new term, the previous leader may have left a
    /// change half done.
    term: Option<u64>,
    myself: Address<Self>,
    gathered: Vec<amqp::Change>,
}

impl Behavior for CatalogActor {
    type Message = CatalogMessage;

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        Self { core, is_behind: true, term: None, myself, gathered: Vec::new() }
    }

    async fn handle(&mut self, message: CatalogMessage, permit: Permit) {
        match message {
            CatalogMessage::Change(command, by, answer) => match *command {
                CatalogCommand::Amqp(command) => {
                    self.gather(amqp::Change { command, by, answer, permit })
                }
                command => drop(answer.send(self.change(command, by).await)),
            },
            CatalogMessage::CommitAmqp => self.commit_gathered().await,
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
        // A bridge has no cursors, but may have a subscription.
        let of_bridge = match &command {
            CatalogCommand::PutFlow(it) if it.role.kind() == mq_model::FlowKind::Bridge => {
                Some(mq_model::StreamName {
                    tenant: it.tenant.clone(),
                    name: it.routes.source.clone(),
                })
            }
            _ => None,
        };
        let (name, is_complete) = (
            command.stream().cloned().or(of_bridge),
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
        self.core.upgrade(self.core.store.catalog()).await?;
        let committed = async {
            // Applying checks this again. Here it comes before any other refusal.
            self.core.with_catalog(|it| it.check_preconditions(&command, &by.preconditions))?;
            if let Some(stream) = &before {
                checks::prepare(&self.core, stream, &mut command).await?;
            }
            self.choose_shards(before.as_deref(), &mut command);
            if faults::strikes("catch-catalog-change") {
                faults::hold("stall-caught-change").await;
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
        faults::hold("stall-after-catalog-commit").await;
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

    /// In a cluster, has new partitions go where the load is least.
    fn choose_shards(&self, stream: Option<&StreamDef>, command: &mut CatalogCommand) {
        let (CatalogCommand::PutStream { shard_order, patch, .. }
        | CatalogCommand::PatchStream { shard_order, patch, .. }) = command
        else {
            return;
        };
        let had = stream.map_or(0, |it| it.config.partitions);
        let added = patch.partitions.unwrap_or(1).saturating_sub(had) as usize;
        if added > 0 {
            *shard_order = self.shard_order(stream);
            shard_order.truncate(added);
        }
    }

    fn shard_order(&self, stream: Option<&StreamDef>) -> Vec<ShardId> {
        let Some(cluster) = &self.core.cluster else { return Vec::new() };
        // In steps of four, so that the partitions that each has count too.
        let busyness =
            |shard| (cluster.write_rate(shard) / IDLE_BYTES).checked_ilog(4).map_or(0, |it| it + 1);
        self.core.with_catalog(|it| it.shard_order(stream, busyness))
    }

    async fn open_flow(&mut self, def: &FlowDef) -> Result<(), BrokerError> {
        self.catch_up().await?;
        let partitions = self.core.with_catalog(|catalog| {
            let sources = def.reads().filter_map(|name| catalog.stream(&def.stream(name)).ok());
            sources.flat_map(|source| source.partitions()).collect()
        });
        reconcile::partitions(&self.core, partitions, Some(def.id)).await
    }

    async fn catch_up(&mut self) -> Result<(), BrokerError> {
        let term = self.core.leader_term(ShardId::CATALOG);
        self.is_behind |= std::mem::replace(&mut self.term, term) != term;
        // A former leader may not live to finish its last change.
        self.is_behind |= self.core.cluster.as_ref().is_some_and(|it| it.take_foreign_change());
        if self.is_behind {
            self.core.catch_up(ShardId::CATALOG).await?;
            self.core.upgrade(self.core.store.catalog()).await?;
            reconcile::all(&self.core).await?;
            self.is_behind = false;
        }
        Ok(())
    }

    async fn reconcile(&self, partitions: Vec<(ShardId, PartitionKey)>) -> Result<(), BrokerError> {
        reconcile::partitions(&self.core, partitions, None).await
    }
}

impl Core {
    /// Upgrades a shard to the newest format, if it is on an older one.
    pub async fn upgrade(&self, shard: &Shard) -> Result<(), BrokerError> {
        if shard.applied().state.format() < Format::V2 {
            self.propose(shard.id(), Command::Upgrade).await?;
        }
        Ok(())
    }
}
