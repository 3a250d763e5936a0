//! Files and directories, and the calls that take any descriptor.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::zeroed,
    ptr, slice,
};

use libc::{AT_FDCWD, dirent64, iovec};

use crate::kernel::{self, Errno, FIRST_FD, Fd, Kind, SECOND, with};

const BLOCK_BYTES: u64 = 4096;

/// What `opendir` gives.
struct Listing {
    fd: Fd,
    entries: std::vec::IntoIter<(String, Kind)>,
    current: dirent64,
}

unsafe fn text<'a>(path: *const c_char) -> &'a str {
    unsafe { CStr::from_ptr(path) }.to_str().expect("paths are UTF-8")
}

unsafe fn bytes<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    if length == 0 { &[] } else { unsafe { slice::from_raw_parts(start.cast(), length) } }
}

unsafe fn room<'a>(start: *mut c_void, length: usize) -> &'a mut [u8] {
    if length == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(start.cast(), length) } }
}

fn count(outcome: Result<usize, Errno>) -> Result<isize, Errno> {
    outcome.map(|count| count as isize)
}

pub(super) fn done(outcome: Result<(), Errno>) -> Result<c_int, Errno> {
    outcome.map(|()| 0)
}

fn write_to(fd: Fd, bytes: &[u8]) -> Result<isize, Errno> {
    count(with(|kernel| match fd {
        FIRST_FD.. => kernel.write(fd, bytes),
        _ => {
            kernel.print(bytes);
            Ok(bytes.len())
        }
    }))
}

unsafe fn describe(path: (Fd, &str), into: *mut libc::stat64) -> Result<c_int, Errno> {
    let (found, mut status) = (with(|it| it.metadata(path))?, unsafe { zeroed::<libc::stat64>() });
    status.st_mode = 0o700 | if found.kind == Kind::File { libc::S_IFREG } else { libc::S_IFDIR };
    (status.st_ino, status.st_size) = (found.inode as _, found.length as _);
    status.st_mtime = (found.modified / SECOND) as _;
    unsafe { into.write(status) };
    Ok(0)
}

