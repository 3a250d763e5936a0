//! Tables and properties as JSON.

use amq_protocol::{
    protocol::basic::{AMQPProperties, gen_properties, parse_properties},
    types::{AMQPValue, FieldTable},
};
use serde_json::{Value, json};

fn to_field(value: &Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(it) => AMQPValue::Boolean(*it),
        Value::Number(it) => it
            .as_i64()
            .map_or_else(|| AMQPValue::Double(it.as_f64().unwrap()), AMQPValue::LongLongInt),
        Value::String(it) => AMQPValue::LongString(it.as_str().into()),
        Value::Array(all) => AMQPValue::FieldArray(Vec::from_iter(all.iter().map(to_field)).into()),
        Value::Object(_) => AMQPValue::FieldTable(table(value)),
    }
}

pub fn table(object: &Value) -> FieldTable {
    let fields = object
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, it)| (name.as_str().into(), to_field(it)));
    std::collections::BTreeMap::from_iter(fields).into()
}

/// Every timestamp is the same here, since it comes from a clock.
fn from_field(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::LongString(it) => it.to_string().into(),
        AMQPValue::ByteArray(it) => it.as_slice().into(),
        AMQPValue::Timestamp(_) => "a time".into(),
        AMQPValue::FieldArray(all) => all.as_slice().iter().map(from_field).collect(),
        AMQPValue::FieldTable(it) => {
            it.inner().iter().map(|(name, it)| (name.to_string(), from_field(it))).collect()
        }
        number => json!(number).as_object().unwrap().values().next().unwrap().clone(),
    }
}

/// The fields have the names that the library gives them, in which `kind` is the type.
pub fn encode_properties(properties: &Value) -> Vec<u8> {
    let mut fields = properties.as_object().cloned().unwrap_or_default();
    let headers = fields.remove("headers");
    let mut properties: AMQPProperties = serde_json::from_value(fields.into()).unwrap();
    if let Some(headers) = headers {
        properties = properties.with_headers(table(&headers));
    }
    gen_properties(&properties)(Vec::new().into()).unwrap().write
}

/// It is `null` if the library can't read them.
pub(super) fn decode_properties(bytes: &[u8]) -> Value {
    let Ok((_, properties)) = parse_properties(bytes) else { return Value::Null };
    let mut all = json!(properties);
    all["headers"] = properties
        .headers()
        .clone()
        .map_or(Value::Null, |it| from_field(&AMQPValue::FieldTable(it)));
    all.as_object_mut().unwrap().retain(|_, it| !it.is_null());
    all
}
