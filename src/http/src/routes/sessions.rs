//! The handshakes of the streaming sessions.

use axum::http::HeaderMap;
use mq_api::{ApplyResponse, BatchReceipt, ConsumeSessionQuery, PublishSessionQuery, WorkerEvent};
use mq_gateway::{Caller, check_consumer};

use super::{Answer, State, subscriptions::find};
use crate::{
    extract::{NoQuery, Query, StreamPath, SubscriptionPath},
    websocket::{self, Upgrade},
};

/// Publish over a WebSocket.
///
/// Each message is a `BatchRequest`. Each is answered in turn, with a `BatchReceipt` or an `ErrorBody`.
///
/// The broker pings every 15 seconds, and needs no pong. Each batch counts as a request. After a failure, batches
/// that were under way may still be stored in other partitions, and the rest get `earlier_batch_failed`.
#[utoipa::path(get, path = "/v1/streams/{stream}/publish", tag = "records", params(PublishSessionQuery),
    responses((status = 101, description = "The session has begun", body = BatchReceipt)))]
pub async fn publish_session(
    app: State,
    caller: Caller,
    StreamPath(stream): StreamPath,
    Query(query): Query<PublishSessionQuery>,
    headers: HeaderMap,
) -> Answer {
    app.broker.stream(&stream)?;
    let is_strict = query.strict_order.unwrap_or(false);
    websocket::accept(&headers, Upgrade::Publish { caller, stream, is_strict })
}

/// Work on a subscription over a WebSocket.
///
/// The worker sends `WorkerMessage`s, and is sent `WorkerEvent`s. Its leases end when the session does.
///
/// The subscription's `prefetch` and `max_in_flight` apply beside the credit. Deliveries come in pages of up to 8
/// MiB. A message that is not valid ends the session.
#[utoipa::path(get, path = "/v1/streams/{stream}/subscriptions/{subscription}/consume", tag = "deliveries", params(ConsumeSessionQuery),
    responses((status = 101, description = "The session has begun", body = WorkerEvent)))]
pub async fn consume_session(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    Query(query): Query<ConsumeSessionQuery>,
    headers: HeaderMap,
) -> Answer {
    let (subscription, consumer) = (find(&app, &path)?, query.consumer_id);
    check_consumer(&consumer)?;
    websocket::accept(&headers, Upgrade::Consume { caller, subscription, consumer })
}

/// Take what a worker of another site sends, over a WebSocket.
///
/// Each message is binary: the length of an `ApplyRequest` in 4 bytes, big-endian, then that, and then
/// its batches' bodies. Each is answered with an `ApplyResponse` or an `ErrorBody`.
#[utoipa::path(get, path = "/v1/replication/target/session", tag = "replication",
    responses((status = 101, description = "The session has begun", body = ApplyResponse)))]
pub async fn shipment_session(
    app: State,
    caller: Caller,
    _: NoQuery,
    headers: HeaderMap,
) -> Answer {
    websocket::accept(&headers, Upgrade::Replicate { caller, site: app.settings.site.clone() })
}
