//! The streams that are AMQP queues.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use futures_util::{FutureExt, StreamExt, stream};
use mq_api::{ErrorCode, ListQuery, QueueInfo, QueueList, QueueSettings, build};
use mq_gateway::{Caller, operations::ANY_GRANT};
use mq_model::{
    Refusal, StreamDef,
    amqp::{QueueDef, RESERVED_PREFIX, Value},
};

use super::{Answer, exchanges::to_table, is_sought, page_by_position, put_status};
use crate::extract::{JsonBody, NoQuery, Query, QueuePath};

pub fn to_def(name: &str, settings: &QueueSettings) -> Result<QueueDef, Refusal> {
    if name.starts_with(RESERVED_PREFIX) {
        return Err(Refusal::Invalid(format!(
            "names that start with {RESERVED_PREFIX} are the broker's own; choose another"
        )));
    }
    Ok(QueueDef {
        is_durable: settings.durable.unwrap_or(true),
        is_auto_delete: settings.auto_delete.unwrap_or(false),
        ..QueueDef::new(name, to_table(settings.arguments.as_ref()))?
    })
}

async fn describe(caller: &Caller, stream: Arc<StreamDef>) -> Answer<QueueInfo> {
    let (broker, missing) =
        (&caller.gateway.broker, || Refusal::QueueNotFound(stream.name.to_string()));
    let (def, census) =
        (stream.queue.as_ref().ok_or_else(missing)?, broker.amqp().count(&stream).await?);
    Ok(build!(QueueInfo {
        name: def.name.to_string(),
        stream: stream.name.to_string(),
        queue_type: def.settings.kind.as_str().to_owned(),
        durable: def.is_durable,
        exclusive: def.owner.is_some(),
        auto_delete: def.is_auto_delete,
        arguments: Value::table_to_json(&def.arguments),
        adopted: def.is_adopted,
        consumers: broker.with_catalog(|it| it.consumer_count(stream.id)) as u64,
        ready: census.ready,
        delayed: census.delayed,
        in_flight: census.in_flight,
    }))
}

/// List the AMQP queues that the caller has a grant on.
#[utoipa::path(get, path = "/v1/queues", tag = "amqp", params(ListQuery),
    responses((status = 200, description = "One page", body = QueueList)))]
pub async fn list_queues(
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<QueueList>> {
    let mut all = caller.streams(ANY_GRANT, None, usize::MAX);
    all.retain(|it| it.queue.is_some() && is_sought(&query, it.queue_name()));
    let ((page, next_page), mut queues) = (page_by_position(&query, all)?, Vec::new());
    let described = Vec::from_iter(page.into_iter().map(|it| describe(&caller, it).boxed()));
    let mut described = stream::iter(described).buffered(8);
    while let Some(queue) = described.next().await {
        match queue {
            // Temporary queues go at any moment.
            Err(error) if error.0.code == ErrorCode::StreamNotFound => {}
            other => queues.push(other?),
        }
    }
    Ok(Json(build!(QueueList { queues, next_page })))
}

/// Describe an AMQP queue.
#[utoipa::path(get, path = "/v1/queues/{queue}", tag = "amqp", responses((status = 200, description = "The queue", body = QueueInfo)))]
pub async fn get_queue(
    caller: Caller,
    QueuePath(name): QueuePath,
    _: NoQuery,
) -> Answer<Json<QueueInfo>> {
    describe(&caller, caller.queue(&name)?).await.map(Json)
}

/// Create an AMQP queue, or confirm that it exists as given. A stream of its name becomes the queue.
#[utoipa::path(put, path = "/v1/queues/{queue}", tag = "amqp", request_body = QueueSettings,
    responses((status = 201, description = "Created", body = QueueInfo), (status = 200, description = "It exists", body = QueueInfo)))]
pub async fn put_queue(
    caller: Caller,
    QueuePath(name): QueuePath,
    _: NoQuery,
    JsonBody(settings): JsonBody<QueueSettings>,
) -> Answer<(StatusCode, Json<QueueInfo>)> {
    if settings.adopted == Some(true) {
        caller.queue(&name)?;
    }
    let (is_new, stream) = caller.declare_queue(to_def(&name, &settings)?).await?;
    Ok((put_status(is_new), Json(describe(&caller, stream).await?)))
}

/// Delete an AMQP queue with its messages and bindings. A stream that was there before it stays.
///
/// The caller needs `purge` on it, or `manage` if it is exclusive or auto-delete.
#[utoipa::path(delete, path = "/v1/queues/{queue}", tag = "amqp", responses((status = 204, description = "Deleted")))]
pub async fn delete_queue(
    caller: Caller,
    QueuePath(name): QueuePath,
    _: NoQuery,
) -> Answer<StatusCode> {
    let stream = Some(caller.queue(&name)?).filter(|it| it.queue.is_some());
    caller.delete_queue(&stream.ok_or(Refusal::QueueNotFound(name))?, false, false).await?;
    Ok(StatusCode::NO_CONTENT)
}
