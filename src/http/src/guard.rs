//! What stands before every route: it takes the request's head to the gateway, which lets it in or not.

use std::{sync::Arc, time::Instant};

use axum::{
    extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State},
    http::{HeaderMap, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use mq_api::{ErrorCode, ErrorDetail, REASON_HEADER, TENANT_HEADER};
use mq_gateway::{
    AuthMode, Caller, Connection, Credential, Kind, Need, Policy, PrincipalName, Scope, Session,
    Settings, parse_key_id, spans,
};
use mq_model::{Name, TRACEPARENT, TRACESTATE, limits};
use tracing::{Instrument, Span};

use crate::{app::App, error::ApiError, policies};

/// On a route that needs no credential: whether the caller administers the broker anyway.
#[derive(Clone, Copy, Debug)]
pub struct SeesDetails(pub bool);

pub async fn guard(State(app): State<App>, request: Request, next: Next) -> Response {
    let path = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let (Some((index, policy)), Some(connection)) = (
        policies::find(request.method(), path),
        request.extensions().get::<Arc<Connection>>().cloned(),
    ) else {
        return ApiError::new(ErrorCode::Forbidden, "no grant allows this route").into_response();
    };
    let gateway = Arc::clone(&app.gateway);
    if gateway.settings.has_admin_port
        && !connection.is_to_admin_port
        && policies::is_administrative(policy)
    {
        return ApiError::new(
            ErrorCode::Forbidden,
            "this route is served only on the broker's --admin-listen address; call it there",
        )
        .into_response();
    }
    let (started, (mut parts, body)) = (Instant::now(), request.into_parts());
    let (scope, credential) =
        (read_scope(&mut parts).await, read_credential(&parts.headers, &gateway.settings));
    let span = spans::request(&gateway, policy, &scope);
    let session = Session { gateway, connection, credential };
    let passed = pass(&session, policy, scope, Request::from_parts(parts, body), next);
    let response = passed.instrument(span.clone()).await.into_response();
    let ((method, route), status) =
        (policy.route.split_once(' ').unwrap_or_default(), response.status());
    span.record("http.request.method", method).record("http.route", route);
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.record("otel.status_code", "error");
    }
    app.metrics.count_request(index, status, started.elapsed());
    response
}

async fn pass(
    session: &Session,
    policy: &'static Policy,
    scope: Scope,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if policy.need == Need::Nothing {
        let sees_details = session.principal().is_ok_and(|it| it.is_broker_admin());
        request.extensions_mut().insert(SeesDetails(sees_details));
        return Ok(next.run(request).await);
    }
    let caller = session.enter(policy, scope).await?;
    caller.catch_up().await?;
    request.extensions_mut().insert(caller.clone());
    let response = serve(&caller, request, next).await.into_response();
    if let Some(error) = response.extensions().get::<ErrorDetail>() {
        caller.fail_request(error).await;
    }
    Ok(response)
}

fn read_credential(headers: &HeaderMap, settings: &Settings) -> Credential {
    if settings.auth_mode == AuthMode::InsecureLocal {
        return Credential::default();
    }
    let bearer = || {
        let (scheme, key) =
            headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
    };
    let mut names = headers.get_all(&settings.trusted_header).iter();
    let asserted = names.next().filter(|_| names.next().is_none());
    Credential::new(
        headers.get("x-api-key").map(|key| key.as_bytes()).or_else(bearer),
        asserted.and_then(|name| PrincipalName::parse(name.to_str().ok()?).ok()),
    )
}

async fn read_scope(parts: &mut Parts) -> Scope {
    let (mut kind, mut names, mut resource, mut flaw) = ("", String::new(), String::new(), None);
    let params = RawPathParams::from_request_parts(parts, &()).await.ok();
    for (part, text) in params.iter().flatten() {
        if matches!(part, "stream" | "subject") {
            text.clone_into(&mut resource);
        }
        let shown = match part {
            // Subjects are without number, and what is given as a key's id may be the key.
            "subject" | "message" => "*",
            "record"
                if text.len() <= 32 && text.bytes().all(|it| it.is_ascii_digit() || it == b':') =>
            {
                text
            }
            "record" => "?",
            "key" if text.len() > 16 || parse_key_id(text).is_none() => "?",
            _ => Name::check(part, text)
                .map_err(|refusal| flaw.get_or_insert(refusal))
                .map_or("?", |()| text),
        };
        names.extend([if names.is_empty() { ":" } else { "/" }, shown]);
        kind = part;
    }
    let headers = &parts.headers;
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let tenant = text(TENANT_HEADER).map(|name| Name::new("tenant", &name)).transpose();
    // It may come in several headers.
    let tracestate = Vec::from_iter(headers.get_all(TRACESTATE).iter().map(|it| it.as_bytes()));
    Scope {
        tenant: tenant.unwrap_or_else(|refusal| {
            flaw.get_or_insert(refusal);
            None
        }),
        resource,
        target: (!kind.is_empty()).then(|| [kind, &names].concat().into()),
        reason: text(REASON_HEADER)
            .map(|it| it[..it.floor_char_boundary(limits::LABEL_BYTES as usize)].to_owned()),
        traceparent: headers.get(TRACEPARENT).and_then(|it| spans::parse_parent(it.as_bytes())),
        tracestate: tracestate.first().and_then(|_| spans::parse_state(&tracestate.join(&b','))),
        flaw,
    }
}

async fn serve(caller: &Caller, request: Request, next: Next) -> Result<Response, ApiError> {
    caller.admit_request()?;
    match caller.policy.kind {
        Kind::Look | Kind::Traffic => Ok(next.run(request).await),
        Kind::Waiting => tokio::select! {
            biased;
            error = caller.revoked() => Err(error.into()),
            response = next.run(request) => Ok(response),
        },
        // A task of its own, so that a caller who hangs up can't leave a change half done or unrecorded.
        Kind::Definition | Kind::Operation => {
            let message = "the request met a bug; see the broker's log";
            let outcome = tokio::spawn(next.run(request).instrument(Span::current())).await;
            outcome.map_err(|_| ApiError::new(ErrorCode::OutcomeUnknown, message))
        }
    }
}
