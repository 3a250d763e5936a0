//! Fetch sessions, in which a client names only the partitions that have changed, and is told only
//! of those. A session ends with its connection.

use std::collections::HashMap;

use kafka_protocol::{ResponseError as Code, messages::FetchRequest};
use uuid::Uuid;

/// A fetch of more has no session.
const MOST_PARTITIONS: usize = 4096;
const NO_SESSION: i32 = -1;

/// A topic as a fetch names it: by its name, or from version 13 on by its id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TopicKey(pub std::sync::Arc<str>, pub Uuid);

#[derive(Clone, Debug)]
pub struct Wanted {
    pub topic: TopicKey,
    pub partition: i32,
    pub offset: i64,
    pub max_bytes: i32,
    pub leader_epoch: i32,
    /// The start, the stable end and the end that the client was last told.
    pub told: Option<[i64; 3]>,
}

pub struct FetchSession {
    id: i32,
    next_epoch: i32,
    partitions: Vec<Wanted>,
}

/// All that one request is for.
pub struct Plan {
    pub partitions: Vec<Wanted>,
    /// 0 if there is none.
    pub session_id: i32,
    pub epoch: i32,
}

fn named_in(asked: &FetchRequest) -> impl Iterator<Item = Wanted> {
    asked.topics.iter().flat_map(|it| {
        let topic = TopicKey(it.topic.as_str().into(), it.topic_id);
        it.partitions.iter().map(move |it| Wanted {
            topic: topic.clone(),
            partition: it.partition,
            offset: it.fetch_offset,
            max_bytes: it.partition_max_bytes,
            leader_epoch: it.current_leader_epoch,
            told: None,
        })
    })
}

fn fit(partitions: &[Wanted]) -> bool {
    partitions.len() <= MOST_PARTITIONS
        && partitions.iter().all(|it| it.topic.0.len() <= mq_model::limits::NAME_CHARS)
}

impl FetchSession {
    /// Starts, changes or ends a connection's session as a request asks.
    pub fn plan(own: &mut Option<Self>, asked: &FetchRequest) -> Result<Plan, Code> {
        let epoch = asked.session_epoch;
        if epoch <= 0 {
            let partitions = Vec::from_iter(named_in(asked));
            let new =
                || Self { id: fastrand::i32(1..), next_epoch: 1, partitions: partitions.clone() };
            *own = (epoch > NO_SESSION && fit(&partitions)).then(new);
            return Ok(Plan { partitions, session_id: own.as_ref().map_or(0, |it| it.id), epoch });
        }
        let session = own
            .as_mut()
            .filter(|it| it.id == asked.session_id)
            .ok_or(Code::FetchSessionIdNotFound)?;
        if session.next_epoch != epoch {
            return Err(Code::InvalidFetchSessionEpoch);
        }
        session.next_epoch = epoch % i32::MAX + 1;
        session.update(asked);
        if !fit(&session.partitions) {
            *own = None;
            return Err(Code::FetchSessionIdNotFound);
        }
        Ok(Plan { partitions: session.partitions.clone(), session_id: session.id, epoch })
    }

    fn update(&mut self, asked: &FetchRequest) {
        let key = |it: &Wanted| (it.topic.clone(), it.partition);
        let mut places: HashMap<_, _> = self.partitions.iter().map(key).zip(0..).collect();
        for new in named_in(asked) {
            let place = *places.entry(key(&new)).or_insert(self.partitions.len());
            match self.partitions.get_mut(place) {
                Some(known) => *known = Wanted { told: known.told, ..new },
                None => self.partitions.push(new),
            }
        }
        for it in &asked.forgotten_topics_data {
            let topic = TopicKey(it.topic.as_str().into(), it.topic_id);
            it.partitions
                .iter()
                .for_each(|partition| _ = places.remove(&(topic.clone(), *partition)));
        }
        self.partitions.retain(|it| places.contains_key(&key(it)));
    }

    /// Notes what the answer to `plan` has told. Its partitions must be in the order for the next fetch.
    pub fn remember(own: &mut Option<Self>, plan: Plan) {
        let is_next =
            |it: &&mut Self| it.id == plan.session_id && it.next_epoch == plan.epoch % i32::MAX + 1;
        own.as_mut()
            .filter(is_next)
            .into_iter()
            .zip([plan.partitions])
            .for_each(|(it, all)| it.partitions = all);
    }
}
