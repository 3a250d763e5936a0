//! Subscriptions: their settings, their state and their journal.

use axum::{Json, http::StatusCode};
use mq_actors::{Subscription, clock};
use mq_api::{
    ConsumerInfo, JournalEvent, JournalPage, JournalQuery, ListQuery, Retention, RetentionSettings,
    SeekRequest, StartAt, SubscriptionInfo, SubscriptionList, SubscriptionSettings, build,
};
use mq_gateway::Caller;
use mq_model::{
    Offset, PushChange,
    queue::{Keep, QueueConfig, QueuePatch},
};

use super::{Answer, State, list_page, page_size, push, put_status, read::seek_target};
use crate::{
    app::App,
    etag::{self, Tagged, tagged},
    extract::{JsonBody, NoQuery, Query, StreamPath, SubscriptionPath},
    json::{from_filter, to_filter, to_time},
};

pub fn find(app: &App, SubscriptionPath(stream, name): &SubscriptionPath) -> Answer<Subscription> {
    Ok(app.broker.subscription(app.broker.stream(stream)?, name)?)
}

pub fn to_patch(settings: SubscriptionSettings) -> Answer<QueuePatch> {
    let limits = |given: Option<RetentionSettings>| {
        given.map(|it| (it.max_age_ms, it.max_bytes)).unwrap_or_default()
    };
    Ok(QueuePatch {
        starts_at_latest: settings.start.map(|start| start == StartAt::Latest),
        filter: settings.filter.map(to_filter).transpose()?,
        lease_ms: settings.lease_ms,
        max_deliveries: settings.max_deliveries,
        backoff_ms: settings.backoff_ms,
        max_processing_ms: settings.max_processing_ms,
        max_in_flight: settings.max_in_flight,
        prefetch: settings.prefetch,
        ordered_by_key: settings.ordered_by_key,
        fair_by_key: settings.fair_by_key,
        max_in_flight_per_key: settings.max_in_flight_per_key,
        skips_bridged: None,
        push: settings.push.map(push::to_change).transpose()?,
        include_test: settings.include_test,
        holds_records: settings.holds_records,
        dead_letter_expired: settings.dead_letter_expired,
        dead_letters: limits(settings.dead_letter_retention),
        journal: limits(settings.journal_retention),
    })
}

/// A subscription's settings as they are sent to a replica site. `start` is left out, since the
/// replica follows this subscription's position. So is `push`, which is this site's own.
pub fn to_settings(config: &QueueConfig) -> SubscriptionSettings {
    let retention = |keep: Keep| {
        RetentionSettings::default().max_age_ms(keep.max_age_ms).max_bytes(keep.max_bytes)
    };
    SubscriptionSettings::default()
        .fair_by_key(config.fair_by_key)
        .max_in_flight_per_key(config.max_in_flight_per_key)
        .filter(from_filter(&config.filter))
        .lease_ms(config.lease_ms)
        .max_deliveries(config.max_deliveries)
        .backoff_ms(config.backoff_ms.clone())
        .max_processing_ms(config.max_processing_ms)
        .max_in_flight(config.max_in_flight)
        .prefetch(config.prefetch)
        .ordered_by_key(config.ordered_by_key)
        .include_test(config.include_test)
        .holds_records(config.holds_records)
        .dead_letter_expired(config.dead_letter_expired)
        .dead_letter_retention(retention(config.dead_letters))
        .journal_retention(retention(config.journal))
}

async fn describe(caller: &Caller, subscription: &Subscription) -> Answer<SubscriptionInfo> {
    let broker = &caller.gateway.broker;
    let (census, config) =
        (broker.subscriptions().census(subscription).await?, &subscription.def.config);
    let concerns = broker.monitor().subscription_concerns(subscription).await?;
    let (dead_letters, ends) = broker.subscriptions().count_dead_letters(subscription).await?;
    let consumers = census
        .consumers
        .iter()
        .map(|(id, held)| build!(ConsumerInfo { consumer_id: id.to_string(), in_flight: *held }));
    let retention = |Keep { max_age_ms, max_bytes }| build!(Retention { max_age_ms, max_bytes });
    Ok(build!(SubscriptionInfo {
        etag: etag::of(subscription.def.version),
        state: super::attention::state_of(subscription.def.control, &concerns),
        throttled: subscription.def.control.throttle().is_some(),
        dead_letter_end_offsets: ends.into_iter().map(|it| it.0).collect(),
        name: subscription.def.name.to_string(),
        stream: subscription.stream.name.to_string(),
        ready: census.ready,
        blocked: census.blocked,
        in_flight: census.in_flight,
        delayed: census.delayed,
        retrying: census.retrying,
        dead_letters,
        quarantined: census.quarantined,
        oldest_age_ms: census.oldest.map(|stored_at| clock::now().ms_since(stored_at)),
        consumers: consumers.collect(),
        delivered: census.totals.delivered,
        acked: census.totals.acked,
        expired: census.totals.expired,
        dead_lettered: census.totals.dead_lettered,
        lost: census.totals.lost,
        dead_letters_dropped: census.totals.dead_letters_dropped,
        start: if config.starts_at_latest { StartAt::Latest } else { StartAt::Earliest },
        filter: from_filter(&config.filter),
        lease_ms: config.lease_ms,
        max_deliveries: config.max_deliveries,
        backoff_ms: config.backoff_ms.clone(),
        max_processing_ms: config.max_processing_ms,
        max_in_flight: config.max_in_flight,
        prefetch: config.prefetch,
        ordered_by_key: config.ordered_by_key,
        cancelled: census.totals.cancelled,
        fair_by_key: config.fair_by_key,
        max_in_flight_per_key: config.max_in_flight_per_key,
        push: push::describe(caller, subscription).await,
        include_test: config.include_test,
        holds_records: config.holds_records,
        dead_letter_expired: config.dead_letter_expired,
        paused: subscription.def.control.is_paused,
        dead_letter_retention: retention(config.dead_letters),
        journal_retention: retention(config.journal),
    }))
}

