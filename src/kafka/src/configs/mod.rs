//! Describing and altering configs.

mod settings;
mod table;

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

pub use self::settings::{Settings, invalid};
use self::table::{CONFIGS, Values, items};
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, Topic, audit_invalid, distinct, message},
};

policy!(SHOW: STREAM_SHOW, "DescribeConfigs");
policy!(UPDATE: STREAM_UPDATE, "AlterConfigs");

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;

fn entry(
    (name, values): (&'static str, Values),
    value: String,
    config_source: i8,
    read_only: bool,
) -> Entry {
    build!(Entry {
        name: name.into(),
        value: Some(value.into()),
        config_source,
        read_only,
        config_type: values.code(),
        documentation: None
    })
}

pub fn entries(config: &StreamConfig) -> Vec<Entry> {
    let settings = Settings::of(config);
    let describe = |&(name, values, _): &(&'static str, Values, _)| {
        let source = if settings.given().contains_key(name) { SET_ON_TOPIC } else { DEFAULT };
        match (name, source) {
            ("min.insync.replicas", DEFAULT) => {
                entry((name, values), (config.replicas / 2 + 1).to_string(), source, false)
            }
            _ => entry((name, values), settings.value(name), source, false),
        }
    };
    CONFIGS.iter().map(describe).collect()
}

fn broker_entries(request: &Request) -> Vec<Entry> {
    let defaults = StreamConfig::default();
    let values = [
        ("auto.create.topics.enable", request.settings.auto_creates.to_string()),
        ("group.initial.rebalance.delay.ms", request.settings.group_delay.as_millis().to_string()),
        ("log.retention.bytes", "-1".to_owned()),
        ("log.retention.ms", defaults.max_age_ms.to_string()),
        ("message.max.bytes", defaults.max_record_bytes.to_string()),
        ("num.partitions", request.settings.partitions.to_string()),
        ("socket.request.max.bytes", limits::REQUEST_BYTES.to_string()),
        ("transaction.max.timeout.ms", limits::TRANSACTION_MS.to_string()),
    ];
    let kind = |value: &str| {
        if value.parse::<bool>().is_ok() { Values::Boolean } else { Values::Whole(-1, i64::MAX) }
    };
    values.map(|(name, value)| entry((name, kind(&value)), value, DEFAULT, true)).into()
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
        Ok((patch, json!({"configs": settings.given()})))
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
        (operation @ (APPEND | SUBTRACT), Some(value)) => {
            let (_, values @ (Values::SomeOf(_) | Values::List), _) = table::find(name)? else {
                return Err(invalid(format_args!("{name} is not a list")));
            };
            let (own, given) = (settings.value(name), values.check(name, value)?);
            let kept = items(&own).filter(|it| items(&given).all(|other| other != *it));
            let list = Vec::from_iter(kept.chain(items(&given).filter(|_| operation == APPEND)));
            settings.set(name, Some(&list.join(",")))
        }
        _ => Err(Failure::new(
            Code::InvalidRequest,
            "an operation is set, append or subtract with a value, or delete",
        )),
    }
}

/// Share consumers are often told to set this first, and it is what a new subscription does.
fn check_group_config(config: &AlterableConfig) -> Outcome<()> {
    match (config.name.as_str(), config.value.as_deref()) {
        ("share.auto.offset.reset", Some("earliest")) => Ok(()),
        _ => Err(invalid(
            "a share group has the settings of its subscriptions; change those with `mq cli subscription`",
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
        let outcome = match it.resource_type {
            GROUP => it.configs.iter().try_for_each(check_group_config),
            _ => apply(request, resource, asked.validate_only, edited).await,
        };
        responses.push(build!(incremental_alter_configs_response::AlterConfigsResourceResponse {
            error_code: request.code(&outcome),
            error_message: message(&outcome),
            resource_type: it.resource_type,
            resource_name: it.resource_name,
        }));
    }
    build!(IncrementalAlterConfigsResponse { responses })
}
