//! One host's file system. It keeps through a power cut only what POSIX promises: a file's bytes
//! once the file is synced, and a name once its directory is.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use fastrand::Rng;

use super::{Crash, Errno, Time, content::Content};

pub type Inode = usize;
pub const ROOT: Inode = 0;

/// A directory, and a name in it.
pub type Name = (Inode, String);
/// Names that are set or removed in one atomic step.
type Change = Vec<(Name, Option<Inode>)>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Directory,
    File,
}

#[derive(Default)]
pub struct Node {
    pub kind: Kind,
    pub content: Content,
    pub modified: Time,
    links: u32,
}

pub struct Disk {
    pub(super) nodes: Vec<Node>,
    names: BTreeMap<Name, Inode>,
    synced_names: BTreeMap<Name, Inode>,
    unsynced: Vec<Change>,
    pub free_bytes: u64,
    /// A sync takes this long for the files that have this text in their path.
    pub slow_files: Option<(String, Range<Time>)>,
    /// This many of the next syncs of files fail.
    pub failing_syncs: u32,
    pub fakes_syncs: bool,
    /// The host crashes during a sync, after this many more have ended.
    pub crash_at_sync: Option<(u32, Crash)>,
}

impl Default for Disk {
    fn default() -> Self {
        Self {
            nodes: vec![Node::default()],
            names: BTreeMap::new(),
            synced_names: BTreeMap::new(),
            unsynced: Vec::new(),
            free_bytes: Self::BYTES,
            slow_files: None,
            failing_syncs: 0,
            fakes_syncs: false,
            crash_at_sync: None,
        }
    }
}

fn apply(names: &mut BTreeMap<Name, Inode>, change: Change) {
    for (name, inode) in change {
        match inode {
            Some(inode) => names.insert(name, inode),
            None => names.remove(&name),
        };
    }
}

impl Disk {
    pub const BYTES: u64 = 100 << 30;

    /// Ends its faults.
    pub fn restore(&mut self) {
        (self.free_bytes, self.slow_files) = (Self::BYTES, None);
        (self.failing_syncs, self.fakes_syncs, self.crash_at_sync) = (0, false, None);
    }

    /// Replaces it with an empty one.
    pub fn wipe(&mut self) {
        *self = Self::default();
    }

    pub(super) fn find(&self, name: &Name) -> Result<Inode, Errno> {
        match name.1.as_str() {
            "" | "." => Ok(name.0),
            _ if self.nodes[name.0].kind == Kind::File => Err(libc::ENOTDIR),
            _ => self.names.get(name).copied().ok_or(libc::ENOENT),
        }
    }

    /// Follows `path` from `start` up to its last name, which need not exist.
    pub(super) fn resolve(&self, start: Inode, path: &str) -> Result<Name, Errno> {
        let mut name = (start, String::new());
        for part in path.split('/').filter(|it| !it.is_empty()) {
            name = (self.find(&name)?, part.to_owned());
        }
        Ok(name)
    }

    pub(super) fn list(&self, directory: Inode) -> impl Iterator<Item = (&str, Inode)> {
        let names = self.names.range((directory, String::new())..(directory + 1, String::new()));
        names.map(|((_, name), inode)| (name.as_str(), *inode))
    }

    pub(super) fn add_node(&mut self, kind: Kind) -> Inode {
        self.nodes.push(Node { kind, ..Node::default() });
        self.nodes.len() - 1
    }

    pub(super) fn change(&mut self, change: Change) {
        change.iter().filter_map(|(_, new)| *new).for_each(|new| self.nodes[new].links += 1);
        for old in change.iter().filter_map(|(name, _)| self.names.get(name)) {
            let node = &mut self.nodes[*old];
            node.links -= 1;
            self.free_bytes += if node.links == 0 { node.content.length() } else { 0 };
        }
        apply(&mut self.names, change.clone());
        self.unsynced.push(change);
    }

    pub(super) fn set_length(&mut self, inode: Inode, length: u64) -> Result<(), Errno> {
        let content = &mut self.nodes[inode].content;
        self.free_bytes =
            (self.free_bytes + content.length()).checked_sub(length).ok_or(libc::ENOSPC)?;
        content.set_length(length);
        Ok(())
    }

    pub(super) fn grow_to(&mut self, inode: Inode, length: u64) -> Result<(), Errno> {
        let is_longer = length > self.nodes[inode].content.length();
        if is_longer { self.set_length(inode, length) } else { Ok(()) }
    }

    pub(super) fn sync(&mut self, inode: Inode) -> Result<(), Errno> {
        let node = &mut self.nodes[inode];
        match node.kind {
            _ if self.fakes_syncs => {}
            Kind::Directory => self.sync_names(inode),
            Kind::File if self.failing_syncs == 0 => node.content.sync(),
            Kind::File => {
                self.failing_syncs -= 1;
                node.content.fail_sync();
                return Err(libc::EIO);
            }
        }
        Ok(())
    }

    /// A rename takes along what happened before it in its other directory.
    fn sync_names(&mut self, directory: Inode) {
        let (mut directories, mut synced) = (BTreeSet::from([directory]), Vec::new());
        for index in (0..self.unsynced.len()).rev() {
            if self.unsynced[index].iter().any(|((it, _), _)| directories.contains(it)) {
                directories.extend(self.unsynced[index].iter().map(|((it, _), _)| *it));
                synced.push(self.unsynced.remove(index));
            }
        }
        synced.into_iter().rev().for_each(|change| apply(&mut self.synced_names, change));
    }

    pub(super) fn cut_power(&mut self, rng: &mut Rng, tears: bool) {
        let kept = if tears { rng.usize(..=self.unsynced.len()) } else { 0 };
        self.unsynced.drain(..).take(kept).for_each(|it| apply(&mut self.synced_names, it));
        self.names = self.synced_names.clone();
        for node in &mut self.nodes {
            node.links = 0;
            node.content.cut_power(rng, tears);
        }
        self.names.values().for_each(|inode| self.nodes[*inode].links += 1);
    }
}
