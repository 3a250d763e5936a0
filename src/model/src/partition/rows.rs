//! A partition's state as the rows of a checkpoint.

use super::Partition;
use crate::{Row, RowKey};

impl Partition {
    pub(crate) fn row(&self, key: RowKey) -> Option<Row> {
        match key {
            RowKey::Erased(_) => {
                (!self.erased().is_empty()).then(|| Row::Erased(self.key, self.erased().clone()))
            }
            RowKey::Aborted(_) => Some(&*self.marks.aborted)
                .filter(|it| !it.is_empty())
                .map(|it| Row::Aborted(self.key, it.clone())),
            RowKey::OpenTransaction(_, producer) => {
                Some(Row::OpenTransaction(self.key, self.transaction_of(producer)?.clone().into()))
            }
            RowKey::Redeliveries(_) => Some(&*self.marks.redeliveries)
                .filter(|it| !it.is_empty())
                .map(|it| Row::Redeliveries(self.key, it.clone())),
            RowKey::Hold(_, start) => {
                Some(Row::Hold(self.key, start, self.marks.holds.0.get(&start)?.clone()))
            }
            RowKey::Damage(_, start) => {
                Some(Row::Damage(self.key, start, *self.damage.get(&start)?))
            }
            RowKey::Segment(_, base) => {
                let found = self.segments.binary_search_by_key(&base, |it| it.base_offset).ok()?;
                Some(Row::Segment(self.key, self.segments[found], self.lanes[found].clone()))
            }
            RowKey::Cursor(_, group) => {
                Some(Row::Cursor(self.key, group, self.cursor(group)?.clone()))
            }
            RowKey::Producer(_, id) => {
                Some(Row::Producer(self.key, id, self.producers.get(&id)?.clone()))
            }
            RowKey::Flow(_, flow) => Some(Row::Flow(self.key, flow, self.flow(flow)?.clone())),
            RowKey::Origin(_, flow, source) => self.origin_row(flow, source),
            RowKey::Quarantine(_, word) => {
                Some(Row::Quarantine(self.key, word, *self.marks.set_aside.get(&word)?))
            }
            RowKey::Conversation(_, request) => {
                Some(Row::Conversation(self.key, request, self.conversation(request)?.clone()))
            }
            _ => Some(Row::Partition(self.key, self.head.clone())),
        }
    }

    pub(crate) fn row_keys(&self) -> impl Iterator<Item = RowKey> {
        let key = self.key;
        [
            RowKey::Partition(key),
            RowKey::Erased(key),
            RowKey::Aborted(key),
            RowKey::Redeliveries(key),
        ]
        .into_iter()
        .chain(self.segments.iter().map(move |segment| RowKey::Segment(key, segment.base_offset)))
        .chain(self.cursors.keys().map(move |group| RowKey::Cursor(key, *group)))
        .chain(self.marks.set_aside.keys().map(move |word| RowKey::Quarantine(key, *word)))
        .chain(self.marks.holds.0.keys().map(move |start| RowKey::Hold(key, *start)))
        .chain(self.damage.keys().map(move |start| RowKey::Damage(key, *start)))
        .chain(self.conversations.keys().map(move |request| RowKey::Conversation(key, *request)))
        .chain(self.producers.keys().map(move |id| RowKey::Producer(key, *id)))
        .chain(self.transactions.keys().map(move |id| RowKey::OpenTransaction(key, *id)))
        .chain(self.flows.keys().map(move |flow| RowKey::Flow(key, *flow)))
        .chain(self.origins.keys().map(move |(flow, source)| RowKey::Origin(key, *flow, *source)))
    }
}
