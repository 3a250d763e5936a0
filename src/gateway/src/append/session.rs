//! A publisher that does not wait for one answer before it sends the next batch.
//!
//! All batches that have arrived are proposed together, and so share a sync. Each stays a command
//! of its own, since a resend is known by its batch. In a partition, each names the one before it,
//! and the state machine refuses it unless that one is stored.

use std::{collections::HashMap, sync::Arc};

use mq_model::{Refusal, StreamDef, StreamName};

use super::{Batch, Records, Stored, publish::Publish};
use crate::{Caller, Error};

pub struct AppendSession {
    caller: Caller,
    stream: StreamName,
    /// Whether a failure in one partition must also keep later batches out of the others.
    is_strict: bool,
    has_failed: bool,
}

type Outcome = Result<Stored, Error>;

impl AppendSession {
    pub fn new(caller: Caller, stream: StreamName, is_strict: bool) -> Self {
        Self { caller, stream, is_strict, has_failed: false }
    }

    /// Gives each batch's outcome, in order. A batch that could not be decoded fails in its turn.
    pub async fn append<R: Records>(
        &mut self,
        batches: Vec<Result<Batch<'_, R>, Error>>,
    ) -> Vec<Outcome> {
        let (count, mut batches) = (batches.len(), batches.into_iter());
        let mut outcomes = Vec::with_capacity(count);
        while outcomes.len() < count && !self.has_failed {
            let start = outcomes.len();
            match self.find_stream().await {
                Ok(stream) => {
                    let together =
                        if self.is_strict && stream.config.partitions > 1 { 1 } else { count };
                    append_together(
                        &self.caller,
                        &stream,
                        batches.by_ref().take(together),
                        &mut outcomes,
                    )
                    .await;
                }
                Err(error) => outcomes.push(Err(error)),
            }
            self.has_failed = !outcomes[start..].iter().all(is_whole);
        }
        outcomes.resize_with(count, || Err(Refusal::EarlierBatchFailed.into()));
        outcomes
    }

    async fn find_stream(&mut self) -> Result<Arc<StreamDef>, Error> {
        self.caller = self.caller.renewed().await?;
        let broker = &self.caller.gateway.broker;
        let stream = broker.stream(&self.stream)?;
        broker.await_partitions(&stream).await;
        Ok(stream)
    }
}

fn is_whole(outcome: &Outcome) -> bool {
    outcome.as_ref().is_ok_and(Stored::is_whole)
}

/// Adds an outcome for each batch, up to the first that is refused before it is proposed.
async fn append_together<'a, R: Records>(
    caller: &Caller,
    stream: &Arc<StreamDef>,
    batches: impl Iterator<Item = Result<Batch<'a, R>, Error>>,
    outcomes: &mut Vec<Outcome>,
) {
    let (mut publishes, mut refusal) = (Vec::new(), None);
    for batch in batches {
        if let Err(error) = caller.await_turn().await {
            refusal = Some(error);
            break;
        }
        match async { Publish::prepare(caller, stream, batch?).await }.await {
            Ok(mut publish) => {
                let is_refused = publish.parts().is_empty();
                publishes.push(publish);
                if is_refused {
                    break;
                }
            }
            Err(error) => {
                caller.fail_request(&error.0).await;
                refusal = Some(error);
                break;
            }
        }
    }
    link(&mut publishes);
    let proposed = Vec::from_iter(publishes.iter_mut().map(|it| it.propose(stream)));
    // All are awaited first, so that none is still under way when an earlier one is sent again.
    for (publish, proposed) in publishes.iter_mut().zip(proposed) {
        publish.collect(proposed).await;
    }
    let mut is_next = true;
    for publish in publishes {
        let outcome = publish.finish(stream, is_next).await.or_error();
        if let Err(error) = &outcome {
            caller.fail_request(&error.0).await;
        }
        is_next &= is_whole(&outcome);
        outcomes.push(outcome);
    }
    outcomes.extend(
        refusal.map(|error| Err(if is_next { error } else { Refusal::EarlierBatchFailed.into() })),
    );
}

/// Makes each partition's part of a batch follow the one before it.
fn link<R: Records>(publishes: &mut [Publish<'_, R>]) {
    if publishes.len() < 2 {
        return;
    }
    let mut last = HashMap::new();
    for part in publishes.iter_mut().flat_map(Publish::parts) {
        let append = &mut part.append;
        if let Some(before) = last.remove(&part.partition) {
            let (before, tag): (&mut mq_model::Append, _) = (before, Some(fastrand::u64(..)));
            (before.tag, append.follows) = (tag, tag);
        }
        last.insert(part.partition, append);
    }
}
