//! Receiving deliveries, settling them, and listing those that are not settled.

use std::io::Write;

use axum::{Json, http::StatusCode};
use mq_actors::{Delivery, DeliveryId, Stage, Subscription, Unsettled, Wanted, clock};
use mq_api::{
    DeliveryInfo, DeliveryList, DeliveryQuery, DeliveryState, ExtendRequest, NackRequest,
    ReceiveRequest, ReceiveResponse, RejectRequest, SettleRequest, SettleResponse, build,
};
use mq_gateway::{
    Caller, check_consumer,
    consume::{IdText, Leased, Settlement},
};
use mq_model::{
    IdSeed,
    queue::{self, Slot, Verdict},
};

use super::{
    Answer, State, json_response, page_size, page_start,
    read::{RECORD_OVERHEAD_BYTES, end_of_page, read_options},
    subscriptions::find,
};
use crate::{
    error::ApiError,
    extract::{JsonBody, NoQuery, Query, SubscriptionPath},
    json::{JsonWriter, to_time},
};

/// About what a delivery adds to its record in JSON.
const DELIVERY_OVERHEAD_BYTES: usize = 64;

pub fn nack_of(
    NackRequest { reason, delay_ms, delivery_ids, .. }: NackRequest,
) -> Answer<Settlement> {
    Ok(Settlement::new(Verdict::Nack { reason: reason.map(Into::into), delay_ms }, delivery_ids)?)
}

pub fn extension_of(request: ExtendRequest) -> Answer<Settlement> {
    Ok(Settlement::new(Verdict::Extend { lease_ms: request.lease_ms }, request.delivery_ids)?)
}

pub fn rejection_of(request: RejectRequest) -> Answer<Settlement> {
    Ok(Settlement::new(
        Verdict::Reject { reason: request.reason.map(Into::into) },
        request.delivery_ids,
    )?)
}

/// Starts an object with `deliveries` and `lease_ms`.
pub fn write_deliveries(seed: IdSeed, Leased { deliveries, lease_ms, .. }: &Leased) -> JsonWriter {
    let size = |it: &Delivery| {
        it.record.stored_bytes() as usize + RECORD_OVERHEAD_BYTES + DELIVERY_OVERHEAD_BYTES
    };
    let mut json = JsonWriter::with_capacity(64 + deliveries.iter().map(size).sum::<usize>());
    json.raw("{\"deliveries\":[");
    for Delivery { id, attempt, record, .. } in deliveries {
        let _ = write!(json.separate().bytes, "{{\"delivery_id\":\"{}", IdText(*id));
        json.raw("\",\"attempt\":").number((*attempt).into()).raw(",\"record\":");
        match id.slot.is_redriven() {
            true => drop(json.dead_record(seed, id.partition, record)),
            false => _ = json.record(seed, id.partition, record),
        }
        json.raw("}");
    }
    json.raw("],\"lease_ms\":").number(*lease_ms);
    json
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
    let acks = Settlement::new(Verdict::Ack, request.ack.unwrap_or_default())?;
    let (acks, leased) =
        caller.receive(&subscription, &request.consumer_id, acks, &options).await?;
    let leased = match leased {
        // An error would say that the acks were not stored. The next receive will meet it.
        Err(_) if acks.accepted > 0 => Leased {
            deliveries: Vec::new(),
            lease_ms: subscription.def.config.lease_ms,
            is_paused: false,
        },
        leased => leased?,
    };
    let mut json = write_deliveries(subscription.stream.id_seed, &leased);
    json.raw(",\"stale\":").value(&acks.stale).raw(end_of_page(leased.is_paused));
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
    Ok(Json(
        caller
            .settle(&find(&app, &path)?, Settlement::new(Verdict::Ack, request.delivery_ids)?)
            .await?,
    ))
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
    Ok(Json(caller.settle(&find(&app, &path)?, nack_of(request)?).await?))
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
    Ok(Json(caller.settle(&find(&app, &path)?, extension_of(request)?).await?))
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
    Ok(Json(
        caller
            .settle(&find(&app, &path)?, Settlement::new(Verdict::Release, request.delivery_ids)?)
            .await?,
    ))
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
    Ok(Json(caller.settle(&find(&app, &path)?, rejection_of(request)?).await?))
}

fn describe(
    subscription: &Subscription,
    Unsettled { partition, slot, entry, labels }: Unsettled,
) -> DeliveryInfo {
    let (message_id, key) = labels.unzip();
    let mut info = build!(DeliveryInfo {
        state: match Stage::of(&entry) {
            Stage::Waiting => DeliveryState::Waiting,
            Stage::InFlight => DeliveryState::InFlight,
            Stage::Retrying => DeliveryState::Retrying,
        },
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
        let id = DeliveryId { subscription: subscription.def.number, partition, slot, token };
        (info.delivery_id, info.consumer_id) =
            (Some(IdText(id).to_string()), Some(consumer.to_string()));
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
    let wanted = Wanted {
        stage: match query.state {
            Some(DeliveryState::Waiting) => Some(Stage::Waiting),
            Some(DeliveryState::InFlight) => Some(Stage::InFlight),
            Some(DeliveryState::Retrying) => Some(Stage::Retrying),
            _ => None,
        },
        is_blocking: query.state == Some(DeliveryState::Blocking),
        consumer: query.consumer_id,
    };
    let mut found = app
        .broker
        .subscriptions()
        .unsettled(&subscription, (partition, Slot(slot)), size + 1, wanted)
        .await?;
    let next_page = found.get(size).map(|next| format!("{}:{}", next.partition, next.slot.0));
    found.truncate(size);
    Ok(Json(build!(DeliveryList {
        deliveries: found.into_iter().map(|it| describe(&subscription, it)).collect(),
        next_page
    })))
}
