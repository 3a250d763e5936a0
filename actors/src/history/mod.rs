//! The message store's search, and a message's history.

mod conversation;
mod copy;
mod fate;
mod fate_in_queue;
mod search;
mod steps;

use std::sync::Arc;

use mq_model::{
    Internal, Name, Offset, Refusal, StreamDef, Timestamp,
    format::{Payload, Record},
};
use serde::{Deserialize, Serialize};

pub(crate) use self::copy::EVERYTHING;
pub use self::{
    fate::{Fate, Outcome},
    search::{Hit, Position, Search},
};
use crate::{Broker, BrokerError};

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

#[derive(Clone, Debug, Default)]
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
        self.broker.core().blocking(move |core| search.run(core, &streams)).await
    }

    /// What has happened to a message in `streams`.
    pub async fn history(
        self,
        tenant: &Name,
        streams: Vec<Arc<StreamDef>>,
        message_id: String,
    ) -> Result<History, BrokerError> {
        let tenant = self.broker.with_catalog(|catalog| catalog.tenant(tenant).map(|it| it.id))?;
        let (steps, copies) = self
            .broker
            .core()
            .blocking(move |core| steps::collect(core, tenant, &streams, &message_id))
            .await?;
        if steps.is_empty() && copies.is_empty() {
            return Err(Refusal::MessageNotFound.into());
        }
        let mut history = History { steps, ..History::default() };
        for copy in &copies {
            history.records.push(copy.fate_in_stream());
            history.fates.extend(self.fates_of(copy).await?);
        }
        Ok(history)
    }

    /// The ids of the first `count` messages that have a correlation id, oldest first.
    pub async fn conversation(
        self,
        streams: Vec<Arc<StreamDef>>,
        correlation_id: String,
        count: usize,
    ) -> Result<Vec<String>, BrokerError> {
        let find = move |core: &_| conversation::find(core, &streams, &correlation_id, count);
        self.broker.core().blocking(find).await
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
