//! Storing the records of a publish: choosing their partitions, charging them, and the outcome of each.
//!
//! A stream may have grown since the first try of a retry. So its ids are also looked for where
//! they went then, and what a growth interrupts is routed again.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use mq_actors::{Arrival, BrokerError, clock, memory::Reservation};
use mq_model::{
    DedupKey, Durability, Layout, NewRecord, PartitionBatch, Placement, Producer, PublishBuilder,
    Refusal, StreamDef, Window, format::BatchHeader,
};
use tokio::time::{Instant, sleep};

use crate::{Admission, Caller, Error};

type Answer<T> = Result<T, Error>;

const GROWTH_DEADLINE: Duration = Duration::from_secs(3);

/// Records that are decoded one at a time, since they share a buffer.
pub trait Records {
    fn count(&self) -> usize;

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

    fn with<T>(
        &mut self,
        _: usize,
        look: impl FnOnce(&NewRecord<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        look(self)
    }
}

#[derive(Clone)]
pub struct Receipt {
    pub partition: u32,
    /// With whether it is quarantined.
    pub outcome: Result<(Placement, bool), BrokerError>,
    /// Its size as its producer gave it.
    bytes: usize,
}

/// Batches, and for each the indexes of its records.
#[derive(Default)]
struct Routed {
    batches: Vec<PartitionBatch>,
    indexes: Vec<Vec<usize>>,
}

pub struct Publisher<'a, R> {
    pub caller: &'a Caller,
    pub records: R,
    pub producer: Option<Producer<'a>>,
    pub durability: Durability,
    /// What the request has reserved.
    pub memory: &'a Reservation,
    /// About the size of all records.
    pub bytes: usize,
}

fn is_interrupted(receipt: &Receipt) -> bool {
    receipt.outcome.as_ref().is_err_and(|it| *it == Refusal::Repartitioned.into())
}

impl<'a, R: Records> Publisher<'a, R> {
    /// One invalid record refuses all.
    pub async fn store(mut self, stream: &Arc<StreamDef>) -> Answer<Vec<Receipt>> {
        let blank = Receipt { partition: 0, outcome: Err(Refusal::Repartitioned.into()), bytes: 0 };
        let (broker, mut receipts) =
            (&self.caller.gateway.broker, vec![blank; self.records.count()]);
        // A small request was taken without asking, which only one that stores nothing may be.
        if self.memory.bytes() <= 2 * mq_actors::memory::SMALL_BYTES {
            self.memory.await_room(0).await?;
        }
        let routed = self.route(stream, &mut receipts).await?;
        let stored_bytes =
            routed.batches.iter().map(|it| BatchHeader::BYTES + it.append.body.bytes.len()).sum();
        let mut admission = self.caller.admit(
            receipts.len(),
            receipts.iter().map(|it| it.bytes).sum(),
            stored_bytes,
        )?;
        self.submit(stream, routed, &mut receipts, &mut admission).await;
        let mut deadline = None;
        // After another failure, the client's own retry would split the rest in another way.
        while receipts.iter().any(is_interrupted)
            && receipts.iter().all(|it| it.outcome.is_ok() || is_interrupted(it))
            && Instant::now() < *deadline.get_or_insert(Instant::now() + GROWTH_DEADLINE)
        {
            sleep(Duration::from_millis(10)).await;
            let Ok(stream) = broker.refreshed(stream) else { break };
            broker.await_partitions(&stream).await;
            let Ok(routed) = Box::pin(self.route(&stream, &mut receipts)).await else { break };
            Box::pin(self.submit(&stream, routed, &mut receipts, &mut admission)).await;
        }
        for receipt in
            receipts.iter().filter(|it| !it.outcome.as_ref().is_ok_and(|(it, _)| !it.duplicate))
        {
            admission.give_back(receipt.bytes);
        }
        Ok(receipts)
    }

    async fn submit(
        &mut self,
        stream: &Arc<StreamDef>,
        routed: Routed,
        receipts: &mut [Receipt],
        admission: &mut Admission,
    ) {
        let broker = &self.caller.gateway.broker;
        let size = |batches: &[PartitionBatch]| {
            batches.iter().map(|it| it.append.body.bytes.len()).sum::<usize>()
        };
        let before = size(&routed.batches);
        let screened = broker.screen(stream, routed.batches, Arrival::Publish).await;
        let batches = match screened
            .and_then(|it| Ok(admission.grow(size(&it).saturating_sub(before)).map(|()| it)?))
        {
            Ok(batches) => batches,
            Err(error) => {
                return routed
                    .indexes
                    .iter()
                    .flatten()
                    .for_each(|it| receipts[*it].outcome = Err(error.clone()));
            }
        };
        self.memory.add(size(&batches).saturating_sub(before));
        let publish = |it: PartitionBatch| {
            (
                it.append.quarantined.clone(),
                broker.publish(stream, it, self.durability, self.memory.clone()),
            )
        };
        let under_way = Vec::from_iter(batches.into_iter().map(publish));
        for ((quarantined, appended), indexes) in under_way.into_iter().zip(routed.indexes) {
            let appended = appended.await;
            for (place, index) in (0..).zip(indexes) {
                let outcome = appended.as_ref().map_err(Clone::clone);
                receipts[index].outcome = outcome
                    .map(|it| (it.placement(place), quarantined.binary_search(&place).is_ok()));
            }
        }
    }

    /// Routes the records that have no outcome yet.
    async fn route(&mut self, stream: &StreamDef, receipts: &mut [Receipt]) -> Answer<Routed> {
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
        let caller = self.caller;
        let builder = PublishBuilder::new(
            &stream.config,
            clock::now(),
            self.producer,
            caller.gateway.broker.next_turn(),
            self.bytes,
        )?;
        Ok(builder
            .with_layout(layout)
            .with_tracestate(caller.tracestate.as_deref())
            .sent_by(caller.as_sender(), caller.traceparent.as_deref()))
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
            (receipt.partition, receipt.bytes) = self.records.with(index, |new| {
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
            self.records.with(index, |new| {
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
        for layout in if self.producer.is_some() { layouts } else { &[] } {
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
