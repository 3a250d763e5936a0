//! Looking at a stream's storage, and compacting it.

use std::collections::BTreeMap;

use axum::{Json, http::Uri};
use mq_actors::{ListedSegment, object_name};
use mq_api::{
    CompactionOutcome, ConsumerLoss, ListQuery, PartitionRemoval, Retention, RetentionPlan,
    RetentionQuery, SegmentInfo, SegmentList, SegmentLocation, TieringQuery, TieringReadiness,
    build,
};
use mq_gateway::Caller;
use mq_model::{Place, StreamPatch};

use super::{
    Answer, State, page_size, page_start,
    streams::{show_when_full, to_when_full},
};
use crate::{
    extract::{NoQuery, Query, StreamPath},
    json::to_time,
};

/// These routes are served without `/v1` too. Gives the address with it.
pub fn versioned(uri: &Uri) -> Option<Uri> {
    let part = uri.path().strip_prefix("/streams/")?.split('/').nth(1)?;
    matches!(part, "retention" | "tiering" | "catalog" | "quarantine").then_some(())?;
    format!("/v1{}", uri.path_and_query()?).parse().ok()
}

fn describe(
    caller: &Caller,
    ListedSegment { key, segment, is_closed, .. }: &ListedSegment,
) -> SegmentInfo {
    build!(SegmentInfo {
        partition: key.partition,
        first_offset: segment.base_offset.0,
        end_offset: segment.end_offset.0,
        first_time: to_time(segment.first_time),
        last_time: to_time(segment.last_time),
        records: segment.records.into(),
        bytes: segment.bytes,
        checksum: format!("{:08x}", segment.checksum),
        location: match segment.place {
            Place::Local => SegmentLocation::Local,
            Place::Uploading(_) => SegmentLocation::Uploading,
            Place::Archived(_) => SegmentLocation::Archived,
        },
        closed: *is_closed,
        // Its name has an id from the counter that all tenants share.
        object: segment
            .object(*key)
            .filter(|_| caller.principal().is_broker_admin())
            .map(object_name),
    })
}

fn page<'a>(
    all: &'a [ListedSegment],
    page: Option<&str>,
    max_records: Option<u32>,
) -> Answer<(&'a [ListedSegment], Option<String>)> {
    let (start, size) = (page_start(page)?, page_size(max_records)?);
    let rest =
        &all[all.partition_point(|it| (it.key.partition, it.segment.base_offset.0) < start)..];
    Ok((
        &rest[..size.min(rest.len())],
        rest.get(size).map(|it| format!("{}:{}", it.key.partition, it.segment.base_offset)),
    ))
}

/// Say what a retention would remove now, and which consumers would lose unread records.
#[utoipa::path(get, path = "/v1/streams/{stream}/retention/dry-run", tag = "storage", params(RetentionQuery),
    responses((status = 200, description = "The plan; nothing has changed", body = RetentionPlan)))]
pub async fn retention_dry_run(
    app: State,
    StreamPath(name): StreamPath,
    Query(query): Query<RetentionQuery>,
) -> Answer<Json<RetentionPlan>> {
    let patch = StreamPatch {
        max_bytes: query.max_bytes,
        max_age_ms: query.max_age_ms,
        when_full: query.when_full.map(to_when_full),
        ..StreamPatch::default()
    };
    let ((config, removals), mut losses) = (
        app.broker.storage().try_retention(app.broker.stream(&name)?, &patch).await?,
        BTreeMap::<_, u64>::new(),
    );
    removals
        .iter()
        .flat_map(|it| &it.losses)
        .for_each(|(component, records)| *losses.entry(component.clone()).or_default() += records);
    let partitions = removals.iter().map(|it| {
        build!(PartitionRemoval {
            partition: it.partition,
            first_offset: it.first_offset.0,
            removed_records: it.records,
            removed_bytes: it.bytes
        })
    });
    Ok(Json(build!(RetentionPlan {
        stream: name.to_string(),
        retention: build!(Retention { max_age_ms: config.max_age_ms, max_bytes: config.max_bytes }),
        when_full: show_when_full(config.when_full),
        removed_records: removals.iter().map(|it| it.records).sum(),
        removed_bytes: removals.iter().map(|it| it.bytes).sum(),
        partitions: partitions.collect(),
        consumers: losses
            .into_iter()
            .map(|(component, unread_records)| build!(ConsumerLoss { component, unread_records }))
            .collect(),
    })))
}

