//! Filters, between the wire and the model.

use mq_model::{Filter, Pattern, Refusal, limits};

pub fn to_filter(filter: mq_api::Filter) -> Result<Filter, Refusal> {
    let headers: Vec<_> = filter.headers.into_iter().flatten().collect();
    let header_bytes = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    Refusal::check_size("the filter's headers", header_bytes, limits::HEADERS_BYTES)?;
    Refusal::check_size(
        "the filter's key",
        filter.key.as_ref().map_or(0, String::len),
        limits::HEADERS_BYTES,
    )?;
    let record_type = filter.record_type.map(|text| Pattern::new("the filter's type", text));
    Ok(Filter { record_type: record_type.transpose()?, key: filter.key, headers })
}

pub fn from_filter(filter: &Filter) -> mq_api::Filter {
    mq_api::build!(mq_api::Filter {
        record_type: filter.record_type.as_ref().map(|pattern| pattern.as_str().to_owned()),
        key: filter.key.clone(),
        headers: (!filter.headers.is_empty()).then(|| filter.headers.iter().cloned().collect()),
    })
}
