//! Creating and deleting topics, and adding partitions.

use std::collections::BTreeMap;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
        CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
        create_partitions_request::CreatePartitionsTopic,
        create_partitions_response::CreatePartitionsTopicResult,
        create_topics_request::CreatableTopic,
        create_topics_response::{CreatableTopicConfigs, CreatableTopicResult},
        delete_topics_response::DeletableTopicResult,
    },
};
use mq_api::build;
use mq_model::{StreamConfig, StreamPatch, limits};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    apis::policy,
    configs::{self, Settings},
    failure::{Failure, Outcome},
    metadata::topic_id,
    request::{Request, Topic, audit_invalid, distinct, message, to_topic},
};

policy!(CREATE: STREAM_CREATE, "CreateTopics");
policy!(GROW: STREAM_UPDATE, "CreatePartitions");
policy!(DELETE: STREAM_DELETE, "DeleteTopics");

/// Each topic once, with a failure if the request names it again.
fn once_each<T>(items: Vec<T>, name: impl Fn(&T) -> TopicName) -> Vec<(T, Outcome<()>)> {
    let mut counts = BTreeMap::<_, u32>::new();
    items.iter().for_each(|it| *counts.entry(name(it)).or_default() += 1);
    let check = |it: T| {
        let is_once = counts.get(&name(&it)) == Some(&1);
        (
            it,
            is_once
                .then_some(())
                .ok_or_else(|| Failure::new(Code::InvalidRequest, "the topic is named twice")),
        )
    };
    distinct(items, &name).into_iter().map(check).collect()
}

fn by_hand() -> Failure {
    Failure::new(
        Code::InvalidReplicaAssignment,
        "mq places replicas itself; give only their number",
    )
}

fn check_partitions(count: i32, least: u32) -> Outcome<u32> {
    let checked = u32::try_from(count).ok().filter(|it| (least..=limits::PARTITIONS).contains(it));
    checked.ok_or_else(|| {
        Failure::new(
            Code::InvalidPartitions,
            format!("partitions is {count}; use {least} to {}", limits::PARTITIONS),
        )
    })
}

/// Gives the patch for a new topic, the settings that it leads to, and the detail for its audit event.
fn check_new(
    request: &Request,
    asked: &CreatableTopic,
) -> Outcome<(StreamPatch, StreamConfig, Value)> {
    let (nodes, default_replicas) =
        request.broker().with_catalog(|it| (it.node_count(), it.replicas(None)));
    let replicas = match asked.replication_factor {
        _ if !asked.assignments.is_empty() => return Err(by_hand()),
        -1 => default_replicas?,
        given @ 1.. if given as u32 <= nodes => given as u32,
        given => {
            return Err(Failure::new(
                Code::InvalidReplicationFactor,
                format!("the replication factor is {given}; use 1 to {nodes}, the number of nodes"),
            ));
        }
    };
    let partitions = check_partitions(
        if asked.num_partitions == -1 {
            request.settings.partitions as i32
        } else {
            asked.num_partitions
        },
        1,
    )?;
    let mut settings = Settings::default();
    asked.configs.iter().try_for_each(|it| settings.set(&it.name, it.value.as_deref()))?;
    let patch = StreamPatch {
        partitions: Some(partitions),
        replicas: Some(replicas),
        ..settings.patch_for_new()?
    };
    let config = StreamConfig::created(&patch).map_err(configs::invalid)?;
    let detail =
        json!({"partitions": partitions, "replicas": replicas, "configs": settings.given()});
    Ok((patch, config, detail))
}

async fn create_one(
    request: &Request,
    asked: &CreatableTopic,
    validate_only: bool,
) -> Outcome<(Uuid, StreamConfig)> {
    let caller = request.authorize(&CREATE, &asked.name)?;
    let exists = || {
        Failure::new(
            Code::TopicAlreadyExists,
            format!("topic '{}' exists already", asked.name.as_str()),
        )
    };
    if caller.open_stream().is_ok() {
        return Err(exists());
    }
    let (patch, config, detail) = audit_invalid(&caller, validate_only, check_new(request, asked))?;
    if validate_only {
        return Ok((Uuid::nil(), config));
    }
    let (is_new, stream) =
        caller.create_stream(patch, &detail).await.map_err(|error| caller.refused(error))?;
    is_new.then(|| (topic_id(&stream), config)).ok_or_else(exists)
}

