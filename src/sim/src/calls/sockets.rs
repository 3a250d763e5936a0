//! Sockets and epoll.

use std::{
    ffi::{c_int, c_uint, c_void},
    net::SocketAddrV4,
};

use libc::{epoll_event, sockaddr_in, socklen_t};

use super::files::done;
use crate::kernel::{self, Errno, FIRST_FD, Fd, MICROSECOND, MILLISECOND, Resource, Time, with};

unsafe fn read_address(from: *const sockaddr_in) -> SocketAddrV4 {
    let address = unsafe { from.read() };
    SocketAddrV4::new(u32::from_be(address.sin_addr.s_addr).into(), u16::from_be(address.sin_port))
}

/// `end` is 0 for the socket's own address, and 1 for its peer's.
unsafe fn write_address(
    (fd, end): (Fd, usize),
    into: *mut sockaddr_in,
    length: *mut socklen_t,
) -> Result<c_int, Errno> {
    let address = with(|it| it.addresses(fd))?[end].ok_or(libc::ENOTCONN)?;
    let encoded = sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: address.port().to_be(),
        sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
        sin_zero: [0; 8],
    };
    unsafe {
        into.write(encoded);
        length.write(size_of::<sockaddr_in>() as socklen_t);
    }
    Ok(0)
}

simulate! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> Fd => match family {
        libc::AF_INET => Ok(with(|it| it.open_socket())),
        _ => Err(libc::EAFNOSUPPORT),
    };
    fn bind(fd: Fd, address: *const sockaddr_in, length: socklen_t) -> c_int => done(with(|it| it.bind(fd, read_address(address))));
    fn listen(fd: Fd, backlog: c_int) -> c_int => done(with(|it| it.listen(fd)));
    fn connect(fd: Fd, address: *const sockaddr_in, length: socklen_t) -> c_int => done(with(|it| it.connect(fd, read_address(address))));
    fn accept4(fd: Fd, peer: *mut sockaddr_in, length: *mut socklen_t, flags: c_int) -> Fd => {
        let accepted = with(|it| it.accept(fd))?;
        write_address((accepted, 1), peer, length).map(|_| accepted)
    };
    fn shutdown(fd: Fd, how: c_int) -> c_int => done(with(|it| it.shut_down(fd)));
    fn getsockname(fd: Fd, into: *mut sockaddr_in, length: *mut socklen_t) -> c_int => write_address((fd, 0), into, length);
    fn getpeername(fd: Fd, into: *mut sockaddr_in, length: *mut socklen_t) -> c_int => write_address((fd, 1), into, length);
    fn setsockopt(fd: Fd, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int => Ok(0);
    fn getsockopt(fd: Fd, level: c_int, name: c_int, value: *mut c_int, length: *mut socklen_t) -> c_int => match (level, name) {
        (libc::SOL_SOCKET, libc::SO_ERROR) => done(with(|it| it.socket_error(fd)).map(|error| value.write(error))),
        _ => Err(libc::ENOPROTOOPT),
    };
    fn ioctl(fd: Fd, request: libc::Ioctl, argument: usize) -> c_int, if fd >= FIRST_FD => match request {
        libc::FIONBIO => Ok(0),
        _ => Err(libc::ENOTTY),
    };

    fn eventfd(value: c_uint, flags: c_int) -> Fd => Ok(with(|it| it.open_event()));
    fn epoll_create1(flags: c_int) -> Fd => Ok(with(|it| it.open_epoll()));
    fn epoll_ctl(epoll: Fd, operation: c_int, fd: Fd, event: *mut epoll_event) -> c_int => done(with(|kernel| {
        let instance = kernel.epoll_instance(epoll)?;
        match operation {
            libc::EPOLL_CTL_DEL => kernel.unwatch(fd),
            _ => kernel.watch(instance, fd, (*event).u64),
        }
        Ok(())
    }));
    fn epoll_wait(epoll: Fd, events: *mut epoll_event, most: c_int, timeout_ms: c_int) -> c_int => {
        let (instance, now) = with(|it| it.epoll_instance(epoll).map(|instance| (instance, it.now())))?;
        let collect = || with(|kernel| {
            let ready = (0..most as usize).map_while(|index| Some((index, kernel.next_event(instance)?)));
            ready.map(|(index, (flags, token))| events.add(index).write(epoll_event { events: flags as u32, u64: token })).count()
        });
        let mut count = collect();
        if count == 0 {
            // Even a poll that should not wait does, or a busy thread would keep all others from running.
            let deadline = Time::try_from(timeout_ms).ok().map(|ms| now + MICROSECOND + ms * MILLISECOND);
            kernel::block(Some(Resource::Epoll(instance)), deadline);
            count = collect();
        }
        Ok(count as c_int)
    };
}
