//! Producer ids, and the requests of a transactional producer.
//!
//! These name a producer and its epoch, but no transaction. So one that was held up on a connection
//! that its client has given up could end a later transaction. A connection therefore remembers the
//! transaction that it last heard of. An end that comes on any other gets an error that clients
//! retry, which only a client that still listens there does.

mod admin;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
        AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
        InitProducerIdResponse, ProducerId,
        add_partitions_to_txn_response::{
            AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
        },
    },
};
use mq_actors::Confirmation;
use mq_api::build;
use mq_gateway::{Error, TransactionalProducer};
use mq_model::{Action, limits, transaction::ProducerEpoch};

pub use self::admin::{describe, describe_producers, list};
use crate::{
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, partition_of},
};

policy!(PUBLISH: PUBLISH_BATCH, "AddPartitionsToTxn");

fn to_producer(id: ProducerId, epoch: i16) -> Option<ProducerEpoch> {
    Some(ProducerEpoch { id: id.0.try_into().ok()?, epoch: epoch.try_into().ok()? })
}

/// `fenced_from` is the API's first version that has a code of its own for a fenced producer.
fn coordinator_failure(request: &Request, error: Error, fenced_from: i16) -> Failure {
    let fenced = if request.version >= fenced_from {
        Code::ProducerFenced
    } else {
        Code::InvalidProducerEpoch
    };
    Failure::from(error)
        .recode(Code::InvalidProducerEpoch, fenced)
        .recode(Code::TopicAuthorizationFailed, Code::TransactionalIdAuthorizationFailed)
        .if_passing(Code::CoordinatorNotAvailable)
}

/// A producer as one request names it.
pub struct Producer<'a> {
    request: &'a Request,
    id: u64,
    pub inner: TransactionalProducer,
    fenced_from: i16,
}

impl<'a> Producer<'a> {
    pub async fn of(
        request: &'a Request,
        (name, id, epoch): (&str, ProducerId, i16),
        fenced_from: i16,
    ) -> Outcome<Self> {
        let unknown = || {
            Failure::new(
                Code::InvalidProducerIdMapping,
                "a producer id and its epoch are not negative",
            )
        };
        let producer = to_producer(id, epoch).ok_or_else(unknown)?;
        let found = request
            .caller
            .as_producer(name, producer, request.state.transactions.get(&producer.id))
            .await;
        let inner = found.map_err(|it| coordinator_failure(request, it, fenced_from))?;
        Ok(Self { request, id: producer.id, inner, fenced_from })
    }

    /// Notes and gives the number of the transaction that the coordinator's answer was about.
    pub fn confirm(&self, answer: Result<Confirmation, Error>) -> Outcome<u64> {
        let Confirmation { number, is_taken } =
            answer.map_err(|it| coordinator_failure(self.request, it, self.fenced_from))?;
        self.request.state.transactions.set(self.id, number);
        match is_taken {
            true => Ok(number),
            false => Err(Failure::new(
                Code::CoordinatorLoadInProgress,
                "this may be for an earlier transaction; send it again",
            )),
        }
    }
}

/// Without a transactional id, each call gives a new producer id.
pub async fn init_producer(
    request: &Request,
    asked: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let timeout_ms = asked.transaction_timeout_ms.try_into().unwrap_or(0);
    let outcome = match &asked.transactional_id {
        None => {
            Ok(ProducerEpoch { id: request.broker().transactions().new_producer_id(), epoch: 0 })
        }
        Some(_) if !(1..=limits::TRANSACTION_MS).contains(&timeout_ms) => Err(Failure::new(
            Code::InvalidTransactionTimeout,
            "a transaction's timeout is at most 15 minutes",
        )),
        Some(id) => {
            let current = to_producer(asked.producer_id, asked.producer_epoch);
            let started = request.caller.init_transactions(id, timeout_ms, current).await;
            started.map_err(|it| coordinator_failure(request, it, 4))
        }
    };
    let (id, producer_epoch) =
        outcome.as_ref().map_or((-1, -1), |it| (it.id.cast_signed(), it.epoch.cast_signed()));
    build!(InitProducerIdResponse {
        error_code: request.code(&outcome),
        producer_id: id.into(),
        producer_epoch
    })
}

pub async fn add_partitions(
    request: &Request,
    asked: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let named = asked.v3_and_below_topics;
    let topics = Vec::from_iter(named.iter().map(|it| request.topic(&PUBLISH, &it.name)));
    let places = Vec::from_iter(named.iter().zip(&topics).flat_map(|(it, topic)| {
        it.partitions.iter().map(move |index| {
            let topic = topic.as_ref().map_err(Failure::clone)?;
            Ok((topic, partition_of(topic, *index)?))
        })
    }));
    let added = async {
        let Ok(places) = places.iter().cloned().collect::<Outcome<Vec<_>>>() else {
            return Err(Failure::new(Code::OperationNotAttempted, "another partition was refused"));
        };
        let id = &asked.v3_and_below_transactional_id;
        let producer = Producer::of(
            request,
            (id, asked.v3_and_below_producer_id, asked.v3_and_below_producer_epoch),
            2,
        )
        .await?;
        producer.confirm(producer.inner.add(&places, None).await).map(drop)
    };
    let (outcome, mut places) = (added.await, places.iter());
    let results = named.iter().map(|it| {
        let results = it.partitions.iter().zip(&mut places).map(|(index, place)| {
            let partition_error_code = request.code(&place.clone().and(outcome.clone()));
            build!(AddPartitionsToTxnPartitionResult {
                partition_index: *index,
                partition_error_code
            })
        });
        build!(AddPartitionsToTxnTopicResult {
            name: it.name.clone(),
            results_by_partition: results.collect()
        })
    });
    build!(AddPartitionsToTxnResponse { results_by_topic_v3_and_below: results.collect() })
}

/// It only opens the transaction. Offsets are kept in their own partitions, which come with them.
pub async fn add_offsets(
    request: &Request,
    asked: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let added = async {
        request.group(&asked.group_id, &[Action::Consume, Action::Manage])?;
        let producer = Producer::of(
            request,
            (&asked.transactional_id, asked.producer_id, asked.producer_epoch),
            2,
        )
        .await?;
        producer.confirm(producer.inner.add(&[], None).await)
    };
    build!(AddOffsetsToTxnResponse { error_code: request.code(&added.await) })
}

pub async fn end(request: &Request, asked: EndTxnRequest) -> EndTxnResponse {
    let ended = async {
        let producer = Producer::of(
            request,
            (&asked.transactional_id, asked.producer_id, asked.producer_epoch),
            2,
        )
        .await?;
        producer.confirm(producer.inner.end(asked.committed).await)
    };
    build!(EndTxnResponse { error_code: request.code(&ended.await) })
}
