//! The calls on files and paths. A path's first name is the host whose disk has it, and `$HOST`
//! in a path is the name of the caller's.

use super::{
    Descriptor, Errno, Fd, HostId, Kernel, MICROSECOND, Time, block,
    disk::{Disk, Inode, Kind, Name, ROOT},
    with,
};

const SYNC_LATENCY: std::ops::Range<Time> = 200 * MICROSECOND..2000 * MICROSECOND;

#[derive(Clone)]
pub(super) struct OpenFile {
    path: String,
    inode: Inode,
    position: u64,
    appends: bool,
}

pub struct Metadata {
    pub inode: Inode,
    pub kind: Kind,
    pub length: u64,
    pub modified: Time,
}

/// A path, and the directory that it starts from unless it is absolute.
pub type At<'a> = (Fd, &'a str);

impl Kernel {
    fn file(&mut self, fd: Fd) -> Result<(&mut Disk, &mut OpenFile), Errno> {
        match self.descriptors.get_mut(&fd) {
            Some((host, Descriptor::File(file))) => Ok((&mut self.hosts[*host].disk, file)),
            _ => Err(libc::EBADF),
        }
    }

    fn resolve(&mut self, (directory, path): At<'_>) -> Result<(HostId, Name), Errno> {
        let path = path.replace("$HOST", &self.hosts[self.host()].name);
        let (host, start, path) = match path.strip_prefix('/') {
            Some(path) => {
                let (name, rest) = path.split_once('/').unwrap_or((path, ""));
                (self.hosts.iter().position(|it| it.name == name).ok_or(libc::ENOENT)?, ROOT, rest)
            }
            None => {
                let start = self.file(directory).or(Err(libc::ENOENT))?.1.inode;
                (self.descriptors[&directory].0, start, &*path)
            }
        };
        Ok((host, self.hosts[host].disk.resolve(start, path)?))
    }

    pub fn open(&mut self, path: At<'_>, flags: i32) -> Result<Fd, Errno> {
        let ((host, name), has) = (self.resolve(path)?, |flag| flags & flag == flag);
        let disk = &mut self.hosts[host].disk;
        let inode = match disk.find(&name) {
            Ok(_) if has(libc::O_TMPFILE) => disk.add_node(Kind::File),
            Ok(_) if has(libc::O_CREAT | libc::O_EXCL) => return Err(libc::EEXIST),
            Ok(inode) if has(libc::O_DIRECTORY) && disk.nodes[inode].kind == Kind::File => {
                return Err(libc::ENOTDIR);
            }
            Err(libc::ENOENT) if has(libc::O_CREAT) => {
                let inode = disk.add_node(Kind::File);
                disk.change(vec![(name, Some(inode))]);
                inode
            }
            found => found?,
        };
        if has(libc::O_TRUNC) {
            disk.set_length(inode, 0)?;
        }
        let file =
            OpenFile { path: path.1.to_owned(), inode, position: 0, appends: has(libc::O_APPEND) };
        Ok(self.add_descriptor(host, Descriptor::File(file)))
    }

    /// Without a position, it reads at the file's own and moves that on.
    pub fn read_file(&mut self, fd: Fd, into: &mut [u8], at: Option<u64>) -> Result<usize, Errno> {
        let (disk, file) = self.file(fd)?;
        let node = &disk.nodes[file.inode];
        if node.kind == Kind::Directory {
            return Err(libc::EISDIR);
        }
        let count = node.content.read(at.unwrap_or(file.position), into);
        file.position += if at.is_none() { count as u64 } else { 0 };
        Ok(count)
    }

    pub fn write_file(&mut self, fd: Fd, bytes: &[u8], at: Option<u64>) -> Result<usize, Errno> {
        self.digest.update(bytes);
        let now = self.wall_clock(self.host());
        let (disk, file) = self.file(fd)?;
        let end = file.appends.then(|| disk.nodes[file.inode].content.length());
        let start = end.or(at).unwrap_or(file.position);
        disk.grow_to(file.inode, start + bytes.len() as u64)?;
        let node = &mut disk.nodes[file.inode];
        node.content.write(start, bytes);
        node.modified = now;
        if at.is_none() {
            file.position = start + bytes.len() as u64;
        }
        Ok(bytes.len())
    }

    pub fn seek(&mut self, fd: Fd, offset: i64, whence: i32) -> Result<u64, Errno> {
        let (disk, file) = self.file(fd)?;
        let base = match whence {
            libc::SEEK_CUR => file.position,
            libc::SEEK_END => disk.nodes[file.inode].content.length(),
            _ => 0,
        };
        file.position = base.checked_add_signed(offset).ok_or(libc::EINVAL)?;
        Ok(file.position)
    }

