//! Fetch. Each request stands by itself: there are no fetch sessions.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use futures_util::{FutureExt, future::select_all};
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        FetchRequest, FetchResponse,
        fetch_request::FetchPartition,
        fetch_response::{FetchableTopicResponse, PartitionData},
    },
};
use mq_actors::{
    FetchControl, ReadOptions, THROTTLE_NAP,
    memory::{Direction, Reservation, SMALL_BYTES},
};
use mq_api::build;

use mq_model::{Offset, Quota, Reader, limits};
use tokio::time::Instant;

use crate::{
    apis::policy,
    batch::BatchWriter,
    failure::{Failure, Outcome},
    offsets::bounds,
    request::{Request, Topic, shards_of, to_duration, to_ms},
};

policy!(READ: "records.read", Waiting, "Fetch", [Consume]);
const RATES: [Quota; 1] = [Quota::ReadBytes];

/// What is read at a time. It bounds the memory that a page of tiny records takes.
const PAGE_RECORDS: usize = 4096;
/// About what a record takes here beyond its stored size.
const RECORD_OVERHEAD_BYTES: usize = 8;

/// What has been gathered of one partition.
struct PartitionFetch {
    topic: Topic,
    partition: u32,
    from: Offset,
    next: Offset,
    /// Where what has been gathered takes the consumer.
    reached: Offset,
    limit: usize,
    is_full: bool,
    records: BatchWriter,
}

/// What has been gathered of all.
struct Gathered {
    bytes: usize,
    limit: usize,
    memory: Reservation,
}

impl PartitionFetch {
    fn new((topic, partition): (&Topic, u32), asked: &FetchPartition) -> Self {
        // A negative offset is then beyond every end.
        let (from, limit) = (
            Offset(asked.fetch_offset.cast_unsigned()),
            asked.partition_max_bytes.try_into().unwrap_or(0),
        );
        Self {
            topic: topic.clone(),
            partition,
            from,
            next: from,
            reached: from,
            limit,
            is_full: false,
            records: BatchWriter::default(),
        }
    }

    async fn gather(
        &mut self,
        request: &Request,
        control: &FetchControl,
        gathered: &mut Gathered,
    ) -> Outcome<()> {
        let (broker, Topic { caller, stream }) = (request.broker(), &self.topic);
        let (first, visible_end) = broker.with_partition(stream, self.partition, |it| {
            it.check_within(self.next).map(|()| bounds(it))
        })??;
        let removed = || Failure::new(Code::OffsetOutOfRange, "retention has removed that offset");
        if self.next < first && self.records.len() == 0 {
            return Err(removed());
        }
        while self.next < visible_end && !self.is_full {
            let max_records @ 1.. = control.room(broker, self.partition).min(PAGE_RECORDS) else {
                break;
            };
            let before = self.records.len();
            let limit = self.limit.min(before + gathered.limit.saturating_sub(gathered.bytes));
            if limit <= before && gathered.bytes > 0 {
                self.is_full = true;
                break;
            }
            let max_bytes = limit.saturating_sub(before) as u64;
            let options = ReadOptions {
                max_records,
                max_bytes,
                wait: Duration::ZERO,
                filter: None,
                include_hidden: false,
                reader: Reader::Kafka,
                memory: gathered.memory.clone(),
            };
            let page = broker.read(stream, self.partition, self.next, &options).await?;
            if page.was_overtaken {
                self.is_full = true;
                return if before == 0 { Err(removed()) } else { Ok(()) };
            }
            self.records.reserve(page.bytes as usize + RECORD_OVERHEAD_BYTES * page.records.len());
            // The first record of an answer is given whatever its size, so that a consumer can always go on.
            let limit_of =
                |index| if gathered.bytes == 0 && index == 0 { usize::MAX } else { limit };
            let taken = page
                .records
                .iter()
                .enumerate()
                .take_while(|(index, it)| {
                    self.records.push((it.offset, it.time), &it.content(), limit_of(*index))
                })
                .count();
            caller.has_read(page.records[..taken].iter());
            (self.next, self.is_full) = page
                .records
                .get(taken)
                .map_or((page.next_offset, false), |left| (left.offset, true));
            control.charge(broker, self.partition, taken);
            self.reached =
                page.records[..taken].last().map_or(self.reached, |it| it.offset.plus(1));
            if self.next >= visible_end && self.reached < visible_end {
                self.records.pass(Offset(visible_end.0 - 1));
                self.reached = visible_end;
            }
            gathered.bytes += self.records.len() - before;
            gathered.memory.resize(2 * gathered.bytes);
        }
        Ok(())
    }
}

