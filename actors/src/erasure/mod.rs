//! Erasing records with all their copies.
//!
//! An erasure is noted in the catalog first. Then its records are *hidden*: marked in their
//! partitions, so that nobody sees them. The eraser removes their bytes, and finishes the erasure
//! once every node, the archive and the bound sites have done so.

mod eraser;
pub(crate) mod progress;
pub(crate) mod scan;

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use mq_model::{
    Author, CatalogCommand, Command, Erasure, ErasureProgress, ErasureRequest, Fingerprint,
    FlowKind, Offset, Refusal, Scope, Selector, ShardId, StorageCommand, StreamDef, StreamId, Term,
};
use mq_store::faults;

use self::scan::{Depth, Scan};
pub(crate) use self::{eraser::Eraser, progress::NodeWipes};
use crate::{Broker, BrokerError, broker::Rpc, maintenance::labour, query::GetBounds};

/// Which records of a stream to erase.
#[derive(Clone, Debug)]
pub enum Selected {
    Key(Vec<u8>),
    MessageId(String),
    Offsets(u32, std::ops::Range<Offset>),
}

/// Erases records together with their copies.
#[derive(Clone, Copy)]
pub struct Erasures<'a> {
    pub(crate) broker: &'a Broker,
}

impl Erasures<'_> {
    /// Describes the erasure of what `stream` has now. It may remove copies within `scopes`.
    pub async fn plan(
        self,
        stream: &StreamDef,
        selected: Selected,
        scopes: Vec<Scope>,
    ) -> Result<Erasure, BrokerError> {
        // Below 2^53, so that JavaScript reads it exactly.
        let id = fastrand::u64(1..1 << 53);
        let selector = match selected {
            Selected::Offsets(partition, offsets) => Selector::Offsets(partition, offsets),
            _ if stream.config.protected => {
                return Err(Refusal::Protected(stream.name.name.clone()).into());
            }
            Selected::Key(key) => Selector::Key(Fingerprint::new(id, Term::key(&key), &key)),
            Selected::MessageId(text) => Selector::MessageId(
                Fingerprint::new(id, Term::message_id(&text), text.as_bytes()),
                text.parse().ok().and_then(|it| stream.id_seed.place_of(it)),
            ),
        };
        self.broker.cluster().catch_up(&stream.shards).await?;
        let bounds = self.broker.core().ask_all(stream.partitions(), GetBounds).await?;
        let at = bounds.iter().map(|it| it.last_time).fold(stream.created_at, Ord::max);
        let ends = bounds.iter().map(|it| it.end_offset).collect();
        Ok(Erasure {
            request: ErasureRequest { id, origin: stream.name.name.clone(), selector, at, ends },
            stream: stream.name.clone(),
            stream_id: stream.id,
            scopes,
            started_at: mq_store::clock::now(),
            progress: ErasureProgress::default(),
        })
    }

    /// A dry run: reports what the erasure would remove at this site.
    pub async fn dry_run(self, mut erasure: Erasure) -> Result<Erasure, BrokerError> {
        self.broker.cluster().catch_up(&self.broker.cluster().shard_ids()).await?;
        let scan = Scan::run(self.broker.core(), &Arc::new(erasure.clone()), Depth::Count).await;
        scan.failure.map_or(Ok(()), Err)?;
        erasure.progress = scan.progress;
        erasure.progress.pending = self.broker.with_catalog(|catalog| {
            let reach = catalog.reach_of(&erasure);
            let bindings = catalog.flows_of(&erasure.stream.tenant, FlowKind::Replication);
            let bound = bindings.filter(|it| reach.contains(&it.routes.source));
            bound
                .map(|it| (it.target(), "its site would erase its own copies".to_owned()))
                .collect()
        });
        Ok(erasure)
    }

    /// Ends once nobody at this site can see the records. If that fails, the eraser goes on trying.
    pub async fn start(self, erasure: Erasure, by: Author) -> Result<(), BrokerError> {
        let key = erasure.key();
        self.broker.change(CatalogCommand::StartErasure(Box::new(erasure)), by).await?;
        self.hide(key).await.map_err(BrokerError::not_in_force)
    }

    pub(crate) async fn hide(self, key: (StreamId, u64)) -> Result<(), BrokerError> {
        if let Some(()) = self
            .broker
            .delegate(ShardId::CATALOG, &self.broker.cluster().shard_ids(), || Rpc::Hide(key))
            .await?
        {
            return Ok(());
        }
        let _alone = self.broker.core().hiding.lock().await;
        let mut depth = Depth::Records;
        loop {
            let erasure = self.broker.with_catalog(|catalog| catalog.erasure(key).cloned())?;
            if erasure.progress.is_hidden {
                return Ok(());
            }
            let (has_found, mut progress, outcome) = self.hide_once(&erasure, depth).await;
            progress.is_hidden = !has_found && outcome.is_ok() && depth == Depth::Files;
            let cause =
                outcome.as_ref().err().map(|error| ("search".to_owned(), error.to_string()));
            progress.pending = cause.into_iter().collect();
            self.note_progress(&erasure, progress, Author::default()).await.and(outcome)?;
            depth = Depth::Files;
        }
    }

    /// Scans once and hides what it finds. The first value says whether it found any records.
    async fn hide_once(
        self,
        erasure: &Arc<Erasure>,
        depth: Depth,
    ) -> (bool, ErasureProgress, Result<(), BrokerError>) {
        let (core, mut progress, mut has_found) =
            (self.broker.core(), erasure.progress.clone(), false);
        let outcome = async {
            if depth == Depth::Files {
                self.await_copiers(erasure).await?;
            }
            let caught_up =
                self.broker.cluster().catch_up(&self.broker.cluster().shard_ids()).await;
            let scan = Scan::run(core, erasure, depth).await;
            has_found = !scan.erases.is_empty();
            // Record the affected streams before hiding, since a scan after a crash would not find
            // hidden records again.
            for name in scan.progress.erased.keys().filter(|it| **it != erasure.stream.name) {
                progress.erased.entry(name.clone()).or_default();
            }
            self.note_progress(erasure, progress.clone(), Author::default()).await?;
            // Hide the notes before their records. Notes are found through those records, so after
            // a crash the other order would miss them.
            for erases in scan.erases.chunk_by(|first, second| {
                (first.0 == ShardId::CATALOG) == (second.0 == ShardId::CATALOG)
            }) {
                let propose = |(shard, key, erase): &(_, _, mq_model::Erase)| {
                    core.propose(
                        *shard,
                        Command::Storage(*key, StorageCommand::Erase(erase.clone())),
                    )
                };
                try_join_all(erases.iter().map(propose)).await?;
            }
            faults::crash("erasure-marked");
            progress = scan.progress;
            scan.failure.map_or(caught_up, Err)
        };
        let outcome = outcome.await;
        (has_found, progress, outcome)
    }

    /// Waits for copies in progress, since a flow or a dead-letter exchange may have read a record before it was hidden.
    async fn await_copiers(self, erasure: &Erasure) -> Result<(), BrokerError> {
        let (copiers, queues) = self.broker.with_catalog(|catalog| {
            let reach = catalog.reach_of(erasure);
            let flows = catalog.flows().filter(|it| {
                it.tenant == erasure.stream.tenant
                    && it.kind() != FlowKind::Replication
                    && it.reads().any(|name| reach.contains(name))
            });
            let streams = catalog.streams(&erasure.stream.tenant, None);
            let queues = streams.filter(|it| it.queue.is_some() && reach.contains(&it.name.name));
            (Vec::from_iter(flows.cloned()), Vec::from_iter(queues.cloned()))
        });
        for queue in queues {
            if let Some(it) = self.broker.amqp().subscription(&queue).filter(|it| it.forwards()) {
                self.broker.upkeep(&it).await?;
            }
        }
        let reports = join_all(copiers.iter().map(|def| self.broker.flows().report(def))).await;
        reports.into_iter().try_for_each(BrokerError::check_in_force)
    }

    async fn note_progress(
        self,
        erasure: &Erasure,
        progress: ErasureProgress,
        by: Author,
    ) -> Result<(), BrokerError> {
        if progress != erasure.progress {
            self.broker.change(CatalogCommand::NoteErasure(erasure.key(), progress), by).await?;
        }
        Ok(())
    }

    /// Rewrites a shard's segments without their erased and purged records, where it can. Unless
    /// `is_urgent`, it skips what has recently failed.
    pub(crate) async fn wipe(self, shard: ShardId, is_urgent: bool) -> Result<(), BrokerError> {
        let (marked, _) = self.broker.core().ask((shard, ()), progress::Unwiped).await?;
        if marked.is_empty()
            || self.broker.delegate::<()>(shard, &[shard], || Rpc::Wipe(shard)).await?.is_some()
        {
            return Ok(());
        }
        let mut outcome = Ok(());
        for (key, _) in marked {
            outcome = outcome.and(
                labour(self.broker.core(), shard, move |shard| shard.wipe(key, is_urgent)).await,
            );
        }
        outcome
    }
}
