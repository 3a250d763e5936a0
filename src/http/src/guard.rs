//! What stands before every route: it takes the request's head to the gateway, which lets it in or not.

use std::{pin::pin, sync::Arc, time::Instant};

use axum::{
    extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State},
    http::{HeaderMap, Method, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use hyper::body::Incoming;
use mq_api::{ErrorCode, ErrorDetail, REASON_HEADER, TENANT_HEADER};
use mq_gateway::{
    AuthMode, Caller, Connection, Credential, Kind, Need, Policy, PrincipalName, Scope, Session,
    Settings, parse_key_id, spans,
};
use mq_model::{Name, StreamName, TRACEPARENT, TRACESTATE, limits};
use tracing::{Instrument, Span};

use crate::{app::App, error::ApiError, extract::Body, policies, routes::publish};

/// A policy, after its index.
type Route = (usize, &'static Policy);

/// On a route that needs no credential: whether the caller administers the broker anyway.
#[derive(Clone, Copy, Debug)]
pub struct SeesDetails(pub bool);

pub async fn guard(State(app): State<App>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let path = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let (Some(route @ (_, policy)), Some(connection)) =
        (policies::find(&parts.method, path), parts.extensions.get::<Arc<Connection>>().cloned())
    else {
        return ApiError::new(ErrorCode::Forbidden, "no grant allows this route").into_response();
    };
    let gateway = &app.gateway;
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
    let params = RawPathParams::from_request_parts(&mut parts, &()).await.ok();
    let scope = Scope {
        preconditions: crate::etag::preconditions(&parts.method, &parts.headers),
        ..read_scope(params.iter().flatten(), &parts.headers)
    };
    let (session, span) =
        (read_session(&app, connection, &parts.headers), spans::request(gateway, policy, &scope));
    let mut request = Request::from_parts(parts, body);
    let served = pin!(async {
        if policy.need == Need::Nothing {
            let sees_details = session.principal().is_ok_and(|it| it.is_broker_admin());
            request.extensions_mut().insert(SeesDetails(sees_details));
            return Ok(next.run(request).await);
        }
        let_in(&session, policy, scope, |caller| run_route(caller, request, next)).await
    });
    measured(&app, route, span, served).await
}

/// A publish that goes round the router, whose layers would cost about as much as the publish itself.
pub struct FastPath {
    route: Route,
    stream: Name,
    is_batch: bool,
}

impl FastPath {
    /// Whatever is unusual is left to the router.
    pub fn find<B>(request: &Request<B>) -> Option<Self> {
        let is_plain = request.method() == Method::POST && request.uri().query().is_none();
        let path = request.uri().path().strip_prefix("/v1/streams/").filter(|_| is_plain)?;
        let (stream, rest) = path.split_once('/')?;
        let (route, is_batch) = match rest {
            "records" => ("/v1/streams/{stream}/records", false),
            "records/batch" => ("/v1/streams/{stream}/records/batch", true),
            _ => return None,
        };
        let (route, stream) =
            (policies::find(&Method::POST, route)?, Name::new("stream", stream).ok()?);
        Some(Self { route, stream, is_batch })
    }

    pub async fn serve(
        self,
        app: &App,
        connection: &Arc<Connection>,
        request: Request<Incoming>,
    ) -> Response {
        let (Self { route, stream, is_batch }, (Parts { headers, .. }, body)) =
            (self, request.into_parts());
        let scope = read_scope([("stream", stream.as_str())], &headers);
        let session = read_session(app, Arc::clone(connection), &headers);
        let span = spans::request(&app.gateway, route.1, &scope);
        let served = pin!(let_in(&session, route.1, scope, |caller| async move {
            let Body(received) = Body::read(&caller, &headers, body).await?;
            let name = StreamName { tenant: caller.tenant().clone(), name: stream };
            match is_batch {
                true => publish::batch(&caller, &name, received).await,
                false => publish::one(&caller, &name, received).await,
            }
        }));
        measured(app, route, span, served).await
    }
}

/// Gives a request its span, and counts it.
async fn measured(
    app: &App,
    (index, policy): Route,
    span: Span,
    served: impl Future<Output = Result<Response, ApiError>>,
) -> Response {
    let (started, response) =
        (Instant::now(), served.instrument(span.clone()).await.into_response());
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

async fn let_in<F: Future<Output = Result<Response, ApiError>>>(
    session: &Session,
    policy: &'static Policy,
    scope: Scope,
    serve: impl FnOnce(Caller) -> F,
) -> Result<Response, ApiError> {
    let caller = session.enter(policy, scope).await?;
    caller.catch_up().await?;
    let response = match caller.admit_request() {
        Ok(()) => serve(caller.clone()).await.into_response(),
        Err(error) => ApiError::from(error).into_response(),
    };
    if let Some(error) = response.extensions().get::<ErrorDetail>() {
        caller.fail_request(error).await;
    }
    Ok(response)
}

fn read_session(app: &App, connection: Arc<Connection>, headers: &HeaderMap) -> Session {
    let credential = read_credential(headers, &app.gateway.settings);
    Session { gateway: Arc::clone(&app.gateway), connection, credential }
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

/// `params` are the parts of the path, each after its name.
fn read_scope<'a>(
    params: impl IntoIterator<Item = (&'a str, &'a str)>,
    headers: &HeaderMap,
) -> Scope {
    let (mut kind, mut names, mut resource, mut flaw) = ("", String::new(), String::new(), None);
    for (part, text) in params {
        if matches!(part, "stream" | "subject") {
            text.clone_into(&mut resource);
        }
        let amqp_name;
        let shown = match part {
            // Subjects are without number, and what is given as a key's id may be the key.
            "subject" | "message" | "transaction" => "*",
            "group" => Name::of_group(text)
                .map_err(|refusal| flaw.get_or_insert(refusal))
                .map_or("?", |_| text),
            "record"
                if text.len() <= 32 && text.bytes().all(|it| it.is_ascii_digit() || it == b':') =>
            {
                text
            }
            "record" => "?",
            "exchange" | "queue" => {
                amqp_name = mq_model::amqp::stream_name(text);
                amqp_name.as_str()
            }
            "key" if text.len() > 16 || parse_key_id(text).is_none() => "?",
            _ => Name::check(part, text)
                .map_err(|refusal| flaw.get_or_insert(refusal))
                .map_or("?", |()| text),
        };
        names.extend([if names.is_empty() { ":" } else { "/" }, shown]);
        kind = if part == "queue" { "stream" } else { part };
    }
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
        preconditions: Vec::new(),
        flaw,
    }
}

async fn run_route(caller: Caller, mut request: Request, next: Next) -> Result<Response, ApiError> {
    request.extensions_mut().insert(caller.clone());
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
