//! Telling where a job is, cancelling it and rescheduling it.

use std::sync::Arc;

use mq_actors::{BrokerError, Fate, HistoryStep, Hit, StoreError};
use mq_api::{JobChanged, JobInfo, JobProgress, Time, build};
use mq_model::{Action, Refusal, Timestamp};

use crate::{Error, OpenStream, operations::VIEW_GRANTS};

/// From the least finished to the most. Any other comes after these.
const STATES: [&str; 7] =
    ["in_flight", "retrying", "waiting", "delayed", "dead", "cancelled", "acked"];
/// The states of a job that a subscription has had.
const TOO_LATE: [&str; 5] = ["in_flight", "dead", "acked", "forwarded", "settled"];

/// A state, and when the job is due if it is not yet.
fn state_of(Fate { outcome, .. }: &Fate) -> (String, Option<Time>) {
    match (outcome.waiting_for.as_deref(), &*outcome.fate) {
        (Some(state @ ("delayed" | "retrying")), _) => {
            (state.into(), outcome.until.and_then(|it| Time::from_timestamp_millis(it.0)))
        }
        (_, "redriven") => ("waiting".into(), None),
        (_, fate) => (fate.into(), None),
    }
}

fn attempts(steps: &[HistoryStep], fate: &Fate) -> u32 {
    let own = steps
        .iter()
        .filter(|it| (&it.component, &it.location) == (&fate.component, &fate.location));
    own.filter_map(|it| it.attempt).next_back().unwrap_or(0)
}

impl OpenStream {
    /// While a job is in its stream, a caller who may only publish sees it only if it is the caller's own.
    pub async fn job(&self, message_id: &str) -> Result<JobInfo, Error> {
        if !self.caller.principal().may(VIEW_GRANTS, self.stream.name.name.as_str()) {
            self.own_records(message_id, Action::Observe).await?;
        }
        self.describe_job(message_id).await
    }

    /// Those of another publisher take the grant `for_others`.
    async fn own_records(&self, message_id: &str, for_others: Action) -> Result<Vec<Hit>, Error> {
        let records = self.broker().jobs().find(&self.stream, message_id).await?;
        if records
            .iter()
            .any(|it| it.record.publisher().as_ref() != Some(&self.caller.principal().name))
        {
            self.caller.require(for_others, &self.stream.name.name)?;
        }
        Ok(records)
    }

    async fn describe_job(&self, message_id: &str) -> Result<JobInfo, Error> {
        let (name, streams) = (&self.stream.name, vec![Arc::clone(&self.stream)]);
        let history =
            self.broker().messages().history(&name.tenant, streams, message_id.into()).await?;
        let may_view = self.caller.principal().may(VIEW_GRANTS, name.name.as_str());
        let describe = |fate: &Fate| {
            let (state, deliver_at) = state_of(fate);
            Some(build!(JobProgress {
                subscription: fate
                    .component
                    .strip_prefix("subscription:")?
                    .split_once('/')?
                    .1
                    .to_owned(),
                partition: fate.location.partition,
                offset: fate.location.offset.0,
                state,
                deliver_at,
                attempts: attempts(&history.steps, fate),
                reason: may_view.then(|| fate.outcome.reason.clone()),
            }))
        };
        let subscriptions = Vec::from_iter(history.fates.iter().filter_map(describe));
        let rank = |it: &&JobProgress| {
            STATES.iter().position(|state| *state == it.state).unwrap_or(STATES.len())
        };
        let least_far =
            subscriptions.iter().min_by_key(rank).map(|it| (it.state.clone(), it.deliver_at));
        let of_stream = history
            .fates
            .iter()
            .chain(&history.records)
            .find(|it| it.component.starts_with("stream:"));
        let (state, deliver_at) =
            least_far.or(of_stream.map(state_of)).ok_or(Refusal::MessageNotFound)?;
        let state = if state == "stored" { "waiting".into() } else { state };
        Ok(build!(JobInfo {
            message_id: message_id.into(),
            stream: name.name.to_string(),
            state,
            deliver_at,
            subscriptions
        }))
    }

    /// Gives a job `new_time`, or without one cancels it. A publisher may do that to its own.
    pub async fn change_job(
        &self,
        message_id: &str,
        new_time: Option<Timestamp>,
    ) -> Result<JobChanged, Error> {
        let (jobs, me) = (self.broker().jobs(), &self.caller.principal().name);
        let records = self.own_records(message_id, Action::Manage).await?;
        let (mut changed, mut refusal) = (0, Refusal::TooLate("it has left its stream".into()));
        for record in &records {
            match jobs.change(record, new_time, me).await {
                Ok(()) => changed += 1,
                Err(BrokerError::Store(StoreError::Refused(it @ Refusal::TooLate(_)))) => {
                    refusal = it
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.caller.count(changed, 0);
        let job = self.describe_job(message_id).await?;
        // A cancel can be repeated, also once the stream has let the record go.
        if changed == 0 && (new_time.is_some() || job.state != "cancelled") {
            return Err(refusal.into());
        }
        // One that has just been made due may be at work, or done, by now.
        let is_due = new_time.is_some_and(|it| it <= mq_actors::clock::now());
        let late = job.subscriptions.iter().filter(|it| !is_due && TOO_LATE.contains(&&*it.state));
        let too_late_for = late.map(|it| it.subscription.clone()).collect();
        Ok(build!(JobChanged { job, too_late_for }))
    }
}
