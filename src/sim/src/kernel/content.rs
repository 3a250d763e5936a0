//! The bytes of one file: what a read gives, and what a power cut would leave.

use std::{collections::BTreeMap, ops::Range};

use fastrand::Rng;

const PAGE_BYTES: u64 = 4096;
const SECTOR_BYTES: usize = 512;

type Page = Box<[u8]>;

fn zeros() -> Page {
    vec![0; PAGE_BYTES as usize].into()
}

/// Splits `length` bytes at `position`: each page's number, the part of that page, and the part of the bytes.
fn pieces(position: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let end = position + length as u64;
    (position / PAGE_BYTES..end.div_ceil(PAGE_BYTES)).map(move |number| {
        let base = number * PAGE_BYTES;
        let (start, end) = (position.max(base), end.min(base + PAGE_BYTES));
        let from = |origin| (start - origin) as usize..(end - origin) as usize;
        (number, from(base), from(position))
    })
}

#[derive(Default)]
pub struct Content {
    /// A page that is absent holds zeros.
    pages: BTreeMap<u64, Page>,
    length: u64,
    synced_length: u64,
    /// What the disk holds of each page that has changed since the last sync.
    dirty: BTreeMap<u64, Option<Page>>,
    /// The same for the pages of a sync that failed. As on Linux, no later sync writes them.
    dropped: BTreeMap<u64, Option<Page>>,
}

impl Content {
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn read(&self, position: u64, into: &mut [u8]) -> usize {
        let length = self.length.saturating_sub(position).min(into.len() as u64) as usize;
        for (number, of_page, of_bytes) in pieces(position, length) {
            match self.pages.get(&number) {
                Some(page) => into[of_bytes].copy_from_slice(&page[of_page]),
                None => into[of_bytes].fill(0),
            }
        }
        length
    }

    fn change(&mut self, number: u64) -> &mut Page {
        let on_disk =
            || self.dropped.remove(&number).unwrap_or_else(|| self.pages.get(&number).cloned());
        self.dirty.entry(number).or_insert_with(on_disk);
        self.pages.entry(number).or_insert_with(zeros)
    }

    pub fn write(&mut self, position: u64, bytes: &[u8]) {
        for (number, of_page, of_bytes) in pieces(position, bytes.len()) {
            self.change(number)[of_page].copy_from_slice(&bytes[of_bytes]);
        }
        self.length = self.length.max(position + bytes.len() as u64);
    }

    pub fn set_length(&mut self, length: u64) {
        for number in Vec::from_iter(self.pages.range(length / PAGE_BYTES..).map(|(it, _)| *it)) {
            self.change(number)[length.saturating_sub(number * PAGE_BYTES) as usize..].fill(0);
        }
        self.length = length;
    }

    pub fn sync(&mut self) {
        self.dirty.clear();
        self.synced_length = self.length;
    }

    pub fn fail_sync(&mut self) {
        self.dropped.append(&mut self.dirty);
    }

    /// Takes back what was not synced, or with `tears` any part of it.
    pub fn cut_power(&mut self, rng: &mut Rng, tears: bool) {
        let dirty = std::mem::take(&mut self.dirty).into_iter().map(|it| (it, tears));
        let dropped = std::mem::take(&mut self.dropped).into_iter().map(|it| (it, false));
        for ((number, old), tears) in dirty.chain(dropped) {
            let (old, page) =
                (old.unwrap_or_else(zeros), self.pages.entry(number).or_insert_with(zeros));
            for (sector, old) in page.chunks_mut(SECTOR_BYTES).zip(old.chunks(SECTOR_BYTES)) {
                if !tears || rng.bool() {
                    sector.copy_from_slice(old);
                }
            }
        }
        self.set_length(if tears && rng.bool() { self.length } else { self.synced_length });
        self.sync();
    }
}
