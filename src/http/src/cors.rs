//! Lets pages of the origins in `--cors-allow` call the API.

use axum::{
    http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header},
    response::{IntoResponse, Response},
};

/// The request's origin, if that is one of `allowed`.
pub fn allowed_origin(headers: &HeaderMap, allowed: &[String]) -> Option<HeaderValue> {
    headers.get(header::ORIGIN).filter(|origin| allowed.iter().any(|it| it == *origin)).cloned()
}

/// The answer, if the browser only asks whether it may send a request.
pub fn preflight<B>(request: &Request<B>) -> Option<Response> {
    let asked = |name| request.headers().get(name).cloned();
    let method = asked(header::ACCESS_CONTROL_REQUEST_METHOD)
        .filter(|_| request.method() == Method::OPTIONS)?;
    let headers = asked(header::ACCESS_CONTROL_REQUEST_HEADERS)
        .map(|it| [(header::ACCESS_CONTROL_ALLOW_HEADERS, it)]);
    let lasting = (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    Some(
        (
            StatusCode::NO_CONTENT,
            [(header::ACCESS_CONTROL_ALLOW_METHODS, method), lasting],
            headers,
            (),
        )
            .into_response(),
    )
}

/// Lets the page read the answer.
pub fn share(response: &mut Response, origin: HeaderValue) {
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.append(header::VARY, HeaderValue::from_static("origin"));
}
