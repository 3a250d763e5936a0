//! Streams and their settings.

use axum::{Json, http::StatusCode};
use futures_util::{StreamExt, TryStreamExt};
use mq_actors::Broker;
use mq_api::{
    self as api, DurabilityMode, ListQuery, PartitionInfo, Retention, StreamInfo, StreamList,
    StreamSettings, StreamUpdateQuery, build,
};
use mq_gateway::{Caller, operations::ANY_GRANT};
use mq_model::{Cleanup, Durability, StreamConfig, StreamDef, StreamPatch, WhenFull};

use super::{Answer, State, list_page, put_status};
use crate::{
    etag::{self, Tagged, tagged},
    extract::{JsonBody, NoQuery, Query, StreamPath},
    json::to_time,
};

pub fn to_durability(mode: DurabilityMode) -> Durability {
    match mode {
        DurabilityMode::LocalAppend => Durability::LocalAppend,
        DurabilityMode::LocalFsync => Durability::LocalFsync,
        _ => Durability::Quorum,
    }
}

pub fn to_mode(durability: Durability) -> DurabilityMode {
    match durability {
        Durability::Unset | Durability::LocalAppend => DurabilityMode::LocalAppend,
        Durability::LocalFsync => DurabilityMode::LocalFsync,
        Durability::Quorum => DurabilityMode::Quorum,
    }
}

const CLEANUPS: [(api::Cleanup, Cleanup); 3] = [
    (api::Cleanup::Delete, Cleanup::Delete),
    (api::Cleanup::Acked, Cleanup::Acked),
    (api::Cleanup::Compact, Cleanup::Compact),
];

pub fn to_when_full(given: api::WhenFull) -> WhenFull {
    if given == api::WhenFull::Reject { WhenFull::Reject } else { WhenFull::DropOldest }
}

pub fn show_when_full(when_full: WhenFull) -> api::WhenFull {
    match when_full {
        WhenFull::DropOldest => api::WhenFull::DropOldest,
        WhenFull::Reject => api::WhenFull::Reject,
    }
}

fn show_floor(config: &StreamConfig) -> Option<DurabilityMode> {
    (config.durability_floor != Durability::Unset).then(|| to_mode(config.durability_floor))
}

/// A stream's settings as they are sent to a replica site.
pub fn to_settings(config: &StreamConfig) -> StreamSettings {
    let mut settings = StreamSettings::default()
        .partitions(config.partitions)
        .retention(
            api::RetentionSettings::default()
                .max_age_ms(config.max_age_ms)
                .max_bytes(config.max_bytes),
        )
        .when_full(show_when_full(config.when_full))
        .cleanup(CLEANUPS[config.cleanup as usize].0)
        .dedup_window_ms(config.dedup_window_ms)
        .max_record_bytes(config.max_record_bytes)
        .segment_bytes(config.segment_bytes)
        .protected(config.protected)
        .tombstone_grace_ms(config.tombstone_grace_ms)
        .tiering(
            api::TieringSettings::default()
                .enabled(config.is_tiered)
                .max_age_ms(config.local_age_ms),
        );
    settings.durability_mode = show_floor(config);
    settings
}

pub fn to_patch(settings: StreamSettings) -> StreamPatch {
    let tiering = settings.tiering.unwrap_or_default();
    let retention = settings.retention.unwrap_or_default();
    StreamPatch {
        topic: None,
        partitions: settings.partitions,
        max_age_ms: retention.max_age_ms,
        max_bytes: retention.max_bytes,
        when_full: settings.when_full.map(to_when_full),
        cleanup: CLEANUPS
            .into_iter()
            .find(|(wire, _)| Some(*wire) == settings.cleanup)
            .map(|(_, it)| it),
        dedup_window_ms: settings.dedup_window_ms,
        max_record_bytes: settings.max_record_bytes,
        segment_bytes: settings.segment_bytes,
        durability_floor: settings.durability_mode.map(to_durability),
        replicas: settings.replicas,
        protected: settings.protected,
        tombstone_grace_ms: settings.tombstone_grace_ms,
        is_tiered: tiering.enabled.or(tiering.max_age_ms.map(|_| true)),
        local_age_ms: tiering.max_age_ms,
    }
}

