//! Looking a batch's ids up among the dedup entries on disk, and copying those between nodes.

use std::io;

use mq_model::{
    Append, DedupEntry, DedupKey, LogIndex, Partition, PartitionKey, Recalled, SpilledEntry, Window,
};

use super::{FileAnswer, FileRequest, Shard};
use crate::{StoreError, clock, spill::Snapshot};

const LENT_ENTRIES: usize = 50_000;

type Key = (Window, DedupKey);

pub(super) fn serve_spilled(all: &Snapshot, from: u128) -> Result<FileAnswer, StoreError> {
    let entries = all.merged(from, clock::now())?.take(LENT_ENTRIES).collect::<io::Result<_>>()?;
    Ok(FileAnswer::Spilled(entries, all.len()))
}

impl Shard {
    /// For a batch that can be proposed without a look at the disk, as most can.
    pub fn recall_nothing(&self, key: PartitionKey, append: &Append) -> Option<Recalled> {
        let recall = |it: &Partition| {
            // A batch has at most one key of a producer, and that comes first.
            let mut windows = it.dedup_keys(append).take(2).map(|(window, _)| window);
            let has_spilled = windows.any(|window| it.has_spilled(window, clock::now()));
            (!has_spilled).then(|| Recalled::new(it.dedup_numbers().map(|it| it.start), Vec::new()))
        };
        self.look(key, |_, it| recall(it)).unwrap_or_else(|_| Some(Recalled::default()))
    }

    /// It blocks on the disk.
    pub fn recall(&self, key: PartitionKey, append: &Append) -> Result<Recalled, StoreError> {
        let (keys, checked_to) = self.look(key, |_, it| {
            (Vec::from_iter(it.dedup_keys(append)), it.dedup_numbers().map(|it| it.end))
        })?;
        let mut found = self.remembered(key, &keys)?;
        if let Some(batch) =
            append.producer.filter(|_| found.iter().any(|(it, _)| *it == Window::Producers))
        {
            let records = append
                .message_ids
                .iter()
                .map(|(index, _)| (Window::Producers, batch.for_record(*index)));
            found.extend(self.remembered(key, &Vec::from_iter(records))?);
        }
        Ok(Recalled::new(checked_to, found))
    }

    /// The entries of those `keys` that are within their windows. It blocks on the disk.
    pub fn remembered(
        &self,
        key: PartitionKey,
        keys: &[Key],
    ) -> Result<Vec<(Window, DedupEntry)>, StoreError> {
        let (now, mut found, mut wanted) = (clock::now(), Vec::new(), Vec::new());
        // Memory comes first, since an entry may leave it meanwhile.
        self.look(key, |_, it| {
            for &(window, id) in keys {
                let cutoff = it.dedup_cutoff(window, now);
                match it.remembered(window, &id).filter(|it| it.time > cutoff) {
                    Some(entry) => found.push((window, *entry)),
                    None if it.has_spilled(window, now) => wanted.push((window, id, cutoff)),
                    None => {}
                }
            }
        })?;
        let hashes = wanted.iter().map(|(window, id, cutoff)| (id.hash_in(key, *window), *cutoff));
        let spilled = self.shared.spill.get(&Vec::from_iter(hashes))?;
        for ((window, id, _), entry) in wanted.into_iter().zip(spilled) {
            let to_entry = |it: SpilledEntry| DedupEntry {
                key: id.with_content(it.content),
                offset: it.offset,
                time: it.time,
            };
            found.extend(entry.map(|it| (window, to_entry(it))));
        }
        Ok(found)
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.shared.spill.bytes()
    }

    /// Copies what another node has on disk once it has applied `index`. It blocks for long.
    pub(super) fn fetch_spilled(&self, index: LogIndex) -> Result<(), StoreError> {
        let Some(peers) = self.peers() else { return Ok(()) };
        self.copy_spilled(index, |from| {
            let mut nodes = peers.nodes().into_iter();
            nodes.find_map(|it| peers.ask(it, index, FileRequest::Spilled { from }).ok())
        })
    }

    /// `ask` gives the entries from a hash on.
    pub(super) fn copy_spilled(
        &self,
        index: LogIndex,
        ask: impl Fn(u128) -> Option<FileAnswer>,
    ) -> Result<(), StoreError> {
        let ask = |from| match ask(from) {
            Some(FileAnswer::Spilled(entries, total)) => Ok((entries, total)),
            _ => Err(io::Error::other("no node can give its dedup entries now")),
        };
        let (first, total) = ask(0)?;
        let pages =
            std::iter::successors(Some(Ok(first)), |page: &io::Result<Vec<SpilledEntry>>| {
                let from = page.as_ref().ok()?.last()?.hash.checked_add(1)?;
                Some(ask(from).map(|(entries, _)| entries))
            });
        let entries = pages.flat_map(|page| match page {
            Ok(entries) => Vec::from_iter(entries.into_iter().map(Ok)),
            Err(error) => vec![Err(error)],
        });
        Ok(self.shared.spill.write((index, total), entries)?)
    }
}
