//! Durations and sizes that a file gives with their units, as in "30d" and "10GiB".

use serde_json::Value;

use crate::values;

/// The settings that contain other settings. Any other nested value, such as a payload or a schema,
/// is user data and is left alone.
const NESTED: [&str; 7] = [
    "dead_letter_retention",
    "journal_retention",
    "quotas",
    "retention",
    "steps",
    "tiering",
    "webhook",
];

/// Turns them into the numbers that the API takes.
pub fn to_numbers(settings: &mut Value) -> Result<(), String> {
    match settings {
        Value::Array(list) => list.iter_mut().try_for_each(to_numbers),
        Value::Object(fields) => fields.iter_mut().try_for_each(|(name, value)| {
            if NESTED.contains(&name.as_str()) {
                to_numbers(value).map_err(|flaw| format!("{name}.{flaw}"))
            } else if name.ends_with("_ms") {
                convert(name, value, values::milliseconds)
            } else if name.contains("_bytes") {
                convert(name, value, values::size)
            } else {
                Ok(())
            }
        }),
        _ => Ok(()),
    }
}

fn convert(
    name: &str,
    value: &mut Value,
    parse: fn(&str) -> Result<u64, String>,
) -> Result<(), String> {
    match value {
        Value::String(text) => {
            *value = parse(text).map_err(|flaw| format!("{name} is {text:?}; {flaw}"))?.into();
            Ok(())
        }
        Value::Array(list) => list.iter_mut().try_for_each(|it| convert(name, it, parse)),
        _ => Ok(()),
    }
}
