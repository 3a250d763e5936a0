//! Receiving deliveries, settling them, and listing those that are not settled.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use mq_actors::{Delivery, DeliveryId, Settled, Subscription, Unsettled, clock};
use mq_api::{
    DeliveryInfo, DeliveryList, DeliveryQuery, DeliveryState, ExtendRequest, NackRequest,
    ReceiveRequest, ReceiveResponse, RejectRequest, SettleRequest, SettleResponse, build,
};
use mq_gateway::Caller;
use mq_model::{
    Refusal, limits,
    queue::{self, Entry, Slot, Verdict},
};

use super::{
    Answer, State,
    groups::check_consumer,
    json_response, page_size, page_start,
    read::{RECORD_OVERHEAD_BYTES, end_of_page, read_options},
    subscriptions::{find, not_stored},
};
use crate::{
    error::ApiError,
    extract::{JsonBody, NoQuery, Query, SubscriptionPath},
    json::{JsonWriter, to_time},
};

/// About what a delivery adds to its record in JSON.
const DELIVERY_OVERHEAD_BYTES: usize = 64;

fn write_id(json: &mut JsonWriter, id: DeliveryId) -> &mut JsonWriter {
    json.number(id.subscription)
        .raw("-")
        .number(id.partition.into())
        .raw("-")
        .number(id.slot.0)
        .raw("-")
        .number(id.token)
}

/// Text that is no delivery id becomes one that was never given, and so is stale like any other.
fn parse_id(text: &str) -> DeliveryId {
    let parse = || {
        let mut numbers = text.splitn(4, '-').map(|number| number.parse::<u64>().ok());
        let mut next = || numbers.next().flatten();
        Some(DeliveryId {
            subscription: next()?,
            partition: next()?.try_into().ok()?,
            slot: Slot(next()?),
            token: next()?,
        })
    };
    parse().unwrap_or(DeliveryId { subscription: u64::MAX, partition: 0, slot: Slot(0), token: 0 })
}

/// A worker's reason may be a whole stack trace, and a nack should not fail for that.
fn shortened(reason: Option<String>) -> Option<Arc<str>> {
    reason.map(|text| text[..text.floor_char_boundary(limits::LABEL_BYTES as usize)].into())
}

fn parse_ids(texts: &[String]) -> Answer<Vec<DeliveryId>> {
    if texts.len() > limits::BATCH_RECORDS {
        let message =
            format!("a request takes at most {} delivery ids; split it", limits::BATCH_RECORDS);
        return Err(Refusal::TooLarge(message).into());
    }
    Ok(texts.iter().map(|text| parse_id(text)).collect())
}

async fn settle(
    caller: &Caller,
    subscription: &Subscription,
    verdict: Verdict,
    texts: Vec<String>,
) -> Answer<SettleResponse> {
    let settled = caller.gateway.broker.settle(subscription, &verdict, &parse_ids(&texts)?).await;
    to_response(subscription, settled, texts).inspect(|response| caller.count(response.accepted, 0))
}

fn to_response(
    subscription: &Subscription,
    mut settled: Settled,
    mut texts: Vec<String>,
) -> Answer<SettleResponse> {
    if let Some((failed, error)) = settled.failed {
        let others = match failed.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        return Err(not_stored(
            subscription,
            &format!("the change to delivery {}{others}", texts[failed[0]]),
            error,
        ));
    }
    settled.stale.sort_unstable();
    let stale: Vec<_> =
        settled.stale.into_iter().map(|index| std::mem::take(&mut texts[index])).collect();
    Ok(build!(SettleResponse { accepted: (texts.len() - stale.len()) as u64, stale }))
}

/// Lease records to a consumer.
///
/// Each comes again when its lease ends, unless it has been settled by then.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/receive", tag = "deliveries", request_body = ReceiveRequest,
    responses((status = 200, description = "The deliveries, whose attempts are synced", body = ReceiveResponse)))]
