//! The message store's search, and a message's history.
//!
//! A consumer's fate for a message comes from its cursor or queue. Journals and histories only add how and when, so
//! an answer gets shorter as they expire, and never wrong.

pub(crate) mod conversation;
mod copy;
mod fate;
mod fate_in_queue;
pub(crate) mod search;
pub(crate) mod sightings;
mod steps;

use std::{collections::BTreeMap, sync::Arc};

use mq_model::{
    Internal, Name, Offset, PartitionKey, Refusal, ShardId, StreamDef, Timestamp,
    format::{Payload, Record},
};
use serde::{Deserialize, Serialize};

pub(crate) use self::{copy::EVERYTHING, steps::Place};
pub use self::{
    fate::{Fate, Outcome},
    search::{Hit, Position, Search},
};
use crate::{Broker, BrokerError, broker::Rpc};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub stream: Name,
    pub partition: u32,
    pub offset: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryStep {
    pub step: String,
    pub at: Timestamp,
    /// A target, such as `router:by-region`.
    pub component: String,
    pub location: Location,
    pub principal: Option<Name>,
    pub consumer: Option<String>,
    pub attempt: Option<u32>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub steps: Vec<HistoryStep>,
    /// What has become of the record, and of each copy, in its stream.
    pub records: Vec<Fate>,
    /// One for each group and subscription of those streams, and for each flow that has not passed it.
    pub fates: Vec<Fate>,
}

/// Searches for messages, and traces what happened to them.
#[derive(Clone, Copy)]
pub struct Messages<'a> {
    pub(crate) broker: &'a Broker,
}

impl Messages<'_> {
    /// Gives a page of records in the order of their times, and where the next starts.
    pub async fn search(
        self,
        streams: Vec<Arc<StreamDef>>,
        search: Search,
    ) -> Result<(Vec<Hit>, Option<Position>), BrokerError> {
        search.run(self.broker.core(), &streams).await
    }

    /// What has happened to a message in `streams`.
    pub async fn history(
        self,
        tenant: &Name,
        streams: Vec<Arc<StreamDef>>,
        message_id: String,
    ) -> Result<History, BrokerError> {
        let tenant = self.broker.with_catalog(|catalog| catalog.tenant(tenant).map(|it| it.id))?;
        let (core, mut history) = (self.broker.core(), History::default());
        let mut collector = steps::Collector::default();
        for sighting in sightings::find(core, &streams, &message_id).await? {
            collector.add(sighting);
        }
        for place in collector.take_places() {
            let Some((stream, shard)) = place.find_in(&streams) else { continue };
            let (depth, rpc) =
                (place.depth, Rpc::Trace(stream.id, place.clone().into(), message_id.clone()));
            let traced = match core.ask_replica(shard, rpc).await? {
                Some(traced) => traced,
                None => self.trace_here(stream, place, message_id.clone()).await?,
            };
            collector.add_journals(depth, traced.steps);
            history.records.extend(traced.records);
            history.fates.extend(traced.fates);
        }
        history.steps = core
            .blocking(move |core| collector.finish(core, tenant, &streams, &message_id))
            .await?;
        match history.steps.is_empty() && history.records.is_empty() {
            true => Err(Refusal::MessageNotFound.into()),
            false => Ok(history),
        }
    }

    /// What has become of a message at one place, whose shard this node has. The steps are its journals'.
    pub(crate) async fn trace_here(
        self,
        stream: Arc<StreamDef>,
        place: Place,
        id: String,
    ) -> Result<History, BrokerError> {
        let read = move |core: &_| copy::Copy::read(core, stream, place, &id);
        let Some((copy, steps)) = self.broker.core().blocking(read).await? else {
            return Ok(History::default());
        };
        Ok(History {
            steps,
            records: vec![copy.fate_in_stream()],
            fates: self.fates_of(&copy).await?,
        })
    }

    /// The ids of the first `count` messages that have a correlation id, oldest first.
    pub async fn conversation(
        self,
        streams: Vec<Arc<StreamDef>>,
        correlation_id: String,
        count: usize,
    ) -> Result<Vec<String>, BrokerError> {
        conversation::find(self.broker.core(), &streams, correlation_id, count).await
    }

    /// Adds an application's own step to a message's history.
    pub async fn add_step(
        self,
        tenant: &Name,
        message_id: &str,
        step: &HistoryStep,
    ) -> Result<(), BrokerError> {
        let tenant = self
            .broker
            .with_catalog(|catalog| catalog.tenant(tenant).map(|it| it.id.to_string()))?;
        let json = serde_json::to_vec(step).unwrap_or_default();
        let note = Record {
            payload: Payload::Json(&json),
            key: Some(tenant.as_bytes()),
            message_id: Some(message_id),
            ..Record::default()
        };
        self.broker.append_internal(Internal::Notes, &note).await.map(drop)
    }
}

/// Partitions of one shard, each with its stream's index among those that are searched.
type Places = Vec<(usize, PartitionKey)>;

/// The partitions of `streams` by their shards, or `only` the one of that number in each.
fn by_shard(streams: &[Arc<StreamDef>], only: Option<u32>) -> BTreeMap<ShardId, Places> {
    let mut all = BTreeMap::<_, Places>::new();
    for (index, stream) in streams.iter().enumerate() {
        for (shard, key) in
            stream.partitions().filter(|(_, key)| only.is_none_or(|it| it == key.partition))
        {
            all.entry(shard).or_default().push((index, key));
        }
    }
    all
}
