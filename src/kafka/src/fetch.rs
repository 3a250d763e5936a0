//! Fetch. Each request stands by itself: there are no fetch sessions.

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        FetchRequest, FetchResponse,
        fetch_request::FetchPartition,
        fetch_response::{FetchableTopicResponse, PartitionData},
    },
};
use mq_actors::{Page, StoredRecord};
use mq_api::build;
use mq_gateway::{Encoder, Fetch};
use mq_model::Offset;

use crate::{
    apis::policy,
    batch::BatchWriter,
    failure::Outcome,
    request::{Request, Topic, shards_of, to_duration, to_ms},
};

policy!(READ: READ, "Fetch");

/// Roughly how many bytes more a record takes in a batch than in storage.
const RECORD_OVERHEAD_BYTES: usize = 8;

type PartitionFetch = mq_gateway::PartitionFetch<BatchWriter>;

impl Encoder for BatchWriter {
    fn written(&self) -> usize {
        self.len()
    }

    fn prepare(&mut self, page: &Page) {
        self.reserve(page.bytes as usize + RECORD_OVERHEAD_BYTES * page.records.len());
    }

    fn add(&mut self, record: &StoredRecord, limit: usize) -> bool {
        self.push((record.offset, record.time), &record.content(), limit)
    }

    fn skip_through(&mut self, last: Offset) {
        self.pass(last);
    }
}

fn start((topic, partition): (&Topic, u32), asked: &FetchPartition) -> PartitionFetch {
    // A negative offset becomes a huge one, and so is out of range.
    let from = Offset(asked.fetch_offset.cast_unsigned());
    let max_bytes = asked.partition_max_bytes.try_into().unwrap_or(0);
    PartitionFetch::new(topic.clone(), partition, from, max_bytes)
}

pub async fn fetch(request: Request, asked: FetchRequest) -> FetchResponse {
    if asked.session_id != 0 && asked.session_epoch > 0 {
        return build!(FetchResponse { error_code: Code::FetchSessionIdNotFound.code() });
    }
    let max_bytes = asked.max_bytes.try_into().unwrap_or(0);
    let mut fetch = Fetch::new(&request.caller, to_duration(asked.max_wait_ms), max_bytes);
    let open = |name: &str| {
        fetch.check_quota()?;
        request.topic(&READ, name)
    };
    let topics = Vec::from_iter(asked.topics.iter().map(|it| open(&it.topic)));
    let named = || asked.topics.iter().zip(&topics);
    let shards = named()
        .flat_map(|(it, topic)| shards_of(topic, it.partitions.iter().map(|it| it.partition)))
        .collect();
    let fresh = request.catch_up(shards).await;
    let mut parts = Vec::new();
    for (it, topic) in named() {
        parts.extend(
            it.partitions
                .iter()
                .map(|it| fresh.partition(topic, it.partition).map(|place| start(place, it))),
        );
    }
    let streams = Vec::from_iter(topics.into_iter().flatten());
    let min_bytes = asked.min_bytes.try_into().unwrap_or(0);
    fetch.run(&streams, &mut parts, min_bytes, || request.client()).await;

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
        throttle_time_ms: to_ms(fetch.throttle())
    })
}

fn answer(request: &Request, partition_index: i32, part: Outcome<PartitionFetch>) -> PartitionData {
    let outcome = part
        .map(|it| (it.visible, it))
        .map_err(|failure| failure.if_passing(Code::NotLeaderOrFollower));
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
