//! A batch whose client has chosen its partition, keeps its order by itself, and is slowed rather
//! than refused when it is over a rate.

use std::sync::Arc;

use mq_actors::{BrokerError, memory::Reservation};
use mq_model::{Appended, Durability, PartitionBatch, Refusal, StreamDef};

use super::stored_bytes;
use crate::Caller;

impl Caller {
    /// Proposes a batch from [`Self::builder`], and gives its place later.
    /// `sizes` are those of its records as they were given, and of the batch as it arrived.
    pub async fn append_encoded(
        &self,
        stream: &Arc<StreamDef>,
        batches: Vec<PartitionBatch>,
        (content_bytes, sent_bytes): (usize, usize),
        memory: &Reservation,
    ) -> Result<impl Future<Output = Result<Appended, BrokerError>> + use<>, BrokerError> {
        let records = batches.iter().map(|it| it.append.body.records as usize).sum();
        let bytes = stored_bytes(&batches);
        let note = |error: &BrokerError| {
            self.note_refused(stream, error);
            self.refused(error.clone());
        };
        // A compressed batch is far larger than what was reserved for it.
        if bytes > sent_bytes {
            memory.grow(bytes - sent_bytes).await?;
        }
        let admitted = self.admit_on_credit(records, content_bytes, bytes);
        let mut admission = admitted.map_err(BrokerError::from).inspect_err(note)?;
        let screened = self.screen(stream, batches, (&mut admission, memory)).await;
        let screened = screened.inspect_err(note).inspect_err(|_| admission.give_back_all())?;
        let batch = screened
            .into_iter()
            .next()
            .ok_or_else(|| Refusal::Invalid("the batch is empty".into()))?;
        let appended =
            self.gateway.broker.publish(stream, batch, Durability::Quorum, memory.clone());
        let (broker, id) = (self.broker().clone(), stream.id);
        Ok(async move {
            let appended =
                appended.await.inspect_err(|it| broker.monitor().note_refused_publish(id, it));
            if !appended.as_ref().is_ok_and(|it| !it.placement(0).duplicate) {
                admission.give_back_all();
            }
            appended
        })
    }
}