async fn describe(broker: &Broker, stream: &StreamDef) -> Answer<StreamInfo> {
    let (config, partitions) = (&stream.config, broker.streams().partitions(stream).await?);
    let holders = broker.streams().holders(stream).await.into_iter();
    let offsets = partitions.iter().map(|it| {
        build!(PartitionInfo {
            partition: it.partition,
            shard: stream.shards[it.partition as usize].0,
            leader: broker
                .cluster()
                .leader_name(stream.shards[it.partition as usize])
                .map(|it| it.to_string()),
            first_offset: it.first_offset.0,
            end_offset: it.end_offset.0,
            stored_bytes: it.bytes
        })
    });
    let holders = holders
        .map(|it| build!(api::Holder { component: it.target, bytes: it.bytes, share: it.share }));
    Ok(build!(StreamInfo {
        etag: etag::of(stream.version),
        name: stream.name.to_string(),
        id: stream.number,
        paused: stream.control.is_paused,
        created_at: to_time(stream.created_at),
        partitions: config.partitions,
        retention: build!(Retention { max_age_ms: config.max_age_ms, max_bytes: config.max_bytes }),
        when_full: show_when_full(config.when_full),
        cleanup: CLEANUPS[config.cleanup as usize].0,
        dedup_window_ms: config.dedup_window_ms,
        max_record_bytes: config.max_record_bytes,
        segment_bytes: config.segment_bytes,
        durability_mode: show_floor(config),
        replicas: config.replicas,
        protected: config.protected,
        tombstone_grace_ms: config.tombstone_grace_ms,
        kafka_configs: config.topic.0.as_ref().clone(),
        tiering: build!(api::Tiering {
            enabled: config.is_tiered,
            max_age_ms: config.local_age_ms
        }),
        replica_of: stream.upstream().last().map(ToString::to_string),
        records: partitions.iter().map(|it| it.records).sum(),
        archived_bytes: partitions.iter().map(|it| it.archived_bytes).sum(),
        stored_bytes: partitions.iter().map(|it| it.bytes).sum(),
        offsets: offsets.collect(),
        holders: holders.collect(),
    }))
}

/// List the streams that the caller has any grant on, by name.
#[utoipa::path(get, path = "/v1/streams", tag = "streams", params(ListQuery),
    responses((status = 200, description = "One page", body = StreamList)))]
pub async fn list_streams(
    app: State,
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<StreamList>> {
    let list = |after, count| caller.streams(ANY_GRANT, after, count);
    let (streams, next_page) = list_page(&query, list, |it| &it.name.name)?;
    let described = Vec::from_iter(streams.iter().map(|it| describe(&app.broker, it)));
    let streams = futures_util::stream::iter(described).buffered(16).try_collect().await?;
    Ok(Json(build!(StreamList { streams, next_page })))
}

/// Describe a stream.
#[utoipa::path(get, path = "/v1/streams/{stream}", tag = "streams",
    responses((status = 200, description = "The stream", body = StreamInfo)))]
pub async fn get_stream(
    app: State,
    StreamPath(name): StreamPath,
    _: NoQuery,
) -> Answer<Tagged<StreamInfo>> {
    let stream = app.broker.stream(&name)?;
    Ok(tagged(stream.version, describe(&app.broker, &stream).await?))
}

/// Create a stream, or confirm that it exists.
///
/// If it exists and a given field differs, the answer is 409 `stream_config_conflict`.
#[utoipa::path(put, path = "/v1/streams/{stream}", tag = "streams", request_body = Option<StreamSettings>,
    responses((status = 201, description = "Created", body = StreamInfo), (status = 200, description = "It exists", body = StreamInfo)))]
pub async fn put_stream(
    app: State,
    caller: Caller,

    _: NoQuery,
    JsonBody(settings): JsonBody<StreamSettings>,
) -> Answer<(StatusCode, Tagged<StreamInfo>)> {
    let (created, stream) = caller.create_stream(to_patch(settings.clone()), &settings).await?;
    Ok((put_status(created), tagged(stream.version, describe(&app.broker, &stream).await?)))
}

/// Change the given settings of a stream.
///
/// With `max_removed_records`, a change that would remove more is refused. Changing `cleanup` to `compact` lifts
/// the default age limit, and keeps any other.
#[utoipa::path(patch, path = "/v1/streams/{stream}", tag = "streams", request_body = StreamSettings, params(StreamUpdateQuery),
    responses((status = 200, description = "The stream as it now is", body = StreamInfo)))]
pub async fn patch_stream(
    app: State,
    caller: Caller,
    Query(query): Query<StreamUpdateQuery>,
    JsonBody(settings): JsonBody<StreamSettings>,
) -> Answer<Tagged<StreamInfo>> {
    if let Some(most) = query.max_removed_records {
        caller.check_retention(&to_patch(settings.clone()), most).await?;
    }
    let stream = caller.update_stream(to_patch(settings.clone()), &settings).await?;
    Ok(tagged(stream.version, describe(&app.broker, &stream).await?))
}

/// Delete a stream with its records, groups and subscriptions.
#[utoipa::path(delete, path = "/v1/streams/{stream}", tag = "streams", responses((status = 204, description = "Deleted")))]
pub async fn delete_stream(caller: Caller, _: NoQuery) -> Answer<StatusCode> {
    caller.delete_stream().await?;
    Ok(StatusCode::NO_CONTENT)
}
