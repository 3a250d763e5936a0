//! AMQP's clients make and drop queues by the thousand, so their changes share commits.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use mq_model::{Author, CatalogCommand, Command, ShardId, StreamDef, StreamId, amqp::AmqpCommand};
use mq_store::faults;

use super::{CatalogActor, CatalogMessage, Changed};
use crate::{BrokerError, supervision::Permit};

pub(super) struct Change {
    pub command: Box<AmqpCommand>,
    pub by: Author,
    pub answer: Changed,
    pub permit: Permit,
}

impl CatalogActor {
    pub(super) fn gather(&mut self, change: Change) {
        if self.gathered.is_empty() {
            self.myself.tell(CatalogMessage::CommitAmqp);
        }
        self.gathered.push(change);
    }

    fn streams_concerned(&self, changes: &[Change]) -> BTreeMap<StreamId, Arc<StreamDef>> {
        self.core.with_catalog(|catalog| {
            let all = changes.iter().flat_map(|it| catalog.streams_concerned(&it.command));
            all.map(|it| (it.id, it)).collect()
        })
    }

    pub(super) async fn commit_gathered(&mut self) {
        let (mut changes, core) = (std::mem::take(&mut self.gathered), Arc::clone(&self.core));
        if let Err(error) = core.upgrade(core.store.catalog()).await {
            return changes.into_iter().for_each(|it| drop(it.answer.send(Err(error.clone()))));
        }
        let (before, mut order) = (self.streams_concerned(&changes), None);
        let together = core.cluster.is_none().then(|| core.store.catalog().gather());
        let proposed = join_all(changes.iter_mut().map(|Change { command, by, .. }| {
            if let AmqpCommand::DeclareQueue { shard_order, .. } = &mut **command {
                let order = order.get_or_insert_with(|| self.shard_order(None).into_iter().cycle());
                *shard_order = Vec::from_iter(order.next());
            }
            let command =
                Command::Catalog(CatalogCommand::Amqp(command.clone()), std::mem::take(by));
            core.propose(ShardId::CATALOG, command)
        }));
        drop(together);
        let replies = proposed.await;
        faults::crash("after-catalog-commit");

        let mut changed = self.streams_concerned(&changes);
        changed.retain(|id, _| !before.contains_key(id));
        let has_changed =
            |old: &Arc<StreamDef>| !core.stream(old.id).is_ok_and(|it| Arc::ptr_eq(&it, old));
        changed.extend(before.into_iter().filter(|(_, old)| has_changed(old)));
        let outcome =
            self.reconcile(changed.values().flat_map(|it| it.partitions()).collect()).await;
        changed.keys().for_each(|id| core.watchers.wake(*id));
        let is_unknown =
            |it: &Result<_, BrokerError>| it.as_ref().is_err_and(BrokerError::is_outcome_unknown);
        self.is_behind |= outcome.is_err() || replies.iter().any(is_unknown);
        for (Change { answer, permit, .. }, reply) in changes.into_iter().zip(replies) {
            let in_force =
                |reply| outcome.clone().map(|()| (reply, None)).map_err(BrokerError::not_in_force);
            drop((answer.send(reply.and_then(in_force)), permit));
        }
    }
}
