//! Consumer groups.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use mq_actors::{Page, PollStart};
use mq_api::{
    Assignment, CommitRequest, CursorInfo, GroupInfo, GroupList, GroupSettings, HeartbeatRequest,
    ListQuery, MemberInfo, MemberRequest, PollRequest, PollResponse, Position, SeekRequest, build,
};
use mq_gateway::Caller;
use mq_model::{GroupDef, Offset, StreamDef};

use super::{
    Answer, State, json_response, list_page, put_status,
    read::{end_of_page, read_options, seek_target, write_records},
};
use crate::{
    app::App,
    etag::{self, Tagged, tagged},
    extract::{GroupPath, JsonBody, NoQuery, Query, StreamPath},
};

fn to_cursor(it: mq_actors::CursorInfo) -> CursorInfo {
    build!(CursorInfo {
        partition: it.partition,
        next_offset: it.next_offset.0,
        end_offset: it.end_offset.0,
        lag: it.lag,
        lost: it.lost
    })
}

fn to_positions(assignment: &mq_actors::Assignment, pages: &[(u32, Page)]) -> Vec<Position> {
    let position = |&(partition, next): &(u32, Offset)| {
        let skipped_records = pages
            .iter()
            .find(|(read, _)| *read == partition)
            .map_or(0, |(_, page)| page.skipped_records);
        build!(Position { partition, next_offset: next.0, skipped_records })
    };
    assignment.positions.iter().map(position).collect()
}

async fn describe(app: &App, stream: &Arc<StreamDef>, group: GroupDef) -> Answer<GroupInfo> {
    let concerns = app.broker.monitor().group_concerns(stream, &group).await?;
    let info = app.broker.groups().describe(stream, group).await?;
    let members = info.members.into_iter().map(|it| {
        build!(MemberInfo {
            consumer_id: it.consumer,
            partitions: it.partitions,
            lease_remaining_ms: it.lease_remaining_ms
        })
    });
    Ok(build!(GroupInfo {
        etag: etag::of(info.def.version),
        state: super::attention::state_of(info.def.control, &concerns),
        name: info.def.name.to_string(),
        stream: stream.name.to_string(),
        lease_ms: info.def.lease_ms,
        paused: info.def.control.is_paused,
        lag: info.cursors.iter().map(|cursor| cursor.lag).sum(),
        lost: info.cursors.iter().map(|cursor| cursor.lost).sum(),
        members: members.collect(),
        partitions: info.cursors.into_iter().map(to_cursor).collect(),
    }))
}

/// List a stream's groups by name.
#[utoipa::path(get, path = "/v1/streams/{stream}/groups", tag = "groups", params(ListQuery),
    responses((status = 200, description = "One page", body = GroupList)))]
pub async fn list_groups(
    app: State,
    StreamPath(name): StreamPath,
    Query(query): Query<ListQuery>,
) -> Answer<Json<GroupList>> {
    let stream = app.broker.stream(&name)?;
    let (defs, next_page) = list_page(
        &query,
        |after, count| app.broker.groups().list(&stream, after.as_ref(), count),
        |it| &it.name,
    )?;
    let mut groups = Vec::new();
    for group in defs {
        groups.push(describe(&app, &stream, group).await?);
    }
    Ok(Json(build!(GroupList { groups, next_page })))
}

/// Describe a group: its members, cursors and lag.
#[utoipa::path(get, path = "/v1/streams/{stream}/groups/{group}", tag = "groups",
    responses((status = 200, description = "The group", body = GroupInfo)))]
pub async fn get_group(
    app: State,
    GroupPath(stream, name): GroupPath,
    _: NoQuery,
) -> Answer<Tagged<GroupInfo>> {
    let stream = app.broker.stream(&stream)?;
    let group = app.broker.groups().get(&stream, &name)?;
    Ok(tagged(group.version, describe(&app, &stream, group).await?))
}

/// Create a group, or change its settings.
///
/// A read, poll, commit or seek creates a group too.
#[utoipa::path(put, path = "/v1/streams/{stream}/groups/{group}", tag = "groups", request_body = Option<GroupSettings>,
    responses((status = 201, description = "Created", body = GroupInfo), (status = 200, description = "Updated", body = GroupInfo)))]
pub async fn put_group(
    app: State,
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<GroupSettings>,
) -> Answer<(StatusCode, Tagged<GroupInfo>)> {
    let open = caller.open_stream()?;
    let (created, group) = open.put_group(&name, settings.lease_ms, &settings).await?;
    Ok((put_status(created), tagged(group.version, describe(&app, &open.stream, group).await?)))
}

