//! Describing and altering configs.

mod settings;

pub use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult as Entry;
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
        IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
        describe_configs_response::DescribeConfigsResult,
        incremental_alter_configs_request::AlterableConfig, incremental_alter_configs_response,
    },
};
use mq_api::build;
use mq_model::{StreamConfig, limits};
use serde_json::json;

use self::settings::CLEANUP_POLICY;
pub use self::settings::{Settings, invalid};
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, audit_invalid, distinct, message},
};

policy!(SHOW: STREAM_SHOW, "DescribeConfigs");
policy!(UPDATE: STREAM_UPDATE, "AlterConfigs");

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;

fn entry(name: &'static str, value: String, config_source: i8, read_only: bool) -> Entry {
    let (boolean, string, long, list) = (1, 2, 5, 7);
    let config_type = match () {
        () if name == CLEANUP_POLICY => list,
        () if value.parse::<bool>().is_ok() => boolean,
        () if value.parse::<i64>().is_ok() => long,
        () => string,
    };
    build!(Entry {
        name: name.into(),
        value: Some(value.into()),
        config_source,
        read_only,
        config_type,
        documentation: None
    })
}

pub fn entries(config: &StreamConfig) -> Vec<Entry> {
    let settings = Settings::of(config);
    let changed = settings.changed();
    let own = settings.0.into_iter().map(|(name, value)| {
        entry(name, value, if changed.contains_key(name) { SET_ON_TOPIC } else { DEFAULT }, false)
    });
    own.chain([entry("min.insync.replicas", (config.replicas / 2 + 1).to_string(), DEFAULT, true)])
        .collect()
}

fn broker_entries(request: &Request) -> Vec<Entry> {
    let defaults = StreamConfig::default();
    let values = [
        ("auto.create.topics.enable", request.settings.auto_creates.to_string()),
        ("log.retention.bytes", "-1".to_owned()),
        ("log.retention.ms", defaults.max_age_ms.to_string()),
        ("message.max.bytes", defaults.max_record_bytes.to_string()),
        ("num.partitions", defaults.partitions.to_string()),
        ("socket.request.max.bytes", limits::REQUEST_BYTES.to_string()),
    ];
    values.map(|(name, value)| entry(name, value, DEFAULT, true)).into()
}

pub fn describe(request: &Request, asked: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let results = distinct(asked.resources, |it| (it.resource_type, it.resource_name.clone()))
        .into_iter()
        .map(|it| {
            let outcome = match it.resource_type {
                TOPIC => {
                    request.topic(&SHOW, &it.resource_name).map(|it| entries(&it.stream.config))
                }
                BROKER => Ok(broker_entries(request)),
                _ => {
                    Err(Failure::new(Code::InvalidRequest, "only topics and brokers have configs"))
                }
            };
            let keys = it.configuration_keys.unwrap_or_default();
            build!(DescribeConfigsResult {
                error_code: request.code(&outcome),
                error_message: message(&outcome),
                resource_type: it.resource_type,
                resource_name: it.resource_name,
                configs: outcome
                    .into_iter()
                    .flatten()
                    .filter(|it| keys.is_empty() || keys.contains(&it.name))
                    .collect(),
            })
        });
    build!(DescribeConfigsResponse { results: results.collect() })
}

/// Gives a topic the settings that `edited` makes from its current ones.
async fn apply(
    request: &Request,
    (kind, name): (i8, &str),
    validate_only: bool,
    edited: impl FnOnce(&StreamConfig) -> Outcome<Settings>,
) -> Outcome<()> {
    if kind != TOPIC {
        return Err(Failure::new(
            Code::InvalidRequest,
            "only a topic's configs can be altered; a broker has the flags of `mq serve`",
        ));
    }
    let Topic { caller, stream } = request.topic(&UPDATE, name)?;
    let checked = edited(&stream.config).and_then(|settings| {
        let patch = settings.patch(&stream.config)?;
        stream.config.patched(&patch).map_err(invalid)?;
        Ok((patch, json!({"configs": settings.changed()})))
    });
    let (patch, detail) = audit_invalid(&caller, validate_only, checked)?;
    if !validate_only {
        let updated = caller.update_stream(patch, &detail).await;
        updated.map_err(|error| {
            Failure::from(caller.refused(error)).if_passing(Code::NotController)
        })?;
    }
    Ok(())
}

/// Replaces all of a topic's configs. Those that the request leaves out go back to their defaults.
pub async fn replace(request: &Request, asked: AlterConfigsRequest) -> AlterConfigsResponse {
    let mut responses = Vec::new();
    for it in asked.resources {
        let edited = |_: &StreamConfig| {
            let mut settings = Settings::default();
            it.configs
                .iter()
                .try_for_each(|it| settings.set(&it.name, it.value.as_deref()))
                .map(|()| settings)
        };
        let resource = (it.resource_type, it.resource_name.as_str());
        let outcome = apply(request, resource, asked.validate_only, edited).await;
        responses.push(build!(alter_configs_response::AlterConfigsResourceResponse {
            error_code: request.code(&outcome),
            error_message: message(&outcome),
            resource_type: it.resource_type,
            resource_name: it.resource_name,
        }));
    }
    build!(AlterConfigsResponse { responses })
}

fn edit(
    settings: &mut Settings,
    AlterableConfig { name, config_operation, value, .. }: &AlterableConfig,
) -> Outcome<()> {
    const SET: i8 = 0;
    const DELETE: i8 = 1;
    const APPEND: i8 = 2;
    const SUBTRACT: i8 = 3;
    match (*config_operation, value.as_deref()) {
        (DELETE, _) => settings.set(name, None),
        (SET, Some(value)) => settings.set(name, Some(value)),
        (operation @ (APPEND | SUBTRACT), Some(value)) if name.as_str() == CLEANUP_POLICY => {
            let (own, given) = (settings.policies(), value.splitn(3, ',').map(str::trim).collect());
            let list =
                Vec::from_iter(if operation == APPEND { &own | &given } else { &own - &given })
                    .join(",");
            // A longer list is never valid, and is refused here so that repeated edits can't grow
            // it.
            if list.len() > "compact,delete".len() {
                Err(invalid("cleanup.policy must be delete, compact or both"))
            } else {
                settings.set(name, Some(&list))
            }
        }
        (APPEND | SUBTRACT, Some(_)) => Err(invalid("only cleanup.policy is a list")),
        _ => Err(Failure::new(
            Code::InvalidRequest,
            "an operation is set, append or subtract with a value, or delete",
        )),
    }
}

pub async fn alter(
    request: &Request,
    asked: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let mut responses = Vec::new();
    for it in asked.resources {
        let edited = |current: &StreamConfig| {
            let mut settings = Settings::of(current);
            it.configs.iter().try_for_each(|it| edit(&mut settings, it)).map(|()| settings)
        };
        let resource = (it.resource_type, it.resource_name.as_str());
        let outcome = apply(request, resource, asked.validate_only, edited).await;
        responses.push(build!(incremental_alter_configs_response::AlterConfigsResourceResponse {
            error_code: request.code(&outcome),
            error_message: message(&outcome),
            resource_type: it.resource_type,
            resource_name: it.resource_name,
        }));
    }
    build!(IncrementalAlterConfigsResponse { responses })
}
