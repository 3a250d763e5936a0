//! What every request passes before it is routed.

use std::{
    net::IpAddr,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Json, Router,
    http::{HeaderMap, Request, header, uri::Authority},
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use hyper::body::Incoming;
use mq_api::ErrorCode;
use mq_gateway::{AuthMode, Connection, Gateway};
use tokio::sync::SetOnce;
use tower_service::Service;

use crate::{Settings, app::App, cors, error::ApiError, guard::FastPath, routes};

/// Most starts are over within this, and a short wait serves a caller better than a refusal.
const START_WAIT: Duration = Duration::from_secs(2);

pub struct Front {
    settings: Arc<Settings>,
    router: SetOnce<(App, Router)>,
    is_leaving: AtomicBool,
}

impl Front {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings: settings.into(),
            router: SetOnce::new(),
            is_leaving: AtomicBool::new(false),
        }
    }

    /// Starts routing, once the data directory has been recovered.
    pub fn open(&self, gateway: &Arc<Gateway>) {
        if !self.router.initialized() {
            let app = App::new(&self.settings, gateway);
            let _ = self.router.set((app.clone(), routes::router(app)));
        }
    }

    /// From now on it is not ready, and tells each client to go to another node.
    pub fn leave(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    pub(crate) async fn handle(
        &self,
        request: Request<Incoming>,
        connection: &Arc<Connection>,
    ) -> Response {
        let origin = cors::allowed_origin(request.headers(), &self.settings.cors_origins);
        let mut response = match origin.as_ref().and_then(|_| cors::preflight(&request)) {
            Some(answer) => answer,
            None => self.route(request, connection, origin.is_some()).await,
        };
        if self.is_leaving.load(Relaxed) {
            if response.status().is_informational() {
                response = stopping();
            }
            let told = [("connection", "close"), (mq_api::STOPPING_HEADER, "true")];
            told.into_iter().for_each(|(name, value)| {
                drop(response.headers_mut().insert(name, header::HeaderValue::from_static(value)))
            });
        }
        if let Some(origin) = origin {
            cors::share(&mut response, origin);
        }
        response
    }

    async fn route(
        &self,
        mut request: Request<Incoming>,
        connection: &Arc<Connection>,
        is_origin_allowed: bool,
    ) -> Response {
        if let Some(file) = crate::console::file(request.method(), request.uri().path()) {
            return file;
        }
        if !is_origin_allowed
            && let Err(error) = check_origin(request.headers(), self.settings.auth_mode)
        {
            return error.into_response();
        }
        if let Some(((app, _), publish)) = self.router.get().zip(FastPath::find(&request)) {
            return publish.serve(app, connection, request).boxed().await;
        }
        request.extensions_mut().insert(Arc::clone(connection));
        if let Some(uri) = routes::versioned(request.uri()) {
            *request.uri_mut() = uri;
        }
        let path = request.uri().path();
        if !self.router.initialized() && path != "/ready" {
            let _ = tokio::time::timeout(START_WAIT, self.router.wait()).await;
        }
        match self.router.get() {
            Some(_) if path == "/ready" && self.is_leaving.load(Relaxed) => stopping(),
            Some((_, router)) => router.clone().call(request).await.into_response(),
            None if path == "/health" => {
                Json(routes::starting_health(&self.settings)).into_response()
            }
            None => ApiError::new(
                ErrorCode::Unavailable,
                "the broker is recovering its data, or waiting to join its cluster; retry shortly",
            )
            .into_response(),
        }
    }
}

fn stopping() -> Response {
    ApiError::new(ErrorCode::Unavailable, "this node is stopping; use another").into_response()
}

fn check_origin(headers: &HeaderMap, mode: AuthMode) -> Result<(), ApiError> {
    match mode {
        AuthMode::InsecureLocal => check_is_local(headers),
        // A browser adds a certificate or a proxy's cookie by itself, whichever site asks it to.
        AuthMode::Mtls | AuthMode::TrustedHeader if is_from_another_site(headers) => {
            Err(ApiError::new(
                ErrorCode::Forbidden,
                "a request made by another site is refused; call the broker directly",
            ))
        }
        _ => Ok(()),
    }
}

fn is_from_another_site(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin
            .split_once("://")
            .zip(text("host"))
            .is_none_or(|((_, from), to)| !from.eq_ignore_ascii_case(to)),
        (None, None) => false,
    }
}

/// Without credentials, only these headers tell a local program from a web page in a local browser.
fn check_is_local(headers: &HeaderMap) -> Result<(), ApiError> {
    let refuse = |what: &str| {
        let message = format!(
            "auth mode insecure-local refuses {what}, so that no web page can drive the broker; \
             call it directly at localhost or 127.0.0.1"
        );
        Err(ApiError::new(ErrorCode::Forbidden, message))
    };
    let host = headers.get(header::HOST).map(|host| host.as_bytes());
    if !headers.get_all(header::HOST).iter().all(|host| is_loopback(host.as_bytes())) {
        return refuse("a foreign Host");
    }
    let is_own = |origin: &[u8]| {
        origin
            .strip_prefix(b"http://")
            .or(origin.strip_prefix(b"https://"))
            .zip(host)
            .is_some_and(|(it, host)| it.eq_ignore_ascii_case(host))
    };
    if !headers.get_all(header::ORIGIN).iter().all(|origin| is_own(origin.as_bytes())) {
        return refuse("a foreign Origin");
    }
    // An image or a link sends no Origin, and even a GET can create a consumer group.
    if is_from_another_site(headers) {
        return refuse("a request made by another site");
    }
    Ok(())
}

fn is_loopback(host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    !host.contains(&b'@')
        && (name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback()))
}
