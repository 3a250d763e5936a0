//! `create` and `update`, neither of which overwrites what its user has not seen.

use anyhow::Result;
use mq_client::{Client, Error, ErrorCode};
use serde::Serialize;
use serde_json::Value;

use crate::output;

/// Whether a description has all that `settings` gives. `start` matters only at creation.
fn agrees(settings: &Value, description: &Value) -> bool {
    match (settings, description) {
        (Value::Null, _) => true,
        (Value::Object(given), _) => given.iter().all(|(name, it)| match &**name {
            "start" => true,
            "filter" if !it.is_null() => is_same_filter(it, &description[name]),
            _ => agrees(it, &description[name]),
        }),
        (Value::Array(given), Value::Array(has)) => {
            given.len() == has.len() && given.iter().zip(has).all(|(it, has)| is_same_item(it, has))
        }
        _ => settings == description,
    }
}

fn is_same_filter(first: &Value, second: &Value) -> bool {
    agrees(first, second) && agrees(second, first)
}

/// In a rule, a step or a grant, leaving these out means something too.
fn is_same_item(given: &Value, has: &Value) -> bool {
    let is_set = |it: &Value| !it.is_null() && *it != false;
    agrees(given, has)
        && is_same_filter(&given["filter"], &has["filter"])
        && ["log", "all_tenants"].iter().all(|it| is_set(&given[it]) == is_set(&has[it]))
}

/// For a resource whose `update` sends the same settings as its `create`.
pub async fn define<T: Serialize>(
    (client, is_update): (&Client, bool),
    settings: &impl Serialize,
    get: impl AsyncFn(&Client) -> Result<T, Error>,
    put: impl AsyncFn(&Client) -> Result<T, Error>,
) -> Result<T> {
    if is_update {
        let old = serde_json::to_value(get(client).await?)?;
        return Ok(put(&client.if_match(old["etag"].as_str().unwrap_or("*"))?).await?);
    }
    create(client, settings, get, put).await
}

/// A `create` of what exists changes nothing, and succeeds only if that agrees with `settings`, so
/// a script can be run again.
pub async fn create<T: Serialize>(
    client: &Client,
    settings: &impl Serialize,
    get: impl AsyncFn(&Client) -> Result<T, Error>,
    put: impl AsyncFn(&Client) -> Result<T, Error>,
) -> Result<T> {
    match put(&client.if_absent()?).await {
        Err(error) if error.code() == Some(ErrorCode::PreconditionFailed) => {
            let Ok(old) = get(client).await else { return Err(error.into()) };
            if !agrees(&serde_json::to_value(settings)?, &serde_json::to_value(&old)?) {
                return Err(error.into());
            }
            output::note("It exists already, and nothing was changed.");
            Ok(old)
        }
        outcome => Ok(outcome?),
    }
}