/// List a stream's subscriptions by name.
#[utoipa::path(get, path = "/v1/streams/{stream}/subscriptions", tag = "subscriptions", params(ListQuery),
    responses((status = 200, description = "One page", body = SubscriptionList)))]
pub async fn list_subscriptions(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    Query(query): Query<ListQuery>,
) -> Answer<Json<SubscriptionList>> {
    let stream = app.broker.stream(&name)?;
    let list =
        |after: Option<_>, count| app.broker.subscriptions().list(&stream, after.as_ref(), count);
    let ((found, next_page), mut subscriptions) =
        (list_page(&query, list, |it| &it.def.name)?, Vec::new());
    for subscription in found {
        subscriptions.push(describe(&caller, &subscription).await?);
    }
    Ok(Json(build!(SubscriptionList { subscriptions, next_page })))
}

/// Describe a subscription: its counts, consumers and settings.
///
/// `lost` counts records that were damaged, or that retention took while it held none. With a filter it may count
/// some that would not have matched, and it can leave out damaged ones that were delayed.
#[utoipa::path(get, path = "/v1/streams/{stream}/subscriptions/{subscription}", tag = "subscriptions",
    responses((status = 200, description = "The subscription", body = SubscriptionInfo)))]
pub async fn get_subscription(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
) -> Answer<Tagged<SubscriptionInfo>> {
    let subscription = find(&app, &path)?;
    Ok(tagged(subscription.def.version, describe(&caller, &subscription).await?))
}

/// Create a subscription, or change the given settings and keep its progress.
///
/// With `push`, the caller needs `consume` too. Its secret is `whsec_` and 24 to 64 bytes in base64. `Retry-After`
/// is honoured up to a day, or an hour while the endpoint is down, and the trace has the first 500 bytes of each
/// answer. An ordered subscription tracks a million keys only while their nack reasons are under 200 MiB.
#[utoipa::path(put, path = "/v1/streams/{stream}/subscriptions/{subscription}", tag = "subscriptions", request_body = Option<SubscriptionSettings>,
    responses((status = 201, description = "Created", body = SubscriptionInfo), (status = 200, description = "Updated", body = SubscriptionInfo)))]
pub async fn put_subscription(
    caller: Caller,
    SubscriptionPath(_, name): SubscriptionPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<SubscriptionSettings>,
) -> Answer<(StatusCode, Tagged<SubscriptionInfo>)> {
    let patch = to_patch(settings.clone())?;
    let drawn = if let Some(PushChange::Set(it)) = &patch.push {
        Some(it.drawn_secret.clone())
    } else {
        None
    };
    let (created, subscription) =
        caller.open_stream()?.put_subscription(&name, patch, &settings.without_secrets()).await?;
    let mut info = describe(&caller, &subscription).await?;
    if let Some((shown, push)) = info.push.as_mut().zip(subscription.def.push.as_deref()) {
        shown.secret = drawn.filter(|it| *it == push.secret).map(|it| it.0);
    }
    Ok((put_status(created), tagged(subscription.def.version, info)))
}

/// Delete a subscription with its dead letters and its journal.
#[utoipa::path(delete, path = "/v1/streams/{stream}/subscriptions/{subscription}", tag = "subscriptions", responses((status = 204, description = "Deleted")))]
pub async fn delete_subscription(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.delete_subscription(&find(&app, &path)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Move the subscription to an offset, a time, the start or the end.
///
/// Records from there on are delivered afresh, and the deliveries in flight become stale.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/seek", tag = "subscriptions", request_body = SeekRequest,
    responses((status = 200, description = "The subscription after the move", body = SubscriptionInfo)))]
pub async fn seek_subscription(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<SeekRequest>,
) -> Answer<Json<SubscriptionInfo>> {
    let (subscription, to) = (find(&app, &path)?, seek_target(&request)?);
    caller.seek_subscription(&subscription, request.partition, to, &request).await?;
    describe(&caller, &subscription).await.map(Json)
}

/// Read what has happened to one partition's records, oldest first.
#[utoipa::path(get, path = "/v1/streams/{stream}/subscriptions/{subscription}/journal", tag = "subscriptions", params(JournalQuery),
    responses((status = 200, description = "One page", body = JournalPage)))]
pub async fn journal(
    app: State,
    path: SubscriptionPath,
    Query(query): Query<JournalQuery>,
) -> Answer<Json<JournalPage>> {
    let (partition, from) = (query.partition.unwrap_or(0), Offset(query.start_offset.unwrap_or(0)));
    let page = app
        .broker
        .subscriptions()
        .journal(&find(&app, &path)?, partition, from, page_size(query.max_records)?)
        .await?;
    let events = page.events.into_iter().map(|(at, event)| {
        build!(JournalEvent {
            at: to_time(at),
            step: event.kind.as_str().parse().unwrap_or_default(),
            offsets: event.offsets.iter().map(|offset| offset.0).collect(),
            attempt: event.attempt,
            consumer_id: event.consumer.as_deref().map(str::to_owned),
            reason: event.reason.as_deref().map(str::to_owned),
        })
    });
    Ok(Json(build!(JournalPage {
        events: events.collect(),
        next_offset: page.next_offset.0,
        end_of_journal: page.is_last
    })))
}
