//! Transactions.

use axum::{Json, http::StatusCode};
use mq_api::{
    self as api, ListQuery, SettleAction, TransactionInfo, TransactionList, TransactionReceipt,
    TransactionRequest, TransactionSettle, TransactionStream, build,
};
use mq_gateway::{Caller, SingleTransaction, consume::Settlement};
use mq_model::{
    Name, Refusal,
    queue::Verdict,
    transaction::{AbortReason, Decision, Transaction, TransactionState},
};

use super::{
    Answer, is_sought, json_response, page_by_position,
    publish::{to_batch, write_receipts},
};
use crate::{
    extract::{Body, NoQuery, Query, TransactionPath, ValueLimit},
    json::{BatchIn, JsonWriter, TransactionIn, parse_body, to_time},
};

fn to_settlement(asked: TransactionSettle) -> Result<(Name, Name, Settlement), Refusal> {
    let (reason, delay_ms) = (asked.reason.map(Into::into), asked.delay_ms);
    let verdict = match (asked.action.unwrap_or_default(), &reason, delay_ms) {
        (SettleAction::Ack, None, None) => Verdict::Ack,
        (SettleAction::Release, None, None) => Verdict::Release,
        (SettleAction::Reject, _, None) => Verdict::Reject { reason },
        (SettleAction::Nack, ..) => Verdict::Nack { reason, delay_ms },
        _ => {
            return Err(Refusal::Invalid(
                "reason is for nack and reject, and delay_ms for nack; leave it out".into(),
            ));
        }
    };
    let (stream, name) =
        (Name::new("stream", &asked.stream)?, Name::new("subscription", &asked.subscription)?);
    Ok((stream, name, Settlement::new(verdict, asked.delivery_ids)?))
}

/// Publish to several streams and settle deliveries, all or nothing.
///
/// Only after `outcome_unknown`, or with no answer, is it not known which. It can then be sent again
/// if it settles a delivery, or if its records have message ids.
///
/// It takes 10,000 records and deliveries together. One that a crash cuts short is aborted after 10 seconds. An
/// aborted record counts in its stream's size until retention or compaction takes it.
#[utoipa::path(post, path = "/v1/transactions", tag = "transactions", request_body = TransactionRequest,
    responses((status = 201, description = "Committed", body = TransactionReceipt)))]
pub async fn transact(caller: Caller, _: NoQuery, Body(received): Body) -> Answer {
    ValueLimit::BODY.reserve(&received.bytes, &received.memory).await?;
    let TransactionIn { publish, settle } = parse_body(&received.bytes)?;
    let (streams, batches): (Vec<_>, Vec<_>) =
        publish.into_iter().map(|it| (it.stream, BatchIn::of(it.records))).unzip();
    let named = streams.iter().zip(&batches).map(|(stream, it)| {
        let mut batch = to_batch(it, &received);
        batch.bytes /= batches.len();
        Ok((Name::new("stream", stream)?, batch))
    });
    let transaction = SingleTransaction {
        batches: named.collect::<Result<_, Refusal>>()?,
        settlements: settle.into_iter().map(to_settlement).collect::<Result<_, _>>()?,
    };
    let receipt = Box::pin(caller.transact(transaction)).await?;
    let mut json = JsonWriter::with_capacity(256);
    json.raw("{\"id\":")
        .value(&receipt.id)
        .raw(",\"settled\":")
        .number(receipt.settled)
        .raw(",\"publish\":[");
    for (batch, stored) in batches.iter().zip(receipt.stored) {
        json.separate().bytes.extend(write_receipts(batch, stored));
    }
    json.raw("]}");
    Ok(json_response(StatusCode::CREATED, caller.connection.hold(json.bytes)))
}

fn describe(caller: &Caller, transaction: &Transaction) -> TransactionInfo {
    let (state, decision) = match transaction.state {
        TransactionState::Empty => (api::TransactionState::Empty, None),
        TransactionState::Open => (api::TransactionState::Open, None),
        TransactionState::Ending(Decision::Commit) => (api::TransactionState::Committing, None),
        TransactionState::Ended(Decision::Commit) => (api::TransactionState::Committed, None),
        TransactionState::Ending(Decision::Abort(why)) => {
            (api::TransactionState::Aborting, Some(why))
        }
        TransactionState::Ended(Decision::Abort(why)) => {
            (api::TransactionState::Aborted, Some(why))
        }
    };
    let aborted_by = decision.map(|why| match why {
        AbortReason::Producer => "producer",
        AbortReason::Fenced => "fenced",
        AbortReason::Timeout => "timeout",
        AbortReason::Operator => "operator",
    });
    let has_begun = transaction.state != TransactionState::Empty;
    let streams = caller.streams_in(transaction).into_iter().filter(|_| has_begun);
    build!(TransactionInfo {
        id: transaction.owner.name.to_string(),
        state,
        principal: transaction.owner.principal.1.to_string(),
        producer_epoch: transaction.id.producer.epoch.into(),
        timeout_ms: transaction.owner.timeout_ms,
        started_at: has_begun.then(|| to_time(transaction.started_at)),
        aborted_by: aborted_by.map(str::to_owned),
        streams: streams
            .map(|(it, partitions)| build!(TransactionStream {
                stream: it.name.to_string(),
                partitions
            }))
            .collect(),
    })
}

/// List the transactional ids, each with its latest transaction.
#[utoipa::path(get, path = "/v1/transactions", tag = "transactions", params(ListQuery),
    responses((status = 200, description = "One page", body = TransactionList)))]
pub async fn list_transactions(
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<TransactionList>> {
    let mut all = caller.transactions(false).await?;
    all.retain(|it| is_sought(&query, &it.owner.name));
    all.sort_by_key(|it| (!it.is_under_way(), it.is_under_way().then_some(it.started_at)));
    let (page, next_page) = page_by_position(&query, all)?;
    let transactions = page.iter().map(|it| describe(&caller, it)).collect();
    Ok(Json(build!(TransactionList { transactions, next_page })))
}

/// Describe a transactional id's latest transaction.
#[utoipa::path(get, path = "/v1/transactions/{transaction}", tag = "transactions",
    params(("transaction" = String, Path, description = "Its transactional id")),
    responses((status = 200, description = "The transaction", body = TransactionInfo)))]
pub async fn get_transaction(
    caller: Caller,
    TransactionPath(id): TransactionPath,
    _: NoQuery,
) -> Answer<Json<TransactionInfo>> {
    Ok(Json(describe(&caller, &caller.transaction(&id).await?)))
}

/// Abort an open transaction, so that the consumers of its partitions go on.
///
/// Its producer is fenced, and has to start again.
#[utoipa::path(post, path = "/v1/transactions/{transaction}/abort", tag = "transactions",
    params(("transaction" = String, Path, description = "Its transactional id")),
    responses((status = 204, description = "Aborted")))]
pub async fn abort_transaction(
    caller: Caller,
    TransactionPath(id): TransactionPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.abort_transaction(&id).await.map(|()| StatusCode::NO_CONTENT).map_err(Into::into)
}