pub async fn receive(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<ReceiveRequest>,
) -> Answer {
    let subscription = find(&app, &path)?;
    let options = read_options(&caller, request.max_records, request.wait_ms, None)?;
    check_consumer(&request.consumer_id)?;
    let acks = request.ack.unwrap_or_default();
    let (settled, received) =
        app.broker.receive(&subscription, &request.consumer_id, &parse_ids(&acks)?, &options).await;
    let acks = to_response(&subscription, settled, acks)?;
    caller.count_as("delivery.ack", acks.accepted, 0);
    let deliveries = match received {
        Ok(deliveries) => deliveries,
        // An error would say that the acks were not stored. The next receive will meet it.
        Err(_) if acks.accepted > 0 => Vec::new(),
        Err(error) => return Err(not_stored(&subscription, "new deliveries", error)),
    };

    let size = |it: &Delivery| {
        it.record.stored_bytes() as usize + RECORD_OVERHEAD_BYTES + DELIVERY_OVERHEAD_BYTES
    };
    let (mut json, seed) = (
        JsonWriter::with_capacity(64 + deliveries.iter().map(size).sum::<usize>()),
        subscription.stream.id_seed,
    );
    json.raw("{\"deliveries\":[");
    for Delivery { id, attempt, record } in &deliveries {
        write_id(json.separate().raw("{\"delivery_id\":\""), *id)
            .raw("\",\"attempt\":")
            .number((*attempt).into())
            .raw(",\"record\":");
        match id.slot.is_redriven() {
            true => drop(json.dead_record(seed, id.partition, record)),
            false => _ = json.record(seed, id.partition, record),
        }
        json.raw("}");
    }
    // The settings may have changed during the wait, before or after the leases were given.
    let latest = find(&app, &path).ok();
    let configs = latest.iter().map(|it| &it.def.config).chain([&subscription.def.config]);
    let lease_ms = configs.map(|it| it.lease_ms.min(it.max_processing_ms)).fold(u64::MAX, Ord::min);
    json.raw("],\"stale\":").value(&acks.stale).raw(",\"lease_ms\":").number(lease_ms).raw(
        end_of_page(deliveries.is_empty() && latest.is_some_and(|it| it.def.control.is_paused)),
    );
    caller.has_read(deliveries.iter().map(|delivery| &delivery.record));
    Ok(json_response(StatusCode::OK, options.memory.hold(json.bytes)))
}

/// Finish deliveries for good.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/ack", tag = "deliveries", request_body = SettleRequest,
    responses((status = 200, description = "The outcome, synced", body = SettleResponse)))]
pub async fn ack(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<SettleRequest>,
) -> Answer<Json<SettleResponse>> {
    settle(&caller, &find(&app, &path)?, Verdict::Ack, request.delivery_ids).await.map(Json)
}

/// Fail deliveries. Each is tried again after a backoff, or becomes a dead letter.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/nack", tag = "deliveries", request_body = NackRequest,
    responses((status = 200, description = "The outcome, synced", body = SettleResponse)))]
pub async fn nack(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<NackRequest>,
) -> Answer<Json<SettleResponse>> {
    let verdict = Verdict::Nack { reason: shortened(request.reason), delay_ms: request.delay_ms };
    settle(&caller, &find(&app, &path)?, verdict, request.delivery_ids).await.map(Json)
}

/// Lengthen leases, up to `max_processing_ms` from their start.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/extend", tag = "deliveries", request_body = ExtendRequest,
    responses((status = 200, description = "The outcome, synced", body = SettleResponse)))]
pub async fn extend(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<ExtendRequest>,
) -> Answer<Json<SettleResponse>> {
    request
        .lease_ms
        .map_or(Ok(()), |ms| Refusal::check_range("lease_ms", ms, 1..=limits::LEASE_MS))?;
    settle(
        &caller,
        &find(&app, &path)?,
        Verdict::Extend { lease_ms: request.lease_ms },
        request.delivery_ids,
    )
    .await
    .map(Json)
}

