//! Takes a request apart, refusing what is wrong with it in the API's own words.

use std::time::Duration;

use axum::{
    extract::{FromRequest, FromRequestParts, RawPathParams, Request},
    http::{Extensions, request::Parts},
};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use mq_api::ErrorCode;
use mq_gateway::{Caller, Charge};
use mq_model::{Name, Refusal, StreamName, limits};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use crate::{app::App, encoding, error::ApiError, json};

/// A body gets this long, and a second more for each [`SLOWEST_BYTES_PER_SECOND`] that has come.
const BODY_DEADLINE: Duration = Duration::from_secs(30);
const SLOWEST_BYTES_PER_SECOND: usize = 64 * 1024;
/// A body this small is taken even when the budget is spent, so commits outlast a flood of publishes.
const SMALL_BODY_BYTES: usize = 16 * 1024;

impl FromRequestParts<App> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self, ApiError> {
        caller_of(&parts.extensions).cloned()
    }
}

fn caller_of(extensions: &Extensions) -> Result<&Caller, ApiError> {
    extensions.get().ok_or_else(|| ApiError::new(ErrorCode::Forbidden, "this route has no caller"))
}

/// The one that the caller acts in.
pub struct Tenant(pub Name);

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(Self(caller_of(&parts.extensions)?.tenant().clone()))
    }
}

async fn text_in_path(parts: &mut Parts, kind: &str) -> Result<String, ApiError> {
    let params = RawPathParams::from_request_parts(parts, &()).await;
    let params = params
        .map_err(|_| ApiError::invalid("a name in the path is not UTF-8; use A-Z a-z 0-9 . _ -"))?;
    Ok(params.iter().find(|(key, _)| *key == kind).map_or("", |(_, text)| text).to_owned())
}

async fn name_in_path(parts: &mut Parts, kind: &str) -> Result<Name, ApiError> {
    Ok(Name::new(kind, &text_in_path(parts, kind).await?)?)
}

/// The `{stream}` of a path, in the caller's tenant.
pub struct StreamPath(pub StreamName);

impl<S: Sync> FromRequestParts<S> for StreamPath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let Tenant(tenant) = Tenant::from_request_parts(parts, state).await?;
        Ok(Self(StreamName { tenant, name: name_in_path(parts, "stream").await? }))
    }
}

/// A part of the path, and what it lies in.
macro_rules! path_part {
    ($name:ident($outer:ident: $within:ty, $kind:literal: $type:ty = $read:ident)) => {
        #[doc = concat!("The `{", $kind, "}` of a path, after its [`", stringify!($outer), "`].")]
        pub struct $name(pub $within, pub $type);

        impl<S: Sync> FromRequestParts<S> for $name {
            type Rejection = ApiError;

            async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
                let $outer(within) = $outer::from_request_parts(parts, state).await?;
                Ok(Self(within, $read(parts, $kind).await?))
            }
        }
    };
}

path_part!(GroupPath(StreamPath: StreamName, "group": Name = name_in_path));
path_part!(SubscriptionPath(StreamPath: StreamName, "subscription": Name = name_in_path));
path_part!(MessagePath(Tenant: Name, "message": String = text_in_path));
path_part!(RecordPath(StreamPath: StreamName, "record": String = text_in_path));
path_part!(ErasurePath(StreamPath: StreamName, "erasure": String = text_in_path));
path_part!(SubjectPath(Tenant: Name, "subject": String = text_in_path));

/// The only name in a path.
macro_rules! path_name {
    ($name:ident($kind:literal)) => {
        pub struct $name(pub Name);

        impl<S: Sync> FromRequestParts<S> for $name {
            type Rejection = ApiError;

            async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
                name_in_path(parts, $kind).await.map(Self)
            }
        }
    };
}

path_name!(NodePath("node"));
path_name!(TenantPath("tenant"));
path_name!(PrincipalPath("principal"));
path_part!(KeyPath(PrincipalPath: Name, "key": String = text_in_path));

/// The name in the path of a flow of any kind.
pub struct FlowPath(pub Name);

impl<S: Sync> FromRequestParts<S> for FlowPath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let params = RawPathParams::from_request_parts(parts, &()).await.ok();
        let (kind, text) = params.iter().flatten().next().unwrap_or(("flow", "?"));
        Ok(Self(Name::new(kind, text)?))
    }
}

pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        json::parse_query(parts.uri.query().unwrap_or_default()).map(Self)
    }
}

/// For a route that takes no query parameters, so that one given by mistake is not ignored.
pub struct NoQuery;

impl<S: Sync> FromRequestParts<S> for NoQuery {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        match parts.uri.query().and_then(|query| form_urlencoded::parse(query.as_bytes()).next()) {
            Some((name, _)) => Err(ApiError::invalid(format!(
                "unknown query parameter {name:?}; this route takes none"
            ))),
            None => Ok(Self),
        }
    }
}

/// A whole request body, which counts against the budget until `charge` is dropped.
pub struct Body {
    pub bytes: Bytes,
    pub charge: Charge,
}

impl FromRequest<App> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        let is_gzip = encoding::is_gzip(request.headers())?;
        let sent = Self::receive(request.into_body(), app).await?;
        if !is_gzip || sent.bytes.is_empty() {
            return Ok(sent);
        }
        let mut charge = app.gateway.requests.charge(0);
        let admit = |size, new| admit(app, &mut charge, "the decompressed request", size, new);
        Ok(Self { bytes: encoding::gunzip(&sent.bytes, admit).await?.into(), charge })
    }
}

/// Charges for `new` more bytes of a body that now has `size`.
fn admit(
    app: &App,
    charge: &mut Charge,
    what: &str,
    size: usize,
    new: usize,
) -> Result<(), ApiError> {
    Refusal::check_size(what, size, limits::REQUEST_BYTES)?;
    charge.add(new);
    if size > SMALL_BODY_BYTES && app.gateway.requests.is_spent() {
        let message = "the broker has too many requests under way; nothing was stored, so retry after a moment";
        return Err(ApiError::new(ErrorCode::Overloaded, message));
    }
    Ok(())
}

impl Body {
    async fn receive(mut body: axum::body::Body, app: &App) -> Result<Self, ApiError> {
        Refusal::check_size(
            "the request",
            body.size_hint().lower() as usize,
            limits::REQUEST_BYTES,
        )?;

        // Charged as it arrives, so that announcing a large body and not sending it costs nothing.
        let (mut charge, mut joined, started) =
            (app.gateway.requests.charge(0), Vec::new(), Instant::now());
        loop {
            let deadline = started
                + BODY_DEADLINE
                + Duration::from_secs((joined.len() / SLOWEST_BYTES_PER_SECOND) as u64);
            let frame = timeout_at(deadline, body.frame()).await;
            let frame = frame.map_err(|_| {
                ApiError::new(ErrorCode::RequestTimeout, "the body came too slowly; send it again")
            })?;
            let Some(frame) = frame else { return Ok(Self { bytes: joined.into(), charge }) };
            let frame = frame
                .map_err(|error| ApiError::invalid(format!("the body was cut short: {error}")))?;
            let Ok(bytes) = frame.into_data() else { continue };

            let received = joined.len() + bytes.len();
            admit(app, &mut charge, "the request", received, bytes.len())?;
            if joined.is_empty() && body.is_end_stream() {
                return Ok(Self { bytes, charge });
            }
            joined.reserve(bytes.len() + (body.size_hint().lower() as usize).min(16 * received));
            joined.extend_from_slice(&bytes);
        }
    }
}

pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<App> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        json::parse_body(&Body::from_request(request, app).await?.bytes).map(Self)
    }
}
