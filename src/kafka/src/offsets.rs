//! Finding offsets, and deleting the records before one.

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
        OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
        delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult},
        list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse},
        offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult},
    },
};
use mq_actors::Start;
use mq_api::build;
use mq_model::{Offset, Reader, Timestamp};

use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, shards_of, to_reader},
};

policy!(SHOW: STREAM_SHOW, "ListOffsets");
policy!(SHOW_EPOCH: STREAM_SHOW, "OffsetForLeaderEpoch");
policy!(PURGE: PURGE, "DeleteRecords");
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const LATEST_TIME: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_ARCHIVED: i64 = -5;

/// Gives the offset and its record's time, each -1 if there is none.
async fn find(
    request: &Request,
    (topic, partition): (&Topic, u32),
    (time, reader): (i64, Reader),
) -> Outcome<(i64, i64)> {
    let (records, stream) = (request.broker().records(), &topic.stream);
    let bounds = records.bounds(stream, partition).await?;
    let ((first, end), untimed) =
        (bounds.visible_to(reader), |it: Offset| Ok((it.0.cast_signed(), -1)));
    let found = match time {
        EARLIEST => return untimed(first),
        LATEST => return untimed(end),
        EARLIEST_LOCAL => return untimed(first.max(bounds.first_local)),
        LATEST_ARCHIVED if bounds.first_local > bounds.first_offset => {
            return untimed(Offset(bounds.first_local.0 - 1));
        }
        LATEST_ARCHIVED => None,
        LATEST_TIME => records.find_latest(stream, partition).await?,
        ..0 => {
            return Err(Failure::new(
                Code::UnsupportedVersion,
                "a time is -1 to -5, or since 1970",
            ));
        }
        _ => records.find_by_record_time(stream, partition, Timestamp(time)).await?,
    };
    let readable = found.filter(|(offset, _)| *offset < end || reader == Reader::KafkaUncommitted);
    Ok(readable.map_or((-1, -1), |(offset, time)| (offset.0.cast_signed(), time.0)))
}

pub async fn list(request: &Request, asked: ListOffsetsRequest) -> ListOffsetsResponse {
    let reader = to_reader(asked.isolation_level);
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
                Ok(place) => {
                    let (time, epoch) = (
                        part.timestamp,
                        request.check_leader_epoch(place, part.current_leader_epoch),
                    );
                    async { Ok((epoch?, find(request, place, (time, reader)).await?)) }.await
                }
                Err(failure) => Err(failure),
            };
            let outcome = outcome.map_err(|failure| failure.if_passing(Code::NotLeaderOrFollower));
            let (error_code, (epoch, (offset, timestamp))) =
                (request.code(&outcome), outcome.unwrap_or((-1, (-1, -1))));
            partitions.push(build!(ListOffsetsPartitionResponse {
                partition_index: part.partition_index,
                error_code,
                offset,
                timestamp,
                leader_epoch: if request.version < 4 || offset < 0 { -1 } else { epoch },
            }));
        }
        topics.push(build!(ListOffsetsTopicResponse { name: it.name, partitions }));
    }
    build!(ListOffsetsResponse { topics })
}

/// A client asks this to learn whether a new leader has lost records that it has read. None ever has,
/// so every epoch reaches to the partition's end.
pub async fn for_leader_epoch(
    request: &Request,
    asked: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let mut topics = Vec::new();
    for it in asked.topics {
        let (topic, mut partitions) = (request.topic(&SHOW_EPOCH, &it.topic), Vec::new());
        let fresh = request
            .catch_up(shards_of(&topic, it.partitions.iter().map(|it| it.partition)).collect())
            .await;
        for part in &it.partitions {
            let found = async {
                let place = fresh.partition(&topic, part.partition)?;
                let epoch = request.check_leader_epoch(place, part.current_leader_epoch)?;
                let bounds = request.broker().records().bounds(&place.0.stream, place.1).await?;
                Ok((part.leader_epoch.min(epoch), bounds.end_offset.0.cast_signed()))
            };
            let outcome =
                found.await.map_err(|it: Failure| it.if_passing(Code::NotLeaderOrFollower));
            let (error_code, (leader_epoch, end_offset)) =
                (request.code(&outcome), outcome.unwrap_or((-1, -1)));
            partitions.push(build!(EpochEndOffset {
                partition: part.partition,
                error_code,
                leader_epoch,
                end_offset
            }));
        }
        topics.push(build!(OffsetForLeaderTopicResult { topic: it.topic, partitions }));
    }
    build!(OffsetForLeaderEpochResponse { topics })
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
