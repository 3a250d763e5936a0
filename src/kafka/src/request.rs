//! A request that has been let in, and what its handlers have in common.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use kafka_protocol::{ResponseError as Code, messages::TopicName, protocol::StrBytes};
use mq_actors::{Broker, memory::Reservation};
use mq_gateway::{Caller, Policy, Scope, Session};
use mq_model::{Name, ShardId, StreamDef, StreamName};

use crate::{
    Settings,
    apis::Api,
    failure::{Failure, Outcome},
    unstored::Unstored,
};

pub struct Request {
    pub session: Session,
    pub settings: Arc<Settings>,
    pub caller: Caller,
    pub api: &'static Api,
    pub version: i16,
    pub client_id: StrBytes,
    pub unstored: Unstored,
    /// What its frame has reserved.
    pub memory: Reservation,
}

/// A stream on which the caller has what the request needs.
#[derive(Clone)]
pub struct Topic {
    pub caller: Caller,
    pub stream: Arc<StreamDef>,
}

/// For each shard, whether this node has caught up with it.
pub struct Freshness(BTreeMap<ShardId, Outcome<()>>);

pub fn to_topic(name: &Name) -> TopicName {
    TopicName(name.to_string().into())
}

pub fn to_duration(ms: i32) -> Duration {
    Duration::from_millis(ms.try_into().unwrap_or(0))
}

pub fn to_ms(duration: Duration) -> i32 {
    duration.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX)
}

/// Without repeats, which would make a small request's answer as large as its sender likes.
pub fn distinct<T, K: Ord>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(key(item)));
    items
}

impl Request {
    pub fn broker(&self) -> &Broker {
        self.session.broker()
    }

    pub fn tenant(&self) -> &Name {
        self.caller.tenant()
    }

    /// Its client's id and its host, as Kafka shows them.
    pub fn client(&self) -> (String, String) {
        (self.client_id.to_string(), format!("/{}", self.session.connection.address))
    }

    /// The grant is checked first, so that a stranger can't learn what exists.
    pub fn authorize(&self, policy: &'static Policy, topic: &str) -> Outcome<(Caller, StreamName)> {
        let name = Name::new("topic", topic)
            .map_err(|it| Failure::new(Code::InvalidTopicException, it.to_string()))?;
        let caller = self.session.authorize(policy, Scope::of_stream(&name))?;
        let tenant = caller.tenant().clone();
        Ok((caller, StreamName { tenant, name }))
    }

    pub fn topic(&self, policy: &'static Policy, topic: &str) -> Outcome<Topic> {
        let (caller, name) = self.authorize(policy, topic)?;
        let stream = self.broker().stream(&name).map_err(|refusal| caller.refused(refusal))?;
        Ok(Topic { caller, stream })
    }

    /// Those that the caller has `policy` on.
    pub fn streams(&self, policy: &Policy) -> Vec<Arc<StreamDef>> {
        let is_covered = |it: &&Arc<StreamDef>| {
            self.caller.principal().may(policy.need.actions(), it.name.name.as_str())
        };
        self.broker().with_catalog(|catalog| {
            catalog.streams(self.tenant(), None).filter(is_covered).cloned().collect()
        })
    }

    pub async fn catch_up(&self, places: Vec<ShardId>) -> Freshness {
        let shards =
            BTreeSet::from_iter(places.into_iter().filter(|_| self.broker().is_clustered()));
        let catch_up = |shard| async move {
            (shard, self.broker().catch_up(&[shard]).await.map_err(Into::into))
        };
        Freshness(join_all(shards.into_iter().map(catch_up)).await.into_iter().collect())
    }

    /// The code for an answer. A failure is counted.
    pub fn code<T>(&self, outcome: &Outcome<T>) -> i16 {
        let Err(Failure { code, message }) = outcome else { return 0 };
        crate::failure::count(&self.session, self.api.name, Some(code.code()));
        tracing::debug!(api = self.api.name, ?code, cause = message, "a Kafka request failed");
        code.code()
    }
}

pub fn message<T>(outcome: &Outcome<T>) -> Option<StrBytes> {
    outcome.as_ref().err().map(|failure| failure.message.clone().into())
}

impl Topic {
    pub fn partition(&self, index: i32) -> Outcome<u32> {
        let found = u32::try_from(index).ok().filter(|it| *it < self.stream.config.partitions);
        found.ok_or_else(|| {
            Failure::new(
                Code::UnknownTopicOrPartition,
                format!("topic '{}' has no partition {index}", self.stream.name),
            )
        })
    }

    pub fn shard(&self, index: i32) -> Option<ShardId> {
        self.stream.shards.get(usize::try_from(index).ok()?).copied()
    }
}

impl Freshness {
    /// A partition that exists, and of which this node has all that was acknowledged.
    pub fn partition<'a>(
        &self,
        topic: &'a Outcome<Topic>,
        index: i32,
    ) -> Outcome<(&'a Topic, u32)> {
        let topic = topic.as_ref().map_err(Failure::clone)?;
        topic.shard(index).and_then(|shard| self.0.get(&shard).cloned()).unwrap_or(Ok(()))?;
        Ok((topic, topic.partition(index)?))
    }
}

/// The shards of the partitions that a request names.
pub fn shards_of<'a>(
    topic: &'a Outcome<Topic>,
    indexes: impl Iterator<Item = i32> + 'a,
) -> impl Iterator<Item = ShardId> + 'a {
    indexes.filter_map(|index| topic.as_ref().ok()?.shard(index))
}
