//! What every request passes before it is routed.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    http::{HeaderMap, Request, header, uri::Authority},
    response::{IntoResponse, Response},
};
use hyper::body::Incoming;
use mq_api::ErrorCode;
use tokio::sync::SetOnce;
use tower_service::Service;

use crate::{
    config::{AuthMode, Config},
    error::ApiError,
    routes,
};

/// Most starts are over within this, and a short wait serves a caller better than a refusal.
const START_WAIT: Duration = Duration::from_secs(2);

pub struct Front {
    config: Arc<Config>,
    router: SetOnce<Router>,
}

impl Front {
    pub fn new(config: &Arc<Config>) -> Self {
        Self { config: Arc::clone(config), router: SetOnce::new() }
    }

    /// Starts routing, once the data directory has been recovered.
    pub fn open(&self, router: Router) {
        let _ = self.router.set(router);
    }

    pub async fn handle(&self, request: Request<Incoming>) -> Response {
        if self.config.auth_mode == AuthMode::InsecureLocal
            && let Err(error) = check_is_local(request.headers())
        {
            return error.into_response();
        }
        let path = request.uri().path();
        if !self.router.initialized() && path != "/ready" {
            let _ = tokio::time::timeout(START_WAIT, self.router.wait()).await;
        }
        match self.router.get() {
            Some(router) => router.clone().call(request).await.into_response(),
            None if path == "/health" => {
                Json(routes::starting_health(&self.config)).into_response()
            }
            None => ApiError::new(
                ErrorCode::Unavailable,
                "the broker is recovering its data; retry shortly",
            )
            .into_response(),
        }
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
            .zip(host)
            .is_some_and(|(it, host)| it.eq_ignore_ascii_case(host))
    };
    if !headers.get_all(header::ORIGIN).iter().all(|origin| is_own(origin.as_bytes())) {
        return refuse("a foreign Origin");
    }
    // An image or a link sends no Origin, and even a GET can create a consumer group.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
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
