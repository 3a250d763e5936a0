//! Batches whose records have their offsets already, as in a compacted segment or a replica.

use serde::{Deserialize, Serialize};

use super::{BatchBody, BodyBuilder, Record};
use crate::{Offset, Timestamp};

/// A body with its place. Offsets in its span that no record has are gaps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub base_offset: Offset,
    pub span: u32,
    pub time: Timestamp,
    pub body: BatchBody,
}

impl Placed {
    pub fn end_offset(&self) -> Offset {
        self.base_offset.plus(self.span.into())
    }
}

/// Puts records, which come in the order of their offsets, into batches again.
#[derive(Default)]
pub struct Packer {
    /// The batch that is being built: the one that its records come from, its place, and its body.
    open: Option<(Offset, Placed, BodyBuilder)>,
    finished: Vec<Placed>,
    end_offset: Offset,
}

impl Packer {
    /// Records that were in one `batch` stay in one, which `start` gives its attributes.
    pub fn push(
        &mut self,
        batch: Offset,
        (offset, time): (Offset, Timestamp),
        record: &Record<'_>,
        start: impl FnOnce() -> BodyBuilder,
    ) {
        if self.open.as_ref().is_some_and(|(of, ..)| *of != batch) {
            self.close();
        }
        let new = || {
            (
                batch,
                Placed { base_offset: offset, span: 0, time, body: BatchBody::default() },
                start(),
            )
        };
        let (_, placed, body) = self.open.get_or_insert_with(new);
        let delta = offset.since(placed.base_offset) as u32;
        body.push_at(delta, record);
        (placed.span, self.end_offset) = (delta + 1, offset.plus(1));
    }

    fn close(&mut self) {
        self.finished.extend(
            self.open.take().map(|(_, placed, body)| Placed { body: body.finish(), ..placed }),
        );
    }

    pub fn take_finished(&mut self) -> Vec<Placed> {
        std::mem::take(&mut self.finished)
    }

    /// If no record is just before `end`, an empty batch is, so that the offsets are known to be used.
    pub fn finish(mut self, end: Offset, time: Timestamp) -> Vec<Placed> {
        self.close();
        if self.end_offset < end {
            self.finished.push(Placed {
                base_offset: Offset(end.0 - 1),
                span: 1,
                time,
                body: BodyBuilder::new(None, 0).finish(),
            });
        }
        self.finished
    }
}
