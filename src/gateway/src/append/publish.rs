//! The steps of one batch. They are apart so that a session can propose several before it waits for any.

use std::{sync::Arc, time::Duration};

use mq_actors::BrokerError;
use mq_model::{Appended, Durability, PartitionBatch, Refusal, StreamDef};
use tokio::time::{Instant, sleep};

use super::{
    Batch, Receipt, Records, Stored,
    routing::{Routed, Router, is_interrupted},
    stored_bytes,
};
use crate::{Admission, Caller, Error};

const RETRY_DEADLINE: Duration = Duration::from_secs(3);

pub(crate) struct Publish<'a, R> {
    router: Router<'a, R>,
    admission: Admission,
    receipts: Vec<Receipt>,
    /// What has been screened, and is still to be proposed.
    ready: Routed,
}

/// A partition's part of a batch.
pub(crate) struct Proposed<F> {
    appended: F,
    indexes: Vec<usize>,
    quarantined: Vec<u32>,
}

impl<'a, R: Records> Publish<'a, R> {
    /// Routes, charges and screens a batch.
    pub async fn prepare(
        caller: &'a Caller,
        stream: &Arc<StreamDef>,
        mut batch: Batch<'a, R>,
    ) -> Result<Self, Error> {
        let count = batch.records.count();
        if count == 0 {
            return Err(Error::invalid("records is empty; give at least one"));
        }
        caller.check_reply_to(stream, (0..count).filter_map(|it| batch.records.reply_to(it)))?;
        // A small request was taken without asking, and any has grown since it was parsed.
        batch.memory.await_room(0).await?;
        // In a cluster every mode commits by quorum.
        let is_clustered = caller.gateway.broker.is_clustered();
        let least = if is_clustered { Durability::Quorum } else { stream.config.durability_floor };
        batch.durability = batch.durability.max(least);
        let blank =
            |_| Receipt { partition: 0, outcome: Err(Refusal::Repartitioned.into()), bytes: 0 };
        let (mut router, mut receipts) =
            (Router { caller, batch }, Vec::from_iter((0..count).map(blank)));
        let routed = router.route(stream, &mut receipts).await?;
        let bytes = receipts.iter().map(|it| it.bytes).sum();
        let admission = caller
            .admit(count, bytes, stored_bytes(&routed.batches))
            .inspect_err(|refusal| caller.note_refused(stream, &refusal.clone().into()))?;
        let mut publish = Self { router, admission, receipts, ready: Routed::default() };
        publish.screen(stream, routed).await;
        Ok(publish)
    }

    async fn screen(&mut self, stream: &Arc<StreamDef>, Routed { batches, indexes }: Routed) {
        let Router { caller, batch } = &self.router;
        let (caller, memory) = (*caller, batch.memory);
        match caller.screen(stream, batches, (&mut self.admission, memory)).await {
            Ok(batches) => self.ready = Routed { batches, indexes },
            Err(error) => indexes
                .iter()
                .flatten()
                .for_each(|it| self.receipts[*it].outcome = Err(error.clone())),
        }
    }

    /// For a batch that may never be proposed, and then costs nothing. It fails if the screening has refused it.
    pub fn hold_back(&mut self, stream: &StreamDef) -> Result<(), BrokerError> {
        self.admission.give_back_all();
        let refusal =
            self.receipts[0].outcome.clone().err().filter(|_| self.ready.batches.is_empty());
        refusal.inspect(|it| self.router.caller.note_refused(stream, it)).map_or(Ok(()), Err)
    }

    /// None, if the screening has refused the batch.
    pub fn parts(&mut self) -> &mut [PartitionBatch] {
        &mut self.ready.batches
    }

    pub fn propose(
        &mut self,
        stream: &StreamDef,
    ) -> Vec<Proposed<impl Future<Output = Result<Appended, BrokerError>> + use<R>>> {
        self.admission.keep_all();
        let (Routed { batches, indexes }, Router { caller, batch }) =
            (std::mem::take(&mut self.ready), &self.router);
        let propose = |(part, indexes): (PartitionBatch, _)| Proposed {
            quarantined: part.append.quarantined.clone(),
            appended: caller.gateway.broker.publish(
                stream,
                part,
                batch.durability,
                batch.memory.clone(),
            ),
            indexes,
        };
        batches.into_iter().zip(indexes).map(propose).collect()
    }

    pub async fn collect(
        &mut self,
        proposed: Vec<Proposed<impl Future<Output = Result<Appended, BrokerError>>>>,
    ) {
        for Proposed { appended, indexes, quarantined } in proposed {
            let appended = appended.await;
            for (place, index) in (0..).zip(indexes) {
                let outcome = appended.as_ref().map_err(Clone::clone);
                self.receipts[index].outcome = outcome
                    .map(|it| (it.placement(place), quarantined.binary_search(&place).is_ok()));
            }
        }
    }

    /// Gives back the quota of what is not stored. If all before it are stored, it first sends again
    /// what was refused only because the stream grew, or because one of those was late.
    pub async fn finish(mut self, stream: &Arc<StreamDef>, is_next: bool) -> Stored {
        if is_next && self.receipts.iter().any(is_interrupted) {
            Box::pin(self.retry(stream)).await;
        }
        if let Some(error) = self.receipts.iter().find_map(|it| it.outcome.as_ref().err()) {
            self.router.caller.note_refused(stream, error);
        }
        let is_new = |it: &Receipt| it.outcome.as_ref().is_ok_and(|(it, _)| !it.duplicate);
        self.receipts
            .iter()
            .filter(|it| !is_new(it))
            .for_each(|it| self.admission.give_back(it.bytes));
        Stored {
            stream: Arc::clone(stream),
            durability: self.router.batch.durability,
            receipts: self.receipts,
        }
    }

    async fn retry(&mut self, stream: &StreamDef) {
        let (broker, deadline) =
            (&self.router.caller.gateway.broker, Instant::now() + RETRY_DEADLINE);
        // After another failure, the client's own retry would split the rest in another way.
        while self.receipts.iter().any(is_interrupted)
            && self.receipts.iter().all(|it| it.outcome.is_ok() || is_interrupted(it))
            && Instant::now() < deadline
        {
            let Ok(stream) = broker.refreshed(stream) else { return };
            broker.await_partitions(&stream).await;
            let Ok(routed) = self.router.route(&stream, &mut self.receipts).await else { return };
            self.screen(&stream, routed).await;
            let proposed = self.propose(&stream);
            self.collect(proposed).await;
            if self.receipts.iter().any(is_interrupted) {
                sleep(Duration::from_millis(10)).await;
            }
        }
    }
}
