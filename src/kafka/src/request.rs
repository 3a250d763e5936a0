//! A request that has been let in, and what its handlers have in common.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::future::join_all;
use kafka_protocol::{ResponseError as Code, messages::TopicName, protocol::StrBytes};
use mq_actors::{Broker, memory::Reservation};
use mq_gateway::{Caller, Error, OpenStream, Policy, Scope, Session, operations::ANY_GRANT};
use mq_model::{Name, Reader, ShardId, StreamDef, StreamName};
use regex::{Regex, RegexBuilder};
use uuid::Uuid;

use crate::{
    Settings,
    apis::Api,
    failure::{Failure, Outcome},
    metadata::topic_id,
    state::ConnectionState,
};

pub struct Request {
    pub session: Session,
    pub settings: Arc<Settings>,
    pub caller: Caller,
    pub api: &'static Api,
    pub version: i16,
    pub client_id: StrBytes,
    pub state: Arc<ConnectionState>,
    /// All the tenant's topics by their ids, once it has met an id that its connection does not know.
    pub topic_names: OnceLock<HashMap<Uuid, Name>>,
    /// What its frame has reserved.
    pub memory: Reservation,
}

/// Kafka's name for a stream on which the caller has the grant that the request needs.
pub type Topic = OpenStream;

/// For each shard, whether this node has caught up with it.
pub struct Freshness(BTreeMap<ShardId, Outcome<()>>);

pub fn to_topic(name: &Name) -> TopicName {
    TopicName(name.to_string().into())
}

fn to_name(topic: &str) -> Outcome<Name> {
    Name::new("topic", topic)
        .map_err(|it| Failure::new(Code::InvalidTopicException, it.to_string()))
}

pub fn to_reader(isolation_level: i8) -> Reader {
    if isolation_level == 0 { Reader::KafkaUncommitted } else { Reader::Kafka }
}

/// It must match a whole name. An empty one is none.
pub fn to_pattern(text: Option<&str>) -> Outcome<Option<Regex>> {
    let compile =
        |text: &str| RegexBuilder::new(text).size_limit(1 << 20).dfa_size_limit(1 << 20).build();
    let whole = |text| compile(text).and_then(|_| compile(&format!("^(?:{text})$")));
    let pattern = text.filter(|it| !it.is_empty()).map(whole).transpose();
    pattern.map_err(|it| Failure::new(Code::InvalidRegularExpression, it.to_string()))
}

pub fn to_duration(ms: i32) -> Duration {
    Duration::from_millis(ms.try_into().unwrap_or(0))
}

pub fn to_ms(duration: Duration) -> i32 {
    duration.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX)
}

