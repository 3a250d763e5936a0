//! Creating, changing and deleting the stream that a caller was authorized for.

use std::sync::Arc;

use mq_model::{Refusal, StreamDef, StreamPatch};
use serde::Serialize;

use crate::{
    Caller, Error,
    operations::{STREAM_CREATE, STREAM_DELETE, STREAM_UPDATE},
};

impl Caller {
    /// Creates the stream, or confirms that it exists with these settings. Says whether it was created.
    pub async fn create_stream(
        &self,
        patch: StreamPatch,
        detail: &impl Serialize,
    ) -> Result<(bool, Arc<StreamDef>), Error> {
        debug_assert_eq!(self.policy.need, STREAM_CREATE.need);
        Ok(self.broker().streams().put(self.stream_name()?, patch, self.author(detail)).await?)
    }

    /// Refuses new limits that would remove more than `most` records at once.
    pub async fn check_retention(&self, patch: &StreamPatch, most: u64) -> Result<(), Error> {
        let stream = self.broker().stream(&self.stream_name()?)?;
        let (_, removals) = self.broker().storage().try_retention(stream, patch).await?;
        Ok(Refusal::check_removal(removals.iter().map(|it| it.records).sum(), Some(most))?)
    }

    /// Changes the given settings, the number of partitions among them.
    pub async fn update_stream(
        &self,
        patch: StreamPatch,
        detail: &impl Serialize,
    ) -> Result<Arc<StreamDef>, Error> {
        debug_assert_eq!(self.policy.need, STREAM_UPDATE.need);
        Ok(self.broker().streams().patch(self.stream_name()?, patch, self.author(detail)).await?)
    }

    /// Deletes the stream with its records, groups and subscriptions.
    pub async fn delete_stream(&self) -> Result<(), Error> {
        debug_assert_eq!(self.policy.need, STREAM_DELETE.need);
        Ok(self.broker().streams().delete(self.stream_name()?, self.author(&())).await?)
    }
}
