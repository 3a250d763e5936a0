//! Reading a segment from whichever replica has it whole.
//!
//! A batch has the same bytes and the same place on every replica, so any one can stand in for
//! another. Records count as damaged only if they are so on all.

use std::{
    ops::{ControlFlow, Range},
    time::{Duration, Instant},
};

use mq_model::{
    LogIndex, NodeId, Offset, PartitionKey, Segment, SpilledEntry, Target, Term,
    limits::{KIB, MIB},
};
use serde::{Deserialize, Serialize};

use super::{
    Peers, Shard, Share,
    read::{checked, gap_at_end},
    recall::serve_spilled,
};
use crate::{
    StoreError,
    segment::{
        Batch, Found, SegmentId,
        terms::{self, Lookup},
    },
};

const FIRST_LOAN_BYTES: u64 = 64 * KIB;
pub(super) const LOAN_BYTES: u64 = MIB;
/// For this node to apply the command by which another has removed a segment.
const CATCH_UP_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileRequest {
    Batches {
        id: SegmentId,
        target: Target,
        max_bytes: u64,
    },
    Terms {
        id: SegmentId,
        term: Option<Term>,
        end: Offset,
    },
    /// A piece of a compacted segment that is not committed yet. None ends it, and asks for a sync.
    Keep {
        id: SegmentId,
        batches: Vec<Batch>,
    },
    /// Deletes what [`Self::Keep`] has stored, since its command was refused.
    Abandon {
        id: SegmentId,
    },
    /// The dedup entries that are on disk, in the order of their hashes.
    Spilled {
        from: u128,
    },
    /// Keeps the shard's state as it is now, for as long as removals are held for a backup.
    Capture {
        backup: u64,
    },
    CapturedImage {
        backup: u64,
        position: u64,
    },
    CapturedSpilled {
        backup: u64,
        from: u128,
    },
    /// A piece of a removed segment's file that is held for a backup.
    Held {
        id: SegmentId,
        position: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileAnswer {
    /// They follow each other in the file. There are none after the last.
    Batches(Vec<Batch>),
    Damaged {
        offsets: Range<Offset>,
        position: u64,
    },
    /// A later command has removed or replaced the segment.
    Gone,
    Terms(Lookup),
    Kept,
    /// There are none after the last. With at most how many the node has in all.
    Spilled(Vec<SpilledEntry>, u64),
    /// It is empty after the last.
    Piece(bytes::Bytes),
}

impl Shard {
    /// Answers another node. It blocks on the disk.
    pub fn answer(&self, request: FileRequest) -> Result<FileAnswer, StoreError> {
        match request {
            FileRequest::Spilled { from } => serve_spilled(&self.shared.spill.snapshot(), from),
            FileRequest::Capture { backup } => self.capture(backup),
            FileRequest::CapturedImage { backup, position } => {
                Ok(self.captured(backup)?.piece_of_image(position))
            }
            FileRequest::CapturedSpilled { backup, from } => {
                serve_spilled(&self.captured(backup)?.spilled, from)
            }
            FileRequest::Held { id, position } => Ok(FileAnswer::Piece(
                self.shared.context.hold.read(id, position, LOAN_BYTES)?.into(),
            )),
            _ if self.shared.share() == Share::Nothing => {
                Err(StoreError::Cluster("that node keeps no replica".into()))
            }
            FileRequest::Batches { id, target, max_bytes } => {
                self.serve_batches(id, &target, max_bytes.min(LOAN_BYTES))
            }
            FileRequest::Terms { id, term, end } => Ok(FileAnswer::Terms(terms::look_up(
                &id.terms_path(self.segments_path()),
                term,
                end,
            )?)),
            FileRequest::Abandon { id } => {
                crate::faults::strikes("reach-abandon");
                crate::faults::stall("stall-abandon");
                let directory = self.segments_path();
                for path in [id.path(directory), id.index_path(directory)]
                    .iter()
                    .filter(|_| self.parts_of(id).is_none())
                {
                    crate::files::if_present(std::fs::remove_file(path))?;
                }
                Ok(FileAnswer::Gone)
            }
            FileRequest::Keep { id, batches } => {
                crate::faults::fail("fail-keep")?;
                self.keep(id, &batches).map(|()| FileAnswer::Kept)
            }
        }
    }

    /// The segment, the part of it that is in its file, and the rest.
    pub(super) fn parts_of(&self, id: SegmentId) -> Option<(Segment, Segment, Vec<Batch>)> {
        let applied = self.applied();
        let segment = *applied
            .state
            .partition(id.key)
            .ok()?
            .segment(id.base_offset)
            .filter(|it| it.generation == id.generation)?;
        let tail: Vec<_> = applied
            .tails
            .of(id.key)
            .iter()
            .filter(|it| it.segment == id.base_offset && id.generation == 0)
            .cloned()
            .collect();
        let in_file = tail.first().map_or(segment, |first| Segment {
            bytes: first.position,
            end_offset: first.header.base_offset,
            ..segment
        });
        Some((segment, in_file, tail))
    }

    fn serve_batches(
        &self,
        id: SegmentId,
        target: &Target,
        max_bytes: u64,
    ) -> Result<FileAnswer, StoreError> {
        let Some((segment, in_file, tail)) = self.parts_of(id) else { return Ok(FileAnswer::Gone) };
        let (mut batches, mut bytes) = (Vec::new(), 0);
        let mut take = |found| match found {
            _ if bytes >= max_bytes.max(1) => ControlFlow::Break(None),
            Found::Batch(batch) => {
                if batch.header.end_offset() > target.offset && batch.header.span > 0 {
                    bytes += batch.header.batch_bytes();
                    batches.push(batch);
                }
                ControlFlow::Continue(())
            }
            Found::Damaged { offsets, .. } if offsets.end <= target.offset => {
                ControlFlow::Continue(())
            }
            Found::Damaged { offsets, position } => {
                ControlFlow::Break(Some(FileAnswer::Damaged { offsets, position }))
            }
        };
        let mut flow = ControlFlow::Continue(());
        if target.offset < in_file.end_offset && in_file.bytes > 0 {
            flow = self.scan_file(id.key, in_file, target, &mut take)?;
        }
        if self.is_gone(id.key, &segment).unwrap_or(true) {
            return Ok(FileAnswer::Gone);
        }
        let damage = flow
            .break_value()
            .or_else(|| tail.into_iter().map(checked).try_for_each(take).break_value())
            .flatten();
        if damage.is_some() {
            self.note_lack(id);
        }
        Ok(damage.filter(|_| batches.is_empty()).unwrap_or(FileAnswer::Batches(batches)))
    }

    /// Asks one replica after another, this node among them if it `may_lend`.
    pub(super) fn borrow(
        &self,
        peers: &dyn Peers,
        applied: LogIndex,
        (id, target, max_bytes): (SegmentId, Target, u64),
        may_lend: bool,
    ) -> Result<FileAnswer, StoreError> {
        let (mut damage, mut failure) = (None::<(Range<Offset>, u64)>, None);
        for node in may_lend.then_some(None).into_iter().chain(peers.voters().into_iter().map(Some))
        {
            let request = FileRequest::Batches { id, target, max_bytes };
            let ask = |node: NodeId| peers.ask(node, applied, request.clone());
            match node.map_or_else(|| self.answer(request.clone()), ask) {
                Ok(FileAnswer::Damaged { offsets, position }) => {
                    damage = damage
                        .filter(|(known, _)| known.end <= offsets.end)
                        .or(Some((offsets, position)));
                }
                Ok(FileAnswer::Batches(batches)) if !batches.iter().all(Batch::is_intact) => {}
                Ok(answer) => return Ok(answer),
                Err(error) => failure = Some(error),
            }
        }
        let is_known = |offsets: &Range<Offset>| {
            self.look(id.key, |_, it| it.knows_damage(offsets)).unwrap_or(false)
        };
        match damage.filter(|(offsets, _)| failure.is_none() || is_known(offsets)) {
            Some((offsets, position)) => Ok(FileAnswer::Damaged { offsets, position }),
            None => Err(StoreError::Cluster(format!(
                "no replica of shard {} can give those records now{}; see `mq cli cluster status`",
                self.id(),
                failure.map(|cause| format!(" ({cause})")).unwrap_or_default()
            ))),
        }
    }

    /// As [`Self::scan_file`], but what this node lacks comes from another.
    pub(super) fn scan_replicas<T>(
        &self,
        peers: &dyn Peers,
        (key, extent): (PartitionKey, Segment),
        mut target: Target,
        mut visit: impl FnMut(Found) -> ControlFlow<T>,
    ) -> Result<ControlFlow<T>, StoreError> {
        let id = SegmentId::of(key, &extent);
        if self.has_whole(id) {
            let start = target;
            let own = self.scan_file(key, extent, &start, |found| match found {
                Found::Damaged { .. } => ControlFlow::Break(None),
                Found::Batch(batch) => {
                    target.offset = target.offset.max(batch.header.end_offset());
                    visit(Found::Batch(batch)).map_break(Some)
                }
            });
            match own {
                Ok(ControlFlow::Continue(())) => return Ok(ControlFlow::Continue(())),
                Ok(ControlFlow::Break(Some(value))) => return Ok(ControlFlow::Break(value)),
                Ok(ControlFlow::Break(None)) | Err(_) => self.note_lack(id),
            }
        }
        let (applied, mut max_bytes) = (self.applied().index, FIRST_LOAN_BYTES);
        while target.offset < extent.end_offset {
            let found = match self.borrow(
                peers,
                applied,
                (id, target, max_bytes),
                self.shared.share() != Share::Nothing,
            )? {
                FileAnswer::Batches(mut batches) => {
                    batches.retain(|it| it.position < extent.bytes);
                    batches.extend(batches.is_empty().then(|| gap_at_end(&extent)));
                    batches.into_iter().map(Found::Batch).collect()
                }
                FileAnswer::Damaged { offsets, position } => {
                    let offsets = offsets.start..offsets.end.min(extent.end_offset);
                    self.note_damage(id, &offsets);
                    vec![Found::Damaged { offsets, position }]
                }
                _ => return self.wait_until_gone(key, &extent).map(ControlFlow::Continue),
            };
            for found in found {
                target.offset = target.offset.max(found.end_offset());
                if let flow @ ControlFlow::Break(_) = visit(found) {
                    return Ok(flow);
                }
            }
            max_bytes = LOAN_BYTES.min(4 * max_bytes);
        }
        Ok(ControlFlow::Continue(()))
    }

    fn wait_until_gone(&self, key: PartitionKey, extent: &Segment) -> Result<(), StoreError> {
        let deadline = Instant::now() + CATCH_UP_DEADLINE;
        while !self.is_gone(key, extent)? {
            if Instant::now() > deadline {
                return Err(StoreError::Cluster(
                    "this node is behind the others; retry, or ask another".into(),
                ));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// What another replica's term index says. If none answers, the records have to be read.
    pub(super) fn borrow_terms(&self, id: SegmentId, term: Option<Term>, end: Offset) -> Lookup {
        let (applied, request) = (self.applied().index, FileRequest::Terms { id, term, end });
        let found = self.peers().and_then(|peers| {
            peers
                .voters()
                .into_iter()
                .find_map(|node| peers.ask(node, applied, request.clone()).ok())
        });
        match found {
            Some(FileAnswer::Terms(lookup)) => Lookup { is_damaged: false, ..lookup },
            _ => Lookup::default(),
        }
    }
}
