//! Reading the audit log.

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::IntoResponse,
};
use futures_util::{StreamExt, stream};
use mq_api::{self as api, AuditChain, AuditPage, AuditQuery, ErrorCode, build};
use mq_gateway::Caller;
use mq_model::{AuditLog, Name, Timestamp, limits};

use super::{Answer, json_response, page_size};
use crate::{error::ApiError, extract::Query, json::JsonWriter};

const LOGS: [(api::AuditLog, AuditLog); 3] = [
    (api::AuditLog::Changes, AuditLog::Changes),
    (api::AuditLog::Refusals, AuditLog::Refusals),
    (api::AuditLog::Traffic, AuditLog::Traffic),
];

fn to_query(
    caller: &Caller,
    query: &AuditQuery,
    max_records: usize,
) -> Answer<mq_actors::AuditQuery> {
    let named = query.tenant.as_ref().map(|tenant| Name::new("tenant", tenant)).transpose()?;
    named.iter().try_for_each(|tenant| caller.require_tenant(tenant))?;
    let to_log = |given| LOGS.into_iter().find(|(wire, _)| *wire == given).map(|(_, log)| log);
    let log = query.log.map(|given| {
        to_log(given)
            .ok_or_else(|| ApiError::invalid("log must be one of changes, refusals, traffic"))
    });
    // A tenant must not see the events of a deleted tenant that had the same name.
    let not_before = match caller.principal().is_broker_admin() {
        true => Timestamp(i64::MIN),
        false => caller
            .gateway
            .broker
            .with_catalog(|catalog| catalog.tenant(caller.tenant()).map(|it| it.created_at))?,
    };
    let [principal, action, target, outcome] =
        [&query.principal, &query.action, &query.target, &query.outcome].map(|part| {
            part.as_deref().map(|it| it.trim().to_lowercase()).filter(|it| !it.is_empty())
        });
    let is_newest_first = query.newest_first.unwrap_or(false);
    Ok(mq_actors::AuditQuery {
        start_offset: query.start_offset.or((!is_newest_first).then_some(0)),
        is_newest_first,
        filter: mq_actors::AuditFilter { principal, action, target, outcome },
        tenant: named.or_else(|| caller.confined_to().cloned()),
        log: log.transpose()?,
        max_records,
        not_before,
        is_own_view: !caller.principal().is_broker_admin(),
    })
}

async fn read(caller: &Caller, query: mq_actors::AuditQuery) -> Answer<mq_actors::AuditPage> {
    let failed = |message| ApiError::new(ErrorCode::AuditStorageError, message);
    let page = caller
        .gateway
        .broker
        .audit()
        .events(query)
        .await
        .map_err(|error| failed(format!("the audit log cannot be read: {error}")))?;
    // The events before the damage come first.
    match page.damage.filter(|_| page.events.is_empty()) {
        None => Ok(page),
        Some((log, offset)) => Err(failed(format!(
            "events of the audit log '{}' are damaged on disk; see /health, and read on with start_offset={offset}, or with log= for the other logs",
            log.as_str()
        ))),
    }
}

/// Read audit events, oldest or newest first.
///
/// While the disk is full, counts wait in memory. Beyond 1,000 different refusals or 50,000 kinds of traffic at a
/// time, they are summed under the target `*`. Empty reads are not counted. A change that takes several commits has
/// an event for each.
#[utoipa::path(get, path = "/v1/audit/events", tag = "audit", params(AuditQuery),
    responses((status = 200, description = "One page", body = AuditPage)))]
pub async fn audit_events(caller: Caller, Query(query): Query<AuditQuery>) -> Answer {
    let page = read(&caller, to_query(&caller, &query, page_size(query.max_records)?)?).await?;
    let is_last = match query.newest_first {
        Some(true) => page.next_offset == 0,
        _ => page.next_offset >= page.end_offset,
    };
    let mut json = JsonWriter::with_capacity(0);
    json.raw("{\"events\":[");
    page.events.iter().for_each(|(_, line)| json.separate().bytes.extend_from_slice(line));
    let chains =
        page.chains.into_iter().filter(|_| caller.principal().is_broker_admin()).map(|it| {
            let (first_sequence, next_sequence) = (it.sequences.start.0, it.sequences.end.0);
            build!(AuditChain {
                log: LOGS[it.log as usize].0,
                first_sequence,
                next_sequence,
                last_hash: it.last_hash
            })
        });
    json.raw("],\"next_offset\":")
        .number(page.next_offset)
        .raw(",\"end_offset\":")
        .number(page.end_offset)
        .raw(",\"end_of_log\":")
        .value(&is_last);
    json.raw(",\"chains\":").value(&chains.collect::<Vec<_>>()).raw("}");
    Ok(json_response(StatusCode::OK, caller.connection.hold(json.bytes)))
}

/// Export the audit events that exist now, one to a line.
///
/// If it meets damage after it has begun, its last line is an error and the connection is cut.
#[utoipa::path(get, path = "/v1/audit/export", tag = "audit", params(AuditQuery),
    responses((status = 200, description = "`AuditEvent`s", body = String, content_type = "application/x-ndjson")))]
pub async fn audit_export(caller: Caller, Query(query): Query<AuditQuery>) -> Answer {
    if query.newest_first == Some(true) {
        return Err(ApiError::invalid(
            "an export is oldest first, as its hashes are; leave newest_first out",
        ));
    }
    let wanted = query.max_records.map_or(usize::MAX, |count| count as usize);
    let query = to_query(
        &caller,
        &query,
        page_size(Some(wanted.min(limits::PAGE_RECORDS as usize / 10) as u32))?,
    )?;
    let first = read(&caller, query.clone()).await?;
    let export = Export { end_offset: first.end_offset, page: Some(first), caller, query, wanted };
    let chunks = stream::unfold(Some(export), |export| async {
        let mut export =
            export.filter(|it| it.wanted > 0 && it.query.start_offset < Some(it.end_offset))?;
        Some(match export.next_chunk().await {
            Ok(lines) => (vec![Ok(lines)], Some(export)),
            Err(error) => {
                let mut json = JsonWriter::with_capacity(0);
                json.value(&error.into_body()).raw("\n");
                (vec![Ok(json.bytes), Err("the export is incomplete")], None)
            }
        })
    });
    // A pause before each lets what came before be sent, even if this one cuts the connection.
    let chunks = chunks.flat_map(stream::iter).then(|chunk| async {
        tokio::task::yield_now().await;
        chunk
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(chunks))
        .into_response())
}

struct Export {
    caller: Caller,
    query: mq_actors::AuditQuery,
    /// A page that has been read but not sent yet.
    page: Option<mq_actors::AuditPage>,
    end_offset: u64,
    wanted: usize,
}

impl Export {
    async fn next_chunk(&mut self) -> Answer<Vec<u8>> {
        let page = match self.page.take() {
            Some(page) => page,
            None => tokio::select! {
                biased;
                error = self.caller.revoked() => return Err(error.into()),
                page = read(&self.caller, self.query.clone()) => page?,
            },
        };
        let mut lines = Vec::new();
        for (_, line) in
            page.events.iter().filter(|(offset, _)| *offset < self.end_offset).take(self.wanted)
        {
            lines.extend(line.iter().chain(b"\n"));
            self.wanted -= 1;
        }
        self.query.start_offset = Some(page.next_offset);
        Ok(lines)
    }
}
