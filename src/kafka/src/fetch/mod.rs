//! Fetch.

mod session;

use std::collections::HashMap;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        FetchRequest, FetchResponse, TopicName,
        fetch_response::{FetchableTopicResponse, PartitionData},
    },
};
use mq_actors::{Page, StoredRecord};
use mq_api::build;
use mq_gateway::{Encoder, Fetch};
use mq_model::Offset;

pub use self::session::FetchSession;
use self::session::{Plan, TopicKey, Wanted};
use crate::{
    apis::policy,
    batch::BatchWriter,
    failure::Outcome,
    request::{Request, Topic, shards_of, to_duration, to_ms, to_reader},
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

fn start(
    request: &Request,
    (topic, partition): (&Topic, u32),
    asked: &Wanted,
) -> Outcome<PartitionFetch> {
    let epoch = request.check_leader_epoch((topic, partition), asked.leader_epoch)?;
    let writer = BatchWriter::for_stream(&topic.stream.config, epoch, request.version >= 10);
    // A negative offset becomes a huge one, and so is out of range.
    let from = Offset(asked.offset.cast_unsigned());
    Ok(PartitionFetch::new(
        topic.clone(),
        partition,
        (from, asked.max_bytes.try_into().unwrap_or(0)),
        writer,
    ))
}

/// The session is changed at once, so in the order of the requests.
pub fn fetch(request: Request, asked: FetchRequest) -> impl Future<Output = FetchResponse> {
    let plan = FetchSession::plan(&mut request.state.fetch_session.lock(), &asked);
    async move {
        match plan {
            Ok(plan) => read(request, asked, plan).await,
            Err(code) => build!(FetchResponse { error_code: code.code() }),
        }
    }
}

async fn read(request: Request, asked: FetchRequest, plan: Plan) -> FetchResponse {
    let (reader, max_bytes) =
        (to_reader(asked.isolation_level), asked.max_bytes.try_into().unwrap_or(0));
    let mut fetch = Fetch::new(&request.caller, reader, to_duration(asked.max_wait_ms), max_bytes);
    let mut topics = HashMap::new();
    for Wanted { topic, .. } in &plan.partitions {
        topics.entry(topic).or_insert_with(|| {
            fetch.check_quota()?;
            match request.version {
                ..13 => request.topic(&READ, &topic.0),
                _ => request.topic_by_id(&READ, topic.1),
            }
        });
    }
    let shards = plan
        .partitions
        .iter()
        .flat_map(|it| shards_of(&topics[&it.topic], [it.partition].into_iter()));
    let fresh = request.catch_up(shards.collect()).await;
    let begin =
        |it: &Wanted| start(&request, fresh.partition(&topics[&it.topic], it.partition)?, it);
    let mut parts = Vec::from_iter(plan.partitions.iter().map(begin));
    let streams = Vec::from_iter(topics.into_values().flatten());
    fetch
        .run(&streams, &mut parts, asked.min_bytes.try_into().unwrap_or(0), || request.client())
        .await;

    let (mut responses, mut served) = (Vec::<(TopicKey, Vec<_>)>::new(), Vec::new());
    for (wanted, part) in plan.partitions.into_iter().zip(parts) {
        let data = answer(&request, wanted.partition, part);
        let told = (data.error_code == 0).then_some([
            data.log_start_offset,
            data.last_stable_offset,
            data.high_watermark,
        ]);
        let has_records = data.records.as_ref().is_some_and(|it| !it.is_empty());
        if has_records || told.is_none() || told != wanted.told {
            match responses.last_mut().filter(|(topic, _)| *topic == wanted.topic) {
                Some((_, all)) => all.push(data),
                None => responses.push((wanted.topic.clone(), vec![data])),
            }
        }
        served.push((has_records, Wanted { told, ..wanted }));
    }
    if plan.session_id != 0 {
        // Those that got records go last, or the first partitions could fill every answer.
        served.sort_by_key(|(has_records, _)| *has_records);
        let partitions = served.into_iter().map(|(_, it)| it).collect();
        FetchSession::remember(
            &mut request.state.fetch_session.lock(),
            Plan { partitions, ..plan },
        );
    }
    let describe = |(TopicKey(name, topic_id), partitions)| {
        build!(FetchableTopicResponse {
            topic: TopicName(name.to_string().into()),
            topic_id,
            partitions
        })
    };
    build!(FetchResponse {
        session_id: plan.session_id,
        responses: responses.into_iter().map(describe).collect(),
        throttle_time_ms: to_ms(fetch.throttle())
    })
}

/// Aborted records are left out for a consumer that wants none, so it needs no list of them.
fn answer(request: &Request, partition_index: i32, part: Outcome<PartitionFetch>) -> PartitionData {
    let outcome = part.map_err(|failure| failure.if_passing(Code::NotLeaderOrFollower));
    let error_code = request.code(&outcome);
    let Ok(part) = outcome else {
        return build!(PartitionData { partition_index, error_code, high_watermark: -1 });
    };
    let (first, end) = part.visible;
    let stable_end = if part.stable_end < end { part.stable_end } else { end.max(part.from) };
    build!(PartitionData {
        partition_index,
        high_watermark: end.max(part.from).0.cast_signed(),
        last_stable_offset: stable_end.0.cast_signed(),
        log_start_offset: first.0.cast_signed(),
        records: Some(part.records.finish().into()),
    })
}