/// Delete a group and its cursors.
#[utoipa::path(delete, path = "/v1/streams/{stream}/groups/{group}", tag = "groups", responses((status = 204, description = "Deleted")))]
pub async fn delete_group(
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.open_stream()?.delete_group(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Join the group or stay in it, and read.
///
/// Records that have not been committed come again, unless `after_poll` names the poll that gave them.
/// Members share the partitions by lease. A partition's new owner starts at the cursor.
///
/// Only a member's newest poll gets records, and an earlier one that still waits ends with 503. While the group has
/// Kafka members, a poll is 409 `group_conflict`. A group's name may be any text of up to 1 KiB without control
/// characters, other than `.` and `..`.
#[utoipa::path(post, path = "/v1/streams/{stream}/groups/{group}/poll", tag = "groups", request_body = PollRequest,
    responses((status = 200, description = "Records of the member's partitions", body = PollResponse)))]
pub async fn poll(
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
    JsonBody(request): JsonBody<PollRequest>,
) -> Answer {
    let open = caller.open_stream()?;
    let options =
        read_options(&caller, request.max_records, request.wait_ms, request.include_test)?;
    let start = match request.from_cursor {
        Some(true) => PollStart::Cursor,
        _ => request.after_poll.map_or(PollStart::Uncommitted, PollStart::After),
    };
    let polled = open.poll(&name, &request.consumer_id, start, &options).await?;

    let mut json = write_records(&open.stream, &polled.pages);
    json.raw(",\"poll_id\":").number(polled.id);
    json.raw(",\"generation\":")
        .number(polled.assignment.generation)
        .raw(",\"lease_ms\":")
        .number(polled.assignment.lease_ms);
    json.raw(",\"partitions\":")
        .value(&to_positions(&polled.assignment, &polled.pages))
        .raw(end_of_page(open.group(&name).is_ok_and(|it| it.control.is_paused)));
    Ok(json_response(StatusCode::OK, options.memory.hold(json.bytes)))
}

/// Keep a member's lease during long work.
///
/// It is 409 `fenced` once the lease has ended.
#[utoipa::path(post, path = "/v1/streams/{stream}/groups/{group}/heartbeat", tag = "groups", request_body = HeartbeatRequest,
    responses((status = 200, description = "What the member has now", body = Assignment)))]
pub async fn heartbeat(
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
    JsonBody(request): JsonBody<HeartbeatRequest>,
) -> Answer<Json<Assignment>> {
    let open = caller.open_stream()?;
    let held = open.heartbeat(&open.group(&name)?, &request.consumer_id, request.lease_ms).await?;
    Ok(Json(build!(Assignment {
        generation: held.generation,
        lease_ms: held.lease_ms,
        partitions: to_positions(&held, &[])
    })))
}

/// Give up a member's partitions at once.
#[utoipa::path(post, path = "/v1/streams/{stream}/groups/{group}/leave", tag = "groups", request_body = MemberRequest,
    responses((status = 200, description = "The group without it", body = GroupInfo)))]
pub async fn leave(
    app: State,
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
    JsonBody(request): JsonBody<MemberRequest>,
) -> Answer<Json<GroupInfo>> {
    let open = caller.open_stream()?;
    let group = open.group(&name)?;
    open.leave(&group, request.consumer_id).await?;
    describe(&app, &open.stream, group).await.map(Json)
}

/// Move a partition's cursor.
///
/// It is 409 `fenced` if the partition has passed to another member.
#[utoipa::path(post, path = "/v1/streams/{stream}/groups/{group}/commit", tag = "groups", request_body = CommitRequest,
    responses((status = 200, description = "The cursor, synced", body = CursorInfo)))]
pub async fn commit(
    app: State,
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
    JsonBody(request): JsonBody<CommitRequest>,
) -> Answer<Json<CursorInfo>> {
    let (open, partition) = (caller.open_stream()?, request.partition.unwrap_or(0));
    let commit = mq_actors::Commit {
        partition,
        next_offset: Offset(request.next_offset),
        consumer: request.consumer_id,
        generation: request.generation,
        ..Default::default()
    };
    let group = open.commit(&name, commit).await?;
    Ok(Json(to_cursor(app.broker.groups().cursor(&open.stream, &group, partition).await?)))
}

/// Move the group to an offset, a time, the start or the end.
///
/// Members go on from there, and commits of what they polled before are fenced.
#[utoipa::path(post, path = "/v1/streams/{stream}/groups/{group}/seek", tag = "groups", request_body = SeekRequest,
    responses((status = 200, description = "The group after the move", body = GroupInfo)))]
pub async fn seek(
    app: State,
    caller: Caller,
    GroupPath(_, name): GroupPath,
    _: NoQuery,
    JsonBody(request): JsonBody<SeekRequest>,
) -> Answer<Json<GroupInfo>> {
    let open = caller.open_stream()?;
    let group = open.seek_group(&name, request.partition, seek_target(&request)?, &request).await?;
    describe(&app, &open.stream, group).await.map(Json)
}
