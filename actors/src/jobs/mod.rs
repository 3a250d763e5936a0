//! Jobs: records as their publishers know them, by their message ids.

pub(crate) mod list;

use std::sync::Arc;

use mq_model::{
    Command, Name, Refusal, Schedule, StreamDef, Timestamp, limits,
    queue::{Found, JobChange, hash_key},
};

pub use self::list::{JobStage, ListedJob};
use crate::{Broker, BrokerError, Hit, Search};

/// An id that is used again after the dedup window names several records. No more than these are changed.
const MOST_COPIES: usize = 100;

/// Finds, cancels, reschedules and lists jobs.
#[derive(Clone, Copy)]
pub struct Jobs<'a> {
    pub(crate) broker: &'a Broker,
}

impl Jobs<'_> {
    /// The records of `stream` that have `message_id` and that a subscription could get, newest first.
    pub async fn find(
        self,
        stream: &Arc<StreamDef>,
        message_id: &str,
    ) -> Result<Vec<Hit>, BrokerError> {
        let search = Search {
            message_id: Some(message_id.to_owned()),
            is_newest_first: true,
            max_records: MOST_COPIES,
            max_bytes: limits::REQUEST_BYTES,
            ..Search::default()
        };
        let (mut hits, _) = self.broker.messages().search(vec![Arc::clone(stream)], search).await?;
        let is_set_aside = hits.iter().any(|it| it.record.content().quarantined);
        hits.retain(|it| !it.record.content().quarantined);
        if hits.is_empty() && is_set_aside {
            let cause = "a detour has the job in quarantine; release or discard it there";
            return Err(Refusal::Invalid(cause.into()).into());
        }
        Ok(hits)
    }

    /// Gives a record `new_time`, or without one cancels it.
    pub async fn change(
        self,
        job: &Hit,
        new_time: Option<Timestamp>,
        by: &Name,
    ) -> Result<(), BrokerError> {
        let (Hit { stream, partition, record: stored, .. }, core) = (job, self.broker.core());
        let (record, (shard, key)) = (stored.content(), stream.locate(*partition)?);
        let (subscriptions, holds): (Vec<_>, Vec<_>) = core.with_catalog(|catalog| {
            let selecting =
                catalog.subscriptions(stream.id).filter(|it| it.config.selects(&record));
            selecting.map(|it| (it.id, it.config.holds_records)).unzip()
        });
        let schedule = Schedule::of(&record, stored.offset, stored.time);
        let kept_until = stored.time.max(schedule.key.due).plus_ms(stream.config.max_age_ms);
        if new_time >= Some(kept_until) && !holds.contains(&true) {
            let cause = "no subscription holds the job, so the stream's age limit would remove it before that time";
            return Err(Refusal::Invalid(cause.into()).into());
        }
        let job = Found { schedule, key: record.key.map(hash_key) };
        let change = JobChange { job, subscriptions, new_time, by: by.as_str().into() };
        core.propose(shard, Command::Job(key, change.into())).await.map(drop)
    }
}
