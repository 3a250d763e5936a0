//! Parses bodies and query strings as people send them, and says exactly what is wrong with one.

use std::sync::Arc;

use encoding_rs::Encoding;
use mq_api::ErrorCode;
use mq_model::Filter;
use serde::{Deserialize, de::DeserializeOwned};

use super::{filter::to_filter, record_in::TOO_MANY_RECORDS};
use crate::error::ApiError;

pub fn parse_body<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, ApiError> {
    parse("the body", bytes)
}

pub fn parse_filter(json: Option<&str>) -> Result<Option<Arc<Filter>>, ApiError> {
    let Some(json) = json else { return Ok(None) };
    Ok(Some(Arc::new(to_filter(parse("the filter", json.as_bytes())?)?)))
}

pub fn parse<'a, T: Deserialize<'a>>(what: &str, bytes: &'a [u8]) -> Result<T, ApiError> {
    // JSON on the wire is UTF-8, and is parsed in place rather than through a decoder's copy.
    let mark = Encoding::for_bom(bytes).map_or(0, |(_, length)| length);
    let text = str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        ApiError::invalid(format!(
            "{what} is not UTF-8 at byte {at}; send UTF-8, with binary data in payload_base64"
        ))
    })?;
    let text = match &text[mark..] {
        blank if blank.trim_ascii_start().is_empty() => "{}",
        object if object.trim_ascii_start().starts_with('{') => object,
        _ => {
            return Err(ApiError::invalid(format!(
                "{what} must be a JSON object, as in {{\"field\": \"value\"}}"
            )));
        }
    };
    serde_json::from_str(text).map_err(|error| {
        if error.to_string().starts_with(TOO_MANY_RECORDS) {
            return ApiError::new(ErrorCode::PayloadTooLarge, TOO_MANY_RECORDS);
        }
        if !error.is_data() {
            return ApiError::invalid(format!("{what} is not valid JSON: {error}"));
        }
        // Tracking the path slows parsing, so it is done only to explain a failure.
        let tracked =
            serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text));
        let path = tracked.err().map(|tracked| tracked.path().to_string()).unwrap_or_default();
        explain("field", &path, &error.to_string())
    })
}

/// How many values `json` has, or a few more, if it is valid. It stops counting at `most`.
pub fn count_values(json: &[u8], most: usize) -> usize {
    1 + outside_strings(json)
        .filter(|byte| matches!(byte, b'[' | b'{' | b','))
        .take(most - 1)
        .count()
}

/// The bytes of `json` that are in no string.
pub(super) fn outside_strings(json: &[u8]) -> impl Iterator<Item = u8> {
    let (mut in_string, mut bytes) = (false, json.iter().copied());
    std::iter::from_fn(move || {
        loop {
            match (bytes.next()?, in_string) {
                (b'"', _) => in_string = !in_string,
                (b'\\', true) => drop(bytes.next()),
                (byte, false) => return Some(byte),
                (_, true) => {}
            }
        }
    })
}

pub fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T, ApiError> {
    let mut pairs = form_urlencoded::Serializer::new(String::new());
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*value {
            // An unescaped `+` in a time zone arrives as a space.
            _ if name.ends_with("_time") || name == "from" || name == "to" => {
                pairs.append_pair(&name, &restore_plus(&value))
            }
            flag if name.starts_with("include_") || name == "anonymize" => {
                pairs.append_pair(&name, &flag.to_ascii_lowercase())
            }
            _ => pairs.append_pair(&name, &value),
        };
    }
    let query = pairs.finish();
    let deserializer =
        serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
    serde_path_to_error::deserialize(deserializer).map_err(|error| {
        explain("query parameter", &error.path().to_string(), &error.inner().to_string())
    })
}

fn restore_plus(time: &str) -> String {
    match time.rsplit_once(' ') {
        Some((time, zone)) if zone.len() == "00:00".len() => format!("{time}+{zone}"),
        _ => time.to_owned(),
    }
}

/// Rewrites serde's message about the value at `path`.
fn explain(kind: &str, path: &str, message: &str) -> ApiError {
    let message = message.rsplit_once(" at line ").map_or(message, |(message, _)| message);
    if let Some((name, expected)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected "))
    {
        let known: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
        let place = path
            .strip_suffix(name)
            .and_then(|parent| parent.strip_suffix('.'))
            .map(|it| format!(" in {it}"));
        let name: String = name.chars().take(100).collect();
        let has = |field| known.contains(&field);
        let nearest = match &*name {
            "max_age_ms" | "max_bytes" if has("retention") => format!("retention.{name}"),
            "records" if has("payload") => {
                return ApiError::invalid(
                    "unknown field \"records\"; this route takes one record, and /records/batch takes several",
                );
            }
            _ => nearest(&name, &known).to_owned(),
        };
        let place = place.unwrap_or_default();
        return ApiError::invalid(format!(
            "unknown {kind} {name:?}{place}; the nearest known one is {nearest:?}"
        ));
    }
    let message = ["u8", "u32", "u64"]
        .into_iter()
        .find_map(|number| message.strip_suffix(number))
        .map_or_else(
            || message.to_owned(),
            |start| format!("{start}a whole number that is not negative and not too large"),
        );
    let message = match &*message {
        "invalid digit found in string" | "cannot parse integer from empty string" => {
            "give a whole number that is not negative".to_owned()
        }
        _ => message,
    };
    let hint = if path.ends_with("time") || path.ends_with("_at") {
        "; give a time as in 2030-01-31T12:00:00Z"
    } else {
        ""
    };
    match path {
        "" | "." => ApiError::invalid(message),
        _ => ApiError::invalid(format!("{path}: {message}{hint}")),
    }
}

/// The name in `known` that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, known: &[&'a str]) -> &'a str {
    let name: String = name.chars().take(100).flat_map(char::to_lowercase).collect();
    let likeness = |other: &&str| strsim::jaro_winkler(&name, other);
    known
        .iter()
        .copied()
        .max_by(|first, second| likeness(first).total_cmp(&likeness(second)))
        .unwrap_or_default()
}