    pub fn set_length(&mut self, fd: Fd, length: u64) -> Result<(), Errno> {
        self.file(fd).and_then(|(disk, file)| disk.set_length(file.inode, length))
    }

    pub fn grow_to(&mut self, fd: Fd, length: u64) -> Result<(), Errno> {
        self.file(fd).and_then(|(disk, file)| disk.grow_to(file.inode, length))
    }

    /// The free bytes of the file's disk, and all of them.
    pub fn disk_space(&mut self, fd: Fd) -> Result<(u64, u64), Errno> {
        self.file(fd).map(|(disk, _)| (disk.free_bytes, Disk::BYTES))
    }

    pub fn metadata(&mut self, path: At<'_>) -> Result<Metadata, Errno> {
        let (host, name) = self.resolve(path)?;
        let disk = &self.hosts[host].disk;
        let (inode, node) = disk.find(&name).map(|inode| (inode, &disk.nodes[inode]))?;
        let (kind, length, modified) = (node.kind, node.content.length(), node.modified);
        Ok(Metadata { inode, kind, length, modified })
    }

    pub fn list(&mut self, fd: Fd) -> Result<Vec<(String, Kind)>, Errno> {
        let (disk, file) = self.file(fd)?;
        let entry = |(name, inode): (&str, Inode)| (name.to_owned(), disk.nodes[inode].kind);
        Ok(disk.list(file.inode).map(entry).collect())
    }

    pub fn make_directory(&mut self, path: At<'_>) -> Result<(), Errno> {
        let (host, name) = self.resolve(path)?;
        let disk = &mut self.hosts[host].disk;
        disk.find(&name).map_or(Ok(()), |_| Err(libc::EEXIST))?;
        let inode = disk.add_node(Kind::Directory);
        disk.change(vec![(name, Some(inode))]);
        Ok(())
    }

    pub fn remove(&mut self, path: At<'_>, kind: Kind) -> Result<(), Errno> {
        let (host, name) = self.resolve(path)?;
        let disk = &mut self.hosts[host].disk;
        let inode = disk.find(&name)?;
        match disk.nodes[inode].kind {
            Kind::Directory if kind == Kind::File => return Err(libc::EISDIR),
            Kind::File if kind == Kind::Directory => return Err(libc::ENOTDIR),
            _ if disk.list(inode).next().is_some() => return Err(libc::ENOTEMPTY),
            _ => disk.change(vec![(name, None)]),
        }
        Ok(())
    }

    pub fn rename(&mut self, from: At<'_>, to: At<'_>) -> Result<(), Errno> {
        let (disk, from, to) = self.resolve_both(from, to)?;
        let inode = disk.find(&from)?;
        disk.change(vec![(from, None), (to, Some(inode))]);
        Ok(())
    }

    pub fn link(&mut self, from: At<'_>, to: At<'_>) -> Result<(), Errno> {
        let (disk, from, to) = self.resolve_both(from, to)?;
        let inode = disk.find(&from)?;
        disk.find(&to).map_or(Ok(()), |_| Err(libc::EEXIST))?;
        disk.change(vec![(to, Some(inode))]);
        Ok(())
    }

    fn resolve_both(&mut self, from: At<'_>, to: At<'_>) -> Result<(&mut Disk, Name, Name), Errno> {
        let ((host, from), (other, to)) = (self.resolve(from)?, self.resolve(to)?);
        (host == other).then_some((&mut self.hosts[host].disk, from, to)).ok_or(libc::EXDEV)
    }
}

/// Blocks for as long as the disk takes. The host may crash meanwhile.
pub fn sync(fd: Fd) -> Result<(), Errno> {
    let done_at = with(|kernel| {
        let (disk, file) = kernel.file(fd)?;
        let slow = disk.slow_files.as_ref().filter(|(part, _)| file.path.contains(part));
        let latency = slow.map_or(SYNC_LATENCY, |(_, latency)| latency.clone());
        match &mut disk.crash_at_sync {
            Some((0, how)) => {
                let how = *how;
                kernel.crash(kernel.descriptors[&fd].0, how);
            }
            Some((left, _)) => *left -= 1,
            None => {}
        }
        Ok::<_, Errno>(kernel.after(latency))
    })?;
    block(None, Some(done_at));
    with(|kernel| kernel.file(fd).and_then(|(disk, file)| disk.sync(file.inode)))
}
