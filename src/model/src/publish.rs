//! Checks the records of a publish and encodes them into one batch a partition.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::{
    Append, DedupKey, KeyPlacement, Layout, Offset, Refusal, StreamConfig, Timestamp,
    format::{BodyBuilder, Headers, ProducerStamp, Record, Records, Sender},
    limits,
    partitioner::partition_for,
};

/// The header that carries a W3C trace context, on requests and on records.
pub const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";

/// A record as it is published: its content, and where it must go.
#[derive(Clone, Copy, Debug, Default)]
pub struct NewRecord<'a> {
    pub record: Record<'a>,
    pub partition: Option<u32>,
    pub expected_offset: Option<Offset>,
}

/// Names a batch, so that a retry of it can be recognised.
#[derive(Clone, Copy, Debug)]
pub struct Producer<'a> {
    pub id: &'a str,
    pub sequence: u64,
    /// For records that have nothing else to pick a partition by.
    pub partition: Option<u32>,
}

/// The part of a publish that goes to one partition.
#[derive(Clone, Debug)]
pub struct PartitionBatch {
    pub partition: u32,
    pub append: Append,
}

#[derive(Debug)]
pub struct PublishBuilder<'a> {
    config: &'a StreamConfig,
    now: Timestamp,
    producer: Option<Producer<'a>>,
    spread: u64,
    layout: Layout,
    capacity_bytes: usize,
    sender: Option<Sender<'a>>,
    traceparent: Option<&'a str>,
    tracestate: Option<&'a str>,
    queue_ttl_ms: Option<u64>,
    headers: Vec<u8>,
    batches: BTreeMap<u32, Draft>,
}

#[derive(Debug)]
struct Draft {
    body: BodyBuilder,
    /// The body without the request's trace, which a producer's retry need not share.
    as_sent: Option<BodyBuilder>,
    append: Append,
}

impl<'a> PublishBuilder<'a> {
    /// `spread` is any number that varies between requests. It picks the partition for records
    /// that have nothing else to pick it by.
    pub fn new(
        config: &'a StreamConfig,
        now: Timestamp,
        producer: Option<Producer<'a>>,
        spread: u64,
        request_bytes: usize,
    ) -> Result<Self, Refusal> {
        if let Some(producer) = producer {
            Refusal::check_label("producer.id", producer.id.as_bytes())?;
        }
        // A retried batch has to land where its first try did.
        let spread = producer.map_or(spread, |it| {
            it.partition
                .map_or_else(|| xxh3_64(it.id.as_bytes()).wrapping_add(it.sequence), u64::from)
        });
        Ok(Self {
            config,
            now,
            producer,
            spread,
            layout: Layout { growths: 0, partitions: config.partitions },
            capacity_bytes: request_bytes / config.partitions as usize,
            sender: None,
            traceparent: None,
            tracestate: None,
            queue_ttl_ms: None,
            headers: Vec::new(),
            batches: BTreeMap::new(),
        })
    }

    /// A record that gets the request's `traceparent` gets this too, unless it has its own.
    pub fn with_tracestate(self, tracestate: Option<&'a str>) -> Self {
        Self { tracestate, ..self }
    }

    /// Each record gets `traceparent` as a header, unless it has its own.
    pub fn sent_by(self, sender: Sender<'a>, traceparent: Option<&'a str>) -> Self {
        Self { sender: Some(sender), traceparent, ..self }
    }

    /// The `x-message-ttl` of a stream that is a queue. AMQP's own messages have it already.
    pub fn with_queue_ttl(self, queue_ttl_ms: Option<u64>) -> Self {
        Self { queue_ttl_ms, ..self }
    }

    /// A producer's batch needs its stream's layout, or for a retry that of its first try.
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Adds a record and gives its partition.
    pub fn push(&mut self, new: &NewRecord<'_>) -> Result<u32, Refusal> {
        self.push_to(None, new)
    }

