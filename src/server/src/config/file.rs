//! The TOML file of `mq serve`.

use std::path::Path;

use clap::{CommandFactory, Parser};
use mq_gateway::text::{self, parse_toml};
use mq_http::{
    DEFAULT_SITE, definitions, nearest,
    replication::{Configured, to_binding},
};
use mq_model::Name;

use super::{ServeArgs, parse_size};

fn to_text(key: &str, value: toml::Value) -> Result<String, String> {
    match value {
        toml::Value::String(text) => Ok(text),
        toml::Value::Integer(_) | toml::Value::Float(_) | toml::Value::Boolean(_) => {
            Ok(value.to_string())
        }
        toml::Value::Array(list)
            if matches!(
                key,
                "peers" | "trusted_proxies" | "webhook_allow" | "mqtt_allow" | "cors_allow"
            ) =>
        {
            Ok(list
                .into_iter()
                .map(|it| to_text(key, it))
                .collect::<Result<Vec<_>, _>>()?
                .join(","))
        }
        other => Err(format!(
            "{key} must be a string, a number or a boolean, not a {}",
            other.type_str()
        )),
    }
}

/// Reads the file's keys as if they were flags, so that both are checked by the same rules.
pub(super) fn read_file(path: &Path) -> Result<ServeArgs, String> {
    let mut table: toml::Table =
        parse_toml(text::read_file(path).map_err(|error| error.to_string())?)?;
    let bindings = table.remove("bindings").map(read_bindings).transpose()?.unwrap_or_default();
    let command = ServeArgs::command();
    let known: Vec<_> = command
        .get_arguments()
        .map(|it| it.get_id().as_str())
        .filter(|id| *id != "config")
        .chain(["bindings"])
        .collect();
    let mut flags = vec!["mq".to_owned()];
    for (key, value) in table {
        let id = key.to_ascii_lowercase().replace('-', "_");
        if !known.contains(&id.as_str()) {
            return Err(format!(
                "unknown setting {key:?}; the nearest known one is {:?}",
                nearest(&key, &known)
            ));
        }
        let value = to_text(&id, value)?;
        flags.push(format!("--{}={value}", id.replace('_', "-")));
        ServeArgs::try_parse_from(&flags).map_err(|error| {
            let text = error.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            format!("{key}: {}", cause.split_whitespace().collect::<Vec<_>>().join(" "))
        })?;
    }
    ServeArgs::try_parse_from(flags)
        .map(|args| ServeArgs { bindings, ..args })
        .map_err(|error| error.to_string())
}

/// Each is `[[bindings]]` with a `name`, or `[bindings.NAME]`.
fn read_bindings(value: toml::Value) -> Result<Vec<Configured>, String> {
    let entries: Vec<_> = match value {
        toml::Value::Array(all) => all.into_iter().map(|it| (None, it)).collect(),
        toml::Value::Table(all) => all.into_iter().map(|(name, it)| (Some(name), it)).collect(),
        _ => return Err("bindings must be tables, as in [bindings.NAME]".to_owned()),
    };
    let mut all = Vec::<Configured>::new();
    for (key, entry) in entries {
        let toml::Value::Table(mut fields) = entry else {
            return Err("each of the bindings must be a table, as in [bindings.NAME]".to_owned());
        };
        let mut name = |field, kind, default: Option<String>| {
            let text = fields.remove(field).map(|it| to_text(field, it)).transpose()?.or(default);
            Name::new(kind, &text.ok_or("each of the bindings needs a name")?)
                .map_err(|it| it.to_string())
        };
        let (name, tenant) =
            (name("name", "binding", key)?, name("tenant", "tenant", Some("default".to_owned()))?);
        let mut fields = serde_json::json!(fields);
        if let Some(size) = fields["max_bytes_per_second"].as_str().map(parse_size) {
            let size = size.map_err(|flaw| format!("binding {name}: max_bytes_per_second: {flaw}"));
            fields["max_bytes_per_second"] = size?.into();
        }
        let settings = definitions::parse("it", fields.to_string().as_bytes())
            .map_err(|error| format!("binding {name}: {error}"))?;
        to_binding(&settings, DEFAULT_SITE)
            .map_err(|refusal| format!("binding {name}: {refusal}"))?;
        if all.iter().any(|it| (&it.tenant, &it.name) == (&tenant, &name)) {
            return Err(format!("binding {name} is there twice; rename one"));
        }
        all.push(Configured { tenant, name, settings });
    }
    Ok(all)
}
