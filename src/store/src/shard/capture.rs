//! A shard's state at the moment of a backup, for a node that writes the backup and has no replica.

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use mq_model::{LogIndex, NodeId, ShardId};

use super::{
    FileAnswer, FileRequest, Image, Peers, Shard, Share, Shared, peer_reads::LOAN_BYTES,
    replica::Replica,
};
use crate::{StoreError, checkpoint::Restored, spill::Snapshot, store::Context};

pub(crate) struct Capture {
    image: Bytes,
    pub(super) spilled: Snapshot,
}

impl Capture {
    pub(super) fn piece_of_image(&self, position: u64) -> FileAnswer {
        let [start, end] = [position, position.saturating_add(LOAN_BYTES)]
            .map(|it| it.min(self.image.len() as u64) as usize);
        FileAnswer::Piece(self.image.slice(start..end))
    }
}

fn lost() -> StoreError {
    StoreError::Cluster("another node has given up its part of the backup; retry".into())
}

impl Shard {
    pub(super) fn capture(&self, backup: u64) -> Result<FileAnswer, StoreError> {
        let applied = self.applied();
        let spilled = self.shared.spill.snapshot();
        let capture = Capture { image: Image::encode(applied)?, spilled };
        let is_kept = self.shared.context.hold.keep_capture((backup, self.id()), capture);
        is_kept.then_some(FileAnswer::Kept).ok_or_else(lost)
    }

    pub(super) fn captured(&self, backup: u64) -> Result<Arc<Capture>, StoreError> {
        self.shared.context.hold.capture((backup, self.id())).ok_or_else(lost)
    }

    /// Copies what `node` has captured. The shard that it gives takes no commands, and has no segments.
    pub(crate) fn open_captured(
        id: ShardId,
        (backup, node, peers): (u64, NodeId, Arc<dyn Peers>),
        directory: &Path,
        context: &Arc<Context>,
    ) -> Result<Self, StoreError> {
        let (mut bytes, ask) = (Vec::new(), |request| peers.ask(node, LogIndex(0), request));
        while let FileAnswer::Piece(piece) =
            ask(FileRequest::CapturedImage { backup, position: bytes.len() as u64 })?
            && !piece.is_empty()
        {
            bytes.extend_from_slice(&piece);
        }
        let Image { state, index, .. } = Image::decode(&bytes)?;
        drop(bytes);

        let restored =
            Restored { state, applied: index, saved_dedup_entries: None, needs_repair: false };
        let shared =
            Shared::new(id, directory, context, restored, Some(Replica::new(Share::Nothing)));
        let shard = Self::of(shared.map_err(|it| StoreError::Unavailable(it.to_string()))?, None);
        shard
            .copy_spilled(index, |from| ask(FileRequest::CapturedSpilled { backup, from }).ok())?;
        shard.connect(peers);
        Ok(shard)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use mq_model::ShardId;

    use super::*;
    use crate::hold::Hold;

    #[test]
    fn backups_that_follow_each_other_closely_do_not_pile_up_their_captures() {
        let hold = Hold::new("unused".as_ref());
        hold.extend(Instant::now());
        for backup in 0..100 {
            let spilled = Snapshot { unwritten: Vec::new(), runs: Vec::new() };
            hold.keep_capture((backup, ShardId(1)), Capture { image: Bytes::new(), spilled });
        }
        let kept = (0..100).filter(|backup| hold.capture((*backup, ShardId(1))).is_some());
        assert_eq!(Vec::from_iter(kept), [96, 97, 98, 99]);
    }
}