pub async fn fetch(request: Request, asked: FetchRequest) -> FetchResponse {
    if asked.session_id != 0 && asked.session_epoch > 0 {
        return build!(FetchResponse { error_code: Code::FetchSessionIdNotFound.code() });
    }
    let deadline =
        Instant::now() + to_duration(asked.max_wait_ms).min(Duration::from_millis(limits::WAIT_MS));
    let debt = request
        .caller
        .debt(&RATES)
        .map_err(|refusal| Failure::from(request.caller.refused(refusal)));
    let topics: Vec<_> = asked
        .topics
        .iter()
        .map(|it| debt.clone().and_then(|_| request.topic(&READ, &it.topic)))
        .collect();
    let named = || asked.topics.iter().zip(&topics);
    let shards = named()
        .flat_map(|(it, topic)| shards_of(topic, it.partitions.iter().map(|it| it.partition)))
        .collect();
    let fresh = request.catch_up(shards).await;
    let mut parts = Vec::new();
    for (it, topic) in named() {
        parts.extend(it.partitions.iter().map(|it| {
            fresh.partition(topic, it.partition).map(|place| PartitionFetch::new(place, it))
        }));
    }
    let limit = u64::try_from(asked.max_bytes)
        .unwrap_or(0)
        .min(limits::PAGE_BYTES)
        .min(request.caller.read_rate().unwrap_or(u64::MAX));
    let mut gathered = Gathered {
        bytes: 0,
        limit: limit as usize,
        memory: request.session.connection.reserve(Direction::Out),
    };
    match debt {
        // A client that has not waited as it was told to gets nothing, and not at once.
        Ok(Some((debt, _))) => drop(
            request
                .session
                .connection
                .stopping
                .run_until_cancelled(tokio::time::sleep_until(deadline.min(Instant::now() + debt)))
                .await,
        ),
        _ => {
            gather(
                &request,
                &topics,
                &mut parts,
                &mut gathered,
                (asked.min_bytes.try_into().unwrap_or(0), deadline),
            )
            .await
        }
    }
    let mut parts = parts.into_iter();
    let responses = asked.topics.into_iter().map(|it| {
        let partitions = it
            .partitions
            .iter()
            .zip(&mut parts)
            .map(|(it, part)| answer(&request, it.partition, part));
        build!(FetchableTopicResponse { partitions: partitions.collect(), topic: it.topic })
    });
    build!(FetchResponse {
        responses: responses.collect(),
        throttle_time_ms: to_ms(request.caller.throttle(&RATES))
    })
}

/// Ends when there is enough, or a failure to tell, or the time is up.
async fn gather(
    request: &Request,
    topics: &[Outcome<Topic>],
    parts: &mut [Outcome<PartitionFetch>],
    gathered: &mut Gathered,
    (least_bytes, deadline): (usize, Instant),
) {
    let mut watches: Vec<_> =
        topics.iter().flatten().map(|it| request.broker().watch(&it.stream)).collect();
    loop {
        let mut controls = HashMap::new();
        for Topic { stream, .. } in topics.iter().flatten() {
            if let Entry::Vacant(unknown) = controls.entry(stream.id) {
                unknown.insert(request.broker().fetch_control(stream, || request.client()).await);
            }
        }
        for part in parts.iter_mut() {
            let Ok(open) = part else { continue };
            let outcome = match &controls[&open.topic.stream.id] {
                Ok(control) => open.gather(request, control, gathered).await,
                Err(error) => Err(error.clone().into()),
            };
            if let Err(failure) = outcome {
                *part = Err(failure);
            }
        }
        let is_over =
            Instant::now() >= deadline || watches.first().is_none_or(|it| it.is_stopping());
        // What it has gathered is not kept from others for the sake of more.
        let holds_much = gathered.bytes > SMALL_BYTES;
        if is_over
            || holds_much && gathered.memory.is_contended()
            || gathered.bytes >= least_bytes
            || parts.iter().any(Result::is_err)
            || parts.iter().flatten().all(|it| it.is_full)
        {
            return;
        }
        let is_throttled = controls.values().flatten().any(FetchControl::has_throttle);
        let deadline = if is_throttled || holds_much {
            deadline.min(Instant::now() + THROTTLE_NAP)
        } else {
            deadline
        };
        let (mut revocations, mut changes) = (Vec::new(), Vec::new());
        for (topic, watch) in topics.iter().flatten().zip(&mut watches) {
            revocations.push(topic.caller.revoked().boxed());
            changes.push(watch.changed(deadline).boxed());
        }
        tokio::select! {
            biased;
            // The client's next fetch is refused.
            _ = select_all(revocations) => return,
            _ = select_all(changes) => {}
        }
    }
}

fn answer(request: &Request, partition_index: i32, part: Outcome<PartitionFetch>) -> PartitionData {
    let outcome = part.and_then(|it| {
        Ok((request.broker().with_partition(&it.topic.stream, it.partition, bounds)?, it))
    });
    let outcome = outcome.map_err(|failure| failure.if_passing(Code::NotLeaderOrFollower));
    let error_code = request.code(&outcome);
    let Ok(((first, end), part)) = outcome else {
        return build!(PartitionData { partition_index, error_code, high_watermark: -1 });
    };
    let high_watermark = end.max(part.from).0.cast_signed();
    build!(PartitionData {
        partition_index,
        high_watermark,
        last_stable_offset: high_watermark,
        log_start_offset: first.0.cast_signed(),
        records: Some(part.records.finish().into()),
    })
}
