//! The web console's files. They hold no data, so they need no credential.

use axum::{
    http::{Method, header},
    response::{IntoResponse, Redirect, Response},
};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn file(method: &Method, path: &str) -> Option<Response> {
    let (content_type, content) = match path {
        _ if method != Method::GET && method != Method::HEAD => return None,
        "/" => return Some(Redirect::temporary("/console").into_response()),
        "/console" | "/console/" => {
            ("text/html; charset=utf-8", include_str!("../console/index.html"))
        }
        "/console/console.js" => {
            ("text/javascript; charset=utf-8", include_str!("../console/dist/console.js"))
        }
        "/console/console.css" => {
            ("text/css; charset=utf-8", include_str!("../console/dist/console.css"))
        }
        "/console/licences.txt" => {
            ("text/plain; charset=utf-8", include_str!("../console/dist/licences.txt"))
        }
        "/console/icon.svg" => ("image/svg+xml", include_str!("../console/icon.svg")),
        _ => return None,
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    Some((headers, content).into_response())
}
