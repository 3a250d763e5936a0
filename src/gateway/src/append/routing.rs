//! Choosing the partitions of a batch's records.
//!
//! A stream may have grown since the first try of a retry. So its ids are also looked for where
//! they went then, and what a growth interrupts is routed again.

use std::collections::{BTreeMap, HashMap};

use mq_actors::{BrokerError, StoreError, clock};
use mq_model::{DedupKey, Layout, PartitionBatch, PublishBuilder, Refusal, StreamDef, Window};

use super::{Batch, Receipt, Records};
use crate::{Caller, Error};

type Answer<T> = Result<T, Error>;

/// Batches, and for each the indexes of its records.
#[derive(Default)]
pub(super) struct Routed {
    pub batches: Vec<PartitionBatch>,
    pub indexes: Vec<Vec<usize>>,
}

pub(super) struct Router<'a, R> {
    pub caller: &'a Caller,
    pub batch: Batch<'a, R>,
}

/// Whether it was refused for no fault of its own, and may be routed again.
pub(super) fn is_interrupted(receipt: &Receipt) -> bool {
    matches!(
        receipt.outcome,
        Err(BrokerError::Store(StoreError::Refused(
            Refusal::Repartitioned | Refusal::EarlierBatchFailed
        )))
    )
}

impl<'a, R: Records> Router<'a, R> {
    /// Routes the records that have no outcome yet.
    pub async fn route(&mut self, stream: &StreamDef, receipts: &mut [Receipt]) -> Answer<Routed> {
        let mut open =
            Vec::from_iter((0..receipts.len()).filter(|it| is_interrupted(&receipts[*it])));
        let (layouts, mut routed) = (stream.earlier_layouts(clock::now()), Routed::default());
        let mut stored_in = HashMap::new();
        if !layouts.is_empty() {
            stored_in = Box::pin(self.find_ids(stream, &layouts, &open)).await?;
            Box::pin(self.find_batches(
                stream,
                (&layouts, &stored_in),
                &mut open,
                receipts,
                &mut routed,
            ))
            .await?;
        }
        let rest = self.build(stream, (stream.layout(), &stored_in), &open, receipts)?;
        if routed.batches.is_empty() {
            return Ok(rest);
        }
        routed.batches.extend(rest.batches);
        routed.indexes.extend(rest.indexes);
        Ok(routed)
    }

    fn builder<'b>(
        &self,
        stream: &'b StreamDef,
        layout: Layout,
    ) -> Result<PublishBuilder<'b>, Refusal>
    where
        'a: 'b,
    {
        Ok(self.caller.builder(stream, self.batch.producer, self.batch.bytes)?.with_layout(layout))
    }

    fn build(
        &mut self,
        stream: &StreamDef,
        (layout, stored_in): (Layout, &HashMap<usize, u32>),
        open: &[usize],
        receipts: &mut [Receipt],
    ) -> Result<Routed, Refusal> {
        let (mut builder, mut indexes) =
            (self.builder(stream, layout)?, BTreeMap::<_, Vec<_>>::new());
        for &index in open {
            let (receipt, known) = (
                &mut receipts[index],
                stored_in.get(&index).copied().filter(|it| *it < layout.partitions),
            );
            (receipt.partition, receipt.bytes) = self.batch.records.with(index, |new| {
                Ok((builder.push_to(known, new)?, new.record.content_bytes()))
            })?;
            indexes.entry(receipt.partition).or_default().push(index);
        }
        Ok(Routed { batches: builder.finish(), indexes: indexes.into_values().collect() })
    }

    /// By their indexes, the partitions that have the records' message ids from an earlier layout.
    async fn find_ids(
        &mut self,
        stream: &StreamDef,
        layouts: &[Layout],
        open: &[usize],
    ) -> Answer<HashMap<usize, u32>> {
        let (builder, mut sought) =
            (self.builder(stream, stream.layout())?, BTreeMap::<_, Vec<_>>::new());
        for &index in open {
            self.batch.records.with(index, |new| {
                let Some(key) = DedupKey::of(&new.record).filter(|_| new.partition.is_none())
                else {
                    return Ok(());
                };
                for layout in layouts {
                    sought
                        .entry(builder.pick_partition(new, layout.partitions)?)
                        .or_default()
                        .push((index, key));
                }
                Ok(())
            })?;
        }
        let mut stored_in = HashMap::new();
        for (partition, records) in sought {
            let keys = records.iter().map(|(_, key)| (Window::MessageIds, *key)).collect();
            let found = self.caller.gateway.broker.remembered(stream, partition, keys).await?;
            let stored =
                records.into_iter().filter(|(_, key)| found.contains(&key.with_content(0)));
            stored_in.extend(stored.map(|(index, _)| (index, partition)));
        }
        Ok(stored_in)
    }

    /// Moves the parts of a producer's batch that an earlier layout has stored from `open` to `routed`.
    async fn find_batches(
        &mut self,
        stream: &StreamDef,
        (layouts, stored_in): (&[Layout], &HashMap<usize, u32>),
        open: &mut Vec<usize>,
        receipts: &mut [Receipt],
        routed: &mut Routed,
    ) -> Answer<()> {
        for layout in if self.batch.producer.is_some() { layouts } else { &[] } {
            // One that names a partition which did not exist then was not sent then.
            let Ok(tried) = self.build(stream, (*layout, stored_in), open, receipts) else {
                continue;
            };
            for (batch, indexes) in tried.batches.into_iter().zip(tried.indexes) {
                let keys = Vec::from_iter(batch.append.producer.map(|it| (Window::Producers, it)));
                if !self
                    .caller
                    .gateway
                    .broker
                    .remembered(stream, batch.partition, keys)
                    .await?
                    .is_empty()
                {
                    open.retain(|it| indexes.binary_search(it).is_err());
                    routed.batches.push(batch);
                    routed.indexes.push(indexes);
                }
            }
        }
        Ok(())
    }
}