pub async fn create(request: &Request, asked: CreateTopicsRequest) -> CreateTopicsResponse {
    let mut topics = Vec::new();
    for (it, checked) in once_each(asked.topics, |it| it.name.clone()) {
        let outcome = async {
            checked?;
            create_one(request, &it, asked.validate_only).await
        }
        .await
        .map_err(|it| it.if_passing(Code::NotController));
        let mut result = build!(CreatableTopicResult {
            name: it.name,
            error_code: request.code(&outcome),
            error_message: message(&outcome)
        });
        if let Ok((id, config)) = outcome {
            let to_config = |it: configs::Entry| {
                build!(CreatableTopicConfigs {
                    name: it.name,
                    value: it.value,
                    read_only: it.read_only,
                    config_source: it.config_source
                })
            };
            (result.topic_id, result.num_partitions, result.replication_factor) =
                (id, config.partitions as i32, config.replicas as i16);
            result.configs = Some(configs::entries(&config).into_iter().map(to_config).collect());
        }
        topics.push(result);
    }
    build!(CreateTopicsResponse { topics })
}

pub async fn delete(request: &Request, asked: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let (mut responses, mut named) =
        (Vec::new(), Vec::from_iter(asked.topic_names.into_iter().map(|it| (it, Uuid::nil()))));
    for it in asked.topics {
        match it.name.map_or_else(|| request.name_of(it.topic_id).map(|it| to_topic(&it)), Ok) {
            Ok(name) => named.push((name, it.topic_id)),
            unknown => responses.push(build!(DeletableTopicResult {
                name: None,
                topic_id: it.topic_id,
                error_code: request.code(&unknown),
                error_message: message(&unknown)
            })),
        }
    }
    for ((name, topic_id), checked) in once_each(named, |it| it.0.clone()) {
        let deleted = async {
            let caller = checked.and_then(|()| request.authorize(&DELETE, &name))?;
            Ok(caller.delete_stream().await.map_err(|error| caller.refused(error))?)
        };
        let outcome = deleted.await.map_err(|it: Failure| it.if_passing(Code::NotController));
        responses.push(build!(DeletableTopicResult {
            name: Some(name),
            topic_id,
            error_code: request.code(&outcome),
            error_message: message(&outcome)
        }));
    }
    build!(DeleteTopicsResponse { responses })
}

async fn grow(
    request: &Request,
    asked: &CreatePartitionsTopic,
    validate_only: bool,
) -> Outcome<()> {
    let Topic { caller, stream } = request.topic(&GROW, &asked.name)?;
    let checked = match asked.assignments.as_ref().is_some_and(|it| !it.is_empty()) {
        true => Err(by_hand()),
        false => check_partitions(asked.count, stream.config.partitions + 1),
    };
    let partitions = Some(audit_invalid(&caller, validate_only, checked)?);
    if !validate_only {
        let (patch, detail) = (
            StreamPatch { partitions, ..StreamPatch::default() },
            json!({"partitions": partitions}),
        );
        caller.update_stream(patch, &detail).await.map_err(|error| caller.refused(error))?;
    }
    Ok(())
}

pub async fn add_partitions(
    request: &Request,
    asked: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let mut results = Vec::new();
    for (it, checked) in once_each(asked.topics, |it| it.name.clone()) {
        let outcome = async {
            checked?;
            grow(request, &it, asked.validate_only).await
        }
        .await
        .map_err(|it| it.if_passing(Code::NotController));
        results.push(build!(CreatePartitionsTopicResult {
            name: it.name,
            error_code: request.code(&outcome),
            error_message: message(&outcome)
        }));
    }
    build!(CreatePartitionsResponse { results })
}
