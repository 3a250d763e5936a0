//! A definition's version as an `ETag`, and the headers that make a change depend on it.

use axum::{
    Json,
    http::{HeaderMap, HeaderName, Method, header},
};
use mq_model::Precondition;

/// The most versions of one header that are looked at.
const LISTED: usize = 64;

/// A definition, with its `ETag`.
pub type Tagged<T> = ([(HeaderName, String); 1], Json<T>);

pub fn of(version: u64) -> String {
    format!("\"{version}\"")
}

pub fn tagged<T>(version: u64, description: T) -> Tagged<T> {
    ([(header::ETAG, of(version))], Json(description))
}

/// `None` for `*`. A tag that the broker can't have given matches no version.
fn versions(headers: &HeaderMap, name: HeaderName) -> Option<Vec<u64>> {
    let values = headers.get_all(name).into_iter().filter_map(|it| it.to_str().ok());
    let tags = Vec::from_iter(values.flat_map(|it| it.split(',')).take(LISTED).map(str::trim));
    // A proxy that compresses the answer marks its tag as weak.
    let version = |tag: &&str| tag.trim_start_matches("W/").trim_matches('"').parse().ok();
    (!tags.contains(&"*")).then(|| tags.iter().filter_map(version).collect())
}

pub fn preconditions(method: &Method, headers: &HeaderMap) -> Vec<Precondition> {
    if !matches!(*method, Method::PUT | Method::PATCH | Method::DELETE) {
        return Vec::new();
    }
    let given = |name: HeaderName| headers.contains_key(&name).then(|| versions(headers, name));
    let matches = given(header::IF_MATCH).map(Precondition::Matches);
    matches.into_iter().chain(given(header::IF_NONE_MATCH).map(Precondition::Differs)).collect()
}
