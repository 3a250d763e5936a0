//! Listing and describing transactions and producers.

use std::collections::BTreeSet;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
        DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
        TransactionalId,
        describe_producers_response::{PartitionResponse, ProducerState, TopicResponse},
        describe_transactions_response::{self, TopicData},
        list_transactions_response,
    },
};
use mq_actors::{ProducerInfo, clock};
use mq_api::build;
use mq_model::transaction::{Decision, Transaction, TransactionState};

use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, distinct, message, shards_of, to_pattern, to_topic},
};

policy!(SHOW: STREAM_SHOW, "DescribeProducers");

/// With the two that Kafka has and mq never shows.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

fn state(transaction: &Transaction) -> &'static str {
    STATES[match transaction.state {
        TransactionState::Empty => 0,
        TransactionState::Open => 1,
        TransactionState::Ending(it) => 2 + usize::from(it != Decision::Commit),
        TransactionState::Ended(it) => 4 + usize::from(it != Decision::Commit),
    }]
}

async fn select(request: &Request, asked: &ListTransactionsRequest) -> Outcome<Vec<Transaction>> {
    let pattern = to_pattern(asked.transactional_id_pattern.as_deref())?;
    let states = BTreeSet::from_iter(asked.state_filters.iter().map(|it| it.as_str()));
    let producers =
        BTreeSet::from_iter(asked.producer_id_filters.iter().map(|it| it.0.cast_unsigned()));
    let listed = request.caller.transactions(true).await;
    let mut all =
        listed.map_err(|it| Failure::from(it).if_passing(Code::CoordinatorNotAvailable))?;
    all.retain(|it| {
        let age_ms = clock::now().ms_since(it.started_at).cast_signed();
        (states.is_empty() || states.contains(state(it)))
            && (producers.is_empty() || producers.contains(&it.id.producer.id))
            && (asked.duration_filter < 0 || it.is_under_way() && age_ms > asked.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&it.owner.name))
    });
    Ok(all)
}

/// Clients ask every node and merge the answers, so each lists those that it coordinates.
pub async fn list(request: &Request, asked: ListTransactionsRequest) -> ListTransactionsResponse {
    let outcome = select(request, &asked).await;
    let describe = |it: &Transaction| {
        build!(list_transactions_response::TransactionState {
            transactional_id: TransactionalId(it.owner.name.to_string().into()),
            producer_id: it.id.producer.id.cast_signed().into(),
            transaction_state: state(it).into(),
        })
    };
    build!(ListTransactionsResponse {
        error_code: request.code(&outcome),
        unknown_state_filters: asked
            .state_filters
            .into_iter()
            .filter(|it| !STATES.contains(&it.as_str()))
            .collect(),
        transaction_states: outcome.iter().flatten().map(describe).collect(),
    })
}

pub async fn describe(
    request: &Request,
    asked: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut transaction_states = Vec::new();
    for transactional_id in distinct(asked.transactional_ids, Clone::clone) {
        let outcome = request.caller.transaction(&transactional_id).await.map_err(|it| {
            let failure = Failure::from(it)
                .recode(Code::InvalidProducerIdMapping, Code::TransactionalIdNotFound);
            failure.if_passing(Code::CoordinatorLoadInProgress)
        });
        let mut answer = build!(describe_transactions_response::TransactionState {
            error_code: request.code(&outcome),
            transactional_id
        });
        if let Ok(it) = outcome {
            let streams = request.caller.streams_in(&it).into_iter().filter(|_| it.is_under_way());
            let topics = streams.map(|(stream, all)| {
                build!(TopicData {
                    topic: to_topic(&stream.name.name),
                    partitions: all.into_iter().map(u32::cast_signed).collect()
                })
            });
            (answer.transaction_state, answer.topics) = (state(&it).into(), topics.collect());
            answer.transaction_timeout_ms = it.owner.timeout_ms as i32;
            answer.transaction_start_time_ms =
                if it.state == TransactionState::Empty { -1 } else { it.started_at.0 };
            (answer.producer_id.0, answer.producer_epoch) =
                (it.id.producer.id.cast_signed(), it.id.producer.epoch.cast_signed());
        }
        transaction_states.push(answer);
    }
    build!(DescribeTransactionsResponse { transaction_states })
}

pub async fn describe_producers(
    request: &Request,
    asked: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let describe = |it: ProducerInfo| {
        build!(ProducerState {
            producer_id: it.producer.id.cast_signed().into(),
            producer_epoch: it.producer.epoch.into(),
            last_sequence: (it.next_sequence.wrapping_sub(1) & u32::MAX >> 1).cast_signed(),
            last_timestamp: it.last_time.0,
            coordinator_epoch: -1,
            current_txn_start_offset: it.open_from.map_or(-1, |it| it.0.cast_signed()),
        })
    };
    let mut topics = Vec::new();
    for it in distinct(asked.topics, |it| it.name.clone()) {
        let (topic, mut partitions) = (request.topic(&SHOW, &it.name), Vec::new());
        let indexes = distinct(it.partition_indexes, |it| *it);
        let fresh = request.catch_up(shards_of(&topic, indexes.iter().copied()).collect()).await;
        for partition_index in indexes {
            let found = async {
                let (topic, partition) = fresh.partition(&topic, partition_index)?;
                let producers =
                    request.broker().transactions().producers(&topic.stream, partition).await?;
                request.memory.grow(256 * producers.len()).await?;
                Ok(producers)
            };
            let outcome =
                found.await.map_err(|it: Failure| it.if_passing(Code::NotLeaderOrFollower));
            partitions.push(build!(PartitionResponse {
                partition_index,
                error_code: request.code(&outcome),
                error_message: message(&outcome),
                active_producers: outcome.into_iter().flatten().map(describe).collect(),
            }));
        }
        topics.push(build!(TopicResponse { name: it.name, partitions }));
    }
    build!(DescribeProducersResponse { topics })
}
