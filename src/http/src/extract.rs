//! Takes a request apart, refusing what is wrong with it in the API's own words.

use std::fmt::Display;

use axum::{
    extract::{FromRequest, FromRequestParts, RawPathParams, Request},
    http::{Extensions, HeaderMap, request::Parts},
};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body as HttpBody;
use mq_actors::memory::{Reservation, SMALL_BYTES};
use mq_api::ErrorCode;
use mq_gateway::{Caller, Received, Upload};
use mq_model::{Name, Refusal, StreamName, limits};
use serde::de::DeserializeOwned;

use crate::{app::App, encoding, error::ApiError, json};

/// Bounds the memory that JSON takes once it is parsed, which can be a hundred times its size.
pub struct ValueLimit {
    /// What the refusal calls the JSON.
    pub what: &'static str,
    pub max_values: usize,
    /// About what one value takes once it is parsed and checked.
    pub value_bytes: usize,
}

impl ValueLimit {
    pub const BODY: Self =
        Self { what: "the body", max_values: limits::JSON_VALUES, value_bytes: 256 };

    /// Call this before parsing `json`. It refuses too many values, and reserves memory for the rest.
    pub async fn reserve(&self, json: &[u8], memory: &Reservation) -> Result<(), ApiError> {
        let Self { what, max_values, value_bytes } = *self;
        if json.len() <= SMALL_BYTES {
            return Ok(());
        }
        let values = json::count_values(json, max_values + 1);
        if values > max_values {
            let message =
                format!("{what} has more than {max_values} JSON values; send less at a time");
            return Err(Refusal::TooLarge(message).into());
        }
        Ok(memory.grow(values * value_bytes).await?)
    }
}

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

async fn group_in_path(parts: &mut Parts, kind: &str) -> Result<Name, ApiError> {
    Ok(Name::of_group(&text_in_path(parts, kind).await?)?)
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

path_part!(GroupPath(StreamPath: StreamName, "group": Name = group_in_path));
path_part!(SubscriptionPath(StreamPath: StreamName, "subscription": Name = name_in_path));
path_part!(MessagePath(Tenant: Name, "message": String = text_in_path));
path_part!(ErasurePath(StreamPath: StreamName, "erasure": String = text_in_path));
path_part!(SubjectPath(Tenant: Name, "subject": String = text_in_path));

/// A part of the path that is any text.
macro_rules! text_part {
    ($name:ident($kind:literal)) => {
        #[doc = concat!("The `{", $kind, "}` of a path.")]
        pub struct $name(pub String);

        impl<S: Sync> FromRequestParts<S> for $name {
            type Rejection = ApiError;

            async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
                text_in_path(parts, $kind).await.map(Self)
            }
        }
    };
}

text_part!(ExchangePath("exchange"));
text_part!(QueuePath("queue"));
text_part!(JobPath("message"));
text_part!(RecordPath("record"));
text_part!(TransactionPath("transaction"));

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

/// A whole request body, decompressed.
pub struct Body(pub Received);

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let (parts, body) = request.into_parts();
        Self::read(caller_of(&parts.extensions)?, &parts.headers, body).await
    }
}

impl Body {
    pub async fn read(
        caller: &Caller,
        headers: &HeaderMap,
        body: impl HttpBody<Data = Bytes, Error: Display> + Unpin,
    ) -> Result<Self, ApiError> {
        let is_gzip = encoding::is_gzip(headers)?;
        let sent = receive(body, Upload::new(&caller.connection)).await?;
        if !is_gzip || sent.bytes.is_empty() {
            return Ok(Self(sent));
        }
        Box::pin(encoding::gunzip(sent)).await.map(Self)
    }
}

async fn receive(
    body: impl HttpBody<Data = Bytes, Error: Display> + Unpin,
    mut upload: Upload,
) -> Result<Received, ApiError> {
    upload.announce(body.size_hint().lower() as usize).await?;
    let cut_short = |error| ApiError::invalid(format!("the body was cut short: {error}"));
    let mut body = body.map_err(cut_short);
    while let Some(frame) = upload.await_client(body.frame()).await? {
        let Ok(bytes) = frame?.into_data() else { continue };
        if body.is_end_stream() {
            return Ok(upload.finish_with(bytes).await?);
        }
        upload.push(&bytes, body.size_hint().lower() as usize).await?;
    }
    Ok(upload.finish())
}

/// Parses a request that becomes a tree of values.
pub async fn parse_tree<T: DeserializeOwned>(
    Received { bytes, memory }: &Received,
) -> Result<T, ApiError> {
    if bytes.len() > SMALL_BYTES {
        ValueLimit::BODY.reserve(bytes, memory).await?;
    } else {
        // It was taken without asking, so it must not keep others out while it waits.
        memory.resize(0);
    }
    json::parse_body(bytes)
}

pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequest<App> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        let caller = caller_of(request.extensions())?.clone();
        let Body(received) = Body::from_request(request, app).await?;
        let parsed = parse_tree(&received).await?;
        caller.keep(received.memory);
        Ok(Self(parsed))
    }
}