    /// As [`Self::push`], for a record whose first try may be known to have gone to `stored_in`.
    pub fn push_to(&mut self, stored_in: Option<u32>, new: &NewRecord<'_>) -> Result<u32, Refusal> {
        let mut record = &new.record;
        let untimed;
        if let Some(time) = record.producer_time.filter(|_| !self.config.topic.0.is_empty()) {
            if self.config.topic.has_append_time() {
                untimed = Record { producer_time: None, ..*record };
                record = &untimed;
            } else {
                self.config.topic.check_time(time, self.now)?;
            }
        }
        let (limited, sent) = (&mut None, record);
        if let Some(ttl_ms) = self.queue_ttl_ms.filter(|_| record.envelope.is_none()) {
            let delay_ms = record.due_at(self.now).map_or(0, |it| it.ms_since(self.now));
            let most = ttl_ms.max(1).saturating_add(delay_ms);
            let ttl_ms = Some(record.ttl_ms.map_or(most, |it| it.min(most)));
            record = limited.insert(Record { ttl_ms, ..*record });
        }
        self.check_sizes(record)?;
        self.check_schedule(record)?;
        self.config.check_key(record)?;
        let partitions = self.layout.partitions;
        let partition = stored_in.map_or_else(|| self.pick_partition(new, partitions), Ok)?;
        let Draft { body, as_sent, append } = self.batches.entry(partition).or_insert_with(|| {
            let stamp = self.producer.map(|Producer { id, sequence, .. }| ProducerStamp {
                id: xxh3_64(id.as_bytes()),
                epoch: 0,
                sequence,
            });
            let is_changed = self.traceparent.is_some() || self.queue_ttl_ms.is_some();
            let as_sent =
                stamp.filter(|_| is_changed).map(|_| BodyBuilder::new(stamp, self.capacity_bytes));
            Draft {
                body: BodyBuilder::sent_by(self.sender, stamp, self.capacity_bytes),
                as_sent,
                append: Append::default(),
            }
        });
        as_sent.as_mut().map(|body| body.push(sent));
        let index = match self.traceparent.filter(|_| record.headers.get(TRACEPARENT).is_none()) {
            Some(trace) => {
                let headers = record.headers.iter().chain([(TRACEPARENT, Some(trace.as_bytes()))]);
                let state = self.tracestate.filter(|_| record.headers.get(TRACESTATE).is_none());
                let headers = headers.chain(state.map(|it| (TRACESTATE, Some(it.as_bytes()))));
                body.push(&Record {
                    headers: Headers::encode(headers, &mut self.headers),
                    ..*record
                })
            }
            None => body.push(record),
        };
        if let Some(key) = record.key.filter(|_| !record.hidden && partitions > 1) {
            append.keys = append.keys.with(KeyPlacement {
                by_broker: new.partition.is_none(),
                by_client: new.partition.is_some_and(|it| it != partition_for(key, partitions)),
            });
        }
        let may_be_retried = record.message_id.is_some() && new.partition.is_none();
        if record.key.is_some() || may_be_retried || self.producer.is_some() {
            append.partitions = partitions;
        }
        append.message_ids.extend(DedupKey::of(record).map(|key| (index, key)));
        append.expected_offsets.extend(new.expected_offset.map(|offset| (index, offset)));
        Ok(partition)
    }

    /// The batches, in the order of their partitions.
    pub fn finish(self) -> Vec<PartitionBatch> {
        let (producer, growths) = (self.producer, u128::from(self.layout.growths));
        let finish = |(partition, Draft { body, as_sent, append })| {
            let (body, as_sent) = (body.finish(), as_sent.map(BodyBuilder::finish));
            let producer = producer.map(|Producer { id, sequence, .. }| {
                // The attributes differ from one try to the next.
                let records = Records::new(&as_sent.as_ref().unwrap_or(&body).bytes);
                let content = records.map_or(0, |records| xxh3_64(records.remaining()));
                // Another layout splits the batch in another way, so its parts get other keys.
                let key = xxh3_128_with_seed(id.as_bytes(), sequence).wrapping_add(growths << 64);
                DedupKey::new(key, content)
            });
            PartitionBatch { partition, append: Append { body, producer, ..append } }
        };
        self.batches.into_iter().map(finish).collect()
    }

    /// Where the record goes among that many partitions.
    pub fn pick_partition(&self, new: &NewRecord<'_>, partitions: u32) -> Result<u32, Refusal> {
        if let Some(partition) = new.partition {
            Refusal::check_range("partition", partition.into(), 0..=u64::from(partitions - 1))?;
            return Ok(partition);
        }
        Ok(match new.record.key.or(new.record.message_id.map(str::as_bytes)) {
            Some(key) if partitions > 1 => partition_for(key, partitions),
            _ => (self.spread % u64::from(partitions)) as u32,
        })
    }

    fn check_sizes(&self, record: &Record<'_>) -> Result<(), Refusal> {
        let (bytes, limit) = (record.payload.as_bytes().len(), self.config.max_record_bytes);
        if bytes as u64 > limit {
            return Err(Refusal::TooLarge(format!(
                "the payload is {bytes} bytes and the stream's max_record_bytes is {limit}; \
                 send less, or raise it (to at most {})",
                limits::RECORD_BYTES
            )));
        }
        self.config.check_labels(record)
    }

    fn check_schedule(&self, record: &Record<'_>) -> Result<(), Refusal> {
        // An AMQP queue says how many priorities it has.
        if let Some(priority) = record.priority.filter(|_| record.envelope.is_none()) {
            Refusal::check_range("priority", priority.into(), 0..=limits::HIGHEST_PRIORITY.into())?;
        }
        if let Some(ttl_ms) = record.ttl_ms {
            Refusal::check_range("ttl_ms", ttl_ms, 1..=u64::MAX)?;
        }
        let Some(due_at) = record.due_at(self.now) else { return Ok(()) };
        let delay_ms = due_at.ms_since(self.now);
        if delay_ms > limits::CENTURY_MS {
            return Err(Refusal::Invalid(format!(
                "the record is delayed by {delay_ms} ms, which is over a century; check delay_ms or deliver_at"
            )));
        }
        match record.ttl_ms.filter(|ttl_ms| delay_ms >= *ttl_ms) {
            Some(ttl_ms) => Err(Refusal::Invalid(format!(
                "the record is delayed by {delay_ms} ms but its ttl_ms is {ttl_ms}, \
                 so it would be gone before it is due; shorten the delay"
            ))),
            None => Ok(()),
        }
    }
}
