//! The way of records from a publisher to their partitions: route, charge, screen, propose, refund.

mod encoded;
mod publish;
mod routing;
mod session;

use std::sync::Arc;

use mq_actors::{Arrival, BrokerError, clock, memory::Reservation};
use mq_api::ErrorCode;
use mq_model::{
    Durability, NewRecord, PartitionBatch, Placement, Producer, PublishBuilder, Refusal, StreamDef,
    format::BatchHeader,
};

pub(crate) use self::publish::Publish;
pub use self::session::AppendSession;
use crate::{Admission, Caller, Error};

/// Records that are decoded one at a time, since they share a buffer.
pub trait Records {
    fn count(&self) -> usize;

    fn reply_to(&self, index: usize) -> Option<&str>;

    fn with<T>(
        &mut self,
        index: usize,
        look: impl FnOnce(&NewRecord<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal>;
}

impl Records for &NewRecord<'_> {
    fn count(&self) -> usize {
        1
    }

    fn reply_to(&self, _: usize) -> Option<&str> {
        self.record.reply_to
    }

    fn with<T>(
        &mut self,
        _: usize,
        look: impl FnOnce(&NewRecord<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        look(self)
    }
}

/// What a publisher sends at once. One invalid record refuses all.
pub struct Batch<'a, R> {
    pub records: R,
    pub producer: Option<Producer<'a>>,
    /// The least that is acceptable.
    pub durability: Durability,
    /// What the request has reserved.
    pub memory: &'a Reservation,
    /// About the size of all records.
    pub bytes: usize,
}

#[derive(Clone)]
pub struct Receipt {
    pub partition: u32,
    /// With whether it is quarantined.
    pub outcome: Result<(Placement, bool), BrokerError>,
    /// Its size as its producer gave it.
    bytes: usize,
}

/// A batch that at least one partition has taken.
pub struct Stored {
    pub stream: Arc<StreamDef>,
    /// What was achieved.
    pub durability: Durability,
    pub receipts: Vec<Receipt>,
}

impl Stored {
    pub fn is_whole(&self) -> bool {
        self.receipts.iter().all(|it| it.outcome.is_ok())
    }

    /// For a batch that is of no use unless it is whole.
    pub(crate) fn or_any_error(self) -> Result<Self, Error> {
        let failure = self.receipts.iter().find_map(|it| it.outcome.clone().err());
        failure.map_or(Ok(self), |it| Err(it.into()))
    }

    /// A batch that no partition took is a plain error. That must not claim more than is known.
    fn or_error(self) -> Result<Self, Error> {
        if self.receipts.iter().any(|it| it.outcome.is_ok()) {
            return Ok(self);
        }
        let mut errors =
            Vec::from_iter(self.receipts.iter().filter_map(|it| it.outcome.as_ref().err()));
        errors.dedup();
        // A conflict would say that no earlier try is stored, which only its own partition has checked.
        let certainty = |error: &Error| match error.0.code {
            ErrorCode::OutcomeUnknown => 0,
            ErrorCode::OffsetConflict | ErrorCode::DuplicateConflict => 2,
            _ => 1,
        };
        errors.into_iter().cloned().map(Error::from).min_by_key(certainty).map_or(Ok(self), Err)
    }
}

fn stored_bytes(batches: &[PartitionBatch]) -> usize {
    batches.iter().map(|it| BatchHeader::BYTES + it.append.body.bytes.len()).sum()
}

impl Caller {
    /// Stores one batch, as a session would its only one.
    pub async fn append(
        &self,
        stream: &Arc<StreamDef>,
        batch: Batch<'_, impl Records>,
    ) -> Result<Stored, Error> {
        self.gateway.broker.await_partitions(stream).await;
        let mut publish = publish::Publish::prepare(self, stream, batch).await?;
        let proposed = publish.propose(stream);
        publish.collect(proposed).await;
        publish.finish(stream, true).await.or_error()
    }

    /// Checks and encodes records as this caller's. `bytes` is about their size.
    pub fn builder<'a>(
        &'a self,
        stream: &'a StreamDef,
        producer: Option<Producer<'a>>,
        bytes: usize,
    ) -> Result<PublishBuilder<'a>, Refusal> {
        let turn = self.gateway.broker.next_turn();
        Ok(PublishBuilder::new(&stream.config, clock::now(), producer, turn, bytes)?
            .with_queue_ttl(stream.queue_settings().and_then(|it| it.message_ttl_ms))
            .with_tracestate(self.tracestate.as_deref())
            .sent_by(self.as_sender(), self.traceparent.as_deref()))
    }

    fn note_refused(&self, stream: &StreamDef, error: &BrokerError) {
        self.broker().monitor().note_refused_publish(stream.id, error);
    }

    /// Takes batches past the stream's pause, throttle and detours, and charges what those add.
    async fn screen(
        &self,
        stream: &Arc<StreamDef>,
        batches: Vec<PartitionBatch>,
        (admission, memory): (&mut Admission, &Reservation),
    ) -> Result<Vec<PartitionBatch>, BrokerError> {
        let before = stored_bytes(&batches);
        let screened = self.gateway.broker.screen(stream, batches, Arrival::Publish).await?;
        let added = stored_bytes(&screened).saturating_sub(before);
        admission.grow(added)?;
        memory.add(added);
        Ok(screened)
    }
}