/// Removes repeats, with which a small request could ask for a huge answer.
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

    /// For a topic that need not exist.
    pub fn authorize(&self, policy: &'static Policy, topic: &str) -> Outcome<Caller> {
        Ok(self.session.authorize(policy, Scope::of_stream(&to_name(topic)?))?)
    }

    pub fn topic(&self, policy: &'static Policy, topic: &str) -> Outcome<Topic> {
        Ok(self.session.open_stream(policy, &to_name(topic)?)?)
    }

    /// An id is as good as unknown to a caller without any grant on its topic.
    pub fn name_of(&self, id: Uuid) -> Outcome<Name> {
        let is_current = |name: &Name| {
            let name = StreamName { tenant: self.tenant().clone(), name: name.clone() };
            self.broker().stream(&name).is_ok_and(|it| topic_id(&it) == id)
        };
        let look_up = || {
            let all = self.topic_names.get_or_init(|| {
                let streams = self.caller.streams(ANY_GRANT, None, usize::MAX);
                streams.iter().map(|it| (topic_id(it), it.name.name.clone())).collect()
            });
            all.get(&id).cloned().inspect(|name| self.state.topic_names.set(id, name.clone()))
        };
        let found = self.state.topic_names.get(&id).filter(is_current).or_else(look_up);
        found.ok_or_else(|| Failure::new(Code::UnknownTopicId, "no topic has that id"))
    }

    pub fn topic_by_id(&self, policy: &'static Policy, id: Uuid) -> Outcome<Topic> {
        let topic = self.session.open_stream(policy, &self.name_of(id)?)?;
        match topic_id(&topic.stream) == id {
            true => Ok(topic),
            false => Err(Failure::new(Code::UnknownTopicId, "the topic has been deleted")),
        }
    }

    /// A partition's leader epoch is its shard's term.
    pub fn leader_epoch(&self, (topic, partition): (&Topic, u32)) -> i32 {
        let term = self.broker().cluster().term(topic.stream.shards[partition as usize]);
        term.try_into().unwrap_or(i32::MAX)
    }

    /// Gives the leader epoch, unless the client knows of another. That sends it to the new leader.
    pub fn check_leader_epoch(&self, place: (&Topic, u32), known: i32) -> Outcome<i32> {
        match self.leader_epoch(place) {
            epoch if known < 0 || known == epoch => Ok(epoch),
            epoch if known < epoch => {
                Err(Failure::new(Code::FencedLeaderEpoch, "the leader has changed"))
            }
            _ => Err(Failure::new(
                Code::UnknownLeaderEpoch,
                "this node does not know of that leader yet",
            )),
        }
    }

    /// The streams on which the caller has what `policy` needs.
    pub fn streams(&self, policy: &Policy) -> Vec<Arc<StreamDef>> {
        self.caller.streams(policy.need.actions(), None, usize::MAX)
    }

    pub async fn catch_up(&self, places: Vec<ShardId>) -> Freshness {
        let shards =
            BTreeSet::from_iter(places.into_iter().filter(|_| self.broker().is_clustered()));
        let catch_up = |shard| async move {
            (shard, self.broker().cluster().catch_up(&[shard]).await.map_err(Into::into))
        };
        Freshness(join_all(shards.into_iter().map(catch_up)).await.into_iter().collect())
    }

    /// The code for an answer. A failure is counted.
    pub fn code<T>(&self, outcome: &Outcome<T>) -> i16 {
        let Err(Failure { code, message, .. }) = outcome else { return 0 };
        crate::failure::count(&self.session, self.api.name, Some(code.code()));
        tracing::debug!(api = self.api.name, ?code, cause = message, "a Kafka request failed");
        code.code()
    }
}

pub fn message<T>(outcome: &Outcome<T>) -> Option<StrBytes> {
    outcome.as_ref().err().map(|failure| failure.message.clone().into())
}

/// Records a change that was refused for its settings, like any other failed change.
pub fn audit_invalid<T>(caller: &Caller, validate_only: bool, checked: Outcome<T>) -> Outcome<T> {
    if let (Err(failure), false) = (&checked, validate_only) {
        caller.refused(Error::invalid(&failure.message));
    }
    checked
}

pub fn partition_of(topic: &Topic, index: i32) -> Outcome<u32> {
    let found = u32::try_from(index).ok().filter(|it| *it < topic.stream.config.partitions);
    found.ok_or_else(|| {
        Failure::new(
            Code::UnknownTopicOrPartition,
            format!("topic '{}' has no partition {index}", topic.stream.name),
        )
    })
}

fn shard_of(topic: &Topic, index: i32) -> Option<ShardId> {
    topic.stream.shards.get(usize::try_from(index).ok()?).copied()
}

impl Freshness {
    /// Checks that the partition exists, and that this node has caught up with its shard.
    pub fn partition<'a>(
        &self,
        topic: &'a Outcome<Topic>,
        index: i32,
    ) -> Outcome<(&'a Topic, u32)> {
        let topic = topic.as_ref().map_err(Failure::clone)?;
        shard_of(topic, index).and_then(|shard| self.0.get(&shard).cloned()).unwrap_or(Ok(()))?;
        Ok((topic, partition_of(topic, index)?))
    }
}

/// The shards of the partitions that a request names.
pub fn shards_of<'a>(
    topic: &'a Outcome<Topic>,
    indexes: impl Iterator<Item = i32> + 'a,
) -> impl Iterator<Item = ShardId> + 'a {
    indexes.filter_map(|index| shard_of(topic.as_ref().ok()?, index))
}
