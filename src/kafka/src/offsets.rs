//! Finding offsets, and deleting the records before one.

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
        delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult},
        list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse},
    },
};
use mq_actors::Start;
use mq_api::build;
use mq_model::{Offset, Timestamp};

use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, shards_of},
};

policy!(SHOW: STREAM_SHOW, "ListOffsets");
policy!(PURGE: PURGE, "DeleteRecords");
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

/// Gives the offset and its record's time, each -1 if there is none.
async fn find(
    request: &Request,
    (topic, partition): (&Topic, u32),
    time: i64,
) -> Outcome<(i64, i64)> {
    let (first, end) = topic.visible_range(partition).await?;
    Ok(match time {
        EARLIEST => (first.0.cast_signed(), -1),
        LATEST => (end.0.cast_signed(), -1),
        ..0 => {
            return Err(Failure::new(Code::UnsupportedVersion, "a time is -1, -2 or since 1970"));
        }
        _ => {
            let found = request
                .broker()
                .records()
                .find_by_record_time(&topic.stream, partition, Timestamp(time))
                .await?;
            found.map_or((-1, -1), |(offset, time)| (offset.0.cast_signed(), time.0))
        }
    })
}

pub async fn list(request: &Request, asked: ListOffsetsRequest) -> ListOffsetsResponse {
    let (mut topics, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
    for it in asked.topics {
        let (topic, mut partitions) = (request.topic(&SHOW, &it.name), Vec::new());
        let shards = shards_of(&topic, it.partitions.iter().map(|it| it.partition_index)).collect();
        let fresh = request.catch_up(shards).await;
        for part in &it.partitions {
            let outcome = match fresh.partition(&topic, part.partition_index) {
                Ok(_) if !seen.insert((it.name.clone(), part.partition_index)) => {
                    Err(Failure::new(Code::InvalidRequest, "a partition is named twice"))
                }
                Ok(place) => find(request, place, part.timestamp).await,
                Err(failure) => Err(failure),
            };
            let outcome = outcome.map_err(|failure| failure.if_passing(Code::NotLeaderOrFollower));
            let (error_code, (offset, timestamp)) =
                (request.code(&outcome), outcome.unwrap_or((-1, -1)));
            partitions.push(build!(ListOffsetsPartitionResponse {
                partition_index: part.partition_index,
                error_code,
                offset,
                timestamp
            }));
        }
        topics.push(build!(ListOffsetsTopicResponse { name: it.name, partitions }));
    }
    build!(ListOffsetsResponse { topics })
}

/// Gives the first offset that is left.
async fn purge((topic, partition): (&Topic, u32), before: i64) -> Outcome<Offset> {
    let end =
        if before == LATEST { Start::End } else { Start::Offset(Offset(before.cast_unsigned())) };
    Ok(topic.purge_before(partition, end).await.map_err(|error| topic.caller.refused(error))?)
}

pub async fn delete_records(
    request: &Request,
    asked: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let mut topics = Vec::new();
    for it in asked.topics {
        let (topic, mut partitions) = (request.topic(&PURGE, &it.name), Vec::new());
        let fresh = request
            .catch_up(topic.as_ref().map(|it| it.stream.shards.clone()).unwrap_or_default())
            .await;
        for part in &it.partitions {
            let outcome =
                async { purge(fresh.partition(&topic, part.partition_index)?, part.offset).await }
                    .await;
            partitions.push(build!(DeleteRecordsPartitionResult {
                partition_index: part.partition_index,
                error_code: request.code(&outcome),
                low_watermark: outcome.map_or(-1, |first| first.0.cast_signed()),
            }));
        }
        topics.push(build!(DeleteRecordsTopicResult { name: it.name, partitions }));
    }
    build!(DeleteRecordsResponse { topics })
}
