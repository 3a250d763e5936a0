//! A proxy's requests that wait for their replies. They are kept in the partition that the replies
//! come to, so the commit that passes a reply also ends its conversation.

use serde::{Deserialize, Serialize};

use super::{Changes, Fate, Origin, Partition};
use crate::{FlowId, Name, Offset, RowKey, Timestamp};

/// A proxy, and the partition and offset of a request to it.
pub type RequestKey = (FlowId, u32, Offset);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conversation {
    pub reply_to: Option<Name>,
    pub correlation_id: Option<String>,
    pub asked_at: Timestamp,
}

impl Partition {
    pub fn conversation(&self, request: RequestKey) -> Option<&Conversation> {
        self.conversations.get(&request)
    }

    pub fn conversations(
        &self,
        flow: FlowId,
    ) -> impl Iterator<Item = (&RequestKey, &Conversation)> {
        self.conversations.range((flow, 0, Offset(0))..=(flow, u32::MAX, Offset(u64::MAX)))
    }

    /// Of all proxies.
    pub fn conversation_count(&self) -> usize {
        self.conversations.len()
    }

    pub(super) fn open_conversations(
        &mut self,
        origin: Origin,
        opened: Vec<(RequestKey, Conversation)>,
        changes: &mut Changes<'_>,
    ) {
        if self.fate_of(origin).is_none() {
            self.end_plan(origin, Fate::Arrived, changes);
            changes
                .dirty
                .extend(opened.iter().map(|(request, _)| RowKey::Conversation(self.key, *request)));
            self.conversations.extend(opened);
        }
    }

    pub(super) fn close_conversations(
        &mut self,
        closed: Vec<RequestKey>,
        changes: &mut Changes<'_>,
    ) {
        for request in closed {
            self.conversations.remove(&request);
            changes.dirty.insert(RowKey::Conversation(self.key, request));
        }
    }

    pub(crate) fn restore_conversation(&mut self, request: RequestKey, conversation: Conversation) {
        self.conversations.insert(request, conversation);
    }
}