simulate! {
    fn read(fd: Fd, into: *mut c_void, length: usize) -> isize, if fd >= FIRST_FD => count(with(|it| it.read(fd, room(into, length))));
    fn recv(fd: Fd, into: *mut c_void, length: usize, flags: c_int) -> isize, if fd >= FIRST_FD => count(with(|it| it.read(fd, room(into, length))));
    fn write(fd: Fd, from: *const c_void, length: usize) -> isize, if matches!(fd, 1 | 2 | FIRST_FD..) => write_to(fd, bytes(from, length));
    fn send(fd: Fd, from: *const c_void, length: usize, flags: c_int) -> isize, if fd >= FIRST_FD => write_to(fd, bytes(from, length));
    fn writev(fd: Fd, parts: *const iovec, number: c_int) -> isize, if matches!(fd, 1 | 2 | FIRST_FD..) => {
        let parts = slice::from_raw_parts(parts, number as usize).iter();
        write_to(fd, &Vec::from_iter(parts.map(|it| bytes(it.iov_base, it.iov_len))).concat())
    };
    fn sendmsg(fd: Fd, message: *const libc::msghdr, flags: c_int) -> isize, if fd >= FIRST_FD => Ok(writev(fd, (*message).msg_iov, (*message).msg_iovlen as c_int));
    fn close(fd: Fd) -> c_int, if fd >= FIRST_FD => {
        with(|it| it.close(fd));
        Ok(0)
    };
    fn fcntl(fd: Fd, command: c_int, argument: usize) -> c_int, if fd >= FIRST_FD => match command {
        libc::F_DUPFD_CLOEXEC => with(|it| it.duplicate(fd)),
        libc::F_GETFL => Ok(libc::O_NONBLOCK),
        _ => Ok(0),
    };

    fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> Fd => with(|it| it.open((AT_FDCWD, text(path)), flags));
    fn openat64(from: Fd, path: *const c_char, flags: c_int, mode: c_uint) -> Fd => with(|it| it.open((from, text(path)), flags));
    fn pread64(fd: Fd, into: *mut c_void, length: usize, at: u64) -> isize => count(with(|it| it.read_file(fd, room(into, length), Some(at))));
    fn pwrite64(fd: Fd, from: *const c_void, length: usize, at: u64) -> isize => count(with(|it| it.write_file(fd, bytes(from, length), Some(at))));
    fn lseek64(fd: Fd, offset: i64, whence: c_int) -> i64 => with(|it| it.seek(fd, offset, whence)).map(|at| at as i64);
    fn ftruncate64(fd: Fd, length: u64) -> c_int => done(with(|it| it.set_length(fd, length)));
    fn fallocate64(fd: Fd, mode: c_int, start: u64, length: u64) -> c_int => match mode {
        0 => done(with(|it| it.grow_to(fd, start + length))),
        _ => Err(libc::EOPNOTSUPP),
    };
    fn fsync(fd: Fd) -> c_int => done(kernel::sync(fd));
    fn fdatasync(fd: Fd) -> c_int => done(kernel::sync(fd));
    // It promises nothing about a power cut.
    fn sync_file_range(fd: Fd, start: u64, length: u64, flags: c_uint) -> c_int => Ok(0);
    fn posix_fadvise64(fd: Fd, start: u64, length: u64, advice: c_int) -> c_int => Ok(0);
    // A host runs one process at a time.
    fn flock(fd: Fd, operation: c_int) -> c_int => Ok(0);
    fn fstatvfs64(fd: Fd, into: *mut libc::statvfs64) -> c_int => {
        let ((free, all), mut status) = (with(|it| it.disk_space(fd))?, zeroed::<libc::statvfs64>());
        (status.f_frsize, status.f_blocks, status.f_bavail) = (BLOCK_BYTES, all / BLOCK_BYTES, free / BLOCK_BYTES);
        into.write(status);
        Ok(0)
    };

    // The standard library then uses the four after it.
    fn statx(from: Fd, path: *const c_char, flags: c_int, mask: c_uint, into: *mut c_void) -> c_int => Err(libc::ENOSYS);
    fn stat64(path: *const c_char, into: *mut libc::stat64) -> c_int => describe((AT_FDCWD, text(path)), into);
    fn lstat64(path: *const c_char, into: *mut libc::stat64) -> c_int => describe((AT_FDCWD, text(path)), into);
    fn fstat64(fd: Fd, into: *mut libc::stat64) -> c_int => describe((fd, ""), into);
    fn fstatat64(from: Fd, path: *const c_char, into: *mut libc::stat64, flags: c_int) -> c_int => describe((from, text(path)), into);
    // There are no symbolic links, and no path is relative.
    fn realpath(path: *const c_char, into: *mut c_char) -> *mut c_char => with(|it| it.metadata((AT_FDCWD, text(path)))).map(|_| libc::strdup(path));

    fn mkdir(path: *const c_char, mode: c_uint) -> c_int => done(with(|it| it.make_directory((AT_FDCWD, text(path)))));
    fn rmdir(path: *const c_char) -> c_int => done(with(|it| it.remove((AT_FDCWD, text(path)), Kind::Directory)));
    fn unlink(path: *const c_char) -> c_int => done(with(|it| it.remove((AT_FDCWD, text(path)), Kind::File)));
    fn unlinkat(from: Fd, path: *const c_char, flags: c_int) -> c_int => {
        let kind = if flags & libc::AT_REMOVEDIR == 0 { Kind::File } else { Kind::Directory };
        done(with(|it| it.remove((from, text(path)), kind)))
    };
    fn rename(old: *const c_char, new: *const c_char) -> c_int => done(with(|it| it.rename((AT_FDCWD, text(old)), (AT_FDCWD, text(new)))));
    fn linkat(from: Fd, old: *const c_char, to: Fd, new: *const c_char, flags: c_int) -> c_int => done(with(|it| it.link((from, text(old)), (to, text(new)))));

    fn opendir(path: *const c_char) -> *mut Listing => with(|it| it.open((AT_FDCWD, text(path)), libc::O_DIRECTORY)).map(|fd| fdopendir(fd));
    fn fdopendir(fd: Fd) -> *mut Listing => {
        let entries = with(|it| it.list(fd))?.into_iter();
        Ok(Box::into_raw(Box::new(Listing { fd, entries, current: zeroed() })))
    };
    fn dirfd(listing: *mut Listing) -> Fd => Ok((*listing).fd);
    fn readdir64(listing: *mut Listing) -> *mut dirent64 => {
        let Listing { entries, current, .. } = &mut *listing;
        let Some((name, kind)) = entries.next() else { return Ok(ptr::null_mut()) };
        current.d_type = if kind == Kind::File { libc::DT_REG } else { libc::DT_DIR };
        current.d_name.iter_mut().zip(name.bytes().chain([0])).for_each(|(to, byte)| *to = byte as c_char);
        Ok(current)
    };
    fn closedir(listing: *mut Listing) -> c_int => Ok(close(Box::from_raw(listing).fd));
}