/// Say which segments could be archived, what blocks the others, and what the archive has.
#[utoipa::path(get, path = "/v1/streams/{stream}/tiering/readiness", tag = "storage", params(TieringQuery),
    responses((status = 200, description = "The report, even if there is no archive", body = TieringReadiness)))]
pub async fn tiering_readiness(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    Query(query): Query<TieringQuery>,
) -> Answer<Json<TieringReadiness>> {
    let stream = app.broker.stream(&name)?;
    let max_age_ms = query.max_age_ms.unwrap_or(stream.config.local_age_ms);
    let all = app.broker.storage().segments(&stream, max_age_ms).await?;
    let (shown, next_page) = page(&all, query.page.as_deref(), query.max_records)?;
    let blockers = [
        ("archive_not_configured", !app.broker.storage().has_archive()),
        ("archive_unavailable", app.broker.monitor().health().archive_failure.is_some()),
        ("tiering_disabled", !stream.config.is_tiered),
    ];
    let blockers: Vec<_> = blockers
        .into_iter()
        .filter(|(_, blocks)| *blocks)
        .map(|(code, _)| code.to_owned())
        .collect();
    let total = |is_archived| {
        let counted =
            all.iter().filter(|it| it.segment.is_archived() == is_archived && it.blocker.is_none());
        counted.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.segment.bytes))
    };
    let ((eligible_segments, eligible_bytes), (archived_segments, archived_bytes)) =
        (total(false), total(true));
    let with_blocker = |it: &ListedSegment| {
        let mut info = describe(&caller, it);
        info.blocker = it.blocker.map(|blocker| blocker.as_str().to_owned());
        info
    };
    let (manifest, segments) =
        shown.iter().map(with_blocker).partition(|it| it.location == SegmentLocation::Archived);
    Ok(Json(build!(TieringReadiness {
        stream: name.to_string(),
        ready: blockers.is_empty(),
        blockers,
        max_age_ms,
        eligible_segments,
        eligible_bytes,
        archived_segments,
        archived_bytes,
        segments,
        manifest,
        next_page
    })))
}

/// List a stream's segments.
#[utoipa::path(get, path = "/v1/streams/{stream}/catalog", tag = "storage", params(ListQuery),
    responses((status = 200, description = "One page", body = SegmentList)))]
pub async fn list_segments(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    Query(query): Query<ListQuery>,
) -> Answer<Json<SegmentList>> {
    super::refuse_search(&query)?;
    let all = app.broker.storage().segments(&*app.broker.stream(&name)?, 0).await?;
    let (shown, next_page) = page(&all, query.page.as_deref(), query.max_records)?;
    Ok(Json(build!(SegmentList {
        segments: shown.iter().map(|it| describe(&caller, it)).collect(),
        next_page
    })))
}

/// Compact a stream whose cleanup is `compact` now, without waiting until that is due.
///
/// Compaction stops before a record that is being delivered or is in quarantine. It takes about 13 MiB of memory
/// however many keys there are, and disk for one more segment. A consumer that is behind gets only each key's last
/// record, and counts no loss.
#[utoipa::path(post, path = "/v1/streams/{stream}/compact", tag = "storage",
    responses((status = 200, description = "It is done", body = CompactionOutcome)))]
pub async fn compact(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    _: NoQuery,
) -> Answer<Json<CompactionOutcome>> {
    let done = app.broker.storage().compact(&*app.broker.stream(&name)?).await?;
    let outcome = build!(CompactionOutcome {
        removed_records: done.removed_records,
        freed_bytes: done.freed_bytes
    });
    caller.record(&outcome).await?;
    Ok(Json(outcome))
}
