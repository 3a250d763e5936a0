//! Defining and moving subscriptions, and managing their dead letters.

use mq_actors::{
    Clearing, DeadLetterId, ReadOptions, Selection, Start, StoredRecord, Subscription,
};
use mq_model::{Name, Push, PushChange, Refusal, queue::QueuePatch};
use serde::Serialize;
use serde_json::json;

use crate::{Caller, Error, OpenStream, consume::not_stored};

impl OpenStream {
    /// Creates a subscription, or changes the given settings. Says whether it was created.
    pub async fn put_subscription(
        &self,
        name: &Name,
        mut patch: QueuePatch,
        detail: &impl Serialize,
    ) -> Result<(bool, Subscription), Error> {
        if let Some(PushChange::Set(push)) = &mut patch.push {
            Push::GRANTS
                .iter()
                .try_for_each(|it| self.caller.require(*it, &self.stream.name.name))?;
            push.maker = self.caller.principal().id;
        }
        let by = self.caller.author(detail);
        Ok(self.broker().subscriptions().put(&self.stream, name, patch, by).await?)
    }
}

impl Caller {
    /// Deletes a subscription with its dead letters and its journal.
    pub async fn delete_subscription(&self, subscription: &Subscription) -> Result<(), Error> {
        Ok(self.broker().subscriptions().delete(subscription, self.author(&())).await?)
    }

    /// Moves a subscription in one partition, or in all.
    pub async fn seek_subscription(
        &self,
        subscription: &Subscription,
        partition: Option<u32>,
        to: Start,
        detail: &impl Serialize,
    ) -> Result<(), Error> {
        let event = self.author(detail).event;
        let moved = self.broker().subscriptions().seek(subscription, partition, to, event).await;
        moved.map_err(|error| not_stored(subscription, "the seek", error))
    }

    /// Reads a page of dead letters and charges for it. Also gives where the next page starts.
    pub async fn dead_letters(
        &self,
        subscription: &Subscription,
        selection: Selection,
        from: DeadLetterId,
        options: &ReadOptions,
    ) -> Result<(Vec<(u32, StoredRecord)>, Option<DeadLetterId>), Error> {
        options.memory.grow(options.max_bytes as usize).await?;
        let (subscriptions, size) =
            (self.broker().subscriptions(), (options.max_records, options.max_bytes));
        let (letters, next) =
            subscriptions.dead_letters(subscription, selection, from, size).await?;
        self.has_read(letters.iter().map(|(_, letter)| letter));
        Ok((letters, next))
    }

    /// Gives how many dead letters went back into the queue, and how many had no room there.
    pub async fn redrive(
        &self,
        subscription: &Subscription,
        selection: Selection,
        per_second: Option<u32>,
    ) -> Result<(u64, u64), Error> {
        Refusal::check_range("records_per_second", per_second.unwrap_or(1).into(), 1..=u64::MAX)?;
        let event = |redriven| self.author(&json!({"redriven": redriven})).event;
        let (subscriptions, how) =
            (self.broker().subscriptions(), Clearing::Redrive { per_second });
        let cleared = subscriptions.clear_dead_letters(subscription, selection, how, event).await;
        cleared.map_err(|error| not_stored(subscription, "all of the redrive", error))
    }

    /// Gives how many dead letters were removed.
    pub async fn discard_dead_letters(
        &self,
        subscription: &Subscription,
        selection: Selection,
    ) -> Result<u64, Error> {
        let event = |discarded| self.author(&json!({"discarded": discarded})).event;
        let (subscriptions, how) = (self.broker().subscriptions(), Clearing::Discard);
        let cleared = subscriptions.clear_dead_letters(subscription, selection, how, event).await;
        Ok(cleared.map_err(|error| not_stored(subscription, "all of the discarding", error))?.0)
    }
}