/// Give deliveries back at once, without using an attempt.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/release", tag = "deliveries", request_body = SettleRequest,
    responses((status = 200, description = "The outcome, synced", body = SettleResponse)))]
pub async fn release(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<SettleRequest>,
) -> Answer<Json<SettleResponse>> {
    settle(&caller, &find(&app, &path)?, Verdict::Release, request.delivery_ids).await.map(Json)
}

/// Make deliveries dead letters at once.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/reject", tag = "deliveries", request_body = RejectRequest,
    responses((status = 200, description = "The outcome, synced", body = SettleResponse)))]
pub async fn reject(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<RejectRequest>,
) -> Answer<Json<SettleResponse>> {
    settle(
        &caller,
        &find(&app, &path)?,
        Verdict::Reject { reason: shortened(request.reason) },
        request.delivery_ids,
    )
    .await
    .map(Json)
}

fn state_of(entry: &Entry) -> DeliveryState {
    match entry.state {
        queue::State::Leased { .. } => DeliveryState::InFlight,
        _ if entry.attempts > 0 => DeliveryState::Retrying,
        _ => DeliveryState::Waiting,
    }
}

fn describe(
    subscription: &Subscription,
    Unsettled { partition, slot, entry, labels }: Unsettled,
) -> DeliveryInfo {
    let (message_id, key) = labels.unzip();
    let mut info = build!(DeliveryInfo {
        state: state_of(&entry),
        partition,
        offset: entry.origin.0,
        message_id,
        key: key.flatten(),
        attempt: entry.attempts,
        age_ms: clock::now().ms_since(entry.since),
        reason: entry.reason.as_deref().map(str::to_owned),
        blocked_records: entry.behind.map_or(0, |behind| behind.records),
    });
    if let queue::State::Leased { until, .. } | queue::State::Waiting { until } = entry.state {
        info.until = Some(to_time(until));
    }
    if let queue::State::Leased { consumer, token, .. } = entry.state {
        let mut id = JsonWriter::with_capacity(0);
        write_id(
            &mut id,
            DeliveryId { subscription: subscription.def.number, partition, slot, token },
        );
        (info.delivery_id, info.consumer_id) =
            (String::from_utf8(id.bytes).ok(), Some(consumer.to_string()));
    }
    info
}

/// List what is in flight, waiting to retry or blocking a key.
#[utoipa::path(get, path = "/v1/streams/{stream}/subscriptions/{subscription}/deliveries", tag = "deliveries", params(DeliveryQuery),
    responses((status = 200, description = "One page, by partition and offset", body = DeliveryList)))]
pub async fn list_deliveries(
    app: State,
    path: SubscriptionPath,
    Query(query): Query<DeliveryQuery>,
) -> Answer<Json<DeliveryList>> {
    let subscription = find(&app, &path)?;
    let ((partition, slot), size) =
        (page_start(query.page.as_deref())?, page_size(query.max_records)?);
    if query.state == Some(DeliveryState::Unknown) {
        return Err(ApiError::invalid(
            "state must be one of in_flight, retrying, waiting, blocking",
        ));
    }
    let is_wanted = |entry: &Entry| {
        let is_in = |state| {
            if state == DeliveryState::Blocking {
                entry.behind.is_some()
            } else {
                state == state_of(entry)
            }
        };
        let is_held_by = |id: &str| matches!(&entry.state, queue::State::Leased { consumer, .. } if **consumer == *id);
        query.state.is_none_or(is_in) && query.consumer_id.as_deref().is_none_or(is_held_by)
    };
    let mut found =
        app.broker.unsettled(&subscription, (partition, Slot(slot)), size + 1, is_wanted).await?;
    let next_page = found.get(size).map(|next| format!("{}:{}", next.partition, next.slot.0));
    found.truncate(size);
    Ok(Json(build!(DeliveryList {
        deliveries: found.into_iter().map(|it| describe(&subscription, it)).collect(),
        next_page
    })))
}
