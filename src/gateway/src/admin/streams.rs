//! Creating, changing and deleting the stream that a caller was authorized for.

use std::sync::Arc;

use mq_model::{StreamDef, StreamPatch};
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
